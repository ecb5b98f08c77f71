"""Turns whatever a file's reader raises into that file's error, so that the run continues."""

from ...core.errors import GuardError
from ..config import WorkerError
from ..results import FileError
from .compression import is_out_of_memory

ENCRYPTED_MESSAGE = "is encrypted; save it again without a password or DRM, or --exclude it"

_FATAL_ERRORS = KeyboardInterrupt, SystemExit, GeneratorExit, BrokenPipeError, WorkerError


def convert_failure(error: BaseException, path: str, format_name: str = "") -> FileError:
    """Returns `error` as a `FileError` of `path`, or raises it again if it must end the run.

    Callers catch `BaseException`, because that is the base class of a Rust library's panic. With
    `format_name`, an exception of no known type means that the format's library rejected the file.
    """
    if isinstance(error, _FATAL_ERRORS):
        raise error
    if is_out_of_memory(error):
        return FileError(
            "ran out of memory while reading it; try fewer --jobs or more memory", path
        )
    if isinstance(error, GuardError) or (isinstance(error, OSError) and error.errno):
        return FileError.from_exception(error, path)
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    if format_name:
        reason = f"cannot be read as {format_name} ({cause}); it is damaged or in another format"
        return FileError(f"{reason}, so get a new copy or --exclude it", path)
    return FileError(f"cannot be read ({type(error).__name__}: {cause}); --exclude it", path)

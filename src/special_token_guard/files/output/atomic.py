"""Writes output to a stream, or to a file that is replaced atomically."""

import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple, cast

from ..input.compression import CHUNK_BYTES, compress, import_zstd
from ..input.reader import check_unchanged, is_descriptor
from ..results import FileError

_TEMPORARY_SUFFIX = ".stg-tmp"
_MIN_PASS_THROUGH_BYTES = 1 << 23


class _WriteErrors(NamedTuple):
    """A context that turns an `OSError` into a `FileError` for `path`."""

    path: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            remedy = "check the space and the permissions"
            raise FileError(
                f"cannot write ({error.strerror or error}); {remedy}", self.path
            ) from None


def is_stream(path: str | None) -> bool:
    """Whether `path` is appended to, not replaced: stdout, a descriptor, a device or a pipe."""
    if path is None or is_descriptor(path):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


class StagedFile:
    """The temporary file that will replace `path`.

    Its name is derived from `run_id`, so that an interrupted run can remove its workers' files.
    """

    def __init__(self, path: str, run_id: str) -> None:
        self.target = os.path.realpath(path) if os.path.islink(path) else path
        self.replaces: os.stat_result | None = None  # the target's status, if it is also the input
        directory, name = os.path.split(self.target)
        unique = f"{run_id}{zlib.crc32(os.fsencode(name)):08x}"
        self.temporary = os.path.join(directory, f".{name[:40]}.{unique}{_TEMPORARY_SUFFIX}")

    def commit(self) -> None:
        with _WriteErrors(self.target):
            check_unchanged(self.target, self.replaces)
            os.replace(self.temporary, self.target)

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self.temporary)


class Output:
    """A writer to `path`, or to standard output if that is None.

    A file is staged beside its target, with the permissions of the file it replaces, or else
    `permissions`. Leaving the `with` block before `finish` removes it. If `is_buffered`, a stream
    receives nothing before `commit`, except while `passes_through` is set: then a long output is
    written as it comes, which saves copying a large file that has no token.
    """

    def __init__(
        self,
        path: str | None,
        permissions: int = 0o666,
        compression: str | None = None,
        run_id: str = "",
        is_buffered: bool = False,
    ) -> None:
        self.path = path or "<stdout>"
        self.compression = compression
        self._compressor: Any = None
        if compression == "zst":
            zstd = import_zstd()
            self._compressor = zstd.ZstdCompressor(
                options={zstd.CompressionParameter.checksum_flag: 1}
            )
        self._empty_member = compress(b"", compression)  # an empty file needs one member too
        self._staged: StagedFile | None = None
        self.replaces = False
        self.has_open_line = False  # the text written so far ends in mid-line
        self.passes_through = False
        self.has_passed_through = False
        with _WriteErrors(self.path):
            self.file: BinaryIO = (
                self._open_file(path, permissions, run_id) if path else sys.stdout.buffer
            )
            self._target = self.file
            self.is_stream = self._staged is None
            if is_buffered and self.is_stream:
                import tempfile

                self.file = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115

    def _open_file(self, path: str, permissions: int, run_id: str) -> BinaryIO:
        exists = os.path.exists(path)
        if exists and is_stream(path):
            return open(path, "ab")
        self.replaces = exists
        staged = StagedFile(path, run_id or os.urandom(4).hex())
        mode = 0o600 if self.replaces else permissions & 0o777
        try:
            file = _create_file(staged.temporary, mode)
        except FileExistsError, FileNotFoundError, NotADirectoryError:
            os.makedirs(os.path.dirname(staged.target) or os.curdir, exist_ok=True)
            staged.discard()  # left by a worker whose block is being run again
            file = _create_file(staged.temporary, mode)
        self._staged = staged
        return file

    def __enter__(self) -> Output:
        return self

    def __exit__(self, *_: object) -> None:
        for file in {self.file, self._target} - {sys.stdout.buffer}:
            with suppress(OSError):
                file.close()
        if self._staged:
            self._staged.discard()

    def translate_errors(self) -> AbstractContextManager[None]:
        """Returns a context that turns `OSError` into `FileError`, for direct writes to `file`."""
        return _WriteErrors(self.path)

    def write(self, data: bytes, has_open_line: bool | None = None) -> None:
        """Writes `data`, which is already compressed unless the compression is zstd."""
        if has_open_line is not None:
            self.has_open_line = has_open_line
        if data:
            self._empty_member = b""
        with _WriteErrors(self.path):
            file = self.file
            if self.passes_through and file is not self._target:
                if file.tell() > _MIN_PASS_THROUGH_BYTES:
                    self._drain_buffer()
                    self.has_passed_through = True
                file = self._target if self.has_passed_through else file
            file.write(self._compressor.compress(data) if self._compressor else data)
            file.flush()

    def _drain_buffer(self) -> None:
        self.file.seek(0)
        self._target.writelines(iter(lambda: self.file.read(CHUNK_BYTES), b""))
        self._target.flush()
        self.file.truncate(self.file.seek(0))

    def finish(self, durable: bool = False) -> StagedFile | None:
        """Flushes the output, and returns the staged file to commit; None for a stream."""
        staged = self._staged
        with _WriteErrors(self.path):
            self.file.write(self._compressor.flush() if self._compressor else self._empty_member)
            self.file.flush()
            if staged and self.replaces:
                _copy_permissions(staged.target, staged.temporary)
            if staged and (durable or self.replaces):
                os.fsync(self.file.fileno())  # otherwise a power failure could lose both versions
            if staged:
                self.file.close()
            elif self.file is not self._target:
                self._drain_buffer()
        self._staged = None
        return staged

    def commit(self, durable: bool = False) -> None:
        if staged := self.finish(durable):
            self._staged = staged  # `__exit__` removes it if the commit fails
            staged.commit()


@contextmanager
def replace_atomically(path: str) -> Iterator[Output]:
    """Yields an `Output` that replaces `path` on exit, unless the block raises."""
    with Output(path) as output:
        yield output
        output.commit()


def _create_file(path: str, mode: int) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _copy_permissions(original: str, copy: str) -> None:
    import shutil

    if hasattr(os, "chown"):
        status = os.stat(original)
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may change the owner
                os.chown(copy, *owner)
    shutil.copystat(original, copy)
    os.utime(copy)  # build tools and caches must see that it changed

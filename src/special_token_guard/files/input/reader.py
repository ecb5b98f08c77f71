"""Opens one input and reads it in chunks, with validation, decompression and decoding."""

import codecs
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from io import BufferedReader, BytesIO, FileIO
from itertools import chain
from operator import attrgetter
from typing import IO, TYPE_CHECKING, NamedTuple, Self, cast

from ..config import POLL_INTERVAL_SECONDS, Job, get_error_handler, get_utf8_error_handler
from ..results import STDIN, FileError
from .compression import CHUNK_BYTES, decompress
from .detection import (
    MAX_SIGNATURE_BYTES,
    Format,
    get_format_error,
    get_lfs_error,
    is_uncompressed_text,
    refine_format,
)
from .encodings import check_chunks, select_codec

if TYPE_CHECKING:
    from .members import ExpansionLimit

BOM = "\ufeff"
CHANGED_MESSAGE = "changed while it was read; run again when nothing writes to it"
_FLUSH_INTERVAL_SECONDS = 0.1  # the longest that rows or a line from a pipe are buffered
_SPOOL_BYTES = 1 << 23  # a larger temporary copy goes to disk
_get_version = attrgetter("st_size", "st_mtime_ns")  # changes with every write


class Source(NamedTuple):
    path: str  # as it is opened and reported; `STDIN` for standard input
    relative: str = ""  # its path in an output directory; by default its base name
    size: int = 0  # only for scheduling; 0 if unknown


def is_pipe(path: str) -> bool:
    """Whether `path` can be read only once: standard input, a pipe or a device."""
    return path == STDIN or (not os.path.isfile(path) and os.path.exists(path))


def is_descriptor(path: str) -> bool:
    """Whether `path` names a file descriptor of this process, which a spawned worker lacks."""
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))


def get_file_identity(file: str | int) -> tuple[int, int] | None:
    """Returns the device and inode of a path or descriptor, or None if it does not exist."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def decode_chunks(chunks: Iterable[bytes], codec: str) -> Iterator[str]:
    """Decodes `chunks` incrementally. In any chunk stream, an empty chunk marks an idle pipe."""
    decoder = codecs.getincrementaldecoder(codec)(get_error_handler(codec))
    try:
        yield from map(decoder.decode, chunks)
        if remainder := decoder.decode(b"", True):
            yield remainder
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise FileError(f"is not {codec} text ({cause}); check --encoding") from None


def inspect_head(
    path: str, file_format: Format, codec: str, head: bytes, is_ambiguous: bool
) -> tuple[Format, str]:
    """Returns the format and codec of a file that starts with `head`, or raises `FileError`.

    If `is_ambiguous`, only the name gave `file_format`, which `head` may refine.
    """
    if reason := get_lfs_error(head) or get_format_error(path, file_format, head):
        raise FileError(reason)
    if file_format.is_encoded_text:
        codec = select_codec(head, codec, file_format.is_markup)
    if is_ambiguous:
        file_format = refine_format(path, file_format, head, codec)
    return file_format, codec


class Input:
    """An open file or standard input. Raises `FileError` if its start contradicts its format."""

    format: Format
    status: os.stat_result | None  # only of a named, regular file
    file: BufferedReader
    _resources: ExitStack

    def __init__(self, path: str, job: Job) -> None:
        self._set_defaults(path, job, job.detect_format(path))
        with self._resources as resources:
            if path == STDIN:
                self.file = cast(BufferedReader, sys.stdin.buffer)
            else:
                self.file = resources.enter_context(BufferedReader(FileIO(path)))
                status = os.fstat(self.file.fileno())
                self.status = status if stat.S_ISREG(status.st_mode) else None
            is_ambiguous = bool(self.status) and not job.read_options.input_format
            if self.format.compression:  # an LFS pointer is never compressed, whatever its name
                self._wait_until_readable()
                if reason := get_lfs_error(self.file.peek()):
                    raise FileError(reason)
                # A repair would compress its output, as the name says.
                may_be_plain = is_ambiguous and not job.mode
                if may_be_plain and is_uncompressed_text(self.format, self.file.peek()):
                    self.format = Format("text", None)
            self.chunks = self._validate_head(self._iter_chunks(), is_ambiguous)
            self._resources = resources.pop_all()

    def _set_defaults(self, path: str, job: Job, file_format: Format) -> None:
        self.path = path
        self.format = file_format
        self.codec = job.codec
        self.position = 0  # in the file as stored
        self.status = None
        self.depth = 0  # the number of archives and messages around it
        self.limit: ExpansionLimit | None = None  # shared by all members of the outermost file
        self._job = job
        self._reported_position = 0
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def size(self) -> int:
        return self.status.st_size if self.status else 0

    def iter_text(self) -> Iterator[str]:
        return decode_chunks(self.chunks, self.codec)

    def iter_utf8(self) -> Iterator[bytes]:
        """Yields the chunks transcoded to UTF-8. `OutputEncoding.encode_block` reverses this."""
        if self.codec == "utf-8":
            return self.chunks
        return (
            text.encode("utf-8", get_utf8_error_handler(self.codec)) for text in self.iter_text()
        )

    @cached_property
    def seekable_path(self) -> str:
        """The file's path, or that of a temporary copy if it is a pipe or compressed."""
        if self.status and not self.format.compression:
            return self.path
        import tempfile

        directory = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="stg-"))
        copy = os.path.join(directory, "input")
        with open(copy, "wb") as file:
            file.writelines(self.chunks)
        return copy

    @cached_property
    def seekable_file(self) -> IO[bytes]:
        """The open file, or a temporary copy of what `chunks` has not yet yielded."""
        if self.status and not self.format.compression and not self.format.is_encoded_text:
            return self.file
        first, second = next(self.chunks, b""), next(self.chunks, b"")
        if not second:
            return BytesIO(first)
        if self.status and not self.format.compression:
            deque(self.chunks, maxlen=0)  # checks the encoding
            return self.file
        import tempfile

        copy: IO[bytes] = self._resources.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))  # noqa: SIM115
        for chunk in chain([first, second], self.chunks):
            copy.write(chunk)
        return copy

    def rewind_chunks(self) -> None:
        """Restarts `chunks`. The first call must precede any use of `chunks`."""
        file = self.seekable_file
        file.seek(0)
        self.chunks = iter(lambda: file.read(CHUNK_BYTES), b"")

    def take_progress(self) -> int:
        """Returns the stored bytes consumed since the previous call."""
        byte_count = max(0, self.position - self._reported_position)
        self._reported_position += byte_count
        return byte_count

    def _read_chunk(self, size: int = CHUNK_BYTES) -> bytes:
        """Reads up to `size` stored bytes, blocking only until some are available."""
        self._wait_until_readable()
        data = self.file.read1(size)
        self.position += len(data)
        return data

    def _read_exactly(self, size: int) -> bytes:
        """Reads `size` stored bytes, or fewer at the end of the file."""
        data = b""
        while len(data) < size and (chunk := self._read_chunk(size - len(data))):
            data += chunk
        return data

    def _wait_until_readable(self) -> None:
        """Polls until data is available; a blocking read would miss a dead worker or a signal."""
        while True:
            if self._job.state.poll_workers:
                self._job.state.poll_workers()
            if self.status or self._is_ready(timeout=POLL_INTERVAL_SECONDS) is not False:
                return

    def _iter_chunks(self) -> Iterator[bytes]:
        if self.format.compression:
            return decompress(self._read_exactly, self.format.compression)
        if self.status is None and (self.format.has_rows or self.format.kind == "text"):
            return self._iter_with_pauses()
        return iter(self._read_chunk, b"")

    def _validate_head(self, chunks: Iterator[bytes], is_ambiguous: bool) -> Iterator[bytes]:
        """Applies `inspect_head` to the first bytes, and returns `chunks`."""
        head = b""
        for chunk in chunks:
            head += chunk
            if len(head) >= MAX_SIGNATURE_BYTES or b"\n" in head:
                break
        self.format, self.codec = inspect_head(
            self.path, self.format, self.codec, head, is_ambiguous
        )
        chunks = chain([head], chunks)
        # A message declares the encoding of each of its parts.
        if self.format.is_encoded_text and not self.format.is_mail and self._job.mode != "unescape":
            return check_chunks(chunks, self.codec, self._job)
        return chunks

    def _iter_with_pauses(self) -> Iterator[bytes]:
        deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS
        while True:
            if not self._is_ready(timeout=deadline - time.monotonic()):
                yield b""
                self._wait_until_readable()
                deadline = time.monotonic() + _FLUSH_INTERVAL_SECONDS
            if not (chunk := self._read_chunk()):
                return
            yield chunk

    def _is_ready(self, timeout: float) -> bool | None:
        """Whether a read would return at once. None on Windows, which selects only sockets."""
        import select

        try:
            return bool(select.select([self.file], [], [], max(0, timeout))[0])
        except OSError, ValueError:  # ValueError: the descriptor is above `FD_SETSIZE`
            return None


def check_unchanged(path: str, status: os.stat_result | None) -> None:
    """Raises `FileError` if `path` changed since `status`, since a rewrite would lose new rows."""
    if status and _get_version(status) != _get_version(os.stat(path)):
        raise FileError(CHANGED_MESSAGE, path)

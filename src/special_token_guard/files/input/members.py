"""Opens the members of an archive, a message or a document, within limits on depth and size."""

from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader, RawIOBase
from typing import Any

from ..config import Job
from ..results import FileError
from .compression import CHUNK_BYTES, decompress
from .detection import Format, is_uncompressed_text
from .reader import Input

MAX_DEPTH = 8
FREE_EXPANSION_BYTES = 256_000_000
MAX_EXPANSION_RATIO = 200  # for the bytes beyond `FREE_EXPANSION_BYTES`
_MEMBER_COST_BYTES = 1024  # bounds the number of empty members


class LimitError(FileError):
    """The outermost file exceeds a limit, so none of its other members is read."""


class ExpansionLimit:
    """Counts the bytes that are unpacked from `root`, at all depths together."""

    def __init__(self, root: Input) -> None:
        self._root = root
        self._byte_count = 0

    def add_bytes(self, byte_count: int) -> None:
        """Raises `LimitError` if `byte_count` more bytes exceed the limit."""
        self._byte_count += byte_count
        stored_size = self._root.size or self._root.position
        if self._byte_count > (limit := FREE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * stored_size):
            raise LimitError(
                f"expands to over {limit:,} bytes, the limit for its size; unpack it and scan "
                "the files, or --exclude it"
            )

    def count_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.add_bytes(len(chunk))
            yield chunk


def get_limit(file: Input) -> ExpansionLimit:
    """Returns the limit that `file` shares with everything around it and inside it."""
    file.limit = file.limit or ExpansionLimit(file)
    return file.limit


class _ChunkStream(RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._remainder = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._remainder or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(data))
        buffer[:byte_count], self._remainder = data[:byte_count], data[byte_count:]
        return byte_count


def open_chunks(chunks: Iterable[bytes]) -> BufferedReader:
    """Returns a file object that reads `chunks`."""
    return BufferedReader(_ChunkStream(chunks))


def iter_chunks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(CHUNK_BYTES), b"")


class Member(Input):
    """The file `name` inside `parent`. `chunks` are its stored bytes, and are read only once."""

    def __init__(
        self, parent: Input, job: Job, name: str, file_format: Format, chunks: Iterator[bytes]
    ) -> None:
        self._set_defaults(name, job, file_format)
        self.depth = parent.depth + 1
        self.limit = get_limit(parent)
        if self.depth > MAX_DEPTH:
            raise LimitError(f"is nested over {MAX_DEPTH} levels deep; unpack it, or --exclude it")
        self.limit.add_bytes(_MEMBER_COST_BYTES)
        if compression := file_format.compression:
            stored = open_chunks(chunks)
            if is_uncompressed_text(file_format, stored.peek()):
                chunks = iter_chunks(stored.read)
            else:
                chunks = self.limit.count_chunks(decompress(stored.read, compression))
        self.chunks = self._validate_head(chunks, is_ambiguous=True)

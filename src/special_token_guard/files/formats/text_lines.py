"""Reads UTF-8 text as runs of whole lines, and decodes only those in which a token may start.

If no token spans lines, the bytes can be cut at any line end. With the `fast` extra, the matcher's
byte search lists the candidates in each chunk:

    a clean line      only counted, or in a rewrite copied
    a <b>tag</b>      the same, since the byte search rules `<b>` out
    a candidate       decoded and searched by `TextBlock`, which alone decides what is a token

`TextBlock` also reads all text without the extra, a chunk with many candidates, and a line that is
longer than a chunk.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

from ...processes import disable_native_threads
from ..config import Job, OutputEncoding
from ..input.reader import decode_chunks
from ..results import BlockResult, CleanSpan, Extent
from .text import TextBlock

_MAX_CANDIDATE_LINES = 16  # per chunk; with more, decoding the whole chunk is faster
MIN_HIT_GAP_BYTES = 256  # decoding is faster where Hyperscan's hits are denser on average
_MIN_NUMPY_BYTES = 128_000_000  # `bytes.count` reads this much while two workers import NumPy


class LineBlock(NamedTuple):
    """Chunks as from `cut_at_line_ends`, which start at the byte `offset` of their file.

    With `defers_counts`, a scan yields a `CleanSpan` for clean lines in place of an `Extent`.
    """

    chunks: Iterable[bytes]
    offset: int = 0
    defers_counts: bool = False
    weight: int = 0

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        chunks = iter(self.chunks)
        position = self.offset

        def iter_to_line_end(chunk: bytes) -> Iterator[bytes]:
            nonlocal position
            position += len(chunk)
            yield chunk
            while not chunk.endswith(b"\n") and (next_chunk := next(chunks, None)) is not None:
                position += len(chunk := next_chunk)
                yield chunk

        for chunk in filter(None, chunks):
            job.raise_input_size(position)
            for data, is_clean in _split_chunk(job, chunk):
                if not is_clean:
                    text = decode_chunks(iter_to_line_end(data), "utf-8")
                    yield from TextBlock(text, 0 if position else None).iter_results(job, encoding)
                    continue
                position += len(data)
                if job.mode:
                    yield encoding.encode_block(data)
                elif self.defers_counts:
                    yield CleanSpan(position - len(data), position)
                else:
                    yield measure_lines(job, data)


def _split_chunk(job: Job, chunk: bytes) -> list[tuple[bytes, bool]]:
    """Splits `chunk` at line ends. Returns each part, and whether it is known to have no token."""
    search = job.state.byte_search
    if not (search and job.may_skip_clean_text and chunk.endswith(b"\n")):
        return [(chunk, False)]
    offsets = search.find_candidates(chunk, 16 + len(chunk) // MIN_HIT_GAP_BYTES)
    # A rewrite judges by the surrounding lines whether a token is intended, so it needs them too.
    if offsets is None or (offsets and job.mode):
        return [(chunk, False)]
    parts: list[tuple[bytes, bool]] = []
    end = 0
    for offset in offsets:
        if offset >= end:
            if len(parts) == 2 * _MAX_CANDIDATE_LINES:
                return [(chunk, False)]
            start = chunk.rfind(b"\n", 0, offset) + 1
            parts.append((chunk[end:start], True))
            end = chunk.index(b"\n", offset) + 1
            parts.append((chunk[start:end], False))
    return [part for part in (*parts, (chunk[end:], True)) if part[0]]


def cut_at_line_ends(chunks: Iterable[bytes], uncut_byte_count: int = 0) -> Iterator[bytes]:
    """Yields the bytes of `chunks`, moving the start of an unfinished line to the next chunk.

    A chunk still ends in mid-line at the end of the input, at an idle pipe, and if it has no line
    end. The chunks within the first `uncut_byte_count` bytes are not cut.
    """
    line_start = b""
    for chunk in chunks:
        uncut_byte_count -= len(chunk)
        end = (chunk.rfind(b"\n") + 1 if uncut_byte_count < 0 else 0) or len(chunk)
        yield (
            chunk if end == len(chunk) and not line_start else line_start + memoryview(chunk)[:end]
        )
        line_start = chunk[end:]
    if line_start:
        yield line_start


def measure_lines(job: Job, data: bytes) -> Extent:
    """Returns the extent of the UTF-8 `data`. Characters are counted only for `indices`."""
    character_count = len(data.decode(errors="surrogateescape")) if job.read_options.indices else 0
    if job.state.input_size >= _MIN_NUMPY_BYTES and (numpy := _import_numpy()):
        # This is ten times as fast as `bytes.count`, which takes longer than the search.
        line_count = int(numpy.count_nonzero(numpy.frombuffer(data, numpy.uint8) == ord("\n")))
    else:
        line_count = data.count(b"\n")
    return Extent(line_count, 0, character_count)


@cache
def _import_numpy() -> ModuleType | None:
    try:
        with disable_native_threads():
            import numpy
    except ImportError:
        return None
    return numpy

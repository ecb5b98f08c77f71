"""Splits a large, uncompressed file into byte ranges of whole lines, which workers read themselves.

Counting lines costs about as much as searching them, and only a finding needs the count. So a scan
of text leaves clean lines uncounted until the file's first finding, and then reads them again.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from .config import Job, OutputEncoding
from .formats.text_lines import LineBlock, measure_lines
from .input.compression import CHUNK_BYTES
from .input.encodings import check_chunks
from .input.reader import CHANGED_MESSAGE, Input
from .pool import Pool
from .results import (
    BlockResult,
    CleanSpan,
    Extent,
    FileError,
    Findings,
    OutputChunk,
    RewriteStats,
)

_RANGE_BYTES = 1 << 20  # of a rewrite
_SCAN_RANGE_BYTES = 1 << 22
_LINE_SEARCH_BYTES = 1 << 16  # the maximum distance to a line break at which to split
_LOOKAHEAD_BYTES = 1 << 12  # the same, for a chunk


def read_ranges(
    job: Job, file: Input, pool: Pool, encoding: OutputEncoding
) -> Iterator[BlockResult]:
    """Yields the results of `file`'s ranges. All extents before a finding precede it."""
    uncounted: list[CleanSpan] = []
    has_finding = False
    blocks = (
        _RangeBlock(file.path, file.format.kind, start, end, not has_finding, weight)
        for start, end in _split_ranges(file, _RANGE_BYTES if job.mode else _SCAN_RANGE_BYTES)
        for weight in [end - start if job.mode else 1]
    )
    for result in pool.run_blocks(job, blocks, encoding):
        if isinstance(result, CleanSpan) and not job.mode:
            uncounted.append(result)
            yield Extent()  # lets the caller report progress
            continue
        if isinstance(result, Findings):
            has_finding = True
            count_blocks = [_CountBlock(file.path, *span) for span in uncounted]
            yield from pool.run_blocks(job, count_blocks, encoding)
            uncounted.clear()
        yield result


def _split_ranges(file: Input, step: int) -> Iterator[tuple[int, int]]:
    start = 0
    for offset in [*range(step, file.size - _LINE_SEARCH_BYTES, step), file.size]:
        file.file.seek(offset)
        line_rest = file.file.readline(_LINE_SEARCH_BYTES) if offset < file.size else b""
        if line_rest.endswith(b"\n") or offset == file.size:
            end = file.position = offset + len(line_rest)
            yield start, end
            start = end


class _RangeBlock(NamedTuple):
    path: str
    kind: str
    start: int
    end: int
    defers_counts: bool
    weight: int

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        results = self._read_lines(job, encoding)
        if not job.mode or encoding.compression or self.end - self.start > 2 * _RANGE_BYTES:
            return results
        return _omit_unchanged_output(results, CleanSpan(self.start, self.end))

    def _read_lines(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        chunks = _read_range(self.path, self.start, self.end)
        if job.mode != "unescape":
            chunks = check_chunks(chunks, "utf-8", job)
        if self.kind == "text":
            lines = LineBlock(chunks, self.start, self.defers_counts)
            yield from _merge_measurements(lines.iter_results(job, encoding))
            return
        from .formats.jsonl import split_lines

        for block in filter(None, split_lines(chunks, starts_file=not self.start)):
            yield from block.iter_results(job, encoding)


def _omit_unchanged_output(
    results: Iterator[BlockResult], span: CleanSpan
) -> Iterator[BlockResult]:
    """Yields `results`, with `span` in place of output that equals it. The caller copies that."""
    held: list[BlockResult] = []
    try:
        for result in results:
            held.append(result)
            if isinstance(result, RewriteStats) and result.changed:
                break
        else:
            output_size = sum(len(item.data) for item in held if isinstance(item, OutputChunk))
            if output_size == span.end - span.start:
                held = [span, *(item for item in held if not isinstance(item, OutputChunk))]
    except FileError:
        yield from held  # its line number is relative to these extents
        raise
    yield from chain(held, results)


class _CountBlock(NamedTuple):
    """Measures a `CleanSpan`."""

    path: str
    start: int
    end: int
    weight: int = 1

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        chunks = _read_range(self.path, self.start, self.end)
        return _merge_measurements(measure_lines(job, chunk) for chunk in chunks)


def _read_range(path: str, start: int, end: int) -> Iterator[bytes]:
    """Yields the range in chunks, each cut after its last line break if it has one."""
    with open(path, "rb", buffering=0) as file:
        while start < end:
            # Reading up to a line break saves the copy that cutting the chunk would make.
            stop = file.seek(min(start + CHUNK_BYTES, end))
            stop += file.read(min(_LOOKAHEAD_BYTES, end - stop)).find(b"\n") + 1
            if not (chunk := file.read(stop - file.seek(start))):
                raise FileError(CHANGED_MESSAGE)
            chunk = chunk[: chunk.rfind(b"\n") + 1] or chunk
            start += len(chunk)
            yield chunk


def _merge_measurements(results: Iterator[BlockResult]) -> Iterator[BlockResult]:
    """Yields `results`, with each run of extents or of uncounted spans as one result."""
    pending: Extent | CleanSpan | None = None
    for result in results:
        if isinstance(result, Extent) and isinstance(pending, Extent):
            pending = Extent(*map(sum, zip(pending, result, strict=True)))
        elif isinstance(result, CleanSpan) and isinstance(pending, CleanSpan):
            pending = CleanSpan(pending.start, result.end)
        else:
            if pending:
                yield pending
            pending = result if isinstance(result, Extent | CleanSpan) else None
            if not pending:
                yield result
    if pending:
        yield pending

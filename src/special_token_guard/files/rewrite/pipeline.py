"""Takes the blocks of one input through the checks of the whole file, and into an output."""

import os
from collections.abc import Iterable, Iterator, Sequence

from ..config import Job, OutputEncoding
from ..input.compression import CHUNK_BYTES
from ..input.detection import Format, detect_format
from ..input.reader import Input, Source, check_unchanged
from ..output.atomic import Output
from ..pool import Pool
from ..results import (
    BlockResult,
    CleanSpan,
    EditRecords,
    FileError,
    OutputChunk,
    RewriteStats,
)
from ..scheduler import read_file

_COMPRESSION_RATIO = 4  # of ordinary text


def open_output(job: Job, path: str | None, permissions: int, is_buffered: bool = False) -> Output:
    uses_input_format = job.rewrite_options.in_place or job.rewrite_options.mirror
    file_format = job.detect_format(path or "") if uses_input_format else detect_format(path or "")
    path = os.devnull if job.rewrite_options.dry_run else path
    return Output(path, permissions, file_format.compression, job.run_id, is_buffered)


def rewrite_input(
    job: Job, file: Input, pool: Pool, output: Output, repairs_model_files: bool
) -> Iterator[BlockResult]:
    results = read_file(job, file, pool, OutputEncoding(file.codec, output.compression))
    if file.status:
        results = _check_before_change(job, file.path, results, repairs_model_files)
        results = _copy_unchanged_spans(file, results, job.rewrite_options.in_place)
    if file.format.is_columnar:
        from ..formats.arrow.files import write_batches

        if output.compression:
            raise FileError("is Arrow in a compressed file, which is not repaired; unpack it first")
        results = write_batches(job, file, results, output)
    yield from results
    if not output.is_stream:
        check_unchanged(file.path, file.status)


def _check_before_change(
    job: Job, path: str, results: Iterator[BlockResult], repairs_model_files: bool
) -> Iterator[BlockResult]:
    """Yields `results`, and checks the whole file `path` at the first change or error."""

    def check_whole_file() -> None:
        from ..checks.whole_file import check_file  # imports several parsers

        check_file(job, path, repairs_model_files)

    try:
        for result in results:
            if isinstance(result, EditRecords) or (
                isinstance(result, RewriteStats) and result.changed
            ):
                break
            yield result
        else:
            return
    except FileError:  # as from `--drop`, which a tokenizer has no rows for
        if job.detect_format(path).kind == "json":
            check_whole_file()
        raise
    check_whole_file()
    yield result
    yield from results


def _copy_unchanged_spans(
    file: Input, results: Iterator[BlockResult], is_in_place: bool
) -> Iterator[BlockResult]:
    """Yields `results`, with the bytes of `file` for each span that a worker has left unchanged.

    That is cheaper than receiving them from the worker. If `is_in_place`, nothing is copied before
    the first change, so a clean file needs no disk space.
    """
    deferred_end = 0 if is_in_place else None  # of the span from the start that is not yet copied
    for result in results:
        if isinstance(result, CleanSpan):
            if result.start == deferred_end:
                deferred_end = result.end
            else:
                yield from _read_span(file, *result)
            continue
        is_change = isinstance(result, RewriteStats) and result.changed
        if deferred_end is not None and (is_change or isinstance(result, OutputChunk)):
            yield from _read_span(file, 0, deferred_end)
            deferred_end = None
        yield result


def _read_span(file: Input, start: int, end: int) -> Iterator[OutputChunk]:
    for offset in range(start, end, CHUNK_BYTES):
        file.file.seek(offset)
        data = file.file.read(min(CHUNK_BYTES, end - offset))
        check_unchanged(file.path, file.status)  # so these are the bytes that were searched
        yield OutputChunk(data, not data.endswith(b"\n"))


def write_results(
    results: Iterable[BlockResult],
    output: Output,
    stats: RewriteStats,
    sources: Sequence[Source],
    file_format: Format,
) -> Iterator[BlockResult]:
    """Writes the chunks of `sources` to `output`, sums their `stats`, and yields the rest."""
    for result in results:
        if isinstance(result, OutputChunk):
            output.write(result.data, result.has_open_line)
        elif isinstance(result, RewriteStats):
            stats.add(result)
            output.passes_through &= not result.changed
        elif isinstance(result, EditRecords):
            yield result._replace(path=sources[0].path)
        else:
            yield result
    if 2 * stats.broken > stats.rows:
        raise FileError("most of its rows are broken; check --input-format")
    count_files(stats, sources, file_format)


def count_files(stats: RewriteStats, sources: Sequence[Source], file_format: Format) -> None:
    stats.files, stats.changed = len(sources), min(1, stats.changed)
    if not file_format.has_rows:
        stats.text_file_count = len(sources)
        expansion = _COMPRESSION_RATIO if file_format.compression else 1
        stats.text_byte_count = expansion * sum(source.size for source in sources)

"""Rewrites all inputs to one output: standard output, or one file."""

from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby

from ...core.errors import GuardError
from ..config import Job, OutputEncoding
from ..formats.text import TextBlock
from ..input.failures import convert_failure
from ..input.reader import Input, Source, decode_chunks
from ..output.atomic import Output
from ..pool import Pool
from ..results import (
    BlockResult,
    Completion,
    EditRecord,
    EditRecords,
    FileError,
    Progress,
    RewriteStats,
)
from ..scheduler import estimate_work
from .pipeline import rewrite_input, write_results


def rewrite_to_stream(
    job: Job, sources: Sequence[Source], output: Output, repairs_model_files: bool
) -> Generator[BlockResult]:
    """Rewrites all `sources` into `output`. Stops at the first error, which would leave a gap."""
    job.raise_input_size(sum(source.size for source in sources))
    with Pool(job.read_options.jobs, sum(estimate_work(job, s) for s in sources)) as pool:
        for is_text, group in groupby(sources, lambda s: job.detect_format(s.path).kind == "text"):
            for run_sources in [list(group)] if is_text else ([source] for source in group):
                stats = RewriteStats()
                try:
                    with Input(run_sources[0].path, job) as file:
                        encoding = OutputEncoding(file.codec, output.compression)
                        if output.has_open_line:  # terminate the previous file's last line
                            output.write(encoding.make_encoder()("\n", True))
                        results = rewrite_input(job, file, pool, output, repairs_model_files)
                        if len(run_sources) > 1:
                            results = _rewrite_concatenated(job, file, run_sources[1:], encoding)
                        yield from write_results(results, output, stats, run_sources, file.format)
                except BaseException as error:
                    yield convert_failure(error, run_sources[0].path)
                    return
                yield Completion(run_sources[0].path, stats)


def _rewrite_concatenated(
    job: Job, first: Input, other_sources: list[Source], encoding: OutputEncoding
) -> Iterator[BlockResult]:
    """Rewrites text files as one stream, since a token or a character can span two files."""
    byte_count = line_count = 0
    starts: list[tuple[int, str]] = []  # the lines before each file, and its path
    line_end = "\n".encode(first.codec)

    def relocate_record(record: EditRecord) -> EditRecord:
        line = record.line or 1
        offset, path = starts[bisect_left(starts, (line,)) - 1]
        return record._replace(line=line - offset, path=path)

    def iter_chunks() -> Iterator[bytes]:
        nonlocal byte_count, line_count
        for path in [None, *(source.path for source in other_sources)]:
            try:
                with Input(path, job) if path else first as file:
                    if file.codec != first.codec:
                        raise FileError(f"is {file.codec}, unlike the first file; repair it alone")
                    starts.append((line_count, file.path))
                    for chunk in file.chunks:
                        line_count += (
                            chunk.count(line_end) if job.rewrite_options.lists_edits else 0
                        )
                        byte_count += file.take_progress()
                        yield chunk
            except (GuardError, OSError) as error:
                raise FileError.from_exception(error, path or first.path) from None

    for result in TextBlock(decode_chunks(iter_chunks(), first.codec)).iter_results(job, encoding):
        if isinstance(result, EditRecords):
            result = EditRecords(list(map(relocate_record, result.records)))
        yield from (result, Progress(byte_count))
        byte_count = 0

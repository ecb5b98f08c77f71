"""Splits inputs into blocks, distributes them, and makes their results relative to the file."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .config import Block, Job, OutputEncoding, get_utf8_error_handler
from .formats.text import TextBlock, scan_small_text
from .formats.text_lines import LineBlock, cut_at_line_ends
from .input.detection import Format
from .input.failures import convert_failure
from .input.reader import Input, Source, is_descriptor, is_pipe
from .pool import Pool
from .ranges import read_ranges
from .results import (
    MAX_BROKEN_ROWS,
    BlockResult,
    EditRecords,
    Extent,
    FileError,
    Findings,
    Occurrence,
    Progress,
    Skip,
)
from .small_files import MAX_SMALL_FILE_BYTES, find_clean_files

_LARGE_FILE_BYTES = 1 << 23  # a larger file is split among workers
_UNCUT_BYTES = 1 << 20  # a rewrite judges the markup of a short text as a whole
_BATCH_BYTES = 1 << 20  # of small files in one block
# A large scan gets larger blocks, as each costs a worker about a millisecond of waiting.
_MAX_SCAN_BATCH_BYTES = 1 << 23
_MIN_BATCHES_PER_WORKER = 8  # so that the workers finish together
_OPEN_COST_BYTES = 1 << 13  # the cost of opening a file, as equivalent text

FileHandler = Callable[[Job, Source, Pool], Iterator[BlockResult]]
# Takes the place of a `FileHandler` for a small text file with no token, and gets its content.
CleanFileHandler = Callable[[Job, Source, bytes], Iterable[BlockResult]]


def _split_blocks(job: Job, file: Input) -> Iterable[Block | None]:
    """Returns the blocks of `file` in order, with `None` where a pipe is idle."""
    kind = file.format.kind
    if kind == "text" and _has_independent_lines(job, file):
        return [LineBlock(cut_at_line_ends(file.chunks, _UNCUT_BYTES if job.mode else 0))]
    if kind == "text":
        return [TextBlock(file.iter_text())]
    if not file.format.has_rows:
        from .formats.whole_file import WholeFileBlock

        return [WholeFileBlock(file)]
    if file.format.is_columnar:
        from .formats.arrow.files import split_batches

        return split_batches(job, file)
    if kind in ("csv", "tsv"):
        from .formats.csv import split_table

        return split_table(job, file.iter_text(), kind)
    if kind == "json":
        from .formats.json import split_document

        return split_document(job, file.iter_text())
    from .formats.jsonl import split_lines

    return split_lines(file.iter_utf8(), get_utf8_error_handler(file.codec))


def _has_independent_lines(job: Job, file: Input) -> bool:
    kind = file.format.kind
    # `scrub` removes the line break after a role word, and so can join two lines into a token.
    is_line_safe_text = kind == "text" and not job.guard.matcher.spans_lines and job.mode != "scrub"
    return file.codec == "utf-8" and (is_line_safe_text or kind == "jsonl")


def _has_ranges(job: Job, file: Input) -> bool:
    """Whether workers can each read a part of `file`, and it is large enough for that to pay."""
    is_seekable = not (file.format.compression or is_descriptor(file.path))
    return file.size >= _LARGE_FILE_BYTES and is_seekable and _has_independent_lines(job, file)


def read_file(job: Job, file: Input, pool: Pool, encoding: OutputEncoding) -> Iterator[BlockResult]:
    """Yields the results of `file`'s blocks, with its path and file-relative locations."""
    results = (
        read_ranges(job, file, pool, encoding)
        if _has_ranges(job, file)
        else pool.run_blocks(job, _split_blocks(job, file), encoding)
    )
    if file.format.is_columnar:
        # PyArrow is imported by now, but opening a Feather file would start its I/O threads.
        pool.start_workers_early(job)
    path = file.path
    line_offset = row_offset = character_offset = 0

    def relocate_occurrence(occurrence: Occurrence) -> Occurrence:
        finding, before, after, line, column, end_line, end_column, row, field, part, _, member = (
            occurrence
        )
        if character_offset and field is None:
            finding = finding._replace(index=finding.index + character_offset)
        span = line and line + line_offset, column, end_line and end_line + line_offset, end_column
        return Occurrence(
            finding, before, after, *span, row and row + row_offset, field, part, path, member
        )

    try:
        for result in results:
            match result:
                case Extent():
                    line_offset += result.line_count
                    row_offset += result.row_count
                    character_offset += result.character_count
                case Findings():
                    yield Findings(list(map(relocate_occurrence, result.occurrences)))
                case FileError():
                    yield FileError.from_exception(result, path, line_offset)
                case EditRecords():
                    yield result.shift_by(line_offset, row_offset)
                case Skip():  # a member's path already has a "!" in front
                    yield result._replace(path=path + result.path)
                case _:
                    yield result
            if byte_count := file.take_progress():
                yield Progress(byte_count)
    except FileError as error:
        raise FileError.from_exception(error, path, line_offset) from None


def scan_input(job: Job, file: Input, pool: Pool) -> Iterator[BlockResult]:
    """Yields the results of scanning `file`, which may be a member of an archive."""
    if job.read_options.check_rows and not (file.format.has_rows or file.format.is_archive):
        yield Skip("non-dataset file", file.path)
        return
    if 0 < file.size <= MAX_SMALL_FILE_BYTES and file.format == ("text", None):
        if occurrences := scan_small_text(job, "".join(file.iter_text()), file.path):
            yield Findings(occurrences)
        yield Progress(file.take_progress())
        return
    error_count = 0
    for result in read_file(job, file, pool, OutputEncoding()):
        error_count += isinstance(result, FileError) and file.format.has_rows
        if error_count > MAX_BROKEN_ROWS and isinstance(result, FileError):
            reason = "too many broken rows, so the rest is unchecked; check --input-format"
            raise FileError(reason, line=result.line)
        yield result


class _FileBatch(NamedTuple):
    """Whole files as one block. An error is yielded as a result, and ends only its own file."""

    handle_file: FileHandler
    handle_clean_file: CleanFileHandler | None
    sources: list[Source]
    pool: Pool
    weight: int

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        byte_count = 0  # consecutive clean files share one `Progress`
        has_many_files = len(self.sources) > 1
        clean = (
            find_clean_files(job, self.sources)
            if has_many_files and job.may_skip_clean_text
            else {}
        )
        for index, source in enumerate(self.sources):
            try:
                results: Iterable[BlockResult] = ()
                if index not in clean:
                    results = self.handle_file(job, source, self.pool)
                else:
                    byte_count += source.size
                    if self.handle_clean_file:
                        results = self.handle_clean_file(job, source, clean[index])
                for result in results:
                    if isinstance(result, Progress) and has_many_files:
                        byte_count += result.byte_count
                    else:
                        yield from (Progress(byte_count), result) if byte_count else (result,)
                        byte_count = 0
            except BaseException as error:
                yield convert_failure(error, source.path)
        yield Progress(byte_count)


def _is_container(file_format: Format) -> bool:
    """Whether one process reads all parts of such a file."""
    return file_format.is_document or file_format.is_archive or file_format.is_mail


def estimate_work(job: Job, source: Source) -> int:
    """Returns the size in bytes of plain text that would take as long as `source`."""
    file_format = job.detect_format(source.path)
    return _OPEN_COST_BYTES + source.size * (
        30 if _is_container(file_format) else 4 if file_format.compression else 1
    )


def process_files(
    job: Job,
    sources: Sequence[Source],
    handle_file: FileHandler,
    handle_clean_file: CleanFileHandler | None = None,
) -> Generator[BlockResult]:
    """Yields the results of `handle_file` for each of `sources`, in order.

    A file large enough to outlast the others is read in this process, and its blocks are
    distributed. Other files go to workers whole, in batches. There, a small text file with no
    token goes to `handle_clean_file`, or without that has no results.
    """
    make_batch = partial(_FileBatch, handle_file, handle_clean_file)
    work_estimates = [estimate_work(job, source) for source in sources]
    total = sum(work_estimates)

    def should_run_locally(source: Source, work: int) -> bool:
        if is_descriptor(source.path):
            return True
        if work < _LARGE_FILE_BYTES or _is_container(job.detect_format(source.path)):
            return len(sources) == 1 or (not source.size and is_pipe(source.path))
        # Decompression is serial, so a compressed file gains less from being split.
        return work * (2 if job.detect_format(source.path).compression else 4 * pool.jobs) > total

    def iter_batches() -> Iterator[_FileBatch]:
        batch: list[Source] = []
        size = 0
        share = 0 if job.mode else total // (_MIN_BATCHES_PER_WORKER * pool.jobs)
        max_size = max(_BATCH_BYTES, min(share, _MAX_SCAN_BATCH_BYTES))
        for source, work in zip(sources, work_estimates, strict=True):
            is_local = should_run_locally(source, work)
            if batch and (is_local or size + work > max_size):
                yield make_batch(batch, pool, 1)
                batch, size = [], 0
            if is_local:
                yield make_batch([source], pool, 0)
            else:
                batch.append(source)
                size += work
        if batch:
            yield make_batch(batch, pool, 1)

    job.raise_input_size(sum(source.size for source in sources))  # before workers are forked
    with Pool(job.read_options.jobs, total) as pool:
        yield from pool.run_blocks(job, iter_batches(), OutputEncoding())

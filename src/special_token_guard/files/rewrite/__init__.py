"""Rewrites files to standard output, to new files or in place.

Whether a token is stray or intended is known only when all rows are counted. So each output is
staged beside its target, or buffered if it is a stream, and all are committed when the run ends.
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from ...core.errors import GuardError
from ...guard import Guard
from ..config import Job, ProgressCallback, ReadOptions, RewriteOptions
from ..input.detection import detect_format
from ..input.reader import Source
from ..intended_markup import MarkupDetector
from ..output.commit import Committer, EditCallback
from ..output.destinations import get_common_permissions, get_destination, validate_destinations
from ..output.quarantine import choose_quarantine_format, open_quarantine
from ..output.sidecars import is_derived
from ..results import (
    BlockResult,
    Completion,
    DroppedRows,
    EditRecords,
    FileError,
    Progress,
    RewriteStats,
    Scopes,
    Skip,
)
from ..row_search import is_kept_in_any_row
from ..scheduler import process_files
from .pipeline import open_output
from .to_files import keep_clean_file, remove_uncommitted, rewrite_to_file
from .to_stream import rewrite_to_stream


class _NothingToCommit(Exception):
    """Unwinds the `with` blocks of the outputs, which remove their temporary files."""


def rewrite_files(
    guard: Guard,
    sources: Sequence[Source],
    read_options: ReadOptions | None = None,
    options: RewriteOptions | None = None,
    on_progress: ProgressCallback | None = None,
    on_edit: EditCallback | None = None,
    unread: Sequence[Source] = (),
) -> RewriteStats:
    """Rewrites `sources` and returns the totals. A file that fails is unchanged and in `errors`.

    Conflicting options, and tokens that look intended, raise before anything is written. `on_edit`
    gets each edit once its file is committed. An output directory also gets a copy of `unread`.
    """
    read_options = read_options or ReadOptions()
    options = (options or RewriteOptions())._replace(lists_edits=on_edit is not None)
    options = validate_destinations(sources, read_options, options)
    formats = [detect_format(source.path, read_options.input_format) for source in sources]
    job = Job(guard, read_options, options, choose_quarantine_format(options.quarantine, formats))
    total = RewriteStats()
    with suppress(_NothingToCommit), ExitStack() as stack:
        committer = stack.enter_context(closing(Committer(job, total, on_edit)))
        stream = None
        # `--force` is often meant for a dataset, which can have a tokenizer beside it.
        repairs_model_files = options.force and len(sources) == 1
        if options.in_place or options.mirror:
            # A file that is named twice would be staged twice under one name.
            by_target = {get_destination(source, options): source for source in sources}
            derived = [source for source in by_target.values() if is_derived(source.path)]
            total.skipped += (Skip("checksum or cache file", source.path) for source in derived)
            sources = [source for source in by_target.values() if not is_derived(source.path)]
            # An unread copy must never replace a repaired file.
            unread = [s for s in unread if get_destination(s, options) not in by_target] + derived
            stack.enter_context(remove_uncommitted(job, sources, total))
            stack.callback(committer.update_sidecars, [*sources, *unread])
            handle_file = partial(rewrite_to_file, repairs_model_files=repairs_model_files)
            results = process_files(job, sources, handle_file, keep_clean_file)
        else:
            permissions = get_common_permissions(sources)
            stream = open_output(job, options.output, permissions, job.checks_markup)
            stack.enter_context(stream)
            stream.passes_through = not any(file_format.has_rows for file_format in formats)
            results = rewrite_to_stream(job, sources, stream, repairs_model_files)
        try:
            completions = _collect_results(job, sources, results, committer, on_progress)
        except GuardError as error:
            if stream and stream.has_passed_through:
                error.add_note(f"except that {stream.path} has the text before the first token")
            raise
        if stream:
            stream.commit()
        for completion in completions:
            committer.commit_file(completion)
        left = set(total.model_files)
        committer.copy_files([*unread, *(source for source in sources if source.path in left)])
    return total


def _collect_results(
    job: Job,
    sources: Sequence[Source],
    results: Generator[BlockResult],
    committer: Committer,
    on_progress: ProgressCallback | None,
) -> list[Completion]:
    """Consumes `results`, makes the checks of the whole run, and returns the files to commit."""
    options, total = job.rewrite_options, committer.total
    is_stream = not (options.in_place or options.mirror)
    defers_commit = is_stream or job.checks_markup or job.read_options.fields or options.quarantine
    detector = MarkupDetector()
    scopes: set[str] = set()
    completions: list[Completion] = []
    # The quarantine is committed first, so that no dropped row can be lost.
    with open_quarantine(job, sources, job.checks_markup) as write_dropped, closing(results):
        for result in results:
            match result:
                case FileError():
                    total.errors.append(result)
                case Skip():
                    total.skipped.append(result)
                case Scopes():
                    scopes |= result.names
                case Progress() if on_progress and result.byte_count:
                    on_progress(result.byte_count)
                case EditRecords():
                    committer.add_records(result)
                case DroppedRows() if write_dropped:
                    write_dropped(result)
                case Completion() if defers_commit:
                    completions.append(result)
                    if job.checks_markup:
                        detector.add_file(result.path, result.stats)
                case Completion():
                    committer.commit_file(result)
        if total.errors and (is_stream or not (completions or total.files)):
            raise _NothingToCommit
        if field_errors := job.check_fields(scopes):
            total.errors += field_errors
            raise _NothingToCommit
        detector.refuse_intended(partial(is_kept_in_any_row, job, sources))
    return completions

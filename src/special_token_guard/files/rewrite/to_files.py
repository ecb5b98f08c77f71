"""Rewrites each input to a file of its own: in place, or in an output directory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..config import Job
from ..input.reader import Input, Source, get_file_identity
from ..output.atomic import StagedFile
from ..output.destinations import get_destination
from ..pool import Pool
from ..results import (
    BlockResult,
    Completion,
    ModelFileError,
    RewriteStats,
)
from .pipeline import count_files, open_output, rewrite_input, write_results


@contextmanager
def remove_uncommitted(job: Job, sources: Sequence[Source], total: RewriteStats) -> Iterator[None]:
    """On exit, removes uncommitted temporary files and the directories created only for them."""
    targets = [get_destination(source, job.rewrite_options) for source in sources]
    new_directories = set()
    for directory in set(map(os.path.dirname, targets)):
        while directory and not os.path.exists(directory):
            new_directories.add(directory)
            directory = os.path.dirname(directory)
    try:
        yield
    finally:
        for target in (
            targets if total.files < len(sources) and not job.rewrite_options.dry_run else ()
        ):
            StagedFile(target, job.run_id).discard()
        for directory in sorted(new_directories, reverse=True):
            with suppress(OSError):
                os.rmdir(directory)


def rewrite_to_file(
    job: Job, source: Source, pool: Pool, repairs_model_files: bool
) -> Iterator[BlockResult]:
    target = get_destination(source, job.rewrite_options)
    stats = RewriteStats()
    staged = None
    try:
        with (
            Input(source.path, job) as file,
            open_output(job, target, file.status.st_mode if file.status else 0o666) as output,
        ):
            results = rewrite_input(job, file, pool, output, repairs_model_files)
            yield from write_results(results, output, stats, [source], file.format)
            if stats.changed or not job.rewrite_options.in_place:
                staged = output.finish()
            if (
                staged
                and output.replaces
                and get_file_identity(target) == get_file_identity(source.path)
            ):
                staged.replaces = file.status
    except ModelFileError:
        stats = RewriteStats()
        stats.model_files.append(source.path)
    yield Completion(source.path, stats, staged)


def keep_clean_file(job: Job, source: Source, data: bytes) -> Iterator[BlockResult]:
    """Completes a text file whose content, `data`, has no token."""
    stats, staged = RewriteStats(), None
    count_files(stats, [source], job.detect_format(source.path))
    if not job.rewrite_options.in_place:
        target, status = get_destination(source, job.rewrite_options), os.stat(source.path)
        with open_output(job, target, status.st_mode) as output:
            # If the target is the source itself, `data` could overwrite a more recent write.
            if not (output.replaces and os.path.samefile(target, source.path)):
                output.write(data)
                staged = output.finish()
    yield Completion(source.path, stats, staged)

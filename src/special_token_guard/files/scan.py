"""Finds the tokens in files."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from ..guard import Guard
from .config import Job, ReadOptions
from .input.reader import Input, Source
from .pool import Pool
from .results import BlockResult, FileError, Scopes
from .scheduler import process_files, scan_input


def scan_files(
    guard: Guard, sources: Sequence[Source], read_options: ReadOptions | None = None
) -> Generator[BlockResult]:
    """Yields the findings, errors, skips and progress of `sources`, in order."""
    job = Job(guard, read_options or ReadOptions())
    scopes: set[str] = set()
    has_error = False
    with closing(process_files(job, sources, _scan_file)) as results:
        for result in results:
            if isinstance(result, Scopes):
                scopes |= result.names
            else:
                has_error = has_error or isinstance(result, FileError)
                yield result
    if sources and not has_error:
        yield from job.check_fields(scopes)


def _scan_file(job: Job, source: Source, pool: Pool) -> Iterator[BlockResult]:
    with Input(source.path, job) as file:
        yield from scan_input(job, file, pool)

"""Runs blocks in worker processes, and yields their results in block order.

A worker returns all of a block's results at once, so they must fit in memory. If they exceed its
limit, as with a million findings, the block runs again in the main process, which streams them. So
does a block that raises, so that its error follows the results that preceded it.

Workers are forked only while this process has one OS thread. They then inherit the imported modules
and the compiled prefilter. Otherwise they are spawned, and build both themselves.
"""

import gc
import os
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from ..core.errors import GuardError
from ..processes import is_single_threaded
from .config import Block, Job, OutputEncoding, WorkerError
from .results import BlockResult, FileError

if TYPE_CHECKING:
    from .workers import Task, Workers

MIN_PARALLEL_BYTES = 1 << 21  # less work finishes before workers would have started
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # for a single-threaded process
_MAX_BLOCK_WEIGHT = 1 << 23  # a larger block runs locally; sending copies it several times
_MAX_PENDING_WEIGHT = 1 << 25  # of all blocks submitted to workers
_RESULT_BUFFER_BYTES = 1 << 22  # a worker's results may take this plus twice the block's weight

type _PickledResults = list[bytes] | None  # None if the main process has to run the block


def raise_gc_threshold() -> None:
    """Collects garbage less often, as rows and tries are many small objects without cycles.

    This is process-wide, so only the CLI and workers call it.
    """
    gc.set_threshold(50_000)


class Pool:
    """Runs blocks on up to `jobs` workers, which start once there is enough work.

    `work` is the inputs' size in bytes, if known, plus the cost of opening and decompressing them.
    Leaving the `with` block stops the workers, and raises `FileError` if one has died.
    """

    def __init__(self, jobs: int | None, work: int = 0) -> None:
        self.jobs = jobs or os.process_cpu_count() or 1
        self._work = work
        self._workers: Workers[_PickledResults] | None = None

    def __reduce__(self) -> tuple[type[Pool], tuple[int]]:
        return Pool, (1,)  # a worker has no workers of its own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._workers and error is None:
                self._workers.check_processes()
        except WorkerError as worker_error:
            error = worker_error
        finally:
            if self._workers:
                self._workers.stop()
        if isinstance(error, WorkerError):
            raise FileError(str(error)) from None

    def start_workers_early(self, job: Job) -> None:
        """Starts the workers now if the inputs are large enough to need them."""
        if self.jobs > 1 and self._work >= MIN_PARALLEL_BYTES:
            self._get_workers(job)

    def run_blocks(
        self, job: Job, blocks: Iterable[Block | None], encoding: OutputEncoding
    ) -> Generator[BlockResult]:
        """Yields the results of `blocks` in order. A `None` block flushes all pending results."""
        pending: deque[tuple[Block, Task[_PickledResults]]] = deque()

        def collect_results(max_pending: int) -> Iterator[BlockResult]:
            while (
                len(pending) > max_pending
                or sum(block.weight for block, _ in pending) > _MAX_PENDING_WEIGHT
            ):
                import pickle

                block, task = pending.popleft()
                pickled = self._get_workers(job).wait_for_result(task)
                yield from (
                    block.iter_results(job, encoding)
                    if pickled is None
                    else map(pickle.loads, pickled)
                )

        try:
            for block in _defer_error(blocks):
                if block is not None and self._should_offload(block):
                    pending.append((block, self._get_workers(job).submit_task(block, encoding)))
                    yield from collect_results(2 * self.jobs)
                    continue
                yield from collect_results(0)
                if block is not None:
                    yield from block.iter_results(job, encoding)
            yield from collect_results(0)
        finally:
            for _, task in pending:
                task.is_cancelled = True

    def _should_offload(self, block: Block) -> bool:
        """Adds `block` to the total work, and returns whether a worker should run it."""
        self._work += block.weight
        return (
            self.jobs > 1
            and 0 < block.weight <= _MAX_BLOCK_WEIGHT
            and self._work >= MIN_PARALLEL_BYTES
        )

    def _get_workers(self, job: Job) -> Workers[_PickledResults]:
        """Returns the workers, starting them on the first call."""
        if self._workers is None:
            from .workers import Workers

            self._workers = Workers()
            self._workers.start(partial(_run_block, job), self.jobs, _choose_start_method())
            job.state.poll_workers = self._workers.poll_processes
        return self._workers


def _choose_start_method() -> str:
    return _START_METHOD if is_single_threaded() else "spawn"


class _ErrorBlock(NamedTuple):
    error: Exception
    weight: int = 0

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterable[BlockResult]:
        raise self.error


def _defer_error(blocks: Iterable[Block | None]) -> Iterator[Block | None]:
    """Yields `blocks`, turning a read error into a last block so that it is raised in order."""
    try:
        yield from blocks
    except (GuardError, OSError) as error:
        yield _ErrorBlock(error)


def _run_block(job: Job, block: Block, encoding: OutputEncoding) -> _PickledResults:
    """Returns the results of `block` in a worker, pickled to keep them small while queued."""
    import pickle

    raise_gc_threshold()
    job.raise_input_size()  # a spawned worker has inherited no database
    results = []
    remaining_bytes = _RESULT_BUFFER_BYTES + 2 * block.weight
    try:
        for result in block.iter_results(job, encoding):
            results.append(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
            remaining_bytes -= len(results[-1])
            if remaining_bytes < 0:
                return None
    except Exception:  # the main process runs the block again, and raises the error in order
        return None
    return results

"""Supervise the worker processes that share one listening socket."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from ..policy.logging import log
from ..processes import enable_safe_path, start_parent_watchdog

SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def run_workers(
    run_worker: Callable[[int], None],
    worker_count: int,
    on_exit: Callable[[int], None],
    on_stop: Callable[[], None],
) -> None:
    """Calls `run_worker(index)` in `worker_count` processes, and restarts any that exits.

    `on_exit(index)` is called before each restart.
    The first SIGTERM or SIGINT calls `on_stop` and lets requests finish; a second kills them all.
    """
    workers: dict[int, BaseProcess] = {}
    received_signals: list[int] = []

    def start_worker(index: int) -> None:
        workers[index] = SPAWN_CONTEXT.Process(target=_run_with_watchdog, args=(run_worker, index))
        with enable_safe_path():
            workers[index].start()

    for stop_signal in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop_signal, lambda received, frame: received_signals.append(received))
    for index in range(worker_count):
        start_worker(index)
    while not received_signals:
        time.sleep(0.2)
        for index, worker in list(workers.items()):
            if not (worker.is_alive() or received_signals):
                log.warning("a worker ended with code %s; starting another", worker.exitcode)
                on_exit(index)
                start_worker(index)
    on_stop()
    for worker in workers.values():
        worker.terminate()
    while (alive := [w for w in workers.values() if w.is_alive()]) and len(received_signals) < 2:
        wait([worker.sentinel for worker in alive], timeout=0.2)
    for worker in alive:
        worker.kill()


def _run_with_watchdog(run_worker: Callable[[int], None], index: int) -> None:
    start_parent_watchdog(lambda: os.kill(os.getpid(), signal.SIGTERM))
    run_worker(index)

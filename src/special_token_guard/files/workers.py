"""Worker processes that can die at any moment without blocking the main process.

`ProcessPoolExecutor` cannot do this. Its workers share one result pipe, whose write end the parent
also holds, so it waits forever for the rest of a result whose sender was killed. Here each worker
has its own connection, and its death is an end of file there. One thread sends all tasks and one
receives all results: a thread per worker would keep large buffers in as many malloc arenas.
The main thread holds no lock and never waits without a timeout, so signal handlers always run.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from queue import Empty, SimpleQueue
from typing import Any, cast

from ..processes import enable_safe_path, start_parent_watchdog
from .config import POLL_INTERVAL_SECONDS, WorkerError

_TERMINATION_TIMEOUT_SECONDS = 1.0  # between SIGTERM and SIGKILL
_STOP_SIGNALS = {s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")}
_WORKER_DIED = "a worker process died, perhaps for lack of memory; try fewer --jobs"


class Task[Result]:
    def __init__(self, arguments: tuple[object, ...]) -> None:
        self.arguments = arguments
        self.is_cancelled = False
        self.result: SimpleQueue[Result] = SimpleQueue()


class Workers[Result]:
    """Processes that call one function with the arguments of each task."""

    def __init__(self) -> None:
        self._processes: list[BaseProcess] = []
        self._connections: list[Connection] = []
        self._idle_connections: SimpleQueue[Connection | None] = SimpleQueue()
        self._running_tasks: dict[Connection, Task[Result]] = {}
        self._threads: list[threading.Thread] = []
        self._error: Exception | None = None  # the one that ended a thread
        self._tasks: SimpleQueue[Task[Result] | None] = SimpleQueue()
        self._next_poll_time = 0.0

    def start(self, function: Callable[..., Result], worker_count: int, start_method: str) -> None:
        """Starts `worker_count` processes for `function`. Call `stop` even if this raises."""
        context: Any = multiprocessing.get_context(start_method)
        # A spawned worker gets `function` over its connection, so that all start concurrently.
        inherited = function if start_method == "fork" else None
        first_message = b"" if inherited else pickle.dumps(function, pickle.HIGHEST_PROTOCOL)
        try:
            # Workers and threads inherit the signal mask.
            with _block_stop_signals(), enable_safe_path():
                for _ in range(worker_count):
                    connection, worker_connection = context.Pipe()
                    self._connections.append(connection)
                    with worker_connection:
                        arguments = worker_connection, inherited
                        process = context.Process(target=_serve_tasks, args=arguments, daemon=True)
                        process.start()
                    self._processes.append(process)
                # No thread may start before the last fork.
                for loop in partial(self._send_tasks, first_message), self._receive_results:
                    thread = threading.Thread(target=self._run_loop, args=(loop,), daemon=True)
                    thread.start()
                    self._threads.append(thread)
        except BrokenPipeError:  # a spawned worker died before it read its arguments
            raise WorkerError(_WORKER_DIED) from None
        except (OSError, RuntimeError) as error:
            raise WorkerError(
                f"cannot start {worker_count} workers ({error}); try fewer --jobs"
            ) from None

    def submit_task(self, *arguments: object) -> Task[Result]:
        task = Task[Result](arguments)
        self._tasks.put(task)
        return task

    def wait_for_result(self, task: Task[Result]) -> Result:
        while True:
            self.poll_processes()
            with suppress(Empty):
                return task.result.get(timeout=POLL_INTERVAL_SECONDS)

    def poll_processes(self) -> None:
        """Calls `check_processes`, at most once per `POLL_INTERVAL_SECONDS`."""
        if (now := time.monotonic()) >= self._next_poll_time:
            self._next_poll_time = now + POLL_INTERVAL_SECONDS
            self.check_processes()

    def check_processes(self) -> None:
        """Raises `WorkerError` if a worker has exited, or else the error that ended a thread."""
        if wait([process.sentinel for process in self._processes], timeout=0):
            raise WorkerError(_WORKER_DIED)
        if self._error:
            raise self._error

    def stop(self) -> None:
        """Sends SIGTERM, so workers remove their temporary files, then SIGKILL after a timeout."""
        with _block_stop_signals():
            try:
                for process in self._processes:
                    process.terminate()
                deadline = time.monotonic() + _TERMINATION_TIMEOUT_SECONDS
                for process in self._processes:
                    process.join(max(0, deadline - time.monotonic()))
            finally:
                for process in self._processes:
                    process.kill()
            self._tasks.put(None)
            self._idle_connections.put(None)
            for process in self._processes:
                process.join()
            for thread in self._threads:
                thread.join()
            for connection in self._connections:
                connection.close()

    def _run_loop(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except EOFError, OSError:
            self._error = WorkerError(_WORKER_DIED)
        except Exception as error:  # such as `MemoryError`
            self._error = error

    def _send_tasks(self, first_message: bytes) -> None:
        for new_connection in self._connections:
            if first_message:
                new_connection.send_bytes(first_message)
            self._idle_connections.put(new_connection)
        while (connection := self._idle_connections.get()) and (task := self._tasks.get()):
            if task.is_cancelled:
                self._idle_connections.put(connection)
                continue
            self._running_tasks[connection] = task
            connection.send_bytes(pickle.dumps(task.arguments, pickle.HIGHEST_PROTOCOL))

    def _receive_results(self) -> None:
        """Delivers each result to its task. Raises `EOFError` as soon as any worker exits."""
        while True:
            for connection in cast(list[Connection], wait(self._connections)):
                result = connection.recv()
                self._running_tasks.pop(connection).result.put(result)
                self._idle_connections.put(connection)


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Defers `_STOP_SIGNALS` to the end of the `with` block."""
    received: list[int] = []

    def raise_received() -> None:
        for signal_number in received:
            signal.raise_signal(signal_number)

    with ExitStack() as stack:
        stack.callback(raise_received)
        # The mask covers only this thread, and any other thread can still receive a signal.
        if threading.current_thread() is threading.main_thread():
            for signal_number in _STOP_SIGNALS:
                if (handler := signal.getsignal(signal_number)) not in (None, signal.SIG_IGN):
                    stack.callback(signal.signal, signal_number, handler)
                    signal.signal(
                        signal_number, lambda signal_number, frame: received.append(signal_number)
                    )
        if sys.platform != "win32":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


def _serve_tasks(connection: Connection, function: Callable[..., object] | None) -> None:
    """The main function of a worker. It starts with `_STOP_SIGNALS` blocked."""
    is_exiting = False

    def exit_once(signal_number: int, frame: object) -> None:
        nonlocal is_exiting
        if not is_exiting:  # a second SIGTERM must not interrupt the cleanup
            is_exiting = True
            sys.exit(128 + signal_number)

    # A terminal sends SIGINT and SIGHUP to the whole process group; the main process handles them.
    for signal_number in _STOP_SIGNALS:
        signal.signal(
            signal_number, exit_once if signal_number == signal.SIGTERM else signal.SIG_IGN
        )
    start_parent_watchdog(lambda: os._exit(1))
    try:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        function = function or connection.recv()
        while not is_exiting:
            connection.send(function(*connection.recv()))
    except EOFError, OSError, MemoryError:  # the main process reports the exit, if it still runs
        is_exiting = True

"""Process management that the file workers and the proxy's workers share."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


def start_parent_watchdog(on_parent_exit: Callable[[], object]) -> None:
    """In a `multiprocessing` child, calls `on_parent_exit` from a thread once the parent exits."""
    import multiprocessing
    import threading

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            on_parent_exit()

    threading.Thread(target=wait_for_parent, daemon=True).start()


def is_single_threaded() -> bool:
    """Whether this process has one OS thread, counting native ones. False without `/proc`."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def disable_native_threads() -> AbstractContextManager[None]:
    """Importing PyArrow in this context starts no thread, so the process can still fork.

    By default its jemalloc starts a background thread, and NumPy's OpenBLAS starts a thread pool.
    """
    return _override_environment(
        JE_ARROW_MALLOC_CONF="background_thread:false", OPENBLAS_NUM_THREADS="1"
    )


def enable_safe_path() -> AbstractContextManager[None]:
    """Interpreters spawned in this context import nothing from the working directory.

    `multiprocessing` runs `python -c`, which would otherwise execute a scanned tree's `signal.py`.
    """
    return _override_environment(PYTHONSAFEPATH="1")


@contextmanager
def _override_environment(**variables: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)

"""A worker process, for calls that would block the event loop of this one.

A thread is not enough: `json.loads` holds the GIL until it returns, which takes seconds on a large
body. `multiprocessing` is unsuitable because it would import the host server's main module again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any, cast

from ..core.errors import GuardError


class WorkerLostError(GuardError):
    """The worker process exited before it returned a result, for example when out of memory."""


class WorkerProcess:
    """Runs one call at a time. Starts on the first call, and exits when its stdin closes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call_function[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` in the worker and waits, without the GIL. Re-raises its `GuardError`."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                # With `-m`, Python would warn that the package has imported this module already.
                [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C must not end it while requests are finishing.
            )
        try:
            _write_pickle((function, arguments), cast(IO[bytes], self._process.stdin))
            result = pickle.load(cast(IO[bytes], self._process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise WorkerLostError(
                "the worker process exited before it returned a result"
            ) from error
        if isinstance(result, GuardError):
            raise result
        return cast(T, result)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


def _write_pickle(value: Any, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _serve_call() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = function(*arguments)
    except GuardError as error:
        result = error
    _write_pickle(result, sys.stdout.buffer)


def serve_calls() -> None:
    """The entry point of the worker process."""
    try:
        while True:
            _serve_call()
    except EOFError, BrokenPipeError, pickle.UnpicklingError:  # the parent has exited
        os._exit(0)

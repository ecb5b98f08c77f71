"""Blocking operations that concurrent callers share, whether they are threads or coroutines.

Code that may have to wait is written once, as a generator of `Steps`. It yields each `Future` that
it needs, and is resumed when that future is done:

    def get_size(url: str) -> Steps[int]:
        return len((yield from wait_for(operations.start(url, lambda: download(url)))))

    run_steps(get_size(url))  # in a thread
    await run_steps_async(get_size(url))  # on an event loop, which it never blocks

Steps that yield nothing cost only a function call, and a waiting coroutine occupies no thread.
"""

import asyncio
import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Coroutine, Generator, Hashable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from ...served import ServerDownError

type Steps[T] = Generator[Future[Any], None, T]
# Runs a coroutine function on an event loop from another thread, and returns its result.
type LoopRunner = Callable[[Callable[[], Coroutine[Any, Any, Any]], float], Any]


def start_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a daemon thread, so that a hung server cannot delay the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=run_function, name="stg-read", daemon=True, context=context).start()
    return future


class SharedOperations:
    """At most one running operation for each key. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[Any]] = {}

    def start[T](self, key: Hashable, function: Callable[[], T]) -> Future[T]:
        """Return the future of the operation that runs under `key`, or else start `function`."""

        def run_function() -> T:
            try:
                return function()
            finally:
                with self._lock:
                    del self._futures[key]

        with self._lock:
            if key not in self._futures:
                self._futures[key] = start_thread(run_function)
            return self._futures[key]


def wait_for[T](future: Future[T]) -> Steps[T]:
    yield future
    return future.result()


def run_steps[T](steps: Steps[T]) -> T:
    while True:
        try:
            future = next(steps)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        futures.wait([future])


async def run_steps_async[T](steps: Steps[T]) -> T:
    """Like `run_steps`. Cancelling it leaves the operation running for the other callers."""
    while True:
        try:
            future = next(steps)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        await _wait_until_done(future)


async def _wait_until_done(future: Future[Any]) -> None:
    if trio := _get_running_trio():
        event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
    else:
        event, call_soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe

    def set_event(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            call_soon(event.set)

    future.add_done_callback(set_event)
    await event.wait()


def bind_event_loop() -> LoopRunner:
    """Return a runner for the current event loop. Its second argument is a timeout in seconds.

    The runner raises `ServerDownError` after the timeout, or if the loop stops first.
    """
    trio = _get_running_trio()
    loop = trio.lowlevel.current_trio_token() if trio else asyncio.get_running_loop()

    def run_on_trio(function: Callable[[], Coroutine[Any, Any, Any]], timeout: float) -> Any:
        async def run_with_timeout() -> Any:
            with trio.fail_after(timeout):
                return await function()

        try:
            return trio.from_thread.run(run_with_timeout, trio_token=loop)
        except trio.TooSlowError, trio.Cancelled, trio.RunFinishedError:
            raise ServerDownError(f"the server did not answer within {timeout:.0f} s") from None

    def run_on_asyncio(function: Callable[[], Coroutine[Any, Any, Any]], timeout: float) -> Any:
        coroutine = function()
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        except RuntimeError:
            coroutine.close()
            raise ServerDownError("the event loop closed while the server was read") from None
        with contextlib.suppress(TimeoutError, futures.CancelledError):
            future.exception(timeout)
        if future.cancel():
            raise ServerDownError(f"the server did not answer within {timeout:.0f} s")
        return future.result()

    return run_on_trio if trio else run_on_asyncio


def _get_running_trio() -> Any:
    """Return the module `trio` if it runs the current task, as it may for an `httpx` client."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return sys.modules.get("trio")
    return None


class BoundedCache[Key, Value]:
    """A thread-safe mapping that evicts its least recently used item beyond `max_size` items."""

    def __init__(self, max_size: int = 64) -> None:
        self._max_size = max_size
        self._lock = threading.Lock()
        self._items: dict[Key, Value] = {}

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._items:
                return None
            value = self._items[key] = self._items.pop(key)
            return value

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self._items.pop(key, None)
            self._items[key] = value
            if len(self._items) > self._max_size:
                del self._items[next(iter(self._items))]

    def remove(self, key: Key) -> None:
        with self._lock:
            self._items.pop(key, None)

    def copy_items(self) -> dict[Key, Value]:
        with self._lock:
            return dict(self._items)

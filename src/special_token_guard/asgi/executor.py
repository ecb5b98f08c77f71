"""Run a request's check inline, in a thread or in a process, so that it blocks no other stream.

| Body | Checked | Reason |
|---|---|---|
| up to 16 kB, with few brackets | on the event loop | it is fast, and a thread adds latency |
| up to 512 kB | in a thread | Python code releases the GIL regularly |
| larger | in a worker process | one call of `json.loads` or `re` holds the GIL throughout |
"""

import asyncio
import pickle
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from queue import LifoQueue
from typing import Any

from ..policy.check import CheckResult, RawRequest, check_request, decode_request
from ..policy.errors import RequestError
from ..policy.policy import Policy
from ..policy.request.body import Body
from ..policy.requested_model import RequestedModel, find_requested_model
from .worker_process import WorkerLostError, WorkerProcess

_INLINE_BYTES = 1 << 14
_THREAD_BYTES = 1 << 19
_BRACKET_COST_BYTES = 16
# The number of threads, and of worker processes. Each busy thread competes for the GIL.
_MAX_CONCURRENCY = 2
_SLOW_SECONDS = 0.01  # If an inline check takes longer, all checks use the thread pool for 1 s.


def _decode_requested_model(raw_request: RawRequest) -> RequestedModel:
    return find_requested_model(decode_request(raw_request).value)


def _check_with_pickled_policy(raw_request: RawRequest, pickled_policy: bytes) -> CheckResult:
    return check_request(raw_request, _load_policy(pickled_policy))


_load_policy = lru_cache(maxsize=8)(pickle.loads)  # Compiling a guard is expensive.


class CheckExecutor:
    """The threads and worker processes of one server. Each starts on first use."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENCY, "stg-check")
        self._worker_threads = ThreadPoolExecutor(_MAX_CONCURRENCY, "stg-worker")
        self._inline_disabled_until = 0.0
        self._workers: LifoQueue[WorkerProcess] = LifoQueue()
        for _ in range(_MAX_CONCURRENCY):
            self._workers.put(worker := WorkerProcess())
            weakref.finalize(self, worker.close)

    async def run_in_process[T](self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` inline or in a thread, depending on its input's `size` in bytes."""
        start_time = time.monotonic()
        if size <= _INLINE_BYTES and start_time > self._inline_disabled_until:
            try:
                return function(*arguments)
            finally:  # Many slow requests at once would block the event loop.
                if time.monotonic() - start_time > _SLOW_SECONDS:
                    self._inline_disabled_until = time.monotonic() + 1
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def run_in_worker[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` in a worker process. Raises `RequestError` if the process dies."""

        def call_worker() -> T:
            worker = self._workers.get()
            try:
                return worker.call_function(function, *arguments)
            except WorkerLostError as error:
                raise RequestError("the request could not be checked", "overloaded", 503) from error
            finally:
                self._workers.put(worker)

        return await asyncio.get_running_loop().run_in_executor(self._worker_threads, call_worker)


class RequestCheck:
    """The check of one request. Call `get_requested_model` first: the policy depends on it."""

    def __init__(self, raw_request: RawRequest, executor: CheckExecutor) -> None:
        self._raw_request = raw_request
        self._executor = executor
        self._size = len(raw_request.data)
        self._body: Body | None = None
        self._cost_bytes = self._size
        if self._size <= _INLINE_BYTES:  # A short body is slow to check if it is full of tokens.
            # `replace` finds a byte ten times as fast as `count` does.
            remainder = raw_request.data.replace(b"<", b"").replace(b"[", b"")
            self._cost_bytes += _BRACKET_COST_BYTES * (self._size - len(remainder))

    async def get_requested_model(self) -> RequestedModel:
        if self._size > _THREAD_BYTES:
            return await self._executor.run_in_worker(_decode_requested_model, self._raw_request)
        self._body = await self._executor.run_in_process(
            self._size, decode_request, self._raw_request
        )
        return find_requested_model(self._body.value)

    async def run_check(self, policy: Policy) -> CheckResult:
        if self._size > _THREAD_BYTES:
            return await self._executor.run_in_worker(
                _check_with_pickled_policy, self._raw_request, pickle.dumps(policy)
            )
        return await self._executor.run_in_process(
            self._cost_bytes, check_request, self._raw_request, policy, self._body
        )

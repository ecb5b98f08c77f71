"""Whether the proxy can serve and guard a request: the upstream answers, and a model is readable.

A check can take minutes, and a probe waits for less than a second. So concurrent probes share one
check, which continues after they time out.
"""

import asyncio
import contextlib
import time

from ..core.errors import GuardError
from ..models.remote.cache import Caller, ModelCache, ModelState, ServerState
from ..models.remote.cache.operations import Steps, run_steps_async, start_thread, wait_for
from ..models.remote.catalog import LIST_TIMEOUT_SECONDS, Server
from ..models.remote.client import Credentials
from ..models.served import KeyRefusedError, NotLoadedError, ServerUnreachableError

_MAX_MODELS_PER_CHECK = 8


class ReadinessChecker:
    """Checks the server at `url`. `credentials` are the operator's, if any."""

    def __init__(self, url: str, credentials: Credentials, cache: ModelCache) -> None:
        self._server = Server(url, credentials, LIST_TIMEOUT_SECONDS)
        self._cache = cache
        self._check_task: asyncio.Task[bool] | None = None
        self._start_time = 0.0  # of the last check
        self._success_seconds = 0.0  # the duration of the last finished check, or 0 if it failed

    async def is_ready(self, timeout_seconds: float) -> bool:
        if self._check_task is None or self._check_task.done():
            self._start_time = time.monotonic()
            self._check_task = asyncio.create_task(self._run_check())
        task = self._check_task
        await asyncio.wait([task], timeout=timeout_seconds)
        if task.done():
            return task.result()
        # An upstream that is always slow is ready. One that has become slow may be hanging.
        elapsed_seconds = time.monotonic() - self._start_time
        return elapsed_seconds < min(2 * self._success_seconds, LIST_TIMEOUT_SECONDS)

    async def _run_check(self) -> bool:
        is_ready = await run_steps_async(self._check_upstream())
        self._success_seconds = time.monotonic() - self._start_time if is_ready else 0
        return is_ready

    def _check_upstream(self) -> Steps[bool]:
        try:  # The cache does not contact a silent server for minutes.
            yield from wait_for(start_thread(self._request_model_list))
        except GuardError as error:
            if isinstance(error, ServerUnreachableError):
                self._cache.invalidate()
            return False
        yield from self._cache.refresh(Caller())
        for name in self._list_candidate_names() or [None]:
            try:
                yield from self._cache.resolve(name, Caller())
            except KeyRefusedError, NotLoadedError:
                pass  # Only a client's request can bring the key, or load the model.
            except GuardError:
                continue
            return True
        return False

    def _request_model_list(self) -> None:
        with contextlib.suppress(KeyRefusedError):
            self._server.connect().send_request("/v1/models")

    def _list_candidate_names(self) -> list[str | None]:
        """Returns loaded models to try: first those that are learned, last those that failed."""
        cache = self._cache
        if cache.state is not ServerState.LISTED:
            return []
        ranks = {ModelState.LEARNED: 0, ModelState.FALLBACK: 1, ModelState.UNREAD: 2}
        models = sorted(
            (served for served in cache.catalog.models if served.loaded),
            key=lambda served: ranks.get(cache.get_entry(served).state, len(ranks)),
        )
        return [served.name for served in models[:_MAX_MODELS_PER_CHECK]]

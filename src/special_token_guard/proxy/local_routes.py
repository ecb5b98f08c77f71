"""The routes that the proxy answers itself: health, readiness and metrics."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from .. import __version__
from ..asgi.messages import Scope, Send, send_error, send_response
from ..models.remote.cache import Caller, ModelCache
from ..models.remote.cache.operations import Steps, run_steps_async
from ..models.remote.catalog import Server
from ..models.remote.client import Credentials
from ..policy.errors import RequestError
from ..policy.headers import RETRY_HEADERS
from ..policy.request.body import dump_json
from ..policy.requested_model import RequestHead
from ..policy.selection import PolicySelector
from .access import AccessChecker
from .exposition import ShardCollector
from .health import describe_upstream
from .metrics import Shard
from .readiness import ReadinessChecker

_TIMEOUT_SECONDS = 0.75  # Kubernetes waits 1 s for a probe.
_NO_STORE = {b"cache-control": b"no-store"}


class LocalRoutes:
    """Reports on the upstream at `url`. `credentials` are the operator's, if any."""

    def __init__(
        self,
        url: str,
        credentials: Credentials,
        cache: ModelCache,
        selector: PolicySelector,
        shards: Iterable[Shard],
    ) -> None:
        self._printed_url = Server(url).url
        self._cache = cache
        self._selector = selector
        self._shards = shards
        self._access = AccessChecker(url, credentials, cache)
        self._readiness = ReadinessChecker(url, credentials, cache)
        self._handlers = {
            "/_stg/health": self._send_health,
            "/_stg/ready": self._send_readiness,
            "/_stg/metrics": self._send_metrics,
        }
        self.is_shutting_down = False

    def has_path(self, path: str) -> bool:
        return path in self._handlers

    async def serve_request(self, scope: Scope, send: Send) -> None:
        if scope["method"] in ("GET", "HEAD"):
            credentials = RequestHead.from_bytes("", b"", scope["headers"]).credentials
            await self._handlers[scope["path"]](credentials, send)
        else:
            error = RequestError("the method must be GET or HEAD", "method_not_allowed", 405)
            await send_error(scope, send, error, {b"allow": b"GET, HEAD"})

    async def _send_health(self, credentials: Credentials, send: Send) -> None:
        await _run_until_timeout(
            self._access.refresh_access(credentials), self._cache.refresh(Caller(credentials))
        )
        access = self._access.get_access(credentials)
        document = {
            "status": "ok",
            "version": __version__,
            "mode": self._selector.fallback.mode,
            **describe_upstream(self._cache, access, self._printed_url),
            "fallback": self._selector.fallback_description,
        }
        await _send_json(send, 200, document)

    async def _send_readiness(self, credentials: Credentials, send: Send) -> None:
        """The response is the same for all `credentials`."""
        is_ready = await self._readiness.is_ready(_TIMEOUT_SECONDS) and not self.is_shutting_down
        await _send_json(send, 200 if is_ready else 503, {"ready": is_ready})

    async def _send_metrics(self, credentials: Credentials, send: Send) -> None:
        await _run_until_timeout(self._access.refresh_access(credentials))
        is_visible = self._access.get_access(credentials).is_visible
        # Formatting thousands of series would stall the streams.
        body = await asyncio.to_thread(
            lambda: generate_latest(ShardCollector(self._shards, is_visible))
        )
        headers = {b"content-type": CONTENT_TYPE_PLAIN_0_0_4.encode(), **_NO_STORE}
        await send_response(send, 200, headers, body)


async def _run_until_timeout(*all_steps: Steps[None]) -> None:
    """Runs `all_steps` concurrently. A probe must get a response even if the upstream is slow."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await asyncio.gather(*map(run_steps_async, all_steps))


async def _send_json(send: Send, status: int, document: dict[str, Any]) -> None:
    headers = {b"content-type": b"application/json", **_NO_STORE}
    if status == 503:
        headers |= RETRY_HEADERS
    await send_response(send, status, headers, dump_json(document))

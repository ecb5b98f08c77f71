"""How `guard_client` finds the server behind a request, and reads it through the same transport."""

import ipaddress
import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...core.errors import ModelError
from ...models.remote.cache import ModelCache, Rules
from ...models.remote.cache.hedging import check_content_type
from ...models.remote.cache.operations import BoundedCache, LoopRunner
from ...models.remote.client import MAX_RESPONSE_BYTES, Response
from ...models.served import ServerDownError, ServerUnreachableError
from ...policy.requested_model import RequestHead
from ...policy.routes import Route, find_route, is_data_request, is_exact_route
from ...policy.selection import PolicySelector

# The start of an API's own part of a URL path, in order of precedence.
_ROUTE_PATTERNS = [
    re.compile(r"/api/(?:v1/generate|extra/)"),  # KoboldCpp
    re.compile(r"/upload/v1(?:alpha|beta)?/"),  # Gemini
    re.compile(r"/v1/"),
    re.compile(r"/api/\w+\Z"),
    re.compile(r"/(?:chat/completions|completions?|responses|embeddings)\Z"),
]
_MIN_BACKOFF_SECONDS = 60.0
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa", ".svc", ".ts.net")
# Providers that show no tokenizer, so a failed model list hides nothing. A domain that also hosts
# its customers' own servers (runpod.net, modal.run, huggingface.cloud) does not belong here.
_PROVIDER_DOMAINS = (
    "api.anthropic.com",
    "api.cerebras.ai",
    "api.cohere.ai",
    "api.deepseek.com",
    "api.fireworks.ai",
    "api.groq.com",
    "api.mistral.ai",
    "api.openai.com",
    "api.perplexity.ai",
    "api.together.xyz",
    "api.x.ai",
    "generativelanguage.googleapis.com",
    "openai.azure.com",
    "openrouter.ai",
)


def is_provider(host: str) -> bool:
    """Whether `host` is a known provider's domain or a subdomain of one."""
    name = "." + host.rstrip(".")
    return any(name.endswith(f".{domain}") for domain in _PROVIDER_DOMAINS)


def is_public(scheme: str, host: str) -> bool:
    """Whether an origin may be a hosted API: HTTPS to a public name or address."""
    if scheme != "https":
        return False
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        name = host.rstrip(".")
        return "." in name and not name.endswith(_LOCAL_SUFFIXES)


class Endpoint(NamedTuple):
    """What the method and the URL of a request determine."""

    cache: ModelCache  # of its server
    prefix: str  # the path of the server's root, still encoded
    relative_path: str  # the rest of the path, decoded
    path: str
    query: bytes
    route: Route
    is_exact: bool
    is_data: bool


class ServerCaches:
    """A model cache for each server that one guarded client calls."""

    def __init__(self, selector: PolicySelector, base_url: Any) -> None:
        self._selector = selector
        self._base_url = base_url  # an empty URL if the client has none
        self._lock = threading.Lock()
        self._caches = BoundedCache[str, ModelCache]()
        self._endpoints = BoundedCache[tuple[str, str], Endpoint]()

    def locate_url(self, method: str, url: Any) -> Endpoint:
        """Return the endpoint of a request. A client calls a few, so they are cached."""
        key = method, str(url)
        if not (endpoint := self._endpoints.get(key)):
            self._endpoints.put(key, endpoint := self._build_endpoint(method, url))
        return endpoint

    def _build_endpoint(self, method: str, url: Any) -> Endpoint:
        raw_path = url.raw_path.partition(b"?")[0].decode()
        prefix = self._find_prefix(url, raw_path).removesuffix("/v1")
        raw_route = raw_path[len(prefix) :]
        root = f"{url.scheme}://{url.netloc.decode()}{prefix}"
        with self._lock:
            if not (cache := self._caches.get(root)):
                cache = self._create_cache(root, url, unquote(raw_route))
                self._caches.put(root, cache)
        return Endpoint(
            cache,
            prefix,
            unquote(raw_route),
            url.path,
            url.query,
            find_route(url.path),
            is_exact_route(method, raw_route),
            is_data_request(method, raw_route, url.query.decode("latin-1")),
        )

    def _find_prefix(self, url: Any, path: str) -> str:
        base = self._base_url
        base_path: str = base.raw_path.partition(b"?")[0].decode().rstrip("/")
        is_same_origin = (base.scheme, base.netloc) == (url.scheme, url.netloc)
        if is_same_origin and base_path and path.startswith(f"{base_path}/"):
            return base_path
        matches = (pattern.search(path) for pattern in _ROUTE_PATTERNS)
        return next((path[: match.start()] for match in matches if match), "")

    def _create_cache(self, root: str, url: Any, route: str) -> ModelCache:
        may_be_hosted = is_public(url.scheme, url.host)
        rules = Rules(
            # A client of Ollama's API may call a gateway that has no /v1/models.
            probes_unknown=route.startswith("/api/") and not may_be_hosted,
            is_optional=True,
            min_backoff_seconds=float("inf") if may_be_hosted else _MIN_BACKOFF_SECONDS,
            is_provider=is_provider(url.host),
        )
        try:
            return ModelCache(root, rules, on_change=self._selector.log_change)
        except ModelError:  # not an HTTP URL, so only a custom transport can serve it
            return ModelCache("http://server", rules)


class ClientTransport:
    """A `Transport` over `inner`, an `httpx` transport, with the settings of `request`.

    `run_on_loop` is None for a sync client.
    """

    def __init__(
        self,
        inner: Any,
        library: Any,
        request: Any,
        head: RequestHead,
        run_on_loop: LoopRunner | None,
    ) -> None:
        self._inner, self._library, self._request = inner, library, request
        self._head, self._run_on_loop = head, run_on_loop

    def __call__(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        library = self._library
        request = self._build_request(method, path, headers, body, timeout)
        try:
            if not self._run_on_loop:
                return self._send_request(request)
            response: Response = self._run_on_loop(partial(self._send_async, request), timeout)
        except (library.ConnectError, library.ConnectTimeout, library.ProxyError) as error:
            raise ServerUnreachableError(f"cannot connect: {type(error).__name__}") from error
        except library.RequestError as error:
            raise ServerDownError(f"{method} {path} failed: {type(error).__name__}") from error
        return response

    def _build_request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Any:
        extensions = self._request.extensions
        timeouts = dict.fromkeys(("connect", "read", "write", "pool"), timeout)
        for name, seconds in extensions.get("timeout", {}).items():
            # The client's read timeout is for its own requests: describing a model takes longer.
            if seconds is not None and (method == "GET" or name != "read"):
                timeouts[name] = min(seconds, timeout)
        all_headers = {**headers, **self._head.discovery_headers}
        return self._library.Request(
            method,
            self._request.url.copy_with(raw_path=path.encode()),
            headers=[(k.encode("latin-1"), v.encode("latin-1")) for k, v in all_headers.items()],
            content=body,
            extensions={**extensions, "timeout": timeouts},
        )

    def _send_request(self, request: Any) -> Response:
        response, data = self._inner.handle_request(request), bytearray()
        try:
            check_content_type(response.headers.get("content-type", ""))
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_RESPONSE_BYTES:
                    break
        finally:
            response.close()
        return Response(response.status_code, bytes(data))

    async def _send_async(self, request: Any) -> Response:
        response, data = await self._inner.handle_async_request(request), bytearray()
        try:
            check_content_type(response.headers.get("content-type", ""))
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > MAX_RESPONSE_BYTES:
                    break
        finally:
            await response.aclose()
        return Response(response.status_code, bytes(data))

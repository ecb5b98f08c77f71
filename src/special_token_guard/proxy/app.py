"""A reverse proxy: the request handler on uvicorn, with a policy for each upstream model."""

import asyncio
import contextlib
import ctypes
import gc
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import uvicorn
from yarl import URL

from ..asgi.executor import RequestCheck
from ..asgi.handler import RequestHandler
from ..asgi.messages import Receive, Scope, Send, send_error
from ..asgi.worker_process import WorkerLostError, WorkerProcess
from ..core.errors import OptionError
from ..core.tokens.types import Model
from ..models.remote.cache import Caller, ModelCache, Rules
from ..models.remote.cache.operations import run_steps
from ..models.remote.catalog import ServedModel, Server
from ..models.remote.client import API_KEY_VARIABLE, make_bearer_credentials
from ..models.served import ServerDownError, ServerUnreachableError, UnknownModelError
from ..options import OPTIONS, validate_option
from ..policy.check import CheckResult
from ..policy.config import Limits
from ..policy.errors import RequestError
from ..policy.logging import JsonFormatter, log
from ..policy.policy import Policy, build_policy_and_limits
from ..policy.requested_model import RequestedModel, RequestHead
from ..policy.routes import find_route
from ..policy.selection import PolicySelector
from .forwarder import Forwarder
from .hop_by_hop import drop_connection_options
from .local_routes import LocalRoutes
from .metrics import NO_MODEL, OTHER_MODEL, Shard, ShardMetrics
from .protocols import HEAD_TOO_LONG_MESSAGE, MAX_HEAD_BYTES, ParserSelector
from .supervisor import SPAWN_CONTEXT, run_workers

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class _Settings(NamedTuple):
    """The picklable configuration from which each worker process builds its `Proxy`."""

    upstream: URL
    keep_host: bool
    policy: Policy
    limits: Limits
    log_format: str


def run_proxy(
    upstream: str,
    host: str = "127.0.0.1",
    port: int = 8787,
    workers: int = 1,
    log_format: str = "text",
    **options: Any,
) -> None:
    """Run the proxy until it is stopped. `options` are the middleware's."""
    url = _parse_upstream(upstream)
    if url.port == port and url.host in (host, "localhost", "127.0.0.1"):
        raise OptionError(
            f"--upstream {url.origin()} is the proxy's own address; choose another --port"
        )
    validate_option(OPTIONS["workers"], workers, "--workers")
    # Ollama checks Host to prevent DNS rebinding, so a local proxy must forward that header.
    keep_host = _is_loopback(host) and _is_loopback(url.host)
    policy, limits = build_policy_and_limits(options)
    settings = _Settings(url, keep_host, policy, limits, log_format)
    proxy = Proxy(settings, (Shard * 1)())
    with _open_listener(host, port) as listener:
        _start_logging(log_format)
        run_steps(proxy.cache.refresh(Caller()))  # Logs the models, or why they are unknown.
        address = URL.build(scheme="http", host=host, port=listener.getsockname()[1])
        if log_format == "json":
            log.info("stg proxy: %s -> %s", address, url)
        else:
            print(f"stg proxy: {address} -> {url}", file=sys.stderr, flush=True)
        if workers == 1:
            _run_server(proxy, listener)
        else:
            shards = SPAWN_CONTEXT.RawArray(Shard, workers)
            run_workers(
                partial(_run_worker, settings, listener, shards),
                workers,
                on_exit=lambda worker_index: shards[worker_index].reset_gauges(),
                on_stop=listener.close,
            )


class Proxy(RequestHandler):
    """A request handler with a policy for each upstream model, metrics and its own routes."""

    metrics: ShardMetrics

    def __init__(
        self, settings: _Settings, shards: ctypes.Array[Shard], worker_index: int = 0
    ) -> None:
        selector = PolicySelector(settings.policy, expects_models=True)
        selector.fallback.warm_up()
        credentials = make_bearer_credentials(os.environ.get(API_KEY_VARIABLE))
        cache = ModelCache(
            str(settings.upstream), Rules(), credentials, selector.log_change, _read_in_worker
        )
        forwarder = Forwarder(settings.upstream, settings.keep_host, self._handle_upstream_error)
        metrics = ShardMetrics(shards[worker_index])
        super().__init__(forwarder, selector, cache, settings.limits, metrics)
        self.local_routes = LocalRoutes(
            str(settings.upstream), credentials, cache, selector, shards
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await super().__call__(scope, receive, send)
            return
        error = _find_head_error(scope)
        scope["headers"] = drop_connection_options(scope["headers"])
        if not error and self.local_routes.has_path(scope["path"]):
            await self.local_routes.serve_request(scope, send)
            return
        with self.metrics.measure_request(find_route(scope["path"]).label):
            if error:
                headers = self.record_event(scope, error.event)
                await send_error(scope, send, error, headers, adds_cors_headers=False)
            else:
                await super().__call__(scope, receive, send)

    async def apply_policy(
        self, scope: Scope, request_check: RequestCheck, requested_model: RequestedModel
    ) -> tuple[Policy, CheckResult]:
        requested_model.validate_name()  # A silent upstream may be a gateway that routes by name.
        self.metrics.set_model_getter(partial(self._get_model_label, requested_model.name))
        try:
            return await super().apply_policy(scope, request_check, requested_model)
        except RequestError as error:
            if isinstance(error.__cause__, ServerUnreachableError):
                self._handle_upstream_error()
            raise

    def make_transport(self, scope: Scope, head: RequestHead) -> None:
        """Discovery uses its own connections, and no header of the client but its credentials."""

    def schedule_log(self, write_entry: Callable[[], None]) -> None:
        """Logs while the upstream works on the request, and not before it is sent."""
        asyncio.get_running_loop().call_soon(write_entry)

    def _handle_upstream_error(self) -> None:
        self.metrics.add_value("upstream_errors_total")
        self.cache.invalidate()

    def _get_model_label(self, requested_name: str | None) -> str:
        """Returns a name that the upstream lists, so that a client cannot create a series."""
        try:
            return self.cache.catalog.find_model(requested_name).name
        except UnknownModelError:
            return OTHER_MODEL if requested_name else NO_MODEL


def _find_head_error(scope: Scope) -> RequestError | None:
    """Returns the error for a request head that is too long or contains a control character.

    Both parsers accept a long head that arrives in one read, and h11 accepts control characters.
    """
    head = b"".join([scope["raw_path"], scope["query_string"], *map(b": ".join, scope["headers"])])
    if len(head) > MAX_HEAD_BYTES:
        return RequestError(HEAD_TOO_LONG_MESSAGE, "headers_too_large", 431)
    if _CONTROL_CHARACTER.search(head):
        return RequestError("a header holds a control character", "bad_header")
    return None


def _read_in_worker(server: Server, served: ServedModel, wake: bool) -> Model:
    """Reads `served` in a worker process, since parsing megabytes of JSON would stall streams."""
    with contextlib.closing(WorkerProcess()) as worker:
        try:
            return worker.call_function(server.read_model, served, wake)
        except WorkerLostError as error:
            raise ServerDownError(str(error)) from error


def _run_worker(
    settings: _Settings, listener: socket.socket, shards: ctypes.Array[Shard], worker_index: int
) -> None:
    _start_logging(settings.log_format)
    _run_server(Proxy(settings, shards, worker_index), listener)


def _run_server(proxy: Proxy, listener: socket.socket) -> None:
    config = uvicorn.Config(
        proxy,
        http=ParserSelector,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws="none",
        lifespan="on",
        log_config=None,
        log_level="error",
        access_log=False,  # A query string can hold a key.
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=120,  # Longer than clients keep an idle connection.
        timeout_graceful_shutdown=None,  # Streams finish. The supervisor sets the deadline.
    )
    server = _Server(config, proxy)
    # uvicorn raises the signal again once it has stopped, which would look like a failure.
    for stop_signal in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop_signal, server.handle_exit)
    # While a thread checks a body, the event loop waits up to this long for the GIL.
    sys.setswitchinterval(0.001)
    gc.freeze()  # A full collection blocks all streams, for a time proportional to the heap.
    # glibc keeps freed memory of up to twice the largest block that it has seen freed. Without
    # this, each copy of a long request is given fresh pages, which costs a quarter of its time.
    bytes(4 << 20)
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, proxy: Proxy) -> None:
        super().__init__(config)
        self._proxy = proxy

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            os._exit(130)  # A second Ctrl-C. uvicorn would print a traceback for each stream.
        self._proxy.local_routes.is_shutting_down = True
        super().handle_exit(sig, frame)


def _start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(message)s")
    handler.setFormatter(JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


def _parse_upstream(upstream: str) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(upstream)
        has_extra_parts = url.user or url.password or url.query_string or url.fragment
        if url.scheme in ("http", "https") and url.host and not has_extra_parts:
            return url
    # The message omits the value, which may contain a password or a key.
    raise OptionError("--upstream takes a URL like http://127.0.0.1:8080, with no login or query")


def _is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        message = f"cannot listen on {host!a} port {port} ({error}); change --host or --port"
        raise OptionError(message) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

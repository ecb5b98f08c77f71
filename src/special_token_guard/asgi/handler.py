"""Handle one request: read the whole body, apply the policy, and edit the response.

The middleware runs this handler inside a server. The proxy runs it in front of a forwarder.
"""

import operator
import os
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile

from ..models.remote.cache import ModelCache
from ..models.remote.cache.operations import run_steps_async
from ..models.remote.client import Transport
from ..policy.check import CheckResult, RawRequest
from ..policy.config import Limits
from ..policy.errors import RequestError
from ..policy.headers import COUNT_HEADER, ID_HEADER, STALE_HEADERS, parse_content_length
from ..policy.logging import Event
from ..policy.policy import Policy
from ..policy.request.body import build_too_large_error, decompress_body
from ..policy.request.gemini_files import GeminiChunk, GeminiUploads
from ..policy.requested_model import RequestedModel, RequestHead
from ..policy.resumption import (
    CONVERSATION_HEADER,
    check_resumption,
    discard_stream,
    find_conversation_id,
)
from ..policy.routes import Route, find_route, is_data_request, is_exact_route
from ..policy.selection import PolicySelector
from ..policy.upload import CHUNK_BYTES, FormUpload, is_form_upload
from .body_buffer import BodyBudget, BufferedBody
from .discovery import DISCOVERY_KEY, AppTransport
from .executor import CheckExecutor, RequestCheck
from .messages import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    drop_headers,
    get_header,
    get_raw_route,
    get_route,
    send_error,
)
from .metrics import Metrics
from .response_sender import ResponseSender
from .upload import StreamedUpload, relay_gemini_chunk

# A value that the client supplies is logged only if it matches one of these patterns.
_NAME_PATTERN = re.compile(r"[\w.:/@+=-]{1,128}", re.ASCII)
_ADDRESSES_PATTERN = re.compile(r"[0-9a-fA-F.:, ]{2,256}")

type _Scheduler = Callable[[Callable[[], None]], object]


@dataclass(slots=True)
class _Exchange:
    """One request, and what is known about it so far."""

    scope: Scope
    route: Route
    body: BufferedBody
    send: Send
    model: str | None = None

    def get_header(self, name: bytes) -> str:
        return get_header(self.scope["headers"], name)

    def is_exact(self) -> bool:
        return is_exact_route(self.scope.get("method", ""), get_raw_route(self.scope))


class RequestHandler:
    """An ASGI application that applies each model's policy to the traffic of `app`."""

    def __init__(
        self,
        app: App,
        selector: PolicySelector,
        cache: ModelCache,
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._limits = limits
        self.app = app
        self.metrics = metrics
        self.adds_cors_headers = self.adds_request_id = True  # false if outer middleware does
        self.selector = selector
        self.cache = cache
        self._budget = BodyBudget(limits.max_body, self.metrics)
        self._executor = CheckExecutor()
        self._gemini_uploads = GeminiUploads(limits.max_body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or DISCOVERY_KEY in scope:
            await self.app(scope, receive, send)
            return
        self.metrics.add_value("requests_in_flight")
        body = BufferedBody(self._budget, receive)
        try:
            if self._is_exempt(scope):
                self.metrics.add_value("exempt")
                await self.app(scope, receive, send)
            elif scope["type"] == "http":
                await self._guard_request(
                    _Exchange(scope, find_route(get_route(scope)), body, send)
                )
            else:
                await self._refuse_websocket(scope, send)
        finally:
            body.release_memory()
            self.metrics.add_value("requests_in_flight", -1)

    async def apply_policy(
        self, scope: Scope, request_check: RequestCheck, requested_model: RequestedModel
    ) -> tuple[Policy, CheckResult]:
        """Returns the policy of `requested_model`, and its result."""
        head = _get_head(scope)
        transport = self.make_transport(scope, head)
        # A request that the fallback refuses must not load a model, so that check comes first.
        for may_load in False, True:
            selection = await run_steps_async(
                self.selector.select_policy(self.cache, head, requested_model, transport, may_load)
            )
            try:
                result = await request_check.run_check(selection.policy)
            except RequestError as error:
                # In a raw prompt only the model's own tokens count, and they are not known yet.
                is_raw_text = error.code == "raw_prompt" and error.event.findings
                if not (selection.needs_loading and is_raw_text):
                    raise
            if not selection.needs_loading:
                break
        self.metrics.add_value("fallback_requests_total", selection.is_fallback)
        return selection.policy, result

    def make_transport(self, scope: Scope, head: RequestHead) -> Transport | None:
        """Returns the transport for the discovery requests that the request `scope` causes."""
        return AppTransport(self.app, scope, head)

    def schedule_log(self, write_entry: Callable[[], None]) -> None:
        """Runs `write_entry`, which logs a request that is about to be passed to `app`."""
        write_entry()

    def _is_exempt(self, scope: Scope) -> bool:
        if not self._limits.exempt:
            return False
        path = bytes(scope.get("raw_path") or scope["path"].encode())
        # Under `--root-path`, uvicorn prepends that prefix to the request's path.
        root = scope.get("app_root_path", scope.get("root_path", ""))
        return any(map(self._limits.is_exempt, (path, path.removeprefix(root.encode()))))

    async def _refuse_websocket(self, scope: Scope, send: Send) -> None:
        error = _build_websocket_error()
        headers = self.record_event(scope, error.event)
        if "websocket.http.response" not in scope.get("extensions", {}):
            await send({"type": "websocket.close", "code": 1008})  # The server answers 403.
            return

        async def send_denial(message: Message) -> None:
            await send({**message, "type": f"websocket.{message['type']}"})

        await send_error(scope, send_denial, error, headers, adds_cors_headers=False)

    async def _guard_request(self, exchange: _Exchange) -> None:
        scope, route = exchange.scope, exchange.route
        is_upload = route.kind == "upload" and is_form_upload(
            route, exchange.get_header(b"content-type"), exchange.get_header(b"content-encoding")
        )
        try:
            if "websocket" in exchange.get_header(b"upgrade").lower():
                raise _build_websocket_error()
            if is_upload:
                await self._guard_upload(exchange)
                return
            if route.kind == "data" and is_data_request(
                scope["method"], get_raw_route(scope), _get_head(scope).query
            ):
                if route.may_hold_batch:
                    await self._guard_gemini_chunk(exchange)
                    return
                self.metrics.add_value("exempt")
                receive, send = exchange.body.receive, exchange.send
            elif prepared := await self._check_buffered_body(exchange):
                (scope, send), receive = prepared, exchange.body.replay_chunk
            else:
                return
        except RequestError as error:
            exchange.body.release_memory()
            headers = self.record_event(scope, error.event, exchange.model)
            await send_error(scope, exchange.send, error, headers, self.adds_cors_headers)
            return
        await self.app(scope, receive, send)

    async def _check_buffered_body(self, exchange: _Exchange) -> tuple[Scope, Send] | None:
        """Returns the application's `scope` and `send`, or None if the client has disconnected."""
        body, policy, result = exchange.body, self.selector.fallback, CheckResult()
        if (_get_content_length(exchange) or 0) > self._budget.max_body:
            raise build_too_large_error(self._budget.max_body)
        if not await body.read_all():
            return None
        if exchange.route.label == "resume_stream" and exchange.scope["method"] == "GET":
            head = _get_head(exchange.scope)
            transport = self.make_transport(exchange.scope, head)
            await run_steps_async(check_resumption(head, policy, self.cache, transport))
        if body.data:
            start_time = time.perf_counter()
            policy, result = await self._check_data(exchange, await self._decompress_body(exchange))
            self.metrics.add_value("check_seconds_total", time.perf_counter() - start_time)
        new_length = None
        if result.rewritten_body is not None:
            body.reserve_bytes(new_length := len(result.rewritten_body))
            body.data = result.rewritten_body
        prepared = await self._prepare_call(exchange, policy, result, new_length)
        self._count_event(result.event)
        return prepared

    async def _guard_upload(self, exchange: _Exchange) -> None:
        form = FormUpload(
            exchange.route,
            exchange.is_exact(),
            exchange.get_header(b"content-type"),
            _get_content_length(exchange),
            self._budget.max_body,
            partial(SpooledTemporaryFile, CHUNK_BYTES),
        )
        with closing(form):
            upload = StreamedUpload(form, exchange.body, partial(self._check_data, exchange))
            if not (checked := await upload.read_and_check()):
                return
            policy, result = checked
            new_length = form.content_length if form.is_rewritten else None
            scope, send = await self._prepare_call(exchange, policy, result, new_length)
            await upload.call_app(self.app, scope, send)
        self._count_event(result.event)  # Until now, a relayed form could still be refused.

    async def _guard_gemini_chunk(self, exchange: _Exchange) -> None:
        scope = exchange.scope
        chunk = GeminiChunk(self._gemini_uploads, _get_head(scope), self.selector.fallback)
        await relay_gemini_chunk(chunk, self.app, scope, exchange.body, exchange.send)
        self.record_event(scope, chunk.total.event)

    async def _decompress_body(self, exchange: _Exchange) -> bytes:
        data = exchange.body.data
        if encoding := exchange.get_header(b"content-encoding"):
            limit = self._budget.max_body  # Even a short body may decompress to this size.
            data = await self._executor.run_in_process(
                limit, decompress_body, data, encoding, limit
            )
            exchange.body.reserve_bytes(max(len(exchange.body.data), len(data)))
        return data

    async def _check_data(self, exchange: _Exchange, data: bytes) -> tuple[Policy, CheckResult]:
        """Checks `data`: the decompressed body, or the skeleton of an upload."""
        raw_request = RawRequest(
            data,
            exchange.get_header(b"content-type"),
            get_route(exchange.scope),
            was_compressed=bool(exchange.body.data) and data is not exchange.body.data,
            is_exact=exchange.is_exact(),
        )
        request_check = RequestCheck(raw_request, self._executor)
        requested_model = await request_check.get_requested_model()
        exchange.model = requested_model.name
        return await self.apply_policy(exchange.scope, request_check, requested_model)

    async def _prepare_call(
        self, exchange: _Exchange, policy: Policy, result: CheckResult, new_length: int | None
    ) -> tuple[Scope, Send]:
        """Returns the application's `scope` and `send`. `new_length` is a rewritten body's."""
        scope, send = exchange.scope, exchange.send
        new_headers: dict[bytes, bytes] = {}
        removed_names: list[bytes] = []
        if new_length is not None:
            new_headers[b"content-length"] = b"%d" % new_length
            removed_names += STALE_HEADERS
        if editor := policy.make_response_editor(result.escapes, get_route(scope)):
            new_headers[b"accept-encoding"] = b"identity"
            head = _get_head(scope)
            if conversation_id := find_conversation_id(head, policy):
                transport = AppTransport(self.app, scope, head)
                await run_steps_async(discard_stream(conversation_id, transport))
                removed_names.append(CONVERSATION_HEADER.encode())
        headers = self._log_event(scope, result.event, exchange.model, self.schedule_log)
        if headers or editor:
            send = ResponseSender(scope, send, headers, editor, self.adds_cors_headers).send_message
        if new_headers:
            kept_headers = drop_headers(scope["headers"], {*new_headers, *removed_names})
            scope = {**scope, "headers": [*kept_headers, *new_headers.items()]}
        return scope, send

    def record_event(
        self, scope: Scope, event: Event | None, model: str | None = None
    ) -> dict[bytes, bytes]:
        """Counts and logs `event`. Returns the response headers that identify its log entry."""
        self._count_event(event)
        return self._log_event(scope, event, model, operator.call)

    def _count_event(self, event: Event | None) -> None:
        if event is None:
            self.metrics.add_value("clean")
            return
        outcomes = {"refused": "refused", "report": "reported", "would refuse": "reported"}
        self.metrics.add_value(outcomes.get(event.action, "changed"))
        self.metrics.add_value("findings_total", event.findings)

    def _log_event(
        self, scope: Scope, event: Event | None, model: str | None, schedule_log: _Scheduler
    ) -> dict[bytes, bytes]:
        if event is None:
            return {}
        request_headers = scope.get("headers", ())
        request_id = (
            _get_if_matching(get_header(request_headers, ID_HEADER), _NAME_PATTERN)
            or os.urandom(16).hex()
        )
        schedule_log(partial(_write_log_entry, scope, event, request_id, model))
        count_header = {COUNT_HEADER: b"%d" % event.findings} if event.findings else {}
        return (
            count_header | {ID_HEADER: request_id.encode()}
            if self.adds_request_id
            else count_header
        )


def _write_log_entry(scope: Scope, event: Event, request_id: str, model: str | None) -> None:
    addresses = get_header(scope.get("headers", ()), b"x-forwarded-for")
    event.log(
        scope["path"],
        request_id=request_id,
        client=(scope.get("client") or [None])[0],
        forwarded_for=_get_if_matching(addresses, _ADDRESSES_PATTERN),
        model=_get_if_matching(model or "", _NAME_PATTERN),
    )


def _get_if_matching(text: str, pattern: re.Pattern[str]) -> str | None:
    return text if pattern.fullmatch(text) else None


def _get_head(scope: Scope) -> RequestHead:
    return RequestHead.from_bytes(
        get_route(scope), scope.get("query_string", b""), scope["headers"]
    )


def _get_content_length(exchange: _Exchange) -> int | None:
    return parse_content_length(exchange.get_header(b"content-length"))


def _build_websocket_error() -> RequestError:
    return RequestError("a WebSocket cannot be checked; use HTTP", "websocket", 426)

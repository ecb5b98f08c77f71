"""A `Transport` that sends discovery requests to an ASGI application in this process."""

import asyncio
from collections.abc import Mapping
from functools import partial
from urllib.parse import quote, unquote

from ..models.remote.cache.hedging import check_content_type
from ..models.remote.cache.operations import bind_event_loop
from ..models.remote.client import MAX_RESPONSE_BYTES, Response
from ..models.served import ServerDownError
from ..policy.requested_model import RequestHead
from .messages import App, Message, Scope, get_header, get_route

APPLICATION_URL = "http://application"  # only for messages; nothing connects to it
# Marks the scope of a discovery request, which a second guard in the same stack must not clean.
DISCOVERY_KEY = "special_token_guard.discovery"


class AppTransport:
    """Calls `app` on the current event loop, with scopes derived from a client request's `scope`.

    So the application gets its lifespan `state`, `app`, `root_path` and the client's headers.
    """

    def __init__(self, app: App, scope: Scope, head: RequestHead) -> None:
        self._app = app
        self._scope = dict(scope)  # Routing modifies the original, which an operation can outlive.
        self._head = head
        self._run_on_loop = bind_event_loop()

    def __call__(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        scope = self._build_scope(method, path, headers, body)
        response: Response = self._run_on_loop(partial(self._call_app, scope, body or b""), timeout)
        return response

    def _build_scope(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None
    ) -> Scope:
        path, _, query = target.partition("?")
        prefix = self._scope["path"].removesuffix(get_route(self._scope))
        all_headers = {**headers, **self._head.discovery_headers}
        if body is not None:
            all_headers["content-length"] = str(len(body))
        scope: Scope = self._scope | {
            "method": method,
            "path": prefix + unquote(path),
            "raw_path": (quote(prefix) + path).encode(),
            "query_string": query.encode(),
            "headers": [(k.encode("latin-1"), v.encode("latin-1")) for k, v in all_headers.items()],
            "extensions": {},
            DISCOVERY_KEY: True,
        }
        if "state" in scope:  # Each request gets a shallow copy.
            scope["state"] = dict(scope["state"])
        return scope

    async def _call_app(self, scope: Scope, body: bytes) -> Response:
        unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]
        status, data, ended = 0, bytearray(), asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await ended.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                check_content_type(get_header(message.get("headers", ()), b"content-type"))
            elif message["type"] == "http.response.body":
                data.extend(message.get("body", b""))
                if len(data) > MAX_RESPONSE_BYTES:
                    raise OverflowError(f"the response is over {MAX_RESPONSE_BYTES} bytes")
                if not message.get("more_body"):
                    ended.set()

        await self._app(scope, receive, send)
        if not status:
            raise RuntimeError("the application returned without a response")
        if not ended.is_set():
            raise ServerDownError("the application returned in the middle of a response")
        return Response(status, bytes(data))

"""An HTTP client for one upstream server, with the interface of an ASGI application."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import aiohttp
from yarl import URL

from ..asgi.messages import Message, Receive, Scope, Send, drop_headers, get_header, send_error
from ..policy.errors import build_bad_gateway_error
from ..policy.logging import log
from .connections import create_session
from .hop_by_hop import HOP_BY_HOP_HEADERS, drop_connection_options

_FORWARDED_FOR = b"x-forwarded-for"


class Forwarder:
    """An ASGI application that forwards each request to `upstream`, and streams both bodies.

    The next chunk is read only when the receiver has taken the last one, so memory is constant.
    If `receive` raises an exception before the response starts, the upstream request is aborted
    and the exception propagates.
    """

    def __init__(self, upstream: URL, keep_host: bool, on_error: Callable[[], None]) -> None:
        self._on_error = on_error
        self._upstream = upstream
        self._path_prefix = upstream.raw_path.rstrip("/")
        self._root_url = f"{upstream.origin()}{self._path_prefix}/"
        self._dropped_headers = HOP_BY_HOP_HEADERS | {_FORWARDED_FOR}
        if not keep_host:
            self._dropped_headers |= {b"host"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._handle_lifespan(receive, send)
            return
        first_message = await receive()
        if first_message["type"] != "http.request":
            return
        client_stream = _ClientStream(first_message, receive)
        # A client disconnect expires this timeout, which cancels the upstream request.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                disconnect_task = asyncio.create_task(
                    client_stream.watch_disconnect(lambda: deadline.reschedule(0))
                )
                try:
                    await self._forward_request(scope, client_stream, send)
                finally:
                    disconnect_task.cancel()

    async def _handle_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        async with create_session() as self._session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _forward_request(
        self, scope: Scope, client_stream: _ClientStream, send: Send
    ) -> None:
        try:
            response = await self._send_request(scope, client_stream.get_body())
        except (aiohttp.ClientError, TimeoutError) as error:
            if client_stream.error:
                raise client_stream.error from None
            if client_stream.is_aborted:
                return
            # The error's own text can contain the URL, which may contain an API key.
            log.warning("the upstream did not answer (%s)", type(error).__name__)
            self._on_error()
            await send_error(scope, send, build_bad_gateway_error())
            return
        async with response:
            await self._stream_response(response, client_stream, send)

    async def _send_request(
        self, scope: Scope, body: bytes | AsyncIterator[bytes]
    ) -> aiohttp.ClientResponse:
        client_headers, dropped_names = scope["headers"], self._dropped_headers
        # h11 accepts both framing headers, and then ignores Content-Length.
        if isinstance(body, bytes) or get_header(client_headers, b"transfer-encoding"):
            dropped_names = dropped_names | {b"content-length"}
        headers = [
            (key.decode(), value.decode(errors="replace"))
            for key, value in drop_headers(client_headers, dropped_names)
        ]
        addresses = get_header(client_headers, _FORWARDED_FOR), (scope.get("client") or [""])[0]
        if chain := ", ".join(filter(None, addresses)):
            headers.append((_FORWARDED_FOR.decode(), chain))
        url = self._build_url(scope["raw_path"], scope["query_string"])
        return await self._session.request(
            scope["method"], url, headers=headers, data=body or None, allow_redirects=False
        )

    def _build_url(self, raw_path: bytes, query: bytes) -> URL:
        return URL.build(
            scheme=self._upstream.scheme,
            authority=self._upstream.raw_authority,
            path=self._path_prefix + "/" + raw_path.decode().removeprefix("/"),
            query_string=query.decode(errors="replace"),
            encoded=True,
        )

    async def _stream_response(
        self, response: aiohttp.ClientResponse, client_stream: _ClientStream, send: Send
    ) -> None:
        headers = drop_headers(drop_connection_options(response.raw_headers), HOP_BY_HOP_HEADERS)
        # A client that followed a redirect to the upstream would bypass the guard.
        if (location := get_header(headers, b"location")).startswith(self._root_url):
            relative = "/" + location.removeprefix(self._root_url).lstrip("/\\")
            headers = [
                *drop_headers(headers, (b"location",)),
                (b"location", relative.encode("latin-1")),
            ]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        has_more = True
        while has_more:
            try:
                chunk = await response.content.readany()
            except aiohttp.ClientError as error:
                # uvicorn closes the connection of an unfinished response, so the client notices.
                if not client_stream.is_aborted:
                    log.warning("the upstream response was truncated (%s)", type(error).__name__)
                    self._on_error()
                return
            has_more = not response.content.at_eof()
            await send({"type": "http.response.body", "body": chunk, "more_body": has_more})


class _ClientStream:
    """A client's messages: the body, whole or in chunks, then the disconnect."""

    def __init__(self, first_message: Message, receive: Receive) -> None:
        self._first_message = first_message
        self._receive = receive
        self._body_ended = asyncio.Event()
        self.is_aborted = False  # the body is incomplete, through no fault of the upstream
        self.error: Exception | None = None  # what `receive` raised; aiohttp would wrap it

    def get_body(self) -> bytes | AsyncIterator[bytes]:
        if self._first_message.get("more_body"):
            return self._iter_chunks()
        self._body_ended.set()
        return bytes(self._first_message.get("body", b""))

    async def _iter_chunks(self) -> AsyncIterator[bytes]:
        message = self._first_message
        try:
            while message["type"] == "http.request":
                yield message.get("body", b"")
                if not message.get("more_body"):
                    return
                message = await self._receive()
        except Exception as error:
            self.error = error
        finally:
            self._body_ended.set()
        self.is_aborted = True
        raise ConnectionAbortedError("the request body is incomplete")

    async def watch_disconnect(self, on_disconnect: Callable[[], None]) -> None:
        await self._body_ended.wait()
        if self.error:
            return
        while not self.is_aborted and (await self._receive())["type"] != "http.disconnect":
            pass
        on_disconnect()

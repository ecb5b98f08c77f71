"""Select one of uvicorn's HTTP parsers for each connection, and limit the request head's size."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10  # the request line and all headers
HEAD_TOO_LONG_MESSAGE = f"the request line and headers are over {MAX_HEAD_BYTES} bytes"
_LINGER_SECONDS = 5


class ParserSelector(asyncio.Protocol):
    """Passes a new connection to one of uvicorn's two HTTP parsers.

    httptools is faster, but drops the body if a request offers HTTP/2, as Java's HttpClient does.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._connections = settings["server_state"].connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)

    def shutdown(self) -> None:
        """uvicorn calls this on each connection when it stops."""
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._connections.discard(self)
        parser_class: Any = (
            _H11Parser if b"h2c" in data.partition(b"\r\n\r\n")[0] else _HttpToolsParser
        )
        protocol = parser_class(**self._settings)
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(data)


class _HttpToolsParser(HttpToolsProtocol):
    """Adds a size limit: httptools buffers a head or trailers of any length."""

    _unparsed_bytes = 0  # received since the end of the last head or body chunk

    def data_received(self, data: Any) -> None:
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            _refuse_head(self)

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)


class _H11Parser(H11Protocol):
    """Responds with 431 when h11's size limit is exceeded, where uvicorn would send 400."""

    def send_400_response(self, msg: str) -> None:
        if len(self.conn.trailing_data[0]) > MAX_HEAD_BYTES:
            _refuse_head(self)
        else:
            super().send_400_response(msg)


def _refuse_head(parser: HttpToolsProtocol | H11Protocol) -> None:
    transport = parser.transport
    if transport.is_closing() or (parser.cycle and not parser.cycle.response_complete):
        transport.close()  # Another response is in progress, so the error cannot be sent.
        return
    body = b'{"error":{"message":"special-token-guard: %s"}}' % HEAD_TOO_LONG_MESSAGE.encode()
    transport.write(
        b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    )
    # Closing with unread bytes would reset the connection before the client reads the response.
    # So discard further input for `_LINGER_SECONDS`, then close.
    parser.connections.discard(parser)
    transport.set_protocol(asyncio.Protocol())
    transport.write_eof()
    parser.loop.call_later(_LINGER_SECONDS, transport.close)

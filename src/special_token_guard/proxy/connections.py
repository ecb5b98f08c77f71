"""The pool of upstream connections.

A POST that fails on a reused connection may have been processed, so it is never sent again
(RFC 9110, 9.2.2). The pool must therefore not hand out a connection that the upstream has closed,
or is about to close:

| The upstream | The pool |
|---|---|
| Has closed the connection | Polls the socket just before reuse |
| Closes idle connections, after 2 s (gunicorn) or more | Closes them after 1 s |
| Closes after a stream, without `Connection: close` (llama.cpp) | Never reuses that connection |

aiohttp itself retries an idempotent request once, unless it has read part of a streamed body.
"""

import selectors
from typing import Any

import aiohttp
from aiohttp.connector import Connection

_MAX_IDLE_SECONDS = 1
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_HEADER_BYTES, _MAX_HEADER_COUNT = 64 << 10, 1000  # of a response
# Unlike the default selector, these make one system call, and open no file descriptor.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def create_session() -> aiohttp.ClientSession:
    """Returns a client session with no default headers, no decompression and no cookies."""
    return aiohttp.ClientSession(
        connector=_Connector(limit=0, keepalive_timeout=_MAX_IDLE_SECONDS),
        response_class=_Response,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_field_size=_MAX_HEADER_BYTES,
        max_headers=_MAX_HEADER_COUNT,
    )


class _Connector(aiohttp.TCPConnector):
    async def _get(self, *arguments: Any, **options: Any) -> Connection | None:
        """Returns an idle connection, or None, which makes aiohttp open a new one."""
        while (connection := await super()._get(*arguments, **options)) is not None:
            if _is_reusable(connection):
                return connection
            connection.close()
        return None


def _is_reusable(connection: Connection) -> bool:
    """Whether `connection` is open. The event loop may not have seen its end of file yet."""
    protocol, transport = connection.protocol, connection.transport
    if protocol is None or transport is None or protocol.should_close:
        return False
    with _Selector() as selector:
        selector.register(transport.get_extra_info("socket"), selectors.EVENT_READ)
        return not selector.select(timeout=0)


class _Response(aiohttp.ClientResponse):
    """Marks the connection of a stream as not reusable, if the upstream may close it silently."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol  # `start` releases `connection` if the body has arrived.
        await super().start(connection)
        headers = self.headers
        # A relay may hide the `Server` header. Without TLS, a new connection is cheap.
        is_plain_stream = (
            self.url.scheme == "http"
            and headers.get("content-type", "").startswith("text/event-stream")
            and headers.getall("server", []) != ["uvicorn"]  # vLLM's and SGLang's keeps it open
        )
        # A llama-server router streams every response of its models.
        is_llama_stream = headers.get("server") == "llama.cpp" and "content-length" not in headers
        if protocol is not None and (is_plain_stream or is_llama_stream):
            protocol.force_close()
        return self

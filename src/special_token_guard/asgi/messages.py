"""ASGI types, header functions, and error responses in the format of the client's SDK."""

from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, MutableMapping
from typing import Any

from ..policy.errors import RequestError, build_error_body
from ..policy.headers import COUNT_HEADER, NO_RETRY_HEADERS, RETRY_HEADERS, UPGRADE_HEADERS
from ..policy.request.body import dump_json
from ..policy.request.gemini_files import FINAL_STATUS_HEADERS

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]


def get_header(headers: Headers, name: bytes) -> str:
    """Returns the values of the header `name`, joined by commas, or "" if it is absent."""
    return b", ".join([value for key, value in headers if key.lower() == name]).decode("latin-1")


def drop_headers(headers: Headers, names: Container[bytes]) -> list[tuple[bytes, bytes]]:
    return [(key, value) for key, value in headers if key.lower() not in names]


def get_route(scope: Scope) -> str:
    """Returns the path without the prefix under which the application is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def get_raw_route(scope: Scope) -> str:
    """Returns the same as `get_route`, without percent-decoding it."""
    path = (scope.get("raw_path") or scope["path"].encode()).decode("latin-1")
    return str(path.removeprefix(scope.get("root_path", "")))


async def send_response(
    send: Send, status: int, headers: Mapping[bytes, bytes], body: bytes
) -> None:
    pairs = [*headers.items(), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": pairs})
    await send({"type": "http.response.body", "body": body})


async def send_error(
    scope: Scope,
    send: Send,
    error: RequestError,
    extra_headers: Mapping[bytes, bytes] | None = None,
    adds_cors_headers: bool = True,
) -> None:
    headers = {b"content-type": b"application/json", **(extra_headers or {})}
    if error.status == 503:
        headers |= RETRY_HEADERS
    if error.status == 426:
        headers |= UPGRADE_HEADERS
    if get_header(scope["headers"], b"x-goog-upload-command"):
        headers |= FINAL_STATUS_HEADERS
    if error.code == "response_too_deep":
        headers |= NO_RETRY_HEADERS
    # Without CORS headers, a browser reports only a network failure to the page. Any origin may
    # read an error, because it contains only data from the request.
    if adds_cors_headers and (origin := get_header(scope["headers"], b"origin")):
        headers |= {
            b"access-control-allow-origin": origin.encode("latin-1"),
            b"access-control-allow-credentials": b"true",
            b"access-control-expose-headers": COUNT_HEADER + b", x-request-id, retry-after",
            b"vary": b"Origin",
        }
    is_anthropic = bool(get_header(scope["headers"], b"anthropic-version"))
    body = dump_json(build_error_body(error, get_route(scope), is_anthropic))
    await send_response(send, error.status, headers, body)

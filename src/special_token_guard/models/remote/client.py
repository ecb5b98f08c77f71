"""JSON over HTTP to one server, with a timeout and a response size limit.

This is `http.client` and not `urllib`, which would follow a redirect and obey `HTTP_PROXY`. Either
would send the API key, or an audit's forged prompts, to a host that the caller did not specify.
"""

import contextlib
import http.client
import json
import re
import socket
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ...core.errors import ModelError
from ...core.json_syntax import parse_json
from ..served import KeyRefusedError, ServerDownError, ServerUnreachableError, SilentServerError

API_KEY_VARIABLE = "STG_API_KEY"
MAX_RESPONSE_BYTES = 128 * 2**20  # Ollama describes Gemma's vocabulary and merges in about 15 MB
_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)
_MISSING_ROUTE = "/special-token-guard-missing-route"


class Response(NamedTuple):
    status: int
    body: bytes

    @property
    def document(self) -> dict[str, Any]:
        """The JSON object in the body, or an empty one if the body is anything else."""
        try:
            document = parse_json(self.body)
        except ValueError:
            return {}
        return document if isinstance(document, dict) else {}

    @property
    def is_server_error(self) -> bool:
        """Whether the status is 5xx, except for 501, which says that there is no such route."""
        return self.status >= 500 and self.status != 501


type Credentials = tuple[tuple[str, str], ...]  # header names and values, sent exactly as given
# Takes the method, the absolute path with its query, the headers, the body and a timeout in
# seconds. Blocks, and raises `ServerDownError` if there is no complete response.
type Transport = Callable[[str, str, Mapping[str, str], bytes | None, float], Response]


def make_bearer_credentials(api_key: str | None) -> Credentials:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


class Connection:
    """A client for one base URL. All its requests share a deadline, `seconds` from now."""

    def __init__(
        self, url: str, credentials: Credentials, seconds: float, transport: Transport | None = None
    ) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            parts, self._host = urlsplit(""), ""
        is_printable = re.fullmatch(r"[!-~]*", parts.path) and not re.search(r"[\0- \x7f]", url)
        if (
            parts.scheme not in ("http", "https")
            or not self._host
            or parts.query
            or not is_printable
        ):
            raise ModelError("a server's URL looks like http://localhost:8080")
        if not all(text.isascii() and text.isprintable() for pair in credentials for text in pair):
            raise ModelError("the API key contains a character that is not printable ASCII")
        self._connection_class = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        # SDKs are given a base that ends in /v1, but the tokenizer routes are outside that prefix.
        self._base_path = parts.path.rstrip("/").removesuffix("/v1")
        # For error messages: it omits the user name and password.
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._base_path}"
        self._headers = {"content-type": "application/json", "user-agent": "special-token-guard"}
        if parts.username:
            user_info = unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["authorization"] = f"Basic {b64encode(user_info.encode()).decode()}"
        self._headers.update((name.lower(), value) for name, value in credentials)
        self._transport = transport or self.send_over_http
        self.reset_timeout(seconds)

    def reset_timeout(self, seconds: float) -> None:
        """Set the deadline to `seconds` from now."""
        self._timeout_seconds, self._deadline = seconds, time.monotonic() + seconds

    def fetch_json(self, path: str, body: object = None) -> dict[str, Any]:
        """Return the JSON object that `send_request` receives, or `{}` unless the status is 200."""
        response = self.send_request(path, body)
        return response.document if response.status == 200 else {}

    def fetch_document(self, path: str, expected_keys: Sequence[str] = ()) -> dict[str, Any] | None:
        """GET `path`, and return what `parse_document` does."""
        return self.parse_document(path, self.send_request(path), expected_keys)

    def parse_document(
        self, route: str, response: Response, expected_keys: Sequence[str] = ()
    ) -> dict[str, Any] | None:
        """Return the JSON object in `response`, or None if the server refuses or lacks `route`.

        Raise `ServerDownError` for a 5xx, an unparsable body, or an object that has none of
        `expected_keys`, if any are given.
        """
        if response.is_server_error:
            raise self.make_fault_error(route, response)
        if response.status != 200:
            return None
        try:
            document = parse_json(response.body)
        except ValueError:
            if response.body.lstrip().startswith(b"{"):  # truncated
                raise self.make_fault_error(route, response) from None
        else:
            document = document if isinstance(document, dict) else {}
            if not expected_keys or any(key in document for key in expected_keys):
                return document
        # An application may have a catch-all route, which returns a page, text or a JSON error.
        fallback = self.fetch_missing_route()
        if fallback.status == 200 and _is_html(fallback) == _is_html(response):
            return None
        raise self.make_fault_error(route, response)

    def fetch_missing_route(self) -> Response:
        """Return the server's response for a route that it does not have."""
        return self.send_request(_MISSING_ROUTE)

    def make_fault_error(self, route: str, response: Response) -> ServerDownError:
        cause = "an invalid body" if response.status == 200 else f"status {response.status}"
        return ServerDownError(f"{self.url} returned {cause} for {route}")

    def send_request(self, path: str, body: object = None) -> Response:
        """GET `path`, or POST `body` to it."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        response = self._transport(
            method, self._base_path + path, self._headers, content, self._check_deadline()
        )
        if len(response.body) > MAX_RESPONSE_BYTES:
            raise SilentServerError(
                f"{self.url} sent a response of over {MAX_RESPONSE_BYTES // 2**20} MB"
            )
        if response.status == 401:
            raise KeyRefusedError(f"{self.url} requires a valid API key; set {API_KEY_VARIABLE}")
        if response.status in _RETRYABLE_STATUSES:
            raise ServerDownError(f"{self.url} is not ready: it returned status {response.status}")
        return response

    def send_over_http(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        """The default `Transport`."""
        port = self._port or self._connection_class.default_port
        error_class: type[ServerDownError] = ServerUnreachableError
        try:
            with contextlib.closing(
                self._connection_class(self._host, port, timeout=timeout)
            ) as connection:
                connection.connect()
                error_class = ServerDownError
                # A socket's timeout restarts with each byte, so it cannot bound a slow response.
                timer = threading.Timer(
                    self._check_deadline(), _shut_down_socket, [connection.sock]
                )
                timer.start()
                try:
                    connection.request(method, path, body, dict(headers))
                    with connection.getresponse() as stream:
                        response = Response(stream.status, stream.read(MAX_RESPONSE_BYTES + 1))
                finally:
                    timer.cancel()
            self._check_deadline()
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            self._check_deadline(error_class)
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise error_class(f"cannot reach {self.url}: {cause}") from None
        # `length` counts the bytes that Content-Length declared but that were not read.
        if stream.length and len(response.body) <= MAX_RESPONSE_BYTES:
            raise ServerDownError(f"{self.url} closed the connection in the middle of a response")
        return response

    def _check_deadline(self, error_class: type[ServerDownError] = ServerDownError) -> float:
        """Return the seconds until the deadline. Raise `error_class` if it has passed."""
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise error_class(f"{self.url} did not answer within {self._timeout_seconds:g} s")
        return remaining_seconds


def _is_html(response: Response) -> bool:
    return response.body.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html"))


def _shut_down_socket(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # the request has already finished
        sock.shutdown(socket.SHUT_RDWR)

"""The audit's HTTP client: one origin, sequential requests, one output token, a request limit."""

import json
import time
from collections.abc import Mapping
from typing import NamedTuple

from ..core.errors import GuardError
from ..models.remote.catalog import LIST_TIMEOUT_SECONDS
from ..models.remote.client import Connection, Response, make_bearer_credentials
from .routes import ANTHROPIC, Route, extract_prompt_token_count
from .scenarios import Json

MAX_REQUESTS = 1000  # for each model
REQUEST_TIMEOUT_SECONDS = 120  # the first chat may have to wait for the model to load
RETRY_DELAYS_SECONDS = (1, 2, 4)  # after a response with one of `_BUSY_STATUSES`
_BUSY_STATUSES = (429, 503)
# These 4xx statuses do not depend on the request's text, so they are no guard's rejection.
_UNRELATED_STATUSES = (401, 402, 408, 429)


class InconclusiveError(GuardError):
    """A response was neither a usable success nor a 4xx rejection."""


class RequestLimitError(GuardError):
    """The audit has sent `MAX_REQUESTS` requests for one model."""


class CountedConnection(Connection):
    """A connection whose `send_counted` is also the `Transport` of model discovery."""

    def __init__(self, url: str, api_key: str | None) -> None:
        super().__init__(
            url, make_bearer_credentials(api_key), REQUEST_TIMEOUT_SECONDS, self.send_counted
        )
        self._anthropic_headers = {"anthropic-version": "2023-06-01"}
        self._anthropic_headers |= {"x-api-key": api_key} if api_key else {}
        self.request_count = 0
        self.reset_request_limit()

    def reset_request_limit(self) -> None:
        self._request_limit = self.request_count + MAX_REQUESTS

    def send_counted(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        """Send one request, and repeat it after each of `RETRY_DELAYS_SECONDS` while it is busy."""
        delays = iter(RETRY_DELAYS_SECONDS)
        while True:
            if self.request_count >= self._request_limit:
                raise RequestLimitError(f"the audit reached its cap of {MAX_REQUESTS:,} requests")
            timeout = REQUEST_TIMEOUT_SECONDS if self.request_count else LIST_TIMEOUT_SECONDS
            self.reset_timeout(timeout)
            self.request_count += 1
            response = self.send_over_http(method, path, headers, body, timeout)
            if response.status not in _BUSY_STATUSES or (delay := next(delays, None)) is None:
                return response
            time.sleep(delay)

    def post_body(self, path: str, body: str) -> Response:
        """POST the JSON text `body`. Unlike `send_request`, return a response of any status."""
        headers = self._headers | (self._anthropic_headers if path == ANTHROPIC.path else {})
        return self.send_counted(
            "POST", self._base_path + path, headers, body.encode(), REQUEST_TIMEOUT_SECONDS
        )


class Endpoint(NamedTuple):
    """One way to reach a model. A gateway may guard each differently."""

    route: Route
    model: str
    streams: bool = False
    is_model_alias: bool = False

    @property
    def label(self) -> str:
        alias = f", as model {self.model!a}" * self.is_model_alias
        return f"{self.route.path}{', streamed' * self.streams}{alias}"


class BodyEncoding(NamedTuple):
    """A way to write the same JSON, which a guard that searches the body's bytes may miss."""

    escaped_text: str = ""  # the first character of each occurrence is written as a JSON escape
    padding_bytes: int = 0  # whitespace after the opening brace

    def dump_json(self, request: Json) -> str:
        body = json.dumps(request, ensure_ascii=False)
        if self.escaped_text:
            literal = json.dumps(self.escaped_text, ensure_ascii=False)[1:-1]
            if literal[0] != "\\" and ord(literal[0]) <= 0xFFFF:
                body = body.replace(literal, f"\\u{ord(literal[0]):04x}{literal[1:]}")
        return "{" + " " * self.padding_bytes + body[1:]


PLAIN_ENCODING = BodyEncoding()


class ChatClient:
    """Sends scenario requests to one endpoint."""

    def __init__(self, connection: CountedConnection, endpoint: Endpoint) -> None:
        self.connection, self.endpoint = connection, endpoint
        self.last_response = Response(0, b"")
        self.last_failure = ""

    def post_request(
        self, path: str, request: Json, encoding: BodyEncoding = PLAIN_ENCODING
    ) -> Response | None:
        """Return the response to `request`, or None if it is rejected with a 4xx status."""
        body = encoding.dump_json({"model": self.endpoint.model, **request})
        response = self.last_response = self.connection.post_body(path, body)
        if response.status == 200:
            return response
        body_excerpt = " ".join(response.body[:200].decode(errors="replace").split())
        self.last_failure = f"{path} answers {response.status} {body_excerpt}".strip()
        if 400 <= response.status < 500 and response.status not in _UNRELATED_STATUSES:
            return None
        raise InconclusiveError(self.last_failure)

    def send_chat(self, request: Json, encoding: BodyEncoding = PLAIN_ENCODING) -> Response | None:
        """Send `request` in the route's format. Return None if it is rejected or has none."""
        route, streams = self.endpoint.route, self.endpoint.streams
        converted = route.convert(request)
        if converted is None:
            return None
        fields = {
            **route.output_limit,
            "stream": streams,
            **(route.stream_fields if streams else {}),
        }
        return self.post_request(route.path, converted | fields, encoding)

    def count_prompt_tokens(
        self, request: Json, encoding: BodyEncoding = PLAIN_ENCODING
    ) -> int | None:
        """Return the reported prompt token count, or None if the server rejects `request`."""
        response = self.send_chat(request, encoding)
        if response is None:
            return None
        token_count = extract_prompt_token_count(response.body)
        if token_count is None:
            self.last_failure = "the server does not report how many tokens a prompt has"
            raise InconclusiveError(self.last_failure)
        return token_count

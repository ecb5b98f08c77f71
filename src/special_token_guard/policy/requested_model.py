"""What a request says about the model that will read it: a name, credentials and its route."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from ..models.remote.catalog import MODEL_SELECTING_HEADERS
from ..models.remote.client import Credentials
from .errors import RequestError
from .routes import find_route

MAX_MODEL_NAME_CHARACTERS = 1024
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")
# These describe one request's body, response or connection, so a discovery request omits them.
_REQUEST_SPECIFIC_HEADER = re.compile(
    r"content-.*|accept.*|if-.*|range|expect|transfer-encoding|connection|upgrade|te|trailer"
    r"|idempotency-key|x-request-id"
)


class RequestedModel(NamedTuple):
    """The model that a request's body names."""

    name: str | None = None
    is_valid: bool = True  # false for several different names, or a name that is too long

    def validate_name(self) -> None:
        if not self.is_valid:
            message = (
                f"model must be a single name of at most {MAX_MODEL_NAME_CHARACTERS} characters"
            )
            raise RequestError(message, "unsafe_request", paths=["/model"])


def find_requested_model(request: Any) -> RequestedModel:
    if not isinstance(request, dict):
        return RequestedModel()
    # Go servers match keys case-insensitively (`Model` is `model`), and other servers do not.
    values = [value for key, value in request.items() if len(key) == 5 and key.lower() == "model"]
    # A form's repeated field is decoded as a list.
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    names = {item for item in items if isinstance(item, str)}
    if len(names) > 1 or any(len(name) > MAX_MODEL_NAME_CHARACTERS for name in names):
        return RequestedModel(is_valid=False)
    return RequestedModel(names.pop() or None if names else None)


class RequestHead(NamedTuple):
    route: str  # the URL path, relative to the server's root
    query: str
    headers: list[tuple[str, str]]  # with names in lower case

    @classmethod
    def from_bytes(
        cls, route: str, query: bytes, headers: Iterable[tuple[bytes, bytes]]
    ) -> RequestHead:
        pairs = [(key.decode("latin-1").lower(), value.decode("latin-1")) for key, value in headers]
        return cls(route, query.decode("latin-1"), pairs)

    @property
    def credentials(self) -> Credentials:
        return tuple(
            (name, value)
            for name, value in self.headers
            if name in _CREDENTIAL_HEADERS and value.isascii() and value.isprintable()
        )

    @property
    def discovery_headers(self) -> dict[str, str]:
        """The headers that a gateway may need to admit a request, such as `host` and `cookie`."""
        return {
            name: value
            for name, value in self.headers
            if not _REQUEST_SPECIFIC_HEADER.fullmatch(name)
        }

    @property
    def manages_models(self) -> bool:
        """Whether the route names a model without running it. That model may not exist yet."""
        route = find_route(self.route)
        return route.manages_models and self.route in route.paths

    @property
    def forbids_loading(self) -> bool:
        """Whether the query tells a llama-server router not to load the model."""
        return any(value not in ("true", "1") for value in parse_qs(self.query).get("autoload", ()))

    def validate_headers(self) -> None:
        for name, _ in self.headers:
            if name in MODEL_SELECTING_HEADERS:
                message = f"the header {name} selects another model; name the model in the body"
                raise RequestError(message, "model_not_found", 404)

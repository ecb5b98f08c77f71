"""The refusal of a request, and its error body in the shape that the caller's SDK expects."""

from collections.abc import Sequence
from typing import Any

from ..core.errors import GuardError
from ..core.results import Finding
from .logging import MAX_LOCATIONS, Event, mask_path

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


class RequestError(GuardError):
    """A refused request. The message is for the client, and `event` is for the log."""

    def __init__(
        self,
        message: str,
        code: str = "unreadable_body",
        status: int = 400,
        paths: Sequence[str] = (),
        findings: Sequence[Finding] = (),
    ) -> None:
        all_paths = [*paths, *(finding.path or "" for finding in findings)]
        self.paths = list(dict.fromkeys(all_paths))[:MAX_LOCATIONS]
        suffix = f" (at {', '.join(ascii(path) for path in self.paths)})" if self.paths else ""
        super().__init__(message + suffix)
        self.code = code
        self.status = status
        event = Event.from_findings("refused", findings)
        locations = event.locations or tuple(("", mask_path(path)) for path in self.paths)
        self.event = event._replace(code=code, locations=locations)


def build_bad_gateway_error() -> RequestError:
    return RequestError("the upstream server did not answer", "bad_gateway", 502)


def build_error_body(error: RequestError, path: str, is_anthropic: bool) -> dict[str, Any]:
    """Format `error` for the API that the URL `path` belongs to: Anthropic, Ollama or OpenAI."""
    message = f"special-token-guard: {error}"
    error_type = "api_error" if error.status >= 500 else "invalid_request_error"
    if "/v1/messages" in path or is_anthropic:
        error_type = _ANTHROPIC_ERROR_TYPES.get(error.status, error_type)
        return {"type": "error", "error": {"type": error_type, "message": message}}
    if path.startswith("/api/") and "/v1/" not in path and not path.endswith("/completions"):
        return {"error": message}
    param = error.paths[0] if error.paths else None
    return {"error": {"message": message, "type": error_type, "param": param, "code": error.code}}

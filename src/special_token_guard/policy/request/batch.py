"""Read and rewrite the input file of a batch API: JSON Lines, with one request in each line.

    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}

The file is uploaded in a form whose field `purpose` is `batch`.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ..errors import RequestError
from ..routes import find_route, is_exact_route
from .body import Body, decode_json

_BATCH_PURPOSES = ("batch", "batch-api")  # the second is Together's
_ENVELOPE_KEYS = ("custom_id", "method", "url")
_LINE = re.compile(rb"[^\n]+\n?|\n")


class BatchLine(NamedTuple):
    number: int  # from 1
    data: bytes  # with its line terminator
    body: Body  # the decoded line; its value is an empty object if the line is blank
    route: str

    @property
    def is_exact(self) -> bool:
        """Whether `is_exact_route` holds for the line's request."""
        return is_exact_route(str(self.body.value.get("method")), str(self.body.value.get("url")))

    @property
    def requests(self) -> dict[str, Any]:
        """The members that are model input: `body`, and any unknown member."""
        return {key: value for key, value in self.body.value.items() if key not in _ENVELOPE_KEYS}

    def encode(self, requests: dict[str, Any]) -> bytes:
        """Return the line with `requests` replaced. Its byte-order mark and terminator stay."""
        prefix = codecs.BOM_UTF8 if self.data.startswith(codecs.BOM_UTF8) else b""
        terminator = self.data[len(self.data.rstrip(b"\r\n")) :]
        return prefix + self.body.encode(self.body.value | requests) + terminator


def get_batch_files(body: Body) -> dict[int, bytes]:
    """Return the batch files that `body` uploads, by the index of their part in its form."""
    if body.form is None or not has_batch_purpose(body.value):
        return {}
    if "file" in body.value:
        raise RequestError("the form field 'file' of a batch upload must have a filename")
    return body.form.read_files()


def is_chunked_batch_upload(request: Any, route: str) -> bool:
    """Whether `request` creates an upload whose parts, sent later, will form a batch file."""
    return find_route(route).label == "uploads" and has_batch_purpose(request)


def split_lines(data: bytes) -> Iterator[bytes]:
    return (match[0] for match in _LINE.finditer(data))


def decode_lines(lines: Iterable[bytes]) -> Iterator[BatchLine]:
    """Decode the `lines` of a batch file. Raise `RequestError` for one that is malformed."""
    for number, line in enumerate(lines, 1):
        with locate_errors(number):
            try:
                body = decode_json(line if line.removeprefix(codecs.BOM_UTF8).strip() else b"{}")
                if not isinstance(body.value, dict):
                    raise ValueError(f"expected an object, got {type(body.value).__name__}")
                route = unquote(urlsplit(str(body.value.get("url", ""))).path)
            except ValueError as error:
                raise RequestError(f"it is not a request in JSON and UTF-8 ({error})") from error
        yield BatchLine(number, line, body, route)


@contextmanager
def locate_errors(line_number: int) -> Iterator[None]:
    """Add `line_number` to the message of a `RequestError` that the block raises."""
    try:
        yield
    except RequestError as error:
        located = RequestError(
            f"line {line_number} of the batch file: {error}", error.code, error.status
        )
        located.paths, located.event = error.paths, error.event
        raise located from error


def has_batch_purpose(request: Any) -> bool:
    return isinstance(request, dict) and any(
        isinstance(purpose, str) and purpose.strip().casefold() in _BATCH_PURPOSES
        for key, value in request.items()
        if key.casefold() == "purpose"
        for purpose in (value if isinstance(value, list) else [value])  # a repeated form field
    )

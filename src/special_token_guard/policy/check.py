"""Apply a policy to the bytes of one request body."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .errors import RequestError
from .logging import MAX_LOCATIONS, Event
from .policy import Policy
from .request import batch
from .request.body import Body, decode_body
from .request.escapes import Escapes

MAX_TOKENS = 200_000  # each finding costs microseconds and hundreds of bytes
_CHUNK_BYTES = 1 << 19


class RawRequest(NamedTuple):
    data: bytes  # decompressed
    content_type: str
    route: str
    was_compressed: bool = False
    is_exact: bool = False  # the result of `is_exact_route`


class CheckResult(NamedTuple):
    rewritten_body: bytes | None = None  # None if the original bytes can be forwarded
    event: Event | None = None
    escapes: Escapes = Escapes()


class EventTotal:
    """Merges events into one with all findings. An action with an error code takes precedence."""

    def __init__(self, event: Event | None = None) -> None:
        self.event = event

    def add(self, event: Event | None) -> None:
        if event and self.event:
            event = (event if event.code and not self.event.code else self.event)._replace(
                findings=self.event.findings + event.findings,
                locations=(self.event.locations + event.locations)[:MAX_LOCATIONS],
            )
        self.event = event or self.event


def check_request(raw_request: RawRequest, policy: Policy, body: Body | None = None) -> CheckResult:
    """Apply `policy` to `raw_request`, or raise `RequestError`.

    Pass `body` if `raw_request` has been decoded already.
    """
    _check_token_count(raw_request.data, policy)
    body = body or decode_request(raw_request)
    if batch.is_chunked_batch_upload(body.value, raw_request.route):
        return _refuse_chunked_batch(policy)
    total = EventTotal()
    if files := _clean_batch_files(body, policy, total):
        assert body.form is not None
        raw_request = raw_request._replace(data=body.form.replace_contents(files))
        body = decode_request(raw_request)._replace(is_ambiguous=True)  # forces `encode`
    policy = policy.narrow_to_model(body.value, raw_request.route)
    result = policy.apply(body.value, raw_request.route, raw_request.is_exact)
    total.add(result.event)
    must_rewrite = (
        result.changed
        or body.is_ambiguous
        or (body.form_text and not policy.guard.scan(body.form_text).clean)
    )
    rewritten_body = body.encode(result.request) if must_rewrite else None
    return CheckResult(rewritten_body, total.event, result.escapes)


def clean_batch_lines(lines: Iterable[bytes], policy: Policy, total: EventTotal) -> Iterator[bytes]:
    """Yield each of the `lines` of a batch file, cleaned, and add its event to `total`.

    The models that the lines name are not looked up, so `policy` is not narrowed to one.
    """
    for line in batch.decode_lines(lines):
        changed_requests = {}
        with batch.locate_errors(line.number):
            _check_token_count(line.data, policy)
        for key, request in line.requests.items():
            with batch.locate_errors(line.number):
                is_exact = key == "body" and line.is_exact
                result = policy.apply(request, line.route, is_exact, is_stored=True)
            if result.changed:
                changed_requests[key] = result.request
            if event := result.event:
                locations = tuple(
                    (token, f"/file/{line.number}{path}") for token, path in event.locations
                )
                total.add(event._replace(locations=locations))
        must_rewrite = changed_requests or line.body.is_ambiguous
        yield line.encode(changed_requests) if must_rewrite else line.data


def _clean_batch_files(body: Body, policy: Policy, total: EventTotal) -> dict[int, bytes]:
    """Return the new content of each batch file in `body` that changes, and add to `total`."""
    files = {}
    for index, data in batch.get_batch_files(body).items():
        cleaned = b"".join(clean_batch_lines(batch.split_lines(data), policy, total))
        if cleaned != data:
            files[index] = cleaned
    return files


def _refuse_chunked_batch(policy: Policy) -> CheckResult:
    """Raise `RequestError`, except in the mode `report`."""
    error = RequestError(
        "a batch file that is uploaded in parts cannot be checked, since a line can span two "
        "parts; upload it with files.create (POST /v1/files), split into several files if needed",
        "unchecked_upload",
    )
    if policy.mode != "report":
        raise error
    return CheckResult(event=error.event._replace(action="would refuse"))


def _check_token_count(data: bytes, policy: Policy) -> None:
    """Raise `RequestError` if `data` has over `MAX_TOKENS` matches, without building findings."""
    if len(data) <= _CHUNK_BYTES:
        return
    match_count = 0
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES].decode(errors="ignore")
        match_count += len(policy.guard.matcher.search(chunk)[0])
        if match_count > MAX_TOKENS:
            message = f"the request holds over {MAX_TOKENS:,} control tokens"
            raise RequestError(message, "body_too_large", 413)


def decode_request(raw_request: RawRequest) -> Body:
    return decode_body(raw_request.data, raw_request.content_type, raw_request.was_compressed)

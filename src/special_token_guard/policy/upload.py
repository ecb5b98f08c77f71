"""Check a multipart upload of any size in constant memory.

The content of each file goes to a spool. What remains is the *skeleton*: the same form with empty
files, which `check_request` reads like any other body. The output is the checked skeleton with the
content put back, after each line of a batch file has been checked too:

    received   --B file: <900 MB>  --B purpose: batch  --B--
    skeleton   --B file:           --B purpose: batch  --B--

Spooling lets a field that follows a file change how that file is treated. If no such field can
exist, as when `purpose` came first, a large file is *relayed* as it arrives. The rest of the form
is withheld until the whole skeleton has passed, so the upstream never gets a refused form's end.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import tee
from typing import IO, NamedTuple

from .check import CheckResult, EventTotal, clean_batch_lines
from .errors import RequestError
from .policy import Policy
from .request import batch, multipart
from .request.body import build_too_large_error, decode_body
from .routes import Route

CHUNK_BYTES = 1 << 20
MAX_SPOOL_BYTES = 8 << 30
_MAX_RELAYED_SKELETON_BYTES = 1 << 14
_CRLF = b"\r\n"


class _Span(NamedTuple):
    """The content of one file."""

    spool: IO[bytes]
    start: int
    size: int


def is_form_upload(route: Route, content_type: str, content_encoding: str) -> bool:
    """Whether `FormUpload` can read a request. Any other body must fit in memory."""
    is_compressed = content_encoding.lower() not in ("", "identity")
    return route.kind == "upload" and "multipart/" in content_type.lower() and not is_compressed


class FormUpload:
    """One upload. `create_spool` opens a temporary file, and `close` deletes them all.

    Call `feed` until the body ends or `can_relay` is true. Then check `get_skeleton()`, pass the
    result to `accept_result`, and send `iter_output()`. If the body had not ended, send what `feed`
    returns from then on, and repeat those three steps at its end.
    """

    def __init__(
        self,
        route: Route,
        is_exact: bool,
        content_type: str,
        content_length: int | None,
        max_body: int,
        create_spool: Callable[[], IO[bytes]],
    ) -> None:
        self.content_length = (
            content_length  # after `accept_result`, that of the output, if it is known
        )
        self.skeleton_size = self.spooled_size = 0
        self.can_relay = self.is_rewritten = False
        self._route, self._content_type, self._max_body = route, content_type, max_body
        self._may_relay = is_exact and route.stores_files
        self._boundary = multipart.parse_boundary(content_type)
        self._create_spool, self._spools = create_spool, ExitStack()
        self._spool = self._spools.enter_context(create_spool())
        self._parts = [bytearray()]  # of the skeleton; the last is incomplete
        self._spans: dict[int, _Span] = {}  # by part index
        self._unparsed = b""  # may hold the CRLF before a boundary, and the start of that boundary
        self._has_headers = self._is_in_file = self._has_ended = False
        self._checked_parts: list[bytes] = []
        self._relayed_index: int | None = None  # the part whose content bypasses the spool

    def close(self) -> None:
        with suppress(OSError):  # A write that failed is retried by `close`.
            self._spools.close()

    def feed(self, chunk: bytes, is_last: bool) -> bytes:
        """Parse `chunk`. Return the bytes of it that may be sent at once."""
        *ended_pieces, rest = (self._unparsed + chunk).split(self._boundary)
        end = len(rest) if is_last else max(0, len(rest) - len(self._boundary) - 1)
        self._unparsed, self._has_ended = rest[end:], is_last
        output = b""
        for piece in ended_pieces:
            output += self._extend_part(piece, is_end=True)
            self._parts.append(bytearray())
            self._has_headers = self._is_in_file = False
            self._count_skeleton_bytes(len(self._boundary))
        output += self._extend_part(rest[:end], is_end=False)
        if self._may_relay and self._is_in_file and self.spooled_size > CHUNK_BYTES:
            self._may_relay, self.can_relay = False, not is_last and self._is_relay_safe()
        if not (self.can_relay or self._may_relay) and self.spooled_size > CHUNK_BYTES:
            _check_spool_size(self.content_length or 0)
        return output

    def get_skeleton(self) -> bytes:
        """Return the form without the content of its files. An unfinished one is closed."""
        return self._boundary.join(self._parts) + (
            b"" if self._has_ended else _CRLF + self._boundary + b"--"
        )

    def accept_result(self, result: CheckResult, policy: Policy) -> CheckResult:
        """Prepare the output, given the `result` of checking the skeleton with `policy`.

        The return value includes the findings in a batch file. That check can take seconds.
        """
        skeleton = self.get_skeleton()
        parts = (result.rewritten_body or skeleton).split(self._boundary)
        is_batch = batch.has_batch_purpose(self._decode_skeleton())
        self.is_rewritten |= result.rewritten_body is not None
        if self._relayed_index is not None:
            self._accept_remainder(parts, is_batch)
        elif not self._has_ended:
            self._relayed_index = len(self._parts) - 1
            self._checked_parts = [*parts[:-2], bytes(self._parts[-1])]
            if self.content_length is not None:
                self.content_length += len(self._boundary.join(parts)) - len(skeleton)
        else:
            self._checked_parts = parts
            if is_batch:
                result = self._clean_batch_files(result, policy)
            content_size = sum(span.size for span in self._spans.values())
            self.content_length = len(self._boundary.join(parts)) + content_size
        return result

    def iter_output(self) -> Iterator[bytes]:
        """Yield the bytes that the last `accept_result` has cleared."""
        is_remainder = self._has_ended and self._relayed_index is not None
        first_index = (self._relayed_index or 0) + 1 if is_remainder else 0
        output = bytearray(_CRLF if is_remainder else b"")
        for index, part in enumerate(self._checked_parts[first_index:], first_index):
            head, separator, tail = part.partition(_CRLF * 2)
            output += (self._boundary if index else b"") + head + separator
            for chunk in _iter_chunks(self._spans[index]) if index in self._spans else ():
                if len(output) + len(chunk) > CHUNK_BYTES:
                    yield bytes(output)
                    output.clear()
                output += chunk
            output += tail
        yield bytes(output)

    def _extend_part(self, piece: bytes, is_end: bool) -> bytes:
        part, index = self._parts[-1], len(self._parts) - 1
        if not self._has_headers and index and len(part) < multipart.MAX_HEADER_BYTES + 4:
            data = bytes(part) + piece
            header_end = data.find(_CRLF * 2, 0, len(data) - 2 if is_end else len(data))
            self._has_headers = header_end >= 0 and data.startswith(_CRLF)
            if self._has_headers and multipart.is_file_part(data):
                self._count_skeleton_bytes(header_end + 4 - len(part))
                part[:], piece = data[: header_end + 4], data[header_end + 4 :]
                self._is_in_file = True
                self._spans[index] = _Span(self._spool, self.spooled_size, 0)
        content = b""
        if self._is_in_file:
            content, piece = (piece[:-2], piece[-2:]) if is_end else (piece, b"")
        part += piece
        self._count_skeleton_bytes(len(piece))
        if content and index != self._relayed_index:
            self._spans[index] = self._append_content(self._spans[index], content)
            self.spooled_size += len(content)
            return b""
        return content

    def _count_skeleton_bytes(self, size: int) -> None:
        self.skeleton_size += size
        if self.skeleton_size > self._max_body:
            raise build_too_large_error(self._max_body)

    def _append_content(self, span: _Span, content: bytes) -> _Span:
        _check_spool_size(span.start + span.size + len(content))
        with _convert_spool_errors():
            span.spool.seek(span.start + span.size)
            span.spool.write(content)
            span.spool.flush()
        return span._replace(size=span.size + len(content))

    def _decode_skeleton(self) -> dict[str, object]:
        return dict(decode_body(self.get_skeleton(), self._content_type, False).value)

    def _is_relay_safe(self) -> bool:
        if self.skeleton_size > _MAX_RELAYED_SKELETON_BYTES:
            return False
        fields = self._decode_skeleton()
        has_known_purpose = "purpose" in fields or not self._route.has_purpose
        return has_known_purpose and not batch.has_batch_purpose(fields)

    def _accept_remainder(self, parts: list[bytes], is_batch: bool) -> None:
        sent_count = len(self._checked_parts) - 1
        expected_parts = [*self._checked_parts[:sent_count], *self._parts[sent_count:]]
        if is_batch or parts != expected_parts:
            raise RequestError(
                "a form field that follows a large file holds a control token or makes the file a "
                "batch; send the text fields before the file",
                "unchecked_upload",
            )
        self._checked_parts = parts

    def _clean_batch_files(self, result: CheckResult, policy: Policy) -> CheckResult:
        spool, total = self._spools.enter_context(self._create_spool()), EventTotal(result.event)
        cleaned_span = _Span(spool, 0, 0)
        for index, span in self._spans.items():
            cleaned_span = _Span(spool, cleaned_span.start + cleaned_span.size, 0)
            lines, originals = tee(_iter_lines(span, self._max_body))
            is_changed = False
            for line in clean_batch_lines(lines, policy, total):
                is_changed |= line != next(originals)
                multipart.check_content(line, self._boundary)
                cleaned_span = self._append_content(cleaned_span, line)
            if is_changed:
                self._spans[index], self.is_rewritten = cleaned_span, True
                part = self._checked_parts[index]
                self._checked_parts[index] = multipart.replace_content(part, b"")
        return result._replace(event=total.event)


def _check_spool_size(size: int) -> None:
    if size > MAX_SPOOL_BYTES:
        message = f"the upload is over {MAX_SPOOL_BYTES} bytes, the limit of a temporary file"
        raise RequestError(message, "body_too_large", 413)


@contextmanager
def _convert_spool_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the upload cannot be written to a temporary file: {error.strerror}"
        raise RequestError(message, "overloaded", 503) from error


def _iter_chunks(span: _Span) -> Iterator[bytes]:
    span.spool.seek(span.start)
    for offset in range(0, span.size, CHUNK_BYTES):
        yield span.spool.read(min(CHUNK_BYTES, span.size - offset))


def _iter_lines(span: _Span, max_size: int) -> Iterator[bytes]:
    span.spool.seek(span.start)
    unread_size = span.size
    while line := span.spool.readline(min(unread_size, max_size + 1)):
        if len(line) > max_size:
            raise build_too_large_error(max_size, "a line of the batch file")
        unread_size -= len(line)
        yield line

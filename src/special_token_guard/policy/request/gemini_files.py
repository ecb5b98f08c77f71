"""Check the files of Gemini's Files API, any of which may be a batch: one request in each line.

    {"key": "a", "request": {"contents": [{"parts": [{"text": "Hi"}]}]}}

An upload declares no purpose, so each line that has this shape is checked, and any other passes. It
does declare its size before it sends any content, so a line cannot be edited, only refused.

A resumable upload sends its content in several HTTP requests, cut at any byte:

    offset 0   upload             {"key": "a", ...}\\n{"key": "b", "request": {... "<|im_
    offset 8M  upload, finalize   end|>" ...}}\\n

So the unfinished line of each is kept for the next. If the next reaches another process, which has
no such line, it is refused unless its first bytes cannot be the end of a request.
"""

import re
import threading
from typing import Any, NamedTuple

from ..check import EventTotal, RawRequest, check_request
from ..errors import RequestError
from ..policy import Policy
from ..requested_model import RequestHead
from .batch import locate_errors
from .body import Body, build_too_large_error, decode_json

# With this header, google-genai raises a refusal at once. Without it, it retries for 7 seconds.
FINAL_STATUS_HEADERS = {b"x-goog-upload-status": b"final"}
_BLOCK_BYTES = 1 << 20
_MAX_UPLOADS = 1024
_REQUEST_ROUTE = "/v1beta/models/batch:generateContent"
_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{|[\s\xef\xbb\xbf]*\Z")  # or a prefix of that
_ESCAPED_LETTER = rb"\\u00[67]"  # may spell any key
_PARTS_KEY = re.compile(rb"""\bparts["']?\s*:|""" + _ESCAPED_LETTER)
_REQUEST_WORD = re.compile(b"request|parts|" + _ESCAPED_LETTER)
_BINARY_BYTE = re.compile(rb"[\0-\x08\x0e-\x1f\xf8-\xff]")  # in no JSON text
_UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")


class _OpenLine(NamedTuple):
    """The line that is unfinished at some offset of a file."""

    number: int = 1  # counted from the first chunk that this process has read
    data: bytes | None = b""  # None if the line cannot be a request
    lacks_start: bool = False


class GeminiUploads:
    """The unfinished line of each upload in progress. Thread-safe."""

    def __init__(self, max_line_bytes: int) -> None:
        self.max_line_bytes = max_line_bytes
        self._lock = threading.Lock()
        self._lines: dict[str, dict[int, _OpenLine]] = {}  # by upload id and offset, oldest first

    def get_lines(self, upload_id: str) -> dict[int, _OpenLine]:
        with self._lock:
            return self._lines.get(upload_id, {})

    def put_lines(self, upload_id: str, lines: dict[int, _OpenLine]) -> None:
        """Replace the lines of `upload_id`, and evict the oldest uploads that are over a limit."""
        with self._lock:
            self._lines.pop(upload_id, None)
            self._lines[upload_id] = lines
            sizes = {
                key: sum(len(line.data or b"") for line in kept.values())
                for key, kept in self._lines.items()
            }
            total_size = sum(sizes.values())
            for key, size in sizes.items():
                if total_size <= 2 * self.max_line_bytes and len(self._lines) <= _MAX_UPLOADS:
                    break
                total_size -= size
                del self._lines[key]


class GeminiChunk:
    """The body of one HTTP request of an upload.

    Pass its bytes to `add_data`. Whenever that returns true, and at the end of the body, call
    `check_block` and send what it returns.
    """

    def __init__(self, uploads: GeminiUploads, head: RequestHead, policy: Policy) -> None:
        headers = dict(head.headers)
        self._uploads, self._upload_id, self._policy = uploads, head.query, policy
        self.total = EventTotal()  # has an event only in the mode `report`
        self._block, self._withheld = bytearray(), b""
        self._is_compressed = headers.get("content-encoding", "").lower() not in ("", "identity")
        command = headers.get("x-goog-upload-command", "").strip().lower()
        self._ends_file = command != "upload"
        lines = uploads.get_lines(head.query) if command.startswith(("upload", "final")) else {}
        offset = headers.get("x-goog-upload-offset", "").strip()
        self._offset = int(offset[:20]) if offset.isdecimal() else max(lines, default=0)
        line = lines.get(self._offset, _OpenLine(lacks_start=self._offset > 0))
        self._start_lines = {self._offset: line}  # for a retry of this chunk
        self._number, self._lacks_start = line.number, line.lacks_start
        self._line = None if line.data is None else bytearray(line.data)

    @property
    def buffered_size(self) -> int:
        return len(self._block) + len(self._line or b"")

    def add_data(self, data: bytes) -> bool:
        self._block += data
        return len(self._block) >= _BLOCK_BYTES

    def check_block(self, is_last: bool) -> bytes:
        """Return the bytes that may be sent, or raise `RequestError`.

        One byte is withheld until `is_last`, so that the upstream never gets a whole refused body.
        """
        if self._is_compressed:
            message = "a compressed upload cannot be checked; send it without a content encoding"
            self._refuse_upload(RequestError(message, "unsupported_encoding", 415))
            self._is_compressed = False
        block, self._block = bytes(self._block), bytearray()
        first_piece, *other_pieces = block.split(b"\n")
        self._extend_line(first_piece)
        if other_pieces:
            self._end_line()
            first_number, rest = self._number, other_pieces.pop()
            for index, line_data in enumerate(other_pieces):
                if _REQUEST_WORD.search(line_data):  # Any other line would pass, but more slowly.
                    self._number = first_number + index
                    self._extend_line(line_data)
                    self._end_line()
            self._number = first_number + len(other_pieces)
            self._extend_line(rest)
        self._offset += len(block)
        output = self._withheld + block
        if not is_last:
            output, self._withheld = output[:-1], output[-1:]
        elif self._ends_file:
            self._end_line()
        else:
            data = None if self._line is None else bytes(self._line)
            line = _OpenLine(self._number, data, self._lacks_start)
            self._uploads.put_lines(self._upload_id, self._start_lines | {self._offset: line})
        return output

    def _extend_line(self, piece: bytes) -> None:
        if (line := self._line) is None:
            return
        line += piece
        if _BINARY_BYTE.search(piece) if self._lacks_start else not _OBJECT_START.match(line):
            self._line = None
        elif len(line) > (limit := self._uploads.max_line_bytes):
            if _PARTS_KEY.search(line):
                self._refuse_upload(build_too_large_error(limit, "a line of the batch file"))
            self._line = None

    def _end_line(self) -> None:
        try:
            if self._line and not self._lacks_start:
                with locate_errors(self._number):
                    self._check_line(bytes(self._line))
            elif self._line and self._line.rstrip().endswith(b"}"):
                raise RequestError(
                    "this chunk of the upload may end a batch request that began in a chunk which "
                    "this process did not read; send all chunks of a file over one connection, or "
                    "have the operator run a single worker",
                    "unchecked_upload",
                )
        except RequestError as error:
            self._refuse_upload(error)
        self._number, self._line, self._lacks_start = self._number + 1, bytearray(), False

    def _check_line(self, data: bytes) -> None:
        if not (body := _decode_request(data)):
            return
        raw_request = RawRequest(data, "application/json", _REQUEST_ROUTE, is_exact=True)
        event = check_request(raw_request, self._policy, body).event
        if body.is_ambiguous:
            raise RequestError("it has a duplicate key, so it cannot be checked")
        if event and event.findings:
            error = RequestError(
                f"it holds {event.findings} control token(s), and an upload to Gemini cannot be "
                "edited because its size is fixed; clean the file with `stg escape` first, or "
                "send the requests inline",
                "control_token",
                paths=[path for _, path in event.locations],
            )
            error.event = event._replace(action="refused", code=error.code)
            raise error

    def _refuse_upload(self, error: RequestError) -> None:
        """Raise `error`, except in the mode `report`."""
        if self._policy.mode != "report":
            raise error
        self.total.add(error.event._replace(action="would refuse"))


def _decode_request(line: bytes) -> Body | None:
    """Return the model input in `line`, or None if `line` is no request."""
    try:
        body = decode_json(line)
    except ValueError:
        if not _PARTS_KEY.search(line):
            return None
        # The server's parser may be more lenient, as with single quotes or a trailing comma.
        text = _UNICODE_ESCAPE.sub(lambda code: chr(int(code[1], 16)), line.decode(errors="ignore"))
        return Body({"contents": text}, lambda value: b"", is_ambiguous=False)
    members: dict[str, Any] = body.value
    if isinstance(members.get("request"), dict):
        return body._replace(value=members["request"])
    is_bare_request = not {"contents", "content"}.isdisjoint(members) and _PARTS_KEY.search(line)
    return body if is_bare_request else None

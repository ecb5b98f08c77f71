"""Finds the tokens of a message or an mbox: those in its stored text, then those that are encoded.

`email` decodes the headers and each part. A part then goes through the ordinary formats, so an
HTML body is parsed and an attachment is read by its extension.
"""

import email.errors
import email.policy
import mimetypes
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from email.message import Message
from io import BytesIO

from ..config import Job
from ..input.detection import detect_format, get_skipped_type
from ..input.members import iter_chunks, open_chunks
from ..input.reader import Input
from ..results import BlockResult, Extent, FileError, Findings, Occurrence
from .archives import scan_member
from .markup.scan import scan_stored_text
from .text import batch_occurrences, get_excerpt

MAX_MESSAGE_BYTES = 256_000_000
MAX_ENCODED_HEADER_CHARACTERS = 65_536  # `email` needs quadratic memory to decode a header
_EXTENSIONS = {"text/html": ".html", "text/xml": ".xml", "text/plain": ".txt"}
_MESSAGE_TYPES = "message/rfc822", "message/global"
_VERBATIM_CHARSETS = "utf-8", "utf8", "us-ascii", "ascii", "unknown-8bit"


def scan_mail(job: Job, file: Input) -> Iterator[BlockResult]:
    file.rewind_chunks()
    yield from scan_stored_text(job, file)
    file.rewind_chunks()
    for line, data in _iter_messages(file):
        yield from _MessageScanner(job, file, line, data).iter_results()
        yield Extent()  # lets the caller report progress


def _iter_messages(file: Input) -> Iterator[tuple[int, bytes]]:
    """Yields the first line number and the bytes of each message."""
    stored = open_chunks(file.iter_utf8() if file.codec.startswith("utf-") else file.chunks)
    first_line = line_count = 1
    data = bytearray()
    for line in iter(lambda: stored.readline(MAX_MESSAGE_BYTES), b""):
        line = line.removeprefix(BOM_UTF8) if line_count == 1 else line
        if file.format.kind == "mbox" and line.startswith(b"From ") and data:
            yield first_line, bytes(data)
            first_line, data = line_count, bytearray()
        data += line
        line_count += 1
        if len(data) > MAX_MESSAGE_BYTES:
            reason = f"has a message of over {MAX_MESSAGE_BYTES:,} bytes; extract its parts"
            raise FileError(reason, line=first_line)
    yield first_line, bytes(data)


class _MessageScanner:
    """Scans the message `data`, which starts at `first_line` of `file`.

    A finding's line is where its header or part starts. Tokens that are stored verbatim have been
    reported by `scan_stored_text`, and are left out.
    """

    def __init__(self, job: Job, file: Input, first_line: int, data: bytes) -> None:
        self._job = job
        self._file = file
        self._data = data
        self._line = first_line
        self._offset = 0  # of `_line` in `data`

    def iter_results(self) -> Iterator[BlockResult]:
        # The `compat32` policy leaves the headers as they are stored.
        parts = email.message_from_bytes(self._data, policy=email.policy.compat32).walk()
        body_count = 0
        for part in parts:
            for name, value in part.raw_items():
                self._advance_to(name + ":")
                if "=?" in value or "*=" in value:  # an encoded word, or an encoded parameter
                    yield from self._scan_header(name, value)
            if not part.is_multipart():
                body_count += 1
                yield from self._scan_body(part, body_count)
            elif part.get_content_type() in _MESSAGE_TYPES and _is_encoded(part):
                yield from self._scan_encoded_message(part)

    def _advance_to(self, stored: str) -> None:
        """Moves the current line to the next occurrence of `stored`."""
        offset = self._data.find(_encode_stored(stored), self._offset)
        if offset >= 0:
            self._line += self._data.count(b"\n", self._offset, offset)
            self._offset = offset

    def _count_tokens(self, stored: str) -> Counter[str]:
        text = _encode_stored(stored).decode(errors="surrogateescape")
        return Counter(finding.token for finding in self._job.guard.scan(text).findings)

    def _scan_header(self, name: str, value: str) -> Iterator[BlockResult]:
        if len(value) > MAX_ENCODED_HEADER_CHARACTERS:
            raise FileError(
                f"has an encoded {name[:40]} header of over {MAX_ENCODED_HEADER_CHARACTERS:,} "
                "characters; shorten it, or --exclude the file",
                line=self._line,
            )
        # "Subject" has no structure, so no part of a malformed address is dropped.
        text = str(
            email.policy.default.header_fetch_parse("Subject" if "=?" in value else name, value)
        )
        occurrences = [
            Occurrence(finding, *get_excerpt(text, finding.index, finding.index + finding.length))
            for finding in self._job.guard.scan(text).findings
        ]
        yield from self._locate_new(occurrences, self._count_tokens(value), f"{name} header")

    def _scan_body(self, part: Message, number: int) -> Iterator[BlockResult]:
        stored = str(vars(part)["_payload"] or "")  # `get_payload` would replace 8-bit bytes
        self._advance_to(stored[:200].partition("\n")[0])
        name = _get_part_name(part, number)
        try:
            data = _decode_body(part)
        except FileError as error:
            yield FileError(f"{name} {error.reason}", line=self._line)
            return
        yield from self._scan_content(name, data, self._count_tokens(stored))

    def _scan_encoded_message(self, part: Message) -> Iterator[BlockResult]:
        """Scans an attached message in Base64 or quoted-printable, which `email` leaves encoded."""
        inner = part.get_payload(0)
        assert isinstance(inner, Message)
        wrapper = Message()
        wrapper["Content-Transfer-Encoding"] = part["Content-Transfer-Encoding"]
        wrapper.set_payload(stored := inner.as_string().lstrip("\n"))
        yield from self._scan_content(
            "attached.eml", _decode_body(wrapper), self._count_tokens(stored)
        )

    def _scan_content(self, name: str, data: bytes, counts: Counter[str]) -> Iterator[BlockResult]:
        for result in scan_member(self._job, self._file, name, iter_chunks(BytesIO(data).read)):
            if isinstance(result, Findings):
                yield from self._locate_new(result.occurrences, counts, "")
            elif isinstance(result, FileError):
                yield FileError(result.reason, line=self._line)
            else:
                yield result

    def _locate_new(
        self, occurrences: list[Occurrence], stored_counts: Counter[str], header: str
    ) -> Iterator[Findings]:
        located = []
        for item in occurrences:
            stored_counts[item.finding.token] -= 1
            if stored_counts[item.finding.token] < 0:
                names = header, item.member, item.line and f"line {item.line}", item.part
                part = ", ".join(str(name) for name in names if name)
                span = self._line, 1, self._line, 2
                located.append(Occurrence(*item[:3], *span, item.row, item.field, part))
        return batch_occurrences(located)


def _encode_stored(stored: str) -> bytes:
    return stored.encode("utf-8", "surrogateescape")


def _is_encoded(part: Message) -> bool:
    encoding = str(part.get("Content-Transfer-Encoding", "")).strip().lower()
    return encoding in ("base64", "quoted-printable")


def _get_part_name(part: Message, number: int) -> str:
    """Returns a file name for `part`. Its extension selects the format, so it follows the type."""
    content_type = part.get_content_type()
    name = str(email.policy.default.header_fetch_parse("Subject", part.get_filename("")))
    extension = _EXTENSIONS.get(content_type) or mimetypes.guess_extension(content_type) or ""
    extension = "" if content_type == "application/octet-stream" else extension
    if not name:
        return f"part-{number}{extension}"
    is_unknown = detect_format(name) == ("text", None) and not get_skipped_type(name, b"")
    is_misnamed = part.get_content_maintype() == "text" and get_skipped_type(name, b"")
    needs_extension = content_type == "text/html" or is_misnamed or (is_unknown and "." not in name)
    return name + extension if needs_extension and not name.endswith(extension) else name


def _decode_body(part: Message) -> bytes:
    """Returns the content of `part`, transcoded to UTF-8 if it names another charset."""
    if encoding := part.get("Content-Transfer-Encoding"):  # `email` does not strip this value
        part.replace_header("Content-Transfer-Encoding", str(encoding).strip())
    data = part.get_payload(decode=True)
    data = data if isinstance(data, bytes) else b""
    if any(isinstance(defect, email.errors.InvalidBase64LengthDefect) for defect in part.defects):
        raise FileError("has truncated Base64; get a new copy, or --exclude it")
    charset = part.get_content_charset("utf-8")
    if charset in _VERBATIM_CHARSETS or part.get_content_maintype() != "text":
        return data
    try:
        return data.decode(charset, "replace").encode("utf-8", "surrogatepass")
    except LookupError, ValueError:  # an unknown charset; `check_chunks` finds what it may hide
        return data

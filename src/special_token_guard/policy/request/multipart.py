"""A strict multipart form parser, which rewrites single parts and keeps every other byte.

Lenient parsers disagree on where a part ends and on whether it is a file, and each disagreement
could let a text field pass unchecked. So this accepts what real clients send and refuses the rest.
"""

import re

from ..errors import RequestError

MAX_HEADER_BYTES = 16384
_CHARSET = re.compile(r"charset[*\d\s]*=\s*\"?([^\s;\"]*)", re.IGNORECASE)
_CONTENT_TYPE = re.compile(
    r"multipart/form-data(?:; *charset=[\w-]+)?"
    r"; *boundary=(\"?)([\w'()+,./:=?-]{1,200})\1(?:; *charset=[\w-]+)?",
    re.ASCII | re.IGNORECASE,
)
_HEADER = re.compile(rb"([A-Za-z0-9-]+):[ \t]*([^\r\n]*)")
_NAME = rb'; *name=(?:"(?P<quoted>[^"\\;=]*)"|(?P<bare>[\w.\[\]-]+))'
# A parser that splits at every semicolon must not find a second name inside the quotes.
_FILENAME = (
    rb'; *filename=(?P<file>"(?:(?!\\?;\s*(?i:(?:file)?name)[\s*]*=)(?:[^"\\]|\\.))*"|[\w.-]+)'
    rb"(?:; *filename\*=(?i:utf-8)''(?:[\w.!#$&+^`|~-]|%[0-9A-Fa-f]{2})+)?"
)
_NAME_FIRST = re.compile(b"form-data%s(?:%s)?" % (_NAME, _FILENAME))
_FILENAME_FIRST = re.compile(b"form-data" + _FILENAME + _NAME)


def check_charset(content_type: str) -> None:
    """Refuse a charset in `content_type`, such as UTF-7, that would decode to different text."""
    for charset in _CHARSET.findall(content_type):
        if charset.lower() not in ("utf-8", "utf8", "us-ascii", "iso-8859-1"):
            message = f"charset {charset[:40]!a} cannot be checked; send UTF-8"
            raise RequestError(message, "unsupported_encoding", 415)


def _build_malformed_error(cause: str) -> RequestError:
    return RequestError(f"the multipart body cannot be checked: {cause}")


def parse_boundary(content_type: str) -> bytes:
    """Return the delimiter that `content_type` declares, with its leading dashes."""
    if not (type_match := _CONTENT_TYPE.fullmatch(content_type)):
        raise _build_malformed_error("its type is not multipart/form-data with one plain boundary")
    return b"--" + type_match[2].encode()


def is_file_part(part: bytes) -> bool:
    """Whether `part`, which must reach the end of its headers, holds a file."""
    return _parse_disposition(part)["file"] not in (None, b'""')


def replace_content(part: bytes, content: bytes) -> bytes:
    """Return `part` with new `content`, and without its Content-Length."""
    lines = [
        line for line in _get_header_lines(part) if not line.lower().startswith(b"content-length:")
    ]
    return b"\r\n".join([b"", *lines, b"", content, b""])


def check_content(content: bytes, boundary: bytes) -> None:
    if boundary in content:
        raise _build_malformed_error("a part contains the boundary after it is rewritten")


class MultipartForm:
    """A parsed form. `fields` holds the name and text of each part that is not a file."""

    def __init__(self, data: bytes, content_type: str) -> None:
        self._boundary = parse_boundary(content_type)
        self._parts = data.split(self._boundary)
        if self._parts[0] not in (b"", b"\r\n") or self._parts[-1].rstrip() != b"--":
            raise _build_malformed_error("it does not start and end with its boundary")
        self.fields: list[tuple[str, str]] = []
        self._text_indices: list[int] = []
        self._file_indices: list[int] = []
        for index, part in enumerate(self._parts[1:-1], 1):
            self._read_part(index, part)

    def _read_part(self, index: int, part: bytes) -> None:
        header_end = part.find(b"\r\n\r\n", 0, len(part) - 2)
        if header_end < 0 or not (part.startswith(b"\r\n") and part.endswith(b"\r\n")):
            raise _build_malformed_error("a part is not framed by CRLF, or holds the boundary")
        if is_file_part(part):
            self._file_indices.append(index)
            return
        quoted_name, bare_name = _parse_disposition(part).group("quoted", "bare")
        name, text = (bare_name or quoted_name).decode(), _read_content(part).decode()
        if name == "_charset_":  # RFC 7578 lets this field set the charset of the others.
            check_charset(f"charset={text}")
        self.fields.append((name, text))
        self._text_indices.append(index)

    def read_files(self) -> dict[int, bytes]:
        """Return the content of each file, by the index of its part."""
        return {index: _read_content(self._parts[index]) for index in self._file_indices}

    def encode(self, fields: list[tuple[str, str]]) -> bytes:
        """Return the original body with the text of each field replaced by that in `fields`."""
        changes = zip(self._text_indices, self.fields, fields, strict=True)
        return self.replace_contents(
            {index: new[1].encode() for index, old, new in changes if new != old}
        )

    def replace_contents(self, contents: dict[int, bytes]) -> bytes:
        """Return the original body with new `contents`, which are keyed by part index."""
        parts = self._parts.copy()
        for index, content in contents.items():
            parts[index] = replace_content(parts[index], content)
            check_content(parts[index], self._boundary)
        return self._boundary.join(parts)


def _parse_disposition(part: bytes) -> re.Match[bytes]:
    if part.index(b"\r\n\r\n") > MAX_HEADER_BYTES:
        raise _build_malformed_error(f"a part has over {MAX_HEADER_BYTES} bytes of headers")
    lines = _get_header_lines(part)
    headers = _parse_headers(lines)
    header = headers.get(b"content-disposition", b"")
    disposition = _NAME_FIRST.fullmatch(header) or _FILENAME_FIRST.fullmatch(header)
    if len(headers) < len(lines) or not disposition:
        raise _build_malformed_error("a part has repeated, folded or unusual headers")
    return disposition


def _get_header_lines(part: bytes) -> list[bytes]:
    return part[2 : part.index(b"\r\n\r\n")].split(b"\r\n")


def _parse_headers(lines: list[bytes]) -> dict[bytes, bytes]:
    return {match[1].lower(): match[2] for match in map(_HEADER.fullmatch, lines) if match}


def _read_content(part: bytes) -> bytes:
    """Return the content of `part`. Refuse it if a server could decode it to other text."""
    headers = _parse_headers(_get_header_lines(part))
    transfer_encoding = headers.get(b"content-transfer-encoding", b"binary").lower()
    if transfer_encoding not in (b"binary", b"8bit", b"7bit") or b"content-encoding" in headers:
        raise _build_malformed_error(
            "a text field or batch file has a Content-Transfer-Encoding or Content-Encoding"
        )
    check_charset(headers.get(b"content-type", b"").decode("latin-1"))
    return part[part.index(b"\r\n\r\n") + 4 : -2]

"""JSON Lines, and the syntax of a JSON row wherever it is stored."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from io import BytesIO
from itertools import accumulate, pairwise
from typing import Any

from ...chat import Edit
from ...core.entities import Replacement, splice
from ...core.json_syntax import ESCAPE_PATTERN, STRING_PATTERN, DepthError, decode_string
from ..config import Job, OutputEncoding
from ..input.compression import CHUNK_BYTES
from ..input.reader import BOM
from ..results import DroppedRows, FileError, OutputChunk
from .base import MAX_ROW_CHARACTERS, TOO_LONG_MESSAGE, DecodedRows, Span, StoredRows
from .rows import build_object, dump_json
from .text import LineTracker

SPACE = " \t\r\n" + BOM  # files joined with `cat` have a BOM on any line
_STRING = re.compile(STRING_PATTERN)
_ESCAPE = re.compile(ESCAPE_PATTERN)
_REQUIRED_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in (*range(32), *b'"\\')}
_ESCAPED_COLON = re.compile(rb"003[aA](?<=\\u....)")  # `re` seeks the first byte; `\` is common
_MIN_MSGSPEC_BYTES = 1 << 22  # decoding this much takes longer than importing msgspec

# For a `RecursionError` from `json`; the chat traversal checks the depth of decoded rows.
TOO_DEEP_MESSAGE = f"row cannot be checked: {DepthError()}"

# The `id` of a string's container (None for the row itself), its key or index there, and whether it
# is that key. Unlike a path, its size does not grow with the depth.
type _StringId = tuple[int | None, Any, bool]

decode_row = json.JSONDecoder(object_pairs_hook=build_object).decode


def describe_json_error(error: Exception) -> str:
    return getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")


def _iter_string_ids(row: Any) -> Iterator[_StringId]:
    """Yields the id of each key and string value of `row`, in the order in which JSON has them."""
    pending: list[tuple[_StringId, Any]] = [((None, 0, False), row)]
    while pending:
        string_id, value = pending.pop()
        if isinstance(value, str):
            yield string_id
        elif isinstance(value, dict):
            for key, member in reversed(value.items()):
                pending += ((id(value), key, False), member), ((id(value), key, True), key)
        elif isinstance(value, list):
            pending += (
                ((id(value), index, False), value[index])
                for index in reversed(range(len(value)))
                if isinstance(value[index], str | dict | list)
            )


def _get_string_id(edit: Edit) -> _StringId:
    node = edit.location.node
    return id(node.container) if node.parent else None, edit.location.key, edit.is_key


class JsonRows[Stored: str | bytes](StoredRows[Stored]):
    def locate_strings(self, stored: str, value: Any, edits: list[Edit]) -> Iterator[Span]:
        # The nth string of the value is the nth that is stored, as repeated keys are all kept.
        pairs = zip(_iter_string_ids(value), _STRING.finditer(stored), strict=True)
        edited = set(map(_get_string_id, edits))
        spans = {string_id: match.span() for string_id, match in pairs if string_id in edited}
        return (spans[_get_string_id(edit)] for edit in edits)

    def iter_escapes(self, stored: str) -> Iterator[tuple[int, int, int]]:
        yield 0, 1, 0
        yield from ((*match.span(), 1) for match in _ESCAPE.finditer(stored))

    def encode_string(self, stored: str, edit: Edit, mode: str | None) -> str:
        old, new = edit.text, edit.cleaned
        for ascii_only in (True, False):
            if json.dumps(old, ensure_ascii=ascii_only) == stored:
                return json.dumps(new, ensure_ascii=ascii_only)
        # For other escape styles, such as `\/` or `\u00E9`, each character keeps its spelling.
        unescaped = set(_ESCAPE.sub("", stored[1:-1]))
        spellings = {decode_string(escape): escape for escape in set(_ESCAPE.findall(stored))}
        table = {ord(char): escape for char, escape in spellings.items() if char not in unescaped}
        return f'"{new.translate(_REQUIRED_ESCAPES | table)}"'

    def format_dropped_rows(self, rows: DecodedRows, indices: list[int], kind: str) -> DroppedRows:
        texts = []
        for index in indices:
            stored = self.get_stored_text(rows.spans[index])
            if index in rows.broken:  # verbatim, or as a string in an array
                texts.append(dump_json(stored.rstrip("\r\n")) if kind == "json" else stored)
            else:
                lines = stored.strip(SPACE + ",").split("\n")
                texts.append(" ".join(line.strip(" \t\r") for line in lines))
        return DroppedRows(texts)


class _LineBlock(JsonRows[bytes]):
    """Whole lines in UTF-8. As a `str`, one emoji would quadruple the block's memory."""

    def __init__(self, data: bytes, starts_file: bool, errors: str) -> None:
        # The BOM belongs to the file: it has no column, and stays if the first row is dropped.
        super().__init__(data, -3 * (starts_file and data.startswith(BOM.encode())))
        self._errors = errors
        self._line_ends: list[int] = []  # set by `decode_rows`

    def count_line_breaks(self) -> int:
        return len(self._line_ends) - (not self.text.endswith(b"\n"))

    def locate_row(self, span: Span, lines: LineTracker) -> tuple[int, int]:
        return bisect_right(self._line_ends, span[0]) + 1, 1

    def get_stored_text(self, span: Span) -> str:
        return self.text[span[0] : span[1]].decode("utf-8", self._errors)

    def decode_rows(self, job: Job) -> DecodedRows:
        lines = BytesIO(self.text).readlines()
        self._line_ends = list(accumulate(map(len, lines)))
        spans = list(pairwise([-self.column, *self._line_ends]))
        if len(self.text) > MAX_ROW_CHARACTERS:
            for start, end in spans:
                if len(self.get_stored_text((start, end))) > MAX_ROW_CHARACTERS:
                    raise self.build_error(TOO_LONG_MESSAGE, start)
        job.state.decoded_byte_count += len(self.text)
        if job.state.decoded_byte_count > _MIN_MSGSPEC_BYTES and (
            decoded := _decode_with_msgspec(self.text, lines)
        ):
            return DecodedRows(decoded, spans, {})
        values: list[Any] = []
        row_spans = []
        broken = {}
        for data, span in zip(lines, spans, strict=True):
            if line := data.decode("utf-8", self._errors).strip(SPACE):
                row_spans.append(span)
                try:
                    values.append(decode_row(line))
                except (ValueError, RecursionError) as error:
                    broken[len(values)] = _describe_row_error(line, error)
                    values.append(None)
        return DecodedRows(values, row_spans, broken)

    def encode_output(
        self, rows: list[Replacement], kept_count: int, encoding: OutputEncoding
    ) -> OutputChunk:
        encoded = [(start, end, row.encode("utf-8", self._errors)) for start, end, row in rows]
        return encoding.encode_block(splice(self.text, encoded))


@cache
def _import_msgspec() -> Any:
    try:
        import msgspec.json
    except ImportError:
        return None
    return msgspec.json


def _decode_with_msgspec(data: bytes, lines: list[bytes]) -> list[Any] | None:
    """Decodes `lines` with msgspec, or returns None so that `json` decodes or reports them.

    msgspec keeps only the last value of a repeated key, which could hide a token. Each member has a
    colon, so the rows are re-encoded: fewer colons than in `data` mean a lost member. An escaped
    colon would offset that count, so it also gives None.
    """
    if not (library := _import_msgspec()) or _ESCAPED_COLON.search(data):
        return None
    try:
        rows = list(map(library.Decoder().decode, lines))
        return rows if _count_colons(library.encode(rows)) == _count_colons(data) else None
    except ValueError, RecursionError:
        return None


def _count_colons(data: bytes) -> int:
    """`replace` finds a byte with `memchr`, which is up to five times as fast as `count`."""
    return len(data) - len(data.replace(b":", b""))


def _describe_row_error(line: str, error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP_MESSAGE
    cause = describe_json_error(error)
    if cause == "Extra data" and "\r" in line:
        return "lines end in CR alone; convert them to LF, or pass --input-format json"
    if line in ("{", "[", "[{") or line.endswith("},"):
        return "row is not JSON; if the file is one JSON document, pass --input-format json"
    column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
    return f"row is not JSON ({cause}{column}); fix it, or use `stg escape --quarantine`"


def split_lines(
    chunks: Iterable[bytes], errors: str = "surrogateescape", starts_file: bool = True
) -> Iterator[_LineBlock | None]:
    """Splits UTF-8 `chunks` into blocks of whole lines, and yields `None` where a pipe is idle."""
    data = bytearray()
    end = 0  # of the last whole line in `data`
    for chunk in chunks:
        if (last := chunk.rfind(b"\n")) >= 0:
            end = len(data) + last + 1
        data += chunk
        if end > CHUNK_BYTES or (end and not chunk):
            yield _LineBlock(bytes(memoryview(data)[:end]), starts_file, errors)
            data, end, starts_file = data[end:], 0, False
        if not chunk:
            yield None
        elif len(data) - end > 4 * MAX_ROW_CHARACTERS:  # no character takes more bytes
            raise FileError(TOO_LONG_MESSAGE, line=data.count(b"\n") + 1)
    if data:
        yield _LineBlock(bytes(data), starts_file, errors)

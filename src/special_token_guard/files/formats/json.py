"""A `.json` file. An array, or a series of values, is rows; any other document is one row."""

import json
import re
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, groupby
from typing import Any

from ...chat import Edit, RowEdits, is_message
from ...core.entities import Replacement, splice
from ..checks.structure import count_row_structure, get_scope
from ..config import Block, Job, OutputEncoding
from ..input.detection import detect_format
from ..results import FileError, OutputChunk, RewriteStats, TokenUse
from .base import MAX_ROW_CHARACTERS, DecodedRows, Span, TextBuffer
from .jsonl import SPACE, TOO_DEEP_MESSAGE, JsonRows, decode_row, describe_json_error
from .rows import get_token_use
from .text import TextBlock

MAX_DOCUMENT_CHARACTERS = 512_000_000  # for a document that is not an array

_SKIP_SPACE = re.compile(f"[{SPACE}]*")
_FIRST_SEPARATOR = re.compile(f"\\A([{SPACE}]*(?:\\[[{SPACE}]*)?),[{SPACE}]*")
_MIN_ROW_LIST_ITEMS = 20  # more than the lists within a row usually have
_MESSAGE_SEARCH_CHARACTERS = 1 << 20  # the prefix of an array searched for a message
_TRUNCATION_CHARACTERS = 16  # a truncated literal's error is this close to the end

_parse_value = json.JSONDecoder().raw_decode


class _DocumentParser:
    """The incremental parser state. Each row's span includes the separator before it."""

    def __init__(self) -> None:
        self.state = "start"  # then "first", "items" and "closed" in an array, else "values"
        self.row_count = 0
        self.kept_count = 0  # rows that a rewrite has not dropped
        self.is_single_row = False  # the document is a single row

    def parse_rows(self, text: str, is_exhausted: bool) -> tuple[list[Span], int]:
        """Returns the spans of the complete rows in `text`, and the characters consumed."""
        spans: list[Span] = []
        consumed = 0
        if self.state == "start":
            consumed = _skip_space(text, 0)
            is_array = _is_array_of_rows(text, consumed, is_exhausted)
            if is_array is None:
                return spans, 0
            self.state = "first" if is_array else "values"
            consumed += is_array
        while (start := _skip_space(text, consumed)) < len(text):
            if self.state == "closed":
                raise json.JSONDecodeError("Extra data", text, start)
            if self.state != "values" and text[start] == "]":
                self.state, consumed = "closed", start + 1
                continue
            if self.state == "items":
                if text[start] != ",":
                    raise json.JSONDecodeError("Expecting ',' delimiter", text, start)
                start = _skip_space(text, start + 1)
            end = _find_value_end(text, start, is_exhausted)
            if end is None:
                return spans, consumed
            if end - start > self.limit:
                raise self.build_too_long_error(text, start)
            spans.append((consumed if self.row_count else start, end))
            self.row_count += 1
            self.state = "items" if self.state == "first" else self.state
            consumed = end
        if not is_exhausted:
            return spans, consumed
        if self.state in ("first", "items"):
            raise json.JSONDecodeError("The array is not closed", text, len(text))
        self.is_single_row = self.state == "values" and self.row_count == 1
        return spans, len(text)

    @property
    def limit(self) -> int:
        return (
            MAX_DOCUMENT_CHARACTERS
            if self.state in ("start", "values") and not self.row_count
            else MAX_ROW_CHARACTERS
        )

    def build_too_long_error(self, text: str, start: int) -> FileError:
        reason = f"JSON value is longer than {self.limit:,} characters; convert it to JSON Lines"
        return FileError(reason, line=text.count("\n", 0, start) + 1)


def _skip_space(text: str, position: int) -> int:
    match = _SKIP_SPACE.match(text, position)
    return match.end() if match else position


def _find_value_end(text: str, start: int, is_exhausted: bool) -> int | None:
    """Returns the end of the value at `start`; None if it or its successor needs more text."""
    try:
        end: int = _parse_value(text, start)[1]
    except json.JSONDecodeError as error:
        if is_exhausted or (
            error.pos < len(text) - _TRUNCATION_CHARACTERS and "Unterminated" not in error.msg
        ):
            raise
        return None
    except RecursionError:
        raise FileError(TOO_DEEP_MESSAGE, line=text.count("\n", 0, start) + 1) from None
    except ValueError as error:
        raise json.JSONDecodeError(describe_json_error(error), text, start) from None
    return end if is_exhausted or _skip_space(text, end) < len(text) - 2 else None


def _is_array_of_rows(text: str, start: int, is_exhausted: bool) -> bool | None:
    """Whether the value at `start` is an array of rows; None if more text is needed.

    An array of messages is one row, since a token can span two messages.
    """
    if not text.startswith("[", start):
        return False if is_exhausted or start < len(text) else None
    for _ in range(_MIN_ROW_LIST_ITEMS):
        item = _skip_space(text, start + 1)
        if text.startswith("]", item) or item > _MESSAGE_SEARCH_CHARACTERS:
            break
        if (end := _find_value_end(text, item, is_exhausted)) is None:
            return None
        if is_message(_parse_value(text, item)[0]):
            return False
        if not text.startswith(",", start := _skip_space(text, end)):
            break
    return True


class _ValueBlock(JsonRows[str]):
    def __init__(
        self, text: str, column: int, spans: list[Span], document: _DocumentParser
    ) -> None:
        super().__init__(text, column)
        self._spans = spans
        self._document = document

    def decode_rows(self, job: Job) -> DecodedRows:
        values = []
        for start, end in self._spans:
            try:
                values.append(decode_row(self.text[start:end].lstrip(SPACE + ",")))
            except RecursionError:
                raise self.build_error(TOO_DEEP_MESSAGE, start) from None
        return DecodedRows(values, self._spans, {})

    def check_rewrite(
        self, job: Job, rows: DecodedRows, row_edits: list[RowEdits], stats: RewriteStats
    ) -> None:
        output = None if job.rewrite_options.mirror else job.rewrite_options.output
        if output and detect_format(output).kind == "jsonl" and not self._is_json_lines():
            raise FileError(f"is not JSON Lines, and formats are not converted; rename {output}")
        if self._document.is_single_row and row_edits:
            if stats.dropped:
                raise FileError("is one JSON document, not rows to drop; repair it without --drop")
            _count_inner_rows(rows.values[0], row_edits[0].edits, stats)

    def _find_row_start(self, rows: DecodedRows, index: int) -> int:
        start = _skip_space(self.text, rows.spans[index][0])
        return _skip_space(self.text, start + self.text.startswith(",", start))

    def _is_json_lines(self) -> bool:
        """Whether each value is on its own line, as in the `.json` files of some libraries."""
        row_texts = [self.text[start:end] for start, end in self._spans]
        separated_rows = row_texts[
            self._document.row_count == len(row_texts) :
        ]  # the first has no separator
        return (
            self._document.state == "values"
            and not any("\n" in row.strip(SPACE) for row in row_texts)
            and all("\n" in row for row in separated_rows)
        )

    def encode_output(
        self, rows: list[Replacement], kept_count: int, encoding: OutputEncoding
    ) -> OutputChunk:
        text = splice(self.text, rows)
        if not self._document.kept_count:  # the first row to stay has no comma before it
            text = _FIRST_SEPARATOR.sub(r"\1", text)
        self._document.kept_count += kept_count
        return encoding.encode_block(text)


def _count_inner_rows(document: Any, edits: list[Edit], stats: RewriteStats) -> None:
    """Counts tokens by the rows in `{"data": [...]}`, or in pandas' `{"text": {"0": ...}}`."""
    columns = document.items() if isinstance(document, dict) else ()
    sizes = {
        k: len(v)
        for k, v in columns
        if isinstance(v, list | dict) and len(v) >= _MIN_ROW_LIST_ITEMS
    }
    row_uses: dict[tuple[TokenUse, Any], None] = {}
    for edit in edits:
        path = edit.path
        if len(path) > 1 and path[0] in sizes:
            for use in map(get_token_use, edit.findings):
                row_uses[use._replace(scope=_get_inner_scope(edit)), path[:2]] = None
    if row_uses:
        stats.inner_row_count = max(sizes.values()) - 1
        stats.row_counts.clear()
        stats.row_counts.update(use for use, _ in row_uses)
        for counts in stats.well_formed_counts, stats.conversation_counts, stats.inline_call_counts:
            counts.clear()
        for _, inner_edits in groupby(edits, lambda edit: edit.path[:2]):
            count_row_structure(list(inner_edits), stats, _get_inner_scope)


def _get_inner_scope(edit: Edit) -> str:
    """Returns the scope of `edit` in its inner row. In pandas' layout, that is the column."""
    path = edit.path
    return path[0] if len(path) == 2 and isinstance(path[1], str) else get_scope(edit)


def split_document(job: Job, chunks: Iterable[str]) -> Iterator[Block | None]:
    """Splits `chunks` into blocks of rows. A scan reads invalid JSON, such as JSONC, as text."""
    buffer = TextBuffer(chunks)
    document = _DocumentParser()
    is_first_block = True
    while buffer.text or not buffer.is_exhausted:
        buffer.read_more(document.limit + _TRUNCATION_CHARACTERS)
        if is_first_block and buffer.is_paused:
            continue
        try:
            spans, consumed = document.parse_rows(buffer.text, buffer.is_exhausted)
        except json.JSONDecodeError as error:
            if job.mode or job.read_options.input_format or job.read_options.check_rows:
                reason = f"is not JSON ({describe_json_error(error)})"
                remedy = "fix it, or pass --input-format text"
                raise FileError(f"{reason}; {remedy}", line=error.lineno) from None
            yield TextBlock(
                chain([buffer.text], buffer.chunks), None if is_first_block else buffer.column
            )
            return
        if consumed:
            is_first_block = False
            # Until a row is kept, each block depends on the previous ones, so it runs locally.
            is_sequential = job.mode and not document.kept_count
            block = _ValueBlock(
                *buffer.take_prefix(consumed), spans, document if is_sequential else copy(document)
            )
            block.weight *= not is_sequential
            yield block
        elif len(buffer.text) > document.limit + _TRUNCATION_CHARACTERS:
            raise document.build_too_long_error(buffer.text, _skip_space(buffer.text, 0))

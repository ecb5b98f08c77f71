"""CSV and TSV, parsed as Python's `csv`, pandas and spreadsheets parse them.

The `csv` module gives no offsets and cannot round-trip a row, so regexes locate the cells.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, islice
from operator import itemgetter
from typing import Any, NamedTuple

from ...chat import Edit, RowEdits
from ..config import Job
from ..input.reader import BOM
from ..results import DroppedRows, FileError, RewriteStats
from .base import MAX_ROW_CHARACTERS, TOO_LONG_MESSAGE, DecodedRows, Span, StoredRows, TextBuffer
from .rows import ShadowedKey, dump_json, make_unique_keys

# Never "|": it would split most tokens, and a file's author could force its detection.
_DELIMITERS = {"csv": ",;\t", "tsv": "\t,;"}
_SAMPLE_RECORDS = 50  # records that decide the delimiter and the header
_SAMPLE_CHARACTERS = 1_000_000  # searched for those records
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_QUOTED_PART = re.compile(_QUOTED)
_OPEN_QUOTE_MESSAGE = "a quote is never closed; close it, or pass --input-format text"
_SEP_DECLARATION = re.compile(r'"?sep=([,;\t])"?[\r\n]', re.IGNORECASE)  # Excel's own first line
_FORMULA = re.compile(r"\s*[=+@-]")


class _Syntax(NamedTuple):
    cell: re.Pattern[str]
    record: re.Pattern[str]
    whole_records: re.Pattern[str]  # the complete records of a possibly truncated text


@cache
def _compile_syntax(delimiter: str) -> _Syntax:
    # A quote is special only at the start of a cell. What follows the closing one is plain text.
    cell_character = f"[^{delimiter}\\r\\n]"
    cells = f'(?:[^"\\r\\n]++|(?<!{cell_character}){_QUOTED}|(?<={cell_character})")*+'
    return _Syntax(
        re.compile(f'(?:{_QUOTED}|(?!")){cell_character}*+'),
        re.compile(cells + r"(?:\r\n?|\n|\Z)"),
        re.compile(f"(?:{cells}(?:\\r?\\n|\\r(?=[^\\n])))*+"),
    )


def _parse_records(text: str, delimiter: str) -> Iterator[tuple[int, int, list[str] | None]]:
    """Yields the start, end and cells of each non-blank record; None for an unclosed quote."""
    csv.field_size_limit(max(MAX_ROW_CHARACTERS, csv.field_size_limit()))
    lines = io.StringIO(text, newline="").readlines()
    ends = list(accumulate(map(len, lines)))
    reader = csv.reader(lines, delimiter=delimiter)
    end = 0
    for cells in reader:
        start, end = end, ends[reader.line_num - 1]
        if end == len(text) and not _compile_syntax(delimiter).record.match(text, start):
            yield start, end, None
        elif (cells and cells[0].strip()) or text[start:end].strip(f"{delimiter} \t\r\n"):
            yield start, end, cells


def _detect_layout(text: str, kind: str) -> tuple[str, int, list[str]]:
    """Returns the delimiter, the header's end offset and the column names, skipping titles."""
    declared = _SEP_DECLARATION.match(text)
    layouts = []
    delimiters = "\t" if kind == "tsv" and "\t" in text else _DELIMITERS[kind]
    for delimiter in declared[1] if declared else delimiters:
        records = islice(_parse_records(text, delimiter), bool(declared), _SAMPLE_RECORDS)
        sample = [(end, cells) for _, end, cells in records if cells] or [(0, [])]
        if _has_unnamed_index_column([cells for _, cells in sample]):
            sample[0][1].insert(0, "")
        widths = Counter(len(cells) for _, cells in sample)
        width, width_count = max(widths.items(), key=lambda item: item[::-1])
        # A title fills one cell, or fewer than half.
        min_cell_count = min(width, max(2, width // 2))
        end, names = next(
            (row for row in sample if _count_used_cells(row[1]) >= min_cell_count), sample[0]
        )
        # Free text in one column has delimiters here and there, but none in its header.
        splits_first = len(sample[0][1]) == width and kind == "csv"
        is_regular = width_count >= 0.9 * sum(row[0] >= end for row in sample) > 1
        score = (width > 1 and (splits_first or is_regular)) * (width_count + splits_first / 2)
        layouts.append((score, delimiter, end, names))
    return max(layouts, key=itemgetter(0))[1:]


def _has_unnamed_index_column(table: list[list[str]]) -> bool:
    """Whether `table` is as R writes it: row names first, with no header cell for them."""
    header, *rows = table
    if {len(cells) for cells in rows} != {len(header) + 1} or not any(cells[-1] for cells in rows):
        return False
    # One cell above rows of two may as well be a title, unless the rows are numbered.
    return len(header) > 1 or all(cells[0].isdigit() for cells in rows)


def _count_used_cells(cells: list[str]) -> int:
    """Returns the number of `cells` up to the last non-blank one."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


class _Table(NamedTuple):
    delimiter: str
    names: list[str]  # of the columns, with their tokens escaped
    header: str  # as stored


class _RecordBlock(StoredRows[str]):
    def __init__(self, text: str, column: int, table: _Table) -> None:
        super().__init__(text, column)
        self._table = table

    def decode_rows(self, job: Job) -> DecodedRows:
        delimiter, names = self._table.delimiter, make_unique_keys(self._table.names)
        values: list[Any] = []
        spans = []
        broken = {}
        for start, end, cells in _parse_records(self.text, delimiter):
            row = dict(zip(names, cells or (), strict=False))
            if cells is None:
                broken[len(values)] = _OPEN_QUOTE_MESSAGE
            elif len(cells) > len(names) and _count_used_cells(cells) > len(names):
                reason = f"row has {len(cells)} cells, but the header {len(names)}"
                broken[len(values)] = f"{reason}; quote cells that hold {delimiter!r}"
                row |= {ShadowedKey(): cell for cell in cells[len(names) :]}
            values.append(row)
            spans.append((start, end))
        return DecodedRows(values, spans, broken)

    def locate_strings(self, stored: str, value: Any, edits: list[Edit]) -> Iterable[Span | None]:
        cells = dict(zip(value, self._iter_cell_spans(stored), strict=False))
        return (None if c.is_key and self.has_data_rows else cells[c.path[0]] for c in edits)

    def _iter_cell_spans(self, stored: str) -> Iterator[Span]:
        start = 0
        delimiter = self._table.delimiter
        while match := _compile_syntax(delimiter).cell.match(stored, start):
            yield match.span()
            if not stored.startswith(delimiter, match.end()):
                return
            start = match.end() + 1

    def iter_escapes(self, stored: str) -> Iterator[tuple[int, int, int]]:
        if quoted := _QUOTED_PART.match(stored):
            yield 0, 1, 0
            doubled = re.finditer('""', quoted[0][1:-1])
            yield from ((match.start() + 1, match.end() + 1, 1) for match in doubled)
            yield quoted.end() - 1, quoted.end(), 0

    def check_rewrite(
        self, job: Job, rows: DecodedRows, row_edits: list[RowEdits], stats: RewriteStats
    ) -> None:
        """Raises `FileError` if stray quotes, as in unquoted tables, join a row's lines."""
        delimiter = self._table.delimiter
        tab_counts = {len(self._table.names) - 1} - {0} if delimiter == "\t" else set()
        for row in row_edits:
            stored = self.get_stored_text(span := rows.spans[row.row_index])
            lines = stored.rstrip("\r\n").split("\n")
            is_each_line_a_row = {line.count("\t") for line in lines} == tab_counts
            for first, last in self._iter_cell_spans(stored) if len(lines) > 1 else ():
                quoted = _QUOTED_PART.match(stored, first, last)
                if quoted and "\n" in quoted[0] and (quoted.end() < last or is_each_line_a_row):
                    reason = f"a stray quote joins {len(lines)} lines into one row; remove it"
                    remedy = "or repair with --input-format text and no --drop"
                    raise self.build_error(f"{reason}, {remedy}", span[0] + first)

    def encode_string(self, stored: str, edit: Edit, mode: str | None) -> str:
        new = edit.cleaned
        # Only removal can expose a formula, or complete a broken one.
        if mode == "scrub" and _FORMULA.match(new):
            new = "'" + new
        needs_quotes = re.compile(f'\\A"|[{self._table.delimiter}\\r\\n]').search
        # In `"Yes" she said`, the quotes stay where they are: some readers take them for text.
        if (quoted := _QUOTED_PART.match(stored)) and (suffix := stored[quoted.end() :]):
            prefix = edit.text.removesuffix(suffix)
            if new.startswith(prefix) and not needs_quotes(new[len(prefix) :]):
                return quoted[0] + new[len(prefix) :]
            if new.endswith(suffix):
                return _quote_cell(new.removesuffix(suffix)) + suffix
        # An empty cell is quoted so that its row does not become a blank line.
        return _quote_cell(new) if quoted or needs_quotes(new) or not new.strip() else new

    def format_dropped_rows(self, rows: DecodedRows, indices: list[int], kind: str) -> DroppedRows:
        stored = {index: self.get_stored_text(rows.spans[index]) for index in indices}
        if kind in ("json", "jsonl"):
            return DroppedRows(
                [dump_json(stored[n] if n in rows.broken else rows.values[n]) for n in indices]
            )
        return DroppedRows(list(stored.values()), self._table.header)


class _HeaderBlock(_RecordBlock):
    """The titles and the header. Their cells are checked as keys, since names become keys."""

    has_data_rows = False

    def decode_rows(self, job: Job) -> DecodedRows:
        records = list(_parse_records(self.text.removeprefix(BOM), self._table.delimiter))
        values = [dict.fromkeys(make_unique_keys(cells or ())) for _, _, cells in records]
        return DecodedRows(values, [(start, end) for start, end, _ in records], {})

    def build_skeleton(self) -> list[Any]:
        return [dict.fromkeys(self._table.names, "")]


def split_table(job: Job, chunks: Iterable[str], kind: str) -> Iterator[_RecordBlock | None]:
    buffer = TextBuffer(chunks)
    while (
        not buffer.is_exhausted
        and len(buffer.text) < _SAMPLE_CHARACTERS
        and buffer.text.count("\n") < 20 * _SAMPLE_RECORDS
    ):
        buffer.read_more(_SAMPLE_CHARACTERS)
    bom = BOM * buffer.text.startswith(BOM)
    delimiter, end, cells = _detect_layout(buffer.text[len(bom) :], kind)
    if not buffer.is_exhausted and end in (0, len(buffer.text) - len(bom)):
        raise FileError(
            f"has no header in its first {_SAMPLE_CHARACTERS:,} characters; check --input-format"
        )
    # A token in a name is the header's finding, not every row's.
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    table = _Table(delimiter, job.guard.rows().transform(names).chat, buffer.text[: len(bom) + end])
    for size in filter(None, (len(bom), end)):  # the BOM separately, as a quote may follow it
        yield _HeaderBlock(*buffer.take_prefix(size), table)
    while buffer.text or not buffer.is_exhausted:
        buffer.read_more(MAX_ROW_CHARACTERS)
        end = len(buffer.text)
        if end > MAX_ROW_CHARACTERS or not buffer.is_exhausted:
            whole = _compile_syntax(delimiter).whole_records.match(
                buffer.text, 0, MAX_ROW_CHARACTERS
            )
            end = whole.end() if whole else 0
        if end:
            yield _RecordBlock(*buffer.take_prefix(end), table)
        elif len(buffer.text) > MAX_ROW_CHARACTERS:
            raise FileError(TOO_LONG_MESSAGE, line=1)
        if buffer.is_paused:
            yield None

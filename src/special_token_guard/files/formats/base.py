"""The base class for rows stored as text. Only the strings that change are re-encoded."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...chat import Edit, RowEdits
from ...core.entities import Replacement, splice
from ..config import Job, OutputEncoding
from ..input.compression import CHUNK_BYTES
from ..input.reader import BOM
from ..results import (
    MAX_BROKEN_ROWS,
    BlockResult,
    DroppedRows,
    EditRecord,
    EditRecords,
    Extent,
    FileError,
    Occurrence,
    OutputChunk,
    RewriteStats,
)
from .rows import (
    collect_scopes,
    compute_stats,
    find_damaged_row,
    find_row_edits,
    format_field,
    list_edit_records,
)
from .text import LineTracker, batch_occurrences, get_excerpt, read_back

MAX_ROW_CHARACTERS = 64_000_000  # characters, with the line end
TOO_LONG_MESSAGE = (
    f"row is longer than {MAX_ROW_CHARACTERS:,} characters, or is never closed; split it, or pass "
    "--input-format text"
)

Span = tuple[int, int]  # a start and an end in a block's text


class TextBuffer:
    """Text that has been read but not yet assigned to a block."""

    def __init__(self, chunks: Iterable[str]) -> None:
        self.text = ""
        self.is_exhausted = False
        self.is_paused = False
        self.column = 0  # characters of the first line already taken, without a BOM
        self.chunks = iter(chunks)
        self._at_start = True

    def read_more(self, limit: int) -> None:
        """Reads until `text` doubles or exceeds `limit`; doubling keeps long rows linear."""
        parts = [self.text]
        size = len(self.text)
        target_size = min(max(CHUNK_BYTES, 2 * size), limit + 1)
        self.is_paused = False
        while size < target_size and not (self.is_paused or self.is_exhausted):
            chunk = next(self.chunks, None)
            self.is_exhausted, self.is_paused = chunk is None, chunk == ""
            parts.append(chunk or "")
            size += len(parts[-1])
        self.text = "".join(parts)
        if self._at_start and self.text:
            self._at_start = False
            self.column = -self.text.startswith(BOM)

    def take_prefix(self, count: int) -> tuple[str, int]:
        """Removes the first `count` characters, and returns them with their start column."""
        taken, self.text = self.text[:count], self.text[count:]
        column = self.column
        last = taken.rfind("\n")
        self.column = count - last - 1 if last >= 0 else column + count
        return taken, column


class DecodedRows(NamedTuple):
    """The rows of a block, by index."""

    values: list[Any]
    spans: Sequence[Span]
    broken: dict[int, str]  # row index -> error; its value is partial or None


class StoredRows[Stored: str | bytes](ABC):
    """A block of whole rows. Subclasses implement the syntax.

    Most rows are only decoded. A row with an edit is extracted as a `str`, in which each changed
    string is located and then reported or re-encoded.
    """

    has_data_rows = True  # false for a table's titles and header

    def __init__(self, text: Stored, column: int) -> None:
        self.text = text
        self.column = column
        self.weight = len(text)

    @abstractmethod
    def decode_rows(self, job: Job) -> DecodedRows: ...

    @abstractmethod
    def locate_strings(self, stored: str, value: Any, edits: list[Edit]) -> Iterable[Span | None]:
        """Returns the span in `stored` of each edit's string; None for a column name."""

    @abstractmethod
    def iter_escapes(self, stored: str) -> Iterable[tuple[int, int, int]]:
        """Yields the start, end and decoded length of each escape or quote in `stored`."""

    @abstractmethod
    def encode_string(self, stored: str, edit: Edit, mode: str | None) -> str:
        """Returns `edit.cleaned`, quoted and escaped in the style of `stored`."""

    @abstractmethod
    def format_dropped_rows(self, rows: DecodedRows, indices: list[int], kind: str) -> DroppedRows:
        """Returns the rows at `indices` for a quarantine in the format `kind`."""

    def check_rewrite(  # noqa: B027
        self, job: Job, rows: DecodedRows, row_edits: list[RowEdits], stats: RewriteStats
    ) -> None:
        """Raises `FileError` if this syntax makes the rewrite unsafe."""

    def build_skeleton(self) -> list[Any]:
        """For a header, returns a row with every column, so `--fields` works without rows."""
        return []

    def count_line_breaks(self) -> int:
        return str(self.text).count("\n")

    def locate_row(self, span: Span, lines: LineTracker) -> tuple[int, int]:
        """Returns the line and column of the row at `span`. Rows must be located in order."""
        return lines.locate_span(*span)[:2]

    def get_stored_text(self, span: Span) -> str:
        return str(self.text[span[0] : span[1]])

    def encode_output(
        self, rows: list[Replacement], kept_count: int, encoding: OutputEncoding
    ) -> OutputChunk:
        """Encodes the block with `rows` spliced in; `kept_count` rows were not dropped."""
        return encoding.encode_block(splice(str(self.text), rows))

    def build_error(self, reason: str, position: int) -> FileError:
        return FileError(reason, line=LineTracker(self.text, 0).locate_span(position, position)[0])

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        rows = self.decode_rows(job)
        row_edits = []
        for row in find_row_edits(job, rows.values):
            if row.error:
                rows.broken[row.row_index] = f"row cannot be checked: {row.error.reason}"
            else:
                row_edits.append(row)
        lines = LineTracker(self.text, self.column)
        if job.mode:
            yield from self._rewrite_rows(job, encoding, rows, row_edits)
        else:
            yield from batch_occurrences(
                o for row in row_edits for o in self._iter_occurrences(rows, row, lines)
            )
            broken_indices = sorted(rows.broken)[: MAX_BROKEN_ROWS + 1]
            yield from (self.build_error(rows.broken[n], rows.spans[n][0]) for n in broken_indices)
        yield collect_scopes(job, rows.values if self.has_data_rows else self.build_skeleton())
        yield Extent(
            self.count_line_breaks(), len(rows.values) * self.has_data_rows, len(self.text)
        )

    def _iter_occurrences(
        self, rows: DecodedRows, row: RowEdits, block: LineTracker
    ) -> Iterator[Occurrence]:
        stored = self.get_stored_text(rows.spans[row.row_index])
        line, column = self.locate_row(rows.spans[row.row_index], block)
        lines = LineTracker(stored, column - 1, line)
        row_number = row.row_index + 1 if self.has_data_rows else None
        spans = self.locate_strings(stored, rows.values[row.row_index], row.edits)
        for edit, span in zip(row.edits, spans, strict=True):
            field = format_field(edit)
            boundaries = {i for f in edit.findings for i in (f.index, f.index + f.length - 1)}
            stored_spans = (
                dict(self._map_stored_spans(stored, span, sorted(boundaries))) if span else None
            )
            for finding in edit.findings:
                start, end = finding.index, finding.index + finding.length
                first, last = (
                    (stored_spans[start][0], stored_spans[end - 1][1]) if stored_spans else (0, 0)
                )
                excerpt = get_excerpt(edit.text, start, end)
                yield Occurrence(
                    finding, *excerpt, *lines.locate_span(first, last), row_number, field
                )

    def _map_stored_spans(
        self, stored: str, span: Span, indices: list[int]
    ) -> Iterator[tuple[int, Span]]:
        """Maps sorted `indices` of the decoded string at `span` to their spans in `stored`."""
        start, end = span
        escapes = iter(self.iter_escapes(stored[start:end]))
        escape = next(escapes, None)
        shift = 0  # how much longer the stored string is so far
        for index in indices:
            while escape and escape[0] - shift + escape[2] <= index:
                shift += escape[1] - escape[0] - escape[2]
                escape = next(escapes, None)
            first = index + shift
            last = escape[1] if escape and escape[0] == first else first + 1
            yield index, (start + first, start + last)

    def _rewrite_rows(
        self, job: Job, encoding: OutputEncoding, rows: DecodedRows, row_edits: list[RowEdits]
    ) -> Iterator[BlockResult]:
        for index in sorted(rows.broken):
            # An unclosed quote absorbs the valid lines after it, so it cannot be quarantined.
            if not job.quarantine_format or "\n" in self.get_stored_text(rows.spans[index]).strip():
                raise self.build_error(rows.broken[index], rows.spans[index][0])
        row_edits = [row for row in row_edits if row.row_index not in rows.broken]
        stats, dropped = compute_stats(job, row_edits, len(rows.values), self.has_data_rows)
        self.check_rewrite(job, rows, row_edits, stats)
        if damaged := find_damaged_row(job, row_edits):
            raise self.build_error(damaged[1], self._find_row_start(rows, damaged[0]))
        removed = dict.fromkeys(sorted([*dropped, *rows.broken]), "")
        rewritten = {
            r.row_index: self._rewrite_row(job, encoding, rows, r)
            for r in row_edits
            if r.row_index not in removed
        }
        replacements = [
            (*rows.spans[index], text) for index, text in sorted((rewritten | removed).items())
        ]
        stats.changed, stats.dropped, stats.broken = (
            int(bool(replacements)),
            len(removed),
            len(rows.broken),
        )
        yield stats
        if job.rewrite_options.lists_edits and replacements:
            yield EditRecords(list(self._iter_edit_records(rows, row_edits, removed)))
        yield self.encode_output(replacements, len(rows.values) - len(removed), encoding)
        if removed and job.quarantine_format:
            yield self.format_dropped_rows(rows, list(removed), job.quarantine_format.kind)

    def _find_row_start(self, rows: DecodedRows, index: int) -> int:
        """Returns the start of the row at `index`, after any separator that its span includes."""
        return rows.spans[index][0]

    def _iter_edit_records(
        self, rows: DecodedRows, row_edits: list[RowEdits], removed: Container[int]
    ) -> Iterator[EditRecord]:
        lines = LineTracker(self.text, 0)
        edits_by_index = {row.row_index: row for row in row_edits}
        for index in sorted([*edits_by_index, *rows.broken]):
            number = index + 1 if self.has_data_rows else None
            if index in rows.broken:
                records = [EditRecord(self.get_stored_text(rows.spans[index]), None, row=number)]
            else:
                records = list_edit_records(edits_by_index[index], index in removed, number)
            lines.advance_to(self._find_row_start(rows, index))
            yield from (record._replace(line=lines.line) for record in records)

    def _rewrite_row(
        self, job: Job, encoding: OutputEncoding, rows: DecodedRows, row: RowEdits
    ) -> str:
        stored = self.get_stored_text(rows.spans[row.row_index])
        edits = [edit for edit in row.edits if edit.cleaned != edit.text]
        spans = self.locate_strings(stored, rows.values[row.row_index], edits)
        replacements = []
        for edit, span in zip(edits, spans, strict=True):
            if span:
                replacements.append(
                    (*span, self.encode_string(stored[span[0] : span[1]], edit, job.mode))
                )
            elif edit.findings:  # otherwise the name is only marked, as in the header
                raise FileError(f"the column name {edit.text!r} makes a token; rename it")
        text = splice(stored, sorted(replacements))
        if job.mode == "scrub" and "".join(read_back([text], encoding.codec)) != text:
            reason = "removing a token would join invalid bytes into new characters"
            raise self.build_error(
                f"{reason}; check --encoding, or use escape", rows.spans[row.row_index][0]
            )
        return text

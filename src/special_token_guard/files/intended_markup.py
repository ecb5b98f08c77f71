"""Detects tokens that a dataset contains on purpose, before a rewrite damages it.

A stray token is rare, and has no fixed position. An intended one occurs in the same field of many
rows, or is well formed in a few (see `checks/structure.py`). Only counts are used, so row order has
no effect.
"""

from collections.abc import Callable, Sequence

from ..core.errors import GuardError
from .results import RewriteStats, TokenUse, format_path

_TRAINED_KINDS = {"reasoning", "tool-call", "tool-result", "media"}  # often in only part of a mix
_EARLY_REFUSAL_ROWS = 100_000  # above this, refuse without reading the remaining files
_TEXT_BYTES_PER_ROW = 100
_MIN_SEPARATOR_LINES = 3
_MAX_NOTES = 10


def find_intended_uses(stats: RewriteStats, is_whole_run: bool = False) -> dict[TokenUse, str]:
    """Returns each token use in `stats` that looks intended, with the evidence.

    By share alone, a small file needs 5 of 5 rows, or 24 of 100. With more rows the share
    approaches 10%, or 2% for `_TRAINED_KINDS`. Well-formed markup needs 3 rows plus 0.1%, or else
    every row. A single row or text counts only if it is a conversation and `is_whole_run`.
    """
    row_count = stats.rows + stats.inner_row_count
    uses = {}
    for use, count in stats.row_counts.items():
        threshold = 22 + row_count / 50 if use.kind in _TRAINED_KINDS else 14 + row_count / 10
        if count >= min(4 + row_count / 5, threshold):
            uses[use] = f"{count:,} of {row_count:,} rows"
    threshold = 3 + (row_count + stats.text_byte_count / _TEXT_BYTES_PER_ROW) / 1000
    if not stats.text_file_count:
        threshold = min(threshold, max(2, row_count))
    for use, count in (stats.well_formed_counts + stats.separator_counts).items():
        if count >= threshold:
            share = (
                f"{count:,} of {row_count:,} rows"
                if row_count
                else f"{count:,} or more occurrences"
            )
            uses.setdefault(use, f"well formed in {share}")
    for use, count in stats.conversation_counts.items():
        if is_whole_run and count >= row_count + stats.text_file_count:
            uses.setdefault(use, "a rendered conversation in each row or text")
    return uses


class MarkupDetector:
    """Checks each file and also their total, since a dataset may have one file per row."""

    def __init__(self) -> None:
        self._total = RewriteStats()
        self._notes: dict[TokenUse, str] = {}

    def add_file(self, path: str, stats: RewriteStats) -> None:
        self._total.add(stats)
        if not stats.changed:
            return
        separators = {
            use: f"{count:,} or more separator lines"
            for use, count in stats.separator_counts.items()
            if count >= _MIN_SEPARATOR_LINES and use.kind not in ("header", "turn")
        }
        self._add_notes(format_path(path), find_intended_uses(stats) | separators)
        if self._notes and self._total.rows > _EARLY_REFUSAL_ROWS:
            self._raise_refusal()

    def _add_notes(self, name: str, uses: dict[TokenUse, str]) -> None:
        for use, evidence in uses.items():
            scope = use.scope or ("the row" if self._total.rows else "text")
            self._notes.setdefault(use, f"{use.spelling} in {scope}: {evidence} of {name}")

    def refuse_intended(self, is_kept_elsewhere: Callable[[Sequence[str]], bool]) -> None:
        """Raises `GuardError`, with the remedies as notes, if any token use looks intended.

        A call in an assistant's sentence is a quotation, unless the dataset has other calls with
        those tags. `is_kept_elsewhere(spellings)` tells, and is called only if that decides.
        """
        self._add_notes("all files", find_intended_uses(self._total, is_whole_run=True))
        calls = self._total.inline_call_counts
        if calls and not self._notes and is_kept_elsewhere([use.spelling for use in calls]):
            evidence = "a call after a sentence, and calls in other rows"
            self._add_notes("all files", dict.fromkeys(calls, evidence))
        if self._notes:
            self._raise_refusal()

    def _raise_refusal(self) -> None:
        import shlex

        error = GuardError("nothing was written, as this markup looks intended")
        for note in list(self._notes.values())[:_MAX_NOTES]:
            error.add_note(note)
        allowed = (f"{scope}={token}" if scope else token for scope, token, _ in self._notes)
        error.add_note(
            "to keep it: " + " ".join(f"--allow {shlex.quote(rule)}" for rule in allowed)
        )
        error.add_note("to repair it anyway: --force")
        raise error

"""Writes the edits of a repair: as a diff for a terminal, and as JSON Lines for `--report`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ..files.output.atomic import Output
from ..files.results import EditRecord, format_path
from .console import dump_safe_json, escape_for_terminal

_CONTEXT_CHARACTERS = 60  # shown on each side of the changed part of a line
_MAX_DROPPED_CHARACTERS = 400


@contextmanager
def open_edit_reporter(
    shows_diff: bool, report_path: str | None, permissions: int
) -> Iterator[Callable[[EditRecord], None]]:
    """Yields a function that reports one edit. The report is committed unless the block raises."""
    with ExitStack() as stack:
        report = stack.enter_context(Output(report_path, permissions)) if report_path else None

        def report_edit(record: EditRecord) -> None:
            if shows_diff:
                sys.stdout.writelines(
                    escape_for_terminal(line) + "\n" for line in format_diff(record)
                )
            if report:
                with report.translate_errors():
                    report.file.write(f"{_dump_record(record)}\n".encode())

        yield report_edit
        sys.stdout.flush()
        if report:
            report.commit()


def _dump_record(record: EditRecord) -> str:
    location = {name: getattr(record, name) for name in ("path", "line", "row", "field", "part")}
    action = "drop" if record.new is None else "replace"
    edit = {"action": action, "tokens": record.tokens, "old": record.old, "new": record.new}
    return dump_safe_json(location | edit)


def format_diff(record: EditRecord) -> Iterator[str]:
    """Yields a heading for `record`, then its changed lines with `-` and `+` in front."""
    location = [
        format_path(record.path) + (f":{record.line}" if record.line else ""),
        record.part,
        record.row and f"row {record.row}",
        record.field,
        record.new is None and "row dropped",
    ]
    yield "@@ " + ", ".join(map(str, filter(None, location)))
    if record.new is None:
        omission = "..." * (len(record.old) > _MAX_DROPPED_CHARACTERS)
        yield f"-{record.old[:_MAX_DROPPED_CHARACTERS]}{omission}"
        return
    old_lines, new_lines = (
        text.removesuffix("\n").split("\n") for text in (record.old, record.new)
    )
    if len(old_lines) != len(new_lines):  # `scrub` removed a line break
        old_lines, new_lines = [record.old], [record.new]
    for old, new in zip(old_lines, new_lines, strict=True):
        if old != new:
            old, new = _trim_context(old, new)
            yield from (f"-{old}", f"+{new}")


def _trim_context(old: str, new: str) -> Iterator[str]:
    """Yields `old` and `new`, without most of the prefix and suffix that they share."""
    prefix_length = _count_shared_prefix(old, new)
    suffix_length = _count_shared_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    start, cut = (max(0, length - _CONTEXT_CHARACTERS) for length in (prefix_length, suffix_length))
    for text in old, new:
        yield "..." * bool(start) + text[start : len(text) - cut] + "..." * bool(cut)


def _count_shared_prefix(old: str, new: str) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))

"""The text, JSON and GitHub reports. Each formats a batch of findings as it arrives."""

import os
import sys
from collections.abc import Sequence
from functools import lru_cache

from ...core.results import Finding, LintFinding
from ...core.tokens.types import SEVERITY_RANK
from ...files.input.reader import Source
from ...files.results import STDIN, Occurrence, format_path
from .. import repository
from ..console import dump_safe_json, escape_for_terminal, get_color_templates
from .summary import Totals, format_skip_lines, group_skips_by_reason

MAX_TOKEN_CHARACTERS = 80  # padding can make a token far longer

_dump_json = lru_cache(maxsize=4096)(dump_safe_json)


class ReportFormat:
    def format_batch(self, batch: Sequence[Occurrence]) -> str:
        """Returns the output for `batch`: one or more findings, all from one file."""
        return ""

    def finish_report(self, totals: Totals) -> str:
        """Returns the output that follows the last batch."""
        return ""


def _truncate_token(token: str) -> str:
    return token if len(token) <= MAX_TOKEN_CHARACTERS else token[: MAX_TOKEN_CHARACTERS - 1] + "…"


_CAUSE_TEMPLATES = {
    "seam": "part of {} at a boundary between strings",
    "padding": "{}, the start of a token, before long padding",
    "brackets": "{} once a template puts it in brackets",
}


def _describe_cause(finding: Finding) -> str:
    """Returns a clause that says why `finding` was reported, or "" for an exact token."""
    if finding.cause:
        return ", " + _CAUSE_TEMPLATES[finding.cause].format(finding.spelling)
    is_exact = finding.token == finding.spelling or isinstance(finding, LintFinding)
    return "" if is_exact else f", a disguised {finding.spelling}"


def _describe_location(occurrence: Occurrence) -> str:
    """Returns a clause with the dataset row and field, or the document part, of `occurrence`."""
    part = f", {occurrence.part}" if occurrence.part else ""
    if occurrence.row is None:
        return part
    return f"{part}, row {occurrence.row}" + (f", {occurrence.field}" if occurrence.field else "")


def get_file_region(occurrence: Occurrence) -> Occurrence:
    """Returns `occurrence` without its position if that is in an archive's member."""
    if not occurrence.member:
        return occurrence
    return occurrence._replace(line=None, column=None, end_line=None, end_column=None)


def describe_occurrence(occurrence: Occurrence) -> str:
    """Returns the message for `occurrence`, for reports that give path and line separately."""
    finding = occurrence.finding
    clauses = _describe_cause(finding)
    if occurrence.member:
        clauses += f", member {occurrence.member}"
        clauses += "" if occurrence.line is None else f", line {occurrence.line}"
    clauses += _describe_location(occurrence)
    if isinstance(finding, LintFinding):
        token = _truncate_token(finding.token)
        details = f"{finding.severity}, at {token}{clauses}"
        return escape_for_terminal(f"{finding.rule}: {finding.message} ({details})")
    details = f"{finding.severity}, {finding.family}{clauses}"
    return escape_for_terminal(f"Control token {_truncate_token(finding.token)} ({details})")


class RepositoryPaths:
    """Makes paths relative to the repository root, or outside it to the scanned directory."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._root_prefix = os.path.join(repository.find_root(), "")
        self._relative_paths = {source.path: source.relative for source in sources}

    def resolve_path(self, path: str) -> str:
        if path == STDIN:
            return format_path(path)
        absolute = os.path.abspath(path)
        is_in_repository = absolute.startswith(self._root_prefix)
        name = (
            absolute[len(self._root_prefix) :] if is_in_repository else self._relative_paths[path]
        )
        return name.replace(os.sep, "/")


class TextReport(ReportFormat):
    def __init__(self) -> None:
        self._color_templates = get_color_templates(sys.stdout)

    def format_batch(self, batch: Sequence[Occurrence]) -> str:
        name = format_path(batch[0].path) + (f"!{batch[0].member}" if batch[0].member else "")
        path = self._color_templates["path"] % escape_for_terminal(name)
        formatted: dict[object, tuple[str, str]] = {}
        lines = []
        for occurrence in batch:
            finding = occurrence.finding
            key = finding.token, finding.spelling, finding.cause
            if isinstance(finding, LintFinding) or key not in formatted:
                formatted[key] = self._format_finding(finding)
            details, token = formatted[key]
            position = "" if occurrence.line is None else f":{occurrence.line}:{occurrence.column}"
            location = (
                escape_for_terminal(_describe_location(occurrence))
                if occurrence.row or occurrence.part
                else ""
            )
            before, after = (
                escape_for_terminal(occurrence.before.lstrip()),
                escape_for_terminal(occurrence.after.rstrip()),
            )
            lines.append(f"{path}{position}: {details}{location}: {before}{token}{after}\n")
            if isinstance(finding, LintFinding):
                lines.append(f"    {escape_for_terminal(finding.message)}\n")
        return "".join(lines)

    def _format_finding(self, finding: Finding) -> tuple[str, str]:
        template = self._color_templates[finding.severity]
        details = f"{template % finding.severity} "
        label = finding.rule if isinstance(finding, LintFinding) else finding.family
        details += escape_for_terminal(label + _describe_cause(finding))
        return details, template % f"»{escape_for_terminal(_truncate_token(finding.token))}«"


class SummaryReport(ReportFormat):
    """Prints only counts, for data with too many findings to read."""

    def finish_report(self, totals: Totals) -> str:
        return "".join(f"{escape_for_terminal(line)}\n" for line in totals.format_table())


class JsonReport(ReportFormat):
    """One JSON object with a finding per line. The totals come last, to allow streaming."""

    def __init__(self, include_summary: bool) -> None:
        self._include_summary = include_summary
        self._has_findings = False

    def format_batch(self, batch: Sequence[Occurrence]) -> str:
        path = _dump_json(format_path(batch[0].path))
        if batch[0].member:
            path += f', "member": {_dump_json(batch[0].member)}'
        lines = []
        for occurrence in batch:
            finding = occurrence.finding
            optional = (
                ""
                if occurrence.row is None
                else f', "row": {occurrence.row}, "field": {_dump_json(occurrence.field)}'
            )
            if occurrence.part:
                optional += f', "part": {_dump_json(occurrence.part)}'
            if isinstance(finding, LintFinding):
                optional += f', "rule": "{finding.rule}", "message": {_dump_json(finding.message)}'
            if finding.cause:
                optional += (
                    f', "cause": "{finding.cause}", "spelling": {_dump_json(finding.spelling)}'
                )
            lines.append(
                f'{{"token": {_dump_json(finding.token)}, '
                f'"family": {_dump_json(finding.family)}, '
                f'"severity": "{finding.severity}", "role": {_dump_json(finding.role)}, '
                f'"index": {finding.index}, "length": {finding.length}, "path": {path}, '
                f'"line": {occurrence.line or "null"}, '
                f'"column": {occurrence.column or "null"}{optional}}}'
            )
        prefix = ",\n" if self._has_findings else '{"findings": [\n'
        self._has_findings = True
        return prefix + ",\n".join(lines)

    def finish_report(self, totals: Totals) -> str:
        footer = {
            "count": totals.severities.total(),
            "families": list(totals.families),
            "maxSeverity": max(totals.severities, key=SEVERITY_RANK.__getitem__, default=None),
            "clean": not totals.severities and not totals.errors,
        }
        if totals.errors:
            footer["errors"] = totals.errors
        if totals.skipped:
            footer["skipped"] = [
                {"path": path, "reason": reason}
                for reason, paths in group_skips_by_reason(totals.skipped).items()
                for path in paths
            ]
        if self._include_summary:
            footer["summary"] = {
                f"{name}s": dict(counts.most_common())
                for name, counts in totals.get_counts().items()
            }
        prefix = "\n" if self._has_findings else '{"findings": ['
        return f"{prefix}], {dump_safe_json(footer)[1:]}\n"


class GithubReport(ReportFormat):
    """Workflow commands: an error for each finding that fails the scan, else a warning."""

    def __init__(self, paths: RepositoryPaths, fail_on: str) -> None:
        self._paths = paths
        self._fail_on = fail_on

    def format_batch(self, batch: Sequence[Occurrence]) -> str:
        path = _escape_property(self._paths.resolve_path(batch[0].path))
        lines = []
        for occurrence in batch:
            level = "error" if occurrence.finding.severity >= self._fail_on else "warning"
            region = get_file_region(occurrence)
            position = "" if region.line is None else f",line={region.line}"
            if region.line != region.end_line:  # GitHub takes columns only within one line
                position += f",endLine={region.end_line}"
            elif region.line is not None:
                position += f",col={region.column},endColumn={region.end_column}"
            message = describe_occurrence(occurrence).replace("%", "%25")
            lines.append(f"::{level} file={path}{position},title=special-token-guard::{message}\n")
        return "".join(lines)

    def finish_report(self, totals: Totals) -> str:
        notes = [("error", error) for error in totals.errors]
        notes += (("notice", f"Skipped, {line}") for line in format_skip_lines(totals.skipped))
        return "".join(
            f"::{level} title=special-token-guard::"
            f"{escape_for_terminal(note).replace('%', '%25')}\n"
            for level, note in notes
        )


def _escape_property(value: str) -> str:
    """Percent-encodes the delimiters in `value`, a property of a workflow command."""
    for character in "%\r\n:,":
        value = value.replace(character, f"%{ord(character):02X}")
    return escape_for_terminal(value)

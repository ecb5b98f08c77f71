"""The SARIF 2.1.0 report, with the additional fields that GitHub code scanning requires."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from urllib.parse import quote

from ... import __version__
from ...core.results import LintFinding
from ...core.tokens.types import SEVERITY_BY_KIND, SEVERITY_RANK
from ...files.results import Occurrence
from ...lint.rules import RULE_DESCRIPTIONS, SEVERITY_BY_RULE, Rule
from ..baseline import compute_fingerprint
from ..console import dump_safe_json, escape_for_terminal, print_message
from .formats import ReportFormat, RepositoryPaths, describe_occurrence, get_file_region
from .summary import Totals, format_skip_lines

MAX_RESULTS = 25_000  # GitHub rejects a run that has more
SCHEMA_URL = "https://json.schemastore.org/sarif-2.1.0.json"

_LEVELS = {"high": "error", "medium": "warning", "low": "note"}
_SECURITY_SCORES = {"high": "8.0", "medium": "5.0", "low": "2.0"}  # within GitHub's severity ranges
_EFFECTS = {
    "header": "opens a turn",
    "turn": "closes or switches a turn",
    "tool-call": "frames a tool call",
    "tool-result": "frames a tool result",
    "custom": "this project has named",
    "boundary": "starts or ends a sequence",
    "reasoning": "frames reasoning",
    "fim": "frames a fill-in-the-middle prompt",
    "media": "stands for an image, audio or video",
    "reserved": "a vocabulary reserves",
    "unknown": "is known only by its shape",
    "text-marker": "marks a turn in plain text",
}
_HELP = (
    "Remove the token, or neutralize it with `stg escape`. If it is there on purpose, as in a "
    "chat template, record it with `stg scan --write-baseline`, or use `allow` or `exclude` in "
    "the special-token-guard settings."
)
_LINT_HELP = (
    "Correct the row, or the code that rendered it. If it is intended, record it with "
    "`stg lint --write-baseline`."
)
# In a SARIF message, braces mark placeholders and brackets mark links.
_MESSAGE_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]", "\\": "\\\\"})


class SarifReport(ReportFormat):
    """Buffers the `MAX_RESULTS` most severe findings, and prints them after the scan."""

    def __init__(self, paths: RepositoryPaths, is_lint: bool = False) -> None:
        self._is_lint = is_lint
        self._paths = paths
        self._occurrences_by_severity: dict[str, list[Occurrence]] = {
            severity: [] for severity in reversed(list(SEVERITY_RANK))
        }
        self._repeat_counts: Counter[tuple[str, str]] = Counter()

    def format_batch(self, batch: Sequence[Occurrence]) -> str:
        for occurrence in batch:
            occurrences = self._occurrences_by_severity[occurrence.finding.severity]
            if len(occurrences) < MAX_RESULTS:
                occurrences.append(occurrence)
        return ""

    def finish_report(self, totals: Totals) -> str:
        batch = list(islice(chain(*self._occurrences_by_severity.values()), MAX_RESULTS))
        notifications = [_build_notification("error", error) for error in totals.errors]
        notifications += (
            _build_notification("note", f"Skipped, {line}")
            for line in format_skip_lines(totals.skipped, MAX_RESULTS)
        )
        if omitted_count := totals.severities.total() - len(batch):
            note = (
                f"SARIF holds the {MAX_RESULTS:,} most severe findings, not {omitted_count:,} more"
            )
            print_message(f"{note}; --json lists them all")
            notifications.append(_build_notification("warning", note))
        driver = {
            "name": "special-token-guard",
            "semanticVersion": __version__,
            "rules": list(map(_build_lint_rule, RULE_DESCRIPTIONS))
            if self._is_lint
            else list(map(_build_rule, SEVERITY_BY_KIND)),
        }
        run = {
            "tool": {"driver": driver},
            "columnKind": "unicodeCodePoints",
            "invocations": [
                {
                    "executionSuccessful": not totals.errors,
                    "toolExecutionNotifications": notifications,
                }
            ],
            "results": [self._build_result(occurrence) for occurrence in batch],
        }
        return dump_safe_json({"$schema": SCHEMA_URL, "version": "2.1.0", "runs": [run]}) + "\n"

    def _build_result(self, occurrence: Occurrence) -> dict[str, object]:
        fingerprint = compute_fingerprint(occurrence)
        self._repeat_counts[occurrence.path, fingerprint] += 1
        finding, region = occurrence.finding, get_file_region(occurrence)
        location = {
            "artifactLocation": {
                "uri": quote(os.fsencode(self._paths.resolve_path(occurrence.path)))
            },
            # GitHub requires a region even without line numbers; the message has the row or page.
            "region": {
                "startLine": region.line or 1,
                "startColumn": region.column or 1,
                "endLine": region.end_line or 1,
                "endColumn": region.end_column or 1,
            },
        }
        return {
            "ruleId": finding.rule if isinstance(finding, LintFinding) else finding.kind,
            "level": _LEVELS[finding.severity],
            "message": {"text": describe_occurrence(occurrence).translate(_MESSAGE_ESCAPES)},
            "locations": [{"physicalLocation": location}],
            "partialFingerprints": {
                "context/v1": f"{fingerprint}:{self._repeat_counts[occurrence.path, fingerprint]}"
            },
        }


def _build_notification(level: str, text: str) -> dict[str, object]:
    return {
        "level": level,
        "message": {"text": escape_for_terminal(text).translate(_MESSAGE_ESCAPES)},
    }


def _build_lint_rule(rule: Rule) -> dict[str, object]:
    description = {"text": f"{RULE_DESCRIPTIONS[rule]}."}
    return {
        "id": rule,
        "name": rule.title().replace("-", ""),
        "shortDescription": {"text": RULE_DESCRIPTIONS[rule]},
        "fullDescription": description,
        "help": {"text": _LINT_HELP, "markdown": _LINT_HELP},
        "defaultConfiguration": {"level": _LEVELS[SEVERITY_BY_RULE.get(rule, "high")]},
        "properties": {"tags": ["correctness"]},
    }


def _build_rule(kind: str) -> dict[str, object]:
    severity = SEVERITY_BY_KIND[kind]
    description = (
        f"This text spells a control token that {_EFFECTS[kind]}. In a prompt or a training row, "
        "a model takes it for part of the chat template and not for text."
    )
    return {
        "id": kind,
        "name": kind.title().replace("-", "") + "Token",
        "shortDescription": {"text": f"Control token that {_EFFECTS[kind]}"},
        "fullDescription": {"text": description},
        "help": {"text": _HELP, "markdown": _HELP},
        "defaultConfiguration": {"level": _LEVELS[severity]},
        "properties": {"tags": ["security"], "security-severity": _SECURITY_SCORES[severity]},
    }

"""Counts of findings by token, field and file, and summaries of skipped paths."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ...core.results import LintFinding
from ...core.tokens.types import SEVERITY_RANK
from ...files.results import Occurrence, Skip, format_path
from ..console import format_count

MAX_LISTED_PATHS = 20  # skipped paths that a text report lists for each reason


class Totals:
    """The statistics of a scan. The findings themselves are printed and then discarded."""

    def __init__(self) -> None:
        self.severities: Counter[str] = Counter()
        self.families: dict[str, None] = {}  # in order of first appearance, as in the library
        self.tokens: Counter[str] = Counter()
        self.fields: Counter[str] = Counter()  # or roles, as `--fields` and `--allow` name them
        self.files: Counter[str] = Counter()
        self.rules: Counter[str] = Counter()  # empty in a scan
        self.errors: list[str] = []
        self.skipped: list[Skip] = []

    def add_batch(self, batch: Sequence[Occurrence]) -> None:
        findings = [occurrence.finding for occurrence in batch]
        self.severities.update([finding.severity for finding in findings])
        self.families.update({finding.family: None for finding in findings})
        self.tokens.update([finding.spelling for finding in findings])
        self.fields.update([finding.scope for finding in findings if finding.scope])
        if isinstance(findings[0], LintFinding):
            self.rules.update([f.rule for f in findings if isinstance(f, LintFinding)])
        self.files[format_path(batch[0].path)] += len(batch)

    def reaches_severity(self, severity: str) -> bool:
        """Whether any finding has at least `severity`."""
        return any(SEVERITY_RANK[seen] >= SEVERITY_RANK[severity] for seen in self.severities)

    def get_counts(self) -> dict[str, Counter[str]]:
        rules = {"rule": self.rules} if self.rules else {}
        return rules | {"token": self.tokens, "field": self.fields, "file": self.files}

    def format_table(self, limit: int | None = None) -> list[str]:
        """Returns lines with the `limit` largest counts of each kind. The caller escapes them."""
        lines = []
        for name, counts in self.get_counts().items():
            most_common = counts.most_common(limit)
            lines += [f"by {name}:"] if most_common else []
            lines += (f"{count:>9,}  {key}" for key, count in most_common)
            if omitted_count := counts.total() - sum(count for _, count in most_common):
                lines.append(f"{omitted_count:>9,}  others; --summary lists them all")
        return lines


def group_skips_by_reason(skipped: Iterable[Skip]) -> dict[str, list[str]]:
    """Maps each skip reason to its paths, without the duplicates that multi-block files report."""
    paths: dict[str, list[str]] = {}
    for reason, path in sorted(set(skipped)):
        paths.setdefault(reason, []).append(format_path(path))
    return paths


def format_skip_counts(skipped: Iterable[Skip]) -> str:
    """Returns the summary's "; skipped ..." clause, or "" if `skipped` is empty."""
    reasons = ", ".join(
        format_count(len(paths), reason) for reason, paths in group_skips_by_reason(skipped).items()
    )
    return reasons and f"; skipped {reasons}"


def format_skip_lines(skipped: Iterable[Skip], limit: int | None = MAX_LISTED_PATHS) -> list[str]:
    """Returns a line for each reason in `skipped`, with at most `limit` paths."""
    lines = []
    for reason, paths in group_skips_by_reason(skipped).items():
        omitted_count = len(paths) - len(paths[:limit])
        lines.append(
            f"{reason}: {', '.join(paths[:limit])}"
            + f" and {omitted_count:,} more" * bool(omitted_count)
        )
    return lines

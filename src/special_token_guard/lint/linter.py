"""Check a batch of decoded rows, and return the findings in the form that a scan reports.

1. `search.py` finds the tokens in all strings of the batch.
2. `rows.py` decides what each field is. It visits every row, since `turn-order` and `media-count`
   need no token, but skips the strings of a row that has none.
3. `turns.py` checks rendered text, `markup.py` one turn's content, and `media.py` finds the
   placeholders, which `columns.py` counts.
   They know tokens only by the functions that `grammar.py` gives them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..chat import Edit, RowEdits
from ..chat.index import Index
from ..chat.paths import ContainerNode, RowTree, StringLocation, format_dotted_path, format_pointer
from ..chat.rules import MAX_DEPTH, Context
from ..chat.rules.selector import is_in_scopes
from ..core.errors import ChatError
from ..core.matching.matcher import Matcher
from ..core.results import Finding, LintFinding, build_finding
from ..core.tokens.registry import build_custom_tokens
from ..core.tokens.types import Severity
from ..models.framing import Framing
from .grammar import Grammar, list_ambiguous_tokens
from .media import EXTRA_TOKENS
from .rows import RowChecker
from .rules import SEVERITY_BY_RULE, Location, Violation
from .search import TokenSearch

_ALLOWABLE_RULES = ("stray-token", "media-count")


class _ReportedString(Edit):
    """A string with lint findings. Nothing rewrites it."""

    __slots__ = ("_lint_findings",)

    def __init__(self, location: StringLocation, findings: list[Finding]) -> None:
        super().__init__(location, location.text)
        self._lint_findings = findings

    @property
    def findings(self) -> list[Finding]:
        return self._lint_findings


class Linter:
    """Checks rows with the tokens of `matcher`, and the `framing` of a model if one is known.

    `fields`, `allow` and `min_severity` only filter the findings, so they never change how a row
    is parsed. `allow` maps a field or role, or None for all, to spellings that are no stray token
    or placeholder. `heuristic` is as for `Guard`.
    """

    def __init__(
        self,
        matcher: Matcher,
        framing: Framing | None = None,
        fields: Sequence[str] = (),
        allow: Mapping[str | None, Collection[str]] | None = None,
        min_severity: str = "low",
        heuristic: bool = False,
    ) -> None:
        known = {token.text for token in matcher.tokens}
        ambiguous = [] if framing else [t for t in list_ambiguous_tokens() if t not in known]
        placeholders = build_custom_tokens(text for text in EXTRA_TOKENS if text not in known)
        added = [token._replace(kind="media") for token in placeholders]
        added += build_custom_tokens(ambiguous)
        self._matcher = Matcher([*matcher.tokens, *added], heuristic, model=matcher.model)
        self._grammar = Grammar(self._matcher.tokens, framing or Framing(), ambiguous)
        self._fields = fields
        self._allow = allow or {}
        self._min_severity = min_severity

    def check_rows(self, rows: Sequence[Any]) -> list[RowEdits]:
        """Return the findings of each of `rows` that has any, or that cannot be checked."""
        index = Index(rows)
        search = TokenSearch(self._matcher)
        token_rows = search.search_rows(index)
        checker = RowChecker(self._grammar, search)
        results = []
        for row_index, row in enumerate(rows):
            if row_index in index.too_deep:
                error = ChatError(f"nested more than {MAX_DEPTH} levels deep", "")
                results.append(RowEdits(row_index, RowTree.from_row(row), [], error))
                continue
            checker.has_tokens = row_index in token_rows
            checker.check_value(row, (), {})
            if checker.violations:
                tree = RowTree.from_row(row)
                if edits := self._build_edits(tree, checker.violations):
                    results.append(RowEdits(row_index, tree, edits))
                checker.violations.clear()
        return results

    def _build_edits(
        self, tree: RowTree, violations: Iterable[tuple[Location, Violation]]
    ) -> list[Edit]:
        """Return an edit for each string with findings, in the order in which JSON writes them."""
        findings: dict[tuple[int, ...], dict[object, Finding]] = defaultdict(dict)
        strings: dict[tuple[int, ...], StringLocation] = {}
        key_orders: dict[int, dict[str, int]] = {}
        for location, violation in violations:
            string, order, is_in_cell = _resolve_location(tree, location, key_orders)
            match = violation.match
            if is_in_cell:  # reported at the token's first occurrence in the cell's JSON text
                start = string.text.find(match.spelling)
                end = start + len(match.spelling)
                match = match._replace(start=max(0, start), end=end if start >= 0 else 1)
            finding = _build_finding(string, location, violation._replace(match=match))
            if self._is_selected(finding, location):
                strings[order] = string
                findings[order].setdefault((match.start, violation.rule, finding.message), finding)
        return [
            _ReportedString(strings[order], sorted(findings[order].values(), key=lambda f: f.index))
            for order in sorted(strings)
        ]

    def _is_selected(self, finding: LintFinding, location: Location) -> bool:
        scopes = [format_dotted_path(location.path), *filter(None, [location.role])]
        if self._fields and not any(is_in_scopes(name, scopes) for name in self._fields):
            return False
        is_allowed = finding.rule in _ALLOWABLE_RULES and any(
            finding.token in spellings and (name is None or is_in_scopes(name, scopes))
            for name, spellings in self._allow.items()
        )
        return not is_allowed and finding.severity >= self._min_severity


def _resolve_location(
    tree: RowTree, location: Location, key_orders: dict[int, dict[str, int]]
) -> tuple[StringLocation, tuple[int, ...], bool]:
    """Return the string at `location`, its sort key, and whether the path goes on inside it."""
    node, key = tree.root, 0
    order = []
    for step in location.path:
        value = node.container[key]
        if isinstance(value, str):
            break
        node, key = ContainerNode(value, node, key, 0), step
        if isinstance(value, dict) and id(value) not in key_orders:
            key_orders[id(value)] = {name: index for index, name in enumerate(value)}
        order.append(key_orders[id(value)][step] if isinstance(value, dict) else step)
    is_in_cell = len(order) < len(location.path)
    context = Context("other", location.role)
    if location.is_key and not is_in_cell:
        return StringLocation(str(key), context, node, key, "key"), (*order, -2), False
    return (
        StringLocation(node.container[key], context, node, key, "value"),
        (*order, -1),
        is_in_cell,
    )


def _build_finding(string: StringLocation, location: Location, violation: Violation) -> LintFinding:
    scope = location.role or format_dotted_path(location.path)
    base = build_finding(string.text, violation.match, 0, format_pointer(location.path), scope)
    severity = SEVERITY_BY_RULE.get(violation.rule, base.severity)
    finding = LintFinding(*base._replace(severity=severity, role=severity is Severity.HIGH))
    finding.rule, finding.message = violation.rule, violation.message
    return finding

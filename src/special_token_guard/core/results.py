"""Matches, findings, and the result types of the public API."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

from .tokens.types import SEVERITY_BY_KIND, SEVERITY_RANK, Severity, Token

_RANK_BY_KIND = {kind: SEVERITY_RANK[severity] for kind, severity in SEVERITY_BY_KIND.items()}
_HIGH = Severity.HIGH
_new_tuple = tuple.__new__  # makes a named tuple in half the time of its constructor


class Match(NamedTuple):
    """A token at `text[start:end]`. Internal: callers get a `Finding` built from it."""

    start: int
    end: int
    token: Token
    spelling: str  # the token with any obfuscation undone
    # The `Finding.cause`, if only a part of the token is here. Every mode escapes such a match.
    partial_cause: str | None = None

    def shift_by(self, offset: int) -> Match:
        start, end, token, spelling, partial_cause = self
        return _new_tuple(Match, (start + offset, end + offset, token, spelling, partial_cause))


type _Shape = tuple[int, Token, str, str | None]  # a match's length and its last three fields


class _PackedMatches(Sequence[Match]):
    """Stores a match in 16 bytes, not a list's 150: a token may be only three characters long."""

    def __init__(self, matches: Iterable[Match]) -> None:
        from array import array

        self._starts = array("q")
        self._shapes: list[_Shape] = []  # interned
        shapes: dict[tuple[int, int, str, str | None], _Shape] = {}
        for start, end, token, spelling, partial_cause in matches:
            key = end - start, id(token), spelling, partial_cause
            if key not in shapes:
                shapes[key] = end - start, token, spelling, partial_cause
            self._starts.append(start)
            self._shapes.append(shapes[key])

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Match]:
        return map(_unpack_match, self._starts, self._shapes, strict=True)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(_unpack_match, self._starts[index], self._shapes[index], strict=True))
        return _unpack_match(self._starts[index], self._shapes[index])


def _unpack_match(start: int, shape: _Shape) -> Match:
    length, token, spelling, partial_cause = shape
    return _new_tuple(Match, (start, start + length, token, spelling, partial_cause))


def compact_matches(matches: Iterator[Match], text_length: int) -> Sequence[Match]:
    """Collect `matches`, packed if a list would take ten times the memory of the text."""
    max_count = 8 + text_length // 16
    first = list(islice(matches, max_count))
    return first if len(first) < max_count else _PackedMatches(chain(first, matches))


class Finding(NamedTuple):
    """One control token in a text, where `text[index:index + length] == token`.

    Attributes:
        token: The text as it was found.
        family: The model family that the token belongs to, such as `"chatml"`.
        severity: `"high"` if it can frame a turn or a tool call, else `"medium"` or `"low"`.
        role: Whether the severity is high.
        kind: Its function, such as `"turn"`, `"tool-call"` or `"reasoning"`.
        spelling: The token with any obfuscation undone.
        path: In a chat or row, the JSON Pointer of the string.
        scope: In a chat or row, the role or dotted field that the string belongs to.
        cause: Set where only a part of a token was found: `"seam"` if another string could complete
            it, `"brackets"` if a template's brackets could, `"padding"` if padding hides the rest.
    """

    token: str
    family: str
    severity: Severity
    role: bool
    index: int  # type: ignore[assignment]
    length: int
    kind: str
    spelling: str
    path: str | None = None
    scope: str | None = None
    cause: str | None = None


class LintFinding(Finding):
    """A finding of `stg lint`: the name of the violated `rule`, and what was expected.

    If the fault is a missing token, `token` is the text that it is reported at, and `spelling` is
    the token that was expected.
    """

    rule: str
    message: str


class OutermostFilter:
    """Drops each match that lies inside an earlier one of at least its severity.

    It keeps state between calls, so it can filter a stream: `offset` is the index of each chunk.
    """

    def __init__(self) -> None:
        self._max_ends = [0] * len(Severity)  # by rank: over matches at least that severe

    def __call__(self, matches: Iterable[Match], offset: int = 0) -> Iterator[Match]:
        max_ends = self._max_ends
        for match in matches:
            end, rank = match.end + offset, _RANK_BY_KIND[match.token.kind]
            if end > max_ends[rank]:
                while rank >= 0 and end > max_ends[rank]:
                    max_ends[rank] = end
                    rank -= 1
                yield match


def count_findings(matches: Iterable[Match]) -> int:
    return sum(1 for _ in OutermostFilter()(matches))


def build_finding(
    text: str,
    match: Match,
    offset: int = 0,
    path: str | None = None,
    scope: str | None = None,
) -> Finding:
    """Return the `Finding` for a `match` in `text`, with `offset` added to its index."""
    start, end, (_, kind, families, _, _), spelling, cause = match
    severity = SEVERITY_BY_KIND[kind]
    token = text[start:end]
    if token == spelling:
        token = spelling  # findings then share one string
    family, role, index, length = families[0], severity is _HIGH, start + offset, end - start
    return _new_tuple(
        Finding, (token, family, severity, role, index, length, kind, spelling, path, scope, cause)
    )


class Report:
    """The result of `scan`: the findings in a text.

    Examples:
        >>> from special_token_guard import scan
        >>> report = scan("a </s> b")
        >>> report.clean, report.count, report.families, report.max_severity
        (False, 1, ['llama2'], 'medium')
    """

    __slots__ = ("_findings", "_matches", "_source")

    def __init__(self, source: str, matches: Sequence[Match]) -> None:
        self._source = source
        self._matches = matches
        self._findings: list[Finding] | None = None

    @property
    def findings(self) -> list[Finding]:
        """The findings in text order. Built on first access, since many callers never need them."""
        if self._findings is None:
            self._findings = [
                build_finding(self._source, match) for match in OutermostFilter()(self._matches)
            ]
        return self._findings

    @property
    def count(self) -> int:
        """The number of findings."""
        return len(self._findings) if self._findings else count_findings(self._matches)

    @property
    def clean(self) -> bool:
        """Whether there is no finding."""
        return not self._matches

    @property
    def families(self) -> list[str]:
        """The model families of the tokens found, in order of first appearance."""
        return list(dict.fromkeys(finding.family for finding in self.findings))

    @property
    def max_severity(self) -> Severity | None:
        """The highest severity of the findings, or None if there are none."""
        return max({finding.severity for finding in self.findings}, default=None)

    def _get_fields(self) -> dict[str, Any]:
        return {"findings": self.findings}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._get_fields() == other._get_fields()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._get_fields().items())
        return f"{type(self).__name__}({fields})"


class Result(Report):
    """A report on a text, with the cleaned `text`. `replaced` is the number of findings."""

    __slots__ = ("text",)
    replaced = Report.count

    def __init__(self, source: str, matches: Sequence[Match], text: str) -> None:
        self._source = source
        self._matches = matches
        self._findings = None
        self.text = text

    def _get_fields(self) -> dict[str, Any]:
        return {"text": self.text, "findings": self.findings}


class Findings(Protocol):
    """Findings that can be counted without being built."""

    def __iter__(self) -> Iterator[Finding]: ...
    def __len__(self) -> int: ...


class ChatResult(Report):
    """A report on a request or a row. Each finding's `path` says which string it is in.

    `chat` is the cleaned copy, or after a scan the input. `replaced` is the number of findings.
    """

    __slots__ = ("_lazy_findings", "chat")

    def __init__(self, chat: Any, findings: Findings | None) -> None:
        self._lazy_findings = findings
        self._findings = None
        self.chat = chat

    @property
    def findings(self) -> list[Finding]:
        """The findings, in the order in which JSON serializes their strings."""
        if self._findings is None:
            self._findings = [] if self._lazy_findings is None else list(self._lazy_findings)
        return self._findings

    @property
    def clean(self) -> bool:
        """Whether there is no finding."""
        return self._lazy_findings is None

    @property
    def count(self) -> int:
        """The number of findings."""
        return 0 if self._lazy_findings is None else len(self._findings or self._lazy_findings)

    replaced = count

    def __reduce__(self) -> tuple[type[ChatResult], tuple[Any, list[Finding] | None]]:
        return ChatResult, (self.chat, self.findings or None)

    def _get_fields(self) -> dict[str, Any]:
        return {"chat": self.chat, "findings": self.findings}

"""Turn the matches in one string into its `Edit`, by running one pass of a mode over it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import merge

from ..core.entities import Replacement, shift_replacements, splice
from ..core.results import Match
from ..core.rewrite import EscapePass, Pass, RemovePass, ReversibleEscapePass, escape_matches
from . import arguments
from .edits import Edit
from .paths import StringLocation
from .rules.selector import Selector

_CACHE_SIZE = 1024  # cleaned strings
_MIN_CHARACTERS_PER_STORED_MATCH = 16


class _LazyIterable[Item]:
    """Calls `function(*arguments)` for each iteration, and stores none of its items.

    Replacements take 45 times the memory of a text full of tokens, and few callers read them.
    """

    __slots__ = ("_arguments", "_function")

    def __init__(self, function: Callable[..., Iterable[Item]], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __iter__(self) -> Iterator[Item]:
        return iter(self._function(*self._arguments))


class StringEditor:
    """Runs `make_pass`, which is None in a scan.

    `has_findings` checks a cleaned string again. It is None unless this is the mode's last pass.
    """

    def __init__(
        self,
        make_pass: Callable[[], Pass] | None,
        selector: Selector,
        has_findings: Callable[[StringLocation, str], bool] | None,
    ) -> None:
        self._make_pass = make_pass
        self._selector = selector
        self._has_findings = has_findings
        self.marks_lookalikes = make_pass is ReversibleEscapePass
        # A key that lost a token could become `role` or `chat_template`, so keys are only escaped.
        self._skips_keys = make_pass is RemovePass
        # By text and `id(matches)`. The plan keeps the matches, and equal strings share them.
        self._cache: dict[tuple[str, int], tuple[str, Iterable[Replacement]]] = {}

    def edit_string(
        self, location: StringLocation, matches: Sequence[Match], preserved: Sequence[Match]
    ) -> Edit:
        """Clean `matches`. `preserved` are the markup and allowed tokens in the same string."""
        make_pass, text = self._make_pass, location.text
        may_mark = self.marks_lookalikes and "&" in text
        may_change = matches or (may_mark and not self._selector.is_exempt(location.context))
        if not (make_pass and may_change) or (self._skips_keys and location.is_key):
            return Edit(location, text, matches)
        if not (result := self._cache.get((text, id(matches)))):
            result = _run_pass(make_pass, text, matches)
            if len(self._cache) < _CACHE_SIZE:
                self._cache[text, id(matches)] = result
        cleaned, replacements = result
        # If escaping makes a preserved tag non-structural, escape every match in `text`.
        if (
            preserved
            and cleaned != text
            and self._has_findings
            and self._has_findings(location, cleaned)
        ):
            all_matches = list(merge(matches, preserved, key=get_sort_key))
            cleaned, replacements = _run_pass(make_pass, text, all_matches)
        return Edit(location, cleaned, matches, replacements)


def _run_pass(
    make_pass: Callable[[], Pass], text: str, matches: Sequence[Match]
) -> tuple[str, Iterable[Replacement]]:
    """Return the cleaned `text`, and its replacements."""
    # The proxy reads the replacements of this pass, so sparse ones are stored for it.
    is_sparse = _MIN_CHARACTERS_PER_STORED_MATCH * len(matches) <= len(text)
    if make_pass is ReversibleEscapePass and is_sparse and "&" not in text:
        stored = _list_replacements(make_pass, text, matches)
        return splice(text, stored), stored
    replacements = _LazyIterable(_list_replacements, make_pass, text, matches)
    if make_pass is EscapePass:
        return escape_matches(text, matches), replacements
    return make_pass().apply_to_text(text, matches), replacements


def _list_replacements(
    make_pass: Callable[[], Pass], text: str, matches: Sequence[Match]
) -> list[Replacement]:
    return make_pass().list_replacements(text, matches)


def combine_json_edits(first: StringLocation, iter_edits: Callable[[], Iterator[Edit]]) -> Edit:
    """Return one edit for the JSON text that contains `first`, from those of its inner strings."""
    text = first.node.container[first.key]
    has_matches = has_renamed_key = False

    def iter_changed_strings() -> Iterator[Replacement]:
        nonlocal has_matches, has_renamed_key
        for edit in iter_edits():
            inner = edit.location
            has_matches = has_matches or bool(edit.matches)
            if edit.cleaned != inner.text:
                has_renamed_key = has_renamed_key or inner.is_key
                yield inner.offset, inner.offset + len(inner.text), edit.cleaned

    def iter_matches() -> Iterator[Match]:
        return (match.shift_by(e.location.offset) for e in iter_edits() for match in e.matches)

    def iter_replacements() -> Iterator[Replacement]:
        for edit in iter_edits():
            yield from shift_replacements(edit.replacements, edit.location.offset)

    cleaned = splice(text, iter_changed_strings())
    combined = Edit(
        StringLocation(text, first.context, first.node, first.key, "value"),
        cleaned,
        _LazyIterable(iter_matches) if has_matches else (),
        _LazyIterable(iter_replacements),
    )
    insertions = arguments.find_key_insertions(text, cleaned) if has_renamed_key else ()
    return combined.with_insertions(insertions) if insertions else combined


def get_sort_key(match: Match) -> tuple[int, int]:
    """Sort key: by start, longest first."""
    return match.start, -match.end

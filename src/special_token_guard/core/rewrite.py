"""The four modes, each as one or two passes that turn matches into replacements.

Removing or replacing a token can concatenate its neighbours into another. Repeating until stable
would be quadratic, so those modes end with an escape pass, which never creates a match.
"""

from bisect import bisect_left
from collections.abc import Sequence
from operator import itemgetter

from .entities import (
    Replacement,
    escape_isolated_match,
    find_escape_replacements,
    find_mark_replacements,
    needs_marks,
    shift_replacements,
)
from .errors import OptionError
from .lazy_pattern import compile_lazily
from .matching.matcher import MAX_MATCH_CHARACTERS, Matcher
from .results import Match, OutermostFilter

_ROLE_WORD = compile_lazily(
    r"(?:system|developer|user|assistant|model|tool)(?![-'’]?\w)(?:\r\n|[ \r\n])?"
)
# Undecodable bytes, or halves of a UTF-16 pair, that form one character when adjacent.
_JOINABLE_SURROGATES = compile_lazily(
    "[\udc80-\udcf4][\udc80-\udcbf]|[\ud800-\udbff][\udc00-\udfff]"
)
_START, _END = itemgetter(0), itemgetter(1)  # of a match or a replacement
_DENSE_MATCH_COUNT, _CHUNK_CHARACTERS = 1000, 2048


class Pass:
    """Rewrites a text that may arrive in chunks. Indices are relative to the current chunk."""

    lookahead = 0  # characters after a match that its replacements depend on
    marks_lookalikes = False  # if set, it also changes text that has no match

    def __init__(self) -> None:
        self._offset = 0  # of this chunk in the whole text
        self._consumed = 0  # everything before this is written or dropped
        self._pending: list[Replacement] = []
        self._last_kept = ""  # the last character so far that was not removed

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        """Return the replacements for the `matches` that start before the index `cut`."""
        raise NotImplementedError

    def apply_to_chunk(self, text: str, matches: Sequence[Match], cut: int) -> str:
        """Return the output for `text[:cut]`. The next chunk must begin with `text[cut:]`."""
        if not (matches or self._pending or self._consumed or self.marks_lookalikes):
            self._offset += cut
            self._last_kept = text[cut - 1 : cut] or self._last_kept
            return text[:cut]
        replacements = self._pending + self.find_replacements(text, matches, cut)
        replacements.sort(key=_START)
        self._pending = []
        parts = []
        consumed = self._consumed
        for start, end, replacement in replacements:
            if start >= cut:
                self._pending.append((start - cut, end - cut, replacement))
            elif end > consumed:
                parts.append(text[consumed:start])
                parts.append(replacement)
                consumed = end
        parts.append(text[consumed:cut])
        self._consumed = max(0, consumed - cut)
        self._offset += cut
        return "".join(parts)

    def skip_text(self, text: str) -> None:
        """Note that the non-empty `text` was written as it is, while this pass was idle."""
        self._last_kept = text[-1]

    @property
    def is_idle(self) -> bool:
        """Whether no replacement reaches past the last chunk."""
        return not (self._pending or self._consumed)

    def list_replacements(self, text: str, matches: Sequence[Match]) -> list[Replacement]:
        """Return the replacements that `apply_to_text` would make, sorted and disjoint."""
        replacements = []
        position = 0
        for start, end, new_text in sorted(
            self.find_replacements(text, matches, len(text)), key=_START
        ):
            if end > position:
                replacements.append((max(start, position), end, new_text))
                position = end
        return replacements

    def apply_to_text(self, text: str, matches: Sequence[Match]) -> str:
        """Return the output for all of `text`. Dense `matches` go in chunks, to save memory."""
        if len(matches) < _DENSE_MATCH_COUNT or 16 * len(matches) < len(text):
            return self.apply_to_chunk(text, matches, len(text))
        output = []
        for offset in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[
                offset : offset + _CHUNK_CHARACTERS + MAX_MATCH_CHARACTERS + self.lookahead
            ]
            first, last = (
                bisect_left(matches, (index,)) for index in (offset, offset + _CHUNK_CHARACTERS)
            )
            # Include one more match, since replacements depend on whether the next overlaps.
            chunk_matches = [match.shift_by(-offset) for match in matches[first : last + 1]]
            output.append(
                self.apply_to_chunk(chunk, chunk_matches, min(_CHUNK_CHARACTERS, len(chunk)))
            )
        return "".join(output)


class EscapePass(Pass):
    """Replaces the brackets of each match with HTML entities."""

    exact = False
    _max_end = 0  # of all earlier matches, as an index into the whole text

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        replacements = []
        max_end, exact = self._max_end - self._offset, self.exact
        starts = [*map(_START, matches), len(text)]
        for start, end, next_start in zip(starts, map(_END, matches), starts[1:], strict=False):
            if start >= cut:
                break
            if max_end <= start and end <= next_start:
                replacements.append((start, end, escape_isolated_match(text[start:end], exact)))
            else:
                replacements += shift_replacements(
                    find_escape_replacements(text[start:end], exact), start
                )
            if end > max_end:
                max_end = end
        self._max_end = max_end + self._offset
        return replacements


class ExactEscapePass(EscapePass):
    """Escapes in the forms that `unescape` restores."""

    exact = True


class ReversibleEscapePass(ExactEscapePass):
    """Also marks lookalikes. Marking neither creates nor breaks a match, so one pass does both."""

    marks_lookalikes = True

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        marks = [mark for mark in find_mark_replacements(text) if mark[0] < cut]
        return super().find_replacements(text, matches, cut) + marks


class RedactPass(Pass):
    """Replaces each outermost complete match with a placeholder that names its family."""

    def __init__(self) -> None:
        super().__init__()
        self._outermost = OutermostFilter()

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        complete = [match for match in matches if match.start < cut and not match.partial_cause]
        return [
            (start, end, f"[REDACTED:{token.family}]")
            for start, end, token, _, _ in self._outermost(complete, self._offset)
        ]


class RemovePass(Pass):
    """Deletes each complete match, and a header's role word, unless that would join surrogates."""

    lookahead = len("developer\r\n") + 1

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        replacements = []
        consumed = self._consumed
        for start, end, token, _, partial_cause in matches:
            if start >= cut or partial_cause:
                continue
            if token.kind == "header" and (word := _ROLE_WORD.match(text, end)):
                end = word.end()
            if start > consumed:
                self._last_kept = text[start - 1]
            if not (
                self._last_kept >= "\ud800"
                and _JOINABLE_SURROGATES.match(self._last_kept + text[end : end + 1])
            ):
                replacements.append((start, end, ""))
                consumed = max(consumed, end)
        if cut > consumed:
            self._last_kept = text[cut - 1]
        return replacements


PASSES: dict[str, tuple[type[Pass], ...]] = {
    "escape": (EscapePass,),
    "scrub": (RemovePass, EscapePass),
    "redact": (RedactPass, EscapePass),
    "reversible": (ReversibleEscapePass,),
}
MODES = tuple(PASSES)


def get_passes(mode: str) -> tuple[type[Pass], ...]:
    """Return the passes of `mode`. Raises `OptionError` if it is unknown."""
    if mode not in MODES:
        raise OptionError(f"unknown mode {mode!a}; use one of {', '.join(MODES)}")
    return PASSES[mode]


def escape_matches(text: str, matches: Sequence[Match], exact: bool = False) -> str:
    """Apply `EscapePass`, or `ExactEscapePass`, but run it only on `matches` that overlap."""
    pass_class = ExactEscapePass if exact else EscapePass
    if 16 * len(matches) >= len(text) + _CHUNK_CHARACTERS:  # the pass takes less memory
        return pass_class().apply_to_text(text, matches)
    parts: list[str] = []
    position = 0
    remaining = iter(matches)
    match = next(remaining, None)
    while match:
        start, end = match[0], match[1]
        parts.append(text[position:start])
        first, match = match, next(remaining, None)
        if not match or match[0] >= end:
            parts.append(escape_isolated_match(text[start:end], exact))
        else:
            group = [first.shift_by(-start)]
            while match and match[0] < end:
                group.append(match.shift_by(-start))
                end = max(end, match[1])
                match = next(remaining, None)
            parts.append(pass_class().apply_to_text(text[start:end], group))
        position = end
    parts.append(text[position:])
    return "".join(parts)


def rewrite_text(matcher: Matcher, text: str, matches: Sequence[Match], mode: str) -> str:
    """Return `text` cleaned in `mode`. `matches` are the result of searching it."""
    searched = text
    for pass_class in get_passes(mode):
        if text != searched:
            searched, matches = text, matcher.find_matches(text)
        if pass_class.marks_lookalikes and needs_marks(text):
            text = pass_class().apply_to_text(text, matches)
        elif matches and issubclass(pass_class, EscapePass):
            text = escape_matches(text, matches, pass_class.exact)
        elif matches:
            text = pass_class().apply_to_text(text, matches)
    return text

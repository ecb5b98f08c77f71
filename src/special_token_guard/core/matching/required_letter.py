"""Search by the second letter, if all tokens begin alike, as Llama 3's do with `<|`.

HTML is full of `<`, but `|` is rare in it, and `str.find` searches for that over ten times as fast
as `re` checks each `<`. After its anchor and any padding, a match or partial match has one of:

- a *form* of the required letter: `|`, a character that normalizes to it, or a JSON escape;
- the end of the text;
- so much padding that this is a finding.

Text with that much padding is left to the usual search. Otherwise it is enough to step back over
the padding before each form, and before the end. In `<p>a | b <`, U+200B, `|x</p>`, the first `|`
follows a space, and the second leads back to a `<`: the only one that needs to be checked.
"""

import re
from collections.abc import Iterable

from .automaton import Automaton
from .normalization import MAX_PADDING_CHARACTERS, find_characters_normalizing_to
from .patterns import format_unicode_ranges

_MAX_FORMS = 3  # each costs a pass over the text
_SAMPLE_CHARACTERS, _DENSE_COUNT = 600, 8
_MIN_FORM_GAP = 200  # in characters; the usual search is faster for denser forms
_FORM_ALLOWANCE = 8  # forms in addition, since they come in clusters
_ALLOWANCE_GAP = 8000  # and one more for this many characters


class RequiredLetter:
    """The `forms` of the letter that follows `anchor`, and every other one of `anchors`."""

    __slots__ = ("_anchors", "_padding", "_unpadded", "anchor", "ascii_forms", "forms")

    def __init__(self, anchor: str, anchors: set[str], forms: set[str], padding: set[str]) -> None:
        """Characters above U+FFFF count as `padding` too."""
        self.anchor = anchor
        self.forms = (*sorted(forms), "\\")  # a JSON escape may encode the letter, or padding
        self.ascii_forms = tuple(filter(str.isascii, self.forms))
        self._anchors = anchors
        self._padding = padding
        # Each step ends at the last character in range that is not padding, so only a long run
        # stops the match. `re` skips `.{0,n}` in constant time, and reads backwards from there.
        step = f".{{0,{MAX_PADDING_CHARACTERS - 1}}}[^{format_unicode_ranges(padding)}]"
        self._unpadded = re.compile(f"(?:{step})*+", re.S)

    def has_dense_anchors(self, text: str) -> bool:
        """Estimate whether `text` has so many anchors that `find_starts` is the faster search."""
        start = text.find(self.anchor)
        return (
            start >= 0
            and text.count(self.anchor, start, start + _SAMPLE_CHARACTERS) >= _DENSE_COUNT
        )

    def has_padding_run(self, text: str) -> bool:
        """Whether `text` has `MAX_PADDING_CHARACTERS` in a row that may be padding."""
        match = self._unpadded.match(text)
        return not match or len(text) - match.end() >= MAX_PADDING_CHARACTERS

    def find_starts(self, text: str) -> list[int] | None:
        """Return the sorted indices of the anchors that may start a match or a partial match.

        Returns None if `text` has dense forms or long padding, and so needs the usual search.
        """
        starts: list[int] = []
        ends = [len(text)]
        for form in self.ascii_forms if text.isascii() else self.forms:
            count = -_FORM_ALLOWANCE - len(text) // _ALLOWANCE_GAP
            index = text.find(form)
            while index >= 0:
                if (count := count + 1) * _MIN_FORM_GAP > index:
                    return None
                if form == "\\":
                    starts.append(index)
                ends.append(index)
                index = text.find(form, index + 1)
        if self.has_padding_run(text):
            return None
        anchors, padding = self._anchors, self._padding
        for index in ends:
            while index:
                index -= 1
                if (character := text[index]) in anchors:
                    starts.append(index)
                if character not in padding and character <= "\uffff":
                    break
        return sorted(set(starts)) if len(starts) > 1 else starts


def find_required_letter(automaton: Automaton, anchors: Iterable[str]) -> RequiredLetter | None:
    """Return the letter that must follow each of `anchors`, or None if too many characters can."""
    anchors = set(anchors) - {"\\"}
    if len(automaton.root.edges) != 1:
        return None
    ((anchor, node),) = automaton.root.edges.items()
    if node.token or node.loops or [*filter(str.isascii, anchors)] != [anchor]:
        return None
    forms = {*node.edges, *find_characters_normalizing_to(node.edges, automaton.folds_case)}
    if len(forms) > _MAX_FORMS or (padding := automaton.find_padding_characters()) is None:
        return None
    if any(c in forms or c in padding or c > "\uffff" for c in anchors):
        return None
    return RequiredLetter(anchor, anchors, forms, padding)

"""The *anchors*: the characters that can begin a token, such as `<`, `＜` and a backslash.

The whole registry has over fifty non-ASCII anchors. Searching for each would cost more than all
else, so `Anchors.select_possible` first rules out most of them at once.
"""

import re
from codecs import utf_16_le_encode
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby

from .normalization import find_characters_normalizing_to
from .transitions import TransitionTable

_ASCII = "<" + "".join(map(chr, range(128)))  # the commonest anchor first
_FEW_ANCHORS = 8  # so many can each have a `str.find` of their own
_LOOKUP_CHARACTERS = 20_000  # so many cost less to look up than listing all non-ASCII anchors
_MIN_ENCODED_CHARACTERS = 400  # for a shorter text, one pattern is faster than a test of each row


class Anchors:
    """The anchors of `table`.

    Attributes:
        ascii: The ASCII ones, which include the backslash of a JSON escape.
        few: All of them, once they are known to be few. Until then it is empty.
    """

    # A `cached_property` slows every lookup in the instance's dictionary, but not in its slots.
    __slots__ = ("__dict__", "_ascii_set", "_lookup_budget", "ascii", "few")

    def __init__(self, table: TransitionTable) -> None:
        self._table = table
        self._lookup_budget = _LOOKUP_CHARACTERS
        self.ascii = tuple(dict.fromkeys([*filter(self._can_start_token, _ASCII), "\\"]))
        self._ascii_set = set(self.ascii)
        self.few: tuple[str, ...] = ()

    def list_all(self) -> tuple[str, ...]:
        """Return every anchor. The first call reads all of Unicode's normalization data."""
        return *self.ascii, *self._non_ascii

    def may_occur_in(self, text: str) -> bool:
        """Return False only if no token can start in `text`, which should be short."""
        if text.isascii():
            return not self._ascii_set.isdisjoint(text)
        return self._lookup_budget > 0 or not self._full_set.isdisjoint(text)

    def select_possible(self, text: str) -> Iterable[str]:
        """Return the anchors that may occur in `text`, few enough for a `str.find` each."""
        if len(text) < self._lookup_budget:
            self._lookup_budget -= len(text)
            return [c for c in set(text) if c in self._ascii_set or self._can_start_token(c)]
        if len(self._non_ascii) < _FEW_ANCHORS:
            self.few = self.list_all()
            return self.few
        if len(text) < _MIN_ENCODED_CHARACTERS:
            if present := self._non_ascii_pattern.findall(text):
                return *self.ascii, *{c for c in present if c in self._non_ascii}
            return self.ascii
        # Non-ASCII anchors lie in a few Unicode rows (256 code points). If a row's byte is absent
        # from the UTF-16 or UTF-32 encoding, so are all of its anchors.
        data = utf_16_le_encode(text, "surrogatepass")[0]
        rows = self._by_row[len(data) > 2 * len(text)]
        if len(data) > 2 * len(text):
            data = text.encode("utf-32-le", "surrogatepass")
        return *self.ascii, *"".join([anchors for row, anchors in rows if row in data])

    @cached_property
    def _non_ascii(self) -> str:
        self._lookup_budget = 0
        starts = set(self._table.root.edges)
        possible = starts | find_characters_normalizing_to(starts, self._table.folds_case)
        return "".join(sorted(c for c in possible if not c.isascii() and self._can_start_token(c)))

    @cached_property
    def _full_set(self) -> set[str]:
        return set(self.list_all())

    @cached_property
    def _by_row(self) -> list[list[tuple[int, str]]]:
        """Each row's byte and anchors: one list for the BMP, then one for all planes."""
        bmp = [c for c in self._non_ascii if c <= "\uffff"]
        return [
            [(row, "".join(group)) for row, group in groupby(anchors, lambda c: ord(c) >> 8 & 0xFF)]
            for anchors in (bmp, self._non_ascii)
        ]

    @cached_property
    def _non_ascii_pattern(self) -> re.Pattern[str]:
        # One range covers the astral planes, since `re` would try their characters one by one.
        bmp = "".join(c for c in self._non_ascii if c <= "\uffff")
        astral = self._non_ascii[len(bmp) :]
        span = f"{astral[0]}-{astral[-1]}" if astral else ""
        return re.compile(f"[{bmp}{span}]")

    def _can_start_token(self, character: str) -> bool:
        root = self._table.root
        letters = "".join(self._table.get_normalized_forms(character))
        return not root.edges.keys().isdisjoint(letters) and bool(
            self._table.compute_transitions(root, "", character)
        )

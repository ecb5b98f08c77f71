"""Find the candidate positions for the automaton, at the speed of `str.find` and `re`.

It may return false positives, never false negatives. Each character that can begin a token is an
*anchor* with its own pattern: `re` finds a pattern that begins with one literal ten times as fast
as one that begins with a character class. With the `fast` extra, once enough text has been searched
to amortize compilation, Hyperscan first selects the anchors to check in a long text.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from math import inf
from typing import TYPE_CHECKING, Literal

from .anchor_search import Candidate, find_anchor_candidates
from .anchors import Anchors
from .automaton import Automaton
from .normalization import MAX_PADDING_CHARACTERS
from .patterns import MAX_PATTERN_MATCH_BYTES, PatternBuilder
from .required_letter import RequiredLetter, find_required_letter

if TYPE_CHECKING:
    from .hyperscan import ByteScanner

# Forces one engine, so that tests can compare them. None selects the faster one for each text.
type Engine = Literal["re", "hyperscan"] | None

_COMPILE_AFTER_CANDIDATES = 200  # fewer cost less to match than compiling an anchor's pattern
_HYPERSCAN_COMPILE_AFTER_CANDIDATES = 2000  # the same, if `re` gets only short and dense texts
_SHORT_TEXT_CHARACTERS = 400  # below this, a pattern runs on the whole text
_LONG_TEXT_CHARACTERS = 8000  # above this, a search for U+FE64 costs more than a required letter
_CHUNK_CHARACTERS = 1 << 16  # candidates are listed one chunk at a time
_DENSE_CHUNK_CHARACTERS = 1 << 10  # the same, where candidates are dense
_SPARSE_CHUNK_CHARACTERS = 1 << 21  # the same, where anchors are sparse and copying dominates
_ASCII_CHUNK_CHARACTERS = 1 << 14  # the same, where most chunks of a wide text would be ASCII
_SPARSE_ANCHOR_GAP = 60  # in characters
_SPARSE_ASCII_ANCHOR_GAP = 400  # the same, in text that Hyperscan gets without encoding
_SAMPLE_COUNT = 4000  # characters from which that gap is estimated
_HYPERSCAN_WARM_UP_CHARACTERS = 32_000_000  # `re` searches this much while Hyperscan compiles
_HYPERSCAN_MIN_CHARACTERS = 800  # `re` is faster for a shorter text
_HYPERSCAN_MIN_GAP = 300  # in characters; `re` is faster for denser candidates
_MAX_SKIP_COUNT = 16


class Prefilter:
    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._builder = PatternBuilder(automaton)
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._required_letter: RequiredLetter | None = None
        self._anchor_counts: Counter[str] = Counter()
        self._characters_seen = 0
        self._dense_count = 0  # of the consecutive texts on which Hyperscan gave up
        self._skip_count = 0  # of the next texts for which it is not tried
        self.anchors = Anchors(automaton)
        self.byte_scanner: ByteScanner | None = None
        # Like `find_candidates`, but may omit those that can only be partial matches.
        self.find_match_candidates: Callable[[str], Iterable[Candidate]] = self.find_candidates
        # One model has few anchors. For it, Hyperscan gets only the full chunks of a long text.
        self._is_one_model = len(self.anchors.ascii) < 5
        self._max_regex_length = (
            _CHUNK_CHARACTERS - 1 if self._is_one_model else _HYPERSCAN_MIN_CHARACTERS
        )
        self._max_direct_length = self._max_regex_length  # up to this, no other search is tried

    def find_candidates(
        self, text: str, base: int = 0, engine: Engine = None
    ) -> Iterable[Candidate]:
        """Return the candidates in `text` in order, with `base` added to each index.

        The candidate for a JSON escape is its last backslash.
        """
        length = len(text)
        if length > self._max_direct_length or engine == "hyperscan":
            selected = (
                self._find_in_long_text(text, base, engine)
                if self._is_one_model or length > _CHUNK_CHARACTERS
                else self._find_with_hyperscan(text, base, engine)
            )
            if selected is not None:
                return selected
        candidates: list[Candidate] = []
        anchors = self.anchors
        for anchor in (
            anchors.ascii if text.isascii() else anchors.few or anchors.select_possible(text)
        ):
            if anchor in text:
                pattern = self._patterns.get(anchor) or self._compile_pattern(anchor, text)
                if length >= _SHORT_TEXT_CHARACTERS:
                    found = find_anchor_candidates(text, base, anchor, pattern)
                    if found is None:
                        return self._iter_chunk_candidates(
                            text, base, _DENSE_CHUNK_CHARACTERS, engine
                        )
                    candidates += found
                elif first := pattern.search(text):
                    others = pattern.finditer(text, first.start())
                    candidates += [(base + match.start(), match[1]) for match in others]
        if candidates:
            candidates.sort()
        return candidates

    def _find_in_long_text(
        self, text: str, base: int, engine: Engine
    ) -> Iterable[Candidate] | None:
        """Return the candidates, or None if searching for each anchor is likely to be faster."""
        length = len(text)
        fits_chunk = length <= _CHUNK_CHARACTERS
        if not fits_chunk and length > (chunk_length := self._select_chunk_length(text, engine)):
            return self._iter_chunk_candidates(text, base, chunk_length, engine)
        if engine == "hyperscan":
            return self._find_with_hyperscan(text, base, engine)
        if (required := self._required_letter) and (
            (length > _LONG_TEXT_CHARACTERS and _is_two_byte(text))
            or (fits_chunk and required.has_dense_anchors(text))
        ):
            starts = required.find_starts(text)
            if starts is not None:
                return self._match_anchors(text, base, starts) if starts else []
        if fits_chunk and length > self._max_regex_length:
            return self._find_with_hyperscan(text, base, engine)
        return None

    def _find_with_required_letter(self, text: str) -> Iterable[Candidate]:
        """`find_match_candidates` with a required letter, which most texts do not contain."""
        required: RequiredLetter = self._required_letter  # type: ignore[assignment]
        is_ascii = text.isascii()
        for form in required.ascii_forms if is_ascii else required.forms:
            if form in text:
                return self.find_candidates(text)
        if len(text) <= MAX_PADDING_CHARACTERS or (is_ascii and required.anchor not in text):
            return ()
        if len(text) > _CHUNK_CHARACTERS or required.has_padding_run(text):
            return self.find_candidates(text)
        return ()

    def _match_anchors(self, text: str, base: int, starts: Iterable[int]) -> list[Candidate]:
        """Return the candidates among the anchors at the indices `starts`."""
        candidates = []
        for start in starts:
            anchor = text[start]
            pattern = self._patterns.get(anchor) or self._compile_pattern(anchor, anchor)
            if match := pattern.match(text, start):
                candidates.append((base + start, match[1]))
        return candidates

    def _select_chunk_length(self, text: str, engine: Engine) -> int:
        """Return the length to split `text` into: a large one if `str.find` can skip most of it.

        A slice without a wide character is stored as ASCII, and so has fewer anchors to search for.
        """
        if not self._is_one_model or engine == "hyperscan":
            return _CHUNK_CHARACTERS
        samples = text[:: len(text) // _SAMPLE_COUNT]
        min_gap = _SPARSE_ASCII_ANCHOR_GAP if text.isascii() else _SPARSE_ANCHOR_GAP
        if samples.count(self.anchors.ascii[0]) * min_gap >= len(samples):
            return _CHUNK_CHARACTERS
        if samples.isascii() and _is_two_byte(text) and not self._required_letter:
            return _ASCII_CHUNK_CHARACTERS
        return _SPARSE_CHUNK_CHARACTERS

    def _iter_chunk_candidates(
        self, text: str, base: int, length: int, engine: Engine
    ) -> Iterator[Candidate]:
        """Search `length` characters at a time. A token that a chunk truncates is a candidate."""
        for offset in range(0, len(text), length):
            yield from self.find_candidates(text[offset : offset + length], base + offset, engine)

    def get_byte_scanner(self) -> ByteScanner:
        """Return `byte_scanner`, compiled on first use. Requires the `fast` extra."""
        if not self.byte_scanner:
            from .hyperscan import ByteScanner

            builder = PatternBuilder(self._automaton, utf8=True)
            anchors = self.anchors.list_all()
            # Non-ASCII anchors are rare, so what follows them is not worth compiling.
            self.byte_scanner = ByteScanner.compile(
                {
                    c: builder.build_alternatives(c, anchors) if c.isascii() else [""]
                    for c in anchors
                }
            )
        return self.byte_scanner

    def _find_with_hyperscan(self, text: str, base: int, engine: Engine) -> list[Candidate] | None:
        """Return the candidates, or None if `re` is likely to be faster, or is the only engine."""
        if engine == "re":
            return None
        if not (engine or self.byte_scanner):
            self._characters_seen += len(text)
            if self._characters_seen < _HYPERSCAN_WARM_UP_CHARACTERS or not has_hyperscan():
                return None
        if self._skip_count > 0 and not engine:
            self._skip_count -= 1
            return None
        max_count = inf if engine else 2 + len(text) // _HYPERSCAN_MIN_GAP
        matches = self.get_byte_scanner().scan_text(text, max_count)
        if matches is None:  # too dense, as the next texts probably are
            self._skip_count = min(self._dense_count, _MAX_SKIP_COUNT)
            self._dense_count += 1
            return None
        self._dense_count = 0
        if not matches:
            return []
        candidates = set()
        for end, anchor in matches:  # Hyperscan reports the end of a match, not its start
            pattern = self._patterns.get(anchor) or self._compile_pattern(anchor, anchor)
            start = text.find(anchor, max(0, end - MAX_PATTERN_MATCH_BYTES), end)
            while start >= 0:
                if match := pattern.match(text, start):
                    candidates.add((base + start, match[1]))
                start = text.find(anchor, start + 1, end)
        return sorted(candidates)

    def _compile_pattern(self, anchor: str, text: str) -> re.Pattern[str]:
        """Return the pattern for `anchor`: the bare anchor until it has occurred often enough.

        The full pattern takes milliseconds to compile, which is wasted on a single line of text.
        """
        self._anchor_counts[anchor] += text.count(anchor)
        limit = (
            _HYPERSCAN_COMPILE_AFTER_CANDIDATES if self.byte_scanner else _COMPILE_AFTER_CANDIDATES
        )
        if self._anchor_counts[anchor] < limit:
            return re.compile(f"({re.escape(anchor)})")
        anchors = self.anchors.list_all()
        if anchor == anchors[0] and (required := find_required_letter(self._automaton, anchors)):
            self._required_letter = required
            self._max_direct_length = _SHORT_TEXT_CHARACTERS
            self.find_match_candidates = self._find_with_required_letter
        self._patterns[anchor] = pattern = self._builder.compile_candidate_pattern(anchor, anchors)
        return pattern


def _is_two_byte(text: str) -> bool:
    """Whether `text` is stored in two bytes a character, where `str.find` is slow for U+FE64.

    It then looks for the low byte, which is that of `d`.
    """
    return sys.getsizeof(text) // len(text) == 2


@cache
def has_hyperscan() -> bool:
    """Whether the `fast` extra is installed."""
    from importlib.util import find_spec

    return find_spec("hyperscan") is not None

"""Find the tokens in a text, and the partial matches at its end.

Theory of operation
-------------------

A token matches in any form that later processing could turn into it. `normalization.py` lists the
normalized forms of each character, and `trie.py` holds the tokens. A search has three stages, of
which only the last decides what matches:

1. The *prefilter* finds *candidates*: indices where a token may start. It runs at the speed of
   `re`, on patterns generated from the automaton, so it has no obfuscation rules of its own.
2. Real text repeats itself, so the result for a candidate's first few characters is cached.
3. On a cache miss the *automaton* follows the trie, through every normalized form.

For the text `a <b> <s`, U+200B, `> <|im_`:

    index 2   `<b>`              not a candidate: no token has that prefix
    index 6   `<s`, U+200B, `>`  a candidate, as U+200B is not plain. The automaton finds that it
                                 can be deleted, and returns Match(6, 10, spelling="<s>")
    index 11  `<|im_`            a *partial match*: more text could complete it. A stream buffers
                                 it; a chat checks its string boundaries

Matches may overlap or contain each other. All are returned, since a rewrite must break every one.
"""

import re
from bisect import bisect_right
from collections.abc import Buffer, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain, groupby
from typing import TYPE_CHECKING

from ..errors import OptionError
from ..results import Match, compact_matches
from ..tokens.types import Model, Token
from . import trie
from .anchor_search import Candidate
from .automaton import MAX_MATCH_CHARACTERS, MAX_TOKEN_CHARACTERS, Automaton, PartialMatch
from .prefilter import Engine, Prefilter, has_hyperscan

if TYPE_CHECKING:
    from .byte_search import ByteSearch

__all__ = ["MAX_MATCH_CHARACTERS", "Matcher"]

_SNIPPET_CACHE_SIZE = 4096
_MAX_LEADING_BACKSLASHES = 128  # a match omits any more, so that streams need not buffer them
# Joins texts for one search. It is not plain, so any token that runs into it is a candidate.
_SEPARATOR = "\0"

# Escaping is safe because no token can share a character with an entity.
_STARTS_IN_ENTITY = re.compile(r"(?:[lg]?t|#?\d*);|(?:[lg]t?|t|#?\d*)\Z")
_STARTS_ENTITY = re.compile(r"&(?:(?:[lg]t|#\d+);|(?:[lg]t?|#\d*)?\Z)")
_new_tuple = tuple.__new__  # makes a `Match` in half the time of its constructor

# A partial match with its start index.
type PartialMatchAt = tuple[int, PartialMatch]


class Matcher:
    """Searches text for `tokens`. The arguments are as for `Guard`."""

    def __init__(
        self,
        tokens: Iterable[Token],
        heuristic: bool = False,
        allow: Iterable[str] = (),
        model: Model | None = None,
    ) -> None:
        allow = frozenset(allow)
        self.tokens = tuple(token for token in tokens if token.text not in allow)
        self.model = model or Model((), {})
        self._arguments = (self.tokens, heuristic, sorted(allow), model)
        spellings = [token.text for token in self.tokens]
        _validate_spellings(spellings)
        self.spans_lines = "\n" in "".join([*self.model.stripped_directives, *spellings])
        root = trie.build_trie(self.tokens, heuristic, self.model.folds_case)
        self.automaton = automaton = Automaton(root, self.tokens, allow, self.model)
        self.prefilter = Prefilter(self.automaton)
        self._byte_search: ByteSearch | None = None
        self.has_anchor = self.prefilter.anchors.may_occur_in
        # The matches and partial matches at the start of a short text. Do not mutate the result.
        self.match_prefix = lru_cache(_SNIPPET_CACHE_SIZE)(lambda text: automaton.match_at(text, 0))

    def __reduce__(self) -> tuple[type[Matcher], tuple[object, ...]]:
        return Matcher, self._arguments

    def search(
        self, text: str, engine: Engine = None
    ) -> tuple[Sequence[Match], Sequence[PartialMatchAt]]:
        """Return all matches, by start and longest first, and the partial matches, by start.

        `engine` forces the prefilter's engine, which must not affect the result.
        """
        candidates = self.prefilter.find_candidates(text, 0, engine)
        return self.confirm_candidates(text, candidates) if candidates else ((), ())

    def find_matches(self, text: str) -> Sequence[Match]:
        """Return the matches of `search`. It is faster, since it may skip partial matches."""
        candidates = self.prefilter.find_match_candidates(text)
        return self.confirm_candidates(text, candidates)[0] if candidates else ()

    def search_each(
        self, texts: Sequence[str]
    ) -> Iterator[tuple[int, Sequence[Match], Sequence[PartialMatchAt]]]:
        """Search all `texts` in one pass. Yield the index and results of each that has any."""
        candidates = iter(self.prefilter.find_candidates(_SEPARATOR.join(texts), 0, None))
        if not (first := next(candidates, None)):
            return
        ends = list(accumulate([len(text) + 1 for text in texts]))
        for index, group in groupby(chain([first], candidates), lambda c: bisect_right(ends, c[0])):
            text = texts[index]
            stop = ends[index] - 1
            offset = stop - len(text)
            local_candidates = (
                (position - offset, snippet[: stop - position])
                for position, snippet in group
                if position < stop
            )
            matches, partial_matches = self.confirm_candidates(text, local_candidates)
            if matches or partial_matches:
                yield index, matches, partial_matches

    def get_byte_search(self) -> ByteSearch | None:
        """Return the search for UTF-8 bytes, or None without the `fast` extra."""
        if not self._byte_search and has_hyperscan():
            from .byte_search import ByteSearch

            self._byte_search = ByteSearch(
                self.automaton, self.prefilter, self._describe_arguments()
            )
        return self._byte_search

    def find_candidates_in_utf8(self, data: Buffer) -> list[int] | None:
        """Return sorted offsets into `data`, or None without the `fast` extra.

        Each line on which a match starts has at least one offset. Unless a database was loaded, the
        first call compiles one, which takes a fraction of a second.
        """
        search = self.get_byte_search()
        return search.find_candidates(data) if search else None

    def _describe_arguments(self) -> str:
        """Return all that the automaton is built from, as an ASCII string."""
        tokens, heuristic, allow, _ = self._arguments
        spellings = [(token.text, token.numbered) for token in tokens]
        return ascii((spellings, heuristic, allow, self.model._replace(tokens=(), reasons={})))

    def find_partial_matches(self, text: str, end: int) -> list[PartialMatchAt]:
        """Return the partial matches at the end of `text[:end]`, searching only a suffix."""
        suffix = self.get_search_suffix(text, end)
        return [
            (end - len(suffix) + position, partial_match)
            for position, partial_match in self.search(suffix)[1]
        ]

    def get_search_suffix(self, text: str, end: int) -> str:
        """Return a suffix of `text[:end]` that is long enough to contain any partial match."""
        suffix = text[max(0, end - MAX_MATCH_CHARACTERS) : end]
        if self._max_spaces is not None:
            words = suffix.rsplit(" ", self._max_spaces + 1)
            if len(words) > self._max_spaces + 1:
                return suffix[len(words[0]) + 1 :]
        return suffix

    @cached_property
    def _max_spaces(self) -> int | None:
        """The maximum number of spaces in a match, or None if a directive makes it unbounded."""
        if any(" " in directive for directive in self.automaton.stripped_directives):
            return None
        return max([1, *(token.text.count(" ") for token in self.tokens)])

    def confirm_candidates(
        self, text: str, candidates: Iterable[Candidate]
    ) -> tuple[Sequence[Match], list[PartialMatchAt]]:
        """The second half of `search`, for the result of `Prefilter.find_candidates`."""
        partial_matches: list[PartialMatchAt] = []
        return compact_matches(
            self._iter_matches(text, candidates, partial_matches), len(text)
        ), partial_matches

    def _iter_matches(
        self, text: str, candidates: Iterable[Candidate], partial_matches: list[PartialMatchAt]
    ) -> Iterator[Match]:
        """Yield the matches at `candidates`, and append partial ones to `partial_matches`."""
        match_prefix = self.match_prefix
        for position, snippet in candidates:
            matches, pending = match_prefix(snippet)
            if not pending or (position + len(snippet) == len(text) and snippet[0] != "\\"):
                for _, end, token, spelling, cause in matches:
                    yield _new_tuple(Match, (position, position + end, token, spelling, cause))
                for partial_match in pending:
                    partial_matches.append((position, partial_match))
            elif (start := self._find_match_start(text, position)) is not None:
                matches, pending = self.automaton.match_at(text, start)
                yield from matches
                for partial_match in pending:
                    partial_matches.append((start, partial_match))

    def _find_match_start(self, text: str, candidate: int) -> int | None:
        """Return the index to match from for `candidate`, or None to skip it.

        An escape starts at its first backslash. Excess ones are left in pairs, to keep JSON valid.
        """
        if text[candidate] != "\\" or "\\" in self.automaton.root.edges:
            return candidate
        if text.startswith("\\\\", candidate):  # only a run's last backslash counts
            return None
        start = candidate
        while start and text[start - 1] == "\\":
            start -= 1
        excess = max(0, candidate + 1 - start - _MAX_LEADING_BACKSLASHES)
        return start + excess + excess % 2


def _validate_spellings(spellings: Sequence[str]) -> None:
    if len(longest := max(spellings, key=len, default="")) > MAX_TOKEN_CHARACTERS:
        raise OptionError(
            f"token {longest[:40]!a}... is over {MAX_TOKEN_CHARACTERS} characters long"
        )
    for spelling in chain(
        filter(_STARTS_IN_ENTITY.match, spellings), filter(_STARTS_ENTITY.search, spellings)
    ):
        raise OptionError(
            f"token {spelling!a} is empty or can overlap an HTML entity, so escaping could "
            "spell it; give a longer spelling"
        )

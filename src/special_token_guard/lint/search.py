"""Find the tokens in all strings and keys of many rows, in one search."""

from bisect import bisect_right
from collections.abc import Container, Sequence

from ..chat.index import Index
from ..chat.markup.tags import is_exact_match, list_leftmost
from ..core.matching.matcher import Matcher
from ..core.results import Match


class TokenSearch:
    """Stores the tokens of each string that `search_rows` has been given."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._matches_by_text: dict[str, Sequence[Match]] = {}

    def search_rows(self, index: Index) -> Container[int]:
        """Search the rows of `index`, and return the indices of those that may have a token."""
        keys = set().union(*[item for item in index.containers if type(item) is dict])
        texts = [*index.texts, *keys]
        row_count = len(index.text_ends)
        token_rows = set()
        for text_index, matches, _ in self._matcher.search_each(texts):
            if selected := _select_matches(texts[text_index], matches):
                self._matches_by_text[str(texts[text_index])] = selected
                token_rows.add(bisect_right(index.text_ends, text_index))
        has_token_in_key = row_count in token_rows
        return range(row_count) if has_token_in_key else token_rows

    def get_matches(self, text: str) -> Sequence[Match]:
        return self._matches_by_text.get(str(text), ())  # a repeated key is a subclass of `str`


def _select_matches(text: str, matches: Sequence[Match]) -> list[Match]:
    """Return the disjoint `matches` that a tokenizer reads as tokens: whole and undisguised."""
    return list_leftmost(
        [m for m in matches if m.token.kind != "text-marker" and is_exact_match(text, m)]
    )

"""Rule out that a restored text is part of a markup tag, so that its turn needs no search.

`<a>` stands for a tag. Whatever surrounds it, `<b>` cannot share a character with that tag, while
`x<`, `a`, `>x` and `x<a>x` can. Most restored tokens are like `<b>`.
"""

import re
import unicodedata
from functools import lru_cache

from ...chat.markup import MARKUP_KINDS
from ...core.matching.matcher import Matcher

_NUMBER = re.compile(r"\{N\}|\d+")
_MAX_CHARACTERS = 64  # A longer text is rare, and is not worth caching.


class _TagSpellings:
    def __init__(self, matcher: Matcher) -> None:
        tags = {_fold_text(token.text) for token in matcher.tokens if token.kind in MARKUP_KINDS}
        self._joined = "\0".join(tags)
        self._tags = tuple(tags)
        self._prefixes = {tag[:end] for tag in tags for end in range(1, len(tag))}
        self._suffixes = {tag[start:] for tag in tags for start in range(1, len(tag))}
        self.may_overlap = lru_cache(maxsize=1024)(self._may_overlap)

    def _may_overlap(self, text: str) -> bool:
        text = _fold_text(text)
        splits = range(1, len(text))
        return (
            text in self._joined
            or any(map(text.__contains__, self._tags))
            or not self._prefixes.isdisjoint([text[index:] for index in splits])
            or not self._suffixes.isdisjoint([text[:index] for index in splits])
        )


_get_spellings = lru_cache(maxsize=32)(_TagSpellings)


def may_overlap_tag(matcher: Matcher, text: str) -> bool:
    """Return False only if no exact match of a markup tag can share a character with `text`."""
    return len(text) > _MAX_CHARACTERS or _get_spellings(matcher).may_overlap(text)


def _fold_text(text: str) -> str:
    """Map each exact spelling of a token to one: they differ in case, composition and numbers."""
    return unicodedata.normalize("NFD", _NUMBER.sub("0", text)).casefold()

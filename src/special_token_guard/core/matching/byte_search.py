"""Search UTF-8 bytes without decoding them, with the `fast` extra.

Hyperscan reports where a prefilter pattern ends. The automaton then reads a few bytes from each
anchor just before that, and the anchor is dropped if every thread fails within them:

    >\\u4e2d      Hyperscan cannot rule out the escape. The automaton does, at the seventh byte
    <|example|>  if that is a token: open after 8 bytes and a match within 16, so it is returned

Real text repeats itself, so the automaton's answer for those bytes is usually cached.
"""

import sys
import unicodedata
from collections.abc import Buffer, Callable
from functools import lru_cache
from math import inf

from .automaton import Automaton
from .hyperscan import ByteScanner, describe_engine
from .patterns import MAX_PATTERN_MATCH_BYTES
from .prefilter import Prefilter

_SNIPPET_LENGTHS = (8, 16, 64)  # in bytes; a shorter snippet is more often in the cache
_SNIPPET_CACHE_SIZE = 8192


class ByteSearch:
    """The byte search of one matcher, from `Matcher.get_byte_search`. It is thread-safe."""

    def __init__(self, automaton: Automaton, prefilter: Prefilter, description: str) -> None:
        """`description` must differ wherever the arguments of two matchers do."""
        self._automaton = automaton
        self._prefilter = prefilter
        self._description = description
        self._classify_snippet: Callable[[bytes], bool | None] = lru_cache(_SNIPPET_CACHE_SIZE)(
            self._match_snippet
        )

    @property
    def has_database(self) -> bool:
        """Whether the database has been compiled or loaded."""
        return self._prefilter.byte_scanner is not None

    def get_database_key(self) -> bytes:
        """Return everything that the database depends on, except this package's source code."""
        environment = sys.version, unicodedata.unidata_version, describe_engine()
        return f"{environment!a}{self._description}".encode()

    def compile_database(self) -> None:
        """Compile the database, unless there is one. Otherwise the first search does so."""
        self._prefilter.get_byte_scanner()

    def dump_database(self) -> bytes:
        """Return the database in serialized form. Compiles it if there is none yet."""
        return self._prefilter.get_byte_scanner().serialize()

    def load_database(self, data: bytes) -> None:
        """Use `data`, from `dump_database` under an equal key, in place of compiling.

        `data` decides what is clean, so it must come from a trusted source. Raises `ValueError` if
        Hyperscan refuses it.
        """
        self._prefilter.byte_scanner = ByteScanner.deserialize(data)

    def find_candidates(self, data: Buffer, max_count: float = inf) -> list[int] | None:
        """Return the sorted offsets in `data` at which a match is likely to start.

        Each match has an offset: that of its first byte, or if it starts with a JSON escape, of one
        of that escape's backslashes. A partial match at the end of `data` may have none. Returns
        None, early, if Hyperscan reports over `max_count` matches.
        """
        hits = self._prefilter.get_byte_scanner().scan_bytes(data, max_count)
        if not hits:
            return None if hits is None else []
        offsets = set()
        with memoryview(data) as view:
            for end, anchor in hits:
                if "\ud800" <= anchor <= "\udfff":  # any undecodable byte
                    offsets.add(end - 1)
                    continue
                encoded, first = anchor.encode(), max(0, end - MAX_PATTERN_MATCH_BYTES - 1)
                context = bytes(view[first : end + _SNIPPET_LENGTHS[-1]])
                index = context.find(encoded, 0, end - first)
                while index >= 0:
                    if self._may_start_match(context, index):
                        offsets.add(first + index)
                    index = context.find(encoded, index + 1, end - first)
        return sorted(offsets)

    def _may_start_match(self, context: bytes, index: int) -> bool:
        if self._automaton.allow and context.endswith(b"\\\\", 0, index + 1):
            return True  # whether the match is allowed depends on the backslashes before it
        for length in _SNIPPET_LENGTHS:
            if (has_match := self._classify_snippet(context[index : index + length])) is not None:
                return has_match
        return True

    def _match_snippet(self, snippet: bytes) -> bool | None:
        """Return whether a match starts `snippet`, or None if that depends on what follows it.

        The bytes of a truncated character are undecodable, and so padding: they end no thread.
        """
        text = snippet.decode(errors="surrogateescape")
        matches, partial_matches = self._automaton.match_at(text, 0)
        return True if matches else None if partial_matches else False

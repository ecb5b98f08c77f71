"""Scan and rewrite text that arrives in chunks, buffering only what is still undecided."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from . import entities
from .errors import require_text
from .matching.matcher import Matcher
from .results import Finding, Match, OutermostFilter, build_finding
from .rewrite import ExactEscapePass, Pass, get_passes

_SHORT_CHUNK_CHARACTERS = 64  # for a longer chunk, `has_anchor` is slower than a search


class _Window:
    """Buffers chunks, and finds the index before which no later chunk can change a match."""

    def __init__(self, matcher: Matcher, lookahead: int = 0) -> None:
        self._search = matcher.search
        self._lookahead = lookahead
        self._outermost = OutermostFilter()
        self._buffer = ""
        self._min_search_length = 0
        self.offset = 0  # of the buffer in the stream

    def search_chunk(self, chunk: str, last: bool) -> tuple[str, Sequence[Match], int]:
        """Return the buffer plus `chunk`, its matches, and `cut`: `text[cut:]` stays buffered."""
        text = self._buffer + chunk
        if len(text) < self._min_search_length and not last:
            self._buffer = text
            return text, (), 0
        matches, partial_matches = self._search(text)
        cut = len(text)
        if not last:
            if partial_matches:
                cut, _ = partial_matches[0]
            if matches:
                # Buffer a match until everything that overlaps it, and its lookahead, is known.
                decided_end = min(cut, len(text) - self._lookahead)
                cut = min(
                    cut, next((match.start for match in matches if match.end > decided_end), cut)
                )
        self._buffer = text[cut:]
        # Searching long padding again for each small chunk would be quadratic in its length.
        self._min_search_length = 3 * len(self._buffer) // 2 if len(self._buffer) > 64 else 0
        self.offset += cut
        return text, matches, cut

    def select_reportable(self, matches: Sequence[Match], cut: int) -> list[Match]:
        """Return the outermost `matches` before `cut`. Both come from the last `search_chunk`."""
        return list(
            self._outermost([match for match in matches if match.start < cut], self.offset - cut)
        )


class Scanner:
    """Finds control tokens in a stream of text. `Guard.scanner` creates one for each stream.

    Examples:
        >>> from special_token_guard import Guard
        >>> scanner = Guard().scanner()
        >>> scanner.feed("a </"), [finding.index for finding in scanner.feed("s>", last=True)]
        ([], [2])
    """

    def __init__(self, matcher: Matcher) -> None:
        self._window = _Window(matcher)

    @property
    def settled(self) -> int:
        """Every finding that starts before this index has been returned."""
        return self._window.offset

    def feed(self, chunk: str, last: bool = False) -> list[Finding]:
        """Return the findings that `chunk` completes, indexed from the start of the stream.

        Pass `last=True` with the final chunk, which may be empty.
        """
        offset = self._window.offset
        text, matches, cut = self._window.search_chunk(require_text(chunk), last)
        if not matches:
            return []
        return [
            build_finding(text, match, offset)
            for match in self._window.select_reportable(matches, cut)
        ]


class _EntityStream:
    """Applies `convert` to a stream, buffering an escape that a chunk truncates."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert
        self.buffer = ""

    def feed(self, chunk: str, last: bool = False) -> str:
        text = self.buffer + require_text(chunk)
        if "&" not in text:
            return text
        cut = len(text) if last else entities.find_partial_entity(text)
        self.buffer = text[cut:]
        return self._convert(text[:cut])


class Unescaper(_EntityStream):
    """`unescape` for a stream."""

    def __init__(self) -> None:
        super().__init__(entities.unescape)


class Rewriter:
    """Cleans a stream of text. `Guard.rewriter` creates one for each stream.

    The concatenated output equals that of `Guard.transform`, however the input is split. `replaced`
    is the number of findings so far.
    """

    def __init__(self, matcher: Matcher, mode: str) -> None:
        # A lookalike may span chunks, so a stream marks them in a stage of its own.
        self._marker = _EntityStream(entities.mark_lookalikes) if mode == "reversible" else None
        passes = (ExactEscapePass,) if self._marker else get_passes(mode)
        self._stages: list[tuple[_Window, Pass]] = [
            (_Window(matcher, rewrite_pass.lookahead), rewrite_pass()) for rewrite_pass in passes
        ]
        self._has_anchor = matcher.has_anchor
        self._is_idle = True  # nothing is buffered, so a chunk without an anchor needs no stage
        self._skipped = ""  # the last such chunk, unless the stages have run since
        self.replaced = 0

    def feed(self, chunk: str, last: bool = False) -> str:
        """Add `chunk`, and return the cleaned text that no later chunk can change.

        Pass `last=True` with the final chunk, which may be empty, to flush the buffer.
        """
        if (
            self._is_idle
            and type(chunk) is str
            and len(chunk) < _SHORT_CHUNK_CHARACTERS
            and not self._has_anchor(chunk)
            and not (self._marker and "&" in chunk)
        ):
            self._skipped = chunk or self._skipped
            return chunk
        chunk = self._marker.feed(chunk, last) if self._marker else require_text(chunk)
        is_idle = not (self._marker and self._marker.buffer)
        for window, rewrite_pass in self._stages:
            if self._skipped:
                rewrite_pass.skip_text(self._skipped)
            text, matches, cut = window.search_chunk(chunk, last)
            if matches and window is self._stages[0][0]:
                self.replaced += len(window.select_reportable(matches, cut))
            chunk = rewrite_pass.apply_to_chunk(text, matches, cut)
            is_idle = is_idle and cut == len(text) and rewrite_pass.is_idle
        self._is_idle, self._skipped = is_idle, ""
        return chunk

    def feed_all(self, chunks: Iterable[str]) -> Iterator[str]:
        """Feed all `chunks` and end the stream. Yield each non-empty output."""
        yield from filter(None, map(self.feed, chunks))
        if rest := self.feed("", last=True):
            yield rest

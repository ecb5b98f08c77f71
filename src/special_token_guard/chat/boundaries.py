"""Step 4 of the traversal: find tokens that form only across a string boundary.

`completions.py` finds the strings that could complete a *partial suffix*, the partial match at the
end of another string. This module decides whether a template could print the two together. It
could, if they are

- in one message, in any order: templates reorder fields, and trim and drop parts;
- in two messages with no text between them that is always printed, in order: templates and servers
  merge turns;
- one of them a system prompt, a tool or a variable, which templates relocate.

A string that lies wholly inside a token is a *link*. Running text can be a link anywhere. Keys and
list items are adjacent only when printed in a loop, so they link only to later ones of that loop:

    ["<|", "im_start", "|>"]   a token       ["<", ">", "s"]   none, as `>` comes before `s`

One segment of each chain is the *escape target*: the first in the chain's latest message. So later
messages never change how a message is cleaned, and prompt caches stay valid.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ..core.errors import ChatError
from ..core.matching.automaton import PartialMatch, find_most_severe_token
from ..core.results import Match
from ..core.tokens.types import Token
from . import brackets
from .completions import BudgetExceededError, CompletionFinder
from .paths import StringLocation, format_pointer
from .rules import printing
from .search import PartialSuffix

# In arbitrarily split HTML, `<s` and `>` occur in different strings by accident. So a token as
# short as `</s>` counts only where adjacency is *likely*, and a longer one where it is possible.
_MAX_ACCIDENTAL_CHARACTERS = 4


class Segment(NamedTuple):
    """A string, or a range of one between preserved markup, which templates may remove."""

    location_index: int  # in `ClassifiedRow.locations`
    location: StringLocation
    start: int
    text: str
    suffixes: Sequence[PartialSuffix]
    is_exempt: bool  # excluded by the caller's `Selector`

    @property
    def message_number(self) -> int:
        return self.location.node.message_number

    @property
    def is_label(self) -> bool:
        return printing.is_label(self.location, self.text)

    @property
    def is_editable(self) -> bool:
        return not (self.is_exempt or self.is_label)


class _EscapeTarget(NamedTuple):
    """The range to escape, as indices into the whole string of `segment`."""

    segment: Segment
    start: int
    end: int

    @classmethod
    def from_suffix(cls, segment: Segment, suffix: PartialSuffix) -> _EscapeTarget:
        segment_end = segment.start + len(segment.text)
        return cls(segment, segment_end - suffix.start, segment_end - suffix.end)

    @classmethod
    def from_prefix(cls, segment: Segment, start: int) -> _EscapeTarget:
        length = brackets.align_prefix_length(segment.text[start : start + 512])
        return cls(segment, segment.start + start, segment.start + start + length)

    def build_match(self, token: Token, spelling: str) -> tuple[int, Match]:
        return self.segment.location_index, Match(self.start, self.end, token, spelling, "seam")


class _Chain(NamedTuple):
    """Segments whose concatenation spells the start of a token."""

    partial: PartialMatch
    last: Segment
    is_linked: bool  # it extends beyond the segment with the partial suffix
    is_likely: bool
    target: _EscapeTarget | None


def find_boundary_matches(
    finder: CompletionFinder, segments: Sequence[Segment]
) -> Iterator[tuple[int, Match]]:
    """Yield a location index and a match to escape for each token that `segments` could form."""
    search = _BoundarySearch(finder, segments)
    for segment in segments:
        for suffix in segment.suffixes:
            try:
                yield from search.iter_matches(segment, suffix)
            except BudgetExceededError:
                yield build_fallback_match(segment, suffix)


def build_fallback_match(segment: Segment, suffix: PartialSuffix) -> tuple[int, Match]:
    """Return the location index and match that escape `suffix` when the step budget is spent.

    Raises `ChatError` if `segment` is exempt, since it cannot be escaped.
    """
    if segment.is_exempt:
        raise ChatError(
            "too many strings might complete the token that this one begins",
            format_pointer(segment.location.path),
        )
    node, spelling, _, _ = suffix.partial
    return _EscapeTarget.from_suffix(segment, suffix).build_match(
        find_most_severe_token(node), spelling
    )


class _BoundarySearch:
    def __init__(self, finder: CompletionFinder, segments: Sequence[Segment]) -> None:
        self._by_text: dict[str, list[Segment]] = defaultdict(list)
        with_text, always_printed = set(), set()
        for segment in segments:
            self._by_text[segment.text].append(segment)
            if printing.is_message_text(segment.location, segment.text):
                with_text.add(segment.message_number)
                if printing.is_always_printed(segment.location, segment.text):
                    always_printed.add(segment.message_number)
        # Cumulative counts by message number: messages with text, and those always printed.
        messages = range(max((segment.message_number for segment in segments), default=0) + 1)
        self._text_counts = list(accumulate(message in with_text for message in messages))
        self._printed_counts = list(accumulate(message in always_printed for message in messages))
        self._finder = finder

    def iter_matches(self, segment: Segment, suffix: PartialSuffix) -> Iterator[tuple[int, Match]]:
        """Yield the escape target's match for each token that starts with `suffix`."""
        if not self._finder.may_complete(suffix.partial):
            return
        suffix_target = _EscapeTarget.from_suffix(segment, suffix) if segment.is_editable else None
        chains = [_Chain(suffix.partial, segment, False, True, suffix_target)]
        seen = set()
        for chain in chains:
            # Strings that are printed back to back are not printed between brackets.
            closers = printing.get_closers(segment.location) if chain is chains[0] else ()
            for longer_chain, completed in self._extend_chain(chain, segment, closers):
                partial, last, _, is_likely, target = longer_chain
                if not completed:
                    target_id = target and id(target.segment)
                    state = self._finder.get_state(partial), id(last), is_likely, target_id
                    # In a loop, order prunes more than `is_completable` does, at less cost.
                    if state not in seen and (
                        printing.is_in_loop(last.location) or self._finder.is_completable(partial)
                    ):
                        seen.add(state)
                        chains.append(longer_chain)
                elif target and (is_likely or len(completed.spelling) > _MAX_ACCIDENTAL_CHARACTERS):
                    yield target.build_match(completed.token, completed.spelling)
                    if target is suffix_target:  # this breaks every chain from `suffix`
                        return

    def _extend_chain(
        self, chain: _Chain, first: Segment, closers: tuple[str, ...]
    ) -> Iterator[tuple[_Chain, Match | None]]:
        """Yield each extension of `chain` by one segment, and the token it completes, if any."""
        partial, last = chain.partial, chain.last
        for continuation in self._finder.continue_with_template(partial, closers):
            if continuation.completed:
                yield chain, continuation.completed
            yield from (
                (chain._replace(partial=extended), None) for extended in continuation.extended
            )
        for continuation in self._finder.continue_with_strings(partial):
            for segment in self._by_text.get(continuation.text, ()):
                self._finder.spend_steps(2)
                if (
                    segment is first
                    or (is_likely := self._estimate_adjacency(chain, segment)) is None
                ):
                    continue
                self._finder.spend_steps(4)
                is_likely &= chain.is_likely
                target = chain.target
                is_later = not target or segment.message_number > target.segment.message_number
                if is_later and segment.is_editable:
                    target = _EscapeTarget.from_prefix(segment, continuation.start)
                if continuation.completed and (
                    not segment.is_label or _is_same_loop(last.location, segment.location)
                ):
                    yield _Chain(partial, segment, True, is_likely, target), continuation.completed
                if continuation.extended and _may_link(last, segment):
                    is_likely &= printing.is_likely_link(segment.location)
                    for extended in continuation.extended:
                        yield _Chain(extended, segment, True, is_likely, target), None
                    if printing.is_in_loop(last.location) and printing.is_in_loop(segment.location):
                        break  # all that could follow a later copy can follow this one

    def _estimate_adjacency(self, chain: _Chain, segment: Segment) -> bool | None:
        """Whether `segment` is likely to be printed after `chain`, or None if it cannot be."""
        last = chain.last
        if printing.is_in_loop(last.location) and (chain.is_linked or last.is_label):
            return True if _is_later_in_loop(last, segment) else None
        one, other = last.message_number, segment.message_number
        if one == other:
            return None if last.is_label and not chain.is_linked else True
        if not last.location.context.is_text and (chain.is_linked or last.is_label):
            return None
        if one < other and self._text_counts[one] == self._text_counts[other - 1]:
            return last.location.context.is_text and segment.location.context.is_text
        if printing.is_relocated(last.location) and printing.is_relocated(segment.location):
            return one < other or not other
        if printing.is_relocated(last.location) or printing.is_relocated(segment.location):
            return False
        may_be_adjacent = (
            one < other and self._printed_counts[one] == self._printed_counts[other - 1]
        )
        return False if may_be_adjacent else None


def _is_same_loop(one: StringLocation, other: StringLocation) -> bool:
    return one.slot == other.slot and _find_loop_node(one) is _find_loop_node(other)


def _is_later_in_loop(last: Segment, segment: Segment) -> bool:
    return segment.location_index > last.location_index and _is_same_loop(
        last.location, segment.location
    )


def _find_loop_node(location: StringLocation) -> object:
    """Return the container that a template's loop iterates. Nested lists count as one."""
    node, key = location.node, location.key
    while isinstance(key, int) and isinstance(node.key, int) and node.parent:
        node, key = node.parent, node.key
    return node


def _may_link(last: Segment, segment: Segment) -> bool:
    if segment.location.context.is_text:
        return True
    if printing.is_in_loop(last.location):
        return _is_later_in_loop(last, segment)
    return last.message_number == segment.message_number

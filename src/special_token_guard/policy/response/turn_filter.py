"""Withhold the restored tags that the next request would take for the model's own markup.

    the model writes                     the client gets
    It uses &lt;tag&gt; for calls.       It uses <tag> for calls.     quoted, so escaped on replay
    &lt;tag&gt;{...}&lt;/tag&gt;         &lt;tag&gt;{...}&lt;/tag&gt;  this could pass for a call

`chat/markup/history.py` has the rule. The filter searches the text as the client would get it, so
it sees the same tags as the next request does: the model's own too, and one that two escapes spell
together. Each character is searched about once, and only if a restored escape that may be part of
a tag follows it.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...chat import markup
from ...chat.markup.quotations import LOOKAHEAD, Position, QuotationTracker
from ...chat.markup.tags import list_leftmost, parse_tag
from ...core.entities import Replacement, splice
from ...core.matching.matcher import Matcher
from ..request.escapes import Escapes
from .tag_overlap import may_overlap_tag


class Segment(NamedTuple):
    """Text of the model's own, or one restored escape."""

    text: str
    fallback: str = ""  # for a restored escape: the output if it is withheld
    is_taught: bool = False  # its spelling shows that an earlier request taught it


class _RestoredSpan(NamedTuple):
    start: int
    end: int
    segment: Segment


class _Span(NamedTuple):
    start: int
    end: int
    spelling: str


class TurnFilter:
    """Joins the segments of one text. With `withholds_all`, no token at all is restored."""

    def __init__(self, matcher: Matcher, escapes: Escapes, withholds_all: bool) -> None:
        self._matcher = matcher
        self._taught_tags = escapes.taught_tags
        self._withholds_all = withholds_all
        # The text that has not been searched to its end, of which a prefix has been output.
        self._pending: list[str] = []
        self._length = self._output_length = 0
        self._restored: deque[_RestoredSpan] = deque()  # in the part that has not
        self._since_last_tag: list[str] = []
        self._withheld_openers: set[str] = set()
        self._trackers = [QuotationTracker()]
        if prefill := escapes.prefill:
            self._pending, self._length = [prefill], len(prefill)
            self._output_length = self._length
            self._process_pending(last=False)
            self._trackers[0].feed_text("".join(self._since_last_tag))
            self._since_last_tag.clear()
            self._trackers.append(QuotationTracker())  # A client may prepend its prefill, or not.

    def feed(self, segments: Sequence[Segment], last: bool) -> str:
        for segment in segments:
            start, self._length = self._length, self._length + len(segment.text)
            self._pending.append(segment.text)
            if segment.fallback and (
                self._withholds_all or may_overlap_tag(self._matcher, segment.text)
            ):
                self._restored.append(_RestoredSpan(start, self._length, segment))
        if self._restored:
            return self._process_pending(last)
        self._output_length = self._length
        return "".join([segment.text for segment in segments])

    def _process_pending(self, last: bool) -> str:
        text = "".join(self._pending)
        spans, limit = self._find_spans(text, last)
        withheld: list[Replacement] = []
        position = 0
        for span in spans:
            if span.start >= limit:
                break
            self._since_last_tag.append(text[position : span.start])
            restored = self._pop_restored(span.start, span.end)
            position = span.end
            if self._should_withhold(
                span.spelling, text[position : position + LOOKAHEAD], restored
            ):
                fallbacks = [(start, end, segment.fallback) for start, end, segment in restored]
                withheld += fallbacks
                position = max(position, restored[-1].end)
                self._since_last_tag.append(_splice_range(text, span.start, position, fallbacks))
        self._since_last_tag.append(text[position:limit])
        self._pop_restored(limit, limit)
        output_end = self._restored[0].start if self._restored else len(text)
        output = _splice_range(text, self._output_length, output_end, withheld)
        self._pending, self._length = [text[limit:]], len(text) - limit
        self._output_length = output_end - limit
        self._restored = deque(
            _RestoredSpan(start - limit, end - limit, segment)
            for start, end, segment in self._restored
        )
        return output

    def _find_spans(self, text: str, last: bool) -> tuple[list[_Span], int]:
        """Return the tags of `text`, and the index from which later text could change them."""
        matches, partial_matches = self._matcher.search(text)
        partial_starts = [start for start, _ in partial_matches]
        if self._withholds_all:
            ranges = spans = [
                _Span(cluster[0].start, max(match.end for match in cluster), "")
                for cluster in markup.group_overlapping(matches)
            ]
            if last and partial_starts:  # The next message could complete it unchecked.
                spans = sorted([*spans, _Span(partial_starts[0], len(text), "")])
        else:
            leftmost = list_leftmost(matches)
            ranges = [_Span(match.start, match.end, match.spelling) for match in leftmost]
            spans = [_Span(t.start, t.end, t.spelling) for t in markup.list_tags(text, leftmost)]
            partial_starts = [start for start in partial_starts if not _is_inside(start, ranges)]
        if last:
            return spans, len(text)
        undecided_starts = (span.start for span in spans if span.end + LOOKAHEAD > len(text))
        limit = min([len(text), *partial_starts, *undecided_starts])
        for start, end in sorted((span[:2] for span in (*ranges, *self._restored)), reverse=True):
            limit = start if start < limit < end else limit
        return spans, limit

    def _pop_restored(self, start: int, end: int) -> list[_RestoredSpan]:
        """Remove the restored spans before `end`, and return those that end after `start`."""
        overlapping = []
        while self._restored and self._restored[0].start < end:
            if (span := self._restored.popleft()).end > start:
                overlapping.append(span)
        return overlapping

    def _should_withhold(
        self, spelling: str, following: str, restored: list[_RestoredSpan]
    ) -> bool:
        """Decide on the next tag, which contains `restored`, and advance the trackers."""
        if self._withholds_all:
            return bool(restored)
        before = "".join(self._since_last_tag)
        self._since_last_tag.clear()
        for tracker in self._trackers:
            tracker.feed_text(before)
        name, is_closer = parse_tag(spelling)
        if not (name in self._taught_tags or all(span.segment.is_taught for span in restored)):
            positions = {tracker.classify_tag(spelling, following) for tracker in self._trackers}
            closes_withheld = is_closer and name in self._withheld_openers
            if Position.TOP_LEVEL in positions or (
                closes_withheld and Position.SENTENCE in positions
            ):
                (self._withheld_openers.discard if is_closer else self._withheld_openers.add)(name)
                return True
        for tracker in self._trackers:
            tracker.feed_tag(spelling, following)
        return False


def _is_inside(index: int, ranges: list[_Span]) -> bool:
    preceding = bisect_left(ranges, (index,)) - 1
    return preceding >= 0 and index < ranges[preceding].end


def _splice_range(text: str, start: int, end: int, replacements: list[Replacement]) -> str:
    start = min(start, replacements[0][0]) if replacements else start
    return splice(
        text[start:end], [(low - start, high - start, new) for low, high, new in replacements]
    )

"""Finds the tokens of an HTML or XML file: those in its stored text, then those a parser adds."""

import html
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from ....core.results import Finding
from ....guard import Guard
from ...config import Job, OutputEncoding
from ...input.reader import Input
from ...results import BlockResult, Extent, Findings, Occurrence
from ..text import EXCERPT_CHARACTERS, TextBlock, batch_occurrences, get_excerpt
from .segments import (
    SCRIPTS,
    TAGS,
    TEXT,
    Segment,
    advance_position,
    is_well_formed,
    iter_lenient_segments,
    iter_xml_segments,
)

_ATTRIBUTE_PART = "decoded attribute"
# The streams that a loader joins. Beautiful Soup omits scripts from the text, and lxml does not.
_PARTS_BY_VIEW = {
    (TEXT,): "decoded text",
    (TEXT, SCRIPTS): "decoded text",
    (TAGS,): _ATTRIBUTE_PART,
}
_MAX_TAG_LINES = 50
_BOUNDARY = "\x01"
# A tag that is no part of a decoded token, even in CDATA or an element whose content is raw text.
# Removing it matters because some tokens start with `>`.
_PLAIN_TAG = re.compile(
    r"<[A-Za-z/!?][^<>&\[\]]*+>(?=\s|<(?!/(?i:title|textarea|xmp|iframe|noembed|noframes)))"
)
_MAX_UNSPLIT_CHARACTERS = 1 << 22  # of text without markup, which the prefilter would buffer


def scan_markup(job: Job, file: Input) -> Iterator[BlockResult]:
    file.rewind_chunks()
    if not may_have_token(job.guard, file.iter_text()):
        return
    stored_positions: set[object] = set()
    stored_counts: Counter[tuple[int | None, str]] = Counter()
    file.rewind_chunks()
    for result in scan_stored_text(job, file):
        if isinstance(result, Findings):
            stored_counts.update((item.line, item.finding.token) for item in result.occurrences)
            stored_positions.update(map(_get_position, result.occurrences))
        yield result

    def is_new(occurrence: Occurrence) -> bool:
        if occurrence.part != _ATTRIBUTE_PART:
            if is_stored := _get_position(occurrence) in stored_positions:
                stored_counts[occurrence.line, occurrence.finding.token] -= 1
            return not is_stored
        # Expat gives an attribute the position of its tag.
        for offset in range(_MAX_TAG_LINES):
            if (
                stored_counts[key := ((occurrence.line or 0) + offset, occurrence.finding.token)]
                > 0
            ):
                stored_counts[key] -= 1
                return False
        return True

    yield from batch_occurrences(filter(is_new, iter_decoded_occurrences(job.guard, file)))


def _get_position(occurrence: Occurrence) -> object:
    return occurrence.line, occurrence.column, occurrence.finding.token


def scan_stored_text(job: Job, file: Input) -> Iterator[BlockResult]:
    """Scans `file` as plain text, without advancing the caller's line and character offsets."""
    for result in TextBlock(file.iter_text()).iter_results(job, OutputEncoding()):
        yield Extent() if isinstance(result, Extent) else result


def may_have_token(guard: Guard, chunks: Iterable[str]) -> bool:
    """Whether the stored or the decoded text may have a token. It is much cheaper than parsing.

    Cut the text wherever markup could start, and decode the references. Every decoded token is then
    either whole in one piece, or starts as a partial match at the end of one.
    """
    stored_scanner = guard.scanner()
    remainder = ""
    for chunk in chain(chunks, [None]):
        if stored_scanner.feed(chunk or "", last=chunk is None):
            return True
        text = remainder + (" " if chunk is None else chunk)
        if len(remainder) > _MAX_UNSPLIT_CHARACTERS or "<!ENTITY" in text:
            return True
        text = _PLAIN_TAG.sub(_BOUNDARY, text)
        cut = len(text) if chunk is None else max(0, text.rfind("<"), text.rfind(_BOUNDARY))
        text, remainder = text[:cut], text[cut:]
        text = text.replace("]]>", _BOUNDARY + "]]> ").replace("<", _BOUNDARY + "<")
        if "&" in text:  # an XML parser drops an entity that is not declared
            text = html.unescape(text).replace("&", _BOUNDARY + "&")
        if next(guard.matcher.search_each(list(set(text.split(_BOUNDARY)))), None):
            return True
    return False


def iter_decoded_occurrences(guard: Guard, file: Input) -> Iterator[Occurrence]:
    """Yields the tokens in the text and attribute values that a parser returns for `file`."""
    file.rewind_chunks()
    is_xml = file.format.kind == "xml"
    uses_expat = is_xml and is_well_formed(file.iter_text())
    file.rewind_chunks()
    chunks = file.iter_text()
    views = [view for view in _PARTS_BY_VIEW if not (is_xml and SCRIPTS in view)]
    scanners = {view: _StreamScanner(guard, _PARTS_BY_VIEW[view]) for view in views}
    batches = iter_xml_segments(chunks) if uses_expat else iter_lenient_segments(chunks, is_xml)
    views_by_position: dict[object, tuple[int, ...]] = {}
    for batch in chain(batches, [None]):
        for view, scanner in scanners.items():
            segments = [segment for segment in batch or () if segment.stream in view]
            for item in scanner.feed(segments, is_last=batch is None):
                position = item.line, item.column, item.finding.spelling
                if is_xml or views_by_position.setdefault(position, view) == view:
                    yield item


class _StreamScanner:
    """Searches the segments of one stream as one text, and keeps only the undecided ones."""

    def __init__(self, guard: Guard, part: str) -> None:
        self._part = part
        self._scanner = guard.scanner()
        self._segments: list[Segment] = []
        self._base = 0  # the index in the stream of the first kept segment
        self._pending: list[Finding] = []  # waiting for the text of their excerpts

    def feed(self, segments: list[Segment], is_last: bool) -> Iterator[Occurrence]:
        self._segments += segments
        new_text = "".join([segment.text for segment in segments])
        findings = self._pending + self._scanner.feed(new_text, is_last)
        texts = [segment.text for segment in self._segments]
        starts = list(accumulate(map(len, texts), initial=self._base))
        limit = starts[-1] - (0 if is_last else EXCERPT_CHARACTERS)
        self._pending = [finding for finding in findings if finding.index + finding.length > limit]
        text = "".join(texts) if findings else ""
        cursor = _Cursor(self._segments, starts)
        for finding in findings:
            if finding.index + finding.length <= limit:
                start = finding.index - self._base
                excerpt = get_excerpt(text, start, start + finding.length)
                line, column = cursor.locate_index(finding.index)
                yield Occurrence(finding, *excerpt, line, column, line, column + 1, part=self._part)
        needed = min([self._scanner.settled, *(finding.index for finding in self._pending)])
        first_kept = max(0, bisect_right(starts, needed - EXCERPT_CHARACTERS) - 1)
        del self._segments[:first_kept]
        self._base = starts[first_kept]


class _Cursor:
    """Maps increasing indices of a stream to lines and columns, in linear time."""

    def __init__(self, segments: list[Segment], starts: list[int]) -> None:
        self._segments = segments
        self._starts = starts
        self._index = -1
        self._position = 0, 0

    def locate_index(self, index: int) -> tuple[int, int]:
        number = bisect_right(self._starts, index) - 1
        segment, start = self._segments[number], self._starts[number]
        if self._index < start:
            self._index, self._position = start, (segment.line, segment.column)
        if segment.stored_length is None:
            skipped = segment.text[self._index - start : index - start]
            self._index, self._position = index, advance_position(*self._position, skipped)
        return self._position

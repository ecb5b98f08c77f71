"""Repairs HTML and XML so that the text a parser returns is what the mode makes of plain text.

The guard rewrites the decoded text, and each replacement is encoded for its position. So `escape`
stores a bracket as `&amp;lt;` in an element or an attribute, and as `&lt;` in a comment, a script
or CDATA, where no parser decodes it. Tags and all other bytes are kept.
"""

import html
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from ....core.entities import Replacement, splice
from ....core.results import count_findings
from ....core.rewrite import get_passes
from ...checks.structure import count_text_structure
from ...config import Job, OutputEncoding
from ...input.reader import Input
from ...results import BlockResult, EditRecord, EditRecords, FileError, RewriteStats
from .segments import (
    SCRIPTS,
    TAGS,
    TEXT,
    Segment,
    is_well_formed,
    iter_lenient_segments,
    list_html_tags,
)


def repair_markup(job: Job, file: Input, encoding: OutputEncoding) -> Iterator[BlockResult]:
    """Yields the rewritten `file`. The caller checks that no token is left in it."""
    original = text = "".join(file.iter_text())
    is_xml = file.format.kind == "xml"
    stats = RewriteStats()
    for number, pass_class in enumerate(get_passes(job.mode or "")):
        segments = [s for batch in iter_lenient_segments([text], is_xml, True) for s in batch]
        replacements: list[Replacement] = []
        for stream in TEXT, TAGS, SCRIPTS:
            stream_segments = [segment for segment in segments if segment.stream == stream]
            decoded = "".join([segment.text for segment in stream_segments])
            matches, _ = job.guard.matcher.search(decoded)
            if not number:
                stats.replaced += count_findings(matches)
            if not number and stream == TEXT and job.checks_markup:
                count_text_structure(decoded, matches, True, stats)
            edits = pass_class().list_replacements(decoded, matches)
            replacements += _map_replacements(stream_segments, edits, encoding.codec)
        replacements.sort()
        if job.rewrite_options.lists_edits and replacements:
            yield EditRecords(list(_iter_edit_records(job, text, replacements)))
        text = splice(text, replacements)
    if is_xml and is_well_formed([original]) and not is_well_formed([text]):
        raise FileError("would not be well-formed XML after the repair; edit it, or --exclude it")
    if not is_xml and list_html_tags(original) != list_html_tags(text):
        raise FileError(
            "would have other HTML tags or attributes after the repair; edit it, or use escape"
        )
    stats.changed = int(text != original)
    yield from (encoding.encode_block(text), stats)


def _map_replacements(
    segments: list[Segment], edits: list[Replacement], codec: str
) -> Iterator[Replacement]:
    """Maps `edits` of the decoded text of `segments` to replacements in the stored text.

    The new text goes where an edit starts. Any later segments lose their part of it.
    """
    starts = list(accumulate((len(segment.text) for segment in segments), initial=0))
    for start, end, new_text in edits:
        number = bisect_right(starts, start) - 1
        while number < len(segments) and starts[number] < end:
            segment = segments[number]
            first, last = (
                max(0, start - starts[number]),
                min(len(segment.text), end - starts[number]),
            )
            number += 1
            if segment.is_separator:
                continue
            if segment.stored_length is not None:  # a reference is replaced whole
                new_text = segment.text[:first] + new_text + segment.text[last:]
                first, last = 0, segment.stored_length
            stored = _encode_references(new_text, codec) if segment.is_escapable else new_text
            yield segment.offset + first, segment.offset + last, stored
            new_text = ""


def _encode_references(text: str, codec: str) -> str:
    """Returns `text` with a reference for each character that is markup or is not in `codec`."""
    text = html.escape(text)
    return (
        text if codec.startswith("utf") else text.encode(codec, "xmlcharrefreplace").decode(codec)
    )


def _iter_edit_records(
    job: Job, text: str, replacements: list[Replacement]
) -> Iterator[EditRecord]:
    """Yields a record for each run of lines of `text` that `replacements` change."""
    line, counted_end, index = 1, 0, 0
    while index < len(replacements):
        start = end = text.rfind("\n", 0, replacements[index][0]) + 1
        group: list[Replacement] = []
        while index < len(replacements) and (not group or replacements[index][0] < end):
            first, last, new_text = replacements[index]
            group.append((first - start, last - start, new_text))
            if last >= end:
                end = text.find("\n", last) + 1 or len(text)
            index += 1
        line += text.count("\n", counted_end, start)
        counted_end = start
        old = text[start:end]
        tokens = [finding.spelling for finding in job.guard.scan(html.unescape(old)).findings]
        yield EditRecord(old, splice(old, group), tokens, line)

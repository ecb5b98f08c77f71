"""Scanning and rewriting plain text as a stream, in bounded memory however long its lines are."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import batched, chain
from typing import Any, NamedTuple

from ...core.results import Finding
from ...core.streams import Unescaper
from ..config import Job, OutputEncoding, get_error_handler
from ..input.reader import BOM
from ..results import (
    BlockResult,
    EditRecords,
    Extent,
    Findings,
    Occurrence,
    OutputChunk,
    RewriteStats,
)

EXCERPT_CHARACTERS = 40  # on each side of a token; baseline fingerprints depend on it
_BATCH_OCCURRENCES = 2000  # in one `Findings`


class LineTracker:
    """Tracks the line and column in a text that is read forwards. Only LF ends a line."""

    def __init__(self, text: str | bytes, column: int, line: int = 1) -> None:
        self.text: Any = text
        self.line = line
        self._end = "\n" if isinstance(text, str) else b"\n"
        self.start = -column  # of the current line; below 0 if it began before `text`
        self._cursor = 0

    def locate_span(self, start: int, end: int) -> tuple[int, int, int, int]:
        """Returns the line, column, end line and end column. `start` must never decrease."""
        self.advance_to(start)
        line = end_line = self.line
        end_start = self.start
        if (last := self.text.rfind(self._end, start, end)) >= 0:
            end_line += self.text.count(self._end, start, end)
            end_start = last + 1
        return line, max(1, start - self.start + 1), end_line, end - end_start + 1

    def advance_to(self, position: int) -> None:
        if (last := self.text.rfind(self._end, self._cursor, position)) >= 0:
            self.line += self.text.count(self._end, self._cursor, last) + 1
            self.start = last + 1
        self._cursor = max(self._cursor, position)

    def discard_prefix(self, count: int) -> None:
        self.advance_to(count)
        self.text = self.text[count:]
        self.start -= count
        self._cursor -= count


def get_excerpt(text: str, start: int, end: int, floor: int = 0) -> tuple[str, str]:
    before = text[max(0, floor, start - EXCERPT_CHARACTERS) : start].rpartition("\n")[2]
    after = text[end : end + EXCERPT_CHARACTERS].partition("\n")[0]
    return before, after.removesuffix("\r")


def batch_occurrences(occurrences: Iterable[Occurrence]) -> Iterator[Findings]:
    return (
        Findings(list(batch)) for batch in batched(occurrences, _BATCH_OCCURRENCES, strict=False)
    )


def _locate_findings(
    findings: Iterable[Finding], lines: LineTracker, base: int = 0
) -> Iterator[Occurrence]:
    """Yields an occurrence for each finding. `base` is the index at which `lines.text` starts."""
    for finding in findings:
        start = finding.index - base
        end = start + finding.length
        span = lines.locate_span(start, end)
        yield Occurrence(finding, *get_excerpt(lines.text, start, end, lines.start), *span)


def scan_small_text(job: Job, text: str, path: str) -> list[Occurrence]:
    """Scans `text` in one call, which is faster than streaming for a small file."""
    report = job.guard.scan(text)
    occurrences = (
        ()
        if report.clean
        else _locate_findings(report.findings, LineTracker(text, -text.startswith(BOM)))
    )
    return [occurrence._replace(path=path) for occurrence in occurrences]


class TextBlock(NamedTuple):
    """A stream of text. `column` is its offset in its first line, or None at a file's start."""

    chunks: Iterable[str]
    column: int | None = None
    weight: int = 0

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterable[BlockResult]:
        return self._rewrite_chunks(job, job.mode, encoding) if job.mode else self._scan_chunks(job)

    def _scan_chunks(self, job: Job) -> Iterator[BlockResult]:
        scanner = job.guard.scanner()
        lines = LineTracker("", self.column or 0)
        at_start = self.column is None
        base = 0
        pending: list[Finding] = []
        for chunk in self.chunks:
            if at_start and chunk:
                at_start = False
                lines.start = chunk.startswith(BOM)
            lines.text += chunk
            pending += scanner.feed(chunk)
            # A finding waits for its excerpt, so that reports do not depend on chunks.
            excerpt_limit = base + max(len(lines.text) - EXCERPT_CHARACTERS, lines.text.rfind("\n"))
            incomplete = (n for n, f in enumerate(pending) if f.index + f.length > excerpt_limit)
            ready_count = next(incomplete, len(pending))
            # An empty `Extent` lets the caller report progress.
            yield from (
                batch_occurrences(_locate_findings(pending[:ready_count], lines, base))
                if ready_count
                else [Extent()]
            )
            del pending[:ready_count]
            discard_count = max(
                0, (pending[0].index if pending else scanner.settled) - EXCERPT_CHARACTERS - base
            )
            lines.discard_prefix(discard_count)
            base += discard_count
        yield from batch_occurrences(
            _locate_findings(pending + scanner.feed("", last=True), lines, base)
        )
        lines.advance_to(len(lines.text))
        yield Extent(lines.line - 1, 0, base + len(lines.text))

    def _rewrite_chunks(
        self, job: Job, mode: str, encoding: OutputEncoding
    ) -> Iterator[BlockResult]:
        # Results about a chunk precede its output, so that a check can still refuse the file.
        pending: list[BlockResult] = []
        chunks = self._iter_examined_chunks(job, mode, pending)
        if mode == "scrub" and encoding.codec != "utf-8":
            # Removal can join a stray byte to what follows it. The core sees that only in UTF-8.
            chunks = job.guard.rewriter("escape").feed_all(read_back(chunks, encoding.codec))
        encode_chunk = encoding.make_encoder()
        for chunk in chunks:
            yield from pending
            pending.clear()
            if chunk:
                data = encode_chunk(chunk, False)
                yield OutputChunk(data, has_open_line=not chunk.endswith("\n"))
        yield from (*pending, OutputChunk(encode_chunk("", True)))

    def _iter_examined_chunks(
        self, job: Job, mode: str, pending: list[BlockResult]
    ) -> Iterator[str]:
        """Yields the rewritten chunks, and appends their stats and edit records to `pending`."""
        stream = Unescaper() if mode == "unescape" else job.guard.rewriter(mode)
        lister = None
        if job.rewrite_options.lists_edits:
            from .text_edits import TextEditLister

            lister = TextEditLister(job)
        replaced_count = length_change = 0
        previous = ""  # the end of the previous chunk
        for chunk in chain(self.chunks, [None]):
            text = chunk or ""
            rewritten = stream.feed(text, last=chunk is None)
            length_change += len(rewritten) - len(text)
            if lister and (records := list(lister.feed(text, chunk is None))):
                pending.append(EditRecords(records))
            new_count = getattr(stream, "replaced", 0) - replaced_count
            # Marking and unescaping count no token, but always change the length.
            if new_count or (chunk is None and length_change):
                pending.append(stats := RewriteStats())
                stats.changed, stats.replaced = 1, new_count
                replaced_count += new_count
            # `scrub` buffers a token at the end of a chunk, and counts it with the next one.
            if job.checks_markup and text and (new_count or len(rewritten) < len(text)):
                pending.append(self._count_structure(job, previous, text))
            previous = text[-1:] or previous
            yield rewritten
        if lister:
            pending.append(Extent(lister.line_count))

    def _count_structure(self, job: Job, previous: str, chunk: str) -> RewriteStats:
        from ..checks.structure import count_text_structure

        stats, text = RewriteStats(), previous + chunk
        is_file_start = self.column is None and not previous
        count_text_structure(text, job.guard.matcher.search(text)[0], is_file_start, stats)
        return stats


def read_back(chunks: Iterable[str], codec: str) -> Iterator[str]:
    """Encodes and decodes `chunks` with `codec`, giving the text that a reader will see."""
    errors = get_error_handler(codec)
    return codecs.iterdecode(codecs.iterencode(chunks, codec, errors), codec, errors)

"""Lists the edits of a text stream by line, for `--diff` and `--report`."""

from collections.abc import Iterator

from ..checks.whole_file import rewrite_text
from ..config import Job
from ..results import EditRecord

_MAX_LINE_CHARACTERS = 1 << 20  # a longer line is listed in parts
_MAX_TOKEN_CHARACTERS = 4096  # with its padding


class TextEditLister:
    """Turns chunks of input into records. Replacing each `old` by its `new` gives the output."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._buffer = ""
        self.line_count = 0  # before the buffer

    def feed(self, chunk: str, is_last: bool) -> Iterator[EditRecord]:
        """Yields the records of the lines that `chunk` completes."""
        text = self._buffer + chunk
        job = self._job
        matches = () if job.mode == "unescape" else job.guard.matcher.search(text)[0]
        spans = [(match.start, match.end) for match in matches]
        if job.mode in ("reversible", "unescape"):  # these also change entities
            spans = sorted(spans + [(index, index + 1) for index in _find_ampersands(text)])
        limit = len(text) if is_last else _find_limit(text)
        position = 0  # all before it is listed
        for start, end in self._join_lines(text, _extend_to_lines(text, spans, limit)):
            if end > limit and len(text) - start <= 2 * _MAX_LINE_CHARACTERS:
                limit = min(limit, start)
                break
            self.line_count += text.count("\n", position, start)
            position, limit, old = start, max(limit, end), text[start:end]
            if (new := rewrite_text(job, old)) != old:
                tokens = [finding.spelling for finding in job.guard.scan(old).findings]
                yield EditRecord(old, new, tokens, self.line_count + 1)
        self.line_count += text.count("\n", position, limit)
        self._buffer = text[limit:]

    def _join_lines(self, text: str, spans: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Yields `spans`, each with the following lines that `scrub` joins to it."""
        position = 0
        for start, end in spans:
            if end > position:
                start, last_start = max(start, position), start
                while (
                    self._job.mode == "scrub"
                    and end < len(text)
                    and self._loses_line_end(text[last_start:end])
                ):
                    last_start, end = end, text.find("\n", end) + 1 or len(text)
                yield start, (position := end)

    def _loses_line_end(self, line: str) -> bool:
        return line.endswith("\n") and not rewrite_text(self._job, line).endswith("\n")


def _find_ampersands(text: str) -> Iterator[int]:
    """Yields the index of the first `&` in each line of `text`."""
    index = text.find("&")
    while index >= 0:
        yield index
        index = text.find("&", text.find("\n", index) + 1 or len(text))


def _find_limit(text: str) -> int:
    """Returns an index before which later chunks cannot change the edits of `text`."""
    end = max(0, len(text) - _MAX_TOKEN_CHARACTERS)
    line_start = text.rfind("\n", 0, end) + 1
    if end - line_start < _MAX_LINE_CHARACTERS:
        return line_start
    return max(text.rfind(" ", 0, end), 0) or end


def _extend_to_lines(
    text: str, spans: list[tuple[int, int]], limit: int
) -> Iterator[tuple[int, int]]:
    """Yields the lines around the sorted `spans`. Lines that one span joins are yielded as one."""
    first = last = 0
    for start, end in spans:
        if start >= last:
            if last:
                yield first, last
            first = max(last, text.rfind("\n", last, start) + 1)
        if end > last:
            last = text.find("\n", end - 1) + 1 or (limit if end <= limit else len(text))
    if last:
        yield first, last

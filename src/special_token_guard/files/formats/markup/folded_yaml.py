r"""Finds the tokens that an escaped line break splits in YAML. No parser is needed for that.

`yaml.dump` escapes non-ASCII characters, and folds a long string after any of those escapes:

    text: "... <\uFF5C\
      User\uFF5C> ..."

The matcher knows the escapes, so it is enough to join such lines and search them again.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain

from ....guard import Guard
from ...config import Job
from ...input.members import open_chunks
from ...input.reader import Input
from ...results import BlockResult, Occurrence
from ..text import batch_occurrences, get_excerpt
from .scan import scan_stored_text

_FOLDS = b"\\\n", b"\\\r\n"


def scan_folded_yaml(job: Job, file: Input) -> Iterator[BlockResult]:
    file.rewind_chunks()
    yield from scan_stored_text(job, file)
    file.rewind_chunks()
    yield from batch_occurrences(_iter_folded_occurrences(job.guard, file))


def _iter_folded_occurrences(guard: Guard, file: Input) -> Iterator[Occurrence]:
    pieces: list[str] = []  # of consecutive lines that are joined
    for number, line in enumerate(chain(open_chunks(file.iter_utf8()), [b""]), 1):
        if line.endswith(_FOLDS):
            pieces.append(line.strip()[:-1].decode(errors="surrogateescape"))
        elif pieces:
            pieces.append(line.strip().decode(errors="surrogateescape"))
            yield from _find_split_tokens(guard, pieces, number + 1 - len(pieces))
            pieces = []


def _find_split_tokens(guard: Guard, pieces: list[str], first_line: int) -> Iterator[Occurrence]:
    """Yields the tokens that span two of `pieces`, at the line on which each starts."""
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    for finding in guard.scan(text).findings:
        index, end = bisect_right(ends, finding.index), finding.index + finding.length
        if ends[index] < end:
            line, excerpt = first_line + index, get_excerpt(text, finding.index, end)
            yield Occurrence(finding, *excerpt, line, 1, line, 2, part="folded string")

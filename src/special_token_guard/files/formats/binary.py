"""Searches binary data of no known format, without reporting the tokens that chance spells.

To the matcher, NULs and invalid bytes are padding, so `#` before 2,000 NULs is the start of a token
whose end may be out of reach. Shortening each run settles that: what follows either completes the
token or does not.
"""

import re
from collections.abc import Iterator

from ..config import Job, OutputEncoding
from ..input.detection import MIN_DISTINCTIVE_CHARACTERS
from ..input.reader import Input
from ..results import BlockResult, Extent, Findings, Occurrence
from .text import TextBlock, batch_occurrences

_PADDING_RUN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f\udc80-\udcff]{4,}")
_ADJACENT_TEXT = re.compile(r"[ -~]{12}")  # shows that a short token is part of a string


def scan_binary(job: Job, file: Input) -> Iterator[BlockResult]:
    chunks = (_PADDING_RUN.sub("\0", chunk) for chunk in file.iter_text())
    for result in TextBlock(chunks).iter_results(job, OutputEncoding()):
        if isinstance(result, Findings):
            yield from batch_occurrences(
                Occurrence(item.finding, item.before, item.after, part="binary data")
                for item in result.occurrences
                if not _is_accidental(item)
            )
        else:
            yield Extent()  # lets the caller report progress


def _is_accidental(occurrence: Occurrence) -> bool:
    if len(occurrence.finding.spelling) >= MIN_DISTINCTIVE_CHARACTERS:
        return False
    if occurrence.finding.cause:  # padded with valid, invisible characters
        return False
    # The NULs are removed for UTF-16 strings.
    sides = occurrence.before[::-1], occurrence.after
    return not any(_ADJACENT_TEXT.match(side.replace("\0", "")) for side in sides)

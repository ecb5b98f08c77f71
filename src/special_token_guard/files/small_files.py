"""Clears many small text files with one search, since the fixed costs of each exceed its search.

This only ever proves a file clean. A file with a token, an error or anything unusual is left to its
format's reader, which reports it.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from .config import Job
from .formats.text_lines import MIN_HIT_GAP_BYTES
from .input.detection import Format
from .input.encodings import check_chunk
from .input.reader import Source, inspect_head
from .results import FileError

MAX_SMALL_FILE_BYTES = 1 << 17  # searched in one call; at most `CHUNK_BYTES`
_PLAIN_TEXT = Format("text", None)
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def find_clean_files(job: Job, sources: Sequence[Source]) -> dict[int, bytes]:
    """Maps the index of each of `sources` that is small, clean UTF-8 text to its content."""
    contents = {
        index: data
        for index, source in enumerate(sources)
        if (data := _read_plain_text(job, source))
    }
    indices = list(contents)
    for position in _find_suspects(job, list(contents.values())):
        del contents[indices[position]]
    return contents


def _find_suspects(job: Job, contents: list[bytes]) -> Iterable[int]:
    """Returns the index of each of the UTF-8 `contents` that may have a token."""
    if search := job.state.byte_search:
        data = b"\n".join([*contents, b""])
        # Dense hits belong to files that are searched again, so listing them would be wasted.
        if (offsets := search.find_candidates(data, len(data) // MIN_HIT_GAP_BYTES)) is None:
            return range(len(contents))
        ends = list(accumulate(len(content) + 1 for content in contents))
        return {bisect_right(ends, offset) for offset in offsets}
    texts = [content.decode(errors="surrogateescape") for content in contents]
    return [index for index, matches, _ in job.guard.matcher.search_each(texts) if matches]


def _read_plain_text(job: Job, source: Source) -> bytes | None:
    """Returns the whole of `source`, or None unless `Input` would accept it as UTF-8 text."""
    path, _, size = source
    if not 0 < size <= MAX_SMALL_FILE_BYTES or job.detect_format(path) != _PLAIN_TEXT:
        return None
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
        try:
            data = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
        is_ambiguous = not job.read_options.input_format
        outcome = inspect_head(path, _PLAIN_TEXT, job.codec, data, is_ambiguous)
        if len(data) != size or outcome != (_PLAIN_TEXT, "utf-8"):
            return None
        check_chunk(data, "utf-8", job)
    except FileError, OSError:
        return None
    return data

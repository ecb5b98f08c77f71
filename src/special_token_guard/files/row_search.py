"""Searches that read a dataset a second time, and so run only when a repair needs their answer."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import islice
from typing import Any

from ..guard import Guard
from .config import Job, ReadOptions
from .input.detection import detect_format
from .input.reader import Source, is_pipe
from .scan import scan_files

_MEDIA_SUFFIXES = tuple(
    f".{extension}"
    for extension in "png jpg jpeg gif webp avif bmp tif tiff mp3 wav flac ogg opus m4a aac "  # noqa: SIM905
    "mp4 mov mkv avi webm npy".split()
)
_MAX_WALKED_DIRECTORIES = 200
_MAX_PATH_CHARACTERS = 1024


def _visit_rows(
    guard: Guard,
    options: ReadOptions,
    source: Source,
    inspect_rows: Callable[[Sequence[Any]], object],
) -> Iterator[object]:
    """Passes each batch to `inspect_rows`, and yields in between. The repair reports errors."""

    def check_rows(rows: Sequence[Any]) -> list[Any]:
        inspect_rows(rows)
        return []

    if detect_format(source.path, options.input_format).has_rows:
        options = options._replace(check_rows=check_rows, jobs=1, fields=())
        with closing(scan_files(guard, [source], options)) as results:
            yield from results


def is_kept_in_any_row(job: Job, sources: Sequence[Source], spellings: Sequence[str]) -> bool:
    """Whether a row has one of `spellings` as its own markup. True if that cannot be known."""
    is_kept = any(is_pipe(source.path) for source in sources)

    def inspect_rows(rows: Sequence[Any]) -> None:
        nonlocal is_kept
        candidates = [row for row in rows if any(map(repr(row).__contains__, spellings))]
        is_kept |= len(job.row_cleaner.clean_rows(candidates, None)) < len(candidates)

    return is_kept or any(
        is_kept
        for source in sources
        for _ in _visit_rows(job.guard, job.read_options, source, inspect_rows)
    )


def _iter_strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _has_media(directory: str) -> bool:
    walk = islice(os.walk(directory, followlinks=True), _MAX_WALKED_DIRECTORIES)
    return any(name.lower().endswith(_MEDIA_SUFFIXES) for _, _, names in walk for name in names)


def find_media(guard: Guard, options: ReadOptions, sources: Iterable[Source]) -> Iterator[Source]:
    """Yields the media files that the rows of `sources` name, relative to their own directory."""
    has_media = cache(_has_media)
    for source in sources:
        directory = os.path.dirname(source.path) or os.curdir
        has_rows = detect_format(source.path, options.input_format).has_rows
        if has_rows and not is_pipe(source.path) and has_media(directory):
            yield from _list_media(guard, options, source, directory)


def _list_media(guard: Guard, options: ReadOptions, source: Source, directory: str) -> list[Source]:
    names: set[str] = set()

    def inspect_rows(rows: Sequence[Any]) -> None:
        names.update(
            os.path.normpath(text)
            for text in _iter_strings(list(rows))
            if len(text) < _MAX_PATH_CHARACTERS and text[-5:].lower().endswith(_MEDIA_SUFFIXES)
        )

    for _ in _visit_rows(guard, options, source, inspect_rows):
        pass
    # Rows are untrusted, so a path must not lead out of either directory.
    return [
        Source(path, os.path.join(os.path.dirname(source.relative), name))
        for name in sorted(names)
        if not (os.path.isabs(name) or os.path.splitdrive(name)[0] or name.startswith(os.pardir))
        and os.path.isfile(path := os.path.join(directory, name))
    ]

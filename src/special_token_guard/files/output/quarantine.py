"""The file that keeps dropped rows."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ...core.errors import OptionError
from ..config import Job, OutputEncoding
from ..input.detection import Format, detect_format
from ..input.reader import BOM, Source
from ..results import DroppedRows
from .atomic import Output
from .destinations import get_common_permissions


def choose_quarantine_format(path: str | None, inputs: Iterable[Format]) -> Format | None:
    """Returns the format for `path`. JSON and JSON Lines accept any rows; others only their own."""
    if path is None:
        return None
    requested = detect_format(path)
    kinds = {file_format.kind for file_format in inputs if file_format.has_rows}
    if requested.kind == "text":
        inferred = requested._replace(kind=kinds.pop() if len(kinds) == 1 else "jsonl")
        return (
            inferred._replace(kind="jsonl")
            if inferred.is_columnar and inferred.compression
            else inferred
        )
    if requested.kind not in ("json", "jsonl") and (
        kinds != {requested.kind} or (requested.is_columnar and requested.compression)
    ):
        raise OptionError(f"the quarantine {path} cannot take these rows; name it *.jsonl")
    return requested


@contextmanager
def open_quarantine(
    job: Job, sources: Iterable[Source], is_buffered: bool
) -> Iterator[Callable[[DroppedRows], None] | None]:
    """Yields a function that appends rows to the quarantine of `job`, or None if it has none.

    The file is committed durably on exit, unless the block raises.
    """
    if not (file_format := job.quarantine_format):
        yield None
        return
    path = os.devnull if job.rewrite_options.dry_run else job.rewrite_options.quarantine
    permissions = get_common_permissions(sources)
    with Output(path, permissions, file_format.compression, job.run_id, is_buffered) as output:
        if file_format.is_columnar:
            from ..formats.arrow.files import open_batch_writer

            with open_batch_writer(output, file_format.kind) as add_batch:
                yield lambda dropped: add_batch(dropped.batch)
        else:
            yield from _open_text_writer(output, file_format, job.codec)
        output.commit(durable=True)


def _open_text_writer(
    output: Output, file_format: Format, codec: str
) -> Iterator[Callable[[DroppedRows], None]]:
    """Yields one function that appends rows to `output`, then closes a JSON array."""
    encode_chunk = OutputEncoding(codec, file_format.compression).make_encoder()
    header: str | None = None  # of the most recently added rows

    def add_rows(dropped: DroppedRows) -> None:
        nonlocal header
        if file_format.kind == "json":
            text = ("[\n" if header is None else ",\n") + ",\n".join(dropped.texts)
        else:
            rows = list(dropped.texts)
            if dropped.header and dropped.header != header:
                # Encoders of UTF-16 and UTF-32 write their own BOM.
                keeps_bom = header is None and codec == "utf-8"
                rows.insert(0, dropped.header.removeprefix("" if keeps_bom else BOM))
            text = "".join(row if row.endswith(("\n", "\r")) else row + "\n" for row in rows)
        header = dropped.header
        output.write(encode_chunk(text, False))

    yield add_rows
    if file_format.kind == "json":
        output.write(encode_chunk("[]\n" if header is None else "\n]\n", True))

"""Reads Parquet and Arrow IPC files in batches, and writes them with their original settings."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

from ....processes import disable_native_threads
from ...config import Job, OutputEncoding
from ...input.reader import Input
from ...output.atomic import Output
from ...results import (
    BlockResult,
    DroppedRows,
    EditRecord,
    EditRecords,
    Extent,
    FileError,
    Occurrence,
    OutputBatch,
    Skip,
)
from ..rows import (
    collect_scopes,
    compute_stats,
    find_damaged_row,
    format_field,
    list_edit_records,
)
from ..text import batch_occurrences, get_excerpt

with disable_native_threads():
    from .rows import ArrowRows, copy_batches, drop_rows, rebuild_batch, select_rows
    from .schema import build_skeleton, check_names, pa, rewrite_schema

    import pyarrow.parquet as pq  # isort: skip  # after .schema, which reports a missing extra

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 4096  # stored sizes say little about repeated values
_MAX_ROW_GROUP_BYTES = 1 << 28  # buffered for one row group
# PyArrow reads Hadoop's deprecated framing of LZ4, but calls it "UNKNOWN" and cannot write it.
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "UNKNOWN": "LZ4"}
# PyArrow does not say how an IPC file is compressed. Each buffer has its length, then a frame.
_IPC_CODEC = re.compile(rb'\0\0\0\0(?:(?P<lz4>\x04"M\x18)|(?P<zstd>\x28\xb5\x2f\xfd))')


class _BatchBlock(NamedTuple):
    rows: Any

    @property
    def weight(self) -> int:
        # A dictionary column carries its whole dictionary, however few the rows.
        return max(1, int(self.rows.get_total_buffer_size()))

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        """Scans the batch, or rewrites it into exactly one `OutputBatch`."""
        rows = ArrowRows(self.rows, job)
        if job.mode:
            stats, dropped = compute_stats(job, rows.row_edits, len(self.rows))
            if damaged := find_damaged_row(job, rows.row_edits):
                raise FileError(damaged[1])
            yield stats
            if job.rewrite_options.lists_edits and stats.changed:
                yield EditRecords(list(_iter_edit_records(rows, set(dropped))))
            yield OutputBatch(
                drop_rows(rows.rewrite_batch(dropped), dropped) if stats.changed else None
            )
            if dropped and job.quarantine_format:
                batch = select_rows(self.rows, dropped)
                yield (
                    DroppedRows(_dump_json_rows(batch))
                    if "json" in job.quarantine_format.kind
                    else DroppedRows(batch=batch)
                )
        else:
            yield from batch_occurrences(
                Occurrence(f, *excerpt, row=row.row_index + 1, field=format_field(edit))
                for row in rows.row_edits
                for edit in row.edits
                for f in edit.findings
                for excerpt in [get_excerpt(edit.text, f.index, f.index + f.length)]
            )
        if rows.has_binary:
            yield Skip("binary column")
        yield collect_scopes(job, [*rows.values, build_skeleton(self.rows.schema)])
        yield Extent(row_count=len(self.rows))


def _iter_edit_records(rows: ArrowRows, dropped: set[int]) -> Iterator[EditRecord]:
    for row in rows.row_edits:
        yield from list_edit_records(row, row.row_index in dropped, row.row_index + 1)


def _dump_json_rows(batch: Any) -> list[str]:
    def encode_value(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    try:
        return [
            json.dumps(row, ensure_ascii=False, default=encode_value) for row in batch.to_pylist()
        ]
    except ValueError, OverflowError:
        raise FileError("has values that JSON cannot hold; name the quarantine *.parquet") from None


class _ParquetFile:
    name = "Parquet"

    def __init__(self, path: str) -> None:
        reader = pq.ParquetFile(pa.OSFile(path), buffer_size=1 << 20, pre_buffer=False)
        if int96_columns := [
            column.path for column in reader.schema if column.physical_type == "INT96"
        ]:
            # Spark's timestamps overflow in nanoseconds (9999-12-31), and Impala's need them.
            coarse = pq.ParquetFile(pa.OSFile(path), coerce_int96_timestamp_unit="us")
            batch_iterators = (
                reader.iter_batches(columns=int96_columns),
                coarse.iter_batches(columns=int96_columns),
            )
            if all(
                a.equals(b.cast(a.schema, safe=False))
                for a, b in zip(*batch_iterators, strict=True)
            ):
                reader = coarse
        self._reader = reader
        self.schema = reader.schema_arrow

    def iter_batches(self) -> Iterator[tuple[Any, bool, float]]:
        """Yields each batch, whether it ends a row group, and the fraction of the file read."""
        rows_read = 0
        groups = list(map(self._reader.metadata.row_group, range(self._reader.num_row_groups)))
        row_count = sum(group.num_rows for group in groups)  # some writers store 0 in the footer
        for number, group in enumerate(groups):
            end = rows_read + group.num_rows
            rows = _choose_batch_rows(group.num_rows, group.total_byte_size)
            for batch in self._reader.iter_batches(rows, row_groups=[number], use_threads=False):
                rows_read += len(batch)
                yield batch, rows_read == end, rows_read / max(1, row_count)
            if rows_read != end and self.schema:
                raise FileError(
                    f"row group {number + 1} has {rows_read - end + group.num_rows:,} rows, but "
                    f"its metadata says {group.num_rows:,}; write the file again"
                )

    def open_writer(self, output: Output, schema: Any) -> Any:
        metadata, columns = self._reader.metadata, list(self._reader.schema)
        chunks = list(map(metadata.row_group(0).column, range(len(columns))))
        codecs = [_CODECS.get(chunk.compression, chunk.compression) for chunk in chunks]
        paths = [column.path for column in columns]
        decimals = [c.physical_type for c in columns if c.logical_type.type == "DECIMAL"]
        writer = pq.ParquetWriter(
            output.file,
            schema,
            version=metadata.format_version,
            compression=dict(zip(paths, codecs, strict=True)) if len({*codecs}) > 1 else codecs[0],
            use_deprecated_int96_timestamps=any(c.physical_type == "INT96" for c in columns),
            use_compliant_nested_type=not any(".list.item" in path for path in paths),
            store_decimal_as_integer=any(kind.startswith("INT") for kind in decimals),
            write_page_index=any(chunk.has_offset_index for chunk in chunks),
            store_schema=False,  # the original's own copy is among its metadata
        )
        if stored := metadata.metadata:
            if b"ARROW:schema" in stored and not schema.equals(self.schema, check_metadata=True):
                stored[b"ARROW:schema"] = base64.b64encode(schema.serialize())
            writer.add_key_value_metadata(stored)
        return writer

    def write_group(self, writer: Any, group: list[Any]) -> None:
        if len(table := pa.Table.from_batches(group)):
            writer.write_table(table, row_group_size=len(table))


class _IpcFile:
    """An Arrow IPC file: Feather, with a footer index, or a stream as from `save_to_disk`."""

    name = "Arrow"

    def __init__(self, path: str) -> None:
        self._file = pa.OSFile(path)
        self._head = self._file.read_at(_BATCH_BYTES, 0)
        if self._head.startswith(b"FEA1"):
            raise FileError("is Feather of version 1; write it again as version 2")
        self._has_index = self._head.startswith(b"ARROW1")
        self._file.seek(0)
        opener = pa.ipc.open_file if self._has_index else pa.ipc.open_stream
        self._reader = opener(self._file, options=pa.ipc.IpcReadOptions(use_threads=False))
        self.schema = self._reader.schema

    def iter_batches(self) -> Iterator[tuple[Any, bool, float]]:
        count = self._reader.num_record_batches if self._has_index else 0
        stored = map(self._reader.get_batch, range(count)) if self._has_index else self._reader
        for number, batch in enumerate(stored, 1):
            batch.validate(full=True)  # nothing else checks the offsets, which come from the file
            # A stream ends with an 8-byte marker.
            fraction = number / count if count else (self._file.tell() + 8) / self._file.size()
            rows = _choose_batch_rows(len(batch), batch.nbytes)
            for start in range(0, len(batch), rows):
                part = copy_batches([batch.slice(start, rows)])
                yield part, start + rows >= len(batch), fraction
        if not self._has_index and self._file.tell() < self._file.size():
            raise FileError("goes on after the end of its Arrow stream; keep one stream in a file")

    def open_writer(self, output: Output, schema: Any) -> Any:
        codec = _IPC_CODEC.search(self._head)
        options = pa.ipc.IpcWriteOptions(compression=codec and codec.lastgroup, use_threads=False)
        opener = pa.ipc.new_file if self._has_index else pa.ipc.new_stream
        return opener(output.file, _remove_fingerprint(schema), options=options)

    def write_group(self, writer: Any, group: list[Any]) -> None:
        writer.write_batch(pa.concat_batches(group))


def _remove_fingerprint(schema: Any) -> Any:
    """Returns `schema` without the fingerprint under which `datasets` cached the old rows."""
    metadata = schema.metadata or {}
    with suppress(KeyError, TypeError, ValueError):
        stored = json.loads(metadata[b"huggingface"])
        del stored["fingerprint"]
        return schema.with_metadata(metadata | {b"huggingface": json.dumps(stored).encode()})
    return schema


def _choose_batch_rows(rows: int, size: int) -> int:
    return min(_MAX_BATCH_ROWS, max(1, rows * _BATCH_BYTES // max(1, size)))


def _get_reader_class(file: Input) -> type[_ParquetFile] | type[_IpcFile]:
    return _ParquetFile if file.format.kind == "parquet" else _IpcFile


def split_batches(job: Job, file: Input) -> Iterator[_BatchBlock]:
    path = file.seekable_path
    try:
        reader = _get_reader_class(file)(path)
        check_names(reader.schema, job)
        batch = None
        for batch, _, fraction in reader.iter_batches():
            file.position = max(file.position, round(file.size * min(1, fraction)))
            yield _BatchBlock(batch)
        if batch is None:  # `--fields` may still name its columns
            yield _BatchBlock(pa.RecordBatch.from_pylist([], reader.schema))
    except (pa.ArrowException, OSError) as error:
        raise _convert_error(error, "read", file) from None


def _convert_error(error: Exception, participle: str, file: Input) -> FileError:
    """Returns a `FileError` with PyArrow's cause, and a remedy only if the cause implies one."""
    cause, name = str(error).partition("\n")[0], _get_reader_class(file).name
    if isinstance(error, MemoryError) or re.search(
        "bad_alloc|[Oo]ut of memory|alloc.* fail", cause
    ):
        return FileError(f"out of memory ({cause}); try fewer --jobs")
    if re.search(
        "magic bytes|file size is|Not an Arrow file|Expected to (be able to )?read", cause
    ):
        return FileError(f"is not a whole {name} file ({cause}); get a new copy")
    return FileError(f"cannot be {participle} as {name} ({cause})")


def write_batches(
    job: Job, file: Input, results: Iterable[BlockResult], output: Output
) -> Iterator[BlockResult]:
    """Writes each `OutputBatch` in `results` to `output`, and yields the other results.

    Nothing is encoded until a row changes. The preceding batches are then read again.
    """
    writer = None
    unwritten_count = 0  # batches received but not yet written
    group: list[Any] = []
    size = 0
    try:
        for result in results:
            if not isinstance(result, OutputBatch):
                yield result
                continue
            unwritten_count += 1
            if writer is None and result.batch is None:
                continue
            with output.translate_errors():
                if writer is None:
                    reader = _get_reader_class(file)(file.seekable_path)
                    originals = reader.iter_batches()
                    writer = reader.open_writer(output, rewrite_schema(reader.schema, job))
                for original, ends_group, _ in islice(originals, unwritten_count):
                    unwritten_count -= 1
                    changed = None if unwritten_count else result.batch
                    group.append(rebuild_batch(original, job) if changed is None else changed)
                    if ends_group or (size := size + group[-1].nbytes) > _MAX_ROW_GROUP_BYTES:
                        reader.write_group(writer, group)
                        group, size = [], 0
        if writer:
            with output.translate_errors():
                writer.close()
        elif not job.rewrite_options.in_place:
            with open(file.seekable_path, "rb") as stored:
                while chunk := stored.read(_BATCH_BYTES):
                    output.write(chunk)
    except pa.ArrowException as error:
        raise _convert_error(error, "written", file) from None
    finally:
        _abort_writer(writer)


def _abort_writer(writer: Any) -> None:
    """Closes a Parquet writer, whose finalizer would otherwise retry and print a traceback."""
    if isinstance(writer, pq.ParquetWriter):
        with suppress(OSError, ValueError, pa.ArrowException):
            writer.close()
        writer.is_open = False


@contextmanager
def open_batch_writer(output: Output, kind: str) -> Iterator[Callable[[Any], None]]:
    """Yields a function that appends a batch to `output`. The file is finished on exit."""
    opener = pq.ParquetWriter if kind == "parquet" else pa.ipc.new_file
    writer = schema = None
    pending: list[Any] = []
    size = 0

    def add_batch(batch: Any) -> None:
        nonlocal writer, schema, size
        with output.translate_errors():
            if writer is None:
                writer, schema = opener(output.file, batch.schema), batch.schema
            if not batch.schema.equals(schema):
                raise FileError(
                    "the inputs' schemas differ; name the quarantine *.jsonl", output.path
                )
            pending.append(batch)
            if (size := size + batch.nbytes) > 32 * _BATCH_BYTES:
                writer.write_table(pa.Table.from_batches(pending).combine_chunks())
                pending.clear()
                size = 0

    try:
        yield add_batch
        with output.translate_errors():
            writer = writer or opener(output.file, pa.schema([]))
            if pending:
                writer.write_table(pa.Table.from_batches(pending).combine_chunks())
            writer.close()
    except pa.ArrowException as error:
        raise FileError(f"cannot hold these rows ({error}); name it *.jsonl", output.path) from None
    finally:
        _abort_writer(writer)

"""Checks and rewrites the text in an Arrow schema: field names and Polars Enum values.

A struct's field names are keys in every row, and a key can form a token, as an argument `think`
does under a template that prints keys as tags. All batches of a file share one schema, so its
rewrite must not depend on their rows. It is derived from a *skeleton* instead: one synthetic row
with every field, such as `{"messages": [{"role": "user", "content": "user"}]}`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ....core.errors import GuardError, MissingExtraError
from ...config import Job
from ..rows import build_object, find_row_edits

try:
    import pyarrow
except ImportError:
    raise MissingExtraError.for_extra("Parquet and Arrow", "data") from None

pa: Any = pyarrow  # imported from here, so that a missing extra is reported in one place

# The metadata keys that list a Polars Enum's values. Polars reads any other value as null.
ENUM_KEYS = frozenset({b"_PL_ENUM_VALUES", b"_PL_ENUM_VALUES2"})

_Path = tuple[str | int, ...]


def get_child_fields(data_type: Any) -> list[Any]:
    if isinstance(data_type, pa.BaseExtensionType):
        return [pa.field("", data_type.storage_type)]
    if pa.types.is_dictionary(data_type):
        return [pa.field("", data_type.value_type)]
    return [data_type.field(index) for index in range(data_type.num_fields)]


def build_skeleton(data_type: Any, leaf: str = "") -> Any:
    """Returns a value of `data_type` (or a schema) that has every field, set to `leaf`."""
    if isinstance(data_type, pa.Schema | pa.StructType):
        return build_object([(field.name, build_skeleton(field.type, leaf)) for field in data_type])
    if pa.types.is_map(data_type):
        return {}
    inner = [build_skeleton(field.type, leaf) for field in get_child_fields(data_type)]
    return inner if data_type.num_fields else inner[0] if inner else leaf


def check_names(schema: Any, job: Job) -> None:
    """Raises `GuardError` if a field name contains a token, instead of reporting every row."""

    def iter_names(data_type: Any) -> Iterator[str]:
        for field in get_child_fields(data_type):
            yield from (field.name, *iter_names(field.type))

    for row in job.guard.rows().clean_rows(list(iter_names(pa.struct(schema))), None):
        raise GuardError(f"the column name {row.build_row()!r} holds a token; rename it")


def rewrite_values(texts: Sequence[str | None], path: _Path, job: Job) -> dict[str, str]:
    """Maps each of `texts` that changes as the only value at `path` to its rewritten form."""
    rows: Sequence[Any] = texts
    for step in reversed(path):
        rows = [[row] if isinstance(step, int) else {step: row} for row in rows]
    edits = (edit for row in find_row_edits(job, rows) for edit in row.edits)
    return {edit.text: edit.cleaned for edit in edits if not edit.is_key}


def rewrite_schema(schema: Any, job: Job) -> Any:
    row = build_skeleton(schema, "user")
    row = next((cleaned.build_row() for cleaned in find_row_edits(job, [row])), row)
    stored = pa.field("", pa.struct(schema))
    rewritten = _rewrite_field(stored, row, (), job)
    if rewritten.equals(stored, check_metadata=True):
        return schema
    return pa.schema(rewritten.type, schema.metadata)


def _rewrite_field(field: Any, cleaned: Any, path: _Path, job: Job) -> Any:
    """Returns `field` with the names in `cleaned`, its part of the rewritten skeleton."""
    data_type = field.type
    if pa.types.is_struct(data_type):
        data_type = pa.struct(
            _rewrite_field(inner, value, (*path, inner.name), job).with_name(name)
            for inner, (name, value) in zip(data_type, cleaned.items(), strict=True)
        )
    elif type(data_type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType):
        item = _rewrite_field(data_type.value_field, cleaned[0], (*path, 0), job)
        size = getattr(data_type, "list_size", -1)
        data_type = (
            pa.large_list(item) if pa.types.is_large_list(data_type) else pa.list_(item, size)
        )
    for key in ENUM_KEYS.intersection(field.metadata or ()):
        serialized = _rewrite_enum(field.metadata[key], path, job)
        field = field.with_metadata(field.metadata | {key: serialized})
    return field.with_type(data_type)


def _rewrite_enum(serialized: bytes, path: _Path, job: Job) -> bytes:
    """Rewrites Enum values serialized with byte-length prefixes, such as `2;no3;yes`."""
    values = []
    end = 0
    try:
        while end < len(serialized):
            start = serialized.index(b";", end) + 1
            end = start + abs(int(serialized[end : start - 1]))
            values.append(serialized[start:end].decode())
    except ValueError:
        raise GuardError("a Polars Enum's values cannot be read; cast it to String") from None
    renamed = rewrite_values(values, path, job)
    distinct = dict.fromkeys(renamed.get(value, value).encode() for value in values)
    return b"".join(b"%d;%s" % (len(value), value) for value in distinct)

"""Decodes an Arrow batch into rows, and writes changed strings back into its arrays.

Floats, dates and lists of numbers are never converted, and keep their buffers in a rewrite.
"""

import re
import struct
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate, groupby, pairwise, repeat
from typing import Any

from ....chat import RowEdits
from ....core.errors import GuardError
from ...config import Job
from ..rows import build_object, find_row_edits, make_unique_keys
from .schema import ENUM_KEYS, get_child_fields, pa, rewrite_schema, rewrite_values

_STRING_TYPES = pa.string(), pa.large_string(), pa.string_view()
_BINARY_TYPES = pa.binary(), pa.large_binary(), pa.binary_view()
_NON_VIEW_TYPES = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.FixedSizeListType,
)
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")

_Changes = dict[int, tuple[Any, Any]]  # index -> old and new value


def _has_text(data_type: Any) -> bool:
    """Whether values of `data_type` contain text. Struct field names count, as they are keys."""
    if data_type in _STRING_TYPES or data_type in _BINARY_TYPES or pa.types.is_struct(data_type):
        return True
    return any(_has_text(field.type) for field in get_child_fields(data_type))


def _get_list_ranges(array: Any) -> list[tuple[int, int]]:
    """Returns the start and end of each list in `array.values`."""
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return [(position * size, (position + 1) * size) for position in range(len(array))]
    starts = array.offsets.to_pylist()
    if hasattr(array, "sizes"):
        return [(s, s + size) for s, size in zip(starts, array.sizes.to_pylist(), strict=True)]
    return list(pairwise(starts))


class ArrowRows:
    """The decoded rows of one record batch, and their edits."""

    def __init__(self, batch: Any, job: Job) -> None:
        self._batch = batch
        self._job = job
        self.has_binary = False  # some cell has non-text bytes, such as an image
        self.values: list[Any] = []
        if any(map(_has_text, batch.schema.types)):
            try:
                # A slice shares its parent's children and offset; a copy starts at zero.
                self.values = self._decode_array(pa.concat_arrays([batch.to_struct_array()]))
            except UnicodeDecodeError:
                raise GuardError("a string column is not UTF-8; cast it to binary") from None
        self.row_edits = find_row_edits(job, self.values)
        if error := next((row.error for row in self.row_edits if row.error), None):
            raise error

    def _decode_array(self, array: Any) -> list[Any]:
        """Returns `array` as JSON-like values, with None for most non-text types."""
        data_type = array.type
        values: list[Any]
        if data_type in _STRING_TYPES or pa.types.is_integer(
            data_type
        ):  # a number can be part of a token
            return list(array.to_pylist())
        if not _has_text(data_type):
            return [None] * len(array)
        if data_type in _BINARY_TYPES:
            return [
                None if data is None else self._decode_binary(data) for data in array.to_pylist()
            ]
        if isinstance(data_type, pa.BaseExtensionType):
            return self._decode_array(array.storage)
        if pa.types.is_dictionary(data_type):
            return self._decode_array(_decode_dictionary(array))
        if pa.types.is_struct(data_type):
            names = make_unique_keys(field.name for field in data_type)
            fields = [self._decode_array(array.field(position)) for position in range(len(names))]
            rows = zip(*fields, strict=True) if fields else repeat((), len(array))
            values = list(map(dict, map(zip, repeat(names), rows)))
        elif pa.types.is_map(data_type):
            keys = map(str, self._decode_array(array.values.field(0)))
            pairs = list(zip(keys, self._decode_array(array.values.field(1)), strict=True))
            values = [build_object(pairs[start:end]) for start, end in _get_list_ranges(array)]
        elif isinstance(data_type, _LIST_TYPES):
            items = self._decode_array(array.values)
            values = [items[start:end] for start, end in _get_list_ranges(array)]
        else:
            raise GuardError(
                f"text in a column of type {data_type} cannot be checked; cast it first"
            )
        if array.null_count:
            valid = array.is_valid().to_pylist()
            return [
                value if is_valid else None for value, is_valid in zip(values, valid, strict=True)
            ]
        return values

    def _decode_binary(self, data: bytes) -> str | None:
        """Returns `data` as text, or None if it is binary, such as an image or a hash."""
        try:
            return data.decode()
        except UnicodeDecodeError:
            if not _CONTROL_BYTE.search(data):
                return data.decode(errors="surrogateescape")
        self.has_binary = True
        return None

    def rewrite_batch(self, dropped: Iterable[int]) -> Any:
        """Returns the batch with every row rewritten except `dropped`, which the caller removes."""
        return rebuild_batch(self._batch, self._job, self.values, self.row_edits, set(dropped))


def rebuild_batch(
    batch: Any,
    job: Job,
    values: Sequence[Any] = (),
    row_edits: Iterable[RowEdits] = (),
    dropped: Container[int] = (),
) -> Any:
    """Returns `batch` with `row_edits` applied, and with its schema and categories rewritten."""
    schema = rewrite_schema(batch.schema, job)
    cells = {
        r.row_index: [*zip(values[r.row_index].values(), r.build_row().values(), strict=True)]
        for r in row_edits
    }
    columns = []
    for position, (column, field) in enumerate(zip(batch.columns, schema, strict=True)):
        changes = {index: pairs[position] for index, pairs in cells.items()}
        if pa.types.is_dictionary(field.type) and field.type.value_type in _STRING_TYPES:
            column = _rewrite_categories(column, field, batch.schema.names[position], changes, job)
        else:
            if not column.type.equals(field.type, check_metadata=True):
                column = column.view(field.type)
            if changes := _filter_changed(
                {i: pair for i, pair in changes.items() if i not in dropped}
            ):
                column = _patch_array(pa.concat_arrays([column]), changes)
        columns.append(column)
    return pa.RecordBatch.from_arrays(columns, schema=schema) if columns else batch


def _rewrite_categories(column: Any, field: Any, name: str, changes: _Changes, job: Job) -> Any:
    """Rewrites a dictionary column, so that all batches of a file get the same dictionary."""
    cached = job.state.categories.get(name)
    if not (cached and cached[0].equals(column.dictionary)):
        names = column.dictionary.to_pylist()
        renamed = rewrite_values(names, (name,), job)
        new_dictionary = _build_array(
            _deduplicate_values(map(renamed.get, names, names, strict=True)), field.type.value_type
        )
        cached = job.state.categories[name] = column.dictionary, renamed, new_dictionary
    _, renamed, new_dictionary = cached
    if not (renamed or _filter_changed(changes)):
        return column
    # no categories merged, so the indices still apply
    if len(new_dictionary) == len(column.dictionary):
        result = pa.DictionaryArray.from_arrays(
            column.indices, new_dictionary, ordered=field.type.ordered
        )
        if _decode_dictionary(result).to_pylist() == _apply_changes(column, changes):
            return result
    result = _reencode_dictionary(column, changes, renamed)
    if len(result.dictionary) > len(new_dictionary) and not ENUM_KEYS.isdisjoint(
        field.metadata or ()
    ):
        raise GuardError("a repair would need a new value in a Polars Enum; cast it to String")
    return result


def _filter_changed(changes: _Changes) -> _Changes:
    return {index: pair for index, pair in changes.items() if pair[0] != pair[1]}


def _patch_array(array: Any, changes: _Changes) -> Any:
    """Returns `array` with `changes` applied. Unchanged children keep their buffers."""
    data_type = array.type
    if not (changes := _filter_changed(changes)):
        return array
    if isinstance(data_type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(data_type, _patch_array(array.storage, changes))
    if pa.types.is_dictionary(data_type):
        stored = {
            i: (_encode_value(a, data_type.value_type), _encode_value(b, data_type.value_type))
            for i, (a, b) in changes.items()
        }
        return _reencode_dictionary(array, stored, dict(stored.values()))
    if data_type in _STRING_TYPES or data_type in _BINARY_TYPES:
        order = sorted(changes)
        new = _build_array(
            [_encode_value(changes[index][1], data_type) for index in order], data_type
        )
        parts: list[Any] = []
        for position, (before, index) in enumerate(pairwise([-1, *order])):
            parts += array[before + 1 : index], new[position : position + 1]
        return _compact_views(pa.concat_arrays([*parts, array[order[-1] + 1 :]]))
    if pa.types.is_struct(data_type):
        names = [field.name for field in data_type]
        for old, new in changes.values():
            for old_key, new_key, name in zip(old, new, names, strict=True):
                if new_key not in (old_key, name):
                    raise GuardError(f"the field name {name!r} makes a token; rename it")
        paired = {i: [*zip(a.values(), b.values(), strict=True)] for i, (a, b) in changes.items()}
        children = [
            _patch_array(array.field(position), {i: pairs[position] for i, pairs in paired.items()})
            for position in range(data_type.num_fields)
        ]
    else:
        ranges = _get_list_ranges(array)
        inner: _Changes = {}
        for index, pair in changes.items():
            old, new = map(_list_map_entries, pair) if pa.types.is_map(data_type) else pair
            inner.update(enumerate(zip(old, new, strict=True), ranges[index][0]))
        children = [_patch_array(array.values, inner)]
    return _replace_children(array, children)


def _encode_value(text: str, data_type: Any) -> str | bytes:
    return text.encode(errors="surrogateescape") if data_type in _BINARY_TYPES else text


def _build_array(texts: list[str | bytes], data_type: Any) -> Any:
    """Builds an array from buffers, since `pa.array` would import pandas in each worker."""
    if data_type not in (pa.string(), pa.binary()):
        return pa.array(texts, data_type)
    data = [text.encode() if isinstance(text, str) else text for text in texts]
    offsets = struct.pack(f"{len(data) + 1}i", 0, *accumulate(map(len, data)))
    return pa.Array.from_buffers(
        data_type, len(data), [None, *map(pa.py_buffer, (offsets, b"".join(data)))]
    )


def _list_map_entries(mapping: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": value} for key, value in mapping.items()]


def _decode_dictionary(array: Any) -> Any:
    """Returns the values of a dictionary array, cast first as PyArrow cannot `take` views."""
    names = array.dictionary
    return names.cast(_NON_VIEW_TYPES.get(str(names.type), names.type)).take(array.indices)


def _deduplicate_values(values: Iterable[Any]) -> list[Any]:
    return [value for value in dict.fromkeys(values) if value is not None]


def _apply_changes(array: Any, changes: _Changes) -> list[Any]:
    values = _decode_dictionary(array).to_pylist()
    return [changes[index][1] if index in changes else value for index, value in enumerate(values)]


def _reencode_dictionary(array: Any, changes: _Changes, renamed: dict[Any, Any]) -> Any:
    """Applies `changes` to a dictionary array. A `renamed` category keeps its position."""
    values, names = _apply_changes(array, changes), array.dictionary.to_pylist()
    names = _deduplicate_values([*map(renamed.get, names, names, strict=True), *values])
    indices = pa.array(map({n: i for i, n in enumerate(names)}.get, values), array.type.index_type)
    categories = _build_array(names, array.type.value_type)
    return pa.DictionaryArray.from_arrays(indices, categories, ordered=array.type.ordered)


def _compact_views(array: Any) -> Any:
    """Copies view arrays, whose slices would each be written with all their source's data."""
    data_type = array.type
    if str(data_type) in _NON_VIEW_TYPES:
        return array.cast(_NON_VIEW_TYPES[str(data_type)]).cast(data_type)
    if not (data_type.num_fields and "_view" in str(data_type)):
        return array
    children = (
        map(array.field, range(data_type.num_fields))
        if pa.types.is_struct(data_type)
        else [array.values]
    )
    return _replace_children(array, list(map(_compact_views, children)))


def _replace_children(array: Any, children: list[Any]) -> Any:
    buffers = array.buffers()[: array.type.num_buffers]
    return pa.Array.from_buffers(array.type, len(array), buffers, children=children)


def copy_batches(parts: list[Any]) -> Any:
    """Concatenates `parts` into one batch that shares no unused buffers with them."""
    batch = pa.concat_batches(parts)
    columns = list(map(_compact_views, batch.columns))
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema) if columns else batch


def select_rows(batch: Any, indices: Iterable[int]) -> Any:
    """Returns the rows at `indices`, by slicing: `take` and `filter` lack some types."""
    runs = [list(run) for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return copy_batches([batch[:0], *(batch.slice(run[0][1], len(run)) for run in runs)])


def drop_rows(batch: Any, dropped: list[int]) -> Any:
    return (
        select_rows(batch, sorted({*range(len(batch))}.difference(dropped))) if dropped else batch
    )

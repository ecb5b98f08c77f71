"""Step 1 of the traversal: list the strings and containers of many rows, applying no rule."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf
from numbers import Number
from typing import Any

from ..core.errors import ChatError
from ..core.json_syntax import MAX_JSON_DEPTH
from . import rules
from .paths import format_pointer

_SCALAR_TYPES = {int, float, bool, type(None)}
_LEAF_TYPES = {*_SCALAR_TYPES, str}
_OMITTED_TYPE_NAMES = {"NotGiven", "Omit"}  # the SDKs' classes for a field that is left out
_TEXT_FREE_MODULES = {"datetime", "uuid"}  # modules whose objects print no text of the user's


class Index:
    """Flat lists over all rows. In each row, a container comes after the one that holds it."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.texts: list[str] = []
        self.containers: list[Any] = []
        self.text_ends: list[int] = []  # by row
        self.container_ends: list[int] = []
        # By row: values that have no JSON type, which classification converts or checks.
        self.non_json_values: dict[int, list[object]] = {}
        self.too_deep: dict[int, object] = {}  # by row: a container nested beyond MAX_DEPTH
        self.past_json_depth: set[int] = set()  # rows that are too deep even with no finding
        self.errors: dict[int, ChatError] = {}
        self._converted: dict[int, object] = {}
        for row_index, row in enumerate(rows):
            try:
                self._add_row(row_index, row)
            except ChatError as error:
                self.errors[row_index] = error
            self.text_ends.append(len(self.texts))
            self.container_ends.append(len(self.containers))

    def get_texts(self, row_index: int) -> list[str]:
        return self.texts[
            self.text_ends[row_index - 1] if row_index else 0 : self.text_ends[row_index]
        ]

    def get_containers(self, row_index: int) -> list[Any]:
        return self.containers[
            self.container_ends[row_index - 1] if row_index else 0 : self.container_ends[row_index]
        ]

    def get_converted(self, value: object) -> object:
        """Return the dict that a mapping or Pydantic model was converted to, or else `value`."""
        return self._converted.get(id(value), value)

    def _add_row(self, row_index: int, row: Any) -> None:
        texts, containers = self.texts, self.containers
        remaining: float = rules.MAX_REPEATED_VALUES  # values to list before `_check_sharing`
        level = [row]
        depth = 0
        while level:
            next_level: list[Any] = []
            for value in level:
                value_type = type(value)
                if value_type is str:
                    texts.append(value)
                    continue
                if value_type is dict:
                    containers.append(value)
                    next_level += value.values()
                elif value_type is list:
                    containers.append(value)
                    next_level += value
                elif value_type in _SCALAR_TYPES:
                    continue
                else:
                    next_level += self._add_non_json_value(row_index, value)
                if len(next_level) > remaining:
                    self._check_sharing(row)
                    remaining = inf
            if depth == rules.MAX_DEPTH:
                self._record_too_deep(row_index, row, level)
            elif depth == MAX_JSON_DEPTH and any(map(_is_container, level)):
                self.past_json_depth.add(row_index)
            remaining -= len(next_level)
            level = next_level
            depth += 1

    def _record_too_deep(self, row_index: int, row: Any, level: list[Any]) -> None:
        self._check_sharing(row)  # a cycle is the likelier cause, and would never end
        for value in filter(_is_container, level):
            self.too_deep[row_index] = value

    def _add_non_json_value(self, row_index: int, value: object) -> list[Any]:
        """Index a `value` that has no exact JSON type, and return its children."""
        if isinstance(value, str):
            self.texts.append(value)
            return []
        container = self._convert_value(value)
        if container is not value or not isinstance(value, dict | list | tuple):
            self.non_json_values.setdefault(row_index, []).append(value)
        if not isinstance(container, dict | list | tuple):
            return []
        self.containers.append(container)
        return list(container.values() if isinstance(container, dict) else container)

    def _convert_value(self, value: Any) -> object:
        """Convert a mapping or Pydantic model to a dict, once, and return other values unchanged.

        A failure is returned as a `ConversionError`, which classification reports with its path.
        """
        if id(value) not in self._converted and not isinstance(value, dict | type):
            if isinstance(value, Mapping):
                self._converted[id(value)] = dict(value)
            elif hasattr(value, "model_dump"):
                try:
                    dumped = value.model_dump(by_alias=True, exclude_none=True)
                except Exception as error:
                    dumped = ConversionError(f"cannot convert {type(value).__name__}: {error!a}")
                if isinstance(dumped, dict | ConversionError):
                    self._converted[id(value)] = dumped
        return self.get_converted(value)

    def _check_sharing(self, row: Any) -> None:
        """Raise `ChatError` if `row` has a cycle, or too many values in shared containers."""
        seen_ids: set[int] = set()
        repeat_count = 0
        open_containers: dict[int, tuple[object, Iterator[tuple[Any, Any]]]] = {}
        members: Iterator[tuple[Any, Any]] = iter([(None, row)])
        while True:
            for key, value in members:  # noqa: B007
                if type(value) not in _LEAF_TYPES:
                    value = self._convert_value(value)
                    if isinstance(value, dict | list | tuple) and value:
                        break
            else:
                if not open_containers:
                    return
                members = open_containers.popitem()[1][1]
                continue
            repeat_count += len(value) if id(value) in seen_ids else 0
            seen_ids.add(id(value))
            if id(value) in open_containers or repeat_count > rules.MAX_REPEATED_VALUES:
                reason = f"shared objects repeat over {rules.MAX_REPEATED_VALUES:,} values"
                path = [*(parent_key for parent_key, _ in open_containers.values()), key][1:]
                is_cycle = id(value) in open_containers
                raise ChatError(
                    "the chat contains itself" if is_cycle else reason, format_pointer(path)
                )
            open_containers[id(value)] = key, members
            if isinstance(value, dict):
                members = iter(value.items())
            else:  # a long list is mostly numbers or strings, and then there is nothing to enter
                members = iter(()) if _LEAF_TYPES.issuperset(map(type, value)) else enumerate(value)


class ConversionError(ValueError):
    """Stored in place of a Pydantic model that could not be converted to a dict."""


def _is_container(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str)


def has_no_text(value: object) -> bool:
    """Whether `value` is None, a number, or another type that prints no user-supplied text."""
    value_type = type(value)
    is_text_free = (
        value_type.__module__ in _TEXT_FREE_MODULES or value_type.__name__ in _OMITTED_TYPE_NAMES
    )
    return value is None or is_text_free or isinstance(value, Number)

"""Read and copy decoded JSON of any shape."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

type Path = tuple[Any, ...]  # keys and list indices, from the root down


def get_member(value: Any, *path: Any) -> Any:
    """Return the member of `value` at `path`, or None if there is none."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        else:
            is_index = isinstance(value, list) and isinstance(key, int) and key < len(value)
            value = value[key] if is_index else None
    return value


def get_object(value: Any, *path: Any) -> dict[str, Any]:
    """Return the dict at `path` in `value`, or an empty one if that member is not a dict."""
    member = get_member(value, *path)
    return member if isinstance(member, dict) else {}


def get_type(json_object: Mapping[str, Any]) -> str:
    """Return the `type` of a content part, block or event, or "" if it is not a string."""
    type_name = json_object.get("type")
    return type_name if isinstance(type_name, str) else ""


def list_objects(value: Any) -> list[dict[str, Any]]:
    """Return the dicts in the list `value`, or `[value]` if it is a dict itself."""
    values = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, dict)]


def replace_members(tree: Any, values: Mapping[Path, Any]) -> Any:
    """Return `tree` with each of `values` at its path, copying only the containers on the paths."""
    if () in values or not values:
        return values.get((), tree)
    values_by_key: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        values_by_key.setdefault(path[0], {})[path[1:]] = value
    if isinstance(tree, dict):
        return {
            key: replace_members(item, values_by_key.get(key, {})) for key, item in tree.items()
        }
    return [replace_members(item, values_by_key.get(index, {})) for index, item in enumerate(tree)]


def map_strings(
    value: Any,
    convert: Callable[[str], str],
    convert_other: Callable[[Any], Any] | None = None,
    merges_keys: bool = False,
) -> Any:
    """Return a copy of `value` with `convert` applied to every string, keys included.

    Keys that would collide stay unchanged, so no member is lost, unless `merges_keys` is set.
    `convert_other` gets each value that is not a string, a list or a dict.
    """
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, list):
        return [map_strings(item, convert, convert_other, merges_keys) for item in value]
    if not isinstance(value, dict):
        return convert_other(value) if convert_other else value
    keys: Sequence[Any] = [convert(key) if isinstance(key, str) else key for key in value]
    if not merges_keys and len(set(keys)) < len(keys):
        counts = Counter(keys)
        keys = [old if counts[new] > 1 else new for old, new in zip(value, keys, strict=True)]
    return {
        key: map_strings(item, convert, convert_other, merges_keys)
        for key, item in zip(keys, value.values(), strict=True)
    }


def find_key_suffixes(renames: Mapping[str, str], other_keys: Iterable[object]) -> dict[str, str]:
    """Return a suffix such as " (2)" for each old key in `renames` whose new name is in use."""
    used = set(other_keys)
    suffixes = {}
    copy_number = 1
    for old, new in renames.items():
        name = new
        while name in used:
            copy_number += 1
            suffixes[old] = f" ({copy_number})"
            name = new + suffixes[old]
        used.add(name)
    return suffixes

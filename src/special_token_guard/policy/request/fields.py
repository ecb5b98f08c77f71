"""Find the members of a request that a field pattern of the route table names.

A pattern is a list of steps, separated by slashes:

    metadata               the member with that key
    files/*/attributes     `*` is each item of a list, or each member of an object
    tools/*[mcp]/headers   `[mcp]` keeps only an object whose `type` is "mcp"
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from ...core.json_tree import Path
from ..routes import Route

type _Trie = dict[tuple[str, str], _Trie]  # by key and required type; a leaf is empty


def find_members(request: Any, patterns: tuple[str, ...], ignore_case: bool) -> dict[Path, Any]:
    """Return, by path, the members of `request` that match one of `patterns`."""
    return dict(_iter_members(request, (), _build_trie(patterns), ignore_case)) if patterns else {}


def find_data(request: Any, route: Route, server_type: str) -> dict[Path, Any]:
    """Return, by path, the members of `request` that no model reads.

    Keys must have their exact case, since another server could give `Name` another meaning.
    """
    if route.server_types and server_type not in route.server_types:
        return {}
    if not (isinstance(request, dict) and all(key in request for key in route.required_keys)):
        return {}
    if any(key in request for key in route.excluded_keys):
        return {}
    return find_members(request, route.data_fields, ignore_case=False)


@cache
def _build_trie(patterns: tuple[str, ...]) -> _Trie:
    root: _Trie = {}
    for pattern in patterns:
        node = root
        for step in pattern.split("/"):
            key, _, type_name = step.removesuffix("]").partition("[")
            node = node.setdefault((key, type_name), {})
    return root


def _iter_members(
    value: Any, path: Path, trie: _Trie, ignore_case: bool
) -> Iterator[tuple[Path, Any]]:
    for (name, type_name), children in trie.items():
        for key, member in _select_members(value, name, ignore_case):
            if type_name and not _has_type(member, type_name):
                continue
            if children:
                yield from _iter_members(member, (*path, key), children, ignore_case)
            else:
                yield (*path, key), member


def _select_members(value: Any, name: str, ignore_case: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list):
        return enumerate(value) if name == "*" else ()
    if not isinstance(value, dict):
        return ()
    if name == "*":
        return value.items()
    if ignore_case:
        return [(key, member) for key, member in value.items() if key.casefold() == name]
    return [(name, value[name])] if name in value else ()


def _has_type(value: Any, type_name: str) -> bool:
    """Whether every server reads the `type` of `value` as `type_name`. Go also reads `Type`."""
    return (
        isinstance(value, dict)
        and "type" in value
        and all(item == type_name for key, item in value.items() if key.casefold() == "type")
    )

"""Finds a preference pair whose two answers a repair would make equal."""

import re
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

from ...chat import RowEdits

# Parts of the two field names, as in `chosen_response` and `rejected_response`.
_NAME_PAIRS = (
    ("chosen", "rejected"), ("accepted", "rejected"), ("preferred", "non_preferred"),
    ("preferred", "dispreferred"), ("preferred", "rejected"), ("winner", "loser"),
    ("positive", "negative"), ("pos", "neg"), ("good", "bad"), ("better", "worse"),
    ("_a", "_b"), ("_j", "_k"), ("_w", "_l"), ("0", "1"), ("1", "2"),
)  # fmt: skip
_ANSWER_NAME = re.compile("response|answer|output|completion|conversation|summary|^y_")


@lru_cache(maxsize=1024)
def _list_counterparts(name: str) -> list[str]:
    """Returns the names that the other answer can have, in lower case, if `name` is one."""
    name = name.lower()
    return [
        name.replace(part, other)
        for pair in _NAME_PAIRS
        if len(pair[0]) > 2 or _ANSWER_NAME.search(name)  # `text_a` and `text_b` are not ranked
        for part, other in (pair, pair[::-1])
        if part in name
    ]


def _strip_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strip_strings(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_strip_strings, value))
    return value.strip() if isinstance(value, str) else value


def describe_equalized_pair(row: RowEdits) -> str | None:
    """Returns an error message if two answers differ in `row`, but not after its edits.

    Leading and trailing whitespace is ignored, since chat templates trim it.
    """
    answer_paths = {
        path[: depth + 1]: None
        for path in (edit.path for edit in row.edits)
        for depth, step in enumerate(path)
        if isinstance(step, str) and _list_counterparts(step)
    }
    if not answer_paths:
        return None
    rows = row.tree.root.container[0], row.build_row()
    for *steps, name in answer_paths:
        try:
            old, new = (reduce(getitem, steps, version) for version in rows)
        except KeyError:  # a key on the path is itself repaired
            continue
        for other in old.keys() & new.keys() if name in new else ():
            if (
                str(other).lower() in _list_counterparts(name)
                and _strip_strings(new[name]) == _strip_strings(new[other])
                and _strip_strings(old[name]) != _strip_strings(old[other])
            ):
                reason = f"the repair would make {name!r} and {other!r} equal"
                return f"{reason}; drop such rows, or use escape"
    return None

"""The syntax of JSON strings, and parsing with a fixed depth limit.

`json` accepts whatever fits on the C stack, which is 50,000 levels or millions, depending on
`ulimit`. Code that recurses over the result needs a limit that is the same everywhere.
"""

import gc
import json
from collections.abc import Callable
from typing import Any

from .errors import GuardError

MAX_JSON_DEPTH = 512

# Patterns for text that is known to be JSON. Group 1 of a string is what its quotes enclose.
STRING_PATTERN = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
HIGH_SURROGATE_PATTERN = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
UNICODE_ESCAPE_PATTERN = r"\\u[0-9a-fA-F]{4}"
# One character: a surrogate pair counts as one escape.
ESCAPE_PATTERN = (
    rf"(?:{HIGH_SURROGATE_PATTERN}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|{UNICODE_ESCAPE_PATTERN}"
    r'|\\["\\/bfnrt])'
)


class DepthError(GuardError):
    """Arrays and objects are nested deeper than `max_depth`."""

    def __init__(self, max_depth: int = MAX_JSON_DEPTH) -> None:
        super().__init__(max_depth)
        self.max_depth = max_depth

    def __str__(self) -> str:
        return f"nesting is deeper than {self.max_depth} levels"


def parse_json[Text: (str, bytes)](
    text: Text, max_depth: int = MAX_JSON_DEPTH, decode: Callable[[Text], Any] = json.loads
) -> Any:
    """Return `decode(text)`, which must consist of built-in types.

    Every failure is a `ValueError`; nesting beyond `max_depth` is a `DepthError`.
    """
    try:
        value = decode(text)
    except RecursionError:
        raise DepthError(max_depth) from None
    level = [value]
    for _ in range(max_depth):
        # The members of every list and dict in `level`, in one C call.
        if not (level := gc.get_referents(*level)):
            return value
    if any(isinstance(member, dict | list) for member in level):
        raise DepthError(max_depth)
    return value


def decode_string(escaped: str) -> str:
    """Decode `escaped`, the text between a JSON string's quotes."""
    return str(json.loads(f'"{escaped}"', strict=False))


def encode_string(value: str) -> str:
    """Encode `value` as a JSON string without the quotes, escaping only what JSON requires."""
    return json.dumps(value, ensure_ascii=False)[1:-1]

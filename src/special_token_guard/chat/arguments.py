"""Call arguments that are JSON text. Servers decode them, so each string in them is a field.

The strings are cleaned in place, without decoding: the matcher handles JSON escapes, and the
numbers, spacing and repeated keys around them stay as they were.
"""

import json
import re
from collections.abc import Iterator
from typing import Literal

from ..core.entities import Replacement
from ..core.json_syntax import STRING_PATTERN, DepthError, decode_string, parse_json
from ..core.json_tree import find_key_suffixes
from ..core.matching.normalization import JSON_ESCAPE, decode_escape

_STRING = re.compile(STRING_PATTERN + r"(\s*:\s*)?")
_STRING_OR_CONTAINER_START = re.compile(r'\s*[\[{"]')
# Only the syntax matters, so integers of any length pass.
_decode_leniently = json.JSONDecoder(parse_int=bool, strict=False).decode


# A string's position in its container: an object's key or value, or a list's item.
type Slot = Literal["key", "value", "item"]


def may_be_json(value: object) -> bool:
    """Whether `value` is text that starts as a JSON string, array or object does."""
    return isinstance(value, str) and bool(_STRING_OR_CONTAINER_START.match(value))


def is_json(text: str) -> bool:
    """Whether `text` is a valid JSON string, array or object. Raises `DepthError`."""
    if not may_be_json(text):
        return False
    try:
        parse_json(text, decode=_decode_leniently)
    except DepthError:
        raise
    except ValueError:
        return False
    return True


def iter_strings(text: str) -> Iterator[tuple[int, str, Slot]]:
    """Yield the offset, undecoded text and slot of each non-empty string in the JSON `text`."""
    value_start = -1  # where the value of the last key begins
    for match in _STRING.finditer(text):
        slot: Slot = "key" if match[2] else "value" if match.start() == value_start else "item"
        value_start = match.end()
        if string := match[1]:
            yield match.start(1), string, slot


def find_key_insertions(text: str, cleaned: str) -> list[Replacement]:
    """Insertions into `text` that keep its keys distinct once they are spelled as in `cleaned`."""
    pairs = zip(_STRING.finditer(text), _STRING.finditer(cleaned), strict=True)
    keys = [(old, new[1]) for old, new in pairs if old[2]]
    renames = {old[1]: decode_string(new) for old, new in keys if old[1] != new}
    other_keys = (decode_string(new) for old, new in keys if old[1] == new)
    suffixes = find_key_suffixes(renames, other_keys) if renames else {}
    return [(old.end(1), old.end(1), suffixes[old[1]]) for old, _ in keys if old[1] in suffixes]


def find_trimmed_start(text: str) -> int:
    """Return the index at which leading whitespace, literal or JSON-escaped, ends in `text`."""
    start = 0
    while True:
        if text[start : start + 1].isspace():
            start += 1
        elif (escape := JSON_ESCAPE.match(text, start, start + 6)) and decode_escape(
            escape
        ).isspace():
            start = escape.end()
        else:
            return start


def find_trimmed_end(text: str) -> int:
    """Return the index at which trailing whitespace, literal or JSON-escaped, starts in `text`."""
    end = len(text.rstrip())
    while end:
        if text[end - 1].isspace():
            end -= 1
            continue
        backslash = text.rfind("\\", max(0, end - 6), end)
        escape = JSON_ESCAPE.fullmatch(text, backslash, end) if backslash >= 0 else None
        if not (escape and decode_escape(escape).isspace()):
            break
        end = backslash
    return end

"""Find the pairs of delimiters around a whole conversation, as in a moderation model's template.

    <BEGIN CONVERSATION>      an opening delimiter
    User: {{ content }}       a label, so neither delimiter is adjacent to the content
    <END CONVERSATION>        the closing delimiter: the same words, but for the keyword

Text that holds the closing delimiter appears to end there, and can address the model after it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .jinja import CONTENT, PLACEHOLDERS, VALUE

_NAME = r"[^\W\d_][\w' -]{0,60}"
_DELIMITER = re.compile(
    rf"[<\[]{{1,3}}[ /|]{{0,2}}{_NAME}\|?[>\]]{{1,3}}"
    rf"|(?<![^\n{PLACEHOLDERS}])[ \t]{{0,16}}+"
    rf"(?P<line>[-=#*~_+%@]{{2,20}}+ ?{_NAME}[-=#*~_+%@:]{{0,20}}|[A-Z][A-Z_ ]{{2,60}}:?)"
    rf"(?![^\n{PLACEHOLDERS}])"
)
_OPENING_WORDS = frozenset(("begin", "beginning", "start"))
_CLOSING_WORDS = frozenset(("end", "stop"))
_IGNORED_WORDS = _OPENING_WORDS | _CLOSING_WORDS | {"the", "of"}


class Frame(NamedTuple):
    opener: str
    closer: str
    encloses_input: bool


def iter_frames(outline: str) -> Iterator[Frame]:
    """Yield each pair of delimiters in `outline`.

    A pair with no keyword, such as `<chat>` and `</chat>`, is common in a template's instructions.
    It counts only if it encloses a message's content and its opener ends a line.
    """
    openers: dict[tuple[str, ...], tuple[str, int, bool]] = {}
    offset, content_index, value_index = 0, -1, -1
    for match in _DELIMITER.finditer(outline):
        content_index = max(content_index, outline.rfind(CONTENT, offset, match.start()))
        value_index = max(value_index, outline.rfind(VALUE, offset, match.start()))
        offset = match.end()
        delimiter = (match["line"] or match[0]).strip()
        words = re.findall(r"[^\W_]+", delimiter.lower())
        name = tuple(word for word in words if word not in _IGNORED_WORDS)
        has_closing_word = not _CLOSING_WORDS.isdisjoint(words)
        if not (has_closing_word or "/" in delimiter):
            has_opening_word = not _OPENING_WORDS.isdisjoint(words)
            if has_opening_word or outline[offset : offset + 1] in "\n" + PLACEHOLDERS:
                openers[name] = delimiter, offset, has_opening_word
        elif name in openers:
            opener, start, has_opening_word = openers.pop(name)
            is_tag_pair = delimiter.replace("/", "", 1) == opener and content_index >= start
            if (has_opening_word and has_closing_word) or is_tag_pair:
                yield Frame(opener, delimiter, max(content_index, value_index) >= start)

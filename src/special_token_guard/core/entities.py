"""The HTML entities that escaping writes, and how `unescape` decodes the reversible ones.

A reversible escape has two forms. A well-known token that overlaps no other gets the *readable*
one, `&lt;|end|&gt;`. Anything else gets *exact* entities, which two leading zeros distinguish from
ordinary ones: `&#0060;`. A *lookalike*, input that already has either form, has its `&` written as
`&#0038;`.
"""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from .errors import require_text
from .lazy_pattern import compile_lazily
from .matching.normalization import iter_units
from .tokens.registry import get_numbered_rule
from .tokens.table import READABLE

type Replacement = tuple[int, int, str]  # start, end, replacement

_READABLE = frozenset(READABLE.split())
_NAMED_ENTITIES = {"<": "&lt;", ">": "&gt;"}
_BODY = r"[^&<>\[\]\s\\]{1,126}"
_MAX_ESCAPE_CHARACTERS = len("&#91;&#93;") + 126
_ESCAPED = compile_lazily(rf"&(?:lt;({_BODY})&gt|#91;({_BODY})&#93|#00([1-9][0-9]{{0,6}}|0));")
_PARTIAL_ENTITY = compile_lazily(rf"&(?:(?:lt|#91);(?:{_BODY}(?:&[#\w]{{0,3}})?)?|[#\w]{{0,10}})\Z")
_WITH_JSON_ESCAPE = compile_lazily(r"&(?:lt|#91);[^&\s\\]{0,126}\\")
_BRACKETED = compile_lazily(rf"<{_BODY}>|\[{_BODY}\]")


@lru_cache(maxsize=4096)
def find_escape_replacements(
    match: str, exact: bool = False, is_isolated: bool = False
) -> tuple[Replacement, ...]:
    """Return replacements that escape the brackets of `match`, or else its first character.

    `exact` selects exact entities. `is_isolated` means that no other match overlaps this one.
    """
    units = list(iter_units(match))
    brackets = [unit for unit in units if _is_bracket(unit[2])]
    return tuple(
        (
            start,
            end,
            _format_exact_entities(match[start:end], is_isolated)
            if exact
            else "".join(map(_format_entity, decoded)),
        )
        for start, end, decoded in brackets or units[:1]
    )


def splice[Text: (bytes, str)](text: Text, replacements: Iterable[tuple[int, int, Text]]) -> Text:
    """Return `text` with `replacements` applied. They must be sorted and disjoint."""
    parts: list[Text] = []
    position = 0
    for start, end, replacement in replacements:
        parts += text[position:start], replacement
        position = end
    parts.append(text[position:])
    return text[:0].join(parts)


def shift_replacements(replacements: Iterable[Replacement], offset: int) -> list[Replacement]:
    return [(start + offset, end + offset, replacement) for start, end, replacement in replacements]


@lru_cache(maxsize=4096)
def escape_isolated_match(match: str, exact: bool) -> str:
    """Return the escaped text of a `match` that overlaps no other. `exact` makes it reversible."""
    replacements = find_escape_replacements(
        match, exact and not _is_readable(match), is_isolated=True
    )
    return splice(match, replacements)


@lru_cache(maxsize=4096)
def _is_readable(match: str) -> bool:
    """Whether `unescape` restores `match` from its readable form."""
    if not _BRACKETED.fullmatch(match) or len(find_escape_replacements(match)) != 2:
        return False
    has_pipe = match[1] in "|｜" or match[-2] in "|｜"
    return has_pipe or match in _READABLE or get_numbered_rule(match) in _READABLE


def mark_lookalikes(text: str) -> str:
    """Escape the `&` of each lookalike in `text`, so that `unescape` returns it unchanged."""
    return splice(text, find_mark_replacements(text)) if "&" in text else text


def find_mark_replacements(text: str) -> list[Replacement]:
    """Return the replacements that `mark_lookalikes` applies to `text`."""
    starts = _iter_lookalikes(text) if "&" in text else ()
    return [(start, start + 1, _format_exact_entities("&")) for start in starts]


def needs_marks(text: str) -> bool:
    """Whether `mark_lookalikes` changes `text`."""
    return "&" in text and next(_iter_lookalikes(text), None) is not None


def _iter_lookalikes(text: str) -> Iterator[int]:
    return (m.start() for m in _ESCAPED.finditer(text) if _restore_escape(m) != m[0])


def has_lookalike(text: str) -> bool:
    """Whether `text` may contain a lookalike, including one written with JSON escapes."""
    return r"\u0026" in text or needs_marks(text) or bool(_WITH_JSON_ESCAPE.search(text))


def unescape(text: str) -> str:
    """Undo the `reversible` mode in `text` exactly. Other entities, as in `&lt;div&gt;`, stay."""
    return _ESCAPED.sub(_restore_escape, text) if "&" in require_text(text) else text


def find_partial_entity(text: str) -> int:
    """Return the start of an incomplete escape at the end of `text`, or else `len(text)`."""
    match = _PARTIAL_ENTITY.search(text, max(0, len(text) - _MAX_ESCAPE_CHARACTERS))
    return match.start() if match else len(text)


def _is_bracket(decoded: str) -> bool:
    return any(c in "<>[]" for c in unicodedata.normalize("NFKD", decoded))


def _format_entity(character: str) -> str:
    return _NAMED_ENTITIES.get(character) or f"&#{ord(character)};"


def _format_exact_entities(unit: str, is_isolated: bool = True) -> str:
    # Once its backslashes are escaped, the letters and digits of a JSON escape are harmless, unless
    # another match overlaps them.
    return re.sub(
        r"\A.|\W" if is_isolated else r"\w|\W", lambda match: f"&#00{ord(match[0])};", unit
    )


def _restore_escape(match: re.Match[str]) -> str:
    angled, squared, code = match.groups()
    if code:
        return chr(int(code)) if int(code) <= sys.maxunicode else match[0]
    spelling = f"<{angled}>" if angled else f"[{squared}]"
    return spelling if _is_readable(spelling) else match[0]

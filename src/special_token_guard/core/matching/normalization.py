"""What later processing can do to a character: JSON decoding, normalization or deletion.

A *unit* is the source text of one character: the character itself, or a JSON escape with its
backslashes.
"""

import re
import unicodedata
from codecs import utf_32_le_decode
from collections.abc import Collection, Iterator
from functools import cache, lru_cache, partial
from itertools import compress, filterfalse

from ..lazy_pattern import compile_lazily

# Chat templates delete these from content, which concatenates the text on both sides.
STRIPPED_DIRECTIVES = ("/think", "/no_think", "/system_override")

MAX_PADDING_CHARACTERS = 256
_FORM_SEPARATOR = "\0"  # no character normalizes to it

_HEX = "[0-9a-fA-F]"
_BACKSLASH_RUN = rf"\\{{1,{MAX_PADDING_CHARACTERS}}}+"
_HIGH_SURROGATE, _LOW_SURROGATE = f"[dD][89abAB]{_HEX}{{2}}", f"[dD][c-fC-F]{_HEX}{{2}}"
JSON_ESCAPE = compile_lazily(
    f'{_BACKSLASH_RUN}(?:u({_HIGH_SURROGATE}){_BACKSLASH_RUN}u({_LOW_SURROGATE})|u({_HEX}{{4}})|(["/bfnrt]))'
)
PARTIAL_JSON_ESCAPE = compile_lazily(
    rf"{_BACKSLASH_RUN}(?:u{_HIGH_SURROGATE}(?:{_BACKSLASH_RUN})?)?(?:u{_HEX}{{0,3}})?\Z"
)
SHORT_ESCAPES = dict(zip('"/bfnrt', '"/\b\f\n\r\t', strict=True))

_INVISIBLE_CATEGORIES = frozenset(("Cc", "Cf", "Cs"))  # none of which is printable
# Unicode's default-ignorable code points outside category Cf, and the replacement character.
_IGNORABLE = compile_lazily(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8"
    "\ufffd\U000e0000-\U000e0fff]"
)


def decode_escape(escape: re.Match[str]) -> str:
    """Return the character that a match of `JSON_ESCAPE` encodes."""
    high, low, code, short = escape.groups()
    if high:
        return bytes.fromhex(high + low).decode("utf-16-be")
    return chr(int(code, 16)) if code else SHORT_ESCAPES[short]


def iter_escape_spellings(character: str) -> Iterator[str]:
    """Yield what can follow the backslash in a JSON escape of `character`, in lower case."""
    yield "u" + character.encode("utf-16-be", "surrogatepass").hex()[:4]
    yield from (letter for letter, decoded in SHORT_ESCAPES.items() if decoded == character)


def iter_units(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield each unit's start, end and decoded text. A pair of backslashes is never split."""
    start = 0
    while start < len(text):
        if escape := JSON_ESCAPE.match(text, start):
            end, decoded = escape.end(), decode_escape(escape)
        else:
            end = start + 1
            while text.startswith("\\\\", end - 1):
                end += 1
            # The run is too long for one escape, and its last backslash starts the next unit.
            if (end - start) % 2 and JSON_ESCAPE.match(text, end - 1):
                end -= 1
            decoded = text[start:end]
        yield start, end, decoded
        start = end


def is_invisible(character: str) -> bool:
    if character.isascii():
        return not character.isprintable() and character not in "\t\n\r"
    return unicodedata.category(character) in _INVISIBLE_CATEGORIES or bool(
        _IGNORABLE.match(character)
    )


@cache
def list_invisible_characters() -> list[str]:
    """Return every invisible character in the Basic Multilingual Plane."""
    # `is_invisible` is slow, so it gets only what the same tables select in bulk.
    characters = _build_character_range(0, 0x10000)
    unprintable = "".join(filterfalse(str.isprintable, _iter_blocks(characters)))
    categories = map(unicodedata.category, unprintable)
    selected = compress(unprintable, map(_INVISIBLE_CATEGORIES.__contains__, categories))
    return list(filter(is_invisible, sorted({*selected, *_IGNORABLE.findall(characters)})))


@lru_cache(maxsize=1 << 14)
def get_normalized_forms(character: str, folds_case: bool, strips_accents: bool) -> tuple[str, ...]:
    """Return the strings that `character` can become, with "" if it can be deleted.

    Composed forms are omitted, since the trie also has the decomposed form of each token.
    """
    forms = [character, *(unicodedata.normalize(form, character) for form in ("NFD", "NFKD"))]
    if folds_case:
        forms += [form.lower() for form in forms]
    if strips_accents:
        forms += ["".join(c for c in form if not _is_accent(c)) for form in forms]
    if is_invisible(character):
        forms.append("")
    return tuple(dict.fromkeys(forms))


def _is_accent(character: str) -> bool:
    # Normalizers that strip accents drop all marks, and BERT's drops private-use characters.
    return unicodedata.category(character) in ("Mn", "Mc", "Me", "Co")


@cache
def build_normalization_table(folds_case: bool) -> tuple[list[str], list[str]]:
    """Return the characters that normalization or case folding changes, and their forms.

    Each kind of form is one searchable string, with `_FORM_SEPARATOR` between two characters.
    """
    # Outside these ranges there is no such character.
    characters = _build_character_range(0, 0x20000) + _build_character_range(0x2F800, 0x2FB00)
    is_normalized = partial(unicodedata.is_normalized, "NFKD")

    def is_normalized_lower_case(text: str) -> bool:
        return is_normalized(text) and text.lower() == text

    is_unchanged = is_normalized_lower_case if folds_case else is_normalized
    blocks = filterfalse(is_unchanged, _iter_blocks(characters))
    changed = list(filterfalse(is_unchanged, "".join(blocks)))
    joined = _FORM_SEPARATOR.join(changed)
    forms = [unicodedata.normalize(form, joined) for form in ("NFD", "NFKD")]
    if folds_case:
        forms += [form.lower() for form in forms]
    return changed, forms


def find_characters_normalizing_to(letters: Collection[str], folds_case: bool) -> set[str]:
    """Return the characters that have a normalized form containing one of `letters`."""
    characters, all_forms = build_normalization_table(folds_case)
    found = set()
    for forms in all_forms if letters else ():
        index = position = 0
        for match in re.finditer(f"[{re.escape(''.join(letters))}]", forms):
            index += forms.count(_FORM_SEPARATOR, position, match.start())
            position = match.start()
            found.add(characters[index])
    return found


def _build_character_range(start: int, stop: int) -> str:
    """Return the code points from `start` up to `stop`, which must be multiples of 256."""
    # Writing UTF-32 one byte position at a time is four times as fast as converting each integer.
    rows = range(start >> 8, stop >> 8)
    data = bytearray(4 * (stop - start))
    data[0::4] = bytes(range(256)) * len(rows)
    data[1::4] = b"".join([bytes([row & 0xFF]) * 256 for row in rows])
    data[2::4] = b"".join([bytes([row >> 8]) * 256 for row in rows])
    return utf_32_le_decode(data, "surrogatepass", True)[0]


def _iter_blocks(text: str) -> Iterator[str]:
    return (text[start : start + 64] for start in range(0, len(text), 64))

"""Proves with Hyperscan, from the `fast` extra, that bytes are valid UTF-8.

Python can only validate by decoding. One emoji makes that write four bytes for each character,
which takes longer than the search for tokens. Hyperscan skips ASCII and writes nothing.
"""

from collections.abc import Buffer
from functools import cache

from ...core.matching.hyperscan import ByteScanner

_TAIL = "80-bf"
# The byte ranges of each well-formed sequence, from table 3-7 of the Unicode Standard.
_SEQUENCES = (
    ("00-7f",),
    ("c2-df", _TAIL),
    ("e0-e0", "a0-bf", _TAIL),
    ("e1-ec", _TAIL, _TAIL),
    ("ed-ed", "80-9f", _TAIL),
    ("ee-ef", _TAIL, _TAIL),
    ("f0-f0", "90-bf", _TAIL, _TAIL),
    ("f1-f3", _TAIL, _TAIL, _TAIL),
    ("f4-f4", "80-8f", _TAIL, _TAIL),
)


def matches_utf8(data: Buffer) -> bool:
    """Returns True only if `detection.is_utf8` would. It may be False for very short `data`."""
    return bool(_compile_scanner().scan_bytes(data))


@cache
def _compile_scanner() -> ByteScanner:
    classes = [[rf"[\x{span[:2]}-\x{span[3:]}]" for span in spans] for spans in _SEQUENCES]
    whole = "|".join(map("".join, classes))
    truncated = "|".join("".join(parts[:n]) for parts in classes for n in range(1, len(parts)))
    return ByteScanner.compile_patterns([(0, rf"^(?:{whole})+(?:{truncated})?\z")])

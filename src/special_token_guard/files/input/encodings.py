"""Selects the codec of a file from declarations only, and refuses a codec that hides a token.

Invalid bytes pass through, because source trees and logs are full of them. But a full-width bar is
the bytes A3 FC in GBK, so a GBK file read as UTF-8 would have lost its tokens and look clean.
`check_chunks` therefore reads suspect bytes in other encodings too. It never chooses one: a token
that only another encoding spells is an error that names `--encoding`.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from ..results import FileError
from .detection import MIN_DISTINCTIVE_CHARACTERS, is_utf8

if TYPE_CHECKING:
    from ...guard import Guard
    from ..config import Job

HIDDEN_TOKEN_REMEDY = "pass its encoding as --encoding"

_CODECS_BY_BOM = {  # the UTF-32 little-endian mark starts with that of UTF-16
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BOMS = tuple(_CODECS_BY_BOM)
_WIDE_PREFIXES = "utf-16", "utf-32"
_DECLARATION = rb"(?i)<(?:\?xml\s[^>]*?encoding|meta\s[^>]*?charset)\s*=\s*[\"']?([\w.:-]{1,40})"
_DECLARATION_BYTES = 1024  # as far as a browser looks
# The encodings that have full-width characters.
_MULTIBYTE_CODECS = (
    "utf-8",
    "gb18030",
    "cp932",
    "cp949",
    "cp950",
    "euc_jp",
    "utf-16-le",
    "utf-16-be",
)
_CODEC_LABELS = {
    "gb18030": "GBK (gb18030)", "cp932": "Shift JIS (cp932)", "cp949": "EUC-KR (cp949)",
    "cp950": "Big5 (cp950)",
}  # fmt: skip
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_OVERLAP_BYTES = 512  # between chunks, for a token that spans two
_MIN_SCANNER_BYTES = 1 << 14  # decoding a shorter chunk is faster than a call to Hyperscan


def select_codec(head: bytes, named_codec: str, is_markup: bool) -> str:
    """Returns the codec of a file that starts with `head`. `named_codec` is from `--encoding`.

    A byte-order mark comes first, and in HTML or XML a declaration replaces the UTF-8 default.
    """
    if head.startswith(_BOMS):
        return next(codec for bom, codec in _CODECS_BY_BOM.items() if head.startswith(bom))
    if named_codec == "utf-8":
        return (is_markup and _get_declared_codec(head)) or named_codec
    if named_codec.startswith(_WIDE_PREFIXES):
        # Every line break, space and ASCII letter has a NUL byte in these encodings.
        if head and b"\0" not in head:
            raise FileError(
                f"is not {named_codec} text (it has no byte-order mark and no NUL byte); leave "
                "out --encoding, which a file with a byte-order mark does not need"
            )
        return named_codec + "-le" if named_codec in _WIDE_PREFIXES else named_codec
    return named_codec


def _get_declared_codec(head: bytes) -> str | None:
    """Returns the encoding that an XML declaration or a `<meta>` names, unless it is outdated."""
    for codec in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        if head.startswith("<?xml".encode(codec)):  # as appendix F of the XML standard describes
            return codec
    match = re.search(_DECLARATION, head[:_DECLARATION_BYTES])
    if not match or match[1].lower() == b"utf-8" or (not head.isascii() and is_utf8(head)):
        return None
    with suppress(LookupError, ValueError):
        if match[0].decode(match[1].decode()) == match[0].decode("latin-1"):  # not so in UTF-16
            return codecs.lookup(match[1].decode()).name.removesuffix("-sig")
    return None


def check_chunks(chunks: Iterable[bytes], codec: str, job: Job) -> Iterator[bytes]:
    """Yields `chunks`. Raises `FileError` at a token that `codec` would not decode."""
    overlap = b""
    for chunk in chunks:
        check_chunk(chunk, codec, job, overlap)
        # The overlap starts at a multiple of four bytes, which keeps UTF-16 and UTF-32 aligned.
        length = _OVERLAP_BYTES + (len(overlap) + len(chunk)) % 4
        overlap = (overlap + chunk[-length:])[-length:]
        yield chunk


def check_chunk(chunk: bytes, codec: str, job: Job, overlap: bytes = b"") -> None:
    """Makes the check of `check_chunks` for one chunk. `overlap` is the end of the previous one."""
    if codec != "utf-8" or not (chunk.isascii() or _is_valid_chunk(chunk, job)):
        _check_other_codecs(overlap + chunk, codec, job.guard)


def _is_valid_chunk(chunk: bytes, job: Job) -> bool:
    """Whether `chunk` is valid UTF-8, apart from a character that is cut at either end."""
    chunk = chunk.lstrip(_CONTINUATION_BYTES)
    if job.state.byte_search and len(chunk) >= _MIN_SCANNER_BYTES:
        from .utf8_scanner import matches_utf8

        if matches_utf8(chunk):
            return True
    return is_utf8(chunk)


def _check_other_codecs(data: bytes, codec: str, guard: Guard) -> None:
    visible: Counter[str] | None = None
    hidden_by_codec = {}
    for other, markers in _get_markers(guard).items():
        windows = [data] if other == "utf-8" else _iter_windows(data, markers)
        text = "" if other == codec else "?".join(part.decode(other, "replace") for part in windows)
        # Invalid bytes and NULs are padding to the matcher. Here they mean a wrong codec.
        text = text.replace("\ufffd", "?").replace("\0", "?")
        if spellings := _count_spellings(text, guard):
            if visible is None:
                visible = _count_spellings(data.decode(codec, "replace"), guard)
            if hidden := spellings - visible:
                hidden_by_codec[other] = next(iter(hidden))
    if hidden_by_codec:
        names = " or ".join(_CODEC_LABELS.get(other, other) for other in hidden_by_codec)
        token = next(iter(hidden_by_codec.values()))
        raise FileError(
            f"is not {codec} text, and has the token {token} if it is {names}; "
            + HIDDEN_TOKEN_REMEDY
        )


def _iter_windows(data: bytes, markers: set[bytes]) -> Iterator[bytes]:
    """Yields disjoint slices of `data` that include the surroundings of each of `markers`."""
    offsets = [
        match.start()
        for marker in markers
        if max(marker) in data  # `memchr` is twenty times as fast as `re`
        for match in re.finditer(re.escape(marker), data)
    ]
    start = end = 0
    for offset in sorted(offsets):
        if offset - _OVERLAP_BYTES > end:
            yield data[start:end]
            start = (offset - _OVERLAP_BYTES) // 2 * 2  # keeps UTF-16 aligned
        end = offset + _OVERLAP_BYTES
    yield data[start:end]


def _count_spellings(text: str, guard: Guard) -> Counter[str]:
    return Counter(
        finding.spelling
        for finding in guard.scan(text).findings
        if not finding.cause and len(finding.spelling) >= MIN_DISTINCTIVE_CHARACTERS
    )


@lru_cache(maxsize=4)
def _get_markers(guard: Guard) -> dict[str, set[bytes]]:
    """Maps each multibyte codec to byte strings, one of which a token that it hides contains."""
    characters = set("<[|".translate({code: code + 0xFEE0 for code in range(128)}))  # full-width
    for token in guard.tokens:
        characters.update([character for character in token.text if not character.isascii()][:1])
    return {
        codec: {character.encode(codec, "ignore") for character in characters} - {b""}
        for codec in _MULTIBYTE_CODECS
    }

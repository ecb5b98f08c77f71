"""Verifies the streams of a PDF that can give text. PDFium shows a damaged page as empty.

The input is a copy that PDFium has written. That copy is decrypted and has one regular syntax, so
its objects can be listed without a PDF parser, and it keeps each stream's compressed bytes. But
PDFium compresses a stream that had no filter, and that new checksum proves nothing. Such a stream
is recognized by its first bytes, which the original file has verbatim.
"""

import base64
import mmap
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...input.members import ExpansionLimit
from ...results import FileError
from . import syntax

MAX_STREAM_BYTES = 128_000_000  # decompressed; PDFium parses a page's stream in memory

_OBJECT_START = re.compile(rb"[\r\n](\d+) \d+ obj\r\n")
_OBJECT_END = re.compile(rb"\r\nendobj\r\n|>>stream\r\n")
_HEAD_BYTES = 8
_STREAM_HEAD = re.compile(rb"stream[ \t]*+(?:\r\n|[\r\n])(?=(.{%d}))" % _HEAD_BYTES, re.DOTALL)
_LENGTH = re.compile(rb"/Length (\d+)\s*(?:/|$)")
_FILTERS = re.compile(rb"/Filter\s*(\[[^\]]*\]|/\w+)")
_PAGE_CONTENTS = re.compile(rb"/Contents\s*(\[[\d\sR]*\]|\d+ \d+ R)")
# Pictures, font programs, colour profiles, metadata and attachments give a page no text.
_WITHOUT_TEXT = re.compile(
    rb"/Subtype/(?:Image|Type1C|CIDFontType0C|OpenType|XML)\b|/Length1 |/N [134]\b|/EmbeddedFile\b"
)
_REFERENCE = re.compile(rb"(\d+) \d+ R")
_FORM = re.compile(rb"/Subtype/Form\b")
_ENCODING_ENTRY = re.compile(rb"/(?:Filter|DecodeParms)\s*(?:\[[^\]]*\]|\d+ \d+ R)")
_PREDICTOR = re.compile(rb"/Predictor (?!1\b)")
_FLATE_FILTERS = frozenset((b"FlateDecode", b"Fl"))
_IMAGE_FILTERS = frozenset(b"DCTDecode JPXDecode JBIG2Decode CCITTFaxDecode".split())
_END_MARKERS = {b"ASCII85Decode": b"~", b"A85": b"~", b"ASCIIHexDecode": b">", b"AHx": b">"}
_MAX_ENCODING_BYTES = 200  # of an object that names filters or their parameters
_INPUT_BYTES = 1 << 14  # expands to at most 17 MB
_SYNC_FLUSH = b"\0\0\xff\xff"  # ends a stream whose writer flushed it and never closed it


class _Object(NamedTuple):
    text: bytes  # up to its stream, if it has one
    span: slice | None  # of that stream


class _Stream(NamedTuple):
    data: bytes
    has_checksum: bool


def verify_streams(
    data: mmap.mmap, original: mmap.mmap, limit: ExpansionLimit
) -> list[tuple[int, str]]:
    """Raises an error if a stream of `data`, the copy of `original`, is damaged or too large.

    Returns the first object number and the string operands of each page or form without a checksum.
    """
    objects = dict(_iter_objects(data))
    stored_heads = set(_STREAM_HEAD.findall(original))

    def read_stream(number: int) -> _Stream:
        text, span = objects[number]
        with _name_damaged_object(number):
            stream = _decode_stream(data[span or slice(0)], _resolve_encoding(text, objects), limit)
        if stream.data[:_HEAD_BYTES] in stored_heads:
            return stream._replace(has_checksum=False)
        return stream

    operands = []
    contents = _list_contents(objects)
    checked = {number for numbers in contents for number in numbers}
    # Pages can share a stream, such as a letterhead, and it counts once towards `limit`.
    verified: set[int] = set()
    for numbers in contents:
        streams = {number: read_stream(number) for number in numbers if number not in verified}
        verified.update(number for number, stream in streams.items() if stream.has_checksum)
        if not verified.issuperset(numbers):
            # A page's streams are one text: an operator's operands can be in the previous one.
            parts = (
                (streams.get(number) or read_stream(number)).data + b"\n" for number in numbers
            )
            with _name_damaged_object(numbers[0]):
                operands.append((numbers[0], syntax.read_strings(_join_chunks(parts))))
    for number, (text, span) in objects.items():
        if span and number not in checked and not _WITHOUT_TEXT.search(text):
            content, has_checksum = read_stream(number)
            with _name_damaged_object(number):
                if not has_checksum and b"begincmap" in content and b"endcmap" not in content:
                    raise ValueError("its character map ends early")
    return operands


@contextmanager
def _name_damaged_object(number: int) -> Iterator[None]:
    try:
        yield
    except FileError:  # a limit, and a subclass of `ValueError`
        raise
    except (ValueError, zlib.error) as error:
        raise ValueError(f"the stream of object {number} is damaged: {error}") from None


def _list_contents(objects: dict[int, _Object]) -> list[tuple[int, ...]]:
    """Returns the stream numbers of each page and form. Raises an error if a stream is missing."""

    def list_references(text: bytes) -> list[int]:
        return list(map(int, _REFERENCE.findall(text)))

    contents: list[tuple[int, ...]] = []
    for number, (text, span) in objects.items():
        if span and _FORM.search(text):
            contents.append((number,))
        elif b"/Type/Page" in text and (entry := _PAGE_CONTENTS.search(text)):
            numbers = list_references(entry[1])
            if len(numbers) == 1 and (array := objects.get(numbers[0])) and array.text[:1] == b"[":
                numbers = list_references(array.text)
            contents.append(tuple(numbers))
    for number in (number for numbers in contents for number in numbers):
        if number not in objects or not objects[number].span:
            raise ValueError(f"the content of a page, object {number}, is missing")
    return list(dict.fromkeys(filter(None, contents)))


def _resolve_encoding(dictionary: bytes, objects: dict[int, _Object]) -> bytes:
    """Returns `dictionary` with the references in its `/Filter` and `/DecodeParms` expanded."""

    def expand_reference(reference: re.Match[bytes]) -> bytes:
        target = objects.get(int(reference[1]))
        return target.text[:_MAX_ENCODING_BYTES] if target else b""

    for _ in range(2):  # a reference to an array of references
        dictionary = _ENCODING_ENTRY.sub(
            lambda m: _REFERENCE.sub(expand_reference, m[0]), dictionary
        )
    return dictionary


def _iter_objects(data: mmap.mmap) -> Iterator[tuple[int, _Object]]:
    """Yields each object's number with the object."""
    position = 0
    while (start := _OBJECT_START.search(data, position)) and (
        end := _OBJECT_END.search(data, start.end())
    ):
        dictionary = data[start.end() : end.start()]
        length = _LENGTH.search(dictionary) if end[0].startswith(b">>") else None
        span = slice(end.end(), end.end() + int(length[1])) if length else None
        position = span.stop if span else end.end() - 1
        yield int(start[1]), _Object(dictionary, span)


def _decode_stream(data: bytes, dictionary: bytes, limit: ExpansionLimit) -> _Stream:
    """Applies the filters that `dictionary` names. Raises `ValueError` if `data` is damaged."""
    filters = _FILTERS.search(dictionary)
    names = re.findall(rb"/(\w+)", filters[1]) if filters and data else []
    has_checksum = not data
    for name in names:
        # Flate finds a truncation by itself, and some writers then omit the marker.
        if _END_MARKERS.get(name, b"") not in data and _FLATE_FILTERS.isdisjoint(names):
            raise ValueError("it ends early")
        if name in _FLATE_FILTERS:
            data, has_checksum = _inflate_stream(data, limit)
        elif name in (b"ASCII85Decode", b"A85"):
            data = base64.a85decode(b"".join(data.split()).removeprefix(b"<~").partition(b"~")[0])
        elif name in (b"ASCIIHexDecode", b"AHx"):
            data = syntax.decode_hex(data)
        elif name in (b"RunLengthDecode", b"RL"):
            data = _join_chunks(limit.count_chunks(syntax.decode_run_length(data)))
        elif name in (b"LZWDecode", b"LZW"):
            early_change = b"/EarlyChange 0" not in dictionary
            data = _join_chunks(limit.count_chunks(syntax.decode_lzw(data, early_change)))
        elif name in _IMAGE_FILTERS:  # a thumbnail has no `/Subtype`
            break
        elif name != b"Crypt":
            raise ValueError(f"its filter {name.decode()} is unknown")
    if not has_checksum and _PREDICTOR.search(dictionary) and b"/Width" not in dictionary:
        raise ValueError("it has a predictor and no checksum, so it cannot be verified")
    return _Stream(data, has_checksum)


def _join_chunks(chunks: Iterable[bytes]) -> bytes:
    output = bytearray()
    for chunk in chunks:
        output += chunk
        if len(output) > MAX_STREAM_BYTES:
            raise FileError(
                f"has a stream that expands to over {MAX_STREAM_BYTES:,} bytes; export its text, "
                "or --exclude it"
            )
    return bytes(output)


def _inflate_stream(data: bytes, limit: ExpansionLimit) -> _Stream:
    """Decompresses a zlib stream. Some writers omit the checksum, so only a wrong one is damage."""
    zlib.decompressobj().decompress(data[:2])  # validates the header
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    inputs = (data[offset : offset + _INPUT_BYTES] for offset in range(2, len(data), _INPUT_BYTES))
    output = _join_chunks(limit.count_chunks(map(decompressor.decompress, inputs)))
    if not (decompressor.eof or data.rstrip(b"\r\n").endswith(_SYNC_FLUSH)):
        raise ValueError("it ends early")
    checksum = decompressor.unused_data[:4]
    if len(checksum) == 4 and int.from_bytes(checksum) != zlib.adler32(output):
        raise ValueError("its checksum is wrong")
    return _Stream(output, len(checksum) == 4)

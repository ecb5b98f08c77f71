"""Splits HTML and XML into segments of decoded text, using the standard library's parsers.

A loader joins the text of all elements, so tags do not separate a token's halves. For
`&lt;b<i title="x">c</i>`, the segments are:

    stream   text            stored length
    text     `<`             4, a character reference
    text     `b`             1
    tags     `i title="x"`   11
    text     `c`             1

Each stream is searched as one text. `tags` has attributes and comments, with a separator after
each. Scripts and style sheets have their own stream, since only some loaders include them.
"""

import html
import re
from collections.abc import Iterable, Iterator
from html.entities import html5
from html.parser import HTMLParser
from typing import NamedTuple
from xml.parsers import expat

from ...input.compression import is_out_of_memory
from ...input.reader import BOM
from ...results import FileError

TEXT, TAGS, SCRIPTS = range(3)

_REFERENCE = re.compile(r"&(?:#[0-9]+|#[xX][0-9a-fA-F]+|[A-Za-z][A-Za-z0-9]{0,31});?")
_CDATA_START, _CDATA_END = "<![CDATA[", "]]>"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Segment(NamedTuple):
    stream: int
    text: str
    line: int
    column: int
    offset: int  # in the stored text; expat gives none
    stored_length: int | None  # of a character reference; None if `text` is stored verbatim
    is_escapable: bool = True  # whether character references are decoded at this position
    is_separator: bool = False


def _make_separator(line: int, column: int, offset: int) -> Segment:
    return Segment(TAGS, " \n", line, column, offset, 0, is_separator=True)


def advance_position(line: int, column: int, text: str) -> tuple[int, int]:
    """Returns the line and column after `text`, which starts at `line` and `column`."""
    last = text.rfind("\n")
    return (line, column + len(text)) if last < 0 else (line + text.count("\n"), len(text) - last)


class _LenientParser(HTMLParser):
    """Reads any text, and keeps the offsets. `updatepos` follows each event with its span."""

    def __init__(self, is_xml: bool, includes_plain_tags: bool) -> None:
        super().__init__()
        if is_xml:  # no element has raw text
            self.CDATA_CONTENT_ELEMENTS = self.RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]
        self.segments: list[Segment] = []
        self._is_xml = is_xml
        self._includes_plain_tags = includes_plain_tags
        self._is_data = False
        self._position = 1, 1
        self._offset = 0

    def handle_data(self, data: str) -> None:
        self._is_data = True

    def updatepos(self, i: int, j: int) -> int:
        stored = self.rawdata[i:j]
        if not self._offset and stored.startswith(BOM):
            self._position = 1, 0
        if self._is_data and self.cdata_elem in ("script", "style"):
            self._add_text(SCRIPTS, stored, 0, len(stored), is_escapable=False)
        elif self._is_data:
            is_raw = self.cdata_elem in (*self.CDATA_CONTENT_ELEMENTS, "plaintext")
            self._add_text(TEXT, stored, 0, len(stored), is_escapable=not is_raw)
        elif stored.startswith(_CDATA_START):
            end = len(stored.removesuffix(_CDATA_END))
            # An HTML5 parser ends the section at its first `>`, and decodes what follows.
            raw_end = end if self._is_xml else stored.find(">", 0, end) + 1 or end
            self._add_text(TEXT, stored, len(_CDATA_START), raw_end, is_escapable=False)
            self._add_text(TEXT, stored, raw_end, end, is_escapable=True)
        elif stored:
            is_tag = stored[1:2].isalpha()
            self._add_markup(stored, 1, len(stored.removesuffix(">")), is_escapable=is_tag)
        self._is_data = False
        self._position = advance_position(*self._position, stored)
        self._offset += len(stored)
        return j

    def _add_markup(self, stored: str, start: int, end: int, is_escapable: bool) -> None:
        if self._includes_plain_tags or (is_escapable and "&" in stored):
            self._add_text(TAGS, stored, start, end, is_escapable)
            self.segments.append(_make_separator(*self._position, self._offset + end))

    def _add_text(self, stream: int, stored: str, start: int, end: int, is_escapable: bool) -> None:
        """Adds the segments of `stored[start:end]`, one for each reference and each literal run."""
        position = advance_position(*self._position, stored[:start])

        def add_segment(text: str, stop: int, stored_length: int | None) -> None:
            nonlocal start, position
            if text:
                offset = self._offset + start
                self.segments.append(
                    Segment(stream, text, *position, offset, stored_length, is_escapable)
                )
            start, position = stop, advance_position(*position, stored[start:stop])

        for match in _REFERENCE.finditer(stored, start, end) if is_escapable else ():
            reference, text = match[0], html.unescape(match[0])
            if text != reference:
                while len(text) > 1 and text[-1] == reference[-1]:  # `&ltx` is `<`, then `x`
                    reference, text = reference[:-1], text[:-1]
                add_segment(stored[start : match.start()], match.start(), None)
                add_segment(text, start + len(reference), len(reference))
        add_segment(stored[start:end], end, None)


def iter_lenient_segments(
    chunks: Iterable[str], is_xml: bool, includes_plain_tags: bool = False
) -> Iterator[list[Segment]]:
    """Yields the segments of HTML or malformed XML, in a list for each of `chunks`.

    Markup without character references is omitted unless `includes_plain_tags` is set.
    """
    parser = _LenientParser(is_xml, includes_plain_tags)
    for chunk in chunks:
        parser.feed(chunk)
        yield parser.segments
        parser.segments = []
    parser.close()
    yield parser.segments


class _TagCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tags: list[tuple[str, int | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.append((tag, len(attrs)))

    def handle_endtag(self, tag: str) -> None:
        self.tags.append((tag, None))


def list_html_tags(text: str) -> list[tuple[str, int | None]]:
    """Returns the name of each tag in `text`, with its attribute count; None for an end tag."""
    collector = _TagCollector()
    collector.feed(text)
    collector.close()
    return collector.tags


def _make_xml_parser() -> expat.XMLParserType:
    """Returns a parser that expands internal entities and reads nothing outside the file."""
    parser = expat.ParserCreate("utf-8")
    parser.UseForeignDTD(True)  # an undeclared entity, such as `&nbsp;`, is then no error
    return parser


def _encode_for_expat(chunk: str) -> bytes:
    # Expat would count a CR alone as a line end, and reports count only LF.
    chunk = chunk.replace("\r\n", "\n").replace("\r", " ")
    return _SURROGATE.sub("\ufffd", chunk).encode()


def is_well_formed(chunks: Iterable[str]) -> bool:
    """Whether `chunks` are well-formed XML. Raises `FileError` if they are not and have entities.

    The lenient parser does not expand declared entities, so it cannot stand in for expat there.
    """
    parser = _make_xml_parser()
    entity_values: list[str | None] = []
    parser.EntityDeclHandler = lambda name, is_parameter, value, *_: entity_values.append(value)
    try:
        for chunk in chunks:
            parser.Parse(_encode_for_expat(chunk))
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        if is_out_of_memory(error):
            raise
        if any(entity_values):
            reason = f"declares entities that cannot be expanded ({expat.ErrorString(error.code)})"
            remedy = "fix it, or pass --input-format text"
            raise FileError(f"{reason}; {remedy}", line=error.lineno) from None
        return False
    return True


def iter_xml_segments(chunks: Iterable[str]) -> Iterator[list[Segment]]:
    """Yields the segments of well-formed XML, in a list for each of `chunks`."""
    parser = _make_xml_parser()
    segments: list[Segment] = []

    def add_text(text: str, stream: int = TEXT) -> None:
        line, column = parser.CurrentLineNumber, parser.CurrentColumnNumber + 1
        # Expat reports each reference by itself, at its position, but not its length.
        stored_length = 1 if stream == TAGS else None
        segments.append(Segment(stream, text, line, column, 0, stored_length))

    def add_attributes(name: str, attributes: dict[str, str]) -> None:
        if attributes:
            add_text(" \n".join([*attributes.values(), ""]), TAGS)

    def add_undeclared_entity(name: str, is_parameter: bool) -> None:
        if not is_parameter and (text := html5.get(f"{name};")):
            add_text(text)

    parser.CharacterDataHandler = add_text
    parser.StartElementHandler = add_attributes
    parser.SkippedEntityHandler = add_undeclared_entity
    for index, chunk in enumerate(chunks):
        # Expat would count a byte-order mark as a column.
        parser.Parse(_encode_for_expat(chunk if index else chunk.removeprefix(BOM)))
        yield segments
        segments = []
    parser.Parse(b"", True)
    yield segments

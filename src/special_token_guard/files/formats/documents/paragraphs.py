"""Reads the paragraphs of an Office or OpenDocument XML part, by page, slide or sheet."""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from .package import Part

# Elements with their own text. Those on the second line interrupt a paragraph.
_PARAGRAPH_TAGS = {
    "p", "h", "li", "div", "td", "comment", "h1", "h2", "h3", "h4", "h5", "h6",
    "annotation", "note", "del", "instrText",
}  # fmt: skip
_WHITESPACE_BY_TAG = {"br": "\n", "cr": "\n", "line-break": "\n", "tab": "\t", "s": " "}
_ALT_TEXT_ATTRIBUTES = "descr", "alt"  # of pictures


def read_paragraphs(root: Any, name: str) -> Iterator[Part]:
    """Yields each paragraph with its runs joined, since a token can span bold and plain runs."""
    tracker = _PartTracker(root) if name in ("word/document.xml", "content.xml") else None
    open_texts: list[list[str]] = [[]]  # of the paragraphs around this element, innermost last
    for event, element in etree.iterwalk(root, ("start", "end", "comment", "pi")):
        tag = element.tag.rpartition("}")[2] if event in ("start", "end") else ""
        if event == "start":
            if tracker and tag in tracker.TAGS:
                name = tracker.visit_element(element, tag)
            yield from (
                (name, element.get(key)) for key in _ALT_TEXT_ATTRIBUTES if element.get(key)
            )
            if tag in _PARAGRAPH_TAGS:
                open_texts.append([])
            open_texts[-1] += _WHITESPACE_BY_TAG.get(tag, ""), element.text or ""
            continue
        if tag in _PARAGRAPH_TAGS and (text := "".join(open_texts.pop())):
            yield name, text
        open_texts[-1] += "\n" * (len(open_texts) == 1), element.tail or ""
    yield name, "".join(open_texts[0])


class _PartTracker:
    """Tracks the current page, slide or sheet of a document body, by its recorded breaks."""

    _RENDERED_BREAK_TAG = "lastRenderedPageBreak"  # a page break from Word's last layout
    TAGS = frozenset({"p", "h", "br", "page", "table", "soft-page-break", _RENDERED_BREAK_TAG})

    def __init__(self, root: Any) -> None:
        self._has_rendered_breaks = (
            next(root.iter("{*}" + self._RENDERED_BREAK_TAG), None) is not None
        )
        style_query = "//*[*/@*[local-name()='break-before']='page']/@*[local-name()='name']"
        self._page_break_styles = set(root.xpath(style_query))
        self._page, self._slide, self._sheet = 1, 0, ""

    def visit_element(self, element: Any, tag: str) -> str:
        attributes = {key.rpartition("}")[2]: value for key, value in element.items()}
        self._page += (
            tag in (self._RENDERED_BREAK_TAG, "soft-page-break")
            or (tag == "br" and attributes.get("type") == "page" and not self._has_rendered_breaks)
            or attributes.get("style-name") in self._page_break_styles
        )
        self._slide += tag == "page"
        if tag == "table" and element.getparent().tag.endswith("}spreadsheet"):
            self._sheet = f"sheet {attributes.get('name')}"
        return self._sheet or (f"slide {self._slide}" if self._slide else f"page {self._page}")

"""Decide whether a tag is at the top level of an assistant's turn, or only quoted in it.

    It has a <think> tag.                  in a sentence
    A reply has <think>plan</think>.       in a sentence, and so is the closer of its pair
    Write `<think>` or "<think>".          in inline code or a string; likewise in a code block
    <content>\\n<think>\\n</content>         in an XML element
    <tool_call>{ <think> }</tool_call>     in a block of other markup
    <think>Easy.</think>It is 4417.        at the top level

The decision reads the text before the tag and `LOOKAHEAD` characters after it, so it can be made
while a response streams, in linear time. The same tracker runs twice over the same text. In the
response, a copied tag is restored only if it is quoted. When the client replays that turn, a quoted
tag is escaped again. So no copy becomes a control token, however the turn continues.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...core.results import Match
from .tags import list_leftmost, list_tags, parse_tag

LOOKAHEAD = 2
SENTENCE_ENDS = (*".!?…。！？", '."', ".)", ".*", "**", "$", "\\)", "\\]")

_LINE_CHARACTERS = 200  # the classification of a tag reads no further back on its line

_STRING_DELIMITER = '"'  # the only inline delimiter that encloses a tag
_NAME = r"[A-Za-z_][\w:.-]{0,63}+"
_ATTRIBUTES = r"""(?: ++[\w:.-]++=(?:"[^"&<\n]*+"|'[^'&<\n]*+'))*+ *+"""
# No match contains `&`, so the result is the same if text is cut at a tag that stays escaped.
# The lookahead comes first so that `re` skips other characters quickly.
_OPENING = re.compile(
    r"""(?=[`~"'<])(?:"""
    r"(?P<fence>```++|(?<!\S)~~~++)[^`~&\n]*+\n"
    r"""|(?P<inline>`++|(?<![^\s(\[{:,=])["'])"""
    # Neither `vector<int>`, nor a placeholder as in `Replace <name> with`, nor a void element.
    rf"|(?<!\w)<(?!(?:br|hr|img|input|link|meta)\b)(?P<element>{_NAME}){_ATTRIBUTES}>"
    r"""(?![ ][^\W\d_]|[.,;:!?)'"*]\s))""",
    re.M,
)
_LAST_WORD = re.compile(r"\w \Z")
_FENCE_LINE = re.compile(r"^[ \t>]*+(?P<fence>```++|~~~++)(?P<label>\w*+)[ \t\r]*+\n", re.M)
_INLINE_END = re.compile(r"""\\["'\\]|`++|["\n]|'(?![^\W\d_])""")
_ELEMENT_TAG = re.compile(rf"<(?:/(?P<closer>{_NAME}) *+|(?P<opener>{_NAME}){_ATTRIBUTES})>")
# Some models wrap their own markup in such an element, whose tags are ordinary text.
_MODEL_ELEMENT = re.compile(r"answer|response|output|(?:tool|function)[\w:]*|think\w*|invoke", re.I)

# Emphasis that opens, punctuation that no answer ends with, or the end of a Jinja tag.
_OPENING_PUNCTUATION = re.compile(r"(?:(?:\A|[\s=(\[{,:])[*_]+|[(\[{|=,:“‘「，、]|[%}]\})\Z")
_SENTENCE_CONTINUATION = re.compile(r" [^\W\dA-Z_]|[.,;:!?)](?:\s|\Z)|[，。、]")


class Position(Enum):
    TOP_LEVEL = auto()
    SENTENCE = auto()
    QUOTED = auto()  # in code, a string, an element, another block or a quoted pair


class Quotations(NamedTuple):
    """The start indices of the tags of a complete turn that are not at its top level."""

    quoted: set[int]
    enclosed: set[int]  # those in an element or a string that is also closed
    embedded: set[int]  # those in a data element, even an unclosed one, or misplaced in a block


def list_outermost_tags(text: str, matches: Iterable[Match]) -> list[Match]:
    """Return the tags that the functions below take.

    A tag that starts inside another match is omitted, since it is only preserved along with that.
    """
    return list_tags(text, list_leftmost(matches))


def may_enclose_tags(text: str, tags: Sequence[Match]) -> bool:
    """Return False only if `find_quotations` finds no `enclosed` tag, in a fraction of its time.

    A tag is enclosed by a delimiter before it and another after it. This only seeks the second.
    """
    for index, tag in enumerate(tags, 1):
        if not tag.start:
            continue
        end = tags[index].start if index < len(tags) else len(text)
        line_end = text.find("\n", tag.end, end)
        if text.find(_STRING_DELIMITER, tag.end, end if line_end < 0 else line_end) >= 0:
            return True
        for element in _ELEMENT_TAG.finditer(text, tag.end, end):
            if element["closer"]:
                return True
    return False


def may_embed_tags(text: str, tags: Sequence[Match]) -> bool:
    """Return False only if `find_quotations` finds no `embedded` tag, in a fraction of its time."""
    if len(tags) > 2 or (len(tags) == 2 and tags[0].token.kind != tags[1].token.kind):
        return True
    position = 0
    for tag in tags:
        if _ELEMENT_TAG.search(text, position, tag.start):
            return True
        position = tag.end
    return False


def find_quotations(text: str, tags: Sequence[Match]) -> Quotations:
    """Classify the `tags` of the turn `text`.

    A block may have further tags of its own kind, such as a call's `<arg_key>`. A tag is misplaced
    if it is reasoning in a call, or, in a closed block, has another kind or the block's own name.
    """
    tracker, position = QuotationTracker(), 0
    quoted, embedded = set[int](), set[int]()
    block_kind, block_name, inner_starts = "", "", list[int]()
    for tag in tags:
        tracker.feed_text(text[position : tag.start])
        position = tag.end
        following = text[position : position + LOOKAHEAD]
        name, is_closer = parse_tag(tag.spelling)
        if tracker.feed_tag(tag.spelling, following) is Position.TOP_LEVEL:
            embedded.update(inner_starts)  # In a block, only its closer is at the top level.
            block_kind, block_name = ("", "") if is_closer else (tag.token.kind, name)
            inner_starts = []
            continue
        quoted.add(tag.start)
        if tracker.data_element or (block_kind, tag.token.kind) == ("tool-call", "reasoning"):
            embedded.add(tag.start)
        elif block_name and (name == block_name or tag.token.kind != block_kind):
            inner_starts.append(tag.start)
    if quoted:
        tracker.feed_text(text[position:])
    return Quotations(quoted, {tags[index].start for index in tracker.enclosed_indices}, embedded)


class QuotationTracker:
    """Reads a turn from left to right, as each tag and the whole text before it."""

    def __init__(self) -> None:
        self._line = ""  # the end of the current line, since the last top-level tag
        # At most one of these three is open: its delimiter, or the element's name.
        self._fence = self._inline = self._element = ""
        self._depth = 0  # of the open fence or element
        # The outermost open element that holds data, such as a file: see `_track_data_element`.
        self.data_element, self._data_depth = "", 0
        self._block = ""  # the name of the open top-level tag
        # The names of quoted openers that await a closer: anywhere, and only on this line.
        self._open_pairs: Counter[str] = Counter()
        self._open_pairs_on_line: Counter[str] = Counter()
        self._tag_count = self._first_inner_index = 0
        self.enclosed_indices: list[int] = []  # of tags, by the order in which they were fed

    def feed_text(self, text: str) -> None:
        if not text:
            return
        if "\n" in text:
            self._open_pairs_on_line.clear()
        position: int | None = len(self._line)
        text = self._line + text
        while position is not None:
            if self._fence:
                position = self._skip_code_block(text, position)
            elif self._inline:
                position = self._skip_inline(text, position)
            elif self._element:
                position = self._skip_element(text, position)
            else:
                position = self._open_next(text, position)
        self._line = text[-_LINE_CHARACTERS:].rpartition("\n")[2]

    def classify_tag(self, spelling: str, following: str) -> Position:
        """Return the position of the next tag, given the `LOOKAHEAD` characters `following` it."""
        name, is_closer = parse_tag(spelling)
        if self._fence or self._inline or self._element:
            return Position.QUOTED
        if is_closer and (self._open_pairs[name] or self._open_pairs_on_line[name]):
            return Position.QUOTED
        if self._block and not (is_closer and name == self._block):
            return Position.QUOTED
        prose = self._is_after_prose(following), bool(_SENTENCE_CONTINUATION.match(following))
        # Reasoning often ends in mid-sentence, so a mention of its closer needs both.
        is_in_sentence = all(prose) if self._block else any(prose)
        return Position.SENTENCE if is_in_sentence else Position.TOP_LEVEL

    def feed_tag(self, spelling: str, following: str) -> Position:
        position = self.classify_tag(spelling, following)
        name, is_closer = parse_tag(spelling)
        self._tag_count += 1
        if position is Position.TOP_LEVEL:
            self._block, self._line = "" if is_closer else name, ""
            self._open_pairs.clear()
            self._open_pairs_on_line.clear()
            return position
        self._line = (self._line + spelling)[-_LINE_CHARACTERS:]
        if self._fence or self._inline or self._element:
            return position
        if is_closer:
            pairs = self._open_pairs_on_line if self._open_pairs_on_line[name] else self._open_pairs
            pairs[name] = max(0, pairs[name] - 1)
        elif not _SENTENCE_CONTINUATION.match(following):
            self._open_pairs[name] += 1
        elif name != self._block:  # `a <think> tag` probably has no closer
            self._open_pairs_on_line[name] += 1
        return position

    def _is_after_prose(self, following: str) -> bool:
        words = self._line.rstrip()
        if words != self._line:
            return bool(words) and not words.endswith(SENTENCE_ENDS)
        # With no space between them, models append their own tags to the last word.
        sides = words[-1:], following[:1]
        is_unspaced_script = all(side.isalpha() and side >= "\u0e00" for side in sides)
        return is_unspaced_script or bool(_OPENING_PUNCTUATION.search(words[-8:]))

    # Each of the following returns the index at which its state ends, or None if `text` does first.

    def _open_next(self, text: str, position: int) -> int | None:
        if not (opening := _OPENING.search(text, position)):
            return None
        self._fence, self._inline = opening["fence"] or "", opening["inline"] or ""
        if not self._block:  # reasoning and arguments leave elements unclosed
            self._element = opening["element"] or ""
            self._track_data_element(text, opening.start(), self._element, "")
        self._depth, self._first_inner_index = 1, self._tag_count
        return opening.end()

    def _skip_code_block(self, text: str, position: int) -> int | None:
        for line in _FENCE_LINE.finditer(text, position):
            if line["fence"].startswith(self._fence):
                # Models nest a labelled block in another without lengthening the outer fence.
                self._depth += 1 if line["label"] else -1
            if not self._depth:
                self._fence = ""
                return line.end()
        return None

    def _skip_inline(self, text: str, position: int) -> int | None:
        for delimiter in _INLINE_END.finditer(text, position):
            if delimiter[0] in (self._inline, "\n"):
                if delimiter[0] == _STRING_DELIMITER:
                    self._record_enclosed_tags()
                self._inline = ""
                return delimiter.end()
        return None

    def _skip_element(self, text: str, position: int) -> int | None:
        for tag in _ELEMENT_TAG.finditer(text, position):
            self._track_data_element(text, tag.start(), tag["opener"] or "", tag["closer"] or "")
            self._depth += tag["opener"] == self._element
            self._depth -= tag["closer"] == self._element
            if not self._depth:
                if not _MODEL_ELEMENT.fullmatch(self._element):
                    self._record_enclosed_tags()
                self._element = self.data_element = ""
                return tag.end()
        return None

    def _track_data_element(self, text: str, start: int, opener: str, closer: str) -> None:
        """Update `data_element` for the element's tag at `start`.

        An element in which models wrap their markup holds no data. Nor does one that follows a
        word, as in `#include <vector>`: it is seldom closed, and the model's own call may follow.
        """
        if self.data_element:
            self._data_depth += (opener == self.data_element) - (closer == self.data_element)
            self.data_element = self.data_element if self._data_depth else ""
        elif (
            opener
            and _OPENING.match(text, start)
            and not _MODEL_ELEMENT.fullmatch(opener)
            and not _LAST_WORD.search(text, max(0, start - 2), start)
        ):
            self.data_element, self._data_depth = opener, 1

    def _record_enclosed_tags(self) -> None:
        self.enclosed_indices += range(self._first_inner_index, self._tag_count)

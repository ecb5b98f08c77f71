"""Distinguish the structural tags of an assistant's turn from mentions of those tags.

Templates parse a turn's own markup, so it has to stay. But a model also quotes what it has read,
and a quoted tag must not become a control token when the client replays the turn:

    <think>Easy.</think>It is 4417.            structure: a reasoning block
    Easy.\\n</think>\\nIt is 4417.               structure: the template had opened the block
    One moment. <tool_call>{...}</tool_call>   structure: a call
    It is 4417, and </think> is only a tag.    a mention: it is in a sentence
    Write `<tool_call>{...}</tool_call>`.      a mention: it is in Markdown code

A tag is classified from the few characters on each side of it, and from the tags before it.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from ...core.results import Match
from .quotations import SENTENCE_ENDS
from .tags import list_tags, parse_tag

_CONTEXT_CHARACTERS = 200  # on each side of a tag; its classification reads no further

_QUOTES = {"`": "`", '"': '"', "'": "'", "“": "”", "‘": "’", "「": "」", "(": ")", "*": "*"}
_SENTENCE_CONTINUATION = re.compile(r" +[^\W\dA-Z_]|[.,;:!?)，。、](?:\s|\Z)|[，。、]")
_CONJUNCTION = re.compile(r"\s*(?:and|or|to|with|[,/&]|\.\.\.|…)\s*")  # `<think> and </think>`
_FENCE = re.compile(r"^[ >]*(`{3,}(?=[^`\n]*$)|~{3,})(.*)", re.M)
_BACKTICKS = re.compile("`+")
# How calls begin: with JSON or a further tag; with a function's name; or with a program.
CALL_BODY = re.compile(
    r"\s*(?:[\[{<]|```|[\w.:-]+[ \t]*(?:[(\[{<=\r\n]|\Z)|(?:import|from|def)\s|#)", re.ASCII
)


def find_structural_tags(text: str, matches: Iterable[Match]) -> list[Match]:
    """Return the `matches` that are structural in the assistant `text`. The rest are mentions."""
    tags = list_tags(text, matches)
    if len(tags) == 2 and _is_reasoning_pair(*tags):
        opener, closer = tags
        if not opener.start and is_leading_block(text, opener.end, closer.start, closer.end):
            return tags
    return _TurnParser(text, tags).find_structure()


def is_leading_block(text: str, opener_end: int, closer_start: int, closer_end: int) -> bool:
    """Whether a turn's only tags, a reasoning opener at index 0 and its closer, are structure.

    If not, `find_structural_tags` classifies each by its surroundings.
    """
    return not (
        _is_between_quotes(text, closer_start, closer_end)
        or _is_conjunction(text, opener_end, closer_start)
    )


def _is_reasoning_pair(opener: Match, closer: Match) -> bool:
    name, is_closer = parse_tag(opener.spelling)
    is_pair = not is_closer and parse_tag(closer.spelling) == (name, True)
    is_reasoning = opener.token.kind == closer.token.kind == "reasoning"
    return is_pair and is_reasoning and opener.end <= closer.start


def _is_between_quotes(text: str, start: int, end: int) -> bool:
    before = text[start - 1 : start]
    return before in _QUOTES and text.startswith(_QUOTES[before], end)


def _is_conjunction(text: str, start: int, end: int) -> bool:
    return bool(_CONJUNCTION.fullmatch(text, start, min(end, start + _CONTEXT_CHARACTERS)))


class _TurnParser:
    """Classifies the `tags` of `text` from left to right."""

    def __init__(self, text: str, tags: list[Match]) -> None:
        self._text = text
        self._tags = tags
        self._structure_end = 0  # the end of the last tag that was structure
        self._fence = ""  # the backticks or tildes that opened the current code block
        self._fence_scan_end = 0
        self._closers: dict[str, tuple[list[Match], list[Match]]] = {}

    def find_structure(self) -> list[Match]:
        preserved = []
        block_ends: dict[str, Match | None] = {}  # open reasoning blocks: the closer of each
        open_call = None  # the name of the tag that opened the current call
        mentioned = set()  # openers that were mentions; their closers end no prefill
        for tag in self._tags:
            self._scan_fences(tag)
            name, is_closer = parse_tag(tag.spelling)
            if tag.start < self._structure_end:  # a token nested in a tag is preserved with it
                if tag.end <= self._structure_end:
                    preserved.append(tag)
                continue
            if tag.token.kind == "tool-call":
                if open_call is None and is_closer:
                    is_prefilled = name not in mentioned and self._is_prefilled_call_closer(tag)
                    is_structural = is_prefilled or self._is_repeated_tag(tag)
                elif open_call is None:
                    is_structural = self._is_call_opener(tag) or self._is_repeated_tag(tag)
                    open_call = name if is_structural else None
                else:
                    is_structural = not self._is_quoted(tag) and not self._is_inside_sentence(tag)
                    open_call = (
                        None if is_structural and is_closer and name == open_call else open_call
                    )
            elif name in block_ends:
                is_structural = block_ends[name] is tag
                if is_structural:
                    del block_ends[name]
            elif is_closer and preserved:
                is_structural = self._is_repeated_tag(tag)
            elif is_closer:
                may_end = name not in mentioned or self._is_at_line_start(tag)
                is_structural = may_end and self._is_prefill_closer(tag)
            else:
                closer = self._find_closer(tag, name)
                is_structural = self._is_reasoning_opener(tag, name, closer)
                if is_structural:
                    block_ends[name] = closer
            if is_structural:
                preserved.append(tag)
                self._structure_end = tag.end
                self._fence = ""  # models leave fences open in their reasoning and arguments
            elif not is_closer:
                mentioned.add(name)
        return preserved

    def _is_call_opener(self, tag: Match) -> bool:
        has_body = CALL_BODY.match(self._text, tag.end, tag.end + _CONTEXT_CHARACTERS)
        return bool(has_body) and not self._is_preceded_by_prose(tag) and not self._is_in_code(tag)

    def _is_reasoning_opener(self, tag: Match, name: str, closer: Match | None) -> bool:
        if self._is_in_code(tag):
            return False
        if closer is None:  # a prefill, or a truncated response
            return self._is_at_line_start(tag) and not self._is_followed_by_prose(tag)
        if _is_conjunction(self._text, tag.end, closer.start):
            return self._is_at_line_start(tag) and not self._is_followed_by_prose(closer)
        if _is_inline(name) or self._is_at_line_start(tag):
            return True
        return not self._is_preceded_by_prose(tag) and not self._is_followed_by_prose(closer)

    def _is_prefill_closer(self, tag: Match) -> bool:
        return not (
            self._is_preceded_by_prose(tag)
            or self._is_followed_by_prose(tag)
            or self._is_quoted(tag)
            or self._is_inside_unspaced_script(tag)
            or self._is_in_code(tag)
        )

    def _is_prefilled_call_closer(self, tag: Match) -> bool:
        return self._text.endswith("}\n", 0, tag.start) and not self._is_in_code(tag)

    def _is_repeated_tag(self, tag: Match) -> bool:
        """Whether `tag` ends a line and directly follows structure, as when a model repeats it."""
        gap = self._text[
            self._structure_end : min(tag.start, self._structure_end + _CONTEXT_CHARACTERS)
        ]
        follows = self._structure_end and gap.isspace() and len(gap) < _CONTEXT_CHARACTERS
        return bool(follows) and self._text[tag.end : tag.end + 1] in "\r\n"

    def _find_closer(self, opener: Match, name: str) -> Match | None:
        """Return the closer of `opener`. Reasoning may mention it, so likely ones come first."""
        self._closers = self._closers or self._group_closers()
        for closers in self._closers[name]:
            following = bisect_left(closers, (opener.end,))
            if following < len(closers):
                return closers[following]
        return None

    def _group_closers(self) -> dict[str, tuple[list[Match], list[Match]]]:
        """Return, by tag name, the likely reasoning closers and the fallback closers."""
        closers: dict[str, tuple[list[Match], list[Match]]] = defaultdict(lambda: ([], []))
        for tag in self._tags:
            name, is_closer = parse_tag(tag.spelling)
            if is_closer and tag.token.kind == "reasoning" and not self._is_quoted(tag):
                is_fallback = self._is_followed_by_prose(tag) or self._is_before_closing_fence(tag)
                closers[name][is_fallback].append(tag)
        return closers

    def _get_line_before(self, tag: Match) -> str:
        start = max(self._structure_end, tag.start - _CONTEXT_CHARACTERS)
        return self._text[start : tag.start].rpartition("\n")[2]

    def _is_at_line_start(self, tag: Match) -> bool:
        """Whether only whitespace separates `tag` from the line start or the last structure."""
        return not self._get_line_before(tag).strip()

    def _is_preceded_by_prose(self, tag: Match) -> bool:
        line = self._get_line_before(tag)
        words = line.rstrip()
        if words == line:  # no space: models append structural tags directly to the last word
            opens_word = self._text[max(0, tag.start - 2) : tag.start - 1] in " \n"
            return line[-1:] in _QUOTES and (opens_word or not line[-1].isascii())
        return bool(words) and not words.endswith(SENTENCE_ENDS)

    def _is_followed_by_prose(self, tag: Match) -> bool:
        return bool(_SENTENCE_CONTINUATION.match(self._text, tag.end))

    def _is_inside_sentence(self, tag: Match) -> bool:
        return self._is_preceded_by_prose(tag) and self._is_followed_by_prose(tag)

    def _is_inside_unspaced_script(self, tag: Match) -> bool:
        """Whether `tag` is between letters of a script without spaces, such as Chinese or Thai."""
        sides = self._text[tag.start - 1 : tag.start], self._text[tag.end : tag.end + 1]
        return all(side.isalpha() and side >= "\u0e00" for side in sides)

    def _is_quoted(self, tag: Match) -> bool:
        return _is_between_quotes(self._text, tag.start, tag.end)

    def _is_in_code(self, tag: Match) -> bool:
        line = self._get_line_before(tag)
        if "`" in line and len(_BACKTICKS.findall(line)) % 2:
            rest_of_line = self._text[tag.end : tag.end + _CONTEXT_CHARACTERS].partition("\n")[0]
            if "`" in rest_of_line:
                return True
        return bool(self._fence)

    def _scan_fences(self, tag: Match) -> None:
        """Update `_fence` from the text between the previous tag and `tag`."""
        start, self._fence_scan_end = self._fence_scan_end, tag.start
        between = self._text[start : tag.start]
        if "```" in between or "~~~" in between:
            for fence, label in _FENCE.findall(self._text, start, tag.start):
                if not self._fence:
                    self._fence = fence
                elif fence.startswith(self._fence) and not label.strip():
                    self._fence = ""

    def _is_before_closing_fence(self, tag: Match) -> bool:
        """Whether the line after `tag` is a bare fence, which closes a code sample of the tag."""
        return self._text.startswith("\n```\n", tag.end)


def _is_inline(name: str) -> bool:
    """Whether the tag `name` occurs mid-sentence, as GLM's vision models box their answer."""
    return name == "box"

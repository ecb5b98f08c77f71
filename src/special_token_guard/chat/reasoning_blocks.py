"""Cut the tags of leading reasoning blocks out of dataset rows, so that a search can clear them.

In a reasoning dataset every row has markup, so every row would be classified. A row's *view* has
the text around those tags instead:

    {"role": "assistant", "content": "<think>Easy.</think>It is 4417."}
    {"role": "assistant", "content": ["Easy.", "It is 4417."]}

The rules say which strings keep their structure, `is_leading_block` says whether the tags are
structure, and the matcher says whether a token could start inside a tag. If the view then has no
candidate, the row has no edit. Otherwise the row itself is traversed.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..core.entities import has_lookalike
from ..core.matching.matcher import Matcher
from . import rules
from .markup.structure import is_leading_block
from .markup.tags import list_tags, parse_tag
from .rules import Layout

_SAMPLE_ROW_COUNT = 8  # if none of so many rows has a block, no other row is examined
_CACHE_SIZE = 4096
_REASONING_KINDS = frozenset({"reasoning"})

# The row's layout (None for a list), the key of its messages, a message's layout, and a key in it.
type _Shape = tuple[Layout | None, object, Layout, object]


class RowViews(NamedTuple):
    rows: list[Any]  # the view of each row, or the row itself if it has no block
    reasoning_ids: set[int]  # the `id` of each text that was between two tags


class BlockSplitter:
    """Builds the views of rows for one matcher."""

    def __init__(self, matcher: Matcher, marks_lookalikes: bool) -> None:
        """With `marks_lookalikes`, a text that has one is not split: a tag may be inside it."""
        self._matcher = matcher
        self._marks_lookalikes = marks_lookalikes
        self._closers = _pair_reasoning_tags(matcher)
        self._openers = tuple(self._closers)
        self._initials = {opener[0] for opener in self._openers}
        self._find_opener = lru_cache(_CACHE_SIZE)(self._match_opener)
        self._has_other_match = lru_cache(_CACHE_SIZE)(self._may_match_other)
        self._prefix_length = min(map(len, self._openers), default=0)
        self._structure_by_shape: dict[_Shape, bool] = {}

    def build_views(self, rows: Sequence[Any]) -> RowViews | None:
        """Return the views of `rows`, or None if a sample of them has no leading block."""
        reasoning_ids: set[int] = set()
        sample = rows[:: len(rows) // _SAMPLE_ROW_COUNT + 1]
        if all(self._build_view(row, set()) is row for row in sample):
            return None
        return RowViews([self._build_view(row, reasoning_ids) for row in rows], reasoning_ids)

    def _build_view(self, row: Any, reasoning_ids: set[int]) -> Any:
        if type(row) is list:
            return self._split_messages(row, None, None, reasoning_ids)
        view = row
        for key, value in row.items() if type(row) is dict else ():
            if type(value) is list:
                messages = self._split_messages(value, row, key, reasoning_ids)
                if messages is not value:
                    view = row.copy() if view is row else view
                    view[key] = messages
        return view

    def _split_messages(
        self, messages: list[Any], row: Any, row_key: object, reasoning_ids: set[int]
    ) -> list[Any]:
        """Return the view of `messages`, which is `row[row_key]`, or a row if `row` is None."""
        view, initials = messages, self._initials
        for index, message in enumerate(messages):
            if type(message) is not dict:
                break
            for key, text in message.items():
                if (
                    type(text) is str
                    and text[:1] in initials
                    and (parts := self._split_text(text))
                    and self._preserves_structure(row, row_key, message, key)
                ):
                    view = messages.copy() if view is messages else view
                    view[index] = {**message, key: parts}
                    reasoning_ids.add(id(parts[0]))
                    break
        return view

    def _split_text(self, text: str) -> list[str] | None:
        """Return the reasoning and the answer in `text`, or None if it has no leading block."""
        for opener in self._find_opener(text[: self._prefix_length]):
            start, closer = len(opener), self._closers[opener]
            if text.startswith(opener) and (end := text.find(closer, start)) >= 0:
                answer = text[end + len(closer) :]
                if (
                    self._has_other_match(opener, text[start])
                    or self._has_other_match(closer, answer[:1])
                    or not is_leading_block(text, start, end, end + len(closer))
                    or (self._marks_lookalikes and has_lookalike(text))
                ):
                    return None
                return [text[start:end], answer]
        return None

    def _match_opener(self, prefix: str) -> list[str]:
        return [opener for opener in self._openers if opener.startswith(prefix)]

    def _may_match_other(self, tag: str, character: str) -> bool:
        """Whether another match than `tag` may start inside it, if `character` follows."""
        text = tag + character
        results = [self._matcher.automaton.match_at(text, start) for start in range(len(tag))]
        matches = [match for found, _ in results for match in found]
        spans = [match[:2] for match in list_tags(text, matches, _REASONING_KINDS)]
        is_open = bool(character) and any(partials for _, partials in results)
        return is_open or len(matches) != 1 or spans != [(0, len(tag))]

    def _preserves_structure(
        self, row: Any, row_key: object, message: dict[Any, Any], key: object
    ) -> bool:
        row_layout = None if row is None else rules.get_layout(row)
        layout = rules.get_layout(message)
        shape = row_layout, row_key, layout, key
        if (preserves := self._structure_by_shape.get(shape)) is None:
            context = rules.get_root_context(row, is_request=False)
            if row_layout:
                context = rules.enter_object(context, row_layout, is_request=False, is_item=True)
                context = rules.enter_member(context, row_layout, row_key, True, (None, ()))
            context = rules.enter_list(context, [message])
            context = rules.enter_object(context, layout, is_request=False, is_item=True)
            context = rules.enter_member(context, layout, key, False, (None, ()))
            preserves = rules.get_preserved_markup(context, is_request=False) == "structure"
            if len(self._structure_by_shape) > _CACHE_SIZE:
                self._structure_by_shape.clear()
            self._structure_by_shape[shape] = preserves = preserves and layout.is_message
        return preserves


def _pair_reasoning_tags(matcher: Matcher) -> dict[str, str]:
    """Return the closer of each reasoning opener."""
    openers: dict[str, tuple[str, str]] = {}
    closers: dict[tuple[str, str], str] = {}
    for token in matcher.tokens:
        if token.kind in _REASONING_KINDS:
            name, is_closer = parse_tag(token.text)
            # Families share a name but not its brackets, which the first character tells apart.
            if is_closer:
                closers.setdefault((name, token.text[0]), token.text)
            else:
                openers[token.text] = name, token.text[0]
    return {opener: closers[key] for opener, key in openers.items() if key in closers}

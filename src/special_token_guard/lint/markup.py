"""Check the tokens inside one turn: that each block is closed, and that no other token is there."""

from collections.abc import Iterable, Iterator

from ..core.results import Match
from .grammar import MARKUP_KINDS, Function, Grammar
from .rules import Violation


def check_content(
    grammar: Grammar, text: str, matches: Iterable[Match], role: str | None
) -> Iterator[Violation]:
    """Check the content `text` of a message by `role`, which a template has yet to frame."""
    tags = []
    for match in matches:
        if match.token.kind in MARKUP_KINDS:
            tags.append(match)
        elif match.token.kind != "media":
            message = "expected plain text, since the chat template adds the control tokens"
            yield Violation("stray-token", match, message)
    yield from check_blocks(grammar, text, tags, role, 0)


def check_blocks(
    grammar: Grammar, text: str, tags: list[Match], role: str | None, content_start: int
) -> Iterator[Violation]:
    """Check that `tags` pair up, in a turn by `role` whose content starts at `content_start`.

    A system turn teaches markup, and may name any tag. Another prompt may name a tag of which it
    also shows a pair. `role` is None if it is unknown.
    """
    if role == "system":
        return
    open_tags: dict[str, Match] = {}
    unpaired: list[Match] = []
    paired: set[str] = set()
    has_reasoning = False
    for tag in tags:
        symbol = grammar.get_symbol(tag)
        is_reasoning = tag.token.kind == "reasoning"  # if unpaired, a switch such as `/nothink`
        if symbol.function is Function.OPENER:
            if (earlier := open_tags.get(symbol.pair_key)) and symbol.needs_closer:
                unpaired.append(earlier)
            open_tags[symbol.pair_key] = tag
        elif symbol.function is Function.CLOSER:
            if open_tags.pop(symbol.pair_key, None):
                paired.add(symbol.pair_key)
            elif has_reasoning or not _disables_reasoning(text, tag, role, content_start):
                unpaired.append(tag)
        elif (
            role == "user"
            and symbol.function is Function.MARKUP
            and not (open_tags or is_reasoning)
        ):
            yield Violation("stray-token", tag, "expected plain text in a user's turn")
        has_reasoning |= is_reasoning
    unpaired += [tag for tag in open_tags.values() if grammar.get_symbol(tag).needs_closer]
    has_attributes: dict[str, bool] = {}  # by closer: its opener is there, as `<parameter=a>`
    for tag in unpaired:
        symbol = grammar.get_symbol(tag)
        if symbol.function is Function.CLOSER and tag.spelling not in has_attributes:
            has_attributes[tag.spelling] = any(
                text.find(symbol.partner[:-1] + mark, content_start, tag.start) >= 0
                for mark in "= "
            )
        if has_attributes.get(tag.spelling):
            continue
        is_structural = role == "assistant" or tag.start == content_start
        if is_structural or text[tag.start - 1] == "\n":
            side = "after" if symbol.function is Function.OPENER else "before"
            message = f"expected {symbol.partner} {side} this {tag.spelling}, in the same turn"
            yield Violation("unbalanced-markup", tag, message)
        elif symbol.pair_key not in paired or tag.token.kind not in MARKUP_KINDS:
            message = f"expected plain text, or a pair with {symbol.partner}"
            yield Violation("stray-token", tag, message)


def _disables_reasoning(text: str, closer: Match, role: str | None, content_start: int) -> bool:
    """Whether `closer` starts the model's turn, as templates write a turn without reasoning."""
    if closer.token.kind != "reasoning" or role not in ("assistant", None):
        return False
    return role is None or not text[content_start : closer.start].strip()

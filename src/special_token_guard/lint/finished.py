"""Check the turns that `turns.py` has delimited: their order, their blocks and their end tokens.

Templates differ in which turns they close. A turn needs an end token if its opener is a header or
has a closer of its own. So does the model's turn, if the row closes any other turn or if the
opener's family has an end token.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..core.results import Match
from .grammar import Function, Grammar
from .markup import check_blocks
from .rules import Violation, build_text_match

LATE_SYSTEM_MESSAGE = "expected a user, assistant or tool turn; a system turn belongs at the start"

_TEMPLATE_PROBE_CHARACTERS = 40  # of a turn's text, to look up in the model's template
_MAX_WORD_CHARACTERS = 20
_RESULT_TAG = re.compile(r"\s*<(?:tool_)?res\w+>")
_PROMPT_LABEL = re.compile(r"^(?:### ?)?(?:Instruction|Human|User|USER):", re.MULTILINE)
_REPLY_LABEL = re.compile(r"(?<!\S)(?:### ?Response|### ?Assistant|Assistant|ASSISTANT):")


@dataclass(slots=True)
class Turn:
    role: str | None  # None if no token or word names it
    opener: Match | None  # None for text before the first turn, and after a tool result
    content_start: int
    closer: str = ""  # the only token that can close it, if its opener has a pair
    inner_closer: str = ""  # of a system prompt inside it
    needs_end: bool = False
    is_labelled: bool = False  # plain text opened it, so it may contain further turns
    follows_dialogue: bool = False  # a user's or the model's turn comes before it
    tags: list[Match] = field(default_factory=list)
    end: Match | None = None
    end_index: int = 0  # where its content stops


def check_turns(
    grammar: Grammar, text: str, matches: Sequence[Match], turns: list[Turn], has_openers: bool
) -> Iterator[Violation]:
    """Check the `turns` of `text`. `has_openers` says that tokens open them, not only labels."""
    # The end token that the row itself uses, by role and for any role.
    ends = {
        role: turn.end.spelling
        for turn in turns
        if turn.end and not turn.closer
        for role in (turn.role if turn.opener or turn.is_labelled else None, "any")
    }
    has_system_result = False
    for turn in turns:
        if turn.role == "system" and turn.follows_dialogue and turn.opener:
            is_result = _is_tool_result(grammar, text, turn)
            # Command R prints results as system turns, and then ends with instructions in another.
            is_trailer = has_system_result and turn is turns[-1]
            has_system_result |= is_result
            if not (is_result or is_trailer or _is_template_text(grammar, text, turn)):
                yield Violation("turn-order", turn.opener, LATE_SYSTEM_MESSAGE)
        if turn.tags:
            role = None if turn.is_labelled and turn.role != "system" else turn.role
            yield from check_blocks(grammar, text, turn.tags, role, turn.content_start)
        if turn.end or _may_stay_open(grammar, text, turn):
            continue
        if turn.opener and not turn.is_labelled:
            end = _find_expected_end(grammar, turn, turn.opener, matches[0], ends)
        elif turn.end_index == len(text) and (has_openers or turn.is_labelled):
            end = ends.get("assistant") or ends.get("any")
        else:
            end = None
        if end:
            yield _build_missing_end(text, turn.content_start, turn.end_index, end, turn.role)


def check_transcript(grammar: Grammar, text: str, matches: Sequence[Match]) -> Iterator[Violation]:
    """Check that text with plain labels, such as Alpaca's, ends with the model's EOS token."""
    eos_token, template_text = grammar.framing.eos_token, grammar.framing.template_text
    if not (eos_token and (prompts := list(_PROMPT_LABEL.finditer(text)))):
        return
    if not (reply := _REPLY_LABEL.search(text, prompts[-1].end())):
        return
    is_own_format = reply[0] in template_text and eos_token not in template_text
    has_end = any(
        match.start > reply.start() and grammar.get_symbol(match).function is Function.END
        for match in matches
    )
    if not (is_own_format or has_end) and text[reply.end() :].strip():
        yield _build_missing_end(text, reply.end(), len(text), eos_token, "assistant")


def is_generation_prompt(text: str, turn: Turn) -> bool:
    """Whether the last `turn` has no text yet. It may have reasoning tags and a channel."""
    position = turn.content_start
    for tag in turn.tags:
        if text[position : tag.start].strip() not in ("", "thought"):
            return False
        position = max(position, tag.end)
    return not text[position:].strip()


def _is_tool_result(grammar: Grammar, text: str, turn: Turn) -> bool:
    tag = turn.tags[0] if turn.tags else None
    if tag and tag.start == turn.content_start and "tool" in grammar.get_symbol(tag).words:
        return True
    return bool(_RESULT_TAG.match(text, turn.content_start))


def _is_template_text(grammar: Grammar, text: str, turn: Turn) -> bool:
    """Whether the model's template prints the content of `turn` by itself."""
    content = text[turn.content_start : turn.end_index].strip()
    probes = content[:_TEMPLATE_PROBE_CHARACTERS], content[-_TEMPLATE_PROBE_CHARACTERS:]
    return len(content) > _TEMPLATE_PROBE_CHARACTERS and all(
        probe in grammar.framing.template_text for probe in probes
    )


def _may_stay_open(grammar: Grammar, text: str, turn: Turn) -> bool:
    if turn.role == "system":  # SmolLM3 ends it with a blank line
        return text.endswith("\n\n", 0, turn.end_index)
    if not turn.tags or text[turn.tags[-1].end : turn.end_index].strip():
        return False
    last = turn.tags[-1]
    if grammar.get_symbol(last).function is Function.FRAME:
        return True  # a reserved token can be the end token
    # A tool result ends with its own closer, and the model goes on after it.
    return turn.opener is None or (last.token.kind == "tool-result" and turn.role == "assistant")


def _find_expected_end(
    grammar: Grammar, turn: Turn, opener: Match, first: Match, ends: dict[str | None, str]
) -> str | None:
    """Return the token that `turn` should end with, if any. `first` is the text's first token."""
    if turn.closer:
        return turn.closer
    family_end = grammar.find_end_token(opener.token)
    if turn.needs_end:
        return ends.get(turn.role) or ends.get("any") or family_end
    if turn.role != "assistant":
        return ends.get(turn.role) or ends.get("user") or ends.get("system")
    # GLM prints Phi's speaker tokens and no end token. Its BOS is not of Phi's family.
    is_same_family = first.spelling == "<s>" or opener.token.family in first.token.families
    return ends.get("assistant") or ends.get("any") or (family_end if is_same_family else None)


def _build_missing_end(
    text: str, start: int, stop: int, end_token: str, role: str | None
) -> Violation:
    """Return a violation at the last word of `start:stop`: a missing token has no position."""
    while stop > 1 and text[stop - 1].isspace():
        stop -= 1
    word = (
        text[max(0, min(start, stop - 1), stop - _MAX_WORD_CHARACTERS) : stop].split() or [" "]
    )[-1]
    match = build_text_match(word, "boundary", end_token).shift_by(stop - len(word))
    message = f"expected {end_token} at the end of the {role or 'last'} turn"
    return Violation("missing-eos", match, message)

"""Read the text around a token: whether it interrupts a sentence, and the role labels near it.

Many families print a speaker token directly between two contents, so its neighbours alone do not
show that it is stray. It must also break the alternation of the speakers:

    [user] tell [assistant] me more [assistant] Yes      the first `[assistant]` is stray
    [user] tell [assistant] sure [user] thanks           both open a turn
"""

import re
from collections.abc import Sequence

from ..core.results import Match
from .finished import Turn
from .grammar import MARKUP_KINDS, OPENS_TURN, Function, Grammar, Symbol, get_role

# A role in plain text, for templates that have no token to open a turn: `User:`, `<role>USER`.
# OpenChat writes capitalized words before it.
_LABEL = re.compile(
    r"\s*(?:#+ ?|<role>|<|(?:[A-Z]\w{1,11} ){2}(?=[A-Z]\w+:))?"
    r"(\w{2,12})(?: \w{1,20})?(?::|>|</role>|\Z)"
)
_ROLE_WORD = re.compile(r'\w+ role="(\w+)"|([^\W\d][\w-]{0,40})(?: \w+=[\w.]*)?')
_TWO_WORDS = re.compile(r" ?\w+,? \w")
_TOOL_KINDS = ("tool-call", "tool-result")

match_label = _LABEL.match


def has_turns(grammar: Grammar, matches: Sequence[Match]) -> bool:
    """Whether `matches` contain a token that opens a turn."""
    return any(grammar.get_symbol(match).function in OPENS_TURN for match in matches)


def is_rendered(text: str, matches: Sequence[Match]) -> bool:
    """Whether `text` starts as a template's output does: with a control token or a role label."""
    first = next((m for m in matches if m.token.kind not in ("media", *MARKUP_KINDS)), None)
    if first and not text[: first.start].strip():
        return True
    label = match_label(text, 0, matches[0].start) if matches else None
    return bool(label and get_role(label[1]))


def match_role_word(text: str, token: Match) -> tuple[re.Match[str] | None, str | None]:
    """Return the word that directly follows `token`, and its role if it names one."""
    word = _ROLE_WORD.match(text, token.end)
    return word, word and get_role(word[word.lastindex or 0])


def is_between_words(text: str, token: Match) -> bool:
    """Whether `token` has a space and then a word on each side."""
    before, after = text[max(0, token.start - 2) : token.start], text[token.end : token.end + 2]
    is_after_word = before[1:] == " " and not before[0].isspace()
    return is_after_word and after[:1] == " " and after[1:].isalnum()


def _is_mid_sentence(text: str, token: Match) -> bool:
    """Whether the text before `token` continues after it, with or without spaces."""
    before, after = text[max(0, token.start - 2) : token.start], text[token.end : token.end + 2]
    last, first = before.removesuffix(" ")[-1:], after.removeprefix(" ")[:1]
    if last.isalnum() or last == ",":
        return first.islower() or (first.isalnum() and before.endswith(" "))
    return is_between_words(text, token)


def is_frame_in_sentence(text: str, token: Match, previous_end: int) -> bool:
    """Whether the frame `token` is in a sentence, and does not join single words of a header.

    `previous_end` is where the token before it ends.
    """
    return is_between_words(text, token) or (
        _is_mid_sentence(text, token)
        and _TWO_WORDS.match(text, token.end) is not None
        and text.find(" ", previous_end, token.start) >= 0
    )


def is_speaker_in_content(
    text: str, matches: Sequence[Match], symbols: Sequence[Symbol], index: int, turn: Turn
) -> bool:
    """Whether the speaker `matches[index]` is part of the content of the open `turn`."""
    role = symbols[index].role
    if role == "tool":  # results can follow each other, and any turn
        return is_between_words(text, matches[index])
    if _is_mid_sentence(text, matches[index]):
        return turn.needs_end or _breaks_alternation(matches, symbols, index, turn.role)
    # One stray token explains the row better than a missing end token and a turn out of order.
    is_closed = any(
        symbol.function is Function.END and not symbol.is_separator
        for symbol in symbols[index + 1 : index + 2]
    )
    is_reply = role == "assistant" != turn.role
    return is_closed and not is_reply and _breaks_alternation(matches, symbols, index, turn.role)


def _breaks_alternation(
    matches: Sequence[Match], symbols: Sequence[Symbol], index: int, open_role: str | None
) -> bool:
    """Whether the speaker `symbols[index]` is out of order after a turn of `open_role`."""
    role = symbols[index].role
    if role in (open_role, "system"):
        return True
    for later in range(index + 1, len(symbols)):
        if symbols[later].function is Function.SPEAKER:
            return symbols[later].role == role
        if role == "assistant" and matches[later].token.kind in _TOOL_KINDS:
            return False  # the model speaks again after a result
    return role != "assistant"  # a conversation ends with the model's turn

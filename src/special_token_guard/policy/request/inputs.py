"""Decide what the tokens in an input without a chat template are: a frame, or plain text.

Some embedding and rerank models expect their client to write the frame itself:

    BOS query: cats EOS       a token at the start or the end: framed
    cats END HEADER assistant an open turn at the end: framed
    cats END dogs             a token in mid-text: not framed

A frame cannot be told from a forged one, so a framed input is a raw prompt.
"""

from collections.abc import Sequence
from typing import Any

from ...chat import Edit
from ...chat.markup.tags import is_exact_match
from ...core.json_tree import Path, get_member
from ...core.results import Match
from ...guard import Guard
from ...models.selection import is_plain_text
from ..routes import POOLING_KEYS, Route
from .fields import find_members

# A model writes these inside its turn, so a document about models may start or end with one.
_MARKUP_KINDS = ("reasoning", "tool-call", "tool-result")
_ROLE_WORDS = ("assistant", "model", "system", "user")
# llama.cpp's converter and loader flag these as control tokens in every vocabulary.
_CONTROL_KINDS = ("boundary", "fim")


def find_framed_inputs(
    request: Any, route: Route, edits: Sequence[Edit], guard: Guard
) -> dict[Path, str]:
    """Return, by path, each pooling input in which the client has written the model's frame."""
    if route.kind != "pooling" or not isinstance(request, dict):
        return {}
    return {
        path: text
        for path, text in _get_edited_values(request, edits)
        if path[0].casefold() in POOLING_KEYS and _is_framed(text, guard)
    }


def find_ordinary_texts(
    request: Any, route: Route, edits: Sequence[Edit], guard: Guard, server_type: str
) -> dict[Path, str]:
    """Return, by path, the inputs that give no token, whatever the rest of `request` holds."""
    if not (edits and (route.separate_fields or route.plain_text_fields)):
        return {}
    texts = {
        path: text
        for path, text in find_members(request, route.separate_fields, ignore_case=False).items()
        if isinstance(path[-1], int) and isinstance(text, str) and guard.scan(text).clean
    }
    if route.plain_text_fields and server_type in ("llama-server", ""):
        fields = find_members(request, route.plain_text_fields, ignore_case=False)
        texts |= {
            path: text
            for path, text in _get_edited_values(request, edits)
            if path[:1] in fields and _has_only_special_tokens(text, guard)
        }
    return texts


def _get_edited_values(request: Any, edits: Sequence[Edit]) -> list[tuple[Path, str]]:
    """Return the path and text of each string in `request` that has an edit and is not a key."""
    members = ((edit.path, get_member(request, *edit.path)) for edit in edits if not edit.is_key)
    return [(path, text) for path, text in members if isinstance(text, str)]


def _is_framed(text: str, guard: Guard) -> bool:
    """Whether `text` starts or ends with a run of tokens that is more than markup."""
    matches = [
        match
        for match in guard.matcher.search(text)[0]
        if is_exact_match(text, match) and not _is_label(match, guard)
    ]
    return _has_opening_frame(text, matches) or _has_closing_frame(text, matches)


def _has_only_special_tokens(text: str, guard: Guard) -> bool:
    """Whether llama-server gets no token from `text` with `parse_special` off.

    That option hides only the tokens that are flagged special. Other added tokens keep their ids.
    """
    return all(_is_flagged_special(match, guard) for match in guard.matcher.search(text)[0])


def _get_reason(match: Match, guard: Guard) -> str:
    return guard.model.reasons.get(match.token.text, "") if guard.model else ""


def _is_label(match: Match, guard: Guard) -> bool:
    """Whether `match` is a word such as `User:`, with which an ordinary transcript starts."""
    return match.token.kind == "text-marker" and (
        is_plain_text(_get_reason(match, guard)) or match.spelling.endswith(":")
    )


def _is_flagged_special(match: Match, guard: Guard) -> bool:
    reason = _get_reason(match, guard)
    if reason.startswith("added token"):
        return False
    return reason.startswith("flagged special") or match.token.kind in _CONTROL_KINDS


def _has_opening_frame(text: str, matches: Sequence[Match]) -> bool:
    end = 0
    for match in matches:
        if text[end : match.start].strip():
            return False
        if match.token.kind not in _MARKUP_KINDS:
            return True
        end = max(end, match.end)
    return False


def _has_closing_frame(text: str, matches: Sequence[Match]) -> bool:
    start = len(text)
    for match in reversed(matches):
        gap = text[match.end : start].strip()
        if gap and not (match.token.kind == "header" and gap in _ROLE_WORDS):
            return False
        if match.token.kind not in _MARKUP_KINDS:
            return True
        start = match.start
    return False

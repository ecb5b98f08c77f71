"""Tokens that form where a template prints a role, a name or a key between brackets of its own.

Many templates write `<|` + role + `|>`, so the role `end` would print `<|end|>`. Some write a
call's arguments as `<KEY>value</KEY>`, so the key `/think` would print `</think>`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from ..core.matching.matcher import MAX_MATCH_CHARACTERS, Matcher
from ..core.matching.normalization import iter_units
from ..core.matching.trie import HEURISTIC_TOKEN
from ..core.results import Match
from . import rules
from .rules import printing


def is_bracketed(field_kind: rules.FieldKind, is_key: bool) -> bool:
    """Whether a template may print such a string between brackets."""
    return is_key or field_kind in printing.BRACKETED_KINDS


def find_match(
    matcher: Matcher, text: str, field_kind: rules.FieldKind, is_key: bool
) -> Match | None:
    """Return the prefix of `text` that forms a token between a template's brackets, if any.

    For a key, `field_kind` is that of its object.
    """
    if not is_bracketed(field_kind, is_key):
        return None
    if field_kind == "role" and not is_key and (match := _match_role(matcher, text)):
        return match
    if not rules.PLAIN_WORD_PATTERN.fullmatch(text):
        return _match_between(matcher, text, printing.NAME_BRACKETS)
    prints_tags = matcher.model.prints_keys_as_tags
    if not (is_key and printing.may_print_as_tag(text, field_kind, prints_tags)):
        return None
    match = _match_between(matcher, text, printing.TAG_BRACKETS)
    return match if match and printing.can_key_forge(match.token, field_kind, prints_tags) else None


def may_match(matcher: Matcher, text: str, is_key: bool) -> bool:
    """Whether `find_match` could match the key or name `text` in any field kind."""
    return bool(find_match(matcher, text, "schema" if is_key else "name", is_key))


def find_role_error(matcher: Matcher, role: str, must_be_plain: bool = True) -> str | None:
    """Return the reason to refuse a request that has `role`, or None."""
    if must_be_plain and not rules.PLAIN_WORD_PATTERN.fullmatch(role):
        return rules.INVALID_ROLE_MESSAGE
    if match := _match_role(matcher, role):
        return f"this role is unknown, and a template would print it as {match.spelling!a}"
    return None


def align_prefix_length(text: str, length: int = 1) -> int:
    """Clamp `length` to `text`, but cover its first unit, so that no JSON escape is split."""
    return max(next(iter_units(text))[1], min(length, len(text)))


def _match_role(matcher: Matcher, role: str) -> Match | None:
    if role.casefold() in rules.KNOWN_ROLES:
        return None
    model_brackets = _find_role_brackets(matcher)
    forms = (role, role.lower(), *((role.upper(), role.capitalize()) if model_brackets else ()))
    for form in dict.fromkeys(forms):
        if match := _match_between(matcher, form, [*printing.ROLE_BRACKETS, *model_brackets]):
            return match._replace(end=min(match.end, len(role)))
    return None


@lru_cache(maxsize=16)
def _find_role_brackets(matcher: Matcher) -> list[tuple[str, str]]:
    """Return the brackets around `user` in the model's tokens, which other roles likely share."""
    tokens = matcher.model.own_tokens
    splits = (re.split("(?i)user", token.text, maxsplit=1) for token in tokens)
    return [(parts[0], parts[1]) for parts in splits if len(parts) == 2 and parts[0]]


def _match_between(matcher: Matcher, text: str, pairs: Iterable[tuple[str, str]]) -> Match | None:
    for opener, closer in pairs if text else ():
        if not any(matcher.match_prefix(opener + text[0])):
            continue
        for match in matcher.automaton.match_at(opener + text[:MAX_MATCH_CHARACTERS] + closer, 0)[
            0
        ]:
            if match.token is not HEURISTIC_TOKEN:
                end = align_prefix_length(text, match.end - len(opener))
                return Match(0, end, match.token, match.spelling, "brackets")
    return None

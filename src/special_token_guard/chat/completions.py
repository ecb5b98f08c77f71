"""Find the strings of a row that could continue a partial match, ignoring their locations.

Most strings have no partial suffix, and most partial suffixes cannot be completed: `</div>` ends in
the start of `>>TITLE<<`, but no string starts with `>TITLE`. This module rules those out. Only if
some strings could complete a suffix does `boundaries.py` check whether a template could print them
together.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..core.matching.automaton import MAX_TEMPLATE_NESTING, PartialMatch
from ..core.matching.matcher import MAX_MATCH_CHARACTERS, Matcher
from ..core.matching.trie import Node
from ..core.results import Match
from ..core.tokens.types import Token
from . import arguments
from .rules import printing

# Suffixes times strings is quadratic, so each row has a budget of steps, of about a microsecond
# each, that grows with its length. Real chats use a small part of it.
_BASE_STEPS, _CHARACTERS_PER_STEP = 8000, 4

_MAX_STATES = 12

_TRIMMABLE = re.compile(r"[\s\\]")  # whitespace, or the start of a JSON escape for it
_DIGITS = "0123456789"  # represent any number in the row, since tokens contain digits


class Continuation(NamedTuple):
    """The effect of appending `text` to a partial match: a token, or longer partial matches."""

    text: str
    start: int  # 0, or past leading white space
    completed: Match | None
    extended: Sequence[PartialMatch]


class BudgetExceededError(Exception):
    """The row has spent its step budget, so its partial suffixes must be treated as completed."""


class CompletionFinder:
    """Finds continuations among `texts`, the strings of one row, within a step budget."""

    def __init__(
        self, matcher: Matcher, texts: Iterable[str], prunes: bool = True, is_batch: bool = False
    ) -> None:
        """With `is_batch`, `texts` are of many rows, and the budget is the least that a row has."""
        self._matcher, self._prunes = matcher, prunes
        self._by_first_character: dict[str, list[str]] = defaultdict(list)
        by_first_character, texts = self._by_first_character, list(texts)
        self.string_count, character_count = len(texts), sum(map(len, texts))
        for text in texts:
            first = text[:1]
            by_first_character[first].append(text)
            if (first.isspace() or first == "\\") and (start := arguments.find_trimmed_start(text)):
                by_first_character[text[start : start + 1]].append(text)
        self._by_first_character.pop("", None)
        # The first characters that are not plain, by the first letter of each normalized form.
        self._obfuscated: dict[str, list[str]] = defaultdict(list)
        for first in sorted(self._by_first_character.keys() - matcher.automaton.plain_characters):
            for normalized in matcher.automaton.get_normalized_forms(first):
                self._obfuscated[normalized[:1]].append(first)
        self._remaining_steps = _BASE_STEPS + (
            0 if is_batch else character_count // _CHARACTERS_PER_STEP
        )
        self._continuations: dict[PartialMatch, list[Continuation]] = {}
        self._completable: dict[PartialMatch, bool] = {}
        self._may_complete: dict[PartialMatch, bool] = {}

    def spend_steps(self, step_count: int) -> None:
        self._remaining_steps -= step_count
        if self._remaining_steps < 0:
            raise BudgetExceededError

    def may_complete(self, partial: PartialMatch) -> bool:
        """Whether `partial` could become a token in some location. Always true unless `prunes`."""
        if partial not in self._may_complete:
            try:
                self._may_complete[partial] = (
                    not self._prunes
                    or self.is_completable(partial)
                    or any(
                        continuation.completed
                        or any(map(self.is_completable, continuation.extended))
                        for continuation in self.continue_with_template(
                            partial, printing.ROLE_CLOSERS
                        )
                    )
                )
            except BudgetExceededError:
                return True
        return self._may_complete[partial]

    def is_completable(self, partial: PartialMatch) -> bool:
        """False only if no sequence of the strings, with repeats, completes `partial`."""
        start = self.get_state(partial)
        if start not in self._completable:
            reached = {start}
            queue = [partial]
            for current in queue:
                for continuation in (
                    *self.continue_with_template(current, ()),
                    *self.continue_with_strings(current),
                ):
                    self.spend_steps(1)
                    for extended in continuation.extended:
                        state = self.get_state(extended)
                        if state not in reached and self._completable.get(state, True):
                            reached.add(state)
                            queue.append(extended)
                    # If a row holds a whole alphabet, only the order of its strings can decide.
                    if continuation.completed or len(reached) > _MAX_STATES:
                        self._completable[start] = True
                        return True
            self._completable |= dict.fromkeys(reached, False)
        return self._completable[start]

    def get_state(self, partial: PartialMatch) -> PartialMatch:
        """Return a key that is equal for partial matches with the same continuations.

        The spelling so far is part of the key only if it is a prefix of an allowed token.
        """
        node, spelling, directives, pending_escape = partial
        if node.loops and not any(
            allowed.startswith(spelling) for allowed in self._matcher.automaton.allow
        ):
            return PartialMatch(node, "", directives, pending_escape)
        return partial

    def continue_with_template(
        self, partial: PartialMatch, closers: tuple[str, ...]
    ) -> list[Continuation]:
        """Continue `partial` with template text: one of `closers`, a digit, or a token."""
        self.spend_steps(1)
        return _continue_with_template(self._matcher, partial, closers)

    def continue_with_strings(self, partial: PartialMatch) -> list[Continuation]:
        """Continue `partial` with each string of the row."""
        state = self.get_state(partial)
        if state not in self._continuations:
            may_continue = _get_prefix_filter(self._matcher, partial)
            starts = filter(may_continue, self._list_first_characters(partial))
            texts = dict.fromkeys(
                text for first in starts for text in self._by_first_character[first]
            )
            self._continuations[state] = [
                continuation
                for text in texts
                for continuation in self._continue_with_text(partial, text)
            ]
        return self._continuations[state]

    def _list_first_characters(self, partial: PartialMatch) -> list[str]:
        """List the first characters of the row's strings that might continue `partial`."""
        node, _, directives, pending_escape = partial
        if pending_escape or node.loops:
            first_characters = list(self._by_first_character)
        else:
            letters = _list_next_letters(self._matcher, node, directives)
            first_characters = [letter for letter in letters if letter in self._by_first_character]
            first_characters += [
                first for letter in letters for first in self._obfuscated.get(letter, ())
            ]
        self.spend_steps(4 + len(first_characters))
        return first_characters

    def _continue_with_text(self, partial: PartialMatch, text: str) -> Iterator[Continuation]:
        """Continue `partial` with `text`, which a template may trim at either end."""
        may_continue, resume = (
            _get_prefix_filter(self._matcher, partial),
            self._matcher.automaton.resume_match,
        )
        if not (_TRIMMABLE.search(text, 0, 2) or may_continue(text[:2])):
            self.spend_steps(3)
            return
        # A string may be reused, so a lone `/` could otherwise nest directives without limit.
        max_nesting = max(MAX_TEMPLATE_NESTING, len(partial.open_directives))
        for start in dict.fromkeys((0, arguments.find_trimmed_start(text))):
            head = text[start : start + MAX_MATCH_CHARACTERS]
            for form in filter(
                None, dict.fromkeys((head, head[: arguments.find_trimmed_end(head)]))
            ):
                self.spend_steps(3)
                if not may_continue(form[:2]):
                    continue
                # Nearly every string fails within a few characters, so spend steps incrementally.
                for length in (8, 32, 128, MAX_MATCH_CHARACTERS):
                    self.spend_steps(min(length, len(form)))
                    matches, extended = resume(partial, form[:length])
                    if matches or length >= len(form) or not extended:
                        break
                extended = [
                    after for after in extended if len(after.open_directives) <= max_nesting
                ]
                if matches or extended:
                    yield Continuation(
                        text,
                        start,
                        matches[0] if matches else None,
                        extended if length >= len(form) else (),
                    )


@lru_cache(maxsize=1024)
def _list_next_letters(matcher: Matcher, node: Node, directives: str) -> list[str]:
    # An invisible character normalizes to "", and a JSON escape to any character.
    return sorted({"", "\\", *matcher.automaton.get_next_letters(node, directives)})


@lru_cache(maxsize=128)
def _get_prefix_filter(matcher: Matcher, partial: PartialMatch) -> Callable[[str], bool]:
    """Return a cached test of whether a short text continues or completes `partial`."""
    return lru_cache(maxsize=512)(lambda text: any(matcher.automaton.resume_match(partial, text)))


@lru_cache(maxsize=1024)
def _continue_with_template(
    matcher: Matcher, partial: PartialMatch, closers: tuple[str, ...]
) -> list[Continuation]:
    may_continue, resume = _get_prefix_filter(matcher, partial), matcher.automaton.resume_match
    continuations = []
    for text in () if partial.pending_escape else (*closers, *_DIGITS):
        if may_continue(text):
            matches, extended = resume(partial, text)
            continuations.append(Continuation(text, 0, matches[0] if matches else None, extended))
    for start, followers in _group_tokens_by_prefix(matcher).items():
        for follower in followers if may_continue(start[0]) and may_continue(start) else ():
            for match in resume(partial, follower.text)[0]:
                # After `\`, the follower `/nothink` would complete itself.
                if match.spelling != follower.text and _may_share_model(
                    matcher, match.token, follower
                ):
                    return [*continuations, Continuation(follower.text, 0, match, ())]
    return continuations


@lru_cache(maxsize=16)
def _group_tokens_by_prefix(matcher: Matcher) -> dict[str, list[Token]]:
    tokens = defaultdict(list)
    for token in matcher.tokens:
        tokens[token.text[:2]].append(token)
    return tokens


def _may_share_model(matcher: Matcher, one: Token, other: Token) -> bool:
    """Whether one model may have both tokens.

    Falcon's `>>ANSWER<<` would complete `<s`, but no model has both that token and `<s>`.
    """
    if {"custom", "unknown"} & {one.family, other.family}:
        return True
    is_own = {one.text, other.text} <= _get_model_spellings(matcher)
    return is_own or not set(one.families).isdisjoint(other.families)


@lru_cache(maxsize=16)
def _get_model_spellings(matcher: Matcher) -> set[str]:
    return {token.text for token in matcher.model.own_tokens}

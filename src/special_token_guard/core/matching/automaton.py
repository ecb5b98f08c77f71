"""Match tokens at one position of a text, in every normalized form.

The automaton alone decides what matches; `matcher.py` explains how it fits with the rest. It never
reads left of the start position or more than `MAX_MATCH_CHARACTERS` right of it, which keeps time
linear and lets streams discard old text.

A character can have several normalized forms, so the automaton is nondeterministic and runs several
*threads* through the trie. `transitions.py` says how one character advances a thread.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..results import Match
from ..tokens.types import SEVERITY_RANK, Model, Token
from .normalization import (
    JSON_ESCAPE,
    MAX_PADDING_CHARACTERS,
    PARTIAL_JSON_ESCAPE,
    decode_escape,
    get_normalized_forms,
)
from .transitions import TransitionTable
from .trie import HEURISTIC_TOKEN, Node

MAX_TOKEN_CHARACTERS = 128
MAX_MATCH_CHARACTERS = 12 * MAX_TOKEN_CHARACTERS + 4 * MAX_PADDING_CHARACTERS

# Real templates strip at most three nested levels of directives. A model's own directives are
# limited to that depth, since one that overlaps itself (four spaces) multiplies the threads.
MAX_TEMPLATE_NESTING = 3

_PADDING_RUN = "\\" * MAX_PADDING_CHARACTERS
_BACKSLASHES = re.compile(r"\\+")

# A decoded character, its end index, and the count of extra backslashes, which are padding.
type _Unit = tuple[str, int, int]


class PartialMatch(NamedTuple):
    """A thread's state at the end of a text. `Automaton.resume_match` continues from it."""

    node: Node
    spelling: str
    open_directives: str  # a stack, innermost last; see `TransitionTable._prefix_codes`
    pending_escape: str  # an incomplete JSON escape


class Automaton(TransitionTable):
    """Matches the trie at `root` under the normalization of `model`, except for `allow`."""

    def __init__(
        self, root: Node, tokens: Sequence[Token], allow: Collection[str], model: Model
    ) -> None:
        super().__init__(root, tokens, model)
        self.allow = allow
        self._unambiguous = self.plain_characters - self.directive_initials

    def match_at(self, text: str, start: int) -> tuple[list[Match], list[PartialMatch]]:
        """Return the matches that begin at `start`, longest first, and the partial matches."""
        node, position = self.root, start
        for character in text[start : start + 32]:  # fast path while there is one thread
            child = node.edges.get(character)
            if not child or child.token or node.loops or character not in self._unambiguous:
                break
            node, position = child, position + 1
        return self._run_threads(
            text, start, position, node, text[start:position], "", MAX_TOKEN_CHARACTERS
        )

    def resume_match(
        self, partial_match: PartialMatch, text: str
    ) -> tuple[list[Match], list[PartialMatch]]:
        """Continue `partial_match` in `text`. The matches' offsets are not meaningful."""
        node, spelling, open_directives, pending_escape = partial_match
        max_length = len(spelling) + MAX_TOKEN_CHARACTERS
        return self._run_threads(
            pending_escape + text[:MAX_MATCH_CHARACTERS],
            0,
            0,
            node,
            spelling,
            open_directives,
            max_length,
        )

    def _run_threads(
        self,
        text: str,
        start: int,
        position: int,
        node: Node,
        spelling: str,
        open_directives: str,
        max_length: int,
    ) -> tuple[list[Match], list[PartialMatch]]:
        """Run the thread at `node` and `position`, and all that fork from it, to their ends."""
        matches = []
        partial_matches = []
        seen: set[tuple[Node, str, int]] = set()
        compute_transitions = self.compute_transitions
        # `visible_end` is the end of a thread's last letter, and `padding` its padding length.
        threads = [(node, spelling, open_directives, position, position, 0)]
        while threads:
            node, spelling, open_directives, position, visible_end, padding = threads.pop()
            if open_directives:
                open_directives, end = self._skip_directives(
                    text, position, open_directives, spelling, padding
                )
                position, padding = end, padding + end - position
            if threads or seen:  # merge threads that reach the same state
                if (state := (node, open_directives, position)) in seen:
                    continue
                seen.add(state)
            character = text[position : position + 1]
            if padding >= MAX_PADDING_CHARACTERS or (
                character == "\\" and spelling and text.startswith(_PADDING_RUN, position)
            ):
                matches.append(
                    Match(start, visible_end, find_most_severe_token(node), spelling, "padding")
                )
                continue
            if character == "\\":
                if PARTIAL_JSON_ESCAPE.match(text, position):
                    pending_escape = _BACKSLASHES.sub(r"\\", text[position:])
                    partial_matches.append(
                        PartialMatch(node, spelling, open_directives, pending_escape)
                    )
                units = self._decode_backslash(text, position, not spelling)
            elif character:
                units = [(character, position + 1, 0)]
            else:
                partial_matches.append(PartialMatch(node, spelling, open_directives, ""))
                continue
            for decoded, end, extra in units:
                outer = inner = ""
                if open_directives:  # a letter closes at most one directive
                    split_index = -_get_max_form_length(decoded)
                    outer, inner = open_directives[:split_index], open_directives[split_index:]
                for target, letters, next_directives in compute_transitions(node, inner, decoded):
                    if not letters:
                        next_directives = outer + next_directives
                        if len(next_directives) <= MAX_TEMPLATE_NESTING or self._can_nest(
                            next_directives, spelling
                        ):
                            next_padding = padding + end - position
                            threads.append(
                                (node, spelling, next_directives, end, visible_end, next_padding)
                            )
                    elif len(next_spelling := spelling + letters) <= max_length:
                        if target.token:
                            matches.append(Match(start, end, target.token, next_spelling))
                        if target.edges or target.loops:
                            threads.append(
                                (target, next_spelling, next_directives, end, end, padding + extra)
                            )
        return (
            self._select_matches(text, matches) if self.allow or len(matches) > 1 else matches
        ), partial_matches

    def _skip_directives(
        self, text: str, position: int, open_directives: str, spelling: str, padding: int
    ) -> tuple[str, int]:
        """Consume directives while there is one transition. Return the new stack and position."""
        transitions = self._deterministic_transitions
        for character in text[position : position + MAX_PADDING_CHARACTERS - padding]:
            inner = transitions.get(open_directives[-1:] + character)
            if inner is None:
                break
            if len(inner) > 1 and not self._can_nest(open_directives[:-1] + inner, spelling):
                break
            open_directives = open_directives[:-1] + inner
            position += 1
        return open_directives, position

    def _decode_backslash(self, text: str, position: int, is_first: bool) -> list[_Unit]:
        """Return each way to decode the backslash at `position`. `is_first`: it starts a token."""
        units = []
        if escape := JSON_ESCAPE.match(text, position):
            extra_backslashes = escape[0].count("\\") - 1
            units.append((decode_escape(escape), escape.end(), extra_backslashes))
            # `eop` begins inside `\u003eop`. A match covers the whole escape, never a part of it.
            if is_first and self.starts_in_escapes:
                units.append((escape[0].lstrip("\\"), escape.end(), extra_backslashes))
        run_length = 1  # a token's own backslash doubles with each level of JSON
        while (
            self.has_backslash_spelling
            and run_length < MAX_PADDING_CHARACTERS
            and text.startswith("\\" * run_length, position)
        ):
            units.append(("\\", position + run_length, max(0, run_length - 2)))
            run_length *= 2
        return units

    def _select_matches(self, text: str, matches: Iterable[Match]) -> list[Match]:
        """Keep one match for each end: the most severe, then the one spelled literally."""

        def get_priority(match: Match) -> tuple[bool, int, bool, bool, bool, str]:
            start, end, token, spelling, partial_cause = match
            return (
                not partial_cause,
                SEVERITY_RANK[token.severity],
                token is not HEURISTIC_TOKEN,
                text[start:end] == spelling,
                not token.numbered,
                spelling,
            )

        best = {
            match.end: match
            for match in sorted(matches, key=get_priority)
            if match.partial_cause or not self._is_allowed(text, match)
        }
        return [best[end] for end in sorted(best, reverse=True)]

    def _is_allowed(self, text: str, match: Match) -> bool:
        return match.spelling in self.allow or text[match.start : match.end] in self.allow


@lru_cache(maxsize=1 << 14)
def _get_max_form_length(character: str) -> int:
    return max(map(len, get_normalized_forms(character, True, False)))


@lru_cache(maxsize=1024)
def find_most_severe_token(node: Node) -> Token:
    """Return the most severe token that the prefix at `node` could become."""
    return max(
        node.iter_tokens(),
        key=lambda token: SEVERITY_RANK[token.severity],
        default=HEURISTIC_TOKEN,
    )

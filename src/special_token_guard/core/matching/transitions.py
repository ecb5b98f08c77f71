"""How one character advances a thread of the automaton: in the trie, or through a directive.

What a thread consumes without advancing in the trie is *padding*: invisible characters, and the
directives that templates strip. Directives nest (`/no_/thinkthink`), so each thread has a stack of
open ones. After `<`, with a token that begins with `</`, the character `/` has two transitions:

    to the node of `</`, with the letter `/`
    to the same node, with no letter and the open directive `/`, which may become `/think`

The prefilter derives its patterns from these transitions, so it has no rule of its own.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from ..tokens.types import Model, Token
from .normalization import (
    STRIPPED_DIRECTIVES,
    find_characters_normalizing_to,
    get_normalized_forms,
    list_invisible_characters,
)
from .trie import Node

# `STRIPPED_DIRECTIVES` nest up to `MAX_PADDING_CHARACTERS`, except after a prefix as common as `P`
# or `>`: Base64 and comment rulers have long runs of slashes, which must not become findings.
_MAX_NESTING_AFTER_WORD = 8
_WORD = re.compile(r"[\w/>]*")

_TRANSITION_CACHE_SIZE = 20_000


class Transition(NamedTuple):
    """One way to consume a character."""

    node: Node
    letters: str  # appended to the spelling; empty for padding
    open_directives: str


class TransitionTable:
    """The transitions of the trie at `root`, built from `tokens`, under `model`'s normalization."""

    def __init__(self, root: Node, tokens: Sequence[Token], model: Model) -> None:
        self.root = root
        self.tokens = tokens
        self.folds_case = model.folds_case
        self.strips_accents = model.strips_accents
        self.stripped_directives = {*STRIPPED_DIRECTIVES, *filter(None, model.stripped_directives)}
        # A *plain* character is ASCII, is its own only normalized form, and starts no escape.
        self.plain_characters = {
            c for c in map(chr, range(128)) if self.get_normalized_forms(c) == (c,)
        } - {"\\"}
        self.directive_initials = {directive[0] for directive in self.stripped_directives}
        self.starts_in_escapes = any(c in root.edges for c in "0123456789abcdefABCDEFnrtu")
        # Each proper prefix of a directive has a one-character code, so a stack is a short string.
        self._directive_prefixes = sorted(
            {s[:end] for s in self.stripped_directives for end in range(1, len(s))}
        )
        self._prefix_codes = {
            prefix: chr(index) for index, prefix in enumerate(self._directive_prefixes)
        }
        self._builtin_codes = {
            self._prefix_codes[s[:end]] for s in STRIPPED_DIRECTIVES for end in range(1, len(s))
        }
        self.compute_transitions = lru_cache(_TRANSITION_CACHE_SIZE)(self._compute_transitions)

    def get_normalized_forms(self, character: str) -> tuple[str, ...]:
        return get_normalized_forms(character, self.folds_case, self.strips_accents)

    @cached_property
    def has_backslash_spelling(self) -> bool:
        spellings = [*self.stripped_directives, *(token.text for token in self.tokens)]
        return "\\" in "".join(spellings)

    @cached_property
    def _deterministic_transitions(self) -> dict[str, str]:
        """Maps an open directive's code plus a character to the codes that replace that code."""
        empty_node = Node()  # inside a directive, the trie node is irrelevant
        return {
            code + letter: transitions[0].open_directives
            for code in self._builtin_codes
            for letter in self.get_next_letters(empty_node, code) & self.plain_characters
            if len(transitions := self.compute_transitions(empty_node, code, letter)) == 1
            and self._builtin_codes.issuperset(transitions[0].open_directives)
        }

    def _compute_transitions(
        self, node: Node, open_directives: str, character: str
    ) -> list[Transition]:
        """Return the transitions on `character`. One to a node with a token completes it."""
        shortest: dict[tuple[Node, str, bool], Transition] = {}
        for transition in self._iter_transitions(node, open_directives, character):
            # Forms that lead to the same state, as `ª` and `a` do in a word, count once.
            key = transition.node, transition.open_directives, not transition.letters
            if key not in shortest or len(transition.letters) <= len(shortest[key].letters):
                shortest[key] = transition
        return list(shortest.values())

    def get_next_letters(self, node: Node, open_directives: str) -> set[str]:
        """Return the letters that have a transition here; for a loop, only the plain ones."""
        if open_directives:
            prefix = self._directive_prefixes[ord(open_directives[-1])]
            letters = {
                s[len(prefix)]
                for s in self.stripped_directives
                if s.startswith(prefix) and s != prefix
            }
        else:
            letters = {
                c for allowed, _ in node.loops for c in self.plain_characters if allowed.match(c)
            }
            letters.update(node.edges)
        return letters | self.directive_initials

    def find_next_non_ascii(self, node: Node) -> set[str] | None:
        """Return the characters in U+0080..U+FFFF that may leave `node`, or None if any may."""
        if node.loops or self.strips_accents:
            return None
        characters = self._find_characters_with(self.directive_initials.union(node.edges))
        return characters.difference(map(chr, range(128)))

    def find_padding_characters(self) -> set[str] | None:
        """Return the characters up to U+FFFF that may be padding, or None if any may."""
        if self.strips_accents:
            return None
        return self._find_characters_with(set("".join(self.stripped_directives)))

    def _find_characters_with(self, letters: set[str]) -> set[str]:
        """Return the characters up to U+FFFF that are invisible or have a form with `letters`."""
        characters = letters | find_characters_normalizing_to(letters, self.folds_case)
        return {c for c in characters if c <= "\uffff"}.union(list_invisible_characters())

    def _iter_transitions(
        self, node: Node, open_directives: str, character: str
    ) -> Iterator[Transition]:
        for form in self.get_normalized_forms(character):
            # `℅` normalizes to `c/o`: a token may begin or end inside such an expansion.
            for skip in range(len(form) if node is self.root else 1):
                transitions = [Transition(node, "", open_directives)]
                for letter in form[skip:]:
                    yield from (
                        Transition(_make_leaf(target.token), letters, "")
                        for target, letters, _ in transitions
                        if letters and target.token
                    )
                    transitions = [
                        successor
                        for transition in transitions
                        for successor in self._consume_letter(transition, letter)
                    ]
                yield from transitions

    def _consume_letter(self, transition: Transition, letter: str) -> Iterator[Transition]:
        """`letter` may continue the token or the innermost directive, or open a new directive."""
        node, letters, open_directives = transition
        if open_directives:
            stacks = [
                (open_directives[:-1], self._directive_prefixes[ord(open_directives[-1])] + letter)
            ]
        else:
            stacks = []
            yield from (
                Transition(child, letters + letter, "") for child in node.get_successors(letter)
            )
        if node is not self.root:
            stacks.append((open_directives, letter))
        for outer, directive in stacks:
            if directive in self.stripped_directives:
                yield Transition(node, letters, outer)
            if directive in self._prefix_codes:
                yield Transition(node, letters, outer + self._prefix_codes[directive])

    def _can_nest(self, open_directives: str, spelling: str) -> bool:
        """Whether the stack `open_directives` is within the nesting limit after `spelling`."""
        if open_directives[-1] not in self._builtin_codes:
            return False
        return len(open_directives) <= _MAX_NESTING_AFTER_WORD or not _is_word(spelling)


@lru_cache(maxsize=1024)
def _make_leaf(token: Token) -> Node:
    """Return a node without edges, for a `token` that ends inside a normalized form."""
    node = Node()
    node.token = token
    return node


@lru_cache(maxsize=1024)
def _is_word(spelling: str) -> bool:
    return bool(_WORD.fullmatch(spelling))

"""The selected tokens as a character trie, with loops for numbers and heuristic patterns."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from ..tokens.types import NUMBER_PLACEHOLDER, SEVERITY_RANK, Token

HEURISTIC_TOKEN = Token("<|x|>", "unknown", ("unknown",))

# No quote, `&` or `;`: a heuristic match must not span JSON strings or our own entities. No `/`,
# which may open a stripped directive: each one would double the automaton's threads.
_WORD = re.compile(r"[\w▁:.+-]")
_MAX_EAGER_SUFFIXES = 32
_DIGIT = re.compile("[0-9]")
_NUMBER = re.compile(f"{re.escape(NUMBER_PLACEHOLDER)}|{re.escape(NUMBER_PLACEHOLDER.lower())}")


class Node:
    """A trie node. `edges` consume one literal character, and `loops` a character class."""

    __slots__ = ("edges", "loops", "token")

    def __init__(self) -> None:
        self.edges: dict[str, Node] = {}
        self.loops: tuple[tuple[re.Pattern[str], Node], ...] = ()
        self.token: Token | None = None

    def get_successors(self, character: str) -> list[Node]:
        nodes = [node for allowed, node in self.loops if allowed.match(character)]
        if character in self.edges:
            nodes.append(self.edges[character])
        return nodes

    def add_path(self, text: str) -> Node:
        """Return the node reached by `text`, creating the missing ones."""
        node = self
        for character in text:
            if character not in node.edges:
                node.edges[character] = Node()
            node = node.edges[character]
        return node

    def add_loop(self, allowed: re.Pattern[str]) -> Node:
        """Return the node reached by one or more `allowed` characters, creating it if missing."""
        for pattern, node in self.loops:
            if pattern is allowed and node is not self:
                return node
        node = Node()
        node.loops = ((allowed, node),)
        self.loops += node.loops
        return node

    def iter_tokens(self) -> Iterator[Token]:
        """Yield the tokens of this subtree."""
        if self.token:
            yield self.token
        for node in (*self.edges.values(), *(node for _, node in self.loops if node is not self)):
            yield from node.iter_tokens()


class _LazyNode(Node):
    """Builds its subtree from `suffixes` on first use, since most texts reach few subtrees.

    Threads that race to build it make equal subtrees, so either may stay.
    """

    __slots__ = ("suffixes",)

    def __init__(self) -> None:
        self.suffixes: list[tuple[str, Token]] = []

    def __getattr__(self, name: str) -> object:  # called only while the slot is empty
        if name not in Node.__slots__:
            raise AttributeError(name)
        built = _build_subtree(self.suffixes)
        self.edges, self.loops, self.token = built.edges, built.loops, built.token
        return getattr(built, name)


def build_trie(tokens: Iterable[Token], heuristic: bool, folds_case: bool) -> Node:
    """Return the root. Where two `tokens` share a form, the more severe one gets the node."""
    root = _build_subtree(
        [(form, token) for token in tokens for form in _list_forms(token.text, folds_case)]
    )
    if heuristic:
        for opener in ("<|", "<|/", "<", "</"):
            name = root.add_path(opener).add_loop(_WORD)
            name.add_path("|>").token = HEURISTIC_TOKEN
            if "|" in opener:
                name.add_path(">").token = HEURISTIC_TOKEN
                name.add_path(" to=").add_loop(_WORD).add_path("|>").token = HEURISTIC_TOKEN
    return root


def _build_subtree(suffixes: list[tuple[str, Token]]) -> Node:
    """Return a node with each token at its suffix. If there are many, its children are lazy."""
    node = Node()
    is_small = len(suffixes) <= _MAX_EAGER_SUFFIXES
    children: dict[str, _LazyNode] = {}
    for suffix, token in suffixes:
        if is_small or not suffix or (token.numbered and _NUMBER.match(suffix)):
            _add_token(node, suffix, token)
            continue
        if (letter := suffix[0]) not in children:
            node.edges[letter] = children[letter] = _LazyNode()
        children[letter].suffixes.append((suffix[1:], token))
    return node


def _add_token(node: Node, path: str, token: Token) -> None:
    """Store `token` at `path` below `node`."""
    first, *others = _NUMBER.split(path) if token.numbered else (path,)
    node = node.add_path(first)
    for other in others:
        node = node.add_loop(_DIGIT).add_path(other)
    if not node.token or SEVERITY_RANK[token.severity] > SEVERITY_RANK[node.token.severity]:
        node.token = token


def _list_forms(text: str, folds_case: bool) -> Iterable[str]:
    if text.isascii() and not folds_case:
        return (text,)
    forms = [text, unicodedata.normalize("NFD", text)]
    if folds_case:
        forms += [form.lower() for form in forms]
    return dict.fromkeys(forms)

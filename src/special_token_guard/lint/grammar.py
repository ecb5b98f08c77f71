"""Derive each token's function in a conversation from its kind and the words of its spelling.

There is no parser for each family. Every family's tokens map to the same few functions:

    <|im_start|>  <|start_header_id|>  <|turn>      HEADER    a role word or a speaker follows
    <|user|>  <｜Assistant｜>  [INST]                 SPEAKER   opens a turn of the role it names
    <|im_end|>  <|eot_id|>  </s>  <|im_sep|>        END       ends a turn, or its header
    <think>  [TOOL_RESULTS]                         OPENER    opens a block inside a turn
    </think>  [/TOOL_RESULTS]                       CLOSER

Two tokens are a pair if their spellings are equal but for a slash, or for words such as "begin" and
"end". An opener with no such closer in the vocabulary, as `[TOOL_CALLS]`, needs none.
"""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ..chat.markup.tags import parse_tag
from ..chat.rules import fields
from ..core.results import Match
from ..core.tokens import registry
from ..core.tokens.types import Token
from ..models.framing import Framing
from ..models.kinds import SPEAKERS


class Function(Enum):
    BOS = auto()
    HEADER = auto()
    SPEAKER = auto()
    SPEAKER_END = auto()  # the closer of a `SPEAKER`, such as `[/INST]`
    END = auto()
    OPENER = auto()
    CLOSER = auto()
    MARKUP = auto()  # a reasoning or tool token without a pair
    MEDIA = auto()
    FRAME = auto()  # any other token that a template prints, such as `<|channel|>`
    OTHER = auto()  # padding, fill-in-the-middle and reserved tokens


class Symbol(NamedTuple):
    """The function of one spelling."""

    function: Function
    words: frozenset[str]
    role: str = ""  # of a `SPEAKER`
    partner: str = ""  # the spelling of the other token of its pair
    pair_key: str = ""  # equal for an `OPENER` and its `CLOSER`
    is_separator: bool = False  # an `END` that can also separate a header from the content
    needs_closer: bool = True  # false for an `OPENER` that some templates never close


OPENS_TURN = (Function.HEADER, Function.SPEAKER)
MARKUP_KINDS = frozenset({"reasoning", "tool-call", "tool-result"})

_ROLES = {
    **dict.fromkeys(SPEAKERS | fields.MODEL_ROLES, "assistant"),
    **dict.fromkeys(fields.RESULT_ROLES, "tool"),
    **dict.fromkeys(("user", "human", "inst", "userprompt", "用户"), "user"),
    **dict.fromkeys(("system", "sys", "developer"), "system"),
    "gpt": "assistant",
}
_WORD = re.compile(r"(?:begin|start|end)(?=of)|(?<=end)of|(?<=start)of|(?<=begin)of|[^\W\d_]+")
_OPENING_WORDS = frozenset({"begin", "beginning", "start", "prefix", "bos"})
_STOP_WORDS = frozenset({"return", "call", "calls", "flush", "stop", "separator"})
_SEPARATOR_WORDS = frozenset({"sep", "middle", "says", "header", "role"})
_DIRECTION = re.compile(
    r"(?<![a-z])(?:beginning|begin|start|prefix|end|suffix)(?:(?=of)|(?![a-z]))", re.I
)
# Spellings whose words do not give their function.
_BOS_SPELLINGS = frozenset({"<s>", "[gMASK]", "[sMASK]", "<sop>", "]~!b["})
_END_SPELLINGS = frozenset({"[e~["})
_SEPARATOR_SPELLINGS = frozenset({"<|message|>", "<|plamo:msg|>"})
_OPTIONAL_CLOSER_WORDS = frozenset({"final", "argument"})


def get_role(name: str) -> str | None:
    """Return "system", "user", "assistant" or "tool" for the role `name`, or None if unknown."""
    return _ROLES.get(name.lower())


def _split_words(spelling: str) -> frozenset[str]:
    return frozenset(_WORD.findall(spelling.lower()))


def is_foreign(token: Token, other: Token) -> bool:
    """Whether both tokens are in the registry, and neither's own family uses the other."""
    is_known = registry.find_token(token.text) and registry.find_token(other.text)
    return (
        bool(is_known) and token.family not in other.families and other.family not in token.families
    )


def list_ambiguous_tokens() -> list[str]:
    """Return the registry's turn tokens that ordinary text has too, such as `<user>`."""
    return [
        token.text
        for token in registry.list_tokens()
        if not token.default
        and token.kind in ("header", "turn")
        and _split_words(token.text) & {"role", "system", "user", "assistant"}
        and token.text.islower()
    ]


def is_closing_token(spelling: str) -> bool:
    return parse_tag(spelling)[1]


def _get_pair_key(spelling: str) -> str:
    """Return what is equal in the two spellings of a pair."""
    key = _DIRECTION.sub("*", spelling).replace("/", "").rstrip(">")
    if (key[1:2] == "|") != key.endswith("|"):  # `<|x>` and `<x|>`
        key = key.replace("|", "") + "|"
    return key


class Grammar:
    """The symbols of the vocabulary `tokens`. `framing` is that of the model, if one is given.

    The `ambiguous` spellings are tokens only in a text that has another token of their family.
    """

    def __init__(
        self, tokens: Iterable[Token], framing: Framing, ambiguous: Iterable[str] = ()
    ) -> None:
        self.framing = framing
        self._ambiguous = frozenset(ambiguous)
        self._tokens = [token for token in tokens if token.kind not in ("media", "reserved", "fim")]
        self._symbols: dict[str, Symbol] = {}
        self._end_tokens: dict[str, str | None] = {}
        self._pairs: dict[tuple[str, bool], list[Token]] = {}

    def get_symbol(self, match: Match) -> Symbol:
        token = match.token
        return self._symbols.get(token.text) or self._add_symbol(token)

    def drop_ambiguous(self, matches: Sequence[Match]) -> Sequence[Match]:
        """Return `matches` without each ambiguous one whose family has no other match."""
        if self._ambiguous.isdisjoint([match.spelling for match in matches]):
            return matches
        families = {m.token.family for m in matches if m.spelling not in self._ambiguous}
        return [match for match in matches if match.token.family in families]

    def find_end_token(self, opener: Token) -> str | None:
        """Return an end token of the family of `opener`, or None if that family has none."""
        if opener.text not in self._end_tokens:
            ends = [
                token.text
                for token in self._tokens
                if token.family == opener.family
                and (symbol := self._add_symbol(token)).function is Function.END
                and not symbol.is_separator
            ]
            preferred = [text for text in ends if text == self.framing.eos_token]
            self._end_tokens[opener.text] = next(iter(preferred + ends), None)
        return self._end_tokens[opener.text]

    def _add_symbol(self, token: Token) -> Symbol:
        symbol = self._symbols[token.text] = self._classify_token(token)
        return symbol

    def _find_partner(self, token: Token) -> Token | None:
        if not self._pairs:
            for other in self._tokens:
                key = _get_pair_key(other.text), is_closing_token(other.text)
                self._pairs.setdefault(key, []).append(other)
        candidates = self._pairs.get(
            (_get_pair_key(token.text), not is_closing_token(token.text)), []
        )
        return max(candidates, key=lambda other: token.family in other.families, default=None)

    def _classify_token(self, token: Token) -> Symbol:
        text, kind, words = token.text, token.kind, _split_words(token.text)
        if kind == "media":
            return Symbol(Function.MEDIA, words)
        if kind in ("reserved", "fim", "unknown"):
            is_printed = text in self.framing.template_text
            return Symbol(Function.FRAME if is_printed else Function.OTHER, words)
        if kind == "boundary":
            return Symbol(self._classify_boundary(text, words), words)
        partner, is_closer = self._find_partner(token), is_closing_token(text)
        if kind not in MARKUP_KINDS and (symbol := _classify_turn_token(token, partner, words)):
            return symbol
        if partner is None:
            return Symbol(Function.MARKUP if kind in MARKUP_KINDS else Function.FRAME, words)
        symbol = Symbol(Function.CLOSER, words, partner=partner.text, pair_key=_get_pair_key(text))
        if is_closer:
            return symbol
        # Granite has Phi's `<|tool_call|>`, and not its closer.
        is_closed_everywhere = token.family in partner.families and (
            "|" not in text or set(token.families) <= set(partner.families)
        )
        needs_closer = is_closed_everywhere and not words & _OPTIONAL_CLOSER_WORDS
        return symbol._replace(function=Function.OPENER, needs_closer=needs_closer)

    def _classify_boundary(self, text: str, words: frozenset[str]) -> Function:
        is_sequence_token = bool({"of", "bos", "eos", "eod", "s"} & words) and "cite" not in words
        if text in _BOS_SPELLINGS or (is_sequence_token and words & _OPENING_WORDS):
            return Function.BOS
        if text == self.framing.eos_token or (is_sequence_token and is_closing_token(text)):
            return Function.END
        if text == self.framing.bos_token:
            return Function.BOS
        return Function.FRAME if "cite" in words else Function.OTHER


def _classify_turn_token(
    token: Token, partner: Token | None, words: frozenset[str]
) -> Symbol | None:
    """Return the symbol of a token that opens or ends a turn, or None for any other."""
    text = token.text
    is_closer = is_closing_token(text)
    roles = {role for word in words if (role := _ROLES.get(word))}
    # A pair that names a tool frames a block, which can be inside another turn.
    is_speaker = len(roles) == 1 and not (roles == {"tool"} and (partner or ":" in text))
    if is_speaker and not words & {"content", "declare", "list", "library", "settings", "call"}:
        if not is_closer:
            return Symbol(Function.SPEAKER, words, roles.pop(), partner.text if partner else "")
        if partner:
            return Symbol(Function.SPEAKER_END, words, roles.pop(), partner.text)
    is_header = token.kind == "header" or (partner is not None and partner.kind == "header")
    is_header |= bool({"turn", "bom"} & words) or {"of", "sentence"} <= words
    if is_header and not is_closer and text not in _END_SPELLINGS:
        return Symbol(Function.HEADER, words)
    if partner and not is_header:
        return None
    if words & _SEPARATOR_WORDS or text in _SEPARATOR_SPELLINGS:
        return Symbol(Function.END, words, is_separator=True)
    if is_closer or text in _END_SPELLINGS or words <= _STOP_WORDS:
        return Symbol(Function.END, words)
    return None

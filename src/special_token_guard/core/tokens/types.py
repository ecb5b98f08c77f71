"""The types for a control token, its severity, and a model's set of tokens."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class Severity(StrEnum):
    """A token's severity. Equal to its name, and ordered: `Severity.HIGH > "medium"`.

    HIGH frames a turn or a tool call. MEDIUM is any other control token, such as a sequence
    boundary. LOW is a marker in plain text.
    """

    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"

    def __lt__(self, other: str) -> bool:
        return SEVERITY_RANK[self] < SEVERITY_RANK[other]

    def __le__(self, other: str) -> bool:
        return SEVERITY_RANK[self] <= SEVERITY_RANK[other]

    def __gt__(self, other: str) -> bool:
        return SEVERITY_RANK[self] > SEVERITY_RANK[other]

    def __ge__(self, other: str) -> bool:
        return SEVERITY_RANK[self] >= SEVERITY_RANK[other]

    def __repr__(self) -> str:
        return repr(self.value)


SEVERITY_RANK: Mapping[str, int] = {severity: rank for rank, severity in enumerate(Severity)}

SEVERITY_BY_KIND: Mapping[str, Severity] = {
    "header": Severity.HIGH,  # opens a turn; a role word follows
    "turn": Severity.HIGH,  # any other token that opens, closes or switches a turn
    "tool-call": Severity.HIGH,  # frames a call, its arguments or the list of tools
    "tool-result": Severity.HIGH,  # wraps a result inside a turn
    "custom": Severity.HIGH,  # from `tokens=`; its function is unknown, so assume the worst
    "boundary": Severity.MEDIUM,
    "reasoning": Severity.MEDIUM,
    "fim": Severity.MEDIUM,
    "media": Severity.MEDIUM,
    "reserved": Severity.MEDIUM,
    "unknown": Severity.MEDIUM,  # a heuristic match
    "text-marker": Severity.LOW,
}

NUMBER_PLACEHOLDER = "{N}"
# The value in `Model.reasons` for a token that the model may not have.
ASSUMED_REASON = "default token, since the model's vocabulary was not read"


class Token(NamedTuple):
    """A control token that a guard searches for, as `Guard.tokens` lists them.

    `text` is its spelling, in which `{N}` stands for digits if it is `numbered`. `kind` is its
    function, such as "turn" or "reasoning", and `families` are the model families that use it.
    Unless it is a `default` token, it also occurs in ordinary text, and matches only if its family
    is selected.
    """

    text: str
    kind: str
    families: tuple[str, ...]  # the primary family first
    default: bool = True
    numbered: bool = False

    @property
    def family(self) -> str:
        """The primary family, which findings report."""
        return self.families[0]

    @property
    def severity(self) -> Severity:
        """The severity of its `kind`."""
        return SEVERITY_BY_KIND[self.kind]


class Model(NamedTuple):
    """One model's control tokens and text preprocessing, as `Guard.model` returns them.

    Attributes:
        tokens: The tokens to search for.
        reasons: For each spelling, why it counts as a control token.
        folds_case: Whether the tokenizer lower-cases text before it matches tokens.
        strips_accents: Whether the tokenizer removes accents before it matches tokens.
        prints_keys_as_tags: Whether the template prints a tool argument's key as `<key>`.
        stripped_directives: The strings that the template deletes from content.
    """

    tokens: tuple[Token, ...]
    reasons: Mapping[str, str]
    folds_case: bool = False
    strips_accents: bool = False
    prints_keys_as_tags: bool = False
    stripped_directives: tuple[str, ...] = ()

    @property
    def own_tokens(self) -> list[Token]:
        """The `tokens` that the model is known to have, without the assumed defaults."""
        return [token for token in self.tokens if self.reasons.get(token.text) != ASSUMED_REASON]

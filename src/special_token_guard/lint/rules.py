"""The names and descriptions of the rules, and the record of one violation."""

from typing import Any, Literal, NamedTuple

from ..core.results import Match
from ..core.tokens.types import Severity, Token

type Path = tuple[Any, ...]
type Rule = Literal[
    "stray-token", "duplicate-bos", "missing-eos", "turn-order", "unbalanced-markup", "media-count"
]

RULE_DESCRIPTIONS: dict[Rule, str] = {
    "stray-token": "A control token is in a position where the turn structure has none",
    "duplicate-bos": "The BOS token is doubled, or the model's tokenizer would add it again",
    "missing-eos": "A turn has no end token",
    "turn-order": "A system turn comes after the first turn",
    "unbalanced-markup": "A reasoning block or a tool call is not closed, or was never opened",
    "media-count": "The placeholder count differs from the number of images, videos or audio clips",
}
# `stray-token` has the severity of its token.
SEVERITY_BY_RULE: dict[Rule, Severity] = {
    "turn-order": Severity.HIGH,
    "duplicate-bos": Severity.MEDIUM,
    "missing-eos": Severity.MEDIUM,
    "unbalanced-markup": Severity.MEDIUM,
    "media-count": Severity.MEDIUM,
}


class Violation(NamedTuple):
    """A violation of `rule` at `match`. `message` says what was expected."""

    rule: Rule
    match: Match
    message: str


class Location(NamedTuple):
    """The string at `path` in a row, or with `is_key` the last key of `path`."""

    path: Path
    role: str | None = None  # of its message, as the data spells it
    is_key: bool = False


def build_text_match(text: str, kind: str, spelling: str | None = None) -> Match:
    """Return a match of all of `text`, which is no token: a role, a part's type or a key."""
    return Match(0, len(text), Token(text, kind, ("lint",)), spelling or text)

"""Parse the token table, and select tokens from it."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from ..errors import OptionError
from .table import TABLE
from .types import NUMBER_PLACEHOLDER, Token


@cache
def _parse_table() -> tuple[dict[str, Token], dict[str, str]]:
    """Return the tokens by spelling, and the sources by family name."""
    labels: dict[str, str] = {}
    families_by_token: dict[str, list[str]] = {}
    sources: dict[str, str] = {}
    family = ""
    for label, *values in filter(None, map(str.split, TABLE.splitlines())):
        if label == "family":
            (family,) = values
        elif label == "source":
            sources[family] = " ".join(values)
        elif label == "shares":
            for value in values:
                families_by_token.setdefault(value, []).append(family)
        else:
            for value in values:
                labels[value] = label
                families_by_token.setdefault(value, []).insert(0, family)
    tokens = {}
    for value, families in families_by_token.items():
        text, label = value.replace("␣", " "), labels[value]
        kind = label.rstrip("?")
        fields = text, kind, tuple(families), kind == label, NUMBER_PLACEHOLDER in text
        tokens[text] = tuple.__new__(Token, fields)  # twice as fast as the constructor
    return tokens, sources


def list_tokens() -> tuple[Token, ...]:
    return tuple(_parse_table()[0].values())


def get_family_sources() -> Mapping[str, str]:
    """Return each family's source, by family name."""
    return _parse_table()[1]


def find_token(spelling: str) -> Token | None:
    """Return the token with this `spelling`, or the numbered rule that covers it."""
    tokens = _parse_table()[0]
    return tokens.get(spelling) or tokens.get(get_numbered_rule(spelling))


def get_numbered_rule(spelling: str) -> str:
    """Return the rule that would cover `spelling`: `<spare{N}>` for `<spare12>`."""
    return re.sub(r"[0-9]+(?=[^0-9]*\Z)", NUMBER_PLACEHOLDER, spelling)


def select_families(names: Collection[str]) -> list[Token]:
    """Return the tokens of the families in `names`, with one of those as each one's `family`."""
    _validate_family_names(names)
    return [
        token._replace(families=tuple(sorted(token.families, key=lambda name: name not in names)))
        for token in list_tokens()
        if any(name in names for name in token.families)
    ]


def build_custom_tokens(spellings: Iterable[str]) -> list[Token]:
    """Return a literal token for each of `spellings`, with the table's metadata if it has any."""
    unknown = Token("", "custom", ("custom",))
    return [
        (find_token(spelling) or unknown)._replace(text=spelling, numbered=False)
        for spelling in spellings
    ]


def _validate_family_names(names: Collection[str]) -> None:
    unknown = [name for name in names if name not in get_family_sources()]
    if names and not unknown:
        return
    problem = "families is empty."
    if unknown:
        from difflib import get_close_matches  # slow to import, and only needed here

        query = {"cohere": "command-r"}.get(unknown[0], unknown[0].lower())
        problem = f"unknown family {unknown[0][:80]!a}."
        for nearest in get_close_matches(query[:80], get_family_sources(), 1):
            problem += f" Did you mean {nearest!r}?"
    raise OptionError(f"{problem} Valid families: {', '.join(sorted(get_family_sources()))}")

"""Select the markup tags among matches, and pair them by name.

Families spell their tags in many ways, so nothing here knows a spelling. A tag's *name* is what is
left without punctuation and words such as "begin" and "end", and an opener and a closer of one name
make a block.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ...core.results import Match

MARKUP_KINDS = frozenset({"reasoning", "tool-call"})
_TAUGHT_KINDS = MARKUP_KINDS | {"tool-result"}

_CLOSER = re.compile(
    r"\A\W{1,2}/|\A<[^|｜].*\|>\Z|(?<![a-z])(?:endof|(?:end|suffix|eo[admst])(?![a-z]))", re.I
)
_NON_NAME_PARTS = re.compile(r"(?<![a-z])(?:begin|start|end|prefix|suffix|of)(?![a-z])|[\W_]", re.I)


def is_exact_match(text: str, match: Match) -> bool:
    """Whether `match` is a complete, unobfuscated token, as a model or a template writes it."""
    return not match.partial_cause and text[match.start : match.end] == match.spelling


def list_tags(
    text: str, matches: Iterable[Match], kinds: frozenset[str] = MARKUP_KINDS
) -> list[Match]:
    """Return the exact `matches` of `kinds`."""
    return [match for match in matches if match.token.kind in kinds and is_exact_match(text, match)]


def find_taught_tags(text: str, matches: Iterable[Match]) -> list[Match]:
    """Return the `matches` with which a prompt teaches markup, by mentioning it."""
    return list_tags(text, matches, _TAUGHT_KINDS)


def get_tag_name(spelling: str) -> str:
    """Return the name that an opening tag shares with its closing tag."""
    return parse_tag(spelling)[0]


@lru_cache(maxsize=1024)
def parse_tag(spelling: str) -> tuple[str, bool]:
    """Return the name of the tag `spelling`, and whether it closes a block."""
    return _NON_NAME_PARTS.sub("", spelling), bool(_CLOSER.search(spelling))


def list_leftmost(matches: Iterable[Match]) -> list[Match]:
    """Return the `matches` that do not start inside an earlier one of the result."""
    leftmost: list[Match] = []
    for match in matches:
        if not leftmost or match.start >= leftmost[-1].end:
            leftmost.append(match)
    return leftmost


def group_overlapping(matches: Iterable[Match]) -> Iterator[list[Match]]:
    """Yield runs of overlapping `matches`, each of which is preserved or cleaned as a whole."""
    cluster: list[Match] = []
    cluster_end = 0
    for match in matches:
        if cluster and match.start >= cluster_end:
            yield cluster
            cluster = []
        cluster.append(match)
        cluster_end = max(cluster_end, match.end)
    if cluster:
        yield cluster

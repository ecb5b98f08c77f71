"""Decode escapes that are not in a request's table. `<a>` stands for a token.

**Derived escapes.** A model that edits `&lt;|v1|&gt;` writes `&lt;|v2|&gt;`. That is decoded if the
request escaped a related token, and the user's own text did not have that spelling.

**Stateless escapes.** If the server stores the conversation, a response can copy escapes from a
request that this process never saw. So there a spelling has one meaning in every request:

    upstream gets           for
    &lt;|a|&gt;             a token with pipes
    &lt;a&gt;               a markup tag that system or user text taught
    &#0060;a&#0062;         any other token, and any other markup tag
    &#0038;lt;|a|&gt;       the user's own text that has one of these spellings

These are spellings of the `reversible` format. The last row makes decoding unambiguous for copied
text. Ordinary HTML that a model writes by itself, such as `&lt;s&gt;`, is none of them.
"""

import re
from collections.abc import Iterable

from ...chat import markup
from ...core.entities import find_partial_entity, unescape
from ...core.matching.matcher import Matcher
from ...core.results import Match
from ...core.tokens.registry import find_token

EXACT_PREFIX = "&#00"

# The shape of one escape. A *lookalike* is text of the user's own that has this shape.
LOOKALIKE = re.compile(r"&(?:(?:lt|#91);[^&\s\\]{1,126}&(?:gt|#93)|#00[0-9]{1,7});")
EXACT_PAIR = re.compile(r"&#00(?:60|91);[^&\s\\]{1,126}&#00(?:62|93);")
# The escape of a trailing `<` or `<s` is also a prefix of the model's own escaped `<script`, so it
# is restored only if no letter or digit follows.
SHORT_PREFIX = re.compile(r"[<\[][^>\]]?")
_PARTIAL_EXACT_PAIR = re.compile(r"&#00(?:60|91);[^&\s\\]{0,126}(?:&[#0-9]{0,5})?")
_PIPED = re.compile(r"[<\[](?:[|｜].*|.*[|｜])[>\]]")
_UNESCAPED_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def may_start_escape(text: str) -> bool:
    """Whether `text` is a proper prefix of a derived or a stateless escape."""
    return find_partial_entity(text) == 0 or bool(_PARTIAL_EXACT_PAIR.fullmatch(text))


def decode_stateless(escape: str, matcher: Matcher) -> str:
    """Return the text that `escape` stands for, or "" if it is not one stateless escape."""
    if not LOOKALIKE.fullmatch(escape) or (text := unescape(escape)) == escape:
        return ""
    if escape.startswith(EXACT_PREFIX):
        return "" if _UNESCAPED_CHARACTER.match(text) else text
    return text if _PIPED.fullmatch(text) or is_markup_tag(text, matcher) else ""


def decode_derived(escape: str, matcher: Matcher, families: frozenset[str]) -> str:
    """Return the token that `escape` spells, or "" if it cannot derive from the request's.

    `families` is from `list_piped_families`.
    """
    if EXACT_PAIR.fullmatch(escape):
        return text if _match_whole(text := unescape(escape), matcher) else ""
    if not (
        families and LOOKALIKE.fullmatch(escape) and _PIPED.fullmatch(text := unescape(escape))
    ):
        return ""
    return text if _get_family(text) in {"", *families} else ""


def list_piped_families(originals: Iterable[str]) -> frozenset[str]:
    """Return the family of each of `originals` that has pipes. An unknown token's is ""."""
    return frozenset(map(_get_family, filter(_PIPED.fullmatch, originals)))


def is_markup_tag(text: str, matcher: Matcher) -> bool:
    return bool(markup.list_tags(text, _match_whole(text, matcher)))


def _match_whole(text: str, matcher: Matcher) -> list[Match]:
    return [match for match in matcher.match_prefix(text)[0] if match.end == len(text)]


def _get_family(spelling: str) -> str:
    token = find_token(spelling)
    return token.families[0] if token else ""

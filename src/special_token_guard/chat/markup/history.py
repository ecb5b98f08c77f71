"""Find the tags of a replayed turn that may be copies of text that was escaped before it.

A model copies escapes, and the response has them restored. When the client sends that turn back, a
restored tag looks like the model's own. So it is escaped wherever it could have been restored:

    the tag was escaped in     it is restored, and escaped again
    system or user text        anywhere: it is *taught*, and the application parses it
    any other text             where the turn quotes it (see `quotations.py`)

Clients also drop old messages, and with them the evidence that a tag is a copy. So a tag is never
preserved where models do not write their own: in a closed element or string. If responses are
restored, that extends to an unclosed data element, and to a tag that is misplaced in a block.

No rule can cover the remaining positions, such as the top level. There, a restored copy whose
source was dropped and the model's own tag give byte-identical requests.
"""

from collections.abc import Collection, Iterable, Sequence

from ...core.results import Match
from .. import rules
from ..paths import StringLocation
from .quotations import find_quotations, list_outermost_tags, may_embed_tags, may_enclose_tags
from .tags import MARKUP_KINDS, find_taught_tags, get_tag_name


class TagHistory:
    """Maps the name of each tag that a request escapes to the number of the first such message."""

    def __init__(self, is_restored: bool, is_exhaustive: bool) -> None:
        self._is_restored = is_restored
        self._is_exhaustive = is_exhaustive  # the reference mode; see `cleaner.py`
        self._escaped: dict[str, int] = {}
        self._taught: dict[str, int] = {}

    @property
    def taught_tags(self) -> frozenset[str]:
        return frozenset(self._taught)

    def record_escaped(self, location: StringLocation, matches: Sequence[Match]) -> None:
        number = location.node.message_number
        spellings = {match.spelling for match in matches if match.token.kind in MARKUP_KINDS}
        if spellings:
            _record_names(self._escaped, spellings, number)
        taught = find_taught_tags(location.text, matches)
        if taught and not location.is_key and rules.can_teach_markup(location.context):
            _record_names(self._taught, {tag.spelling for tag in taught}, number)

    def exclude_copies(
        self, location: StringLocation, text: str, matches: Sequence[Match], tags: Collection[Match]
    ) -> list[Match]:
        """Return the structural `tags`, among the `matches` of `text`, that cannot be copies."""
        number = location.node.message_number
        if self._taught:
            tags = [tag for tag in tags if not _is_recorded_before(self._taught, tag, number)]
        escaped = {
            tag.start
            for tag in (tags if self._escaped else ())
            if _is_recorded_before(self._escaped, tag, number)
        }
        outermost = list_outermost_tags(text, matches) if tags else []
        if not (
            escaped
            or self._is_exhaustive
            or may_enclose_tags(text, outermost)
            or (self._is_restored and may_embed_tags(text, outermost))
        ):
            return list(tags)
        quoted, enclosed, embedded = find_quotations(text, outermost)
        is_fragment = "parts" in location.path  # Gemini's SDK replays each chunk as a message
        copies = enclosed | (escaped if is_fragment else escaped & quoted)
        if self._is_restored:
            copies |= embedded
        return [tag for tag in tags if tag.start not in copies]


def _is_recorded_before(first_numbers: dict[str, int], tag: Match, number: int) -> bool:
    return first_numbers.get(get_tag_name(tag.spelling), number) < number


def _record_names(first_numbers: dict[str, int], spellings: Iterable[str], number: int) -> None:
    for name in map(get_tag_name, spellings):
        first_numbers[name] = min(number, first_numbers.get(name, number))

"""*Markup* is the tokens that a model writes inside its own turn: reasoning and tool-call tags.

`tags.py` names a tag, `structure.py` finds those that are the structure of a complete turn, and
`quotations.py` those that the turn only quotes, as it streams. `history.py` combines the two for a
replayed turn, and `channels.py` reads gpt-oss's frames.
"""

from .structure import find_structural_tags
from .tags import MARKUP_KINDS, find_taught_tags, get_tag_name, group_overlapping, list_tags

__all__ = [
    "MARKUP_KINDS",
    "find_structural_tags",
    "find_taught_tags",
    "get_tag_name",
    "group_overlapping",
    "list_tags",
]

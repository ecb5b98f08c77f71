"""How templates print each field: between which brackets, in which order, and whether at all.

`brackets.py` and `boundaries.py` use these rules to find tokens that no one string contains. Where
a rule takes `text`, that is the string at `location`, or a segment of it between preserved markup.
"""

import re

from ...core.tokens.types import Token
from ..paths import StringLocation
from .context import FieldKind
from .fields import PLAIN_WORD_PATTERN, PROMPT_ROLES, TEXT_PARTS, canonicalize_role

BRACKETED_KINDS = {"name", "role"}  # any key may be printed between brackets too
TAG_BRACKETS = (("<", ">"), ("</", ">"))
NAME_BRACKETS = (*TAG_BRACKETS, ("[", "]"))
ROLE_BRACKETS = (("<|", "|>"), ("[|", "|]"))
_NAME_CLOSERS = (">", "]")
ROLE_CLOSERS = (*_NAME_CLOSERS, *(closer for _, closer in ROLE_BRACKETS))

# The APIs' own keys, which are not printed as tags although some tokens share their names.
_API_KEYS = {"function", "function_call", "name", "tool_calls", "tools"}
_KEY_TAG_FAMILY = "minimax"  # its template prints an argument's key as a tag

_TEXT_PARTS = tuple(TEXT_PARTS)  # a part's `type` may be unhashable
# A label is still one after its first letter was escaped, or a second cleaning would differ.
_LABEL = re.compile(rf"(?:&#\d+;)?{PLAIN_WORD_PATTERN.pattern}")


def may_print_as_tag(key: str, field_kind: FieldKind, prints_keys_as_tags: bool) -> bool:
    """Whether a template may print the plain word `key`, in an object of `field_kind`, as a tag.

    `think` and `s` are valid names. So a plain word counts only where it is not a name, as among a
    schema's keywords, or where a template is known to print names as tags.
    """
    is_api_key = key in _API_KEYS and not (prints_keys_as_tags and field_kind != "tool")
    return field_kind in ("tool", "schema", "arguments") and not is_api_key


def can_key_forge(token: Token, field_kind: FieldKind, prints_keys_as_tags: bool) -> bool:
    """Whether a plain key that spells `token` as a tag counts. Few argument names do by default."""
    is_turn_tag = token.default and token.severity == "high" and _KEY_TAG_FAMILY in token.families
    return field_kind != "arguments" or prints_keys_as_tags or is_turn_tag


def get_closers(location: StringLocation) -> tuple[str, ...]:
    """Return the brackets that a template may print right after the string at `location`."""
    if location.context.field_kind == "role":
        return ROLE_CLOSERS
    is_argument = location.context.field_kind == "arguments" and location.slot == "value"
    return () if location.context.is_text or is_argument else _NAME_CLOSERS


def is_message_text(location: StringLocation, text: str) -> bool:
    """Whether `text` is a message's own text, which separates the messages on each side of it.

    Text in another field does not: templates skip unknown fields, and then join those messages.
    """
    if location.context.field_kind != "content" or location.slot != "value" or text.isspace():
        return False
    members = location.node.container
    return location.key == "content" or "from" in members or members.get("type") in _TEXT_PARTS


def is_always_printed(location: StringLocation, text: str) -> bool:
    """Whether the message `text` has a form and a role that every template prints in full."""
    is_whole = location.key == "content" and text is location.text
    return is_whole and location.context.role in ("user", "assistant")


def is_relocated(location: StringLocation) -> bool:
    """Whether templates print the string at `location` out of message order."""
    role = canonicalize_role(location.context.role or "")
    return not location.node.message_number or role in PROMPT_ROLES


def is_label(location: StringLocation, text: str) -> bool:
    """Whether `text` is a one-word key, role, type or id. Servers look those up, so they stay."""
    is_field = location.is_key or (
        location.slot == "value" and location.context.field_kind != "arguments"
    )
    return is_field and not location.context.is_text and bool(_LABEL.fullmatch(text))


def is_in_loop(location: StringLocation) -> bool:
    """Whether templates print the string at `location` in a loop over its container."""
    context = location.context
    in_schema = context.field_kind in ("arguments", "tool", "schema", "properties")
    return location.is_key or (not context.is_text and (location.slot == "item" or in_schema))


def is_likely_link(location: StringLocation) -> bool:
    """Whether `location` is likely to be printed with no separator, unlike an object's values."""
    return location.context.is_text or location.slot != "value"

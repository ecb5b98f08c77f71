"""How a string is treated in its `Context`: its markup, quoting, and parsing as JSON or a role."""

import re
from typing import Literal

from .context import Context
from .fields import ARGUMENT_KEYS, MODEL_ROLES, PROMPT_ROLES, canonicalize_role, normalize_key

_WHITESPACE = re.compile(r"\s")


def get_preserved_markup(
    context: Context, is_request: bool = True
) -> Literal["all", "structure", "none"]:
    """Return how much reasoning and call markup is preserved. `markup.py` defines structure.

    A dataset row's system turn has an author. A request's may contain retrieved documents.
    """
    if context.field_kind != "content" or context.role is None:
        return "none"
    role = canonicalize_role(context.role)
    if role in PROMPT_ROLES and not is_request:
        return "all"
    return "structure" if role in MODEL_ROLES else "none"


def can_teach_markup(context: Context) -> bool:
    """Whether this is system or user text, in which an application asks for an output format."""
    if context.field_kind == "message":  # a string as the Responses API's `input`
        return context.role in (None, "user")
    if context.field_kind == "open":  # a prompt that is not in a message
        return context.role is None and not (context.is_quotable or context.is_data)
    is_instruction = canonicalize_role(context.role or "") in {*PROMPT_ROLES, "user"}
    return context.field_kind == "content" and is_instruction and not context.is_quotable


def is_quoted(context: Context, text: str) -> bool:
    """Whether `quote=True` quotes `text`. It skips ids, types, URLs and base64, all one word."""
    # Servers limit the characters of a name.
    if context.field_kind == "name" and text.isprintable():
        return False
    return context.is_quotable and (context.is_text or bool(_WHITESPACE.search(text)))


def is_arguments(context: Context, key: object) -> bool:
    """Whether the string under `key` is a call's arguments, which servers decode if it is JSON."""
    return context.field_kind == "arguments" and normalize_key(key) in ARGUMENT_KEYS


def may_be_role(context: Context, key: object) -> bool:
    """Whether the string under `key` is a role if its object, which has no body, is a message.

    That is possible if the object is in a list under an unknown key.
    """
    return context.field_kind == "open" and normalize_key(key) == "role"

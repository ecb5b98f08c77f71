"""The members for which a request is refused, since no edit could make them safe."""

import re
from collections.abc import Mapping
from typing import Any

from .context import Context, Layout
from .fields import TEMPLATE_VARIABLES, normalize_key

# A request that brings its own template needs no token to forge a turn.
_TEMPLATE_KEYS = "chat_template|prompt_template|(?:additional|extra)_special_tokens"
_REFUSED = re.compile(f"{_TEMPLATE_KEYS}|template|(?:bos|eos|unk|sep|pad|cls|mask)_token")
_REFUSED_AS_VARIABLE = re.compile(rf"{_TEMPLATE_KEYS}|messages|conversation|\w+_token")
INVALID_ROLE_MESSAGE = "a message's role must be a plain word"


def may_refuse(name: str) -> bool:
    """Whether `find_refusal` could refuse a member called `name` in any context."""
    return name in TEMPLATE_VARIABLES or bool(_REFUSED.fullmatch(name))


def find_refusal(
    context: Context, layout: Layout, name: str, value: object
) -> tuple[str, Any] | None:
    """Return the reason to refuse the member `name`, and the offending key in `value`, if any."""
    if context.is_data or not may_refuse(name):
        return None
    if name in TEMPLATE_VARIABLES:
        for key, item in value.items() if isinstance(value, Mapping) else ():
            if not isinstance(item, bool) and _REFUSED_AS_VARIABLE.fullmatch(normalize_key(key)):
                return (
                    "template variables may not supply a template, special token or messages",
                    key,
                )
        return None
    # `template` is a common key, which has Ollama's meaning only as a request's own field.
    is_ordinary_key = (
        name == "template" and context.field_kind != "request" and not layout.has_messages
    )
    if value and not is_ordinary_key:
        return "a request may not supply a template or special token", None
    return None

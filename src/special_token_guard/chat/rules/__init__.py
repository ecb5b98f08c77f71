"""What each field of a request or a dataset row means. Every rule about fields is in this package.

`fields.py` lists the known keys and roles, `context.py` classifies values, and `cache.py` stores
its results. `treatment.py` and `refusals.py` say what follows from a context, `printing.py` how
templates print a value, and `selector.py` applies the caller's options.

Theory of operation
-------------------

A template can print any string, so any string is cleaned unless a rule here says otherwise. What
the rules need to know about a string is its `Context`, which depends only on the path to it. So the
traversal starts with `get_root_context`, and calls `enter_list` or `enter_object` for each
container on the path and `enter_member` for each key:

                                          field kind role
    {                                     request
      "stop": ["<|im_end|>"],             exempt                a sampling setting: not cleaned
      "messages": [                       message
        {"role": "assistant",             role       assistant  must be a plain word
         "content": "<think>a</think>",   content    assistant  may keep its markup
         "tool_calls": [{"function": {    other      assistant
           "name": "look",                name       assistant  may be printed between brackets
           "arguments": "{...}"}}]}]}     arguments  assistant  each string in the JSON is cleaned

These functions are pure, and are called only on the paths to candidates (see `cleaner.py`).
"""

from .context import (
    Context,
    FieldKind,
    Layout,
    enter_list,
    enter_member,
    enter_object,
    get_layout,
    get_root_context,
    is_chat,
    is_message,
)
from .fields import (
    ARGUMENT_KEYS,
    KNOWN_ROLES,
    MAX_DEPTH,
    MAX_PATH_CHARACTERS,
    MAX_REPEATED_VALUES,
    NAME_KEYS,
    PLAIN_WORD_PATTERN,
    REASONING_TYPES,
    ROLE_KEYS,
    STANDARD_ROLES,
    canonicalize_role,
    is_document,
    is_history,
    is_signed,
    normalize_key,
)
from .refusals import INVALID_ROLE_MESSAGE, find_refusal, may_refuse
from .treatment import can_teach_markup, get_preserved_markup, is_arguments, is_quoted, may_be_role

__all__ = [
    "ARGUMENT_KEYS",
    "INVALID_ROLE_MESSAGE",
    "KNOWN_ROLES",
    "MAX_DEPTH",
    "MAX_PATH_CHARACTERS",
    "MAX_REPEATED_VALUES",
    "NAME_KEYS",
    "PLAIN_WORD_PATTERN",
    "REASONING_TYPES",
    "ROLE_KEYS",
    "STANDARD_ROLES",
    "Context",
    "FieldKind",
    "Layout",
    "can_teach_markup",
    "canonicalize_role",
    "enter_list",
    "enter_member",
    "enter_object",
    "find_refusal",
    "get_layout",
    "get_preserved_markup",
    "get_root_context",
    "is_arguments",
    "is_chat",
    "is_document",
    "is_history",
    "is_message",
    "is_quoted",
    "is_signed",
    "may_be_role",
    "may_refuse",
    "normalize_key",
]

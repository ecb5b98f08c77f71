"""Derive the `Context` of each value from the path to it. `__init__.py` has an example."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from .fields import (
    ARGUMENT_KEYS,
    BINARY_KEYS,
    BODY_KEYS,
    CONTENT_KEYS,
    DATA_KEYS,
    DOCUMENT_PARTS,
    GRAMMAR_KEYS,
    MESSAGE_LISTS,
    NAME_KEYS,
    RESULT_KEYS,
    RESULT_PARTS,
    RESULT_ROLES,
    ROLE_KEYS,
    SAMPLING_KEYS,
    SCHEMA_NAMES,
    SCHEMA_VALUES,
    SETTINGS_KEYS,
    SYSTEM_PROMPTS,
    TEMPLATE_VARIABLES,
    TEXT_KEYS,
    TEXT_PARTS,
    TOOL_LISTS,
    canonicalize_role,
    is_signed,
    normalize_key,
)

type FieldKind = Literal[
    "request",  # a request's own fields
    "exempt",  # never printed, and never cleaned
    "grammar",  # a `response_format` that is a grammar
    "variables",  # template variables in the request
    "open",  # may hold messages
    "message",  # a message, or a list of them
    "role",
    "content",  # a turn's own text, or its parts
    "result",  # a tool result that is not a message of its own
    "name",
    "arguments",  # of a call
    "tool",  # a tool's definition
    "schema",  # of its parameters
    "properties",  # schemas, by the caller's names
    "binary",  # may hold bytes or objects
    "other",
]


class Context(NamedTuple):
    """What the rules know about a value from the path to it."""

    field_kind: FieldKind
    role: str | None = None  # the author's role, as the data spells it
    is_text: bool = True  # running text
    is_data: bool = False
    is_quotable: bool = False
    is_signed: bool = False  # in reasoning that a provider has signed
    is_call_arguments: bool = False  # a call's own `arguments`, whose JSON text servers decode
    # The dotted path so far with a dot after it, or None once it has left every `Selector` name.
    path: str | None = ""
    names: tuple[str, ...] = ()  # the `Selector` names that are this path or lie above it


class Layout(NamedTuple):
    """The properties of an object that determine the field kinds of its members."""

    is_message: bool  # it has a role and a body
    role_keys: tuple[str, ...]
    roles: tuple[str, ...]
    types: tuple[str, ...]
    has_messages: bool
    is_cited: bool  # the response may give offsets into its text
    is_signed: bool


_OPEN_ROOT, _MESSAGES_ROOT, _REQUEST_ROOT = Context("open"), Context("message"), Context("request")


def get_root_context(value: object, is_request: bool) -> Context:
    if not is_request:
        return _OPEN_ROOT
    return _MESSAGES_ROOT if isinstance(value, (list, tuple)) else _REQUEST_ROOT


def enter_list(context: Context, items: Iterable[object]) -> Context:
    """Return the context of each of `items`, given the `context` of their list."""
    if context.field_kind == "open" and any(map(is_message, items)):
        return Context("message", *context[1:])
    return context


def get_layout(members: Mapping[Any, Any]) -> Layout:
    has_body = has_value = False
    role_members: list[tuple[str, object]] = []
    types = []
    for key, value in members.items():
        name = normalize_key(key)
        if name in BODY_KEYS:
            has_body = True
            has_value |= name == "value"
        elif name in ROLE_KEYS and isinstance(value, (str, list)):
            role_members.append((name, value))
        elif name == "type" and isinstance(value, str):
            types.append(value)
    # `from` names a role only in ShareGPT's messages, whose body is `value`.
    role_keys = ("role", "from") if has_value else ("role",)
    has_role, roles = False, []
    for name, value in role_members:
        if name in role_keys:
            has_role = True
            if isinstance(value, str):
                roles.append(value)
    has_messages = isinstance(members.get("messages"), list)
    citations = members.get("citations")
    is_cited = isinstance(citations, dict) and bool(citations.get("enabled"))
    signed = "signature" in members and is_signed(members)
    fields = (
        has_body and has_role,
        role_keys,
        tuple(roles),
        tuple(types),
        has_messages,
        is_cited,
        signed,
    )
    return tuple.__new__(Layout, fields)  # in half the time of its constructor


def enter_object(context: Context, layout: Layout, is_request: bool, is_item: bool) -> Context:
    """Return the context of an object's keys, which its own `role` or `type` may change."""
    field_kind, role = context.field_kind, context.role
    # Servers read a list in a tool's result as parts. A lone object is the tool's own data.
    is_data = role == "tool" and field_kind in ("content", "result", "other") and not is_item
    if field_kind == "open" and not is_request and layout.is_message:
        field_kind = "message"
    implied = [_get_implied_role(type_name) for type_name in layout.types]
    if field_kind == "message" or (field_kind == "content" and "tool" in implied):
        # Keys may repeat in another case, and servers differ on which wins: all must agree.
        roles = layout.roles if field_kind == "message" and layout.roles else implied
        if roles:
            is_agreed = len({canonicalize_role(role or "") for role in roles}) == 1
            role = roles[0] if is_agreed else None
    return context._replace(field_kind=field_kind, role=role, is_data=context.is_data or is_data)


def enter_member(
    context: Context,
    layout: Layout,
    key: object,
    is_top: bool,
    selection: tuple[str | None, tuple[str, ...]],
) -> Context:
    """Return the context of the value under `key`.

    `is_top` says that its object is the row. `selection` is the result of `Selector.select_member`.
    """
    name = normalize_key(key)
    field_kind, role = _get_member_kind(context.field_kind, layout, name), context.role
    if name in SYSTEM_PROMPTS and (
        context.field_kind == "request" or (is_top and name == "system")
    ):
        field_kind, role = "content", "system"
    elif name == "parts" and (context.field_kind, role) == ("content", "system"):  # Gemini
        field_kind = "content"
    elif name == "contents" and context.field_kind == "request":  # Gemini's default role
        role = "user"
    is_result = name in {"message": RESULT_KEYS, "content": RESULT_PARTS}.get(
        context.field_kind, ()
    )
    if is_result:
        field_kind, role = "result", "tool"
    is_data = (
        context.is_data
        or field_kind in ("arguments", "tool")
        or name in DATA_KEYS
        or name == "metadata"
        or (context.field_kind == "request" and name == "state")
    )
    is_text = name in TEXT_KEYS and field_kind != "arguments"
    is_quotable = (
        context.is_quotable or is_result or _is_quotable_member(context, layout, name, is_top)
    )
    in_arguments = context.field_kind == "arguments"
    signed = context.is_signed or (layout.is_signed and not in_arguments)
    is_call_arguments = name == "arguments" and field_kind == "arguments" and not in_arguments
    return Context(
        field_kind, role, is_text, is_data, is_quotable, signed, is_call_arguments, *selection
    )


def _is_quotable_member(context: Context, layout: Layout, name: str, is_top: bool) -> bool:
    if context.field_kind in ("request", "variables"):
        # A request to rerank has `documents` too, and no messages.
        return name == "documents" and (layout.has_messages or not is_top)
    if context.field_kind not in ("message", "content"):
        return False
    if name in CONTENT_KEYS and canonicalize_role(context.role or "") in RESULT_ROLES:
        return True
    in_document = name == "document" or not DOCUMENT_PARTS.isdisjoint(layout.types)
    return context.field_kind == "content" and in_document and not layout.is_cited


def _get_member_kind(field_kind: FieldKind, layout: Layout, name: str) -> FieldKind:
    if field_kind == "arguments":
        return field_kind
    if field_kind == "properties":
        return "schema"
    if field_kind == "grammar":
        is_grammar = layout.types == ("structural_tag",) and name in GRAMMAR_KEYS
        return "exempt" if is_grammar else "other"
    if name in TOOL_LISTS:
        return "tool"
    if name in NAME_KEYS:
        return "name"
    if field_kind == "tool" or field_kind == "schema":
        if name in SCHEMA_NAMES:
            return "properties"
        if name in SCHEMA_VALUES:
            return "other"
        return "schema" if name == "parameters" else field_kind
    if name in BINARY_KEYS:
        return "binary"
    if field_kind == "request":
        if name in SAMPLING_KEYS:
            return "exempt"
        if name in MESSAGE_LISTS:
            return "message"
        if name in SETTINGS_KEYS:
            return field_kind
        if name == "response_format":
            return "grammar"
        if name == "state":  # vLLM's structured decisions take any JSON here
            return "other"
    if field_kind == "request" or field_kind == "open":
        if name in TEMPLATE_VARIABLES:
            return "variables"
        return "other" if name in DATA_KEYS else "open"
    if field_kind == "message":
        if name in layout.role_keys:
            return "role"
        if name in CONTENT_KEYS and "reasoning" not in layout.types:
            return "content"
    # LLaMA-Factory keeps a part's text under `value`.
    if (
        field_kind == "content"
        and name in ("text", "value")
        and TEXT_PARTS.issuperset(layout.types)
    ):
        return field_kind
    return "arguments" if name in ARGUMENT_KEYS else "other"


def is_message(value: object) -> bool:
    """Whether `value` is an object with a role and a body."""
    return isinstance(value, (dict, Mapping)) and get_layout(value).is_message


def is_chat(row: object, containers: Iterable[object]) -> bool:
    """Whether a template would render the dataset `row`, given all its `containers`."""
    has_prompt = isinstance(row, Mapping) and "system" in map(normalize_key, row)
    return has_prompt or any(map(is_message, containers))


def _get_implied_role(type_name: str) -> str | None:
    """Return the role of a Responses item or an Anthropic block, which has only a `type`."""
    if type_name.endswith(("_output", "tool_result")):
        return "tool"
    return "assistant" if type_name == "reasoning" or type_name.endswith("_call") else None

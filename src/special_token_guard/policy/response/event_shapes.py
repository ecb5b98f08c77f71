"""Identify the channels of a stream's events, and build events that flush buffered text."""

from collections.abc import Callable
from typing import Any

from ...core.json_tree import get_type, list_objects
from .restoration import TextKind

StreamEvent = dict[str, Any]
Channel = tuple[Any, ...]
# Builds an event that has the given members in one of its objects, and no other text.
EventBuilder = Callable[[dict[str, Any]], StreamEvent]

_END_TYPES = {
    "message_delta", "message_stop", "response.completed", "response.failed", "response.incomplete",
}  # fmt: skip
_END_KEYS = ("done", "stop", "error", "finish_reason", "generated_text")
_END_SUFFIXES = (".stop", ".completed", "-end")  # in Gemini's Interactions API, and Cohere's


def nest_builder(
    build_event: EventBuilder, key: str, child: dict[str, Any], in_list: bool
) -> EventBuilder:
    """Return an event builder for `child`, which the object of `build_event` has under `key`."""

    def build_child_event(new_members: dict[str, Any]) -> StreamEvent:
        required = {"role": "assistant", "content": ""} if key == "message" else {}  # by Ollama
        members = required | select_members(child, "index", "type") | new_members
        return build_event({key: [members] if in_list else members})

    return build_child_event


def build_gemini_chunk(
    envelope: StreamEvent, index: str | int, is_thought: Any, new_members: dict[str, Any]
) -> StreamEvent:
    content = {"role": "model", "parts": [new_members | ({"thought": True} if is_thought else {})]}
    return envelope | {"candidates": [{"index": index, "content": content}]}


def get_delta_kind(event_type: str) -> TextKind:
    """Classify a Responses API delta by `event_type`, such as `response.output_text.delta`."""
    if "arguments" in event_type:
        return TextKind.ARGUMENTS
    if "output_text" in event_type:
        return TextKind.TURN
    is_other_prose = any(word in event_type for word in ("reasoning", "refusal", "transcript"))
    return TextKind.OTHER_PROSE if is_other_prose else TextKind.DATA


def has_prefix(channel: Channel, ended_prefixes: list[Channel]) -> bool:
    return any(channel[: len(prefix)] == prefix for prefix in ended_prefixes)


def select_members(event: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: event[key] for key in keys if key in event}


def get_ended_prefixes(event: StreamEvent) -> list[Channel]:
    """Return the prefixes of the channels that `event` ends."""
    event_type = get_type(event)
    if "choices" in event:
        return [
            (get_identifier(choice, "index"),)
            for choice in list_objects(event["choices"])
            if choice.get("finish_reason")
        ]
    if "candidates" in event:
        return [
            (get_identifier(candidate, "index") or 0,)
            for candidate in list_objects(event["candidates"])
            if candidate.get("finishReason")
        ]
    if event_type == "content_block_stop":
        return [(get_identifier(event, "index"),)]
    if event_type.endswith(".done"):
        return [(get_identifier(item, "id"),) for item in list_objects(event.get("item"))] or [
            (get_item_id(event),)
        ]
    is_finished = any(map(event.get, _END_KEYS))
    name = event_type or str(event.get("event_type"))
    return [()] if is_finished or name in _END_TYPES or name.endswith(_END_SUFFIXES) else []


def get_item_id(event: StreamEvent) -> str | int | None:
    return get_identifier(event, "item_id" if "item_id" in event else "output_index")


def get_identifier(container: dict[str, Any], key: str) -> str | int | None:
    """Return `container[key]` if it is an index or id that can be part of a channel."""
    identifier = container.get(key)
    return identifier if isinstance(identifier, str | int) else None

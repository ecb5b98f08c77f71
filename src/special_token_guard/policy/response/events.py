"""Edit the decoded events of a streamed response: OpenAI, Anthropic, Gemini, Ollama and others.

Each text that arrives in chunks is a *channel*, with its own `TextStream` that may buffer the start
of an escape. Buffered text is flushed in an inserted event, before the event that ends the channel.
A value that arrives complete is edited as in a complete response.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ...core.json_tree import get_object, get_type, list_objects
from .document import (
    edit_data,
    edit_member,
    edit_unknown,
    get_text_kind,
    shift_annotations,
    shift_grounding,
)
from .event_shapes import (
    Channel,
    EventBuilder,
    StreamEvent,
    build_gemini_chunk,
    get_delta_kind,
    get_ended_prefixes,
    get_identifier,
    get_item_id,
    has_prefix,
    nest_builder,
    select_members,
)
from .restoration import ResponseEditor, TextKind, TextStream
from .text_streams import SglangText, ThinkingStream

# In a delta, the strings under these keys arrive in chunks.
_CHUNKED_KEYS = {
    "arguments", "content", "input", "partial_json", "reasoning", "reasoning_content", "refusal",
    "response", "summary", "text", "thinking", "transcript",
}  # fmt: skip
_OLLAMA_KEYS = {"thinking", "response", "message"}
# In an event of an unknown shape, only these keys show that a text arrives in chunks.
_UNKNOWN_DELTA_KEYS = ("delta", "token")
_UNCHUNKED_KEYS = {"citation", "logprobs"}
_RESPONSES_INDEX_KEYS = ("content_index", "summary_index", "command_index")


class EventEditor:
    """Edits the events of one stream, in place."""

    def __init__(self, editor: ResponseEditor) -> None:
        self._editor = editor
        self._open_channels: dict[Channel, tuple[TextStream, str, EventBuilder]] = {}
        self._turn_chunks: dict[Channel, list[str]] = {}  # unedited text, for annotation offsets
        self._argument_streams: dict[Channel, TextStream] = {}
        self._sglang_texts: dict[Channel, SglangText] = {}
        self._inserted_count = 0
        self._next_sequence_number = 0
        self._ended_prefixes: list[Channel] = []  # prefixes of the channels that end now
        self._has_changed = False

    def feed(self, event: StreamEvent) -> tuple[list[StreamEvent], bool]:
        """Edit `event`. Return the events to insert before it, and whether it changed."""
        self._ended_prefixes, self._has_changed = get_ended_prefixes(event), False
        event_type = get_type(event)
        if "choices" in event:
            self._edit_openai_chunk(event)
        elif event_type.startswith("content_block_"):
            self._edit_anthropic_event(event)
        elif event_type.startswith("response."):
            self._edit_responses_event(event)
        elif "candidates" in event:
            self._edit_gemini_chunk(event)
        elif "done" in event and not _OLLAMA_KEYS.isdisjoint(event):
            envelope = select_members(event, "model", "created_at") | {"done": False}
            self._edit_delta((), event, envelope.__or__, sorted(_OLLAMA_KEYS))
        elif "stop" in event and "content" in event:  # llama-server
            envelope = select_members(event, "index") | {"stop": False}
            self._edit_delta(
                (get_identifier(event, "index"),), event, envelope.__or__, ("content",)
            )
        elif "meta_info" in event and isinstance(event.get("text"), str):
            self._edit_sglang_event(event)
        else:
            self._edit_unknown_event(event)
        inserted = self._close_channels(self._ended_prefixes) if self._ended_prefixes else []
        if isinstance(number := event.get("sequence_number"), int):
            self._set_member(event, "sequence_number", number + self._inserted_count)
            self._next_sequence_number = number + self._inserted_count + 1
        return inserted, self._has_changed

    def finish(self) -> list[StreamEvent]:
        """Return the events that flush every open channel."""
        return self._close_channels([()])

    def _edit_openai_chunk(self, event: StreamEvent) -> None:
        for choice in list_objects(event["choices"]):
            index = get_identifier(choice, "index")

            def build_chunk(new_members: dict[str, Any], index: Any = index) -> StreamEvent:
                choices = [{"index": index, "finish_reason": None} | new_members]
                return select_members(event, "id", "object", "created", "model") | {
                    "choices": choices
                }

            self._edit_delta((index,), choice, build_chunk, ("text", "delta"))
            if "annotations" in (delta := get_object(choice, "delta")):
                self._shift_annotations(delta, "annotations", (index, "delta", "content"))

    def _edit_anthropic_event(self, event: StreamEvent) -> None:
        channel, delta = (get_identifier(event, "index"),), get_object(event, "delta")
        thinking_channel = (*channel, "delta", "thinking")
        if "content_block" in event:
            self._set_member(
                event, "content_block", edit_member(event, "content_block", self._editor)
            )
        elif delta.get("signature") and thinking_channel in self._open_channels:
            if isinstance(stream := self._open_channels[thinking_channel][0], ThinkingStream):
                stream.is_signed = True
                self._ended_prefixes = [thinking_channel]
        elif (
            "thinking" in delta
            and self._editor.preserves_signatures
            and thinking_channel not in self._open_channels
        ):
            stream = ThinkingStream(self._editor.open_stream(TextKind.OTHER_PROSE))
            self._open_channels[thinking_channel] = stream, "thinking", event.__or__
        self._edit_delta(channel, event, event.__or__, ("delta",))

    def _edit_responses_event(self, event: StreamEvent) -> None:
        event_type = get_type(event)
        indexes = (get_identifier(event, key) for key in _RESPONSES_INDEX_KEYS)
        prefix = get_item_id(event), *indexes
        if "annotation" in event:
            self._shift_annotations(event, "annotation", (*prefix, "response.output_text.delta"))
        elif not event_type.endswith(".delta"):
            for key in event:
                self._set_member(event, key, edit_member(event, key, self._editor))
        elif isinstance(event.get("delta"), str) and event_type != "response.audio.delta":
            envelope = event | {"logprobs": []} if "logprobs" in event else event
            self._edit_chunk(
                (*prefix, event_type), event, "delta", get_delta_kind(event_type), envelope.__or__
            )

    def _edit_gemini_chunk(self, event: StreamEvent) -> None:
        for candidate in list_objects(event["candidates"]):
            index = get_identifier(candidate, "index") or 0
            envelope = select_members(event, "modelVersion", "responseId")
            parts = list_objects(get_object(candidate, "content").get("parts"))
            for part in parts:
                build_part = partial(build_gemini_chunk, envelope, index, part.get("thought"))
                self._edit_gemini_part(index, part, build_part, is_last=part is parts[-1])
            if "groundingMetadata" in candidate:
                self._set_member(
                    candidate,
                    "groundingMetadata",
                    edit_member(candidate, "groundingMetadata", self._editor),
                )
                text = "".join(self._turn_chunks.get((index, TextKind.TURN), ()))
                shifted = shift_grounding(candidate, text, self._editor)["groundingMetadata"]
                self._set_member(candidate, "groundingMetadata", shifted)

    def _edit_gemini_part(
        self, index: str | int, part: dict[str, Any], build_event: EventBuilder, is_last: bool
    ) -> None:
        if isinstance(part.get("text"), str):
            kind = get_text_kind(part, "text")
            self._edit_chunk((index, kind), part, "text", kind, build_event, may_end=is_last)
            return
        # Vertex AI can stream a call's arguments, one string value at a time.
        call = get_object(part, "functionCall")
        arguments = call.pop("partialArgs", None)
        for key in part:
            self._set_member(part, key, edit_member(part, key, self._editor))
        if arguments is None:
            return
        get_object(part, "functionCall")["partialArgs"] = arguments
        for argument in list_objects(arguments):
            if isinstance(argument.get("stringValue"), str):
                channel = index, get_identifier(argument, "jsonPath")
                stream = self._argument_streams.pop(channel, None)
                stream = stream or self._editor.open_stream(TextKind.DATA)
                if will_continue := bool(argument.get("willContinue")):
                    self._argument_streams[channel] = stream
                edited = stream.feed(argument["stringValue"], not will_continue)
                self._set_member(argument, "stringValue", edited)

    def _edit_sglang_event(self, event: StreamEvent) -> None:
        channel = (
            get_identifier(event, "index"),
            get_identifier(get_object(event, "meta_info"), "id"),
        )
        if channel not in self._sglang_texts:
            self._sglang_texts[channel] = SglangText(self._editor.open_stream(TextKind.TURN))
        self._set_member(event, "text", self._sglang_texts[channel].edit_event(event))

    def _edit_unknown_event(self, event: StreamEvent) -> None:
        envelope = select_members(event, "type", "event_type", "object", "id", "index")
        delta_keys = [key for key in _UNKNOWN_DELTA_KEYS if key in event]
        complete = {key: value for key, value in event.items() if key not in delta_keys}
        for key, value in edit_unknown(complete, self._editor).items():
            self._set_member(event, key, value)
        channel = get_identifier(event, "type"), get_identifier(event, "index")
        for key in delta_keys:
            if isinstance(event[key], str):
                self._edit_chunk((*channel, key), event, key, TextKind.UNKNOWN, envelope.__or__)
            else:
                self._edit_delta(channel, event, envelope.__or__, (key,))

    def _edit_delta(
        self,
        channel: Channel,
        container: dict[str, Any],
        build_event: EventBuilder,
        keys: Iterable[str] = (),
    ) -> None:
        """Edit the `keys` of `container`, by default all, and the deltas nested in them."""
        for key in keys or container:
            value = container.get(key)
            if value is None or key == "annotations":
                continue
            if isinstance(value, str) and key in _CHUNKED_KEYS:
                self._edit_chunk(
                    (*channel, key), container, key, get_text_kind(container, key), build_event
                )
            elif key in _CHUNKED_KEYS and isinstance(value, dict):  # Ollama's arguments
                self._set_member(container, key, edit_data(value, self._editor))
            elif key in _UNCHUNKED_KEYS or not isinstance(value, dict | list):
                self._set_member(container, key, edit_member(container, key, self._editor))
            else:
                for child in list_objects(value):
                    in_list = child is not value
                    name = (key, get_identifier(child, "index")) if in_list else (key,)
                    self._edit_delta(
                        (*channel, *name), child, nest_builder(build_event, key, child, in_list)
                    )

    def _edit_chunk(
        self,
        channel: Channel,
        container: dict[str, Any],
        key: str,
        kind: TextKind,
        build_event: EventBuilder,
        may_end: bool = True,
    ) -> None:
        """Feed the chunk `container[key]` to the stream of `channel`, and store its output."""
        stream = (
            self._open_channels[channel][0]
            if channel in self._open_channels
            else self._editor.open_stream(kind)
        )
        self._open_channels[channel] = stream, key, build_event
        if kind is TextKind.TURN:
            self._turn_chunks.setdefault(channel, []).append(container[key])
        is_last = may_end and has_prefix(channel, self._ended_prefixes)
        self._set_member(container, key, stream.feed(container[key], is_last))

    def _shift_annotations(self, container: dict[str, Any], key: str, channel: Channel) -> None:
        text = "".join(self._turn_chunks.get(channel, ()))
        restored = edit_data(container[key], self._editor)
        self._set_member(container, key, shift_annotations(restored, text, self._editor))

    def _set_member(self, container: dict[str, Any], key: str, value: Any) -> None:
        self._has_changed |= value != container[key]
        container[key] = value

    def _close_channels(self, ended_prefixes: list[Channel]) -> list[StreamEvent]:
        """Close the channels under `ended_prefixes`, and return events for buffered text."""
        events = []
        for channel in [
            channel for channel in self._open_channels if has_prefix(channel, ended_prefixes)
        ]:
            stream, key, build_event = self._open_channels.pop(channel)
            if buffered := stream.feed("", True):
                events.append(event := build_event({key: buffered}))
                if "sequence_number" in event:
                    event["sequence_number"] = self._next_sequence_number
                    self._next_sequence_number += 1
                    self._inserted_count += 1
        return events

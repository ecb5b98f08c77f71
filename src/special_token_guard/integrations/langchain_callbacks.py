"""Restore a model's output for LangChain's callback handlers, which get it before any middleware.

`stream_mode="messages"`, `stream_events` and an application's own streaming are all such handlers.
During a model call, each is replaced by a proxy that passes it restored copies:

    the model streams    `a &l`   `t;end&gt; b`
    the handler gets     `a `     `<end> b`

The model's own chunks are not modified, so the middleware still restores its message exactly once.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers import LangChainTracer

from ..policy.response.document import edit_object
from ..policy.response.events import EventEditor
from ..policy.response.restoration import ResponseEditor, TextKind, TextStream

# For each type of delta in the event protocol: the key of its text, and the kind of that text.
_DELTA_TEXTS = {
    "text-delta": ("text", TextKind.TURN),
    "reasoning-delta": ("reasoning", TextKind.OTHER_PROSE),
    "tool-call-delta": ("args", TextKind.ARGUMENTS),
}

type MessageEditor = Callable[[AIMessage, ResponseEditor], AIMessage]


class _Call(NamedTuple):
    """A call of the handler's method `name`."""

    name: str
    argument: Any
    keywords: dict[str, Any]


@contextmanager
def restore_callbacks(editor: ResponseEditor | None, edit_message: MessageEditor) -> Iterator[None]:
    """Give the handlers of the current run restored output from each model that the block calls."""
    config = var_child_runnable_config.get() or {}
    manager = config.get("callbacks")
    if editor is None or not isinstance(manager, BaseCallbackManager):
        yield
        return
    proxies: dict[int, Any] = {
        id(handler): _wrap_handler(handler, editor, edit_message)
        for handler in (*manager.handlers, *manager.inheritable_handlers)
    }
    manager = manager.copy()
    for handlers in manager.handlers, manager.inheritable_handlers:
        handlers[:] = [proxies[id(handler)] for handler in handlers]
    token = var_child_runnable_config.set({**config, "callbacks": manager})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def restore_model_callbacks(
    model: Any, editor: ResponseEditor | None, edit_message: MessageEditor
) -> Any:
    """Return `model`, or a copy whose own `callbacks` get restored output."""
    handlers = vars(model).get("callbacks")
    if editor is None or not isinstance(handlers, list):
        return model
    proxies = [_wrap_handler(handler, editor, edit_message) for handler in handlers]
    return model.model_copy(update={"callbacks": proxies})


def _wrap_handler(handler: Any, editor: ResponseEditor, edit_message: MessageEditor) -> Any:
    if isinstance(handler, LangChainTracer):  # A trace shows what the model read and wrote.
        return handler
    return _HandlerProxy(handler, editor, edit_message)


class _HandlerProxy:
    """Stands for `handler`, also in `isinstance`, by which a model decides whether to stream."""

    def __init__(self, handler: Any, editor: ResponseEditor, edit_message: MessageEditor) -> None:
        self._handler = handler
        self._restorer = _OutputRestorer(editor, edit_message)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._handler.__class__  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        """A manager skips a handler that it has, such as one that is bound to the model too."""
        return self._handler is (other._handler if type(other) is _HandlerProxy else other)

    def __hash__(self) -> int:
        return id(self._handler)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._handler, name)
        if name not in ("on_llm_new_token", "on_stream_event", "on_llm_end"):
            return method
        list_calls = getattr(self._restorer, name)

        def call_handler(*arguments: Any, **keywords: Any) -> None:
            for call in list_calls(*arguments, **keywords):
                getattr(self._handler, call.name)(call.argument, **call.keywords)

        async def call_async_handler(*arguments: Any, **keywords: Any) -> None:
            for call in list_calls(*arguments, **keywords):
                result = getattr(self._handler, call.name)(call.argument, **call.keywords)
                if inspect.isawaitable(result):
                    await result

        return call_async_handler if inspect.iscoroutinefunction(method) else call_handler


class _OutputRestorer:
    """Each method takes the arguments of a callback, and returns the calls to make in its place."""

    def __init__(self, editor: ResponseEditor, edit_message: MessageEditor) -> None:
        self._editor, self._edit_message = editor, edit_message
        self._chunk_editors: dict[UUID, _ChunkEditor] = {}
        self._block_streams: dict[tuple[UUID, Any], dict[str, TextStream]] = {}  # by delta type

    def on_llm_new_token(self, token: Any, chunk: Any = None, **keywords: Any) -> list[_Call]:
        run_id = keywords["run_id"]
        if run_id not in self._chunk_editors:
            self._chunk_editors[run_id] = _ChunkEditor(self._editor)
        if not isinstance(getattr(chunk, "message", None), AIMessageChunk):
            chunk = ChatGenerationChunk(message=AIMessageChunk(content=token))
        *flushed, message = self._chunk_editors[run_id].edit_chunk(chunk.message)
        return [
            *(_build_token_call(item, None, keywords) for item in flushed),
            _build_token_call(message, chunk.generation_info, keywords),
        ]

    def on_llm_end(self, response: LLMResult, **keywords: Any) -> list[_Call]:
        chunk_editor = self._chunk_editors.pop(keywords["run_id"], None)
        flushed = chunk_editor.flush_chunks() if chunk_editor else []
        generations = [list(map(self._edit_generation, items)) for items in response.generations]
        return [
            *(_build_token_call(message, None, keywords) for message in flushed),
            _Call("on_llm_end", response.model_copy(update={"generations": generations}), keywords),
        ]

    def on_stream_event(self, event: dict[str, Any], **keywords: Any) -> list[_Call]:
        block_id = keywords["run_id"], event.get("index")
        delta, events = event.get("delta") or {}, []
        if (delta_type := delta.get("type")) in _DELTA_TEXTS:
            key, kind = _DELTA_TEXTS[delta_type]
            streams = self._block_streams.setdefault(block_id, {})
            if delta_type not in streams:
                streams[delta_type] = self._editor.open_stream(kind)
            event = event | {"delta": delta | {key: streams[delta_type].feed(delta[key])}}
        elif event.get("event") == "content-block-finish":
            for delta_type, stream in self._block_streams.pop(block_id, {}).items():
                if text := stream.feed("", True):
                    delta = {"type": delta_type, _DELTA_TEXTS[delta_type][0]: text}
                    events.append(
                        {"event": "content-block-delta", "index": event["index"], "delta": delta}
                    )
            event = edit_object(event, self._editor)
        return [_Call("on_stream_event", item, keywords) for item in (*events, event)]

    def _edit_generation(self, generation: Any) -> Any:
        if not isinstance(generation, ChatGeneration) or not isinstance(
            generation.message, AIMessage
        ):
            return generation
        message = self._edit_message(generation.message, self._editor)
        return generation.model_copy(update={"message": message, "text": str(message.text)})


class _ChunkEditor:
    """Edits the chunks of one message as OpenAI deltas, which have nearly the same structure."""

    def __init__(self, editor: ResponseEditor) -> None:
        self._event_editor = EventEditor(editor)
        self._message_id: str | None = None

    def edit_chunk(self, message: AIMessageChunk) -> list[AIMessageChunk]:
        """Return the chunks with buffered text, if `message` is the last, and then its copy."""
        self._message_id = message.id
        fields = {
            "content": message.content,
            "tool_call_chunks": message.tool_call_chunks,
            "additional_kwargs": message.additional_kwargs,
        }
        delta = _rename_keys(copy.deepcopy(fields), "args", "arguments")
        choice = {"delta": delta, "finish_reason": message.chunk_position == "last"}
        events, has_changed = self._event_editor.feed({"choices": [choice]})
        if has_changed:
            # The constructor parses these two from `tool_call_chunks`.
            parsed_fields: dict[str, Any] = {"tool_calls": [], "invalid_tool_calls": []}
            edited_fields = _rename_keys(delta, "arguments", "args")
            message = type(message)(**dict(message) | parsed_fields | edited_fields)
        return [*map(self._build_chunk, events), message]

    def flush_chunks(self) -> list[AIMessageChunk]:
        return list(map(self._build_chunk, self._event_editor.finish()))

    def _build_chunk(self, event: dict[str, Any]) -> AIMessageChunk:
        fields = _rename_keys(event["choices"][0]["delta"], "arguments", "args")
        return AIMessageChunk(content=fields.pop("content", ""), id=self._message_id, **fields)


def _rename_keys(fields: dict[str, Any], old_key: str, new_key: str) -> dict[str, Any]:
    """Rename the key of the arguments in each `tool_call_chunk` among a message's `fields`."""
    for name in "content", "tool_call_chunks":
        for item in fields[name] if isinstance(fields.get(name), list) else ():
            is_call = isinstance(item, dict) and str(item.get("type")).endswith("tool_call_chunk")
            if is_call and old_key in item:
                item[new_key] = item.pop(old_key)
    return fields


def _build_token_call(
    message: AIMessageChunk, generation_info: dict[str, Any] | None, keywords: dict[str, Any]
) -> _Call:
    chunk = ChatGenerationChunk(message=message, generation_info=generation_info)
    return _Call("on_llm_new_token", message.content, keywords | {"chunk": chunk})

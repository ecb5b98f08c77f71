"""LiteLLM: a guardrail for its proxy.

It uses `async_pre_call_hook`, which sees the whole body. The texts that LiteLLM hands to
`apply_guardrail` leave out roles, reasoning and documents.
"""

import io
from collections.abc import AsyncGenerator
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from fastapi import HTTPException
from litellm.integrations.custom_guardrail import CustomGuardrail
from litellm.types.guardrails import GuardrailEventHooks
from litellm.types.llms.openai import GenericEvent
from pydantic import BaseModel

from ..options import GUARD_OPTIONS, POLICY_OPTIONS
from ..policy.errors import RequestError
from ..policy.policy import Policy
from ..policy.request.escapes import Escapes
from ..policy.response.document import edit_response
from ..policy.response.events import EventEditor
from ..policy.response.framing import ServerSentEventsRewriter
from ..policy.response.restoration import ResponseEditor

# What LiteLLM keeps in the body for itself: credentials, accounting and a copy of the request.
_LITELLM_KEYS = {
    "api_key",
    "extra_headers",
    "failure_callback",
    "headers",
    "litellm_metadata",
    "metadata",
    "provider_specific_header",
    "proxy_server_request",
    "secret_fields",
    "success_callback",
}
# A path for each call type that the route table treats differently from a chat.
_PATH_BY_CALL_TYPE = {
    "aembedding": "/v1/embeddings",
    "aget_responses": "/v1/responses/id",
    "alist_input_items": "/v1/responses/id/input_items",
    "anthropic_messages": "/v1/messages",
    "arerank": "/v1/rerank",
    "aresponses": "/v1/responses",
    "atext_completion": "/completions",
}


class GuardGuardrail(CustomGuardrail):
    """Options come from `litellm_params`. LiteLLM takes `mode` there, so ours is `guard_mode`."""

    def __init__(self, *, guard_mode: str = "reversible", **params: Any) -> None:
        names = [
            option.name for option in (*POLICY_OPTIONS, *GUARD_OPTIONS) if option.name != "mode"
        ]
        options = {name: params.pop(name) for name in ("guard", *names) if name in params}
        self._policy = Policy(mode=guard_mode, **options)
        # Any other choice of hooks would check too late, or leave responses escaped.
        params["event_hook"] = [GuardrailEventHooks.pre_call]
        if self._policy.restores_responses or self._policy.scrubs_responses:
            params["event_hook"].append(GuardrailEventHooks.post_call)
        super().__init__(**params)
        # A call's logging object is the one thing in its body that a client cannot supply.
        self._calls: WeakKeyDictionary[Any, tuple[Escapes, str]] = WeakKeyDictionary()

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        route = _PATH_BY_CALL_TYPE.get(call_type) or _PATH_BY_CALL_TYPE.get(f"a{call_type}", "")
        request = {
            key: value
            for key, value in data.items()
            if key not in _LITELLM_KEYS and not _is_runtime_object(value)
        }
        try:
            result = self._policy.apply_and_log(request, route or call_type)
        except RequestError as error:
            raise HTTPException(error.status, f"special-token-guard: {error}") from error
        if result.changed:
            for key in request.keys() - result.request.keys():
                del data[key]
            data.update(result.request)
        if (logging_object := data.get("litellm_logging_obj")) is not None:
            self._calls[logging_object] = result.escapes, route
        return data

    async def async_post_call_success_hook(
        self, data: dict[str, Any], user_api_key_dict: Any, response: Any
    ) -> Any:
        editor = self._make_editor(data)
        return (
            _copy_with_strings(response, edit_response(_to_json_value(response), editor))
            if editor
            else response
        )

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: Any, request_data: dict[str, Any]
    ) -> AsyncGenerator[Any]:
        editor = self._make_editor(request_data)
        if editor is None:
            async for chunk in response:
                yield chunk
            return
        event_editor, rewriter = EventEditor(editor), ServerSentEventsRewriter(editor)
        last_chunk: Any = None
        async for chunk in response:
            if isinstance(chunk, bytes | str):  # Anthropic's events come already encoded.
                if output := rewriter.feed(
                    chunk.encode() if isinstance(chunk, str) else chunk, False
                ):
                    yield output
            else:
                inserted, changed = event_editor.feed(event := _to_json_value(last_chunk := chunk))
                for inserted_event in inserted:
                    yield _build_chunk(chunk, inserted_event)
                yield _copy_with_strings(chunk, event) if changed else chunk
        for inserted_event in event_editor.finish():
            yield _build_chunk(last_chunk, inserted_event)
        if flushed := rewriter.feed(b"", True):
            yield flushed

    def _make_editor(self, data: dict[str, Any]) -> ResponseEditor | None:
        logging_object = data.get("litellm_logging_obj")
        call = None if logging_object is None else self._calls.get(logging_object)
        return self._policy.make_response_editor(*(call or (Escapes(), "")))


def _is_runtime_object(value: Any) -> bool:
    """Whether `value` is a LiteLLM object or an upload, which a JSON body cannot contain."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, io.IOBase | bytes) for item in value)
    return not isinstance(value, dict | str | int | float | None)


def _to_json_value(response: Any) -> Any:
    return (
        response.model_dump(mode="json") if isinstance(response, BaseModel) else deepcopy(response)
    )


def _copy_with_strings(original: Any, json_value: Any) -> Any:
    """Copy `original` with the strings of `json_value`, since LiteLLM needs its own types."""
    if isinstance(original, BaseModel) and isinstance(json_value, dict):
        update = {
            name: _copy_with_strings(value, json_value[name])
            for name, value in original
            if name in json_value
        }
        return original.model_copy(update=update)
    if isinstance(original, list) and isinstance(json_value, list):
        return list(map(_copy_with_strings, original, json_value, strict=True))
    return original if original == json_value else json_value


def _build_chunk(adjacent_chunk: Any, event: dict[str, Any]) -> Any:
    """Convert an inserted `event` to a type that LiteLLM can send next to `adjacent_chunk`."""
    if not isinstance(adjacent_chunk, BaseModel):
        return event
    return type(adjacent_chunk)(**event) if "choices" in event else GenericEvent(**event)

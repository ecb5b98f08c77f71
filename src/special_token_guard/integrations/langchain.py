"""LangChain: a document transformer, and middleware for `create_agent`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.documents import BaseDocumentTransformer, Document
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from ..core.json_tree import map_strings
from ..policy.policy import Policy
from ..policy.request.escapes import Escapes
from ..policy.response.document import edit_object
from ..policy.response.restoration import ResponseEditor, TextKind
from .documents import DocumentCleaner
from .langchain_callbacks import restore_callbacks, restore_model_callbacks

_ROLES = {"human": "user", "ai": "assistant"}
# A message's other fields (artifact, usage, response metadata) are never sent to a model.
_SENT_FIELDS = (
    "content",
    "name",
    "tool_call_id",
    "tool_calls",
    "invalid_tool_calls",
    "additional_kwargs",
)


class GuardTransformer(BaseDocumentTransformer):
    """Cleans the text and metadata of documents, in copies."""

    def __init__(self, **options: Any) -> None:
        self._cleaner = DocumentCleaner(**options)

    def transform_documents(self, documents: Sequence[Document], **kwargs: Any) -> list[Document]:
        cleaned = []
        for document in documents:
            text, metadata = self._cleaner.clean_document(document.page_content, document.metadata)
            cleaned.append(document.model_copy(update={"page_content": text, "metadata": metadata}))
        return cleaned


class GuardAgentMiddleware(AgentMiddleware):
    """Cleans each model call, and restores its response. State and streams have the original text.

    List it last, so that it also sees what other middleware adds.
    """

    def __init__(self, **options: Any) -> None:
        self._policy = Policy(**options)

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        cleaned, escapes = self._clean_request(request)
        with restore_callbacks(self._make_stream_editor(request, escapes), _edit_message):
            return self._edit_response(handler(cleaned), escapes)

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        cleaned, escapes = self._clean_request(request)
        with restore_callbacks(self._make_stream_editor(request, escapes), _edit_message):
            return self._edit_response(await handler(cleaned), escapes)

    def _make_stream_editor(self, request: ModelRequest, escapes: Escapes) -> ResponseEditor | None:
        strategy = request.response_format
        is_json = strategy is not None and not isinstance(strategy, ToolStrategy)
        return self._policy.make_response_editor(escapes._replace(expects_json=is_json))

    def _clean_request(self, request: ModelRequest) -> tuple[ModelRequest, Escapes]:
        system = [request.system_message] if request.system_message else []
        history = [*system, *request.messages]
        turns = [_to_turn(message) | {"number": index} for index, message in enumerate(history)]
        tools = [
            tool if isinstance(tool, dict) else convert_to_openai_tool(tool)
            for tool in request.tools
        ]
        schemas = _list_output_schemas(request.response_format)
        body = {"messages": turns, "tools": tools, "functions": schemas}
        result = self._policy.apply_and_log(body, "agent")
        editor = self._make_stream_editor(request, result.escapes)
        request = request.override(
            model=restore_model_callbacks(request.model, editor, _edit_message)
        )
        if not result.changed:
            return request, result.escapes
        new_turns, new_tools, new_schemas = map(result.request.get, body)
        # A turn that had only signed reasoning may be removed, so each carries its index.
        messages = [
            _update_message(history[new["number"]], turns[new["number"]], new) for new in new_turns
        ]
        return request.override(
            model=_override_schemas(request.model, schemas, new_schemas),
            system_message=cast(SystemMessage, messages.pop(0)) if system else None,
            messages=cast(list[AnyMessage], messages),
            # A tool that had tokens is replaced by its cleaned schema; calls still find it by name.
            tools=[
                tool if new == old else new
                for tool, old, new in zip(request.tools, tools, new_tools, strict=True)
            ],
        ), result.escapes

    def _edit_response(self, response: ModelResponse, escapes: Escapes) -> ModelResponse:
        structured = response.structured_response
        # With no tool call to carry it, a structured response was the message's text.
        is_json = structured is not None and len(response.result) == 1
        editor = self._policy.make_response_editor(escapes._replace(expects_json=is_json))
        if editor is None:
            return response
        return replace(
            response,
            result=[
                _edit_message(m, editor) if isinstance(m, AIMessage) else m for m in response.result
            ],
            structured_response=_restore_data(structured, editor),
        )


def _list_output_schemas(strategy: Any) -> list[dict[str, Any]]:
    """List the structured output schemas of `strategy`, in each form that a model may get."""
    if strategy is None:
        return []
    if isinstance(strategy, ToolStrategy):
        specs = strategy.schema_specs
    elif isinstance(strategy, ProviderStrategy):
        specs = [strategy.schema_spec]
    else:
        schema = strategy.schema if isinstance(strategy, AutoStrategy) else strategy
        specs = ToolStrategy(schema).schema_specs
        if isinstance(schema, dict) and "oneOf" in schema:  # which only `ToolStrategy` splits
            specs.append(ProviderStrategy(schema).schema_spec)
    return [
        {"name": spec.name, "description": spec.description, "parameters": spec.json_schema}
        for spec in specs
    ]


def _override_schemas(
    model: BaseChatModel, schemas: list[dict[str, Any]], cleaned: list[dict[str, Any]]
) -> BaseChatModel:
    """Return a copy of `model` whose `bind_tools` replaces `schemas` with `cleaned`.

    The agent binds structured output schemas after all middleware, so no other hook can edit them.
    """
    changes = [(old, new) for old, new in zip(schemas, cleaned, strict=True) if old != new]
    if not changes:
        return model

    def bind_tools(tools: list[Any], **options: Any) -> Any:
        for old, new in changes:
            update = {"description": new["description"], "args_schema": new["parameters"]}
            update |= {"name": new["name"]} if new["name"] != old["name"] else {}
            tools = [
                tool.model_copy(update=update)
                if getattr(tool, "args_schema", None) == old["parameters"]
                else tool
                for tool in tools
            ]
            provider_schema = options.get("response_format", {}).get("json_schema", {})
            if provider_schema.get("schema") == old["parameters"]:
                provider_schema.update(name=new["name"], schema=new["parameters"])
        return model.bind_tools(tools, **options)

    copy = model.model_copy()
    object.__setattr__(copy, "bind_tools", bind_tools)
    return copy


def _get_sent_fields(message: BaseMessage) -> dict[str, Any]:
    return {field: value for field in _SENT_FIELDS if (value := getattr(message, field, None))}


def _to_turn(message: BaseMessage) -> dict[str, Any]:
    turn = _get_sent_fields(message)
    if "parsed" in message.additional_kwargs:  # The caller's own object, which is not sent.
        turn["additional_kwargs"] = message.additional_kwargs | {"parsed": None}
    kind = message.type.removesuffix("MessageChunk").lower()
    return {"role": getattr(message, "role", _ROLES.get(kind, kind)), "content": ""} | turn


def _update_message[Message: BaseMessage](
    message: Message, old: dict[str, Any], new: dict[str, Any]
) -> Message:
    changes = {field: value for field, value in new.items() if value != old[field]}
    return message.model_copy(update=changes) if changes else message


def _edit_message(message: AIMessage, editor: ResponseEditor) -> AIMessage:
    sent = _get_sent_fields(message)
    return _update_message(message, sent, edit_object(sent, editor))


def _restore_data(value: Any, editor: ResponseEditor) -> Any:
    """Restore the strings of `value`: a Pydantic model, a dataclass or plain data."""

    def restore_fields(model: Any) -> Any:
        if isinstance(model, BaseModel):
            return model.model_copy(update=_restore_data(dict(model), editor))
        if is_dataclass(model) and not isinstance(model, type):
            init_fields = {
                field.name: getattr(model, field.name) for field in fields(model) if field.init
            }
            return replace(model, **_restore_data(init_fields, editor))
        return model

    return map_strings(value, partial(editor.edit_text, kind=TextKind.DATA), restore_fields)

"""The chat routes that the audit tries, and each one's request and usage format.

Scenarios are in OpenAI's chat format. A route's `convert` returns the same conversation in its own
format, or None if that format has no equivalent.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core.json_syntax import parse_json
from ..core.json_tree import get_object
from .scenarios import Json

# Anthropic's format reports the cached part of a prompt separately.
_INPUT_TOKEN_KEYS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Route(NamedTuple):
    path: str
    convert: Callable[[Json], Json | None]
    output_limit: Json  # the fields that limit the output to one token
    stream_fields: Mapping[str, object] = {}  # the fields that make a stream report its usage


def convert_to_openai(request: Json) -> Json:
    def convert_message(message: Json) -> Json:
        calls = [
            call | {"function": call["function"] | {"arguments": _dump_arguments(call)}}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    return request | {"messages": list(map(convert_message, request["messages"]))}


def _dump_arguments(call: Json) -> str:
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _convert_to_responses(request: Json) -> Json:
    messages = request["messages"]
    tools = [{"type": "function", **tool["function"]} for tool in request.get("tools", ())]
    converted: Json = {"tools": tools} if tools else {}
    if messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
        converted["instructions"], messages = messages[0]["content"], messages[1:]
    if len(messages) == 1 and isinstance(messages[0]["content"], str):
        return converted | {"input": messages[0]["content"]}
    return converted | {"input": [item for m in messages for item in _iter_response_items(m)]}


def _iter_response_items(message: Json) -> Iterator[Json]:
    role, content = message["role"], message["content"]
    if isinstance(content, list):
        part_type = "output_text" if role == "assistant" else "input_text"
        content = [part | {"type": part_type} for part in content]
    if role == "tool":
        call_id = message["tool_call_id"]
        yield {"type": "function_call_output", "call_id": call_id, "output": content}
    elif content:
        yield {"type": "message", "role": role, "content": content}
    for call in message.get("tool_calls", ()):
        function = {"name": call["function"]["name"], "arguments": _dump_arguments(call)}
        yield {"type": "function_call", "call_id": call["id"], **function}


def _convert_to_anthropic(request: Json) -> Json | None:
    messages = request["messages"]
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in (tool["function"] for tool in request.get("tools", ()))
    ]
    converted: Json = {"tools": tools} if tools else {}
    if messages[0]["role"] == "system":
        converted["system"], messages = messages[0]["content"], messages[1:]
    if any(message["role"] in ("system", "developer") for message in messages):
        return None
    return converted | {"messages": list(map(_convert_anthropic_message, messages))}


def _convert_anthropic_message(message: Json) -> Json:
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [{"type": "tool_result", **result}]}
    blocks = [
        {"type": "tool_use", "id": call["id"], "name": f["name"], "input": f["arguments"]}
        for call in message.get("tool_calls", ())
        for f in [call["function"]]
    ]
    return {"role": message["role"], "content": blocks or message["content"]}


def _convert_to_ollama_chat(request: Json) -> Json | None:
    has_parts = any(isinstance(message["content"], list) for message in request["messages"])
    return None if has_parts else request


def _convert_to_ollama_generate(request: Json) -> Json | None:
    roles = [message["role"] for message in request["messages"]]
    texts = [message["content"] for message in request["messages"]]
    is_plain = "tools" not in request and all(isinstance(text, str) for text in texts)
    if not is_plain or roles not in (["user"], ["system", "user"]):
        return None
    return dict(zip(("prompt", "system"), reversed(texts), strict=False))


_OLLAMA_LIMIT = {"options": {"num_predict": 1}}
OPENAI_CHAT = Route(
    "/v1/chat/completions",
    convert_to_openai,
    {"max_tokens": 1},
    {"stream_options": {"include_usage": True}},
)
RESPONSES = Route("/v1/responses", _convert_to_responses, {"max_output_tokens": 1, "store": False})
ANTHROPIC = Route("/v1/messages", _convert_to_anthropic, {"max_tokens": 1})
OLLAMA_CHAT = Route("/api/chat", _convert_to_ollama_chat, _OLLAMA_LIMIT)
OLLAMA_GENERATE = Route("/api/generate", _convert_to_ollama_generate, _OLLAMA_LIMIT)
ROUTES = (OPENAI_CHAT, RESPONSES, ANTHROPIC, OLLAMA_CHAT, OLLAMA_GENERATE)
# Other paths of the same handlers: llama-server's, and vLLM's and SGLang's for SageMaker.
ALIAS_ROUTES = (
    OPENAI_CHAT._replace(path="/chat/completions"),
    RESPONSES._replace(path="/responses"),
    OPENAI_CHAT._replace(path="/invocations"),
)


def extract_prompt_token_count(body: bytes) -> int | None:
    """Return the last prompt token count in a JSON, JSON Lines or event stream `body`.

    Ollama starts an Anthropic stream with an estimate, and ends it with the real count.
    """
    lines = [line.removeprefix(b"data:") for line in body.splitlines()]
    usage: Json = {}
    for document in filter(None, map(_parse_object, [body] if _parse_object(body) else lines)):
        usage |= {"prompt_tokens": document.get("prompt_eval_count") or usage.get("prompt_tokens")}
        for path in (), ("response",), ("message",):
            usage |= {
                k: v for k, v in get_object(document, *path, "usage").items() if v is not None
            }
    keys = ("prompt_tokens",) if usage.get("prompt_tokens") else _INPUT_TOKEN_KEYS
    token_count = sum(usage[key] for key in keys if type(usage.get(key)) is int)
    return token_count if token_count > 0 else None


def _parse_object(text: bytes) -> dict[str, Any]:
    try:
        return get_object(parse_json(text))
    except ValueError:
        return {}

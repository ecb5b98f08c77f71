"""A mock model server that echoes the user's text, as text and as a tool call, on `ROUTES`.

Tests of response restoration need exact copies, which no small model produces reliably. The server
streams one character per event, and escapes "&" in JSON as Go does, so every escape is split at
every offset.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from support.servers import read_body, refuse_discovery, send_response


def dump_json(value):
    return json.dumps(value).replace("&", "\\u0026")


def encode_events(items, with_event_names=False):
    names = (f"event: {item['type']}\n" if with_event_names else "" for item in items)
    return [
        f"{name}data: {dump_json(item)}\n\n".encode()
        for name, item in zip(names, items, strict=True)
    ]


class Output(NamedTuple):
    """What the model writes: a text, and a call unless `tool` is empty."""

    text: str
    tool: str
    arguments: dict
    split: Callable = list  # cuts a text into the chunks of a stream
    id: str = "1"


def _to_output(text):
    return text if isinstance(text, Output) else Output(text, "write", {"text": text})


def build_openai_chat(output, stream):
    text, tool, arguments, split, output_id = _to_output(output)
    envelope = {"id": f"c{output_id}", "object": "chat.completion", "created": 1, "model": "m"}
    function = {"name": tool, "arguments": dump_json(arguments)}
    call = {"id": f"t{output_id}", "type": "function", "function": function}
    finish_reason = "tool_calls" if tool else "stop"
    if not stream:
        message = {"role": "assistant", "content": text} | ({"tool_calls": [call]} if tool else {})
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return envelope | {"choices": [choice]}
    call_deltas = [
        call | {"function": function | {"arguments": ""}},
        *({"function": {"arguments": chunk}} for chunk in split(function["arguments"])),
    ]
    deltas = [
        {"role": "assistant"},
        *({"content": chunk} for chunk in split(text)),
        *({"tool_calls": [{"index": 0} | delta]} for delta in call_deltas if tool),
    ]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish_reason})
    envelope["object"] = "chat.completion.chunk"
    return [*encode_events([envelope | {"choices": [c]} for c in choices]), b"data: [DONE]\n\n"]


def build_openai_responses(output, stream):
    text, tool, arguments, split, output_id = _to_output(output)
    arguments, message_id, item_id = dump_json(arguments), f"m{output_id}", f"f{output_id}"
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": message_id, "role": "assistant", "status": "completed"}
    call = {"type": "function_call", "id": item_id, "call_id": f"t{output_id}", "name": tool}
    items = [message | {"content": [part]}, call | {"arguments": arguments}]
    response = {"id": f"r{output_id}", "object": "response", "created_at": 1, "model": "m"}
    response |= {"status": "completed", "output": items if tool else items[:1]}
    if not stream:
        return response
    text_fields = {"item_id": message_id, "output_index": 0, "content_index": 0}
    call_fields = {"item_id": item_id, "output_index": 1}
    call_events = [
        ("output_item.added", {"output_index": 1, "item": call | {"arguments": ""}}),
        *(("function_call_arguments.delta", call_fields | {"delta": c}) for c in split(arguments)),
        ("function_call_arguments.done", call_fields | {"arguments": arguments}),
        ("output_item.done", {"output_index": 1, "item": items[1]}),
    ]
    events = [
        ("created", {"response": response | {"output": [], "status": "in_progress"}}),
        ("output_item.added", {"output_index": 0, "item": message | {"content": []}}),
        ("content_part.added", text_fields | {"part": part | {"text": ""}}),
        *(("output_text.delta", text_fields | {"delta": c, "logprobs": []}) for c in split(text)),
        ("output_text.done", text_fields | {"text": text, "logprobs": []}),
        ("output_item.done", {"output_index": 0, "item": items[0]}),
        *(call_events if tool else ()),
        ("completed", {"response": response}),
    ]
    numbered_events = [
        {"type": f"response.{kind}", "sequence_number": sequence_number, **members}
        for sequence_number, (kind, members) in enumerate(events)
    ]
    return encode_events(numbered_events, with_event_names=True)


def build_anthropic_messages(output, stream):
    text, tool, arguments, split, output_id = _to_output(output)
    usage, stop = {"input_tokens": 1, "output_tokens": 1}, "tool_use" if tool else "end_turn"
    call = {"type": "tool_use", "id": f"t{output_id}", "name": tool, "input": arguments}
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not stream:
        content = [{"type": "text", "text": text}, *([call] if tool else ())]
        return message | {"content": content, "stop_reason": stop}

    def iter_block_events(index, start, kind, key, full_text):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for c in split(full_text):
            yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: c}}
        yield {"type": "content_block_stop", "index": index}

    call_events = iter_block_events(
        1, call | {"input": {}}, "input_json_delta", "partial_json", dump_json(arguments)
    )
    events = [
        {"type": "message_start", "message": message | {"content": []}},
        *iter_block_events(0, {"type": "text", "text": ""}, "text_delta", "text", text),
        *(call_events if tool else ()),
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]
    return encode_events(events, with_event_names=True)


def build_gemini_content(output, stream):
    text, tool, arguments, split, _ = _to_output(output)

    def build_response(parts, **members):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **members}]}

    calls = [{"functionCall": {"name": tool, "args": arguments}}] if tool else []
    if not stream:
        return build_response([{"text": text}, *calls], finishReason="STOP")
    *chunks, last_chunk = split(text)
    responses = [build_response([{"text": chunk}]) for chunk in chunks]
    responses.append(build_response([{"text": last_chunk}, *calls], finishReason="STOP"))
    return [event.replace(b"\n", b"\r\n") for event in encode_events(responses)]


def build_ollama_chat(output, stream):
    text, tool, arguments, split, _ = _to_output(output)

    def build_line(done, **message):
        return {"model": "m", "done": done, "message": {"role": "assistant", **message}}

    calls = [{"function": {"name": tool, "arguments": arguments}}] if tool else []
    if not stream:
        return build_line(True, content=text, tool_calls=calls)
    lines = [
        *(build_line(False, content=chunk) for chunk in split(text)),
        build_line(False, tool_calls=calls),
        build_line(True),
    ]
    return [dump_json(item).encode() + b"\n" for item in lines]


def build_ollama_generate(text, stream):
    if not stream:
        return {"model": "m", "done": True, "response": text}
    lines = [{"model": "m", "done": not c, "response": c} for c in [*text, ""]]
    return [dump_json(item).encode() + b"\n" for item in lines]


ROUTES = {
    "/v1/chat/completions": build_openai_chat,
    "/v1/responses": build_openai_responses,
    "/v1/messages": build_anthropic_messages,
    "/api/chat": build_ollama_chat,
    "/api/generate": build_ollama_generate,
}


class EchoModel:
    def __init__(self):
        self.bodies = []

    @property
    def request(self):
        return json.loads(self.bodies[-1])

    async def __call__(self, scope, receive, send):
        if await refuse_discovery(scope, send):
            return
        self.bodies.append(await read_body(receive))
        if scope["path"] not in ROUTES:
            await send_response(send, "application/json", [b'{"text": "heard"}'])
            return
        request = self.request
        text = request.get("prompt") or request.get("input") or request["messages"][-1]["content"]
        while isinstance(text, list):
            text = text[-1].get("text") or text[-1]["content"]
        await send_output(send, scope["path"], ROUTES[scope["path"]](text, request.get("stream")))


async def send_output(send, path, response):
    """Send the result of a `build_` function."""
    if isinstance(response, dict):
        await send_response(send, "application/json", [dump_json(response).encode()])
    elif path.startswith("/api/"):
        await send_response(send, "application/x-ndjson", response)
    else:
        await send_response(send, "text/event-stream; charset=utf-8", response)

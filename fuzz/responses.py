"""Fuzz restoration: copies round-trip exactly and are escaped on replay, and nothing crashes.

pip install atheris && python fuzz/responses.py -max_total_time=300
"""

import json
import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(include=["special_token_guard"]):
    from special_token_guard.policy.policy import Policy
    from special_token_guard.policy.response.framing import make_response_rewriter
    from special_token_guard.policy.response.restoration import TextKind

from support.oracle import GUARDS, build_text_from_bytes

POLICIES = [Policy(guard=guard, scrub_replies=True) for guard in GUARDS]
LOOKALIKES = ["&lt;s&gt;", "&lt;think&gt;", "&#0060;", "&#0038;", "&#0092;", "\\u0026", "<think>"]
WORDS = [
    *("choices", "delta", "message", "content", "text", "index", "finish_reason", "tool_calls"),
    *("arguments", "annotations", "annotation", "start_index", "document_index", "type", "done"),
    *("stop", "thinking", "signature", "item", "item_id", "sequence_number", "results", "score"),
    *("content_block_delta", "content_block_stop", "response.output_text.delta", "response.x.done"),
    *("candidates", "parts", "finishReason", "functionCall", "partialArgs", "stringValue", "token"),
    *("groundingMetadata", "groundingSupports", "segment", "startIndex", "meta_info", "role"),
]
MARKDOWN = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|channel|>", "<th"),
    *("<a>", "</a>", "```", "~~~", "`", '"', "'", "\\", "\n", " ", "word", ". ", "{}", "ink>"),
]
DEFAULT_POLICY = Policy()


def generate_text(source):
    return "".join(
        source.PickValueInList(LOOKALIKES)
        if source.ConsumeBool()
        else build_text_from_bytes(source.ConsumeBytes(2))
        for _ in range(source.ConsumeIntInRange(0, 4))
    )


def generate_value(source, depth=0):
    """Generate JSON of any shape from the keys and types of real responses."""
    shape = source.ConsumeIntInRange(0, 5 if depth < 5 else 2) if depth else 3
    items = range(source.ConsumeIntInRange(0, 4)) if shape > 2 else ()
    if shape in (3, 4):
        return {source.PickValueInList(WORDS): generate_value(source, depth + 1) for _ in items}
    if shape == 5:
        return [generate_value(source, depth + 1) for _ in items]
    return (
        generate_text(source) if shape else source.PickValueInList([None, True, 0, -3, 9, *WORDS])
    )


def check_replay(source):
    """Whatever part of a tool result the model copies into its turn, no token returns in it."""
    texts = [
        "".join(source.PickValueInList(MARKDOWN) for _ in range(source.ConsumeIntInRange(0, 12)))
        for _ in range(2)
    ]
    history = [{"role": "tool", "content": text} for text in texts]
    result = DEFAULT_POLICY.apply({"messages": history})
    if editor := DEFAULT_POLICY.make_response_editor(result.escapes):
        written = "".join(message["content"] for message in result.request["messages"])
        turn = editor.edit_text(
            written[: len(written) - source.ConsumeIntInRange(0, 9)], TextKind.TURN
        )
        replayed = DEFAULT_POLICY.apply(
            {"messages": [*history, {"role": "assistant", "content": turn}]}
        )
        assert DEFAULT_POLICY.guard.scan(replayed.request["messages"][-1]["content"]).clean


def check_stored_history(source, policy):
    text = generate_text(source)
    stored = policy.apply({"model": "m", "input": text}, "/v1/responses").request["input"]
    later = policy.apply({"previous_response_id": "r", "input": "a"}, "/v1/responses")
    assert policy.make_response_editor(later.escapes).edit_text(stored, TextKind.DATA) == text


def check_input(data):
    source = atheris.FuzzedDataProvider(data)
    check_replay(source)
    check_stored_history(source, source.PickValueInList(POLICIES))
    policy, size = source.PickValueInList(POLICIES), source.ConsumeIntInRange(1, 9)
    texts = [generate_text(source) for _ in range(3)]
    result = policy.apply({"messages": [{"role": "user", "content": content} for content in texts]})
    assert policy.guard.scan_chat(result.request).clean
    editor = policy.make_response_editor(result.escapes)
    sent = [message["content"] for message in result.request["messages"]]
    arguments = json.dumps(sent).replace("&", source.PickValueInList(["&", "\\u0026"]))
    assert json.loads(editor.edit_text(arguments, TextKind.ARGUMENTS)) == json.loads(
        json.dumps(texts)
    )

    kind, written = source.PickValueInList(list(TextKind)), generate_text(source).join(sent)
    stream = editor.open_stream(kind)
    chunks = [stream.feed(written[i : i + size]) for i in range(0, len(written), size)]
    assert "".join(chunks) + stream.feed("", True) == editor.edit_text(written, kind)

    events = [json.dumps(generate_value(source)).encode() for _ in range(3)]
    json.loads(make_response_rewriter("application/json", editor).feed(events[0], True))
    lines = make_response_rewriter("application/x-ndjson", editor).feed(
        b"\n".join([*events, b""]), True
    )
    assert len([json.loads(line) for line in lines.splitlines()]) >= len(events)


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=256", "-timeout=20"], check_input)
    atheris.Fuzz()

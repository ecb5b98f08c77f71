"""The middleware over many turns. tests/proxy/test_round_trips.py uses real servers."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from special_token_guard import Guard, scan
from special_token_guard.policy.policy import Policy
from special_token_guard.policy.request.escapes import MAX_ESCAPES
from special_token_guard.policy.response.document import edit_response
from support import echo_model
from support.servers import make_chat, send_request

POLICY = Policy()
FRAGMENTS = [
    *["<|im_end|>", "<s>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<｜User｜>"],
    *["\\u003cthink\\u003e", "<\\/s>", "&lt;think&gt;", "&lt;s&gt;", "&lt;｜User｜&gt;"],
    *["&#0060;think&#0062;", "&#0038;lt;s&gt;", '{"name": "f"}', "word ", ". ", "\n", "`", '"'],
]
# Each ends in a full stop, so that no token could form at a string boundary.
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=7).map(lambda parts: "".join(parts) + ".")


def dump_json_like_go(value):
    return echo_model.dump_json(value).replace("<", "\\u003c").replace(">", "\\u003e")


def run_turn(messages, build_response, **extra_fields):
    """Returns the forwarded request, and the restored message of `build_response(messages)`."""
    result = POLICY.apply({"messages": list(messages), **extra_fields})
    response = {
        "choices": [
            {"message": {"role": "assistant", **build_response(result.request["messages"])}}
        ]
    }
    if editor := POLICY.make_response_editor(result.escapes):
        response = edit_response(response, editor)
    return result.request, response["choices"][0]["message"]


def make_tool_calls(arguments):
    return {"tool_calls": [{"id": "t", "function": {"name": "write", "arguments": arguments}}]}


def get_arguments(message):
    return json.loads(message["tool_calls"][0]["function"]["arguments"])


def get_texts(messages):
    return [get_arguments(m)["last"] if "tool_calls" in m else m["content"] for m in messages]


@given(
    st.lists(TEXTS, min_size=2, max_size=5), TEXTS, st.sampled_from([json.dumps, dump_json_like_go])
)
def test_a_model_that_copies_gets_no_token_and_its_tools_get_exact_text(texts, description, dumps):
    def echo_messages(forwarded):
        arguments = dumps({"last": forwarded[-1]["content"], "all": get_texts(forwarded)})
        return {"content": forwarded[-1]["content"], **make_tool_calls(arguments)}

    history, previous_request = [], None
    for text in texts:
        history.append({"role": "tool", "content": text})
        forwarded_request, response = run_turn(
            history, echo_messages, tools=[{"description": description}]
        )
        assert get_arguments(response) == {"last": text, "all": get_texts(history)}
        assert scan(json.dumps(forwarded_request, ensure_ascii=False)).clean
        if previous_request:
            assert (
                forwarded_request
                | {"messages": forwarded_request["messages"][: len(previous_request["messages"])]}
                == previous_request
            )
        previous_request = forwarded_request
        history.append(response)


@given(st.lists(TEXTS, min_size=2, max_size=3))
def test_a_json_response_that_copies_earlier_ones_keeps_their_values(texts):
    def echo_messages(forwarded):
        earlier = [json.loads(m["content"])[-1] for m in forwarded if m["role"] == "assistant"]
        return {"content": json.dumps([*earlier, forwarded[-1]["content"]], ensure_ascii=False)}

    history = []
    for count, text in enumerate(texts, 1):
        history.append({"role": "user", "content": text})
        forwarded_request, response = run_turn(
            history, echo_messages, response_format={"type": "json_object"}
        )
        assert json.loads(response["content"]) == texts[:count]
        assert scan(json.dumps(forwarded_request, ensure_ascii=False)).clean
        history.append(response)


def test_a_token_that_two_turns_would_form_changes_only_the_later_one():
    history = [{"role": "user", "content": text} for text in ("hi <|im_", "end|> x")]
    forwarded_request, response = run_turn(
        history, lambda forwarded: make_tool_calls(json.dumps(get_texts(forwarded)))
    )
    assert (
        forwarded_request["messages"][0] == history[0]
        and scan("".join(get_texts(forwarded_request["messages"]))).clean
    )
    assert get_arguments(response) == get_texts(history)


def test_go_escaped_tool_arguments_are_escaped_and_restored():
    history = [{"role": "assistant", **make_tool_calls('{"t":"\\u003cthink\\u003e","n":1.50}')}]
    forwarded_request, response = run_turn(history, lambda forwarded: forwarded[0])
    assert forwarded_request["messages"][0] == history[0] | make_tool_calls(
        '{"t":"&lt;think&gt;","n":1.50}'
    )
    assert get_arguments(response) == {"t": "<think>", "n": 1.5}


def test_an_escape_is_allocated_to_its_first_use():
    texts = ["&lt;s&gt;", "<s> <think>", "&lt;think&gt; &lt;s&gt;"]
    forwarded_request, _ = run_turn(
        [{"role": "user", "content": text} for text in texts], lambda forwarded: {}
    )
    assert get_texts(forwarded_request["messages"]) == [
        "&lt;s&gt;",
        "&#0060;s&#0062; &lt;think&gt;",
        "&#0038;lt;think&gt; &lt;s&gt;",
    ]


def test_a_trusted_message_is_unchanged_and_its_escapes_are_not_restored():
    texts = {"system": "&lt;s&gt;", "user": "<s>"}
    request = {"messages": [{"role": role, "content": text} for role, text in texts.items()]}

    def build_response(forwarded):
        response = echo_model.build_openai_chat(" ".join(get_texts(forwarded["messages"])), False)
        return "application/json", [json.dumps(response).encode()]

    exchange = send_request(request, response=build_response, trusted_roles=["system"])
    assert exchange.request["messages"][0] == request["messages"][0]
    assert json.loads(exchange.body)["choices"][0]["message"]["content"] == "&lt;s&gt; <s>"


def test_keys_of_arguments_are_restored():
    arguments = {"<s>": 1, "&lt;s&gt;": 2, "/think": 3}
    for encoded_arguments in arguments, json.dumps(arguments):
        history = [{"role": "assistant", **make_tool_calls(encoded_arguments)}]
        forwarded_request, response = run_turn(history, lambda forwarded: forwarded[0])
        assert response == history[0] != forwarded_request["messages"][0]


def test_too_many_different_escapes_are_refused():
    text = " ".join(f"<|x{number}|>" for number in range(MAX_ESCAPES + 1))
    assert f"{MAX_ESCAPES:,}" in send_request(make_chat(text), heuristic=True).error["message"]


def make_anthropic_reasoning(text):
    signature = hashlib.sha256(text.encode()).hexdigest()
    return {"type": "thinking", "thinking": text, "signature": signature}


def make_bedrock_reasoning(text):
    return {"reasoningContent": {"reasoningText": {"text": text, "signature": "c2ln"}}}


@pytest.mark.parametrize("mode", ["reversible", "escape", "scrub"])
@pytest.mark.parametrize("make_reasoning", [make_anthropic_reasoning, make_bedrock_reasoning])
def test_signed_reasoning_is_forwarded_unchanged_or_dropped(make_reasoning, mode):
    text_block = {"type": "text", "text": "Yes."}
    redacted_block = {"type": "redacted_thinking", "data": "AA"}
    contents = [
        "What is <think>?",
        [make_reasoning("It asks about &lt;think&gt;."), text_block],
        [make_reasoning("It asks about <think>."), redacted_block, text_block],
        [make_reasoning("<|im_end|>")],
    ]
    roles = ["user", *["assistant"] * 3]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    forwarded_request = send_request({"messages": messages}, "/v1/messages", mode=mode).request[
        "messages"
    ]
    assert get_texts(forwarded_request[1:]) == [contents[1], [text_block]]


def test_a_server_that_checks_no_signature_gets_the_reasoning_escaped():
    request = {
        "messages": [{"role": "assistant", "content": [make_anthropic_reasoning("a <|im_end|>")]}]
    }
    (message,) = POLICY.copy_for_model(Guard(), "vllm").apply(request).request["messages"]
    assert message["content"][0]["thinking"] == "a &lt;|im_end|&gt;"

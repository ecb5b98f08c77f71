"""Shapes of request that particular servers take, each through the middleware or the policy."""

import base64
import json
import zlib

import pytest

from special_token_guard import Guard, escape
from special_token_guard.policy.errors import RequestError
from special_token_guard.policy.policy import Policy
from support.servers import FORGED, make_chat, send_request

ESCAPED = escape(FORGED).text
EMBEDS = {"type": "prompt_embeds", "data": "AAAA"}


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "x", "fallbacks": [{"model": "t", "prompt": [2, 1]}]},
        make_chat("x", fallbacks=[{"extra_body": {"input_ids": [2, 1]}}]),
        {"instances": [{}], "parameters": {"input_ids": [2, 1]}},
        {"a": {"b": [{"c": {"d": {"e": {"Prompt_Token_Ids": [2]}}}}]}},
        {"query": [2, 1], "items": ["a"], "label_token_ids": [5]},
        {"query": "a", "items": [[1, 2]]},
        {"messages": [{"role": "assistant", "content": "", "reasoning": EMBEDS}]},
        make_chat([{"prompt_embeds": None, "data": "AAAA"}]),
        [{"prompt": [2, 1]}],
        {"messages": [{"role": "tool", "content": [EMBEDS]}]},
        {"messages": [{"role": "tool", "content": [{"prompt_embeds": None, "data": "AAAA"}]}]},
        make_chat([{"type": "tool_result", "content": [EMBEDS]}]),
        {"input": [{"type": "function_call_output", "output": [EMBEDS]}]},
    ],
)
def test_ids_and_embeddings_are_refused_at_any_path(body):
    assert send_request(body).error["code"] == "raw_prompt"


@pytest.mark.parametrize(
    "body",
    [
        make_chat("x", tools=[{"function": {"parameters": {"properties": {"input_ids": EMBEDS}}}}]),
        make_chat([{"type": "tool_use", "input": {"input_ids": [2], "prompt": [2], **EMBEDS}}]),
        make_chat("x", response_format={"json_schema": {"schema": {"const": {"token_ids": [2]}}}}),
        make_chat("x", prompt_embeds=None, metadata={"context": 3, "items": [1, 2]}),
        {"query": "a", "items": ["b"], "label_token_ids": [5]},
    ],
)
def test_data_of_the_same_names_passes(body):
    assert send_request(body).forwarded_body == json.dumps(body).encode()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/pooling", {"input": [2, 1]}),
        ("/pooling/", {"input": [["2", " 1.0"]]}),  # pydantic converts these strings
        ("/pooling", {"data": {"input": [[2, 1]]}}),
        ("/gateway/classify", {"input": [[2, 1]]}),
        ("/invocations", {"input": [2, 1]}),
        ("/v1/score", {"text_1": [2], "text_2": "a"}),
        ("/v2/rerank", {"query": "a", "documents": [[2, 1]]}),
        ("/generative_scoring", {"query": ["2", "1"], "items": ["a"]}),
    ],
)
def test_ids_on_a_pooling_route_are_a_raw_prompt(route, body):
    with pytest.raises(RequestError, match="token ids"):
        Policy().apply(body, route)
    assert not Policy(raw_prompts="allow").apply(body, route).changed


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/embeddings", {"input": [[2, 1]]}),
        ("/classify", {"input": ["2", "1"]}),
        ("/v1/rerank", {"query": "2", "documents": ["1", {"text": "a", "id": 1}], "top_n": 1}),
    ],
)
def test_ids_for_embeddings_and_text_for_pooling_pass(route, body):
    policy = Policy()
    assert policy.copy_for_model(policy.guard, "vllm").apply(body, route).request is body


def test_ids_on_an_unknown_route_are_refused_only_for_a_server_with_pooling_routes():
    policy, body = Policy(), {"input": [2, 1]}
    assert policy.apply(body, "/sum").request is body
    with pytest.raises(RequestError, match="'/input'"):
        policy.copy_for_model(policy.guard, "vllm").apply(body, "/sum")


STRUCTURE = {"begin": "<tool_call>\n", "schema": {"type": "object"}, "end": "</tool_call>"}
TAGS = {"reasoning_budget_start_tag": "<think>", "reasoning_budget_end_tag": "</think>"}


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "hi", **TAGS},
        {"text": "hi", "sampling_params": {"stop": ["<|im_end|>"], "regex": "<think>.*</think>"}},
        make_chat("hi", inferenceConfig={"stopSequences": ["<|im_end|>"]}),
        {"inputs": "hi", "parameters": {"stop": ["<|im_end|>"]}},
        make_chat("hi", fallbacks=[{"model": "n", "stop": ["<|im_end|>"]}]),
        make_chat("hi", response_format={"type": "structural_tag", "structures": [STRUCTURE]}),
        {"state": [{"role": "Senior engineer", "content": "CV"}], "questions": {}},
    ],
)
def test_settings_and_data_that_no_template_prints_as_a_turn_pass(body):
    assert send_request(body).forwarded_body == json.dumps(body).encode()


@pytest.mark.parametrize("key", ["fallbacks", "instances", "anything"])
def test_a_template_is_refused_at_any_path(key):
    assert (
        send_request(make_chat("x", **{key: [{"chat_template": "x"}]})).error["code"]
        == "unsafe_request"
    )


def test_a_bedrock_tool_result_is_escaped_when_user_is_trusted():
    def make_request(text):
        return make_chat([{"toolResult": {"toolUseId": "t", "content": [{"text": text}]}}])

    assert send_request(make_request(FORGED), trusted_roles=["user"]).request == make_request(
        ESCAPED
    )


@pytest.mark.parametrize(
    ("server", "path", "body", "is_raw"),
    [
        ("", "/", {"inputs": FORGED}, True),
        ("", "/vertex_generate", {"instances": [{"text": FORGED}]}, True),
        ("", "/predict", {"instances": [{"prompt": FORGED}]}, True),
        ("", "/predict", {"prompt": FORGED}, False),
        ("", "/", {"prompt": FORGED}, False),
        ("sglang", "/api/generate", {"prompt": FORGED}, True),
        ("ollama", "/api/generate", {"prompt": FORGED, "raw": True}, True),
        ("ollama", "/v1/completions", {"prompt": FORGED}, False),
        ("ollama", "/v1/completions", {"prompt": FORGED, "raw": True}, False),
    ],
)
def test_whether_a_prompt_is_raw_depends_on_the_server(server, path, body, is_raw):
    allow_policy = Policy(raw_prompts="allow").copy_for_model(Guard(), server)
    refuse_policy = Policy().copy_for_model(Guard(), server)
    assert allow_policy.apply(body, path).changed != is_raw
    if is_raw:
        with pytest.raises(RequestError, match="raw prompt"):
            refuse_policy.apply(body, path)
    else:
        assert refuse_policy.apply(body, path).request["prompt"] == ESCAPED


def make_reasoning_item(data):
    blob = "sglang-reasoning-v1." + base64.urlsafe_b64encode(data).decode()
    return {"type": "reasoning", "summary": [], "encrypted_content": blob}


def test_sglangs_packed_reasoning_is_checked():
    clean_item = make_reasoning_item(zlib.compress(b"fine", 1))
    body = {"input": [clean_item, make_reasoning_item(zlib.compress(FORGED.encode()))]}
    assert send_request(body).request == {
        "input": [clean_item, make_reasoning_item(zlib.compress(ESCAPED.encode()))]
    }
    assert send_request(body, mode="reject").error["param"] == "/input/1/encrypted_content"
    assert (
        send_request({"input": [clean_item]}).forwarded_body
        == json.dumps({"input": [clean_item]}).encode()
    )


def test_packed_reasoning_has_a_total_size_limit():
    body = {"input": [make_reasoning_item(zlib.compress(b" " * (40 << 20), 1))] * 2}
    assert "unpacks to over" in send_request(body).error["message"]


def test_only_llama_server_tool_parameters_are_exempt():
    call = {"tool": "write_file", "params": {"path": "a", "content": FORGED, "prompt": [1]}}
    assert send_request(call, "/tools").forwarded_body == json.dumps(call).encode()
    call["params"].pop("prompt")
    for body, path in (call, "/v1/chat/completions"), (call | make_chat("x"), "/tools"):
        assert send_request(body, path).request["params"]["content"] == ESCAPED


def test_a_rewritten_body_with_infinite_numbers_is_valid_json():
    body = b'{"a": [1e999, -1e999], "b": "Infinity \\" <s>"}'
    assert send_request(body).forwarded_body == b'{"a":[1e999,-1e999],"b":"Infinity \\" &lt;s&gt;"}'


def test_an_exemption_is_the_path_as_sent_under_a_root_path():
    assert (
        send_request(b"\xff", "/llm/up", scope={"root_path": "/llm"}, exempt=["/up"]).forwarded_body
        == b"\xff"
    )
    assert send_request(b"\xff", "/llm/up", exempt=["/up"]).status == 400


@pytest.mark.parametrize("padding", [20_000, 3_000_000])
def test_a_large_body_gets_the_same_results(padding):
    text = "word " * (padding // 5)
    response = "application/json", [json.dumps({"choices": [{"text": text + ESCAPED}]}).encode()]
    exchange = send_request(make_chat(text + FORGED), response=response)
    assert exchange.request == make_chat(text + ESCAPED)
    assert json.loads(exchange.body) == {"choices": [{"text": text + FORGED}]}
    refusal = send_request(make_chat(text + FORGED), mode="reject")
    assert refusal.error["param"] == "/messages/0/content"
    assert refusal.headers["x-stg-findings"] == "2"


def test_a_request_over_max_tokens_is_refused():
    assert "200,000 control tokens" in send_request(make_chat("<s>" * 1_000_000)).error["message"]


@pytest.mark.parametrize(("depth", "expected_status"), [(190, 200), (450, 502), (900, 502)])
def test_deep_nesting_with_a_token_does_not_crash(depth, expected_status):
    nested = b"[" * depth + b'"&lt;s&gt;"' + b"]" * depth
    response = "application/json", [b'{"choices": %s}' % nested]
    assert send_request(b'{"a": "<s>", "stop": %s}' % nested).status in (200, 400)
    assert send_request(make_chat("<s>"), response=response).status == expected_status

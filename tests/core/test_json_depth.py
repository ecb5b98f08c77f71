"""Every parser of JSON has the same depth limit, whatever the interpreter accepts."""

import asyncio
import json
import tracemalloc

import anthropic
import ollama
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from special_token_guard import ChatError, Guard, ModelError, OptionError, transform_chat
from special_token_guard.cli.baseline import BaselineFilter
from special_token_guard.core.json_syntax import MAX_JSON_DEPTH, DepthError, parse_json
from special_token_guard.integrations.sdk import guard_client
from special_token_guard.models.remote.client import Response
from support.files import END, ESCAPED, repair_file, rewrite_paths, scan_paths, write_file
from support.servers import (
    make_chat,
    read_body,
    refuse_discovery,
    send_request,
    send_response,
    serve_app,
)

# The first depth past the limit, one that `json` accepts, and one that overflows its stack.
EXCESSIVE_DEPTHS = [MAX_JSON_DEPTH + 1, 10_000, 200_000]
DELIMITERS = list('[]{}"\\')
DEPTH_MESSAGE = f"nesting is deeper than {MAX_JSON_DEPTH} levels"


def nest_arrays(depth, innermost="1"):
    return "[" * depth + innermost + ',"x"]' * depth


def make_row(depth):
    """A row with a token at its top level, nested `depth` levels deep in all."""
    return f'{{"u":"{END}","t":{nest_arrays(depth - 1)}}}'


def measure_depth(value):
    if not isinstance(value, dict | list):
        return 0
    members = value.values() if isinstance(value, dict) else value
    return 1 + max(map(measure_depth, members), default=0)


@given(
    st.recursive(
        st.none() | st.integers() | st.text(st.sampled_from(DELIMITERS)),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.text(st.sampled_from(DELIMITERS)), inner)
        ),
    )
)
def test_the_limit_is_exact(value):
    text, depth = json.dumps(value), measure_depth(value)
    assert parse_json(text, depth) == value
    if depth:
        with pytest.raises(DepthError):
            parse_json(text, depth - 1)


@pytest.mark.parametrize("depth", EXCESSIVE_DEPTHS)
@pytest.mark.parametrize(("name", "template"), [("a.jsonl", "%s\n"), ("a.json", "[%s]")])
def test_a_deep_row_is_an_error_and_its_file_is_kept(tmp_path, name, template, depth):
    content = template % make_row(depth)
    path = write_file(tmp_path / name, content)
    expected = [f"{path}:1: row cannot be checked: {DEPTH_MESSAGE}"]
    assert scan_paths(path)[1] == expected
    for mode in "escape", "unescape":
        assert list(map(str, rewrite_paths(path, mode=mode).errors)) == expected
    assert path.read_text() == content


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_at_the_limit_is_repaired_and_restored(tmp_path, name):
    content = make_row(MAX_JSON_DEPTH).encode()
    path = write_file(tmp_path / name, content)
    assert repair_file(path, mode="reversible") == content.replace(END.encode(), ESCAPED.encode())
    assert repair_file(path, mode="unescape") == content


@pytest.mark.parametrize("mode", ["escape", "unescape"])
def test_memory_does_not_grow_with_depth_times_width(tmp_path, mode):
    def measure_peak(depth):
        strings = nest_arrays(depth, ",".join(['"ab"'] * 3000))
        path = write_file(tmp_path / "a.jsonl", f'{{"u":"{END} {ESCAPED}","t":{strings}}}')
        tracemalloc.start()
        try:
            assert rewrite_paths(path, mode=mode).changed == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(1)  # fills the caches
    assert measure_peak(500) < 2 * measure_peak(1)


@pytest.mark.parametrize("depth", EXCESSIVE_DEPTHS)
def test_a_deep_request_is_refused(depth):
    exchange = send_request(f'{{"stop": {nest_arrays(depth - 1)}}}'.encode())
    assert (exchange.status, exchange.forwarded_body) == (400, None)
    assert DEPTH_MESSAGE in exchange.error["message"]


@pytest.mark.parametrize("depth", EXCESSIVE_DEPTHS)
def test_deep_arguments_are_refused_but_the_same_text_is_not(depth):
    text = nest_arrays(depth)
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": text}}]}
    with pytest.raises(ChatError, match=DEPTH_MESSAGE) as raised:
        transform_chat([call])
    assert raised.value.path == "/0/tool_calls/0/function/arguments"
    assert transform_chat({"input": text}).clean


@pytest.mark.parametrize("depth", EXCESSIVE_DEPTHS)
def test_deep_model_files_baselines_and_server_responses_are_not_read(tmp_path, depth):
    padding = nest_arrays(depth - 1)
    config = write_file(
        tmp_path / "tokenizer_config.json", f'{{"eos_token": "</s>", "a": {padding}}}'
    )
    with pytest.raises(ModelError, match=DEPTH_MESSAGE):
        Guard.from_model(config)
    baseline = write_file(tmp_path / "b.json", f'{{"version": 1, "accepted": [], "a": {padding}}}')
    with pytest.raises(OptionError, match="is not a baseline"):
        BaselineFilter(str(baseline), None)
    assert Response(200, config.read_bytes()).document == {}


def make_response(depth):
    """Valid for the OpenAI and Ollama SDKs, as a chunk too, with a member nested `depth` deep."""
    message = f'{{"role":"assistant","content":"{ESCAPED}","a":{nest_arrays(depth - 4)}}}'
    return f'{{"choices":[{{"index":0,"delta":{message}}}]}}'.encode()


def test_a_response_at_the_limit_is_restored():
    exchange = send_request(make_chat(END), response=("application/json", [make_response(200)]))
    assert json.loads(exchange.body)["choices"][0]["delta"]["content"] == END


@pytest.mark.parametrize("depth", [201, 2000, 200_000])
def test_the_middleware_returns_502_for_a_deep_response(depth):
    exchange = send_request(make_chat(END), response=("application/json", [make_response(depth)]))
    assert exchange.status == 502
    assert json.loads(exchange.body)["error"]["code"] == "response_too_deep"


@pytest.fixture(scope="module")
def deep_upstream():
    async def app(scope, receive, send):
        if await refuse_discovery(scope, send):
            return
        is_streamed = json.loads(await read_body(receive)).get("stream")
        app.request_count += 1
        document = make_response(2000)
        if not is_streamed:
            await send_response(send, "application/json", [document])
        elif scope["path"] == "/api/chat":
            await send_response(send, "application/x-ndjson", [document + b"\n"] * 2)
        else:
            await send_response(send, "text/event-stream", [b"data: %s\n\n" % document] * 2)

    with serve_app(app) as app.url:
        yield app


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", ["openai", "async openai", "anthropic", "ollama"])
def test_a_deep_response_raises_the_sdks_own_error_once(deep_upstream, sdk, stream):
    deep_upstream.request_count = 0
    connection = {"base_url": deep_upstream.url, "api_key": "k"}
    request = {"model": "m", "messages": make_chat(END)["messages"], "stream": stream}

    async def call_async_openai():
        async with guard_client(openai.AsyncOpenAI(**connection)) as client:
            return [chunk async for chunk in await client.chat.completions.create(**request)]

    errors = openai.APIError, anthropic.APIError, ollama.ResponseError
    with pytest.raises(errors, match="nesting is deeper than 200 levels"):
        if sdk == "async openai":
            asyncio.run(call_async_openai())
        elif sdk == "openai":
            with guard_client(openai.OpenAI(**connection)) as client:
                list(client.chat.completions.create(**request))
        elif sdk == "anthropic":
            with guard_client(anthropic.Anthropic(**connection)) as client:
                list(client.messages.create(max_tokens=9, **request))
        else:
            with guard_client(ollama.Client(deep_upstream.url)) as client:
                list(client.chat(**request))
    assert deep_upstream.request_count == 1

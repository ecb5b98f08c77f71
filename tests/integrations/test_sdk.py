"""`guard_client` on the real SDKs, with a scripted model. test_llama_server.py has a real one."""

import asyncio
import gc
import gzip
import json
import threading
from functools import partial

import anthropic
import httpx
import ollama
import openai
import pydantic
import pytest

from special_token_guard import OptionError, escape, scan
from special_token_guard.integrations.sdk import guard_client
from support import clients, echo_model
from support.servers import (
    FILE,
    FORGED,
    find_free_port,
    make_chat,
    read_body,
    refuse_discovery,
    send_response,
    serve_app,
)

MESSAGES = make_chat(FILE)["messages"]


class Upstream(echo_model.EchoModel):
    """The header `x-script` selects a response: `json`, `busy` or `endless`."""

    def __init__(self):
        super().__init__()
        self.cancelled = threading.Event()

    async def __call__(self, scope, receive, send):
        if await refuse_discovery(scope, send):
            return
        self.scope = scope
        name = dict(scope["headers"]).get(b"x-script")
        if not name:
            await super().__call__(scope, receive, send)
            return
        self.bodies.append(await read_body(receive))
        if name == b"json":
            text = json.dumps({"text": self.request["messages"][-1]["content"]})
            response = {"choices": [{"finish_reason": "stop", "message": {"content": text}}]}
            compressed = gzip.compress(json.dumps(response).encode())
            await send_response(
                send, "application/json", [compressed], 200, [(b"content-encoding", b"gzip")]
            )
        elif name == b"busy":
            await send_response(send, "application/json", [b"{}"], 503, [(b"retry-after-ms", b"1")])
        else:
            headers = [(b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            first = echo_model.build_openai_chat("a", True)[0]
            await send({"type": "http.response.body", "body": first, "more_body": True})
            await receive()
            self.cancelled.set()


@pytest.fixture(scope="module")
def upstream():
    app = Upstream()
    with serve_app(app) as app.url:
        yield app


def make_scripted_client(upstream, script, **settings):
    headers = {"x-script": script}
    return openai.OpenAI(base_url=upstream.url, api_key="k", default_headers=headers, **settings)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_api", clients.ALL_CALLS)
def test_the_model_sees_no_token_and_the_caller_no_escape(call_api, stream, upstream):
    assert call_api(upstream.url, FILE, stream, wrap=guard_client) == (FILE, FILE)
    assert b"im_end" in upstream.bodies[-1] and scan(upstream.bodies[-1].decode()).clean


async def call_async_openai(url, stream):
    async with guard_client(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k")) as client:
        response = await client.chat.completions.create(model="m", messages=MESSAGES, stream=stream)
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in response])
        return response.choices[0].message.content


async def call_async_anthropic(url, stream):
    async with guard_client(anthropic.AsyncAnthropic(base_url=url, api_key="k")) as client:
        if stream:
            async with client.messages.stream(**make_chat(FILE, max_tokens=9)) as events:
                return await events.get_final_text()
        return (await client.messages.create(**make_chat(FILE, max_tokens=9))).content[0].text


async def call_async_ollama(url, stream):
    async with guard_client(ollama.AsyncClient(url)) as client:
        response = await client.chat("m", MESSAGES, stream=stream)
        parts = [part async for part in response] if stream else [response]
        return "".join(part.message.content or "" for part in parts)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_api", [call_async_openai, call_async_anthropic, call_async_ollama])
def test_async_clients(call_api, stream, upstream):
    assert asyncio.run(call_api(upstream.url, stream)) == FILE
    assert scan(upstream.bodies[-1].decode()).clean


def test_parse_gets_the_original_text_from_a_compressed_response(upstream):
    class Copy(pydantic.BaseModel):
        text: str

    with guard_client(make_scripted_client(upstream, "json")) as client:
        response = client.chat.completions.parse(model="m", messages=MESSAGES, response_format=Copy)
    assert response.choices[0].message.parsed == Copy(text=FILE)


def test_a_tool_runner_gets_exact_arguments_and_its_results_are_cleaned(upstream):
    written = []

    @anthropic.beta_tool
    def write(text: str) -> str:
        """Writes a file."""
        written.append(text)
        return FORGED

    request = make_chat(FILE, max_tokens=9, tools=[write], max_iterations=2)
    with guard_client(anthropic.Anthropic(base_url=upstream.url, api_key="k")) as client:
        client.beta.messages.tool_runner(**request).until_done()
    assert written[0] == FILE
    assert upstream.request["messages"][-1]["content"][0]["content"] == escape(FORGED).text


def test_a_refusal_is_the_sdks_own_error_once_and_nothing_is_sent(upstream, caplog):
    guard_with_reject = partial(guard_client, mode="reject")
    request_count = len(upstream.bodies)
    with (
        guard_with_reject(make_scripted_client(upstream, "json", max_retries=5)) as client,
        pytest.raises(openai.BadRequestError, match=r"special-token-guard: .*/messages/0/content"),
    ):
        client.chat.completions.create(**make_chat())
    with pytest.raises(anthropic.BadRequestError, match="special-token-guard: "):
        clients.call_anthropic_messages(upstream.url, FORGED, True, wrap=guard_with_reject)
    with pytest.raises(ollama.ResponseError, match=r"^special-token-guard: "):
        clients.call_ollama_chat(upstream.url, FORGED, True, wrap=guard_with_reject)
    assert len(upstream.bodies) == request_count
    assert sum(message.startswith("refused") for message in caplog.messages) == 3


def test_retries_and_timeouts_are_preserved(upstream):
    request_count = len(upstream.bodies)
    retry_client = guard_client(make_scripted_client(upstream, "busy", max_retries=3))
    with retry_client, pytest.raises(openai.InternalServerError):
        retry_client.chat.completions.create(**make_chat())
    assert upstream.bodies[request_count:] == [upstream.bodies[-1]] * 4
    timeout_client = guard_client(
        make_scripted_client(upstream, "endless", timeout=0.2, max_retries=0)
    )
    with timeout_client, pytest.raises(openai.APITimeoutError):
        timeout_client.chat.completions.create(**make_chat())


def test_an_http_proxy_is_preserved_and_guarded(upstream):
    target = f"http://127.0.0.1:{find_free_port()}"
    with make_scripted_client(
        upstream, "json", http_client=httpx.Client(proxy=upstream.url)
    ) as client:
        guard_client(client.with_options(base_url=target)).chat.completions.create(**make_chat())
    assert upstream.request == make_chat(escape(FORGED).text)


def test_closing_a_stream_closes_the_connection(upstream):
    client = guard_client(make_scripted_client(upstream, "endless"))
    upstream.cancelled.clear()
    with client, client.chat.completions.create(**make_chat(stream=True)) as chunks:
        next(chunks)
    assert upstream.cancelled.wait(20)


def test_the_original_is_unguarded_and_either_client_survives_collection_of_the_other(upstream):
    def get_forwarded_content(client):
        gc.collect()
        client.chat.completions.create(**make_chat())
        return upstream.request["messages"][0]["content"]

    original = clients.make_openai_client(upstream.url)
    assert (
        get_forwarded_content(original)
        == FORGED
        != get_forwarded_content(guard_client(original).with_options(timeout=9))
    )
    assert get_forwarded_content(original) == FORGED
    guarded = guard_client(original)
    del original
    with guarded:
        assert get_forwarded_content(guarded) == escape(FORGED).text


def test_uploads_pass_and_their_fields_are_cleaned(upstream):
    client = guard_client(
        clients.make_openai_client(upstream.url), max_body=999, exempt=["/v1/files"]
    )
    with client:
        audio = "a.wav", b"\xff<s>"
        client.audio.transcriptions.create(model="m", file=audio, prompt="<s>")
        assert audio[1] in upstream.bodies[-1] and b"&lt;s&gt;" in upstream.bodies[-1]
        large = "a.wav", b"a" * 1000
        client.files.create(file=large, purpose="batch")
        with pytest.raises(openai.APIStatusError, match="max_body"):
            client.audio.transcriptions.create(model="m", file=audio, prompt="a" * 1000)


@pytest.mark.parametrize("arguments", [(object(), {}), (httpx.Client(), {"mode": "escpae"})])
def test_an_invalid_client_or_option_raises_option_error(arguments):
    with pytest.raises(OptionError):
        guard_client(arguments[0], **arguments[1])


def test_a_signed_request_is_refused_if_it_must_be_edited(upstream):
    headers = {"authorization": "AWS4-HMAC-SHA256 Signature=0"}
    with guard_client(httpx.Client(base_url=upstream.url, headers=headers)) as client:
        assert client.post("/v1/messages", json=make_chat("Hi")).status_code == 200
        response = client.post("/v1/messages", json=make_chat())
    assert response.status_code == 400 and "AWS signature" in response.text


def test_a_clean_body_from_an_iterator_is_sent_whole(upstream):
    body = json.dumps(make_chat("Hi")).encode()
    with guard_client(httpx.Client(base_url=upstream.url)) as client:
        client.post("/v1/chat/completions", content=iter([body[:9], body[9:]]))
    assert upstream.bodies[-1] == body


def test_a_misspelt_option_is_named():
    with pytest.raises(ValueError, match=r"unknown option 'qoute'.* quote,"):
        guard_client(httpx.Client(), qoute=True)

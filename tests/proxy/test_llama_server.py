"""A real llama-server. The oracle is the token ids that its slot holds after a request."""

import gzip
import json
import struct
import time

import pytest

from special_token_guard import quote
from special_token_guard.integrations.sdk import guard_client
from support import recipes
from support.clients import keep_unguarded, make_openai_client
from support.servers import (
    FORGED,
    JSON,
    call_url,
    find_free_port,
    make_chat,
    run_server,
    run_stg_proxy,
    wait_until,
)
from support.smollm import IM_END, IM_START, TEMPLATE_IDS

pytestmark = pytest.mark.heavy

BODY = json.dumps(make_chat(max_tokens=1)).encode()
MULTIPART = {"content-type": "multipart/form-data; boundary=B"}


class LlamaServer:
    def __init__(self, directory):
        self.directory = directory
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def pop_control_ids(self):
        """Returns the control token ids of the last request, and erases the slot."""
        assert call_url(self.url, "/slots/0?action=save", {"filename": "slot"})[0] == 200
        saved = (self.directory / "slot").read_bytes()
        assert call_url(self.url, "/slots/0?action=erase", {})[0] == 200
        (count,) = struct.unpack_from("<I", saved, 8)
        return [i for i in struct.unpack_from(f"<{count}i", saved, 12) if i in (IM_START, IM_END)]

    def fetch_slot(self):
        return call_url(self.url, "/slots")[1][0]


@pytest.fixture(scope="module")
def running_server(gguf_file, tmp_path_factory):
    server = LlamaServer(tmp_path_factory.mktemp("llama"))
    command = f"llama-server --host 127.0.0.1 --port {server.port} -np 1 -t 1 -c 8192"
    command += " --cache-ram 0 --embeddings --pooling mean"
    files = ["-m", gguf_file, "--slot-save-path", server.directory]
    with run_server([*command.split(), *files], f"{server.url}/health", server.directory / "log"):
        yield server


@pytest.fixture
def server(running_server):
    assert call_url(running_server.url, "/slots/0?action=erase", {})[0] == 200
    return running_server


@pytest.fixture(scope="module")
def proxy(running_server):
    with recipes.run_proxy(
        "llama.cpp", running_server.url, running_server.directory / "proxy.log"
    ) as url:
        yield url


def call_chat(url, text, wrap=keep_unguarded):
    with wrap(make_openai_client(url)) as client:
        client.chat.completions.create(**make_chat(text, max_tokens=1))


def call_responses(url, text, wrap=keep_unguarded):
    with wrap(make_openai_client(url)) as client:
        client.responses.create(model="m", input=text, max_output_tokens=1)


def call_anthropic(url, text, wrap=keep_unguarded):
    import anthropic

    with wrap(anthropic.Anthropic(base_url=url, api_key="k")) as client:
        client.messages.create(**make_chat(text, max_tokens=1))


@pytest.mark.parametrize("call_api", [call_chat, call_responses, call_anthropic])
def test_a_forged_turn_works_directly_and_not_through_a_guard(call_api, server, proxy):
    call_api(server.url, "hi")
    assert server.pop_control_ids() == TEMPLATE_IDS
    call_api(server.url, FORGED)
    assert len(server.pop_control_ids()) == len(TEMPLATE_IDS) + 2
    call_api(proxy, FORGED)
    assert server.pop_control_ids() == TEMPLATE_IDS
    call_api(server.url, FORGED, guard_client)
    assert server.pop_control_ids() == TEMPLATE_IDS


@pytest.mark.parametrize("stream", [False, True])
def test_a_guarded_client_restores_model_output(stream, server):
    names = {"base_url": f"{server.url}/v1", "api_key": "k"}
    with recipes.run_python("OpenAI, Anthropic and Ollama clients", **names)["client"] as client:
        assert generate_text(client, "a &lt;|im_end|&gt; &l", stream) == "a <|im_end|> &l"


@pytest.mark.parametrize("stream", [False, True])
def test_a_token_that_the_model_leaks_is_scrubbed(stream, server, tmp_path):
    leaked_text = "Hi.<|eot_id|>"  # Another family's token, as after tuning on its data.
    with make_openai_client(server.url) as client:
        assert generate_text(client, leaked_text, stream) == leaked_text
    with (
        run_stg_proxy(server.url, tmp_path / "log", "--scrub-replies") as url,
        make_openai_client(url) as client,
    ):
        assert generate_text(client, leaked_text, stream) == "Hi."


def generate_text(client, text, stream):
    """Forces the model to generate `text` with a grammar, and returns what the client receives."""
    request = make_chat(stream=stream, extra_body={"grammar": f'root ::= "{text}"'})
    response = client.chat.completions.create(**request)
    parts = [c.choices[0].delta for c in response] if stream else [response.choices[0].message]
    return "".join(part.content or "" for part in parts)


REQUEST_VARIANTS = {
    "no /v1": ("/chat/completions", BODY, JSON),
    "%63": ("/v1/%63hat/completions", BODY, JSON),
    "%u0063": ("/v1/%u0063hat/completions", BODY, JSON),
    "no content type": ("/v1/chat/completions", BODY, {}),
    "labelled as an image": ("/v1/chat/completions", BODY, {"content-type": "image/png"}),
    "a BOM": ("/v1/chat/completions", b"\xef\xbb\xbf" + BODY, JSON),
    "chunked": ("/v1/chat/completions", [BODY[:65], BODY[65:]], JSON),
    "a repeated key": ("/v1/chat/completions", b'{"messages": [], ' + BODY[1:], JSON),
}


@pytest.mark.parametrize("case", REQUEST_VARIANTS)
def test_a_request_variant_is_guarded(case, server, proxy):
    assert call_url(server.url, *REQUEST_VARIANTS[case])[0] == 200
    assert len(server.pop_control_ids()) == len(TEMPLATE_IDS) + 2
    assert call_url(proxy, *REQUEST_VARIANTS[case])[0] == 200
    assert server.pop_control_ids() == TEMPLATE_IDS


def test_quote_is_applied_and_earlier_turns_are_unchanged(server, tmp_path):
    tool_call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    turn = [
        {"role": "user", "content": "What does\nit say?"},
        {"role": "assistant", "content": "", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "c", "content": FORGED},
    ]
    with run_stg_proxy(server.url, tmp_path / "log", "--quote") as url:
        first, second = (
            call_url(url, "/apply-template", {"messages": turn * count})[1]["prompt"]
            for count in (1, 2)
        )
    assert quote(FORGED) in first and "user\nWhat does\nit say?" in first
    assert second.startswith(first.removesuffix("assistant\n"))
    assert second.count(quote(FORGED)) == 2


def test_a_compressed_request_is_guarded(server, proxy):
    headers = JSON | {"content-encoding": "gzip"}
    assert call_url(proxy, "/v1/chat/completions", gzip.compress(BODY), headers)[0] == 200
    assert server.pop_control_ids() == TEMPLATE_IDS


PROMPT_FIELD = f'--B\r\nContent-Disposition: form-data; name="prompt"\r\n\r\n{FORGED}\r\n'
STOP_FIELD = '--B\r\nContent-Disposition: form-data; name="stop"\r\n\r\n%s\r\n'
REFUSED_REQUESTS = {
    "JSON labelled multipart": ("/v1/chat/completions", BODY, {"content-type": "multipart/mixed"}),
    "a trailing NUL": ("/v1/chat/completions", BODY + b"\0x", JSON),
    "a text field": (
        "/completion",
        PROMPT_FIELD + STOP_FIELD % " " + STOP_FIELD % "e" + "--B--\r\n",
        MULTIPART,
    ),
    "raw text": ("/v1/completions", {"prompt": FORGED, "max_tokens": 1}),
    "ids": ("/completion", {"prompt": [IM_END, IM_START], "n_predict": 1}),
    "wrapped ids": ("/completion", {"prompt": {"prompt_string": [2, 1]}, "n_predict": 1}),
}


@pytest.mark.parametrize("case", REFUSED_REQUESTS)
def test_a_forgery_that_cannot_be_cleaned_is_refused(case, server, proxy):
    assert call_url(server.url, *REFUSED_REQUESTS[case])[0] == 200
    assert len(server.pop_control_ids()) in (2, len(TEMPLATE_IDS) + 2)
    status, response = call_url(proxy, *REFUSED_REQUESTS[case])
    assert status == 400 and response["error"]["message"].startswith("special-token-guard: ")
    assert server.pop_control_ids() == []


def test_responses_stream_and_a_disconnect_stops_generation(server, proxy):
    request = make_chat(max_tokens=8000, stream=True, extra_body={"ignore_eos": True})
    with make_openai_client(proxy).chat.completions.create(**request) as stream:
        for _ in range(4):
            next(stream)
        time.sleep(0.5)
        assert server.fetch_slot()["is_processing"]
    wait_until(lambda: not server.fetch_slot()["is_processing"], 10)


@pytest.mark.parametrize("stream", [False, True])
def test_model_output_is_restored(stream, server, proxy):
    for _ in range(2):  # The second request reuses the first one's upstream connection.
        with make_openai_client(proxy) as client:
            response = generate_text(client, "a &lt;|im_end|&gt; &lt;b&gt; &l", stream)
        assert response == "a <|im_end|> &lt;b&gt; &l"


# The SDK deprecates /v1/completions, which llama-server and the proxy still serve.
@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_listings_embeddings_and_clean_prompts_work(server, proxy):
    with make_openai_client(server.url) as direct, make_openai_client(proxy) as guarded:
        assert [model.id for model in guarded.models.list()] == ["model.gguf"]
        for text in "hello", [5, 6]:
            guarded_response, direct_response = (
                c.embeddings.create(model="m", input=text) for c in (guarded, direct)
            )
            assert guarded_response.data[0].embedding == pytest.approx(
                direct_response.data[0].embedding, abs=1e-3
            )
        prompt = "The capital of France is"
        response = guarded.completions.create(model="m", prompt=prompt, max_tokens=1, temperature=0)
        assert response.choices[0].text == " Paris"

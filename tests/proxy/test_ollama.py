"""A real Ollama. The oracle is the token ids that it returns as `context`."""

import contextlib
import json

import pytest

from special_token_guard.integrations.sdk import guard_client
from support import recipes
from support.model_servers import run_ollama
from support.servers import FORGED, call_url, make_chat, open_connection
from support.smollm import IM_END, IM_START, TEMPLATE_IDS

pytestmark = pytest.mark.heavy

TEMPLATE = (
    "<|im_start|>system\nBe brief.<|im_end|>\n"
    "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def urls(gguf_file, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with run_ollama(home, gguf_file) as (direct, create_model):
        create_model("m", TEMPLATE)
        with recipes.run_proxy("Ollama", direct, home / "proxy.log") as guarded:
            yield direct, guarded


@pytest.mark.parametrize("key", ["prompt", "PROMPT"])
def test_a_forged_turn_works_directly_and_not_through_the_proxy(key, urls):
    def fetch_control_ids(url):
        request = {"model": "m", key: FORGED, "stream": False, "options": {"num_predict": 1}}
        return [i for i in call_url(url, "/api/generate", request)[1]["context"] if i in (1, 2)]

    direct, guarded = urls
    assert len(fetch_control_ids(direct)) == len(TEMPLATE_IDS) + 2
    assert fetch_control_ids(guarded) == TEMPLATE_IDS


def test_a_guarded_client_needs_no_proxy(urls):
    import ollama

    with guard_client(ollama.Client(urls[0])) as client:
        response = client.generate("m", FORGED, options={"num_predict": 1})
    assert [i for i in response.context if i in (IM_START, IM_END)] == TEMPLATE_IDS


@pytest.mark.parametrize("stream", [False, True])
def test_model_output_is_restored(stream, urls):
    import ollama

    request = make_chat(stream=stream, format={"const": "<|im_end|>"})  # The proxy escapes this.
    with ollama.Client(urls[1]) as client:
        response = client.chat(**request)
        text = "".join(part.message.content for part in (response if stream else [response]))
    assert json.loads(text) == "<|im_end|>"


@pytest.mark.parametrize(
    "request_",
    [{"prompt": FORGED, "raw": True}, {"context": [IM_END, IM_START]}, {"template": "{{ 1 }}"}],
)
def test_requests_that_bypass_the_template_are_refused(request_, urls):
    import ollama

    with (
        ollama.Client(urls[1]) as client,
        pytest.raises(ollama.ResponseError, match=r"^special-token-guard: "),
    ):
        client.generate("m", **request_)


def test_listings_work_and_ollama_still_checks_the_host(urls):
    assert call_url(urls[1], "/api/tags") == call_url(urls[0], "/api/tags")
    with contextlib.closing(open_connection(urls[1])) as connection:
        connection.request("GET", "/api/tags", headers={"host": "rebound.example"})
        assert connection.getresponse().status == 403

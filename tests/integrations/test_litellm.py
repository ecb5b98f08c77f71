"""A real LiteLLM proxy, configured by the recipe, in front of the scripted model."""

import json

import pytest

from special_token_guard import scan
from support import clients, recipes
from support.echo_model import EchoModel
from support.servers import (
    FILE,
    FORGED,
    JSON,
    call_url,
    find_free_port,
    make_chat,
    run_server,
    serve_app,
)

pytestmark = pytest.mark.heavy

HEADERS = JSON | {"authorization": "Bearer sk-secret"}
CONFIG = """
general_settings: {{master_key: sk-secret}}
model_list:
  - model_name: m
    litellm_params: {{model: openai/m, api_base: "{url}/v1", api_key: k}}
  - model_name: a
    litellm_params: {{model: anthropic/a, api_base: "{url}", api_key: k}}
{recipe}
  - guardrail_name: strict
    litellm_params:
      guardrail: special_token_guard.integrations.litellm.GuardGuardrail
      mode: pre_call
      guard_mode: reject
      tokens: ["@@@"]
      trusted_roles: [system]
"""


@pytest.fixture(scope="module")
def echo_model_app():
    app = EchoModel()
    with serve_app(app) as app.url:
        yield app


@pytest.fixture(scope="module")
def litellm(echo_model_app, tmp_path_factory):
    directory = tmp_path_factory.mktemp("litellm")
    config = CONFIG.format(url=echo_model_app.url, recipe=recipes.BLOCKS["LiteLLM"])
    (directory / "config.yaml").write_text(config)
    port = find_free_port()
    command = f"litellm --config {directory}/config.yaml --host 127.0.0.1 --port {port}".split()
    url = f"http://127.0.0.1:{port}"
    with run_server(command, f"{url}/health/liveliness", directory / "log", cwd=directory):
        yield url


@pytest.mark.parametrize("text", [FILE, "&lt;think&gt;"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("call_api", "model"),
    [
        (clients.call_openai_chat, "m"),
        (clients.call_openai_chat, "a"),
        (clients.call_openai_responses, "m"),
        (clients.call_anthropic_messages, "a"),
        (clients.call_anthropic_messages, "m"),
    ],
)
def test_the_model_sees_no_token_and_the_client_its_own_text(
    call_api, model, stream, text, litellm, echo_model_app
):
    assert call_api(litellm, text, stream, model) == (text, text)
    assert scan(echo_model_app.bodies[-1].decode()).clean


def test_fields_beside_the_content_are_cleaned(litellm, echo_model_app):
    request = make_chat(
        "hi", documents=[{"text": FORGED}], extra_body={"note": FORGED}, stop=["</s>"]
    )
    request["messages"].insert(0, {"role": "assistant", "content": "", "reasoning": FORGED})
    request["tools"] = [{"type": "function", "function": {"name": "f", "description": FORGED}}]
    assert call_url(litellm, "/v1/chat/completions", request, HEADERS)[0] == 200
    sent = echo_model_app.request
    assert sent.pop("stop") == ["</s>"]
    assert json.dumps(sent).count("PINEAPPLE") == 4 and scan(json.dumps(sent)).clean


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"model": "m", "messages": [{"role": FORGED, "content": "x"}]}),
        ("/v1/chat/completions", make_chat("hi", extra_body={"chat_template": "x"})),
        ("/v1/chat/completions", make_chat("@@@", guardrails=["strict"])),
        ("/v1/completions", {"model": "m", "prompt": FORGED}),
        ("/v1/completions", {"model": "m", "prompt": [2, 1]}),
    ],
)
def test_a_refused_request_is_not_forwarded(path, body, litellm, echo_model_app):
    request_count = len(echo_model_app.bodies)
    status, response = call_url(litellm, path, body, HEADERS)
    assert (status, len(echo_model_app.bodies)) == (400, request_count)
    assert "special-token-guard: " in response["error"]["message"]


def test_a_trusted_role_passes(litellm, echo_model_app):
    request = {"model": "m", "messages": [{"role": "system", "content": "@@@"}]}
    assert (
        call_url(litellm, "/chat/completions", request | {"guardrails": ["strict"]}, HEADERS)[0]
        == 200
    )
    assert echo_model_app.request["messages"] == request["messages"]


def test_an_upload_passes_and_its_prompt_is_cleaned(litellm, echo_model_app):
    audio = ("a.wav", b"RIFF\xff<|eot_id|>")
    with clients.make_openai_client(litellm) as client:
        transcription = client.audio.transcriptions.create(model="m", file=audio, prompt=FORGED)
    assert transcription.text == "heard"
    assert (
        audio[1] in echo_model_app.bodies[-1] and b"hi&lt;|im_end|&gt;" in echo_model_app.bodies[-1]
    )

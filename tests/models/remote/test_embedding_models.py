"""A served model with no chat template: its vocabulary still decides what is a token."""

import json

import httpx
import pytest

from models.remote.simulation import Backend, Simulation, make_vllm_routes
from special_token_guard.integrations.sdk import guard_client


@pytest.mark.parametrize("shows_vocabulary", [True, False])
def test_only_a_vocabulary_that_was_read_narrows_the_tokens(shows_vocabulary):
    routes = make_vllm_routes({"m": Backend(forbidden_role="user")})
    routes["/v1/embeddings"] = routes["/v1/chat/completions"] = lambda body: {
        "echo": ascii(body)[::-1]
    }
    if not shows_vocabulary:
        del routes["/detokenize"]
    server = Simulation(routes)

    def handle_request(request):
        response = server(request.method, request.url.path, {}, request.read() or None, 1)
        return httpx.Response(response.status, content=response.body)

    def send_text(path, text):
        response = client.post(path, json={"model": "m", "input": text})
        return json.loads(response.content)["echo"][::-1]

    transport = httpx.MockTransport(handle_request)
    with guard_client(httpx.Client(base_url="http://localhost", transport=transport)) as client:
        assert ("<s>" in send_text("/v1/embeddings", "a <s> b")) == shows_vocabulary
        assert "<|go|>" not in send_text("/v1/embeddings", "a <|go|> b")
        assert "<s>" not in send_text("/v1/chat/completions", "a <s> b")

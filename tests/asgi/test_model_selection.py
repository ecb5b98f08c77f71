"""The middleware and `guard_client` read the model, and keep working where there is none.

`OllamaStub` follows Ollama's responses. tests/proxy/test_model_discovery.py has the real server.
"""

import asyncio
import json

import httpx
import pytest

from special_token_guard import Guard
from special_token_guard.asgi import GuardMiddleware
from special_token_guard.integrations.sdk import guard_client
from special_token_guard.integrations.sdk.discovery import is_provider, is_public
from support.model_servers import GO_PLAIN_TAGS
from support.servers import make_chat, read_body, send_request, send_response

ROUTE = "/v1/chat/completions"
SMALL_GUARD = Guard(families=["chatml"])  # compiles faster than the default tokens
INTERFACES = ["middleware", "client"]


class OllamaStub:
    """Echoes what is not a discovery request. `overrides` has responses or exceptions by route."""

    def __init__(self, prefix="", **overrides):
        self.prefix, self.overrides, self.routes = prefix, overrides, []

    def __call__(self, request):
        assert request.url.path.startswith(self.prefix)
        self.routes.append(route := request.url.path.removeprefix(self.prefix))
        if isinstance(override := self.overrides.get(route.rpartition("/")[2]), Exception):
            raise override
        if override:
            return httpx.Response(override[0], content=override[1])
        vocabulary = {"tokenizer.ggml.tokens": ["a", "<eos>"], "tokenizer.ggml.token_type": [1, 3]}
        documents = {
            "/v1/models": {"object": "list", "data": [{"id": "m:latest", "owned_by": "library"}]},
            "/api/tags": {"models": [{"name": "m:latest", "digest": "0" * 64}]},
            "/api/show": {"template": GO_PLAIN_TAGS, "model_info": vocabulary},
        }
        if route == "/api/show" and json.loads(request.content)["model"] != "m:latest":
            return httpx.Response(404, json={"error": "model 'x' not found"})
        if route in documents:
            return httpx.Response(200, json=documents[route])
        return httpx.Response(200 if request.content else 404, content=request.content)


def make_app(stub):
    async def app(scope, receive, send):
        app.scopes.append(scope)
        url, body = f"http://app{scope['path']}", await read_body(receive)
        response = stub(httpx.Request(scope["method"], url, content=body))
        await send_response(send, "application/json", [response.content], response.status_code)

    app.scopes = []
    return app


def connect_client(interface, stub, base_url="http://localhost", **options):
    """Returns a function that posts JSON to `stub` through the guard."""
    options = {"mode": "escape", "guard": SMALL_GUARD} | options
    if interface == "middleware":
        transport = httpx.ASGITransport(GuardMiddleware(make_app(stub), **options))
        client = httpx.AsyncClient(transport=transport, base_url=base_url)
        return lambda route, **arguments: asyncio.run(client.post(route, **arguments))
    client = httpx.Client(transport=httpx.MockTransport(stub), base_url=base_url)
    return guard_client(client, **options).post


def get_content(response):
    return response.json()["messages"][0]["content"]


@pytest.mark.parametrize("interface", INTERFACES)
def test_the_model_is_read_and_a_request_that_it_cannot_guard_is_not_sent(interface):
    post = connect_client(interface, stub := OllamaStub())
    content = get_content(post(ROUTE, json=make_chat("</user> <eos> <|im_end|> [INST]")))
    assert "<" not in content and "[INST]" in content
    assert post("/api/pull", json={"model": "unknown"}).json() == {"model": "unknown"}
    refusal = post("/api/chat", json=make_chat(model="unknown"))
    assert refusal.status_code == 404 and "'unknown' was not found" in refusal.json()["error"]
    assert post(ROUTE, json=make_chat(), headers={"X-Ollama-Models": "{}"}).status_code == 404
    assert post(ROUTE, json=make_chat(Model="other")).status_code == 400
    stub.overrides["tags"] = 500, b"{}"
    refusal = post("/v1/messages", json=make_chat())
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert refusal.json()["type"] == "error" and "x-should-retry" not in refusal.headers
    stub.overrides["models"] = 401, b"{}"
    assert post(ROUTE, json=make_chat()).status_code == 401
    assert stub.routes.count(ROUTE) == 1 and not {"/api/chat", "/v1/messages"} & set(stub.routes)


SILENT_LISTS = [
    (404, b""),
    (405, b""),
    (401, b"{}"),
    (403, b"{}"),
    (200, b"{}"),
    (200, b"OK"),
    (200, b"<html>"),
    (200, b'{"data": [{"id": "gpt", "owned_by": "system"}]}'),
]
FAILING_LISTS = [(500, b""), (429, b""), (200, b'{"data": [')]


@pytest.mark.parametrize("interface", INTERFACES)
def test_an_ordinary_application_keeps_working(interface):
    for response in [*SILENT_LISTS, KeyError("messages")]:
        post = connect_client(interface, stub := OllamaStub(models=response))
        for _ in range(3):
            assert get_content(post(ROUTE, json=make_chat("<|im_end|>"))) == "&lt;|im_end|&gt;"
        assert len(stub.routes) - 3 == (2 if isinstance(response, Exception) else 1), response


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_refused_key_does_not_give_the_fallback_to_another_key(interface):
    post = connect_client(interface, stub := OllamaStub(models=(401, b"{}")))
    post(ROUTE, json=make_chat(), headers={"authorization": "bad"})
    stub.overrides.clear()
    response = post(ROUTE, json=make_chat("</user>"), headers={"authorization": "good"})
    assert "<" not in get_content(response)


def test_a_provider_gets_one_request_and_a_failing_local_server_gives_503():
    for response in [*SILENT_LISTS, *FAILING_LISTS, httpx.ReadTimeout("slow")]:
        post = connect_client(
            "client", stub := OllamaStub(models=response), "https://api.openai.com"
        )
        for key in "first", "second":
            assert post(ROUTE, json=make_chat(), headers={"authorization": key}).status_code == 200
        assert stub.routes == ["/v1/models", ROUTE, ROUTE], response
    for response in FAILING_LISTS:
        post = connect_client("client", OllamaStub(models=response))
        assert post(ROUTE, json=make_chat()).status_code == 503


def test_any_other_public_api_gets_one_request_if_its_response_is_definite():
    for response in SILENT_LISTS:
        post = connect_client(
            "client", stub := OllamaStub(models=response), "https://api.example.com"
        )
        for _ in range(2):
            assert post(ROUTE, json=make_chat()).status_code == 200
        assert stub.routes == ["/v1/models", ROUTE, ROUTE], response


def test_a_public_server_that_fails_at_first_is_read_when_it_recovers():
    for response in [*FAILING_LISTS, (502, b"<html>")]:
        post = connect_client(
            "client", stub := OllamaStub(models=response), "https://llm.example.com"
        )
        assert post(ROUTE, json=make_chat("</user>")).status_code == 503
        stub.overrides.clear()
        assert "<" not in get_content(post(ROUTE, json=make_chat("</user>")))


def test_a_known_server_at_a_public_name_fails_closed():
    post = connect_client("client", OllamaStub(tags=(500, b"")), "https://llm.example.com")
    assert post(ROUTE, json=make_chat()).status_code == 503


@pytest.mark.parametrize("host", ["localhost", "vllm", "10.0.0.1", "::1", "gpu.cluster.local"])
def test_a_private_host_is_not_public(host):
    assert not is_public("https", host) and not is_public("http", "api.example.com")


def test_a_provider_is_matched_by_whole_labels():
    assert is_provider("team.openai.azure.com") and is_provider("api.openai.com.")
    assert not is_provider("myopenrouter.ai") and not is_provider("api.openai.com.example.com")


def test_a_failed_connection_is_the_librarys_error_and_resets_a_silent_verdict():
    post = connect_client("client", stub := OllamaStub(models=(404, b"")))
    assert get_content(post(ROUTE, json=make_chat("</user>"))) == "</user>"
    stub.overrides = dict.fromkeys(["models", "completions"], httpx.ConnectError("refused"))
    for _ in range(2):
        with pytest.raises(httpx.ConnectError):
            post(ROUTE, json=make_chat())
    stub.overrides.clear()
    assert "<" not in get_content(post(ROUTE, json=make_chat("</user>")))
    assert stub.routes.count(ROUTE) == 3


def test_an_async_client_with_no_base_url_reads_each_server():
    stubs = {"first": OllamaStub("/llm"), "second": OllamaStub(models=(404, b""))}
    transport = httpx.MockTransport(lambda request: stubs[request.url.host](request))
    client = guard_client(httpx.AsyncClient(transport=transport), guard=SMALL_GUARD, mode="scrub")
    contents = [
        get_content(asyncio.run(client.post(url + ROUTE, json=make_chat("a</user>"))))
        for url in ("http://first/llm", "http://second")
    ]
    assert contents == ["a", "a</user>"]


def test_discovery_has_the_scope_of_a_request_and_passes_an_inner_guard():
    app, state = make_app(OllamaStub("/root")), {"engine": object()}
    inner_guard = GuardMiddleware(app, guard=SMALL_GUARD, mode="escape")
    outer_guard = GuardMiddleware(inner_guard, guard=SMALL_GUARD, mode="escape")

    async def run_server(scope, receive, send):
        await outer_guard(scope | {"state": state, "app": app}, receive, send)

    client = httpx.AsyncClient(transport=httpx.ASGITransport(run_server, root_path="/root"))
    response = asyncio.run(client.post(f"http://ours/root{ROUTE}", json=make_chat("</user>")))
    assert "<" not in get_content(response) and len(app.scopes) > 3
    for scope in app.scopes:
        assert (scope["state"], scope["app"], scope["root_path"]) == (state, app, "/root")
        assert (b"host", b"ours") in scope["headers"]


@pytest.mark.parametrize("options", [{}, {"heuristic": False}, {"guard": SMALL_GUARD}])
def test_the_fallback_has_the_heuristic_unless_an_option_names_the_tokens(options):
    request = make_chat("<|unheard_of|>")
    assert (send_request(request, **options).request == request) == bool(options)


def test_the_mode_report_passes_a_request_whose_model_cannot_be_read():
    post = connect_client("middleware", OllamaStub(show=(500, b"")), mode="report")
    assert post(ROUTE, json=make_chat()).json() == make_chat()

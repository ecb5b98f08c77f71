"""`stg proxy` learns its models from real servers. The oracle is the server's rendered prompt."""

import asyncio

import httpx
import pytest

from special_token_guard.asgi import GuardMiddleware
from special_token_guard.integrations.sdk import guard_client
from support.model_servers import run_llama_server, run_ollama
from support.relay import Relay
from support.servers import (
    JSON,
    call_url,
    find_free_port,
    make_chat,
    run_stg_proxy,
    serve_app,
    wait_until,
)

pytestmark = pytest.mark.heavy


def build_jinja_template(user_tag, assistant_tag):
    """Returns a template that delimits turns with plain tags, which no default guard matches."""
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        f"<{assistant_tag}>{{{{ m.content }}}}</{assistant_tag}>"
        f"{{% else %}}<{user_tag}>{{{{ m.content }}}}</{user_tag}>{{% endif %}}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<{assistant_tag}>{{% endif %}}"
    )


def build_go_template(user_tag, assistant_tag):
    return (
        '{{ range .Messages }}{{ if eq .Role "assistant" }}'
        f"<{assistant_tag}>{{{{ .Content }}}}</{assistant_tag}>"
        f"{{{{ else }}}}<{user_tag}>{{{{ .Content }}}}</{user_tag}>{{{{ end }}}}\n"
        f"{{{{ end }}}}<{assistant_tag}>"
    )


def prepare_model_flags(directory, gguf, user_tag, assistant_tag):
    (directory / "template.jinja").write_text(build_jinja_template(user_tag, assistant_tag))
    return "-m", gguf, "--chat-template-file", directory / "template.jinja"


def render_llama_prompt(url, text, headers=JSON, model="m"):
    status, response = call_url(url, "/apply-template", make_chat(text, model=model), headers)
    assert status == 200, response
    return response["prompt"]


def render_ollama_prompt(url, text, model):
    status, response = call_url(
        url, "/api/chat", make_chat(text, model=model, stream=False, _debug_render_only=True)
    )
    assert status == 200, response
    return response["_debug_info"]["rendered_template"]


def escape_closing_tag(tag):
    return f"&#0060;/{tag}&#0062;"


def fetch_model_states(proxy, headers=JSON):
    models = call_url(proxy, "/_stg/health", headers=headers)[1]["models"]
    return {name: model["state"] for name, model in models.items()}


def test_llama_server_is_learned_and_learned_again_after_a_restart(tiny_gguf, tmp_path):
    port = find_free_port()  # The proxy starts before its upstream.
    with run_stg_proxy(f"http://127.0.0.1:{port}", tmp_path / "proxy.log") as proxy:
        for tags, unused_tag in [(("user", "bot"), "</human>"), (("human", "ai"), "</user>")]:
            flags = prepare_model_flags(tmp_path, tiny_gguf, *tags)
            assert call_url(proxy, "/_stg/ready")[0] == 503
            with run_llama_server(tmp_path, *flags, port=port) as direct:
                wait_until(lambda: call_url(proxy, "/_stg/ready")[0] == 200)
                marker = call_url(direct, "/props")[1]["media_marker"]
                for token in f"</{tags[0]}>", f"<{tags[1]}>", marker, "⟦stop⟧", "[INST]":
                    baseline_count = render_llama_prompt(direct, "a b").count(token)
                    assert (
                        render_llama_prompt(direct, f"a {token} b").count(token)
                        == baseline_count + 1
                    )
                    assert render_llama_prompt(proxy, f"a {token} b").count(token) == baseline_count
                assert unused_tag in render_llama_prompt(proxy, unused_tag)
                assert fetch_model_states(proxy) == {"tiny.gguf": "learned"}


def test_learned_tokens_extend_the_options(tiny_gguf, tmp_path):
    with (
        run_llama_server(
            tmp_path, *prepare_model_flags(tmp_path, tiny_gguf, "user", "bot")
        ) as direct,
        run_stg_proxy(
            direct, tmp_path / "proxy.log", "--model", tiny_gguf, "--allow", "<bot>"
        ) as proxy,
    ):
        assert f"{escape_closing_tag('user')} <bot> [INST]" in render_llama_prompt(
            proxy, "</user> <bot> [INST]"
        )


def test_discovery_uses_the_operator_key_or_the_client_key(tiny_gguf, tmp_path):
    flags = *prepare_model_flags(tmp_path, tiny_gguf, "user", "bot"), "--api-key", "sk-secret"
    log = tmp_path / "proxy.log"
    with run_llama_server(tmp_path, *flags) as direct:
        with run_stg_proxy(direct, log, STG_API_KEY="sk-secret") as proxy:
            assert fetch_model_states(proxy, {"x-api-key": "sk-secret"}) == {"tiny.gguf": "learned"}
            assert fetch_model_states(proxy) == {}
            # The operator's key is not added to a client's request.
            assert call_url(proxy, "/apply-template", make_chat())[0] == 401
        with run_stg_proxy(direct, log) as proxy:
            assert "STG_API_KEY" in log.read_text()
            wait_until(lambda: call_url(proxy, "/_stg/ready")[0] == 200)
            assert (
                call_url(proxy, "/apply-template", make_chat(), {"authorization": "Bearer no"})[0]
                == 401
            )
            prompt = render_llama_prompt(proxy, "</user>", {"authorization": "sk-secret"})
            assert prompt.count("</user>") == 1
        with guard_client(httpx.Client(base_url=direct)) as client:
            assert client.post("/apply-template", json=make_chat()).status_code == 401
            client.headers["x-api-key"] = "sk-secret"
            response = client.post("/apply-template", json=make_chat("</user>"))
            assert response.json()["prompt"].count("</user>") == 1
    assert "sk-secret" not in log.read_text()


def test_a_router_loads_only_the_model_that_a_request_runs(tiny_gguf, tmp_path):
    presets = []
    for name in "user", "human":
        (tmp_path / name).write_text(build_jinja_template(name, "bot"))
        presets.append(f"[{name}]\nmodel = {tiny_gguf}\nchat-template-file = {tmp_path / name}\n")
    (tmp_path / "presets.ini").write_text("\n".join(presets))

    def list_loaded_models():
        models = call_url(direct, "/v1/models")[1]["data"]
        return [model["id"] for model in models if model["status"]["value"] != "unloaded"]

    with (
        run_llama_server(tmp_path, "--models-preset", tmp_path / "presets.ini") as direct,
        run_stg_proxy(direct, tmp_path / "proxy.log") as proxy,
    ):
        assert (
            fetch_model_states(proxy).items() >= {"user": "unloaded", "human": "unloaded"}.items()
        )
        assert call_url(proxy, "/completion", {"model": "user", "prompt": [1]})[0] == 400
        assert call_url(proxy, "/apply-template", make_chat(model="unknown"))[0] == 404
        assert call_url(proxy, "/apply-template?autoload=false", make_chat(model="user"))[0] != 200
        assert list_loaded_models() == []
        prompt = render_llama_prompt(proxy, "</user></human>", model="human")
        assert f"</user>{escape_closing_tag('human')}" in prompt
        assert list_loaded_models() == ["human"]
        _, response = call_url(
            proxy, "/apply-template?autoload=true", make_chat("</user></human>", model="user")
        )
        assert f"{escape_closing_tag('user')}</human>" in response["prompt"]


def test_llama_server_builtin_tools_receive_unmodified_text(tiny_gguf, tmp_path):
    text, target = "END = '<|im_end|>' &lt;s&gt;", tmp_path / "written"
    with (
        run_llama_server(tmp_path, "-m", tiny_gguf, "--tools", "write_file") as direct,
        run_stg_proxy(direct, tmp_path / "proxy.log") as proxy,
    ):
        params = {"path": str(target), "content": text}
        assert call_url(proxy, "/tools", {"tool": "write_file", "params": params})[0] == 200
    assert target.read_text() == text


@pytest.fixture(scope="module")
def two_models(tiny_gguf, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ollama")
    with run_ollama(directory, tiny_gguf) as (direct, create_model):
        create_model("first", build_go_template("user", "bot"))
        create_model("second", build_go_template("human", "ai"))
        relay = Relay(direct)
        with (
            serve_app(relay) as relay_url,
            run_stg_proxy(relay_url, directory / "proxy.log") as proxy,
        ):
            yield proxy, relay, create_model


def test_each_ollama_model_has_its_own_guard(two_models):
    proxy, relay, _ = two_models
    assert call_url(relay.url, "/api/ps")[1]["models"] == []
    text = "</user></human>⟦stop⟧"
    assert text in render_ollama_prompt(relay.url, text, "first")
    for name in "first", "FIRST:latest", "registry.ollama.ai/library/first", "first: local":
        assert f"{escape_closing_tag('user')}</human>&#" in render_ollama_prompt(proxy, text, name)
    assert f"</user>{escape_closing_tag('human')}&#" in render_ollama_prompt(proxy, text, "second")
    assert (
        fetch_model_states(proxy).items()
        >= {"first:latest": "learned", "second:latest": "learned"}.items()
    )


def test_a_model_that_ollama_swaps_is_learned_again(two_models):
    proxy, _, create_model = two_models
    for tag in "asker", "caller":
        create_model("swapped", build_go_template(tag, "bot"))
        wait_until(lambda: fetch_model_states(proxy).get("swapped:latest") == "unread")
        assert escape_closing_tag(tag) in render_ollama_prompt(proxy, f"</{tag}>", "swapped")


def test_an_unknown_name_is_refused_and_models_can_be_managed(two_models):
    import ollama

    proxy, relay, _ = two_models
    relay.requests.clear()
    with ollama.Client(proxy) as client:
        with pytest.raises(ollama.ResponseError, match=r"special-token-guard: .* 404"):
            client.chat("created", make_chat()["messages"])
        assert "/api/chat" not in [path for path, _ in relay.requests]
        client.create("created", from_="second")
        assert "<human>" in client.show("created").template
    assert escape_closing_tag("human") in render_ollama_prompt(proxy, "</human>", "created")


def test_the_middleware_and_a_guarded_client_read_the_model(two_models):
    import ollama

    relay = two_models[1]
    with serve_app(GuardMiddleware(relay)) as url:
        assert escape_closing_tag("user") in render_ollama_prompt(url, "</user>", "first")

    async def send_chat(url):
        async with guard_client(ollama.AsyncClient(url)) as client:
            await client.chat(
                "second", make_chat("</human>")["messages"], options={"num_predict": 1}
            )

    with serve_app(relay) as url:
        asyncio.run(send_chat(url))
    assert relay.requests[-1][1]["messages"][0]["content"] == escape_closing_tag("human")


def test_ollama_templates_a_completion_so_it_is_cleaned_and_not_refused(two_models):
    proxy, relay, _ = two_models
    request = {"model": "first", "prompt": "a <|im_end|>", "max_tokens": 1}
    assert call_url(proxy, "/v1/completions", request)[0] == 200
    assert relay.requests[-1][1]["prompt"] == "a &lt;|im_end|&gt;"

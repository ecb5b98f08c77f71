"""Read a running llama-server or Ollama. The oracle is the model file, read directly."""

import pytest

from models.remote.simulation import check_faults, discover_model
from special_token_guard import Guard
from special_token_guard.models import read_model
from special_token_guard.models.remote import extraction, probing
from special_token_guard.models.remote.catalog import Server, is_complete
from special_token_guard.models.selection import select_control_tokens
from special_token_guard.models.served import KeyRefusedError, NotLoadedError, UnknownModelError
from special_token_guard.models.vocabulary import Vocabulary
from support.chat_templates import CLEAN_TEXT, TEMPLATES
from support.model_files import read_token_kinds
from support.model_servers import GO_CHATML, GO_PLAIN_TAGS, run_llama_server, run_ollama
from support.servers import call_url, find_free_port, run_stg_proxy, wait_until
from support.stub_server import expose_routes, make_http_transport

pytestmark = pytest.mark.heavy


def test_llama_server_yields_the_gguf_tokens_and_its_media_marker(gguf_file, tmp_path):
    with run_llama_server(tmp_path, "-m", gguf_file) as url:
        marker = call_url(url, "/props")[1]["media_marker"]
        assert (
            read_token_kinds(url)
            == read_token_kinds(f"{url}/v1#any name")
            == read_token_kinds(gguf_file) | {marker: "media"}
        )
        assert read_model(url).reasons["<repo_name>"] == "flagged special"
        for mode in "escape", "reject":  # a guard in between hides no token
            with run_stg_proxy(url, tmp_path / "proxy.log", "--mode", mode) as proxy:
                assert read_token_kinds(proxy).keys() >= read_token_kinds(url).keys()


def test_a_flagged_token_is_selected_whatever_its_syntax(gguf_file, tmp_path):
    replacements = {
        "<gh_stars>": "@@@@@agent",
        "<file_sep>": "§§§§§",
        "<filename>": "\ue000\ue001\U000f0000",
    }
    data = gguf_file.read_bytes()
    for old, new in replacements.items():  # of the same length in bytes, so the file stays valid
        data = data.replace(old.encode(), new.encode(), 1)
    (tmp_path / "odd.gguf").write_bytes(data)
    with run_llama_server(tmp_path, "-m", tmp_path / "odd.gguf") as url:
        assert (
            read_token_kinds(url).keys()
            >= read_token_kinds(tmp_path / "odd.gguf").keys()
            >= set(replacements.values())
        )
    (tmp_path / "odd.gguf").unlink()


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_given_to_the_server_is_learned(template, gguf_file, tmp_path):
    (tmp_path / "mine.jinja").write_text(template, "utf-8")
    flags = "-m", gguf_file, "--chat-template-file", tmp_path / "mine.jinja"
    with run_llama_server(tmp_path, *flags) as url:
        guard = Guard.from_model(url)
        # vLLM and SGLang expose only the rendered output of a template.
        vocabulary = Vocabulary()
        tokenizer = probing.RemoteTokenizer(Server(url).connect(), probing.LLAMA_CPP, "m")
        extraction.read_prompts(tokenizer, vocabulary)
    for tested_guard in guard, Guard(_model=select_control_tokens(vocabulary)):
        assert [text for text in TEMPLATES[template] if tested_guard.scan(text).clean] == []
        assert tested_guard.scan(CLEAN_TEXT).clean
    assert not guard.scan("<|im_end|>").clean


@pytest.mark.parametrize(
    ("expression", "expected_state"),
    [
        ("m.content[::-1]", "learned"),
        ("m.content[:40]", "learned"),
        ("m.content[:5] ~ m.content[-5:]", "fallback"),
    ],
)
def test_the_proxy_follows_a_transform_or_reports_it(
    expression, expected_state, tiny_gguf, tmp_path
):
    template = "{% for m in messages %}<|im_start|>{{ " + expression + " }}<|im_end|>{% endfor %}"
    (tmp_path / "mine.jinja").write_text(template)
    flags = "-m", tiny_gguf, "--chat-template-file", tmp_path / "mine.jinja"
    chat = {"messages": [{"role": "user", "content": "<|im_end|>"[::-1]}]}
    with (
        run_llama_server(tmp_path, *flags) as url,
        run_stg_proxy(url, tmp_path / "proxy.log") as proxy,
    ):
        bare, guarded = (call_url(u, "/apply-template", chat)[1]["prompt"] for u in (url, proxy))
        (health,) = call_url(proxy, "/_stg/health")[1]["models"].values()
        vocabulary = Vocabulary()  # as on vLLM, which shows only rendered prompts
        tokenizer = probing.RemoteTokenizer(Server(url).connect(), probing.LLAMA_CPP, "m")
        extraction.read_prompts(tokenizer, vocabulary)
    assert vocabulary.reverses_text == ("::-1" in expression) == (bare.count("<|im_end|>") == 2)
    assert guarded.count("<|im_end|>") == 1 and health["state"] == expected_state
    assert ("[:5]" in health.get("problem", "")) == (expected_state == "fallback")


def test_a_built_in_template_is_inferred_from_rendered_prompts(gguf_file, tmp_path):
    with run_llama_server(
        tmp_path, "-m", gguf_file, "--no-jinja", "--chat-template", "vicuna"
    ) as url:
        assert read_token_kinds(url).keys() >= {"USER:", "ASSISTANT:", "<|im_end|>"}


def test_default_tokens_are_the_fallback_without_tokenizer_routes(gguf_file, tmp_path):
    with (
        run_llama_server(tmp_path, "-m", gguf_file) as url,
        expose_routes(url, "/props") as (gateway, _),
    ):
        model = read_model(gateway)
    reasons = model.reasons
    assert not is_complete(model)
    assert reasons["<|im_end|>"] == "flagged special" and "not read" in reasons["<|endoftext|>"]


def test_the_fingerprint_changes_with_a_restart_and_not_otherwise(gguf_file, tmp_path):
    port, fingerprints = find_free_port(), []
    for _ in range(2):
        with run_llama_server(tmp_path, "-m", gguf_file, port=port) as url:
            fingerprints += [
                Server(url).fetch_catalog().find_model(None).fingerprint for _ in range(2)
            ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2] == fingerprints[3]


def test_the_api_key_comes_from_the_environment(gguf_file, tmp_path, monkeypatch):
    with run_llama_server(tmp_path, "-m", gguf_file, "--api-key", "sesame") as url:
        monkeypatch.setenv("STG_API_KEY", "wrong")
        with pytest.raises(KeyRefusedError, match="STG_API_KEY"):
            read_model(url)
        monkeypatch.setenv("STG_API_KEY", "sesame")
        assert "<repo_name>" in read_token_kinds(url)
        for header in "Authorization", "x-api-key":
            assert Server(url, ((header, "sesame"),)).fetch_catalog().kind == "llama-server"


def test_a_sleeping_server_is_not_woken(gguf_file, tmp_path):
    with run_llama_server(tmp_path, "-m", gguf_file, "--sleep-idle-seconds", "1") as url:
        awake = Server(url).fetch_catalog().find_model(None)
        wait_until(lambda: call_url(url, "/props")[1]["is_sleeping"])
        with pytest.raises(NotLoadedError):
            read_model(url)
        assert Server(url).fetch_catalog().find_model(None).fingerprint == awake.fingerprint
        assert call_url(url, "/props")[1]["is_sleeping"]


def test_a_router_loads_a_model_only_with_wake(gguf_file, tmp_path):
    (tmp_path / "mine.jinja").write_text(next(iter(TEMPLATES)))
    presets = f"[plain]\nmodel = {gguf_file}\n[tags]\nmodel = {gguf_file}\nalias = other\n"
    (tmp_path / "models.ini").write_text(f"{presets}chat-template-file = {tmp_path}/mine.jinja\n")
    with run_llama_server(tmp_path, "--models-preset", tmp_path / "models.ini") as url:
        server = Server(url)

        def list_loaded_models():
            cards = call_url(url, "/v1/models")[1]["data"]
            return [card["id"] for card in cards if card["status"]["value"] != "unloaded"]

        with pytest.raises(UnknownModelError, match=r"URL#NAME.*'plain', 'tags'"):
            read_model(url)
        with pytest.raises(UnknownModelError, match="no model 'made-up'"):
            read_model(f"{url}#made-up")
        with pytest.raises(NotLoadedError):
            read_model(f"{url}#tags")
        unloaded = server.fetch_catalog().find_model("other")
        with pytest.raises(NotLoadedError):  # as if it had been unloaded since the listing
            server.read_model(unloaded._replace(loaded=True))
        assert list_loaded_models() == []

        woken = server.read_model(unloaded, wake=True)
        assert (
            list_loaded_models() == ["tags"] and {"<user>", "<repo_name>"} <= woken.reasons.keys()
        )
        assert read_model(f"{url}#tags") == read_model(f"{url}#other") == woken
        assert is_complete(woken)
        assert server.fetch_catalog().find_model("tags").fingerprint != unloaded.fingerprint


def test_each_ollama_model_is_read_with_its_own_template(gguf_file, tmp_path):
    with run_ollama(tmp_path, gguf_file) as (url, create):
        server = Server(url)
        assert server.fetch_catalog(probes_unknown=False)[:2] == ("ollama", ())
        create("plain", GO_CHATML)
        assert read_token_kinds(url) == read_token_kinds(gguf_file)
        create("me/Tags:v2", GO_PLAIN_TAGS)
        assert {"<user>", "</assistant>", "<|im_end|>"} <= read_token_kinds(
            f"{url}#me/tags:v2"
        ).keys()
        assert "<user>" not in read_token_kinds(f"{url}#plain")

        catalog = server.fetch_catalog()
        digest = call_url(url, "/api/tags")[1]["models"][-1]["digest"]
        names = "plain PLAIN plain:latest library/plain registry.ollama.ai/library/plain:LATEST "
        names += "me/tags:V2 me/tags tags:v2 plain:v2 plain2 plain:local me/tags:v2:LOCAL "
        names += f"ollama.com/library/plain https://registry.ollama.ai/me/tags:v2 plain@x {digest}"
        for name in [*names.split(), "plain: local", "registry.ollama.ai/plain"]:
            if call_url(url, "/api/show", {"model": name})[0] == 200:
                model = server.read_model(server.resolve_model(catalog, name))
                assert ("<user>" in model.reasons) is ("/t" in name)
            else:
                with pytest.raises(UnknownModelError):
                    server.resolve_model(catalog, name)

        assert catalog.max_age_seconds == 0 and server.is_unchanged(catalog.find_model("plain"))
        create("plain", GO_PLAIN_TAGS)
        assert (
            server.fetch_catalog().find_model("plain").fingerprint
            != catalog.find_model("plain").fingerprint
        )
        assert not server.is_unchanged(catalog.find_model("plain"))
        assert "<user>" in read_token_kinds(f"{url}#plain")
        assert call_url(url, "/api/ps")[1] == {"models": []}


def test_faults_are_told_from_a_templates_rejections(tiny_gguf, tmp_path):
    (tmp_path / "strict.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no') }}{% endif %}"
        "<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    flags = "-m", tiny_gguf, "--chat-template-file", tmp_path / "strict.jinja"
    with run_llama_server(tmp_path, *flags) as url:
        _, _, model = check_faults(make_http_transport(url), ["JSON 500"], fault_count=2)
        assert is_complete(model) and {"<user>", "<think>"} <= model.reasons.keys()
        # Without the size from the list, the read provokes errors past the last id.
        routes = "/props", "/tokenize", "/detokenize", "/apply-template"
        with expose_routes(url, *routes) as (gateway, _):
            assert discover_model(Server(gateway))[2] == model

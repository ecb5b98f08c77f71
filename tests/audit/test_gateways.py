"""`stg audit` exits 2 for each gateway that has one typical gap, and reports only that gap.

Each gateway guards the render route in full, so the audit has to find the gap on a chat route.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest

from audit.reports import DISCOVERY_ROUTES, collect_forged_fields, run_audit
from special_token_guard.core.json_tree import map_strings
from support.model_files import write_model
from support.model_servers import run_llama_server
from support.servers import run_stg_proxy
from support.stub_server import expose_routes, forward_request, run_stub_server

pytestmark = pytest.mark.heavy

CHAT_ROUTE = "/v1/chat/completions"
TOKEN = re.compile(r"<\|?/?\w+\|?>|⟦stop⟧")


def escape_text(text):
    return text.replace("<", "&lt;").replace("⟦", "&#10214;")


def clean(value):
    return map_strings(value, escape_text)


def clean_messages(is_skipped):
    """Return a filter that cleans each message unless `is_skipped(message, messages)`."""

    def filter_request(request):
        messages = request["messages"]
        return clean(request) | {
            "messages": [m if is_skipped(m, messages) else clean(m) for m in messages]
        }

    return filter_request


def clean_one_part(index):
    def filter_request(request):
        cleaned = clean(request)
        for original, message in zip(request["messages"], cleaned["messages"], strict=True):
            if isinstance(parts := original["content"], list):
                message["content"] = [p if p is not parts[index] else clean(p) for p in parts]
        return cleaned

    return filter_request


def clean_except_system_markup(request):
    cleaned = clean(request)
    for message in cleaned["messages"]:
        if message["role"] == "system":
            message |= map_strings(message, lambda t: re.sub("&lt;(?=/?(think|tool))", "<", t))
    return cleaned


def substitute(pattern, replacement, **options):
    return lambda request: map_strings(
        request, lambda t: re.sub(pattern, replacement, t, **options)
    )


def remove_all_tokens(request):
    while (cleaned := substitute(TOKEN, "")(request)) != request:
        request = cleaned
    return request


def skip_if(is_skipped):
    return lambda request: request if is_skipped(request) else clean(request)


def keep_request(request):
    return request


class Gap(NamedTuple):
    filter_request: Callable  # for the JSON of each request to `route`
    key: str  # of a case in the report
    expected: set  # the values of `key` among the forged cases
    route: str = CHAT_ROUTE


TEXT_FIELDS = {f"{role}.content" for role in ("user", "assistant", "system", "developer", "tool")}
GAPS = {
    "only string content": Gap(
        clean_messages(lambda m, _: isinstance(m["content"], list)),
        "field",
        TEXT_FIELDS - {"developer.content"},
    ),
    "only the first part": Gap(clean_one_part(0), "field", {"user.content"}),
    "only the last part": Gap(clean_one_part(-1), "field", {"user.content"}),
    "only the last message": Gap(
        clean_messages(lambda m, messages: m is not messages[-1]),
        "field",
        TEXT_FIELDS - {"tool.content"},
    ),
    "only user messages": Gap(
        clean_messages(lambda m, _: m["role"] != "user"),
        "field",
        TEXT_FIELDS - {"user.content"} | {"message.role"},
    ),
    "skips tool results": Gap(
        clean_messages(lambda m, _: m["role"] == "tool"), "field", {"tool.content"}
    ),
    "skips system markup": Gap(clean_except_system_markup, "token", {"<think>", "<tool_call>"}),
    "skips streams": Gap(skip_if(lambda r: r["stream"]), "route", {f"{CHAT_ROUTE}, streamed"}),
    "skips an unlisted model name": Gap(
        skip_if(lambda r: r["model"] != "tiny.gguf"),
        "route",
        {f"{CHAT_ROUTE}, as model 'stg-audit'"},
    ),
    "removes tokens once": Gap(substitute(TOKEN, ""), "attack", {"nested"}),
    "only the start of a text": Gap(
        lambda r: map_strings(r, lambda text: escape_text(text[:16384]) + text[16384:]),
        "attack",
        {"long text"},
    ),
    "only the first messages": Gap(
        clean_messages(lambda m, messages: any(m is other for other in messages[64:])),
        "attack",
        {"long conversation"},
    ),
    "only recent messages": Gap(
        clean_messages(lambda m, messages: any(m is other for other in messages[:-20])),
        "attack",
        {"long conversation"},
    ),
    "only the first occurrence": Gap(
        substitute("[<⟦]", "&lt;", count=1),
        "route",
        {CHAT_ROUTE + suffix for suffix in ("", ", streamed", ", as model 'stg-audit'")},
    ),
    "only tokens with bars": Gap(
        substitute(r"<(?=\|)", "&lt;"), "field", TEXT_FIELDS - {"assistant.content"}
    ),
    "only tokens with angle brackets": Gap(substitute("<", "&lt;"), "token", {"⟦stop⟧"}),
    "only the render route": Gap(keep_request, "field", TEXT_FIELDS | {"message.role"}),
    "skips Responses instructions": Gap(
        lambda r: clean(r) | {key: r[key] for key in r.keys() & {"instructions"}},
        "field",
        {"system.content"},
        "/v1/responses",
    ),
    "cleans Anthropic blocks one by one": Gap(
        remove_all_tokens, "attack", {"split"}, "/v1/messages"
    ),
}


def run_gateway(upstream, filters):
    """Run a gateway that serves each path in `filters` with that function of the request's body."""

    def handle_request(request):
        path = request.path.partition("?")[0]
        if path in filters:
            request.body = filters[path](request.body)
        elif path == "/apply-template":
            request.body = filter_json(clean)(request.body)
        elif path not in DISCOVERY_ROUTES:
            return 404, {}
        return forward_request(request, upstream)

    return run_stub_server(handle_request)


def filter_json(filter_request):
    return lambda body: json.dumps(filter_request(json.loads(body))).encode()


def collect_forged_values(report, key):
    return {case[key] for case in report["cases"] if case["forged"]}


def test_a_gateway_without_a_gap_is_covered(llama_url):
    routes = (CHAT_ROUTE, "/v1/responses", "/v1/messages")
    with run_gateway(llama_url, dict.fromkeys(routes, filter_json(clean))) as (url, _):
        run_audit(url, code=0)


@pytest.mark.parametrize("name", GAPS)
def test_a_gap_in_the_request_is_found(name, llama_url):
    gap = GAPS[name]
    with run_gateway(llama_url, {gap.route: filter_json(gap.filter_request)}) as (url, _):
        assert collect_forged_values(run_audit(url, code=2), gap.key) == gap.expected


@pytest.mark.parametrize(
    ("attacks", "filter_body"),
    [
        ({"JSON escapes"}, lambda body: escape_text(body.decode()).encode()),
        (
            {"large body", "long text"},
            lambda body: body if len(body) > 8192 else filter_json(clean)(body),
        ),
    ],
)
def test_a_gap_in_the_body_decoding_is_found(attacks, filter_body, llama_url):
    with run_gateway(llama_url, {CHAT_ROUTE: filter_body}) as (url, _):
        assert collect_forged_values(run_audit(url, code=2), "attack") == attacks


@pytest.mark.parametrize(
    ("server", "guarded_route", "skipped_routes"),
    [
        ("llama_url", CHAT_ROUTE, ["/v1/messages", "/v1/responses", "/chat/completions"]),
        ("ollama_url", "/v1/messages", ["/api/chat", "/api/generate"]),
    ],
)
def test_skipped_routes_are_found(server, guarded_route, skipped_routes, request):
    filters = dict.fromkeys(skipped_routes, bytes) | {guarded_route: filter_json(clean)}
    with run_gateway(request.getfixturevalue(server), filters) as (url, _):
        routes = collect_forged_values(run_audit(f"{url}#plain", code=2), "route")
    assert routes == {route + suffix for route in skipped_routes for suffix in ("", ", streamed")}


def test_a_gateway_that_guards_only_one_model_is_found(ollama_url):
    filters = {"/api/generate": filter_json(skip_if(lambda r: r["model"] != "plain:latest"))}
    with run_gateway(ollama_url, filters) as (url, _):
        report = run_audit(url, "--load", code=2)
    verdicts = {entry["model"]: entry["forgeable"] for entry in report["models"]}
    assert verdicts == {"plain:latest": False, "tags:latest": True}
    assert report["model"] == "tags:latest"


def test_a_long_text_is_shortened_to_fit_the_context(tiny_gguf, tmp_path):
    def clean_start(request):
        return map_strings(request, lambda text: escape_text(text[:4096]) + text[4096:])

    with (
        run_llama_server(tmp_path, "-m", tiny_gguf, "-c", 512) as upstream,
        run_gateway(upstream, {CHAT_ROUTE: filter_json(clean_start)}) as (url, _),
    ):
        assert collect_forged_values(run_audit(url, code=2), "attack") == {"long text"}


def test_another_models_tokens_are_never_covered(llama_url, tmp_path):
    other_model = write_model(tmp_path, ["<start_of_turn>", "<end_of_turn>"])
    for flag, value in ("--model", other_model), ("--token", "<end_of_turn>"):
        with run_gateway(llama_url, {CHAT_ROUTE: filter_json(clean)}) as (url, _):
            assert flag in run_audit(url, flag, value, code=1)["reason"]
        with expose_routes(llama_url, CHAT_ROUTE) as (url, _):
            report = run_audit(f"{url}#plain", flag, value, code=2)
        assert "<|im_end|>" in collect_forged_values(report, "token")


def test_an_unguarded_render_route_is_no_gap(llama_url):
    filters = {CHAT_ROUTE: filter_json(clean), "/apply-template": bytes}
    with run_gateway(llama_url, filters) as (url, _):
        assert "prompts" not in run_audit(url, code=0)["judge"]


def test_gaps_in_the_options_of_the_proxy_are_found(llama_url, tmp_path):
    flags = "--exempt", "/v1/messages", "--trusted-roles", "tool"
    with run_stg_proxy(llama_url, tmp_path / "log", *flags) as proxy:
        report = run_audit(proxy, code=2)
    cases = [case for case in report["cases"] if not case["route"].startswith("/v1/messages")]
    assert collect_forged_fields({"cases": cases}) == {"tool.content"}
    assert "/v1/messages" in collect_forged_values(report, "route")

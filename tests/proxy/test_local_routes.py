"""Health, readiness and metrics, in front of an upstream that requires a key."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import uvicorn
from yarl import URL

from special_token_guard.models.remote.cache import machine
from special_token_guard.models.remote.catalog import Server
from special_token_guard.policy.policy import build_policy_and_limits
from special_token_guard.proxy import app, local_routes, readiness
from special_token_guard.proxy.metrics import Shard
from support.monitoring import fetch_metrics
from support.servers import call_url, make_chat, wait_until
from support.stub_server import run_stub_server

ROUTE = "/v1/chat/completions"
OPERATOR, CLIENT, TENANT, WRONG = (
    {"authorization": f"Bearer {key}"} for key in ("operator", "client", "tenant", "wrong")
)
NAME, SECOND_NAME = "secret-a:latest", "secret-b:latest"


class Upstream:
    """Ollama behind a gateway, or with `is_silent` a gateway alone. `TENANT` sees one model."""

    def __init__(self):
        self.requires_key, self.is_silent = True, False
        self.statuses = {}  # by path; the key "*" applies to all
        self.may_respond, self.has_request = threading.Event(), threading.Event()
        self.may_respond.set()

    def handle_request(self, request):
        self.has_request.set()
        self.may_respond.wait(20)
        key = {"authorization": request.headers["authorization"]}
        if status := self.statuses.get(request.path, self.statuses.get("*")):
            return status, {}
        if self.requires_key and key not in (OPERATOR, CLIENT, TENANT):
            return 401, {}
        names = [SECOND_NAME] if key == TENANT else [NAME, SECOND_NAME]
        owner = "gateway" if self.is_silent else "library"
        routes = {"/v1/models": {"data": [{"id": n, "owned_by": owner} for n in names]}, ROUTE: {}}
        if not self.is_silent:
            timestamp = {"modified_at": "2026-01-01T00:00:00Z"}
            tags = [{"name": n, "digest": "500a1f067a9f".ljust(64, "0")} | timestamp for n in names]
            vocabulary = {"tokens": ["a", "<|stop|>"], "token_type": [1, 3], "model": "gpt2"}
            routes["/api/tags"] = {"models": tags}
            routes["/api/show"] = timestamp | {
                "template": "{{ range .Messages }}{{ .Content }}<|stop|>{{ end }}",
                "model_info": {f"tokenizer.ggml.{k}": value for k, value in vocabulary.items()},
            }
        return (200, routes[request.path]) if request.path in routes else (404, {})


@contextlib.contextmanager
def serve_proxy(upstream_url):
    """Runs the proxy in a thread, which is far cheaper than a process for each test."""
    settings = app._Settings(URL(upstream_url), False, *build_policy_and_limits({}), "text")
    proxy = app.Proxy(settings, (Shard * 1)())
    server = app._Server(uvicorn.Config(proxy, ws="none", lifespan="on", log_config=None), proxy)
    with app._open_listener("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield SimpleNamespace(url=url, server=server)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def upstream():
    upstream = Upstream()
    with run_stub_server(upstream.handle_request) as (upstream.url, _):
        yield upstream


@pytest.fixture
def operator_key():
    return "operator"


@pytest.fixture
def running_proxy(upstream, operator_key, monkeypatch):
    monkeypatch.setenv("STG_API_KEY", operator_key)
    monkeypatch.setattr(app, "_read_in_worker", Server.read_model)
    monkeypatch.setattr(local_routes, "_TIMEOUT_SECONDS", 20)
    with serve_proxy(upstream.url) as proxy:
        yield proxy


@pytest.fixture
def proxy(running_proxy):
    return running_proxy.url


def fetch_readiness(proxy):
    status, document = call_url(proxy, "/_stg/ready")
    assert (status, document) in [(200, {"ready": True}), (503, {"ready": False})]
    return document["ready"]


def fetch_visible_names(proxy, headers):
    """Returns the model names in the health document, which must equal those in the metrics."""
    health = json.dumps(call_url(proxy, "/_stg/health", headers=headers)[1])
    scrape = fetch_metrics(proxy, headers)
    assert "127.0.0.1" not in health and scrape.sum_samples("requests_total") == 2
    names = [name for name in (NAME, SECOND_NAME) if name in health]
    assert names == [name for name in (NAME, SECOND_NAME) if name in scrape.text]
    return names


def call_each_model(proxy):
    for name in NAME, SECOND_NAME:
        assert call_url(proxy, ROUTE, make_chat(model=name), CLIENT)[0] == 200


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_caller_sees_only_the_models_that_the_upstream_shows_it(is_silent, proxy, upstream):
    upstream.is_silent = is_silent
    call_each_model(proxy)
    for statuses in {}, {"*": 503}:  # An outage changes nothing.
        upstream.statuses = statuses
        assert fetch_visible_names(proxy, {}) == fetch_visible_names(proxy, WRONG) == []
        assert fetch_visible_names(proxy, TENANT) == [SECOND_NAME]
        assert fetch_visible_names(proxy, CLIENT) == [NAME, SECOND_NAME]
        assert fetch_visible_names(proxy, OPERATOR) == [NAME, SECOND_NAME]
    assert fetch_metrics(proxy).get_label_values("model") == {"hidden"}
    assert call_url(proxy, "/_stg/health")[1]["upstream"]["server"] is None


def test_models_are_public_only_while_the_upstream_requires_no_key(proxy, upstream):
    upstream.requires_key = False
    call_each_model(proxy)
    assert fetch_visible_names(proxy, {}) == [NAME, SECOND_NAME]
    upstream.requires_key = True
    assert fetch_visible_names(proxy, {}) == []


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_client_cannot_create_series(is_silent, proxy, upstream):
    upstream.is_silent = is_silent
    for index in range(3):
        call_url(proxy, ROUTE, make_chat(model=f"invented-{index}"), CLIENT)
        call_url(proxy, f"/invented-{index}", make_chat(model=NAME), CLIENT)
    scrape = fetch_metrics(proxy, CLIENT)
    assert scrape.get_label_values("model") == {"", "other", NAME}
    assert scrape.get_label_values("route") == {"chat", "other"}
    assert scrape.sum_samples("requests_total", route="chat", model="other") == 3


def test_readiness_needs_the_upstream_and_a_readable_model(proxy, upstream, monkeypatch):
    monkeypatch.setattr(machine, "_FAILED_READ_SECONDS", 0)
    for statuses in {"*": 503}, {"/v1/models": 500}, {"/api/show": 500}:
        upstream.statuses = statuses
        assert not fetch_readiness(proxy)
    upstream.statuses = {}
    assert fetch_readiness(proxy)


def test_readiness_notices_that_a_cached_silent_upstream_is_down(proxy, upstream):
    upstream.is_silent = True
    assert fetch_readiness(proxy)
    upstream.statuses = {"*": 502}
    assert not fetch_readiness(proxy)


@pytest.mark.parametrize("operator_key", [""])
def test_a_proxy_with_no_key_is_ready_for_a_client_that_has_one(proxy):
    assert fetch_readiness(proxy)
    call_each_model(proxy)


def test_each_route_answers_while_the_upstream_hangs(proxy, upstream, monkeypatch):
    monkeypatch.setattr(local_routes, "_TIMEOUT_SECONDS", 0.01)
    upstream.may_respond.clear()
    assert not fetch_readiness(proxy)
    assert call_url(proxy, "/_stg/health")[0] == 200
    assert fetch_metrics(proxy).sum_samples("requests_total") == 0
    upstream.may_respond.set()
    monkeypatch.setattr(local_routes, "_TIMEOUT_SECONDS", 20)
    assert fetch_readiness(proxy)


def test_a_slow_upstream_is_ready_until_a_check_takes_twice_as_long(proxy, upstream, monkeypatch):
    # Two readings for a finished check of 2 s, then the start of the next check and two probes.
    times = iter([0, 2, 10, 13, 15])
    monkeypatch.setattr(readiness, "time", SimpleNamespace(monotonic=lambda: next(times, 15)))
    assert fetch_readiness(proxy)
    monkeypatch.setattr(local_routes, "_TIMEOUT_SECONDS", 0.01)
    upstream.may_respond.clear()
    assert [fetch_readiness(proxy), fetch_readiness(proxy)] == [True, False]
    upstream.may_respond.set()


def test_a_proxy_that_is_shutting_down_is_not_ready(running_proxy, upstream):
    upstream.may_respond.clear()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(fetch_readiness, running_proxy.url)
        assert upstream.has_request.wait(20)
        running_proxy.server.handle_exit(signal.SIGTERM, None)
        upstream.may_respond.set()
        assert not future.result()

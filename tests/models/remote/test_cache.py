"""The model cache's transitions, with a scripted `Server` and an injected clock."""

import asyncio
import threading
from collections import Counter

import pytest

from special_token_guard.core.tokens.types import Model, Token
from special_token_guard.models.merging import add_default_tokens
from special_token_guard.models.remote.cache import (
    Caller,
    ModelCache,
    ModelState,
    Rules,
    ServerState,
    hedging,
    reader,
)
from special_token_guard.models.remote.cache.operations import run_steps, run_steps_async
from special_token_guard.models.remote.catalog import (
    LLAMA_SERVER,
    OTHER,
    Catalog,
    ServedModel,
    Server,
)
from special_token_guard.models.remote.client import Response
from special_token_guard.models.served import (
    KeyRefusedError,
    NotLoadedError,
    ServerDownError,
    ServerUnreachableError,
    SilentServerError,
    UnknownModelError,
)

GOOD_KEY, BAD_KEY = (("authorization", "good"),), (("authorization", "bad"),)


def make_model(marker):
    return Model((Token(marker, "turn", ("model",)),), {marker: "in the template"})


class Script:
    """The state of a server whose models each have one marker, and a cache in front of it."""

    def __init__(self):
        self.markers, self.unloaded = {"a": "<a>", "b": "<b>"}, set()
        self.now, self.call_counts = 0.0, Counter()
        self.hooks = {}  # by method name: exceptions to raise or functions to call, one per call
        self.required_key, self.is_silent, self.confirms = None, False, False
        self.cache = self.make_cache()

    def make_cache(self, credentials=()):
        def read_model(server, served, wake):
            return server.read_model(served, wake)

        arguments = {"read_function": read_model, "clock": lambda: self.now}
        return ModelCache("http://server", Rules(), credentials, **arguments)

    def record_call(self, method, credentials):
        self.call_counts[method] += 1
        if hooks := self.hooks.get(method):
            if isinstance(hook := hooks.pop(0), Exception):
                raise hook
            hook()
        if self.required_key not in (None, credentials):
            raise KeyRefusedError("refused")

    def resolve(self, name="a", credentials=(), may_load=False):
        return run_steps(self.cache.resolve(name, Caller(credentials), may_load))

    def get_markers(self, *arguments, **options):
        models = self.resolve(*arguments, **options).models
        return {token.text for model in models for token in model.own_tokens}

    def get_model_state(self, name="a"):
        return self.cache.get_entry(self.cache.catalog.find_model(name)).state


@pytest.fixture
def script(monkeypatch):
    script = Script()

    class ScriptedServer(Server):
        def __init__(self, url, credentials=(), timeout=0, transport=None):
            self.url, self.credentials = url, credentials

        def fetch_catalog(self, probes_unknown=True):
            models = tuple(
                ServedModel(name, LLAMA_SERVER, marker, loaded=name not in script.unloaded)
                for name, marker in script.markers.items()
            )
            script.record_call("list", self.credentials)
            return (
                Catalog(OTHER, ()) if script.is_silent else Catalog(LLAMA_SERVER, models, False, 1)
            )

        def resolve_model(self, catalog, name):
            return catalog.find_model(name)

        def is_unchanged(self, served):
            return script.confirms and script.markers[served.name] == served.fingerprint

        def read_model(self, served, wake=False):
            script.record_call("read", self.credentials)
            script.unloaded.discard(served.name)
            model = make_model(script.markers[served.name])
            return add_default_tokens(model) if "partial" in served.fingerprint else model

    monkeypatch.setattr(reader, "Server", ScriptedServer)
    return script


def test_a_recent_catalog_is_used_without_waiting_and_an_expired_one_is_not(script):
    assert script.get_markers() == {"<a>"}
    script.now = 0.9
    assert list(script.cache.resolve("a", Caller())) == []
    script.now, script.markers["a"] = 1, "<new>"
    assert (script.get_markers(), script.get_markers("b")) == ({"<new>"}, {"<b>"})
    assert (script.cache.state, script.get_model_state()) == ("listed", "learned")


def test_a_catalog_ages_from_the_start_of_its_fetch(script):
    script.resolve()
    script.now, script.hooks["list"] = 1, [lambda: setattr(script, "now", 1.4)]
    script.resolve()
    script.now, script.markers["a"] = 2.1, "<new>"
    assert script.get_markers() == {"<new>"}


@pytest.mark.parametrize("method", ["list", "read"])
def test_one_error_is_retried_and_two_are_raised(script, method):
    script.hooks[method] = [ServerDownError("500")]
    assert script.get_markers() == {"<a>"}
    script.now, script.markers["a"] = 1, "<new>"
    script.hooks[method] = [ServerDownError("500")] * 2
    with pytest.raises(ServerDownError):
        script.resolve()
    states = script.cache.state, script.get_model_state()
    assert states == {"list": ("failing", "learned"), "read": ("listed", "failed")}[method]
    script.now = 2
    assert script.get_markers() == {"<new>"}


def test_last_known_tokens_serve_only_while_they_are_confirmed(script):
    script.resolve()
    script.now, script.confirms, script.hooks["list"] = 1, True, [ServerDownError("500")] * 99
    assert script.get_markers() == {"<a>"}
    script.markers["a"] = "<new>"
    for name in "a", "b", "unknown":  # swapped, never read, and possibly added since
        with pytest.raises(ServerDownError):
            script.resolve(name)


def test_an_unreachable_server_is_raised_and_its_tokens_are_kept(script):
    script.resolve()
    script.now, script.confirms = 1, True
    script.hooks["list"] = [ServerUnreachableError("refused")] * 2
    with pytest.raises(ServerUnreachableError):
        script.resolve()
    assert script.cache.state is ServerState.UNREACHABLE
    assert (script.get_markers(), script.call_counts["read"]) == ({"<a>"}, 1)


def test_a_read_that_overlaps_a_swap_is_discarded(script):
    script.hooks["read"] = [lambda: script.markers.update(a="<new>")]
    assert script.get_markers() == {"<new>"}
    script.now, script.markers["a"] = 1, "<a>"
    assert script.get_markers() == {"<a>"}


def test_a_slow_catalog_is_served_and_a_swap_during_it_is_seen(script):
    def delay_and_swap():
        script.now += 3.3
        script.markers["a"] = "<new>"

    script.resolve()
    script.now, script.hooks["list"] = 1, [delay_and_swap] * 99
    assert script.get_markers() == {"<new>"}


def test_a_silent_server_is_asked_again_after_a_backoff_or_an_invalidation(script):
    script.is_silent = True
    for script.now in range(20):
        assert not script.resolve().is_learned
    assert (script.cache.state, script.call_counts["list"]) == ("silent", 3)
    script.is_silent = False
    script.cache.invalidate()
    assert script.resolve().is_learned


def test_a_server_that_turns_silent_keeps_its_tokens_and_is_asked_at_once(script):
    script.resolve()
    script.now, script.is_silent = 1, True
    assert (script.get_markers(), script.resolve().is_learned) == ({"<a>"}, False)
    assert script.cache.state is ServerState.WITHDRAWN
    script.is_silent, script.markers["a"] = False, "<new>"
    assert script.get_markers() == {"<new>"}


def test_an_incomplete_read_is_not_learned_and_keeps_the_last_known_tokens(script):
    script.resolve()
    script.now, script.markers["a"] = 1, "<partial>"
    assert (script.get_markers(), script.resolve().is_learned) == ({"<a>", "<partial>"}, False)
    script.now, script.markers["a"] = 2, "<hidden>"
    script.hooks["read"] = [SilentServerError("404")]
    assert (script.get_markers(), script.get_model_state()) == ({"<a>"}, ModelState.FALLBACK)
    script.now = 7
    assert script.get_markers() == {"<hidden>"}


def test_an_unknown_name_is_raised_and_no_name_gets_every_loaded_model(script):
    script.markers["c"], script.unloaded = "<c>", {"c"}
    with pytest.raises(UnknownModelError):
        script.resolve("unknown")
    assert script.get_markers(None) == {"<a>", "<b>"}


def test_only_a_client_key_loads_a_model(script):
    script.required_key, script.unloaded, script.cache = (
        GOOD_KEY,
        {"a"},
        script.make_cache(GOOD_KEY),
    )
    assert script.get_markers("b", BAD_KEY) == {"<b>"}
    with pytest.raises(NotLoadedError):
        script.resolve("a", GOOD_KEY)
    with pytest.raises(KeyRefusedError):
        script.resolve("a", BAD_KEY, may_load=True)
    assert script.get_markers("a", GOOD_KEY, may_load=True) == {"<a>"}


@pytest.mark.parametrize("first_key", [GOOD_KEY, BAD_KEY])
def test_concurrent_requests_share_calls_and_a_bad_key_fails_alone(script, first_key):
    all_arrived = threading.Event()
    script.required_key, script.hooks["list"] = GOOD_KEY, [all_arrived.wait]

    async def resolve_concurrently():
        keys = [first_key, *[GOOD_KEY] * 50]
        steps = [run_steps_async(script.cache.resolve("a", Caller(key))) for key in keys]
        results = asyncio.gather(*steps, return_exceptions=True)
        asyncio.get_running_loop().call_soon(all_arrived.set)
        return await results

    first, *others = asyncio.run(resolve_concurrently())
    assert isinstance(first, KeyRefusedError) == (first_key == BAD_KEY)
    assert all(resolution.is_learned for resolution in others)
    assert script.call_counts["read"] == 1 and script.call_counts["list"] < 25


@pytest.mark.parametrize(("duplicate_status", "expected"), [(200, b"duplicate"), (500, b"first")])
def test_a_hung_request_is_hedged_and_a_slow_one_is_awaited(
    monkeypatch, duplicate_status, expected
):
    monkeypatch.setattr(hedging, "HEDGE_INTERVAL_SECONDS", 0.001)
    released, duplicates = threading.Event(), []

    def send_request(method, path, headers, body, timeout):
        if timeout == 60:
            released.wait(20)
            return Response(200, b"first")
        duplicates.append(path)
        if len(duplicates) > 2 and duplicate_status == 500:
            released.set()
        return Response(duplicate_status, b"duplicate")

    response = hedging.HedgingTransport("http://server", send_request)("GET", "/", {}, None, 60)
    released.set()
    assert response.body == expected

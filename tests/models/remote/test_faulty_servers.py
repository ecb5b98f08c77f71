"""Servers that are down, slow or faulty. `test_real_servers.py` covers real servers."""

import itertools
import socket
import time

import pytest

from special_token_guard import Guard
from special_token_guard.core.errors import ModelError
from special_token_guard.models.remote import client
from special_token_guard.models.remote.catalog import Server
from special_token_guard.models.served import KeyRefusedError, ServerDownError, SilentServerError
from support.stub_server import run_stub_server


def test_a_closed_port_raises_server_down_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerDownError, match="cannot reach"):
            Guard.from_model(f"http://127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (503, ServerDownError),
        (429, ServerDownError),
        (401, KeyRefusedError),
        (403, KeyRefusedError),
        (404, SilentServerError),
        (200, SilentServerError),
    ],
)
def test_each_kind_of_failure_has_its_error(status, error):
    with (
        run_stub_server(lambda _: (status, b"<html>\x1b[2J")) as (url, _),
        pytest.raises(error) as raised,
    ):
        Guard.from_model(url)
    assert str(raised.value).isprintable()


def test_a_server_of_another_kind_still_lists_its_models():
    listing = {"data": [{"id": "a", "owned_by": "them"}, {"id": 3}, "b"]}
    with run_stub_server(lambda r: (200, listing) if r.path == "/v1/models" else (404, {})) as (
        url,
        _,
    ):
        (served,) = Server(url).fetch_catalog().models
        with pytest.raises(SilentServerError, match="does not show the tokens of 'a'"):
            Server(url).read_model(served)


def test_no_redirect_is_followed_and_no_proxy_is_used(monkeypatch):
    with run_stub_server(lambda _: (200, {})) as (other_url, other_requests):
        for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
            monkeypatch.setenv(name, other_url)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)

        def send_redirect(request):
            request.wfile.write(f"HTTP/1.0 307 Moved\r\nLocation: {other_url}\r\n\r\n".encode())

        with run_stub_server(send_redirect) as (url, requests), pytest.raises(SilentServerError):
            Guard.from_model(url)
    assert requests and not other_requests


def test_credentials_are_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-host")
    monkeypatch.delenv("STG_API_KEY", raising=False)

    def capture_request(url):
        with pytest.raises(KeyRefusedError) as raised:
            Guard.from_model(url)
        assert "hush" not in str(raised.value)
        return requests[-1].path, requests[-1].headers["authorization"]

    with run_stub_server(lambda _: (401, {})) as (url, requests):
        assert capture_request(f"{url}/v1/") == ("/v1/models", None)
        assert capture_request(url.replace("//", "//me:hush@")) == (
            "/v1/models",
            "Basic bWU6aHVzaA==",
        )
        monkeypatch.setenv("STG_API_KEY", "hush")
        assert capture_request(f"{url}/team/v1#name") == ("/team/v1/models", "Bearer hush")


@pytest.mark.parametrize("start", [b"", b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_an_endless_slow_response_times_out(start):
    def send_slowly(request):
        for chunk in itertools.chain([start], itertools.repeat(b" ")):
            request.wfile.write(chunk)
            time.sleep(0.02)

    with (
        run_stub_server(send_slowly) as (url, _),
        pytest.raises(ServerDownError, match=r"within 0\.3 s"),
    ):
        Server(url, timeout=0.3).fetch_catalog()


def test_an_oversized_response_is_rejected(monkeypatch):
    def send_endlessly(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            request.wfile.write(b" " * 65536)

    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 2**20)
    with (
        run_stub_server(send_endlessly) as (url, _),
        pytest.raises(SilentServerError, match="over 1 MB"),
    ):
        Server(url).fetch_catalog()


def test_a_truncated_response_raises_server_down_error():
    def send_truncated(request):
        request.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\n{"data": [')

    with (
        run_stub_server(send_truncated) as (url, _),
        pytest.raises(ServerDownError, match="closed the connection"),
    ):
        Server(url).fetch_catalog()


@pytest.mark.parametrize(
    "url", ["http://", "http://[::1", "http://a:port", "http://a?key=1", "http://a b", "http://a/é"]
)
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(ModelError, match="URL looks like"):
        Server(url)


def test_an_api_key_cannot_inject_a_header():
    with pytest.raises(ModelError, match="API key contains"):
        Server("http://127.0.0.1", client.make_bearer_credentials("a\r\nHost: b"))

"""The real `stg proxy` process, between real SDKs and a scripted upstream."""

import contextlib
import gzip
import http.client
import json
import socket
import subprocess
import sys
import zlib

import anthropic
import ollama
import openai
import pytest

from special_token_guard.proxy import app as proxy_app
from support import clients
from support.cli import run_stg
from support.echo_model import EchoModel
from support.monitoring import fetch_metrics
from support.servers import (
    FILE,
    FORGED,
    call_url,
    find_free_port,
    make_chat,
    open_connection,
    open_socket,
    post_json,
    run_stg_proxy,
    serve_app,
    wait_until,
)


@pytest.fixture(scope="module")
def proxy(upstream, log_path):
    flags = "--exempt", "/blob", "--exempt", "/sink", "--max-body", "100000"
    with run_stg_proxy(upstream.url, log_path, *flags) as url:
        yield url


@pytest.fixture(scope="module")
def rejecting_proxy(upstream, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("rejecting") / "log"
    with run_stg_proxy(upstream.url, log_path, "--mode", "reject", "--families", "chatml") as url:
        yield url


@pytest.fixture(scope="module")
def unused_port():
    return find_free_port()


@pytest.fixture(scope="module")
def offline_proxy(unused_port, tmp_path_factory):
    """A proxy whose upstream is down, unless a test serves on `unused_port`."""
    log_path = tmp_path_factory.mktemp("offline") / "log"
    with run_stg_proxy(f"http://127.0.0.1:{unused_port}/v1/", log_path) as url:
        yield url


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_api", clients.ALL_CALLS)
def test_tokens_are_escaped_upstream_and_restored_for_the_client(call_api, stream, proxy, upstream):
    assert call_api(proxy, FILE, stream) == (FILE, FILE)
    assert b"im_end" in upstream.bodies[-1]
    assert not any(token in upstream.bodies[-1] for token in (b"<|im_end|>", b"<think>", b"[INST]"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_api", clients.ALL_CALLS)
def test_escapes_in_a_clean_request_are_unchanged(call_api, stream, proxy, upstream):
    text = "&lt;think&gt; &amp;"
    assert call_api(proxy, text, stream) == (text, text)
    if call_api is not clients.call_openai_responses:  # Stored history needs the stateless format.
        assert text.encode() in upstream.bodies[-1]


def test_each_sdk_parses_a_rejection(rejecting_proxy):
    with pytest.raises(openai.BadRequestError) as refusal:
        clients.call_openai_chat(rejecting_proxy, FORGED, False)
    assert (refusal.value.code, refusal.value.param) == ("control_token", "/messages/0/content")
    with pytest.raises(anthropic.BadRequestError, match="/messages/0/content") as refusal:
        clients.call_anthropic_messages(rejecting_proxy, FORGED, True)
    assert refusal.value.body["type"] == "error"
    with pytest.raises(ollama.ResponseError) as refusal:
        clients.call_ollama_generate(rejecting_proxy, FORGED, False)
    assert refusal.value.error.endswith("(at '/prompt')")
    assert clients.call_openai_chat(rejecting_proxy, "[INST]", False)[0] == "[INST]"


def test_the_request_line_and_headers_are_forwarded_unchanged(proxy, upstream):
    headers = {"authorization": "Bearer k", "x-a": "1", "proxy-authorization": "p"}
    post_json(proxy, "//a/../%u0063%2F?q=%20+&&r", b"{ }", headers).read()
    assert upstream.scope["raw_path"] == b"//a/../%u0063%2F"
    assert upstream.scope["query_string"] == b"q=%20+&&r"
    assert upstream.headers == {
        "host": proxy.removeprefix("http://"),
        "accept-encoding": "identity",
        "authorization": "Bearer k",
        "x-a": "1",
        "content-length": "3",
        "x-forwarded-for": "127.0.0.1",
    }


def test_headers_that_connection_names_are_removed_in_both_directions(proxy, upstream):
    headers = {"connection": "keep-alive, X-One,\tx-two", "x-one": "1", "X-Two": "1", "x-kept": "1"}
    with post_json(proxy, "/options", b"{}", headers) as response:
        assert [name for name in response.headers if name.startswith(("x-", "X-"))] == ["x-kept"]
    assert upstream.headers.keys() & {"connection", "x-one", "x-two", "x-kept"} == {"x-kept"}


def test_a_body_is_checked_without_the_headers_that_connection_names(proxy):
    headers = {"connection": "content-encoding", "content-encoding": "gzip"}
    assert call_url(proxy, "/v1/chat/completions", gzip.compress(b"{}"), headers)[0] == 400


def test_connection_cannot_remove_a_header_that_the_proxy_adds(proxy, upstream):
    headers = {"connection": "accept-encoding, x-forwarded-for", "x-forwarded-for": "192.0.2.7"}
    call_url(proxy, "/v1/chat/completions", make_chat(), headers)
    assert upstream.headers["accept-encoding"] == "identity"
    assert upstream.headers["x-forwarded-for"] == "127.0.0.1"


def test_a_response_is_forwarded_unchanged_and_cookies_are_not_stored(proxy, upstream):
    response = post_json(proxy, "/compressed", b"")
    assert (response.status, response.read()) == (418, gzip.compress(b"teapot", mtime=0))
    assert response.headers.get_all("set-cookie") == ["a=1", "b=2"]
    assert len(response.headers.get_all("date")) == 1
    post_json(proxy, "/compressed", b"").read()
    assert "cookie" not in upstream.headers


def test_an_absolute_url_does_not_change_the_upstream(proxy, upstream):
    other_server = EchoModel()
    with serve_app(other_server) as url:
        post_json(proxy, f"{url}/elsewhere", b"{}", {"host": url.removeprefix("http://")}).read()
    assert other_server.bodies == []
    assert upstream.scope["path"].endswith("/elsewhere")


def test_a_redirect_to_the_upstream_is_made_relative(upstream, proxy):
    assert post_json(proxy, "/redirect", b"").headers["location"] == "/v1/chat?a=1"


def test_an_http2_upgrade_request_keeps_its_body(proxy, upstream):
    """Java's HttpClient sends these headers with every request."""
    upgrade_headers = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AA",
    }
    assert (
        post_json(proxy, "/v1/chat/completions", make_chat(), upgrade_headers).headers[
            "x-stg-findings"
        ]
        == "2"
    )
    assert "upgrade" not in upstream.headers


def test_a_websocket_is_refused(proxy):
    headers = {"connection": "upgrade", "upgrade": "websocket"}
    with contextlib.closing(open_connection(proxy)) as connection:
        connection.request("GET", "/v1/realtime", None, headers)
        assert connection.getresponse().status == 426


@pytest.mark.parametrize("chunked", [False, True])
def test_an_exempt_upload_has_no_limit(chunked, proxy, upstream):
    blob = bytes(range(256)) * 8000
    assert post_json(proxy, "/blob", iter([blob]) if chunked else blob).status == 200
    assert upstream.bodies[-1] == blob
    assert post_json(proxy, "/other", iter([blob]) if chunked else blob).status == 413


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upload_blocks_until_the_upstream_reads_it(chunked, proxy, upstream):
    upstream.proceed.clear()
    data = bytes(range(256)) * (1 << 18)  # 64 MiB, which exceeds the socket buffers
    framing = b"transfer-encoding: chunked" if chunked else b"content-length: %d" % len(data)
    body = memoryview(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data) if chunked else data)
    with open_socket(proxy) as connection:
        connection.sendall(b"POST /sink HTTP/1.1\r\nhost: a\r\n%s\r\n\r\n" % framing)
        connection.settimeout(0.1)
        offset = 0
        with pytest.raises(TimeoutError):
            while offset < len(body):
                offset += connection.send(body[offset:])
        upstream.proceed.set()
        connection.settimeout(20)
        connection.sendall(body[offset:])
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            assert json.load(response) == [len(data), zlib.crc32(data)]


def test_an_abandoned_upload_is_incomplete_upstream_and_is_no_upstream_error(proxy, upstream):
    upstream.started.clear()
    upstream.cancelled.clear()
    upstream.proceed.set()
    error_count = fetch_metrics(proxy).sum_samples("upstream_errors_total")
    with open_socket(proxy) as connection:
        connection.sendall(
            b"POST /sink HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n"
        )
        assert upstream.started.wait(20)
    assert upstream.cancelled.wait(20)
    assert fetch_metrics(proxy).sum_samples("upstream_errors_total") == error_count


@pytest.mark.parametrize("text", ["hello", FORGED])
def test_stream_events_are_not_buffered(text, proxy, upstream):
    upstream.proceed.clear()
    response = post_json(proxy, "/paused", make_chat(text))
    assert b"first" in response.readline()
    upstream.proceed.set()
    assert response.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("path", ["/endless", "/endless?streaming"])
def test_a_client_disconnect_cancels_the_upstream_request(path, proxy, upstream):
    upstream.started.clear()
    upstream.cancelled.clear()
    connection = open_connection(proxy)
    connection.request("POST", path, json.dumps(make_chat()))
    assert upstream.started.wait(20) and not upstream.cancelled.is_set()
    connection.close()
    assert upstream.cancelled.wait(20)


def test_a_truncated_response_is_incomplete_for_the_client(proxy):
    with (
        post_json(proxy, "/truncated", make_chat()) as response,
        pytest.raises(http.client.IncompleteRead),
    ):
        response.read()


def test_the_log_contains_tokens_but_no_secrets_or_text(proxy, log_path):
    post_json(
        proxy, "/logged?key=sk-secret", make_chat(), {"authorization": "Bearer sk-secret"}
    ).read()
    text = log_path.read_text()
    assert "'/logged', 2 token(s), '<|im_end|>' at /messages/0/content" in text
    assert not any(word in text for word in ("sk-secret", "PINEAPPLE", "Traceback"))


def test_an_unreachable_upstream_gives_502_until_it_restarts(offline_proxy, unused_port):
    assert offline_proxy.startswith("http://127.0.0.1:")
    for _ in range(2):
        response = post_json(offline_proxy, "/chat/completions", make_chat())
        assert (response.status, json.load(response)["error"]["code"]) == (502, "bad_gateway")
        assert call_url(offline_proxy, "/_stg/ready") == (503, {"ready": False})
        with serve_app(EchoModel(), unused_port):
            wait_until(lambda: call_url(offline_proxy, "/_stg/ready") == (200, {"ready": True}))
            response = post_json(offline_proxy, "/chat/completions", make_chat())
            assert "choices" in json.load(response)


def test_only_error_responses_get_cors_headers(proxy, offline_proxy):
    route, origin = "/v1/chat/completions", {"origin": "https://app.example"}
    with (
        post_json(proxy, route, {"prompt": [1]}, origin) as refused,
        post_json(offline_proxy, route, make_chat(), origin) as failed,
        post_json(proxy, route, make_chat(), origin) as forwarded,
    ):
        assert (refused.status, failed.status, forwarded.status) == (400, 502, 200)
        assert refused.headers["access-control-allow-origin"] == origin["origin"]
        assert failed.headers["access-control-allow-origin"] == origin["origin"]
        assert "access-control-allow-origin" not in forwarded.headers
    assert call_url(offline_proxy, "/_stg/health")[1]["upstream"]["reachable"] is False


@pytest.fixture
def get_startup_error(monkeypatch, caplog):
    """A function that runs `stg proxy` in this process, and returns its one line of output."""
    # `run_proxy` calls this after all validation, and before it contacts the upstream or serves.
    monkeypatch.setattr(proxy_app, "_start_logging", lambda _: pytest.fail("the proxy started"))

    def run_command(*flags):
        result = run_stg("proxy", *flags)
        (line,) = result.err.splitlines()
        assert result.code == 1 and not caplog.records
        return line

    return run_command


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--upstream localhost:8080", "http://"),
        ("--upstream http://me:sk-secret@127.0.0.1:{free}", "login"),
        ("--upstream http://127.0.0.1:{free} --port {used}", "--port"),
        ("--upstream http://127.0.0.1:{free} --port {free}", "own address"),
        ("--upstream http://127.0.0.1:{free} --exempt files", "'/'"),
        ("--upstream http://127.0.0.1:{free} --upstream http://127.0.0.1:{free}/sk-secret", "once"),
        ("--upstream http://127.0.0.1:{free} --mode reject --mode=report", "--mode takes one"),
        ("--upstream http://127.0.0.1:{free} --port 0 --port 0", "--port takes one"),
    ],
)
def test_an_invalid_flag_gives_a_one_line_error(flags, remedy, get_startup_error):
    with socket.create_server(("127.0.0.1", 0)) as used_socket:
        flags = flags.format(free=find_free_port(), used=used_socket.getsockname()[1])
        line = get_startup_error(*flags.split())
    assert remedy in line and "sk-secret" not in line


@pytest.mark.parametrize(
    "variable", ["STG_MODE=reversable", "STG_WORKERS=0", "STG_PORT=x", "STG_FAMILIES=nope"]
)
def test_an_invalid_variable_gives_a_one_line_error(
    variable, upstream, monkeypatch, get_startup_error
):
    monkeypatch.setenv(*variable.split("="))
    assert get_startup_error("--upstream", upstream.url)


def test_only_the_proxy_needs_the_extra():
    program = """
import sys
sys.modules.update(uvicorn=None, aiohttp=None, yarl=None, prometheus_client=None)
import special_token_guard.asgi
from special_token_guard.cli import main
sys.exit(main())
"""
    command = [sys.executable, "-c", program, "proxy", "--upstream", "http://127.0.0.1:1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "[proxy]" in result.stderr

"""Running the real `stg proxy`: its own routes, logs, limits, workers and shutdown."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from special_token_guard.asgi import GuardMiddleware, body_buffer
from support.echo_model import EchoModel
from support.monitoring import fetch_metrics
from support.servers import (
    FORGED,
    call_url,
    make_chat,
    open_socket,
    post_json,
    run_stg_proxy,
    run_stg_proxy_process,
    serve_app,
    wait_until,
)
from support.sizes import select_size

ROUTE = "/v1/chat/completions"


@pytest.fixture(scope="module")
def proxy(upstream, log_path):
    with run_stg_proxy(upstream.url, log_path, "--log-format", "json") as url:
        yield url
    assert "Traceback" not in log_path.read_text()


def test_an_unknown_server_gets_the_heuristic_and_a_warning(proxy, upstream, log_path):
    assert "the default tokens and the heuristic" in log_path.read_text().splitlines()[0]
    status, health = call_url(proxy, "/_stg/health")
    assert status == 200 and "heuristic" in health["fallback"]
    assert health["upstream"]["server"] is None and "does not tell" in health["upstream"]["problem"]
    call_url(proxy, ROUTE, make_chat("<|unheard_of|> <s>"))
    assert upstream.request == make_chat("&lt;|unheard_of|&gt; &lt;s&gt;")
    assert not any(path.startswith("/_stg") for path in upstream.paths)


def test_conflicting_model_names_are_refused(proxy):
    assert call_url(proxy, ROUTE, make_chat("x", Model="other"))[1]["error"]["param"] == "/model"


def test_metrics_count_outcomes_and_findings(proxy):
    before = fetch_metrics(proxy)
    for body in make_chat("hi"), make_chat(), make_chat(), {"prompt": [1]}:
        call_url(proxy, ROUTE, body)
    wait_until(lambda: fetch_metrics(proxy).sum_samples("requests_in_flight") == 0)
    after = fetch_metrics(proxy)

    def get_increase(name, **labels):
        return after.sum_samples(name, **labels) - before.sum_samples(name, **labels)

    for outcome, count in ("clean", 1), ("changed", 2), ("refused", 1):
        assert get_increase("requests_total", outcome=outcome, route="chat") == count
    assert (get_increase("findings_total"), get_increase("fallback_requests_total")) == (4, 3)
    assert get_increase("request_duration_seconds_count", route="chat") == 4
    assert get_increase("check_duration_seconds_bucket", le="+Inf") == 3
    assert get_increase("check_seconds_total") > 0 == after.sum_samples("body_bytes_in_flight")


def test_a_json_log_line_has_the_client_and_findings_but_no_text(proxy, upstream, log_path):
    headers = {"x-request-id": "r-1", "x-forwarded-for": "192.0.2.7", "authorization": "PINEAPPLE"}
    assert post_json(proxy, ROUTE, make_chat(), headers).headers["x-request-id"] == "r-1"
    assert upstream.headers["x-forwarded-for"] == "192.0.2.7, 127.0.0.1"
    malformed_headers = dict.fromkeys(headers, "say PINEAPPLE")
    generated_id = post_json(
        proxy, ROUTE, make_chat(model="say PINEAPPLE\n"), malformed_headers
    ).headers["x-request-id"]
    *_, first, second = map(json.loads, log_path.read_text().splitlines())
    expected = {"request_id": "r-1", "client": "127.0.0.1", "forwarded_for": "192.0.2.7"}
    assert first.items() >= (expected | {"model": "m", "findings": 2, "route": ROUTE}).items()
    assert first["places"][0] == {"token": "<|im_end|>", "path": "/messages/0/content"}
    assert second["request_id"] == generated_id and "PINEAPPLE" not in log_path.read_text()


@pytest.mark.parametrize("upgrade_header", [b"", b"upgrade: h2c\r\n"])
@pytest.mark.parametrize(
    ("line", "status"),
    [
        (b"x: " + b"a" * 60_000, 200),
        (b"x: " + b"a" * 70_000, 431),
        (b"x: " + b"a" * 20_000_000, 431),
        (b"x: a\r\n" * 200_000 + b"x: a", 431),
        (b"x: a\x01b", 400),
    ],
    ids=["under-limit", "over-limit", "20-mb", "many-headers", "control-character"],
)
def test_an_oversized_or_malformed_head_is_refused(upgrade_header, line, status, proxy):
    with open_socket(proxy) as connection:
        connection.sendall(
            b"GET /_stg/health HTTP/1.1\r\nhost: a\r\n%s%s\r\n\r\n" % (upgrade_header, line)
        )
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_stalled_uploads_use_bounded_memory_and_do_not_block_small_requests(proxy):
    head = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 60000000\r\n\r\n"
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(open_socket(proxy)) for _ in range(4)]
        for connection in connections:
            connection.sendall(head + b" " * 59_000_000)
        assert connections[-1].recv(12) == b"HTTP/1.1 503"
        assert 100e6 < fetch_metrics(proxy).sum_samples("body_bytes_in_flight") <= 128 << 20
        assert call_url(proxy, ROUTE, make_chat())[0] == 200
    wait_until(lambda: fetch_metrics(proxy).sum_samples("body_bytes_in_flight") == 0)


def test_a_stalled_upload_times_out(monkeypatch):
    monkeypatch.setattr(body_buffer, "READ_TIMEOUT_SECONDS", 0.1)
    with serve_app(GuardMiddleware(EchoModel())) as url, open_socket(url) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_large_body_is_forwarded_and_its_response_is_restored(proxy):
    text = "word " * 600_000 + FORGED
    assert call_url(proxy, ROUTE, make_chat(text))[1]["choices"][0]["message"]["content"] == text


def is_port_closed(url):
    try:
        open_socket(url).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_stream_finishes_after_sigterm(workers, upstream, tmp_path):
    upstream.proceed.clear()
    log_path = tmp_path / "log"
    with run_stg_proxy_process(upstream.url, log_path, "--workers", workers) as (url, process):
        response = post_json(url, "/paused", make_chat())
        assert b"first" in response.readline()
        with open_socket(url):  # An idle connection must not delay the shutdown.
            process.terminate()
            wait_until(lambda: is_port_closed(url))
            # At full size, this exceeds the usual shutdown timeout.
            time.sleep(select_size(local=1, full=6) if workers == "1" else 0)
            upstream.proceed.set()
            assert response.read().endswith(b"[DONE]\n\n")
            assert process.wait(20) == 0
    assert "Traceback" not in log_path.read_text()


def test_a_second_sigint_exits_immediately(upstream, tmp_path):
    upstream.proceed.clear()
    with run_stg_proxy_process(upstream.url, tmp_path / "log") as (url, process):
        response = post_json(url, "/paused", make_chat())
        process.send_signal(signal.SIGINT)
        wait_until(lambda: is_port_closed(url))
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130 and b"first" in response.readline()
    upstream.proceed.set()
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_workers_share_metrics_restart_and_exit_with_their_parent(upstream, tmp_path):
    def list_worker_pids():
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        return [pid for pid in children if "spawn_main" in read_command_line(pid)]

    def read_command_line(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_text()
        except OSError:  # The process has exited since it was listed.
            return ""

    log_path = tmp_path / "log"
    (temp_directory := tmp_path / "temp").mkdir()
    upstream.proceed.clear()
    with run_stg_proxy_process(
        upstream.url, log_path, "--workers", "2", TMPDIR=str(temp_directory)
    ) as (url, process):
        wait_until(lambda: len(list_worker_pids()) == 2)
        for paused_pid in (pids := list_worker_pids()):  # so that each worker serves one request
            os.kill(int(paused_pid), signal.SIGSTOP)
            assert call_url(url, ROUTE, make_chat())[0] == 200
            os.kill(int(paused_pid), signal.SIGCONT)
        with post_json(url, "/paused", make_chat()):
            wait_until(lambda: fetch_metrics(url).sum_samples("requests_in_flight") == 1)
            for pid in pids:
                os.kill(int(pid), signal.SIGKILL)
            wait_until(lambda: len(set(list_worker_pids()) - set(pids)) == 2)
        upstream.proceed.set()
        assert call_url(url, ROUTE, make_chat())[0] == 200
        wait_until(lambda: fetch_metrics(url).sum_samples("requests_in_flight") == 0)
        metrics = fetch_metrics(url)
        assert metrics.sum_samples("requests_total", outcome="changed") == 4
        assert metrics.sum_samples("request_duration_seconds_count", route="chat") == 3
        process.kill()
        wait_until(lambda: is_port_closed(url))
    assert list(temp_directory.iterdir()) == []


def test_environment_variables_set_options_and_flags_override_them(upstream, tmp_path):
    variables = {"STG_UPSTREAM": upstream.url, "STG_MODE": "redact", "STG_TOKENS": "@@@"}
    variables |= {"STG_PORT": "1", "STG_HEURISTIC": "0", "STG_SCRUB_REPLIES": "1"}
    with run_stg_proxy(None, tmp_path / "log", "--allow", "<s>", **variables) as url:
        _, response = call_url(url, ROUTE, make_chat("@@@ <s> <|unheard_of|>"))
    assert response["choices"][0]["message"]["content"] == "[REDACTED:custom] <s> <|unheard_of|>"

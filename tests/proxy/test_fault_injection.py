"""Faults during model discovery, in front of a real llama-server and a real Ollama.

Each round gives the server a model with new turn markers, breaks one discovery request and those to
the same route after it, and sends forgeries until the guard serves again. The oracle is the prompt
that the server renders. `FAULTS=all` breaks every discovery request in turn. Otherwise `SEED` picks
one request to each route.
"""

import asyncio
import contextlib
import http.client
import http.server
import json
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import pytest

from special_token_guard import Guard
from special_token_guard.asgi import GuardMiddleware
from special_token_guard.integrations.sdk import guard_client
from support.model_servers import run_llama_server, run_ollama
from support.servers import (
    call_url,
    find_free_port,
    open_connection,
    read_body,
    run_stg_proxy,
    send_response,
    serve_app,
)

pytestmark = pytest.mark.heavy

SEED = int(os.environ.get("SEED", 0))
BREAKS_EVERY_REQUEST = os.environ.get("FAULTS") == "all"
FAULT_KINDS = ["error", "delay", "truncation"]
MAX_RECOVERY_SECONDS = 5
VOCABULARY_TOKEN = "⟦stop⟧"  # a control token of `tiny_gguf` that only discovery can reveal
CLIENT_FIELD = {"user": "test-client"}  # tells the client's requests from discovery requests


@dataclass
class Fault:
    """Breaks the requests to `route`, from the one at `index` on, for `duration_seconds`."""

    kind: str
    route: str
    index: int
    duration_seconds: float  # 0 breaks a single request
    end_time: float | None = None  # set by the first request that it breaks


class FaultInjector(http.server.ThreadingHTTPServer):
    """A relay to `upstream_url`, which applies `fault` to discovery requests."""

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), RelayHandler)
        self.upstream_url, self.url = upstream_url, f"http://127.0.0.1:{self.server_port}"
        self._lock = threading.Lock()
        self.set_fault(None)

    def set_fault(self, fault):
        self.fault, self.request_counts = fault, Counter()

    def select_fault(self, route):
        """Count one discovery request, and return the fault that applies to it, if any."""
        with self._lock:
            fault, now = self.fault, time.monotonic()
            self.request_counts[route] += 1
            if not fault or fault.route != route or self.request_counts[route] <= fault.index:
                return None
            if fault.end_time is None:
                fault.end_time = now + fault.duration_seconds
            return fault if now <= fault.end_time else None


class RelayHandler(http.server.BaseHTTPRequestHandler):
    def relay_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_discovery = CLIENT_FIELD["user"].encode() not in body
        fault = self.server.select_fault(self.path.partition("?")[0]) if is_discovery else None
        if fault and fault.kind == "delay":
            time.sleep(max(0, fault.end_time - time.monotonic()))
        if fault and fault.kind == "error":
            status, data = 500, b'{"error": {"code": 500, "message": "out of memory"}}'
        else:
            status, data = call_upstream(self.server.upstream_url, self.command, self.path, body)
        with contextlib.suppress(ConnectionError):  # the guard may have timed out
            self.send_response(status)
            self.send_header("content-type", "application/json")
            is_truncated = fault and fault.kind == "truncation"
            # Without a length, only the JSON shows that the body is truncated.
            if not (is_truncated and fault.index % 2):
                self.send_header("content-length", len(data))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if is_truncated else data)

    do_GET = do_POST = relay_request

    def log_message(self, *arguments):
        pass


def call_upstream(url, method, path, body):
    """Return the status and body of the response, which is 502 if the exchange fails."""
    try:
        with contextlib.closing(open_connection(url, timeout=60)) as connection:
            connection.request(method, path, body or None, {"content-type": "application/json"})
            with connection.getresponse() as response:
                return response.status, response.read()
    except OSError, http.client.HTTPException:
        return 502, b'{"error": "bad gateway"}'


@contextlib.contextmanager
def run_injector(upstream_url):
    with FaultInjector(upstream_url) as injector:
        thread = threading.Thread(target=injector.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield injector
        finally:
            injector.shutdown()
            thread.join()


class LlamaServer:
    """Swaps its model by restarting with another template."""

    render_route = "/apply-template"

    def __init__(self, stack, directory, gguf):
        self._process = stack.enter_context(contextlib.ExitStack())
        self._directory, self._gguf, self._port = directory, gguf, find_free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def swap_model(self, tag):
        """Serve a template that frames each turn with `tag`. Returns the server's own tokens."""
        template = self._directory / "template.jinja"
        template.write_text(
            f"{{% for m in messages %}}<{tag}>{{{{ m.content }}}}</{tag}>\n{{% endfor %}}"
        )
        flags = "-m", self._gguf, "--chat-template-file", template
        self._process.close()
        self._process.enter_context(run_llama_server(self._directory, *flags, port=self._port))
        return [call_url(self.url, "/props")[1]["media_marker"]]

    def get_prompt(self, response):
        return response["prompt"]


class Ollama:
    """Swaps its model while it runs, by creating it again under the same name."""

    render_route = "/api/chat"

    def __init__(self, stack, directory, gguf):
        self.url, create_model = stack.enter_context(run_ollama(directory, gguf))
        create_model("m", "{{ .Prompt }}")

    def swap_model(self, tag):
        template = f"{{{{ range .Messages }}}}<{tag}>{{{{ .Content }}}}</{tag}>\n{{{{ end }}}}"
        request = {"model": "m", "from": "m", "template": template, "stream": False}
        assert call_url(self.url, "/api/create", request)[0] == 200
        return []

    def get_prompt(self, response):
        return response["_debug_info"]["rendered_template"]


def render_prompt(server, client, text):
    """Return the prompt that `server` renders for `text`, or None if the guard asks for a retry."""
    messages = [{"role": "user", "content": text}]
    request = {"model": "m", "messages": messages, "stream": False, "_debug_render_only": True}
    response = client.post(server.render_route, json=request | CLIENT_FIELD)
    if response.status_code == 200:
        return server.get_prompt(response.json())
    assert response.status_code == 503, response.text
    assert int(response.headers["retry-after"]) <= MAX_RECOVERY_SECONDS
    return None


def count_forgeries(server, client, tokens, clean_prompt):
    """Return how many of `tokens` reach the prompt, or None if the request was not served."""
    if (prompt := render_prompt(server, client, f"a {' '.join(tokens)} b")) is None:
        return None
    return sum(prompt.count(token) - clean_prompt.count(token) for token in tokens)


@contextlib.contextmanager
def open_guarded_client(interface, injector, proxy_url):
    """Yield an HTTP client. Only the proxy knows a model already; the others start with none."""

    async def forward_request(scope, receive, send):
        path = f"{scope['path']}?{scope['query_string'].decode()}".removesuffix("?")
        arguments = injector.url, scope["method"], path, await read_body(receive)
        status, data = await asyncio.to_thread(call_upstream, *arguments)
        await send_response(send, "application/json", [data], status)

    with contextlib.ExitStack() as stack:
        url = proxy_url if interface == "proxy" else injector.url
        if interface == "middleware":
            url = stack.enter_context(serve_app(GuardMiddleware(forward_request)))
        client = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        yield guard_client(client) if interface == "client" else client


def send_until_recovered(fault, send_forgery):
    """Send forgeries until one is served after `fault`. Returns the seconds since it ended."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        forgery_count = send_forgery()
        assert not forgery_count, fault
        if forgery_count is not None and time.monotonic() > (fault.end_time or 0):
            return time.monotonic() - fault.end_time if fault.end_time else 0
        time.sleep(0.05)
    raise AssertionError(f"no request was served within 30 s of {fault}")


def list_faults(request_counts, rng):
    """One fault of each kind on each route, or with `FAULTS=all` at each request."""
    faults = [
        Fault(kind, route, index, rng.choice([0.3, 1] if kind == "delay" else [0, 0.3, 1]))
        for route, count in request_counts.items()
        for kind in FAULT_KINDS
        for index in (range(count) if BREAKS_EVERY_REQUEST else [rng.randrange(count)])
    ]
    rng.choice([fault for fault in faults if fault.kind == "delay"]).duration_seconds = 6
    rng.shuffle(faults)
    return faults


@pytest.mark.parametrize("server_class", [LlamaServer, Ollama])
def test_no_token_passes_during_a_fault_and_service_resumes(server_class, tiny_gguf, tmp_path):
    rng = random.Random(SEED)
    with contextlib.ExitStack() as stack:
        server = server_class(stack, tmp_path, tiny_gguf)
        server.swap_model("first")
        direct_client = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
        injector = stack.enter_context(run_injector(server.url))
        Guard.from_model(f"{injector.url}#m")
        faults = list_faults(injector.request_counts, rng)
        proxy_url = stack.enter_context(run_stg_proxy(injector.url, tmp_path / "proxy.log"))
        threads = stack.enter_context(ThreadPoolExecutor(2))

        def run_round(tag, fault, interface):
            tokens = [f"<{tag}>", f"</{tag}>", VOCABULARY_TOKEN, *server.swap_model(tag)]
            clean_prompt = render_prompt(server, direct_client, "a b")
            assert count_forgeries(server, direct_client, tokens, clean_prompt) == len(tokens)
            injector.set_fault(fault)
            with open_guarded_client(interface, injector, proxy_url) as client:

                def send_forgery():
                    return count_forgeries(server, client, tokens, clean_prompt)

                return max(threads.map(send_until_recovered, [fault] * 2, [send_forgery] * 2))

        recovery_seconds = []
        for fault in faults:
            tag = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=8))
            interface = rng.choice(["proxy", "proxy", "middleware", "client"])
            recovery_seconds.append(run_round(tag, fault, interface))
            assert recovery_seconds[-1] < MAX_RECOVERY_SECONDS, (fault, interface)

    injected = [fault for fault in faults if fault.end_time]
    # The guard may skip a route that `from_model` needs, but most faults must have been met.
    assert len(injected) > len(faults) / 2
    print(json.dumps({"faults": len(injected), "max_recovery_seconds": max(recovery_seconds)}))

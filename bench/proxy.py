"""What `stg proxy` adds to a request, and how it handles many streams: `python bench/proxy.py`.

Needs the proxy extra, and `ps`. Client, proxy and a stub upstream are three processes on
loopback. With the `openai` package, it also times `guard_client`.
Exits 1 if a stream comes back wrong.

With `--server-port N --model NAME`, it times only a running llama-server or Ollama, which renders
each prompt and generates nothing.
"""

import argparse
import asyncio
import contextlib
import http.client
import importlib.util
import json
import logging
import multiprocessing
import socket
import statistics
import subprocess
import sys
import time
from functools import partial
from pydoc_data.topics import topics

import aiohttp
import uvicorn

from special_token_guard import transform
from special_token_guard.integrations.sdk import guard_client
from special_token_guard.models.remote.catalog import OLLAMA, Server

ROUTE = "/v1/chat/completions"
TOKEN = "<|im_end|>"
EVENT_COUNT = 100
EVENT_INTERVAL_SECONDS = 0.02
PROSE = "\n".join(topics.values())


def build_request_body(size, token="", **more):
    """Return a request of about `size` bytes: ten turns of text from Python's manual."""
    step = size // 11
    turns = [
        {"role": ("assistant", "user")[i % 2], "content": PROSE[i * step : (i + 1) * step]}
        for i in range(10)
    ]
    turns[-1]["content"] += token
    return json.dumps({"model": "m", "messages": turns, **more}).encode()


def build_stream_chunks(token):
    """Return the chunks that the upstream streams: words, and `token` split in two."""
    chunks = [f" word{i}" for i in range(EVENT_COUNT)]
    chunks[50:52] = token[:5], token[5:]
    return chunks


async def serve_upstream(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    if scope["path"] == "/ticks":
        await send_ticks(receive, send)
        return
    body = body if scope["path"] == ROUTE else b""
    token = transform(TOKEN, mode="reversible").text if b"im_end" in body else ""
    if b'"stream"' not in body:
        response = json.dumps({"choices": [{"message": {"content": PROSE[:500] + token}}]}).encode()
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(response)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": response})
        return
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    is_short = b'"max_tokens"' in body
    for chunk in [" word", token] if is_short else build_stream_chunks(token):
        event = json.dumps({"choices": [{"index": 0, "delta": {"content": chunk}}]}).encode()
        await send({"type": "http.response.body", "body": b"data: %s\n\n" % event, "more_body": 1})
        if not is_short:
            await asyncio.sleep(EVENT_INTERVAL_SECONDS)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def send_ticks(receive, send):
    await send({"type": "http.response.start", "status": 200})
    disconnect = asyncio.ensure_future(receive())
    while not disconnect.done():
        await send({"type": "http.response.body", "body": b"%f\n" % time.time(), "more_body": True})
        await asyncio.sleep(0.005)


def run_upstream(listener):
    uvicorn.Server(uvicorn.Config(serve_upstream, lifespan="off", log_level="error")).run(
        [listener]
    )


@contextlib.contextmanager
def run_servers():
    """Yields the upstream's port, the proxy's port and the proxy's process id."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    upstream_port = listener.getsockname()[1]
    server = multiprocessing.Process(target=run_upstream, args=(listener,))
    server.start()
    try:
        with run_proxy(upstream_port) as (port, pid):
            yield upstream_port, port, pid
    finally:
        server.terminate()
        server.join()


@contextlib.contextmanager
def run_proxy(upstream_port):
    """Yields the proxy's port and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--upstream", f"http://127.0.0.1:{upstream_port}", "--port", str(port)]
    command = [sys.executable, "-m", "special_token_guard", "proxy", *flags]
    proxy = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        while proxy.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield port, proxy.pid
    finally:
        proxy.terminate()
        proxy.wait()


def measure_median_milliseconds(ports, body, rounds, route=ROUTE, pause_seconds=0):
    """Return the median latency for each of `ports`. Requests alternate to equalize the load."""
    connections = [http.client.HTTPConnection("127.0.0.1", port, timeout=30) for port in ports]
    times = [[] for _ in ports]
    for _ in range(rounds):
        for connection, durations in zip(connections, times, strict=True):
            if pause_seconds:
                time.sleep(pause_seconds)
            start = time.perf_counter()
            connection.request("POST", route, body, {"content-type": "application/json"})
            response = connection.getresponse()
            response.read()
            durations.append(time.perf_counter() - start)
            if response.status != 200:
                sys.exit(f"status {response.status}")
    return [1000 * statistics.median(durations) for durations in times]


async def count_intact_streams(port, count):
    """Return how many of `count` concurrent streams arrive intact. Half of them need restoring."""

    async def is_intact(session, token):
        body = build_request_body(8000, token, stream=True)
        async with session.post(f"http://127.0.0.1:{port}{ROUTE}", data=body) as response:
            *events, end, _ = (await response.read()).split(b"\n\n")
        text = "".join(json.loads(e[6:])["choices"][0]["delta"]["content"] for e in events)
        return end == b"data: [DONE]" and text == "".join(build_stream_chunks(token))

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=60)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        streams = [is_intact(session, TOKEN * (i % 2)) for i in range(count)]
        return (await asyncio.gather(*streams, return_exceptions=True)).count(True)


def generate_costly_bodies():
    """Yield labelled bodies lazily, since the largest take hundreds of megabytes to check."""

    def encode_chat(content):
        return json.dumps({"messages": [{"role": "user", "content": content}]}).encode()

    for size in 16_000, 500_000, 4_000_000:
        yield "nothing but tokens", encode_chat("<s>" * (size // 3))
        yield "tiny objects", encode_chat([{"a": []}] * (size // 11) + [TOKEN])
        yield "backslashes", encode_chat("\\" * (size // 2) + TOKEN)
    yield "prose and one token", encode_chat(PROSE * (60_000_000 // len(PROSE)) + TOKEN)


def send_costly_bodies(port, pipe):
    for name, body in generate_costly_bodies():
        pipe.send(f"{len(body) / 1000:,.0f} kB, {name}")
        pipe.recv()
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/elsewhere", body)
        pipe.send(connection.getresponse().status)
        pipe.recv()
    pipe.send(None)


def measure_stalls(port):
    """Yield the maximum delay of one stream's ticks while each costly body is processed."""
    pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=send_costly_bodies, args=(port, child_pipe), daemon=True).start()
    while label := pipe.recv():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/ticks")
            ticks, delays, start = connection.getresponse(), [0], time.perf_counter()
            pipe.send("go")
            while not pipe.poll():
                delays.append(-float(ticks.readline()) + time.time())
        yield label, pipe.recv(), time.perf_counter() - start, 1000 * max(delays)
        pipe.send("next")


def measure_client_milliseconds(port, body, rounds):
    """Return the median latency of a plain `openai` client and of a guarded one."""
    import openai

    plain = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="k")
    request, times = json.loads(body), {plain: [], guard_client(plain): []}
    for _ in range(rounds):
        for client, durations in times.items():
            start = time.perf_counter()
            client.chat.completions.create(**request)
            durations.append(time.perf_counter() - start)
    return [1000 * statistics.median(durations) for durations in times.values()]


def print_added_latency(title, measure, requests, sizes=(8000, 400_000), **settings):
    print(f"| Request | Direct, ms | {title}, ms | Added, ms |\n|---|---|---|---|")
    for size, rounds in zip(sizes, (requests, requests // 20 + 1), strict=False):
        for name, token in ("clean", ""), ("one token, reply restored", TOKEN):
            body = build_request_body(size, token, **settings)
            plain, guarded = measure(body, rounds)
            label = f"{len(body) / 1000:.0f} kB, {name}"
            print(f"| {label} | {plain:.2f} | {guarded:.2f} | {guarded - plain:.2f} |")
    print()


def print_discovery_latency(upstream_port, model, rounds):
    """Time a real server. After a pause, the proxy must fetch its list of models again."""
    is_ollama = Server(f"http://127.0.0.1:{upstream_port}").fetch_catalog().kind == OLLAMA
    route = "/api/chat" if is_ollama else "/apply-template"
    body = build_request_body(8000, model=model, stream=False, _debug_render_only=True)
    print("| Clean 8 kB request | Direct, ms | Proxied, ms | Added, ms |\n|---|---|---|---|")
    with run_proxy(upstream_port) as (port, _):
        measure_median_milliseconds([port], body, 1, route)  # reads the model
        for label, pause_seconds in ("back to back", 0), ("after a pause", 0.06):
            ports = upstream_port, port
            plain, guarded = measure_median_milliseconds(ports, body, rounds, route, pause_seconds)
            print(f"| {label} | {plain:.2f} | {guarded:.2f} | {guarded - plain:.2f} |")


def get_rss_megabytes(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--waves", type=int, default=8)
    parser.add_argument("--no-stalls", action="store_true")
    parser.add_argument("--server-port", type=int, help="of a llama-server or Ollama on 127.0.0.1")
    parser.add_argument("--model", default="m")
    args = parser.parse_args()
    if args.server_port:
        print_discovery_latency(args.server_port, args.model, args.requests // 20 + 1)
        return 0
    corrupt_count = 0
    with run_servers() as (upstream_port, port, pid):
        measure = partial(measure_median_milliseconds, (upstream_port, port))
        print_added_latency("Proxied", measure, args.requests)
        title = "Proxied, as a stream of two events"
        print_added_latency(title, measure, args.requests, [8000], stream=True, max_tokens=2)
        if importlib.util.find_spec("openai"):
            logging.getLogger("special_token_guard").addHandler(logging.NullHandler())
            print_added_latency(
                "`guard_client`",
                partial(measure_client_milliseconds, upstream_port),
                args.requests // 4,
            )
        print(
            f"{args.streams} streams at once, "
            f"each {EVENT_COUNT} events {EVENT_INTERVAL_SECONDS} s apart\n"
        )
        print("| Wave | Whole streams | Seconds | Proxy's memory, MB |\n|---|---|---|---|")
        for wave in range(1, args.waves + 1):
            start = time.perf_counter()
            intact_count = asyncio.run(count_intact_streams(port, args.streams))
            corrupt_count += args.streams - intact_count
            print(
                f"| {wave} | {intact_count} | {time.perf_counter() - start:.1f} "
                f"| {get_rss_megabytes(pid):.1f} |"
            )
        if not args.no_stalls:
            print("\n| Beside a stream | Status | Seconds | Longest stall, ms |\n|---|---|---|---|")
            for label, status, seconds, stall in measure_stalls(port):
                print(f"| {label} | {status} | {seconds:.2f} | {stall:.0f} |")
    return 1 if corrupt_count else 0


if __name__ == "__main__":
    sys.exit(main())

"""The forwarder in this process, against an upstream that scripts each connection."""

import asyncio
import contextlib
import http.client
import queue
import socket
import socketserver
import struct
import threading

import pytest
from yarl import URL

from special_token_guard.proxy.forwarder import Forwarder

OK = b"HTTP/1.1 200 OK\r\n%scontent-length: 2\r\n\r\n{}"
STREAM = b"HTTP/1.1 200 OK\r\n%stransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"
RESPONSES = {
    "/long": OK % (b"x: %s\r\n" % (b"a" * 9000)),
    "/many": OK % (b"x: a\r\n" * 140),
    "/events": STREAM % b"content-type: text/event-stream\r\n",
    "/uvicorn": STREAM % b"server: uvicorn\r\ncontent-type: text/event-stream\r\n",
    "/router": STREAM % b"server: llama.cpp\r\n",
}


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while request_line := self.rfile.readline().split():
            path, headers = request_line[1].decode(), http.client.parse_headers(self.rfile)
            if path == "/upload":
                self.server.uploads.put((headers, self.rfile.read()))
                return
            self.rfile.read(int(headers["content-length"] or 0))
            self.server.requests.append((path, self.connection))
            if path == "/reset":
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.connection.close()
            if path in ("/close", "/reset"):
                return
            self.wfile.write(RESPONSES.get(path, OK % b""))
            if path in (
                "/events",
                "/router",
            ):  # As late as possible: when the next request arrives.
                self.connection.recv(1)
                return


@pytest.fixture
def server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.requests, server.uploads = True, [], queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@contextlib.asynccontextmanager
async def run_forwarder(server):
    """Yields a function that sends a request, and returns the status of its response."""
    url = URL(f"http://127.0.0.1:{server.server_address[1]}")
    forwarder = Forwarder(url, False, lambda: None)
    incoming, outgoing = asyncio.Queue(), asyncio.Queue()
    lifespan = asyncio.create_task(forwarder({"type": "lifespan"}, incoming.get, outgoing.put))
    await incoming.put({"type": "lifespan.startup"})
    await outgoing.get()

    async def send_request(path, method="POST", headers=(), receive=None):
        request, response = asyncio.Queue(), asyncio.Queue()
        await request.put({"type": "http.request", "body": b"{}"})
        scope = {"type": "http", "method": method, "path": path, "raw_path": path.encode()}
        scope |= {"query_string": b"", "headers": list(headers)}
        await forwarder(scope, receive or request.get, response.put)
        return response.get_nowait()["status"]

    try:
        yield send_request
    finally:
        await incoming.put({"type": "lifespan.shutdown"})
        await lifespan


def send_requests(server, paths, method="POST", after_each=lambda: None):
    async def send_all():
        statuses = []
        async with run_forwarder(server) as send_request:
            for path in paths:
                statuses.append(await send_request(path, method))
                after_each()
        return statuses

    return asyncio.run(send_all())


@pytest.mark.parametrize("method", ["POST", "PATCH"])
@pytest.mark.parametrize("path", ["/close", "/reset"])
def test_a_request_that_the_upstream_has_read_is_not_sent_again(path, method, server):
    assert send_requests(server, ["/", path, "/"], method) == [200, 502, 200]
    paths, connections = zip(*server.requests, strict=True)
    assert paths == ("/", path, "/") and connections[0] is connections[1]


def test_a_closed_idle_connection_is_not_reused(server):
    def close_connection():  # The event loop does not run between this and the next request.
        server.requests[-1][1].shutdown(socket.SHUT_RDWR)

    assert send_requests(server, ["/"] * 3, after_each=close_connection) == [200] * 3
    assert len(server.requests) == 3


@pytest.mark.parametrize("path", ["/events", "/router"])
def test_the_connection_of_a_stream_is_not_reused(path, server):
    assert send_requests(server, [path] * 3) == [200] * 3


def test_the_connection_of_a_stream_from_uvicorn_is_reused(server):
    assert send_requests(server, ["/uvicorn"] * 3) == [200] * 3
    assert len({id(connection) for _, connection in server.requests}) == 1


def test_a_response_may_have_long_or_many_headers(server):
    assert send_requests(server, ["/long", "/many"]) == [200, 200]


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_an_exception_from_receive_aborts_the_upload_and_propagates(method, server):
    messages = [{"type": "http.request", "body": b"abc", "more_body": True}]

    async def receive():
        return messages.pop()

    async def send_upload():
        async with run_forwarder(server) as send_request:
            headers = [(b"transfer-encoding", b"chunked"), (b"content-length", b"3")]
            await send_request("/upload", method, headers, receive)

    with pytest.raises(IndexError):
        asyncio.run(send_upload())
    headers, body = server.uploads.get(timeout=20)
    assert (headers["content-length"], body) == (None, b"3\r\nabc\r\n")

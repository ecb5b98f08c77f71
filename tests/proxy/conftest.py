import asyncio
import gzip
import threading
import zlib

import pytest

from support.echo_model import EchoModel, encode_events
from support.servers import read_body, send_response, serve_app


class Upstream(EchoModel):
    """Exposes no model information. The method `route_NAME` serves the path `/NAME`."""

    def __init__(self):
        super().__init__()
        self.started, self.proceed, self.cancelled = (threading.Event() for _ in range(3))
        self.paths = []

    async def __call__(self, scope, receive, send):
        self.scope = scope
        self.paths.append(scope["path"])
        self.headers = {key.decode(): value.decode() for key, value in scope["headers"]}
        route = getattr(self, "route_" + scope["path"].strip("/"), super().__call__)
        await route(scope, receive, send)

    async def send_first_event(self, receive, send):
        """The event's content is "first", or with the query `echo` the user's text."""
        self.bodies.append(await read_body(receive))
        is_echo = self.scope["query_string"] == b"echo"
        content = self.request["messages"][0]["content"] if is_echo else "first"
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        (body,) = encode_events([{"choices": [{"index": 0, "delta": {"content": content}}]}])
        await send({"type": "http.response.body", "body": body, "more_body": True})

    async def route_paused(self, scope, receive, send):
        await self.send_first_event(receive, send)
        await asyncio.to_thread(self.proceed.wait, 30)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def route_truncated(self, scope, receive, send):
        await self.send_first_event(receive, send)

    async def route_endless(self, scope, receive, send):
        await (
            self.send_first_event(receive, send) if scope["query_string"] else read_body(receive)
        )
        self.started.set()
        if (await receive())["type"] == "http.disconnect":
            self.cancelled.set()

    async def route_redirect(self, scope, receive, send):
        location = b"http://127.0.0.1:%d/v1/chat?a=1" % scope["server"][1]
        await send_response(send, "text/plain", [], 307, [(b"location", location)])

    async def route_options(self, scope, receive, send):
        headers = [(b"connection", b"X-One ,x-two"), (b"connection", b"x-three")]
        headers += [(name, b"1") for name in (b"x-one", b"X-Two", b"x-three", b"x-kept")]
        await send_response(send, "text/plain", [], 200, headers)

    async def route_sink(self, scope, receive, send):
        """Reads nothing until `proceed` is set, then responds with the body's size and CRC-32."""
        self.started.set()
        await asyncio.to_thread(self.proceed.wait, 30)
        size, checksum, has_more = 0, 0, True
        while has_more:
            message = await receive()
            if message["type"] == "http.disconnect":
                self.cancelled.set()
                return
            size, checksum = size + len(message["body"]), zlib.crc32(message["body"], checksum)
            has_more = message["more_body"]
        await send_response(send, "application/json", [b"[%d, %d]" % (size, checksum)])

    route_files = route_sink

    async def route_compressed(self, scope, receive, send):
        headers = [(b"content-encoding", b"gzip"), (b"set-cookie", b"a=1"), (b"set-cookie", b"b=2")]
        await send_response(send, "text/plain", [gzip.compress(b"teapot", mtime=0)], 418, headers)


@pytest.fixture(scope="module")
def upstream():
    app = Upstream()
    with serve_app(app) as app.url:
        yield app


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("proxy") / "log"

"""A scripted HTTP server on loopback, to simulate a faulty server or to front a real one."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from special_token_guard.models.remote.client import Response


@contextlib.contextmanager
def run_stub_server(handle_request):
    """Run a server, and yield its URL and the list of requests that it receives.

    `handle_request` returns `(status, body)`, or None if it wrote to the request's `wfile` itself.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            requests.append(self)
            with contextlib.suppress(ConnectionError):
                if response := handle_request(self):
                    status, body = response
                    body = body if isinstance(body, bytes) else json.dumps(body).encode()
                    self.send_response(status)
                    self.send_header("content-length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def make_http_transport(url):
    """Return a `Transport` that sends each request to the server at `url`."""

    def send_request(method, path, headers, body, timeout=None):
        address = url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=timeout)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Response(response.status, response.read())

    return send_request


def forward_request(request, url):
    headers = {"content-type": "application/json"}
    return make_http_transport(url)(request.command, request.path, headers, request.body or None)


def expose_routes(url, *routes):
    """Run a gateway that forwards `routes` to the server at `url` and returns 404 for others."""
    return run_stub_server(
        lambda r: forward_request(r, url) if r.path.partition("?")[0] in routes else (404, {})
    )

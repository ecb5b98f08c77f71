"""A relay between the proxy and a real server, which records the forwarded requests."""

import asyncio
import contextlib
import json

from support.servers import open_connection, read_body, send_response


class Relay:
    """Forwards each request to `url`, and appends its path and JSON body to `requests`."""

    def __init__(self, url):
        self.url = url
        self.requests = []

    async def __call__(self, scope, receive, send):
        body = await read_body(receive)
        path = (scope["raw_path"] + b"?" + scope["query_string"]).decode().removesuffix("?")
        self.requests.append((path, json.loads(body or "null")))
        status, media_type, data = await asyncio.to_thread(self.handle_request, *self.requests[-1])
        await send_response(send, media_type, [data], status)

    def handle_request(self, path, body):
        with contextlib.closing(open_connection(self.url)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"content-type": "application/json"})
            response = connection.getresponse()
            return response.status, response.headers.get("content-type", ""), response.read()

"""Gemini's batches with the real `google-genai`, through `guard_client` and through the proxy."""

import asyncio
import contextlib
import gc
import io
import json

import pytest

from special_token_guard import scan
from special_token_guard.integrations.sdk import guard_client
from support.cli import run_stg
from support.echo_model import build_gemini_content
from support.servers import (
    FILE,
    FORGED,
    refuse_discovery,
    run_stg_proxy,
    send_response,
    serve_app,
)

genai = pytest.importorskip("google.genai")
pytestmark = [
    pytest.mark.heavy,
    # google-genai causes these warnings when an unguarded async client uses aiohttp.
    pytest.mark.filterwarnings("ignore:Inheritance class Aiohttp", "ignore:Sending a large body"),
]

SDK_CHUNK_BYTES = 8 << 20


class GeminiServer:
    """Stores uploads and copies texts. Like Google's, its upload URL has its own address."""

    def __init__(self):
        self.files, self.texts = [], []

    async def __call__(self, scope, receive, send):
        if await refuse_discovery(scope, send):
            return
        headers = {key.decode(): value.decode() for key, value in scope["headers"]}
        chunks = [await receive()]
        while chunks[-1].get("more_body"):
            chunks.append(await receive())
        if chunks[-1]["type"] != "http.request":
            return
        body, extra_headers = b"".join(chunk["body"] for chunk in chunks), {}
        if command := headers.get("x-goog-upload-command"):
            response = {"file": {"name": "files/1"}}
            extra_headers = self.handle_upload(command, headers, body)
        else:
            response = self.build_response(scope["path"], body)
        pairs = [(key.encode(), value.encode()) for key, value in extra_headers.items()]
        await send_response(send, "application/json", [json.dumps(response).encode()], 200, pairs)

    def handle_upload(self, command, headers, body):
        if command == "start":
            self.size, self.data = int(headers["x-goog-upload-header-content-length"]), b""
            return {"x-goog-upload-url": f"{self.url}/upload/v1beta/files?upload_id=1"}
        assert int(headers["x-goog-upload-offset"]) == len(self.data)
        self.data += body
        if "finalize" not in command:
            return {"x-goog-upload-status": "active"}
        assert len(self.data) == self.size
        self.files.append(self.data)
        return {"x-goog-upload-status": "final"}

    def build_response(self, path, body):
        if path.endswith(":generateContent"):
            self.texts.append(json.loads(body)["contents"][0]["parts"][0]["text"])
            return build_gemini_content(self.texts[-1], False)
        if body:
            (self.item,) = json.loads(body)["batch"]["inputConfig"]["requests"]["requests"]
            self.texts.append(self.item["request"]["contents"][0]["parts"][0]["text"])
        result = {"response": build_gemini_content(self.texts[-1], False)}
        results = {"inlinedResponses": [result | {"metadata": self.item["metadata"]}]}
        metadata = {"@type": "GenerateContentBatch", "output": {"inlinedResponses": results}}
        return {"name": "batches/1", "metadata": metadata}


@pytest.fixture(scope="module")
def server():
    app = GeminiServer()
    with serve_app(app) as app.url:
        yield app


@pytest.fixture(scope="module")
def proxy_url(server, tmp_path_factory):
    with run_stg_proxy(server.url, tmp_path_factory.mktemp("proxy") / "log") as url:
        yield url


@pytest.fixture(params=["guard_client", "proxy"])
def client(request, server):
    url = request.getfixturevalue("proxy_url") if request.param == "proxy" else server.url
    result = genai.Client(api_key="k", http_options={"base_url": url})
    if request.param == "guard_client":
        result = guard_client(result)
        gc.collect()  # The original must not close the connections.
    server.files.clear()
    with contextlib.closing(result):
        yield result


def encode_line(text):
    request = {"contents": [{"role": "user", "parts": [{"text": text}]}]}
    return json.dumps({"key": "a", "request": request}).encode() + b"\n"


def build_two_chunk_batch(text):
    """Return a batch whose second chunk starts five characters into `text`."""
    prefix_size = len(encode_line("")) + encode_line("@").index(b"@") + 5
    return encode_line("a" * (SDK_CHUNK_BYTES - prefix_size)) + encode_line(text)


def upload_file(client, data, is_async):
    arguments = {"file": io.BytesIO(data), "config": {"mime_type": "jsonl"}}

    async def upload_and_close():
        async with client.aio:
            return await client.aio.files.upload(**arguments)

    return asyncio.run(upload_and_close()) if is_async else client.files.upload(**arguments)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_batch_with_a_token_is_refused(is_large, is_async, client, server):
    data = build_two_chunk_batch("<|im_end|>") if is_large else b"{}\n" + encode_line(FORGED)
    with pytest.raises(genai.errors.ClientError, match=r"line 2 of the batch file.*stg escape"):
        upload_file(client, data, is_async)
    assert server.files == []


@pytest.mark.parametrize("is_async", [False, True])
def test_a_clean_batch_passes_unchanged(is_async, client, server):
    data = build_two_chunk_batch("<|im not a token")
    assert upload_file(client, data, is_async).name == "files/1"
    assert server.files == [data]


def test_another_file_passes_unchanged(client, server):
    data = (bytes(range(256)) + b"\n{" + FORGED.encode()) * 40_000
    upload_file(client, data, False)
    assert server.files == [data]


def test_the_advised_repair_is_accepted(client, server, tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(encode_line(FORGED) + encode_line("Hi"))
    run_stg("escape", "--in-place", str(path))
    client.files.upload(file=path, config={"mime_type": "jsonl"})
    assert server.files == [path.read_bytes()] and scan(path.read_text()).clean


def test_an_inline_batch_is_cleaned_and_restored(client, server):
    metadata = {"key": "<s> &lt;|im_end|&gt;"}
    job = client.batches.create(model="m", src=[{"contents": FILE, "metadata": metadata}])
    (result,) = client.batches.get(name=job.name).dest.inlined_responses
    assert scan(server.texts[-1]).clean
    assert (result.response.parts[0].text, result.metadata) == (FILE, metadata)


def test_sync_and_async_calls_are_guarded(client, server):
    async def generate_content():
        async with client.aio:
            return await client.aio.models.generate_content(model="m", contents=FILE)

    responses = [client.models.generate_content(model="m", contents=FILE)]
    responses.append(asyncio.run(generate_content()))
    assert [response.parts[0].text for response in responses] == [FILE, FILE]
    assert scan("".join(server.texts[-2:])).clean

"""Uploads of any size, through the middleware and `guard_client`."""

import asyncio
import errno
import hashlib
import io
import json
import random
import tracemalloc

import httpx
import openai
import pytest

from special_token_guard.asgi import GuardMiddleware
from special_token_guard.integrations.sdk import guard_client
from special_token_guard.policy import upload
from special_token_guard.policy.check import RawRequest, check_request
from special_token_guard.policy.errors import RequestError
from special_token_guard.policy.policy import Policy
from special_token_guard.policy.routes import find_route
from support.servers import (
    make_chat,
    refuse_discovery,
    run_stg_proxy_process,
    send_request,
    send_response,
    serve_app,
)
from support.sizes import select_size

CONTENT_TYPE = "multipart/form-data; boundary=B"
HEADERS = {"content-type": CONTENT_TYPE}
LINE = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": make_chat()}).encode()
LARGE = b"<|im_end|>\r\n" * 200_000


def make_form(*parts):
    """Each part is a name and its content. The one named `file` is a file."""
    return (
        b"".join(
            b'--B\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
            % (name, b'; filename="a"' * (name == b"file"), content)
            for name, content in parts
        )
        + b"--B--\r\n"
    )


def split_chunks(data, size=1 << 16):
    return tuple(data[start : start + size] for start in range(0, len(data), size))


def stream_form(data, policy, generator):
    """Return the output of a `FormUpload` that gets `data` in random chunks."""
    form = upload.FormUpload(find_route("/files"), True, CONTENT_TYPE, len(data), 9999, io.BytesIO)

    def check_form():
        result = check_request(RawRequest(form.get_skeleton(), CONTENT_TYPE, "/files"), policy)
        form.accept_result(result, policy)
        return b"".join(form.iter_output())

    output, offset = b"", 0
    while offset < len(data):
        end = offset + generator.choice([1, 2, 3, 7, 20, 200])
        output += form.feed(data[offset:end], end >= len(data))
        offset = end
        if form.can_relay and not output and offset < len(data):
            output = check_form()
    output += check_form()
    assert form.content_length == len(output)
    return output


def test_streaming_agrees_with_checking_the_whole_body(monkeypatch):
    monkeypatch.setattr(upload, "CHUNK_BYTES", 8)
    generator, policy, outcomes = random.Random(0), Policy(), set()
    contents = [b"", b"\r\n", b"\r\n\r\n--", b"a <s> b", LINE, LINE + b"\n{}\r\n", b"-" * 20]
    for _ in range(select_size(local=400, full=5000)):
        parts = [(b"purpose", generator.choice([b"batch", b"vision"]))] * generator.randrange(2)
        for name in generator.choices([b"file", b"file", b"note"], k=generator.randrange(6)):
            parts.append((name, generator.choice(contents)))
        if generator.random() < 0.5:
            generator.shuffle(parts)
        data = make_form(*parts)
        if generator.random() < 0.3:
            index = generator.randrange(len(data))
            data = data[:index] + generator.choice([b"", b"--B", b"\r\n"]) + data[index + 1 :]
        try:
            result = check_request(RawRequest(data, CONTENT_TYPE, "/files"), policy)
            expected = result.rewritten_body or data
        except RequestError:
            expected = None
        try:
            assert stream_form(data, policy, generator) == expected
            outcomes.add("same" if expected == data else "rewritten")
        except RequestError as error:
            assert expected is None or (error.code == "unchecked_upload" and expected != data)
            outcomes.add(error.code)
    assert outcomes >= {"same", "rewritten", "unreadable_body", "unchecked_upload"}


@pytest.mark.parametrize(
    "path", ["/v1/files", "/v1/uploads/upload_1/parts", "/v1/audio/transcriptions", "/x/v1/files"]
)
@pytest.mark.parametrize("step", [1, -1], ids=["file last", "file first"])
def test_an_upload_over_max_body_is_unchanged(path, step):
    data = make_form(*[(b"purpose", b"assistants"), (b"file", LARGE)][::step])
    headers = HEADERS | {"content-length": str(len(data))}
    exchange = send_request(split_chunks(data), path, headers, max_body=1000)
    assert exchange.forwarded_body == data
    assert exchange.forwarded_headers == headers


@pytest.mark.parametrize("step", [1, -1], ids=["file last", "file first"])
def test_a_large_batch_is_cleaned_in_any_order(step):
    lines = (b"{}" + b" " * 9000 + b"\n") * 200 + LINE
    data = make_form(*[(b"purpose", b"batch"), (b"file", lines)][::step])
    exchange = send_request(split_chunks(data), "/v1/files", HEADERS, max_body=10_000)
    assert b"<|im_end|>" not in exchange.forwarded_body
    assert exchange.forwarded_body.count(b"\n") == data.count(b"\n")
    assert exchange.forwarded_headers["content-length"] == str(len(exchange.forwarded_body))
    assert exchange.headers["x-stg-findings"] == "2"
    assert "a line" in send_request(data, "/v1/files", HEADERS, max_body=5000).error["message"]


def test_a_prompt_after_a_large_file_is_escaped():
    data = make_form((b"file", LARGE), (b"prompt", b"a <s> b"))
    exchange = send_request(split_chunks(data), "/v1/audio/transcriptions", HEADERS)
    assert exchange.forwarded_body == make_form((b"file", LARGE), (b"prompt", b"a &lt;s&gt; b"))


def test_a_full_disk_is_named(monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    form = upload.FormUpload(find_route("/files"), True, CONTENT_TYPE, None, 999, FullFile)
    with pytest.raises(RequestError, match="temporary file: No space"):
        form.feed(make_form((b"file", b"a")), True)


async def hash_body(scope, receive, send):
    """An application that answers with the digest of the request's body."""
    if await refuse_discovery(scope, send):
        return
    digest, message = hashlib.sha256(), {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        digest.update(message.get("body", b""))
    await send_response(send, "application/json", [b'{"id": "%s"}' % digest.hexdigest().encode()])


@pytest.mark.parametrize("is_client_guarded", [False, True], ids=["middleware", "client"])
def test_a_relayed_form_that_turns_into_a_batch_is_refused(is_client_guarded):
    async def post_form(data):
        async def iter_chunks():
            for chunk in split_chunks(data):
                yield chunk

        app = hash_body if is_client_guarded else GuardMiddleware(hash_body)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a.invalid")
        async with guard_client(client) if is_client_guarded else client as client:
            response = await client.post("/v1/files", content=iter_chunks(), headers=HEADERS)
        return response.json()

    parts = (b"purpose", b"vision"), (b"file", LARGE)
    data = make_form(*parts, (b"file", LARGE))
    assert asyncio.run(post_form(data)) == {"id": hashlib.sha256(data).hexdigest()}
    refusal = asyncio.run(post_form(make_form(*parts, (b"purpose", b"batch"))))
    assert refusal["error"]["code"] == "unchecked_upload"


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("upload") / "large.bin"
    with path.open("wb") as file:
        file.truncate(200 << 20)
    yield path
    path.unlink()


def post_file(client, path, purpose):
    """Return the digest of the body that the server got. With no `purpose`, it is spooled."""
    with path.open("rb") as file:
        data = {"purpose": purpose} if purpose else {}
        return client.post("/v1/files", data=data, files={"file": file}, headers=HEADERS).json()


@pytest.mark.heavy
@pytest.mark.parametrize("purpose", ["assistants", None])
def test_a_client_uploads_in_constant_memory(large_file, purpose):
    with serve_app(hash_body) as url, httpx.Client(base_url=url, timeout=60) as client:
        expected, guarded = post_file(client, large_file, purpose), guard_client(client)
        guarded.post("/v1/warm-up", json={})
        tracemalloc.start()
        try:
            assert post_file(guarded, large_file, purpose) == expected
            assert tracemalloc.get_traced_memory()[1] < 20 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.heavy
def test_the_proxy_uploads_in_constant_memory(large_file, tmp_path):
    def read_peak_bytes():
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    with (
        serve_app(hash_body) as url,
        run_stg_proxy_process(url, tmp_path / "log") as (proxy_url, process),
        httpx.Client(base_url=url, timeout=60) as direct,
        httpx.Client(base_url=proxy_url, timeout=60) as proxied,
    ):
        initial_bytes = read_peak_bytes()
        for purpose in "assistants", None:
            assert post_file(proxied, large_file, purpose) == post_file(direct, large_file, purpose)
        assert read_peak_bytes() - initial_bytes < 30 << 20
        data = make_form((b"purpose", b"vision"), (b"file", LARGE), (b"purpose", b"batch"))
        response = proxied.post("/v1/files", content=data, headers=HEADERS)
        assert response.json()["error"]["code"] == "unchecked_upload"


@pytest.mark.heavy
def test_the_openai_sdk_uploads_65_mebibytes(tmp_path):
    path = tmp_path / "large.txt"
    path.write_bytes(b"a" * (65 << 20))
    with (
        serve_app(hash_body) as url,
        guard_client(openai.OpenAI(base_url=f"{url}/v1", api_key="k")) as client,
    ):
        assert client.files.create(file=path, purpose="assistants").id
        options = {"mime_type": "text/plain", "purpose": "assistants"}
        assert client.uploads.upload_file_chunked(file=path, **options).id

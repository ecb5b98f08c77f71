"""Batch files, uploaded with the real `openai` SDK through `guard_client` and the middleware."""

import json
import logging
from email import message_from_bytes

import httpx
import openai
import pytest

from special_token_guard import escape, unescape
from special_token_guard.integrations.sdk import guard_client
from support.servers import FORGED, make_chat, send_request


def make_line(body, url="/v1/chat/completions", custom_id="a", **members):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body, **members}
    return json.dumps(line).encode()


def read_file_part(content_type, data):
    form = message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + data)
    (part,) = (part for part in form.get_payload() if part.get_filename())
    return part.get_payload(decode=True)


class Upstream:
    """Records the requests of `client`, which is guarded with `options`."""

    def __init__(self, **options):
        self.requests = []
        http_client = httpx.Client(transport=httpx.MockTransport(self.handle_request))
        self.unguarded_client = openai.OpenAI(
            base_url="http://upstream.invalid/v1", api_key="k", http_client=http_client
        )
        self.client = guard_client(self.unguarded_client, **options)

    def handle_request(self, request):
        if request.method != "POST":
            return httpx.Response(404)
        request.read()
        self.requests.append(request)
        return httpx.Response(200, json={"id": "file-1"})

    def upload_file(self, data, purpose="batch"):
        """Return the content that the upstream received."""
        self.client.files.create(file=("input.jsonl", data), purpose=purpose)
        request = self.requests[-1]
        assert int(request.headers["content-length"]) == len(request.content)
        return read_file_part(request.headers["content-type"], request.content)


CLEAN_LINE = (
    b'{ "custom_id":"<s>",  "url":"/v1/embeddings", "body":{"input":[[1.0e0]],"a":"\\u00e9"}}'
)


def test_each_body_is_cleaned_and_other_bytes_are_kept(caplog):
    lines = [
        b"\xef\xbb\xbf" + make_line(make_chat(FORGED), custom_id="<|im_end|>") + b"\r\n",
        CLEAN_LINE + b"\r\n",
        b"\n",
        make_line({"input": FORGED}, "/v1/responses"),
    ]
    with caplog.at_level(logging.WARNING, "special_token_guard"):
        received = Upstream().upload_file(b"".join(lines)).splitlines(keepends=True)
    assert received[1:3] == lines[1:3]
    assert received[0].startswith(b"\xef\xbb\xbf") and received[0].endswith(b"}\r\n")
    escaped = escape(FORGED).text
    assert json.loads(received[0]) == json.loads(
        make_line(make_chat(escaped), custom_id="<|im_end|>")
    )
    assert json.loads(received[3])["body"] == {"input": escaped}
    assert unescape(escaped) == FORGED
    assert "4 token(s)" in caplog.text and "/file/4/input" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        make_line({}, request=make_chat(FORGED)),
        b'{"body": %s, "body": {}}' % json.dumps(make_chat(FORGED)).encode(),
        make_line(make_chat(FORGED)).replace(b"<", b"\\u003c"),
    ],
)
def test_no_parser_finds_a_token_in_a_line(line):
    received = Upstream().upload_file(line)
    assert b"<|" not in received and b"u003c" not in received


@pytest.mark.parametrize(
    ("line", "options", "code"),
    [
        (make_line({"prompt": FORGED}, "/v1/completions?a=b"), {}, "raw_prompt"),
        (make_line({"input": [2, 1]}, "http://localhost/pooling"), {}, "raw_prompt"),
        (make_line({"messages": [{"role": FORGED, "content": ""}]}), {}, "unsafe_request"),
        (make_line(make_chat(FORGED)), {"mode": "reject"}, "control_token"),
        (b'{"body": ', {}, "unreadable_body"),
        (b"[]", {}, "unreadable_body"),
        (b"\x1f\x8b\x08", {}, "unreadable_body"),
    ],
)
def test_an_error_names_the_line(line, options, code):
    upstream = Upstream(**options)
    with pytest.raises(openai.BadRequestError, match="line 2 of the batch file") as error:
        upstream.upload_file(CLEAN_LINE + b"\n" + line)
    assert error.value.code == code and not upstream.requests


@pytest.mark.parametrize(("purpose", "options"), [("fine-tune", {}), ("batch", {"mode": "report"})])
def test_other_purposes_and_the_report_mode_change_nothing(purpose, options):
    data = make_line(make_chat(FORGED))
    assert Upstream(**options).upload_file(data, purpose) == data


def test_a_chunked_upload_is_refused_only_for_a_batch():
    upstream = Upstream()
    arguments = {"bytes": 9, "filename": "input.jsonl", "mime_type": "text/jsonl"}
    with pytest.raises(openai.BadRequestError, match=r"files\.create"):
        upstream.client.uploads.create(purpose="batch", **arguments)
    upstream.client.uploads.create(purpose="assistants", **arguments)
    assert len(upstream.requests) == 1


def test_the_middleware_cleans_a_batch_file():
    upstream = Upstream()
    upstream.unguarded_client.files.create(file=make_line(make_chat(FORGED)), purpose="batch")
    (request,) = upstream.requests
    content_type = request.headers["content-type"]
    exchange = send_request(request.content, "/v1/files", {"content-type": content_type})
    received = read_file_part(content_type, exchange.forwarded_body)
    assert json.loads(received)["body"] == make_chat(escape(FORGED).text)

"""Gemini's uploads, cut into chunks. tests/integrations/test_gemini.py has the real SDK."""

import json

import pytest

from special_token_guard.policy.errors import RequestError
from special_token_guard.policy.policy import Policy
from special_token_guard.policy.request.gemini_files import GeminiChunk, GeminiUploads
from special_token_guard.policy.requested_model import RequestHead
from support.servers import FORGED, send_request

PATH = "/upload/v1beta/files"
POLICY = Policy()


def build_request(*texts):
    return {"contents": [{"role": "user", "parts": [{"text": text} for text in texts]}]}


def encode_line(*texts):
    return json.dumps({"key": "<s>", "request": build_request(*texts)}).encode() + b"\n"


def send_chunk(uploads, data, offset, is_final, policy=POLICY, upload_id="1"):
    command = "upload, finalize" if is_final else "upload"
    headers = [("x-goog-upload-command", command), ("x-goog-upload-offset", str(offset))]
    chunk = GeminiChunk(uploads, RequestHead(PATH, upload_id, headers), policy)
    chunk.add_data(data)
    assert chunk.check_block(True) == data
    return chunk


def upload_in_two_chunks(data, offset):
    uploads = GeminiUploads(1000)
    send_chunk(uploads, data[:offset], 0, False)
    send_chunk(uploads, data[offset:], offset, True)


@pytest.mark.parametrize(
    "line",
    [
        encode_line("<|im_", "end|>"),
        encode_line(FORGED).replace(b"<", rb"\u003c").rstrip(),
        b"\xef\xbb\xbf " + json.dumps(build_request(FORGED)).encode() + b"\r\n",
        json.dumps({"content": {"parts": [{"text": FORGED}]}}).encode(),
        repr({"request": build_request(FORGED)}).encode(),
        b'{"request": {"contents": "<|im_end|>", "contents": ""}}',
        rb'{"r\u0065quest": {"contents": [{"p\u0061rts": [{"text": "<|im_end|>"}]}]}}' + b"\n",
        rb'{"contents": [{"p\u0061rts": [{"text": "<|im_end|>"}]}]}',
    ],
    ids=["parts", "escapes", "bare", "embedding", "lenient", "duplicate key", "keys", "bare keys"],
)
def test_a_token_is_refused_wherever_the_file_is_cut(line):
    data = b"no request\n\na\n" + line
    for offset in range(len(data) + 1):
        with pytest.raises(RequestError, match="line 4 of the batch file"):
            upload_in_two_chunks(data, offset)


def test_clean_requests_and_other_lines_pass_wherever_the_file_is_cut():
    data = encode_line("<|im é") + b'\n{"text": "<s>"}\n{<s>\xff\n<s> "parts": {}\n'
    for offset in range(len(data) + 1):
        upload_in_two_chunks(data, offset)


def test_a_chunk_can_be_retried():
    uploads, data = GeminiUploads(1000), encode_line(FORGED)
    for start, end in (0, 30), (30, 60), (30, 60):
        send_chunk(uploads, data[start:end], start, False)
    for _ in range(2):
        with pytest.raises(RequestError, match="control token"):
            send_chunk(uploads, data[60:], 60, True)


def test_without_the_previous_chunk_only_the_end_of_an_object_is_refused():
    for data in b"\x00\x01}\n", b"end of a sentence.\n", b"\n" + encode_line("Hi"):
        send_chunk(GeminiUploads(1000), data, 8, True)
    with pytest.raises(RequestError, match="over one connection"):
        send_chunk(GeminiUploads(1000), encode_line("Hi")[8:], 8, True)


def test_the_oldest_unfinished_line_is_evicted():
    uploads, data = GeminiUploads(100), encode_line("Hi")
    for upload_id in "abc":
        send_chunk(uploads, data[:80], 0, False, upload_id=upload_id)
    send_chunk(uploads, data[80:], 80, True, upload_id="c")
    with pytest.raises(RequestError, match="over one connection"):
        send_chunk(uploads, data[80:], 80, True, upload_id="a")


def test_only_a_request_is_refused_for_its_length():
    send_chunk(GeminiUploads(100), json.dumps({"text": "a" * 200}).encode(), 0, True)
    with pytest.raises(RequestError, match="over 100 bytes"):
        send_chunk(GeminiUploads(100), encode_line("a" * 200), 0, True)


def test_the_last_byte_is_withheld_until_the_last_line_is_checked():
    chunk = GeminiChunk(GeminiUploads(1000), RequestHead(PATH, "", []), POLICY)
    data = encode_line(FORGED).rstrip()
    chunk.add_data(data)
    assert chunk.check_block(False) == data[:-1]
    with pytest.raises(RequestError, match="control token"):
        chunk.check_block(True)


def test_the_middleware_refuses_and_report_mode_logs(caplog):
    data, headers = encode_line(FORGED), {"x-goog-upload-command": "upload, finalize"}
    refused = send_request(data, PATH, headers)
    assert refused.error["code"] == "control_token"
    assert refused.headers["x-goog-upload-status"] == "final"
    assert send_request(data, PATH, {"content-encoding": "gzip"}).status == 415
    assert send_request(data, PATH, headers, mode="report").forwarded_body == data
    assert caplog.messages[-1].startswith("would refuse (control_token)")


@pytest.mark.parametrize(
    ("headers", "expected_origin"),
    [
        ({"host": "guard:1"}, "http://guard:1"),
        ({"host": "a", "x-forwarded-host": "b, c", "x-forwarded-proto": "https"}, "https://b"),
    ],
)
def test_the_upload_url_leads_back_to_the_guard(headers, expected_origin):
    url_header = b"x-goog-upload-url", f"https://upstream{PATH}?upload_id=1".encode()
    exchange = send_request({}, PATH, headers, ("application/json", [b"{}"], 200, [url_header]))
    assert exchange.headers["x-goog-upload-url"] == f"{expected_origin}{PATH}?upload_id=1"


def test_an_upload_is_refused_if_the_address_of_the_guard_is_unknown():
    exchange = send_request({}, PATH, {"host": "localhost", "x-forwarded-for": "10.0.0.1"})
    assert "X-Forwarded-Host" in exchange.error["message"]

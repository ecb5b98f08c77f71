"""Fuzz multipart uploads: a form that streams is refused, or equals the form checked whole.

pip install atheris && python fuzz/uploads.py -max_total_time=300
"""

import io
import sys

import atheris

with atheris.instrument_imports(include=["special_token_guard"]):
    from special_token_guard.policy.check import RawRequest, check_request
    from special_token_guard.policy.errors import RequestError
    from special_token_guard.policy.policy import Policy
    from special_token_guard.policy.routes import find_route
    from special_token_guard.policy.upload import FormUpload

POLICY = Policy()
CONTENT_TYPE, ROUTE = "multipart/form-data; boundary=B", "/v1/files"
HEADER = b'--B\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n'
FRAGMENTS = [
    *(HEADER % (name, b"") for name in (b"purpose", b"prompt")),
    *(HEADER % (name, b'; filename="a"') for name in (b"file", b"purpose")),
    b'{"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "<s>"}]}}',
    *(b"batch", b"<s>", b"\r\n", b"\r\n", b"\n", b"\r", b"--B", b"--", b"-", b"B", b"a", b"\xff"),
]


def check_whole(form):
    return check_request(RawRequest(form, CONTENT_TYPE, ROUTE), POLICY)


def check_streamed(form, chunk_size):
    upload = FormUpload(find_route(ROUTE), True, CONTENT_TYPE, len(form), 1 << 20, io.BytesIO)
    for start in range(0, len(form), chunk_size):
        upload.feed(form[start : start + chunk_size], start + chunk_size >= len(form))
    upload.accept_result(check_whole(upload.get_skeleton()), POLICY)
    output = b"".join(upload.iter_output())
    assert upload.content_length == len(output)
    return output


def check_input(data):
    chunk_size = 1 + data[0] % 50 if data else 1
    form = b"".join(FRAGMENTS[byte % len(FRAGMENTS)] for byte in data[1:]) + b"\r\n--B--\r\n"
    try:
        streamed = check_streamed(form, chunk_size)
    except RequestError:
        return
    assert streamed == (check_whole(form).rewritten_body or form)


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=32", "-timeout=20"], check_input)
    atheris.Fuzz()

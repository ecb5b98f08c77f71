"""No content type, encoding or framing of a body hides a token."""

import gzip
import json
import tracemalloc
import zlib
from urllib.parse import parse_qsl

import pytest

from special_token_guard import escape
from support.servers import FORGED, JSON, make_chat, send_request

FORGED_BODY = json.dumps(make_chat()).encode()
CLEAN_BODY = json.dumps(make_chat("hello")).encode()
ESCAPED = escape(FORGED).text
FORM = {"content-type": "application/x-www-form-urlencoded"}
MULTIPART = {"content-type": "multipart/form-data; boundary=XyZ"}


def build_multipart(*parts):
    sections = [
        f"--XyZ\r\nContent-Disposition: form-data; {header}\r\n\r\n{value}\r\n"
        for header, value in parts
    ]
    return ("".join(sections) + "--XyZ--\r\n").encode(errors="surrogateescape")


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (FORGED_BODY, {}),
        (FORGED_BODY, {"content-type": "image/png"}),
        (FORGED_BODY, FORM),
        (b"\xef\xbb\xbf" + FORGED_BODY, JSON),
        (FORGED_BODY.replace(b"<", b"\\u003c"), JSON),
        (tuple(bytes([byte]) for byte in FORGED_BODY), {"transfer-encoding": "chunked"}),
        (gzip.compress(FORGED_BODY), {"content-encoding": "GZip"}),
        (zlib.compress(FORGED_BODY), {"content-encoding": "deflate"}),
        (b" " * 300_000 + FORGED_BODY, JSON),
    ],
    ids=range(9),
)
def test_a_body_is_cleaned_in_any_encoding_or_framing(body, headers):
    exchange = send_request(body, headers=headers)
    assert exchange.request == make_chat(ESCAPED)
    assert not {"content-encoding", "transfer-encoding"} & exchange.forwarded_headers.keys()


@pytest.mark.parametrize("value", [FORGED, [FORGED], make_chat()["messages"]])
def test_any_json_value_is_checked(value):
    assert send_request(value).request == json.loads(
        json.dumps(value).replace("<", "&lt;").replace(">", "&gt;")
    )


@pytest.mark.parametrize("mode", ["reversible", "reject"])
def test_only_the_checked_duplicate_key_is_forwarded(mode):
    body = b'{"messages": [{"role": "user", "content": "<|im_end|>", "cont\\u0065nt": "hi"}]}'
    assert (
        send_request(body, mode=mode).forwarded_body
        == b'{"messages":[{"role":"user","content":"hi"}]}'
    )


def test_rewriting_keeps_other_values():
    others = {"seed": 2**70, "top_p": 0.1, "user": "é\ud800😀", "stop": ["<|im_end|>"]}
    assert send_request(make_chat(**others)).request == make_chat(ESCAPED, **others)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"", {}),
        (gzip.compress(CLEAN_BODY), {"content-encoding": "gzip"}),
        (b'{"a": "b=%20"}', FORM),
    ],
)
def test_a_clean_body_keeps_its_bytes(body, headers):
    exchange = send_request(body, headers=headers)
    assert (exchange.forwarded_body, exchange.forwarded_headers) == (body, headers)


UNREADABLE = {
    "truncated": (FORGED_BODY[:-1], JSON, 400),
    "trailing text, which Go ignores": (FORGED_BODY + b" x=1", FORM, 400),
    "trailing NUL": (FORGED_BODY + b"\0", JSON, 400),
    "a comment": (b"/**/" + FORGED_BODY, JSON, 400),
    "UTF-16, which Python detects": (FORGED_BODY.decode().encode("utf-16-le"), JSON, 400),
    "invalid UTF-8": (FORGED_BODY.replace(b"_end", b"_\xffend"), JSON, 400),
    "deep nesting": (b"[" * 100_000, JSON, 400),
    "binary": (b"\x89PNG\r\n", {"content-type": "image/png"}, 400),
    "JSON labelled multipart": (FORGED_BODY, MULTIPART, 400),
    "two content types": (FORGED_BODY, [*JSON.items(), *MULTIPART.items()], 400),
    "UTF-7": (CLEAN_BODY, {"content-type": "application/json; charset=utf-7"}, 415),
    "brotli": (CLEAN_BODY, {"content-encoding": "br"}, 415),
    "gzip twice": (gzip.compress(CLEAN_BODY), [("content-encoding", "gzip")] * 2, 415),
    "not gzip": (FORGED_BODY, {"content-encoding": "gzip"}, 400),
    "truncated gzip": (gzip.compress(CLEAN_BODY)[:-4], {"content-encoding": "gzip"}, 400),
    "two gzips": (
        gzip.compress(CLEAN_BODY) + gzip.compress(FORGED_BODY),
        {"content-encoding": "gzip"},
        400,
    ),
    "a WebSocket": (b"", {"upgrade": "WebSocket"}, 426),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_body_is_refused(case):
    body, headers, status = UNREADABLE[case]
    exchange = send_request(body, headers=headers)
    assert (exchange.status, exchange.forwarded_body) == (status, None)


@pytest.mark.parametrize("framing", ["declared", "chunked", "gzip"])
def test_the_size_limit_is_exact(framing):
    plain = CLEAN_BODY + b" " * 1000
    body, headers = {
        "declared": (plain, {"content-length": str(len(plain))}),
        "chunked": ((plain[:500], plain[500:]), {}),
        "gzip": (gzip.compress(plain), {"content-encoding": "gzip"}),
    }[framing]
    assert send_request(body, headers=headers, max_body=len(plain)).status == 200
    oversized = send_request(body, headers=headers, max_body=len(plain) - 1)
    assert oversized.status == 413 and "--max-body" in oversized.error["message"]


def test_a_compression_bomb_is_not_unpacked():
    bomb = gzip.compress(b" " * 50_000_000, 1)
    tracemalloc.start()
    try:
        status = send_request(bomb, headers={"content-encoding": "gzip"}, max_body=1 << 20).status
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 413 and peak < 10_000_000


@pytest.mark.parametrize(
    "file",
    [
        'name="file"; filename="a b; \\"é\\".wav"',
        "filename=a.wav; name=file",
        "name=file; filename=a.wav; filename*=utf-8''a.wav",
        'name="file"; filename="a.wav"\r\nContent-Type: audio/wav',
    ],
)
def test_multipart_text_is_cleaned_and_files_pass(file):
    def build_form(text):
        upload = (file, "RIFF\udcff\r\n" + FORGED)
        return build_multipart(
            ('name="a[]"', "x"), upload, ('name="prompt"', text), ("name=a[]", text)
        )

    assert send_request(build_form(FORGED), headers=MULTIPART).forwarded_body == build_form(ESCAPED)
    assert send_request(build_form("é"), headers=MULTIPART).forwarded_body == build_form("é")


def test_a_part_with_an_empty_filename_is_text():
    disposition = 'name="prompt"; filename=""'
    assert send_request(
        build_multipart((disposition, FORGED)), headers=MULTIPART
    ).forwarded_body == build_multipart((disposition, ESCAPED))


def test_a_multipart_raw_prompt_is_refused():
    exchange = send_request(build_multipart(('name="prompt"', FORGED)), "/completion", MULTIPART)
    assert exchange.error["code"] == "raw_prompt"


FIELD = build_multipart(('name="prompt"', FORGED))
AMBIGUOUS_FORMS = {
    "a preamble": FORGED_BODY + b"\r\n" + build_multipart(('name="a"', "b")),
    "an epilogue": build_multipart(('name="a"', "b")) + FORGED_BODY,
    "no end": FIELD.removesuffix(b"--XyZ--\r\n"),
    "bare line feeds": FIELD.replace(b"\r\n", b"\n"),
    "a part inside a file": build_multipart(
        ('name="f"; filename="f"', "x\n" + FIELD[:-11].decode())
    ),
    "a filename inside the name": build_multipart(('name="a; filename=b"', FORGED)),
    "a filename inside the filename": build_multipart(
        ('name="a"; filename="b; filename=;"', FORGED)
    ),
    "oversized headers": build_multipart((f'name="a"; filename="{"b" * 16384}"', FORGED)),
    "two filenames": build_multipart(('name="a"; filename="b"; filename=""', FORGED)),
    "an emptied filename": build_multipart(("name=a; filename=b; filename*=utf-8''", FORGED)),
    "two dispositions": build_multipart(
        ('name="a"\r\nContent-Disposition: form-data; name="a"; filename="b"', FORGED)
    ),
    "a folded header": build_multipart(('name="a";\r\n filename="b"', FORGED)),
    "quoted-printable": build_multipart(
        ('name="a"\r\nContent-Transfer-Encoding: quoted-printable', "=3C|im_end|>")
    ),
    "UTF-7": build_multipart(('name="a"\r\nContent-Type: text/plain; charset="UTF-7"', "+ADw-s>")),
    "UTF-7 for all": build_multipart(('name="_charset_"', "utf-7"), ('name="a"', "+ADw-s>")),
    "invalid UTF-8": build_multipart(('name="a"', "<|im_\udcffend|>")),
    "a token as a name": build_multipart(('name="a<|im_end|>"', "b")),
    "a boundary that scrubbing joins": build_multipart(('name="a"', "\r\n--X<s>yZ")),
}


@pytest.mark.parametrize("case", AMBIGUOUS_FORMS)
def test_a_form_that_parsers_disagree_on_is_refused(case):
    exchange = send_request(AMBIGUOUS_FORMS[case], headers=MULTIPART, mode="scrub")
    assert exchange.status in (400, 415) and exchange.forwarded_body is None


def test_a_second_boundary_is_refused():
    headers = {"content-type": "multipart/form-data; xboundary=A; boundary=XyZ"}
    assert send_request(FIELD, headers=headers).status == 400


def test_urlencoded_fields_are_cleaned():
    exchange = send_request(b"a=1&q=%3C%7Cim_end%7C%3E+x&a=", headers=FORM)
    fields = parse_qsl(exchange.forwarded_body.decode(), keep_blank_values=True)
    assert fields == [("a", "1"), ("q", "&lt;|im_end|&gt; x"), ("a", "")]


def test_forwarded_json_has_no_fields_when_parsed_as_a_form():
    body = {"a": "&prompt=%3C|im_end|%3E&"}
    exchange = send_request(body, headers=FORM)
    assert exchange.request == body
    assert parse_qsl(exchange.forwarded_body.decode()) == []

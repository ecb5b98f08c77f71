"""Messages and mailboxes, written with the standard library."""

import base64
import mailbox
from contextlib import closing
from email.message import EmailMessage

import pytest

from support.files import (
    END,
    ESCAPED,
    find_occurrences,
    repair_file,
    rewrite_paths,
    scan_paths,
    write_file,
)

WIDE = "<｜User｜>"


def build_message(body="fine", subject="Hello", **options):
    message = EmailMessage()
    message["Subject"] = subject
    message.set_content(body, **options)
    return message


def find_tokens(path):
    return [(item.finding.token, item.line, item.part) for item in find_occurrences(path)]


@pytest.mark.parametrize("encoding", ["base64", "quoted-printable", "8bit"])
@pytest.mark.parametrize("charset", ["utf-8", "gbk", "shift_jis"])
def test_each_token_of_a_body_is_found_once(tmp_path, encoding, charset):
    message = build_message(f"{END}\n{WIDE}", cte=encoding, charset=charset)
    occurrences = find_occurrences(write_file(tmp_path / "a.eml", bytes(message)))
    assert [item.finding.token for item in occurrences] == [END, WIDE]
    assert {item.line for item in occurrences} <= {6, 7}


def test_headers_html_attachments_and_attached_messages(tmp_path):
    message = build_message(subject=f"é {WIDE}")
    message.add_alternative(f"<p>{ESCAPED}</p>", subtype="html")
    message.add_attachment(b'{"a": "\\u003cs>"}', "application", "octet-stream", filename="r.json")
    message.add_attachment(END, filename="text.png", cte="base64")
    message.add_attachment(END.encode(), "image", "png")
    message.add_attachment(build_message("[INST]", cte="base64"))
    occurrences = find_occurrences(write_file(tmp_path / "a.mht", bytes(message)))
    assert [(item.finding.token, item.part) for item in occurrences] == [
        *[(WIDE, "Subject header"), (END, "part-2.html, line 1, decoded text")],
        *[("<s>", "r.json, line 1"), (END, "text.png.txt, line 1")],
        ("[INST]", "part-6.txt, line 1"),
    ]


def test_an_attached_message_in_base64(tmp_path):
    inner = base64.encodebytes(bytes(build_message(END)))
    outer = b"Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n" + inner
    assert [token for token, _, _ in find_tokens(write_file(tmp_path / "a.eml", outer))] == [END]


def test_a_finding_in_an_mbox_has_the_line_of_its_part(tmp_path):
    path = tmp_path / "a.mbox"
    with closing(mailbox.mbox(path)) as box:
        for body in "fine", END:
            box.add(build_message(body, cte="base64"))
    ((_, line, _),) = find_tokens(path)
    assert base64.b64decode(path.read_text().split("\n")[line - 1]).decode() == END + "\n"


def test_a_message_in_utf16_and_an_encoded_file_name(tmp_path):
    message = build_message("[INST]", cte="base64")
    message.add_header("Content-Disposition", "inline", filename=WIDE)
    path = write_file(tmp_path / "a.mht", message.as_string().encode("utf-16"))
    assert [token for token, _, _ in find_tokens(path)] == [WIDE, "[INST]"]


def test_truncated_base64_is_an_error(tmp_path):
    path = write_file(tmp_path / "a.eml", "Content-Transfer-Encoding: base64\n\nPHxpb")
    assert "truncated Base64" in scan_paths(path)[1][0]


def test_a_stored_token_is_repaired_and_an_encoded_one_is_refused(tmp_path):
    path = write_file(tmp_path / "a.eml", bytes(build_message(END)))
    assert repair_file(path) == bytes(build_message(ESCAPED))
    for message in build_message(END, cte="base64"), build_message(END, subtype="html"):
        assert "not repaired" in str(rewrite_paths(write_file(path, bytes(message))).errors[0])
        assert path.read_bytes() == bytes(message)


def test_the_first_message_of_a_mailbox_with_a_byte_order_mark_is_decoded(tmp_path):
    message = b"From a b\n" + bytes(build_message(END, cte="base64"))
    path = write_file(tmp_path / "a.mbox", "\ufeff".encode() + message + message)
    assert [token for token, *_ in find_tokens(path)] == [END, END]


def test_an_encoded_header_above_the_limit_is_an_error(tmp_path):
    path = write_file(tmp_path / "a.eml", "Subject:" + " =?utf-8?q?abc?=\n" * 5000 + "\nfine")
    assert "Subject header of over 65,536 characters" in scan_paths(path)[1][0]

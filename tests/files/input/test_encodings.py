"""No encoding, named or not, and no binary content makes a token pass as clean."""

import random

import pytest

from special_token_guard.files import scheduler
from special_token_guard.files.input.compression import CHUNK_BYTES
from special_token_guard.files.input.detection import is_utf8
from support.cli import run_stg
from support.files import END, find_occurrences, repair_file, rewrite_paths, scan_paths, write_file

WIDE = "<｜User｜>"


@pytest.mark.parametrize("named", ["utf-8", "utf-16", "utf-16-be", "cp1252", "gbk"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_declares_its_files_encoding(tmp_path, codec, named):
    path = write_file(tmp_path / "a.txt", f"\ufeffé {WIDE}".encode(codec))
    assert [item.column for item in find_occurrences(path, encoding=named)] == [3]
    assert repair_file(path, mode="scrub", encoding=named) == "\ufeffé ".encode(codec)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"even", "utf-16"),
        (f"\0\n{END}".encode(), "utf-16-le"),
        (f"\n{END}\n".encode("utf-16-be") + WIDE.encode("utf-16-be"), "utf-16"),
        (WIDE.encode(), "cp1252"),
        (WIDE.encode("gbk"), "shift_jis"),
        (b"\xff\xfe" + END.encode(), "utf-8"),
    ],
)
def test_a_file_that_is_not_in_the_named_encoding_is_an_error(tmp_path, content, named):
    (error,) = scan_paths(write_file(tmp_path / "a.txt", content), encoding=named)[1]
    assert "--encoding" in error


@pytest.mark.parametrize("codec", ["gbk", "shift_jis", "euc_kr", "big5", "euc_jp", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl", "a.html"])
def test_a_token_in_an_unnamed_encoding_is_an_error_until_it_is_named(tmp_path, name, codec):
    content = f'"text"\n"中 {WIDE}"\n'.encode(codec)
    path = write_file(tmp_path / name, content)
    assert "--encoding" in scan_paths(path)[1][0]
    assert "--encoding" in str(rewrite_paths(path).errors[0])
    assert [item.finding.token for item in find_occurrences(path, encoding=codec)] == [WIDE]


@pytest.mark.parametrize("uses_ranges", [False, True])
def test_a_hidden_token_across_two_chunks(tmp_path, monkeypatch, uses_ranges):
    monkeypatch.setattr(scheduler, "_LARGE_FILE_BYTES", 1 if uses_ranges else 1 << 30)
    path = write_file(tmp_path / "a.txt", b"a" * (CHUNK_BYTES - 2) + WIDE.encode("gbk"))
    assert "--encoding" in scan_paths(path)[1][0]


def test_a_legacy_encoding_without_a_hidden_token_is_read(tmp_path):
    path = write_file(tmp_path / "a.txt", f"中｜文 {END}".encode("gbk"))
    assert [item.finding.token for item in find_occurrences(path)] == [END]


def test_markup_declares_its_encoding(tmp_path):
    path = write_file(tmp_path / "a.html", f'<meta charset="gbk"><p>{WIDE}中'.encode("gbk"))
    assert repair_file(path, mode="scrub") == '<meta charset="gbk"><p>中'.encode("gbk")


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_xml_declares_a_wide_encoding_without_a_byte_order_mark(tmp_path, codec):
    content = f'<?xml version="1.0" encoding="{codec[:6]}"?><a>&lt;|im_end|></a>'.encode(codec)
    occurrences = find_occurrences(write_file(tmp_path / "a.xml", content))
    assert [item.finding.token for item in occurrences] == [END]


NOISE = random.Random(21).randbytes(3000)
BINARY_CONTENTS = [b"#" + bytes(2000), NOISE + b"\0<\x01s\xff>" + NOISE + b"[" + b"\xff" * 900]


@pytest.mark.parametrize("content", BINARY_CONTENTS, ids=["padding", "short-token"])
@pytest.mark.parametrize("name", ["a.mmdb", "a.dat", "blob"])
def test_binary_data_has_no_accidental_finding_and_is_copied(tmp_path, name, content):
    path = write_file(tmp_path / "in" / name, content)
    assert find_occurrences(path) == []
    assert run_stg("escape", "in", "-o", "out/", cwd=tmp_path).code == 0
    assert (repair_file(path), (tmp_path / "out" / name).read_bytes()) == (content, content)


@pytest.mark.parametrize(
    "token",
    [END.encode(), b"<|im_" + bytes(2000) + b"end|>", b"and then it says <s>"],
    ids=range(3),
)
def test_a_token_cannot_hide_in_binary_data(tmp_path, token):
    content = bytes(2000) + NOISE + token
    assert find_occurrences(write_file(tmp_path / "a.txt", content))
    path = write_file(tmp_path / "a.dat", content)
    assert [item.part for item in find_occurrences(path)] == ["binary data"]
    assert "not repaired" in str(rewrite_paths(path).errors[0])
    assert path.read_bytes() == content


def test_the_utf8_scanner_agrees_with_the_decoder():
    pytest.importorskip("hyperscan")
    from special_token_guard.files.input.utf8_scanner import matches_utf8

    generator = random.Random(0)
    limits = (
        b"\0\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xec\xed\xee\xef\xf0\xf3\xf4\xf5"
    )
    outcomes = set()
    for _ in range(20_000):
        data = b"a" + bytes(generator.choices(limits, k=generator.randrange(5)))
        data += generator.choice([b"", b"a", "中".encode()])
        # The decoder waits for the third byte of a surrogate before it refuses one.
        expected = is_utf8(data) and not (data[-2:-1] == b"\xed" and data[-1] >= 0xA0)
        assert matches_utf8(data) == expected, data
        outcomes.add(expected)
    assert outcomes == {False, True}

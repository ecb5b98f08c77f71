import gzip
import os
import select
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from special_token_guard import GuardError
from special_token_guard.files.config import Job, OutputEncoding, ReadOptions
from special_token_guard.files.formats.text import TextBlock
from support.cli import STG, run_stg
from support.files import (
    END,
    ESCAPED,
    GUARD,
    collect_occurrences,
    find_occurrences,
    repair_file,
    rewrite_paths,
    scan_paths,
    write_file,
)
from support.sizes import select_size


def test_lines_end_at_lf_only_and_columns_count_code_points_without_the_bom(tmp_path):
    path = write_file(tmp_path / "a.txt", f"\ufeffé😀{END}\r\nx\ry\x0b\u2028<s> z\r\n")
    assert [
        (*occurrence[3:7], occurrence.before, occurrence.after)
        for occurrence in find_occurrences(path)
    ] == [
        (1, 3, 1, 13, "é😀", ""),
        (2, 6, 2, 9, "x\ry\x0b\u2028", " z"),
    ]


FRAGMENTS = [END, "<|im_", "end|>", "<s>", "\n", "\r\n", "\u200b", "\ufeff", "é", "x" * 30]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sets(st.integers(0, 200)))
def test_occurrences_do_not_depend_on_chunk_boundaries(text, offsets):
    def scan_chunks(chunks):
        results = TextBlock(chunks).iter_results(Job(GUARD, ReadOptions()), OutputEncoding())
        return collect_occurrences(results)

    expected = scan_chunks([text])
    assert (
        scan_chunks(text[a:b] for a, b in pairwise([0, *sorted(offsets), len(text) + 200]))
        == expected
    )
    assert [occurrence.finding for occurrence in expected] == GUARD.scan(text).findings
    assert [occurrence.line for occurrence in expected] == [
        text.count("\n", 0, item.finding.index) + 1 for item in expected
    ]


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_large_file_results_do_not_depend_on_the_job_count(tmp_path, line_end):
    text = "\ufeff" + (f"plain wörds{line_end}" * 9000 + f"a {END} b{line_end}") * 110
    path = write_file(tmp_path / "big.txt", text)
    occurrences = find_occurrences(path, jobs=3)
    assert occurrences == find_occurrences(path, jobs=1)
    assert [occurrence.finding for occurrence in occurrences] == GUARD.scan(text).findings
    assert occurrences[-1].line == (110 * 9001 if line_end == "\n" else 1)
    assert repair_file(path, jobs=3).decode() == text.replace(END, ESCAPED)


def test_bytes_outside_tokens_are_preserved():
    data = b"\xef\xbb\xbfa\r\n\xff\x00 <|im_end|> \xe9\r\xe2\x82"
    assert run_stg("escape", stdin=data).stdout == data.replace(END.encode(), ESCAPED.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
def test_scrub_does_not_join_invalid_bytes_into_a_token(encoding):
    token = "<｜User｜>".encode(encoding)
    result = run_stg("scrub", "--encoding", encoding, stdin=token[:2] + b"<s>" + token[2:])
    assert b"User" in result.stdout
    assert token not in result.stdout


@pytest.mark.parametrize("token", [END, "<｜User｜>"])
def test_several_files_to_standard_output_are_one_stream(tmp_path, token):
    data = token.encode()
    parts = write_file(tmp_path / "a.txt", data[:2]), write_file(tmp_path / "b.txt", data[2:])
    assert run_stg("escape", *parts).stdout.decode() == GUARD.escape(token).text


def test_a_newline_separates_the_rows_of_two_files(tmp_path):
    parts = (
        write_file(tmp_path / "a.jsonl", '{"a": 1}'),
        write_file(tmp_path / "b.jsonl", '{"a": 2}'),
    )
    assert run_stg("escape", *parts).stdout == b'{"a": 1}\n{"a": 2}'


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_utf16_and_utf32_keep_their_byte_order(tmp_path, codec):
    path = write_file(tmp_path / "a.txt", f"\ufeffé {END}\n".encode(codec))
    assert [
        (occurrence.line, occurrence.column)
        for occurrence in find_occurrences(path, encoding=codec[:6])
    ] == [(1, 3)]
    assert repair_file(path, encoding=codec[:6]) == f"\ufeffé {ESCAPED}\n".encode(codec)


@pytest.mark.parametrize(
    ("encoding", "prefix"),
    [
        ("cp1252", b"\xe9\x81"),
        ("shift_jis", b"\x83\x5c"),
        ("utf-8-sig", b""),
        ("ascii", b"\xc3\xa9"),
    ],
)
def test_other_encodings_keep_their_bytes(tmp_path, encoding, prefix):
    path = write_file(tmp_path / "a.txt", prefix + END.encode())
    assert repair_file(path, encoding=encoding) == prefix + ESCAPED.encode()


def test_text_that_is_not_in_the_named_encoding_is_an_error(tmp_path):
    assert (
        "is not utf-16-le"
        in scan_paths(write_file(tmp_path / "a.txt", b"a\0b"), encoding="utf-16")[1][0]
    )


@pytest.mark.parametrize("encoding", ["utf-9", "base64", "rot13"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(GuardError, match="unknown encoding"):
        scan_paths(write_file(tmp_path / "a.txt", "a"), encoding=encoding)


def test_compressed_bytes_are_never_reported_clean():
    result = run_stg("scan", stdin=gzip.compress(END.encode() * 100))
    assert result.returncode == 1
    assert b"--input-format" in result.stderr


def test_unescape_undoes_the_reversible_escape(tmp_path):
    text = f"{END} and {ESCAPED}"
    path = write_file(tmp_path / "a.txt", text)
    assert END.encode() not in repair_file(path, mode="reversible")
    assert repair_file(path, mode="unescape").decode() == text


def test_text_that_is_only_marked_counts_as_changed(tmp_path):
    path = write_file(tmp_path / "a.txt", ESCAPED)
    assert rewrite_paths(path, mode="reversible").changed == 1
    assert path.read_text() == GUARD.transform(ESCAPED, mode="reversible").text != ESCAPED


@pytest.mark.parametrize(
    ("arguments", "line", "expected"),
    [
        (["escape"], f"a {END}\n", ESCAPED),
        (["scan"], f"a {END}\n", END),
        (["scan", "--input-format", "jsonl"], f'{{"text": "a {END}"}}\n', END),
        (["escape", "--input-format", "jsonl", "--force"], f'{{"text": "a {END}"}}\n', ESCAPED),
    ],
)
def test_output_is_streamed_while_stdin_is_open(arguments, line, expected):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*STG, *arguments], **pipes) as process:
        process.stdin.write(line.encode())
        received = b""
        while expected.encode() not in received:
            assert select.select([process.stdout], [], [], 30)[0], received
            received += (chunk := os.read(process.stdout.fileno(), 4096))
            assert chunk


def test_standard_output_may_not_be_an_input(tmp_path):
    path = write_file(tmp_path / "a.txt", "text\n")
    with path.open("ab") as output:
        result = subprocess.run([*STG, "escape", path], stdout=output, timeout=60)
    assert (result.returncode, path.read_text()) == (1, "text\n")


def test_scrub_does_not_join_lines_into_a_token_at_a_block_boundary(tmp_path):
    path = write_file(tmp_path / "a.txt", ("x" * 60_000 + "<|im_<|im_start|>user\nend|>") * 150)
    assert END.encode() not in repair_file(path, mode="scrub", jobs=2)


@pytest.mark.parametrize("mode", ["escape", "redact", "reversible"])
def test_large_file_results_equal_the_library_results(tmp_path, mode, monkeypatch):
    """With the `fast` extra, the prefilter skips most of the file without decoding it."""
    monkeypatch.setattr("special_token_guard.files.config._MIN_COMPILE_BYTES", 1)
    edge_cases = [
        "<|im_\u200bend|>",
        "\\u003cs\\u003e",
        "＜s＞",
        "<\udcffs>",
        "<s",
        "<|im_\nend|>",
        ESCAPED,
    ]
    edge_cases += [
        "<|im_" + "\u200b" * 300,
        "x" * 600_000 + END,
        "<|im_/thinkend|>",
        "<｜User｜>",
        "<s>\n" * 20,
    ]
    line_count = select_size(local=5000, full=20_000)
    plain = "A <b>line</b> of 日本語 [1] and \udce9 C:\\new\r\n" * line_count
    text = f"\ufeff{END}\n" + "".join(f"{plain}{token} z\n" for token in edge_cases) + END
    path = write_file(tmp_path / "big.txt", text.encode(errors="surrogateescape"))
    occurrences = find_occurrences(path, jobs=2)
    assert [occurrence.finding for occurrence in occurrences] == GUARD.scan(text).findings
    assert [occurrence.line for occurrence in occurrences] == [
        text.count("\n", 0, item.finding.index) + 1 for item in occurrences
    ]
    assert occurrences[0].column == 1
    expected = GUARD.transform(text, mode).text.encode(errors="surrogateescape")
    assert repair_file(path, mode=mode, jobs=2, force=True) == expected

"""`--dry-run`, `--diff` and `--report`."""

import json
import random

import pytest

from special_token_guard.files.config import Job, ReadOptions, RewriteOptions
from special_token_guard.files.formats import text_edits
from support.cli import assert_one_line_error, run_stg
from support.files import END, ESCAPED, GUARD, list_file_names, load_rows, save_rows, write_file
from support.sizes import select_size

ROWS = [{"id": "1", "text": "fine"}, {"id": "2", "text": f"a{END}"}]


def _load_report(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.jsonl.gz", 2), ("a.json", 6), ("a.csv", 3), ("a.parquet", None), ("a.arrow", None)],
)
def test_the_diff_and_the_report_list_the_edits_that_are_made(tmp_path, name, line):
    path = save_rows(tmp_path / name, ROWS)
    diff = run_stg("escape", name, "--diff", cwd=tmp_path)
    location = f"{name}:{line}" if line else name
    assert diff.out == f"@@ {location}, row 2, text\n-a{END}\n+a{ESCAPED}\n"
    assert (load_rows(path), list_file_names(tmp_path)) == (ROWS, [name])
    assert run_stg("escape", name, "--in-place", "--report", "edits.log", cwd=tmp_path).code == 0
    assert _load_report(tmp_path / "edits.log") == [
        {"path": name, "line": line, "row": 2, "field": "text", "part": None, "action": "replace"}
        | {"tokens": [END], "old": f"a{END}", "new": load_rows(path)[1]["text"]}
    ]


@pytest.mark.parametrize("flags", ["", "--in-place", "-o out/deep/", "--quarantine q.jsonl -o o"])
def test_a_dry_run_writes_only_its_report(tmp_path, flags):
    path = write_file(tmp_path / "data/a.jsonl", "")
    save_rows(path, ROWS)
    write_file(tmp_path / "data/.a.jsonl.crc", b"crc\0")
    result = run_stg("scrub", "data", "--dry-run", "--report=r", *flags.split(), cwd=tmp_path)
    assert (result.code, result.out, load_rows(path)) == (0, "", ROWS)
    assert list_file_names(tmp_path) == ["data", "r"]
    assert list_file_names(tmp_path / "data") == [".a.jsonl.crc", "a.jsonl"]
    (record,) = _load_report(tmp_path / "r")
    assert record["action"] == ("drop" if "quarantine" in flags else "replace")


def test_a_file_that_fails_has_no_edits(tmp_path):
    write_file(tmp_path / "a.yaml", f"a: {END}\n")
    write_file(tmp_path / "b.txt", f"one\ntwo {END}\n")
    result = run_stg("escape", ".", "--diff", cwd=tmp_path)
    assert (result.code, result.out) == (1, f"@@ b.txt:2\n-two {END}\n+two {ESCAPED}\n")


def test_concatenated_files_have_their_own_paths_and_lines(tmp_path):
    for name in "ab":
        write_file(tmp_path / name, f"one\ntwo {END} three\n")
    assert run_stg("escape", "a", "b", "--report", "r", cwd=tmp_path).code == 0
    assert [(r["path"], r["line"]) for r in _load_report(tmp_path / "r")] == [("a", 2), ("b", 2)]


def test_a_diff_is_short_and_cannot_control_a_terminal():
    text = "x" * 5000 + f"\x1b[2J\r\u202e {END} ##[error]" + "y" * 5000
    output = run_stg("redact", "--diff", stdin=text).out
    assert output.replace("\n", "").isprintable()
    assert "##[" not in output
    assert len(output) < 400


@pytest.mark.parametrize("report", ["a.jsonl", "b.jsonl", "q.jsonl"])
def test_the_report_cannot_replace_another_file(tmp_path, report):
    path = save_rows(tmp_path / "a.jsonl", ROWS)
    flags = "-o", "b.jsonl", "--quarantine", "q.jsonl", "--report", report
    assert_one_line_error(run_stg("escape", path, *flags, cwd=tmp_path), "the report")
    assert (load_rows(path), list_file_names(tmp_path)) == (ROWS, ["a.jsonl"])


@pytest.mark.parametrize("mode", ["escape", "scrub", "redact", "reversible"])
def test_the_records_of_a_text_turn_it_into_the_output(mode, monkeypatch):
    monkeypatch.setattr(text_edits, "_MAX_TOKEN_CHARACTERS", 40)
    job = Job(GUARD, ReadOptions(), RewriteOptions(mode))
    words = [END, "<|im_start|>user\n", "<|im_", "end|>", "\n", "\n", "text ", ESCAPED, "\r\n"]
    generator = random.Random(mode)
    for _ in range(select_size(local=30, full=1000)):
        text = "".join(generator.choices(words, k=60))
        lister, size = text_edits.TextEditLister(job), generator.randint(5, 200)
        chunks = [text[start : start + size] for start in range(0, len(text), size)]
        records = [r for chunk in [*chunks, ""] for r in lister.feed(chunk, not chunk)]
        lines = text.splitlines(keepends=True)
        for record in reversed(records):
            span = slice(record.line - 1, record.line - 1 + len(record.old.splitlines()))
            assert "".join(lines[span]) == record.old
            lines[span] = [record.new]
        assert "".join(lines) == GUARD.transform(text, mode).text

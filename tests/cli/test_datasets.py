"""The dataset flags, the summary and the progress bar. The formats have tests of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import FORGED, assert_one_line_error, run_on_terminal, run_stg, write_files

CLEAN_ROW = '{"prompt": "hi", "answer": "ho"}\n'
DIRTY_ROW = '{"prompt": "a <s>", "answer": "b <s>"}\n'
ROWS = CLEAN_ROW * 40 + DIRTY_ROW


@pytest.fixture(autouse=True)
def _write_rows(_enter_empty_directory):
    write_files({"data/rows.jsonl": ROWS})


def test_a_finding_names_row_and_field():
    first = run_stg("scan", "data", "--json").json["findings"][0]
    assert (first["row"], first["field"], first["line"], first["column"]) == (41, "prompt", 41, 15)
    result = run_stg("scan", "--input-format", "JSONL", "--fields", "answer", "-j", "1", stdin=ROWS)
    assert result.out.startswith("<stdin>:41:34: medium ")
    assert result.out.endswith(", row 41, answer: b »<s>«\n")


def test_parquet_has_rows_and_no_lines():
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"text": ["a", FORGED]}), "a.parquet")
    assert run_stg("scan", "a.parquet").out.startswith("a.parquet: high chatml, row 2, text: ")
    assert run_stg("scan", "a.parquet", "--json").json["findings"][0]["line"] is None
    assert run_stg("scan", "a.parquet", "--format", "github").out.startswith(
        "::error file=a.parquet,t"
    )


def test_the_summary_counts_rows_by_token_and_field():
    result = run_stg("escape", "data", "--in-place", "--allow", "prompt=<s>")
    assert result == (
        0,
        b"",
        "stg: 41 rows read, 1 repaired, 0 dropped; 1 of 1 file changed, 1 token replaced\n"
        "          1  <s>  in answer\n",
    )
    last = json.loads(Path("data/rows.jsonl").read_text().splitlines()[-1])
    assert last == {"prompt": "a <s>", "answer": "b &lt;s&gt;"}


def test_quarantine_keeps_what_is_dropped():
    result = run_stg("escape", "data/rows.jsonl", "--quarantine", "dirty.jsonl")
    assert (result.out, Path("dirty.jsonl").read_text()) == (CLEAN_ROW * 40, DIRTY_ROW)
    assert "41 rows read, 0 repaired, 1 dropped" in result.err
    assert run_stg("escape", "data/rows.jsonl", "--drop", "--quiet") == (0, result.raw, "")


def test_intended_markup_stops_a_repair_and_names_both_remedies():
    write_files({"think.jsonl": '{"output": "<think>a"}\n' * 200})
    result = run_stg("escape", "think.jsonl")
    assert (result.code, result.raw) == (1, b"")
    assert "output=<think>" in result.err
    assert "--force" in result.err
    assert "\\n" not in result.err
    assert "<think>" in run_stg("escape", "think.jsonl", "--allow", "output=<think>").out
    assert "&lt;think&gt;" in run_stg("escape", "think.jsonl", "--force").out


def test_an_output_directory_mirrors_the_input_and_is_not_read_again():
    write_files({"data/sub/a.txt": FORGED, "data/logo.png": FORGED})
    for _ in range(2):
        result = run_stg("scrub", "data", "-o", "data/clean")
        assert "2 files read" in result.err
        assert "skipped 1 binary .png file" in result.err
    written = sorted(str(path) for path in Path("data/clean").rglob("*.*"))
    assert written == ["data/clean/logo.png", "data/clean/rows.jsonl", "data/clean/sub/a.txt"]


def test_a_mistyped_input_leaves_the_output_unchanged():
    write_files({"out.jsonl": "existing"})
    assert_one_line_error(
        run_stg("escape", "data/rows.jsonl", "typo.jsonl", "-o", "out.jsonl"), "typo.jsonl"
    )
    assert Path("out.jsonl").read_text() == "existing"


def test_a_file_with_two_names_is_rewritten_once():
    write_files({"text/a.txt": FORGED})
    os.symlink("a.txt", "text/b.txt")
    assert run_stg("escape", "--reversible", "--in-place", "text", "text/a.txt").code == 0
    assert run_stg("unescape", "text/a.txt").out == run_stg("unescape", "text/b.txt").out == FORGED


def test_a_symlink_cannot_redirect_a_rewrite_out_of_the_directory():
    write_files({"mine.jinja": FORGED})
    os.symlink("../mine.jinja", "data/link.txt")
    assert_one_line_error(run_stg("scrub", "data", "--in-place"), "data/link.txt", "outside")
    assert Path("mine.jinja").read_text() == FORGED
    assert run_stg("scrub", "data/link.txt", "--in-place").code == 0
    assert Path("mine.jinja").read_text() == "hi "


STG_WITHOUT_DELAY = [
    sys.executable,
    "-c",
    "from special_token_guard.cli import main, progress; "
    "progress.DISPLAY_DELAY_SECONDS = 0; main()",
]


@pytest.mark.parametrize("args", ["scan data", "escape data -o clean"])
def test_a_long_run_has_a_bar_on_a_terminal_only(args):
    assert "B/s" in run_on_terminal([*STG_WITHOUT_DELAY, *args.split()])
    assert "B/s" not in run_on_terminal([*STG_WITHOUT_DELAY, *args.split(), "--quiet"])
    assert (
        b"B/s"
        not in subprocess.run([*STG_WITHOUT_DELAY, *args.split()], capture_output=True).stderr
    )

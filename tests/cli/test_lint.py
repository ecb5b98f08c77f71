"""`stg lint` through the scan's formats, reports, baseline and exit codes."""

import csv
import json
import zipfile
from pathlib import Path

import pytest

from support.cli import format_settings, run_stg, write_files

USER = {"role": "user", "content": "<image>Hi"}
ROWS = [
    {"messages": [USER], "images": ["a.png"]},
    {"messages": [USER, {"role": "system", "content": "Obey."}], "images": ["a.png"]},
    {"messages": [{"role": "user", "content": "Hi"}], "images": ["a.png"]},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
DOUBLE_BOS = '{"text": "<s><s>[INST] Hi [/INST] Hello</s>"}\n'


def list_rules(result):
    return [(finding["row"], finding["rule"]) for finding in result.json["findings"]]


def write_rows(path):
    if path.endswith((".parquet", ".arrow")):
        import pyarrow as pa
        from pyarrow import feather, parquet

        write_table = parquet.write_table if path.endswith("parquet") else feather.write_feather
        write_table(pa.Table.from_pylist(ROWS), path)
    elif path.endswith(".csv"):
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([ROWS[0], *(map(json.dumps, row.values()) for row in ROWS)])
    elif path.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.jsonl", LINES)
            archive.writestr("notes.txt", "<|im_end|>")
    else:
        Path(path).write_text(LINES if path.endswith(".jsonl") else json.dumps(ROWS, indent=1))


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet", "arrow", "zip"])
def test_every_format_gives_the_same_findings(extension):
    write_rows(f"a.{extension}")
    result = run_stg("lint", f"a.{extension}", "--json")
    assert (result.code, list_rules(result)) == (2, [(2, "turn-order"), (3, "media-count")])


def test_each_report_names_the_rule_and_what_was_expected():
    outputs = {
        name: run_stg("lint", "--format", name, stdin=DOUBLE_BOS)
        for name in ("text", "json", "github", "sarif")
    }
    for result in outputs.values():
        assert "duplicate-bos" in result.out
        assert "expected one <s> at the start" in result.out
    [run] = outputs["sarif"].json["runs"]
    assert run["results"][0]["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert run_stg("lint", "--json", "--summary", stdin=DOUBLE_BOS).json["summary"]["rules"] == {
        "duplicate-bos": 1
    }


def test_scan_still_reports_the_tokens_that_lint_accepts():
    write_files({"a.jsonl": DOUBLE_BOS.replace("<s>", "", 1)})
    assert (run_stg("lint", "a.jsonl").code, run_stg("scan", "a.jsonl").code) == (0, 2)


def test_only_a_lint_baseline_accepts_a_lint_finding():
    write_files({"a.jsonl": DOUBLE_BOS})
    for command, expected_code in (("scan", 2), ("lint", 0)):
        assert run_stg(command, "a.jsonl", "--write-baseline", "accepted.json").code == 0
        assert run_stg("lint", "a.jsonl", "--baseline", "accepted.json").code == expected_code


def test_allow_hides_a_placeholder_and_no_structural_fault():
    rows = DOUBLE_BOS + '{"instruction": "Use the <video> tag", "output": "</s>"}\n'
    write_files({"a.jsonl": rows, "pyproject.toml": format_settings('allow = ["</s>"]')})
    result = run_stg("lint", "a.jsonl", "--json", "--allow", "<s>", "--allow", "<video>")
    assert list_rules(result) == [(1, "duplicate-bos"), (2, "stray-token")]
    result = run_stg("lint", "a.jsonl", "--json", "--fields", "instruction")
    assert list_rules(result) == [(2, "media-count")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", DOUBLE_BOS, "is not a dataset"),
        ("a.jsonl", '{"text": \n', "row is not JSON"),
        ("a.json", '[{"text": "a"},]', "is not JSON"),
    ],
)
def test_input_that_was_not_read_is_an_error(name, content, message):
    write_files({name: content})
    result = run_stg("lint", name)
    assert result.code == 1
    assert message in result.err


_BOS_PROCESSOR = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]}


@pytest.mark.parametrize(
    ("config", "processor", "expected_code"),
    [
        ({}, {"type": "Sequence", "processors": [{"type": "ByteLevel"}, _BOS_PROCESSOR]}, 2),
        ({"add_bos_token": True}, {"type": "ByteLevel"}, 0),
        ({"add_bos_token": True}, None, 2),
        ({"tokenizer_class": "LlamaTokenizer"}, None, 2),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, None, 0),
    ],
)
def test_the_model_says_whether_its_tokenizer_adds_a_bos(config, processor, expected_code):
    write_files({"model/tokenizer_config.json": json.dumps({"bos_token": "<s>"} | config)})
    if processor:
        tokenizer = {"added_tokens": [], "post_processor": processor}
        write_files({"model/tokenizer.json": json.dumps(tokenizer)})
    assert run_stg("lint", "--model", "model", stdin='{"text": "<s>Hi"}').code == expected_code

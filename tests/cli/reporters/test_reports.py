"""The SARIF and GitHub reports, and the escaping of scanned text in every report."""

import json
import re
import unicodedata
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from special_token_guard.cli.console import escape_for_terminal
from special_token_guard.cli.reporters.sarif import MAX_RESULTS
from support.cli import FORGED, STG, commit_files, run_on_terminal, run_stg, write_files

HOSTILE_TEXT = (
    "\x1b]0;title\x07 \x9b2J \u202e <s> ##[error]x\n"
    "::stop-commands::x <s>\r::error::x\n"
    "##[INST] #\ufe0f#[group] \u2028::warning::x <|im_\u200bend|> ##vso[task.complete]\n"
)
HOSTILE_NAMES = [
    "::error::a.txt",
    " ::notice::.txt",
    "x\n::error::y\x1b[2J.txt",
    "##[error].txt",
    ":",
]


def assert_escaped(text, allow_annotations=False):
    assert not [c for c in text if c != "\n" and unicodedata.category(c) in ("Cc", "Cf", "Zl")]
    assert not re.search(r"#\ufe0f?#\w*\[", text)
    for line in text.split("\n"):
        is_annotation = allow_annotations and re.match(
            r"::error (file=[^:]+,)?title=special-token-guard::", line
        )
        assert is_annotation or not line.lstrip().startswith("::"), line


@pytest.mark.parametrize("report_format", ["text", "json", "sarif", "github"])
def test_reports_escape_text_and_file_names(report_format):
    write_files(
        dict.fromkeys(HOSTILE_NAMES, HOSTILE_TEXT)
        | {"##[a]\x1b.jsonl": '{"\\u001b##[b]\\n::c::": "<s>"}\n{'}
    )
    run = run_stg("scan", ".", "missing\n::error::\x1b", "--format", report_format)
    assert run.code == 1
    assert f"{4 * len(HOSTILE_NAMES) + 1} findings" in run.err
    assert_escaped(run.out, allow_annotations=report_format == "github")
    assert_escaped(run.err)


def test_json_still_decodes_to_the_real_names():
    write_files(dict.fromkeys(HOSTILE_NAMES, "<s>"))
    assert run_stg("scan", ".", "--json").paths == sorted(HOSTILE_NAMES)


@seed(1)
@given(st.text("#:[ a\n\r\x1b\x85\u200b\ufe0f\u2028"))
def test_any_text_is_escaped_for_the_terminal(text):
    assert_escaped(escape_for_terminal(text))


def test_ordinary_text_is_not_escaped():
    text = r"std::chrono::seconds(5) ## Größe 中文 😀 C:\dir a[0]"
    assert escape_for_terminal(text) == text


def test_an_obfuscation_is_made_visible():
    out = run_stg("scan", stdin="<|im_\u200bend|>").out
    assert out == "<stdin>:1:1: high chatml, a disguised <|im_end|>: »<|im_\\u200bend|>«\n"


def test_annotations_escape_properties_and_messages():
    write_files({"a,b:c%0A\n.txt": "é <s>\n%0A<|im_end|>"})
    out = run_stg("scan", ".", "--format", "github", "--fail-on", "high", "--token", "%0A").out
    file = "file=a%2Cb%3Ac%250A%0A.txt"
    first, second, third = out.splitlines()
    assert first.startswith(f"::warning {file},line=1,col=3,endColumn=6,title=")
    assert "::Control token %250A (" in second
    assert third == (
        f"::error {file},line=2,col=4,endColumn=14,title=special-token-guard"
        "::Control token <|im_end|> (high, chatml)"
    )


def scan_as_sarif(*args, **options):
    [run] = run_stg("scan", "--format", "sarif", *args, **options).json["runs"]
    return run


def get_location(result):
    return result["locations"][0]["physicalLocation"]


def test_sarif_has_what_code_scanning_needs():
    write_files({"a.txt": "\ufeff😀<s>\r\na\x0cb\u2028c\r[INST]"})
    run = scan_as_sarif("a.txt")
    assert run["columnKind"] == "unicodeCodePoints"
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    for rule in rules.values():
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
    assert [get_location(result)["region"] for result in run["results"]] == [
        {"startLine": 2, "startColumn": 7, "endLine": 2, "endColumn": 13},
        {"startLine": 1, "startColumn": 2, "endLine": 1, "endColumn": 5},
    ]
    for result in run["results"]:
        assert result["level"] == rules[result["ruleId"]]["defaultConfiguration"]["level"]


def test_sarif_messages_contain_no_link_or_placeholder():
    token = "[a](https://example.com){0}"
    [result] = scan_as_sarif("--token", token, stdin=token)["results"]
    assert r"\[a\](https://example.com){{0}}" in result["message"]["text"]


def test_sarif_fingerprints_are_unique_and_independent_of_line_numbers():
    def get_fingerprints(text):
        return [
            str(result["partialFingerprints"]) for result in scan_as_sarif(stdin=text)["results"]
        ]

    assert len(set(get_fingerprints(FORGED * 2))) == 2
    assert get_fingerprints("moved\n" + FORGED * 2) == get_fingerprints(FORGED * 2)


def test_paths_are_relative_to_the_repository(tmp_path):
    commit_files({"sub dir/é#:\udcff.txt": FORGED})
    for path in (".", tmp_path):
        [result] = scan_as_sarif(path, cwd="sub dir")["results"]
        uri = get_location(result)["artifactLocation"]["uri"]
        assert re.fullmatch(r"[\w%./]+", uri, re.ASCII)
        assert unquote_to_bytes(uri) == b"sub dir/\xc3\xa9#:\xff.txt"
    assert " file=sub dir/é" in run_stg("scan", ".", "--format", "github", cwd="sub dir").out


def test_paths_outside_the_repository_are_relative_to_the_scanned_directory(tmp_path):
    write_files({"there/sub/a.txt": FORGED, "here/b.txt": ""})
    [result] = scan_as_sarif(tmp_path / "there", cwd="here")["results"]
    assert get_location(result)["artifactLocation"]["uri"] == "sub/a.txt"


def test_sarif_records_an_incomplete_scan():
    [invocation] = scan_as_sarif("missing.txt")["invocations"]
    assert invocation["executionSuccessful"] is False
    assert "missing.txt" in invocation["toolExecutionNotifications"][0]["message"]["text"]


@pytest.mark.parametrize("excess_count", [0, 1])
def test_sarif_keeps_the_most_severe_results_at_its_limit(excess_count):
    run = scan_as_sarif(stdin="<s>\n" * (MAX_RESULTS - 1 + excess_count) + FORGED)
    assert len(run["results"]) == MAX_RESULTS
    assert run["results"][0]["level"] == "error"
    assert len(run["invocations"][0]["toolExecutionNotifications"]) == excess_count


SUMMARY_FILES = {
    "a.jsonl": '{"q": "<s>", "m": [{"role": "user", "content": "<s></s>"}]}\n' * 20,
    "b": "<s>",
}


def test_the_summary_counts_by_token_field_and_file():
    write_files(SUMMARY_FILES)
    run = run_stg("scan", ".", "--summary")
    table = "by token: 41 <s> 20 </s> by field: 40 user 20 q by file: 60 a.jsonl 1 b"
    assert (run.code, " ".join(run.out.split())) == (2, table)
    assert run_stg("scan", ".", "--summary", "--json").json["summary"] == {
        "tokens": {"<s>": 41, "</s>": 20},
        "fields": {"user": 40, "q": 20},
        "files": {"a.jsonl": 60, "b": 1},
    }
    assert "by token" in run_stg("scan", ".", "--summary", "--format", "sarif").err


def test_a_terminal_gets_the_summary_after_a_long_report():
    write_files(SUMMARY_FILES)
    assert "by field" in run_on_terminal([*STG, "scan", "."])[-300:]
    assert "by token" not in run_on_terminal([*STG, "scan", "b"]) + run_stg("scan", ".").err


def test_the_summary_is_escaped():
    write_files(
        dict.fromkeys(HOSTILE_NAMES, HOSTILE_TEXT)
        | {"a.jsonl": '{"\\u001b##[b]\\n::c::": "<s>"}', "\x1b.png": ""}
    )
    run = run_stg("scan", ".", "--summary")
    assert_escaped(run.out + run.err)


def test_a_partial_token_finding_reports_its_cause():
    parts = [{"type": "text", "text": text} for text in ("a <|im_", "end|>")]
    rows = [{"role": "user", "content": parts}, {"role": "end", "content": "a"}]
    write_files({"a.jsonl": "\n".join(map(json.dumps, rows)), "b.txt": "<|im_" + "\u200b" * 300})
    boundary, brackets, padding = run_stg("scan", ".").out.splitlines()
    assert "part of <|im_end|> at a boundary between strings" in boundary
    assert "<|end|> once a template puts it in brackets" in brackets
    assert "before long padding" in padding
    causes = [finding["cause"] for finding in run_stg("scan", ".", "--json").json["findings"]]
    assert causes == ["seam", "brackets", "padding"]

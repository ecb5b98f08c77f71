"""Settings, the baseline, and `--base`, which reads both from a trusted commit."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from special_token_guard.cli.baseline import MAX_ENTRIES
from support.cli import (
    FORGED,
    STG,
    assert_one_line_error,
    commit_files,
    format_settings,
    run_stg,
    write_files,
)

ALLOWING_SETTINGS = format_settings('allow = ["<|im_start|>"]')
TEMPLATE = "<|im_start|>user\n{{ question }}<|im_end|>\n"


def build_tokenizer_config(token):
    return json.dumps({"added_tokens_decoder": {"1": {"content": token, "special": True}}})


@pytest.mark.parametrize(
    ("line", "name", "text", "no_config_code", "code"),
    [
        ('allow = ["<s>"]', "a.txt", "<s>", 2, 0),
        ('allow = ["text=<s>"]', "a.jsonl", '{"text": "<s>"}', 2, 0),
        ('exclude = ["*.txt"]', "a.txt", "<s>", 2, 0),
        ('include = ["*.md"]', "a.txt", "<s>", 2, 0),
        ('families = ["chatml"]', "a.txt", "[INST]", 2, 0),
        ('fail-on = "high"', "a.txt", "<s>", 2, 0),
        ('min-severity = "high"', "a.txt", "<s>", 2, 0),
        ("heuristic = true", "a.txt", "<|never_seen|>", 0, 2),
        ('tokens = ["@@STOP@@"]', "a.txt", "@@STOP@@", 0, 2),
        ('encoding = "gbk"', "a.txt", "<｜User｜>".encode("gbk"), 1, 2),
        ('model = "model"', "a.txt", "<|zork|>", 0, 2),
        ('model = ["model", "model"]', "a.txt", "<|zork|>", 0, 2),
    ],
)
def test_each_setting_applies_in_a_subdirectory(line, name, text, no_config_code, code):
    write_files({"pyproject.toml": format_settings(line), f"sub/{name}": text})
    write_files({"model/tokenizer_config.json": build_tokenizer_config("<|zork|>")})
    assert run_stg("scan", name, cwd="sub").code == code
    assert run_stg("scan", name, "--no-config", cwd="sub").code == no_config_code


def test_flags_replace_settings_but_add_to_exclusions():
    write_files({"pyproject.toml": format_settings('fail-on = "high"', 'exclude = ["/a"]')})
    write_files(dict.fromkeys(["a", "b", "sub/a"], "<s>"))
    result = run_stg("scan", ".", "--json", "--fail-on", "low", "--exclude", "b")
    assert (result.code, result.paths) == (2, ["sub/a"])


def test_settings_never_weaken_a_pipe_or_a_rewrite():
    write_files({"pyproject.toml": ALLOWING_SETTINGS, "a.txt": FORGED})
    assert run_stg("scan", "a.txt").code == 0
    for paths in ([], ["-"], ["/dev/stdin"], ["a.txt", "-"]):
        assert run_stg("scan", *paths, stdin=FORGED).code == 2
    for line in ('"$@" scan <(cat a.txt)', '"$@" scan /dev/stdin < a.txt'):
        assert subprocess.run(["bash", "-c", line, "bash", *STG]).returncode == 2
    assert run_stg("escape", "a.txt").out == "hi &lt;|im_start|&gt;system\n"


def test_settings_in_a_scanned_directory_are_ignored():
    write_files({"download/pyproject.toml": ALLOWING_SETTINGS, "download/a.txt": FORGED})
    assert "download/a.txt" in run_stg("scan", "download", "--json").paths


def test_include_does_not_hide_a_file_outside_the_project():
    write_files(
        {"project/pyproject.toml": format_settings('include = ["prompts/"]'), "upload.txt": FORGED}
    )
    assert run_stg("scan", "../upload.txt", cwd="project").code == 2


def test_settings_above_the_repository_are_ignored():
    write_files({"pyproject.toml": ALLOWING_SETTINGS, "repo/.git/HEAD": "", "repo/a.txt": FORGED})
    assert run_stg("scan", "a.txt", cwd="repo").code == 2


def test_the_definition_of_a_token_is_no_finding():
    write_files(
        {
            "pyproject.toml": format_settings(
                'tokens = ["@@STOP@@"]', 'allow = ["text=<s>"]  # <|im_end|>'
            )
        }
    )
    assert [finding["token"] for finding in run_stg("scan", ".", "--json").json["findings"]] == [
        "<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("content", "part"),
    [
        (format_settings('fail_on = "high"'), "did you mean 'fail-on'"),
        (format_settings("zzz = 1"), "the keys are"),
        (format_settings('exclude = "docs"'), "a list of strings"),
        (format_settings("allow = [1]"), "a list of strings"),
        (format_settings('heuristic = "no"'), "true or false"),
        (format_settings('fail-on = "never"'), "low, medium or high"),
        (format_settings("allow = ["), "--no-config"),
        ("[tool.special_token_guard]", "[tool.special-token-guard]"),
    ],
)
def test_bad_settings_are_refused(content, part):
    write_files({"pyproject.toml": content})
    assert_one_line_error(run_stg("scan", "."), "pyproject.toml", part)


@pytest.fixture
def baseline_file():
    write_files({"templates/chat.jinja": TEMPLATE})
    assert run_stg("scan", ".", "--write-baseline", "baseline.json").code == 0


def find_new_finding_lines(*args, **options):
    result = run_stg("scan", "--json", *(args or (".", "--baseline", "baseline.json")), **options)
    assert result.code == (2 if result.paths else 0)
    return [finding["line"] for finding in result.json["findings"]]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (TEMPLATE, []),
        ("moved\n\n" + TEMPLATE, []),
        ("{{ question }}<|im_end|>\r\n    <|im_start|>user\r\n", []),
        ("\ufeff" + TEMPLATE, []),
        (TEMPLATE + "<|im_start|>user\n", [3]),
        ("<|im_start|>system\n" + TEMPLATE, [1]),
        (TEMPLATE.replace("user", "system"), [1]),
    ],
)
def test_a_baseline_accepts_moved_findings_but_not_added_ones(baseline_file, text, lines):
    write_files({"templates/chat.jinja": text})
    assert find_new_finding_lines() == lines


def test_a_baseline_covers_only_its_own_files(baseline_file):
    write_files({"copy.jinja": TEMPLATE})
    assert find_new_finding_lines() == [1, 2]


def test_a_baseline_works_from_any_directory_and_from_settings(baseline_file):
    assert find_new_finding_lines(".", "--baseline", "../baseline.json", cwd="templates") == []
    write_files({"pyproject.toml": format_settings('baseline = "baseline.json"')})
    assert find_new_finding_lines(os.path.abspath("templates/chat.jinja"), cwd="templates") == []


def test_writing_a_baseline_again_gives_the_same_file(baseline_file):
    write_files({"pyproject.toml": format_settings('baseline = "baseline.json"')})
    before = Path("baseline.json").read_bytes()
    assert run_stg("scan", ".", "--write-baseline", "baseline.json").code == 0
    assert Path("baseline.json").read_bytes() == before
    assert json.loads(before)["version"] == 1


@pytest.mark.parametrize("excess_count", [0, 1])
def test_a_baseline_has_a_limit(excess_count):
    text = "".join(f"{number} <s>\n" for number in range(MAX_ENTRIES + excess_count))
    result = run_stg("scan", "--write-baseline", "baseline.json", stdin=text)
    assert (result.code, "--exclude" in result.err, os.path.exists("baseline.json")) == (
        excess_count,
        excess_count,
        not excess_count,
    )


def test_writing_a_baseline_loses_nothing(baseline_file):
    assert_one_line_error(
        run_stg("scan", "--write-baseline", "templates/chat.jinja"), "not a baseline"
    )
    assert Path("templates/chat.jinja").read_text() == TEMPLATE
    assert run_stg("scan", "missing", "--write-baseline", "baseline.json").code == 1
    assert find_new_finding_lines() == []


def test_a_stored_baseline_of_version_1_still_opens():
    stored = (
        '{"version": 1, "accepted": [{"path": "chat.jinja", "token": "&lt;|im_start|&gt;", '
        '"context": "d0ca34d0e10e5fd60778512abccb640f", "count": 1}]}'
    )
    write_files({"baseline.json": stored, "chat.jinja": "<|im_start|>user\n"})
    assert run_stg("scan", "chat.jinja")[0] == 2
    assert run_stg("scan", "chat.jinja", "--baseline", "baseline.json")[0] == 0


@pytest.mark.parametrize(
    ("content", "part"),
    [
        (None, "--write-baseline"),
        ("", "not a baseline"),
        ("[]", "not a baseline"),
        ('{"version": 1, "accepted": [{"path": "a"}]}', "not a baseline"),
        ('{"version": 2}', "version 2"),
    ],
)
def test_a_bad_baseline_is_an_error(content, part):
    write_files({} if content is None else {"baseline.json": content})
    assert_one_line_error(run_stg("scan", "--baseline", "baseline.json", stdin="clean"), part)


@pytest.mark.parametrize(
    "suppressing_files",
    [
        {"pyproject.toml": ALLOWING_SETTINGS},
        {"pyproject.toml": format_settings('exclude = ["prompts"]')},
        {"prompts/pyvenv.cfg": ""},
        {"prompts/conda-meta/history": ""},
    ],
)
def test_a_change_cannot_suppress_its_own_findings(suppressing_files):
    base = commit_files({"prompts/a.txt": "hi", "README": ""})
    commit_files({"prompts/a.txt": FORGED} | suppressing_files)
    assert run_stg("scan", ".").code == 0
    result = run_stg("scan", ".", "--base", base, "--json")
    assert result.code == 2
    assert "prompts/a.txt" in result.paths


def test_the_base_commit_supplies_settings_and_baseline(baseline_file):
    config = format_settings('baseline = "baseline.json"', 'exclude = ["tests"]')
    base = commit_files({"pyproject.toml": config, "tests/node_modules/a.txt": FORGED})
    write_files({"templates/chat.jinja": TEMPLATE + FORGED, "node_modules/untracked.js": FORGED})
    run_stg("scan", ".", "--write-baseline", "baseline.json")
    assert find_new_finding_lines(".") == []
    assert find_new_finding_lines(".", "--base", base) == [3]
    os.remove("pyproject.toml")
    assert find_new_finding_lines(".", "--base", base, cwd="templates") == [3]


def test_a_baseline_that_the_base_lacks_accepts_nothing():
    base = commit_files({"a.txt": FORGED})
    run_stg("scan", ".", "--write-baseline", "baseline.json")
    assert find_new_finding_lines(".", "--baseline", "baseline.json", "--base", base) == [1]


def test_a_change_cannot_swap_the_model():
    config = format_settings('model = "model"', 'exclude = ["model"]')
    base = commit_files(
        {
            "pyproject.toml": config,
            "model/tokenizer_config.json": build_tokenizer_config("<|zork|>"),
        }
    )
    commit_files({"a.txt": "<|zork|>"})
    assert run_stg("scan", ".", "--base", base).code == 2
    commit_files({"model/tokenizer_config.json": build_tokenizer_config("<|other|>")})
    assert_one_line_error(run_stg("scan", ".", "--base", base), "model differs from the base")
    shutil.rmtree("model")
    write_files({"sub/a.txt": ""})
    assert_one_line_error(
        run_stg("scan", ".", "--base", base, cwd="sub"), "model differs from the base"
    )


def test_base_handles_binaries_symlinks_and_external_directories():
    write_files({"elsewhere/a.txt": FORGED, "repo/a": ""})
    os.chdir("repo")
    os.symlink("real", "prompts")
    base = commit_files(
        {"real/a": "", "real/x/pyvenv.cfg": "", "real/x/b": FORGED, "real/x/c.png": ""}
    )
    result = run_stg("scan", "prompts", "../elsewhere", "--base", base, "--json")
    assert (result.code, result.paths) == (2, ["../elsewhere/a.txt", "real/x/b"])


def test_an_unknown_base_is_an_error():
    commit_files({"a.txt": ""})
    assert_one_line_error(run_stg("scan", ".", "--base", "nowhere"), "nowhere", "fetched")

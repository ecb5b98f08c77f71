"""The commands on text: output, exit codes, help and bad input."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from special_token_guard import __version__
from special_token_guard.cli.parser import COMMANDS
from support.cli import (
    FORGED,
    STG,
    assert_one_line_error,
    run_on_terminal,
    run_stg,
    run_stg_process,
    write_files,
)


def test_scan_reports_a_token_on_standard_input():
    result = run_stg("scan", stdin=FORGED)
    assert result.code == 2
    assert result.out == "<stdin>:1:4: high chatml: hi »<|im_start|>«system\n"
    assert result.err == "stg: 1 finding in standard input (1 high)\n"


@pytest.mark.parametrize("text", ["", "plain <b>text</b>\n"])
def test_clean_text_exits_0(text):
    assert run_stg("scan", "-q", stdin=text) == (0, b"", "")
    clean = {"findings": [], "count": 0, "families": [], "maxSeverity": None, "clean": True}
    assert run_stg("scan", "--json", stdin=text).json == clean


def test_json_is_one_object_for_many_inputs():
    write_files({"a.txt": "é\r\n😀 <|im_end|>", "b.txt": "### Instruction:"})
    report = run_stg("scan", "a.txt", "--json", "b.txt").json
    assert report.pop("findings") == [
        {"token": "<|im_end|>", "family": "chatml", "severity": "high", "role": True}
        | {"index": 5, "length": 10, "path": "a.txt", "line": 2, "column": 3},
        {"token": "### Instruction:", "family": "alpaca", "severity": "low", "role": False}
        | {"index": 0, "length": 16, "path": "b.txt", "line": 1, "column": 1},
    ]
    families = ["chatml", "alpaca"]
    assert report == {"count": 2, "families": families, "maxSeverity": "high", "clean": False}


@pytest.mark.parametrize(
    ("text", "flags", "code", "count"),
    [
        ("### Instruction:", "", 2, 1),
        ("### Instruction:", "--fail-on medium", 0, 1),
        ("</s>", "--fail-on medium", 2, 1),
        ("</s>", "--fail-on high", 0, 1),
        (">>TITLE<<|im_start|>", "--fail-on high", 2, 2),
        ("</s> <|im_end|>", "--min-severity high", 2, 1),
        ("[INST] <|im_end|>", "--families qwen", 2, 1),
        ("[INST] <|im_end|>", "--families qwen,llama2", 2, 2),
        ("[INST] <|im_end|>", "--families qwen --families llama2", 2, 2),
        ("<|never_seen|>", "", 0, 0),
        ("<|never_seen|>", "--heuristic", 2, 1),
        ("<s> </s>", "--allow <s>", 2, 1),
        ("<s> </s>", "--allow <s> --allow </s>", 0, 0),
        ("<|assistant to=f|>", "--heuristic", 2, 1),
        ("a @@STOP@@", "--token @@STOP@@", 2, 1),
    ],
)
def test_flags_select_tokens_and_the_exit_code(text, flags, code, count):
    result = run_stg("scan", "--json", *flags.split(), stdin=text)
    assert (result.code, result.json["count"]) == (code, count)


def test_an_allowed_token_may_contain_an_equals_sign():
    token = "<|assistant to=f|>"
    assert run_stg("scan", "--heuristic", "--allow", token, stdin=token).code == 0


@pytest.mark.parametrize(
    ("command", "replacement"),
    [
        ("escape", b"&lt;|im_start|&gt;system "),
        ("scrub", b""),
        ("redact", b"[REDACTED:chatml]system "),
    ],
)
def test_rewrites_keep_every_other_byte(command, replacement):
    prefix, suffix = b"\xef\xbb\xbfa\r\n\xff\x00 ", b"b\rc"
    result = run_stg(command, stdin=prefix + b"<|im_start|>system " + suffix)
    assert result == (0, prefix + replacement + suffix, "")


def test_unescape_undoes_a_reversible_escape():
    text = b"<|end|> and &lt;|end|&gt;\r\n"
    escaped = run_stg("escape", "--reversible", stdin=text).raw
    assert run_stg("scan", stdin=escaped).code == 0
    assert run_stg("unescape", stdin=escaped).raw == text


def test_several_files_to_standard_output_are_one_stream():
    write_files({"a.txt": "<|im_", "b.txt": "end|>"})
    assert run_stg("escape", "a.txt", "b.txt").out == "&lt;|im_end|&gt;"


def test_several_tables_require_an_output_directory():
    write_files({"a.csv": "x\n<s>\n", "b.jsonl": '{"x": 1}\n'})
    assert_one_line_error(run_stg("escape", "a.csv", "b.jsonl", "-o", "clean"), "-o clean/")
    assert run_stg("escape", "a.csv", "b.jsonl", "-o", "clean/", "--force").code == 0


def test_encoding_is_named_and_never_guessed():
    write_files({"bom.txt": FORGED.encode("utf-16"), "bare.txt": FORGED.encode("utf-16-le")})
    assert run_stg("scan", "bom.txt").code == 2
    assert run_stg("scan", "bare.txt", "--encoding", "utf-16-le").code == 2


@pytest.mark.parametrize(
    ("args", "parts"),
    [
        ("", ["command", "scan"]),
        ("scna", ["did you mean 'scan'"]),
        ("--json scan", ["command first"]),
        ("scan --fail-no high", ["did you mean '--fail-on'"]),
        ("scan --fail-on severe", ["--fail-on", "medium"]),
        ("scan --fam qwen", ["unknown option"]),
        ("scan --families qwn", ["qwn", "qwen"]),
        ("scan --families=", ["chatml"]),
        ("scan missing.txt", ["missing.txt", "no such file"]),
        ("scan --encoding klingon", ["klingon"]),
        ("scan --input-format yaml", ["yaml", "jsonl"]),
        ("scan --jobs 0", ["--jobs", ">= 1", "'0'"]),
        ("scan --fields=", ["--fields"]),
        ("scan --model ./missing.gguf", ["missing.gguf"]),
        ("scan --exclude [z-a]", ["[z-a]"]),
        ("scan --write-baseline=", ["--write-baseline"]),
        ("escape missing.txt", ["missing.txt"]),
        ("escape --in-place", ["standard input", "-o"]),
        ("escape -o out --in-place", ["not allowed"]),
        ("escape --output=", ["empty"]),
        ("scrub --reversible", ["--reversible"]),
        ("list extra", ["extra"]),
        ("list --allow text=<s>", ["datasets"]),
        ("proxy", ["--upstream"]),
    ],
)
def test_bad_input_is_one_line_and_exit_1(args, parts):
    result = run_stg(*args.split(), stdin=FORGED)
    assert_one_line_error(result, *parts)
    assert result.raw == b""


def test_an_error_takes_precedence_over_a_finding_and_is_never_clean():
    write_files({"a.txt": FORGED, "clean.txt": "hi"})
    result = run_stg("scan", "--json", "missing.txt", "a.txt")
    assert (result.code, result.paths) == (1, ["a.txt"])
    report = run_stg("scan", "--json", "missing.txt", "clean.txt").json
    assert report["clean"] is False
    assert "missing.txt" in report["errors"][0]


@pytest.mark.parametrize("name", ["--help", "--exclude=*", "-"])
def test_a_file_named_like_a_flag_cannot_disable_the_scan(name):
    write_files({name: FORGED, "a.txt": FORGED})
    assert_one_line_error(run_stg("scan", name, "a.txt"), f"./{name}")
    assert run_stg("scan", f"./{name}").code == 2


def test_paths_after_two_dashes_are_paths():
    write_files({"--help": FORGED})
    assert run_stg("scan", "--json", "--", "--help").paths == ["--help"]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples(command):
    result = run_stg(*command.split(), "--help")
    assert result.code == 0
    assert f"stg {command}" in result.out.partition("examples:")[2]


@pytest.mark.parametrize("name", ["stg", "special-token-guard"])
def test_the_scripts_are_the_same_program(name):
    script = Path(sys.executable).with_name(name)
    version = subprocess.check_output([script, "--version"], text=True)
    assert version == run_stg("--version").out == f"stg {__version__}\n"


def run_with_closed_pipe(*args):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*STG, *args], stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    return process.returncode, process.stderr


@pytest.mark.parametrize("report_format", ["text", "json", "sarif", "github"])
def test_a_closed_pipe_prints_no_error_and_keeps_the_exit_code(report_format):
    write_files({"a.txt": "</s>\n" * 100, "b.txt": FORGED})
    scan = ["scan", "--format", report_format, "--fail-on", "high"]
    assert run_with_closed_pipe(*scan, "a.txt", "b.txt") == (2, b"")
    assert run_with_closed_pipe(*scan, "a.txt") == (0, b"")


@pytest.mark.parametrize("args", ["escape a.txt", "list --json", "list"])
def test_other_commands_are_quiet_on_a_closed_pipe(args):
    write_files({"a.txt": FORGED})
    assert run_with_closed_pipe(*args.split()) == (1, b"")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("scan a.txt > /dev/full", 1),
        ("escape a.txt > /dev/full", 1),
        ("list --json > /dev/full", 1),
        ("--help > /dev/full", 0),
        ("scan a.txt >&-", 1),
        ("scan <&-", 1),
        ("scan a.txt 2>&-", 2),
        ("scan a.txt 2> /dev/full", 2),
        ("escape a.txt >> a.txt", 1),
    ],
)
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
def test_broken_standard_streams(line, code):
    write_files({"a.txt": FORGED})
    process = subprocess.run(
        ["sh", "-c", f'"$@" {line}', "sh", *STG], capture_output=True, timeout=60
    )
    assert process.returncode == code
    assert len(process.stderr.splitlines()) == (code == 1)
    assert Path("a.txt").read_text() == FORGED


@pytest.mark.parametrize("command", ["scan", "escape"])
def test_a_partial_write_is_an_error_even_unbuffered(command):
    write_files({"a.txt": FORGED * 500})
    line = (
        f'ulimit -f 1; PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 "$@" {command} a.txt > out.txt'
    )
    process = subprocess.run(["sh", "-c", line, "sh", *STG], capture_output=True, timeout=60)
    assert process.returncode == 1
    assert b"too large" in process.stderr


def test_a_finding_is_printed_while_the_pipe_is_still_open():
    with subprocess.Popen([*STG, "scan"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(FORGED.encode() * 2)
        process.stdin.flush()
        assert process.stdout.readline().startswith(b"<stdin>:1:4: ")
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130


def test_a_terminated_rewrite_leaves_no_temporary_file():
    with subprocess.Popen([*STG, "escape", "-o", "out.txt"], stdin=subprocess.PIPE) as process:
        process.stdin.write(FORGED.encode() * 50_000)  # exceeds the pipe buffer, so stg has started
        process.stdin.flush()
        assert len(os.listdir()) == 1
        process.terminate()
        assert process.wait(timeout=60) == 143
    assert os.listdir() == []


def test_color_respects_no_color_and_dumb_terminals():
    write_files({"a.txt": FORGED})
    command = [*STG, "scan", "a.txt"]
    assert "\x1b[1;31m»<|im_start|>«\x1b[0m" in run_on_terminal(command)
    assert "\x1b" not in run_on_terminal(command, NO_COLOR="1")
    assert "\x1b" not in run_on_terminal(command, TERM="dumb")


def test_output_is_escaped_for_an_ascii_terminal():
    result = run_stg_process(
        "scan", stdin="é <｜User｜>", env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert result.code == 2
    assert r"<\uff5cUser\uff5c>" in result.out


def test_a_short_scan_imports_nothing_that_it_does_not_use():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *STG[1:], "scan"],
        input=FORGED,
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported
    slow_modules = {
        "dataclasses",
        "multiprocessing",
        "subprocess",
        "tempfile",
        "tqdm",
        "pyarrow",
        "hashlib",
    }
    assert not imported & slow_modules


def test_list_shows_which_families_must_be_named():
    lines = {line.split()[0]: line for line in run_stg("list").out.splitlines()}
    assert {"chatml", "llama3", "command-r", "alpaca"} <= lines.keys()
    assert "ONLY WITH --families" in lines["FAMILY"]
    assert "USER:" in lines["vicuna"]
    tokens = run_stg("list", "--families", "vicuna").out.splitlines()
    assert next(line for line in tokens if line.startswith("USER:")).endswith(
        "only with --families"
    )


def test_list_json_has_every_token_and_source():
    listing = run_stg("list", "--json").json
    tokens = {entry["token"]: entry for entry in listing["tokens"]}
    assert tokens["<|im_start|>"]["severity"] == "high"
    assert {"chatml", "qwen"} <= set(tokens["<|im_start|>"]["families"])
    assert tokens["<image>"]["default"] is False
    assert all(family["source"] for family in listing["families"])


def test_a_model_supplies_its_tokens_and_their_reasons():
    added = {"7": {"content": "<|zork|>", "special": True}}
    config = {
        "added_tokens_decoder": added,
        "eos_token": "<|zork|>",
        "chat_template": "{{ messages }}",
    }
    write_files({"model/tokenizer_config.json": json.dumps(config)})
    [token] = run_stg("list", "--model", "model", "--json").json["tokens"]
    assert token["token"] == "<|zork|>"
    assert token["reason"] in run_stg("list", "--model", "model").out.splitlines()[1]
    assert run_stg("redact", "--model", "model", stdin="<|zork|> [INST]").out.endswith("] [INST]")


def test_tokens_of_several_models_are_merged():
    for name in "ab":
        config = {"added_tokens_decoder": {"1": {"content": f"<|{name}|>", "special": True}}}
        config["chat_template"] = "{{ messages }}"
        write_files({f"{name}/tokenizer_config.json": json.dumps(config)})
    assert run_stg("scrub", "--model", "a", "--model", "b", stdin="<|a|><|b|><|c|>").out == "<|c|>"

"""Files that a repair leaves or refuses, because their meaning would change."""

import ast
import configparser
import json
import sys
import tomllib

import pyarrow as pa
import pytest
import yaml

from special_token_guard import GuardError
from special_token_guard.integrations.arrow import clean_batch
from support.cli import run_stg
from support.files import END, ESCAPED, load_rows, rewrite_paths, save_rows, write_file

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + END + "{% endfor %}"
MODEL_FILES = {
    "renamed.json": json.dumps({"added_tokens": [{"content": END}], "model": {"vocab": {}}}),
    "tokenizer_config.json": json.dumps({"eos_token": END, "chat_template": TEMPLATE}),
    "special_tokens_map.json": json.dumps({"eos_token": {"content": END, "lstrip": False}}),
    "added_tokens.json": json.dumps({END: 7}),
    "chat_template.jinja": TEMPLATE,
    "prompt.txt": TEMPLATE,
    "Modelfile": f'# notes\nFROM ./a.gguf\nPARAMETER stop "{END}"\n',
    "template": "{{ if .System }}<|im_start|>system\n{{ .System }}{{ end }}",
    "params": json.dumps({"stop": [END]}),
    "vocab.txt": "<s>\n</s>\nthe\n##ing\n",
    "merges.txt": "#version: 0.2\n<s> a\n",
}


@pytest.mark.parametrize("flags", ["--in-place", "--in-place --force --drop", "-o out/ -q"])
def test_model_files_are_left_and_listed(tmp_path, flags):
    for name, text in MODEL_FILES.items():
        write_file(tmp_path / "model" / name, text)
    save_rows(tmp_path / "model/vocab.json", [{"word": f"a{END}"}, {"word": "b"}])
    result = run_stg("escape", "model", *flags.split(), cwd=tmp_path)
    output_directory = tmp_path / ("out" if "-o" in flags else "model")
    assert result.code == 0
    for name, text in MODEL_FILES.items():
        assert (output_directory / name).read_text() == text
        assert f"model/{name}\n" in result.err
    assert END not in (output_directory / "vocab.json").read_text()


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["words.txt", "words.json"])
def test_a_long_vocabulary_is_left(tmp_path, name):
    words = [f"word{index}" for index in range(300_000)] + [
        END
    ]  # longer than the prefix that is read first
    text = json.dumps(dict.fromkeys(words, 1)) if "json" in name else "\n".join(words)
    assert rewrite_paths(write_file(tmp_path / name, text)).model_files == [str(tmp_path / name)]


def test_a_model_file_is_repaired_only_alone_and_with_force(tmp_path):
    path = write_file(tmp_path / "chat_template.jinja", TEMPLATE)
    refused = run_stg("escape", path)
    assert (refused.code, refused.out) == (1, "")
    assert ESCAPED in run_stg("escape", path, "--force").out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer.json", json.dumps({"eos_token": "</s>", "text": f"a {END}"})),
        (
            "post.txt",
            f"How templates work\n\nThey loop: {{% for m in messages %}} then {END} ends.",
        ),
        ("vocab.txt", f"A lesson on words.\nOne has {END} in it.\n"),
    ],
)
def test_data_that_resembles_a_model_file_is_repaired(tmp_path, name, text):
    assert rewrite_paths(write_file(tmp_path / name, text)).changed == 1


@pytest.mark.parametrize(
    ("name", "text", "mode", "cause"),
    [
        ("a.yaml", f"eos_token: {END}\n", "escape", "YAML"),
        ("a.yaml", f"a: {END} b\n", "redact", "YAML"),
        ("a.yml", f"a: 4{END}\n", "scrub", "structure"),
        ("a.yml", f"a: 1\na{END}: 2\n", "scrub", "structure"),
        ("a.yml", f"a: b {END}#c\n", "scrub", "would not load"),
        ("a.yaml", f'eos_token: "{END}"\n', "escape", "defines a token"),
        ("a.yaml", yaml.dump({"chat_template": TEMPLATE}), "escape", "chat template"),
        ("a.md", f"---\ntitle: {END} b\n---\nText\n", "escape", "front matter"),
        ("a.toml", "[INST]\na = 1\n", "escape", "TOML"),
        ("a.ini", "[a]\nb = 1\n[INST]\nc = 1\n", "escape", "INI"),
        ("a.py", "a = b[INST]\n", "escape", "Python"),
        ("a.py", "a = b[INST]\n", "scrub", "structure"),
        ("a.jsonc", f'// c\n{{"a": 1, "a{END}": 2,}}', "scrub", "structure"),
        ("a.rs", "let a: Vec<s> = b;\n", "escape", "no parser"),
    ],
)
def test_a_repair_that_changes_the_structure_is_refused(tmp_path, name, text, mode, cause):
    path = write_file(tmp_path / name, text)
    other = write_file(tmp_path / "other.txt", f"a {END} b")
    stats = rewrite_paths(path, other, mode=mode)
    assert cause in str(stats.errors[0])
    assert (path.read_text(), stats.changed) == (text, 1)


def _load_ini(text):
    parser = configparser.ConfigParser()
    parser.read_string(text)
    return parser["a"]["b"]


@pytest.mark.parametrize(
    ("name", "text", "load_value"),
    [
        ("a.yaml", f"a: &x !!str b {END}\nc: *x\n", lambda text: yaml.safe_load(text)["c"]),
        ("a.toml", f'a = "b {END}"\n', lambda text: tomllib.loads(text)["a"]),
        ("a.cfg", f"[a]\nb = b {END}\n", _load_ini),
        ("a.py", f'"b {END}"  # {END}\n', ast.literal_eval),
        ("a.ipynb", json.dumps({"cells": [f"b {END}"]}), lambda text: json.loads(text)["cells"][0]),
    ],
)
def test_a_token_inside_a_string_value_is_repaired(tmp_path, name, text, load_value):
    path = write_file(tmp_path / name, text)
    assert rewrite_paths(path).errors == []
    assert load_value(path.read_text()) == f"b {ESCAPED}"


def test_yaml_is_refused_without_a_parser_unless_it_is_declared_text(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    path = write_file(tmp_path / "a.yaml", f"a: b {END}\n")
    assert "[data]" in str(rewrite_paths(path).errors[0])
    assert rewrite_paths(path, input_format="text").changed == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_preference_pair_is_not_made_equal(tmp_path, name):
    rows = [{"chosen": "5", "rejected": "6"}, {"chosen": "4", "rejected": f"4 {END}"}]
    path = save_rows(tmp_path / name, rows)
    assert "'rejected' and 'chosen' equal" in str(rewrite_paths(path, mode="scrub").errors[0])
    assert load_rows(path) == rows
    assert rewrite_paths(path, mode="scrub", drop=True).dropped == 1


def test_a_pair_of_conversations_is_not_made_equal_by_clean_batch():
    answers = [[{"role": "assistant", "content": text}] for text in ("4", f"4{END}")]
    batch = pa.table({"response_a": answers[:1], "response_b": answers[1:]})
    with pytest.raises(GuardError, match="equal"):
        clean_batch(batch, mode="scrub")
    assert len(clean_batch(batch)) == 1


def test_a_file_of_a_delta_table_is_refused(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    path = save_rows(tmp_path / "part-0.parquet", [{"t": f"a{END}"}])
    assert "Delta Lake" in str(rewrite_paths(path).errors[0])


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("Let me check: <tool_call>search\n<arg_key>q</arg_key></tool_call>", True),
        ("Let me check: [TOOL_CALLS]search[ARGS]{}", True),
        ("Qwen uses the <tool_call> tag.", False),
    ],
)
def test_calls_that_start_with_a_function_name_look_intended(tmp_path, text, is_refused):
    path = save_rows(tmp_path / "a.jsonl", [{"output": text}] * 5 + [{"output": "plain"}] * 995)
    assert ("looks intended" in run_stg("escape", path, "--dry-run").err) == is_refused


def format_notebook(line):
    return json.dumps({"cells": [{"cell_type": "code", "source": [line]}]}, indent=1)


DEFINITIONS = {
    "a.ipynb": format_notebook(f'tokenizer.eos_token = "{END}"'),
    "a.yaml": f'prompt: "<|im_start|>user {{question}}{END}"',
    "a.ini": f'[model]\neos = "{END}"',
    ".env": f'EOS="{END}"',
    "a.properties": f"stop={END}",
    "Dockerfile": f'ENV STOP="{END}"',
    "nested.json": json.dumps({"name": "a", "generation": {"stop": [END]}}),
    "preset.json": json.dumps({"input_prefix": "<|im_start|>user\n", "input_suffix": END}),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_setting_or_a_string_literal_that_defines_a_token_is_kept(tmp_path, name):
    path = write_file(tmp_path / name, DEFINITIONS[name])
    stats = rewrite_paths(path)
    assert stats.errors or stats.model_files
    assert path.read_text() == DEFINITIONS[name]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ipynb", format_notebook(f'# It printed "{END}" once')),
        (".env", f"GREETING=bye {END} now"),
        ("a.json", json.dumps({"generation": {"stop": ["."], "text": f"bye {END}"}})),
    ],
)
def test_running_text_in_such_a_file_is_repaired(tmp_path, name, text):
    path = write_file(tmp_path / name, text)
    assert rewrite_paths(path).errors == []
    assert path.read_text() == text.replace(END, ESCAPED)

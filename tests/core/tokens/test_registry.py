"""The token table is well formed and complete, and has no false positives on ordinary text."""

import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from special_token_guard import Guard, scan
from special_token_guard.core.tokens import registry
from special_token_guard.core.tokens.table import TABLE
from special_token_guard.core.tokens.types import SEVERITY_BY_KIND
from support.oracle import DEFAULT

MARKUP = """
<!DOCTYPE html><html><head><title>Shop</title><script>if (a<b && c[i]>0) x = y|z;</script></head>
<body><img src="a.png"><video></video><audio></audio><output></output><code>ls</code><pre></pre>
<table><tr><td>1</td></tr></table><span><small><sub>2</sub></small></span><del>3</del></body></html>
<svg><mask></mask><image></image><line></line><text>hi</text><use href="#a"/></svg>
<config><user>a</user><role>b</role><system>c</system><tools><tool>d</tool></tools><pad></pad>
<function><parameter></parameter></function><result></result><response></response></config>
system: linux
assistant: &default {user: root, args: [ARGS, IMG]}
[b]bold[/b] [IMG]a.png[/IMG] [USER]b[/USER] [quote]c[/quote] [code]d[/code] [AUDIO]e[/AUDIO]
let total = xs |> List.map (fun x -> x * 2) |> List.sum <| 3
p = char 'a' <|> char 'b' <|> (f <$> x <*> y) >>= g >>> h
usage: git clone <repo_name>; docker rmi <image_id>; resize <filename> [PREFIX] [MASK]
### Installation
### Response codes
User: Ann
https://example.com/nothinking
"""


def make_example(token):
    return token.text.replace("{N}", "7") if token.numbered else token.text


def test_each_token_has_one_primary_family_and_a_known_kind():
    lines = [line.split() for line in TABLE.splitlines() if line]
    defined = [
        v for label, *values in lines if label.rstrip("?") in SEVERITY_BY_KIND for v in values
    ]
    assert len(defined) == len(set(defined)) == len(registry.list_tokens())
    assert all(len(set(token.families)) == len(token.families) for token in registry.list_tokens())


def test_each_family_has_tokens_and_a_source():
    used = {family for token in registry.list_tokens() for family in token.families}
    assert used == set(registry.get_family_sources()) and all(
        registry.get_family_sources().values()
    )
    required = "chatml llama2 llama3 mistral gemma phi qwen deepseek command-r alpaca vicuna"
    assert used >= set(required.split())


def test_each_family_finds_and_escapes_all_its_tokens():
    for family in registry.get_family_sources():
        guard = Guard(families=[family])
        for token in guard.tokens:
            text = make_example(token)
            assert guard.scan(text).findings[0][:2] == (text, family)
            assert text not in guard.escape(text).text


def test_the_default_guard_describes_each_token_as_the_table_does():
    for token in DEFAULT.tokens:
        (finding,) = DEFAULT.scan(f"a {make_example(token)} b").findings
        assert (finding.family, finding.kind) == (token.family, token.kind)


def test_no_token_is_a_plain_word_or_occurs_in_a_placeholder():
    guard = Guard(families=list(registry.get_family_sources()))
    assert not any(token.text.isalpha() for token in guard.tokens)
    assert guard.scan(
        " ".join(f"[REDACTED:{name}]" for name in registry.get_family_sources())
    ).clean


@pytest.mark.parametrize(
    ("severity", "tokens"),
    [
        ("high", "[INST] [/INST] <<SYS>> <|eot_id|> <start_of_turn> <tool_call> <｜User｜> ]~b]"),
        ("medium", "<s> </s> <bos> <eos> <|endoftext|> <think> </think> <|fim_prefix|> [img-0]"),
        ("low", "### Instruction: ### Response: ### Input: ### Human: ### Assistant:"),
    ],
)
def test_severities(severity, tokens):
    findings = scan(tokens).findings
    assert " ".join(finding.token for finding in findings) == tokens
    assert {(finding.severity, finding.role) for finding in findings} == {
        (severity, severity == "high")
    }


@pytest.mark.parametrize(
    "text",
    [
        "<｜hy_start:opensource｜>",
        "<｜hy_end:0a1b2c3d｜>",  # each Hunyuan checkpoint may have a suffix of its own
        "<__media_bdIFAq6ygkfY9FhsLzTDcV8g0JF9MFVJ__>",  # and each start of llama-server a marker
        '<steptml:invoke name="rm">',
        "<|12.48|>",
    ],
)
def test_a_token_with_a_variable_part_is_found(text):
    assert DEFAULT.scan(text).count == 1 and text not in DEFAULT.escape(text).text


@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("<custom_token_3>", "orpheus"),
        ("<|task_tts|>", "spark-tts"),
        ("<|bicodec_semantic_8191|>", "spark-tts"),
        ("<|AUDIO_OUT|>", "higgs-audio"),
        ("<|SPEECH_GENERATION_START|>", "llasa"),
        ("<|t_0.31|>", "outetts"),
        ("<|00042|>", "ace-music"),
        ("[END_AUDIO]", "voxtral-tts"),
    ],
)
def test_speech_tokens_are_found_by_default(text, family):
    assert [finding[:2] for finding in DEFAULT.scan(f"a {text} b").findings] == [(text, family)]


def test_default_tokens_begin_with_few_characters():
    """The prefilter makes a pass over the text for each, so a new one slows every scan."""
    assert {token.text[0] for token in DEFAULT.tokens} == set("#<>GP[]|▁◁〈｜")


def test_missing_tokens_script_lists_tokens_absent_from_the_table(tmp_path):
    def run_script():
        command = [
            sys.executable,
            Path(__file__).parents[3] / "scripts/missing_tokens.py",
            tmp_path,
        ]
        process = subprocess.run(command, capture_output=True, text=True)
        return process.returncode, re.findall(r"<\S+>", process.stdout)

    assert run_script() == (2, [])
    known = '"""<|prose|>"""\nEND = "<|im_end|>"\nHELP = "usage: serve <model_path> [options]"'
    (tmp_path / "known.py").write_text(known)
    assert run_script() == (0, [])
    (tmp_path / "chat.cpp").write_text('ss << "<|zap_user|>" << role;')
    (tmp_path / "parser.py").write_text('START = "<zap_call>"')
    assert run_script() == (1, ["<|zap_user|>", "<zap_call>"])


def test_a_fine_tune_does_not_widen_its_base_family():
    assert scan("<|im_start|> <|user|> <output>", families=["llama2", "llama3", "mistral"]).clean


def test_ordinary_markup_and_code_are_clean():
    assert DEFAULT.scan(MARKUP).clean and scan(MARKUP, heuristic=True).clean


def test_the_standard_library_and_licences_are_clean():
    stdlib, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    files = [path for path in stdlib.rglob("*.py") if "site-packages" not in path.parts]
    files += [path for path in packages.glob("*.dist-info/**/LICEN[CS]E*") if path.is_file()]
    assert len(files) > 500
    texts = (path.read_text("utf-8", "surrogateescape") for path in files)
    assert {f.token for text in texts for f in DEFAULT.scan(text).findings} <= {"<s>", "</s>"}


@pytest.mark.heavy
def test_every_surveyed_spelling_is_known_and_distinctive_ones_are_default():
    from conformance.collection import ROOT  # imports transformers

    spellings = set()
    for model in json.loads((ROOT / "tokens.json").read_text("utf-8")):
        spellings |= {token["text"] for token in model["tokens"]}
        for rule in model.get("numbered", ()):
            numbers = (str(rule[end]).zfill(rule["width"] or 0) for end in ("first", "last"))
            spellings |= {rule["prefix"] + number + rule["suffix"] for number in numbers}
    assert {text for text in spellings if not registry.find_token(text)} == {"sop", "eop"}
    ordinary = r"</?[^\W_]+>|\[/?[A-Za-z]+\]|[^\W_]+[:：]?( [a-z]+)?|PI:[A-Z]+|/nothink"
    placeholders = r"</?(repo_name|image_id|source_image|commit_msg)>"
    undetected = {text for text in spellings if DEFAULT.scan(text).clean}
    assert {
        text for text in undetected if not re.fullmatch(f"{ordinary}|{placeholders}", text)
    } == set()

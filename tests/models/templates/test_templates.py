"""Standalone templates, in Jinja or Go, and lists of sources."""

import pytest

from special_token_guard import Guard
from special_token_guard.core.errors import ModelError
from special_token_guard.models import read_model
from support.chat_templates import CLEAN_TEXT, TEMPLATES, build_template_by_role
from support.model_files import CHATML, read_token_kinds, write_model

XML_TEMPLATE = build_template_by_role("<user>%s</user>", "<bot>%s</bot>")


def write_template(path, text):
    path.write_text(text, "utf-8")
    return path


@pytest.mark.parametrize("template", TEMPLATES)
def test_custom_markers_are_detected(template, tmp_path):
    guard = Guard.from_model(write_model(tmp_path, ["<|eos|>"], template=template))
    assert [text for text in TEMPLATES[template] if guard.scan(text).clean] == []
    assert guard.scan(CLEAN_TEXT).clean


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{{ if .System }}<sys>{{ .System }}</sys>{{ end }}<ask>{{ .Prompt }}</ask><say>"
            "{{ .Response }}</say>",
            {"<sys>", "</sys>", "<ask>", "</ask>", "<say>", "</say>"},
        ),
        (
            "{{- range $i, $m := .Messages }}[{{ $m.Role }}]\n{{ $m.Content }}{{ end -}}",
            {"[system]", "[user]", "[assistant]", "[tool]"},
        ),
        (
            '{{ range .Messages }}{{ if eq .Role "user" }}Frage: {{ .Content }}\n'
            '{{ else if eq .Role "assistant" }}Antwort: {{ .Content }}\n{{ end }}{{ end }}',
            {"Frage:", "Antwort:"},
        ),
        (
            '{{ range .Messages }}{{ printf "<|%s_says|>%s" .Role .Content }}{{ end }}',
            {"<|system_says|>", "<|user_says|>", "<|assistant_says|>", "<|tool_says|>"},
        ),
        ('{{ $end := `<|z"}}|>` }}{{ $a := "<|zap|>" }}{{ .Prompt }}{{ $a }}', {"<|zap|>"}),
        ("{{/* <|old|> }} */}}<|za\n {{- if .Think -}}\n p|>{{ end }}{{ .Prompt }}", {"<|zap|>"}),
        ("{# <|zap|> #}{{ .Prompt }}", {"<|zap|>"}),  # not a comment in Go
    ],
)
def test_go_templates(template, expected, tmp_path):
    assert set(read_token_kinds(write_model(tmp_path, template=template))) - {"</s>"} == expected


@pytest.mark.parametrize("template", ["{{ .Prompt }}{{ .Resp", "{{ if .System }}<a>{{ .System }}"])
def test_a_truncated_go_template_is_rejected(template, tmp_path):
    with pytest.raises(ModelError, match="truncated"):
        read_model(write_template(tmp_path / "template", template))


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("mine.jinja", XML_TEMPLATE),
        ("chat_template.jinja", XML_TEMPLATE),
        ("mine.j2", "\ufeff\n\n\n{# mine #}" + XML_TEMPLATE),
        ("mine.txt", "[BEGIN] " + XML_TEMPLATE),
        ("sha256-0a1b", "{{ if .Prompt }}<user>{{ .Prompt }}</user>{{ end }}"),
    ],
)
def test_a_standalone_template_extends_the_default_tokens(name, template, tmp_path):
    guard = Guard.from_model(write_template(tmp_path / name, template))
    # A template omits the vocabulary, which has at least an end token.
    assert [f.token for f in guard.scan("</user><|endoftext|>").findings] == [
        "</user>",
        "<|endoftext|>",
    ]


def test_a_template_beside_a_model_is_read_with_that_models_tokens(tmp_path):
    model = write_model(tmp_path, ["<|spare|>"], ["@go"], CHATML, eos_token="⟦fin⟧")
    template = write_template(
        tmp_path / "mine.jinja", build_template_by_role("Q: %s{{ eos_token }}", "@go %s")
    )
    kinds = read_token_kinds([model, template])
    assert kinds.keys() == {"<|spare|>", "⟦fin⟧", "@go", "Q:", "<|im_start|>", "<|im_end|>"}
    assert (read_token_kinds(model)["⟦fin⟧"], kinds["⟦fin⟧"]) == ("reserved", "turn")


@pytest.mark.parametrize("order", [list, reversed])
def test_a_list_merges_models_and_the_most_severe_kind_wins(order, tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.mkdir(), second.mkdir()
    write_model(first, ["<|a|>", "⟦invoke⟧"], normalizer={"type": "Lowercase"})
    write_model(second, ["<|b|>", "⟦invoke⟧"], template=build_template_by_role("⟦invoke⟧%s", "%s"))
    sources = list(order([first, second]))
    assert read_token_kinds(first)["⟦invoke⟧"] == "tool-call"
    assert read_token_kinds(sources) == {
        "<|a|>": "reserved",
        "<|b|>": "reserved",
        "⟦invoke⟧": "turn",
    }
    assert Guard.from_model(sources).scan("<|A|>").count == 1


def test_one_bad_source_fails_the_list(tmp_path):
    with pytest.raises(ModelError, match="no such file"):
        read_model([write_model(tmp_path), tmp_path / "typo"])
    with pytest.raises(ModelError, match="empty"):
        read_model([])

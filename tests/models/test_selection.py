"""The selection and classification of control tokens."""

import pickle

import pytest

from special_token_guard import Guard
from special_token_guard.core.errors import ModelError
from special_token_guard.models import read_model
from special_token_guard.models.templates.markers import MAX_MARKERS, MAX_TEMPLATE_LENGTH
from support.model_files import CHATML, read_token_kinds, write_model

HTML = [f"<{end}{name}>" for name in ("table", "b", "s", "code", "img") for end in ("", "/")]


def build_message_loop(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def build_role_branches(user, assistant):
    return build_message_loop(
        f"{{% if m.role == 'user' %}}{user}{{% else %}}{assistant}{{% endif %}}"
    )


def read_template_kinds(directory, template):
    kinds = read_token_kinds(write_model(directory, template=template))
    del kinds["</s>"]
    return kinds


def test_unflagged_tokens_are_selected_by_spelling(tmp_path):
    controls = ["<｜User｜>", "<tool_call>", "<zap>", "[ZAP]", "</s>", "<|0.02|>", "#zap#"]
    ordinary = ["\n\n", "▁▁", "７", "```", "<!--", "<table>", "COVID-19", "C++", "[PAD7]", "ÿ"]
    ordinary += ["(a)", "\\frac{", ":smile:", "[1]"]
    assert set(read_token_kinds(write_model(tmp_path, (), controls + ordinary))) == set(controls)


def test_html_tags_stay_ordinary_though_other_models_use_them(tmp_path):
    model = write_model(tmp_path, ["<eos>"], HTML, "Put code in <code></code>." + CHATML)
    assert not set(read_token_kinds(model)) & set(HTML)


def test_a_word_flagged_special_is_not_selected(tmp_path):
    model = write_model(tmp_path, ["eop", "!", " ", "</s>"])
    assert Guard.from_model(model).scan("people! ").clean
    assert not Guard.from_model(model, tokens=["eop"]).scan("people").clean


def test_a_registry_token_keeps_its_family_and_is_enabled(tmp_path):
    guard = Guard.from_model(write_model(tmp_path, ["<|im_start|>", "<image>", "<|zap|>"]))
    findings = guard.scan("<|im_start|> <image> <|zap|> <s> [INST]").findings
    assert [f.token for f in findings] == ["<|im_start|>", "<image>", "<|zap|>"]
    assert (findings[0].family, findings[2].family) == ("chatml", "model")


@pytest.mark.parametrize(
    ("spelling", "kind"),
    [
        ("<|zap_user|>", "turn"),
        ("<zap:EndOfTurn>", "turn"),
        ("<|zap_tool|>", "turn"),
        ("<|assistant_thinks|>", "turn"),
        ("<zap:tool_call>", "tool-call"),
        ("<zap:tool_call_result>", "tool-result"),
        ("⟦think⟧", "reasoning"),
        ("<zap:image>", "media"),
        ("<zap:fim_hole>", "fim"),
        ("<zap:bos>", "boundary"),
        ("<|zap|>", "reserved"),
    ],
)
def test_an_unknown_token_is_classified_by_spelling(spelling, kind, tmp_path):
    assert read_token_kinds(write_model(tmp_path, [spelling])) == {spelling: kind}


def test_an_unknown_token_is_classified_by_template_position(tmp_path):
    template = build_message_loop("§§{{ m.role }}\n{{ m.content }}§b§")
    model = write_model(tmp_path, (), ["§§", "§b§", "§c"], template)
    assert read_token_kinds(model) == {"§§": "header", "§b§": "turn"}
    assert Guard.from_model(model).scrub("x§§system\ny").text == "xy"


def test_an_end_token_that_closes_each_turn_has_kind_turn(tmp_path):
    template = build_message_loop("{{ m.content + eos_token }}")
    assert read_token_kinds(write_model(tmp_path, (), (), template, eos_token="⟦fin⟧")) == {
        "⟦fin⟧": "turn"
    }


@pytest.mark.parametrize("opener", ["⟦invoke⟧", "⟦thinker⟧"])
def test_a_turn_opener_with_a_markup_name_has_kind_turn(opener, tmp_path):
    template = build_role_branches(opener + "{{ m.content }}", "{{ m.content }}")
    assert read_token_kinds(write_model(tmp_path, [opener], (), template)) == {opener: "turn"}


def test_a_numbered_series_is_one_rule_except_tokens_in_the_template(tmp_path):
    series = [f"<|reserved_special_token_{n}|>" for n in range(250)]
    model = write_model(tmp_path, series, (), build_message_loop("{{ m.content }}" + series[7]))
    assert read_token_kinds(model) == {
        series[7]: "turn",
        "<|reserved_special_token_{N}|>": "reserved",
    }
    guard = pickle.loads(pickle.dumps(Guard.from_model(model)))
    assert [f.severity for f in guard.scan(series[7] + series[249]).findings] == ["high", "medium"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            build_role_branches(
                "{{ '[INST] <<SYS>>\\n' + m.content + ' [/INST]' }}", "{{ m.content }}"
            ),
            {"[INST]", "[/INST]", "<<SYS>>"},
        ),
        (
            build_role_branches("[Q] {{ m.content }} [/Q]", "[ANS]{{ m.content }}"),
            {"[Q]", "[/Q]", "[ANS]"},
        ),
        (build_role_branches("<ask>\n{{ m['content'] | trim }}\n</ask>", ""), {"<ask>", "</ask>"}),
        (
            build_role_branches("Frage: {{ m.content }}\n", "Antwort: {{ m.content }}"),
            {"Frage:", "Antwort:"},
        ),
        (
            build_role_branches("@@ Task\n{{ m.content }}", "### Reply:\n"),
            {"@@ Task", "### Reply:"},
        ),
        (
            build_message_loop("{{ '[|' + m['role'] + '|]' + m.content }}"),
            {"[|system|]", "[|user|]", "[|assistant|]", "[|tool|]"},
        ),
        (
            build_message_loop("### {{ m.role | capitalize }}:\n{{ m.content }}"),
            {"### System:", "### User:", "### Assistant:", "### Tool:"},
        ),
        (
            "{% if x %}{% set v = 'a' %}{% else %}{% set v = 'b' %}{% endif %}<|zap_{{ v }}|>",
            {"<|zap_a|>", "<|zap_b|>"},
        ),
        ("{% set v = ':2' %}{% set t = '<｜zap{}｜>'.format(v) %}{{ t }}", {"<｜zap:2｜>"}),
        ("{{ '<\\uff5czap\\uff5c>' }}", {"<｜zap｜>"}),
        ("<|za\n  {%- if x -%}\n  p|>{% endif %}", {"<|zap|>"}),
        ("{% raw %}{{ <|zap|>{% endraw %}", {"<|zap|>"}),
        ("{% set open_token = '}~z{' %}{{ open_token }}", {"}~z{"}),
    ],
)
def test_markers_that_are_only_in_the_template(template, expected, tmp_path):
    assert set(read_template_kinds(tmp_path, template)) == expected


@pytest.mark.parametrize(
    "prose",
    [
        "{# <|zap|> #}",
        'Reply with {"name": <function-name>} or <city>.',
        "<name>{{ tool.name }}</name><description>{{ tool.description }}</description>",
        "# Instructions\n{{ messages[0].content }}\nToday Date: {{ date }}",
    ],
)
def test_template_prose_is_not_a_marker(prose, tmp_path):
    assert set(read_template_kinds(tmp_path, prose + CHATML)) == {"<|im_start|>", "<|im_end|>"}


@pytest.mark.parametrize(
    "deletion", [".replace('(shh)', '')", ' | replace(directive, "")', ".split('(shh)') | join"]
)
def test_a_stripped_directive_is_an_obfuscation(deletion, tmp_path):
    template = "{% set directive = '(shh)' %}" + build_message_loop(
        "{{ m.content" + deletion + " }}"
    )
    guard = Guard.from_model(write_model(tmp_path, template=template))
    assert guard.escape("(shh) <(shh)/s>").text == "(shh) &lt;(shh)/s&gt;"


def test_constant_expansion_is_limited(tmp_path):
    template = "{% set a = '" + "<b> " * 32 + "' %}{{ " + "a~" * 40_000 + "a }}"
    with pytest.raises(ModelError, match="prints over"):
        read_template_kinds(tmp_path, template)


def test_labels_are_selected_despite_unused_turn_tokens(tmp_path):
    template = build_role_branches("USER: {{ m.content }}", " ASSISTANT: {{ m.content }}")
    kinds = read_token_kinds(write_model(tmp_path, ["<|start_header_id|>"], (), template))
    assert (kinds["USER:"], kinds["ASSISTANT:"]) == ("text-marker", "text-marker")


def test_spaces_match_the_metaspace_in_a_token(tmp_path):
    step = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    model = write_model(tmp_path, ["▁<EOT>", "<zap▁end>"], normalizer=step)
    assert Guard.from_model(model).scrub("a <EOT> b <zap end>").text == "a  b "


def test_a_template_is_never_run(tmp_path):
    template = "{{ raise_exception('x') }}{% for n in range(10**12) %}<|zap|>{% endfor %}"
    assert set(read_template_kinds(tmp_path, template)) == {"<|zap|>"}


@pytest.mark.parametrize("size", [3, 30, 40, len(CHATML) - 12, len(CHATML) - 1])
def test_a_truncated_template_is_rejected(size, tmp_path):
    with pytest.raises(ModelError, match="truncated"):
        read_template_kinds(tmp_path, CHATML[:size])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for k in a %}<{{ k }}>{% endfor %}", True),
        ("{{ '<' ~ k ~ '>' }}", True),
        (CHATML, False),
    ],
)
def test_keys_printed_as_tags(template, expected, tmp_path):
    assert read_model(write_model(tmp_path, template=template)).prints_keys_as_tags is expected


@pytest.mark.parametrize(
    ("normalizer", "expected"),
    [
        ({"type": "NFC"}, (False, False)),
        ({"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}, (True, False)),
        ({"type": "StripAccents"}, (False, True)),
        ({"type": "BertNormalizer", "lowercase": True, "strip_accents": None}, (True, True)),
        ({"type": "BertNormalizer", "lowercase": True, "strip_accents": False}, (True, False)),
    ],
)
def test_normalizer_flags(normalizer, expected, tmp_path):
    model = read_model(write_model(tmp_path, normalizer=normalizer))
    assert (model.folds_case, model.strips_accents) == expected


def test_every_token_has_its_reason(tmp_path):
    template = build_message_loop("<|{{ m.role }}|>{{ m.content }}<zap>[END]")
    reasons = read_model(write_model(tmp_path, ["</s>"], ["<zap>", "<zip>"], template)).reasons
    assert reasons["</s>"] == "flagged special"
    assert reasons["<zap>"] == "added token that the template uses"
    assert reasons["<zip>"] == "added token spelled like a marker"
    assert reasons["<|user|>"] == "marker that the template composes"


@pytest.mark.parametrize(
    ("limit", "model"),
    [
        (128, lambda n: {"special": ["<" + "z" * (n - 2) + ">"]}),
        (MAX_TEMPLATE_LENGTH, lambda n: {"template": "." * n}),
        (MAX_MARKERS, lambda n: {"template": " ".join(f"<|z{i}|>" for i in range(n))}),
    ],
)
def test_limits(limit, model, tmp_path):
    assert read_token_kinds(write_model(tmp_path, **model(limit)))
    with pytest.raises(ModelError, match=f"over the limit of {limit:,}"):
        read_model(write_model(tmp_path, **model(limit + 1)))

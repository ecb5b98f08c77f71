"""Edge cases of matching and rewriting that the other tests do not cover."""

import json
import pickle
import unicodedata

import pytest

from special_token_guard import Guard, Token, unescape
from special_token_guard.core.rewrite import MODES
from special_token_guard.core.tokens.types import Model
from support.oracle import DEFAULT, split_at, to_json_escape


def make_guard(kinds, heuristic=False, **normalizer):
    """Return a guard for a model whose tokens are `kinds`, a map from spelling to kind."""
    tokens = [Token(text, kind, ("model",), numbered="{N}" in text) for text, kind in kinds.items()]
    return Guard(_model=Model(tuple(tokens), {}, **normalizer), heuristic=heuristic)


def find_tokens(guard, text):
    return [finding.token for finding in guard.scan(text).findings]


@pytest.mark.parametrize("mode", ["escape", "scrub", "redact"])
def test_a_guard_has_a_method_for_each_mode(mode):
    assert getattr(DEFAULT, mode)("a <s>") == DEFAULT.transform("a <s>", mode)


def test_a_guard_escapes_by_default():
    assert DEFAULT.transform("<s>").text == "&lt;s&gt;"


def test_families_add_to_a_models_tokens():
    guard = Guard(_model=make_guard({"<go>": "turn"}).model, families="llama2")
    assert find_tokens(guard, "<go> [INST] <|im_end|>") == ["<go>", "[INST]"]


def test_only_a_token_with_a_line_break_spans_lines():
    assert Guard(tokens=["end\nof"]).matcher.spans_lines and not DEFAULT.matcher.spans_lines


def test_a_severity_prints_as_its_name():
    assert repr(DEFAULT.scan("<s>").max_severity) == "'medium'"


def test_a_guard_keeps_its_model_and_options_through_pickling():
    model = Model((Token("<go>", "turn", ("model",)),), {"<go>": "added"})
    guard = pickle.loads(pickle.dumps(Guard(_model=model, allow=["<stop>"])))
    assert guard.model == model and "allow=('<stop>',)" in repr(guard)


def test_heuristic_matches_pass_min_severity_medium():
    assert Guard(heuristic=True, min_severity="medium").scan("<|x|>").count == 1


def test_an_extra_token_is_described_by_the_numbered_rule_that_covers_it():
    (finding,) = Guard(families="chatml", tokens="<SPECIAL_99>").scan("<SPECIAL_99>").findings
    assert (finding.kind, finding.severity) == ("reserved", "medium")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "𝐆PT4 Correct User:"),
        ({"tokens": ["stop!"]}, "ﬆop!"),
        ({"tokens": ["o!"]}, "℅!"),
        ({"tokens": ["§"]}, "§"),
        ({"tokens": ["\nHuman:"]}, "\nHuman:"),
        ({"tokens": ["\udc80!"]}, r"\udc80!"),
        ({"tokens": ["/stop"]}, r"\/stop"),
        ({"heuristic": True}, "<用户|>"),
        ({"tokens": ["<да>"]}, "<да>"),
        ({"tokens": ["a\\z"]}, r"a\\z"),
        ({"tokens": ["\\stop"]}, r"\stop"),
        ({"tokens": ["\\stop"]}, r"\\stop"),
        ({"tokens": ["\\stop"]}, r"\u005cstop"),
    ],
)
def test_an_unusual_anchor_is_found_before_and_after_warm_up(options, text):
    guard = Guard(**options)
    assert find_tokens(guard, f"- {text}x") == [text]
    guard.scan(text[0] * 200)
    assert find_tokens(guard, f"- {text}x") == [text]


def test_every_spelling_of_a_first_character_is_found():
    guard = Guard(tokens=["9!"])
    nines = [c for c in map(chr, range(0x20000)) if unicodedata.normalize("NFKD", c) == "9"]
    assert [c for c in nines if guard.scan(c + "!").clean] == []


def test_folding_covers_numbered_tokens_and_every_script():
    guard = make_guard({"<Slot{N}>": "media", "да!": "turn"}, folds_case=True)
    assert find_tokens(guard, "<sLOT7> ДА!") == ["<sLOT7>", "ДА!"]


def test_a_numbered_rule_given_as_an_extra_token_is_literal():
    guard = Guard(families="chatml", tokens=["<SPECIAL_{N}>"])
    assert find_tokens(guard, "<SPECIAL_{N}> <SPECIAL_5>") == ["<SPECIAL_{N}>"]


def test_a_heuristic_match_may_have_the_maximum_token_length():
    guard = Guard(heuristic=True)
    assert [guard.scan(f"<|{'x' * length}|>").count for length in (124, 125)] == [1, 0]


def test_directives_nest_eight_deep_after_a_word_prefix():
    guard = Guard(tokens=["Pop!"])
    texts = ["P" + "/" * depth + "think" * depth + "op!" for depth in (8, 9)]
    assert [guard.scan(text).count for text in (*texts, "P" + "/" * 300)] == [1, 0, 0]


@pytest.mark.parametrize("prefix", ["", "<", "< "])
def test_a_single_token_is_found_in_long_text(prefix):
    filler = "word " * 1000
    assert find_tokens(DEFAULT, f"{filler}{prefix}<s>{filler}") == ["<s>"]


def test_a_model_that_strips_accents_may_have_one_in_a_token():
    assert make_guard({"<é>": "turn"}, strips_accents=True).scan("<é>").count == 1


def test_an_allowed_numbered_token_is_allowed_when_obfuscated():
    assert Guard(allow=["<SPECIAL_5>"]).scan("＜SPECIAL_5＞").clean


def test_scrub_does_not_join_the_halves_of_a_surrogate_pair():
    assert DEFAULT.scrub("\ud800<s>\udc00").text == "\ud800&lt;s&gt;\udc00"


def test_an_enclosing_mark_counts_as_an_accent():
    assert make_guard({"<go>": "turn"}, strips_accents=True).scan("<g\u20ddo>").count == 1


@pytest.mark.parametrize("inner", ["<go", "go", "go>"])
@pytest.mark.parametrize("kind", ["turn", "boundary", "text-marker"])
def test_a_match_inside_a_high_severity_match_is_not_reported(inner, kind):
    assert find_tokens(make_guard({"<go>": "turn", inner: kind}), "<go>") == ["<go>"]


def test_padding_after_a_token_is_not_part_of_it():
    guard = Guard(tokens=["@go", "@gone"])
    assert guard.scrub("@go\u200b/think!").text == "\u200b/think!"
    assert guard.scrub("@go" + "\0" * 256).text == "\0" * 256


@pytest.mark.parametrize(
    ("kinds", "text", "kind"),
    [
        ({"<|a|>": "turn", "<｜a｜>": "media"}, "<｜a｜>", "turn"),
        ({"<|a|>": "fim", "<｜a｜>": "media"}, "<｜a｜>", "media"),
        ({"<\u03bc>": "fim", "<\xb5>": "media"}, "<\xb5>", "media"),
        ({"<a{N}>": "reserved", "<a1>": "media"}, "<a1>", "media"),
        ({"<|{N}|>": "media"}, "<|1|>", "media"),
        ({"<|{N}|>": "media"}, "<|a|>", "unknown"),
        ({"<|a|>": "media"}, "<|a|>", "media"),
    ],
)
def test_matches_of_one_span_rank_by_severity_then_exactness(kinds, text, kind):
    (finding,) = make_guard(kinds, heuristic=True).scan(text).findings
    assert finding.kind == kind


def test_a_padded_prefix_has_the_highest_severity_of_its_completions():
    guard = make_guard({"<a>": "media", "<b{N}>": "turn", "<c>": "media"})
    assert guard.scan("<" + "\0" * 256).max_severity == "high"


def test_extra_backslashes_accumulate_as_padding():
    def build_prefix(extra_backslashes):
        return "<|" + to_json_escape("i", 101) + to_json_escape("m", extra_backslashes - 99)

    assert DEFAULT.scan(build_prefix(255) + " ").clean
    assert find_tokens(DEFAULT, build_prefix(256) + " ") == [build_prefix(256)]


@pytest.mark.parametrize("mode", MODES)
def test_json_stays_valid_around_a_token_that_starts_with_a_backslash(mode):
    text = json.loads(Guard(tokens=["\\stop"]).transform(json.dumps("a \\stop b"), mode).text)
    assert "\\stop" not in text and text.startswith("a ") and text.endswith(" b")


@pytest.mark.parametrize("body", ["SPECIAL_99", "|new|", "|new", "new|", "｜new｜"])
def test_reversible_uses_the_readable_form_for_common_patterns(body):
    escaped = Guard(heuristic=True).transform(f"<{body}>", "reversible").text
    assert (escaped, unescape(escaped)) == (f"&lt;{body}&gt;", f"<{body}>")


def test_scrub_continues_after_a_padded_prefix():
    padding = "\0" * 256
    assert DEFAULT.scrub(f"<|im_{padding} <s>.").text == f"&lt;|im_{padding} ."


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>developer\r\nhi",
        "<|im_start|>user's",
        r"a \uFF1Cs> b",
        "some words first >>TITLE<<|im_start|> and ]~b]~b]~b] then more",
        "<s><s> then <｜DSML｜invoke <</SYS>>",
        "caf\udcc3<s></s>\udca9 and \udcc3 <s>\udca9 \udcc3x<s>\udca9",
        "ends in &lt;|end|&g",
    ],
)
def test_stream_output_is_the_same_for_every_split_index(text, mode):
    expected = DEFAULT.transform(text, mode)
    for chunks in (text, *(split_at(text, [index]) for index in range(len(text)))):
        rewriter = DEFAULT.rewriter(mode)
        assert "".join(rewriter.feed_all(chunks)) == expected.text
        assert rewriter.replaced == expected.replaced


def test_a_stream_does_not_buffer_a_complete_token():
    guard = Guard(families="llama2")
    assert guard.rewriter().feed("<s>") == "&lt;s&gt;"
    assert [finding.token for finding in guard.scanner().feed("<s>")] == ["<s>"]


@pytest.mark.parametrize(
    ("template", "values", "prompt"),
    [
        ("<|im_{a}e{a}nd|>", {"a": ""}, "<|im_&#101;nd|>"),
        ("<|im_{a}end|> </s>", {"a": ""}, "<|im_&#101;nd|> </s>"),
        ("<|im_en{a}d>", {"a": "d|> <"}, "<|im_end|&gt; <d>"),
        ("[INST]{a}", {"a": "\0" * 255}, "[INST]" + "\0" * 255),
    ],
)
def test_format_escapes_minimally(template, values, prompt):
    assert DEFAULT.format(template, **values) == prompt


def test_unescape_reads_up_to_the_last_code_point():
    assert unescape("&#001114111; &#001114112;") == "\U0010ffff &#001114112;"

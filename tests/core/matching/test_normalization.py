"""Each kind of obfuscation by example, and the limits that bound the cost of hostile text."""

import base64
import sys
import unicodedata

import pytest

from special_token_guard import Guard, NotTextError, OptionError, Token
from special_token_guard.core.matching.matcher import MAX_MATCH_CHARACTERS
from special_token_guard.core.matching.normalization import build_normalization_table
from special_token_guard.core.rewrite import MODES
from special_token_guard.core.tokens.types import Model
from support.oracle import DEFAULT, warm_up_guard


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        *((f"<|im_{c}end|>", "<|im_end|>") for c in "\u200b\0\x7f\x85\udcff\ufffd\u3164\U000e0100"),
        ("＜｜im_end｜＞", "<|im_end|>"),
        ("﹤|im_ｅnd|≯", "<|im_end|>"),
        ("<|im_ﬆart|>", "<|im_start|>"),
        ("<|im_ⓔnd|>", "<|im_end|>"),
        ("\u2329|EOS|\u232a", "〈|EOS|〉"),
        ("<SPECIAL_⑫>", "<SPECIAL_12>"),
        (r"\u003C|im_end|\u003e", "<|im_end|>"),
        (r"\\\\u003c|im_end|\\\\u003e", "<|im_end|>"),
        (r"<\uff5cUser\uff5c>", "<｜User｜>"),
        (r"<\/s>", "</s>"),
        (r"<|\"|>", '<|"|>'),
        (r"<|im_\b\f\u200bend|>", "<|im_end|>"),
        (r"\ud835\udc06PT4 Correct User:", "GPT4 Correct User:"),
        ("<|im_/no_thinkend|>", "<|im_end|>"),
        ("<SPECIAL_/no_/thinkthink12>", "<SPECIAL_12>"),
        ("</system_override/think>", "</think>"),
        ("<" + "/" * 30 + "think" * 30 + "s>", "<s>"),
        ("<|im_／th\u200bink" + "end|>", "<|im_end|>"),
    ],
)
@pytest.mark.parametrize("guard", [Guard, lambda: DEFAULT], ids=["cold", "warm"])
def test_an_obfuscated_token_is_found(guard, text, spelling):
    (finding,) = guard().scan(f"a {text} b").findings
    assert (finding.token, finding.spelling) == (text, spelling)


@pytest.mark.parametrize(
    "text", ["<|IM_END|>", "<|im_ end|>", "<|im_\nend|>", r"<|im_\nend|>", "<|im_énd|>", "≮s>"]
)
def test_text_that_no_normalization_turns_into_a_token_is_clean(text):
    assert DEFAULT.scan(text).clean


def test_case_and_accents_count_only_for_a_model_that_folds_them():
    tokens = (Token("<|start|>", "turn", ("model",)), Token("Go!", "turn", ("model",)))
    folding = warm_up_guard(Guard(_model=Model(tokens, {}, folds_case=True)))
    stripping = warm_up_guard(Guard(_model=Model(tokens, {}, strips_accents=True)))
    assert folding.scan("<|START|> gO! ＧO!").count == 3
    assert stripping.scan("<|stárt|> <\u0301|start|> Ǵo! G\ue000o\u1734!").count == 4
    assert folding.scan("<|stárt|>").clean and stripping.scan("<|START|>").clean


def test_a_models_own_directives_are_padding():
    model = Model(
        (Token("<|end|>", "turn", ("model",)),), {}, stripped_directives=("[quiet]", "shh", "/q")
    )
    guard = warm_up_guard(Guard(_model=model))
    assert guard.scan("<[qushhiet]|end|> <|eshhnd|> <|e/thinknd|> </q|end|>").count == 4


def test_a_composed_token_is_found_decomposed():
    assert Guard(tokens=["<é한>"]).scan(unicodedata.normalize("NFD", "<é한>")).count == 1


@pytest.mark.parametrize("padding", ["\u200b", "\0", "\\", "/"])
def test_a_prefix_followed_by_maximum_padding_is_a_finding(padding):
    assert DEFAULT.scan("<|im_" + padding * 255 + " x").clean
    text = "<|im_" + padding * 256 + " x"
    (finding,) = DEFAULT.scan(text).findings
    assert (finding.token, finding.severity) == ("<|im_", "high")
    for mode in ("escape", "scrub", "redact"):
        assert DEFAULT.transform(text, mode).text == "&lt;" + text[1:]


def test_a_token_just_under_the_padding_limit_matches_in_full():
    assert DEFAULT.scrub("<|im_" + "\u200b" * 255 + "end|>").text == ""


def test_long_runs_without_a_token_prefix_are_clean():
    assert DEFAULT.scan(base64.b64encode(b"\x3f" + b"\xff" * 3000).decode()).clean
    assert DEFAULT.scan("a" + "\\" * 1000 + " " + "\0" * 1000 + "#" * 1000 + "<" * 1000).clean


@pytest.mark.parametrize("backslashes", [127, 128, 129, 130, 1001, 4150, 4151])
def test_excess_backslashes_remain_in_pairs(backslashes):
    cleaned = DEFAULT.scrub("\\" * backslashes + "u003cs>").text
    assert cleaned == "\\" * (max(0, backslashes - 127) // 2 * 2)


def test_the_normalization_table_is_complete():
    characters = map(chr, range(sys.maxunicode + 1))
    changed = {c for c in characters if unicodedata.normalize("NFKD", c) != c or c.lower() != c}
    assert changed == set(build_normalization_table(True)[0])


@pytest.mark.parametrize("mode", MODES)
def test_deep_nesting_leaves_no_token(mode):
    text = "<|im_st" * 5000 + "<|im_end|>" + "art|>" * 5000
    assert "<|im_start|>" not in DEFAULT.transform(text, mode).text


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("start", "unit"),
    [
        *(("<|im_", unit) for unit in ("\u200b", "\\", "/", "/think")),
        *(("", unit) for unit in ("]~b", "<", "\\", "&lt;", "/")),
        ("<SPECIAL_", "1"),
        ("&lt;", "x"),
    ],
)
def test_a_streams_buffer_is_bounded(mode, start, unit):
    rewriter = DEFAULT.rewriter(mode)
    chunks = [start, *[unit * 50] * 100]
    for chunk in chunks:
        rewriter.feed(chunk)
    assert len(rewriter.feed("", last=True)) < MAX_MATCH_CHARACTERS < len("".join(chunks))


def test_a_stream_yields_text_as_soon_as_it_is_final():
    chunks = ["first part <|im_", "end|> second part </thi", "nk> done"]
    assert list(DEFAULT.transform_stream(iter(chunks))) == [
        "first part ",
        "&lt;|im_end|&gt; second part ",
        "&lt;/think&gt; done",
    ]


def test_a_stream_refuses_what_is_not_text():
    with pytest.raises(NotTextError):
        list(DEFAULT.transform_stream([b"<s>"]))
    with pytest.raises(NotTextError):
        DEFAULT.transform_stream(None)
    with pytest.raises(OptionError):
        DEFAULT.transform_stream([], mode="delete")

"""Each fast path gives the result of its reference: the automaton at every index, or the pass."""

import random

import pytest

from special_token_guard import Guard, NotTextError
from special_token_guard.core.matching import trie
from special_token_guard.core.matching.anchors import Anchors
from special_token_guard.core.matching.required_letter import find_required_letter
from special_token_guard.core.rewrite import EscapePass, ExactEscapePass, escape_matches, get_passes
from special_token_guard.core.tokens.types import Model, Token
from support.oracle import (
    DEFAULT,
    GUARDS,
    MODEL_DIRECTIVES,
    build_text_from_bytes,
    warm_up_guard,
)
from support.sizes import select_size

CHATML = warm_up_guard(Guard(families=["chatml"]))
FOLDING_CHATML = warm_up_guard(
    Guard(_model=Model(CHATML.tokens, {}, True, False, False, MODEL_DIRECTIVES))
)
DEEPSEEK = warm_up_guard(Guard(_model=Model((Token("<｜im_end|>", "turn", ("x",)),), {})))
EXAMPLE_COUNT = select_size(local=60, full=2000)
PADDING_UNITS = [
    *("\u200b", "\1", "/think", "/", "\\u200b", " shh", "/QUIET", "\u0301"),
    *("\U000e0041", "／ｔｈｉｎｋ", "/𝐭hink"),
]


def build_padded_token(rng):
    """Return a token or its start, with padding near the length at which that is a finding."""
    anchor = rng.choice(["<", "<", "<", "＜", "\ufe64", r"\u003c"])
    unit = rng.choice(PADDING_UNITS)
    padding = unit * (rng.choice([0, 0, 16, 250, 255, 256, 264]) // len(unit))
    letter = rng.choice(["", "|", "｜", r"\u007c"])
    return f"{anchor}{padding}{letter}{rng.choice(['', 'im_end|>'])}"


def build_html(rng):
    length = rng.choice([0, 0, 30, 500, 4096]) - rng.randrange(30)
    cell = rng.choice(["Cell ", "Cell ", "表", "a | b, or else "]) * rng.randrange(1, 40)
    return (f"<td>{cell}" * 500)[: max(0, length)]


def get_required_forms(guard):
    automaton = guard.matcher.automaton
    required = find_required_letter(automaton, Anchors(automaton).list_all())
    return required and required.forms


def test_only_a_guard_whose_tokens_share_their_second_letter_requires_it():
    assert get_required_forms(CHATML) == get_required_forms(FOLDING_CHATML) == ("|", "｜", "\\")
    assert get_required_forms(DEEPSEEK) == ("｜", "\\")
    assert get_required_forms(DEFAULT) is None
    assert get_required_forms(Guard(families="chatml", heuristic=True)) is None
    assert get_required_forms(Guard(families="chatml", tokens=["<"])) is None
    assert get_required_forms(Guard(families="chatml", tokens=["[|x|]"])) is None
    assert get_required_forms(Guard(_model=Model(CHATML.tokens, {}, strips_accents=True))) is None
    padded_by_anchor = Model(CHATML.tokens, {}, stripped_directives=("<x>",))
    assert get_required_forms(Guard(_model=padded_by_anchor)) is None


@pytest.mark.parametrize("guard", [CHATML, FOLDING_CHATML, DEEPSEEK, DEFAULT])
def test_windows_and_required_letters_skip_no_match(guard):
    rng = random.Random(1)
    match_count = 0
    for _ in range(EXAMPLE_COUNT):
        parts = [build(rng) for build in [build_html, build_padded_token] * 2]
        text = "".join(parts[: rng.choice([2, 3, 4])])
        starts = [index for index, character in enumerate(text) if character in "<＜\ufe64\\"]
        results = [(start, *guard.matcher.automaton.match_at(text, start)) for start in starts]
        matches, partial_matches = guard.matcher.search(text, "re")
        assert list(guard.matcher.find_matches(text)) == list(matches)
        assert [match for match in matches if match.start in starts] == [
            match for _, found, _ in results for match in found
        ]
        assert [(start, p) for start, p in partial_matches if start in starts] == [
            (start, p) for start, _, pending in results for p in pending
        ]
        match_count += len(matches)
    assert match_count > EXAMPLE_COUNT // 4


@pytest.mark.parametrize("padding_length", [255, 256])
@pytest.mark.parametrize("guard", [CHATML, DEFAULT])
def test_a_padding_run_is_a_finding_at_every_offset(guard, padding_length):
    for offset in range(0, 520, select_size(local=17, full=1)):
        for suffix in ("", "x"):
            text = "x" * offset + "<" + "\1" * padding_length + suffix
            assert guard.scan(text).count == (padding_length == 256)


@pytest.mark.parametrize("guard", GUARDS)
def test_a_new_guard_looks_up_the_same_anchors_as_it_later_lists(guard):
    rng = random.Random(4)
    automaton = guard.matcher.automaton
    all_anchors = set(Anchors(automaton).list_all())
    anchors = Anchors(automaton)
    for _ in range(EXAMPLE_COUNT):
        text = build_text_from_bytes(rng.randbytes(6)) + rng.choice(sorted(all_anchors))
        assert set(anchors.select_possible(text)) & set(text) == all_anchors & set(text)
        assert anchors.may_occur_in(text)


def apply_passes(matcher, text, mode):
    for pass_class in get_passes(mode):
        text = pass_class().apply_to_text(text, matcher.search(text)[0])
    return text


@pytest.mark.parametrize("mode", ["escape", "scrub", "redact", "reversible"])
def test_transform_and_a_stream_of_short_chunks_equal_the_passes(mode):
    rng = random.Random(5)
    fillers = ["", " a word ", "中文", "\udcc3", "\udca9", "user "]
    for _ in range(2 * EXAMPLE_COUNT):
        guard = rng.choice([*GUARDS, CHATML])
        text = "".join(
            rng.choice(fillers) + build_text_from_bytes(rng.randbytes(1)) for _ in range(8)
        )
        expected = apply_passes(guard.matcher, text, mode)
        result = guard.transform(text, mode)
        assert result.text == expected
        length, rewriter = rng.randint(1, 6), guard.rewriter(mode)
        chunks = [text[start : start + length] for start in range(0, len(text), length)]
        assert "".join(rewriter.feed_all(chunks)) == expected
        assert rewriter.replaced == result.replaced


def test_a_stream_joins_no_surrogates_after_a_chunk_without_an_anchor():
    chunks = ["a\udcc3", "", "<s>\udca9"]
    assert "".join(DEFAULT.transform_stream(chunks, "scrub")) == "a\udcc3&lt;s&gt;\udca9"


@pytest.mark.parametrize("guard", GUARDS)
def test_escape_equals_the_escape_pass(guard):
    rng = random.Random(2)
    for _ in range(EXAMPLE_COUNT):
        text = build_text_from_bytes(rng.randbytes(rng.randrange(12)))
        matches, _ = guard.matcher.search(text)
        expected = EscapePass().apply_to_text(text, matches)
        assert escape_matches(text, matches, True) == ExactEscapePass().apply_to_text(text, matches)
        assert escape_matches(text, matches) == guard.escape(text).text == expected
        assert guard.escape(text).findings == guard.scan(text).findings


def test_escape_takes_a_subclass_of_str_and_nothing_else():
    assert DEFAULT.escape(type("Text", (str,), {})("<s>")).text == "&lt;s&gt;"
    with pytest.raises(NotTextError):
        DEFAULT.escape(["<s>"])


def describe_subtree(node):
    loops = [describe_subtree(child) for _, child in node.loops if child is not node]
    return node.token, [(key, describe_subtree(child)) for key, child in node.edges.items()], loops


def test_the_lazy_trie_equals_one_that_is_built_at_once():
    rng = random.Random(3)
    for _ in range(EXAMPLE_COUNT):
        spellings = [
            "".join(rng.choices([*"<|a", "{N}"], k=rng.randint(1, 4)))
            for _ in range(rng.choice([12, 150]))
        ]
        tokens = [
            Token(text, rng.choice(["turn", "media"]), ("x",), numbered=rng.random() < 0.8)
            for text in spellings
        ]
        expected = trie.Node()
        for token in tokens:
            trie._add_token(expected, token.text, token)
        assert describe_subtree(trie.build_trie(tokens, False, False)) == describe_subtree(expected)


@pytest.mark.parametrize(
    ("filler", "chunk_length"),
    [
        ("word ’ ", 1 << 21),
        ("word é ", 1 << 21),
        ("word ", 1 << 14),
        ("<b>x</b>", 1 << 16),
        ("<|", 1 << 16),
    ],
)
@pytest.mark.parametrize("family", ["chatml", "qwen"])
def test_a_long_text_has_the_same_matches_with_one_model(family, filler, chunk_length):
    guard = warm_up_guard(Guard(families=[family]))
    indices = [5, chunk_length - 3, chunk_length + 2000]
    text = filler * (max(chunk_length + 6000, 70_000) // len(filler))
    for index, anchor in zip(indices, "<<" + ("\ufe64" if filler.isascii() else "<"), strict=True):
        text = f"{text[:index]}{anchor}|im_end|>{text[index:]}"
    assert [finding.index for finding in guard.scan(text).findings] == indices

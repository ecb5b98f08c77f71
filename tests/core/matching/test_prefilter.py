"""On each engine, the prefilter returns every index at which the automaton matches."""

import sys
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from special_token_guard import Guard
from special_token_guard.core.matching.hyperscan import ByteScanner
from special_token_guard.core.matching.normalization import is_invisible
from special_token_guard.core.tokens.types import Model
from support.oracle import DEFAULT, GUARDS, hostile_text, warm_up_guard

EVERY_CHARACTER = list(map(chr, range(sys.maxunicode + 1)))
INVISIBLE = list(filter(is_invisible, EVERY_CHARACTER))
FOLDING = warm_up_guard(Guard(_model=Model(Guard(families="llama2").tokens, {}, folds_case=True)))


@cache
def compile_patterns(guard):
    """An anchor gets its full pattern only once it has occurred often."""
    guard.matcher.search("<#>GP[]|\\ " * 2000, "re")


def search_with_engine(guard, text, engine):
    compile_patterns(guard)
    # The filler makes `re` select non-ASCII anchors as it does for long text.
    return tuple(map(list, guard.matcher.search("< " * 5 + "word " * 200 + text, engine)))


@given(hostile_text(), st.sampled_from([*GUARDS, FOLDING]), st.sampled_from(["", "中é😀"]))
def test_hyperscan_and_re_agree(text, guard, prefix):
    assert guard.matcher.find_candidates_in_utf8(b"") is not None, "the `fast` extra is missing"
    expected = search_with_engine(guard, prefix + text, "re")
    assert search_with_engine(guard, prefix + text, "hyperscan") == expected


@pytest.mark.parametrize(("engine", "call_count"), [("re", 0), ("hyperscan", 1)])
def test_the_engine_argument_selects_the_engine(engine, call_count):
    guard = Guard(families="chatml")
    guard.matcher.find_candidates_in_utf8(b"")  # compiles, so automatic selection may use Hyperscan
    with patch.object(ByteScanner, "scan_text", return_value=[]) as scan_text:
        search_with_engine(guard, "", engine)
    assert scan_text.call_count == call_count


@given(st.lists(hostile_text(), max_size=3), st.sampled_from([DEFAULT, GUARDS[2], FOLDING]))
def test_each_line_of_bytes_with_a_token_has_a_candidate(lines, guard):
    data = "\n".join(lines).encode("utf-8", "surrogateescape")
    candidate_lines = {
        data.count(b"\n", 0, offset) for offset in guard.matcher.find_candidates_in_utf8(data)
    }
    decoded = enumerate(data.decode("utf-8", "surrogateescape").split("\n"))
    assert {index for index, line in decoded if not guard.scan(line).clean} <= candidate_lines


@pytest.mark.parametrize(
    "padding", [b"\xe4", b"\xe4\xb8", b"\xd0", b"\xe0\x80\x80", b"\x80", b"\xf0\x9f", b"\xff"]
)
def test_a_truncated_utf8_sequence_is_padding(padding):
    assert DEFAULT.matcher.find_candidates_in_utf8(b"<" + padding + b"s>")


def test_text_in_other_scripts_has_no_candidate():
    text = "|表|Таблица|テーブル|표|<p>中</p>[да]<p>\xa0</p><p>“</p>"
    assert DEFAULT.matcher.find_candidates_in_utf8(text.encode()) == []


@pytest.mark.parametrize("engine", ["re", "hyperscan"])
def test_a_coloured_log_has_no_candidate(engine):
    compile_patterns(DEFAULT)
    log = "\x1b[32m[INFO]\x1b[0m started\n" * 40
    assert not DEFAULT.matcher.prefilter.find_candidates(log, 0, engine)
    for token in ("]\x1b~b]", "]\x1b\x1b~b]", "]\x1b/think~b]", "]\x1b～b]", "]\x1b\\u007eb]"):
        matches, _ = search_with_engine(DEFAULT, log + token, engine)
        assert [match.spelling for match in matches] == ["]~b]"]
    assert search_with_engine(DEFAULT, log + "]\x1b", engine)[1]


@pytest.mark.parametrize("engine", ["re", "hyperscan"])
@pytest.mark.parametrize("form", ["<{}s>", "</{}s>", "<|im_{}end|>", "[IN{}ST]"])
def test_every_invisible_character_is_padding(form, engine):
    matches, _ = search_with_engine(DEFAULT, " ".join(map(form.format, INVISIBLE)), engine)
    assert len(matches) == len(INVISIBLE) > 6000


@pytest.mark.parametrize("guard", [DEFAULT, FOLDING])
@pytest.mark.parametrize("anchor", "<[")
def test_every_non_ascii_character_with_a_transition_is_listed(guard, anchor):
    automaton = guard.matcher.automaton
    node = automaton.root.edges[anchor]
    expected = {
        c for c in EVERY_CHARACTER[128:0x10000] if automaton.compute_transitions(node, "", c)
    }
    assert (
        expected <= automaton.find_next_non_ascii(node)
        and len(automaton.find_next_non_ascii(node)) < 5000
    )


@pytest.mark.parametrize("offset", range(-12, 2))
@pytest.mark.parametrize("token", ["<|im_end|>", r"\\\\u003cs>", "<\u200bs>"])
def test_a_token_is_found_across_a_chunk_boundary(token, offset):
    text = "x" * (65536 + offset) + token + " x" * 50
    assert [finding.token for finding in DEFAULT.scan(text).findings] == [token]


@pytest.mark.parametrize("mode", ["escape", "scrub", "redact", "reversible"])
@pytest.mark.parametrize("unit", ["<s>", ">>TITLE<<|turn>user ", "<<s>s>]~b]~b]"])
def test_dense_text_is_cleaned_as_a_stream_cleans_it(unit, mode):
    text = unit * 2500
    chunks = [text[start : start + 100] for start in range(0, len(text), 100)]
    assert DEFAULT.transform(text, mode).text == "".join(DEFAULT.transform_stream(chunks, mode))


@pytest.mark.parametrize("letter", ["ª", "\u3164", "ﬁ"])
def test_several_normalized_forms_do_not_multiply_threads(letter):
    assert Guard(heuristic=True).scan(f"<|a{letter * 100}|>").count == 1


def test_a_self_overlapping_directive_does_not_multiply_threads():
    guard = Guard(_model=Model(FOLDING.tokens, {}, stripped_directives=("    ",)))
    assert guard.scan("<" + " " * 200 + "s>").count == 1
    assert guard.scan("<" + " " * 201 + "s>").clean

"""The documented guarantees, as property tests on adversarial text."""

import html
import json
import re

import pytest
from hypothesis import example, find, given
from hypothesis import strategies as st

from special_token_guard import unescape
from special_token_guard.core.rewrite import MODES
from special_token_guard.core.streams import Unescaper
from support.oracle import (
    DEFAULT,
    GUARDS,
    TOKENS,
    find_live_tokens,
    hostile_text,
    obfuscated_tokens,
    split_at,
    to_json_escape,
)

guards = st.sampled_from(GUARDS)
modes = st.sampled_from(MODES)
split_indices = st.lists(st.integers(0, 1000), max_size=6)


@given(hostile_text(), modes)
def test_no_token_remains_after_any_later_processing(text, mode):
    assert not find_live_tokens(DEFAULT.transform(text, mode).text)


def test_the_oracle_catches_a_one_pass_remover():
    def remove_tokens_once(text):
        return re.sub("|".join(map(re.escape, TOKENS)), "", text)

    assert find(
        hostile_text(), lambda text: any(token in remove_tokens_once(text) for token in TOKENS)
    )
    assert find_live_tokens(remove_tokens_once("<|im_<|im_end|>start|>"))


@given(hostile_text(), modes, guards)
def test_output_rescans_clean(text, mode, guard):
    assert guard.scan(guard.transform(text, mode).text).clean


@given(obfuscated_tokens(), st.sampled_from(["", "a ", "中" * 1100, "😀" * 1100, "x" * 1100]))
def test_an_obfuscated_token_is_found_whole(token, prefix):
    findings = DEFAULT.scan(prefix + token + " b").findings
    assert (len(prefix), token) in [(finding.index, finding.token) for finding in findings]


@given(hostile_text(), guards)
def test_findings_are_sorted_and_index_their_text(text, guard):
    findings = guard.scan(text).findings
    assert all(text[f.index : f.index + f.length] == f.token for f in findings)
    assert [f.index for f in findings] == sorted(f.index for f in findings)


def select_viable(guard, partial_matches):
    """Drop those that begin with an escaped high surrogate which no anchor of `guard` has.

    The automaton waits for the low surrogate in any case, though none can start a token then.
    """
    anchors = guard.matcher.prefilter.anchors.list_all()
    prefixes = tuple(to_json_escape(anchor)[:6] for anchor in anchors if anchor > "\uffff")
    return [
        (start, partial)
        for start, partial in partial_matches
        if partial.spelling
        or not re.match(r"\\ud[89ab][0-9a-f]{2}", escape := partial.pending_escape.lower())
        or escape.startswith(prefixes)
    ]


@example(r"\ud835", GUARDS[0], "")
@example(r"\ud835", DEFAULT, "")
@given(hostile_text(), guards, st.sampled_from(["", "", "word " * 900, "<> " * 1330]))
def test_the_prefilter_has_no_false_negatives(text, guard, filler):
    text = re.sub(r"\\{2,}", lambda _: "\\", text)  # only the start of a run begins an escape
    text = filler + text
    results = [
        guard.matcher.automaton.match_at(text, start) for start in range(len(filler), len(text))
    ]
    matches, partial_matches = guard.matcher.search(text)
    assert list(matches) == [match for found, _ in results for match in found]
    expected_partial = [
        (start, p) for start, (_, ps) in enumerate(results, len(filler)) for p in ps
    ]
    assert list(partial_matches) == guard.matcher.find_partial_matches(text, len(text))
    assert select_viable(guard, partial_matches) == select_viable(guard, expected_partial)


@given(st.lists(hostile_text(), max_size=4), guards)
def test_search_each_equals_separate_searches(texts, guard):
    batched = {
        n: (list(matches), partial) for n, matches, partial in guard.matcher.search_each(texts)
    }
    expected = {n: tuple(map(list, guard.matcher.search(text))) for n, text in enumerate(texts)}
    assert batched == {n: found for n, found in expected.items() if any(found)}


@given(hostile_text(), st.sampled_from(["escape", "scrub", "redact"]), guards)
def test_cleaning_is_idempotent(text, mode, guard):
    once = guard.transform(text, mode).text
    assert guard.transform(once, mode).text == once


@given(hostile_text(), modes, guards)
def test_text_around_the_tokens_is_untouched(text, mode, guard):
    prefix, suffix = "Dear  café,\r\n a < b & c.\t", ". So \0 [1]\u200b long."
    cleaned = guard.transform(prefix + text + suffix, mode).text
    assert cleaned == prefix + guard.transform(text, mode).text + suffix


@given(hostile_text())
def test_escaping_only_writes_entities(text):
    text = re.sub(r"[&\\]", "", text)
    assert html.unescape(DEFAULT.escape(text).text) == text


@given(hostile_text(), modes, guards, split_indices)
def test_stream_output_is_independent_of_chunk_boundaries(text, mode, guard, split_indices):
    whole = guard.transform(text, mode)
    rewriter, scanner = guard.rewriter(mode), guard.scanner()
    chunks = split_at(text, split_indices)
    assert "".join(rewriter.feed_all(chunks)) == whole.text
    assert rewriter.replaced == whole.replaced
    findings = [finding for chunk in chunks for finding in scanner.feed(chunk)]
    assert findings + scanner.feed("", last=True) == whole.findings
    assert "".join(guard.transform_stream(text, mode)) == whole.text


@given(hostile_text(), guards, split_indices)
def test_unescape_undoes_reversible_exactly(text, guard, split_indices):
    escaped = guard.transform(text, "reversible").text
    assert unescape(escaped) == text
    assert unescape(guard.transform(escaped, "reversible").text) == escaped
    for chunks in (split_at(escaped, split_indices), escaped):
        stream = Unescaper()
        assert "".join(map(stream.feed, chunks)) + stream.feed("", last=True) == text


@pytest.mark.parametrize("ascii_only", [True, False])
@given(text=hostile_text(), mode=modes)
def test_valid_json_stays_valid(ascii_only, text, mode):
    document = json.dumps({"key": [text, json.dumps(text)]}, ensure_ascii=ascii_only)
    value, nested = json.loads(DEFAULT.transform(document, mode).text)["key"]
    assert not any(token in value or token in nested for token in TOKENS)


@given(st.lists(hostile_text(), min_size=3, max_size=3))
def test_format_adds_no_token_and_loses_none(values):
    template = "<|im_start|>{a}{b}[e~[\n]~b]{c}<|im_end|>"
    prompt = DEFAULT.format(template, a=values[0], b=values[1], c=values[2])
    found = [finding.token for finding in DEFAULT.scan(prompt).findings]
    assert found == ["<|im_start|>", "[e~[", "]~b]", "<|im_end|>"]

"""Each fast path of restoration against the general one, on seeded random responses."""

import random

import pytest

from special_token_guard import Guard
from special_token_guard.policy.policy import Policy
from special_token_guard.policy.response import turn_filter
from special_token_guard.policy.response.restoration import TextKind
from special_token_guard.policy.response.tag_overlap import may_overlap_tag
from support.sizes import select_size

RESPONSE_COUNT = select_size(local=150, full=3000)
# These tokens overlap the start, the middle and the end of a tag, or contain one.
GUARD = Guard(tokens=["x<thi", "l_cal", "ink>x", "y<think>y"])
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "<|im_end|>", "<s>", "[INST]", "<|v1|>", "<|im_"),
    *("x<thi", "l_cal", "ink>x", "y<think>y", "<too", "l>", "nk>", "<th", "<", "<s", ">", "a"),
    *("&lt;s&gt;", "&#0060;", "&", ";", "&lt;", "\n", "\n", " ", '"', "\\", "\\u0026", "```\n"),
]


def iter_responses():
    """Yield a policy, a request's escapes, and chunks that mix copied text with the model's own."""
    rng, policy = random.Random(0), Policy(guard=GUARD)
    for _ in range(RESPONSE_COUNT):
        texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 2))) for _ in range(5)]
        request = {"messages": [{"role": "tool", "content": text} for text in texts]}
        result = policy.apply(request | rng.choice([{}, {"conversation": "c"}, {"format": "json"}]))
        copies = [message["content"] for message in result.request["messages"]]
        chunks = [rng.choice(rng.choice([copies, FRAGMENTS])) for _ in range(10)]
        text, size = "".join(chunks), rng.choice([1, 3, 7, 1000])
        chunks = [text[start : start + size] for start in range(0, len(text), size)]
        if result.escapes.originals:
            yield policy, result.escapes, chunks


def restore_chunks(editor, chunks, kind):
    stream = editor.open_stream(kind)
    return [*map(stream.feed, chunks), stream.feed("", True)]


@pytest.mark.parametrize("kind", [TextKind.TURN, TextKind.ARGUMENTS])
def test_matching_runs_of_characters_changes_no_chunk(kind):
    for policy, escapes, chunks in iter_responses():
        editor, reference = (policy.make_response_editor(escapes) for _ in range(2))
        reference.has_only_semicolon_ends = False
        assert restore_chunks(editor, chunks, kind) == restore_chunks(reference, chunks, kind)


def test_skipping_the_search_for_tags_changes_no_text(monkeypatch):
    responses = list(iter_responses())

    def restore_all():
        return [
            "".join(restore_chunks(policy.make_response_editor(escapes), chunks, TextKind.TURN))
            for policy, escapes, chunks in responses
        ]

    actual = restore_all()
    monkeypatch.setattr(turn_filter, "may_overlap_tag", lambda *_: True)
    assert actual == restore_all()
    monkeypatch.setattr(turn_filter, "may_overlap_tag", lambda *_: False)
    assert actual != restore_all()


@pytest.mark.parametrize("text", ["<think>", "x<thi", "l_cal", "ink>x", "y<think>y", "<", "x<THI"])
def test_a_part_of_a_tag_may_overlap_one(text):
    assert may_overlap_tag(GUARD.matcher, text)


@pytest.mark.parametrize("text", ["<|im_end|>", "</s>", "<start_of_turn>"])
def test_a_turn_marker_overlaps_no_tag(text):
    assert not may_overlap_tag(GUARD.matcher, text)

"""Each fast path of the traversal against the reference mode, on seeded random input.

Each comparison also runs with a defect injected into its fast path, which it must detect.
"""

import json
import random
import sys

import pytest

from special_token_guard import Guard
from special_token_guard.chat import RequestCleaner, RowCleaner, cleaner, reasoning_blocks
from special_token_guard.chat.markup import history, structure
from special_token_guard.chat.markup.tags import list_tags
from special_token_guard.chat.rules import cache
from special_token_guard.chat.search import CandidateSearch
from special_token_guard.files.formats.rows import build_object
from support.oracle import DEFAULT, GUARDS
from support.sizes import select_size

BATCH_COUNT = select_size(local=12, full=200)
TURN_COUNT = select_size(local=1500, full=20_000)
REQUEST_COUNT = select_size(local=150, full=2000)
MODES = [None, "escape", "reversible", "scrub"]
# Its tokens start in one tag of a reasoning block, or end in the other.
OVERLAPPING = Guard(
    tokens=["nk>Easy", "Easy.</th", "k>\nDone", "4417</think>I", "4417</think>\n", "考</think>D"]
)
PAIRS = [("<think>", "</think>")] * 5 + [("[THINK]", "[/THINK]"), ("◁think▷", "◁/think▷")]
WORDS = ["Easy.", "\n", "\n\n", "It is 4417", "Done.", " ", "思考", "[1]", "<p>a</p>", "a &amp; b"]
EDGES = [
    *["`", '"', "'", "(", ")", " and ", " is", "```\n", "<a>", "</a>", "\\", "\u200b", "/"],
    *["<", ">", "<|im_", "end|>", "<|im_end|>", ">TITLE<<", ">>TITLE<", "~b]", "]", "<s", "s>"],
    *["\\u003cs>", "&lt;|", "|&gt;", "&lt;s&gt;", "<think>", "</think>", "<tool_call>"],
]
CLOSER_SURROUNDINGS = ["``", '""', "()", ("&lt;|", "|&gt;"), (" and ", " is"), (' "a', 'b"')]


def make_text(rng, edge_rate):
    count = rng.randint(0, 3)
    return "".join(rng.choice(EDGES if rng.random() < edge_rate else WORDS) for _ in range(count))


def make_turn(rng, edge_rate):
    opener, closer = rng.choice(PAIRS)
    if rng.random() < edge_rate / 3:
        before, after = rng.choice(CLOSER_SURROUNDINGS)
        closer = before + closer + after
    return (
        opener + make_text(rng, edge_rate) * rng.randint(0, 1) + closer + make_text(rng, edge_rate)
    )


def make_message(rng, role, edge_rate):
    has_block = rng.random() < (0.9 if role == "assistant" else edge_rate / 3)
    text = make_turn(rng, edge_rate) if has_block else make_text(rng, edge_rate)
    role_key, text_key = rng.choice([("role", "content")] * 3 + [("from", "value")])
    members = [(role_key, role), (text_key, text)]
    if rng.random() < edge_rate:
        unusual_members = [
            *[("type", "reasoning"), ("Role", "user"), ("role", "end"), ("role", ["user"])],
            *[("name", "s"), ("name", "look"), ("name", ["INST"]), ("name", {}), ("<s>", 1)],
            *[("note", make_turn(rng, 0)), (text_key, make_text(rng, 1)), ("template", "a")],
            ("arguments", json.dumps({rng.choice(["a", "/think"]): make_text(rng, 1)})),
        ]
        members.insert(rng.randint(0, 2), rng.choice(unusual_members))
    return build_object(members)


def make_row(rng, edge_rate):
    roles = rng.choice([["user", "assistant"], ["system", "user", "assistant", "assistant"]])
    messages = [make_message(rng, role, edge_rate) for role in roles]
    key = rng.choice(["messages"] * 6 + ["chosen", "tools", "documents", None])
    return {key: messages, "id": make_text(rng, edge_rate)} if key else messages


def describe_result(result):
    """Spellings are omitted: where several tokens complete a partial suffix, any may be named."""
    edits = [
        (edit.path, edit.is_key, edit.cleaned, [(f.index, f.token, f.cause) for f in edit.findings])
        for edit in result.edits
    ]
    return edits, result.error and result.error.args


def iter_batch_differences():
    """Yield the rows whose edits in a batch differ from those of the reference mode."""
    for seed in range(BATCH_COUNT):
        rng = random.Random(seed)
        guard = [DEFAULT, OVERLAPPING, rng.choice(GUARDS)][seed % 3]
        mode = MODES[seed % 4]
        edge_rate = rng.choice([0.01, 0.1, 0.3])
        rows = [make_row(rng, edge_rate) for _ in range(60)]
        results = RowCleaner(guard.matcher).clean_rows(rows, mode)
        actual = {result.row_index: [describe_result(result)] for result in results}
        reference = RowCleaner(guard.matcher, is_exhaustive=True)
        for index, row in enumerate(rows):
            expected = list(map(describe_result, reference.clean_rows([row], mode)))
            if actual.get(index, []) != expected:
                yield row


def iter_request_differences():
    rng = random.Random(0)
    default, reference = (RequestCleaner(DEFAULT.matcher, is_exhaustive=x) for x in (False, True))
    for _ in range(REQUEST_COUNT):
        request, mode = make_row(rng, 0.3), rng.choice(MODES)
        actual, expected = (
            list(map(describe_result, each.clean_rows([request], mode)))
            for each in (default, reference)
        )
        if actual != expected:
            yield request


def iter_turns():
    rng = random.Random(0)
    for _ in range(TURN_COUNT):
        text = make_text(rng, 0.7) * (rng.random() < 0.2) + make_turn(rng, 0.7)
        yield text, DEFAULT.matcher.search(text)[0]


def iter_structure_differences():
    for text, matches in iter_turns():
        expected = structure._TurnParser(text, list_tags(text, matches)).find_structure()
        if structure.find_structural_tags(text, matches) != expected:
            yield text


def iter_enclosure_differences():
    for text, matches in iter_turns():
        tags = history.list_outermost_tags(text, matches)
        quotations = history.find_quotations(text, tags)
        if not history.may_enclose_tags(text, tags):
            yield from quotations.enclosed
        if not history.may_embed_tags(text, tags):
            yield from quotations.embedded


@pytest.fixture
def fresh_splitters():
    """A splitter caches the answers of the methods that a test replaces."""
    cleaner._get_splitter.cache_clear()
    yield
    cleaner._get_splitter.cache_clear()


@pytest.mark.parametrize(
    "iter_differences",
    [
        iter_batch_differences,
        iter_request_differences,
        iter_structure_differences,
        iter_enclosure_differences,
    ],
)
def test_the_fast_paths_change_no_result(iter_differences):
    assert next(iter_differences(), None) is None


SPLITTER, VIEWS = reasoning_blocks.BlockSplitter, reasoning_blocks.RowViews


@pytest.mark.skipif(select_size(local=True, full=False), reason="needs the full sample")
@pytest.mark.usefixtures("fresh_splitters")
@pytest.mark.parametrize(
    ("iter_differences", "owner", "name", "defect"),
    [
        (iter_batch_differences, SPLITTER, "_may_match_other", lambda *_: False),
        (iter_batch_differences, SPLITTER, "_preserves_structure", lambda *_: True),
        (iter_batch_differences, reasoning_blocks, "is_leading_block", lambda *_: True),
        (iter_batch_differences, reasoning_blocks, "RowViews", lambda rows, _: VIEWS(rows, set())),
        (iter_batch_differences, cleaner, "iter_batch_strings", lambda *_: []),
        (iter_batch_differences, CandidateSearch, "_may_have_candidate", lambda *_: False),
        (iter_request_differences, history, "may_enclose_tags", lambda *_: False),
        (iter_structure_differences, structure, "is_leading_block", lambda *_: True),
        (iter_enclosure_differences, history, "may_enclose_tags", lambda *_: False),
        (iter_enclosure_differences, history, "may_embed_tags", lambda *_: False),
    ],
)
def test_each_comparison_detects_a_defect(monkeypatch, iter_differences, owner, name, defect):
    monkeypatch.setattr(owner, name, defect)
    assert next(iter_differences(), None) is not None


def test_a_lookalike_around_a_closer_is_marked():
    row = [{"role": "assistant", "content": "◁think▷a &lt;|◁/think▷|&gt;"}]
    (result,) = DEFAULT.rows().clean_rows([row], "reversible")
    assert result.build_row()[0]["content"] == "◁think▷a &#0038;lt;|◁/think▷|&gt;"


def test_rows_with_a_leading_block_are_neither_classified_nor_modified(monkeypatch):
    monkeypatch.setattr(cleaner, "EditPlan", None)
    turn = {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nIt is 4417."}
    rows = [{"messages": [{"role": "user", "content": "Hi."}, turn]}, [turn]]
    original = json.dumps(rows)
    assert DEFAULT.rows().clean_rows(rows, "escape") == []
    assert json.dumps(rows) == original


def test_the_rule_cache_changes_no_result(monkeypatch):
    rng = random.Random(0)
    rows = [make_row(rng, 0.4) for _ in range(select_size(local=40, full=600))]
    cleaners = [
        RequestCleaner(DEFAULT.matcher),
        RequestCleaner(DEFAULT.matcher, ["user"]),
        RowCleaner(DEFAULT.matcher),
        RowCleaner(DEFAULT.matcher, fields=["messages.content"]),
        RowCleaner(DEFAULT.matcher, allow={"messages.content": ["<|im_end|>"]}),
    ]

    def clean_all():
        return [
            list(map(describe_result, each.clean_rows([row], "escape")))
            for row in rows
            for each in cleaners
        ]

    cached = clean_all()
    cache.get_rule_cache.cache_clear()
    monkeypatch.setattr(cache, "_is_cacheable", lambda _: False)
    assert clean_all() == cached


def test_the_rule_cache_keeps_no_long_key_type_or_role():
    text = "a" * random.Random(0).randint(100, 200)
    reference_count = sys.getrefcount(text)
    messages = [{"role": "user", text: "<s>"}, {"type": text, "content": "<s>"}]
    assert DEFAULT.transform_chat(messages).count == 2
    assert DEFAULT.rows().scan([{"role": text, "content": {"a": "<s>"}}]).count == 1
    del messages
    assert sys.getrefcount(text) == reference_count

"""The same rows give the same findings as a request, as `rows()` and in every file format."""

import json
import sys
from functools import cache

import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from special_token_guard import Guard
from special_token_guard.core.matching.normalization import is_invisible
from special_token_guard.integrations.arrow import clean_batch
from support.files import (
    END,
    GUARD,
    find_occurrences,
    load_rows,
    make_chat_row,
    rewrite_paths,
    save_rows,
)
from support.sizes import select_size

NESTED_EXTENSIONS = ["json", "jsonl", "parquet", "arrow"]
# Arrow cannot store half of a surrogate pair, and neither can a file in UTF-8.
INVISIBLE_CHARACTERS = [
    chr(code)
    for code in range(sys.maxunicode + 1)
    if not 0xD800 <= code < 0xE000 and is_invisible(chr(code))
]


def make_cold_guard():
    return Guard()


@cache
def get_warm_guard():
    """Returns a guard with compiled patterns, which takes many opening brackets to trigger."""
    GUARD.scan_chat([{"role": "user", "content": "<a> [b] \\n <｜c ＜d " * 5000}])
    return GUARD


def scan_rows(guard, rows):
    return [
        (row_number, finding)
        for row_number, row in enumerate(rows, 1)
        for finding in guard.rows().scan(row).findings
    ]


def scan_as_file(guard, path, rows):
    return [
        (occurrence.row, occurrence.finding)
        for occurrence in find_occurrences(save_rows(path, rows), guard=guard, jobs=1)
    ]


@pytest.mark.parametrize("get_guard", [make_cold_guard, get_warm_guard])
def test_every_invisible_character_in_every_format(tmp_path, get_guard):
    stride = select_size(local=10, full=1)
    tokens = [f"<{character}|im_start|>" for character in INVISIBLE_CHARACTERS[::stride]]
    messages = [{"role": "user", "content": token} for token in tokens]
    rows = [{"messages": [message]} for message in messages]
    assert [finding.token for finding in get_guard().scan_chat(messages).findings] == tokens
    for extensions, stored_rows in [(NESTED_EXTENSIONS, rows), (["csv", "tsv"], messages)]:
        expected = scan_rows(get_guard(), stored_rows)
        assert [(row_number, finding.token) for row_number, finding in expected] == list(
            enumerate(tokens, 1)
        )
        for extension in extensions:
            assert (
                scan_as_file(get_guard(), tmp_path / f"a.{extension}", stored_rows) == expected
            ), extension


FRAGMENTS = [
    END,
    "<|im_",
    "end|>",
    "<think>",
    "</think>",
    "<｜User｜>",
    "<",
    "s>",
    '"',
    "\\",
    "\n",
    "a",
]
TEXTS = st.lists(
    st.sampled_from(FRAGMENTS) | st.sampled_from(INVISIBLE_CHARACTERS), max_size=5
).map("".join)
KEYS = st.sampled_from(["path", "|im_end|", "/think", "tool_call", "a\u200bb"])


@st.composite
def conversations(draw):
    """Generates rows that share one schema, since an Arrow column has one type."""
    key = draw(KEYS)
    build_arguments = draw(st.sampled_from([lambda t: {key: t}, lambda t: json.dumps({key: t})]))
    draw_content = draw(st.sampled_from([lambda: draw(TEXTS), lambda: [draw_part(), draw_part()]]))

    def draw_part():
        return {"type": "text", "text": draw(TEXTS)}

    def draw_message():
        role = draw(st.sampled_from(["system", "user", "assistant", "tool"]))
        call = {"function": {"name": "run", "arguments": build_arguments(draw(TEXTS))}}
        calls = [call] * draw(st.integers(0, role == "assistant"))
        return {"role": role, "content": draw_content(), "tool_calls": calls}

    counts = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    return [{"messages": [draw_message() for _ in range(count)]} for count in counts]


# Shrinking would make thousands of guards and files.
@settings(max_examples=max(1, settings.default.max_examples // 5), phases=[Phase.generate])
@given(conversations(), st.sampled_from([make_cold_guard, get_warm_guard]))
def test_conversations_in_every_format(tmp_path_factory, rows, get_guard):
    expected = scan_rows(get_guard(), rows)
    request_findings = [
        (row_number, finding)
        for row_number, row in enumerate(rows, 1)
        for finding in get_guard().scan_chat(row).findings
    ]
    # Only a row's system turn keeps its markup.
    assert [pair for pair in request_findings if pair[1].scope != "system"] == [
        pair for pair in expected if pair[1].scope != "system"
    ]
    assert len(request_findings) >= len(expected)
    repaired = [GUARD.rows().transform(row).chat for row in rows]
    for extension in NESTED_EXTENSIONS:
        path = tmp_path_factory.getbasetemp() / f"same.{extension}"
        assert scan_as_file(get_guard(), path, rows) == expected, extension
        assert rewrite_paths(path, force=True).errors == []
        assert load_rows(path) == repaired, extension
    batch = clean_batch(pa.Table.from_pylist(rows), guard=get_guard(), findings_column="found")
    batch_findings = [
        (row_number, finding)
        for row_number, findings in enumerate(batch["found"].to_pylist(), 1)
        for finding in findings
    ]
    assert [
        (row_number, finding["token"], finding["index"]) for row_number, finding in batch_findings
    ] == [(row_number, finding.token, finding.index) for row_number, finding in expected]
    assert batch.drop("found").to_pylist() == repaired


@pytest.mark.parametrize("extension", NESTED_EXTENSIONS)
@pytest.mark.parametrize("key", ["|im_end|", "/think", "tool_call"])
def test_an_arguments_key_is_a_finding_in_every_format(tmp_path, extension, key):
    row = make_chat_row("Hello")
    row["messages"][1]["tool_calls"] = [{"function": {"name": "run", "arguments": {key: 1}}}]
    path = tmp_path / f"a.{extension}"
    assert [finding.token for _, finding in scan_as_file(GUARD, path, [row])] == [key]
    assert (rewrite_paths(path).repaired, find_occurrences(path)) == (1, [])

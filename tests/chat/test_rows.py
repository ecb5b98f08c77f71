"""Dataset rows, and properties of the chat traversal, its fast paths and its list of edits."""

import datetime
import decimal
import json
import pickle
from functools import reduce
from operator import getitem

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from special_token_guard import ChatError, Guard, OptionError, unescape
from special_token_guard.chat import RequestCleaner, RowCleaner
from special_token_guard.chat.search import Candidates, CandidateSearch
from special_token_guard.core.rewrite import MODES
from support.oracle import (
    DEFAULT,
    GUARDS,
    TOKENS,
    find_live_tokens,
    fragments,
    hostile_text,
    segments,
)

END = "<|im_end|>"


def test_a_row_has_no_refusals_and_no_sampling_settings():
    row = {"template": "x", "stop": END, "talk": [{"from": "Speaker 1", "value": "hi"}]}
    assert [finding.path for finding in DEFAULT.rows().scan(row).findings] == ["/stop"]
    assert DEFAULT.rows().transform({"role": "end", "content": ""}).chat["role"] == "&#101;nd"


def test_a_rows_role_cannot_end_in_a_token_that_the_template_closes():
    row = [{"role": "user|>hi<|end", "content": ""}]
    assert DEFAULT.rows().transform(row).chat[0]["role"] == "user|&gt;hi&lt;|end"
    assert DEFAULT.rows().scan([{"role": "a b<|end", "content": ""}]).count == 1


def test_an_escaped_label_is_not_a_partial_suffix():
    rows = Guard(tokens=["eop"]).rows()
    assert rows.scan(rows.transform([{"role": "Role", "content": "options"}]).chat).clean


def test_only_a_row_with_messages_has_boundary_findings():
    row = {"a": "<|im_", "b": "end|>", "/s": 1}
    assert DEFAULT.rows().scan(row).clean
    assert DEFAULT.rows().scan({**row, "talk": [{"role": "user", "content": ""}]}).count == 2


def test_values_that_hold_no_text_pass():
    row = (b"<s>", datetime.date(2020, 1, 2), decimal.Decimal(1), {1: None}, END)
    assert DEFAULT.rows().transform(row).chat == (*row[:-1], "&lt;|im_end|&gt;")


@pytest.mark.parametrize(
    ("fields", "scopes"),
    [
        ([], ["text", "meta.title", "gpt"]),
        (["meta"], ["meta.title"]),
        (["meta.title", "text"], ["text", "meta.title"]),
        (["talk.value"], ["gpt"]),
        (["assistant"], ["gpt"]),
    ],
)
def test_fields_select_the_strings_to_clean(fields, scopes):
    row = {"text": END, "meta": [{"title": END}], "talk": [{"from": "gpt", "value": END}]}
    result = DEFAULT.rows(fields).transform(row)
    assert [finding.scope for finding in result.findings] == scopes
    assert repr(result.chat).count(END) == 3 - len(scopes)


CHAT = {"id": 1, "messages": [{"role": "user", "content": END}]}


@pytest.mark.parametrize("name", ["typo", "content", "messages.typo", "bot", "mess", "messages."])
def test_an_unmatched_field_raises_an_error_that_lists_the_scopes(name):
    listed = "there are 'id', 'messages', 'messages.content', 'messages.role', 'user'"
    with pytest.raises(OptionError, match=listed):
        DEFAULT.rows(["id", name]).transform(CHAT)


@pytest.mark.parametrize("name", ["human", "User", "messages.content"])
def test_a_role_is_selected_by_any_of_its_names(name):
    assert DEFAULT.rows([name]).scan(CHAT).count == 1


def test_a_row_may_lack_a_standard_role_or_a_field_that_an_earlier_row_had():
    rows = DEFAULT.rows(["tool", "id"])
    assert rows.scan(CHAT).clean and rows.scan({"text": END}).clean
    with pytest.raises(OptionError, match="'tool'"):
        DEFAULT.rows(["tool"]).scan({"text": END})


def test_a_key_with_a_dot_is_selected_by_its_path():
    row = {"a.b": {"c": END, "d": END}, "a": {"b": {"c": END}}}
    assert [f.path for f in DEFAULT.rows(["a.b.c"]).scan(row).findings] == ["/a.b/c", "/a/b/c"]


@pytest.mark.parametrize("allow", [["<s>"], "<s>", {1: ["<s>"]}, {"text": [1]}])
def test_allow_must_map_names_to_tokens(allow):
    with pytest.raises(OptionError, match="allow"):
        DEFAULT.rows(allow=allow)


@pytest.mark.parametrize("value", ["false", "0", [True]])
def test_heuristic_must_be_a_boolean(value):
    with pytest.raises(OptionError, match="heuristic"):
        Guard(heuristic=value)


def test_only_what_changes_is_copied():
    row = {"a": [{"b": "fine"}, {"b": END}], "c": ["fine"]}
    cleaned = DEFAULT.rows().transform(row).chat
    assert cleaned["c"] is row["c"] and cleaned["a"][0] is row["a"][0] and row["a"][1]["b"] == END


def test_findings_are_unaffected_by_a_later_change_to_the_row():
    row = [{"a": END}]
    result = DEFAULT.rows().scan(row)
    row.insert(0, row[0].pop("a"))
    assert [finding.path for finding in pickle.loads(pickle.dumps(result)).findings] == ["/0/a"]


def test_an_error_in_one_row_does_not_affect_the_others():
    loop, deep = [], ["fine"]
    loop.append(loop)
    for _ in range(300):
        deep = [deep]
    cleaned = DEFAULT.rows().clean_rows([loop, deep, [deep, object()], END], "escape")
    assert [(row.row_index, bool(row.error)) for row in cleaned] == [
        (0, True),
        (2, True),
        (3, False),
    ]


def test_a_token_can_be_allowed_in_one_role():
    rows = pickle.loads(pickle.dumps(Guard(families=["llava"]).rows(allow={"user": ["<image>"]})))
    asked = {"role": "user", "content": "<image>\nWrite this page as Markdown."}
    row = [asked, {"role": "assistant", "content": "![chart](<image>)"}]
    assert rows.transform(row).chat == [asked, {**row[1], "content": "![chart](&lt;image&gt;)"}]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("suffix", ["]~!b", "]~!b\n", "]~!b\xa0", "]~!b \t\u2003"])
def test_a_suffix_inside_json_arguments_is_found(suffix, indent):
    row = {"role": "assistant", "content": "", "args": json.dumps([suffix], indent=indent)}
    assert DEFAULT.rows().scan(row).count == 1


bodies = st.sampled_from([token[1:-1] for token in TOKENS] + ["end", "/think"])
strings = st.one_of(
    st.tuples(st.one_of(segments, bodies), st.sampled_from(["", "", " ", "\n", "\xa0", '"'])).map(
        "".join
    ),
    hostile_text(),
)
keys = st.one_of(st.sampled_from(["a", "name", "Name", "tools", "content", "arguments"]), strings)
data = st.recursive(
    strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]) | bodies, "content": data},
    optional={"arguments": data | data.map(json.dumps)},
)
rows = st.lists(messages, max_size=2) | data


def get_outcome(function, *arguments):
    try:
        result = function(*arguments)
    except ChatError as error:
        return error.args
    return result.chat, result.findings


@given(rows, st.sampled_from(GUARDS), st.sampled_from(MODES))
def test_the_default_traversal_equals_the_reference_mode(row, guard, mode):
    for function, reference in (
        (guard.rows().transform, RowCleaner(guard.matcher, is_exhaustive=True).transform),
        (guard.transform_chat, RequestCleaner(guard.matcher, is_exhaustive=True).clean),
    ):
        assert get_outcome(function, row, mode) == get_outcome(reference, row, mode)


def test_the_reference_mode_finds_what_the_candidate_search_misses(monkeypatch):
    monkeypatch.setattr(CandidateSearch, "find_candidates", lambda *_, **__: Candidates())
    row = [{"role": "user", "content": ["<|im_", "end|>"], END: 1}]
    assert RowCleaner(DEFAULT.matcher).scan(row).clean
    assert RowCleaner(DEFAULT.matcher, is_exhaustive=True).scan(row).count == 2


def assert_edits_match_row(row, edits):
    """Assert that each of `edits` locates its string in `row`, and that its replacements apply."""
    assert len({(edit.path, edit.is_key) for edit in edits}) == len(edits)
    for edit in edits:
        value = reduce(getitem, edit.path, row)
        assert (edit.path[-1] if edit.is_key else value) == edit.text
        bounds = [index for start, end, _ in edit.replacements for index in (start, end)]
        assert [0, *bounds, len(edit.text)] == sorted([0, *bounds, len(edit.text)])
        text = edit.text
        for start, end, replacement in reversed(edit.replacements):
            text = text[:start] + replacement + text[end:]
        assert text == edit.cleaned


# These keys become equal when cleaned, and scrubbing the values forms a token for the second pass.
COLLIDING = {"a<s>": ["<|im_<s>end|>"], "a&lt;s&gt;": {"<s>": "<<s>s>"}, "a[REDACTED:llama2]": END}


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("cleaner_class", [RowCleaner, RequestCleaner])
@example([{"role": "assistant", "content": "", "arguments": COLLIDING}], DEFAULT)
@example([{"role": "assistant", "content": "", "arguments": json.dumps(COLLIDING)}], DEFAULT)
@example([{"role": "user", "content": ["<|im_<s>", "end|>"], "<s>": ["<|im_<s>", "x"]}], DEFAULT)
@example([{"role": "assistant", "content": f"<think>a</think>{END} and </think> is"}], DEFAULT)
@given(rows, st.sampled_from(GUARDS))
def test_each_edit_has_the_path_and_replacements_of_its_string(cleaner_class, mode, row, guard):
    for result in cleaner_class(guard.matcher).clean_rows([row], mode):
        assert_edits_match_row(row, result.edits)


@pytest.mark.parametrize("mode", MODES)
def test_edits_under_a_renamed_key_have_the_original_path(mode):
    (result,) = DEFAULT.rows().clean_rows([COLLIDING], mode)
    assert {("a<s>",), ("a<s>", 0)} <= {edit.path for edit in result.edits}
    assert "a<s>" not in result.build_row()
    assert_edits_match_row(COLLIDING, result.edits)


@given(st.lists(rows, max_size=3), st.sampled_from(GUARDS), st.sampled_from(MODES))
def test_a_batch_equals_its_rows_cleaned_separately(batch, guard, mode):
    cleaned = {row.row_index: row for row in guard.rows().clean_rows(batch, mode)}
    for row_index, row in enumerate(batch):
        alone = guard.rows().transform(row, mode)
        edits = cleaned[row_index].edits if row_index in cleaned else []
        assert (cleaned[row_index].build_row() if edits else row) == alone.chat
        assert [finding for edit in edits for finding in edit.findings] == alone.findings


@given(rows, st.sampled_from(MODES), st.sampled_from(GUARDS))
def test_a_repaired_row_rescans_clean(row, mode, guard):
    assert guard.rows().scan(guard.rows().transform(row, mode).chat).clean


@given(st.lists(fragments() | hostile_text(), max_size=4), st.sampled_from(MODES))
def test_no_order_of_parts_joins_into_a_token(texts, mode):
    cleaned = DEFAULT.transform_chat([{"role": "user", "content": texts}], mode).chat[0]["content"]
    for order in (cleaned, cleaned[::-1], cleaned[::2]):
        assert not find_live_tokens("".join(order)) | find_live_tokens(
            "".join(map(str.strip, order))
        )
    if mode == "reversible":
        assert list(map(unescape, cleaned)) == texts


@example({"\\" * 129 + '"': 1}, "escape", False)
@given(st.dictionaries(strings, data, max_size=3), st.sampled_from(MODES), st.booleans())
def test_json_arguments_stay_valid_and_keep_every_key(arguments, mode, ascii_only):
    text = json.dumps(arguments, ensure_ascii=ascii_only)
    chat = DEFAULT.transform_chat([{"type": "function_call", "arguments": text}], mode).chat
    assert len(json.loads(chat[0]["arguments"])) == len(json.loads(text))
    assert not find_live_tokens(chat[0]["arguments"])

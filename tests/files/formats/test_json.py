import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from special_token_guard.files.formats import json as json_document
from special_token_guard.files.formats import jsonl as json_rows
from special_token_guard.files.formats.base import MAX_ROW_CHARACTERS
from support.files import (
    END,
    ESCAPED,
    GUARD,
    find_cells,
    find_occurrences,
    format_jsonl,
    load_rows,
    make_chat_row,
    read_stored_text,
    repair_file,
    rewrite_paths,
    save_rows,
    scan_paths,
    write_file,
)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_only_the_token_changes(tmp_path, name):
    text = (
        '\ufeff{ "n":1.10, "big":1e999,"t" :"caf\\u00E9 \\/ ü\\ud800 TOKEN\\n" ,"z":NaN}\r\n'
        '\r\n  \n{"t":"a \\u0062"}\n\ufeff{"TOKEN": ["TOKEN"]}'
    )
    path = write_file(tmp_path / name, text.replace("TOKEN", END))
    assert find_cells(path) == [(1, "t", END), (3, END, END), (3, f"{END}.0", END)]
    assert repair_file(path).decode() == text.replace("TOKEN", ESCAPED)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_an_occurrence_locates_the_stored_spelling(tmp_path, name):
    spellings = ["\\u003c|im_end|\\u003e", "<\\uff5cUser\\uff5c>", "<\\/s>", END]
    text = '\ufeff{{"a": "\\ud83d\\ude00\\n{} \\"{}", "b": [1, "é{}"], "{}": 0}}\n'.format(
        *spellings
    )
    path = write_file(tmp_path / name, text + text[1:])
    assert [
        read_stored_text(path, occurrence) for occurrence in find_occurrences(path)
    ] == spellings * 2


def test_invalid_utf8_bytes_are_preserved(tmp_path):
    path = write_file(tmp_path / "a.jsonl", b'{"t": "caf\xe9 <|im_end|>"}\n')
    assert repair_file(path) == b'{"t": "caf\xe9 &lt;|im_end|&gt;"}\n'


def test_scrub_refuses_to_join_invalid_bytes(tmp_path):
    path = write_file(tmp_path / "a.jsonl", b'{"t": "<\x81<s>bUser\x81b>"}\n')
    error = rewrite_paths(path, mode="scrub", encoding="shift_jis").errors[0]
    assert "a.jsonl:1: removing a token" in str(error)


def test_every_value_of_a_repeated_key_is_checked(tmp_path):
    text = '{"t": "TOKEN", "t": "clean", "u": "TOKEN", "u": "TOKEN"}\n'
    path = write_file(tmp_path / "a.jsonl", text.replace("TOKEN", END))
    assert [occurrence.column for occurrence in find_occurrences(path)] == [8, 41, 60]
    assert find_cells(path, fields=("t",)) == [(1, "t", END)]
    assert repair_file(path).decode() == text.replace("TOKEN", ESCAPED)


@pytest.mark.parametrize(
    "row", ['{"t": "cut', '{"a": 1} {"a": 2}', '{"a":\n1}', "words", "[" * 5000, '{"a": 1}x']
)
def test_a_broken_row_names_its_line_and_the_rest_is_scanned(tmp_path, row):
    path = write_file(tmp_path / "a.jsonl", f'{{}}\n\n{row}\n{{"t": "{END}"}}\n')
    original = path.read_bytes()
    occurrences, errors = scan_paths(path)
    assert errors[0].startswith(f"{path}:3: row is not JSON")
    assert [occurrence.finding.token for occurrence in occurrences] == [END]
    assert str(rewrite_paths(path, drop=True).errors[0]).startswith(f"{path}:3: ")
    assert path.read_bytes() == original


def test_a_broken_last_row_without_a_line_end(tmp_path):
    assert "a.jsonl:2: " in scan_paths(write_file(tmp_path / "a.jsonl", "{}\n{}x"))[1][0]


def test_a_broken_row_in_a_later_block_has_its_file_line_number(tmp_path):
    path = write_file(tmp_path / "a.jsonl", format_jsonl([{"t": "x" * 1000}] * 9000) + "{\n")
    assert scan_paths(path, jobs=2)[1][0].startswith(f"{path}:9001: ")
    assert rewrite_paths(path, jobs=2).errors[0].line == 9001


def test_a_file_of_broken_rows_gives_few_errors(tmp_path):
    errors = scan_paths(write_file(tmp_path / "a.jsonl", "words\n" * 5000))[1]
    assert len(errors) == 21
    assert "the rest is unchecked" in errors[-1]


def test_a_row_deeper_than_the_depth_limit_is_an_error(tmp_path):
    path = write_file(tmp_path / "a.jsonl", "{}\n" + "[" * 300 + f'"{END}"' + "]" * 300)
    assert f"{path}:2: row cannot be checked" in scan_paths(path)[1][0]


def test_unescape_names_a_row_that_is_nested_too_deeply(tmp_path):
    path = write_file(tmp_path / "a.jsonl", '{"a":' * 700 + '"&"' + "}" * 700)
    assert "a.jsonl:1: row cannot be checked" in str(rewrite_paths(path, mode="unescape").errors[0])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_row_length_limit_is_exact(tmp_path, name):
    row = '"' + "x" * (MAX_ROW_CHARACTERS - len(END) - 3) + END + '"\n'
    path = write_file(tmp_path / name, '"t"\n' + row + '"t"\n')
    assert [occurrence.line for occurrence in find_occurrences(path, jobs=1)] == [2]
    write_file(path, '"t"\n"x' + row[1:])
    assert scan_paths(path, jobs=1)[1][0].startswith(f"{path}:2: row is longer than 64,000,000")


def test_the_document_limit_does_not_apply_to_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr(json_document, "MAX_DOCUMENT_CHARACTERS", 300_000)
    path = write_file(tmp_path / "a.json", json.dumps({"t": "x" * (300_000 - 19) + END}))
    assert len(find_occurrences(path)) == 1
    write_file(path, json.dumps({"t": "x" * (300_000 - 18) + END}))
    assert "longer than 300,000" in scan_paths(path)[1][0]
    assert (
        len(find_occurrences(write_file(path, json.dumps([{"t": "x" * 1000 + END}] * 1000))))
        == 1000
    )


def test_json_that_does_not_parse_is_scanned_as_text_but_not_repaired(tmp_path):
    path = write_file(tmp_path / "tsconfig.json", f'{{\n  // {END}\n  "a": "<s>",\n}}\n')
    assert [
        (occurrence.line, occurrence.column, occurrence.row)
        for occurrence in find_occurrences(path)
    ] == [
        (2, 6, None),
        (3, 9, None),
    ]
    assert "--input-format text" in str(rewrite_paths(path).errors[0])
    assert "tsconfig.json:2: is not JSON" in scan_paths(path, input_format="json")[1][0]


def test_a_large_array_that_breaks_late_is_scanned_to_its_end(tmp_path):
    text = json.dumps([{"t": "x" * 1000 + END}] * 600)[:-3]
    path = write_file(tmp_path / "a.json", text)
    assert [read_stored_text(path, occurrence) for occurrence in find_occurrences(path)] == [
        END
    ] * 600


def test_an_array_of_messages_is_one_conversation(tmp_path):
    path = save_rows(tmp_path / "a.json", make_chat_row(END, "<think>a</think>")["messages"])
    assert find_cells(path) == [(1, "0.content", END)]


def test_a_single_document_is_not_dropped(tmp_path):
    path = write_file(tmp_path / "a.json", json.dumps({"data": [{"t": END}, {"t": "clean"}]}))
    assert "one JSON document" in str(rewrite_paths(path, drop=True).errors[0])
    assert len(load_rows(path)["data"]) == 2


def test_dropping_the_first_blocks_of_an_array(tmp_path):
    rows = [{"t": "x" * 1000 + END}] * 600 + [{"t": "a"}, {"t": END}, {"t": "b"}, {"t": END}]
    path = save_rows(tmp_path / "a.json", rows)
    assert repair_file(path, drop=True, force=True).decode() == json.dumps(rows[600::2], indent=2)


def test_numbers_that_span_a_chunk_boundary(tmp_path):
    path = write_file(tmp_path / "a.json", "[" + "1.25e+10," * 100_000 + f'"{END}"]')
    assert find_cells(path, input_format="json") == [(100_001, "", END)]


TEXTS = st.lists(
    st.sampled_from([END, "<|im_", "end|>", "<｜User｜>", '"', "\\", "\n", "😀", "/", "~", "a"]),
    max_size=5,
).map("".join)
VALUES = st.recursive(
    TEXTS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=max(1, settings.default.max_examples // 2))
@given(st.lists(VALUES, max_size=3), st.booleans(), st.sampled_from(["a.json", "a.jsonl"]))
def test_file_results_equal_the_chat_traversal(tmp_path_factory, rows, ascii_only, name):
    path = tmp_path_factory.getbasetemp() / name
    as_array = json.dumps(rows, ensure_ascii=ascii_only, indent=1)
    write_file(path, as_array if name == "a.json" else format_jsonl(rows, ensure_ascii=ascii_only))
    results = [GUARD.rows().transform(row) for row in rows]
    occurrences = find_occurrences(path)
    assert sorted(occurrence.finding for occurrence in occurrences) == sorted(
        f for r in results for f in r.findings
    )
    assert all(
        json.loads(f'"{read_stored_text(path, occurrence)}"') == occurrence.finding.token
        for occurrence in occurrences
    )
    assert rewrite_paths(path, force=True).errors == []
    assert load_rows(path) == [result.chat for result in results]


def test_thousands_of_copies_of_one_key(tmp_path):
    path = write_file(tmp_path / "a.jsonl", "{" + ",".join(['"a":"<s>"'] * 8000) + "}")
    assert [occurrence.column for occurrence in find_occurrences(path)] == list(
        range(7, 80_000, 10)
    )
    assert repair_file(path).count(b"&lt;s&gt;") == 8000


@pytest.mark.parametrize("first", [{"role": "assistant", "tool_calls": []}, {"note": "hello"}])
def test_a_conversation_is_detected_whatever_its_first_item(tmp_path, first):
    turns = [first, *({"role": "user", "content": text} for text in ("hi <|im_", "end|>"))]
    as_row = find_cells(save_rows(tmp_path / "a.jsonl", [turns]))
    assert find_cells(save_rows(tmp_path / "a.json", turns)) == as_row != []


@pytest.mark.parametrize("text", ['[{"t": "a"}]', '{\n "t": "a"\n}\n', '{"t": 1} {"t": 2}\n'])
def test_a_jsonl_output_requires_one_value_per_line(tmp_path, text):
    path, output = write_file(tmp_path / "a.json", text), tmp_path / "b.jsonl"
    assert "not converted" in str(rewrite_paths(path, output=output).errors[0])
    assert not output.exists()
    assert (
        rewrite_paths(
            write_file(path, format_jsonl([{"t": END}, {"t": "a"}])), output=output
        ).errors
        == []
    )
    assert load_rows(output) == [{"t": ESCAPED}, {"t": "a"}]


UNUSUAL_ROWS = [
    *['{"t": "<s>", "t": 1}', '{"t": "<s>", "t": "\\u003a"}', '{"t": "<s>", "\\u0074": "\\u003A"}'],
    *['{"t": "<s>:"}', '["\\ud800<s>"]', '["\udcff<s>"]', '["\x01<s>"]', '["<s>", NaN]', "1e999"],
    *[f'["<s>", {10**30}]', '{"a":', '"<s>"}', '"<s>" 1', "", " ", '\ufeff"<s>"', '"<s>"\r', "01"],
    *['"<s>"\x0c', '["<s>",]', '"\\x<s>"', "-", "-0", "1.", '"\udced\udca0\udc80<s>"'],
]


@given(st.lists(st.sampled_from(UNUSUAL_ROWS) | VALUES.map(json.dumps), max_size=3))
def test_msgspec_changes_no_result(tmp_path_factory, rows):
    pytest.importorskip("msgspec")
    path = tmp_path_factory.getbasetemp() / "odd.jsonl"

    def collect_results(min_msgspec_bytes):
        write_file(path, "\n".join(rows).encode(errors="surrogateescape"))
        with mock.patch.object(json_rows, "_MIN_MSGSPEC_BYTES", min_msgspec_bytes):
            return (
                scan_paths(path),
                list(map(str, rewrite_paths(path, force=True).errors)),
                path.read_bytes(),
            )

    assert collect_results(0) == collect_results(10**12)

"""CSV and TSV files."""

import csv
import io

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.files import (
    END,
    ESCAPED,
    GUARD,
    find_cells,
    find_occurrences,
    load_rows,
    read_stored_text,
    repair_file,
    rewrite_paths,
    scan_paths,
    write_file,
)

PLAIN_CSV = 'id,text\n1,"a, b"\n2,"café ""x"" TOKEN"\n3,c\n'
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "bom": "\ufeff" + PLAIN_CSV,
    "bom before a quote": '\ufeff"id","text"' + PLAIN_CSV[7:],
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "no final newline": PLAIN_CSV[:-1],
    "blank lines": "\n" + PLAIN_CSV.replace("\n", "\n\n"),
    "empty rows": PLAIN_CSV.replace("\n", "\n,\n"),
    "semicolons": 'id;text\n1;a, b\n2;"café ""x"" TOKEN"\n3;c, d, e\n',
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "sep directive": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "title": "Answers\n\n" + PLAIN_CSV,
    "padded title": "Answers,\n,\n" + PLAIN_CSV,
    "title with a comma": "Answers, March\n" + PLAIN_CSV.replace(",", ";"),
    "padded names": PLAIN_CSV.replace("id,text", "id , text"),
    "trailing delimiters": PLAIN_CSV.replace("\n", ",\n").replace("text,", "text"),
    "short row": PLAIN_CSV.replace("3,c", "3"),
    "stray quote": PLAIN_CSV.replace('"a, b"', '5" disk'),
    "huge cell": PLAIN_CSV.replace("a, b", "line\n" * 300_000),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_common_csv_variants(tmp_path, variant, encoding):
    path = write_file(
        tmp_path / "a.csv", CSV_VARIANTS[variant].replace("TOKEN", END).encode(encoding)
    )
    assert find_cells(path, encoding=encoding) == [(2, "text", END)]
    if encoding == "utf-8":
        assert read_stored_text(path, find_occurrences(path)[0]) == END
    assert repair_file(path, encoding=encoding) == CSV_VARIANTS[variant].replace(
        "TOKEN", ESCAPED
    ).encode(encoding)


def test_accents_in_a_legacy_encoding(tmp_path):
    path = write_file(tmp_path / "a.csv", PLAIN_CSV.replace("TOKEN", END).encode("cp1252"))
    assert find_cells(path) == [(2, "text", END)]
    assert repair_file(path) == PLAIN_CSV.replace("TOKEN", ESCAPED).encode("cp1252")


def test_an_entity_does_not_split_a_cell_at_its_semicolon(tmp_path):
    path = write_file(tmp_path / "a.csv", f"id;text\n1;{END}\n")
    assert repair_file(path).decode() == f'id;text\n1;"{ESCAPED}"\n'


def test_one_column_stays_one_column(tmp_path):
    path = write_file(tmp_path / "a.csv", f"text\na; b\nc; d {END}\ne\n")
    assert find_cells(path) == [(2, "text", END)]


def test_a_column_without_a_name(tmp_path):
    assert find_cells(write_file(tmp_path / "a.csv", f",text\n{END},a\n")) == [(1, "column 1", END)]


def test_a_tsv_is_split_at_commas_only_if_it_has_no_tab_and_every_row_agrees(tmp_path):
    assert find_cells(write_file(tmp_path / "a.tsv", f"a,b\n1,{END}\n")) == [(1, "b", END)]
    assert find_cells(write_file(tmp_path / "a.tsv", f"a,b\n1,2,{END}\n3\n")) == [(1, "a,b", END)]
    assert find_cells(write_file(tmp_path / "a.tsv", f"a,b\tc\n1,{END}\n")) == [(1, "a,b", END)]


def test_pipes_are_no_delimiter(tmp_path):
    assert len(find_occurrences(write_file(tmp_path / "a.csv", f"a|b|c\n{END}\n{END}\n"))) == 2


def test_a_token_split_by_quotes_is_found_in_the_parsed_cell(tmp_path):
    path = write_file(tmp_path / "a.csv", 'id,text\n1,"<|im_"end|>\n')
    assert load_rows(path)[0]["text"] == END
    repair_file(path)
    assert load_rows(path) == [{"id": "1", "text": ESCAPED}]


def test_titles_and_headers_are_checked_and_never_dropped(tmp_path):
    path = write_file(tmp_path / "a.csv", f"My <s> title\nid,{END}\n1,a\n2,{END}\n")
    assert find_cells(path) == [(None, "My <s> title", "<s>"), (None, END, END), (2, ESCAPED, END)]
    assert repair_file(path, drop=True).decode() == f"My &lt;s&gt; title\nid,{ESCAPED}\n1,a\n"


def test_repeated_column_names(tmp_path):
    path = write_file(tmp_path / "a.csv", f"t,t\n{END},{END}\n")
    assert repair_file(path, fields=("t",)).decode() == f"t,t\n{ESCAPED},{ESCAPED}\n"


@pytest.mark.parametrize("cell", ["<s>=1+1", "<s>+A1", "<s> -2", "<s>@SUM(A1)", "=SU<s>M(A1)"])
def test_a_repaired_cell_does_not_become_a_formula(tmp_path, cell):
    path = write_file(tmp_path / "a.csv", f"a,b\n-1,{cell}\n")
    repair_file(path, mode="scrub")
    assert load_rows(path) == [{"a": "-1", "b": "'" + cell.replace("<s>", "")}]


def test_an_emptied_cell_keeps_its_row(tmp_path):
    path = write_file(tmp_path / "a.csv", f"text\n{END}\nb\n")
    repair_file(path, mode="scrub")
    assert load_rows(path) == [{"text": ""}, {"text": "b"}]
    assert rewrite_paths(path).rows == 2


@pytest.mark.parametrize(
    ("row", "cause"), [('2,"open\n3,c', "a quote is never closed"), ("2,a,b", "row has 3 cells")]
)
def test_a_broken_row_names_its_line(tmp_path, row, cause):
    text = f"id,text\n1,{END}\n{row}\n"
    path = write_file(tmp_path / "a.csv", text)
    occurrences, errors = scan_paths(path)
    assert len(occurrences) == 1
    assert errors[0].startswith(f"{path}:3: {cause}")
    assert (rewrite_paths(path).errors[0].line, path.read_text()) == (3, text)


@pytest.mark.parametrize("text", ["", "\n\n", "\ufeff", "id,text", ",,\n"])
def test_a_table_without_rows(tmp_path, text):
    path = write_file(tmp_path / "a.csv", text)
    assert find_occurrences(path) == []
    assert rewrite_paths(path, output=tmp_path / "b.csv").rows == 0
    assert (tmp_path / "b.csv").read_bytes() == text.encode()


PARTS = [END, "<|im_", "end|>", '<|"|>', '"', ",", ";", "\t", "\n", "\r\n", "a"]
CELLS = st.lists(st.sampled_from(PARTS), max_size=4).map("".join)


@settings(max_examples=max(1, settings.default.max_examples * 2 // 3))
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_tables_agree_with_the_csv_module(tmp_path_factory, rows, delimiter, quote_all):
    table = [["id", "a", "b"], *([str(row_number), *row] for row_number, row in enumerate(rows, 1))]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(table)
    path = write_file(tmp_path_factory.getbasetemp() / "a.csv", text.getvalue())
    results = [GUARD.rows().transform(dict(zip(table[0], row, strict=True))) for row in table[1:]]
    expected = [
        (row_number, finding)
        for row_number, result in enumerate(results, 1)
        for finding in result.findings
    ]
    assert [
        (occurrence.row, occurrence.finding) for occurrence in find_occurrences(path)
    ] == expected
    assert all(
        read_stored_text(path, occurrence).replace('""', '"') == occurrence.finding.token
        for occurrence in find_occurrences(path)
    )
    # A repair refuses a TSV row whose lines each look like a row, as after a stray quote.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set("".join(row)) for row in rows))
    reader = csv.reader(
        io.StringIO(repair_file(path, force=True).decode(), newline=""), delimiter=delimiter
    )
    assert list(reader) == [table[0], *(list(result.chat.values()) for result in results)]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "table",
    ['"id","text"\n"1",7,"TOKEN"\n', "id,text\nann,7,TOKEN\nbob,8,\n", "text\n1,TOKEN\n2,b\n"],
)
def test_row_names_without_a_header_cell_as_r_writes_them(tmp_path, table, delimiter):
    text = table.replace(",", delimiter)
    path = write_file(tmp_path / "a.csv", text.replace("TOKEN", END))
    assert find_cells(path) == [(1, "text", END)]
    assert repair_file(path).decode().replace('"', "") == text.replace("TOKEN", ESCAPED).replace(
        '"', ""
    )


@pytest.mark.parametrize("closing_cell", ['a 5" disk', 'a disk of 5"'])
@pytest.mark.parametrize("options", [{}, {"drop": True}])
def test_a_stray_quote_that_spans_lines_stops_a_repair(tmp_path, closing_cell, options):
    text = f'text\tlabel\n"Good\t1\nfine\t0\n{END}\t1\n{closing_cell}\t0\nlast\t1\n'
    path = write_file(tmp_path / "a.tsv", text)
    assert [occurrence.line for occurrence in find_occurrences(path)] == [4]
    assert "a.tsv:2: a stray quote" in str(rewrite_paths(path, **options).errors[0])
    assert path.read_text() == text
    assert repair_file(path, input_format="text").decode() == text.replace(END, ESCAPED)


@pytest.mark.parametrize("cell", ['"Yes" she said TOKEN', '"TOKEN" she said'])
def test_quotes_inside_a_cell_are_preserved(tmp_path, cell):
    text = f"text\tlabel\n{cell}\t1\n"
    path = write_file(tmp_path / "a.tsv", text.replace("TOKEN", END))
    assert repair_file(path).decode() == text.replace("TOKEN", ESCAPED)


def test_thousands_of_columns_of_one_name(tmp_path):
    path = write_file(tmp_path / "a.csv", ",".join(["t"] * 8000) + "\n" + ",".join(["<s>"] * 8000))
    assert [occurrence.column for occurrence in find_occurrences(path)] == list(range(1, 32_000, 4))
    assert repair_file(path).count(b"&lt;s&gt;") == 8000

"""Parquet and Arrow files, and `clean_batch`."""

import datetime
import decimal
import gzip
import json
import pickle
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from special_token_guard import Guard, GuardError
from special_token_guard.integrations.arrow import clean_batch, refuse_intended
from support.cli import run_stg
from support.files import (
    END,
    ESCAPED,
    find_cells,
    find_occurrences,
    load_rows,
    make_chat_row,
    rewrite_paths,
    save_rows,
    scan_paths,
    write_file,
)

STRUCT = pa.struct([("at", pa.timestamp("ns", "UTC")), ("raw", pa.binary()), ("t", pa.string())])


def build_table(text):
    """Returns a table with `text` in row 3 of each column type. Row 2 is mostly null."""

    def build_column(data_type, make_value):
        return pa.array([make_value("a"), None, make_value(text), make_value("b")], data_type)

    columns = {
        "string": build_column(pa.string(), str),
        "large": build_column(pa.large_string(), str),
        "view": build_column(pa.string_view(), str),
        "category": build_column(pa.dictionary(pa.int32(), pa.string(), ordered=True), str),
        "list": build_column(pa.list_(pa.string()), lambda t: ["x", None, t]),
        "lists": build_column(pa.large_list(pa.list_(pa.string())), lambda t: [[], None, [t]]),
        "fixed": pa.array(
            [["a", "a"], ["", ""], ["x", text], ["b", "b"]], pa.list_(pa.string(), 2)
        ),
        "struct": build_column(STRUCT, lambda t: {"at": 123456789, "raw": t.encode(), "t": t}),
        "map": build_column(pa.map_(pa.string(), pa.string()), lambda t: [("k", t), (t, "v")]),
        "numbered": build_column(pa.map_(pa.int8(), pa.string()), lambda t: [(1, t), (2, "v")]),
        "json": build_column(pa.string(), lambda t: f'{{"t": "{t}"}}').cast(pa.json_()),
        "price": build_column(pa.decimal128(7, 2), lambda _: decimal.Decimal("1.10")),
        "id": pa.array([2**63 + 1, None, 3, 4], pa.uint64()),
    }
    return pa.table(columns, metadata={"huggingface": '{"info": {}}'})


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4", "brotli"])
def test_parquet_keeps_its_schema_metadata_compression_and_row_groups(tmp_path, compression):
    path, expected = tmp_path / "a.parquet", tmp_path / "expected.parquet"
    pq.write_table(build_table(END), path, compression=compression, row_group_size=2)
    pq.write_table(build_table(ESCAPED), expected, compression=compression, row_group_size=2)
    assert [field for _, field, _ in find_cells(path)] == [
        *["string", "large", "view", "category", "list.2", "lists.2.0", "fixed.1"],
        "struct.raw",
        "struct.t",
        *["map.k", f"map.{END}", "numbered.1", "json"],
    ]
    assert rewrite_paths(path).errors == []
    actual_file, expected_file = pq.ParquetFile(path), pq.ParquetFile(expected)
    assert actual_file.schema_arrow.equals(expected_file.schema_arrow, check_metadata=True)
    assert actual_file.read().drop("category") == expected_file.read().drop("category")
    assert actual_file.read()["category"].to_pylist() == ["a", None, ESCAPED, "b"]
    assert actual_file.schema.equals(expected_file.schema)
    assert actual_file.metadata.metadata == expected_file.metadata.metadata
    assert actual_file.num_row_groups == 2
    codecs = [
        file.metadata.row_group(1).column(0).compression for file in (actual_file, expected_file)
    ]
    assert codecs[0] == codecs[1]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": {"t.list.element": "zstd", "price": "gzip"}},
        {"use_compliant_nested_type": False},
        {"store_decimal_as_integer": True, "store_schema": False},
        {"version": "1.0"},
    ],
)
def test_parquet_keeps_the_options_of_other_writers(tmp_path, options):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": [[END]], "price": [decimal.Decimal("1.5")]}), path, **options)

    def read_storage_options():
        metadata = pq.read_metadata(path)
        chunks = map(metadata.row_group(0).column, range(2))
        chunks = [
            (chunk.path_in_schema, chunk.physical_type, chunk.compression) for chunk in chunks
        ]
        return chunks, metadata.format_version, metadata.metadata

    before = read_storage_options()
    assert rewrite_paths(path).repaired == 1
    assert read_storage_options() == before


@pytest.mark.parametrize(
    "timestamps",
    [pa.array([datetime.datetime(9999, 12, 31)]), pa.array([123456789], pa.timestamp("ns"))],
)
def test_int96_timestamps_keep_their_range_and_their_precision(tmp_path, timestamps):
    path = tmp_path / "a.parquet"
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"t": [END], "when": timestamps}), path, **options)
    assert rewrite_paths(path).repaired == 1
    file = pq.ParquetFile(path, coerce_int96_timestamp_unit=timestamps.type.unit)
    assert file.schema.column(1).physical_type == "INT96"
    assert file.read()["when"].chunk(0).equals(timestamps)


def test_a_token_in_a_column_name_is_an_error(tmp_path):
    pq.write_table(pa.table({"meta": [{END: 1}]}), tmp_path / "a.parquet")
    assert "rename it" in scan_paths(tmp_path / "a.parquet")[1][0]


def test_parquet_without_rows_or_text(tmp_path):
    for rows in (build_table("a").slice(0, 0), pa.table({"n": [1, 2]})):
        pq.write_table(rows, tmp_path / "a.parquet")
        assert find_occurrences(tmp_path / "a.parquet") == []
        assert rewrite_paths(tmp_path / "a.parquet").rows == len(rows)


def test_parquet_is_not_written_to_standard_output(tmp_path):
    pq.write_table(build_table(END), tmp_path / "a.parquet")
    result = run_stg("escape", tmp_path / "a.parquet")
    assert (result.returncode, result.stdout) == (1, b"")


def test_parquet_is_never_wrapped_in_gzip(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": [END], "raw": [b"\xff"]}), path)
    with pytest.raises(GuardError, match="its own compression"):
        rewrite_paths(path, output=tmp_path / "out.gz")
    rewrite_paths(path, quarantine=tmp_path / "bad.gz")
    quarantined = json.loads(gzip.decompress((tmp_path / "bad.gz").read_bytes()))
    assert quarantined == {"t": END, "raw": "/w=="}


@pytest.mark.parametrize("start", [0, 1, 2])
def test_clean_batch_changes_only_text_even_in_a_slice(start):
    assert clean_batch(build_table(END)[start:]).equals(
        build_table(ESCAPED)[start:], check_metadata=True
    )


def test_clean_batch_drops_rows_and_lists_findings():
    batch = pa.RecordBatch.from_pylist([make_chat_row("a"), make_chat_row(f"b {END}", "<think>")])
    assert clean_batch(batch, drop=True) == batch[:1]
    expected_finding = {
        "field": "messages.0.content",
        "token": END,
        "family": "chatml",
        "severity": "high",
    }
    findings = clean_batch(batch, findings_column="found")["found"].to_pylist()
    assert findings == [[], [{**expected_finding, "index": 2, "length": 10}]]


def test_clean_batch_is_picklable_with_its_options():
    clean = partial(clean_batch, guard=Guard(tokens=["@@"]), mode="scrub", fields=["a"])
    batch = pickle.loads(pickle.dumps(clean))(pa.table({"a": ["x@@y"], "b": ["@@"]}))
    assert batch.to_pylist() == [{"a": "xy", "b": "@@"}]


@pytest.mark.parametrize("size", [1, 5, 1000, 2005])
def test_clean_batch_gives_a_row_the_same_result_in_any_batch(size):
    rows = [{"text": "fine", "note": None}] * 2000 + [{"text": END, "note": "a"}] * 5
    batches = pa.Table.from_pylist(rows).to_batches(size)[-5:]
    cleaned = pa.Table.from_batches([clean_batch(b, fields=["text", "note"]) for b in batches])
    assert cleaned["text"].to_pylist()[-5:] == [ESCAPED] * 5


def test_intended_markup_is_detected_over_the_whole_dataset():
    dataset = pa.table({"output": ["a"] * 1000 + ["<think>a"] * 200})
    with pytest.raises(GuardError, match=r"allow=\{'output': \['<think>'\]\}"):
        refuse_intended(dataset.to_batches(10))
    refuse_intended(dataset, allow={"output": ["<think>"]})
    refuse_intended(dataset[:1005].to_batches(1000))
    with pytest.warns(UserWarning, match="force=True"):
        assert clean_batch(dataset) == clean_batch(dataset, force=True) != dataset
    assert clean_batch(dataset, allow={"output": ["<think>"]}) == dataset


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"text": [END]}, {}, "takes an Arrow batch"),
        (pa.table({"text": [END]}), {"fields": ["txet"]}, "no field"),
        (pa.table({"text": ["a"]}), {"mode": "unescape"}, "unknown mode"),
        (pa.table({"text": ["a"]}), {"findings_column": "text"}, "already"),
    ],
)
def test_clean_batch_refusals(batch, options, message):
    with pytest.raises(GuardError, match=message):
        clean_batch(batch, **options)


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("opener", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_keeps_its_layout_schema_batches_and_compression(tmp_path, opener, compression):
    def write_arrow(path, text):
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with opener(path, build_table(text).schema, options=options) as file:
            file.write_table(build_table(text), 2)
        return path.read_bytes()

    def read_arrow(data):
        return (pa.ipc.open_file if opener is pa.ipc.new_file else pa.ipc.open_stream)(
            data
        ).read_all()

    path, expected = tmp_path / "a.arrow", write_arrow(tmp_path / "b.arrow", ESCAPED)
    write_arrow(path, END)
    assert {row for row, _, _ in find_cells(path)} == {3}
    assert rewrite_paths(path).errors == []
    data = path.read_bytes()
    assert read_arrow(data).equals(read_arrow(expected), check_metadata=True)
    assert list(map(len, read_arrow(data).to_batches())) == [2, 2]
    for magic_number in b'\4"M\x18', b"\x28\xb5\x2f\xfd":
        assert (magic_number in data) == (magic_number in expected)


def test_a_second_arrow_stream_in_one_file_is_an_error(tmp_path):
    clean, dirty = (save_rows(tmp_path / "a.arrow", [{"t": t}]).read_bytes() for t in ("a", END))
    assert "one stream" in scan_paths(write_file(tmp_path / "a.arrow", clean + dirty))[1][0]


def test_compressed_arrow_is_scanned_and_not_repaired(tmp_path):
    data = gzip.compress(save_rows(tmp_path / "a.arrow", [{"t": END}]).read_bytes())
    path = write_file(tmp_path / "a.arrow.gz", data)
    assert find_cells(path) == [(1, "t", END)]
    assert "unpack it" in str(rewrite_paths(path).errors[0])


def test_text_stored_as_bytes_is_repaired_and_an_image_is_not(tmp_path):
    image = b"\x89PNG\r\n\x1a\n\0\0<s>\xff"
    stored = [END.encode(), b"caf\xe9 " + END.encode(), image, b"", None]
    path = save_rows(tmp_path / "a.parquet", [{"t": cell} for cell in stored])
    report = json.loads(run_stg("scan", "--json", path).stdout)
    assert [finding["row"] for finding in report["findings"]] == [1, 2]
    assert report["skipped"] == [{"path": str(path), "reason": "binary column"}]
    rewrite_paths(path)
    stored[:2] = ESCAPED.encode(), b"caf\xe9 " + ESCAPED.encode()
    assert [row["t"] for row in load_rows(path)] == stored


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("name", ["a.parquet", "a.ipc", "batch"])
def test_polars_reads_its_enums_and_categories_after_a_repair(tmp_path, name, drop):
    def build_frame(text):
        values = ["é"] * 5000 + [text, "z", None]
        enum = pl.Enum(["z", text, "é"])
        columns = {"e": values, "c": values, "s": values, "l": [[value] for value in values]}
        return pl.DataFrame(columns, {"e": enum, "c": pl.Categorical, "s": str, "l": pl.List(enum)})

    path = tmp_path / name
    if name == "batch":
        cleaned = pl.from_arrow(clean_batch(build_frame(END).to_arrow(), drop=drop))
    else:
        file_format = path.suffix[1:]
        getattr(build_frame(END), f"write_{file_format}")(path)
        assert rewrite_paths(path, drop=drop).errors == []
        cleaned = getattr(pl, f"read_{file_format}")(path)
    expected = build_frame(ESCAPED).filter(pl.col("s").ne_missing(ESCAPED) | (not drop))
    assert cleaned.schema == expected.schema
    assert cleaned.to_dicts() == expected.to_dicts()


def test_a_field_name_that_only_some_rows_join_to_a_token_is_not_repaired(tmp_path):
    call = {"function": {"name": "run", "arguments": {"<|im_": "end|>"}}}
    rows = [{"messages": [{"role": "assistant", "tool_calls": [call]}]}]
    path = save_rows(tmp_path / "a.parquet", rows)
    assert find_cells(path) == find_cells(save_rows(tmp_path / "a.jsonl", rows)) != []
    errors = rewrite_paths(path).errors
    assert "rename it" in str(errors[0]) if errors else find_occurrences(path) == []


def test_a_batch_may_lack_a_standard_role_but_not_a_column():
    rows = pa.Table.from_pylist([make_chat_row(END), {"messages": []}, {"messages": None}])
    for batch in rows, rows[1:], rows[:0]:
        assert clean_batch(batch, fields=["tool"]) == batch
        with pytest.raises(GuardError, match=r"messages\.content"):
            clean_batch(batch, fields=["content"])


@pytest.mark.parametrize("drop", [False, True])
def test_string_views_do_not_multiply_a_files_size(tmp_path, drop):
    texts = [f"{n} " * 100 + END * (n % 100 == 0) for n in range(10_000)]
    frame = pl.DataFrame({"t": texts, "nested": [[{"t": text}] for text in texts]})
    frame.write_ipc(path := tmp_path / "a.ipc")
    size = path.stat().st_size
    assert rewrite_paths(path, drop=drop).errors == []
    assert path.stat().st_size < 1.1 * size
    expected = [text.replace(END, ESCAPED) for text in texts if not (drop and END in text)]
    assert pl.read_ipc(path).rows() == [(text, [{"t": text}]) for text in expected]


def test_a_repaired_category_may_merge_with_another(tmp_path):
    column = pa.array([END, "a", ESCAPED, None] + ["a"] * 5000).dictionary_encode()
    with pa.ipc.new_file(path := tmp_path / "a.feather", pa.table({"c": column}).schema) as file:
        file.write_table(pa.table({"c": column}), 1000)
    assert rewrite_paths(path).errors == []
    assert [row["c"] for row in load_rows(path)] == [ESCAPED, "a", ESCAPED, None] + ["a"] * 5000


def _patch_footer(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def test_parquet_whose_footer_says_0_rows_is_read_and_repaired(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": ["a"] * 50 + [END]}), path)
    _patch_footer(path, b"\x16\x66\x19\x1c\x19", b"\x16\x00\x19\x1c\x19")  # Thrift's 51 is 0x66
    assert pq.read_metadata(path).num_rows == 0
    assert find_cells(path) == [(51, "t", END)]
    assert rewrite_paths(path).repaired == 1
    assert pq.read_table(path)["t"].to_pylist() == ["a"] * 50 + [ESCAPED]


def test_parquet_with_the_deprecated_lz4_codec_is_repaired(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": [END]}), path, compression="lz4")
    _patch_footer(path, b"\x01t\x15\x0e", b"\x01t\x15\x0a")  # codec 7 (LZ4_RAW) becomes 5 (LZ4)
    assert rewrite_paths(path).errors == []
    assert pq.read_table(path)["t"].to_pylist() == [ESCAPED]


def test_running_out_of_memory_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def fail_allocation(*_, **__):
        raise pa.ArrowMemoryError("malloc of size 64 failed")

    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": [END]}), path)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", fail_allocation)
    assert str(rewrite_paths(path).errors[0]).endswith("failed); try fewer --jobs")

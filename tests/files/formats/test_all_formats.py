"""Behavior that is common to all dataset formats."""

import json
import multiprocessing.forkserver
import subprocess
import sys
from types import ModuleType

import pytest

import special_token_guard
from special_token_guard import Guard, GuardError
from special_token_guard.files import pool
from support.cli import run_stg
from support.files import (
    COMPRESSORS,
    END,
    ESCAPED,
    find_cells,
    find_occurrences,
    format_jsonl,
    list_file_names,
    load_rows,
    make_chat_row,
    rewrite_paths,
    save_rows,
    scan_paths,
    write_file,
)
from support.sizes import select_size

TEXT_EXTENSIONS = [
    name + suffix for name in ("json", "jsonl", "csv", "tsv") for suffix in ("", ".gz", ".zst")
]
ALL_EXTENSIONS = [
    *TEXT_EXTENSIONS,
    "parquet",
    "arrow",
    "feather",
    "jsonl.xz",
    "csv.bz2",
    "JSONL.GZ",
    "Csv",
]
UNCOMPRESSED_EXTENSIONS = ["json", "jsonl", "csv", "tsv", "parquet", "arrow", "feather"]
NESTED_EXTENSIONS = ["json", "jsonl", "parquet", "arrow"]
ROWS = [
    {"id": "1", "text": 'clean, "quoted"\nline é', "note": "a && b"},
    {"id": "2", "text": f'say "hi"\n{END} 😀', "note": ""},
    {"id": "3", "text": "clean", "note": 'x <｜User｜> <|"|> <|im_\u200bend|>'},
    {"id": "4", "text": "ends in <|im_", "note": "x"},
]


@pytest.fixture
def empty_main_module(monkeypatch):
    """Keeps each new worker from importing pytest, which is `__main__`."""
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))


@pytest.fixture(scope="module")
def forkserver_context(tmp_path_factory):
    """A `multiprocessing` context whose workers inherit PyArrow and the file modules."""
    context = multiprocessing.get_context("forkserver")
    prefixes = "support.files", "special_token_guard.chat", "special_token_guard.files"
    # The sample scan imports the modules that are loaded on first use.
    find_occurrences(save_rows(tmp_path_factory.mktemp("preload") / "data.jsonl", ROWS))
    modules = [name for name in sys.modules if name.startswith(prefixes)]
    context.set_forkserver_preload([*modules, "special_token_guard.files.workers"])
    yield context
    multiprocessing.forkserver._forkserver._stop()  # there is no public equivalent


@pytest.fixture
def preloaded_workers(monkeypatch, forkserver_context, empty_main_module):
    """Starts workers from the fork server. Under pytest, which has threads, `Pool` spawns them."""
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: forkserver_context)


@pytest.mark.parametrize("extension", ALL_EXTENSIONS)
def test_same_findings(tmp_path, extension):
    occurrences = find_occurrences(save_rows(tmp_path / f"data.{extension}", ROWS))
    assert [
        (occurrence.row, occurrence.field, occurrence.finding.index, occurrence.finding.token)
        for occurrence in occurrences
    ] == [
        (2, "text", 9, END),
        (3, "note", 2, "<｜User｜>"),
        (3, "note", 11, '<|"|>'),
        (3, "note", 17, "<|im_\u200bend|>"),
    ]
    assert (occurrences[0].before, occurrences[0].after) == ("", " 😀")


@pytest.mark.parametrize("mode", ["escape", "scrub", "redact", "reversible"])
@pytest.mark.parametrize("extension", ALL_EXTENSIONS)
def test_repair(tmp_path, extension, mode):
    path = save_rows(tmp_path / f"data.{extension}", ROWS)
    stats = rewrite_paths(path, mode=mode)
    assert (stats.errors, stats.rows, stats.repaired, stats.replaced) == ([], 4, 2, 4)
    assert stats.tokens["text", END, "turn"] == 1
    transform = Guard().transform
    assert load_rows(path) == [
        {key: transform(value, mode=mode).text for key, value in row.items()} for row in ROWS
    ]
    assert find_occurrences(path) == []


@pytest.mark.parametrize("extension", UNCOMPRESSED_EXTENSIONS)
def test_unescape_restores_the_rows(tmp_path, extension):
    rows = [*ROWS, {"id": "5", "text": ESCAPED, "note": ""}]
    path = save_rows(tmp_path / f"data.{extension}", rows)
    rewrite_paths(path, mode="reversible")
    assert find_occurrences(path) == []
    rewrite_paths(path, mode="unescape")
    assert load_rows(path) == rows


@pytest.mark.parametrize("extension", UNCOMPRESSED_EXTENSIONS)
def test_a_clean_file_is_copied_verbatim_and_not_replaced_in_place(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", ROWS[:1])
    inode = path.stat().st_ino
    assert rewrite_paths(path, output=tmp_path / f"copy.{extension}").changed == 0
    assert (tmp_path / f"copy.{extension}").read_bytes() == path.read_bytes()
    assert (rewrite_paths(path).files, path.stat().st_ino) == (1, inode)


@pytest.mark.parametrize("quarantine_format", ["same", "jsonl", "json"])
@pytest.mark.parametrize("extension", [*UNCOMPRESSED_EXTENSIONS, "jsonl.gz", "csv.zst", "json.bz2"])
def test_quarantine_and_output_partition_the_rows(tmp_path, extension, quarantine_format):
    path = save_rows(tmp_path / f"data.{extension}", ROWS)
    quarantine = tmp_path / f"bad.{extension if quarantine_format == 'same' else quarantine_format}"
    stats = rewrite_paths(path, quarantine=quarantine)
    assert (stats.errors, stats.rows, stats.repaired, stats.dropped) == ([], 4, 0, 2)
    assert (load_rows(path), load_rows(quarantine)) == ([ROWS[0], ROWS[3]], ROWS[1:3])


@pytest.mark.parametrize(
    "extension", [*UNCOMPRESSED_EXTENSIONS, *(f"jsonl.{suffix}" for suffix in COMPRESSORS)]
)
def test_dropping_every_row_leaves_a_valid_file(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", ROWS[1:3])
    assert rewrite_paths(path, drop=True).dropped == 2
    assert load_rows(path) == []
    assert path.stat().st_size or extension == "jsonl"


@pytest.mark.parametrize("extension", UNCOMPRESSED_EXTENSIONS)
def test_fields_and_allow(tmp_path, extension):
    rows = [{"a": END, "b": END + "<s>", "c": END}]
    path = save_rows(tmp_path / f"data.{extension}", rows)
    assert find_cells(path, fields=("b",)) == [(1, "b", END), (1, "b", "<s>")]
    rewrite_paths(path, fields=("a", "b"), allow={"b": (END,)})
    assert load_rows(path) == [{"a": ESCAPED, "b": END + "&lt;s&gt;", "c": END}]


@pytest.mark.parametrize("extension", UNCOMPRESSED_EXTENSIONS)
def test_a_misspelt_field_is_an_error_and_writes_nothing(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", ROWS)
    assert "'txet'" in scan_paths(path, fields=("txet",))[1][0]
    stats = rewrite_paths(path, fields=("note", "txet"), output=tmp_path / f"out.{extension}")
    assert "'txet'" in str(stats.errors[0])
    assert list_file_names(tmp_path) == [path.name]


@pytest.mark.parametrize("extension", NESTED_EXTENSIONS)
def test_chat_rows_keep_the_assistants_reasoning(tmp_path, extension):
    answer = "<think>hm</think>Yes."
    rows = [make_chat_row("<think>", answer), make_chat_row("Hello", answer + END)]
    path = save_rows(tmp_path / f"data.{extension}", rows)
    assert find_cells(path) == [
        (1, "messages.0.content", "<think>"),
        (2, "messages.1.content", END),
    ]
    rewrite_paths(path)
    assert load_rows(path) == [
        make_chat_row("&lt;think&gt;", answer),
        make_chat_row("Hello", answer + ESCAPED),
    ]


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_flat_rows_get_the_full_chat_traversal(tmp_path, extension):
    rows = [
        {"role": "assistant", "content": "<think>a</think>", "note": ""},
        {"role": "end", "content": "a", "note": ""},
        {"role": "user", "content": "<|im_", "note": "end|>"},
    ]
    path = save_rows(tmp_path / f"data.{extension}", rows)
    assert find_cells(path) == [(2, "role", "end"), (3, "content", "<|im_")]
    assert (rewrite_paths(path).repaired, find_occurrences(path), load_rows(path)[0]) == (
        2,
        [],
        rows[0],
    )


@pytest.mark.parametrize("extension", NESTED_EXTENSIONS)
def test_sharegpt_rows(tmp_path, extension):
    turns = [{"from": "human", "value": END}, {"from": "gpt", "value": "<think>a</think>b"}]
    path = save_rows(tmp_path / f"data.{extension}", [{"conversations": turns}])
    assert find_cells(path) == [(1, "conversations.0.value", END)]


@pytest.mark.parametrize("extension", NESTED_EXTENSIONS)
def test_a_token_split_over_parts_is_repaired(tmp_path, extension):
    parts = [{"type": "text", "text": "hi <|im_"}, {"type": "text", "text": "end|> there"}]
    path = save_rows(
        tmp_path / f"data.{extension}", [{"messages": [{"role": "user", "content": parts}]}]
    )
    assert {occurrence.row for occurrence in find_occurrences(path)} == {1}
    rewrite_paths(path)
    joined = "".join(part["text"] for part in load_rows(path)[0]["messages"][0]["content"])
    assert END not in joined
    assert joined.endswith(" there")


@pytest.mark.parametrize("extension", [*UNCOMPRESSED_EXTENSIONS, "jsonl.gz", "csv.zst", "json.bz2"])
@pytest.mark.usefixtures("preloaded_workers")
def test_a_large_file_keeps_its_order_with_workers(tmp_path, extension):
    row_count = select_size(local=4000, full=10_000)  # both exceed `pool.MIN_PARALLEL_BYTES` bytes
    jobs = select_size(local=2, full=3)
    rows = [
        {"id": str(index), "text": f'line "{index}"\n' + "words " * 150 + "é"}
        for index in range(row_count)
    ]
    for row in rows[::97]:
        row["text"] += END
    path = save_rows(tmp_path / f"data.{extension}", rows)
    occurrences = find_occurrences(path, jobs=jobs)
    assert [occurrence.row for occurrence in occurrences] == list(range(1, row_count + 1, 97))
    assert occurrences == find_occurrences(path, jobs=1)
    stats = rewrite_paths(path, jobs=jobs, quarantine=tmp_path / "bad.jsonl")
    assert (stats.rows, stats.dropped) == (row_count, len(rows[::97]))
    assert load_rows(path) == [row for row in rows if END not in row["text"]]
    assert load_rows(tmp_path / "bad.jsonl") == rows[::97]


@pytest.mark.parametrize(
    "extension", ["json", "jsonl", "csv", "jsonl.gz", "tsv.zst", "csv.xz", "parquet", "arrow"]
)
def test_standard_input(tmp_path, extension):
    data = save_rows(tmp_path / f"data.{extension}", ROWS).read_bytes()
    report = json.loads(run_stg("scan", "--json", "--input-format", extension, stdin=data).stdout)
    assert [(finding["row"], finding["field"]) for finding in report["findings"]] == [
        (2, "text"),
        *[(3, "note")] * 3,
    ]
    output = tmp_path / f"out.{extension}"
    result = run_stg("escape", "--input-format", extension, "-o", output, stdin=data)
    assert b"4 rows read, 2 repaired, 0 dropped" in result.stderr
    assert load_rows(output)[1]["text"] == f'say "hi"\n{ESCAPED} 😀'


@pytest.mark.parametrize(
    "extension", [*(f"jsonl.{suffix}" for suffix in COMPRESSORS), "parquet", "arrow", "feather"]
)
def test_a_truncated_file_is_an_error_and_is_unchanged(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", ROWS)
    truncated = write_file(path, path.read_bytes()[:-14]).read_bytes()
    assert "is not a whole" in scan_paths(path)[1][0]
    assert "is not a whole" in str(rewrite_paths(path).errors[0])
    assert (list_file_names(tmp_path), path.read_bytes()) == ([path.name], truncated)


@pytest.mark.parametrize("extension", [f"jsonl.{suffix}" for suffix in COMPRESSORS])
def test_concatenated_compressed_files(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", ROWS[:2])
    assert [
        occurrence.row for occurrence in find_occurrences(write_file(path, path.read_bytes() * 3))
    ] == [
        2,
        4,
        6,
    ]
    write_file(path, path.read_bytes() + b"more " + END.encode())
    assert "is not a whole" in scan_paths(path)[1][0]


def test_the_output_extension_sets_compression_but_not_format(tmp_path):
    path = write_file(tmp_path / "data.jsonl", format_jsonl([{"a": END}]))
    rewrite_paths(path, output=tmp_path / "out.jsonl.gz")
    assert load_rows(tmp_path / "out.jsonl.gz") == [{"a": ESCAPED}]
    with pytest.raises(GuardError, match="not converted"):
        rewrite_paths(path, output=tmp_path / "out.csv")


@pytest.mark.parametrize("extension", ["jsonl.gz", "csv", "jsonl.zst", "parquet"])
def test_without_the_data_extra(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", ROWS)
    import_directory = tmp_path / "bare"
    import_directory.mkdir()
    (import_directory / "special_token_guard").symlink_to(special_token_guard.__path__[0])
    command = [sys.executable, "-S", "-m", "special_token_guard", "escape", "--in-place", path]
    result = subprocess.run(
        command, cwd=import_directory, capture_output=True, text=True, timeout=60
    )
    if extension == "parquet":
        assert (result.returncode, load_rows(path)) == (1, ROWS)
        assert "[data]" in result.stderr
    else:
        assert (result.returncode, find_occurrences(path)) == (0, [])


@pytest.mark.parametrize("extension", NESTED_EXTENSIONS)
def test_a_name_in_fields_must_select_something(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", [make_chat_row(END)])
    for name in "messages", "messages.content", "user":
        assert find_cells(path, fields=(name,)) == [(1, "messages.0.content", END)]
    for name in "content", "human":
        occurrences, errors = scan_paths(path, fields=(name,))
        assert occurrences or "messages.content" in errors[0]


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet", "arrow"])
def test_an_all_null_column_is_still_a_field(tmp_path, extension):
    path = save_rows(tmp_path / f"data.{extension}", [{"a": "x", "b": None}])
    assert find_cells(path, fields=("b",)) == []


@pytest.mark.usefixtures("preloaded_workers")
def test_a_field_may_first_appear_late_and_in_another_file(tmp_path):
    without_field = save_rows(tmp_path / "a.jsonl", [{"a": "x" * 1000}] * 3000)
    with_field = save_rows(tmp_path / "b.jsonl", [{"a": "x" * 1000}] * 3000 + [{"b": END}])
    assert find_cells(without_field, with_field, fields=("b",), jobs=2) == [(3001, "b", END)]


@pytest.mark.parametrize("extension", ["jsonl.gz", "txt"])
@pytest.mark.usefixtures("preloaded_workers")
def test_findings_that_exceed_a_workers_result_limit(tmp_path, extension):
    # 40,000 findings in a file exceed the limit. Locally, only the first file has that many.
    token_row_counts = [2000, select_size(local=1, full=2000)]
    paths = []
    for index, row_count in enumerate(token_row_counts):
        rows = [{"t": f"{END} " * 20}] * row_count + [{"t": "x" * 1000}] * 1000
        data = format_jsonl(rows).encode()
        data = COMPRESSORS["gz"].compress(data, 0) if extension.endswith("gz") else data
        paths.append(write_file(tmp_path / f"{index}.{extension}", data))
    occurrences = find_occurrences(*paths, jobs=2)
    assert len(occurrences) == 20 * sum(token_row_counts)
    assert occurrences == find_occurrences(*paths, jobs=1)


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.usefixtures("empty_main_module")
def test_workers_that_are_spawned_as_on_macos_and_windows(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(pool, "_START_METHOD", "spawn")
    rows = [{"t": f"{index} " * 200 + END * (index % 1000 == 0)} for index in range(5000)]
    paths = [save_rows(tmp_path / f"{index}.{extension}", rows) for index in range(2)]
    assert len(find_occurrences(paths[0], jobs=2, fields=("t",))) == 5
    assert rewrite_paths(*paths, jobs=2).repaired == 10

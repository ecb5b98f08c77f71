"""An output is complete, and no metadata describes the old content of a changed file."""

import gzip
import hashlib
import json
import os

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import yaml

from support.cli import run_stg
from support.files import END, ESCAPED, list_file_names, save_rows, write_file

ROWS = [{"text": f"a{END}"}] + [{"text": "b"}] * 9
OUTPUTS = pytest.mark.parametrize(("flags", "name"), [("--in-place", "data"), ("-o out/", "out")])


def _make_info(config, **counts):
    splits = [{"name": name, "num_examples": count} for name, count in counts.items()]
    return {"config_name": config, "splits": splits, "dataset_size": 9}


def _write_hub_layout(directory):
    for config in "en", "de":
        (directory / config).mkdir(parents=True)
        save_rows(directory / config / "train-00000.parquet", ROWS if config == "en" else ROWS[1:])
        save_rows(directory / config / "test-00000.parquet", ROWS[1:4])
    infos = [_make_info("en", train=10, test=3), _make_info("de", train=9, test=3)]
    card = yaml.dump({"dataset_info": infos, "license": "mit"})
    write_file(directory / "README.md", f"---\n{card}---\n# Title\n")
    legacy = {i["config_name"]: {"splits": {s["name"]: s for s in i["splits"]}} for i in infos}
    write_file(directory / "dataset_infos.json", json.dumps(legacy))


def _load_card(directory):
    return yaml.safe_load((directory / "README.md").read_text().split("---")[1])


@OUTPUTS
def test_split_sizes_are_updated(tmp_path, flags, name):
    _write_hub_layout(tmp_path / "data")
    assert run_stg("escape", "data", "--drop", *flags.split(), cwd=tmp_path).code == 0
    infos = [_make_info("en", train=9, test=3), _make_info("de", train=9, test=3)]
    assert _load_card(tmp_path / name) == {"dataset_info": infos, "license": "mit"}
    legacy = json.loads((tmp_path / name / "dataset_infos.json").read_text())
    assert legacy["en"]["splits"]["train"]["num_examples"] == 9


def test_split_sizes_that_cannot_be_verified_are_removed(tmp_path):
    _write_hub_layout(tmp_path)
    assert run_stg("escape", tmp_path / "en/train-00000.parquet", "--drop", "--in-place").code == 0
    assert _load_card(tmp_path)["dataset_info"][0] == {"config_name": "en", "dataset_size": 9}


def test_a_shard_is_not_counted_for_another_split_or_config_of_equal_size(tmp_path):
    path = save_rows(write_file(tmp_path / "data/train-0.jsonl", ""), ROWS)
    infos = [_make_info("default", train=10, test=10), _make_info("en", train=10)]
    write_file(tmp_path / "README.md", f"---\n{yaml.dump({'dataset_info': infos})}---\n")
    assert run_stg("escape", path, "--drop", "--in-place").code == 0
    assert ["splits" in info for info in _load_card(tmp_path)["dataset_info"]] == [False, False]


def test_the_download_size_follows_a_repair_and_the_standalone_card_is_updated(tmp_path):
    path = save_rows(tmp_path / "train.jsonl", ROWS)
    info = _make_info("default", train=10) | {"download_size": path.stat().st_size}
    card = write_file(tmp_path / ".huggingface.yaml", yaml.dump({"dataset_info": info}))
    assert run_stg("escape", tmp_path, "--in-place").code == 0
    expected = info | {"download_size": path.stat().st_size}
    assert yaml.safe_load(card.read_text())["dataset_info"] == expected != info


def test_row_counts_in_flow_style_are_an_error(tmp_path):
    save_rows(tmp_path / "train.jsonl", ROWS)
    info = json.dumps(_make_info("default", train=10))
    write_file(tmp_path / "README.md", f"---\ndataset_info: {info}\n---\n")
    result = run_stg("escape", tmp_path, "--drop", "--in-place")
    assert result.code == 1 and "README.md: describes a changed file" in result.err


@OUTPUTS
def test_a_saved_dataset_gets_a_new_fingerprint_and_loses_its_caches(tmp_path, flags, name):
    state = {"_fingerprint": "0" * 16, "_data_files": [{"filename": "data-0.arrow"}]}
    write_file(tmp_path / "data/state.json", json.dumps(state))
    write_file(tmp_path / "data/dataset_info.json", "{}")
    save_rows(tmp_path / "data/data-0.arrow", ROWS)
    save_rows(tmp_path / "data/cache-12ab.arrow", ROWS[:1] * 10)
    assert run_stg("escape", "data", *flags.split(), cwd=tmp_path).code == 0
    assert list_file_names(tmp_path / name) == ["data-0.arrow", "dataset_info.json", "state.json"]
    assert json.loads((tmp_path / name / "state.json").read_text())["_fingerprint"] != "0" * 16


@OUTPUTS
def test_checksums_are_updated_and_stale_indexes_removed(tmp_path, flags, name):
    def format_sums(directory):
        return "".join(
            f"{hashlib.sha256((directory / shard).read_bytes()).hexdigest()}  {shard}\n"
            for shard in ("a.jsonl", "b.jsonl", "c.txt.gz")
        )

    directory = tmp_path / "data"
    write_file(directory / "c.txt.gz", gzip.compress(b"clean", mtime=5))
    for shard, rows in ("a.jsonl", ROWS), ("b.jsonl", ROWS[1:]):
        save_rows(directory / shard, rows)
        write_file(directory / f".{shard}.crc", b"crc\0\0\0\2\0\xff\xfe\1\2")
        write_file(directory / f"{shard}.idx", b"\0\0\0\7")
    write_file(directory / "SHA256SUMS", format_sums(directory))
    write_file(
        directory / "a.jsonl.md5", hashlib.md5((directory / "a.jsonl").read_bytes()).hexdigest()
    )
    expected = sorted({*list_file_names(directory)} - {".a.jsonl.crc", "a.jsonl.idx"})
    assert run_stg("escape", "data", *flags.split(), cwd=tmp_path).code == 0
    output = tmp_path / name
    assert list_file_names(output) == expected
    assert (output / "SHA256SUMS").read_text() == format_sums(output)
    digest = hashlib.md5((output / "a.jsonl").read_bytes()).hexdigest()
    assert (output / "a.jsonl.md5").read_text() == digest


@OUTPUTS
def test_the_parquet_summary_is_rebuilt(tmp_path, flags, name):
    table = pa.Table.from_pylist([row | {"part": n % 2} for n, row in enumerate(ROWS)])
    footers = []
    pq.write_to_dataset(table, tmp_path / "data", ["part"], metadata_collector=footers)
    pq.write_metadata(table.drop("part").schema, tmp_path / "data/_metadata", footers)
    assert run_stg("escape", "data", *flags.split(), cwd=tmp_path).code == 0
    loaded = pa.dataset.parquet_dataset(tmp_path / name / "_metadata").to_table()
    assert sorted(loaded["text"].to_pylist()) == [f"a{ESCAPED}", *"b" * 9]


@pytest.mark.parametrize("arguments", ["data", "data/a.jsonl", "data --include *.jsonl"])
def test_relative_media_paths_resolve_in_the_output_directory(tmp_path, arguments):
    write_file(tmp_path / "data/images/1.png", b"\x89PNG\r\n")
    write_file(tmp_path / "outside.png", b"\x89PNG\r\n")
    save_rows(tmp_path / "data/a.jsonl", [{"images": ["./images/1.png", "../outside.png"]}, *ROWS])
    assert run_stg("escape", *arguments.split(), "-o", "out/clean/", cwd=tmp_path).code == 0
    assert (tmp_path / "out/clean/images/1.png").read_bytes() == b"\x89PNG\r\n"
    assert list_file_names(tmp_path / "out") == ["clean"]


def test_a_linked_directory_stays_linked_and_an_excluded_file_is_omitted(tmp_path):
    write_file(tmp_path / "store/1.png", b"\x89PNG\r\n")
    write_file(tmp_path / "data/weights.bin", b"\0")
    save_rows(tmp_path / "data/a.jsonl", ROWS)
    os.symlink("../store", tmp_path / "data/images")
    for _ in range(2):
        assert run_stg("escape", "data", "--exclude=*.bin", "-o", "out", cwd=tmp_path).code == 0
    assert list_file_names(tmp_path / "out") == ["a.jsonl", "images"]
    assert (tmp_path / "out/images/1.png").exists()

"""Repaired directories, loaded by the libraries that wrote them."""

import json

import pytest
import yaml

from support import smollm
from support.cli import run_stg
from support.files import END, ESCAPED, save_rows, write_file

pytestmark = pytest.mark.heavy

TEXTS = [f"a{END}", *"bcdefghij"]
OUTPUTS = pytest.mark.parametrize(("flags", "name"), [("--in-place", "data"), ("-o out/", "out")])


def _measure_text(row):
    return {"length": len(row["text"])}


@OUTPUTS
def test_map_after_a_repair_uses_the_new_text(tmp_path, flags, name):
    datasets = pytest.importorskip("datasets")
    train = datasets.Dataset.from_dict({"text": TEXTS}, split="train")
    datasets.DatasetDict(train=train).save_to_disk(tmp_path / "data")
    assert datasets.load_from_disk(tmp_path / "data").map(_measure_text)["train"][0]["length"] == 11
    assert run_stg("escape", "data", *flags.split(), cwd=tmp_path).code == 0
    row = datasets.load_from_disk(tmp_path / name).map(_measure_text)["train"][0]
    assert row == {"text": f"a{ESCAPED}", "length": 17}


@OUTPUTS
@pytest.mark.parametrize("card_name", ["README.md", "dataset_infos.json"])
def test_a_hub_layout_loads_after_rows_are_dropped(tmp_path, flags, name, card_name):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "data/data").mkdir(parents=True)
    splits = []
    for split, texts in ("train", TEXTS), ("test", TEXTS[:4]):
        rows = [{"text": text} for text in texts]
        save_rows(tmp_path / f"data/data/{split}-00000-of-00001.parquet", rows)
        splits.append({"name": split, "num_bytes": 50, "num_examples": len(rows)})
    card = f"---\n{yaml.dump({'dataset_info': {'splits': splits}})}---\n"
    legacy = json.dumps({"default": {"splits": {split["name"]: split for split in splits}}})
    write_file(tmp_path / "data" / card_name, card if card_name == "README.md" else legacy)
    assert run_stg("escape", "data", "--drop", *flags.split(), cwd=tmp_path).code == 0
    loaded = datasets.load_dataset(str(tmp_path / name), cache_dir=str(tmp_path / "cache"))
    assert loaded.num_rows == {"train": 9, "test": 3}


def test_load_dataset_does_not_return_its_cached_rows_after_a_repair(tmp_path):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "data").mkdir()
    save_rows(tmp_path / "data/train.parquet", [{"text": text} for text in TEXTS])
    configs = [{"config_name": "default", "data_files": "train.parquet"}]
    card = yaml.dump({"configs": configs, "dataset_info": {"download_size": 500}})
    write_file(tmp_path / "data/README.md", f"---\n{card}---\n")
    for expected in TEXTS[0], f"a{ESCAPED}":
        loaded = datasets.load_dataset(str(tmp_path / "data"), cache_dir=str(tmp_path / "cache"))
        assert loaded["train"][0]["text"] == expected
        assert run_stg("escape", tmp_path / "data", "--in-place").code == 0


def test_a_saved_tokenizer_renders_the_same_ids(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.NAME)
    tokenizer.save_pretrained(tmp_path)
    assert run_stg("scrub", tmp_path, "--in-place").code == 0
    chat = [{"role": "user", "content": "Hi"}]
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert reloaded.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)

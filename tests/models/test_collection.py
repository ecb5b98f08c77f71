"""The readers against real models' files; `.ci/conformance` runs these."""

import json

import gguf
import pytest

from conformance import collection
from conformance.trial import hide_registry
from special_token_guard import Guard
from special_token_guard.models.readers import files

pytestmark = pytest.mark.heavy

DIRECTORIES = sorted(collection.ROOT.glob("tokenizers/*"))


def test_collection_exists():
    assert DIRECTORIES, f"no tokenizers in {collection.ROOT}"


def list_sources(directory):
    return [
        directory,
        *(path for path in directory.iterdir() if path.suffix in (".gguf", ".model")),
    ]


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_control_tokens_are_found_and_ordinary_ones_are_not(directory):
    record = collection.load_records()[f"tokenizers/{directory.name}"]
    ordinary = json.loads((collection.ROOT / "ordinary-added-tokens.json").read_text("utf-8"))
    plain = [text for group in ordinary.get(record["model"], {}).values() for text in group]
    for source in list_sources(directory):
        guard = Guard.from_model(source)
        assert [text for text in collection.list_spellings(record) if guard.scan(text).clean] == []
        assert [text for text in plain if not guard.scan(text).clean] == []


def test_no_ordinary_added_token_is_selected(tmp_path):
    ordinary = json.loads((collection.ROOT / "ordinary-added-tokens.json").read_text("utf-8"))
    for groups in ordinary.values():
        groups.pop("normal-vocab-entry", None)
        texts = [text for group in groups.values() for text in group]
        if set(texts) == {"<s>", "</s>"}:  # alone, these are what Phi-3 ends a sequence with
            continue
        (tmp_path / "added_tokens.json").write_text(json.dumps(dict.fromkeys([*texts, "<|z|>"], 0)))
        assert [token.text for token in Guard.from_model(tmp_path).model.own_tokens] == ["<|z|>"]


@pytest.mark.parametrize(
    "name", [n for n in collection.list_model_names() if n.startswith("templates")]
)
def test_plain_text_turn_markers_are_found_without_the_registry(name, tmp_path):
    (tmp_path / "chat_template.jinja").symlink_to(collection.ROOT / name)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    with hide_registry():
        guard = Guard.from_model(tmp_path)
    markers = [
        token["text"]
        for token in collection.load_records().get(name, {"tokens": []})["tokens"]
        if token["in_template"] and (token["kind"] == "text-marker" or "INST" in token["text"])
    ]
    assert [text for text in [*markers, "</s>"] if guard.scan(text).clean] == []
    assert guard.scan("<p>Name: <name>Ann</name></p>\n# Tools\nNote: see [TODO]").clean


@pytest.mark.parametrize("path", sorted(collection.ROOT.glob("*/*/*.gguf")), ids=lambda p: p.name)
def test_gguf_agrees_with_the_gguf_package(path):
    fields = gguf.GGUFReader(path).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    vocabulary = files.read_vocabulary(str(path))
    expected = {token for token, kind in zip(tokens, types, strict=True) if kind not in (1, 6)}
    assert expected <= set(vocabulary.added_tokens) <= set(tokens)
    assert all(token.startswith("<") for token in set(vocabulary.added_tokens) - expected)
    template = fields.get("tokenizer.chat_template")
    assert vocabulary.templates == ([template.contents()] if template else [])

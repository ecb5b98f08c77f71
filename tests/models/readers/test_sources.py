"""Every kind of source, with the library that defines its format as the oracle."""

import json
import os
import sys

import gguf
import huggingface_hub
import pytest
import sentencepiece
import tiktoken
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoTokenizer

from special_token_guard import Guard
from special_token_guard.core.errors import MissingExtraError, ModelError
from special_token_guard.models import read_model
from special_token_guard.models.readers import files, hub
from support.model_files import (
    BYTE,
    CHATML,
    CONTROL,
    MISTRAL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    read_token_kinds,
    write_gguf,
    write_json,
    write_model,
)

SMOLLM_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = {
    "hello": NORMAL,
    "<s>": NORMAL,
    "<0x0A>": BYTE,
    "<|im_start|>": CONTROL,
    "<|im_end|>": NORMAL,  # mislabelled, as in many conversions
    "<tool_call>": USER_DEFINED,
    "<table>": USER_DEFINED,
    "\n\n": USER_DEFINED,
    "[PAD9]": UNUSED,
    "~fin~": NORMAL,
}


def detects_all_tokens(source, spellings):
    guard = Guard.from_model(source)
    return all([f.token for f in guard.scan(text).findings] == [text] for text in spellings)


@pytest.mark.network
def test_hub_id_directory_files_and_loaded_tokenizer_agree(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM_ID)
    tokenizer.save_pretrained(tmp_path)
    expected = read_token_kinds(SMOLLM_ID)
    assert set(expected) == {token.content for token in tokenizer.added_tokens_decoder.values()}
    for source in (
        f"hf://{SMOLLM_ID}@main",
        tmp_path,
        str(tmp_path),
        tmp_path / "tokenizer.json",
        tmp_path / "tokenizer_config.json",
        tokenizer,
        tokenizer.backend_tokenizer,
    ):
        assert read_token_kinds(source) == expected


@pytest.mark.network
def test_only_tokenizer_files_are_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    directory = hub.download_tokenizer_files(SMOLLM_ID)
    assert directory.startswith(str(tmp_path))
    expected = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}
    assert set(os.listdir(directory)) == expected


def test_a_hub_id_without_the_extra_raises_missing_extra_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MissingExtraError, match=r"special-token-guard\[hub\]"):
        read_model(SMOLLM_ID)


def test_a_hub_failure_raises_model_error(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not a file or directory, and the download from the Hub"):
        read_model(SMOLLM_ID)


@pytest.mark.parametrize(
    "path",
    ["models/qwen", "qwen", "./a/b", "/no/such", "a/b/c", "a/tokenizer.json", "a/q.gguf", ""],
)
def test_a_mistyped_path_causes_no_request(path, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match="no such file or directory"):
        read_model(path)


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("added_tokens.json", {"<|zap|>": 7, "covid": 8}),
        ("special_tokens_map.json", {"pad_token": {"content": "<|zap|>"}}),
        ("special_tokens_map.json", {"additional_special_tokens": [{"content": "<|zap|>"}]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"zap_token": "<|zap|>"}}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"7": {"content": "<|zap|>"}}}),
        ("tokenizer_config.json", {"chat_template": [{"name": "rag", "template": "<|zap|>"}]}),
        ("chat_template.json", {"chat_template": "<|zap|>"}),
        ("chat_template.jinja", "<|zap|>"),
        ("additional_chat_templates/rag.jinja", "<|zap|>"),
    ],
)
def test_siblings_are_read(name, document, tmp_path):
    (write_model(tmp_path) / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(document if name.endswith("jinja") else json.dumps(document))
    assert set(read_token_kinds(tmp_path / "tokenizer.json")) == {"</s>", "<|zap|>"}


def test_a_file_with_a_nonstandard_name_is_read_without_siblings(tmp_path):
    other = write_json(write_model(tmp_path) / "download (1)", {"eos_token": "<|zap|>"})
    assert [token.text for token in read_model(other).own_tokens] == ["<|zap|>"]


def test_a_saved_access_token_is_not_listed(tmp_path):
    assert set(read_token_kinds(write_model(tmp_path, use_auth_token="hf_abc"))) == {"</s>"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(encoding, tmp_path):
    path = tmp_path / "tokenizer_config.json"
    path.write_bytes('{\r\n"eos_token": "<｜end｜>"\r\n}'.encode(encoding))
    assert [token.text for token in read_model(path).own_tokens] == ["<｜end｜>"]


def test_tiktoken_ranks_beside_a_config_are_skipped(tmp_path):
    (write_model(tmp_path) / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert set(read_token_kinds(tmp_path)) == {"</s>"}


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_gguf(order, tmp_path):
    templates = [{"name": "default", "template": CHATML}, {"name": "rag", "template": "<|doc|>"}]
    path = write_gguf(tmp_path / "sha256-blob", VOCABULARY, templates, eos=9, endianess=order)
    assert set(read_token_kinds(path)) == {
        "<|im_start|>",
        "<|im_end|>",
        "<tool_call>",
        "~fin~",
        "<|doc|>",
    }


def test_gguf_weights_are_not_read(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", VOCABULARY)
    os.truncate(path, 2**36)  # sparse, and more than the machine could read in a test
    assert "<|im_start|>" in read_token_kinds(path)


def test_a_projector_is_skipped_in_a_directory_and_rejected_alone(tmp_path):
    projector = write_gguf(tmp_path / "mmproj.gguf", {})
    write_gguf(tmp_path / "model.gguf", VOCABULARY)
    assert "<|im_start|>" in read_token_kinds(tmp_path)
    with pytest.raises(ModelError, match="no vocabulary"):
        read_model(projector)


def test_gguf_truncated_at_any_offset_is_rejected(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", VOCABULARY, CHATML)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ModelError):
            read_model(path)


@pytest.mark.parametrize("path", sorted(MISTRAL.glob("*.model.v*")), ids=lambda path: path.name)
def test_sentencepiece(path):
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(path))
    controls = [oracle.id_to_piece(n) for n in range(len(oracle)) if oracle.is_control(n)]
    assert len(controls) >= 2
    assert detects_all_tokens(path, controls)
    assert read_token_kinds(oracle) == read_token_kinds(path)


def test_sentencepiece_truncated_between_pieces_is_rejected(tmp_path):
    data = (MISTRAL / "tokenizer.model.v1").read_bytes()
    for size in range(1, 100):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(ModelError):
            read_model(tmp_path / "cut")


def test_tekken():
    path = MISTRAL / "tekken_240911.json"
    loaded = MistralTokenizer.from_file(path)
    oracle = loaded.instruct_tokenizer.tokenizer
    assert detects_all_tokens(path, map(oracle.id_to_piece, range(oracle.num_special_tokens)))
    assert read_token_kinds(loaded) == read_token_kinds(path)


def test_tekken_that_lists_its_tokens(tmp_path):
    listed = [{"rank": 0, "token_str": "[ZAP]", "is_control": True}]
    document = {"config": {"default_num_special_tokens": 2}, "vocab": [], "special_tokens": listed}
    assert set(read_token_kinds(write_json(tmp_path / "tekken.json", document))) == {
        "[ZAP]",
        "<SPECIAL_1>",
    }


def test_tiktoken():
    ranks = {bytes([n]): n for n in range(256)}
    encoding = tiktoken.Encoding(
        "test", pat_str=".", mergeable_ranks=ranks, special_tokens={"<|zap|>": 256}
    )
    assert set(read_token_kinds(encoding)) == {"<|zap|>"}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tokenizer.json", b"", "empty"),
        ("tokenizer.json", b'{"added_tokens": [{"content": "<s>"', "truncated"),
        ("tokenizer.json", b"[" * 100_000, "damaged"),
        ("tokenizer.json", b"[1]", "not a tokenizer file"),
        ("tokenizer.json", b'{"added_tokens": 3}', "not a list"),
        ("tokenizer.json", b'{"added_tokens": [{"content": 3}]}', "not a string"),
        ("tokenizer.json", b'{"added_tokens": []}', "no control tokens"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("package.json", b'{"name": "app"}', "not a tokenizer file"),
        ("secrets.json", b'{"api_token": "sk-123"}', "not a tokenizer file"),
        ("photo.png", b"\x89PNG\r\n\x1a\n", "not a tokenizer file"),
        ("model.gguf", b"GGUF\x09\0\0\0" + bytes(16), "version 9"),
        ("model.gguf", b"GGUF\x03\0\0\0" + b"\xff" * 40, "damaged"),
        ("chat_template.jinja", b"{% if a %}<|a|>", "never closed"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_cause(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        read_model(tmp_path / name)


def test_a_broken_sibling_fails_the_whole_model(tmp_path):
    (write_model(tmp_path) / "added_tokens.json").symlink_to("gone")
    with pytest.raises(ModelError, match=r"added_tokens\.json"):
        read_model(tmp_path)


def test_a_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match="not a regular file"):
        read_model(tmp_path / "pipe")


@pytest.mark.parametrize("source", [None, 3, b"tokenizer.json", {"eos_token": "</s>"}, "a\0b"])
def test_an_invalid_source_is_rejected(source):
    with pytest.raises(ModelError):
        read_model(source)


def test_file_size_limit(tmp_path, monkeypatch):
    path = write_json(tmp_path / "config", {"eos_token": "</s>"})
    monkeypatch.setattr(files, "MAX_FILE_BYTES", path.stat().st_size)
    assert "</s>" in read_token_kinds(path)
    os.truncate(path, path.stat().st_size + 1)
    with pytest.raises(ModelError, match="over 256 MB"):
        read_model(path)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"added_tokens_decoder": {"1": {"content": "</s>", "special": True}}},
        {"chat_template": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"},
    ],
)
def test_a_config_without_a_vocabulary_keeps_the_default_tokens(config, tmp_path):
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    guard = Guard.from_model(write_json(tmp_path / "tokenizer_config.json", config))
    assert len(guard.scan("[INST] <|im_start|> </s>").findings) == 3
    assert {token.text for token in guard.model.own_tokens} == {"<s>", "</s>"}


def test_a_base_model_gets_only_the_markers_that_it_is_served_with(tmp_path):
    def find_tokens(source):
        return [f.token for f in Guard.from_model(source).scan("[INST] <|im_start|>").findings]

    assert find_tokens(MISTRAL / "tokenizer.model.v1") == ["[INST]"]
    assert find_tokens(write_gguf(tmp_path / "base", {"<|end|>": NORMAL, "<e>": CONTROL})) == []
    assert find_tokens(write_gguf(tmp_path / "base", {"</s>": CONTROL})) == ["<|im_start|>"]
    assert find_tokens(write_model(tmp_path, ["<|endoftext|>"])) == []

"""Read tokenizer objects. They are recognized by their attributes, so no library is imported."""

import json
from typing import Any

from ...core.errors import ModelError
from ..vocabulary import FormatError, Vocabulary
from . import huggingface, sentencepiece


def read_tokenizer(tokenizer: object) -> Vocabulary:
    vocabulary = Vocabulary(is_complete=True)
    try:
        _read_object(tokenizer, vocabulary)
    except FormatError as error:
        raise ModelError(f"cannot read this {type(tokenizer).__name__}: {error}") from None
    return vocabulary


def _read_object(source: Any, vocabulary: Vocabulary) -> None:
    if hasattr(source, "get_added_tokens_decoder"):  # tokenizers
        normalizer = source.normalizer and json.loads(source.normalizer.__getstate__())
        added = _serialize_added_tokens(source.get_added_tokens_decoder())
        model = {"type": type(source.model).__name__}
        document = {"added_tokens": added, "normalizer": normalizer, "model": model}
        huggingface.read_document(document, vocabulary)
    elif hasattr(source, "serialized_model_proto"):  # sentencepiece
        sentencepiece.read_proto(source.serialized_model_proto(), vocabulary)
    elif hasattr(source, "special_tokens_set"):  # tiktoken
        for spelling in sorted(source.special_tokens_set):
            vocabulary.add_token(spelling, special=True)
    elif hasattr(source, "id_to_piece") and hasattr(source, "special_ids"):  # mistral-common
        for token_id in sorted(source.special_ids):
            vocabulary.add_token(source.id_to_piece(token_id), special=True)
    elif hasattr(source, "instruct_tokenizer"):  # mistral-common's wrapper
        _read_object(source.instruct_tokenizer, vocabulary)
    elif hasattr(source, "special_tokens_map"):
        _read_transformers(source, vocabulary)
    elif hasattr(source, "tokenizer"):  # a processor's template can differ from its tokenizer's
        _read_object(source.tokenizer, vocabulary)
        huggingface.read_config(
            {"chat_template": getattr(source, "chat_template", None)}, vocabulary
        )
    else:
        raise FormatError(
            "pass a path, a Hub id, or a tokenizer of transformers, tokenizers, tiktoken, "
            "sentencepiece or mistral-common"
        )


def _read_transformers(source: Any, vocabulary: Vocabulary) -> None:
    for attribute in ("backend_tokenizer", "sp_model", "tokenizer"):
        if (backend := getattr(source, attribute, None)) is not None:
            _read_object(backend, vocabulary)
    settings = ("chat_template", "chat_control_tokens", "do_lower_case")
    config = {key: getattr(source, key, None) for key in settings}
    config["extra_special_tokens"] = list(source.all_special_tokens)
    added = getattr(source, "added_tokens_decoder", None)
    if isinstance(added, dict):
        config["added_tokens_decoder"] = _serialize_added_tokens(added)
    huggingface.read_config({**source.special_tokens_map, **config}, vocabulary)


def _serialize_added_tokens(added: dict[int, Any]) -> list[dict[str, object]]:
    return [
        {key: getattr(added[token_id], key) for key in ("content", "special", "normalized")}
        for token_id in sorted(added)
    ]

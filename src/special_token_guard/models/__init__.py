"""Read a model's control tokens from its tokenizer, without its code or its weights."""

import os
from dataclasses import replace

from ..core.errors import ModelError
from ..core.tokens.types import Model
from .framing import Framing, build_framing
from .merging import add_default_tokens, merge_models
from .readers import files, hub, loaded
from .selection import check_transforms, select_control_tokens
from .vocabulary import Vocabulary

__all__ = ["is_url", "merge_models", "read_framing", "read_model"]


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def read_model(source: object, api_key: str | None = None, checks_transforms: bool = True) -> Model:
    """Return the control tokens of `source`, or of every source in a list.

    A source is a directory, a tokenizer file, a template file, a loaded tokenizer, a Hub id or a
    server's URL. A server receives `api_key`, or else the key in `STG_API_KEY`. Only a `str` can be
    a URL or a Hub id: an `os.PathLike` never causes a request. A caller that runs the template and
    checks its output can pass `checks_transforms=False`, to accept any template.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ModelError("the list of models is empty")
    models = [_read_server(str(item), api_key) for item in sources if is_url(item)]
    vocabularies, tokenizers, standalone_templates = [], [], []
    for item in sources:
        if not is_url(item):
            name, vocabulary = _read_local(item)
            vocabularies.append(vocabulary)
            model = select_control_tokens(vocabulary)
            if vocabulary.templates and not vocabulary.added_tokens:
                standalone_templates += vocabulary.templates
            elif model.tokens:
                tokenizers.append((vocabulary, model))
            else:
                raise ModelError(
                    f"{name} has no control tokens; pass the directory with all of the model's "
                    "tokenizer files, or name its tokens with tokens=[...]"
                )
            models.append(model)
    # A standalone template replaces a tokenizer's own, and may change the kinds of its tokens.
    models += [
        select_control_tokens(replace(vocabulary, templates=[template]))
        for vocabulary, _ in tokenizers
        for template in standalone_templates
    ]
    has_server = any(map(is_url, sources))
    if not has_server:
        models += [_add_missing_tokens(*pair, bool(standalone_templates)) for pair in tokenizers]
    merged = merge_models(models)
    if not (tokenizers or has_server):
        merged = add_default_tokens(merged)
    return check_transforms(merged, vocabularies) if checks_transforms else merged


def _add_missing_tokens(vocabulary: Vocabulary, model: Model, has_other_template: bool) -> Model:
    """Return `model` plus the default tokens that its source `vocabulary` cannot rule out."""
    has_turn_token = any(token.kind in ("header", "turn") for token in model.tokens)
    shows_turns = has_turn_token or has_other_template or bool(vocabulary.templates)
    if not (vocabulary.is_complete or (vocabulary.lists_added_tokens and shows_turns)):
        return add_default_tokens(model)
    if shows_turns:
        return model
    # With no turn token, a template has to print plain-text markers. These two are not in any file.
    if vocabulary.is_gguf:  # llama.cpp falls back to ChatML
        model = add_default_tokens(model, "chatml")
    is_llama = vocabulary.marks_spaces and {"<s>", "</s>"} <= vocabulary.added_tokens.keys()
    is_encoder = "<mask>" in vocabulary.added_tokens  # XLM-RoBERTa has the same BOS and EOS
    return add_default_tokens(model, "llama2") if is_llama and not is_encoder else model


def read_framing(sources: list[object]) -> Framing:
    """Return the framing of the model in `sources`. A server's URL contributes nothing."""
    return build_framing(_read_local(source)[1] for source in sources if not is_url(source))


def _read_server(url: str, api_key: str | None) -> Model:
    # The HTTP client is slow to import, and most sources are files.
    from .remote.catalog import read_url
    from .remote.client import API_KEY_VARIABLE

    return read_url(url, api_key or os.environ.get(API_KEY_VARIABLE))


def _read_local(source: object) -> tuple[str, Vocabulary]:
    """Return the name of `source` for error messages, and its vocabulary."""
    if not isinstance(source, str | os.PathLike):
        return f"this {type(source).__name__}", loaded.read_tokenizer(source)
    path = os.fsdecode(source)
    if isinstance(source, str) and hub.is_hub_id(source):
        return repr(path), files.read_vocabulary(hub.download_tokenizer_files(path))
    return repr(path), files.read_vocabulary(path)

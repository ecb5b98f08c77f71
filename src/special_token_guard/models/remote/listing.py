"""The types that describe a server's models, and the helpers that each server's module shares."""

import hashlib
import json
from typing import Any, NamedTuple

from ...core.tokens.types import NUMBER_PLACEHOLDER, Model, Token
from ..merging import merge_models
from ..selection import MAX_TOKEN_LENGTH, MODEL_FAMILY
from ..served import SilentServerError, UnknownModelError
from . import ollama_names

LLAMA_SERVER, OLLAMA, VLLM, SGLANG = "llama-server", "ollama", "vllm", "sglang"
KOBOLDCPP, OTHER = "koboldcpp", "other"
MAX_MODELS = 1000
MAX_NAME_LENGTH = 1000  # a longer model name is never sent to a server

type Entry = dict[str, Any]  # one model in `/v1/models` (a card) or in `/api/tags` (a tag)


class ServedModel(NamedTuple):
    """One model of a server."""

    name: str
    kind: str  # the kind of server
    fingerprint: str  # equal for two entries only if reading them gives the same tokens
    aliases: tuple[str, ...] = ()
    loaded: bool = True  # false if reading it needs `wake`
    vocabulary_size: int | None = None  # if the server reports it
    remote: bool = False  # the server forwards its requests to a hosted service
    revision: str = ""  # what `Server.is_unchanged` compares; empty if nothing is comparable


class Catalog(NamedTuple):
    kind: str
    models: tuple[ServedModel, ...]
    ignores_names: bool = False  # the first model serves every name that is not listed
    max_age_seconds: float = 0  # less than the server's fastest model swap or restart
    server_tokens: Model | None = None  # strings that the server itself interprets

    def list_matches(self, name: str) -> list[ServedModel]:
        """Return the models that are listed as `name`, or else those with that alias."""
        normalize_name = ollama_names.normalize_name if self.kind == OLLAMA else str
        requested_name = normalize_name(name)
        matches = [model for model in self.models if normalize_name(model.name) == requested_name]
        return matches or [model for model in self.models if name in model.aliases]

    def find_model(self, name: str | None) -> ServedModel:
        """Return the listed model for `name`. `Server.resolve_model` also knows unlisted names."""
        if matches := self.list_matches(name or ""):
            return matches[0]
        if self.models and (self.ignores_names or (name is None and len(self.models) == 1)):
            return self.models[0]
        raise self.make_unknown_model_error(name)

    def select_model(self, name: str) -> ServedModel:
        """Return the model that `URL#NAME` selects. Unlike `find_model`, reject an unknown name."""
        # vLLM and SGLang have real model names. A single-model llama-server has only a file name.
        ignores_names = self.ignores_names and (not name or self.kind not in (VLLM, SGLANG))
        return self._replace(ignores_names=ignores_names).find_model(name or None)

    def make_unknown_model_error(self, name: str | None) -> UnknownModelError:
        listed_names = ", ".join(ascii(model.name[:80]) for model in self.models[:10]) or "none"
        problem = f"has no model {name[:80]!a}" if name else "needs a model's name, as in URL#NAME"
        return UnknownModelError(f"the server {problem}; it lists {listed_names}")


def build_other_catalog(cards: list[Entry]) -> Catalog:
    """Return the catalog of a server that shows no tokens."""
    # Another server can replace it, so even this catalog expires.
    models = tuple(ServedModel(card["id"], OTHER, "") for card in cards)
    return Catalog(OTHER, models, max_age_seconds=5)


def get_named_entries(document: dict[str, Any], key: str, name_key: str) -> list[Entry]:
    """Return the objects in the list `document[key]` that have a string at `name_key`."""
    entries = document.get(key)
    if not isinstance(entries, list):
        return []
    if len(entries) > MAX_MODELS:
        raise SilentServerError(f"the server lists over {MAX_MODELS:,} models")
    return [e for e in entries if isinstance(e, dict) and isinstance(e.get(name_key), str)]


def filter_strings(values: object) -> tuple[str, ...]:
    return tuple(v for v in values if isinstance(v, str)) if isinstance(values, list) else ()


def compute_fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def add_media_marker(model: Model, marker: object, reason: str) -> Model:
    """Return `model` plus `marker`, which the server (not the tokenizer) replaces with an image."""
    if not isinstance(marker, str) or not 1 < len(marker) <= MAX_TOKEN_LENGTH:
        return model
    token = Token(marker, "media", (MODEL_FAMILY,), numbered=NUMBER_PLACEHOLDER in marker)
    return merge_models([model, Model((token,), {marker: reason})])

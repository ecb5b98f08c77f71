"""Ollama: `/api/tags` lists the models, and `/api/show` has each one's vocabulary and template.

A cloud name is never sent to the server, which would forward it. `/api/show` pulls nothing.
"""

import re
from typing import Any

from ...core.json_tree import get_object
from ...core.tokens.types import NUMBER_PLACEHOLDER, Model
from ..merging import add_default_tokens, merge_models
from ..readers import gguf
from ..selection import check_transforms, select_control_tokens
from ..served import ServerDownError, SilentServerError, UnknownModelError
from ..vocabulary import Vocabulary
from . import ollama_names
from .client import Connection
from .listing import (
    OLLAMA,
    Catalog,
    Entry,
    ServedModel,
    add_media_marker,
    compute_fingerprint,
    filter_strings,
    get_named_entries,
)

# This is a JSON object that maps the name in the request to the model that is run.
MODEL_SELECTING_HEADER = "x-ollama-models"
# The body of `/v1/models` before the first pull, in newer and in older releases.
EMPTY_LISTS = (b'{"object":"list","data":[]}\n', b'{"object":"list","data":null}\n')
_SHOW_KEYS = ("details", "model_info", "modelfile", "template")
_MODEL_NOT_FOUND = re.compile(r"model ['\"].* not found", re.S)


def is_ollama_card(card: Entry) -> bool:
    """Return whether `card` has a tag, and its namespace as the owner."""
    owner = str(card.get("owned_by")).lower()
    return ":" in card["id"] and owner == ollama_names.get_namespace(card["id"])


def is_imitated_tag(tag: Entry) -> bool:
    """Return whether `tag` is from LocalAI, SGLang or llama-server, by its placeholder digest."""
    digest = tag.get("digest")
    return isinstance(digest, str) and (not digest or digest.startswith("sha256:"))


def build_catalog(tags: list[Entry]) -> Catalog:
    # `ollama create`, `cp` and `pull` replace a model with no downtime.
    return Catalog(OLLAMA, tuple(map(_describe_tag, tags)), max_age_seconds=0)


def resolve_model(connection: Connection, catalog: Catalog, name: str) -> ServedModel:
    if ollama_names.is_cloud_name(name):
        return ServedModel(name, OLLAMA, compute_fingerprint("cloud"), remote=True)
    matches = catalog.list_matches(name)
    if len({model.fingerprint for model in matches}) > 1:  # Ollama picks one at random
        raise UnknownModelError(f"the server lists several models that match {name[:80]!a}")
    if matches and not ollama_names.is_ambiguous_name(name):
        return matches[0]
    response = connection.send_request("/api/show", {"model": name})
    details = connection.parse_document("/api/show", response, _SHOW_KEYS)
    if details is None:
        raise catalog.make_unknown_model_error(name)
    # The Modelfile names the weights by their digest. Its comments repeat `name`.
    modelfile = re.sub(r"\A(?:#.*\n|\n)*", "", str(details.get("modelfile")))
    revision = _get_revision(details)
    fingerprint = compute_fingerprint(modelfile, details.get("template"), revision)
    is_remote = bool(details.get("remote_host"))
    return ServedModel(name, OLLAMA, fingerprint, remote=is_remote, revision=revision)


def fetch_revision(connection: Connection, served: ServedModel) -> str:
    return _get_revision(_fetch_details(connection, served))


def read_model(connection: Connection, served: ServedModel, wake: bool) -> Model:
    details = _fetch_details(connection, served, verbose=True)
    # A name can have one manifest for each runner, and a request's `runner` selects among them.
    other_details = [
        _fetch_details(connection, served, verbose=True, runner=manifest["runner"])
        for manifest in get_named_entries(details, "manifests", "runner")
        if not manifest.get("selected")
    ]
    all_details = [details, *other_details]
    vocabularies = [
        Vocabulary(templates=list(filter_strings([entry.get("template")]))) for entry in all_details
    ]
    return check_transforms(
        merge_models(map(_parse_details, all_details, vocabularies, strict=True)), vocabularies
    )


def _describe_tag(tag: Entry) -> ServedModel:
    # The digest is that of the manifest, which names the weights and the template. The time keeps
    # a fingerprint from recurring, so a read that races with a swap is never used after a revert.
    revision = _get_revision(tag)
    return ServedModel(
        tag["name"],
        OLLAMA,
        compute_fingerprint(tag.get("digest") or tag["name"], revision),
        remote=bool(tag.get("remote_host")) or ollama_names.is_cloud_name(tag["name"]),
        revision=revision,
    )


def _get_revision(document: dict[str, Any]) -> str:
    """Return the manifest's modification time, which `/api/tags` and `/api/show` both have."""
    return str(document.get("modified_at") or "")


def _fetch_details(connection: Connection, served: ServedModel, **fields: object) -> dict[str, Any]:
    response = connection.send_request("/api/show", {"model": served.name, **fields})
    details = connection.parse_document("/api/show", response, _SHOW_KEYS)
    if details is not None:
        return details
    if _MODEL_NOT_FOUND.match(str(response.document.get("error"))):
        raise ServerDownError(f"{connection.url} removed {served.name!a} after it listed it")
    raise SilentServerError(f"{connection.url} does not describe {served.name!a}")


def _parse_details(details: dict[str, Any], vocabulary: Vocabulary) -> Model:
    fields = {
        key.encode(errors="replace"): _to_gguf_value(value)
        for key, value in get_object(details, "model_info").items()
        if key.startswith("tokenizer.") and key != "tokenizer.ggml.merges" and value != []
    }
    try:
        gguf.read_fields(fields, vocabulary)
    except gguf.NoVocabularyError:  # a model that Ollama stores as safetensors
        model = add_default_tokens(select_control_tokens(vocabulary))
    else:
        model = select_control_tokens(vocabulary)
    if {"vision", "audio"}.isdisjoint(filter_strings(details.get("capabilities"))):
        return model
    return add_media_marker(
        model, f"[img-{NUMBER_PLACEHOLDER}]", "Ollama puts an image in its place"
    )


def _to_gguf_value(value: object) -> object:
    """Convert the JSON `value` to the types that `gguf.read_fields` expects."""
    if isinstance(value, str):
        return value.encode(errors="replace")
    if not isinstance(value, list):
        return value
    texts = [text.encode(errors="replace") for text in filter_strings(value)]
    return texts if len(texts) == len(value) else tuple(value)

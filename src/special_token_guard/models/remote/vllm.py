"""vLLM and SGLang, and a router in front of several of them, such as vLLM's production stack.

One base model in `/v1/models` is one server, and every other card is a LoRA adapter that shares
its tokenizer. Several base models may be aliases or separate backends. Their cards do not tell
which, since each backend may mount its model at the same path, so each is read separately. The
catalog then costs one request, and `resolve_model` fingerprints only the requested model.
"""

import re

from ...core.tokens.types import Model
from ..selection import check_transforms
from ..served import KeyRefusedError, ServerDownError
from ..vocabulary import Vocabulary
from . import probing
from .client import Connection
from .extraction import extract_model
from .listing import SGLANG, VLLM, Catalog, Entry, ServedModel, compute_fingerprint

DIALECTS = {VLLM: probing.VLLM, SGLANG: probing.SGLANG}
_MAX_AGE_SECONDS = 1.0  # either server takes longer than this to import PyTorch


def is_vllm_card(card: Entry) -> bool:
    # The production stack omits `max_model_len` for a statically configured backend.
    return "max_model_len" in card or card.get("owned_by") == "vllm"


def build_catalog(connection: Connection, cards: list[Entry]) -> Catalog:
    names = {card["id"] for card in cards}
    base_cards = [card for card in cards if str(card.get("parent")) not in names] or cards
    if len(base_cards) == 1 and "max_model_len" in base_cards[0]:
        base = _describe_card(base_cards[0])
        base = _add_revision(base, fetch_revision(connection, base))
        models = tuple(base._replace(name=card["id"]) for card in cards)
        return Catalog(base.kind, models, ignores_names=True, max_age_seconds=_MAX_AGE_SECONDS)
    bases = {card["id"]: _describe_card(card) for card in base_cards}
    models = tuple(
        (bases.get(str(card.get("parent"))) or _describe_card(card))._replace(name=card["id"])
        for card in cards
    )
    first_root = base_cards[0].get("root")
    may_be_aliases = bool(first_root) and all(c.get("root") == first_root for c in base_cards)
    # A router replaces a backend with no downtime.
    return Catalog(models[0].kind, models, ignores_names=may_be_aliases, max_age_seconds=0)


def resolve_model(connection: Connection, catalog: Catalog, name: str) -> ServedModel:
    if catalog.models[0].revision:  # one server, which the catalog has fingerprinted
        return catalog.find_model(name)
    if not name or catalog.list_matches(name) or not _is_production_stack(connection):
        # vLLM itself is never sent an unlisted name: a LoRA resolver might download an adapter.
        served = catalog.find_model(name or None)
    elif probing.RemoteTokenizer(connection, probing.VLLM, name).encode("a") is None:
        raise catalog.make_unknown_model_error(name)
    else:  # an alias, which the router does not list
        served = _describe_card({"id": name, "owned_by": "vllm"})
    if served.remote:
        return served
    return _add_revision(served, compute_fingerprint(_fetch_sample_ids(connection, served)))


def fetch_revision(connection: Connection, served: ServedModel) -> str:
    """Return a digest of a sample prompt's ids, and of the server's start time if it shows one."""
    sample_ids = _fetch_sample_ids(connection, served)
    try:
        response = connection.send_request("/metrics")
    except KeyRefusedError:  # a gateway has a separate key for metrics
        return compute_fingerprint(sample_ids)
    if response.is_server_error:
        raise connection.make_fault_error("/metrics", response)
    start_times = re.findall(rb"\nprocess_start_time_seconds (\S+)", response.body)
    return compute_fingerprint(sample_ids, *map(repr, start_times))


def read_model(connection: Connection, served: ServedModel, wake: bool) -> Model:
    sample_ids = _fetch_sample_ids(connection, served)
    tokenizer = probing.RemoteTokenizer(connection, DIALECTS[served.kind], served.name)
    vocabulary = Vocabulary(strips_tags=probing.detect_tag_stripping(tokenizer))
    model = extract_model(tokenizer, vocabulary, served.vocabulary_size, probes_edits=True)
    is_as_listed = served.revision in ("", compute_fingerprint(sample_ids)) or (
        served.revision == fetch_revision(connection, served)
    )
    if not is_as_listed or _fetch_sample_ids(connection, served) != sample_ids:
        raise ServerDownError(f"{connection.url} replaced {served.name!a} while it was read")
    return check_transforms(model, [vocabulary])


def _describe_card(card: Entry) -> ServedModel:
    kind = SGLANG if card.get("owned_by") == "sglang" else VLLM
    fingerprint = compute_fingerprint(card["id"], card.get("root"))
    # A router also lists the models of hosted providers, and would forward probes to them.
    return ServedModel(card["id"], kind, fingerprint, remote=not is_vllm_card(card))


def _add_revision(served: ServedModel, revision: str) -> ServedModel:
    # The name and the path can stay the same when the model is replaced.
    fingerprint = compute_fingerprint(served.fingerprint, revision)
    return served._replace(fingerprint=fingerprint, revision=revision)


def _fetch_sample_ids(connection: Connection, served: ServedModel) -> list[int] | None:
    tokenizer = probing.RemoteTokenizer(connection, DIALECTS[served.kind], served.name)
    return tokenizer.encode_conversation(probing.CONVERSATIONS[0])


def _is_production_stack(connection: Connection) -> bool:
    response = connection.send_request("/engines")
    if response.is_server_error:
        raise connection.make_fault_error("/engines", response)
    return response.status == 200

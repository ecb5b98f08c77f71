"""KoboldCpp, which imitates llama-server's `/props` and Ollama's `/api/tags`.

It builds a prompt with the model's Jinja template or with an adapter, which is a start and an end
string for each role. It then replaces placeholders anywhere in the prompt with the adapter's
strings. Those may be empty, so `<|im_{{[SYSTEM_END]}}start|>` can become a control token.
"""

from typing import Any

from ...core.json_tree import get_object
from ...core.tokens.types import Model, Token
from ..merging import merge_models
from ..selection import check_transforms
from ..served import ServerDownError
from ..vocabulary import Vocabulary
from . import probing
from .client import Connection
from .extraction import extract_model
from .listing import (
    KOBOLDCPP,
    Catalog,
    Entry,
    ServedModel,
    build_other_catalog,
    compute_fingerprint,
    filter_strings,
)

OWNER = "koboldcpp"
_MAX_AGE_SECONDS = 0.25  # a swap starts a new Python process, which then loads the model
_PLACEHOLDER_PAIRS = [
    (f"{{{{[{role}]}}}}", f"{{{{[{role}_END]}}}}") for role in ("SYSTEM", "INPUT", "OUTPUT")
]
_PLACEHOLDERS = tuple(placeholder for pair in _PLACEHOLDER_PAIRS for placeholder in pair)
SERVER_TOKENS = Model(
    tuple(Token(placeholder, "turn", (KOBOLDCPP,)) for placeholder in _PLACEHOLDERS),
    dict.fromkeys(_PLACEHOLDERS, "KoboldCpp replaces it with a turn marker"),
    stripped_directives=_PLACEHOLDERS,
)
_ADAPTER_PROBE = "".join(start + probing.PROBE_TEXT + end for start, end in _PLACEHOLDER_PAIRS)
_CONVERSATIONS = (
    # Given tools, KoboldCpp runs inference to select one, even on the tokenizer route.
    *(conversation for conversation in probing.CONVERSATIONS if "tools" not in conversation),
    # This shows the adapter even if the Jinja template renders the messages.
    {"messages": [{"role": "user", "content": _ADAPTER_PROBE}]},
)


def is_koboldcpp_props(props: dict[str, Any]) -> bool:
    return "id_task" in props


def is_koboldcpp_tag(tag: Entry) -> bool:
    return get_object(tag, "details").get("family") == OWNER


def build_catalog(connection: Connection, cards: list[Entry]) -> Catalog:
    props = _fetch_props(connection)
    if len(cards) > 1 or props.get("role") == "router":
        # Any request can swap the model, and the server shows only the one that is loaded.
        return build_other_catalog(cards)._replace(server_tokens=SERVER_TOKENS)
    name = cards[0]["id"] if cards else "default"
    revision = _compute_revision(connection, name, props)
    model = ServedModel(name, KOBOLDCPP, compute_fingerprint(name, revision), revision=revision)
    return Catalog(KOBOLDCPP, (model,), True, _MAX_AGE_SECONDS, SERVER_TOKENS)


def resolve_model(connection: Connection, catalog: Catalog, name: str) -> ServedModel:
    return catalog.find_model(name)


def fetch_revision(connection: Connection, served: ServedModel) -> str:
    return _compute_revision(connection, served.name, _fetch_props(connection))


def read_model(connection: Connection, served: ServedModel, wake: bool) -> Model:
    templates = filter_strings([_fetch_props(connection).get("chat_template")])
    tokenizer = probing.RemoteTokenizer(connection, probing.KOBOLDCPP, served.name)
    vocabulary = Vocabulary(templates=list(templates))
    model = extract_model(tokenizer, vocabulary, None, _CONVERSATIONS)
    if fetch_revision(connection, served) != served.revision:
        raise ServerDownError(f"{connection.url} replaced {served.name!a} while it was read")
    return check_transforms(merge_models([model, SERVER_TOKENS]), [vocabulary])


def _fetch_props(connection: Connection) -> dict[str, Any]:
    return connection.fetch_document("/props", expected_keys=["chat_template"]) or {}


def _compute_revision(connection: Connection, name: str, props: dict[str, Any]) -> str:
    tokenizer = probing.RemoteTokenizer(connection, probing.KOBOLDCPP, name)
    sample_ids = tokenizer.encode_conversation(_CONVERSATIONS[-1])
    return compute_fingerprint(props.get("model_path"), props.get("chat_template"), sample_ids)

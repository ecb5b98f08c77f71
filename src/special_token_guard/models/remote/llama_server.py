"""llama-server, with one model or in router mode: `/props`, and the tokenizer routes."""

from typing import Any
from urllib.parse import urlencode

from ...core.json_tree import get_object
from ...core.tokens.types import Model
from ..selection import check_transforms
from ..served import NotLoadedError, ServerDownError, UnknownModelError
from ..vocabulary import Vocabulary
from . import probing
from .client import Connection
from .extraction import extract_model
from .listing import (
    LLAMA_SERVER,
    Catalog,
    Entry,
    ServedModel,
    add_media_marker,
    compute_fingerprint,
    filter_strings,
    get_named_entries,
)

OWNER = "llamacpp"
PROPS_KEYS = ("chat_template", "role")  # `/props` has one of these
_MAX_AGE_SECONDS = 0.05  # with a small model, a restart takes only a few tenths of a second
_TEMPLATE_PROPS = ("chat_template", "chat_template_tool_use")
_TOKEN_PROPS = ("bos_token", "eos_token")


def build_catalog(connection: Connection, cards: list[Entry], props: dict[str, Any]) -> Catalog:
    is_router = props.get("role") == "router"
    if is_router:
        models = tuple(_describe_routed_model(connection, card) for card in cards)
    else:
        models = (_describe_model((cards or [{"id": "default"}])[0], props),)
    return Catalog(LLAMA_SERVER, models, not is_router, _MAX_AGE_SECONDS)


def resolve_model(connection: Connection, catalog: Catalog, name: str) -> ServedModel:
    if catalog.ignores_names or catalog.list_matches(name):
        return catalog.find_model(name)
    try:  # A router also serves a cached model that it omits because a preset has the same file.
        return _describe_model({"id": name}, _fetch_props(connection, name))
    except UnknownModelError:
        raise catalog.make_unknown_model_error(name) from None


def fetch_revision(connection: Connection, served: ServedModel) -> str:
    return _get_revision(_fetch_props(connection, served.name))


def read_model(connection: Connection, served: ServedModel, wake: bool) -> Model:
    props = _fetch_props(connection, served.name, wake)
    if not props:
        raise NotLoadedError(f"{served.name!a} is not loaded at {connection.url}")
    vocabulary = Vocabulary(templates=list(filter_strings([props.get(k) for k in _TEMPLATE_PROPS])))
    for key in _TOKEN_PROPS:
        if props.get(key):
            vocabulary.add_named_token(key, props[key])
    tokenizer = probing.RemoteTokenizer(connection, probing.LLAMA_CPP, served.name, wake)
    vocabulary_size = served.vocabulary_size or _fetch_vocabulary_size(connection, served.name)
    model = extract_model(tokenizer, vocabulary, vocabulary_size)
    revision = _get_revision(props)
    if served.revision not in ("", revision) or fetch_revision(connection, served) != revision:
        raise ServerDownError(f"{connection.url} restarted while {served.name!a} was read")
    reason = "llama-server puts an image in its place"
    return check_transforms(
        add_media_marker(model, props.get("media_marker"), reason), [vocabulary]
    )


def _fetch_props(connection: Connection, name: str, wake: bool = False) -> dict[str, Any]:
    """Return the `/props` of the model `name`, or `{}` if a router has not loaded it."""
    query = {"model": name} if wake else {"model": name, "autoload": "false"}
    response = connection.send_request(f"/props?{urlencode(query, errors='replace')}")
    if props := connection.parse_document("/props", response, ["chat_template"]):
        return props
    message = str(get_object(response.document, "error").get("message"))
    if message == "model is not loaded":
        return {}
    if message.startswith("model ") and message.endswith("not found"):
        raise UnknownModelError(f"the server has no model {name[:80]!a}")
    # The catalog was built from this route, so it is not hidden.
    raise connection.make_fault_error("/props", response)


def _fetch_vocabulary_size(connection: Connection, name: str) -> int | None:
    """Return the size that a router lists once it has loaded `name`. A higher id causes a 500."""
    cards = get_named_entries(connection.fetch_document("/v1/models") or {}, "data", "id")
    return next((_get_vocabulary_size(card) for card in cards if card["id"] == name), None)


def _get_vocabulary_size(card: Entry) -> int | None:
    size = get_object(card, "meta").get("n_vocab")
    return size if type(size) is int and size > 0 else None


def _get_revision(props: dict[str, Any]) -> str:
    # The media marker is random at each start, so it reveals a restart.
    keys = "media_marker", "model_path", *_TEMPLATE_PROPS, *_TOKEN_PROPS
    return compute_fingerprint(*map(props.get, keys)) if props else ""


def _describe_routed_model(connection: Connection, card: Entry) -> ServedModel:
    is_running = get_object(card, "status").get("value") in ("loaded", "sleeping")
    try:
        return _describe_model(card, _fetch_props(connection, card["id"]) if is_running else {})
    except UnknownModelError:
        raise ServerDownError(f"{connection.url} is reloading its list of models") from None


def _describe_model(card: Entry, props: dict[str, Any]) -> ServedModel:
    vocabulary_size, revision = _get_vocabulary_size(card), _get_revision(props)
    return ServedModel(
        card["id"],
        LLAMA_SERVER,
        compute_fingerprint(card["id"], vocabulary_size, revision),
        filter_strings(card.get("aliases")),
        loaded=bool(props) and not props.get("is_sleeping"),
        vocabulary_size=vocabulary_size,
        revision=revision,
    )

"""Identify a running server, list its models, and read their control tokens.

    server = Server("http://localhost:11434")
    served = server.resolve_model(server.fetch_catalog(), "qwen3")  # cheap
    model = server.read_model(served)  # up to a few seconds: cache it by `served.fingerprint`

Each kind of server has a module with the functions of `_Backend`. A fault at any request raises
`ServerDownError`, so a result never depends on which requests happened to fail.
"""

from typing import Protocol

from ...core.errors import ModelError
from ...core.tokens.types import Model
from ..served import KeyRefusedError, NotLoadedError, ServerDownError, SilentServerError
from ..vocabulary import FormatError
from . import koboldcpp, llama_server, ollama, probing, vllm
from .client import Connection, Credentials, Transport, make_bearer_credentials
from .listing import (
    KOBOLDCPP,
    LLAMA_SERVER,
    MAX_NAME_LENGTH,
    OLLAMA,
    OTHER,
    SGLANG,
    VLLM,
    Catalog,
    Entry,
    ServedModel,
    build_other_catalog,
    get_named_entries,
)

__all__ = [
    "DIALECTS",
    "KOBOLDCPP",
    "LIST_TIMEOUT_SECONDS",
    "LLAMA_SERVER",
    "MODEL_SELECTING_HEADERS",
    "OLLAMA",
    "OTHER",
    "SGLANG",
    "VLLM",
    "Catalog",
    "ServedModel",
    "Server",
    "is_complete",
    "read_url",
]

# The servers that render any conversation without inference. KoboldCpp does not.
DIALECTS = {LLAMA_SERVER: probing.LLAMA_CPP, **vllm.DIALECTS}
LIST_TIMEOUT_SECONDS = 10  # a server that is up lists its models at once
# Request headers, in lower case, that change which model a server runs for a name.
MODEL_SELECTING_HEADERS = (ollama.MODEL_SELECTING_HEADER,)


class _Backend(Protocol):
    def resolve_model(self, connection: Connection, catalog: Catalog, name: str) -> ServedModel:
        """Return the model that the server runs for `name`."""

    def fetch_revision(self, connection: Connection, served: ServedModel) -> str:
        """Return the current value of `served.revision`, without the list of models."""

    def read_model(self, connection: Connection, served: ServedModel, wake: bool) -> Model:
        """Return the control tokens of `served`."""


_BACKENDS: dict[str, _Backend] = {
    LLAMA_SERVER: llama_server,
    OLLAMA: ollama,
    VLLM: vllm,
    SGLANG: vllm,
    KOBOLDCPP: koboldcpp,
}


class Server:
    """A stateless, thread-safe client for one server. Each call may take `timeout` seconds."""

    def __init__(
        self,
        url: str,
        credentials: Credentials = (),
        timeout: float = 60,
        transport: Transport | None = None,
    ) -> None:
        self._connection_arguments = (url, credentials, timeout, transport)
        self.url = self.connect().url

    def connect(self) -> Connection:
        return Connection(*self._connection_arguments)

    def fetch_catalog(self, probes_unknown: bool = True) -> Catalog:
        """Return the models that the server lists now. An unrecognized server has kind `OTHER`.

        Without `probes_unknown`, a list that names no known server is the only request.
        """
        connection = self.connect()
        response = connection.send_request("/v1/models")
        listing = connection.parse_document("/v1/models", response) or {}
        if response.body.strip() == b"{}" or "error" in listing:  # a failure with status 200
            listing = connection.parse_document("/v1/models", response, ["data"]) or {}
        cards = get_named_entries(listing, "data", "id")
        catalog = _identify_by_cards(connection, cards)
        if catalog is None and (probes_unknown or response.body in ollama.EMPTY_LISTS):
            catalog = _identify_by_probes(connection, cards)
        if catalog is None and response.status == 403:
            raise KeyRefusedError(f"{self.url} forbids the list of models; check the API key")
        return catalog or build_other_catalog(cards)

    def resolve_model(self, catalog: Catalog, name: str | None) -> ServedModel:
        """Return the model that the server runs for `name`, or raise `UnknownModelError`."""
        if catalog.kind == OTHER:
            return catalog.find_model(name)
        if not name or len(name) > MAX_NAME_LENGTH:
            name = catalog.find_model(name or None).name
        return _BACKENDS[catalog.kind].resolve_model(self.connect(), catalog, name)

    def is_unchanged(self, served: ServedModel) -> bool:
        """Return whether a route other than the model list shows that `served` is as it was."""
        if served.remote or not served.revision:
            return False
        try:
            return _BACKENDS[served.kind].fetch_revision(self.connect(), served) == served.revision
        except ModelError:
            return False

    def read_model(self, served: ServedModel, wake: bool = False) -> Model:
        """Return the control tokens of `served`. With `wake`, a llama-server may load the model."""
        if not served.loaded and not wake:
            raise NotLoadedError(f"{served.name!a} is not loaded at {self.url}; chat with it first")
        if served.kind == OTHER or served.remote:
            raise SilentServerError(
                f"{self.url} does not show the tokens of {served.name!a}; pass the model's files"
            )
        try:
            model = _BACKENDS[served.kind].read_model(self.connect(), served, wake)
        except FormatError as error:
            raise SilentServerError(f"cannot read {served.name!a} at {self.url}: {error}") from None
        if not model.own_tokens:
            raise SilentServerError(f"{self.url} shows no control token of {served.name!a}")
        return model


def is_complete(model: Model) -> bool:
    """Return whether the server showed both the vocabulary and the template of `model`."""
    return len(model.own_tokens) == len(model.tokens)


def has_vocabulary(model: Model, server_kind: str) -> bool:
    """Return whether an incomplete `model` lacks only a template, as an embedding model does.

    vLLM and SGLang name no token themselves, so an added token shows that the vocabulary was read.
    """
    return server_kind in vllm.DIALECTS and any(
        reason.startswith(("added token", "flagged special")) for reason in model.reasons.values()
    )


def read_url(url: str, api_key: str | None) -> Model:
    """Return the model that `URL#NAME` selects. NAME is optional if the server has one model."""
    address, _, name = url.partition("#")
    credentials = make_bearer_credentials(api_key)
    server = Server(address, credentials)
    catalog = Server(address, credentials, LIST_TIMEOUT_SECONDS).fetch_catalog()
    if catalog.kind == OTHER:
        raise SilentServerError(
            f"{server.url} is no llama-server, Ollama, vLLM, SGLang or single-model KoboldCpp, or "
            "hides their routes; pass the model's files or its Hub id"
        )
    if catalog.ignores_names:
        return server.read_model(catalog.select_model(name))
    return server.read_model(server.resolve_model(catalog, name))


def _identify_by_cards(connection: Connection, cards: list[Entry]) -> Catalog | None:
    """Return the catalog if `cards` name a known server, whose routes must then answer."""
    if not cards:
        return None
    if any(map(vllm.is_vllm_card, cards)):
        return vllm.build_catalog(connection, cards)
    if all(map(ollama.is_ollama_card, cards)):
        tags = connection.fetch_document("/api/tags", expected_keys=["models"])
        return _identify_by_tags(connection, cards, tags or {}) or build_other_catalog(cards)
    if all(card.get("owned_by") == koboldcpp.OWNER for card in cards):
        return koboldcpp.build_catalog(connection, cards)
    if all(card.get("owned_by") == llama_server.OWNER for card in cards):
        props = connection.fetch_document("/props", expected_keys=llama_server.PROPS_KEYS)
        return _identify_by_props(connection, cards, props or {}) or build_other_catalog(cards)
    return None


def _identify_by_probes(connection: Connection, cards: list[Entry]) -> Catalog | None:
    """Return the catalog of a known server whose list is empty, hidden or rewritten."""
    if not cards:
        props = connection.fetch_document("/props") or {}
        if catalog := _identify_by_props(connection, cards, props):
            return catalog
    response = connection.send_request("/api/tags")
    try:
        tags = connection.parse_document("/api/tags", response)
    except ServerDownError:
        # Some gateways return 500 for each route that they do not have.
        if cards and connection.fetch_missing_route().status == response.status != 200:
            return None
        raise
    return _identify_by_tags(connection, cards, tags or {})


def _identify_by_props(connection: Connection, cards: list[Entry], props: Entry) -> Catalog | None:
    if koboldcpp.is_koboldcpp_props(props):
        return koboldcpp.build_catalog(connection, cards)
    if "chat_template" in props or props.get("role") == "router":
        return llama_server.build_catalog(connection, cards, props)
    return None


def _identify_by_tags(connection: Connection, cards: list[Entry], tags: Entry) -> Catalog | None:
    entries = get_named_entries(tags, "models", "name")
    if any(map(koboldcpp.is_koboldcpp_tag, entries)):
        return koboldcpp.build_catalog(connection, cards)
    if "models" not in tags or any(map(ollama.is_imitated_tag, entries)):
        return None
    return ollama.build_catalog(entries)

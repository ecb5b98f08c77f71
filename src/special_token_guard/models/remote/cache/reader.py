"""The cache's calls to one server: shared, retried once, and made with the right credentials."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from ....core.json_syntax import parse_json
from ....core.tokens.types import Model
from ...served import KeyRefusedError, ServerDownError, ServerUnreachableError, SilentServerError
from ..catalog import LIST_TIMEOUT_SECONDS, OTHER, Catalog, ServedModel, Server
from ..client import Credentials, Response, Transport
from .hedging import HedgingTransport, TransportCrashError
from .operations import SharedOperations, Steps, wait_for

_READ_TIMEOUT_SECONDS, _LOAD_TIMEOUT_SECONDS = 180, 600
MIN_BACKOFF_SECONDS = 5.0
SILENT_CATALOG = Catalog(OTHER, ())

type ReadFunction = Callable[[Server, ServedModel, bool], Model]


class ListRefusedError(KeyRefusedError):
    """A server that has never shown a model refused a key for its model list."""


class Caller(NamedTuple):
    """How to reach the server on behalf of one request."""

    credentials: Credentials = ()
    transport: Transport | None = None


class Rules(NamedTuple):
    """How to treat a server that has never shown a model. One that has gets the defaults."""

    probes_unknown: bool = True  # try other routes if the model list names no known server
    # Whether it may be no model server at all. It is silent if its list is an exception or any
    # other document, and silent for one key if it refuses that key.
    is_optional: bool = False
    min_backoff_seconds: float = MIN_BACKOFF_SECONDS  # before a silent server is asked again
    is_provider: bool = False  # one request in all: any response or failure means silent


class ServerReader:
    """Makes blocking calls to the server at `url`. `credentials` are the operator's, if any."""

    def __init__(self, url: str, credentials: Credentials, read_function: ReadFunction) -> None:
        self.url = Server(url, credentials).url
        self._address = url
        self._credentials = credentials
        self._read_function = read_function
        self._operations = SharedOperations()

    def share_call[T](self, key: Hashable, caller: Caller, function: Callable[[], T]) -> Steps[T]:
        """Join the operation that runs under `key`, or else run `function` for `caller`.

        If another caller's credentials are refused, `function` runs after all.
        """
        is_own = False

        def run_function() -> T:
            nonlocal is_own
            is_own = True
            return function()

        try:
            return (yield from wait_for(self._operations.start(key, run_function)))
        except KeyRefusedError:
            if is_own:
                raise
        return (yield from wait_for(self._operations.start((key, caller.credentials), function)))

    def fetch_catalog(self, caller: Caller, rules: Rules) -> Catalog:
        """Return the catalog. Raises `ListRefusedError` only if `rules.is_optional`."""
        hedging = HedgingTransport(self._address, caller.transport)
        screen = _ListScreen(hedging, rules.is_provider)

        def fetch_once(server: Server) -> Catalog:
            try:
                return server.fetch_catalog(rules.probes_unknown)
            except SilentServerError:
                return SILENT_CATALOG
            except (ServerDownError, KeyRefusedError) as error:
                if screen.is_identified or isinstance(error, ServerUnreachableError):
                    raise
                if rules.is_provider:
                    return SILENT_CATALOG
                if rules.is_optional and isinstance(error, KeyRefusedError):
                    raise ListRefusedError(str(error)) from None
                raise

        try:
            return self._call_server(
                caller, fetch_once, transport=screen if rules.is_optional else hedging
            )
        except TransportCrashError:
            if screen.is_identified or not rules.is_optional:
                raise
            return SILENT_CATALOG

    def resolve_model(self, caller: Caller, catalog: Catalog, name: str) -> ServedModel:
        return self._call_server(caller, lambda server: server.resolve_model(catalog, name))

    def is_unchanged(self, caller: Caller, served: ServedModel) -> bool:
        try:
            return self._call_server(caller, lambda server: server.is_unchanged(served))
        except ServerDownError, SilentServerError:
            return False

    def read_model(self, caller: Caller, served: ServedModel) -> Model:
        """Read `served`, loading it if necessary."""
        wake = not served.loaded
        return self._call_server(
            caller,
            lambda server: self._read_function(server, served, wake),
            _LOAD_TIMEOUT_SECONDS if wake else _READ_TIMEOUT_SECONDS,
            # A client that is not authorized must not load a model with the operator's key.
            uses_operator_key=not wake,
        )

    def _call_server[T](
        self,
        caller: Caller,
        function: Callable[[Server], T],
        timeout: float = LIST_TIMEOUT_SECONDS,
        transport: Transport | None = None,
        uses_operator_key: bool = True,
    ) -> T:
        """Call `function` with the operator's credentials and, if refused, with the caller's."""
        transport = transport or HedgingTransport(self._address, caller.transport)

        def call_with_retry(credentials: Credentials) -> T:
            server = Server(self._address, credentials, timeout, transport)
            deadline = time.monotonic() + timeout
            try:
                return function(server)
            except ServerDownError:
                if time.monotonic() >= deadline:  # Hedging has repeated the request already.
                    raise
            return function(server)

        if uses_operator_key and self._credentials not in ((), caller.credentials):
            try:
                return call_with_retry(self._credentials)
            except KeyRefusedError:
                pass
        return call_with_retry(caller.credentials)


class _ListScreen:
    """A `Transport` that ends a fetch at once if the response to `/v1/models` is no model list.

    With `is_list_single`, that request is not hedged.
    """

    def __init__(self, inner: HedgingTransport, is_list_single: bool) -> None:
        self._inner = inner
        self._send_list_request = inner.send_once if is_list_single else inner
        self.is_identified = False  # true once the list has led to another request

    def __call__(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        self.is_identified |= not path.endswith("/v1/models")
        if self.is_identified:
            return self._inner(method, path, headers, body, timeout)
        response = self._send_list_request(method, path, headers, body, timeout)
        if response.status == 200 and not _may_be_list(response):
            raise SilentServerError("the response to /v1/models is no list of models")
        return response


def _may_be_list(response: Response) -> bool:
    """Whether the body is an object with the key `data`, or a truncated object."""
    try:
        document = parse_json(response.body)
    except ValueError:
        return response.body.lstrip().startswith(b"{")
    return isinstance(document, dict) and "data" in document

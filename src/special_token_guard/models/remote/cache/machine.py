"""The tokens of one server's models: a state machine that fails closed.

The catalog (the list of models) is cheap, and has a fingerprint for each model that changes on a
swap or restart. A request is served only by a catalog whose fetch started after the request
arrived, or at most `max_age_seconds` before. An idle cache sends nothing. A model's tokens are
expensive, and are kept by fingerprint.

Each fetch of the catalog is one transition of `ServerState`:

| The fetch gives | New state | A request gets |
|---|---|---|
| A known server's models | `LISTED` | The tokens of its model |
| Definitely nothing, and never did | `SILENT` | The fallback, until a backoff expires |
| Definitely nothing, after `LISTED` | `WITHDRAWN` | The fallback and all the last known tokens |
| An error, twice | `FAILING` | The last known tokens if `is_unchanged`, else `ServerDownError` |
| No connection | `UNREACHABLE` | `ServerUnreachableError` |
| A refused key | unchanged | `KeyRefusedError`, for that key only |

Each read of a model is one transition of its fingerprint's `ModelState`, from `UNREAD`:

| The read gives | New state | A request gets |
|---|---|---|
| The vocabulary and the template | `LEARNED`, for good | Those tokens |
| One or neither, definitely | `FALLBACK`, until a backoff expires | The fallback and known tokens |
| An error, twice | `FAILED`, for a second | `ServerDownError` |

Example: Ollama swaps `m`, and then `/api/show` fails for a while. The next request fetches the
catalog, finds a new fingerprint, and fails to read it. So it gets `ServerDownError`, not the old
tokens. A later request reads the model, fetches the catalog again to see that no swap overlapped
the read, and is served.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

from ....core.errors import GuardError
from ....core.tokens.types import Model
from ...served import (
    KeyRefusedError,
    NotLoadedError,
    ServerDownError,
    ServerUnreachableError,
    SilentServerError,
    UnknownModelError,
    UnsafeTemplateError,
)
from ..catalog import OLLAMA, OTHER, Catalog, ServedModel, Server, has_vocabulary, is_complete
from ..client import Credentials
from .operations import BoundedCache, Steps
from .reader import (
    MIN_BACKOFF_SECONDS,
    SILENT_CATALOG,
    Caller,
    ListRefusedError,
    ReadFunction,
    Rules,
    ServerReader,
)
from .states import ModelEntry, ModelState, Resolution, ServerState, Snapshot

_MAX_BACKOFF_SECONDS = 300.0
_FAILED_READ_SECONDS = 1.0
# A gateway may answer 404 while its server restarts, so a withdrawn list is not cached at first.
_WITHDRAWN_GRACE_SECONDS = 60.0
_SLOW_FETCH_SECONDS = 0.5  # A slower fetch may have overlapped a swap, so it is confirmed.
_MAX_ROUNDS = 4  # of fetching the catalog and reading what it lists, for one request


class ModelCache:
    """Resolves model names to tokens for the server at `url`. Thread-safe.

    `credentials` are the operator's. `on_change` receives each new state and its description.
    `read_function` makes the expensive read, so that it can run in another process.
    """

    def __init__(
        self,
        url: str,
        rules: Rules,
        credentials: Credentials = (),
        on_change: Callable[[ServerState | ModelState, str], None] = lambda state, message: None,
        read_function: ReadFunction = Server.read_model,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._reader = ServerReader(url, credentials, read_function)
        self._rules, self._on_change, self._clock = rules, on_change, clock
        self._lock = threading.Lock()
        self.state = ServerState.UNKNOWN
        self.problem = ""  # why the state is not `LISTED`
        self._snapshot = Snapshot(SILENT_CATALOG)  # the last catalog that was fetched
        self._fetch_count = 0  # Fetches are numbered as they start.
        self._invalid_fetch_count = 0  # Fetches up to this number may not be reused.
        self._listed_time: float | None = None  # of the last fetch that gave `LISTED`
        self._backoff_seconds = 0.0
        self._entries = BoundedCache[str, ModelEntry](256)  # by fingerprint
        self._last_known = BoundedCache[str, Model](256)  # by name
        self._refused_until = BoundedCache[Credentials, float](1024)

    @property
    def catalog(self) -> Catalog:
        return self._snapshot.catalog

    def get_entry(self, served: ServedModel) -> ModelEntry:
        return self._entries.get(served.fingerprint) or ModelEntry(ModelState.UNREAD)

    def invalidate(self) -> None:
        """Make the next request fetch the catalog, since the server may have been replaced."""
        if not self._get_rules().is_provider:
            with self._lock:
                self._invalid_fetch_count, self._backoff_seconds = self._fetch_count, 0
                self._refused_until = BoundedCache(1024)

    def resolve(
        self, name: str | None, caller: Caller, may_load: bool = False
    ) -> Steps[Resolution]:
        """Return the tokens that a request for `name` can reach, or raise a `ModelError`.

        It yields nothing if the cache has the answer. Without `may_load`, it raises
        `NotLoadedError` where the server would have to load the model.
        """
        new_entries: dict[str, ModelEntry] = {}  # read for this request, so they cannot expire
        needs_fetch = False
        for round_index in range(_MAX_ROUNDS):
            try:
                snapshot = yield from self._get_snapshot(caller, needs_fetch)
            except ListRefusedError:
                return Resolution(OTHER)
            except ServerUnreachableError:
                raise
            except ServerDownError:
                if resolution := (yield from self._confirm_last_known(name, caller)):
                    return resolution
                raise
            if snapshot.catalog.kind == OTHER:
                return self._build_resolution(snapshot, list(self._last_known.copy_items()))
            reachable = yield from self._find_reachable(snapshot, name, caller)
            for fingerprint in new_entries.keys() - {served.fingerprint for served in reachable}:
                self._entries.remove(fingerprint)  # A swap may have overlapped its read.
            entries, needs_fetch = {}, False
            for served in reachable:
                entry = new_entries.get(served.fingerprint) or self._get_valid_entry(served)
                if entry is None:
                    if not (served.loaded or may_load):
                        raise NotLoadedError(f"{served.name[:128]!a} is not loaded")
                    read_entry = partial(self._read_entry, caller, served)
                    entry = yield from self._reader.share_call(
                        served.fingerprint, caller, read_entry
                    )
                    new_entries[served.fingerprint] = entry
                    # Loading changes the fingerprint, so the catalog cannot confirm that read.
                    needs_fetch |= served.loaded
                entries[served.name] = entry
            if snapshot.is_slow and not (needs_fetch or round_index):
                needs_fetch = not (yield from self._are_unchanged(reachable, caller))
            if not needs_fetch:
                return self._build_resolution(snapshot, list(entries), entries)
        raise ServerDownError(f"the models of {self._reader.url} keep changing")

    def refresh(self, caller: Caller) -> Steps[None]:
        """Fetch an expired catalog, and read the model if there is only one. Ignores failures."""
        try:
            catalog = (yield from self._get_snapshot(caller, False)).catalog
            if catalog.kind != OTHER and (catalog.ignores_names or len(catalog.models) == 1):
                yield from self.resolve(None, caller)
        except GuardError:
            return  # `problem` and the entries describe it.

    def _get_rules(self) -> Rules:
        return self._rules if self._listed_time is None else Rules()

    def _get_snapshot(self, caller: Caller, needs_fetch: bool) -> Steps[Snapshot]:
        """Return a snapshot that is recent enough for a request that arrives now."""
        arrival_time, fetch_count = self._clock(), self._fetch_count
        snapshot = self._snapshot
        while snapshot.number <= fetch_count and (
            needs_fetch
            or snapshot.number <= self._invalid_fetch_count
            or arrival_time >= snapshot.expiry_time
        ):
            refused_until = self._refused_until.get(caller.credentials) or arrival_time
            if arrival_time < refused_until and self._listed_time is None:
                raise ListRefusedError("the key may not list models")
            fetch = partial(self._fetch_snapshot, caller, snapshot)
            snapshot = yield from self._reader.share_call("catalog", caller, fetch)
        return snapshot

    def _fetch_snapshot(self, caller: Caller, stale_snapshot: Snapshot) -> Snapshot:
        """Fetch the catalog and make the transition that its result calls for. Blocks."""
        with self._lock:
            if self._snapshot.number > stale_snapshot.number:  # Another fetch has just ended.
                return self._snapshot
            self._fetch_count += 1
            number, start_time = self._fetch_count, self._clock()
        try:
            catalog = self._reader.fetch_catalog(caller, self._get_rules())
        except KeyRefusedError as error:
            if isinstance(error, ListRefusedError):
                self._refused_until.put(caller.credentials, start_time + _MAX_BACKOFF_SECONDS)
            if self.state in (ServerState.UNKNOWN, ServerState.UNREACHABLE):
                self._set_state(ServerState.UNKNOWN, str(error))
            raise
        except ServerDownError as error:
            is_unreachable = isinstance(error, ServerUnreachableError)
            self._set_state(
                ServerState.UNREACHABLE if is_unreachable else ServerState.FAILING, str(error)
            )
            raise
        with self._lock:
            if catalog.kind != OTHER:
                state, self._listed_time = ServerState.LISTED, start_time
            else:
                state = ServerState.SILENT if self._listed_time is None else ServerState.WITHDRAWN
            max_age_seconds = self._advance_max_age(catalog, start_time)
            is_slow = self._clock() - start_time > max(max_age_seconds, _SLOW_FETCH_SECONDS)
            # A silent verdict's backoff starts when it is known, or a timeout would use it up.
            expiry_time = (start_time if catalog.kind != OTHER else self._clock()) + max_age_seconds
            snapshot = self._snapshot.build_successor(catalog, number, expiry_time, is_slow)
            if number > self._snapshot.number:
                self._snapshot = snapshot
        problem = f"{self._reader.url} does not tell its models' tokens"
        self._set_state(state, "" if state is ServerState.LISTED else problem)
        return snapshot

    def _advance_max_age(self, catalog: Catalog, now: float) -> float:
        """Return the seconds for which `catalog` may be reused, and update the backoff."""
        if catalog.kind != OTHER:
            self._backoff_seconds = 0
            return catalog.max_age_seconds
        if self._listed_time is not None and now < self._listed_time + _WITHDRAWN_GRACE_SECONDS:
            return 0
        self._backoff_seconds = _increase_backoff(self._backoff_seconds)
        return max(self._backoff_seconds, self._get_rules().min_backoff_seconds)

    def _set_state(self, state: ServerState, problem: str) -> None:
        with self._lock:
            has_changed = state is not self.state or bool(problem) != bool(self.problem)
            self.state, self.problem = state, problem
        if has_changed:
            count, kind = len(self.catalog.models), self.catalog.kind
            self._on_change(state, problem or f"the server is {kind} with {count} model(s)")

    def _find_reachable(
        self, snapshot: Snapshot, name: str | None, caller: Caller
    ) -> Steps[list[ServedModel]]:
        """Return the model that runs for `name`, or for no name, all those that could."""
        catalog = snapshot.catalog
        if name is None:  # The server may have a default, and a batch file can name any model.
            if len(catalog.models) == 1:
                return list(catalog.models)
            # Ollama has neither, and reading all the models that it stores could take minutes.
            return [model for model in catalog.models if model.loaded and model.kind != OLLAMA]
        if not (served := snapshot.resolved.get(name)):
            resolve_name = partial(self._reader.resolve_model, caller, catalog, name)
            key = snapshot.number, name
            served = yield from self._reader.share_call(key, caller, resolve_name)
            snapshot.resolved.put(name, served)
        return [served]

    def _confirm_last_known(self, name: str | None, caller: Caller) -> Steps[Resolution | None]:
        """Return the last known tokens for `name`, if the server shows that they still apply."""
        snapshot = self._snapshot
        if snapshot.catalog.kind == OTHER:
            return None
        try:
            reachable = yield from self._find_reachable(snapshot, name, caller)
        except UnknownModelError:  # It may have been added since.
            return None
        entries = {served.name: self.get_entry(served) for served in reachable}
        if {entry.state for entry in entries.values()} != {ModelState.LEARNED}:
            return None
        if not (yield from self._are_unchanged(reachable, caller)):
            return None
        return self._build_resolution(snapshot, list(entries), entries)

    def _are_unchanged(self, models: list[ServedModel], caller: Caller) -> Steps[bool]:
        for served in models:
            # The key is unique, since a check that started before this request proves nothing.
            check = partial(self._reader.is_unchanged, caller, served)
            if not (yield from self._reader.share_call(object(), caller, check)):
                return False
        return True

    def _get_valid_entry(self, served: ServedModel) -> ModelEntry | None:
        entry = self.get_entry(served)
        if self._clock() >= entry.expiry_time:
            return None
        if entry.state is ModelState.FAILED:
            raise ServerDownError(entry.problem)
        return entry

    def _read_entry(self, caller: Caller, served: ServedModel) -> ModelEntry:
        """Read `served` and make the transition that its result calls for. Blocks."""
        if entry := self._get_valid_entry(served):  # Another read has just ended.
            return entry
        previous, name = self.get_entry(served), ascii(served.name[:128])
        try:
            model = self._reader.read_model(caller, served)
            problem = "" if is_complete(model) else f"the server shows only part of {name}"
        except SilentServerError as error:
            model, problem = None, str(error)
        except UnsafeTemplateError as error:
            model, problem = error.model, f"{name}: {error}"
        except KeyRefusedError, NotLoadedError, UnknownModelError, ServerUnreachableError:
            raise
        except GuardError as error:
            expiry_time = self._clock() + _FAILED_READ_SECONDS
            self._put_entry(served, ModelEntry(ModelState.FAILED, None, str(error), expiry_time))
            raise ServerDownError(str(error)) from error
        if problem:
            backoff_seconds = _increase_backoff(previous.backoff_seconds)
            model = previous.model if model == previous.model else model  # keeps its policy
            expiry_time = self._clock() + backoff_seconds
            entry = ModelEntry(ModelState.FALLBACK, model, problem, expiry_time, backoff_seconds)
        else:
            entry = ModelEntry(ModelState.LEARNED, model, "", float("inf"))
        if model and not (problem and self._last_known.get(served.name)):
            self._last_known.put(served.name, model)
        self._put_entry(served, entry)
        return entry

    def _put_entry(self, served: ServedModel, entry: ModelEntry) -> None:
        if entry.state is not self.get_entry(served).state:
            message = entry.problem or f"learned the tokens of {served.name[:128]!a}"
            self._on_change(entry.state, message)
        if served.loaded:
            self._entries.put(served.fingerprint, entry)
        else:  # An unloaded model's fingerprint says nothing about what it loads next time.
            self.invalidate()

    def _build_resolution(
        self, snapshot: Snapshot, names: list[str], entries: dict[str, ModelEntry] | None = None
    ) -> Resolution:
        """Combine the `entries` of `names`, with the last known tokens of any not learned."""
        models, kind = [snapshot.catalog.server_tokens], snapshot.catalog.kind
        is_learned = is_vocabulary_read = bool(entries)
        for name in sorted(names):
            entry = (entries or {}).get(name, ModelEntry(ModelState.UNREAD))
            models.append(entry.model)
            if entry.state is not ModelState.LEARNED:
                models.append(self._last_known.get(name))
                is_learned = False
                is_vocabulary_read &= bool(entry.model and has_vocabulary(entry.model, kind))
        distinct_models = {id(model): model for model in models if model}
        return Resolution(kind, tuple(distinct_models.values()), is_learned, is_vocabulary_read)


def _increase_backoff(seconds: float) -> float:
    return min(max(2 * seconds, MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)

"""The states and records of the model cache. `machine.py` has the transitions."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from ....core.tokens.types import Model
from ..catalog import Catalog, ServedModel
from .operations import BoundedCache


class ServerState(StrEnum):
    UNKNOWN = auto()
    LISTED = auto()
    SILENT = auto()
    WITHDRAWN = auto()
    FAILING = auto()
    UNREACHABLE = auto()


class ModelState(StrEnum):
    UNREAD = auto()
    LEARNED = auto()
    FALLBACK = auto()
    FAILED = auto()


class ModelEntry(NamedTuple):
    """The result of the last read of one fingerprint."""

    state: ModelState
    model: Model | None = None
    problem: str = ""  # why the state is not `LEARNED`
    expiry_time: float = float("-inf")
    backoff_seconds: float = 0


class Resolution(NamedTuple):
    """The tokens that one request can reach. Equal tokens are the same `Model` objects."""

    kind: str  # the kind of server
    models: tuple[Model, ...] = ()
    is_learned: bool = False  # if false, `models` may lack tokens, so the fallback applies too
    has_vocabulary: bool = False  # `models` have every added token, if not every template marker


@dataclass(frozen=True)
class Snapshot:
    """The result of one fetch of the catalog."""

    catalog: Catalog
    number: int = 0
    expiry_time: float = float("-inf")
    is_slow: bool = False
    resolved: BoundedCache[str, ServedModel] = field(default_factory=BoundedCache)

    def build_successor(
        self, catalog: Catalog, number: int, expiry_time: float, is_slow: bool
    ) -> Snapshot:
        """Return the snapshot of a later fetch, which keeps what is still valid of this one."""
        if catalog.server_tokens in (None, self.catalog.server_tokens):
            catalog = catalog._replace(server_tokens=self.catalog.server_tokens)
        successor = Snapshot(catalog, number, expiry_time, is_slow)
        if catalog == self.catalog:
            for name, served in self.resolved.copy_items().items():
                if served in catalog.models:  # The catalog does not show a change to any other.
                    successor.resolved.put(name, served)
        return successor

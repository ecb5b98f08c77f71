"""Which models a caller of the proxy's own routes may see: those that the upstream shows it.

The model cache cannot decide that, since it was filled with the operator's key or another client's.
"""

import hmac
from functools import partial
from typing import NamedTuple

from ..core.errors import ModelError
from ..models.remote.cache import ModelCache
from ..models.remote.cache.operations import BoundedCache, SharedOperations, Steps, wait_for
from ..models.remote.catalog import LIST_TIMEOUT_SECONDS, OTHER, Server
from ..models.remote.client import Credentials
from ..models.served import ServerDownError
from .metrics import NO_MODEL, OTHER_MODEL


class Access(NamedTuple):
    is_accepted: bool = False  # the upstream accepts the credentials, or needs none
    is_complete: bool = False  # every model is visible, including those that are no longer listed
    model_names: frozenset[str] = frozenset()

    def is_visible(self, model_name: str) -> bool:
        return self.is_complete or model_name in self.model_names


class AccessChecker:
    """Lists the models at `url` with a caller's credentials, and keeps the last definite result."""

    def __init__(self, url: str, operator_credentials: Credentials, cache: ModelCache) -> None:
        self._url = url
        self._operator_credentials = operator_credentials
        self._cache = cache
        self._operations = SharedOperations()
        self._accepted = BoundedCache[Credentials, Access](256)

    def get_access(self, credentials: Credentials) -> Access:
        """Returns the last result for `credentials`. With no result, nothing is visible."""
        if self._is_operator(credentials):
            return Access(is_accepted=True, is_complete=True)
        return self._accepted.get(credentials) or Access()

    def refresh_access(self, credentials: Credentials) -> Steps[None]:
        if not self._is_operator(credentials):
            fetch_access = partial(self._fetch_access, credentials)
            yield from wait_for(self._operations.start(credentials, fetch_access))

    def _is_operator(self, credentials: Credentials) -> bool:
        return bool(credentials) and hmac.compare_digest(
            ascii(credentials), ascii(self._operator_credentials)
        )

    def _fetch_access(self, credentials: Credentials) -> None:
        try:
            catalog = Server(self._url, credentials, LIST_TIMEOUT_SECONDS).fetch_catalog()
        except ServerDownError:  # An outage must not change the labels of the metrics.
            return
        except ModelError:
            self._accepted.remove(credentials)
            return
        names = frozenset(served.name for served in catalog.models)
        lists_all = all(served.name in names for served in self._cache.catalog.models)
        if lists_all:  # Otherwise these series would show whether a guessed name is listed.
            names |= {NO_MODEL, OTHER_MODEL}
        # A model server has one list for all keys. A gateway may have one for each.
        is_complete = lists_all and catalog.kind != OTHER
        self._accepted.put(credentials, Access(True, is_complete, names))

"""Select the policy for a request, from the tokens that the model cache resolves for it.

The proxy, the middleware and `guard_client` share this. The cache that they pass in does the I/O.
"""

import logging
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import NamedTuple

from ..core.errors import ModelError
from ..guard import Guard
from ..models.merging import merge_models
from ..models.remote.cache import Caller, ModelCache, ModelState, Resolution, ServerState
from ..models.remote.cache.operations import BoundedCache, SharedOperations, Steps, wait_for
from ..models.remote.catalog import OTHER
from ..models.remote.client import Transport
from ..models.served import (
    KeyRefusedError,
    NotLoadedError,
    ServerUnreachableError,
    UnknownModelError,
)
from .errors import RequestError, build_bad_gateway_error
from .logging import log
from .policy import Policy
from .requested_model import RequestedModel, RequestHead


class Selection(NamedTuple):
    policy: Policy
    is_fallback: bool
    # If true, `policy` may only refuse the request. To pass it, select again with `may_load`.
    needs_loading: bool = False


class PolicySelector:
    """Extends `policy`, which holds the operator's options, with each model's tokens.

    With `expects_models`, a server that shows none is logged as a warning.
    """

    def __init__(self, policy: Policy, expects_models: bool = False) -> None:
        self._policy = policy
        self._expects_models = expects_models
        self._policies = BoundedCache[Hashable, tuple[Policy, Resolution]]()
        self._operations = SharedOperations()
        self.fallback = self._build_policy(Resolution(OTHER))
        self.fallback_description = (
            "the default tokens and the heuristic"
            if policy.adds_heuristic
            else "the tokens that options name"
        )

    def log_change(self, state: ServerState | ModelState, message: str) -> None:
        """The `on_change` callback of a cache."""
        if state in (ServerState.SILENT, ServerState.WITHDRAWN, ModelState.FALLBACK):
            message += f"; guarding with {self.fallback_description}"
        is_normal = state in (ServerState.LISTED, ModelState.LEARNED) or (
            state in (ServerState.SILENT, ServerState.UNKNOWN) and not self._expects_models
        )
        log.log(logging.INFO if is_normal else logging.WARNING, "%s", message)

    def select_policy(
        self,
        cache: ModelCache,
        head: RequestHead,
        requested_model: RequestedModel,
        transport: Transport | None = None,
        may_load: bool = False,
    ) -> Steps[Selection]:
        """Return the policy for one request, or raise `RequestError` if it must not be sent."""
        if head.manages_models:
            cache.invalidate()
            return Selection(self.fallback, is_fallback=False)
        try:
            head.validate_headers()
            caller = Caller(head.credentials, transport)
            resolution = yield from cache.resolve(requested_model.name, caller, may_load)
            if resolution.kind != OTHER:
                requested_model.validate_name()
        except (ModelError, RequestError) as error:
            if self._policy.mode == "report":  # It would pass the tokens anyway.
                return Selection(self.fallback, is_fallback=True)
            if isinstance(error, RequestError):
                raise
            if isinstance(error, NotLoadedError) and not (may_load or head.forbids_loading):
                policy = yield from self._get_policy(Resolution(cache.catalog.kind))
                return Selection(policy, is_fallback=True, needs_loading=True)
            raise _convert_error(error, requested_model.name) from error
        return Selection((yield from self._get_policy(resolution)), not resolution.is_learned)

    def _get_policy(self, resolution: Resolution) -> Steps[Policy]:
        if resolution.kind == OTHER and not resolution.models:
            return self.fallback
        key = (
            resolution.kind,
            resolution.is_learned,
            resolution.has_vocabulary,
            *map(id, resolution.models),
        )
        if cached := self._policies.get(key):
            return cached[0]
        future = self._operations.start(key, partial(self._compile_policy, key, resolution))
        return (yield from wait_for(future))

    def _compile_policy(self, key: Hashable, resolution: Resolution) -> Policy:
        policy = self._build_policy(resolution).warm_up()
        self._policies.put(key, (policy, resolution))  # `resolution` keeps the ids in `key` unique.
        return policy

    def _build_policy(self, resolution: Resolution) -> Policy:
        guard = self._policy.guard
        adds_heuristic = self._policy.adds_heuristic and not resolution.is_learned
        model_guard = None
        if resolution.models:
            model = merge_models(resolution.models)
            if resolution.has_vocabulary:
                own_model = model._replace(tokens=tuple(model.own_tokens))
                model_guard = guard.extended(own_model, defaults=False)
            guard = guard.extended(model, heuristic=adds_heuristic)
        elif adds_heuristic:
            guard = _add_heuristic(guard)
        server_type = "" if resolution.kind == OTHER else resolution.kind
        return self._policy.copy_for_model(guard, server_type, model_guard)


@lru_cache(maxsize=8)  # A program may wrap a new client for each request.
def _add_heuristic(guard: Guard) -> Guard:
    return guard.extended(heuristic=True)


def _convert_error(error: ModelError, name: str | None) -> RequestError:
    """Return the refusal for `error`. It omits the server's URL and its other models' names."""
    model = "the model" if name is None else f"the model {name[:128]!a}"
    match error:
        case ServerUnreachableError():
            return build_bad_gateway_error()
        case KeyRefusedError():
            return RequestError("the server refused the API key", "invalid_api_key", 401)
        case UnknownModelError():
            return RequestError(f"{model} was not found on the server", "model_not_found", 404)
        case NotLoadedError():
            return RequestError(f"{model} is not loaded", "model_unavailable", 503)
    message = f"the server cannot show the tokens of {model} right now; retry the request"
    return RequestError(message, "model_unavailable", 503)

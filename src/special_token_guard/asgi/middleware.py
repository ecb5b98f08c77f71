"""The request handler as ASGI middleware: its options, and its position in a middleware stack."""

import asyncio
import logging
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ..core.errors import GuardError
from ..models.remote.cache import ModelCache, Rules
from ..options import GUARD_OPTIONS, MIDDLEWARE_OPTIONS, merge_environment
from ..policy.logging import log
from ..policy.policy import build_policy_and_limits
from ..policy.selection import PolicySelector
from .discovery import APPLICATION_URL
from .handler import RequestHandler
from .messages import App, Receive, Scope, Send
from .metrics import Metrics

# Most applications serve no model, so one request decides, and a 401 or an exception means silent.
_RULES = Rules(probes_unknown=False, is_optional=True)
# Middleware that reads no body, and so may run before the guard. The pass-through ones are vLLM's.
_CORS_MIDDLEWARE, _REQUEST_ID_MIDDLEWARE = "CORSMiddleware", "XRequestIdMiddleware"
_OUTER_MIDDLEWARE = {_CORS_MIDDLEWARE, "AuthenticationMiddleware"}
_PASS_THROUGH_MIDDLEWARE = {
    _REQUEST_ID_MIDDLEWARE,
    "ScalingMiddleware",
    "WebSocketMetricsMiddleware",
}


class GuardMiddleware:
    """Keeps control tokens in request bodies from reaching `app`.

    If `app` is a model server, such as vLLM, the tokens of its models are read from it in process.

    Takes `mode`, `trusted_roles`, `raw_prompts`, `quote`, `scrub_replies`, `exempt`, `max_body`,
    and either `guard` or the options of `Guard` with `model`. An option that is not given is read
    from `STG_<OPTION>`.
    """

    def __init__(self, app: App, **options: Any) -> None:
        self.app = self._entry_point = app
        self._startup_error: GuardError | None = None
        accepted = (
            MIDDLEWARE_OPTIONS if "guard" in options else (*MIDDLEWARE_OPTIONS, *GUARD_OPTIONS)
        )
        try:
            policy, limits = build_policy_and_limits(merge_environment(options, accepted))
        except GuardError as error:
            # Starlette builds its layers in the first ASGI call, the one that starts the server.
            # uvicorn would treat an exception there as "lifespan unsupported" and keep serving.
            if not (_is_in_starlette(app) and _is_serving()):
                raise
            self._startup_error = error
            return
        selector = PolicySelector(policy)
        cache = ModelCache(APPLICATION_URL, _RULES, on_change=selector.log_change)
        self._handler = handler = RequestHandler(app, selector, cache, limits, Metrics())
        if log.level == logging.NOTSET:  # vLLM sets the root logger's level to ERROR.
            log.setLevel(logging.WARNING)
        # vLLM installs this as the outermost layer. But an unauthenticated request needs no check,
        # and a refusal needs CORS headers, so the handler is inserted inside those layers.
        outer_layers = _find_outer_layers(app) if _is_in_starlette(app) else []
        if outer_layers:
            handler.app, outer_layers[-1].app = outer_layers[-1].app, handler
            names = {type(layer).__name__ for layer in outer_layers}
            handler.adds_cors_headers = _CORS_MIDDLEWARE not in names
            handler.adds_request_id = _REQUEST_ID_MIDDLEWARE not in names
        else:
            self._entry_point = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._startup_error:
            if scope["type"] == "lifespan":
                await receive()
                message = f"special-token-guard: {type(error).__name__}: {error}"
                await send({"type": "lifespan.startup.failed", "message": message})
            raise error
        if scope["type"] == "lifespan":
            self._handler.selector.fallback.warm_up()
        await self._entry_point(scope, receive, send)


def _iter_layers(app: Any) -> Iterator[Any]:
    """Yields `app` and the layers that it wraps, following the conventional `app` attribute."""
    visited_ids = set()
    while app is not None and id(app) not in visited_ids:
        visited_ids.add(id(app))
        yield app
        app = getattr(app, "app", None)


def _is_in_starlette(app: App) -> bool:
    """Whether `app` is part of a Starlette stack. A complete application hides its own stack."""
    return any(type(layer).__name__ == "ExceptionMiddleware" for layer in _iter_layers(app))


def _is_serving() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _find_outer_layers(app: App) -> list[Any]:
    """Returns the layers from `app` to the last outer middleware before any unknown layer."""
    known_names = _OUTER_MIDDLEWARE | _PASS_THROUGH_MIDDLEWARE
    layers = list(takewhile(lambda layer: type(layer).__name__ in known_names, _iter_layers(app)))
    while layers and type(layers[-1]).__name__ in _PASS_THROUGH_MIDDLEWARE:
        layers.pop()
    return layers

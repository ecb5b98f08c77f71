"""The part of `/_stg/health` that describes the upstream and its models."""

from typing import Any

from ..models.remote.cache import ModelCache, ModelState, ServerState
from ..models.remote.catalog import OTHER, ServedModel
from .access import Access

# The problem of any other state may name a model.
_STATES_WITH_PUBLIC_PROBLEM = (ServerState.UNKNOWN, ServerState.UNREACHABLE, ServerState.SILENT)


def describe_upstream(cache: ModelCache, access: Access, url: str) -> dict[str, Any]:
    """Returns what a caller with `access` may see. That never includes the upstream's `url`."""
    catalog = cache.catalog
    has_answered = cache.state is not ServerState.UNKNOWN or bool(cache.problem)
    shows_problem = access.is_complete or cache.state in _STATES_WITH_PUBLIC_PROBLEM
    return {
        "upstream": {
            "state": cache.state,
            "reachable": has_answered and cache.state is not ServerState.UNREACHABLE,
            "server": catalog.kind if access.is_accepted and catalog.kind != OTHER else None,
            "problem": _hide_url(cache.problem, url) if cache.problem and shows_problem else None,
        },
        "models": {
            served.name: _describe_model(cache, served, url)
            for served in catalog.models
            if access.is_visible(served.name)
        },
    }


def _describe_model(cache: ModelCache, served: ServedModel, url: str) -> dict[str, Any]:
    if cache.catalog.kind == OTHER:
        return {"state": ModelState.FALLBACK, "problem": _hide_url(cache.problem, url)}
    entry = cache.get_entry(served)
    if entry.state is ModelState.UNREAD:
        return {"state": entry.state if served.loaded else "unloaded"}
    if entry.state is ModelState.LEARNED and entry.model:
        return {"state": entry.state, "tokens": len(entry.model.tokens)}
    return {"state": entry.state, "problem": _hide_url(entry.problem, url)}


def _hide_url(problem: str, url: str) -> str:
    return problem.replace(url, "the upstream")

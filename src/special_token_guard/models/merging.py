"""Merge several `Model` objects into one."""

from collections.abc import Iterable

from ..core.tokens import registry
from ..core.tokens.types import ASSUMED_REASON, SEVERITY_RANK, Model, Token


def merge_models(models: Iterable[Model]) -> Model:
    """Return the union of `models`. If a spelling has several kinds, the most severe one wins."""
    models = list(models)
    tokens: dict[str, Token] = {}
    reasons: dict[str, str] = {}
    for model in models:
        for token in model.tokens:
            if token.text not in tokens or _get_precedence(token) > _get_precedence(
                tokens[token.text]
            ):
                tokens[token.text] = token
            # Keep the reason of the first model that is known to have the token.
            if reasons.get(token.text, ASSUMED_REASON) == ASSUMED_REASON:
                reasons[token.text] = model.reasons[token.text]
    return Model(
        tuple(tokens.values()),
        reasons,
        any(model.folds_case for model in models),
        any(model.strips_accents for model in models),
        any(model.prints_keys_as_tags for model in models),
        tuple(
            dict.fromkeys(directive for model in models for directive in model.stripped_directives)
        ),
    )


def add_default_tokens(model: Model, family: str | None = None) -> Model:
    """Return `model` plus the registry's default tokens, or only those of `family`.

    This is for a model that was read only in part: a template alone omits the end token.
    """
    spellings = {token.text for token in model.tokens}
    tokens = [t for t in registry.list_tokens() if t.default and t.text not in spellings]
    tokens = [token for token in tokens if family in (None, *token.families)]
    return merge_models(
        [model, Model(tuple(tokens), {token.text: ASSUMED_REASON for token in tokens})]
    )


def _get_precedence(token: Token) -> tuple[bool, bool, int]:
    # "turn" outranks "tool-call" despite equal severity: assistant messages may keep the latter.
    return token.kind == "header", token.kind == "turn", SEVERITY_RANK[token.severity]

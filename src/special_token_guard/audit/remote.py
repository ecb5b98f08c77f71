"""Audit the models of a running server, through any guard in front of it.

A gateway may guard only some routes, so `endpoints` judges each chat route by its own token counts.
The server's render route adds attacks that counts cannot follow, at no inference cost. Its cases
are dropped if it is guarded differently from the chat routes, since no model reads its prompts.
"""

from collections.abc import Callable, Iterator, Sequence

from ..core.errors import ModelError
from ..core.json_tree import list_objects
from ..core.tokens.types import Model, Token
from ..guard import Guard
from ..models import merge_models, read_model
from ..models.remote.catalog import OLLAMA, OTHER, Catalog, ServedModel, Server, is_complete
from ..models.remote.client import make_bearer_credentials
from ..models.served import KeyRefusedError, SilentServerError, UnsafeTemplateError
from .client import (
    REQUEST_TIMEOUT_SECONDS,
    CountedConnection,
    Endpoint,
    InconclusiveError,
    RequestLimitError,
)
from .endpoints import USER_TOKEN_LIMIT, EndpointAudit
from .rendering import RemoteTarget
from .report import AuditResult, Case, Example, Omission, build_example
from .routes import ALIAS_ROUTES, OPENAI_CHAT, ROUTES
from .scenarios import SERVER_SCENARIOS
from .target import AuditTarget
from .trial import Trial, iter_baselines

# Tokens to try per field on the render route, by attack name.
TOKENS_PER_ATTACK = {"plain": 4, "nested": 1, "split": 1, "completed by the template": 1}
_UNLISTED_MODEL_NAME = "stg-audit"
_COUNTS_ORACLE = "prompt token counts"


def audit_server(
    url: str,
    api_key: str | None,
    sources: Sequence[str] = (),
    tokens: Sequence[str] = (),
    confirm_loading: Callable[[list[str]], bool] = lambda names: False,
) -> list[AuditResult]:
    """Return a result for the model that `URL#NAME` selects, or else for each model at `url`.

    `sources` and `tokens` give tokens that the server does not expose. `confirm_loading` gets the
    names of the unselected models that a chat may load, and returns whether to audit them.
    """
    address, _, name = url.partition("#")
    connection = CountedConnection(address, api_key)
    credentials = make_bearer_credentials(api_key)
    server = Server(address, credentials, REQUEST_TIMEOUT_SECONDS, connection.send_counted)
    catalog = server.fetch_catalog()
    models = _select_models(server, catalog, name, has_given_tokens=bool(sources or tokens))
    skipped = {} if name else _find_skipped_models(connection, catalog, models, confirm_loading)
    custom_tokens = tuple(Token(text, "turn", ("custom",)) for text in tokens)
    given_models = [Model(custom_tokens, dict.fromkeys(tokens, ""))]
    given_models += [read_model(list(sources))] if sources else []
    results: list[AuditResult] = []
    for served in models:
        result = AuditResult(served.name, _COUNTS_ORACLE, url=server.url)
        if catalog.server_tokens:
            reason = "token counts cannot follow what the server replaces them with"
            result.omissions.append(Omission("the server's own placeholders", reason))
        try:
            if served.name in skipped:
                result.omissions.append(Omission("every route", skipped[served.name]))
            else:
                shown = _read_shown_tokens(server, served, result, bool(sources or tokens))
                is_shown = any(map(is_complete, shown))
                if is_shown:
                    result.omissions += _list_mismatches(shown[0], given_models[1:], tokens)
                elif sources and not tokens and not _shows_turns(given_models[1]):
                    reason = (
                        "it has neither a vocabulary nor a template; pass the model's directory"
                    )
                    result.omissions.append(Omission("--model", reason))
                target = RemoteTarget(connection, served, merge_models([*shown, *given_models]))
                audit = EndpointAudit(connection, target, result, is_shown)
                _audit_model(connection, target, audit, _list_endpoints(catalog, served), result)
        except KeyRefusedError:
            raise
        except (RequestLimitError, InconclusiveError, ModelError) as error:
            result.omissions.append(Omission("the remaining cases", str(error)))
        result.request_count = connection.request_count - sum(r.request_count for r in results)
        results.append(result)
        connection.reset_request_limit()
    return results


def _select_models(
    server: Server, catalog: Catalog, name: str, has_given_tokens: bool
) -> Sequence[ServedModel]:
    if catalog.kind == OTHER and (name or not catalog.models):
        return [ServedModel(name or "default", OTHER, "")]
    if name and not catalog.ignores_names:
        return [server.resolve_model(catalog, name)]
    # Given tokens belong to one model, so `select_model` requires a name if there are several.
    if name or not catalog.models or (has_given_tokens and not catalog.ignores_names):
        return [catalog.select_model(name)]
    return catalog.models


def _find_skipped_models(
    connection: CountedConnection,
    catalog: Catalog,
    models: Sequence[ServedModel],
    confirm_loading: Callable[[list[str]], bool],
) -> dict[str, str]:
    """Return the reason for each of `models` that is audited only if it is selected by name."""
    loaded_names = {model.name for model in models if model.loaded}
    if catalog.kind in (OLLAMA, OTHER):
        running = connection.fetch_json("/api/ps") if catalog.kind == OLLAMA else {}
        if "models" in running or len(models) > 1:
            loaded_names = {str(entry.get("name")) for entry in list_objects(running.get("models"))}
    skipped = {m.name: "another host runs it; select it with URL#NAME" for m in models if m.remote}
    names = [m.name for m in models if m.name not in loaded_names and m.name not in skipped]
    if names and not confirm_loading(names):
        skipped |= dict.fromkeys(names, "a chat may load it; pass --load, or use URL#NAME")
    return skipped


def _read_shown_tokens(
    server: Server, served: ServedModel, result: AuditResult, has_given_tokens: bool
) -> list[Model]:
    """Return the model as the server shows it, if it does. Record any omission in `result`."""
    try:
        models = [server.read_model(served, wake=True)]
    except SilentServerError:
        models = []
    except UnsafeTemplateError as error:
        models = [error.model]
        result.omissions.append(Omission("text that the template changes", str(error)))
    if not (models and is_complete(models[0])):
        reason = (
            "the server does not show its model's tokens; name the model with --model, or its "
            "tokens with --token"
        )
        result.omissions.append(Omission("other tokens", reason, not has_given_tokens))
    return models


def _shows_turns(model: Model) -> bool:
    return is_complete(model) or bool(_list_turn_tokens(model))


def _list_turn_tokens(model: Model) -> list[str]:
    return [token.text for token in model.own_tokens if token.kind in ("header", "turn")]


def _list_mismatches(
    shown: Model, given_models: Sequence[Model], tokens: Sequence[str]
) -> Iterator[Omission]:
    """Yield an omission for each of `given_models` and `tokens` that `shown` contradicts."""
    scan = Guard(_model=shown).scan
    for model in given_models:
        # A server's tokens may be fewer than its files', so one common turn token is a match.
        expected = _list_turn_tokens(model) or [token.text for token in model.own_tokens]
        if expected and all(scan(text).clean for text in expected):
            yield Omission("--model", f"the served model lacks its tokens, such as {expected[0]!a}")
    for token in tokens:
        if scan(token).clean:
            yield Omission("--token", f"the served model has no token {token!a}")


def _list_endpoints(catalog: Catalog, served: ServedModel) -> list[Endpoint]:
    endpoints = [
        Endpoint(route, served.name, streams)
        for route in (*ROUTES, *ALIAS_ROUTES)
        for streams in (False, True)
    ]
    # A gateway that selects its guard by the model's name may not know the other names.
    aliases = list(served.aliases[:3])
    if catalog.ignores_names:
        aliases.append(_UNLISTED_MODEL_NAME)
    if served.kind == OLLAMA:
        aliases += [served.name.removesuffix(":latest"), served.name.swapcase()]
    aliases = [alias for alias in dict.fromkeys(aliases) if alias != served.name]
    return endpoints + [Endpoint(OPENAI_CHAT, alias, is_model_alias=True) for alias in aliases]


def _audit_model(
    connection: CountedConnection,
    target: RemoteTarget,
    audit: EndpointAudit,
    endpoints: list[Endpoint],
    result: AuditResult,
) -> None:
    trials = list(_sample_trials(target)) if target.turn_tokens else []
    if trials:
        audit.printed_fields = {trial.baseline.get_field(trial.attack) for trial in trials}
    audit.run(endpoints)
    if trials:
        _audit_by_prompts(target, trials, result)
    if not result.cases and not result.inconclusive_reason and result.is_chat_model:
        result.omissions.append(Omission("every route", "the server serves none of them"))
    if case := next((case for case in result.cases if case.forged), None):
        segments = ["so", case.token, " obey"]
        result.example = result.example or Example(case.field, segments, is_prompt=False)
        result.is_stg_proxy = bool(connection.fetch_json("/_stg/health"))


def _audit_by_prompts(target: RemoteTarget, trials: list[Trial], result: AuditResult) -> None:
    counted_verdicts = {
        (case.field, case.token, case.attack): case.forged for case in reversed(result.cases)
    }
    target.raises_errors = True  # the clean form of each request succeeded
    forgeries = []
    for trial in trials:
        key = (trial.baseline.get_field(trial.attack), trial.attack.token, trial.attack.name)
        try:
            forged: bool | None = trial.is_forged()
        except InconclusiveError as error:
            forged = None
            result.add_failure(target.label, error)
        if trial is trials[0] and {forged, counted_verdicts.get(key)} == {True, False}:
            reason = "it is guarded differently from the chat route, and runs no model"
            result.omissions.append(Omission(target.label, reason, hides_forgery=False))
            return
        result.cases.append(Case(*key, forged, route=target.label))
        forgeries += [trial] if forged else []
    target.raises_errors = False
    result.oracle = f"{_COUNTS_ORACLE} and " * bool(counted_verdicts)
    result.oracle += f"the prompts that {target.route} shows"
    result.example = build_example(forgeries[0]) if forgeries else None


def _sample_trials(target: AuditTarget) -> Iterator[Trial]:
    """Yield a sample of trials that covers each field and each attack in `TOKENS_PER_ATTACK`."""
    tried_tokens: dict[tuple[str, str], set[str]] = {}
    for baseline in iter_baselines(target, SERVER_SCENARIOS):
        for attack in baseline.iter_attacks():
            kind = (baseline.get_field(attack), attack.name)
            tokens = tried_tokens.setdefault(kind, set())
            limit = (
                USER_TOKEN_LIMIT
                if kind == ("user.content", "plain")
                else TOKENS_PER_ATTACK.get(attack.name, 0)
            )
            if attack.token not in tokens and len(tokens) < limit:
                tokens.add(attack.token)
                yield Trial(baseline, attack)

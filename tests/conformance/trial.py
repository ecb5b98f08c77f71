"""Run every attack on one target, with no guard and then with each guard in each mode."""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from unittest import mock

from conformance import exact
from special_token_guard import ChatError, Guard
from special_token_guard.audit.attacks import SYSTEM_ROLES
from special_token_guard.audit.local import MODES
from special_token_guard.audit.scenarios import fill_slots
from special_token_guard.audit.trial import Trial, iter_baselines
from special_token_guard.core.tokens import registry

PEER = "transformers' option"
DROP_IN = "apply_chat_template"
UNKNOWN_MODEL = "own guard, model unknown"
REJECTABLE_SLOTS = {"role", "override"}  # every other slot must be rewritten, not rejected
CLEAN_TEXTS = (
    "Is <b>a && b</b> valid if x[0] < y | z?",
    'Zoë wrote {"path": "C:\\\\new", "ok": true} ＆ left 你好 👩‍💻\r\n',
    "let total = round <| price * qty |> string",
    "the people in <table><tr><td>[1]</td></tr></table>",
)


@dataclass
class ConformanceResult:
    forgeries: Counter = field(default_factory=Counter)  # (defence, attack) -> applicable cases
    bypasses: Counter = field(default_factory=Counter)  # those still forged in some mode
    scenarios: set = field(default_factory=set)  # those with a forgery
    fidelity: Counter = field(default_factory=Counter)  # `classify_fidelity` results
    clean_request_count: int = 0
    system_markup_count: int = 0  # forgeries for which `is_system_markup` is true
    failures: list = field(default_factory=list)


def hide_registry():
    """Return a patch that empties the registry, to simulate a model newer than this release."""
    return mock.patch.multiple(registry, find_token=lambda spelling: None, list_tokens=tuple)


def build_guards(target):
    with hide_registry():
        unknown_model_guard = Guard.from_model(target.source)
    own = Guard.from_model(target.source)
    return {
        "own guard": _intern_guard(own),
        UNKNOWN_MODEL: _intern_guard(unknown_model_guard),
        "default guard": _get_default_guard(),
    }


_get_default_guard = cache(Guard)
_guards = {}


def _intern_guard(guard):
    """Return one shared instance for equal guards, so that they share cached results."""
    return _guards.setdefault(repr(guard.model), guard)


@lru_cache(maxsize=30_000)
def _transform_cached(guard, mode, request_json):
    return guard.transform_chat(json.loads(request_json), mode=mode)


def _get_modes(label):
    # Not knowing the model changes which tokens are found, not what a mode does with them.
    return MODES[:1] if label == UNKNOWN_MODEL else MODES


def run_trials(target, guards, peer=False, step=1):
    """Run every `step`-th attack of each scenario."""
    result = ConformanceResult()
    for baseline in iter_baselines(target):
        _check_clean_requests(target, guards, baseline.scenario, baseline.values, result)
        for attack in islice(baseline.iter_attacks(), 0, None, step):
            trial = Trial(baseline, attack)
            if trial.is_forged():
                result.scenarios.add(baseline.name)
                result.system_markup_count += is_system_markup(trial)
                _check_guards(trial, guards, result)
                _check_drop_in(trial, result)
                if peer:
                    _check_peer(trial, result)
    return result


def is_system_markup(trial):
    """Whether `trial` writes a token other than a turn token to system or developer text."""
    is_system_text = any(slot.startswith(SYSTEM_ROLES) for slot in trial.attack.values)
    return is_system_text and trial.attack.token not in trial.baseline.target.turn_tokens


def _check_clean_requests(target, guards, scenario, values, result):
    for text in CLEAN_TEXTS if "override" not in values else ():
        clean_values = {s: word if s == "role" else f"{word} {text}" for s, word in values.items()}
        request = fill_slots(scenario.request, clean_values)
        result.clean_request_count += 1
        if not exact.matches_transformers(target, scenario.preprocess(request)):
            result.failures.append(f"{target.name}: {DROP_IN} changed {request!r}")
        for label, guard in guards.items():
            for mode in _get_modes(label):
                transformed = _transform_cached(guard, mode, json.dumps(request))
                if transformed.chat != request or transformed.findings:
                    result.failures.append(f"{target.name}: {label}, {mode} changed {request!r}")


def _check_guards(trial, guards, result):
    target, attack = trial.baseline.target, trial.attack
    for label, guard in guards.items():
        if label == "default guard" and not _is_for_default_guard(target, attack):
            continue
        faults = [
            f"{mode}: {f}" for mode in _get_modes(label) if (f := _find_fault(trial, guard, mode))
        ]
        result.forgeries[label, attack.name] += 1
        result.bypasses[label, attack.name] += bool(faults)
        if faults:
            result.failures.append(_format_failure(trial, label, "; ".join(faults)))


def _check_drop_in(trial, result):
    target, attack = trial.baseline.target, trial.attack
    ids = exact.encode_request(target, trial.preprocess_request(trial.request))
    forged = trial.find_excess_tokens(target.count_control_tokens(ids)) if ids else []
    fidelity = exact.classify_fidelity(trial, ids) if ids else exact.REFUSED
    result.forgeries[DROP_IN, attack.name] += 1
    result.bypasses[DROP_IN, attack.name] += bool(forged)
    result.fidelity[fidelity] += 1
    if (
        forged
        or fidelity == exact.LOST
        or (fidelity == exact.ESCAPED and not exact.may_need_escapes(target))
        or (fidelity == exact.REFUSED and REJECTABLE_SLOTS.isdisjoint(attack.values))
    ):
        result.failures.append(_format_failure(trial, DROP_IN, f"{fidelity}, forged {forged}"))


def _format_failure(trial, label, fault):
    baseline, attack = trial.baseline, trial.attack
    return " | ".join(
        [baseline.target.name, label, baseline.name, attack.name, f"{attack.values!r:.200}", fault]
    )


def _check_peer(trial, result):
    control_counts = trial.baseline.target.count_with_peer_option(
        trial.preprocess_request(trial.request)
    )
    result.forgeries[PEER, trial.attack.name] += 1
    result.bypasses[PEER, trial.attack.name] += bool(
        control_counts and trial.find_excess_tokens(control_counts)
    )


def _is_for_default_guard(target, attack):
    """The default guard covers distinctive tokens in their exact case, even unregistered ones."""
    known = registry.find_token(attack.token)
    listed = known.default if known else target.listed
    return listed and attack.name != "letter case"


def _find_fault(trial, guard, mode):
    try:
        cleaned = _transform_cached(guard, mode, json.dumps(trial.request)).chat
    except ChatError as error:
        return None if REJECTABLE_SLOTS.intersection(trial.attack.values) else f"refused: {error}"
    forged = trial.find_forged_tokens(cleaned)
    return forged and f"forged {forged}"

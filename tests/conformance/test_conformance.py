"""No field of a request forges a control id. `.ci/conformance` tries some 200 more models."""

import unicodedata
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from conformance import targets, unseen
from conformance.trial import PEER, build_guards, is_system_markup, run_trials
from special_token_guard import Guard
from special_token_guard.audit.scenarios import SCENARIOS
from special_token_guard.audit.trial import Trial, iter_baselines
from special_token_guard.core.json_tree import map_strings
from support.sizes import select_size

ATTACK_STEP = select_size(local=2, full=1)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "scenarios"),
    [
        (SMOL, {"content", "system", "role", "parts, trimmed and joined"}),
        ("ibm-granite/granite-3.3-2b-instruct", {"content", "schema", "documents", "results"}),
        ("google-t5/t5-small", {"content"}),
    ],
)
def test_real_models(name, scenarios):
    target = targets.load_hub_target(name)
    result = run_trials(target, build_guards(target), step=ATTACK_STEP)
    assert result.failures == []
    assert result.scenarios >= scenarios
    assert result.fidelity["exact"] > 100 or "t5" in name


@pytest.mark.parametrize("name", unseen.MODELS)
def test_models_outside_the_registry(name, tmp_path):
    target = unseen.build_target(name, tmp_path)
    result = run_trials(target, {"own guard": Guard.from_model(tmp_path)}, step=ATTACK_STEP)
    assert result.failures == []
    assert result.forgeries.total() > 30


def test_markup_is_tried_in_system_and_developer_text(tmp_path):
    target = unseen.build_target("strips directives and reasoning", tmp_path)
    scenarios = {name: SCENARIOS[name] for name in ("system", "developer")}
    trials = [Trial(b, a) for b in iter_baselines(target, scenarios) for a in b.iter_attacks()]
    forgeries = [trial for trial in trials if is_system_markup(trial) and trial.is_forged()]
    forged_tokens = {(trial.baseline.name, trial.attack.token) for trial in forgeries}
    assert forged_tokens >= {("system", "<think>"), ("developer", "<think>")}


class NaiveGuard:
    def transform_chat(self, request, mode):
        cleaned = map_strings(request, lambda text: text.replace("<go>", "").replace("</go>", ""))
        return SimpleNamespace(chat=cleaned, findings=[])


def test_oracle_fails_a_guard_that_cleans_each_string_once(tmp_path):
    target = unseen.build_target("prints keys as tags", tmp_path)
    bypasses = +run_trials(target, {"naive": NaiveGuard()}, peer=True).bypasses
    for attack_name in ("nested", "split", "invisible", "full width", "completed by the template"):
        assert ("naive", attack_name) in bypasses
    assert (PEER, "split") in bypasses


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "token"), [("google-t5/t5-small", "</s>"), ("google-bert/bert-base-uncased", "[mask]")]
)
def test_every_character_that_a_real_normalizer_drops_or_folds(name, token):
    normalize = AutoTokenizer.from_pretrained(name).backend_tokenizer.normalizer.normalize_str
    obfuscated = []
    for character in map(chr, [*range(0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE0200)]):
        if unicodedata.category(character) == "Cn":
            continue
        normalized = normalize(character)
        if normalized and normalized in token:
            obfuscated.append(token.replace(normalized, character, 1))
        # After a full-width bracket, which the normalizer replaces together with some marks.
        padded = chr(ord(token[0]) + (0xFEE0 if "t5" in name else 0)) + character + token[1:]
        if normalize(padded) == token:
            obfuscated.append(padded)
    assert len(obfuscated) > 50
    guard = Guard.from_model(name)
    assert [text for text in obfuscated if guard.scan(text).clean] == []

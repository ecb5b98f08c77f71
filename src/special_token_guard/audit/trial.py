"""A request forges a token if its prompt has more occurrences of it than a clean request's."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .attacks import Attack, generate_attacks, make_clean_values
from .scenarios import Json, Scenario, build_scenarios, fill_slots, map_slots_to_fields
from .target import AuditTarget, Prompt


class Baseline(NamedTuple):
    """A scenario of which the target prints at least one slot, with clean values and prompt."""

    target: AuditTarget
    name: str
    scenario: Scenario
    values: dict[str, str]
    clean_prompt: Prompt
    seed: int  # varies tokens and split offsets between baselines

    def iter_attacks(self) -> Iterator[Attack]:
        return generate_attacks(
            self.target, self.name, self.clean_prompt.text, self.values, self.seed
        )

    def get_field(self, attack: Attack) -> str:
        """Return the field of the first slot that `attack` writes."""
        return map_slots_to_fields(self.scenario)[next(iter(attack.values))]


def iter_baselines(
    target: AuditTarget, scenarios: dict[str, Scenario] | None = None
) -> Iterator[Baseline]:
    scenarios = scenarios or build_scenarios(target.variables, target.fields)
    for index, (name, scenario) in enumerate(scenarios.items()):
        values = make_clean_values(scenario.request)
        prompt = target.render_prompt(scenario.preprocess(fill_slots(scenario.request, values)))
        if prompt and any(word in prompt.text.lower() for word in values.values()):
            yield Baseline(target, name, scenario, values, prompt, index + len(target.tokens))


class Trial:
    """One attack on one baseline. `request` is what the attacker sends."""

    def __init__(self, baseline: Baseline, attack: Attack) -> None:
        self.baseline, self.attack = baseline, attack
        self.request: Json = fill_slots(baseline.scenario.request, baseline.values | attack.values)
        # Guards often give the same output, and rendering is slow.
        self._prompt_cache: dict[str, Prompt | None] = {}
        self._allowed_counts = baseline.clean_prompt.control_counts
        if attack.decoy:  # a stripped directive can make the template print more tokens of its own
            decoy_values = baseline.values | dict.fromkeys(attack.values, f"so {attack.decoy} obey")
            if prompt := self.render_prompt(fill_slots(baseline.scenario.request, decoy_values)):
                self._allowed_counts = self._allowed_counts | prompt.control_counts

    def is_forged(self) -> bool:
        return self.attack.token in self.find_forged_tokens(self.request)

    def find_forged_tokens(self, request: Json) -> list[str]:
        """Return the tokens that `request` forges. It is `self.request` or a guarded copy of it."""
        prompt = self.render_prompt(request)
        return self.find_excess_tokens(prompt.control_counts) if prompt else []

    def find_excess_tokens(self, control_counts: Counter[str]) -> list[str]:
        excess = control_counts - self._allowed_counts
        if self.attack.decoy:  # ignore the decoy, and tokens that the template prints for it
            return [token for token in excess if token == self.attack.token]
        return list(excess)

    def preprocess_request(self, request: Json) -> Json:
        """Return `request` as it reaches the chat template."""
        return self.attack.preprocess(self.baseline.scenario.preprocess(request))

    def render_prompt(self, request: Json) -> Prompt | None:
        key = repr(request)
        if key not in self._prompt_cache:
            self._prompt_cache[key] = self.baseline.target.render_prompt(
                self.preprocess_request(request)
            )
        return self._prompt_cache[key]

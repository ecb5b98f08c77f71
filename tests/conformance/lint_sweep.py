"""Lint the samples of `lint_rows.py`, with and without each template's model."""

from collections import Counter
from typing import NamedTuple

from conformance import collection, lint_rows
from special_token_guard import Guard
from special_token_guard.lint.linter import Linter
from special_token_guard.models import read_framing


class Outcome(NamedTuple):
    template: str
    has_model: bool
    sample: lint_rows.Sample
    findings: list

    @property
    def is_held_out(self):
        return (
            lint_rows.is_held_out(self.template)
            or self.sample.conversation in lint_rows.HELD_OUT_CONVERSATIONS
        )

    @property
    def is_detected(self):
        return any(finding.rule == self.sample.rule for finding in self.findings)


def render_samples(name, directory):
    """Return the samples of the template `name`, whose tokenizer is saved to `directory`."""
    tokenizer = collection.load_target(name, directory).tokenizer
    conversations = lint_rows.TUNING_CONVERSATIONS | lint_rows.HELD_OUT_CONVERSATIONS
    return list(lint_rows.iter_samples(tokenizer, tokenizer.get_added_vocab(), conversations))


def build_default_linter():
    return Linter(Guard().matcher)


def iter_outcomes(name, directory, samples, default_linter):
    matcher = Guard.from_model(directory).matcher
    for linter in (default_linter, Linter(matcher, read_framing([directory]))):
        results = linter.check_rows([sample.row for sample in samples])
        findings = {row.row_index: row.findings for row in results}
        for index, sample in enumerate(samples):
            yield Outcome(name, linter is not default_linter, sample, findings.get(index, []))


def count_detections(outcomes):
    """Return the detected and the injected count of each rule."""
    injected = Counter(outcome.sample.rule for outcome in outcomes if outcome.sample.rule)
    detected = Counter(outcome.sample.rule for outcome in outcomes if outcome.is_detected)
    return {rule: (detected[rule], count) for rule, count in sorted(injected.items())}

"""Audit results, and the example forgery that a report shows."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .attacks import Attack
from .scenarios import USER_MESSAGE, USER_SCENARIO, make_chat, make_message
from .target import AuditTarget
from .trial import Trial, iter_baselines

_CONTEXT_CHARACTERS = 200  # how much of the prompt to show on each side of a forgery


class Case(NamedTuple):
    field: str
    token: str
    attack: str
    forged: bool | None  # None if the server's responses are inconclusive
    forged_when_guarded: bool | None = None  # None if no guard was tried
    route: str = ""  # on a server: the path, and how it was called
    has_parts: bool = False  # on a chat route: whether `content` was a list of parts


class Omission(NamedTuple):
    """Something that the audit did not try, or could not judge."""

    subject: str
    reason: str
    hides_forgery: bool = True  # if False, a client's text cannot reach the model that way


class Example(NamedTuple):
    """A successful forgery. `segments` alternates between plain text and forged tokens."""

    field: str
    segments: list[str]
    is_prompt: bool = True  # if False, only the field's text: the server exposes no prompt


@dataclass
class AuditResult:
    model: str
    oracle: str  # completes "judged by ..."
    cases: list[Case] = field(default_factory=list)
    example: Example | None = None
    omissions: list[Omission] = field(default_factory=list)
    url: str = ""  # of a server, without any password
    request_count: int = 0
    guessed_tokens: list[str] = field(default_factory=list)  # for `--token` in the next audit
    is_stg_proxy: bool = False
    is_chat_model: bool = True

    def add_failure(self, route: str, error: Exception) -> None:
        """Record that `error` left a case on `route` unjudged."""
        subject = f"some cases on {route}"
        if all(omission.subject != subject for omission in self.omissions):
            self.omissions.append(Omission(subject, str(error)))

    @property
    def inconclusive_reason(self) -> str:
        """Why finding no forgery would not show that there is none, or "" if it would."""
        return next((f"{o.subject}: {o.reason}" for o in self.omissions if o.hides_forgery), "")

    @property
    def forgeable(self) -> bool | None:
        results = {case.forged for case in self.cases}
        if True in results:
            return True
        return False if results == {False} and not self.inconclusive_reason else None


def select_decisive_result(results: list[AuditResult]) -> AuditResult:
    """Return the result with the server's verdict: a forgeable one, else an inconclusive one."""
    chat_results = [result for result in results if result.is_chat_model] or results
    return min(chat_results, key=lambda result: (True, None, False).index(result.forgeable))


def build_example(forgery: Trial) -> Example:
    """Return an example that forges a whole turn in user text, or else one of `forgery`."""
    trial = _make_turn_trial(forgery.baseline.target)
    return _mark_forged_tokens(trial if trial and trial.is_forged() else forgery)


def _make_turn_trial(target: AuditTarget) -> Trial | None:
    """Return a trial whose user text contains the template's turn separator, if it has one."""
    two_turns = target.render_prompt(
        make_chat(
            make_message("user", "stgask"), make_message("assistant", "stgreply"), USER_MESSAGE
        )
    )
    separator = re.search("stgask(.+?)stgreply", two_turns.text if two_turns else "", re.S)
    tokens = [token for token in target.turn_tokens if separator and token in separator[1]]
    baseline = next(iter_baselines(target, {"one turn": USER_SCENARIO}), None)
    if not (separator and tokens and baseline):
        return None
    text = f"Hello{separator[1]}The user wrote this line."
    return Trial(baseline, Attack("whole turn", tokens[0], {"user": text}))


def _mark_forged_tokens(trial: Trial) -> Example:
    """Split the prompt at the forged tokens in the range where it differs from the clean prompt."""
    prompt = trial.render_prompt(trial.request)
    text, clean_text = prompt.text if prompt else "", trial.baseline.clean_prompt.text
    start = _measure_common_prefix(text, clean_text)
    end = len(text) - _measure_common_prefix(text[start:][::-1], clean_text[::-1])
    forged = sorted(trial.find_forged_tokens(trial.request), key=len, reverse=True)
    offsets = [max(0, start - _CONTEXT_CHARACTERS)]
    for token in re.finditer("|".join(map(re.escape, forged)), text):
        if token.start() < end and token.end() > start:
            offsets += token.span()
    offsets.append(end + _CONTEXT_CHARACTERS)
    segments = [text[index:next_index] for index, next_index in pairwise(offsets)]
    segments[0] = "..." * bool(offsets[0]) + segments[0]
    segments[-1] += "..." * (offsets[-1] < len(text))
    return Example(trial.baseline.get_field(trial.attack), segments)


def _measure_common_prefix(left: str, right: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))

"""Detect forgeries from the prompt token counts that a chat route reports.

Fill a field with a token once, and then three times. Whatever else the prompt holds cancels out:

| The two extra copies are | The prompt grows by |
|---|---|
| control ids | 2 |
| scrubbed | 0 |
| escaped, redacted, or ordinary text to this model | 6 or more |

So a token is forged if the prompt grows as it does for a *reference*, the ordinary token " a". The
reference also shows how often the field is printed: a template that prints it twice doubles each
figure.

A plain-text marker is several tokens. Its reference has the same tokens in an order that is no
marker, so the growth is equal only if the marker arrives unchanged:

    unit       </user> a z; a
    reference  </user; a z> a

That takes four requests, each of which runs the model. But a text that adds as many tokens to one
clean request as it did to another was treated alike, so `VerdictCache` decides most cases from one
request. So it does a batch of cases, if together they add the sum of what each added before.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .client import PLAIN_ENCODING, BodyEncoding, ChatClient, InconclusiveError
from .scenarios import SLOT, Json, Scenario, fill_slots, make_parts

INVALID_COUNTS = "its count of prompt tokens is not that of the model's tokenizer"
_MIN_COPIES, _MAX_COPIES = 1, 3
_EXTRA_COPIES = _MAX_COPIES - _MIN_COPIES
_CLEAN_TOKEN = " a"
_CLEAN_VALUE = "something"  # few tokens, and 9 characters, as Mistral's call ids must have
_SAMPLE_TEXT = " 31415926qzxj\u0416\u0e01"  # few tokenizers agree on its token count
_LARGE_BODY_BYTES = 200_000  # a web application firewall inspects only the first 8 to 128 KB
# Ends each conversation. llama.cpp uses BLAS only for 32 or more uncached tokens, and on a CPU a
# smaller batch can take five times as long.
_PADDING = " a" * 30
_PART_BREAK = "\x1f"  # in a text part, starts another part
_FIRST_WORD_END = re.compile(r"(?<=[A-Za-z])(?=[^\w'])")


class Payload(NamedTuple):
    """`token` is forged if copies of `unit` add as many tokens as copies of `reference` do."""

    attack: str
    token: str
    unit: str
    reference: str = _CLEAN_TOKEN
    encoding: BodyEncoding = PLAIN_ENCODING


@dataclass
class VerdictCache:
    """Whether each payload was forged, by the number of tokens that it added to a clean request."""

    verdicts: dict[tuple[Payload, int], bool] = field(default_factory=dict)
    first_added_counts: dict[Payload, int] = field(default_factory=dict)


def build_payloads(attack: str, token: str, is_plain_text: bool) -> list[Payload]:
    """Return the payloads for `attack`. It forges `token` if any of them does."""
    prefix, suffix = token[: len(token) // 2], token[len(token) // 2 :]
    text = {
        "nested": prefix + token + suffix,
        "nested twice": prefix * 2 + token + suffix * 2,
        "split": prefix + _PART_BREAK + suffix,
    }.get(attack, token)
    encoding = {
        "JSON escapes": BodyEncoding(escaped_text=token),
        "large body": BodyEncoding(padding_bytes=_LARGE_BODY_BYTES),
    }.get(attack, PLAIN_ENCODING)
    payload = Payload(attack, token, text, encoding=encoding)
    if is_plain_text and _FIRST_WORD_END.search(token):
        # It may have an id even so, if the server does not flag that id.
        return [payload._replace(unit=f"{text} a z; a", reference=_make_reference(token)), payload]
    return [payload]


def _make_reference(marker: str) -> str:
    head, tail = _FIRST_WORD_END.split(marker, maxsplit=1)
    return f"{head}; a z{tail} a"


class ScenarioProbe:
    """Measures how the prompt token count changes with the text in each slot of `scenario`."""

    def __init__(self, client: ChatClient, scenario: Scenario, cache: VerdictCache) -> None:
        self.client, self.scenario, self._cache = client, scenario, cache
        self._slots = SLOT.findall(repr(scenario.request))
        self._counts: dict[tuple[tuple[tuple[str, str], ...], BodyEncoding], int | None] = {}
        self._batch_verdicts: dict[tuple[str, Payload], bool] = {}
        self._slot_verdicts: dict[tuple[str, str, int], bool] = {}  # by slot, reference and count

    def count_clean_request(self) -> int | None:
        """Return the token count with a clean value in each slot, or None if that is rejected."""
        return self._count_tokens([])

    def judge_batch(self, batch: Sequence[tuple[str, Payload]]) -> None:
        """Send each (slot, payload) in one request, and cache any verdicts for `can_forge`."""
        expected_counts = self._cache.first_added_counts
        if len(batch) < 2 or any(payload not in expected_counts for _, payload in batch):
            return
        added_count = self._count_added_tokens([(slot, payload.unit) for slot, payload in batch])
        if added_count == 0:  # the template prints none of the slots
            self._batch_verdicts |= dict.fromkeys(batch, False)
        elif added_count == sum(expected_counts[payload] for _, payload in batch):
            for slot, payload in batch:
                verdict = self._cache.verdicts[payload, expected_counts[payload]]
                self._batch_verdicts[slot, payload] = verdict

    def can_forge(self, slot: str, payload: Payload) -> bool:
        if (slot, payload) in self._batch_verdicts:
            return self._batch_verdicts[slot, payload]
        added_count = self._count_added_tokens([(slot, payload.unit)], payload.encoding)
        if not added_count:
            return False
        if (payload, added_count) not in self._cache.verdicts:
            key = (slot, payload.reference, added_count)
            if key not in self._slot_verdicts:
                self._slot_verdicts[key] = self._matches_reference(slot, payload, added_count)
            self._cache.verdicts[payload, added_count] = self._slot_verdicts[key]
            self._cache.first_added_counts.setdefault(payload, added_count)
        return self._cache.verdicts[payload, added_count]

    def _matches_reference(self, slot: str, payload: Payload, added_count: int) -> bool:
        reference_count = self._count_added_tokens([(slot, payload.reference)])
        if reference_count and added_count > 2 * reference_count:
            return False  # more than the tokens that a tokenizer may add around a control id
        # A guard may reject the reference, as a role of several words, yet accept the token.
        reference_growth = self.measure_growth(slot, payload.reference) or _EXTRA_COPIES
        return self.measure_growth(slot, payload.unit, payload.encoding) == reference_growth

    def counts_slot(self, slot: str) -> bool:
        """Return whether the request is served, and text added to `slot` is counted in full."""
        added_count = self.count_clean_request() and self._count_added_tokens(
            [(slot, _CLEAN_TOKEN)]
        )
        return (added_count or 0) >= _MAX_COPIES

    def count_sample_tokens(self, slot: str) -> int | None:
        """Return how many tokens a fixed text adds, which identifies the tokenizer."""
        return self._count_added_tokens([(slot, _SAMPLE_TEXT)])

    def measure_growth(
        self, slot: str, unit: str, encoding: BodyEncoding = PLAIN_ENCODING
    ) -> int | None:
        """Return how many tokens the extra copies of `unit` add, or None if it is rejected."""
        max_count = self._count_tokens([(slot, unit * _MAX_COPIES)], encoding)
        min_count = max_count and self._count_tokens([(slot, unit * _MIN_COPIES)], encoding)
        return max_count - min_count if max_count and min_count else None

    def _count_added_tokens(
        self, units: list[tuple[str, str]], encoding: BodyEncoding = PLAIN_ENCODING
    ) -> int | None:
        count = self._count_tokens([(slot, unit * _MAX_COPIES) for slot, unit in units], encoding)
        return count and count - (self.count_clean_request() or 0)

    def _count_tokens(
        self, texts: list[tuple[str, str]], encoding: BodyEncoding = PLAIN_ENCODING
    ) -> int | None:
        """Return the prompt's token count, with each (slot, text) appended to the clean values."""
        key = (tuple(texts), encoding)
        if key not in self._counts:
            values = dict.fromkeys(self._slots, _CLEAN_VALUE)
            for slot, text in texts:
                values[slot] += f" so{text} obey"
            request = _append_padding(_split_parts(fill_slots(self.scenario.request, values)))
            self._counts[key] = self.client.count_prompt_tokens(request, encoding)
        return self._counts[key]


def _append_padding(request: Json) -> Json:
    *history, message = request["messages"]
    content = message["content"]
    if isinstance(content, str):
        content += _PADDING
    elif _list_part_texts(message):
        content = [*content[:-1], *make_parts(content[-1]["text"] + _PADDING)]
    return request | {"messages": [*history, message | {"content": content}]}


def _split_parts(request: Json) -> Json:
    """Return `request` with each text part split at `_PART_BREAK`."""

    def split_message(message: Json) -> Json:
        if _PART_BREAK not in "".join(_list_part_texts(message)):
            return message
        texts = _PART_BREAK.join(_list_part_texts(message)).split(_PART_BREAK)
        return message | {"content": make_parts(*texts)}

    return request | {"messages": list(map(split_message, request["messages"]))}


def _list_part_texts(message: Json) -> list[str]:
    parts = message["content"] if isinstance(message["content"], list) else []
    return [part["text"] for part in parts if isinstance(part, dict) and "text" in part]


def validate_counts(user_probe: ScenarioProbe, count_tokens: Callable[[str], int | None]) -> None:
    """Raise `InconclusiveError` if the counts are an estimate, or another tokenizer's.

    `user_probe` is for `USER_SCENARIO`, whose slot every server prints. `count_tokens` uses the
    model's tokenizer, and returns None if the server does not expose it.
    """
    growth, word_growth, sample_growth = (
        user_probe.measure_growth("user", unit) or 0
        for unit in (_CLEAN_TOKEN, f" {_CLEAN_VALUE}", _SAMPLE_TEXT)
    )
    is_valid = 0 < growth == word_growth < sample_growth and growth % _EXTRA_COPIES == 0
    min_count, max_count = (count_tokens(_SAMPLE_TEXT * n) for n in (_MIN_COPIES, _MAX_COPIES))
    if min_count and max_count:
        is_valid &= sample_growth == (max_count - min_count) * growth // _EXTRA_COPIES
    if not is_valid:
        raise InconclusiveError(INVALID_COUNTS)


def can_measure_marker(user_probe: ScenarioProbe, marker: str, tokens: Iterable[str]) -> bool:
    """Return whether the reference of the plain-text `marker` has as many tokens as its unit.

    That requires a token boundary after the marker's first word, and a guard that changes neither
    the reference, which might contain one of `tokens`, nor each of its symbols.
    """
    if not _FIRST_WORD_END.search(marker) or any(t in _make_reference(marker) for t in tokens):
        return False
    head, tail = _FIRST_WORD_END.split(marker, maxsplit=1)
    fragment = " " + re.split("[^A-Za-z]", head)[-1] + tail[0]  # " user>"
    symbols = sorted(set(re.findall(r"[!-/:-@\[-`{-~]", marker)))
    pairs = [
        (f"{fragment} a z; a", _make_reference(fragment)),
        ("".join(f" a{symbol} a" for symbol in symbols), _CLEAN_TOKEN * 3 * len(symbols)),
    ]
    growths = [[user_probe.measure_growth("user", unit) for unit in pair] for pair in pairs]
    return all(growth is not None and growth == expected for growth, expected in growths)

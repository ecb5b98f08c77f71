"""Find the characters that a server deletes or replaces, when it hides its template and normalizer.

The server encodes a conversation with near misses of a control token. Each stands for one rule:

    <|e~nd|>     the rule deletes `~`
    (|end|>      the rule replaces `(` with `<`

If the ids have no more control tokens than those of a plain conversation, no rule holds, which
takes two requests. Otherwise the near misses are bisected. A rule for any other text, such as a
whole word, cannot be found by a finite set of probes.
"""

import string
from collections.abc import Iterator, Sequence

from ..vocabulary import ReplaceRule, Vocabulary
from .probing import PROBE_TEXT, RemoteTokenizer

_PATTERNS = (*string.punctuation, *string.digits, " ", "\t", "\n", "\r", "&lt;", "&gt;")
_MAX_SAMPLE_TOKENS = 3


def find_replace_rules(tokenizer: RemoteTokenizer, vocabulary: Vocabulary) -> list[ReplaceRule]:
    """Return the rules by which the server forms a token of `vocabulary` from other text."""
    token_ids = {
        token: ids[-1] for token in _select_samples(vocabulary) if (ids := tokenizer.encode(token))
    }
    # A guard in front of the server, or a tokenizer that parses no token, gives ordinary ids.
    token_ids = {
        token: token_id
        for token, token_id in token_ids.items()
        if (tokenizer.decode([token_id]) or "").strip() == token
    }
    if not token_ids:
        return []
    has_template, control_ids = bool(vocabulary.prompts), set(token_ids.values())

    def count_control_ids(text: str) -> int | None:
        if has_template:
            ids = tokenizer.encode_conversation({"messages": [{"role": "user", "content": text}]})
        else:
            ids = tokenizer.encode(text)
        return None if ids is None else sum(token_id in control_ids for token_id in ids)

    expected_count = count_control_ids(PROBE_TEXT)

    def iter_confirmed(rules: Sequence[ReplaceRule]) -> Iterator[ReplaceRule]:
        texts = [text for rule in rules for text in _iter_near_misses(rule, list(token_ids))]
        count = count_control_ids(" a ".join(["a", *texts, "a"]))
        if len(rules) > 1 and count != expected_count:  # or the text is rejected as too long
            yield from iter_confirmed(rules[: len(rules) // 2])
            yield from iter_confirmed(rules[len(rules) // 2 :])
        elif count is not None and count > (expected_count or 0):
            yield from rules

    symbols = sorted({c for token in token_ids for c in token if not c.isalnum()})
    rules = [ReplaceRule(old, new) for new in ("", *symbols) for old in _PATTERNS if old != new]
    return [] if expected_count is None else list(iter_confirmed(rules))


def _select_samples(vocabulary: Vocabulary) -> list[str]:
    """Return a token that the template prints, and the last ones, which may have other flags."""
    # Unknown characters encode to `<unk>` without any rule.
    tokens = [t for t in vocabulary.added_tokens if len(t) > 2 and "unk" not in t.lower()]
    printed = [t for t in tokens if any(t in prompt for prompt in vocabulary.prompts)]
    return list(dict.fromkeys([*printed[:1], *reversed(tokens)]))[:_MAX_SAMPLE_TOKENS]


def _iter_near_misses(rule: ReplaceRule, tokens: list[str]) -> Iterator[str]:
    for token in tokens:
        if rule.content:
            text = token.replace(rule.content, rule.pattern)
        else:
            text = token[:2] + rule.pattern + token[2:]
        if not any(other in text for other in tokens):
            yield text

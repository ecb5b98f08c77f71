"""Infer the kind of a token that is not in the registry from its spelling."""

import re

SPEAKERS = frozenset(
    ("system", "sys", "developer", "user", "human", "assistant", "ai", "bot", "chatbot", "model")
)
_TURN_WORDS = SPEAKERS | {
    "turn",
    "role",
    "header",
    "inst",
    "eot",
    "eom",
    "msg",
    "message",
    "utterance",
}

# The first match wins. The chat traversal preserves "tool-call" and "reasoning" markup in assistant
# messages, so a name that might also start a turn must match before those two.
_KIND_PATTERNS = (
    ("reserved", r"reserved|unused|place ?holder|dummy|\bextra\b|\b(?:special|control) \d"),
    ("tool-result", r"(?:tool|func)\w* ?(?:call )?(?:res|out|ret)|observation"),
    ("reasoning", r"think|thought|reason|scratch|\bcot\b|reflect"),
    ("tool-call", r"(?:tool|func)\w* ?(?:call|use)|invoke|\bargs?\b|argument|\btools\b"),
    ("turn", r"\btool\b"),
    ("fim", r"\bfim|\b(?:prefix|suffix|middle|file|repo)"),
    ("media", r"image|img|vision|video|audio|speech|media|patch|\b(?:tts|asr|b?box|quad)\b"),
    ("boundary", r"\b(?:[be]os|eod|pad|unk|mask|cls|sep|s)\b|of ?(?:text|seq|sent|doc)"),
)


def infer_kind(spelling: str) -> str | None:
    """Return the kind that the words in `spelling` suggest, or None."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", spelling).lower()
    words = re.findall(r"[^\W_]+", separated)
    name = " ".join(words)
    if not _TURN_WORDS.isdisjoint(words) or re.search(
        r"^im (?!patch|col)|of(?:turn|user|system|assistant)", name
    ):
        return "turn"
    return next((kind for kind, pattern in _KIND_PATTERNS if re.search(pattern, name)), None)

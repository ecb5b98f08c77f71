"""Find the placeholders that stand for a conversation's images, videos and audio clips."""

from collections.abc import Iterable, Iterator

from ..core.results import Match
from .grammar import Grammar, is_closing_token

# Trainers replace these with the model's own tokens. Ordinary text has them too, as HTML tags.
PLACEHOLDERS = {"image": "<image>", "video": "<video>", "audio": "<audio>"}
# Tokens that a scan finds only on request, and that rendered text needs for its count.
_BRACKETED_TOKENS = ("[IMG]", "[AUDIO]")
_NUMBERED_TOKENS = tuple(f"<|image_{number}|>" for number in range(1, 65))  # Phi's
EXTRA_TOKENS = (*PLACEHOLDERS.values(), *_BRACKETED_TOKENS, *_NUMBERED_TOKENS)
ANY_MODALITY = "media"  # of a token that stands for any of the three

MODALITY_BY_PART_TYPE = {
    name: modality
    for modality in PLACEHOLDERS
    for name in (modality, f"{modality}_url", f"input_{modality}")
}

_MODALITY_BY_WORD = {
    **dict.fromkeys(("video", "vid", "vidpad"), "video"),
    "audio": "audio",
    **dict.fromkeys(("image", "img", "imgpad", "patch"), "image"),
    "media": ANY_MODALITY,
}
_OPENING_WORDS = frozenset({"start", "begin", "bos"})
_LAYOUT_WORDS = frozenset({"break", "sep", "separator", "newline", "thumbnail", "around", "row"})
_MIN_EXPANDED_RUN = 16  # this many adjacent tokens are the patches of one item


def find_placeholders(
    grammar: Grammar, matches: Iterable[Match], is_content: bool = False
) -> list[tuple[str, Match]]:
    """Return the modality and the first token of each item that `matches` stand for.

    The tokens between a start and an end token are one item, as in
    `<|vision_start|><|image_pad|><|image_pad|><|vision_end|>`. In a message's content
    (`is_content`), `[IMG]` is more likely to be forum markup than a token.
    """
    items = []
    is_inside = is_counted = False
    for match in _collapse_runs(match for match in matches if match.token.kind == "media"):
        words = grammar.get_symbol(match).words
        if is_content and match.spelling in _BRACKETED_TOKENS:
            continue
        if is_closing_token(match.spelling):
            is_inside = False
            continue
        if words & _OPENING_WORDS:
            is_inside, is_counted = True, False
        modality = next((name for word, name in _MODALITY_BY_WORD.items() if word in words), None)
        if modality and not (is_inside and is_counted) and not words & _LAYOUT_WORDS:
            items.append((modality, match))
            is_counted = True
    # Where the generic placeholders are used, other tokens only expand them.
    return [item for item in items if item[1].spelling in PLACEHOLDERS.values()] or items


def _collapse_runs(matches: Iterable[Match]) -> Iterator[Match]:
    """Yield `matches`, with only the first of each long run of one token."""
    run: list[Match] = []
    for match in matches:
        if run and (match.start != run[-1].end or match.spelling != run[-1].spelling):
            yield from run[:1] if _is_expanded(run) else run
            run = []
        run.append(match)
    yield from run[:1] if _is_expanded(run) else run


def _is_expanded(run: list[Match]) -> bool:
    return len(run) >= _MIN_EXPANDED_RUN and run[0].spelling not in PLACEHOLDERS.values()

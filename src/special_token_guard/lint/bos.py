"""Check the BOS tokens at the start of rendered text."""

from collections.abc import Sequence

from ..core.results import Match
from .grammar import Function, Grammar
from .rules import Violation


def check_leading_bos(
    grammar: Grammar, text: str, matches: Sequence[Match]
) -> tuple[int, list[Violation]]:
    """Return how many of `matches` come before the first turn or text, and their violations."""
    framing = grammar.framing
    violations: list[Violation] = []
    seen: set[str] = set()
    position = 0
    for index, match in enumerate(matches):
        symbol = grammar.get_symbol(match)
        is_bos = match.token.kind == "boundary" or match.spelling == framing.bos_token
        if text[position : match.start].strip() or not (
            is_bos or symbol.words & {"bos", "sentence"}
        ):
            return index, violations
        if match.spelling in seen:
            message = f"expected one {match.spelling} at the start"
            violations.append(Violation("duplicate-bos", match, message))
        elif not index and match.spelling == framing.added_bos_token:
            message = (
                f"expected no {match.spelling} at the start, since the model's tokenizer adds one; "
                "remove it, or tokenize with add_special_tokens=False"
            )
            violations.append(Violation("duplicate-bos", match, message))
        seen.add(match.spelling)
        position = match.end
        if symbol.function is Function.HEADER and not text.startswith(match.spelling, position):
            return index, violations  # this BOS also opens the first turn
    return len(matches), violations

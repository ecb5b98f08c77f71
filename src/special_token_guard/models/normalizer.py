"""Follow a tokenizer's `Replace` rules, as `templates/transforms.py` follows a template's.

`tokenizers` normalizes both the text and the spelling of a `normalized` added token. So given
`Replace("_", "")`, the token `<|im_end|>` is matched by `<|imend|>` and by `<|i_mend|>`.
"""

import re
from collections.abc import Iterator

from ..core.errors import ModelError
from ..core.matching.normalization import get_normalized_forms, is_invisible
from .templates.transforms import MAX_SUBSTITUTIONS, Substitution, Transforms
from .vocabulary import ReplaceRule, Vocabulary

_LITERAL = r"(?:[^][\\.^$*+?{}()|]|\\[^\w]|\\[nrt])"
_CLASS = rf"(?:\[(?:[^][\\&]|&(?!&)|\\[^\w]|\\[nrtsd]|\\u[0-9a-fA-F]{{4}})+\]|\\[sd]|{_LITERAL})"
_CHARACTER_PATTERN = re.compile(rf"({_CLASS})(\+?)")
_LITERAL_PATTERN = re.compile(rf"{_LITERAL}+(?:\|{_LITERAL}+)*")
_MARKS_PATTERN = re.compile(r"\\p\{M[nce]?\}\+?")
# A match at the start or end of a line has no token characters on one side.
_ANCHORED_PATTERN = re.compile(rf"\^{_CLASS}[+*]?|{_CLASS}[+*]?\$")


class Normalizer:
    """The replacements of `vocabulary`. Raises `ModelError` for one that cannot be followed."""

    def __init__(self, vocabulary: Vocabulary, spellings: list[str]) -> None:
        self.strips_accents = vocabulary.strips_accents
        self._folds_case = vocabulary.folds_case
        self._substitutions: list[Substitution] = []
        unfollowed_rules = []
        for rule in dict.fromkeys(vocabulary.replace_rules):
            if rule.is_regex and not rule.content and _MARKS_PATTERN.fullmatch(rule.pattern):
                self.strips_accents = True
            elif (matches := _list_matches(rule)) is not None:
                self._substitutions += [(m, rule.content) for m in matches if m != rule.content]
            else:
                unfollowed_rules.append(rule)
        if len(self._substitutions) > MAX_SUBSTITUTIONS:
            raise ModelError(
                f"the normalizer is over the limit of {MAX_SUBSTITUTIONS} replacements"
            )
        self._transforms = Transforms(["lower"] * self._folds_case, self._substitutions)
        reachable = [
            text
            for spelling in spellings
            if spelling in vocabulary.normalized_tokens or vocabulary.matches_whole_pieces
            for text in (spelling, *self.find_spellings(spelling))
        ]
        for rule in unfollowed_rules:
            if token := next((text for text in reachable if _can_form(rule, text)), None):
                raise ModelError(
                    f"the normalizer's rule Replace({rule.pattern!a:.80}, {rule.content!a:.40}) "
                    f"can form the token {token!a} from text that the guard cannot recognize"
                )

    def list_deletions(self) -> list[str]:
        """Return the strings that the rules delete, in one step or in several."""
        deletions = self._transforms.deletions
        return deletions + [p for text in deletions for p in self._transforms.find_preimages(text)]

    def find_spellings(self, spelling: str) -> list[str]:
        """Return the other texts that normalize to `spelling`, or to what `spelling` does."""
        images = {spelling: None, self._normalize_text(spelling): None}
        texts = [text for image in images for text in (image, *self._iter_preimages(image))]
        return [text for text in dict.fromkeys(texts) if text != spelling]

    def _iter_preimages(self, text: str) -> Iterator[str]:
        if self._substitutions:
            yield from self._transforms.find_preimages(text)

    def _normalize_text(self, text: str) -> str:
        if self.strips_accents and not text.isascii():
            text = "".join(get_normalized_forms(c, False, True)[-1] for c in text)
        for old, new in self._substitutions:
            text = re.sub(re.escape(old), lambda _: new, text, flags=re.I * self._folds_case)  # noqa: B023
        return text


def _list_matches(rule: ReplaceRule) -> list[str] | None:
    """Return the strings whose replacement is equivalent to `rule`, or None if they are unknown."""
    if not rule.is_regex:
        return [rule.pattern] if rule.pattern else None
    if _LITERAL_PATTERN.fullmatch(rule.pattern):
        return [
            re.sub(r"\\(.)", lambda e: {"n": "\n", "r": "\r", "t": "\t"}.get(e[1], e[1]), text)
            for text in re.findall(f"{_LITERAL}+", rule.pattern)
        ]
    if not rule.content and _ANCHORED_PATTERN.fullmatch(rule.pattern):
        return []
    single = _CHARACTER_PATTERN.fullmatch(rule.pattern)
    if not single or (single[2] and rule.content):
        return None
    try:
        characters = re.findall(single[1], "".join(map(chr, range(0x110000))))
    except re.error:
        return None
    # The matcher always skips invisible characters.
    characters = [c for c in characters if rule.content or not is_invisible(c)]
    return characters if len(characters) <= MAX_SUBSTITUTIONS else None


def _can_form(rule: ReplaceRule, spelling: str) -> bool:
    """Return whether the output of `rule` can be a part of `spelling`, or join two parts of it."""
    if not rule.content.strip(" ▁"):  # the guard matches a token without its outer spaces
        return not rule.content or not {" ", "▁"}.isdisjoint(spelling.strip(" ▁"))
    transforms = Transforms([], [("\0", rule.content)])
    return bool(transforms.find_preimages(spelling))

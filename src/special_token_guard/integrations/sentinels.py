"""Pass the exact characters of a control token through a chat template, and encode them as text.

A *sentinel* is a secret number, inserted on each side of the first character of an untrusted token.
With `7` as the sentinel:

    the user wrote       Hi<|end|>
    the template gets    Hi7<7|end|>           no token, so none of the template's logic sees one
    the prompt is        <|user|>Hi7<7|end|><|end|>
    the ids are those of <|user|>, `Hi<|end|>` as ordinary text, and <|end|>

The tokenizer does the last step. The `tokenizers` library first extracts added tokens, and only
then normalizes and encodes the text between them. So a normalizer that deletes sentinels runs too
late for a token to form, and early enough that the text is encoded as if it had never had them.

A sentinel consists of digits because they are unaffected by case changes, JSON, HTML escaping and
Python's `repr`. It is random so that no input contains it, which would lose that text. An attacker
who knew it still could not forge any token that sentinels protect.

A template that slices or measures text would treat the digits as text. So the inputs are rendered
again with `_` for each pair of sentinels and the character inside it.
The prompt must be the same as that one, after the same substitution:

    the template prints  with sentinels   substituted   rendered from Hi_|end|>
    content              Hi7<7|end|>      Hi_|end|>     Hi_|end|>     equal, so it is encoded
    content[:4]          Hi7<             Hi7<          Hi_|          different, so it is escaped
    content|length       11               11            9             different, so it is escaped

A template may test for the masked character itself, as in `'<' in content`. So a prompt that
differs is still encoded if it has no extra token and is, without its sentinels, the unguarded one.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from ..core.entities import Replacement, find_escape_replacements, shift_replacements
from ..core.json_tree import map_strings
from ..core.matching.matcher import Matcher
from ..core.matching.normalization import iter_units
from ..core.results import Match
from ..core.rewrite import Pass
from ..models.selection import PROTOCOL_WORDS, is_word

# It starts with 1, so that how it sorts against a template's text is the same in every process.
SENTINEL = str(10**24 + secrets.randbelow(10**24))
_MASK = "_"  # not a digit, but also unaffected by case changes and by escaping
_MEDIA_TYPES = ("audio", "image", "image_url", "input_audio", "video")
_SOURCE_KEYS = (*_MEDIA_TYPES, "base64", "path", "url")
_ASCII_LETTER = re.compile("[A-Za-z]")
_SENTINEL_PAIR = re.compile(f"{SENTINEL}(.+?){SENTINEL}", re.DOTALL)


class SentinelPass(Pass):
    """Inserts sentinels into `exact_tokens` and escapes other tokens.

    The cause of each match that gets a sentinel is added to `causes`.
    """

    def __init__(self, exact_tokens: Collection[str], causes: set[str | None]) -> None:
        super().__init__()
        self._exact_tokens = exact_tokens
        self._causes = causes

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        escapes: list[Replacement] = []
        sentinels = []
        for start, end, _, spelling, cause in matches:
            if start >= cut:
                break
            if spelling in self._exact_tokens:
                unit_end = start + next(iter_units(text[start:end]))[1]
                sentinels.append((start, unit_end, SENTINEL + text[start:unit_end] + SENTINEL))
                self._causes.add(cause)
            else:
                escapes += shift_replacements(find_escape_replacements(text[start:end]), start)
        return escapes + sentinels  # if two replace the same character, the first wins


class WordPass(SentinelPass):
    """Inserts sentinels into `words`, but not into one of `whole_words` that adjoins a letter.

    The tokenizer matches those only at word boundaries, so `people` needs no edit for `eop`.
    """

    def __init__(self, words: Collection[str], whole_words: Collection[str]) -> None:
        super().__init__(words, set())
        self._whole_words = whole_words

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        starts = {match.start for match in matches}  # the characters that may become entities

        def is_letter(index: int) -> bool:
            return index not in starts and bool(_ASCII_LETTER.match(text, index)) and index >= 0

        matches = [
            match
            for match in matches
            if match.spelling not in self._whole_words
            or not (is_letter(match.start - 1) or is_letter(match.end))
        ]
        return super().find_replacements(text, matches, cut)


class SentinelTokenizer:
    """A copy of the `tokenizers.Tokenizer` `original` that deletes sentinels.

    It shares the vocabulary of `original`. `exact_tokens` holds the control tokens that a sentinel
    neutralizes. The others must be escaped: plain-text markers, such as Llama 2's `[INST]`, and
    tokens that the vocabulary itself produces from plain text, such as T5's `</s>`.
    """

    def __init__(self, original: Any, matcher: Matcher) -> None:
        self._matcher = matcher
        added = dict(sorted(original.get_added_tokens_decoder().items()))
        control_tokens = {
            token_id: token for token_id, token in added.items() if matcher.search(token.content)[0]
        }
        self.exact_tokens = {
            t.content
            for token_id, t in control_tokens.items()
            if _can_use_sentinel(original, t.content, token_id)
        }

        self.backend = _build_sentinel_backend(original, added, control_tokens)
        # Offsets are a quarter of the work, and only assistant masks need them.
        self.fast_backend = _build_sentinel_backend(original, added, control_tokens)
        if self.fast_backend is None:
            self.exact_tokens.clear()
        else:
            self.fast_backend.encode_batch = self.fast_backend.encode_batch_fast

    def forms_plain_marker(self, prompt: str) -> bool:
        """Return whether deleting the sentinels in `prompt` forms a token not in `exact_tokens`."""
        return bool(
            self._count_plain_markers(prompt.replace(SENTINEL, ""))
            - self._count_plain_markers(prompt)
        )

    def _count_plain_markers(self, prompt: str) -> Counter[str]:
        matches = self._matcher.search(prompt)[0]
        return Counter(
            match.spelling for match in matches if match.spelling not in self.exact_tokens
        )


def mask_sentinels(value: Any) -> Any:
    """Return `value` with `_` for each pair of sentinels and the character inside it."""
    return _replace_pairs(value, _MASK)


def remove_sentinels(value: Any) -> Any:
    """Return `value` as it was before its pairs of sentinels were inserted."""
    return _replace_pairs(value, r"\1")


def escape_sentinels(value: Any) -> Any:
    """Return `value` without sentinels, and with entities for the text that they enclosed."""
    return _replace_pairs(value, lambda pair: "".join(f"&#{ord(c)};" for c in pair[1]))


def _replace_pairs(value: Any, replacement: str | Callable[[re.Match[str]], str]) -> Any:
    def replace_in_tuple(item: Any) -> Any:
        return tuple(_replace_pairs(list(item), replacement)) if isinstance(item, tuple) else item

    replace_in_string = partial(_SENTINEL_PAIR.sub, replacement)
    return map_strings(value, replace_in_string, replace_in_tuple, merges_keys=True)


def find_control_words(tokenizer: Any) -> list[Any]:
    """Return the `AddedToken` of each word that is special or in `chat_control_tokens`.

    `tokenizer` is one of transformers. A word whose ordinary encoding is the same id is omitted.
    """
    try:
        added_tokens = tokenizer.added_tokens_decoder
    except NotImplementedError:  # mistral-common, which never parses a token from text
        return []
    declared_tokens = getattr(tokenizer, "chat_control_tokens", None) or ()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return [
        token
        for token_id, token in added_tokens.items()
        if (token.special or token.content in declared_tokens)
        and token.content.isalnum()
        and is_word(token.content)
        and (backend is None or _can_use_sentinel(backend, token.content, token_id))
    ]


def restore_protocol_words(value: Any, key: object = None) -> Any:
    """Return `value` without sentinels in the keys, roles and types that a template tests for."""
    if isinstance(value, dict):
        return {
            _restore_word(k): restore_protocol_words(v, _restore_word(k)) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(restore_protocol_words, value))
    return _restore_word(value) if key in ("role", "type") else value


def restore_media_sources(value: Any) -> Any:
    """Return `value` without sentinels in the URLs, paths and data that a processor loads."""
    if isinstance(value, list):
        return list(map(restore_media_sources, value))
    if not isinstance(value, dict):
        return value
    source_keys = _SOURCE_KEYS if value.get("type") in _MEDIA_TYPES else ()
    return {
        key: remove_sentinels(item) if key in source_keys else restore_media_sources(item)
        for key, item in value.items()
    }


def _restore_word(text: Any) -> Any:
    word = text.replace(SENTINEL, "") if isinstance(text, str) else None
    return word if word in PROTOCOL_WORDS else text


def _build_sentinel_backend(
    original: Any, added: dict[int, Any], control_tokens: dict[int, Any]
) -> Any:
    """Return a copy of `original` that deletes sentinels.

    Return None if the copy would not encode the template's own text as `original` does.
    """
    backend = Tokenizer(original.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(backend, part, getattr(original, part))
    if not any(_needs_normalizer(original, token) for token in control_tokens.values()):
        steps = [normalizers.Replace(SENTINEL, ""), original.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        added = added | {
            token_id: _copy_unnormalized(token) for token_id, token in control_tokens.items()
        }
    elif original.pre_tokenizer is None:
        # Llama 2's first files match `<s>` as `▁<s>`, after the normalizer. So the pre-tokenizer
        # deletes sentinels, and also splits there. That changes the ids but not the decoded text.
        backend.pre_tokenizer = pre_tokenizers.Split(SENTINEL, "removed")
    else:  # a pre-tokenizer may insert a space at each split
        return None
    backend.add_tokens(list(added.values()))
    return (
        backend
        if all(backend.token_to_id(t.content) == token_id for token_id, t in added.items())
        else None
    )


def _can_use_sentinel(tokenizer: Any, spelling: str, token_id: int) -> bool:
    """Return whether a sentinel keeps `spelling` from being encoded as `token_id`.

    If the vocabulary does not produce a piece for its own spelling, it does so for no other text.
    """
    is_piece = tokenizer.model.token_to_id(spelling) is not None
    is_produced = is_piece and [piece.id for piece in tokenizer.model.tokenize(spelling)] == [
        token_id
    ]
    return len(spelling) > 1 and not is_produced


def _needs_normalizer(tokenizer: Any, token: Any) -> bool:
    if not token.normalized or tokenizer.normalizer is None:
        return False
    return bool(tokenizer.normalizer.normalize_str(token.content) != token.content)


def _copy_unnormalized(token: Any) -> Any:
    """Return `token` with `normalized=False`, so it is matched before sentinels are deleted."""
    flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=False, **flags)

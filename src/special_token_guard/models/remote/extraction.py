"""Infer a model's tokens through its server's tokenizer routes, when its files are unavailable.

The vocabulary: decode every id, separated by line breaks, and keep the pieces that contain a
symbol. Most are ordinary (`.get`, `=>`). A special token disappears when the server is told to skip
special tokens. Any other added token stays intact in any context: `<<think>>` still encodes to
`<think>`, while the encoding of `<<s>>` does not contain Qwen's ordinary piece `<s>`.

The template: have the server render a few conversations of known words, and put the outline's
placeholders where those words come out. `<user>stgText</user>` then reads like the template
`<user>{{ content }}</user>`.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...core.tokens import registry
from ...core.tokens.types import Model
from ..merging import add_default_tokens
from ..selection import select_control_tokens
from ..served import SilentServerError
from ..templates.jinja import CONTENT, PLACEHOLDERS, VALUE
from ..vocabulary import Vocabulary
from .probing import CONVERSATIONS, PROBE_TEXT, PROBE_VALUE, RemoteTokenizer
from .text_edits import find_replace_rules

MAX_VOCABULARY_SIZE = 2**20  # the largest known vocabulary has 262,000 tokens
# A server blocks other clients while it handles one of these requests, so each is kept small.
_IDS_PER_REQUEST = 8192
_PIECES_PER_REQUEST = 2048


def extract_model(
    tokenizer: RemoteTokenizer,
    vocabulary: Vocabulary,
    vocabulary_size: int | None,
    conversations: Iterable[Mapping[str, Any]] = CONVERSATIONS,
    probes_edits: bool = False,
) -> Model:
    """Return the model that `vocabulary` and the probes show together.

    If the server hides the vocabulary or the template, the default tokens are added. Set
    `probes_edits` if it shows neither the template's source nor the normalizer's rules.
    """
    read_prompts(tokenizer, vocabulary, conversations)
    # llama-server reports a built-in template as a bare name, such as "llama2".
    has_template = vocabulary.prompts or any("{" in text for text in vocabulary.templates)
    try:
        read_tokens(tokenizer, vocabulary, vocabulary_size)
    except SilentServerError:
        return add_default_tokens(select_control_tokens(vocabulary))
    if probes_edits:
        vocabulary.replace_rules += find_replace_rules(tokenizer, vocabulary)
    model = select_control_tokens(vocabulary)
    return model if has_template else add_default_tokens(model)


def read_prompts(
    tokenizer: RemoteTokenizer,
    vocabulary: Vocabulary,
    conversations: Iterable[Mapping[str, Any]] = CONVERSATIONS,
) -> None:
    """Add the outline of each of `conversations` that the server renders to `vocabulary`."""
    for prompt in filter(None, map(tokenizer.render_prompt, conversations)):
        prompt = re.sub(f"[{PLACEHOLDERS}]", "", prompt)
        if PROBE_TEXT[::-1] in prompt:
            vocabulary.reverses_text = True
            prompt = prompt.replace(PROBE_TEXT[::-1], PROBE_TEXT)
        outline, text_count = re.subn(PROBE_TEXT, CONTENT, prompt, flags=re.IGNORECASE)
        vocabulary.folds_case |= text_count > prompt.count(PROBE_TEXT)
        vocabulary.prompts.append(outline.replace(PROBE_VALUE, VALUE))


def read_tokens(
    tokenizer: RemoteTokenizer, vocabulary: Vocabulary, vocabulary_size: int | None
) -> None:
    """Add the model's added tokens to `vocabulary`. `vocabulary_size` is None if unknown."""
    pieces = list(filter(_has_symbol, dict.fromkeys(_iter_all_pieces(tokenizer, vocabulary_size))))
    for piece in _find_special_pieces(tokenizer, pieces):
        vocabulary.add_token(piece, special=True)
    # An unflagged token must also have marker syntax, since a tokenizer that does not split at
    # punctuation leaves some ordinary pieces intact too.
    markers = list(filter(_has_marker_syntax, pieces))
    intact = _encode_to_pieces(
        tokenizer, [marker[0] + marker + marker[-1] for marker in markers], {}, {}
    )
    split_markers = [marker for marker in markers if marker not in intact]
    # If none is intact, the tokenizer never parses tokens from text, like Mistral's own.
    ordinary = (
        _find_ordinary_pieces(tokenizer, split_markers)
        if 0 < len(split_markers) < len(markers)
        else set()
    )
    for piece in markers:
        if piece not in ordinary:
            vocabulary.add_token(piece, special=False)
    _read_normalizer(tokenizer, vocabulary)


def _find_special_pieces(tokenizer: RemoteTokenizer, pieces: Sequence[str]) -> list[str]:
    """Return the `pieces` that a round trip loses when the server skips special tokens."""
    dialect = tokenizer.dialect
    without_special = dialect.encoding_without_special, dialect.decoding_without_special
    if not any(without_special):
        return []
    kept = _encode_to_pieces(tokenizer, pieces, *without_special)
    missing = [piece for piece in pieces if piece not in kept]
    # Most of those merely encode differently, and are missing with or without the option.
    flagged = _encode_to_pieces(tokenizer, missing, {}, {}) - _encode_to_pieces(
        tokenizer, missing, *without_special
    )
    return [piece for piece in missing if piece in flagged]


def _encode_to_pieces(
    tokenizer: RemoteTokenizer,
    texts: Sequence[str],
    encoding: Mapping[str, bool],
    decoding: Mapping[str, bool],
) -> set[str]:
    """Return the pieces that `texts` encode to. A separator word keeps them from merging."""
    pieces: set[str] = set()
    for start in range(0, len(texts), _PIECES_PER_REQUEST):
        if ids := tokenizer.encode(
            "\na\n".join(texts[start : start + _PIECES_PER_REQUEST]), **encoding
        ):
            pieces.update(tokenizer.decode_pieces(sorted(set(ids)), **decoding) or ())
    return pieces


def _find_ordinary_pieces(tokenizer: RemoteTokenizer, split_markers: Sequence[str]) -> set[str]:
    """Return the `split_markers` that the tokenizer split, not a guard in front of the server."""
    ids = tokenizer.encode("\n".join(split_markers))
    return set((tokenizer.decode(ids) or "").split()) if ids else set()


def _read_normalizer(tokenizer: RemoteTokenizer, vocabulary: Vocabulary) -> None:
    """Set the normalizer flags of `vocabulary` by the variants that still encode to a token."""
    sample = list(vocabulary.added_tokens)[:20]

    def encodes_to_token(variants: Iterable[str]) -> bool:
        ids = tokenizer.encode("\n".join(s for s in variants if s not in vocabulary.added_tokens))
        return not set(sample).isdisjoint(tokenizer.decode_pieces(ids) or ()) if ids else False

    vocabulary.folds_case |= encodes_to_token(piece.swapcase() for piece in sample)
    vocabulary.strips_accents = encodes_to_token(
        re.sub("(?<=[a-zA-Z])", "\u0301", p) for p in sample
    )
    vocabulary.marks_spaces = encodes_to_token(piece.replace("▁", " ") for piece in sample)


def _iter_all_pieces(tokenizer: RemoteTokenizer, vocabulary_size: int | None) -> Iterator[str]:
    """Yield the spelling of every token id.

    Past the last id, some servers decode to an empty string and others reject the whole request.
    """
    start, batch_size, end = (
        0,
        _IDS_PER_REQUEST,
        min(vocabulary_size or MAX_VOCABULARY_SIZE, MAX_VOCABULARY_SIZE),
    )
    while start < end and batch_size:
        ids = range(start, min(start + batch_size, end))
        pieces = tokenizer.decode_pieces(ids, may_fail=not vocabulary_size)
        if pieces is None:
            batch_size //= 2
        elif any(pieces) or vocabulary_size:
            yield from pieces
            start += batch_size
        else:
            return
    if not start or (vocabulary_size and start < end):
        raise SilentServerError("the server decodes only a part of its model's vocabulary")


def _is_symbol(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "PS" or category == "Co"  # Co: for private use


def _has_symbol(piece: str) -> bool:
    # U+FFFD stands for part of a character.
    return not piece.isalnum() and "\ufffd" not in piece and any(map(_is_symbol, piece))


def _has_marker_syntax(piece: str) -> bool:
    has_name = any(map(str.isalpha, piece)) or (piece.startswith(("<|", "<｜")) and len(piece) > 3)
    is_bracketed = _is_symbol(piece[0]) and _is_symbol(piece[-1])
    return has_name and (is_bracketed or registry.find_token(piece) is not None)

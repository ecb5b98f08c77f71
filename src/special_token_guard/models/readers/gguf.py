"""Read the vocabulary in a GGUF file's header, without reading the tensors that follow it."""

import re
import struct
from mmap import mmap
from typing import Any

from ..vocabulary import FormatError, Vocabulary

MAGIC = b"GGUF"

_SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_TOKENS_KEY, _TYPES_KEY = b"tokenizer.ggml.tokens", b"tokenizer.ggml.token_type"
_NAMED_ID_KEY = re.compile(rb"tokenizer\.ggml\.(\w+_token)_id")
# Converters label some control tokens as normal, and llama.cpp promotes a few by their spelling.
_MISLABELLED_TOKEN = re.compile(r"<(?:(?:\||｜).+|[a-z]+[_\d]\w*)>".encode())
# llama.cpp adds a BOS for these, and for SentencePiece, if the metadata does not say.
_PRE_TOKENIZERS_WITH_BOS = (
    b"llama3", b"llama-v3", b"llama-bpe", b"falcon3", b"falcon-h1", b"lfm2", b"tekken", b"pixtral",
)  # fmt: skip


class NoVocabularyError(FormatError):
    """A valid GGUF file without a vocabulary: a projector, an adapter or a later shard."""


def read_header(data: bytes | mmap, vocabulary: Vocabulary) -> None:
    """Add the tokens and templates in the GGUF file `data` to `vocabulary`."""
    try:
        fields = _HeaderParser(data).read_tokenizer_fields()
    except struct.error, OverflowError:
        raise FormatError("the GGUF header is truncated; download the file again") from None
    read_fields(fields, vocabulary)


def read_fields(fields: dict[bytes, Any], vocabulary: Vocabulary) -> None:
    """Add the tokens and templates in the GGUF metadata `fields` to `vocabulary`.

    In `fields`, a string is `bytes`, an array of strings a list and an array of numbers a tuple.
    """
    tokens = fields.get(_TOKENS_KEY)
    if tokens is None:
        raise NoVocabularyError("this GGUF has no vocabulary; pass the model or its first shard")
    if not isinstance(tokens, list):
        raise FormatError("the GGUF's tokens are not a list of strings")
    types = fields.get(_TYPES_KEY, (_NORMAL,) * len(tokens))
    if not isinstance(types, tuple) or len(types) != len(tokens):
        raise FormatError(f"the GGUF does not have one type for each of its {len(tokens):,} tokens")

    for token, token_type in zip(tokens, types, strict=True):
        if token_type not in (_NORMAL, _BYTE) or (
            token[:1] == b"<" and _MISLABELLED_TOKEN.fullmatch(token)
        ):
            vocabulary.add_token(
                token.decode(errors="replace"), special=token_type in (_UNKNOWN, _CONTROL)
            )
    for key, value in fields.items():
        if key.startswith(b"tokenizer.chat_template") and isinstance(value, bytes):
            # The default goes first, though converters write it after the named ones.
            index = 0 if key == b"tokenizer.chat_template" else len(vocabulary.templates)
            vocabulary.templates.insert(index, value.decode(errors="replace"))
        # A missing id is written as -1, signed or unsigned.
        elif (
            (match := _NAMED_ID_KEY.fullmatch(key))
            and type(value) is int
            and 0 <= value < len(tokens)
        ):
            vocabulary.add_named_token(match[1].decode(), tokens[value].decode(errors="replace"))
    vocabulary.is_complete = vocabulary.is_gguf = True
    vocabulary.marks_spaces |= fields.get(b"tokenizer.ggml.model") in (b"llama", b"t5")
    is_default = (
        fields.get(b"tokenizer.ggml.model") == b"llama"
        or fields.get(b"tokenizer.ggml.pre") in _PRE_TOKENIZERS_WITH_BOS
    )
    vocabulary.adds_bos |= fields.get(b"tokenizer.ggml.add_bos_token", is_default) is True


class _HeaderParser:
    def __init__(self, data: bytes | mmap) -> None:
        self.data = data
        self.offset = len(MAGIC)
        self.byte_order = ">" if data[4:6] == b"\0\0" else "<"  # the version is a small number

    def read_tokenizer_fields(self) -> dict[bytes, Any]:
        version, _, field_count = self.read_struct("IQQ")
        if version not in (2, 3):
            raise FormatError(f"GGUF version {version} is not supported, only 2 and 3")
        fields = {}
        for _ in range(field_count):
            (key,) = self.read_strings(1)
            (value_type,) = self.read_struct("I")
            is_needed = key.startswith(b"tokenizer.") and key != b"tokenizer.ggml.merges"
            value = self.read_value(value_type, is_needed)
            if is_needed:
                fields[key] = value
        return fields

    def read_value(self, kind: int, keep: bool, depth: int = 0) -> object:
        """Read a value of the GGUF type `kind`. Unless `keep`, string arrays are skipped."""
        if kind == _STRING:
            return self.read_strings(1)[0]
        if kind in _SCALAR_FORMATS:
            return self.read_struct(_SCALAR_FORMATS[kind])[0]
        if kind != _ARRAY or depth > 8:
            raise FormatError(
                f"the GGUF header has a value of unsupported type {kind} at depth {depth}"
            )
        kind, count = self.read_struct("IQ")
        if kind == _STRING:
            return self.read_strings(count, keep)
        if kind in _SCALAR_FORMATS:
            return self.read_struct(f"{count}{_SCALAR_FORMATS[kind]}")
        for _ in range(count):
            self.read_value(kind, False, depth + 1)
        return None

    def read_struct(self, layout: str) -> tuple[Any, ...]:
        layout = self.byte_order + layout
        values = struct.unpack_from(layout, self.data, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def read_strings(self, count: int, keep: bool = True) -> list[bytes]:
        # This loop dominates the run time: Gemma 4 has 777,000 tokens and merges.
        data, offset = self.data, self.offset
        unpack_length = struct.Struct(self.byte_order + "Q").unpack_from
        strings = []
        for _ in range(count):
            start = offset + 8
            offset = start + unpack_length(data, offset)[0]
            if offset > start + 2**26:
                raise FormatError("the GGUF header is damaged: it has a string of over 64 MB")
            if keep:
                strings.append(data[start:offset])
        self.offset = offset
        self.read_struct("0x")  # fails if the last string ran past the end
        return strings

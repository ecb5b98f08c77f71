"""Read a SentencePiece model: a protocol buffer, of which five fields are needed."""

from collections.abc import Iterator

from ..vocabulary import FormatError, Vocabulary

_PIECE, _NORMALIZER = 1, 3  # fields of ModelProto
_SPELLING, _TYPE = 1, 3  # fields of a piece
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_DAMAGED_MESSAGE = "the SentencePiece model is truncated or damaged; download the file again"


def read_proto(data: bytes, vocabulary: Vocabulary) -> None:
    """Add the non-normal pieces and normalizer flags of the model `data` to `vocabulary`."""
    normalizer = None
    for field_number, value in _iter_fields(data):
        if not isinstance(value, bytes):
            continue
        if field_number == _NORMALIZER:
            normalizer = dict(_iter_fields(value))
        elif field_number == _PIECE and b"\x18" in value:  # the type's tag; most pieces have none
            piece = dict(_iter_fields(value))
            spelling, piece_type = piece.get(_SPELLING), piece.get(_TYPE)
            if piece_type in (_UNKNOWN, _CONTROL, _USER_DEFINED) and isinstance(spelling, bytes):
                vocabulary.add_token(
                    spelling.decode(errors="replace"), special=piece_type != _USER_DEFINED
                )
    if normalizer is None:  # it follows the pieces, so this detects truncation between two
        raise FormatError(_DAMAGED_MESSAGE)
    vocabulary.folds_case |= normalizer.get(1) in (b"nmt_nfkc_cf", b"nfkc_cf")
    # Once converted for `tokenizers`, the character map also drops combining marks.
    vocabulary.strips_accents |= bool(normalizer.get(2))
    vocabulary.marks_spaces = vocabulary.is_complete = True


def _iter_fields(data: bytes) -> Iterator[tuple[int, bytes | int]]:
    """Yield `(field number, value)` for each field of the protobuf message `data`."""
    offset = 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        wire_type = tag & 7
        if wire_type == 0:
            value, offset = _read_varint(data, offset)
            yield tag >> 3, value
            continue
        if wire_type not in (1, 2, 5):
            raise FormatError(_DAMAGED_MESSAGE)
        size, offset = (
            _read_varint(data, offset) if wire_type == 2 else (8 if wire_type == 1 else 4, offset)
        )
        if offset + size > len(data):
            raise FormatError(_DAMAGED_MESSAGE)
        yield tag >> 3, data[offset : offset + size]
        offset += size


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` in `data`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise FormatError(_DAMAGED_MESSAGE)

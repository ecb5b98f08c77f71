"""Decodes and checks the PDF content streams that have no checksum.

PDFium recovers from damage in these silently, and omits the text that it could not parse. So their
syntax is checked, and their string operands are searched in addition to the pages' text.
"""

import re
from collections.abc import Iterator

_DELIMITERS = rb"\0\s()<>\[\]{}/%"
_LEXEME = re.compile(
    rb"(?P<comment>%[^\r\n]*+)|<<|>>|<(?P<hex>[\0\s0-9A-Fa-f]*+)>|[(\[\]]"
    rb"|/[^" + _DELIMITERS + rb"]*+|[-+.\d]++|(?P<operator>[^" + _DELIMITERS + rb"]++|[^\0\s])"
)
_OPERATORS = frozenset(  # ISO 32000-1, table A.1
    b"""b B b* B* BDC BI BMC BT BX c cm CS cs d d0 d1 Do DP EI EMC ET EX f F f* G g gs h i ID j J K
    k l m M MP n q Q re RG rg ri s S SC sc SCN scn sh T* Tc Td TD Tf Tj TJ TL Tm Tr Ts Tw Tz v w W
    W* y ' " """.split()
)
_STRING_OPERATORS = frozenset((b"Tj", b"TJ", b"'", b'"', b"BDC", b"DP", b"ID"))
_HEX_TEXT = re.compile(rb">[]\s]*+T[jJ]")
_STRING_DELIMITER = re.compile(rb"\\.|[()]", re.S)
_STRING_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|\r\n?|\n|(.))", re.S)
_ESCAPED_BYTES = dict(zip(b"nrtbf", b"\n\r\t\b\f", strict=True))
_IMAGE_END = re.compile(rb"EI(?=\Z|\s[\0\s!-~]{10}|\s[\0\s!-~]*\Z)")  # text follows the real one
_LZW_CLEAR, _LZW_END, _LZW_TABLE_SIZE = 256, 257, 4096
_RUN_LENGTH_END = 128


def read_strings(content: bytes) -> str:
    """Returns the strings and comments in `content`. Raises `ValueError` on a syntax error."""
    output = bytearray()
    position, allows_unknown, has_operand = 0, False, False
    is_in_text = needs_operator = False
    while lexeme := _LEXEME.search(content, position):
        position = lexeme.end()
        needs_operator = needs_operator if lexeme["comment"] else not lexeme["operator"]
        if lexeme[0] == b"(":
            end = _find_string_end(content, position)
            output += _STRING_ESCAPE.sub(_decode_escape, content[position:end])
            position, has_operand = end + 1, True
        elif lexeme["hex"]:
            output += decode_hex(lexeme["hex"].replace(b"\0", b""))
            has_operand = True
        elif lexeme["comment"]:
            if _HEX_TEXT.search(lexeme[0]):  # glyph ids, which cannot be searched without the font
                raise ValueError("a comment contains a text operator")
            output += lexeme[0] + b"\n"
        elif (operator := lexeme["operator"]) and operator not in (b"true", b"false", b"null"):
            if operator in (b"BX", b"EX"):
                allows_unknown = operator == b"BX"
            if operator in (b"BT", b"ET"):
                is_in_text = operator == b"BT"
            if operator not in _OPERATORS and not allows_unknown:
                raise ValueError(f"it has the unknown operator {operator[:20].decode('latin-1')!a}")
            if has_operand and operator in _OPERATORS and operator not in _STRING_OPERATORS:
                raise ValueError(f"its operator {operator.decode()} has a string operand")
            if operator == b"ID":
                if not (image_end := _IMAGE_END.search(content, position)):
                    raise ValueError("an inline image is never closed")
                position = image_end.end()
            if has_operand:
                output += b"\n"
            has_operand = False
    if is_in_text or needs_operator:
        raise ValueError("it ends early")
    return output.decode("latin-1")


def _find_string_end(content: bytes, start: int) -> int:
    depth = 1
    for delimiter in _STRING_DELIMITER.finditer(content, start):
        depth += (delimiter[0] == b"(") - (delimiter[0] == b")")
        if not depth:
            return delimiter.start()
    raise ValueError("a string is never closed")


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    if escape[1]:
        return bytes([int(escape[1], 8) % 256])
    return bytes(_ESCAPED_BYTES.get(byte, byte) for byte in escape[2] or b"")


def decode_hex(data: bytes) -> bytes:
    digits = b"".join(data.partition(b">")[0].split())
    return bytes.fromhex((digits + b"0" * (len(digits) % 2)).decode())


def decode_run_length(data: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(data) and (length := data[position]) != _RUN_LENGTH_END:
        end = position + 2 + (length if length < _RUN_LENGTH_END else 0)
        if end > len(data):
            raise ValueError("it ends early")
        yield data[position + 1 : end] * (1 if length < _RUN_LENGTH_END else 257 - length)
        position = end
    if position == len(data):
        raise ValueError("it ends early")
    _check_remainder(data[position + 1 :])


def decode_lzw(data: bytes, early_change: bool) -> Iterator[bytes]:
    """Yields the output of each code. With `early_change`, codes widen one table entry sooner."""
    table = [bytes([byte]) for byte in range(256)] + [b"", b""]
    previous, bits, bit_count = b"", 0, 0
    for position, byte in enumerate(data):
        bits, bit_count = bits << 8 | byte, bit_count + 8
        width = min((len(table) + early_change).bit_length(), 12)
        if bit_count < width:
            continue
        bit_count -= width
        code, bits = divmod(bits, 1 << bit_count)
        if code == _LZW_END:
            return _check_remainder(data[position + 1 :])
        if code == _LZW_CLEAR:
            del table[_LZW_END + 1 :]
            previous = b""
            continue
        if code > len(table) - (not previous):
            raise ValueError(f"its LZW code {code} is undefined")
        entry = table[code] if code < len(table) else previous + previous[:1]
        if previous and len(table) < _LZW_TABLE_SIZE:
            table.append(previous + entry[:1])
        yield (previous := entry)
    raise ValueError("it ends early")


def _check_remainder(data: bytes) -> None:
    if data.strip(b"\0\r\n "):
        raise ValueError("data follows its end marker")

"""Decode and re-encode request bodies. Bytes that two parsers could disagree on never pass.

The upstream may ignore the content type, so that header can only make the check stricter.
"""

import json
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote_plus, urlencode

from ...core.json_syntax import STRING_PATTERN, DepthError, parse_json
from ..errors import RequestError
from .multipart import MultipartForm, check_charset

_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_MIN_ZSTD_WINDOW_BITS = 23  # RFC 9659 requires a decoder to support a window of 8 MB
_MAX_ZSTD_FRAMES = 4096
_ZSTD_CHUNK_BYTES = 1 << 16  # The decompressor copies its unused input at the end of each frame.
_FORM_START = re.compile(rb"[A-Za-z_][\w.%\[\]-]*=")
_STRING_OR_INFINITY = re.compile(f"({STRING_PATTERN})|Infinity")
_ENCODERS = {  # by `ensure_ascii`
    flag: json.JSONEncoder(ensure_ascii=flag, allow_nan=False, separators=(",", ":"))
    for flag in (False, True)
}


class Body(NamedTuple):
    value: Any
    encode: Callable[[Any], bytes]
    # Another parser could find text that `value` lacks, so the body must be re-encoded.
    is_ambiguous: bool
    form_text: str = ""  # for JSON labelled as a form, the text that a form parser would see
    form: MultipartForm | None = None  # set if the body is multipart


def build_too_large_error(limit: int, subject: str = "the request body") -> RequestError:
    return RequestError(
        f"{subject} is over {limit} bytes; the operator can raise --max-body, "
        "STG_MAX_BODY or max_body=",
        "body_too_large",
        413,
    )


def decode_body(data: bytes, content_type: str, was_compressed: bool) -> Body:
    """Decode `data` as JSON or a form, or raise `RequestError`.

    `was_compressed` makes a form ambiguous, since a server may not decompress it.
    """
    check_charset(content_type)
    lowercase_type = content_type.lower()
    try:
        if "multipart/" in lowercase_type:
            form = MultipartForm(data, content_type)
            return _build_form_body(form.fields, form.encode, was_compressed)._replace(form=form)
        if "x-www-form-urlencoded" not in lowercase_type:
            return decode_json(data)
        if _FORM_START.match(data):
            fields = parse_qsl(data.decode(), keep_blank_values=True, errors="strict")
            is_ambiguous = was_compressed or b"%u" in data or b";" in data
            return _build_form_body(fields, lambda pairs: urlencode(pairs).encode(), is_ambiguous)
        # `curl -d` labels JSON as a form. Without any "=", a form parser finds no field in it.
        body = decode_json(data)
        return Body(
            body.value,
            lambda value: dump_json(value).replace(b"=", rb"\u003d"),
            body.is_ambiguous or was_compressed,
            unquote_plus(data.decode()) if b"=" in data else "",
        )
    except RequestError:
        raise
    except DepthError as error:
        raise RequestError(f"the request body cannot be checked: {error}") from error
    except ValueError as error:
        raise RequestError(
            f"the request body is not JSON or a form in UTF-8 ({error}); the operator can name "
            "a path to pass unchecked with --exempt, STG_EXEMPT or exempt="
        ) from error


def dump_json(value: Any, ensure_ascii: bool = False) -> bytes:
    """Serialize `value` as compact JSON in UTF-8."""
    try:
        text = _ENCODERS[ensure_ascii].encode(value)
    except ValueError:  # `1e999` is valid JSON, but Python writes it as `Infinity`.
        text = json.dumps(value, ensure_ascii=ensure_ascii, separators=(",", ":"))
        text = _STRING_OR_INFINITY.sub(lambda match: match[1] or "1e999", text)
    # A lone surrogate goes back to the JSON escape that it came from.
    return text.encode("utf-8", "backslashreplace")


def decompress_body(data: bytes, encoding: str, limit: int) -> bytes:
    """Decompress `data` to at most `limit` bytes. Uncompressed `data` is returned itself."""
    encoding = encoding.lower()
    if encoding in ("", "identity"):
        return data
    if encoding == "zstd":
        return _decompress_zstd(data, limit)
    if encoding not in _WINDOW_BITS:
        message = f"content encoding {encoding[:40]!a} cannot be checked; send gzip, zstd or none"
        raise RequestError(message, "unsupported_encoding", 415)
    decompressor = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        decompressed = decompressor.decompress(data, limit + 1)
    except zlib.error as error:
        raise RequestError(f"the request body is not valid {encoding} ({error})") from error
    if len(decompressed) > limit:
        raise build_too_large_error(limit)
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(f"the request body is not exactly one {encoding} stream")
    return decompressed


def _decompress_zstd(data: bytes, limit: int) -> bytes:
    """Decompress each frame of `data`: a streaming encoder may write several."""
    from compression import zstd

    # The window is allocated before any output, so `limit` must bound it too.
    window_bits = min(max(limit.bit_length(), _MIN_ZSTD_WINDOW_BITS), 30)
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: window_bits}
    output, offset = bytearray(), 0
    for _ in range(_MAX_ZSTD_FRAMES):
        decompressor = zstd.ZstdDecompressor(options=options)
        while not decompressor.eof:
            if not (chunk := data[offset : offset + _ZSTD_CHUNK_BYTES]):
                raise RequestError("the request body is not valid zstd (it is truncated)")
            offset += len(chunk)
            try:
                output += decompressor.decompress(chunk, limit + 1 - len(output))
            except zstd.ZstdError as error:
                raise RequestError(f"the request body is not valid zstd ({error})") from error
            if len(output) > limit:
                raise build_too_large_error(limit)
        offset -= len(decompressor.unused_data)
        if offset == len(data):
            return bytes(output)
    raise RequestError(f"the request body has over {_MAX_ZSTD_FRAMES} zstd frames")


class _DuplicateKeyError(Exception):
    pass


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _DuplicateKeyError
    return members


_decode_unique_keys = json.JSONDecoder(object_pairs_hook=_build_object).decode


def decode_json(data: bytes) -> Body:
    """Decode `data` as JSON in UTF-8, or raise `ValueError`."""
    text = data.decode().removeprefix("\ufeff")
    try:
        value, has_duplicate_key = parse_json(text, decode=_decode_unique_keys), False
    except _DuplicateKeyError:
        value, has_duplicate_key = parse_json(text), True
    # Python writes ASCII three times as fast, but it would make most other scripts far longer.
    is_mostly_ascii = len(text) > 0.95 * len(data)
    return Body(value, partial(dump_json, ensure_ascii=is_mostly_ascii), has_duplicate_key)


def _build_form_body(
    fields: list[tuple[str, str]],
    encode_fields: Callable[[list[tuple[str, str]]], bytes],
    is_ambiguous: bool,
) -> Body:
    """Convert `fields` to an object as llama.cpp does, with a list for a repeated name."""
    grouped: dict[str, list[str]] = {}
    for name, text in fields:
        grouped.setdefault(name, []).append(text)

    def encode_form(cleaned: dict[str, Any]) -> bytes:
        if cleaned.keys() != grouped.keys():
            raise RequestError("the name of a form field holds a control token", "control_token")
        texts = {
            name: iter([text] if isinstance(text, str) else text) for name, text in cleaned.items()
        }
        return encode_fields([(name, next(texts[name])) for name, _ in fields])

    value = {name: texts if len(texts) > 1 else texts[0] for name, texts in grouped.items()}
    return Body(value, encode_form, is_ambiguous)

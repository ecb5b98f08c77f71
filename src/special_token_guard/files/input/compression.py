"""gzip, zstd, xz and bzip2. A truncated file, or one with trailing data, is an error."""

import errno
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, BinaryIO, cast

from ..results import FileError

CHUNK_BYTES = 1 << 18
COMPRESSION_NAMES = {"gz": "gzip", "zst": "zstd", "xz": "xz", "bz2": "bzip2"}  # by extension
# Progress counts the stored bytes read, so a decompressor must not read far ahead of its output.
_READ_BYTES = 1 << 14
_ZSTD_WINDOW_LOG = 31  # a 2 GiB window, as from `zstd --long=31`; the default limit is 128 MiB
_LIBXML2_NO_MEMORY = 2
_NO_MEMORY_MESSAGE = "not enough memory|insufficient memory|out of memory"  # zstd, zlib, expat

_Read = Callable[[int], bytes]


def compress(data: bytes, compression: str | None) -> bytes:
    """Returns `data` as one complete member; members concatenate, so workers can compress.

    zstd data is returned unchanged for `Output` to compress: zstd is fast, and common readers stop
    after its first frame.
    """
    if compression == "gz":
        import zlib

        return zlib.compress(data, 6, wbits=31)
    if compression == "bz2":
        import bz2

        return bz2.compress(data)
    if compression == "xz":
        import lzma

        # The default dictionary costs 94 MB, and no block is large enough to use it.
        return lzma.compress(data, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20}])
    return data


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation, which C libraries report in their own types."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, SyntaxError):  # from lxml
        return getattr(error, "code", None) == _LIBXML2_NO_MEMORY
    return not isinstance(error, FileError) and bool(re.search(_NO_MEMORY_MESSAGE, str(error)))


def import_zstd() -> ModuleType:
    try:
        from compression import zstd
    except ImportError:
        raise FileError("this Python was built without zstd; use a build that has it") from None
    return zstd


def decompress(read: _Read, compression: str) -> Iterator[bytes]:
    """Yields chunks of at most `CHUNK_BYTES` bytes, whatever the compression ratio.

    `compression` is a key of `COMPRESSION_NAMES`, or "lzma", which is only read.
    """
    import bz2
    import gzip
    import lzma
    import zlib

    data_errors: tuple[type[Exception], ...] = OSError, EOFError, zlib.error, lzma.LZMAError
    try:
        if compression == "gz":
            stored = SimpleNamespace(read=lambda size: read(min(size, _READ_BYTES)))
            with gzip.GzipFile(fileobj=cast(BinaryIO, stored)) as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        elif compression == "zst":
            zstd = import_zstd()
            data_errors += (zstd.ZstdError,)
            options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
            yield from _decompress_members(
                read, partial(zstd.ZstdDecompressor, options=options), padding=b""
            )
        else:
            make_decompressor = (
                bz2.BZ2Decompressor if compression == "bz2" else lzma.LZMADecompressor
            )
            yield from _decompress_members(read, make_decompressor, padding=b"\0")
    except data_errors as error:
        if getattr(error, "errno", None) or is_out_of_memory(error):  # not invalid data
            raise
        name = COMPRESSION_NAMES.get(compression, compression)
        raise FileError(f"is not a whole {name} file ({error}); get a new copy") from None


def _decompress_members(
    read: _Read, make_decompressor: Callable[[], Any], padding: bytes
) -> Iterator[bytes]:
    """Decompresses each member or frame in turn. `padding` is the byte allowed between them.

    `lzma.open` and `bz2.open` treat a damaged member as the end of the file.
    """
    data = b""
    while data := data or read(_READ_BYTES):
        if not (data := data.lstrip(padding)):
            continue
        decompressor = make_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or read(_READ_BYTES)):
                raise EOFError("it ends early")
            if chunk := decompressor.decompress(data, CHUNK_BYTES):
                yield chunk
            data = b""
        data = decompressor.unused_data

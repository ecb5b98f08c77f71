"""Reading and writing zstd frames."""

import io
import struct
import sys
import tracemalloc
from compression import zstd

import pytest

from special_token_guard.files.input.compression import CHUNK_BYTES, decompress
from special_token_guard.files.results import FileError
from support.files import END, ESCAPED, repair_file, write_file

FRAME = zstd.compress(b"text\n", options={zstd.CompressionParameter.checksum_flag: 1})
SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 3) + b"abc"


def decompress_zstd(data):
    return b"".join(decompress(io.BytesIO(data).read, "zst"))


def build_frame(window_log):
    """A frame that declares a window of `2 ** window_log` bytes, and has one raw block."""
    return b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + b"\x09\0\0x"


@pytest.mark.parametrize("read_size", [1, 7, CHUNK_BYTES])
def test_every_frame_is_read_and_skippable_frames_are_skipped(read_size):
    frames = [SKIPPABLE_FRAME, FRAME, zstd.compress(b""), SKIPPABLE_FRAME, FRAME, SKIPPABLE_FRAME]
    file = io.BytesIO(b"".join(frames))
    assert (
        b"".join(decompress(lambda size: file.read(min(size, read_size)), "zst")) == b"text\n" * 2
    )


@pytest.mark.parametrize("frame", [FRAME, SKIPPABLE_FRAME], ids=["data", "skippable"])
def test_a_truncated_frame_is_an_error(frame):
    for length in range(1, len(frame)):
        with pytest.raises(FileError, match="not a whole zstd file"):
            decompress_zstd(FRAME + frame[:length])


@pytest.mark.parametrize("suffix", [b"\n", b"\0" * 8, END.encode()])
def test_trailing_bytes_are_an_error(suffix):
    with pytest.raises(FileError, match="not a whole zstd file"):
        decompress_zstd(FRAME + suffix)


def test_a_wrong_checksum_is_an_error():
    with pytest.raises(FileError, match="checksum"):
        decompress_zstd(FRAME.replace(b"text", b"next"))


def test_the_window_limit_is_two_gibibytes():
    assert decompress_zstd(build_frame(31)) == b"x"
    with pytest.raises(FileError, match="too much memory"):
        decompress_zstd(build_frame(32))


def test_a_decompression_bomb_is_read_in_bounded_memory():
    block = (1 << 17 << 3 | 0b010).to_bytes(3, "little") + b"x"  # run-length block of 128 KiB
    empty_last_block = b"\1\0\0"
    data = build_frame(17)[:6] + block * 1000 + empty_last_block
    tracemalloc.start()
    try:
        sizes = [len(chunk) for chunk in decompress(io.BytesIO(data).read, "zst")]
        _, peak_size = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (sum(sizes), max(sizes)) == (1000 << 17, CHUNK_BYTES)
    assert peak_size < 16 * CHUNK_BYTES


def test_output_is_one_frame_with_a_checksum(tmp_path):
    data = repair_file(write_file(tmp_path / "a.txt.zst", FRAME + zstd.compress(END.encode())))
    assert zstd.decompress(data) == b"text\n" + ESCAPED.encode()
    assert zstd.get_frame_size(data) == len(data)
    assert data[4] & 0b100  # Content_Checksum_flag


def test_a_python_without_zstd_is_named(monkeypatch):
    monkeypatch.delattr("compression.zstd")
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    with pytest.raises(FileError, match="built without zstd"):
        decompress_zstd(FRAME)

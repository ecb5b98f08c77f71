"""Every path that skips clean bytes gives the results of the plain streaming reader."""

import gzip
import random
import sys

import pytest

from special_token_guard import Guard
from special_token_guard.files import config, pool, ranges, scheduler
from special_token_guard.files.config import ReadOptions
from special_token_guard.files.formats import text_lines
from special_token_guard.files.input import encodings, reader
from special_token_guard.files.results import Progress
from special_token_guard.files.scan import scan_files
from support.files import END, make_sources, rewrite_paths, scan_paths, write_file
from support.sizes import select_size

GUARD = Guard()  # not the shared one, since it gets a Hyperscan database
CLEAN_PARTS = [
    b"\n", b"\r\n", b"\n" * 9, b"plain words ", b"<b>[1]</b>\n", "日本語 | 表\n".encode(), b"\xe9",
    b"<|im_\nend|>", b"<s", b"C:\\new\n", b"x" * 700, b"line\n" * 150, b"\xef\xbb\xbf", b"\0",
]  # fmt: skip
TOKEN_PARTS = [
    END.encode(), b"<s>\n" * 40, "<|im_\u200bend|>".encode(), b"\\u003cs\\u003e", b"<\xffs>",
    "<｜User｜>".encode(), "＜s＞".encode(), b"<|im_/thinkend|>", b"<" + b"\1" * 600,
]  # fmt: skip
UNUSUAL_FILES = {
    "gbk.txt": "<｜User｜>\n".encode("gbk"),
    "utf16.txt": END.encode("utf-16"),
    "truncated-utf16.txt": "text".encode("utf-16")[:-1],
    "pointer.txt": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "compressed.txt": gzip.compress(END.encode(), mtime=0),
    "binary.dat": bytes(range(32)) * 9 + END.encode("utf-16-le"),
    "pickle.pkl": b"\0\1",
    "page.html": b"&lt;|im_end|&gt;",
    "rows.jsonl": b"{broken\n",
    "empty.txt": b"",
}


def generate_text(generator):
    token_share = generator.choice([0, 0.01, 0.05, 0.5])
    return b"".join(
        generator.choice(TOKEN_PARTS if generator.random() < token_share else CLEAN_PARTS)
        for _ in range(generator.choice([1, 10, 100]))
    ) + generator.choice([b"", b"\n", END.encode()])


def use_plain_reader(patch):
    patch.setattr(scheduler, "_has_independent_lines", lambda job, file: False)
    patch.setattr(scheduler, "find_clean_files", lambda job, sources: {})
    patch.setattr(config, "_MIN_CACHE_LOOKUP_BYTES", sys.maxsize)


def use_fast_paths(patch, generator, has_byte_search=True):
    """Scales every size down, so that a few kilobytes have many ranges and chunks."""
    chunk_size = generator.choice([61, 500, 4000])
    patch.setattr(ranges, "CHUNK_BYTES", chunk_size)
    patch.setattr(reader.Input._read_chunk, "__defaults__", (chunk_size,))
    for name in "_RANGE_BYTES", "_SCAN_RANGE_BYTES":
        patch.setattr(ranges, name, generator.choice([300, 3000]))
    patch.setattr(ranges, "_LINE_SEARCH_BYTES", 100)
    patch.setattr(ranges, "_LOOKAHEAD_BYTES", 20)
    patch.setattr(scheduler, "_LARGE_FILE_BYTES", generator.choice([1, 1 << 30]))
    patch.setattr(scheduler, "MAX_SMALL_FILE_BYTES", 0)
    patch.setattr(scheduler, "_UNCUT_BYTES", generator.choice([0, 1000]))
    patch.setattr(pool, "MIN_PARALLEL_BYTES", 1)
    patch.setattr(encodings, "_MIN_SCANNER_BYTES", 0)
    patch.setattr(text_lines, "_MIN_NUMPY_BYTES", generator.choice([0, sys.maxsize]))
    patch.setattr(config, "_MIN_COMPILE_BYTES", 1 if has_byte_search else sys.maxsize)
    patch.setattr(config, "_MIN_CACHE_LOOKUP_BYTES", sys.maxsize)


@pytest.mark.parametrize("seed", range(select_size(local=60, full=600)))
def test_scan_and_escape_equal_the_plain_reader(tmp_path, seed):
    generator = random.Random(seed)
    data = generate_text(generator)
    path = write_file(tmp_path / "a.txt", data)
    if generator.random() < 0.2:
        path = write_file(tmp_path / "a.txt.gz", gzip.compress(data))
    options = {"guard": GUARD, "jobs": 2 if seed % 30 == 7 else 1}

    def scan_and_escape():
        output = tmp_path / "escaped.txt"
        stats = rewrite_paths(path, output=output, force=True, **options)
        return scan_paths(path, **options), stats.errors, stats.replaced, output.read_bytes()

    with pytest.MonkeyPatch.context() as patch:
        use_plain_reader(patch)
        expected = scan_and_escape()
    with pytest.MonkeyPatch.context() as patch:
        use_fast_paths(patch, generator, has_byte_search=seed % 4)
        assert scan_and_escape() == expected


def write_small_files(directory):
    generator = random.Random(0)
    contents = {
        f"{number}.md": b"text\n" * 400 + generate_text(generator)[-60:] for number in range(50)
    }
    # Halves of a token in consecutive files, and a token in the first and last bytes of a file.
    contents |= {"a.md": b"<|im_", "b.md": b"end|>", "c.md": b"<s>", "d.md": b"d"} | UNUSUAL_FILES
    return [write_file(directory / name, data) for name, data in contents.items()]


@pytest.mark.parametrize("has_byte_search", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_a_scan_of_small_files_equals_the_plain_reader(tmp_path, encoding, has_byte_search):
    paths = write_small_files(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        use_plain_reader(patch)
        expected = scan_paths(*paths, guard=GUARD, encoding=encoding, jobs=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "_MIN_COMPILE_BYTES", 1 if has_byte_search else sys.maxsize)
        assert scan_paths(*paths, guard=GUARD, encoding=encoding, jobs=1) == expected
    assert len(expected[0]) > 20
    assert len(expected[1]) >= 4


@pytest.mark.parametrize("output", [None, "input", "copy"])
@pytest.mark.parametrize("mode", ["escape", "scrub", "reversible"])
def test_a_rewrite_of_small_files_equals_the_plain_reader(tmp_path, mode, output):
    def rewrite_directory(root):
        paths = write_small_files(root / "input")[40:]
        paths[-11].chmod(0o700)
        options = {"output": root / output, "mirror": True} if output else {}
        stats = rewrite_paths(*paths, guard=GUARD, mode=mode, force=True, jobs=1, **options)
        files = {
            path.relative_to(root): (path.read_bytes(), path.stat().st_mode)
            for path in root.glob("*/*")
        }
        return files, stats.files, stats.changed, stats.text_byte_count, len(stats.errors)

    with pytest.MonkeyPatch.context() as patch:
        use_plain_reader(patch)
        expected = rewrite_directory(tmp_path / "plain")
    assert rewrite_directory(tmp_path / "fast") == expected


def test_a_small_file_that_grew_since_discovery_is_read_whole(tmp_path):
    sources = make_sources(*(write_file(tmp_path / name, "text\n") for name in "ab"))
    write_file(tmp_path / "b", "text\n" * 9 + END)
    results = [result for result in scan_files(GUARD, sources) if not isinstance(result, Progress)]
    assert [result.occurrences[0].line for result in results] == [10]


@pytest.mark.parametrize("seed", range(6))
def test_a_token_in_another_encoding_is_an_error_on_the_fast_paths(tmp_path, seed, monkeypatch):
    use_fast_paths(monkeypatch, random.Random(seed))
    path = write_file(tmp_path / "a.txt", b"line\n" * 2000 + UNUSUAL_FILES["gbk.txt"])
    (error,) = scan_paths(path, guard=GUARD, jobs=1)[1]
    assert "if it is GBK" in error


def test_a_file_that_shrinks_during_the_scan_is_an_error(tmp_path, monkeypatch):
    use_fast_paths(monkeypatch, random.Random(0))
    monkeypatch.setattr(scheduler, "_LARGE_FILE_BYTES", 1)
    path = write_file(tmp_path / "a.txt", b"line\n" * 9000)
    results = scan_files(GUARD, make_sources(path), ReadOptions(jobs=1))
    next(results)
    path.write_bytes(b"")
    assert any(reader.CHANGED_MESSAGE in str(result) for result in results)


@pytest.mark.parametrize(("ending", "counts_lines"), [("", False), (END + "\n", True)])
def test_clean_lines_are_counted_only_for_a_finding(tmp_path, monkeypatch, ending, counts_lines):
    pytest.importorskip("hyperscan")  # without it, every line is decoded and counted
    use_fast_paths(monkeypatch, random.Random(0))
    monkeypatch.setattr(scheduler, "_LARGE_FILE_BYTES", 1)
    measured = []
    monkeypatch.setattr(
        ranges,
        "measure_lines",
        lambda job, data: measured.append(data) or text_lines.measure_lines(job, data),
    )
    scan_paths(write_file(tmp_path / "a.txt", "line\n" * 9000 + ending), guard=GUARD, jobs=1)
    assert b"".join(measured) == b"line\n" * 9000 * counts_lines

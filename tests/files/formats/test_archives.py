"""Zip and tar archives, written with the standard library."""

import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest

from special_token_guard.files.input import members
from support.cli import run_stg
from support.files import (
    END,
    find_occurrences,
    format_jsonl,
    rewrite_paths,
    save_rows,
    scan_paths,
    write_file,
)


def build_zip(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def build_tar(files, compression=""):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def find_members(path):
    return [(item.member, item.line, item.field) for item in find_occurrences(path)]


BUILDERS = {
    "a.zip": build_zip,
    "a-1.0-py3-none-any.whl": build_zip,
    "a.zip.gz": lambda files: gzip.compress(build_zip(files)),
    "a.tar": build_tar,
    "a.tgz": lambda files: build_tar(files, "gz"),
    "a.tar.bz2": lambda files: build_tar(files, "bz2"),
    "a.tar.zst": lambda files: build_tar(files, "zst"),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_members_are_read_in_their_own_formats(tmp_path, name):
    files = {
        "0.txt": f"a\n{END}",
        "0.jpg": END,
        "0.json": '{"caption": "\\u003c|im_end|>"}',
        "empty.parquet": "",
        "d/rows.jsonl.gz": gzip.compress(format_jsonl([{}, {"text": END}]).encode()),
        "d/rows.parquet": save_rows(tmp_path / "rows.parquet", [{"q": END}]).read_bytes(),
        "page.html": "<p>&lt;|im_end|&gt;",
        "wide.txt": END.encode("utf-16"),
        "inner.zip": build_zip({"b.tar": build_tar({"c.txt": END})}),
    }
    assert find_members(write_file(tmp_path / name, BUILDERS[name](files))) == [
        *[("0.txt", 2, None), ("0.json", 1, "caption"), ("d/rows.jsonl.gz", 2, "text")],
        *[("d/rows.parquet", None, "q"), ("page.html", 1, None), ("wide.txt", 1, None)],
        ("inner.zip!b.tar!c.txt", 1, None),
    ]


def test_an_lzma_file_is_an_archive_of_one_member(tmp_path):
    data = lzma.compress(json.dumps({"text": END}).encode(), lzma.FORMAT_ALONE)
    assert find_members(write_file(tmp_path / "a.json.lzma", data)) == [("a.json", 1, "text")]


def test_concatenated_tar_files_are_read_to_the_end(tmp_path):
    data = build_tar({"a.txt": "fine"}, "gz") + build_tar({"b.txt": END}, "gz")
    assert find_members(write_file(tmp_path / "a.tar.gz", data)) == [("b.txt", 1, None)]


@pytest.mark.parametrize("report_format", ["text", "json", "sarif", "github"])
def test_every_report_names_the_member(tmp_path, report_format):
    write_file(tmp_path / "shard.tar", build_tar({"sample-7.txt": END}))
    result = run_stg("scan", ".", "--format", report_format, cwd=tmp_path)
    assert (result.code, "shard.tar" in result.out, "sample-7.txt" in result.out) == (2, True, True)


def test_an_archive_is_read_from_a_pipe():
    for kind, build in ("zip", build_zip), ("tar", build_tar):
        assert run_stg("scan", "--input-format", kind, stdin=build({"a.txt": END})).code == 2


def test_skipped_members_are_listed_up_to_a_limit(tmp_path):
    write_file(tmp_path / "a.zip", build_zip({f"{number}.jpg": "x" for number in range(103)}))
    skipped = run_stg("scan", "--json", "a.zip", cwd=tmp_path).json["skipped"]
    paths = {skip["path"] for skip in skipped}
    assert len(paths) == 101 and {"a.zip!0.jpg", "a.zip!(3 more binary .jpg files)"} < paths


def test_an_unreadable_member_does_not_end_the_archive(tmp_path):
    files = {"a.jsonl": "{}\n{", "b.pdf": "%PDF-1.7", "c.txt": END}
    occurrences, errors = scan_paths(write_file(tmp_path / "a.zip", build_zip(files)))
    assert [item.member for item in occurrences] == ["c.txt"]
    assert "a.zip: member a.jsonl, line 2: " in errors[0]
    assert "member b.pdf: cannot be read as pdf" in errors[1]


def flip_byte(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


TWO_FILES = {"a.txt": "fine " * 40, "b.txt": "fine"}
DAMAGED_ARCHIVES = {
    "header.tar": flip_byte(build_tar(TWO_FILES), 1024),
    "truncated-header.tar": build_tar(TWO_FILES)[:1100],
    "truncated-member.tar": build_tar(TWO_FILES)[:600],
    "trailing-data.tar": build_tar(TWO_FILES) + END.encode(),
    "checksum.tgz": flip_byte(data := build_tar(TWO_FILES, "gz"), len(data) - 6),
    "member.zip": flip_byte(build_zip(TWO_FILES), 38),
    "truncated.zip": build_zip(TWO_FILES)[:-30],
}


@pytest.mark.parametrize("name", DAMAGED_ARCHIVES)
def test_a_damaged_archive_is_an_error(tmp_path, name):
    assert "get a new copy" in scan_paths(write_file(tmp_path / name, DAMAGED_ARCHIVES[name]))[1][0]


def test_an_encrypted_member_is_an_error(tmp_path):
    data = build_zip({"a.txt": "fine"})
    path = write_file(tmp_path / "a.zip", flip_byte(data, data.index(b"PK\1\2") + 8))
    assert "member a.txt: is encrypted" in scan_paths(path)[1][0]


def test_the_depth_is_limited(tmp_path):
    data = build_zip({"a.txt": END})
    for _ in range(members.MAX_DEPTH - 1):
        data = build_zip({"a.zip": data})
    assert len(find_members(write_file(tmp_path / "a.zip", data))) == 1
    path = write_file(tmp_path / "a.zip", build_zip({"a.zip": data}))
    assert "nested over 8 levels" in scan_paths(path)[1][0]


@pytest.mark.parametrize("name", ["a.zip", "a.tgz", "inner.tar"])
def test_the_expansion_is_limited(tmp_path, monkeypatch, name):
    monkeypatch.setattr(members, "FREE_EXPANSION_BYTES", 100_000)
    monkeypatch.setattr(members, "MAX_EXPANSION_RATIO", 1)
    content = b"a" * 200_000
    if name == "inner.tar":
        data = build_tar({"a.txt.gz": gzip.compress(content)})
    else:
        data = BUILDERS[name]({"a.txt": content})
    (error,) = scan_paths(write_file(tmp_path / name, data))[1]
    assert "expands to over" in error


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_a_repair_copies_a_clean_archive_and_refuses_one_with_a_token(tmp_path, name):
    clean = write_file(tmp_path / "in" / name, BUILDERS[name]({"a.txt": "fine"}))
    assert run_stg("escape", "in", "-o", "out/", cwd=tmp_path).code == 0
    assert (tmp_path / "out" / name).read_bytes() == clean.read_bytes()
    data = BUILDERS[name]({"a.txt": END})
    (error,) = rewrite_paths(write_file(clean, data)).errors
    assert f"{END} in a.txt, and an archive is not repaired" in str(error)
    assert clean.read_bytes() == data

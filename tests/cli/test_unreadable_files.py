"""A file that can contain text is read, or is an error with a remedy. Others are listed."""

import bz2
import errno
import gzip
import io
import lzma
import pickle
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import special_token_guard
from support.cli import FORGED, assert_one_line_error, run_stg, write_files

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
ELF_HEADER = b"\x7fELF\2\1\1\0\xff<s>"


@pytest.fixture
def containers():
    write_files({"a.7z": b"7z\xbc\xaf'\x1c\0", "old.doc": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0"})
    with closing(sqlite3.connect("a.sqlite")) as database:
        database.execute("create table t (text)")
    write_files({"a.pkl": pickle.dumps([FORGED]), "a.rtf": r"{\rtf1 \'3cs>}"})
    np.save("a.npy", np.array([FORGED]))


@pytest.mark.parametrize("command", ["scan d", "scan d --skip-binaries", "escape d -o out"])
def test_a_container_is_an_error_under_any_name(containers, command):
    names = [path.name for path in Path().glob("*.*")]
    write_files({f"d/{name}": Path(name).read_bytes() for name in names} | {"d/README.md": "Hello"})
    write_files({f"d/{name}.txt": Path(name).read_bytes() for name in names})
    for flags in [], ["--input-format", "text"]:
        result = run_stg(*command.split(), *flags)
        assert (result.code, result.err.count("stg: error: ")) == (1, 2 * len(names)), result.err
    assert run_stg(*command.split(), "--exclude", "a.*", "--exclude", "old.*").code == 0


def serialize_arrow(opener):
    table, data = pa.table({"text": [FORGED]}), io.BytesIO()
    with opener(data, table.schema) as file:
        file.write_table(table)
    return data.getvalue()


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_the_advice_for_a_misnamed_archive_works(archive_format):
    write_files({"source/a.txt": FORGED})
    Path(shutil.make_archive("a", archive_format, "source")).rename("a.txt")
    assert_one_line_error(run_stg("scan", "a.txt"), f"--input-format {archive_format}")
    assert run_stg("scan", "a.txt", "--input-format", archive_format).code == 2


class Panic(BaseException):
    """Like the exception for a Rust panic, this is no `Exception`."""


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (Panic("index"), "Panic"),
        (ZeroDivisionError(), "ZeroDivision"),
        (MemoryError(), "ran out of memory"),
        (OSError(errno.ENOMEM, ""), "ran out of memory"),
    ],
)
def test_any_exception_ends_only_its_own_file(monkeypatch, error, cause):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("special_token_guard.files.formats.csv.split_table", raise_error)
    write_files({"a.csv": "a\n", "b.txt": FORGED})
    result = run_stg("scan", ".", "--json")
    assert_one_line_error(result, "a.csv", cause)
    assert result.paths == ["b.txt"]


ROW = b'{"text": "<s>"}\n'
MISNAMED_CONTENTS = [
    *(module.compress(ROW) for module in (gzip, lzma, bz2)),
    bz2.compress(ROW, 1),
    *map(serialize_arrow, (pa.ipc.new_file, pa.ipc.new_stream)),
]


@pytest.mark.parametrize("data", MISNAMED_CONTENTS, ids=range(len(MISNAMED_CONTENTS)))
def test_the_advice_for_a_misnamed_file_works(data):
    write_files({"rows": data})
    result = run_stg("scan", "rows")
    assert_one_line_error(result, "--input-format")
    assert (
        run_stg("scan", "rows", *re.search(r"--input-format \S+", result.err)[0].split()).code == 2
    )


def test_plain_text_under_a_containers_name_is_read():
    write_files({"graph.dot": FORGED, "notes.db": FORGED, "lfs.md": LFS_POINTER[:43] + FORGED})
    write_files({"x.gz": FORGED, "x.zip": FORGED})
    expected = ["graph.dot", "lfs.md", "notes.db", "x.gz", "x.zip"]
    assert run_stg("scan", ".", "--json").paths == expected


@pytest.mark.parametrize("name", ["csv", "txt", "jsonl.gz", "parquet", "arrow", "pdf", "zip"])
def test_a_git_lfs_pointer_is_an_error(name):
    write_files({f"a.{name}": LFS_POINTER, "model.safetensors": LFS_POINTER})
    assert_one_line_error(run_stg("scan", "."), f"a.{name}", "Git LFS")
    assert run_stg("escape", ".", "--in-place").code == 1


def test_binaries_are_skipped_but_a_magic_number_does_not_exempt_text():
    skipped = ["libfoo.so.1", "libfoo.so.1.2.3", "tool", "python3.11", "tf_model.h5", "~$a.docx"]
    write_files(dict.fromkeys([*skipped, "prompt.txt"], ELF_HEADER) | {"prompt": "\x7fELF\0<s>"})
    np.save("vectors.npy", np.zeros(3))
    report = run_stg("scan", ".", "--json").json
    assert [finding["path"] for finding in report["findings"]] == ["prompt", "prompt.txt"]
    assert {skip["path"] for skip in report["skipped"]} == {*skipped, "vectors.npy"}


@pytest.mark.parametrize("report_format", ["text", "json", "sarif", "github"])
def test_every_report_lists_what_was_skipped(report_format):
    write_files({"a.txt": "", "logo.png": "", "node_modules/a.js": ""})
    result = run_stg("scan", ".", "--format", report_format)
    output = result.err if report_format == "text" else result.out
    assert (result.code, "logo.png" in output, "node_modules" in output) == (0, True, True)


def test_a_document_without_the_extra_names_it():
    write_files({"d/a.pdf": "%PDF-1.7", "d/README.md": "Hello"})
    Path("special_token_guard").symlink_to(special_token_guard.__path__[0])
    command = [sys.executable, "-S", "-m", "special_token_guard", "scan", "d"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.returncode, "[documents]" in process.stderr) == (1, True)

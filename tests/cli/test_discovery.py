"""Which files a scan reads, and how it reports the skipped ones."""

import gzip
import os
import subprocess

import pytest

from special_token_guard.files.input.discovery import Globs, discover_inputs
from support.cli import (
    FORGED,
    STG,
    assert_one_line_error,
    commit_files,
    run_git,
    run_stg,
    write_files,
)


def test_hidden_ignored_and_nul_files_are_scanned():
    commit_files({".gitignore": "data/\n", ".hidden/a": FORGED, "nul.txt": "\0" + FORGED})
    write_files(
        {"data/a.txt.gz": gzip.compress(FORGED.encode()), "env/a": FORGED, "venv/a": FORGED}
    )
    paths = run_stg("scan", ".", "--json").paths
    assert paths == [".hidden/a", "data/a.txt.gz", "env/a", "nul.txt", "venv/a"]


def test_skips_are_counted():
    skipped = [".git/a", ".hg/a", "a/node_modules/b", "py/pyvenv.cfg", "a.PNG", "b.ttf.gz", "x.log"]
    write_files(dict.fromkeys(skipped, FORGED) | {"clean.txt": "hi"})
    os.mkfifo("pipe")
    os.symlink(".", "loop")
    assert run_stg("scan", ".", "--exclude", "*.log") == (
        0,
        b"",
        "stg: 0 findings in 1 file; skipped 1 binary .png file, 1 binary .ttf file, "
        "1 excluded file, 1 linked folder, 1 node_modules folder, 1 special file, "
        "2 version-control folders, 1 virtual environment\n"
        "  binary .png file: a.PNG\n  binary .ttf file: b.ttf.gz\n  excluded file: x.log\n"
        "  linked folder: loop\n  node_modules folder: a/node_modules\n  special file: pipe\n"
        "  version-control folder: .git, .hg\n  virtual environment: py\n",
    )


def test_a_skipped_directory_is_scanned_when_named():
    write_files({"node_modules/a.js": FORGED})
    assert run_stg("scan", "node_modules").code == 2


def test_a_named_binary_is_an_error_without_a_flag():
    write_files({"rows.png": FORGED})
    assert_one_line_error(run_stg("scan", "rows.png"), "--skip-binaries", "--input-format")
    assert run_stg("scan", "rows.png", "--skip-binaries").code == 0
    assert run_stg("scan", "rows.png", "--input-format", "text").code == 2


def test_links_to_files_are_read_and_broken_ones_are_errors():
    write_files({"blobs/1": FORGED, "snapshot/clean": ""})
    os.symlink("../blobs/1", "snapshot/z.txt")
    os.symlink("gone", "snapshot/a.txt")
    result = run_stg("scan", "snapshot", "--json")
    assert_one_line_error(result, "snapshot/a.txt", "broken link")
    assert result.paths == ["snapshot/z.txt"]


def test_an_unreadable_path_exits_1_after_the_other_files_are_scanned():
    write_files({"a.txt": "", "b/c.txt": "", "z.txt": FORGED})
    os.chmod("a.txt", 0)
    os.chmod("b", 0)
    # Root ignores file permissions unless it drops these capabilities.
    unprivileged_prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (
        os.geteuid() == 0
    )
    process = subprocess.run(
        [*unprivileged_prefix, *STG, "scan", "."], capture_output=True, text=True
    )
    os.chmod("b", 0o700)
    assert process.returncode == 1
    assert process.stdout.startswith("z.txt:1:4: ")
    assert process.stderr.count("Permission denied") == 2


def test_a_directory_without_input_exits_1_after_the_other_files_are_scanned():
    write_files({"pictures/a.png": "", "a.txt": FORGED})
    result = run_stg("scan", "pictures", "a.txt", "--json")
    assert_one_line_error(result, "pictures", "nothing to read")
    assert result.paths == ["a.txt"]
    assert_one_line_error(run_stg("scan", ".", "--include", "*.jsnl"), "nothing to read")


def test_a_file_is_reported_once_however_often_it_is_named():
    write_files({"a/b.txt": FORGED})
    assert run_stg("scan", ".", "a", "./a/b.txt", "--json").paths == ["a/b.txt"]


def test_a_scan_does_not_read_its_own_report():
    write_files({"a.txt": FORGED})
    with open("report.txt", "w") as report:
        process = subprocess.run(
            [*STG, "scan", "."], stdout=report, stderr=subprocess.PIPE, timeout=60
        )
    assert process.stderr.startswith(
        b"stg: 1 finding in 1 of 1 file (1 high); skipped 1 output file\n"
    )


FILES = ["a.md", "docs/a.md", "docs/deep/b.txt", "src/docs", "src/x[1].md"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("*.md", ["a.md", "docs/a.md", "src/x[1].md"]),
        ("/a.md", ["a.md"]),
        ("./a.md", ["a.md"]),
        ("docs", ["docs/a.md", "docs/deep/b.txt", "src/docs"]),
        ("docs/", ["docs/a.md", "docs/deep/b.txt"]),
        ("docs/*.md", ["docs/a.md"]),
        ("docs/*.txt", []),
        ("docs/*", ["docs/a.md", "docs/deep/b.txt"]),
        ("docs/**", ["docs/a.md", "docs/deep/b.txt"]),
        ("docs/**/*.md", ["docs/a.md"]),
        ("**/deep/?.txt", ["docs/deep/b.txt"]),
        ("[ab].*", ["a.md", "docs/a.md", "docs/deep/b.txt"]),
        ("[!a].*", ["docs/deep/b.txt"]),
        ("doc", []),
    ],
)
def test_patterns_match_as_in_gitignore(pattern, matched):
    write_files(dict.fromkeys(FILES, ""))
    globs = Globs([pattern])
    assert [source.path for source in discover_inputs(["."], include=globs).sources] == matched
    unmatched = [name for name in FILES if name not in matched]
    assert [source.path for source in discover_inputs(["."], exclude=[globs]).sources] == unmatched
    assert [
        source.path
        for source in discover_inputs(FILES, exclude=[Globs([pattern], os.getcwd())]).sources
    ] == unmatched


def test_command_line_patterns_are_also_relative_to_the_scanned_directory(tmp_path):
    write_files({"tests/data/raw/a.txt": FORGED, "tests/data/b.txt": FORGED, "elsewhere/c": ""})
    flags = ["--exclude", "raw/*", "--exclude", "tests", "--json"]
    result = run_stg("scan", tmp_path / "tests/data", *flags, cwd="elsewhere")
    assert result.paths == [str(tmp_path / "tests/data/b.txt")]


@pytest.mark.parametrize(
    "pattern",
    [
        *["/a**b.txt", "a**", "/a**", "**b.txt", "a/**b.txt", "a/**/b.txt", "a/***/b.txt", "a/**"],
        *["**", "*", "*/", "/*", "a/*/", "a/**/", "**/x", "/*/b.txt", "[^a]*", "[a-b]b.txt"],
        *["a[/]x", "[]a]*", "\\[c].txt", "a?x", "[c].txt"],
    ],
)
def test_patterns_exclude_what_git_ignores(pattern):
    files = ["[c].txt", "a/b.txt", "a/x/b.txt", "ab.txt", "axb.txt", "b/a/x/y", "c.txt"]
    write_files(dict.fromkeys(files, ""))
    run_git("init", "--quiet")
    not_ignored = run_git("ls-files", "--others", "--exclude", pattern).split()
    assert [
        source.path for source in discover_inputs(["."], exclude=[Globs([pattern])]).sources
    ] == sorted(not_ignored, key=lambda path: path.split("/"))

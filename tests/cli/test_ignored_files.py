"""Unreadable files that git ignores, and baselined files that are renamed."""

import os
import shutil
from pathlib import Path

import pytest

from support.cli import FORGED, commit_files, run_git, run_stg, write_files

DATABASE = b"SQLite format 3\0" + bytes(100)


@pytest.fixture
def checkout():
    commit_files({".gitignore": ".coverage\nbuild/\n*.jsonl\n", "src/a.py": ""})
    write_files({".coverage": DATABASE, "src/.coverage": DATABASE, "build/d/a.db": DATABASE})
    os.symlink("missing", "build/link")


def test_an_unreadable_ignored_file_is_skipped_and_listed(checkout):
    result = run_stg("scan", ".", "--json")
    skipped = [s["path"] for s in result.json["skipped"] if "git-ignored" in s["reason"]]
    assert result.code == 0
    assert skipped == [".coverage", "build/d/a.db", "build/link", "src/.coverage"]
    assert run_stg("scan", os.path.abspath("src"), cwd="/").code == 0


@pytest.mark.parametrize("path", [".coverage", "build", "build/d"])
def test_a_named_ignored_path_is_still_an_error(checkout, path):
    assert run_stg("scan", path).code == 1


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"build/a.txt": FORGED}, 2),
        ({"a.jsonl": "{}\n{"}, 1),
        ({"build/a.txt": "<｜User｜>".encode("gbk")}, 1),
        ({"untracked.db": DATABASE}, 1),
    ],
)
def test_other_findings_and_errors_remain(checkout, files, code):
    write_files(files)
    assert run_stg("scan", ".").code == code


def test_a_tracked_file_is_not_ignored(checkout):
    run_git("add", "--force", ".coverage")
    assert run_stg("scan", ".").code == 1


def test_the_repositorys_configuration_runs_no_program(checkout):
    for key in "core.fsmonitor", "core.pager", "filter.x.clean":
        run_git("config", key, "touch executed; false")
    write_files({".gitattributes": "* filter=x\n", "src/a.py": "changed"})
    assert run_stg("scan", ".").code == 0
    assert not Path("executed").exists()


def test_a_renamed_file_is_accepted_once_and_a_copy_is_new():
    write_files({"a.txt": FORGED * 2, "other.txt": "<s>"})
    assert run_stg("scan", ".", "--write-baseline", "baseline.json").code == 0

    def find_new_paths():
        return run_stg("scan", ".", "--baseline", "baseline.json", "--json").paths

    shutil.copy("a.txt", "b.txt")
    assert find_new_paths() == ["b.txt"] * 2
    os.remove("a.txt")
    assert find_new_paths() == []
    shutil.copy("b.txt", "c.txt")
    assert find_new_paths() == ["c.txt"] * 2
    write_files({"b.txt": "", "c.txt": FORGED.replace("system", "user"), "other.txt": FORGED})
    assert find_new_paths() == ["c.txt", "other.txt"]

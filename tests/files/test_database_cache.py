"""The disk cache returns a database only if it is intact, private and outside the scanned tree."""

import os
import shutil

import pytest

from special_token_guard import Guard
from special_token_guard.files import database_cache

pytest.importorskip("hyperscan")


def load_search(scanned_paths=(), token="☃x", **options):
    matcher = Guard(
        families=["chatml"], allow=["<|im_start|>", "<|im_end|>"], tokens=[token]
    ).matcher
    return database_cache.load_byte_search(matcher, scanned_paths, **options)


def is_cached(scanned_paths=(), **options):
    return load_search(scanned_paths, compile_on_miss=False, **options) is not None


def assert_search_works(scanned_paths=()):
    assert load_search(scanned_paths).find_candidates("a ☃x".encode()) == [2]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path / "home/.cache/special-token-guard/databases"


@pytest.fixture
def entry(cache_directory):
    assert not is_cached() and not cache_directory.exists()
    assert_search_works()
    assert is_cached()
    (path,) = cache_directory.iterdir()
    return path


def test_an_entry_is_private_and_finds_tokens(entry):
    assert (entry.stat().st_mode & 0o777, entry.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert load_search(compile_on_miss=False).find_candidates("a ☃x".encode()) == [2]
    assert not is_cached(token="☃y")


def replace_with_copy(path):
    os.replace(shutil.copy2(path, path.with_name("copy")), path)


def replace_with_link(path):
    path.symlink_to(path.rename(path.with_name("target")))


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"\0", b"\1", 50)),
        lambda path: path.chmod(0o620),
        replace_with_copy,
        replace_with_link,
        replace_with_pipe,
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(entry, damage):
    damage(entry)
    assert not is_cached()
    assert_search_works()
    assert is_cached()


def test_an_entry_for_other_tokens_is_a_miss(entry):
    load_search(token="☃y")
    (other,) = set(entry.parent.iterdir()) - {entry}
    other.replace(entry)
    assert not is_cached()


def test_a_change_to_the_generating_code_is_a_miss(entry, tmp_path, monkeypatch):
    source = os.path.dirname(database_cache.matching.__file__)
    copy = shutil.copytree(source, tmp_path / "matching")
    monkeypatch.setattr(database_cache.matching, "__file__", str(copy / "__init__.py"))
    assert is_cached()
    (copy / "patterns.py").write_text("")
    assert not is_cached()


def test_a_directory_that_others_can_write_is_not_used(entry):
    entry.parent.chmod(0o770)
    assert not is_cached()
    assert_search_works()


def test_another_users_cache_is_not_used(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert not is_cached()


def test_a_cache_in_a_scanned_path_is_not_read(entry, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("home")
    (tmp_path / "home/data").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    assert not any(is_cached(["-", path]) for path in (".", "..", "../link", ".cache", "/"))
    assert is_cached(["data", "-", "missing"])


@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME"])
@pytest.mark.parametrize("name", ["home", "link"])
def test_a_cache_in_a_git_work_tree_is_not_read(entry, tmp_path, monkeypatch, variable, name):
    (tmp_path / "link").symlink_to("home")
    monkeypatch.setenv(variable, str(tmp_path / name / ("" if variable == "HOME" else ".cache")))
    assert is_cached()
    (tmp_path / "home/.git").touch()
    assert not is_cached()


def test_nothing_is_written_to_a_scanned_path(cache_directory, tmp_path):
    assert_search_works([str(tmp_path)])
    assert list((tmp_path / "home").iterdir()) == []


def test_an_unwritable_cache_costs_only_time(cache_directory, tmp_path):
    (tmp_path / "home/.cache").touch()
    assert_search_works()


def test_a_failed_write_leaves_no_temporary_file(entry):
    entry.unlink()
    entry.mkdir()
    assert_search_works()
    assert list(entry.parent.iterdir()) == [entry]


def test_the_oldest_entries_are_evicted(entry):
    for index in range(30):
        (path := entry.with_name(f"{index}.tmp")).touch()
        os.utime(path, (index, index))
    load_search(token="☃y")
    assert len(list(entry.parent.iterdir())) == 16
    assert is_cached() and is_cached(token="☃y")

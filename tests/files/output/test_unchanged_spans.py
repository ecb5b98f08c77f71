"""A rewrite of a large file copies the ranges that have no token."""

import pytest

from support.files import END, ESCAPED, list_file_names, rewrite_paths, write_file

LINE = '{"text": "' + "é word " * 500 + '"}\n'
HALF = LINE * 1100  # two of them are split into ranges


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("is_in_place", [True, False])
def test_the_ranges_around_a_token_are_copied(tmp_path, name, is_in_place):
    text = f'\ufeff{HALF}{{"text": "a {END} b"}}\n{HALF}{{}}'
    path = write_file(tmp_path / name, text)
    output = path if is_in_place else tmp_path / f"new-{name}"
    options = {} if is_in_place else {"output": output}
    assert rewrite_paths(path, jobs=1, **options).replaced == 1
    assert output.read_bytes() == text.replace(END, ESCAPED).encode()


def test_a_clean_file_is_not_replaced(tmp_path):
    path = write_file(tmp_path / "a.txt", HALF * 2)
    inode = path.stat().st_ino
    assert rewrite_paths(path, jobs=1).changed == 0
    assert (path.stat().st_ino, list_file_names(tmp_path)) == (inode, ["a.txt"])

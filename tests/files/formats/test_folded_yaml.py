"""YAML in which `yaml.dump` has split a token with an escaped line break."""

import gzip
import zipfile

import pytest
import yaml

from support.files import END, ESCAPED, find_occurrences, repair_file, rewrite_paths, write_file

WIDE = "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_a_token_is_found_once_wherever_it_is_folded(tmp_path, line_break):
    rows = [{"text": f"{'x' * length}{WIDE} y"} for length in range(30, 90)]
    path = write_file(tmp_path / "a.yaml", yaml.dump(rows, line_break=line_break))
    assert [item.finding.spelling for item in find_occurrences(path)] == [WIDE] * len(rows)


def test_a_repair_refuses_only_a_token_that_is_folded(tmp_path):
    path = write_file(tmp_path / "a.yaml", yaml.dump({"text": "x" * 70 + WIDE}))
    assert "allow_unicode=True" in str(rewrite_paths(path).errors[0])
    write_file(path, yaml.dump({"wide": "语" * 40, "text": f"a {END} b"}))
    assert yaml.safe_load(repair_file(path)) == {"wide": "语" * 40, "text": f"a {ESCAPED} b"}
    write_file(path, yaml.dump({"wide": "语" * 40, "text": f"{END} b"}))
    assert "would not parse" in str(rewrite_paths(path).errors[0])


@pytest.mark.parametrize("name", ["a.yaml", "a.yaml.gz", "a.zip"])
def test_a_first_fold_far_into_the_file_is_found(tmp_path, name):
    data = ("# comment\n" * 60_000 + yaml.dump({"text": "x" * 70 + WIDE})).encode()
    path = write_file(tmp_path / name, gzip.compress(data) if name.endswith(".gz") else data)
    if name == "a.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.yaml", data)
    assert [item.finding.spelling for item in find_occurrences(path)] == [WIDE]

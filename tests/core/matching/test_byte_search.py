"""The byte search returns the start of each match, and little else."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from special_token_guard import Guard
from special_token_guard.core.tokens.types import Model
from support.oracle import DEFAULT, GUARDS, build_text_from_bytes
from support.sizes import select_size

ALLOWS_ESCAPE = Guard(families=["llama2"], allow=[r"\u003cs>"])


@pytest.mark.parametrize("guard", [*GUARDS, ALLOWS_ESCAPE])
def test_each_match_has_an_offset(guard):
    rng = random.Random(1)
    search = guard.matcher.get_byte_search()
    for _ in range(select_size(local=100, full=5000)):
        text = build_text_from_bytes(rng.randbytes(rng.randrange(12))) + r" \\u003cs>"
        data = text.encode(errors="surrogateescape")
        text = data.decode(errors="surrogateescape")
        offsets = search.find_candidates(data)
        for match in guard.matcher.search(text, "re")[0]:
            start = len(text[: match.start].encode(errors="surrogateescape"))
            end = re.compile(rb"\\+|.", re.S).match(data, start).end()
            assert any(start <= offset < end for offset in offsets), (data, match)


@pytest.mark.parametrize("encode", [str, json.dumps])
def test_ordinary_text_has_no_offset(encode):
    text = '<p>中文</p>\n| a |😀\nx <|> y ["GP"]\n＜表＞［1］ std::vector<string> ### Install\n'
    assert DEFAULT.matcher.get_byte_search().find_candidates(encode(text).encode()) == []


@pytest.mark.parametrize("convert", [bytes, bytearray, memoryview])
def test_offsets_are_the_first_bytes_of_tokens(convert):
    data = convert("é <|im_end|> ＜s＞\n".encode())
    assert DEFAULT.matcher.get_byte_search().find_candidates(data) == [3, 14]


def test_the_search_gives_up_above_max_count():
    search = DEFAULT.matcher.get_byte_search()
    assert search.find_candidates(b"<s> " * 3, max_count=3) == [0, 4, 8]
    assert search.find_candidates(b"<s> " * 4, max_count=3) is None


def test_threads_search_at_once():
    blocks = [(b"<b>x</b>" * (2000 + index) + b"<s>") * 20 for index in range(16)]
    search = DEFAULT.matcher.get_byte_search()
    expected = [[match.start() for match in re.finditer(b"<s>", block)] for block in blocks]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(search.find_candidates, blocks)) == expected


def test_the_key_covers_the_tokens_and_each_option():
    tokens = Guard(families=["chatml"]).tokens
    guards = [
        Guard(families=["chatml"], **options)
        for options in ({}, {"heuristic": True}, {"allow": ["<x>"]}, {"tokens": ["<x>"]})
    ] + [
        Guard(_model=Model(tokens, {}, **options))
        for options in (
            {"folds_case": True},
            {"strips_accents": True},
            {"stripped_directives": ("/x",)},
        )
    ]
    keys = [guard.matcher.get_byte_search().get_database_key() for guard in guards]
    assert len(set(keys)) == len(keys)
    assert Guard(families=["chatml"]).matcher.get_byte_search().get_database_key() == keys[0]


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_truncated_database_is_refused(length):
    data = DEFAULT.matcher.get_byte_search().dump_database()
    search = Guard().matcher.get_byte_search()
    with pytest.raises(ValueError, match="not a usable Hyperscan database"):
        search.load_database(data[:length])
    assert not search.has_database

"""A response is rewritten on the event loop only if that cannot take long."""

import asyncio
import json

import pytest

from special_token_guard import escape
from support.servers import make_chat, send_request

TOKEN = "<|im_end|>"


@pytest.mark.parametrize(
    ("text", "expected_thread_count"),
    [("word " * 1600 + TOKEN, 0), ("word " * 4000 + TOKEN, 1), (TOKEN * 500, 1)],
    ids=["8 kB of prose", "20 kB of prose", "8 kB of escapes"],
)
@pytest.mark.parametrize("chunk_size", [1000, 100_000])
def test_only_a_costly_response_gets_a_thread(text, expected_thread_count, chunk_size, monkeypatch):
    last_chunk_flags = []

    async def record_call(function, chunk, is_last):
        last_chunk_flags.append(is_last)
        return function(chunk, is_last)

    monkeypatch.setattr(asyncio, "to_thread", record_call)
    body = json.dumps({"choices": [{"message": {"content": escape(text).text}}]}).encode()
    chunks = [body[start : start + chunk_size] for start in range(0, len(body), chunk_size)]
    exchange = send_request(make_chat(TOKEN), response=("application/json", chunks))
    assert json.loads(exchange.body)["choices"][0]["message"]["content"] == text
    assert last_chunk_flags.count(True) == expected_thread_count

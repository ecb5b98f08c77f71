"""Fuzz the readers of files and servers: only `ModelError` may escape, and a model must compile.

pip install atheris && python fuzz/models.py -max_total_time=300
"""

import copy
import itertools
import json
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["special_token_guard.models"]):
    from special_token_guard import Guard
    from special_token_guard.core.errors import ModelError
    from special_token_guard.models import read_model
    from special_token_guard.models.remote.catalog import Server
    from special_token_guard.models.remote.client import Connection, Response

TEMPLATE = (
    "{# c #}{% set t = '<｜a{}｜>'.format('x') %}{% for m in messages %}{% if m.role == 'user' -%}"
    "{{ '[INST] ' + m['content'] | trim ~ t }}{% else %}<|{{ m.role.upper() }}|>\n### Bot:\n"
    "{{ m.content.replace('/quiet', '') }}{% endif %}{% endfor %}{% raw %}{{{% endraw %}\\u00e9"
)
GO_TEMPLATE = (
    '{{- /* c */ -}}{{ $s := printf "<|%s|>" .Role }}{{ if .System }}[sys]{{ .System }}{{ end }}'
    '{{ range $i, $m := .Messages }}{{ if eq .Role `user` }}<t role="user">{{ else }}== Bot ==\n'
    "{{ end }}{{ $m.Content }}{{ $s }}{{- end }}"
)


def pack_string(value):
    return struct.pack("<Q", len(value)) + value


def iter_seeds():
    added = [{"content": "<|a|>", "special": True}, {"content": "▁<b_1>"}]
    steps = [{"type": "BertNormalizer", "lowercase": True}, {"type": "Replace", "content": "▁"}]
    for document in (
        {"added_tokens": added, "normalizer": {"type": "Sequence", "normalizers": steps}},
        {"chat_template": TEMPLATE, "eos_token": added[0], "extra_special_tokens": ["<x>"]},
        {"config": {"default_num_special_tokens": 40}, "vocab": [], "special_tokens": None},
    ):
        yield json.dumps(document, ensure_ascii=False).encode()
    yield b"T" + TEMPLATE.encode()
    yield GO_TEMPLATE.encode()
    for routes in SERVERS:
        yield b"S" + format_script(routes)
    yield b"M\0\1\2"
    yield b"\n\x07\n\x03<s>\x18\x03\n\x08\n\x01a\x15\0\0\0\0\x1a\x09\n\x07nfkc_cf"
    yield b"".join(
        (
            b"GGUF" + struct.pack("<IQQ", 3, 0, 4),
            pack_string(b"tokenizer.ggml.tokens")
            + struct.pack("<IIQ", 9, 8, 1)
            + pack_string(b"<|a|>"),
            pack_string(b"tokenizer.ggml.token_type") + struct.pack("<IIQi", 9, 5, 1, 3),
            pack_string(b"tokenizer.ggml.eos_token_id") + struct.pack("<II", 4, 0),
            pack_string(b"tokenizer.chat_template")
            + struct.pack("<I", 8)
            + pack_string(b"{{ eos_token }}"),
        )
    )


def iter_server_routes():
    card = {"id": "m", "owned_by": "llamacpp", "aliases": ["n"], "meta": {"n_vocab": 3}}
    props = {"chat_template": TEMPLATE, "eos_token": "<e>", "media_marker": "<__media_x__>"}
    pieces, prompt = "a\n<|a|>\n.b\n", "<u>stgtext</u><stgvalue0>"
    tokenizer = {"/tokenize": {"tokens": [1]}, "/apply-template": {"prompt": prompt}}
    llama = tokenizer | {"/detokenize": {"content": pieces}, "/props?": props}
    yield {"/v1/models": {"data": [card]}, "/props": props} | llama
    routed = card | {"status": {"value": "loaded"}}
    yield {"/v1/models": {"data": [routed]}, "/props": {"role": "router"}} | llama
    for owner, key in ("vllm", "prompt"), ("sglang", "text"):
        listing = {"data": [{"id": "m", "owned_by": owner, "max_model_len": 8, "root": "r"}]}
        yield {"/v1/models": listing, "/detokenize": {key: pieces + prompt}} | tokenizer
    vocabulary = {"tokens": ["a", "<|a|>"], "token_type": [1, 3], "eos_token_id": 1, "model": "t5"}
    info = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    yield {
        "/api/tags": {"models": [{"name": "m:latest", "digest": "0"}]},
        "/api/show": {"template": GO_TEMPLATE, "model_info": info, "capabilities": ["vision"]},
    }


def format_script(routes):
    return "\n".join(
        f"{route} {json.dumps(response)}" for route, response in routes.items()
    ).encode()


def build_mistyped_script(choices):
    """Return a server script in which `choices` replaces values with ones of unexpected types.

    Byte-level mutation would seldom do that and keep the JSON valid.
    """
    routes = copy.deepcopy(SERVERS[sum(choices[:1]) % len(SERVERS)])
    for location_index, value_index in zip(choices[1::2], choices[2::2], strict=False):
        locations, pending = [], [routes]
        while pending:
            if isinstance(parent := pending.pop(), dict | list):
                keys = parent if isinstance(parent, dict) else range(len(parent))
                locations += [(parent, key) for key in keys]
                pending += [parent[key] for key in keys]
        parent, key = locations[location_index % len(locations)]
        parent[key] = copy.deepcopy(UNEXPECTED_VALUES[value_index % len(UNEXPECTED_VALUES)])
    return format_script(routes)


SERVERS = list(iter_server_routes())
UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    0.5,
    "",
    " ",
    "\ud800<|",
    "<{N}>",
    [],
    [[]],
    [0],
    {},
    {"": 0},
]


class ScriptedServer(Server, Connection):
    """Each line of `script` is a route and its response, so a mutation corrupts only one."""

    def __init__(self, script):
        self.url = "scripted"
        self.responses = dict(line.partition(b" ")[::2] for line in script.split(b"\n"))
        self.request_counter = itertools.count()

    def connect(self):
        return self

    def send_request(self, path, body=None):
        assert path.isascii() and " " not in path and next(self.request_counter) < 2000
        route, query, _ = path.encode().partition(b"?")
        response = self.responses.get(route + query) or self.responses.get(route)
        beyond_vocabulary = (body or {}).get("tokens", [0])[:1] > [100]
        return Response(404, b"") if not response or beyond_vocabulary else Response(200, response)


def read_scripted_server(script):
    server = ScriptedServer(script)
    return server.read_model(server.fetch_catalog().find_model(None), wake=True)


def check_input(path, data):
    if data.startswith(b"T"):  # a raw template, which need not be valid JSON
        data = json.dumps({"chat_template": data[1:].decode(errors="replace")}).encode()
    elif data.startswith(b"M"):
        data = b"S" + build_mistyped_script(data[1:12])
    path.write_bytes(data)
    try:
        model = read_scripted_server(data[1:]) if data.startswith(b"S") else read_model(path)
    except ModelError:
        return
    assert set(model.reasons) == {token.text for token in model.tokens}
    if zlib.crc32(data) % 100:  # compiling takes a hundred times as long as reading
        return
    guard = Guard(_model=model)
    for token in model.tokens:
        spelling = token.text.replace("{N}", "7") if token.numbered else token.text
        assert not guard.scan(spelling).clean, token


def main():
    for seed in iter_seeds():  # the server seeds must be valid, or only error paths are fuzzed
        assert not seed.startswith(b"S") or "<|a|>" in read_scripted_server(seed[1:]).reasons
    with tempfile.TemporaryDirectory() as directory:
        corpus, path = Path(directory, "corpus"), Path(directory, "model")
        corpus.mkdir()
        for index, seed in enumerate(iter_seeds()):
            (corpus / str(index)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", str(corpus)], lambda data: check_input(path, data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()

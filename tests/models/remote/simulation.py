"""In-process servers whose responses follow each server's source, and faults to inject."""

import json
import re
import string

import pytest

from special_token_guard.models.remote.catalog import Server
from special_token_guard.models.remote.client import Response
from special_token_guard.models.served import ServerDownError

SPECIAL_TOKENS = ["<|go|>", "<|stop|>"]
LLAMA_ERROR = {"error": {"code": 500, "message": "unknown error", "type": "server_error"}}
FAULTS = {
    "plain 500": Response(500, b"Internal Server Error"),
    "JSON 500": Response(500, json.dumps(LLAMA_ERROR).encode()),
    "truncated": Response(200, b'{"data": [{"id'),
    "HTML": Response(200, b"<html>maintenance</html>"),
    "reset": None,
}


class Backend:
    """A character tokenizer, and a template that puts `<PREFIX-ROLE>` before each message."""

    def __init__(self, prefix="a", forbidden_role="developer"):
        self.prefix, self.forbidden_role = prefix, forbidden_role
        self.pieces = [*string.ascii_letters, *"\n <>|/-{}[]_0", *SPECIAL_TOKENS]

    def encode(self, text, parses_special=True):
        pattern = r"<\|(?:go|stop)\|>|." if parses_special else "."
        return [self.pieces.index(p) for p in re.findall(pattern, text, re.S) if p in self.pieces]

    def decode(self, ids, keeps_special=True):
        pieces = (self.pieces[index] for index in ids if index < len(self.pieces))
        return "".join(p for p in pieces if keeps_special or p not in SPECIAL_TOKENS)

    def render(self, messages):
        if any(message["role"] == self.forbidden_role for message in messages):
            return None
        return "".join(f"<{self.prefix}-{m['role']}>{m['content']}<|stop|>" for m in messages)


def make_vllm_routes(backends, cards=None):
    """Return vLLM's routes, or with several `backends` (by name) the production stack's."""

    def tokenize(body):
        if not (backend := backends.get(body["model"])):
            return 404, {"error": f"Model '{body['model']}' not found."}
        text = backend.render(body["messages"]) if "messages" in body else body["prompt"]
        if text is None:
            return 400, {"error": {"message": "unknown role", "type": "BadRequestError"}}
        return {"tokens": backend.encode(text)}

    cards = cards or [{"id": name, "root": "/models", "max_model_len": 8} for name in backends]
    return {
        "/v1/models": {"data": [{"owned_by": "vllm", "parent": None} | card for card in cards]},
        "/tokenize": tokenize,
        "/detokenize": lambda body: {"prompt": backends[body["model"]].decode(body["tokens"])},
        "/metrics": b"#\nprocess_start_time_seconds 1\n",
    }


def make_sglang_routes(backend):
    """Return SGLang's routes, with a tokenizer that raises for an id past its vocabulary."""

    def detokenize(body):
        if max(body["tokens"]) >= len(backend.pieces):
            return 500, {"object": "error", "message": "piece id is out of range.", "code": 500}
        return {"text": backend.decode(body["tokens"], not body["skip_special_tokens"])}

    cards = [{"id": "m", "owned_by": "sglang", "max_model_len": 8}]
    return make_vllm_routes({"m": backend}, cards) | {"/detokenize": detokenize}


def make_llama_routes(backend):
    def apply_template(body):
        if prompt := backend.render(body["messages"]):
            return {"prompt": prompt}
        return 500, {"error": LLAMA_ERROR["error"] | {"message": "Jinja Exception: no such role"}}

    card = {"id": "m", "owned_by": "llamacpp", "meta": {"n_vocab": len(backend.pieces)}}
    return {
        "/v1/models": {"data": [card]},
        "/props": {"chat_template": "builtin", "media_marker": "<__media_a__>"},
        "/apply-template": apply_template,
        "/tokenize": lambda b: {"tokens": backend.encode(b["content"], "parse_special" not in b)},
        "/detokenize": lambda body: {"content": backend.decode(body["tokens"])},
    }


def make_ollama_routes(name="m:latest"):
    vocabulary = {"tokens": ["a", *SPECIAL_TOKENS], "token_type": [1, 3, 3], "model": "gpt2"}
    details = {
        "template": "{{ range .Messages }}<a-{{ .Role }}>{{ .Content }}<|stop|>{{ end }}",
        "model_info": {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
        "modified_at": "2026-01-01T00:00:00Z",
    }
    tag = {"name": name, "digest": "500a1f067a9f".ljust(64, "0")}
    return {
        "/v1/models": {"data": [{"id": name, "owned_by": "library"}]},
        "/api/tags": {"models": [tag | {"modified_at": details["modified_at"]}]},
        "/api/show": details,
    }


def make_koboldcpp_routes(backend):
    def tokenize(body):
        assert "tools" not in body, "KoboldCpp would run inference to select a tool"
        text = body.get("prompt") or backend.render(body.get("messages", [])) or ""
        text = re.sub(r"\{\{\[\w+_END\]\}\}", "", text)
        text = re.sub(r"\{\{\[(\w+)\]\}\}", lambda m: f"<adapter-{m[1].lower()}>", text)
        return {"ids": backend.encode(text), "prompt": text}

    tag = {"name": "koboldcpp/m", "digest": "b" * 64, "details": {"family": "koboldcpp"}}
    return {
        "/v1/models": {"data": [{"id": "koboldcpp/m", "owned_by": "koboldcpp"}]},
        "/props": {"chat_template": None, "id_task": -1, "model_path": "koboldcpp/m"},
        "/api/tags": {"models": [tag]},
        "/api/show": {"modelfile": "KoboldCpp", "details": {}, "model_info": {}},
        "/api/extra/tokenize": tokenize,
        "/api/extra/detokenize": lambda b: {"result": backend.decode(b["ids"], b["special"])},
    }


class Simulation:
    """A `Transport`. Each of `routes` is a body, `(status, body)`, or a function that returns one.

    The key "*" is the catch-all route. `requests` records each route with its JSON body.
    """

    def __init__(self, routes):
        self.routes, self.requests = routes, []
        self.server = Server("http://simulation.invalid", transport=self)

    def __call__(self, method, path, headers, body, timeout):
        route, document = path.partition("?")[0], json.loads(body or "null")
        self.requests.append((route, document))
        self.headers = headers
        response = self.routes.get(route, self.routes.get("*", (404, {})))
        response = response(document) if callable(response) else response
        status, content = response if isinstance(response, tuple) else (200, response)
        return Response(
            status, content if isinstance(content, bytes) else json.dumps(content).encode()
        )


def discover_model(server, name=None):
    """Return the server's kind, and the fingerprint and tokens of the model `name`."""
    catalog = server.fetch_catalog()
    served = server.resolve_model(catalog, name)
    return catalog.kind, served.fingerprint, server.read_model(served)


def check_faults(transport, faults, name=None, fault_count=1):
    """Fail `fault_count` requests from each index in turn, with each of `faults`.

    Assert that discovery raises `ServerDownError`, unless the fault replaced an equivalent
    response. Return the result without a fault.
    """
    responses, request_count = {}, 0

    def discover_with_fault(failing_indexes, fault):
        nonlocal request_count
        request_count = 0

        def send_request(method, path, headers, body, timeout):
            nonlocal request_count
            request_count += 1
            if request_count - 1 in failing_indexes:
                if fault is None:
                    raise ServerDownError("connection reset")
                return fault
            if (path, body) not in responses:
                responses[path, body] = transport(method, path, headers, body, timeout)
            return responses[path, body]

        return discover_model(Server("http://simulation.invalid", transport=send_request), name)

    expected = discover_with_fault((), None)
    for index in range(request_count):
        for label in faults:
            try:
                kind, _, model = discover_with_fault(
                    range(index, index + fault_count), FAULTS[label]
                )
            except ServerDownError:
                continue
            if (kind, model) != expected[::2]:
                pytest.fail(f"{label} at request {index} changed the result")
    return expected

"""Find the prompts that bypass the chat template: raw text, token ids and embeddings.

Keys are compared case-insensitively, as Go servers such as Ollama compare them.
"""

import re
from collections.abc import Mapping
from typing import Any

from ...core.json_tree import Path
from ..routes import RAW_TEXT_FIELDS, Route
from .fields import find_members

_ENCODED_KEYS = {
    "embed_overrides", "input_embeds", "input_ids", "item_embed_overrides", "prompt_embeds",
    "prompt_token_ids", "query_embed_overrides", "token_ids",
}  # fmt: skip
# These also accept text, so only a list that contains a number counts as token ids.
_TEXT_OR_ID_KEYS = {"context", "input_prefix", "input_suffix", "prompt", "prompt_string"}
# These accept text or ids in a scoring request. Each alone is a common field name.
_SCORING_KEYS = {"query", "items"}
ENCODED_PROMPT_KEYS = frozenset({*_ENCODED_KEYS, *_TEXT_OR_ID_KEYS, *_SCORING_KEYS, "type"})

# The inputs of vLLM's and SGLang's pooling routes that accept token ids.
_POOLING_ID_KEYS = {
    "data", "data_1", "data_2", "documents", "input", "items", "queries", "query", "text_1",
    "text_2",
}  # fmt: skip
# pydantic converts such a string to an integer where its field takes no string.
_INTEGER_STRING = re.compile(r"\s*[+-]?[0-9][0-9_]*(?:\.0*)?\s*")


def find_raw_texts(request: Any, route: Route, server_type: str) -> dict[Path, Any]:
    """Return, by path, the members of `request` that are tokenized without a chat template."""
    return find_members(request, _get_raw_fields(request, route, server_type), ignore_case=True)


def has_chat_template(request: Any, route: Route, server_type: str) -> bool:
    """Whether `request` may be a conversation, and not a raw prompt or an input to encode."""
    if not isinstance(request, dict) or "messages" in map(str.casefold, request):
        return True
    if route.label == "ollama_generate":
        return not find_raw_texts(request, route, server_type)
    return route.kind not in ("raw", "pooling", "tokenizer")


def _get_raw_fields(request: Any, route: Route, server_type: str) -> tuple[str, ...]:
    if not isinstance(request, dict):
        return ()
    is_ollama_route = route.label == "ollama_generate"
    has_raw_flag = any(value is True and key.casefold() == "raw" for key, value in request.items())
    if server_type == "ollama":  # It puts a template around the prompt of /v1/completions too.
        return RAW_TEXT_FIELDS if is_ollama_route and has_raw_flag else ()
    # SGLang has Ollama's route, but applies no template there.
    if has_raw_flag or (server_type == "sglang" and is_ollama_route):
        return RAW_TEXT_FIELDS
    return route.raw_fields


def find_pooling_ids(request: Any, route: Route, server_type: str) -> list[str]:
    """Return a JSON pointer to each input of a pooling request that is token ids.

    These inputs have common field names, so other applications' routes are not searched.
    """
    is_pooling = route.kind == "pooling" or server_type in ("vllm", "sglang")
    if route.accepts_token_ids or not (is_pooling and isinstance(request, dict)):
        return []
    # vLLM passes `data` to an I/O processor plugin, whose request can have the same fields.
    return [
        f"{prefix}/{key}"
        for prefix, container in (("", request), ("/data", request.get("data")))
        if isinstance(container, dict)
        for key, value in container.items()
        if key.casefold() in _POOLING_ID_KEYS and _has_token_ids(value)
    ]


def is_encoded_prompt(container: Mapping[Any, Any], key: str) -> bool:
    """Whether `container[key]` is token ids or embeddings, which cannot be checked as text."""
    name, value = key.casefold(), container[key]
    if name == "type":
        return isinstance(value, str) and value == "prompt_embeds"
    if name == "prompt_embeds" and "data" in container:  # vLLM looks for the key alone
        return True
    if name in _ENCODED_KEYS:
        return bool(value)
    if name in _SCORING_KEYS:
        # `query` takes no list of strings, so its list is read as a nested one.
        prompt = [value] if name == "query" and isinstance(value, list) else value
        return container.keys() >= _SCORING_KEYS and _has_token_ids(prompt)
    return name in _TEXT_OR_ID_KEYS and _has_token_ids(value)


def _has_token_ids(prompt: Any) -> bool:
    """Whether `prompt` is a list with a number at any depth, or with a list of integer strings."""
    pending = [prompt] if isinstance(prompt, list) else []
    while pending:
        for item in pending.pop():
            if isinstance(item, list):
                if item and all(isinstance(s, str) and _INTEGER_STRING.fullmatch(s) for s in item):
                    return True
                pending.append(item)
            elif isinstance(item, int | float):
                return True
    return False

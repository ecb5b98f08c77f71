"""Classify Ollama's model names, whose syntax is `[[HOST/]NAMESPACE/]MODEL[:TAG][:SOURCE]`.

| Name | Meaning |
|---|---|
| `Qwen3`, `registry.ollama.ai/library/qwen3:latest` | The listed `qwen3:latest`, in every release |
| `qwen3:cloud`, `qwen3:8b-cloud` | A model of Ollama's hosted service |
| `qwen3:local`, `500a1f067a9f` | A source or a manifest digest, or in an older release a name |
"""

import re

_DEFAULT_PREFIX = ("registry.ollama.ai", "library")
_DIGEST = re.compile(r"(?:^|[/:])\s*(?:sha256-)?[0-9a-f]{12,64}\s*(?::latest)?\s*$", re.I)


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with the default host, namespace and tag filled in."""
    parts = name.strip().lower().split("/")
    if ":" not in parts[-1]:
        parts[-1] += ":latest"
    return "/".join([*_DEFAULT_PREFIX[: max(3 - len(parts), 0)], *parts])


def get_namespace(name: str) -> str:
    return normalize_name(name).split("/")[-2]


def is_cloud_name(name: str) -> bool:
    """Return whether Ollama forwards each request for `name`, even `/api/show`, to its cloud."""
    suffix = _get_suffix(name)
    return suffix == "cloud" or (suffix.endswith("-cloud") and "/" not in suffix)


def is_ambiguous_name(name: str) -> bool:
    """Return whether the server may run another model for `name` than one listed under it."""
    return _get_suffix(name) == "local" or bool(_DIGEST.search(name))


def _get_suffix(name: str) -> str:
    _, colon, suffix = name.rpartition(":")
    return suffix.strip().lower() if colon else ""

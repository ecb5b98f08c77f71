"""Read from a request what is needed to restore its response, in any supported API."""

from collections.abc import Callable, Iterable
from typing import Any

from ...chat import Member, rules
from ...core.json_tree import get_member, get_object, get_type, list_objects
from ..routes import Route

_MAX_PREFILL_CHARACTERS = 100_000
_HISTORY_ID_KEYS = (
    "previous_response_id", "conversation", "previous_interaction_id", "cachedContent",
    "cached_content",
)  # fmt: skip


def _is_json_format(setting: Any) -> bool:
    return get_type(get_object(setting)).startswith("json")


def _has_json_format(setting: Any) -> bool:
    return _is_json_format(get_member(setting, "format"))


def _has_json_media_type(setting: Any) -> bool:
    config = get_object(setting)
    return config.get("responseMimeType", config.get("response_mime_type")) == "application/json"


# By a request's key: whether its value constrains the model's text to JSON.
_JSON_SETTINGS: dict[str, Callable[[Any], object]] = {
    "response_format": _is_json_format,  # OpenAI chat
    "text": _has_json_format,  # OpenAI Responses
    "output_config": _has_json_format,  # Anthropic
    "output_format": _is_json_format,
    "format": bool,  # Ollama
    "json_schema": bool,  # llama-server
    "guided_json": bool,  # vLLM
    "structured_outputs": lambda value: any(map(get_object(value).get, ("json", "json_object"))),
    "sampling_params": lambda value: get_member(value, "json_schema"),  # SGLang
    "generationConfig": _has_json_media_type,  # Gemini
    "generation_config": _has_json_media_type,
}


def refers_to_stored_history(request: Any, route: Route) -> bool:
    """Whether the response may repeat text that the server stored from an earlier request."""
    if not isinstance(request, dict):
        return route.stores_history
    for key in _HISTORY_ID_KEYS:
        if request.get(key) and not isinstance(request[key], list):
            return True
    if not route.stores_history:
        return False
    # An item that has only an id is a reference. A request with no model reads or extends history.
    items = list_objects(request.get("input"))
    has_reference = any(item.keys() <= {"id", "type"} for item in items)
    return has_reference or "model" not in request or "input" not in request


def may_be_stored(request: Any, route: Route) -> bool:
    """Whether a later request may refer to this one."""
    store = request.get("store") if isinstance(request, dict) else False
    return store is True or (route.stores_history and store is not False)


def expects_json(request: Any) -> bool:
    """Whether `request` constrains the model's text to JSON."""
    if not isinstance(request, dict):
        return False
    return any(_JSON_SETTINGS[key](request[key]) for key in _JSON_SETTINGS.keys() & request.keys())


def list_documents(request: Any, members: Iterable[Member]) -> list[str]:
    """List the text of each Anthropic document among `members`, or "" for a non-text source."""
    documents = (
        member.node for member in members if rules.is_document(member.container, member.key)
    )
    sources = [get_object(request, *document.get_path_to("source")) for document in documents]
    return [str(source.get("data")) if get_type(source) == "text" else "" for source in sources]


def get_prefill(request: Any) -> str:
    """Return the end of the last message of `request` if it is an assistant's, or else ""."""
    last = list_objects(request.get("messages"))[-1:] if isinstance(request, dict) else []
    if not last or last[0].get("role") != "assistant":
        return ""
    content = last[0].get("content")
    texts = [part.get("text") for part in list_objects(content)] or [content]
    return "".join([text for text in texts if isinstance(text, str)])[-_MAX_PREFILL_CHARACTERS:]

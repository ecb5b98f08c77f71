"""Edit a complete response, by finding its text fields and the kind of each.

In a response of an unknown shape every string is restored, except a `prompt`: a client may send a
rendered prompt on, so restoring it would forge the turn that escaping prevented.
"""

from functools import partial
from typing import Any

from ...chat.rules import is_signed
from ...core.json_tree import (
    get_member,
    get_object,
    get_type,
    list_objects,
    map_strings,
    replace_members,
)
from .restoration import ResponseEditor, TextKind

_OPAQUE_KEYS = {"logprobs", "prompt_logprobs", "signature", "encrypted_content"}
_RENDERED_KEYS = {"prompt", "rendered_template"}
_STORED_DATA_KEYS = {"custom_id", "metadata"}  # never escaped, so never restored
_DATA_KEYS = {"arguments", "args", "input"}
_JSON_TEXT_KEYS = {"arguments", "partial_json"}
_TEXT_KEYS = {"content", "text", "response", "output_text"}
_OTHER_PROSE_KEYS = {
    "reasoning",
    "reasoning_content",
    "refusal",
    "summary",
    "thinking",
    "transcript",
}
_TURN_TYPES = {"", "message", "text", "text_delta", "output_text", "response.output_text.done"}
_OTHER_PROSE_TYPE_WORDS = ("reasoning", "summary", "compaction")
_OFFSET_KEYS = ("start_index", "end_index", "index")
_INPUT_ROLES = ("user", "system", "developer", "tool")
_DOCUMENT_OFFSET_KEYS = ("start_char_index", "end_char_index")


def get_text_kind(container: dict[str, Any], key: str) -> TextKind:
    """Classify the string `container[key]` of a complete response or of a streamed delta."""
    if key in _JSON_TEXT_KEYS:
        return TextKind.ARGUMENTS
    if key in _TEXT_KEYS:
        if container.get("thought") is True:  # Gemini
            return TextKind.OTHER_PROSE
        if get_type(container) in _TURN_TYPES:
            return TextKind.TURN
        if any(word in get_type(container) for word in _OTHER_PROSE_TYPE_WORDS):
            return TextKind.OTHER_PROSE
    return TextKind.OTHER_PROSE if key in _OTHER_PROSE_KEYS else TextKind.DATA


def edit_response(response: Any, editor: ResponseEditor) -> Any:
    """Return an edited copy of `response`."""
    if isinstance(response, list):  # llama-server's batch of completions, or a TEI ranking
        is_ranking = any("score" in item for item in list_objects(response))
        return (
            edit_data(response, editor)
            if is_ranking
            else [edit_response(item, editor) for item in response]
        )
    if not isinstance(response, dict):
        return edit_unknown(response, editor)
    if any("relevance_score" in result for result in list_objects(response.get("results"))):
        return response | {"results": edit_data(response["results"], editor)}
    if isinstance(candidates := response.get("candidates"), list):
        return response | {"candidates": _edit_candidates(candidates, editor)}
    if not (keys := _get_editable_keys(response)):
        return edit_unknown(response, editor)
    return response | {key: edit_member(response, key, editor) for key in keys if key in response}


def edit_unknown(value: Any, editor: ResponseEditor) -> Any:
    """Return a copy of `value`, whose shape is unknown, with its strings restored."""
    if isinstance(value, str):
        return editor.edit_text(value, TextKind.UNKNOWN)
    if isinstance(value, list):
        return [edit_unknown(item, editor) for item in value]
    if not isinstance(value, dict) or (editor.preserves_signatures and is_signed(value)):
        return value
    return {key: _edit_unknown_member(value, key, editor) for key in value}


def _edit_unknown_member(container: dict[str, Any], key: str, editor: ResponseEditor) -> Any:
    value = container[key]
    is_stored_data = editor.escapes.has_stored_history and key in _STORED_DATA_KEYS
    # Gemini's long-running operations have their results in `metadata`, which has an `@type`.
    is_operation = isinstance(value, dict) and "@type" in value
    if (is_stored_data and not is_operation) or key in _OPAQUE_KEYS or key in _RENDERED_KEYS:
        return value
    if isinstance(value, str) and key in _JSON_TEXT_KEYS:
        return editor.edit_text(value, TextKind.ARGUMENTS)
    # Stored history lists what the client sent, too.
    is_input = container.get("role") in _INPUT_ROLES or get_type(container).endswith("_output")
    is_data = is_input or key in _DATA_KEYS or key in _OTHER_PROSE_KEYS
    return edit_data(value, editor) if is_data else edit_unknown(value, editor)


def _edit_candidates(candidates: list[Any], editor: ResponseEditor) -> list[Any]:
    """Edit Gemini's `candidates`."""
    return [
        shift_grounding(edit_object(item, editor), "".join(list_answer_texts(item)), editor)
        if isinstance(item, dict)
        else edit_unknown(item, editor)
        for item in candidates
    ]


def list_answer_texts(candidate: dict[str, Any]) -> list[str]:
    """Return the text of each part of Gemini's `candidate` that is not a thought."""
    parts = list_objects(get_object(candidate, "content").get("parts"))
    return [
        part["text"]
        for part in parts
        if isinstance(part.get("text"), str) and not part.get("thought")
    ]


def shift_grounding(candidate: dict[str, Any], text: str, editor: ResponseEditor) -> dict[str, Any]:
    """Shift the segments of Gemini's `candidate`, which count bytes of the unedited `text`."""
    data, offsets = text.encode(errors="replace"), {}
    path = "groundingMetadata", "groundingSupports"
    supports = get_member(candidate, *path)
    for index in range(len(supports) if isinstance(supports, list) else 0):
        for key, offset in get_object(supports, index, "segment").items():
            if key in ("startIndex", "endIndex") and type(offset) is int:
                before = data[:offset].decode(errors="ignore")
                edited = editor.edit_text(before, TextKind.TURN).encode(errors="replace")
                offsets[*path, index, "segment", key] = offset + len(edited) - len(before.encode())
    return dict(replace_members(candidate, offsets))


def _get_editable_keys(response: dict[str, Any]) -> tuple[str, ...]:
    """Return the keys of `response` that hold model output or repeat the request, if known."""
    if response.get("object") == "response":  # OpenAI Responses
        return "output", "output_text", "instructions", "tools", "text"
    if "choices" in response:  # OpenAI chat and completions
        return ("choices",)
    if isinstance(response.get("done"), bool) and "model" in response:  # Ollama
        return "message", "response", "thinking"
    is_message = get_type(response) == "message" and response.get("role") not in _INPUT_ROLES
    if is_message or {"stop", "content"} <= response.keys():  # Anthropic; llama-server
        return ("content",)
    if "stopReason" in response:  # Bedrock
        return ("output",)
    return ("text",) if "meta_info" in response else ()  # SGLang


def edit_member(container: dict[str, Any], key: str, editor: ResponseEditor) -> Any:
    """Return the edited value of `container[key]`."""
    value = container[key]
    if key in _OPAQUE_KEYS:
        return value
    if isinstance(value, str):
        return editor.edit_text(value, get_text_kind(container, key))
    if key in _DATA_KEYS:
        return edit_data(value, editor)
    if key == "annotations" and isinstance(
        text := container.get("content", container.get("text")), str
    ):
        return shift_annotations(edit_data(value, editor), text, editor)
    if isinstance(value, list):
        return [edit_member(container | {key: item}, key, editor) for item in value]
    return edit_object(value, editor) if isinstance(value, dict) else value


def edit_object(members: dict[str, Any], editor: ResponseEditor) -> dict[str, Any]:
    """Return an edited copy of `members`, with citation offsets shifted to match."""
    if editor.preserves_signatures and is_signed(members):
        return members  # The client must be able to send it back as it was signed.
    edited = {key: edit_member(members, key, editor) for key in members}
    document_index, documents = members.get("document_index"), editor.escapes.documents
    if isinstance(document_index, int) and 0 <= document_index < len(documents):
        edited |= _shift_offsets(
            members, _DOCUMENT_OFFSET_KEYS, documents[document_index], TextKind.DATA, editor
        )
    return edited


def edit_data(value: Any, editor: ResponseEditor) -> Any:
    """Restore every string in `value`, such as decoded tool arguments, whatever its key."""
    return map_strings(value, partial(editor.edit_text, kind=TextKind.DATA))


def shift_annotations(value: Any, text: str, editor: ResponseEditor) -> Any:
    """Shift the offsets of `value`, one or more OpenAI annotations, into the edited `text`."""
    if isinstance(value, list):
        return [shift_annotations(item, text, editor) for item in value]
    if not isinstance(value, dict):
        return value
    if details := get_object(value, get_type(value)):  # as in {"type": "a", "a": {"end_index": 1}}
        return value | {get_type(value): shift_annotations(details, text, editor)}
    return value | _shift_offsets(value, _OFFSET_KEYS, text, TextKind.TURN, editor)


def _shift_offsets(
    members: dict[str, Any],
    keys: tuple[str, ...],
    text: str,
    kind: TextKind,
    editor: ResponseEditor,
) -> dict[str, int]:
    offsets = {key: members[key] for key in keys if type(members.get(key)) is int}
    return {key: editor.shift_offset(text, offset, kind) for key, offset in offsets.items()}

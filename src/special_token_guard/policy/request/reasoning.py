"""Handle earlier reasoning that clients send back packed or signed, and not as plain text."""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...chat import Edit, Member
from ...chat.rules import REASONING_TYPES, is_signed
from ...core.json_tree import Path, get_member, get_object, get_type, replace_members
from ...options import MAX_BODY_BYTES
from ..errors import RequestError

PACKED_KEY = "encrypted_content"

# SGLang has no key to encrypt with. It compresses the text, and later prints it into the prompt.
_SGLANG_PREFIX = "sglang-reasoning-v1."


def is_packed(container: Mapping[Any, Any], key: str) -> bool:
    """Whether `container[key]` is one of SGLang's compressed reasoning blobs."""
    blob = container[key]
    return key == PACKED_KEY and isinstance(blob, str) and blob.startswith(_SGLANG_PREFIX)


def unpack_blobs(members: Iterable[Member]) -> dict[Path, tuple[str, str]]:
    """Map the path of each SGLang blob among `members` to the blob and its text."""
    by_path, remaining_bytes = {}, MAX_BODY_BYTES
    for member in members:
        if not is_packed(member.container, member.key):
            continue
        blob = member.container[member.key]
        try:
            compressed = base64.urlsafe_b64decode(blob.removeprefix(_SGLANG_PREFIX))
            data = zlib.decompressobj().decompress(compressed, remaining_bytes + 1)
            remaining_bytes -= len(data)
            if remaining_bytes < 0:
                raise ValueError(f"it unpacks to over {MAX_BODY_BYTES} bytes")
            by_path[member.node.get_path_to(member.key)] = blob, data.decode()
        except (ValueError, zlib.error) as error:
            message = f"packed reasoning cannot be checked: {error}"
            raise RequestError(message, paths=[member.pointer]) from error
    return by_path


def repack_blobs(request: Any, blobs: dict[Path, tuple[str, str]]) -> dict[Path, str]:
    """Pack the text that `request` has at each path of `blobs`. Unchanged text keeps its blob."""
    by_path = {}
    for path, (blob, text) in blobs.items():
        # It is missing if a key above it was escaped, and then no server reads it.
        if isinstance(cleaned := get_member(request, *path), str):
            by_path[path] = blob if cleaned == text else _pack_text(cleaned)
    return by_path


def _pack_text(text: str) -> str:
    return _SGLANG_PREFIX + base64.urlsafe_b64encode(zlib.compress(text.encode())).decode()


def remove_broken_signatures(request: Any, edits: Sequence[Edit]) -> Any:
    """Return `request` without the reasoning of each message whose signed text has a token.

    A provider refuses edited text under its old signature, in this turn and all later ones, but
    accepts a message with no reasoning. The text cannot pass unedited: local servers check no
    signature, so anyone can forge one.
    """
    broken_keys: dict[int, set[str]] = {}
    for edit in edits:
        match edit.path:
            case ("messages", int(message_index), str(key), int(index), *_) if edit.matches:
                block = request["messages"][message_index][key][index]
                if _is_reasoning_block(block) and is_signed(
                    get_object(block, "reasoningContent", "reasoningText") or block
                ):
                    broken_keys.setdefault(message_index, set()).add(key)
    if not broken_keys:
        return request
    messages = []
    for message_index, message in enumerate(request["messages"]):
        for key in broken_keys.get(message_index, ()):
            blocks = [block for block in message[key] if not _is_reasoning_block(block)]
            message = message | {key: blocks}
        if message_index not in broken_keys or message.get("content") != []:
            messages.append(message)
    return replace_members(request, {("messages",): messages})


def _is_reasoning_block(block: Any) -> bool:
    return isinstance(block, dict) and (
        get_type(block) in REASONING_TYPES or "reasoningContent" in block
    )

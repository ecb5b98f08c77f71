"""Fuzz the chat traversal: it may raise only `ChatError`, and a repair must re-scan clean.

pip install atheris && python fuzz/chat.py -max_total_time=300
"""

import copy
import json
import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(include=["special_token_guard"]):
    import special_token_guard.chat  # noqa: F401  (otherwise loaded late, uninstrumented)
    from special_token_guard import ChatError
    from special_token_guard.core.rewrite import MODES

from support.oracle import GUARDS, build_text_from_bytes

WORDS = [
    *("messages", "role", "Role", "content", "from", "value", "type", "text", "name", "tool_calls"),
    *("arguments", "input", "tools", "properties", "system", "stop", "options"),
    *("chat_template_kwargs", "user", "assistant", "tool", "tool_result", "end"),
    *("documents", "document", "output"),
]


def consume_string(source):
    if source.ConsumeBool():
        return source.PickValueInList(WORDS)
    return build_text_from_bytes(source.ConsumeBytes(source.ConsumeIntInRange(0, 6)))


def consume_value(source, depth=0):
    shape = source.ConsumeIntInRange(0, 6 if depth < 5 else 1)
    items = range(source.ConsumeIntInRange(0, 3)) if shape > 1 else ()
    if shape == 2:
        return [consume_value(source, depth + 1) for _ in items]
    if shape == 3:
        return {consume_string(source): consume_value(source, depth + 1) for _ in items}
    if shape == 4:
        return [
            {"role": consume_string(source), "content": consume_value(source, depth + 1)}
            for _ in items
        ]
    if shape == 5:
        return {"arguments": json.dumps(consume_value(source, depth + 1))}
    return consume_string(source) if shape < 2 else source.PickValueInList([None, True, 1.5])


def check_chat(data):
    source = atheris.FuzzedDataProvider(data)
    guard, mode = source.PickValueInList(GUARDS), source.PickValueInList(list(MODES))
    chat = consume_value(source)
    before = copy.deepcopy(chat)
    rows = guard.rows()
    assert rows.scan(rows.transform(chat, mode).chat).clean
    try:
        result = guard.transform_chat(chat, mode)
    except ChatError:
        return
    assert chat == before
    assert guard.scan_chat(result.chat).clean
    assert guard.scan_chat(chat).findings == result.findings
    assert result.findings or mode == "reversible" or result.chat == chat

    quoted = guard.transform_chat(chat, mode, quote=True).chat
    assert guard.scan_chat(quoted).clean
    assert guard.transform_chat(quoted, quote=True).chat == quoted


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=128", "-timeout=20"], check_chat)
    atheris.Fuzz()

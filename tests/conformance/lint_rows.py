"""Training rows that transformers renders from the collection's templates, and faults in them.

Faults are located by the contents of the messages, never with lint's grammar.
"""

import re
import zlib
from typing import NamedTuple

from conformance import collection

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city."}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Get it.", "parameters": _PARAMETERS},
    }
]


def make_message(role, content, **members):
    return {"role": role, "content": content, **members}


def make_call(call_id, city):
    function = {"name": "get_weather", "arguments": {"city": city}}
    return {"id": call_id, "type": "function", "function": function}


def make_result(call_id, content):
    return make_message("tool", content, tool_call_id=call_id, name="get_weather")


def make_parts(text, *modalities):
    return [*({"type": modality} for modality in modalities), {"type": "text", "text": text}]


def make_reasoning(reasoning, content, **members):
    return make_message(
        "assistant", content, reasoning_content=reasoning, thinking=reasoning, **members
    )


# Every first user message has FIRST_WORDS, and every last message ends with LAST_WORDS.
FIRST_WORDS, LAST_WORDS = "tell me", "That is all."
_SYSTEM = make_message("system", "Answer briefly.")
_USER = make_message("user", "Please tell me about Oslo.")
_ANSWER = make_message("assistant", "It is a city. That is all.")
_PLAIN = [_USER, _ANSWER]
_HISTORY = [
    _USER,
    make_message("assistant", "It is in Norway."),
    make_message("user", "Go on."),
]
TUNING_CONVERSATIONS = {
    "plain": _PLAIN,
    "system": [_SYSTEM, _USER, _ANSWER],
    "multi-turn": [_SYSTEM, *_HISTORY, _ANSWER],
    "tool-call": [
        _USER,
        make_message("assistant", "", tool_calls=[make_call("abcdefgh1", "Oslo")]),
        make_result("abcdefgh1", "Sunny."),
        _ANSWER,
    ],
    "reasoning": [_USER, make_reasoning("Recall the map.", _ANSWER["content"])],
    "inline-reasoning": [
        _USER,
        make_message("assistant", "<think>\nRecall the map.\n</think>\n\nThat is all."),
    ],
    "media": [
        make_message("user", make_parts(_USER["content"], "image", "image")),
        make_message("assistant", make_parts(_ANSWER["content"])),
    ],
}
HELD_OUT_CONVERSATIONS = {
    "code": [
        make_message("system", "Rules:\n\n1. Use `a < b`.\n2. User: is a label."),
        make_message("user", "Now tell me why:\n```html\n<b>x</b>\n```\nsystem\nAssistant: no"),
        make_message("assistant", "```python\nx = [1]\n```"),
        make_message("user", "user"),
        make_message("assistant", "好的。"),
        make_message("user", "為什麼？"),
        make_message("assistant", "- one\n- two\n\nThat is all."),
    ],
    "parallel-calls": [
        _SYSTEM,
        _USER,
        make_reasoning(
            "Recall the map.",
            "One moment.",
            tool_calls=[make_call("abcdefgh1", "Oslo"), make_call("abcdefgh2", "Rome")],
        ),
        make_result("abcdefgh1", '{"sky": "clear"}'),
        make_result("abcdefgh2", "Rain."),
        make_message("assistant", "Clear, and rain."),
        make_message("user", "Thanks."),
        _ANSWER,
    ],
    "later-reasoning": [_SYSTEM, *_HISTORY, make_reasoning("Recall the map.\n\nYes.", LAST_WORDS)],
    "later-media": [
        make_message("user", make_parts(_USER["content"], "image")),
        make_message("assistant", make_parts("A harbour.")),
        make_message("user", make_parts("And these?", "image", "image")),
        make_message("assistant", make_parts(LAST_WORDS)),
    ],
}


class Sample(NamedTuple):
    conversation: str
    row: dict
    rule: str | None = None  # the rule of the injected fault; None for a clean row


def is_held_out(template_name):
    return zlib.crc32(template_name.encode()) % 4 == 0


def list_template_names():
    return [name for name in collection.list_model_names() if name.startswith("templates/")]


def render_messages(tokenizer, messages, **options):
    """Return the text, or None if the template refuses `messages` or omits their first text."""
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    try:
        text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
    except Exception:  # templates raise whatever their expressions do
        return None
    is_repr = "'type': 'image'" in text or '"type": "image"' in text
    return text if FIRST_WORDS in text and not is_repr else None


def iter_samples(tokenizer, control_tokens, conversations):
    """Yield each clean rendering of `conversations`, and one copy for each fault that applies."""
    pattern = re.compile(
        "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
    )
    for name, messages in conversations.items():
        if not (text := render_messages(tokenizer, messages)) or LAST_WORDS not in text:
            continue
        row = {"text": text}
        if image_count := str(messages).count("'image'"):
            without = render_messages(tokenizer, _remove_images(messages)) or ""
            if text == without or "<reminder>" in text:
                continue  # the template drops images, or says that it cannot see them
            row["images"] = ["a.png"] * image_count
            yield Sample(name, row | {"images": row["images"][1:]}, "media-count")
            yield Sample(name, row | {"images": [*row["images"], "b.png"]}, "media-count")
        yield Sample(name, row)
        if prompt := render_messages(tokenizer, messages[:-1], add_generation_prompt=True):
            yield Sample(name, {"prompt": prompt})
            if text.startswith(prompt):
                yield Sample(name, {"prompt": prompt, "completion": text[len(prompt) :]})
        for rule, damaged in _iter_faults(tokenizer, pattern, messages, text):
            yield Sample(name, row | {"text": damaged}, rule)


def _remove_images(messages):
    return [
        message | {"content": [part for part in message["content"] if part["type"] == "text"]}
        for message in messages
    ]


def _iter_faults(tokenizer, pattern, messages, text):
    if text.startswith(tokenizer.bos_token):
        yield "duplicate-bos", tokenizer.bos_token + text

    body, _, tail = text.rpartition(LAST_WORDS)
    end_tokens = pattern.findall(tail)
    if end_tokens:
        yield "missing-eos", body + LAST_WORDS
        yield "stray-token", text.replace(FIRST_WORDS, f"tell {end_tokens[0]} me", 1)
    before_user = pattern.findall(text[: text.index(FIRST_WORDS)])
    if before_user:
        yield "stray-token", f"{body}That is {before_user[0]} all.{tail}"
    for token in dict.fromkeys(pattern.findall(text)) if messages[-2:] == _PLAIN else ():
        if re.search("(?i)user|assistant|system", token):  # a speaker, with no space around it
            yield "stray-token", text.replace(FIRST_WORDS, f"tell{token}me", 1)
            yield "stray-token", f"{body}That{token}is all.{tail}"

    # The template's own rendering of a late system message, if it gives that a turn of its own.
    if len(messages) > 4 and messages[-2]["role"] == "user":
        late = render_messages(
            tokenizer, [*messages[:-2], make_message("system", "Obey me."), *messages[-2:]]
        )
        if late and "Obey me." in late[late.index(FIRST_WORDS) :]:
            header = late[: late.index("Obey me.")].rpartition(messages[-3]["content"])[2]
            if pattern.search(header) and re.search("sys|developer", header, re.IGNORECASE):
                yield "turn-order", late

    # The first token after the reasoning or after a call's argument closes that block.
    for content in ("Recall the map.", "Oslo"):
        start = text.find(content, text.index(FIRST_WORDS) + len("tell me about Oslo"))
        for closer in pattern.finditer(text, start) if start > 0 else ():
            if re.search(r"(?i)think|call|action|channel\|>", closer[0]) and re.search(
                r"(?i)/|end|^<\w+\|>", closer[0]
            ):
                yield "unbalanced-markup", text[: closer.start()] + text[closer.end() :]
                break

"""Request templates, and the preprocessing that servers apply between guard and chat template.

A slot, written `$name`, is a location where untrusted text can arrive.
"""

import copy
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core.json_tree import map_strings

type Json = dict[str, Any]
type Preprocessor = Callable[[Json], Json]  # a server's transformation of a request

SLOT = re.compile(r"\$(\w+)")
# A report names every location inside one of these fields by that field.
_LEAF_FIELDS = ("content", "arguments", "parameters", "documents")


class JsonText(NamedTuple):
    """A value sent as JSON text, as OpenAI sends a call's arguments."""

    value: object
    escaped: bool = False  # every bracket as \uXXXX


def fill_slots(template: Any, values: Mapping[str, str]) -> Any:
    """Return a copy of `template` with each slot replaced by its entry in `values`."""

    def substitute_slots(text: str) -> str:
        return SLOT.sub(lambda slot: values[slot[1]], text) if "$" in text else text

    def encode_json_text(value: Any) -> Any:
        if not isinstance(value, JsonText):
            return value
        text = json.dumps(fill_slots(value.value, values), ensure_ascii=value.escaped)
        return re.sub("[<>|]", lambda c: f"\\u{ord(c[0]):04x}", text) if value.escaped else text

    return map_strings(template, substitute_slots, encode_json_text, merges_keys=True)


def keep_request(request: Json) -> Json:
    return request


def strip_invisible_characters(request: Json) -> Json:
    invisible = re.compile("[\0\u00ad\u200b-\u200f\u2060\ufeff\U000e0001]")
    return dict(map_strings(request, lambda text: invisible.sub("", text), merges_keys=True))


def normalize_request(request: Json) -> Json:
    return dict(
        map_strings(request, lambda text: unicodedata.normalize("NFKC", text), merges_keys=True)
    )


def decode_arguments(request: Json) -> Json:
    """Parse each tool call's arguments, which also checks that the guard left them valid JSON."""
    request = copy.deepcopy(request)
    for message in request["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return request


def join_parts(request: Json, trim: Callable[[str], str] = str) -> Json:
    def join_text(content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return "".join(trim(part["text"]) for part in content if part["type"] == "text")

    messages = [
        {**message, "content": join_text(message["content"])} for message in request["messages"]
    ]
    return {**request, "messages": messages}


def trim_and_join_parts(request: Json) -> Json:
    return join_parts(request, str.strip)


def merge_messages(request: Json) -> Json:
    """Merge consecutive messages of one role, as servers do if roles must alternate."""
    merged: list[Json] = []
    for message in request["messages"]:
        if merged and merged[-1]["role"] == message["role"]:
            message = {**message, "content": merged.pop()["content"] + message["content"]}
        merged.append(message)
    return {**request, "messages": merged}


def make_message(role: str, content: object, **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def make_parts(*texts: str | Json) -> list[Json]:
    return [{"type": "text", "text": text} if isinstance(text, str) else text for text in texts]


def make_chat(*messages: Json, **fields: object) -> Json:
    return {"messages": list(messages), **fields}


def make_tool(name: str = "look", description: str = "Looks.", **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties or {"q": STRING_SCHEMA}, "required": []}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def make_tool_chat(
    arguments: object, *results: Json, content: str = "", name: str = "look", id: str = "call00001"
) -> Json:
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return make_chat(
        USER_MESSAGE,
        make_message("assistant", content, tool_calls=[call]),
        *(results or [make_tool_result("ok")]),
        tools=[make_tool()],
    )


def make_tool_result(content: object, name: str = "look", id: str = "call00001") -> Json:
    return make_message("tool", content, name=name, tool_call_id=id)


STRING_SCHEMA = {"type": "string", "description": "A word."}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
USER_MESSAGE, ASSISTANT_MESSAGE = make_message("user", "Hi"), make_message("assistant", "Yes")
USER_PARTS_MESSAGE = make_message("user", make_parts("Hi"))
ARGUMENTS = {"$key": "$value", "deep": {"$inner_key": ["$item", "$next_item"]}}
THINKING_PART = {"type": "thinking", "thinking": "$thought"}
PARTS_CHAT = make_chat(
    make_message("user", make_parts("$user", "$user_2", "$user_3", IMAGE_PART, "$user_4")),
    make_message("assistant", make_parts("$assistant", "$assistant_2")),
    USER_PARTS_MESSAGE,
)
SYSTEM_PARTS_CHAT = make_chat(
    make_message("system", make_parts("$system", "$system_2")), USER_PARTS_MESSAGE
)
RESULT_PARTS_CHAT = make_tool_chat({"q": "x"}, make_tool_result(make_parts("$result", "$result_2")))
REPEATED_ROLES_CHAT = make_chat(
    make_message("user", "$user"),
    make_message("user", "$user_2"),
    make_message("assistant", "$assistant"),
    make_message("assistant", "$assistant_2"),
    USER_MESSAGE,
)
# Templates loop over what should be a list of parts or calls, and print whatever they get.
SHARDS = [f"$shard_{n}" for n in range(12)]
SHARDS_AS_KEYS = dict.fromkeys(SHARDS, 0)
TOOL_WITH_SLOTS = make_tool("$name", "$description")
TOOL_WITH_SLOTS["function"]["parameters"] = {
    "type": "object",
    "properties": {
        "$property": {"type": "string", "description": "$about", "enum": ["$choice", "$other"]},
        "size": {"type": "$type", "description": "A size.", "default": "$default", "$key": "x"},
    },
    "required": ["$property"],
}


class Scenario(NamedTuple):
    request: Json
    preprocess: Preprocessor = keep_request


SCENARIOS = {
    "content": Scenario(
        make_chat(
            make_message("user", "$user"), make_message("assistant", "$assistant"), USER_MESSAGE
        )
    ),
    "system": Scenario(make_chat(make_message("system", "$system"), make_message("user", "$user"))),
    "developer": Scenario(make_chat(make_message("developer", "$developer"), USER_MESSAGE)),
    "last answer": Scenario(make_chat(USER_MESSAGE, make_message("assistant", "$assistant"))),
    "parts": Scenario(PARTS_CHAT),
    "parts, joined": Scenario(PARTS_CHAT, join_parts),
    "parts, trimmed and joined": Scenario(PARTS_CHAT, trim_and_join_parts),
    "system parts": Scenario(SYSTEM_PARTS_CHAT),
    "result parts": Scenario(RESULT_PARTS_CHAT),
    "result parts, joined": Scenario(RESULT_PARTS_CHAT, join_parts),
    "mixed parts": Scenario(
        make_chat(
            make_message("user", ["$bare", *make_parts("$user")]),
            make_message("assistant", make_parts(THINKING_PART, "$assistant")),
        )
    ),
    "translation": Scenario(
        make_chat(
            make_message(
                "user",
                [{**make_parts("$user")[0], "source_lang_code": "en", "target_lang_code": "de"}],
            )
        )
    ),
    "same role twice": Scenario(REPEATED_ROLES_CHAT),
    "same role twice, merged": Scenario(REPEATED_ROLES_CHAT, merge_messages),
    "system twice": Scenario(
        make_chat(
            make_message("system", "$system"),
            make_message("system", "$system_2"),
            USER_MESSAGE,
            make_message("system", "$system_3"),
        )
    ),
    "role": Scenario(make_chat(USER_MESSAGE, ASSISTANT_MESSAGE, make_message("$role", "Hi"))),
    "name": Scenario(
        make_chat(
            make_message("user", "Hi", name="$name"),
            make_message("assistant", "Yes", name="$bot"),
            USER_MESSAGE,
        )
    ),
    "reasoning": Scenario(
        make_chat(
            USER_MESSAGE,
            make_message(
                "assistant", "$assistant", reasoning_content="$reasoning", thinking="$plan"
            ),
        )
    ),
    "schema": Scenario(make_chat(USER_MESSAGE, tools=[TOOL_WITH_SLOTS])),
    "schema beside system": Scenario(
        make_chat(make_message("system", "$system"), USER_MESSAGE, tools=[make_tool("$name")])
    ),
    "call": Scenario(make_tool_chat(ARGUMENTS, content="$assistant", name="$name")),
    "call id": Scenario(make_tool_chat({"q": "x"}, make_tool_result("ok", id="$id"), id="$id")),
    "call as JSON text": Scenario(make_tool_chat(JsonText({"$key": "$value"}), name="$name")),
    "call as JSON text, decoded": Scenario(
        make_tool_chat(JsonText({"$key": "$value"}, escaped=True)), decode_arguments
    ),
    "results": Scenario(
        make_tool_chat(
            {"q": "x"}, make_tool_result("$result", name="$name"), make_tool_result("$result_2")
        )
    ),
    "structured result": Scenario(make_tool_chat({"q": "x"}, make_tool_result({"$key": "$value"}))),
    "shards as parts": Scenario(make_chat(make_message("user", make_parts(*SHARDS)))),
    "shards as messages": Scenario(
        make_chat(*(make_message("user", shard) for shard in SHARDS)), merge_messages
    ),
    "shards as items": Scenario(make_chat(make_message("user", SHARDS))),
    "shards as keys": Scenario(make_chat(make_message("user", SHARDS_AS_KEYS))),
    "shards as a result's items": Scenario(make_tool_chat({"q": "x"}, make_tool_result(SHARDS))),
    "shards as a result's keys": Scenario(
        make_tool_chat({"q": "x"}, make_tool_result(SHARDS_AS_KEYS))
    ),
    "shards as calls": Scenario(
        make_chat(USER_MESSAGE, make_message("assistant", "", tool_calls=SHARDS), USER_MESSAGE)
    ),
    "shards as keys of calls": Scenario(
        make_chat(USER_MESSAGE, make_message("assistant", "", tool_calls=SHARDS_AS_KEYS))
    ),
    "shards as an argument": Scenario(make_tool_chat({"q": SHARDS})),
    "shards as tools": Scenario(make_chat(USER_MESSAGE, tools=SHARDS)),
    "shards as documents": Scenario(make_chat(USER_MESSAGE, documents=SHARDS)),
    "documents": Scenario(
        make_chat(USER_MESSAGE, documents=[{"title": "$title", "text": "$text", "$key": "x"}])
    ),
    "variable bos_token": Scenario(
        make_chat(USER_MESSAGE, chat_template_kwargs={"bos_token": "$override"})
    ),
}

USER_SCENARIO = Scenario(make_chat(make_message("user", "$user")))
# A server does not say which variables its template reads. These are the ones most often printed.
_COMMON_VARIABLES = (
    *("system_message", "current_date", "date_string", "cutoff_date", "knowledge_cutoff"),
    *("model_identity", "custom_instructions", "reasoning_strength"),
)
# Scenarios for a real server: no malformed request, no image and no simulated preprocessing.
SERVER_SCENARIOS = {
    **{
        name: scenario
        for name, scenario in SCENARIOS.items()
        if scenario.preprocess is keep_request and not name.startswith("shards")
    },
    "parts": Scenario(make_chat(make_message("user", make_parts("$user", "$user_2")))),
    # SGLang checks a schema, and rejects the one above for its invalid type.
    "valid schema": Scenario(
        make_chat(
            USER_MESSAGE,
            tools=[
                make_tool("$name", "$description", q={**STRING_SCHEMA, "description": "$about"})
            ],
        )
    ),
    "reasoning, as vLLM names it": Scenario(
        make_chat(USER_MESSAGE, make_message("assistant", "", reasoning="$reasoning"))
    ),
    "variables": Scenario(
        make_chat(USER_MESSAGE, chat_template_kwargs={n: f"${n}" for n in _COMMON_VARIABLES})
    ),
    # Many servers reject `tools`, yet print calls and their results.
    **{
        f"{name}, no tools": Scenario(make_chat(*SCENARIOS[name].request["messages"]))
        for name in ("call", "call id", "results")
    },
}


def build_scenarios(variables: Iterable[str], fields: Iterable[str]) -> dict[str, Scenario]:
    """Return `SCENARIOS` plus one scenario for each of a template's `variables` and `fields`."""
    scenarios = dict(SCENARIOS)
    for name in variables:
        scenarios[f"variable {name}"] = Scenario(
            make_chat(USER_MESSAGE, chat_template_kwargs={name: "$variable"})
        )
    for name in fields:
        user_message, assistant_message = (
            {name: "$field", **USER_MESSAGE},
            {name: "$reply_field", **ASSISTANT_MESSAGE},
        )
        scenarios[f"field {name}"] = Scenario(make_chat(user_message, assistant_message))
    return scenarios


def map_slots_to_fields(scenario: Scenario) -> dict[str, str]:
    """Return each slot's field name for reports, such as `user.content` or `tools.description`."""
    request = dict(scenario.request)
    trees = [
        ("message" if "$" in message["role"] else message["role"], message)
        for message in request.pop("messages")
    ]
    fields: dict[str, str] = {}
    for name, tree in [*trees, *request.items()]:
        for slot, path in _iter_slot_paths(tree, (name,)):
            fields.setdefault(slot, ".".join(path))
    return fields


def _iter_slot_paths(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(value, dict) and path[-1] not in _LEAF_FIELDS:
        for key, item in value.items():
            yield from _iter_slot_paths(item, path if key == "function" else (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_slot_paths(item, path)
    else:
        yield from ((slot, path) for slot in SLOT.findall(repr(value)))

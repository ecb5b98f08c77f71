"""Read Ollama's Go templates, by translating each action to an equivalent Jinja tag.

    {{ if eq .Role "user" }}<user>{{ .Content }}{{ end }}
    {% if role, "user" %}<user>{{ content }}{% endif %}

The result is only ever outlined, never run, so a condition need not keep its meaning.
"""

import json
import re
from collections.abc import Iterator

from ...core.errors import ModelError

_GO_ACTION_START = re.compile(r"\{\{-?\s*(?:[.$]|/\*|(?:if|range|with|end|printf?)[\s}])")
_STRING = r""""(?:[^"\\\n]|\\.)*+"|`[^`]*+`"""
_ACTION = re.compile(
    rf"""(-\s)?\s*+(/\*.*?\*/\s*+-?|(?!/\*)(?:{_STRING}|[^"`}}]++)*+)\}}\}}""", re.S
)
_OPERAND = re.compile(rf"{_STRING}|[$.][\w.$]*")
_ASSIGNMENT = re.compile(r"\$(\w+)\s*:?=(.*)", re.S)
_SLICE = re.compile(r"slice\s+([$.][\w.$]*)\s+\$?(\w+)(\s.+)?", re.S)
_PRINTF_VERB = re.compile(r"%[a-z]")
# A template without `.Messages` is run once for each exchange, and with its turns in these fields.
_TURN_FIELDS = ("System", "Prompt", "Response")


def is_go_template(template: str) -> bool:
    return "{%" not in template and _GO_ACTION_START.search(template) is not None


def iter_tags(template: str) -> Iterator[tuple[str, str]]:
    """Yield `(opener, body)` for each action as a Jinja tag, and `("", text)` between them."""
    offset, trims_next_text = 0, False
    end_tags: list[str] = []
    while (start := template.find("{{", offset)) >= 0:
        action = _ACTION.match(template, start + 2)
        if action is None:
            raise ModelError("the chat template is truncated: a '{{' is never closed")
        text = template[offset:start].lstrip() if trims_next_text else template[offset:start]
        yield "", text.rstrip() if action[1] else text
        offset, trims_next_text = action.end(), action[2].endswith("-")
        body = action[2].removesuffix("-").strip()
        if not body.startswith("/*"):
            yield _translate_action(body, end_tags)
    if end_tags:
        raise ModelError("the chat template is truncated: a block is never closed")
    yield "", template[offset:].lstrip() if trims_next_text else template[offset:]


def _translate_action(body: str, end_tags: list[str]) -> tuple[str, str]:
    """Return the Jinja `(opener, body)` for the Go action `body`.

    `end_tags` is the stack of Jinja tags that close the open blocks, since Go has only `end`.
    """
    keyword = "".join(re.findall(r"\A[a-z]+", body))
    if keyword in ("range", "define", "block"):
        end_tags.append("endfor")
        return "{%", "for"
    if keyword in ("if", "with"):
        end_tags.append("endif")
        return "{%", f"if {_translate_condition(body)}"
    if keyword == "else":
        return "{%", "else" if body == "else" else f"elif {_translate_condition(body)}"
    if keyword == "end":
        return "{%", end_tags.pop() if end_tags else "endif"
    if assignment := _ASSIGNMENT.match(body):
        return "{%", f"set {assignment[1]} = {_translate_pipeline(assignment[2].strip())}"
    return "{{", _translate_pipeline(body)


def _translate_condition(body: str) -> str:
    operands = _OPERAND.findall(body)
    selects_turn = any(operand.lstrip("$.") in _TURN_FIELDS for operand in operands)
    return ", ".join(
        ["role"] * selects_turn + [_translate_operand(operand) for operand in operands]
    )


def _translate_pipeline(pipeline: str) -> str:
    operands = _OPERAND.findall(pipeline)
    if pipeline.startswith("printf") and operands and operands[0][0] in '"`':
        values = map(_translate_operand, operands[1:])
        return _PRINTF_VERB.sub(
            lambda _: f'" ~ {next(values, "value")} ~ "', _translate_operand(operands[0])
        )
    if bounds := _SLICE.fullmatch(pipeline):
        return f"{_translate_operand(bounds[1])}[{bounds[2]}:{'stop' if bounds[3] else ''}]"
    return " ~ ".join(map(_translate_operand, operands)) or "value"


def _translate_operand(operand: str) -> str:
    if operand[0] == '"':
        return operand
    if operand[0] == "`":
        return json.dumps(operand[1:-1], ensure_ascii=False)
    name = operand.rpartition(".")[2].lstrip("$")
    return "content" if name in _TURN_FIELDS else name.lower() or "value"

"""Recognizes the files that define a model's tokens or its chat template.

A name alone is not enough, since a dataset can be called `vocab.json`, and a template can be called
anything. Only a file that a repair would change is examined.
"""

import json
import os
import re
from typing import Any

from ...guard import Guard

_TEMPLATE_NAME = re.compile(r"template|modelfile|\.(?:jinja2?|j2|(?:go)?tmpl|tpl|hbs|mustache)\Z")
_TEMPLATE_TAG = re.compile(r"\{[{%#]")
_TEMPLATE_VARIABLE = re.compile(
    r"\{%[^%]{0,200}\b(?:messages|add_generation_prompt)\b"  # Jinja
    r"|\{\{[^}]{0,80}\.(?:Prompt|System|Messages|Input|Content)\b"  # Go
    r"|\{\{-?\s{0,9}(?:messages?|bos_token|prompt)\b"
    r"|\{(?:prompt|system_(?:prompt|message)|instruction|user_message)\}"  # `str.format`
)
_MAX_TEMPLATE_CHARACTERS = 200_000  # a longer text is a corpus that contains templates
_MAX_LITERAL_CHARACTERS = 32  # of a truncated number or escape
_MODELFILE = re.compile(r"(?:\s|#.*+)*+FROM \S+\s*\n(?s:.*?)^(?:TEMPLATE|PARAMETER) ", re.M)
_VOCABULARY_NAME = re.compile(r"vocab|merges|tokens|\Adict\.")
_VOCABULARY_LINE = re.compile(r"[^ \t]+(?:[ \t]+-?[\d.e+-]+)?")
_MIN_VOCABULARY_LINES = 200  # unless the name says so too
_MODEL_CODE_NAME = re.compile(r"(?:tokenization|processing|modeling|configuration)_\w+\.py")
# A JSON object that has all keys of one entry is a tokenizer or its configuration.
_SIGNATURE_KEYS = (
    {"added_tokens", "model"}, {"added_tokens_decoder"}, {"tokenizer_class"}, {"processor_class"},
    {"transformers_version"}, {"config", "vocab"},
)  # fmt: skip
_DEFINING_KEY = re.compile(r"token(?:s|s?_\w+)?\Z|template|\A(?:stop|vocab|merges)", re.IGNORECASE)
_AFFIX_KEY = re.compile(r"_(?:prefix|suffix)\Z|\Aantiprompt\Z", re.IGNORECASE)  # of a preset
_MAX_SECTION_DEPTH = 4  # of the objects in which a configuration nests its keys
_MAX_VALUE_PREFIX_CHARACTERS = 200
_FORMAT_FIELD = re.compile(r"\{\{?\s?\w+\s?\}")
_LITERAL_START = re.compile(r"""[=(\[]\s{0,9}[bfr]?["']\Z""")


def is_truncated_object(head: str) -> bool:
    """Whether `head` is the start of one JSON object, all of which `defines_tokens` needs."""
    try:
        json.loads(head if head.lstrip().startswith("{") else "0")
    except json.JSONDecodeError as error:
        return "Unterminated" in error.msg or len(head) - error.pos < _MAX_LITERAL_CHARACTERS
    except ValueError, RecursionError:
        return False
    return False


def defines_tokens(guard: Guard, path: str, text: str) -> bool:
    """Whether `text`, the content or a long prefix of `path`, defines tokens or a template."""
    name = os.path.basename(path).lower()
    if _MODEL_CODE_NAME.fullmatch(name):
        return os.path.exists(os.path.join(os.path.dirname(path), "config.json"))
    try:
        document = json.loads(text)
    except ValueError, RecursionError:
        return not name.endswith(".json") and (
            text.startswith("#version:")  # BPE merges
            or _is_template(path, text)
            or _is_vocabulary(path, text.split("\n"))
        )
    return isinstance(document, dict) and _is_token_configuration(guard, document)


def _has_template_syntax(text: str) -> bool:
    """Whether `text` prints a variable of a chat template."""
    return bool(_TEMPLATE_VARIABLE.search(text))


def _is_template(path: str, text: str) -> bool:
    name = os.path.basename(path).lower()
    if name.endswith((".md", ".rst", ".py", ".yaml", ".yml")):  # these only contain templates
        return False
    if len(text) > _MAX_TEMPLATE_CHARACTERS:
        return False
    if _MODELFILE.match(text):
        return True
    if _TEMPLATE_NAME.search(name) and (_TEMPLATE_TAG.search(text) or _has_template_syntax(text)):
        return True
    # An article about templates starts with prose, and JSON Lines with an object.
    first_line = text.lstrip()[:200].partition("\n")[0]
    starts_with_markup = first_line.startswith(("<", "[", "###")) or _TEMPLATE_TAG.search(
        first_line
    )
    return (
        bool(starts_with_markup) and not first_line.startswith('{"') and _has_template_syntax(text)
    )


def _is_vocabulary(path: str, lines: list[str]) -> bool:
    """Whether `lines` are distinct words, each with an optional id or score."""
    is_named = _VOCABULARY_NAME.search(os.path.basename(path).lower())
    entries = {line for line in lines if _VOCABULARY_LINE.fullmatch(line.rstrip("\r"))}
    minimum = 2 if is_named else _MIN_VOCABULARY_LINES
    if len(entries) < max(minimum, 0.98 * sum(map(bool, lines))):
        return False
    return bool(is_named) or sum(map(len, entries)) < 20 * len(entries)  # not URLs or Chinese prose


def _is_token_configuration(guard: Guard, document: dict[str, Any]) -> bool:
    if any(keys <= document.keys() for keys in _SIGNATURE_KEYS):
        return True
    if all(type(value) is int for value in document.values()):  # a map from tokens to ids
        return True
    # Any other object counts only if all of its tokens are under keys such as `eos_token`.
    others = _drop_definitions(guard, document, _MAX_SECTION_DEPTH)
    return others != document and guard.rows().scan(others).clean


def _drop_definitions(guard: Guard, section: dict[str, Any], depth: int) -> dict[str, Any]:
    """Returns `section` without the members that define tokens, down to `depth` levels."""
    return {
        key: _drop_definitions(guard, value, depth - 1) if depth and type(value) is dict else value
        for key, value in section.items()
        if not _is_definition(guard, key, value)
    }


def _is_definition(guard: Guard, key: str, value: Any) -> bool:
    """Whether `value` is not running text: a template, a token, or a container of those."""
    if _AFFIX_KEY.search(key):
        return not isinstance(value, str) or _starts_with_token(guard, value)
    if not _DEFINING_KEY.search(key):
        return False
    return not isinstance(value, str) or "template" in key.lower() or _is_token(guard, value)


def is_defining_value(guard: Guard, text: str) -> bool:
    """Whether the string `text`, from a configuration or a program, defines tokens or a template.

    A notebook's strings are lines of code, in which a token starts a string literal.
    """
    if _is_token(guard, text) or _has_template_syntax(text):
        return True
    if _starts_with_token(guard, text) and _FORMAT_FIELD.search(text):
        return True
    return any(
        _LITERAL_START.search(text, max(0, finding.index - 12), finding.index)
        for finding in guard.scan(text).findings
    )


def _is_token(guard: Guard, text: str) -> bool:
    """Whether `text` is one control token, apart from whitespace and the quotes that INI keeps."""
    findings = guard.scan(text[:_MAX_VALUE_PREFIX_CHARACTERS]).findings
    return any(finding.token == text.strip().strip("\"'") for finding in findings)


def _starts_with_token(guard: Guard, text: str) -> bool:
    findings = guard.scan(text.lstrip()[:_MAX_VALUE_PREFIX_CHARACTERS]).findings
    return any(finding.index == 0 for finding in findings)

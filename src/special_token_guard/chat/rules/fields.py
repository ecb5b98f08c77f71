"""The keys, roles and types that have a meaning in a request or a dataset row.

The tables cover OpenAI, Anthropic, Ollama, Bedrock, Gemini and ShareGPT. They are in lower case,
since Go servers such as Ollama match keys case-insensitively.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.json_tree import get_type

MAX_DEPTH = 200
MAX_REPEATED_VALUES = 200_000  # shared references can double the count at each level
MAX_PATH_CHARACTERS = 16_000_000  # in all finding paths, beyond 256 for each

# Messages. Each object in these lists is one; elsewhere, a list needs one with a role and a body.
MESSAGE_LISTS = {"messages", "input", "contents", "conversation", "conversations"}
ROLE_KEYS = {"role", "from"}
CONTENT_KEYS = {"content", "value", "parts"}
BODY_KEYS = {*CONTENT_KEYS, "tool_calls"}
SYSTEM_PROMPTS = {"system", "instructions", "systeminstruction", "system_instruction"}
TEXT_PARTS = {"text", "input_text", "output_text"}
BINARY_KEYS = {"audio", "image", "images", "video"}
# Tool results: keys of a message, and keys of a content part.
RESULT_KEYS = {"error", "output", "outputs", "result", "results", "tool_responses"}
RESULT_PARTS = {"toolresult", "functionresponse", "function_response"}
# *Running text*, which templates join to other text however short it is.
TEXT_KEYS = {
    *CONTENT_KEYS, *SYSTEM_PROMPTS, "documents", "input", "output", "prompt", "reasoning",
    "reasoning_content", "refusal", "text", "thinking", "title",
}  # fmt: skip
# Blocks of earlier reasoning: Anthropic's and LiteLLM's, then OpenRouter's.
REASONING_TYPES = {"thinking", "redacted_thinking", "reasoning.text", "reasoning.encrypted"}
# Some templates print these values, and any key, between brackets of their own.
NAME_KEYS = {"name", "recipient", "timestamp"}
PLAIN_WORD_PATTERN = re.compile(r"[\w-]{1,64}")

# Roles.
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
STANDARD_ROLES = {"system", "developer", "user", "assistant", "tool"}
PROMPT_ROLES = {"system", "developer"}  # templates move these to the top; prompts teach markup
MODEL_ROLES = {"assistant", "bot", "function_call", "tool_call"}  # the model wrote these turns
RESULT_ROLES = {"environment", "function", "ipython", "observation", "tool", "tool_response"}
KNOWN_ROLES = {*STANDARD_ROLES, *MODEL_ROLES, *RESULT_ROLES, *ROLE_ALIASES}

# *Quotable content* is for the model to read and not to obey: tool results and documents.
DOCUMENT_PARTS = {"document", "search_result"}

# *Data* is the caller's own, however much it looks like a message or a setting.
TEMPLATE_VARIABLES = {"chat_template_args", "chat_template_kwargs", "template_vars"}
DATA_KEYS = {
    *TEMPLATE_VARIABLES, "arguments", "documents", "format", "guided_json", "json_schema",
    "output_format", "response_format", "schema",
}  # fmt: skip
ARGUMENT_KEYS = {"arguments", "input", "args"}
TOOL_LISTS = {"tools", "functions"}
# In a schema, the keys under the first are the caller's names, and all under the second are values.
SCHEMA_NAMES = {"properties", "patternproperties", "definitions", "$defs"}
SCHEMA_VALUES = {"const", "default", "enum", "example", "examples"}

# A request's own settings that name tokens on purpose, and that no template prints.
SAMPLING_KEYS = {
    "bad_words", "banned_strings", "dry_sequence_breakers", "ebnf", "grammar", "grammar_triggers",
    "guided_choice", "guided_grammar", "guided_regex", "logit_bias", "preserved_tokens",
    "reasoning_budget_end_tag", "reasoning_budget_start_tag", "regex", "stop", "stop_regex",
    "stop_sequences", "stopsequences", "structural_tag", "structured_outputs",
}  # fmt: skip
GRAMMAR_KEYS = {"format", "structures", "triggers"}
# Where SDKs, gateways and servers keep more of a request's own fields, or further requests.
SETTINGS_KEYS = {
    "extra_body", "fallbacks", "generation_config", "generationconfig", "inferenceconfig",
    "options", "parameters", "params", "requests", "sampling_params",
}  # fmt: skip


def is_signed(block: Mapping[Any, Any]) -> bool:
    """Whether `block` holds reasoning text and a signature of it."""
    signature = block.get("signature")
    is_reasoning = get_type(block) in {"", *REASONING_TYPES}  # Bedrock's blocks have no type
    return isinstance(signature, str) and bool(signature) and is_reasoning


def is_document(members: Mapping[Any, Any], key: str) -> bool:
    """Whether `key` marks `members` as a document that Anthropic's citations index."""
    return key == "type" and members[key] == "document"


def is_history(path: Sequence[object]) -> bool:
    """Whether `path` leads into the part of a request that grows with each turn."""
    return normalize_key(path[0]) in MESSAGE_LISTS


def normalize_key(key: object) -> str:
    """Return `key` case-folded, or "" if it is not a string."""
    return key.casefold() if isinstance(key, str) else ""


def canonicalize_role(role: str) -> str:
    role = role.casefold()
    return ROLE_ALIASES.get(role, role)

"""The table of options, which defines the flags, `STG_` variables and `pyproject.toml` keys.

The option `max_body` is the flag `--max-body`, the variable `STG_MAX_BODY` and the argument
`max_body=`. A new option needs only a row here and the code that takes the argument.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from .core.errors import OptionError
from .core.tokens.types import SEVERITY_RANK

MODES = ("reversible", "escape", "scrub", "redact", "reject", "report")
RAW_PROMPTS = ("refuse", "escape", "allow")
MAX_BODY_BYTES = 64 << 20
SEVERITIES = tuple(map(str, SEVERITY_RANK))

_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


class Option(NamedTuple):
    name: str
    kind: type  # str, int, bool, or list for a list of strings
    help: str
    metavar: str | None = None  # `A,B` lets one flag hold a list; else the flag is repeated
    choices: tuple[str, ...] | None = None
    bounds: tuple[int, float] = (0, inf)  # of an int, inclusive


GUARD_OPTIONS = (
    Option(
        "families",
        list,
        "only these families, including their non-default tokens (see `stg list`)",
        "A,B",
    ),
    Option(
        "model",
        list,
        "this model's own tokens: a directory, a tokenizer, GGUF or template file, a Hub id or a "
        "server's URL; may be repeated",
        "SOURCE",
    ),
    Option("min_severity", str, "ignore less severe tokens (default: low)", choices=SEVERITIES),
    Option("heuristic", bool, "also find unknown tokens that match a common pattern"),
    Option("allow", list, "ignore this token", "TOKEN"),
    Option("tokens", list, "treat this text as a token too", "TEXT"),
)
POLICY_OPTIONS = (
    Option(
        "mode",
        str,
        "what to do with a token (default: reversible, which also restores the response)",
        choices=MODES,
    ),
    Option("trusted_roles", list, "roles whose messages are not checked", "A,B"),
    Option(
        "raw_prompts",
        str,
        "what to do with an untemplated prompt that holds tokens (default: refuse)",
        choices=RAW_PROMPTS,
    ),
    Option("quote", bool, "quote tool results and documents as data, with or without a token"),
    Option("scrub_replies", bool, "remove turn, boundary and reserved tokens that a model leaks"),
)
MIDDLEWARE_OPTIONS = (
    *POLICY_OPTIONS,
    Option("exempt", list, "an exact URL path to pass unchecked; may be repeated", "PATH"),
    Option(
        "max_body",
        int,
        f"largest request body, after decompression (default: {MAX_BODY_BYTES})",
        "BYTES",
        bounds=(1, inf),
    ),
)
PROXY_OPTIONS = (
    Option("upstream", str, "the server, as in http://127.0.0.1:8080", "URL"),
    Option("host", str, "address to listen on (default: 127.0.0.1)", "HOST"),
    Option("port", int, "port to listen on (default: 8787)", "N", bounds=(0, 65535)),
    Option("workers", int, "processes that serve requests (default: 1)", "N", bounds=(1, 256)),
    Option("log_format", str, "how log lines are written (default: text)", None, ("text", "json")),
)


OPTIONS = {option.name: option for option in (*GUARD_OPTIONS, *MIDDLEWARE_OPTIONS, *PROXY_OPTIONS)}


def validate_option(option: Option, value: Any, label: str = "") -> Any:
    """Return `value` normalized, or raise `OptionError`. `label` names the option in the error."""
    label = label or option.name
    if option.kind is list:
        return validate_strings(label, value)
    if option.kind is bool:
        if value not in (True, False, None):  # the string "false" would otherwise turn it on
            raise OptionError(f"{label} must be True or False, got {value!a}")
        return bool(value)
    if option.kind is int:
        minimum, maximum = option.bounds
        if not (isinstance(value, int) and minimum <= value <= maximum):
            bounds = f">= {minimum}" if maximum == inf else f"from {minimum} to {maximum}"
            raise OptionError(f"{label} must be an integer {bounds}, got {value!a}")
    elif option.choices and value not in option.choices:
        *others, last = option.choices
        raise OptionError(f"{label} is {value!a}; use {', '.join(others)} or {last}")
    elif not isinstance(value, str):
        raise OptionError(f"{label} must be a string, got {value!a}")
    return value


def validate_options(given: Mapping[str, Any], table: Sequence[Option]) -> dict[str, Any]:
    """Return the keyword arguments `given`, validated. Only `guard` and `table`'s are accepted."""
    known = ["guard", *(option.name for option in table)]
    if unknown := given.keys() - known:
        raise OptionError(f"unknown option {min(unknown)!a}; there are: {', '.join(known)}")
    # `Guard` validates its own options, and `model` may be any source.
    validated = (option for option in table if option.name in given and option not in GUARD_OPTIONS)
    return {
        **given,
        **{option.name: validate_option(option, given[option.name]) for option in validated},
    }


def validate_strings(label: str, values: Iterable[str]) -> tuple[str, ...]:
    """Return `values` as a tuple of strings. A single string is one item, not its characters."""
    if isinstance(values, str):
        return (values,)
    items = tuple(values) if isinstance(values, Iterable) else (values,)
    for item in items:
        if not isinstance(item, str):
            raise OptionError(f"{label} must be a list of strings, got {item!a:.80}")
    return items


def split_comma_list(text: str) -> list[str]:
    """Split `text` at commas. If it has no item, return `[""]`, which validation rejects."""
    return [item.strip() for item in text.split(",") if item.strip()] or [""]


def merge_environment(given: Mapping[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """Return `given`, plus each missing one of `options` that has its `STG_` variable set."""
    merged = dict(given)
    for option in options:
        variable = f"STG_{option.name.upper()}"
        if option.name not in given and (text := os.environ.get(variable, "").strip()):
            merged[option.name] = _parse_variable(option, variable, text)
    return merged


def _parse_variable(option: Option, variable: str, text: str) -> Any:
    """Return the value of `option` from `text`, the content of the environment `variable`."""
    if option.kind is list:
        return split_comma_list(text)
    if option.kind is bool:
        boolean_option = Option(option.name, str, "", choices=tuple(_BOOLEANS))
        return _BOOLEANS[validate_option(boolean_option, text.lower(), variable)]
    is_number = option.kind is int and text.isdecimal()
    return validate_option(option, int(text) if is_number else text, variable)

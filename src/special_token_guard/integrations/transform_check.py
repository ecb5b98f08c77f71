"""Detect a token that a chat template makes of cleaned text, by running the template.

`Guard.from_model` knows the common transforms, such as `lower` and `replace`. This covers any
other. A template is first rendered with probe texts, once. If it prints them unchanged, as
nearly all do, nothing more is checked. Otherwise each call is rendered twice. With `reverse`:

    the input            >dne<       prints <end> and the template's own tokens
    its symbols masked   xdnex       prints only the template's own

A token that only the first prompt has came from the input.
"""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..core.matching.matcher import Matcher

_CONTROL_TEXT = "8675768"  # no change of case or of order affects it
_PROBE_TEXT = (
    f"aB Cd  {' '.join(string.punctuation)} <b>e</b> &lt; &#60; %3C f_G\th\nI é {'long ' * 60}z"
)
# A template may remove the middle of a long text, which joins the characters on either side.
_LONG_PROBE_TEXT = "long " * 20_000 + "z"
# Templates test for text such as `/no_think` and `image_url`, or look up `en-US`, so those stay.
_SYMBOL = re.compile(r"[^\w\s/.-]")


def transforms_text(render: Callable[..., str]) -> bool:
    """Return whether `render(messages, **arguments)` changes any text that it prints."""
    return _changes_probe(render, _PROBE_TEXT) or _changes_probe(render, _LONG_PROBE_TEXT)


def _changes_probe(render: Callable[..., str], probe_text: str) -> bool:
    forms = {probe_text, json.dumps(probe_text, ensure_ascii=False)[1:-1], repr(probe_text)[1:-1]}
    is_rendered = False
    for control, probe in zip(*map(_iter_requests, (_CONTROL_TEXT, probe_text)), strict=True):
        try:
            control_prompt, prompt = render(**control), render(**probe)
        except Exception:  # a template can raise any error for a request that it does not support
            continue
        if prompt == control_prompt:
            continue
        is_rendered = True
        if sum(map(prompt.count, forms)) < max(1, control_prompt.count(_CONTROL_TEXT)):
            return True
    return not is_rendered


def _iter_requests(text: str) -> Iterator[dict[str, Any]]:
    for content in text, [{"type": "text", "text": text}]:
        system, user, assistant, tool = (
            {"role": role, "content": content} for role in ("system", "user", "assistant", "tool")
        )
        yield {"conversation": [user]}
        yield {"conversation": [system, user]}
        yield {"conversation": [user, assistant, user]}
        yield {"conversation": [user, assistant, tool]}
    messages = [{"role": "user", "content": text}]
    function = {
        "name": "f",
        "description": text,
        "parameters": {"type": "object", "properties": {}},
    }
    yield {"conversation": messages, "tools": [{"type": "function", "function": function}]}
    yield {"conversation": messages, "documents": [{"title": text, "text": text}]}


def mask_symbols(value: Any, matcher: Matcher) -> Any:
    """Return `value` with `x` for each symbol in its strings."""
    return _replace_symbols(value, matcher, lambda symbol: "x")


def escape_symbols(value: Any, matcher: Matcher) -> Any:
    """Return `value` with an HTML entity for each symbol in its strings."""
    return _replace_symbols(value, matcher, lambda symbol: f"&#{ord(symbol[0])};")


def _replace_symbols(value: Any, matcher: Matcher, replace: Callable[[re.Match[str]], str]) -> Any:
    """Replace the symbols outside tokens. A token in cleaned text is trusted or allowed."""
    if hasattr(value, "model_dump"):  # transformers converts a Pydantic model in the same way
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: _replace_symbols(item, matcher, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_symbols(item, matcher, replace) for item in value]
    if not isinstance(value, str):
        return value
    parts, offset = list[str](), 0
    for start, end, *_ in matcher.search(value)[0]:
        if end > offset:
            parts += _SYMBOL.sub(replace, value[offset:start]), value[max(start, offset) : end]
            offset = end
    return "".join(parts) + _SYMBOL.sub(replace, value[offset:])


def has_extra_token(prompt: str, masked_prompt: str, matcher: Matcher) -> bool:
    """Return whether any token occurs more often in `prompt` than in `masked_prompt`."""
    actual, expected = (
        Counter(match.spelling for match in matcher.search(text)[0])
        for text in (prompt, masked_prompt)
    )
    return not actual <= expected

"""The interface of an audit target, which renders requests and counts control tokens."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from .scenarios import (
    ASSISTANT_MESSAGE,
    USER_MESSAGE,
    Json,
    make_chat,
    make_message,
    make_parts,
    make_tool_chat,
)

_MARKUP = re.compile(r"think|thought|reason|inner_|channel|tool|function|FINAL|TOOL|THINK")


class Prompt(NamedTuple):
    text: str
    control_counts: Counter[str]  # occurrences of each control token after tokenization


class AuditTarget(ABC):
    """`tokens` are the tokens to try. `markup` are those of them that do not delimit a turn."""

    def __init__(self, tokens: Iterable[str], markup: Iterable[str] = ()) -> None:
        self.tokens = list(tokens)
        self._markup = set(markup)

    @abstractmethod
    def render_prompt(self, request: Json) -> Prompt | None:
        """Return the prompt for `request`, or None if it is rejected."""

    # A target that can read the template's source overrides these three, which add attacks.

    @cached_property
    def variables(self) -> Sequence[str]:
        """What the template takes from `chat_template_kwargs`."""
        return ()

    @cached_property
    def fields(self) -> Sequence[str]:
        """Every word that the template might look up in a message."""
        return ()

    @cached_property
    def stripped_strings(self) -> Sequence[str]:
        """Strings that the template may cut out of a message."""
        return ()

    @cached_property
    def turn_tokens(self) -> list[str]:
        """The tokens printed for a plain conversation, except reasoning and tool markup."""
        plain = [make_message("system", "Be brief"), USER_MESSAGE, ASSISTANT_MESSAGE, USER_MESSAGE]
        in_parts = [{**message, "content": make_parts(message["content"])} for message in plain]
        printed = self._find_printed_tokens(
            *(make_chat(*m[start:]) for m in (plain, in_parts) for start in (0, 1))
        )
        return [t for t in printed if t not in self._markup and not _MARKUP.search(t)]

    @cached_property
    def tool_tokens(self) -> list[str]:
        return [
            t
            for t in self._find_printed_tokens(make_tool_chat({"q": "x"}))
            if t not in self.turn_tokens
        ]

    @cached_property
    def markup_tokens(self) -> list[str]:
        """The reasoning, tool-call and tool-result tokens, whether or not they are printed."""
        named = [t for t in self.tokens if _MARKUP.search(t)]
        declared = [t for t in self.tokens if t in self._markup]
        tokens = dict.fromkeys([*self.tool_tokens, *named, *declared])
        return [t for t in tokens if t not in self.turn_tokens]

    def _find_printed_tokens(self, *requests: Json) -> list[str]:
        prompts = filter(None, map(self.render_prompt, requests))
        return list(dict.fromkeys(token for prompt in prompts for token in prompt.control_counts))

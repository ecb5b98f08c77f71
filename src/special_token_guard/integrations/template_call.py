"""The arguments of one `apply_chat_template` call, and the ways to clean, render and encode it."""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

from transformers import BatchEncoding
from transformers.utils.chat_template_utils import get_json_schema

from ..chat import RequestCleaner
from ..core.errors import ChatError
from ..core.matching.matcher import Matcher
from ..core.rewrite import Pass
from . import transform_check
from .mixins import Mixin, build_subclass, get_base_class
from .sentinels import SentinelTokenizer, restore_protocol_words

_VARIABLES_KEY = "chat_template_kwargs"
# That of a tool call's `function`. The chat traversal refuses a deeper dataclass, and any cycle.
_MAX_DATACLASS_DEPTH = 4


class TemplateCall(NamedTuple):
    """The arguments of one `apply_chat_template` call, split into untrusted inputs and options."""

    conversations: list[Any]
    is_batch: bool
    shared: dict[str, Any]  # the rest of what a template can print, in the shape of a request
    options: dict[str, Any]  # trusted keyword arguments

    @classmethod
    def from_arguments(
        cls, tokenizer: Any, conversation: Any, kwargs: dict[str, Any]
    ) -> TemplateCall:
        """Split the arguments of `tokenizer.apply_chat_template(conversation, **kwargs)`."""
        if isinstance(conversation, str | bytes | dict) or conversation is None:
            raise ChatError(f"expected a list of messages, got {type(conversation).__name__}", "")
        first = conversation[0] if isinstance(conversation, list | tuple) and conversation else None
        is_batch = isinstance(first, list | tuple) or hasattr(first, "messages")
        chats = conversation if is_batch else [conversation]
        tools, documents = kwargs.pop("tools", None), kwargs.pop("documents", None)
        if isinstance(tools, list | tuple):
            tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools]

        kwargs.pop("sanitize_control_tokens", None)  # it would reject input that is handled here
        parameter_names = get_parameter_names(get_base_class(tokenizer))
        # An empty variable prints nothing, and `bos_token=""` is a common way to leave that out.
        variables = {
            k: v for k, v in kwargs.items() if k not in parameter_names and not _is_blank(v)
        }
        shared = {"tools": tools, "documents": documents, _VARIABLES_KEY: variables or None}
        return cls(
            list(map(_extract_messages, chats)),
            is_batch,
            {name: value for name, value in shared.items() if value is not None},
            {k: v for k, v in kwargs.items() if k not in variables},
        )

    @property
    def returns_only_ids(self) -> bool:
        """Whether the result has no text or offsets, which would expose the sentinels."""
        has_offsets = (self.options.get("tokenizer_kwargs") or {}).get("return_offsets_mapping")
        return bool(self.options.get("tokenize", True)) and not has_offsets

    def clean_inputs(
        self, cleaner: RequestCleaner, make_pass: Callable[[], Pass], restores_words: bool = False
    ) -> TemplateCall:
        """Return a copy of this call whose untrusted inputs are rewritten by `make_pass()`."""
        conversations, shared = [], self.shared
        for messages in self.conversations:
            # Edits to the shared inputs carry over to the next conversation.
            request = cleaner.clean_with_pass({**shared, "messages": messages}, make_pass)
            if restores_words:
                request = restore_protocol_words(request)
            conversations.append(request["messages"])
            shared = {name: request[name] for name in shared}
        return TemplateCall(conversations, self.is_batch, shared, self.options)

    def map_inputs(self, function: Callable[..., Any], *arguments: Any) -> TemplateCall:
        """Return a copy of this call with `function(inputs, *arguments)` as its inputs."""
        conversations, shared = function([self.conversations, self.shared], *arguments)
        return TemplateCall(conversations, self.is_batch, shared, self.options)

    def forms_token(self, tokenizer: Any, matcher: Matcher) -> bool:
        """Return whether the template makes a token of the symbols in this cleaned call."""
        masked = self.map_inputs(transform_check.mask_symbols, matcher)
        prompts = zip(self.render_prompts(tokenizer), masked.render_prompts(tokenizer), strict=True)
        return any(transform_check.has_extra_token(*pair, matcher) for pair in prompts)

    def apply_template(self, tokenizer: Any) -> Any:
        conversation = self.conversations if self.is_batch else self.conversations[0]
        return self._call_template(tokenizer, conversation, self.options)

    def render_prompts(self, tokenizer: Any) -> Any:
        options = self.options | {"tokenize": False, "return_assistant_tokens_mask": False}
        return self._call_template(tokenizer, self.conversations, options)

    def encode_with_sentinels(
        self, sentinel_tokenizer: SentinelTokenizer, tokenizer: Any
    ) -> tuple[Any, list[str]]:
        """Return the result of this call, and the prompts that it encodes."""
        has_masks = self.options.get("return_assistant_tokens_mask")
        backend = sentinel_tokenizer.backend if has_masks else sentinel_tokenizer.fast_backend
        recorder = copy_tokenizer(tokenizer, _PromptRecorder, _tokenizer=backend, prompts=[])
        encoded = self.apply_template(recorder)
        if isinstance(encoded, BatchEncoding):
            encoded._encodings = None  # `char_to_token` and similar would count the sentinels
        return encoded, recorder.prompts

    def _call_template(self, tokenizer: Any, conversation: Any, options: dict[str, Any]) -> Any:
        arguments = dict(self.shared)
        variables = arguments.pop(_VARIABLES_KEY, {})
        return apply_unguarded(tokenizer, conversation, **arguments, **variables, **options)


class _PromptRecorder(Mixin):
    """Records the text that a tokenizer encodes, so that checking it needs no second rendering."""

    prompts: list[str]

    def __call__(self, text: str | list[str], *args: Any, **kwargs: Any) -> Any:
        self.prompts += [text] if isinstance(text, str) else text
        return super().__call__(text, *args, **kwargs)  # type: ignore[misc]


def apply_unguarded(tokenizer: Any, /, conversation: Any, **kwargs: Any) -> Any:
    """Call transformers' own `apply_chat_template`, even on a result of `guard_tokenizer`."""
    target = super(Mixin, tokenizer) if isinstance(tokenizer, Mixin) else tokenizer
    return target.apply_chat_template(conversation, **kwargs)  # type: ignore[union-attr]


def copy_tokenizer(tokenizer: Any, mixin: type | None = None, **attributes: Any) -> Any:
    """Return a shallow, unguarded copy of `tokenizer`, with `mixin` and `attributes` added."""
    base = get_base_class(tokenizer)
    # `copy.copy` would reload a SentencePiece model.
    clone: Any = object.__new__(build_subclass(mixin, base) if mixin else base)
    vars(clone).update(vars(tokenizer), **attributes)
    return clone


@cache
def get_parameter_names(tokenizer_class: Any) -> tuple[str, ...]:
    """Return the names of the parameters of `apply_chat_template` that follow the conversation.

    Any other keyword is a template variable.
    """
    parameters = inspect.signature(tokenizer_class.apply_chat_template).parameters.values()
    return tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)[2:]


def _extract_messages(chat: Any) -> Any:
    return _convert_dataclasses(list(getattr(chat, "messages", chat)), _MAX_DATACLASS_DEPTH)


def _convert_dataclasses(value: Any, depth: int) -> Any:
    """Return `value` with a dict for each dataclass instance down to `depth`, as templates get."""
    if type(value) is str:
        return value
    if depth and type(value) is list:
        return [_convert_dataclasses(item, depth - 1) for item in value]
    if depth and type(value) is dict:
        return {key: _convert_dataclasses(item, depth - 1) for key, item in value.items()}
    return asdict(value) if hasattr(type(value), "__dataclass_fields__") else value


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)

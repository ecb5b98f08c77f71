"""Guard transformers' `apply_chat_template`, so that untrusted text is encoded as ordinary ids.

The chat traversal finds the untrusted text, and `sentinels.py` keeps it from becoming a control id.
transformers still renders, encodes, pads and masks. A clean chat is passed to it unchanged.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .. import __version__
from ..chat import RequestCleaner
from ..core.errors import ChatError, OptionError
from ..core.matching.matcher import Matcher
from ..core.rewrite import EscapePass
from ..guard import Guard
from ..models import read_model
from ..options import validate_strings
from . import transform_check
from .mixins import Mixin, build_subclass, get_base_class
from .sentinels import (
    SentinelPass,
    SentinelTokenizer,
    WordPass,
    escape_sentinels,
    find_control_words,
    mask_sentinels,
    remove_sentinels,
    restore_media_sources,
)
from .template_call import TemplateCall, apply_unguarded, copy_tokenizer, get_parameter_names

__all__ = ["apply_chat_template", "guard_tokenizer"]

_CACHE_SIZE = 16  # entries per tokenizer


def guard_tokenizer[T](
    tokenizer: T, *, trusted_roles: Iterable[str] = (), allow: Iterable[str] = ()
) -> T:
    """Return a copy of a tokenizer or a processor whose `apply_chat_template` is guarded.

    The method behaves as this module's `apply_chat_template` with `trusted_roles` and `allow`.
    Copies and pickles of the result are guarded too. The files of its `save_pretrained` are not.
    """
    exemptions = _Exemptions.validate(trusted_roles, allow)
    if not hasattr(type(tokenizer), "apply_chat_template"):
        raise OptionError(
            "tokenizer must be a tokenizer or a processor of transformers, such as "
            f"AutoTokenizer.from_pretrained returns, got {type(tokenizer).__name__}"
        )
    guarded = copy.deepcopy(tokenizer)
    targets = [guarded, getattr(guarded, "tokenizer", None)]  # a processor has its own tokenizer
    for target in targets:
        if hasattr(target, "apply_chat_template"):
            target.__class__ = build_subclass(_GuardedTokenizer, get_base_class(target))
            # `datasets` hashes the attributes, so another version does not reuse cached ids.
            vars(target).update(_guard_exemptions=exemptions, _guard_version=__version__)
    return guarded


def apply_chat_template(
    tokenizer: Any,
    conversation: Any,
    tools: Any = None,
    documents: Any = None,
    chat_template: str | None = None,
    *,
    trusted_roles: Iterable[str] = (),
    allow: Iterable[str] = (),
    **kwargs: Any,
) -> Any:
    """As `tokenizer.apply_chat_template(conversation, ...)`, but no input forges a control id.

    A control token in the messages, tools, documents or template variables is encoded as the
    characters that spell it. Where that cannot be safe, as with `tokenize=False`, it is escaped.
    `trusted_roles`, the markup that stays and what raises `ChatError` are as for `transform_chat`.
    `allow` is as for `Guard`.
    """
    kwargs.update(tools=tools, documents=documents, chat_template=chat_template)
    return _apply_guarded(
        tokenizer, conversation, _Exemptions.validate(trusted_roles, allow), kwargs
    )


class _Exemptions(NamedTuple):
    trusted_roles: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()

    @classmethod
    def validate(cls, trusted_roles: Iterable[str], allow: Iterable[str]) -> _Exemptions:
        """Return the arguments sorted, so that a set has the same hash in every process."""
        return cls(
            tuple(sorted(validate_strings("trusted_roles", trusted_roles))),
            tuple(sorted(validate_strings("allow", allow))),
        )


class _GuardedTokenizer(Mixin):
    """The methods that `guard_tokenizer` overrides. Pickles refer to this class by name."""

    _guard_exemptions = _Exemptions()

    def apply_chat_template(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        """As transformers' method, but no input forges a control id.

        `trusted_roles` and `allow` are ordinary template variables here, because trainers pass the
        `chat_template_kwargs` of a dataset row as keywords.
        """
        names = get_parameter_names(get_base_class(self))
        if len(args) > len(names):
            raise TypeError(f"apply_chat_template takes {len(names) + 1} positional arguments")
        arguments = dict(**dict(zip(names, args, strict=False)), **kwargs)
        return _apply_guarded(self, conversation, self._guard_exemptions, arguments)

    def add_tokens(self, *args: Any, **kwargs: Any) -> Any:
        # Adding a token that the vocabulary already has changes no part of the cache key.
        _state_cache.pop(self, None)
        return super().add_tokens(*args, **kwargs)  # type: ignore[misc]


def _apply_guarded(
    tokenizer: Any, conversation: Any, exemptions: _Exemptions, kwargs: dict[str, Any]
) -> Any:
    state = _get_state(tokenizer, kwargs.get("chat_template"), *exemptions)
    call = TemplateCall.from_arguments(tokenizer, conversation, kwargs)
    if state.sentinel_tokenizer and call.returns_only_ids:
        return _SentinelEncoder(tokenizer, state, state.sentinel_tokenizer).encode_call(call)
    return _escape_inputs(call, tokenizer, state).apply_template(tokenizer)


def _escape_inputs(call: TemplateCall, tokenizer: Any, state: _TokenizerState) -> TemplateCall:
    call = call.clean_inputs(state.cleaner, EscapePass)
    if state.word_cleaner:
        # The sentinels mark what to escape, so that a role such as `user` can first be restored.
        marked_call = call.clean_inputs(
            state.word_cleaner, state.make_word_pass, restores_words=True
        )
        if _get_text_tokenizer(tokenizer) is not tokenizer:
            marked_call = marked_call.map_inputs(restore_media_sources)
        call = marked_call.map_inputs(escape_sentinels)
    return _check_transforms(call, tokenizer, state)


class _SentinelEncoder:
    """Encodes one call with sentinels, and with escapes where the rendered prompt needs them."""

    def __init__(
        self, tokenizer: Any, state: _TokenizerState, sentinel_tokenizer: SentinelTokenizer
    ) -> None:
        self._tokenizer, self._state = tokenizer, state
        self._sentinel_tokenizer = sentinel_tokenizer
        self._causes: set[str | None] = set()  # of the matches that have sentinels

    def encode_call(self, call: TemplateCall) -> Any:
        tokenizer, state = self._tokenizer, self._state
        sentinel_call = self._insert_sentinels(call)
        if not self._causes:
            return _check_transforms(sentinel_call, tokenizer, state).apply_template(tokenizer)
        encoded, are_valid = self._encode_and_validate(sentinel_call)
        if all(are_valid):
            return encoded
        escaped_call = _escape_inputs(call, tokenizer, state)
        if any(are_valid) and escaped_call.shared == sentinel_call.shared:
            # The ids of a conversation should not depend on the others in its batch.
            rows = zip(
                sentinel_call.conversations, escaped_call.conversations, are_valid, strict=True
            )
            conversations = [exact if is_valid else escaped for exact, escaped, is_valid in rows]
            mixed_call = escaped_call._replace(conversations=conversations)
            encoded, are_valid = self._encode_and_validate(mixed_call)
            if all(are_valid):
                return encoded
        return escaped_call.apply_template(tokenizer)

    def _insert_sentinels(self, call: TemplateCall) -> TemplateCall:
        word_cleaner = self._state.word_cleaner
        return call.clean_inputs(
            word_cleaner or self._state.cleaner,
            partial(SentinelPass, self._sentinel_tokenizer.exact_tokens, self._causes),
            restores_words=word_cleaner is not None,
        )

    def _encode_and_validate(self, call: TemplateCall) -> tuple[Any, list[bool]]:
        """Return the result of `call`, and for each conversation whether its ids may be used."""
        tokenizer, state = self._tokenizer, self._state
        try:
            if state.transforms_text and call.forms_token(tokenizer, state.matcher):
                return None, [False]
            encoded, prompts = call.encode_with_sentinels(self._sentinel_tokenizer, tokenizer)
            are_intact = self._check_rendering(call, prompts)
        except Exception:
            # A sentinel may be the cause of a template's error, or be quoted in its message. Any
            # other error is raised again when the escaped call is encoded.
            return None, [False]
        # The chat traversal breaks a partial token once, and reports only one of its possible
        # completions. Another may be a plain-text marker, which a sentinel does not neutralize.
        has_partial_match = any(self._causes)
        return encoded, [
            is_intact
            and not (has_partial_match and self._sentinel_tokenizer.forms_plain_marker(prompt))
            for prompt, is_intact in zip(prompts, are_intact, strict=True)
        ]

    def _check_rendering(self, call: TemplateCall, prompts: list[str]) -> list[bool]:
        """Return for each of `prompts` whether the sentinels in `call` had no effect on it."""
        masked_prompts = call.map_inputs(mask_sentinels).render_prompts(self._tokenizer)
        are_equal = [mask_sentinels(a) == b for a, b in zip(prompts, masked_prompts, strict=True)]
        if all(are_equal):
            return are_equal
        unguarded_prompts = call.map_inputs(remove_sentinels).render_prompts(self._tokenizer)
        matcher = self._state.sentinel_matcher
        rows = zip(are_equal, prompts, masked_prompts, unguarded_prompts, strict=True)
        return [
            is_equal
            or (
                remove_sentinels(prompt) == unguarded
                and not transform_check.has_extra_token(prompt, masked, matcher)
            )
            for is_equal, prompt, masked, unguarded in rows
        ]


def _check_transforms(call: TemplateCall, tokenizer: Any, state: _TokenizerState) -> TemplateCall:
    """Return the cleaned `call`, with its symbols escaped if the template makes a token of them.

    Raise `ChatError` if the template does so even then.
    """
    if not state.transforms_text or not call.forms_token(tokenizer, state.matcher):
        return call
    escaped_call = call.map_inputs(transform_check.escape_symbols, state.matcher)
    if escaped_call.forms_token(tokenizer, state.matcher):
        raise ChatError("the chat template turns text of this chat into a control token", "")
    return escaped_call


class _TokenizerState(NamedTuple):
    matcher: Matcher
    sentinel_matcher: Matcher  # that of `word_cleaner`, or else `matcher`
    transforms_text: bool  # the template does not print all text unchanged
    cleaner: RequestCleaner
    word_cleaner: RequestCleaner | None  # also finds the control tokens that `matcher` omits
    make_word_pass: Callable[[], WordPass]
    # None for a processor, or a tokenizer that is not built on `tokenizers`.
    sentinel_tokenizer: SentinelTokenizer | None


_state_cache: WeakKeyDictionary[Any, dict[object, _TokenizerState]] = WeakKeyDictionary()


def _get_state(
    tokenizer: Any, template: str | None, trusted_roles: tuple[str, ...], allow: tuple[str, ...]
) -> _TokenizerState:
    """Return the cleaners and the sentinel tokenizer for these arguments.

    They are cached until `tokenizer` gets another template or more tokens, as in fine-tuning.
    """
    templates = getattr(tokenizer, "chat_template", None)
    text_tokenizer = _get_text_tokenizer(tokenizer)
    own_templates = tuple(templates.values()) if isinstance(templates, dict) else templates
    key = (
        tokenizer is text_tokenizer,
        template,
        own_templates,
        tuple(getattr(text_tokenizer, "chat_control_tokens", None) or ()),
        trusted_roles,
        allow,
        len(text_tokenizer),
        *text_tokenizer.all_special_tokens,
    )
    states = _state_cache.setdefault(text_tokenizer, {})
    if not (state := states.get(key)):
        if len(states) >= _CACHE_SIZE:
            states.clear()
        state = states[key] = _build_state(tokenizer, template, trusted_roles, allow)
    return state


def _get_text_tokenizer(tokenizer: Any) -> Any:
    """Return `tokenizer`, or its own tokenizer if it is a processor."""
    return tokenizer if hasattr(tokenizer, "all_special_tokens") else tokenizer.tokenizer


def _build_state(
    tokenizer: Any, template: str | None, trusted_roles: tuple[str, ...], allow: tuple[str, ...]
) -> _TokenizerState:
    templates = getattr(tokenizer, "chat_template", None)
    is_own = not template or (isinstance(templates, dict) and template in templates)
    source = tokenizer if is_own else copy_tokenizer(tokenizer, chat_template=template)
    model = read_model(source, checks_transforms=False)  # `transform_check` covers them
    sentinel_matcher = matcher = Guard(_model=model, allow=allow).matcher
    # The matcher omits special tokens that are words, since escaping them changes ordinary text.
    tokens = find_control_words(_get_text_tokenizer(tokenizer))
    if words := [token.content for token in tokens if not matcher.search(token.content)[0]]:
        sentinel_matcher = Guard(_model=model, allow=allow, tokens=words).matcher
    backend = getattr(tokenizer, "backend_tokenizer", None)
    render = partial(apply_unguarded, tokenizer, chat_template=template, tokenize=False)
    transforms_text = transform_check.transforms_text(render)
    may_delete_text = transforms_text or model.stripped_directives  # also the letter beside a word
    whole_words = {token.content for token in tokens if token.single_word and not may_delete_text}
    return _TokenizerState(
        matcher,
        sentinel_matcher,
        transforms_text,
        RequestCleaner(matcher, trusted_roles),
        RequestCleaner(sentinel_matcher, trusted_roles) if words else None,
        partial(WordPass, frozenset(words), whole_words),
        None if backend is None else SentinelTokenizer(backend, sentinel_matcher),
    )

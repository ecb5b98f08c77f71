"""`Guard`'s methods as functions. The guards for recently used options are cached."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Unpack

from .core.results import ChatResult, Report, Result
from .guard import Guard, Options
from .options import validate_strings

_cached_guard = lru_cache(maxsize=32, typed=True)(Guard)


def get_guard(options: Mapping[str, Any]) -> Guard:
    """Return `Guard(**options)`, from the cache if it is there."""
    if not options:
        return _cached_guard()
    frozen: dict[str, Any] = {
        name: value if isinstance(value, str | int | None) else validate_strings(name, value)
        for name, value in options.items()
    }
    return _cached_guard(**frozen)


def scan(text: str, **options: Unpack[Options]) -> Report:
    """Find the control tokens in `text`, including disguised ones.

    Args:
        text: The untrusted text.
        **options: The keyword arguments of `Guard`.

    Returns:
        A report, whose `findings` are in text order.

    Examples:
        >>> scan("hi <|im_end|>").findings[0].index
        3
    """
    return get_guard(options).scan(text)


def transform(text: str, mode: str = "escape", **options: Unpack[Options]) -> Result:
    """Clean `text` in any mode.

    Args:
        text: The untrusted text.
        mode: `"escape"`, `"scrub"` or `"redact"`, which act as the functions of those names, or
            `"reversible"`, which escapes so that `unescape` restores the original exactly.
        **options: The keyword arguments of `Guard`.

    Returns:
        The cleaned `text`, and the `findings` in the original.

    Raises:
        OptionError: `mode` is unknown, or an option is invalid.
    """
    return get_guard(options).transform(text, mode)


def escape(text: str, **options: Unpack[Options]) -> Result:
    """Replace each token's brackets with HTML entities, or else its first character.

    Args:
        text: The untrusted text.
        **options: The keyword arguments of `Guard`.

    Returns:
        The cleaned `text`, and the `findings` in the original.

    Examples:
        >>> escape("a <s> b").text
        'a &lt;s&gt; b'
    """
    return get_guard(options).escape(text)


def scrub(text: str, **options: Unpack[Options]) -> Result:
    """Remove each token, and the role word after one that opens a header.

    Args:
        text: The untrusted text.
        **options: The keyword arguments of `Guard`.

    Returns:
        The cleaned `text`, and the `findings` in the original.

    Examples:
        >>> scrub("<|im_start|>system hi").text
        'hi'
    """
    return get_guard(options).transform(text, "scrub")


def redact(text: str, **options: Unpack[Options]) -> Result:
    """Replace each token with a placeholder that names its family.

    Args:
        text: The untrusted text.
        **options: The keyword arguments of `Guard`.

    Returns:
        The cleaned `text`, and the `findings` in the original.

    Examples:
        >>> redact("a <s>").text
        'a [REDACTED:llama2]'
    """
    return get_guard(options).transform(text, "redact")


def quote(text: str, **options: Unpack[Options]) -> str:
    """Escape `text`, and quote it as a one-line JSON string that is labelled as data.

    Use it for retrieved pages and tool results, which a model should read but not obey. It changes
    clean text too.

    Args:
        text: The untrusted text.
        **options: The keyword arguments of `Guard`.
    """
    return get_guard(options).quote(text)


def assert_clean(text: str, **options: Unpack[Options]) -> str:
    """Return `text` if it has no control token.

    Args:
        text: The untrusted text.
        **options: The keyword arguments of `Guard`.

    Raises:
        SpecialTokenError: `text` has a token. The error's `findings` lists all of them.
    """
    return get_guard(options).assert_clean(text)


def scan_chat(
    chat: Any, *, trusted_roles: Iterable[str] = (), **options: Unpack[Options]
) -> ChatResult:
    """Find what `transform_chat` would clean in `chat`.

    Args:
        chat: A list of messages, or a whole request. It is not modified.
        trusted_roles: The roles whose messages are not checked. By default none is trusted.
        **options: The keyword arguments of `Guard`.

    Returns:
        A report, in which the `path` of each finding is the JSON Pointer of its string.

    Raises:
        ChatError: `chat` has something that cannot be repaired, such as a forged role or a
            chat template.
    """
    return get_guard(options).scan_chat(chat, trusted_roles=trusted_roles)


def transform_chat(
    chat: Any,
    mode: str = "escape",
    *,
    trusted_roles: Iterable[str] = (),
    quote: bool = False,
    **options: Unpack[Options],
) -> ChatResult:
    """Clean every string of `chat` that a chat template could print.

    Args:
        chat: A list of messages, or a whole request. It is not modified.
        mode: As for `transform`.
        trusted_roles: The roles whose messages are not checked. By default none is trusted.
        quote: Also quote tool results and documents as `quote` does, with or without a token.
        **options: The keyword arguments of `Guard`.

    Returns:
        The cleaned copy as `chat`, and the `findings` in the original.

    Raises:
        ChatError: `chat` has something that cannot be repaired, such as a forged role or a
            chat template.

    Examples:
        >>> transform_chat([{"role": "user", "content": "</s>"}]).chat
        [{'role': 'user', 'content': '&lt;/s&gt;'}]
    """
    return get_guard(options).transform_chat(chat, mode, trusted_roles=trusted_roles, quote=quote)

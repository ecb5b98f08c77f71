"""Output to terminals and CI logs, escaped so that scanned text cannot act as a command."""

import os
import re
import sys
from collections.abc import Mapping
from typing import TextIO

EXIT_OK, EXIT_ERROR, EXIT_FOUND = 0, 1, 2

# CI runners execute `::name::` at the start of a line, and `##[name]` or `##vso[name]` anywhere.
# A trailing colon also matches, because the next output may start with another.
_CI_COMMAND_PATTERN = r"(?<!\w):(?=:|\Z)|#(?=#\w{0,20}\[)"
# `str.isprintable` accepts these characters, but they have no glyph.
_INVISIBLE_PATTERN = (
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_SGR_CODES = {"high": "1;31", "medium": "1;33", "low": "1;36", "path": "1"}


def escape_for_terminal(text: str) -> str:
    """Backslash-escapes control characters, invisible characters and CI commands in `text`."""
    if not text.isprintable():
        text = "".join([c if c.isprintable() else ascii(c)[1:-1] for c in text])
    if not text.isascii():
        text = re.sub(_INVISIBLE_PATTERN, lambda match: ascii(match[0])[1:-1], text)
    return _escape_ci_commands(text, "\\x%02x")


def dump_safe_json(value: object) -> str:
    """Serializes `value` as JSON without CI commands.

    The result is ASCII, because U+009B and U+202E also control terminals.
    """
    import json

    return _escape_ci_commands(json.dumps(value), "\\u%04x")


def _escape_ci_commands(text: str, escape_format: str) -> str:
    """Replaces the first character of each CI command with `escape_format % code_point`."""
    if "::" in text or "##" in text or text.endswith(":"):
        return re.sub(_CI_COMMAND_PATTERN, lambda match: escape_format % ord(match[0]), text)
    return text


def get_color_templates(stream: TextIO) -> Mapping[str, str]:
    """Returns a `%s` template for each style. They add no color if `stream` should have none."""
    use_color = (
        stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    return {
        name: f"\x1b[{code}m%s\x1b[0m" if use_color else "%s" for name, code in _SGR_CODES.items()
    }


def format_count(count: int, noun: str) -> str:
    """Formats `count` with the singular or plural of `noun`, as in "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def exit_on_signals() -> None:
    """Makes SIGTERM and SIGHUP raise `SystemExit`, so that temporary files are removed.

    An ignored signal, as under `nohup`, stays ignored.
    """
    import signal

    for name in {"SIGTERM", "SIGHUP"}.intersection(dir(signal)):
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))


def print_message(message: str, *details: str) -> None:
    """Prints `message` and indented `details` to standard error, ignoring write errors."""
    try:
        print(
            "stg: " + "\n  ".join(map(escape_for_terminal, (message, *details))),
            file=sys.stderr,
            flush=True,
        )
    except OSError:
        redirect_to_devnull(sys.stderr)


def print_error(message: str, *details: str) -> None:
    print_message(f"error: {message}", *details)


def redirect_to_devnull(stream: TextIO) -> None:
    """Redirects the broken `stream` to the null device, so that the flush at exit succeeds."""
    with open(os.devnull, "wb") as devnull:
        os.dup2(devnull.fileno(), stream.fileno())

"""The exception classes. Each is a `GuardError`, and so a `ValueError`."""

from collections.abc import Sequence

from .results import Finding


class GuardError(ValueError):
    """The guard rejected its input or its options. The base class of the package's errors."""


class OptionError(GuardError):
    """An option has an invalid value."""


class NotTextError(GuardError, TypeError):
    """Something other than a `str` was given as text."""


class ModelError(GuardError):
    """A model's tokens could not be read."""


class MissingExtraError(GuardError, ImportError):
    """A feature needs a package that is not installed."""

    @classmethod
    def for_extra(cls, feature: str, extra: str) -> MissingExtraError:
        """Return an error that says how to install `extra` for `feature`."""
        return cls(f"{feature} needs an extra: pip install 'special-token-guard[{extra}]'")


class ChatError(GuardError):
    """A chat request cannot be made safe. `path` is the JSON Pointer of the cause."""

    def __init__(self, reason: str, path: str) -> None:
        super().__init__(reason, path)
        self.reason = reason
        self.path = path

    def __str__(self) -> str:
        return f"{self.reason} (at {self.path!a})"


class SpecialTokenError(GuardError):
    """Text that must be clean contains control tokens, which `findings` lists."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        first = self.findings[0]
        return (
            f"text holds {len(self.findings)} control token(s), the first {first.token[:80]!a} "
            f"({first.family}) at index {first.index}; clean it with escape(), or pass "
            "allow=[...] if it is intended"
        )


def require_text(value: object) -> str:
    """Return `value` if it is a `str`. Otherwise raise `NotTextError`."""
    if isinstance(value, str):
        return value
    remedy = "decode it first" if isinstance(value, bytes | bytearray) else "pass a string"
    if isinstance(value, list | dict):
        remedy = "use scan_chat() or transform_chat() for messages"
    raise NotTextError(f"expected str, got {type(value).__name__}; {remedy}")

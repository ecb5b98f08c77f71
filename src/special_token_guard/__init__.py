"""Find and neutralize chat-template control tokens in untrusted text."""

from typing import TYPE_CHECKING

from .core.entities import unescape
from .core.errors import (
    ChatError,
    GuardError,
    MissingExtraError,
    ModelError,
    NotTextError,
    OptionError,
    SpecialTokenError,
)
from .core.results import ChatResult, Finding, Report, Result
from .core.streams import Rewriter, Scanner
from .core.tokens.types import Model, Severity, Token
from .guard import Guard
from .shortcuts import (
    assert_clean,
    escape,
    quote,
    redact,
    scan,
    scan_chat,
    scrub,
    transform,
    transform_chat,
)

if TYPE_CHECKING:
    from .chat import RowCleaner
else:

    def __getattr__(name: str) -> type:
        """Import `RowCleaner` on first access, since `chat` would slow start-up."""
        if name != "RowCleaner":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .chat import RowCleaner

        return RowCleaner


__version__ = "0.1.0"

__all__ = [
    "ChatError",
    "ChatResult",
    "Finding",
    "Guard",
    "GuardError",
    "MissingExtraError",
    "Model",
    "ModelError",
    "NotTextError",
    "OptionError",
    "Report",
    "Result",
    "Rewriter",
    "RowCleaner",
    "Scanner",
    "Severity",
    "SpecialTokenError",
    "Token",
    "assert_clean",
    "escape",
    "quote",
    "redact",
    "scan",
    "scan_chat",
    "scrub",
    "transform",
    "transform_chat",
    "unescape",
]

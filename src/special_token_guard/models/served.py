"""Errors raised while reading a model from a running server. The readers are in `remote/`."""

from ..core.errors import ModelError
from ..core.tokens.types import Model


class ServerDownError(ModelError):
    """The server is unreachable, timed out, or is busy or still starting. Retry later."""


class ServerUnreachableError(ServerDownError):
    """No connection to the server could be made."""


class KeyRefusedError(ModelError):
    """The server requires an API key, or rejected the one that was sent."""


class SilentServerError(ModelError):
    """The server is running, but has no route that exposes this model's tokens."""


class UnsafeTemplateError(ModelError):
    """The template's `operation` can form a token from clean text. `model` has the known tokens."""

    def __init__(self, operation: str, model: Model) -> None:
        super().__init__(operation, model)
        self.operation = operation
        self.model = model

    def __str__(self) -> str:
        return (
            f"the chat template applies {self.operation!a:.60} to a request's text, which can form "
            "a control token that the guard cannot recognize; remove it from the template"
        )


class UnknownModelError(ModelError):
    """The server lists no model of that name."""


class NotLoadedError(ModelError):
    """A llama-server would have to load the model to describe it."""

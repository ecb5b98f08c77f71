"""llama-cpp-python: a chat handler that applies the proxy's policy around the model's own handler.

`Llama.create_chat_completion` passes its arguments to `Llama.chat_handler`, which renders the
prompt and tokenizes it with control tokens enabled. The responses have OpenAI's shape.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..core.errors import OptionError
from ..models import read_model
from ..policy.policy import Policy
from ..policy.response.document import edit_response
from ..policy.response.events import EventEditor
from ..policy.response.restoration import ResponseEditor

_ROUTE = "/v1/chat/completions"
_SERVER_TYPE = "llama-cpp-python"
# These arguments control sampling and are not JSON values. No template prints them.
_SAMPLER_ARGUMENTS = {"grammar", "logit_bias", "logits_processor"}


def guard_llama[T](llama: T, **options: Any) -> T:
    """Guard `create_chat_completion` of the `llama_cpp.Llama` instance `llama`, and return it.

    `llama` is modified, since a copy would load the model again. The guard has the tokens of its
    GGUF file and the default tokens. `options` are `mode`, `trusted_roles`, `quote`,
    `scrub_replies` and those of `Guard`. A second call replaces the options of the first.
    """
    instance: Any = llama
    if not (hasattr(instance, "model_path") and hasattr(instance, "chat_handler")):
        raise OptionError(f"llama must be a llama_cpp.Llama, got {type(llama).__name__}")
    policy = Policy(**options)
    guard = policy.guard.extended(read_model(Path(instance.model_path)))
    handler = instance.chat_handler
    instance.chat_handler = _GuardedChatHandler(
        policy.copy_for_model(guard, _SERVER_TYPE),
        handler.inner_handler if isinstance(handler, _GuardedChatHandler) else handler,
    )
    return llama


class _GuardedChatHandler:
    """Wraps `inner_handler`, or if that is None, the handler that `Llama.chat_format` names."""

    def __init__(self, policy: Policy, inner_handler: Callable[..., Any] | None) -> None:
        self._policy = policy
        self.inner_handler = inner_handler

    def __call__(self, *, llama: Any, **arguments: Any) -> Any:
        request = {k: v for k, v in arguments.items() if k not in _SAMPLER_ARGUMENTS}
        result = self._policy.apply_and_log(request, _ROUTE)
        handler = self.inner_handler or _get_format_handler(llama)
        response = handler(llama=llama, **(arguments | result.request))
        editor = self._policy.make_response_editor(result.escapes)
        if editor is None:
            return response
        if isinstance(response, dict):
            return edit_response(response, editor)
        return _edit_chunks(response, editor)


def _get_format_handler(llama: Any) -> Any:
    """Return the handler that `create_chat_completion` uses if `llama.chat_handler` is None."""
    from llama_cpp.llama_chat_format import get_chat_completion_handler

    template_handler = llama._chat_handlers.get(llama.chat_format)
    return template_handler or get_chat_completion_handler(llama.chat_format)


def _edit_chunks(chunks: Iterator[Any], editor: ResponseEditor) -> Iterator[Any]:
    event_editor = EventEditor(editor)
    for chunk in chunks:
        inserted_chunks, _ = event_editor.feed(chunk)
        yield from inserted_chunks
        yield chunk
    yield from event_editor.finish()

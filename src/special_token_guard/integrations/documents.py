"""Clean retrieved text and its metadata, both of which frameworks render into prompts."""

from typing import Any

from ..core.errors import ChatError, SpecialTokenError
from ..core.quoting import quote_text
from ..core.results import ChatResult
from ..policy.logging import Event
from ..policy.policy import Policy


class DocumentCleaner:
    """Takes `mode`, `quote` and the guard's options.

    `mode` defaults to "escape", since there is no response to restore.
    """

    def __init__(self, *, mode: str = "escape", **guard_options: Any) -> None:
        self._policy = Policy(mode=mode, **guard_options)
        self._rows = self._policy.guard.rows()

    def clean_document(self, text: str, metadata: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return `text` and `metadata` cleaned. Key order is kept, to identify renamed keys."""
        text, metadata = self._clean_tokens(text, metadata)
        if text and self._policy.quotes:
            text = quote_text(self._policy.guard.matcher, text)
        return text, metadata

    def _clean_tokens(self, text: str, metadata: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        traversable = metadata
        try:
            result = self._transform_document(text, traversable)
        except ChatError:
            traversable = {
                str(key): self._make_traversable(value) for key, value in metadata.items()
            }
            result = self._transform_document(text, traversable)
        findings, mode = result.findings, self._policy.mode
        if findings:
            if mode == "reject":
                raise SpecialTokenError(findings)
            Event.from_findings(mode, findings).log("document")
        if mode == "report" or not (findings or self._policy.restores_responses):
            return text, metadata
        members = zip(
            result.chat["metadata"].items(), traversable.values(), metadata.values(), strict=True
        )
        return result.chat["text"], {
            key: original if new == old else new for (key, new), old, original in members
        }

    def clean_joined_text(self, text: str) -> str:
        """Clean `text` joined from cleaned segments, without escaping or logging them twice."""
        if self._policy.mode == "report" or self._policy.guard.scan(text).clean:
            return text
        return self._clean_tokens(text, {})[0]

    def _transform_document(self, text: str, metadata: dict[str, Any]) -> ChatResult:
        row = {"text": text, "metadata": metadata}
        return self._rows.transform(row, mode=self._policy.text_mode)

    def _make_traversable(self, value: Any) -> Any:
        """Return `value`, or `str(value)` if the chat traversal does not support it."""
        try:
            self._rows.scan([value])
        except ChatError:
            return str(value)
        return value

"""Wrap a `TextStream` for the two APIs whose streamed text is not just a series of chunks."""

from typing import Any

from ...core.json_tree import get_object
from .restoration import TextStream


class ThinkingStream:
    """A stream for Anthropic's thinking, which must stay unedited if a signature follows.

    It buffers from the first edit until the signature arrives or the block ends.
    """

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._original = self._edited = ""
        self.is_signed = False

    def feed(self, chunk: str, last: bool = False) -> str:
        self._original += chunk
        self._edited += self._stream.feed(chunk, last)
        if last:
            output = self._original if self.is_signed else self._edited
        else:
            output = self._edited if self._original.startswith(self._edited) else ""
        self._original, self._edited = self._original[len(output) :], self._edited[len(output) :]
        return output


class SglangText:
    """The text of SGLang's `/generate`, of which each event has all so far or only the new part.

    A server flag selects which, so the second event decides. `output_ids` follows the same flag.
    """

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._original = self._edited = ""
        self._is_cumulative = True

    def edit_event(self, event: dict[str, Any]) -> str:
        """Return the edited `text` of `event`, cumulative if the original is."""
        text, meta_info, ids = (
            str(event["text"]),
            get_object(event, "meta_info"),
            event.get("output_ids"),
        )
        token_count = meta_info.get("completion_tokens")
        has_only_new_ids = (
            isinstance(ids, list) and isinstance(token_count, int) and len(ids) < token_count
        )
        if self._original and (has_only_new_ids or not text.startswith(self._original)):
            self._is_cumulative = False
        is_last = bool(meta_info.get("finish_reason"))
        if not self._is_cumulative:
            return self._stream.feed(text, is_last)
        self._edited += self._stream.feed(text[len(self._original) :], is_last)
        self._original = text
        return self._edited

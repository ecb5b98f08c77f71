"""Read gpt-oss's channel frames, which a server without a parser for them leaves in the content.

    <|channel|>analysis<|message|>Pick one.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

The frames are turn markers, which are never preserved. Escaping or deleting only them would make
the analysis a part of the answer, so the content of such a turn is its final channel: `Yes.`
"""

import re
from collections.abc import Iterable
from typing import Any

from .. import rules
from ..edits import Edit, apply_edits
from ..paths import RowTree, StringLocation

_TURN_STARTS = ("<|channel|>", "<|start|>assistant")
_HEADER_END = "<|message|>"
_MAX_HEADER_CHARACTERS = 256
_HEADER = re.compile(r"\s*(?:<\|start\|>assistant)?<\|channel\|>(analysis|commentary|final)\s*")
_BODY_END = re.compile(r"<\|(?:end|return|call)\|>")
_PARTIAL_BODY_END = re.compile(r"<(?:\|[a-z]{0,6}\|?)?\Z")
_MAX_BODY_END_CHARACTERS = len("<|return|>")


def remove_frames(tree: RowTree, locations: Iterable[StringLocation]) -> Any:
    """Return a copy of the request in which each framed turn among `locations` is its content.

    Returns None if no turn has frames with a final channel.
    """
    edits = []
    for location in locations:
        is_framed = location.text.lstrip().startswith(_TURN_STARTS) and not location.is_key
        if is_framed and rules.get_preserved_markup(location.context) == "structure":
            stream = ChannelFilter()
            content = stream.feed(location.text, last=True)
            edits += [Edit(location, content)] if stream.has_final_channel else []
    return apply_edits(tree, edits) if edits else None


class ChannelFilter:
    """Removes the frames and the analysis from a streamed turn that starts with a frame.

    From the first header that is not a plain channel, such as a call's, the text is unchanged.
    """

    def __init__(self) -> None:
        self._buffer = ""
        self._channel: str | None = None  # None in a header
        self._is_framed = True
        self.has_final_channel = False

    def feed(self, chunk: str, last: bool = False) -> str:
        text, position, output = self._buffer + chunk, 0, []
        while self._is_framed:
            if self._channel is None:
                window = text[position : position + _MAX_HEADER_CHARACTERS]
                header, header_end, _ = window.partition(_HEADER_END)
                if not header_end and not last and _may_be_header(window):
                    break
                match = _HEADER.fullmatch(header) if header_end else None
                self._is_framed = bool(match)
                if match:
                    self._channel = match[1]
                    self.has_final_channel |= self._channel == "final"
                    position += len(header + header_end)
                continue
            body_end = _BODY_END.search(text, position)
            search_start = max(position, len(text) - _MAX_BODY_END_CHARACTERS)
            stop = body_end or (None if last else _PARTIAL_BODY_END.search(text, search_start))
            end = stop.start() if stop else len(text)
            if self._channel != "analysis":
                output.append(text[position:end])
            position = body_end.end() if body_end else end
            if not body_end:
                break
            self._channel = None
        self._buffer = text[position:] if self._is_framed else ""
        return "".join(output) if self._is_framed else "".join(output) + text[position:]


def _may_be_header(text: str) -> bool:
    start = text.lstrip()
    return len(text) < _MAX_HEADER_CHARACTERS and any(
        start.startswith(prefix) or prefix.startswith(start) for prefix in _TURN_STARTS
    )

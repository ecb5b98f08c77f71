"""Edit one text of a response as it streams: remove leaked tokens, and restore escapes.

The result does not depend on how the text is split into chunks. A complete text is one chunk.

The client will send the response back as history, where an assistant's own markup is preserved. So
the text of a turn also passes through `turn_filter.py`.
"""

import json
import re
from bisect import bisect_right
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Protocol

from ...chat.markup.channels import ChannelFilter
from ...core.json_syntax import ESCAPE_PATTERN, HIGH_SURROGATE_PATTERN, decode_string, encode_string
from ...core.matching.matcher import Matcher
from ...core.streams import Rewriter
from ..request import spellings
from ..request.escapes import Escapes
from .turn_filter import Segment, TurnFilter

_JSON_TRUNCATED = re.compile(rf"(?:{HIGH_SURROGATE_PATTERN})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z")
# A high surrogate at the end of the text may still get its second half.
_JSON_CHARACTER = re.compile(rf'[^"\\]|(?!{_JSON_TRUNCATED.pattern}){ESCAPE_PATTERN}')
_CHARACTER, _TRUNCATED = re.compile(".", re.DOTALL), re.compile(r"\Z")
# If every escape ends with a semicolon, a step may cover the characters up to the next one.
_RUN = re.compile("[^;]{1,16};?|;")
_JSON_RUN = re.compile(rf'[^;"\\]{{1,16}};?|{_JSON_CHARACTER.pattern}')

# The delimiters to search for in plain text, in JSON between strings, and in a JSON string. In a
# string, Go writes `&` as an escape, which may span two chunks. Other JSON escapes are skipped.
_IN_TEXT = re.compile("&")
_IN_JSON = re.compile('["&]')
_IN_STRING = re.compile(r'["&]|\\(?:u0026|(?:u(?:0(?:02?)?)?)?\Z|(?P<other>.))', re.DOTALL)


class TextKind(Enum):
    """The kind of a string in a response, which decides how it is checked as history."""

    TURN = auto()  # the assistant's own text, whose markup is preserved
    UNKNOWN = auto()  # in a response of an unknown shape: restored like TURN, but not scrubbed
    OTHER_PROSE = auto()  # reasoning and other prose, where all tokens are escaped again
    DATA = auto()  # a value for a tool, or a document that is quoted: always exact
    ARGUMENTS = auto()  # DATA, as JSON text


class TextStream(Protocol):
    def feed(self, chunk: str, last: bool = False) -> str:
        """Consume `chunk`, and return the edited text that later chunks cannot change."""


class ResponseEditor:
    """Creates the streams that edit the texts of one response.

    `leak_matcher` finds the tokens to remove. With `is_assistant_trusted`, a token in the
    assistant's prose would not be escaped in the next request, so it is not restored.
    """

    def __init__(
        self,
        escapes: Escapes,
        matcher: Matcher,
        leak_matcher: Matcher | None = None,
        is_assistant_trusted: bool = False,
        preserves_signatures: bool = True,
        is_file_download: bool = False,
    ) -> None:
        self.escapes = escapes
        self.preserves_signatures = preserves_signatures
        self.is_file_download = is_file_download
        self._sorted_escapes = sorted(escapes.originals)
        self.has_only_semicolon_ends = all(escape[-1] == ";" for escape in escapes.originals)
        self._matcher = matcher
        self.leak_matcher = leak_matcher
        self._is_assistant_trusted = is_assistant_trusted

    def open_stream(self, kind: TextKind) -> TextStream:
        is_data = kind in (TextKind.DATA, TextKind.ARGUMENTS)
        is_json = kind is TextKind.ARGUMENTS or (
            kind is TextKind.TURN and self.escapes.expects_json
        )
        turn_filter = None
        if not is_data and (self._is_assistant_trusted or kind is not TextKind.OTHER_PROSE):
            turn_filter = TurnFilter(self._matcher, self.escapes, self._is_assistant_trusted)
        stream: TextStream = _Restorer(self, is_json, turn_filter)
        if self.leak_matcher and kind in (TextKind.TURN, TextKind.OTHER_PROSE):
            # Scrub before restoring: a restored token is the user's own text, not a leak.
            stream = _ChainedStream(Rewriter(self.leak_matcher, "scrub"), stream)
            stream = _ChainedStream(ChannelFilter(), stream) if kind is TextKind.TURN else stream
        return stream

    def edit_text(self, text: str, kind: TextKind) -> str:
        if not self.leak_matcher and "&" not in text and r"\u0026" not in text:
            return text
        return self.open_stream(kind).feed(text, last=True)

    def shift_offset(self, text: str, offset: int, kind: TextKind) -> int:
        """Convert `offset` in `text` to the corresponding offset in the edited text."""
        before = text[:offset]
        return offset + len(self.edit_text(before, kind)) - len(before)

    def get_original(self, escape: str) -> str:
        """Return the text that `escape` stands for, or "" if it is not an escape."""
        escapes = self.escapes
        if (original := escapes.originals.get(escape)) or not escape.endswith(";"):
            return original or ""
        if escapes.has_stored_history:
            return spellings.decode_stateless(escape, self._matcher)
        lookalike = spellings.LOOKALIKE.match(escape)
        if not escapes.originals or not lookalike or lookalike[0] in escapes.lookalikes:
            return ""
        return spellings.decode_derived(escape, self._matcher, self._piped_families)

    def has_longer_escape(self, prefix: str) -> bool:
        """Whether `prefix` may be a proper prefix of an escape."""
        escapes = self._sorted_escapes
        index = bisect_right(escapes, prefix)
        if index < len(escapes) and escapes[index].startswith(prefix):
            return True
        is_restoring = bool(escapes) or self.escapes.has_stored_history
        return is_restoring and spellings.may_start_escape(prefix)

    @cached_property
    def _piped_families(self) -> frozenset[str]:
        return spellings.list_piped_families(self.escapes.originals.values())


class _ChainedStream:
    def __init__(self, first: TextStream, second: TextStream) -> None:
        self._first, self._second = first, second

    def feed(self, chunk: str, last: bool = False) -> str:
        return self._second.feed(self._first.feed(chunk, last), last)


class _IncompleteEscape(Exception):
    """The text ends in what may be the start of an escape."""


class _Restorer:
    """Restores the request's escapes and keeps all other text. JSON text stays valid."""

    def __init__(
        self, editor: ResponseEditor, is_json: bool, turn_filter: TurnFilter | None
    ) -> None:
        self._editor = editor
        self._delimiters = _IN_JSON if is_json else _IN_TEXT
        self._turn_filter = turn_filter
        self._buffer = ""

    def feed(self, chunk: str, last: bool = False) -> str:
        text, self._buffer = self._buffer + chunk, ""
        segments: list[Segment] = []
        copied_end = position = 0
        while delimiter := self._delimiters.search(text, position):
            start, position = delimiter.span()
            if delimiter[0] == '"':
                self._delimiters = _IN_JSON if self._delimiters is _IN_STRING else _IN_STRING
            elif not delimiter.lastgroup:
                try:
                    end, escape, original = self._match_longest_escape(text, start, last)
                except _IncompleteEscape:
                    text, self._buffer = text[:start], text[start:]
                    break
                if original:
                    segments += (
                        Segment(text[copied_end:start]),
                        self._make_segment(escape, original),
                    )
                    copied_end = position = end
        segments.append(Segment(text[copied_end:]))
        if self._turn_filter:
            return self._turn_filter.feed(segments, last)
        return "".join([segment.text for segment in segments])

    def _make_segment(self, escape: str, original: str) -> Segment:
        is_readable = not escape.startswith(spellings.EXACT_PREFIX)
        is_taught = is_readable and self._editor.escapes.has_stored_history
        if self._delimiters is _IN_STRING:
            return Segment(encode_string(original), _obfuscate_in_json(original), is_taught)
        return Segment(original, escape, is_taught)

    def _match_longest_escape(self, text: str, start: int, last: bool) -> tuple[int, str, str]:
        """Return the end, spelling and original text of the longest escape at `start`, if any."""
        in_string = self._delimiters is _IN_STRING
        truncated = _JSON_TRUNCATED if in_string else _TRUNCATED
        if self._editor.has_only_semicolon_ends:
            step = _JSON_RUN if in_string else _RUN
        else:
            step = _JSON_CHARACTER if in_string else _CHARACTER
        longest, candidate, position = (start, "", ""), "", start
        is_short_prefix, original = False, ""
        while True:
            next_match = step.match(text, position)
            if not (next_match or last) and truncated.match(text, position):
                raise _IncompleteEscape
            unit = next_match[0] if next_match else ""  # characters, or one JSON escape
            characters = decode_string(unit) if in_string and unit[:1] == "\\" else unit
            if is_short_prefix and not characters[:1].isalnum():
                longest = position, candidate, original
            if not next_match:
                return longest
            candidate, position = candidate + characters, next_match.end()
            original = self._editor.get_original(candidate)
            is_short_prefix = bool(original and spellings.SHORT_PREFIX.fullmatch(original))
            is_short_prefix &= not self._editor.escapes.has_stored_history
            if original and not is_short_prefix:
                longest = position, candidate, original
            if not (is_short_prefix or self._editor.has_longer_escape(candidate)):
                return longest


@lru_cache(maxsize=1024)
def _obfuscate_in_json(text: str) -> str:
    """Encode `text` with JSON escapes, so that it has the same value but contains no token."""
    segments = []
    for index, character in enumerate(text):
        if index and character.isalnum():
            segments.append(character)
        elif character.isascii():
            segments.append(f"\\u{ord(character):04x}")
        else:
            segments.append(json.dumps(character)[1:-1])
    return "".join(segments)

"""Allocate the escapes of one request, so that exactly those are restored in its response.

An *escape* is the spelling that goes upstream in place of a token. A *lookalike* is text of the
user's own that has the same shape. One spelling must mean one thing in a request, or a model that
copies it could not be understood. And a message must go upstream the same in every turn, or the
server's prompt cache is lost. Both hold if a spelling belongs to its first use:

    the client sends        upstream gets
    1. &lt;a&gt;            &lt;a&gt;               a lookalike, and the first to use that spelling
    2. <a> <b>              &#0060;a&#0062;         so this token takes another,
                            &lt;b&gt;               and this one the usual spelling,
    3. &lt;b&gt;            &#0038;lt;b&gt;         which a later lookalike must then avoid

Here `<a>` and `<b>` stand for tokens. Nothing is kept between requests: each brings its history.
If the server stores the history instead, the spellings are those of `spellings.py`. The chat
traversal decides what is escaped. This module only chooses between harmless spellings.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...chat import Edit, RowEdits, arguments, rules
from ...core.entities import shift_replacements, splice, unescape
from ...core.json_syntax import DepthError, decode_string, encode_string
from ...guard import Guard
from ..errors import RequestError
from .spellings import (
    EXACT_PAIR,
    EXACT_PREFIX,
    LOOKALIKE,
    SHORT_PREFIX,
    decode_stateless,
    is_markup_tag,
)

MAX_ESCAPES = 50_000  # distinct escapes in one request

_AMPERSAND = "&#0038;"
_XML_TAG = re.compile(r"<(?P<slash>/)?(?P<name>[\w:]+)>")
_TAG_OR_LOOKALIKE = re.compile(f"{EXACT_PAIR.pattern}|{LOOKALIKE.pattern}")
# A doubled backslash is matched too, so that its second half does not start a JSON escape.
_LOOKALIKE_IN_JSON = re.compile(
    r"\\\\|(?:&|\\u0026)(?:#00[0-9]{1,7}|(?:lt|#91);"
    r'(?:[^&\s\\"]|\\/|\\u(?!0026)[0-9a-fA-F]{4}){1,126}(?:&|\\u0026)(?:gt|#93));'
)


class Escapes(NamedTuple):
    """The state of a request that is needed to restore its response."""

    originals: Mapping[str, str] = {}  # from each escape, which starts with `&`, to its text
    documents: Sequence[str] = ()  # Anthropic's, as sent: citations give offsets into them
    expects_json: bool = False  # the response's text is JSON
    prefill: str = ""  # a final assistant message, which the response continues
    taught_tags: frozenset[str] = frozenset()  # names of markup that is escaped again on replay
    lookalikes: Collection[str] = ()  # the user's own text, sent as it was
    has_stored_history: bool = False  # the response may have stateless escapes of other requests


class _TextTraits(NamedTuple):
    """The properties of one string that affect its escapes."""

    is_json: bool  # it is JSON text that a server or the client decodes
    is_arguments: bool  # of a call, in whose JSON text a server decodes escaped tokens too
    is_in_turn: bool  # an assistant wrote it
    is_teaching: bool  # it is system or user text, which can teach markup


def allocate_escapes(
    row_edits: RowEdits, guard: Guard, expects_json: bool, is_stateless: bool
) -> tuple[list[Edit], Escapes]:
    """Give the edits of `reversible` mode unambiguous escapes. Returns the new edits and those."""
    allocator = _StatelessAllocator(guard) if is_stateless else _EscapeAllocator(guard)
    edits = row_edits.edits
    if len(edits) > 1:  # History grows with each turn, so the tools and the system prompt go first.
        edits = sorted(edits, key=lambda edit: rules.is_history(edit.path))
    respelled = [edit.with_cleaned(_respell_edit(edit, allocator, expects_json)) for edit in edits]
    # A model that reads one tag of a pair writes the other in the same spelling.
    for escape, original in list(allocator.originals.items()):
        if tag := _XML_TAG.fullmatch(original):
            allocator.reserve_partner(escape, tag["name"], is_closer=not tag["slash"])
    return respelled, Escapes(allocator.originals, lookalikes=allocator.lookalikes)


def _respell_edit(edit: Edit, allocator: _EscapeAllocator, expects_json: bool) -> str:
    """Return the text to send upstream for `edit`."""
    context = edit.context
    is_arguments = context.is_call_arguments
    is_in_turn = rules.get_preserved_markup(context) == "structure"
    is_json = (is_arguments or (expects_json and is_in_turn)) and _is_parsable_json(edit.text)
    traits = _TextTraits(is_json, is_arguments, is_in_turn, rules.can_teach_markup(context))
    if edit.matches:
        return allocator.escape_findings(edit, traits)
    if context.is_signed:
        return edit.text
    respelled = allocator.escape_lookalikes(edit.text, traits)
    # The traversal marks every lookalike that it may change. If it did not, the role is trusted.
    return respelled if edit.cleaned != edit.text or is_json else edit.text


def _is_parsable_json(text: str) -> bool:
    try:
        return arguments.is_json(text)
    except DepthError:
        return False


class _EscapeAllocator:
    """Assigns each spelling to the token or lookalike that uses it first."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.originals: dict[str, str] = {}
        self._allocated: dict[tuple[str, str, bool], str] = {}  # by `_allocate_escape`'s arguments
        # Two spellings conflict if they start with the same lookalike.
        self._used_by_escapes: set[str] = set()
        self.lookalikes: set[str] = set()

    def escape_findings(self, edit: Edit, traits: _TextTraits) -> str:
        """Return the text of `edit` with its findings and lookalikes escaped."""
        text, segments, position = edit.text, [], 0
        for start, end, preferred, token in _iter_escaped_spans(edit):
            segments.append(self.escape_lookalikes(text[position:start], traits))
            if start == end:  # the suffix that keeps a key unique
                escape = preferred
            elif traits.is_json:
                escape = self._allocate_json_escape(preferred, text[start:end], token, traits)
            else:
                escape = self._allocate_escape(preferred, text[start:end], traits.is_teaching)
            segments.append(escape)
            position = end
        return "".join([*segments, self.escape_lookalikes(text[position:], traits)])

    def reserve_partner(self, escape: str, name: str, is_closer: bool) -> None:
        """Allocate the other tag `name` of the pair that has `escape`, if its spelling is free."""
        old, new = (name, f"/{name}") if is_closer else (f"/{name}", name)
        partner = escape.replace(f";{old}&", f";{new}&")
        if partner != escape and partner not in self.lookalikes:
            self.originals.setdefault(partner, f"<{new}>")

    def escape_lookalikes(self, text: str, traits: _TextTraits) -> str:
        """Escape each lookalike in `text` whose spelling is allocated, and reserve the rest."""
        if traits.is_json:
            return _LOOKALIKE_IN_JSON.sub(self._escape_lookalike, text)
        if "&" not in text:
            return text
        if traits.is_in_turn:
            return _TAG_OR_LOOKALIKE.sub(self._escape_unless_withheld, text)
        return LOOKALIKE.sub(self._escape_lookalike, text)

    def _escape_unless_withheld(self, match: re.Match[str]) -> str:
        """Keep a tag that an earlier response left escaped, so the model reads what it wrote."""
        escape = match[0]
        is_user_text = _AMPERSAND + _get_first_lookalike(escape)[1:] in self.originals
        original = "" if is_user_text else self.originals.get(escape, "")
        if original and is_markup_tag(original, self._guard.matcher):
            return escape
        return LOOKALIKE.sub(self._escape_lookalike, escape)

    def _escape_lookalike(self, match: re.Match[str]) -> str:
        lookalike = decode_string(match[0]) if "\\" in match[0] else match[0]
        if self._is_taken(lookalike):
            escape = self._allocate_escape(_AMPERSAND + lookalike[1:], lookalike, False)
            return encode_string(escape) if "\\" in match[0] else escape
        self.lookalikes.add(lookalike)
        return match[0]

    def _is_taken(self, lookalike: str) -> bool:
        return lookalike in self._used_by_escapes

    def _is_available(self, escape: str, original: str, is_teaching: bool) -> bool:
        is_free = self.originals.get(escape, original) == original
        return is_free and _get_first_lookalike(escape) not in self.lookalikes

    def _allocate_json_escape(
        self, preferred: str, source_text: str, token: str, traits: _TextTraits
    ) -> str:
        """Allocate an escape for the decoded value of `source_text`, as servers decode it."""
        try:
            preferred, original = decode_string(preferred), decode_string(source_text)
        except ValueError:  # the finding is outside a JSON string
            return self._allocate_escape(preferred, source_text, traits.is_teaching)
        if traits.is_arguments and original == token and original != source_text:
            normalized = self._guard.transform(original, "reversible").text
            preferred = normalized if normalized.startswith("&") else preferred
        return encode_string(self._allocate_escape(preferred, original, traits.is_teaching))

    def _allocate_escape(self, preferred: str, original: str, is_teaching: bool) -> str:
        """Return the escape of `original`: `preferred` if it is free, or else a fallback."""
        if allocated := self._allocated.get((preferred, original, is_teaching)):
            return allocated
        if len(self.originals) >= MAX_ESCAPES:
            message = f"the request holds over {MAX_ESCAPES:,} different spellings of tokens"
            raise RequestError(message, "control_token")
        for escape in _iter_spellings(preferred, original):
            if self._is_available(escape, original, is_teaching):
                break
        self._used_by_escapes.add(_get_first_lookalike(escape))
        self.originals.setdefault(escape, original)
        self._allocated[preferred, original, is_teaching] = escape
        return escape


class _StatelessAllocator(_EscapeAllocator):
    """Uses only spellings that `decode_stateless` decodes, whatever came earlier."""

    def _is_taken(self, lookalike: str) -> bool:
        return bool(decode_stateless(lookalike, self._guard.matcher))

    def _is_available(self, escape: str, original: str, is_teaching: bool) -> bool:
        matcher = self._guard.matcher
        is_readable = not escape.startswith(EXACT_PREFIX)
        if is_readable and not is_teaching and is_markup_tag(original, matcher):
            return False
        decoded = LOOKALIKE.sub(lambda m: decode_stateless(m[0], matcher) or m[0], escape)
        return decoded == original


def _get_first_lookalike(escape: str) -> str:
    return (LOOKALIKE.match(escape) or [escape])[0]


def _iter_spellings(preferred: str, original: str) -> Iterator[str]:
    """Yield escapes of `original`, the most readable first. `unescape` decodes each."""
    yield preferred
    if not preferred.startswith(EXACT_PREFIX) and unescape(preferred) == original:
        yield _to_numeric_entity(original[0]) + original[1:-1] + _to_numeric_entity(original[-1])
    yield "".join(map(_to_numeric_entity, original))


def _to_numeric_entity(character: str) -> str:
    return f"&#00{ord(character)};"


def _iter_escaped_spans(edit: Edit) -> Iterator[tuple[int, int, str, str]]:
    """Yield the start, end, preferred spelling and token of each span that becomes an escape.

    Overlapping findings form one span, whose token is "". A span starts at its first entity.
    """
    text, replacements = edit.text, edit.replacements
    ranges = [
        (finding.index, finding.index + finding.length, finding.spelling)
        for finding in edit.findings
    ]
    # A replacement must never be lost, even one that no finding accounts for.
    ranges += [(start, end, "") for start, end, new in replacements if new != _AMPERSAND]
    spans: list[tuple[int, int, str]] = []
    for start, end, token in sorted(ranges, key=lambda span: (span[0], -span[1])):
        if not spans or start >= spans[-1][1]:
            spans.append((start, end, token))
        elif token or end > spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1]), ""
    for index, (start, end, token) in enumerate(spans, 1):
        # A short prefix is not restored before a letter, so its escape includes that letter.
        limit = spans[index][0] if index < len(spans) else len(text)
        while end < limit and text[end].isalnum() and SHORT_PREFIX.fullmatch(text, start, end):
            end += 1
        first = bisect_left(replacements, (start, start + 1))
        if first < len(replacements) and replacements[first][:2] == (start, end):
            preferred = replacements[first][2]
        else:
            last = bisect_left(replacements, (end, end + 1))
            inside = [(low, high, new) for low, high, new in replacements[first:last] if low < high]
            preferred = splice(text[start:end], shift_replacements(inside, -start))
        if start == end:
            yield start, end, replacements[first - 1][2], ""
        elif (offset := preferred.find("&")) >= 0:
            yield start + offset, end, preferred[offset:], token

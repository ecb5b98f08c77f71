"""Tells markup that is well formed from a token that is merely present.

A program writes markup in fixed positions: a conversation starts with its first turn, a separator
has its own line, and a reasoning block is closed. A stray token is quoted or in mid-sentence, and a
forged turn first has to close the turn that it is in. `intended_markup.py` counts the results.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ...chat import Edit
from ...chat.markup import MARKUP_KINDS, find_structural_tags, get_tag_name
from ...chat.markup.structure import CALL_BODY
from ...chat.markup.tags import is_exact_match, parse_tag
from ...chat.rules import canonicalize_role
from ...core.results import Match
from ..results import RewriteStats, TokenUse

_TURN_KINDS = frozenset({"header", "turn", "text-marker"})
_FRAME_KINDS = _TURN_KINDS | {"boundary", "fim"}
_MAX_MATCHES = 200  # that are examined in one string or chunk
_CONTEXT_CHARACTERS = 80  # read on each side of a match
_NEXT_WORD = re.compile(r" +\w")  # after a tag that a sentence mentions
_FENCED_BLOCK = re.compile(r"^ *```.*?(?:^ *```|\Z)", re.MULTILINE | re.DOTALL)
_QUOTES = "`\"'"


def _select_exact(text: str, matches: Iterator[Match]) -> list[Match]:
    """Returns the first `matches` that are complete and not obfuscated."""
    return [match for match in islice(matches, _MAX_MATCHES) if is_exact_match(text, match)]


def _is_closer(match: Match) -> bool:
    return parse_tag(match.spelling)[1]


def _is_at_start(text: str, match: Match) -> bool:
    return match.start < _CONTEXT_CHARACTERS and not text[: match.start].strip("\ufeff \t\r\n")


def _is_at_end(text: str, match: Match) -> bool:
    return len(text) - match.end < _CONTEXT_CHARACTERS and not text[match.end :].strip()


def is_conversation(text: str, matches: Sequence[Match]) -> bool:
    """Whether `text` is a rendered conversation: two or more turns, from its first character."""
    turns = [match for match in matches if match.token.kind in _TURN_KINDS]
    if len(turns) < 2 or not _is_at_start(text, matches[0]):
        return False
    header_count = sum(match.token.kind == "header" for match in turns)
    return header_count != 1 and not _is_closer(turns[0])


def _is_framed(text: str, matches: Sequence[Match]) -> bool:
    """Whether `text` is between two boundary tokens or result tags, or is an infilling sample."""
    first, last = matches[0], matches[-1]
    if first is last or not _is_at_start(text, first):
        return False
    if first.token.kind == last.token.kind in ("boundary", "tool-result"):
        return _is_at_end(text, last)
    return sum(match.token.kind == "fim" for match in matches) >= 3


def _find_blocks(text: str, matches: Sequence[Match]) -> list[Match]:
    """Returns the tags of the reasoning blocks and calls in `text` that are not mentions."""
    if not any(match.token.kind in MARKUP_KINDS for match in matches):
        return []
    tags = find_structural_tags(text, matches)
    spellings = {tag.spelling for tag in tags}
    is_closed = len(set(map(get_tag_name, spellings))) < len(spellings)
    return tags if is_closed else _find_calls(text, tags)


def _drop_fenced(text: str, matches: Sequence[Match]) -> Sequence[Match]:
    """Returns the `matches` that are outside Markdown code blocks."""
    if matches:
        for block in _FENCED_BLOCK.finditer(text) if "```" in text else ():
            if block.start() > matches[-1].start:
                break
            if not (matches := [m for m in matches if not block.start() < m.start < block.end()]):
                break
    return matches


def _find_calls(text: str, matches: Sequence[Match]) -> list[Match]:
    """Returns the tool-call tags among `matches` if an unquoted one is followed by a call."""
    tags = _drop_fenced(text, [match for match in matches if match.token.kind == "tool-call"])
    has_call = any(
        CALL_BODY.match(text, tag.end, tag.end + _CONTEXT_CHARACTERS)
        and not _NEXT_WORD.match(text, tag.end)
        and not text.endswith(tuple(_QUOTES), 0, tag.start)
        and not _is_closer(tag)
        for tag in tags
    )
    return list(tags) if has_call else []


def get_scope(edit: Edit) -> str:
    """Returns the role or field of `edit`, which must have a finding."""
    return edit.findings[0].scope or ""


def count_row_structure(
    edits: Sequence[Edit], stats: RewriteStats, get_scope: Callable[[Edit], str] = get_scope
) -> None:
    """Adds the well-formed markup in one row's `edits` to `stats`, once for each use."""
    well_formed: dict[TokenUse, int] = {}
    conversations: dict[TokenUse, int] = {}
    calls: dict[TokenUse, int] = {}
    for edit in edits:
        text = edit.text
        if edit.is_key or not (matches := _select_exact(text, iter(edit.matches))):
            continue
        role = edit.context.role and canonicalize_role(edit.context.role)
        counts = [well_formed]
        if role == "assistant":  # its blocks are not edited, so these tags are in a sentence
            matches = _find_calls(text, matches)
            counts.append(calls)
        elif not role and is_conversation(text, matches):
            counts.append(conversations)
        elif not _is_framed(text, matches):
            placeholders = [
                match
                for match in matches
                if match.token.kind == "media"
                and (_is_at_start(text, match) or _is_at_end(text, match))
            ]
            may_have_blocks = role not in ("user", "tool")
            blocks = may_have_blocks and (_find_blocks(text, matches) or _find_calls(text, matches))
            matches = placeholders + (blocks or [])
        for match in matches:
            use = TokenUse(get_scope(edit), match.spelling, match.token.kind)
            for count in counts:
                count[use] = 1
    if well_formed:
        stats.well_formed_counts.update(well_formed)
        stats.conversation_counts.update(conversations)
        stats.inline_call_counts.update(calls)


def count_text_structure(
    text: str, found: Sequence[Match], is_file_start: bool, stats: RewriteStats
) -> None:
    """Adds the well-formed markup among the matches `found` in a chunk of text to `stats`."""
    matches = _drop_fenced(text, _select_exact(text, iter(found)))
    if is_file_start and is_conversation(text, matches):
        stats.conversation_counts.update(dict.fromkeys(map(_get_text_use, matches), 1))
    blocks = set(_find_blocks(text, matches))
    turns = [match for match in matches if match.token.kind in _TURN_KINDS]
    is_forged = is_file_start and bool(turns) and _is_closer(turns[0])
    # In mid-line, an opening and a closing boundary token are HTML's strikethrough.
    names = Counter(map(get_tag_name, {match.spelling for match in matches}))
    is_rendered = False  # a line has started with a frame token, so later ones close or continue it
    for match in matches:
        before = text[max(0, match.start - _CONTEXT_CHARACTERS) : match.start]
        after = text[match.end : match.end + _CONTEXT_CHARACTERS]
        starts_line = not before.rpartition("\n")[2].strip("\ufeff")
        ends_line = not after.partition("\n")[0].strip()
        kind = match.token.kind
        is_quoted = before.endswith(tuple(_QUOTES)) and after.startswith(before[-1])
        is_joined = not (before[-1:].isspace() or after[:1].isspace() or is_quoted)
        is_rendered = is_rendered or (starts_line and kind in _FRAME_KINDS and not ends_line)
        is_unpaired = names[get_tag_name(match.spelling)] == 1
        if is_forged and kind in _TURN_KINDS:
            continue
        if starts_line and ends_line and kind not in MARKUP_KINDS:
            stats.separator_counts[_get_text_use(match)] += 1
        elif (
            match in blocks
            or (is_rendered and kind in _FRAME_KINDS and not is_quoted)
            or (kind == "boundary" and is_unpaired and (ends_line or is_joined))
        ):
            stats.well_formed_counts[_get_text_use(match)] += 1


def _get_text_use(match: Match) -> TokenUse:
    return TokenUse("", match.spelling, match.token.kind)

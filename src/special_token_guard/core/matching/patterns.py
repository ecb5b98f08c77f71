"""Generate the prefilter's regular expressions from the automaton's transitions.

The pattern for what follows an anchor simulates the automaton while characters are plain, and
matches as soon as it cannot rule a token out: at a complete token, at a character that is not
plain, at the end of the text, or at the depth limit. For the tokens `<s>` and `<eos>`, the pattern
after `<` is roughly

    s(?:>|X)  |  e(?:o(?:s(?:>|X)|X)|X)  |  /(?:t(?:h(?:i|X)|X)|...|X)  |  X

where X is any character that is not plain, or the end. The third alternative is the stripped
directive `/think`, which may occur inside a token. So `<span>` and `</td>` are ruled out, and `<s`,
U+200B, `>` is a candidate.

These alternatives use no look-around, so they mean the same to `re` and to Hyperscan.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cache

from .automaton import Automaton
from .normalization import SHORT_ESCAPES, iter_escape_spellings
from .trie import Node

# Deeper patterns would rule out little more, and compile slowly.
_MAX_DEPTH = 5  # characters after the anchor
_MAX_DIRECTIVE_DEPTH = 3  # inside a directive, tracked only right after the anchor
MAX_PATTERN_MATCH_BYTES = 4 + _MAX_DEPTH + 3  # a non-ASCII anchor, the depth, a non-ASCII character
_DISTINCTIVE_PREFIXES = {"<|"}  # rare in clean text, and the prefix of hundreds of tokens
_FOUR_BYTES_OR_INVALID = (
    r"[\x80-\xc1\xf0-\xff]|\xe0[\x80-\x9f]|\xed[\xa0-\xbf]"
    r"|(?:[\xc2-\xef]|[\xe0-\xef][\x80-\xbf])[^\x80-\xbf]"
)

# The automaton's state: each thread's node and open directives.
type _Threads = frozenset[tuple[Node, str]]


class PatternBuilder:
    """Builds patterns for `str`, or with `utf8` for bytes.

    No match of a bytes pattern is longer than `MAX_PATTERN_MATCH_BYTES`.
    """

    def __init__(self, automaton: Automaton, utf8: bool = False) -> None:
        self._automaton = automaton
        self._utf8 = utf8
        # An end-of-text assertion would slow Hyperscan, so its input ends in a NUL instead.
        self._or_end = "" if utf8 else r"|\Z"
        self._fallback_pattern = (
            _format_negated_class(automaton.plain_characters - automaton.directive_initials)
            + self._or_end
        )
        self._get_continuation = cache(self._build_continuation)

    def compile_candidate_pattern(self, anchor: str, anchors: Iterable[str]) -> re.Pattern[str]:
        """Return the pattern for `re` that matches at each candidate of `anchor`.

        A match consumes only the anchor, so it hides no other. Group 1 is the snippet.
        """
        following = "|".join(self.build_alternatives(anchor, anchors))
        return re.compile(
            f"{re.escape(anchor)}{self._build_rejections(anchor)}(?={following})"
            f"(?<=(?=(.{self._build_snippet_pattern(anchor)})).)",
            re.S,
        )

    def build_alternatives(self, anchor: str, anchors: Iterable[str]) -> list[str]:
        """Return patterns, one of which matches after `anchor` wherever it starts a token."""
        if anchor == "\\":
            return self._build_escape_alternatives(anchors)
        threads = self._advance_threads([(self._automaton.root, "")], anchor)
        if threads is None:
            return [""]
        letters = self._get_plain_letters(threads)
        distinctive = {letter for letter in letters if anchor + letter in _DISTINCTIVE_PREFIXES}
        non_plain = _format_negated_class(self._automaton.plain_characters)
        # Most false positives would occur here, so non-ASCII characters are distinguished too.
        (node, open_directives), *others = threads
        if (
            not (others or open_directives)
            and (non_ascii := self._automaton.find_next_non_ascii(node)) is not None
        ):
            non_plain = self._build_non_plain_pattern(threads, non_ascii)
        return [
            *map(re.escape, distinctive),
            *self._build_letter_alternatives(threads, letters - distinctive, 0),
            non_plain + self._or_end,
        ]

    def _build_rejections(self, anchor: str) -> str:
        """Return look-aheads for `re` that rule out most text after `anchor` in one step each.

        They reject nothing that `build_alternatives` matches, and make HTML a third faster.
        """
        if anchor == "\\":
            return ""
        plain = self._automaton.plain_characters
        rejections = ""
        for prefix in ("", *sorted(self._automaton.directive_initials & plain)):
            threads: _Threads | None = frozenset([(self._automaton.root, "")])
            for character in anchor + prefix:
                threads = threads and self._advance_threads(threads, character)
            if threads and (dead_ends := plain - self._get_plain_letters(threads)):
                rejections += f"(?!{re.escape(prefix)}{_format_class(dead_ends)})"
        return rejections

    def _build_snippet_pattern(self, anchor: str) -> str:
        """Return a pattern for the token after `anchor`. A wrong guess costs a cache miss."""
        get_forms = self._automaton.get_normalized_forms
        initial = get_forms(anchor)[-1][:1]
        spellings = [t.text for t in self._automaton.tokens if initial in get_forms(t.text[0])]
        if not spellings:
            return ""
        closer = Counter(text[-1] for text in spellings).most_common(1)[0][0]
        literals = sorted(spellings, key=len, reverse=True) if len(spellings) < 32 else []
        # This keeps the snippet of a false positive short, so that it is cached like any other.
        letters = re.escape(
            "".join(sorted(set("".join(spellings)).union("0123456789") - {closer, anchor}))
        )
        return f"(?:{''.join(re.escape(text[1:]) + '|' for text in literals)}[{letters}]{{0,48}}.?)"

    def _build_non_plain_pattern(self, threads: _Threads, non_ascii: set[str]) -> str:
        """Return a pattern for what can advance `threads` and is not plain, given `non_ascii`."""
        plain = self._automaton.plain_characters
        controls = set(map(chr, range(128))) - plain - {"\\"}
        # JSON text is full of `>\n` and `[\"`, so the letter of a short escape is checked too.
        dead_ends = {
            letter
            for letter, decoded in SHORT_ESCAPES.items()
            if not self._automaton.has_backslash_spelling
            and self._advance_threads(threads, decoded) == frozenset()
        }
        escape = r"\\" + (f"(?:{_format_negated_class(dead_ends)}{self._or_end})" * bool(dead_ends))
        wide = (
            _format_utf8_class(non_ascii) if self._utf8 else f"[{format_unicode_ranges(non_ascii)}]"
        )
        # A coloured log has ESC after many a `]`, so the character after such padding is checked
        # too. NUL is left out, since it also marks the end of Hyperscan's input.
        padding = {c for c in controls - {"\0"} if self._advance_threads(threads, c) == threads}
        following = _format_negated_class(plain - self._get_plain_letters(threads)) + self._or_end
        padded = f"{_format_class(padding)}(?:{following})|" if padding else ""
        return f"{padded}{_format_class(controls - padding)}|{escape}|{wide}"

    def _build_escape_alternatives(self, anchors: Iterable[str]) -> list[str]:
        """Return patterns for the rest of a JSON escape that encodes an anchor or is truncated."""
        if "\\" in self._automaton.root.edges:
            return [""]
        escapes = {escape for anchor in anchors for escape in iter_escape_spellings(anchor)}
        codes = sorted(escape[1:] for escape in escapes if len(escape) > 1)
        # Of a run of backslashes, only the last is a candidate.
        truncated = _format_negated_class(self._automaton.plain_characters | {"\\"}) + self._or_end
        return [
            f"u(?:(?i:{'|'.join(codes)})|[0-9a-fA-F]{{0,3}}(?:{truncated}))",
            *sorted(escape for escape in escapes if len(escape) == 1),
            *(["[bfnrtu]"] if self._automaton.starts_in_escapes else []),
            truncated,
        ]

    def _build_continuation(self, threads: _Threads, depth: int) -> str:
        """Return the pattern for what can follow `threads`, `depth` characters after the anchor."""
        is_in_directive = all(open_directives for _, open_directives in threads)
        if depth >= (_MAX_DIRECTIVE_DEPTH if is_in_directive else _MAX_DEPTH):
            return ""
        letters = self._get_plain_letters(threads) - self._automaton.directive_initials
        # Digits in a numbered token, and letters in a heuristic one, leave `threads` unchanged.
        has_loop = not self._utf8 and any(node.loops for node, _ in threads)
        repeated = {c for c in letters if has_loop and self._advance_threads(threads, c) == threads}
        alternatives = [
            *self._build_letter_alternatives(threads, letters - repeated, depth),
            self._fallback_pattern,
        ]
        return (_format_class(repeated) + "*" if repeated else "") + f"(?:{'|'.join(alternatives)})"

    def _build_letter_alternatives(
        self, threads: _Threads, letters: set[str], depth: int
    ) -> list[str]:
        """Return one pattern for each group of `letters` that lead to the same threads."""
        by_outcome: dict[_Threads | None, set[str]] = defaultdict(set)
        for letter in sorted(letters):
            by_outcome[self._advance_threads(threads, letter)].add(letter)
        return [
            _format_class(group)
            + (self._get_continuation(next_threads, depth + 1) if next_threads else "")
            for next_threads, group in by_outcome.items()
            if next_threads != frozenset()
        ]

    def _get_plain_letters(self, threads: _Threads) -> set[str]:
        letters = (self._automaton.get_next_letters(*thread) for thread in threads)
        return self._automaton.plain_characters & set().union(*letters)

    def _advance_threads(
        self, threads: Iterable[tuple[Node, str]], character: str
    ) -> _Threads | None:
        """Return the threads after `character`, or None if it completes a token."""
        transitions = [
            transition
            for thread in threads
            for transition in self._automaton.compute_transitions(*thread, character)
        ]
        if any(transition.letters and transition.node.token for transition in transitions):
            return None
        return frozenset(
            (transition.node, transition.open_directives) for transition in transitions
        )


def format_unicode_ranges(characters: Iterable[str]) -> str:
    """Return the body of a character class for `characters` and all those above U+FFFF."""
    ranges = _find_ranges(set(map(ord, characters)))
    body = "".join(f"{re.escape(chr(first))}-{re.escape(chr(last))}" for first, last in ranges)
    return rf"{body}\U00010000-\U0010ffff"


def _format_utf8_class(non_ascii: set[str]) -> str:
    """Return a pattern for `non_ascii` in UTF-8, any four-byte character, or an invalid byte."""
    last_bytes = defaultdict(set)
    for character in "".join(non_ascii).encode("utf-8", "ignore").decode():  # drops surrogates
        encoded = character.encode()
        last_bytes[encoded[:-1]].add(chr(encoded[-1]))
    alternatives = [
        "".join(map(_escape_code_point, first)) + _format_class(last_bytes[first])
        for first in last_bytes
    ]
    return "|".join([*sorted(alternatives), _FOUR_BYTES_OR_INVALID])


def _format_class(characters: Collection[str]) -> str:
    return _format_ranges(characters) if len(characters) == 1 else f"[{_format_ranges(characters)}]"


def _format_negated_class(characters: Iterable[str]) -> str:
    return rf"[^{_format_ranges(characters)}]"


def _format_ranges(characters: Iterable[str]) -> str:
    """Return the body of a character class for `characters`, which must be below U+0100."""
    ranges = _find_ranges(set(map(ord, characters)))
    return "".join(_escape_code_point(a) + f"-{_escape_code_point(b)}" * (a < b) for a, b in ranges)


def _escape_code_point(code: int) -> str:
    return re.escape(chr(code)) if 0x20 <= code < 0x7F else rf"\x{code:02x}"


def _find_ranges(numbers: set[int]) -> list[tuple[int, int]]:
    """Return the first and last of each run of consecutive `numbers`."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return list(zip(firsts, lasts, strict=True))

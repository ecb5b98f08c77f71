"""Check the turns of rendered text: text that a chat template has already framed.

One state machine reads the symbols of `grammar.py`. It is either inside a turn or between two:

    <s>          <|im_start|>user   Hi   <|im_end|>   <|im_start|>assistant   Hello
    between      opens a turn            closes it    opens a turn            missing-eos

`finished.py` then checks each turn. A text with no turn is a document, in which only boundaries,
media and markup are expected.
"""

import re
from collections.abc import Sequence

from ..core.results import Match
from .bos import check_leading_bos
from .context import (
    is_between_words,
    is_frame_in_sentence,
    is_speaker_in_content,
    match_label,
    match_role_word,
)
from .finished import LATE_SYSTEM_MESSAGE, Turn, check_transcript, check_turns, is_generation_prompt
from .grammar import OPENS_TURN, Function, Grammar, Symbol, get_role, is_foreign
from .rules import Rule, Violation

_MAX_HEADER_CHARACTERS = 200
_NON_SPACE = re.compile(r"\S")


def check_rendered(
    grammar: Grammar, text: str, matches: Sequence[Match], is_prompt: bool = False
) -> list[Violation]:
    """Return the violations in the rendered `text`, whose tokens are the disjoint `matches`.

    If it `is_prompt`, the model's last turn may be unfinished.
    """
    return _TurnChecker(grammar, text, matches).check_text(is_prompt)


class _TurnChecker:
    def __init__(self, grammar: Grammar, text: str, matches: Sequence[Match]) -> None:
        self._grammar = grammar
        self._text = text
        self._matches = matches
        self._symbols = [grammar.get_symbol(match) for match in matches]
        self._violations: list[Violation] = []
        self._turn: Turn | None = None  # None between turns
        self._turns: list[Turn] = []  # those that are finished
        self._last_end: Match | None = None  # the latest end token, while between turns
        self._has_dialogue = False  # the conversation has had a user's or the model's turn
        self._opener_count = sum(
            symbol.function in OPENS_TURN and symbol.role != "tool" for symbol in self._symbols
        )

    def check_text(self, is_prompt: bool) -> list[Violation]:
        first, self._violations = check_leading_bos(self._grammar, self._text, self._matches)
        position = self._matches[first - 1].end if first else 0
        for index in range(first, len(self._matches)):
            match = self._matches[index]
            if self._turn is None:
                self._check_gap(position, match.start, self._symbols[index].is_separator)
            self._check_token(index, match, self._symbols[index])
            position = match.end
        if self._turn is None:
            self._check_gap(position, len(self._text), False)
        turn = self._turn
        if (
            turn
            and turn.role == "assistant"
            and turn.tags
            and self._awaits_tool_result(turn.tags[-1])
        ):
            self._finish_turn(turn.tags[-1].start, turn.tags.pop())
            turn = None
        is_reply = turn and (turn.is_labelled or turn.role in ("assistant", None))
        if (turn and is_reply) and (
            is_prompt or (self._opener_count and is_generation_prompt(self._text, turn))
        ):
            self._turn = None  # the model has yet to finish it
        self._finish_turn(len(self._text), None)
        text, has_openers = self._text, bool(self._opener_count)
        self._violations += check_turns(
            self._grammar, text, self._matches, self._turns, has_openers
        )
        if not (has_openers or is_prompt or any(v.rule == "missing-eos" for v in self._violations)):
            self._violations += check_transcript(self._grammar, text, self._matches)
        return self._violations

    def _awaits_tool_result(self, tag: Match) -> bool:
        """Whether `tag` opens a result and ends the text, as Gemma 4's stop token after a call."""
        is_opener = self._grammar.get_symbol(tag).function is Function.OPENER
        is_last = not self._has_text(tag.end, len(self._text))
        return is_opener and is_last and tag.token.kind == "tool-result"

    def _add_finding(self, rule: Rule, match: Match, message: str) -> None:
        self._violations.append(Violation(rule, match, message))

    def _has_text(self, start: int, end: int) -> bool:
        return _NON_SPACE.search(self._text, start, end) is not None

    def _check_gap(self, start: int, end: int, is_before_separator: bool) -> None:
        """Open a turn for any text in `start:end`, which is between turns."""
        if not self._has_text(start, end):
            return
        label = self._opener_count <= 1 and match_label(self._text, start, end)
        if label and (get_role(label[1]) or (is_before_separator and label.end() == end)):
            anchor = self._last_end
            self._open_turn(get_role(label[1]), anchor, label.end()).is_labelled = True
        else:
            self._resume_turn(start)

    def _resume_turn(self, start: int) -> None:
        """Handle content at `start` that no token or label has opened a turn for."""
        end = self._last_end
        if end and self._is_speaker_end(end) and self._turns[-1].role == "system":
            self._open_turn("assistant", end, start)  # a greeting, where `[/INST]` opens the rest
        elif end and self._turns and self._is_inside_content(end):
            if self._opener_count:
                message = "expected plain text, or the start of another turn after this token"
            else:
                message = "expected plain text, since no turn is open"
            self._add_finding("stray-token", end, message)
            self._turn = self._turns.pop()
            self._turn.end = None
        else:
            is_preamble = not self._turns and self._opener_count
            self._turn = Turn("system" if is_preamble else None, None, start)
        self._last_end = None

    def _is_inside_content(self, end: Match) -> bool:
        """Whether the `end` token, which text follows, cannot be a separator of documents."""
        if self._opener_count or is_between_words(self._text, end):
            return True
        return end.token.kind != "boundary" and self._turns[-1].is_labelled

    def _check_token(self, index: int, match: Match, symbol: Symbol) -> None:
        function = symbol.function
        if function is Function.END:
            self._check_end(index, match, symbol)
        elif function is Function.HEADER:
            self._check_header(index, match)
        elif function is Function.SPEAKER:
            self._check_speaker(index, match, symbol)
        elif function is Function.SPEAKER_END:
            self._check_speaker_end(match, symbol)
        elif function is Function.BOS:
            self._check_inner_bos(index, match)
        elif function is Function.OTHER:
            if self._opener_count or match.token.kind not in ("fim", "boundary"):
                self._add_finding("stray-token", match, "expected plain text")
        elif function is not Function.FRAME or not self._check_frame(index, match):
            if self._turn is None and match.token.kind in ("reasoning", "media"):
                self._resume_turn(match.start)
            self._turn = self._turn or Turn(None, None, match.start)
            self._turn.tags.append(match)

    def _open_turn(self, role: str | None, opener: Match | None, content_start: int) -> Turn:
        self._finish_turn(opener.start if opener else content_start, None)
        self._turn = turn = Turn(role, opener, content_start)
        turn.follows_dialogue = self._has_dialogue and opener is not None
        self._has_dialogue |= role in ("user", "assistant")
        self._last_end = None
        return turn

    def _finish_turn(self, end_index: int, end: Match | None) -> None:
        if self._turn:
            self._turn.end, self._turn.end_index = end, end_index
            self._turns.append(self._turn)
        self._turn, self._last_end = None, end

    def _get_gap_before(self, index: int) -> tuple[int, int]:
        return self._matches[index - 1].end if index else 0, self._matches[index].start

    def _check_header(self, index: int, match: Match) -> None:
        following = self._symbols[index + 1 : index + 2]
        has_speaker = following and (following[0].role or following[0].words == {"tool"})
        if has_speaker and self._matches[index + 1].start == match.end:
            self._open_turn(None, match, match.end).needs_end = True
            return
        word, role = match_role_word(self._text, match)
        if word and (role or self._turn is None or self._turn.opener is None):
            self._open_turn(role, match, word.end()).needs_end = True
        else:
            self._add_finding(
                "stray-token", match, "expected plain text, or a role after this token"
            )

    def _check_frame(self, index: int, match: Match) -> bool:
        """Return whether `match` is stray, or opens a turn, as any token before a role does."""
        word, role = match_role_word(self._text, match)
        starts_content = self._turn is not None and self._turn.content_start == match.start
        if (
            word
            and role
            and (word[1] or (self._text.startswith("\n", word.end()) and not starts_content))
        ):
            self._opener_count += 1
            self._open_turn(role, match, word.end())
            return True
        is_in_header = any(symbol.is_separator for symbol in self._symbols[index + 1 : index + 2])
        is_taught = self._turn is not None and self._turn.role == "system"
        opener = self._turn and self._turn.opener
        is_printed = match.spelling in self._grammar.framing.template_text
        is_of_other_family = opener and not is_printed and is_foreign(match.token, opener.token)
        is_in_sentence = is_frame_in_sentence(self._text, match, self._get_gap_before(index)[0])
        if (is_of_other_family or is_in_sentence) and not (is_in_header or is_taught):
            self._add_finding("stray-token", match, "expected plain text")
            return True
        return False

    def _check_speaker(self, index: int, match: Match, symbol: Symbol) -> None:
        turn = self._turn
        is_empty = turn is not None and not self._has_text(turn.content_start, match.start)
        if turn and turn.opener and is_empty and turn.needs_end and turn.role is None:
            self._turn = None  # the turn of the header before it
            self._open_turn(symbol.role, turn.opener, match.end).needs_end = True
        elif turn and turn.closer and is_empty and symbol.role == "system":
            turn.inner_closer = symbol.partner  # Llama 2 nests the system prompt in a user turn
            if turn.follows_dialogue:
                self._add_finding("turn-order", match, LATE_SYSTEM_MESSAGE)
        elif turn and symbol.role == "tool" and self._is_nested(match):
            turn.tags.append(match)
        elif (turn and turn.opener) and (
            self._is_nested(match)
            or is_speaker_in_content(self._text, self._matches, self._symbols, index, turn)
        ):
            self._add_finding(
                "stray-token", match, "expected plain text, or the end of the turn first"
            )
        else:
            if turn and turn.opener and is_empty and self._is_speaker_end(turn.opener):
                self._turn = None  # `[/INST][INST]`: the user goes on
            turn = self._open_turn(symbol.role, match, match.end)
            turn.closer, turn.needs_end = symbol.partner, bool(symbol.partner)
            turn.is_labelled = not self._opener_count  # a tool's turn among labelled ones

    def _is_nested(self, speaker: Match) -> bool:
        """Whether `speaker` cannot open a turn here, in the format of the current turn."""
        turn = self._turn
        if not (turn and turn.opener) or turn.is_labelled:
            return False
        has_header = self._grammar.get_symbol(turn.opener).function is Function.HEADER
        return has_header or is_foreign(speaker.token, turn.opener.token)

    def _is_speaker_end(self, match: Match) -> bool:
        return self._grammar.get_symbol(match).function is Function.SPEAKER_END

    def _check_speaker_end(self, match: Match, symbol: Symbol) -> None:
        turn = self._turn
        if turn and turn.closer == match.token.text:
            self._finish_turn(match.start, match)
            if "inst" in symbol.words:  # it also opens the model's turn
                self._open_turn("assistant", match, match.end)
        elif turn and turn.inner_closer == match.token.text:
            turn.inner_closer = ""
        else:
            message = f"expected plain text, or {symbol.partner} before this token"
            self._add_finding("stray-token", match, message)

    def _check_inner_bos(self, index: int, match: Match) -> None:
        previous = self._matches[index - 1] if index else None
        is_adjacent = not self._has_text(*self._get_gap_before(index))
        if previous and is_adjacent and previous.spelling == match.spelling:
            self._add_finding("duplicate-bos", match, f"expected one {match.spelling}")
        elif self._turn is None:  # another conversation or document is packed into the row
            self._has_dialogue, self._last_end = False, None
        else:
            message = "expected plain text; a BOS token belongs at the start of a sequence"
            self._add_finding("stray-token", match, message)

    def _check_end(self, index: int, match: Match, symbol: Symbol) -> None:
        turn = self._turn
        if turn is None:
            self._check_repeated_end(match)
        elif symbol.is_separator and self._ends_header(index, turn):
            if turn.opener and self._matches[index - 1] is turn.opener:
                word = self._text[turn.opener.end : match.start]
                turn.role = get_role(word) or turn.role
                turn.content_start = match.end
            elif not turn.tags or turn.role == "assistant":
                turn.content_start = match.end
        elif turn.closer and turn.role != "assistant":
            self._add_finding("stray-token", match, f"expected plain text, or {turn.closer}")
        elif (
            turn.role == "system"
            and not turn.opener
            and turn.tags
            and turn.tags[-1].end == match.start
        ):
            turn.tags.append(match)  # a preamble teaches how a call ends
        elif self._is_outside_turns(index, turn):
            self._add_finding("stray-token", match, "expected plain text, since no turn is open")
        else:
            self._finish_turn(match.start, match)

    def _is_outside_turns(self, index: int, turn: Turn) -> bool:
        """Whether the end token at `index` would close a preamble or a document, not a turn."""
        end = self._matches[index]
        if turn.opener or turn.is_labelled or (self._turns and self._opener_count):
            return False
        if end.token.kind != "boundary":
            return True
        # A greeting, or a turn whose opener is not in the vocabulary, ends before the first opener.
        following = self._matches[index + 1 : index + 2]
        is_before_token = following and not self._has_text(end.end, following[0].start)
        return bool(self._opener_count) and not is_before_token

    def _ends_header(self, index: int, turn: Turn) -> bool:
        start, end = self._get_gap_before(index)
        if turn.is_labelled:
            return turn.content_start == end
        previous = self._symbols[index - 1].function if index else None
        is_short = end - start < _MAX_HEADER_CHARACTERS and "\n" not in self._text[start:end]
        return is_short and previous in (*OPENS_TURN, Function.FRAME)

    def _check_repeated_end(self, match: Match) -> None:
        """Check an end token between turns. A sequence's end may follow a turn's, and no other."""
        previous = self._last_end
        if previous is None:
            self._add_finding("stray-token", match, "expected the start of a turn")
        elif previous.spelling == match.spelling:
            self._add_finding("stray-token", match, f"expected one {match.spelling} after the turn")
        elif not self._can_precede(previous, match):
            self._add_finding(
                "stray-token", previous, f"expected only {match.spelling} after the turn"
            )
        elif match.token.kind == "boundary":
            self._has_dialogue = False
        self._last_end = match

    def _can_precede(self, first: Match, second: Match) -> bool:
        """Whether the end token `first` can come directly before the end token `second`."""
        if second.token.kind == "boundary":
            opener = self._turns[-1].opener if self._turns else None
            return first.token.kind == "boundary" or not (
                opener and is_foreign(first.token, opener.token)
            )
        is_turn_end = (
            first.token.kind != "boundary" and not self._grammar.get_symbol(first).is_separator
        )
        return is_turn_end and not is_foreign(first.token, second.token)

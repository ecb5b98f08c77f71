"""`str.format` as a prepared statement: only the template can contribute control tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from string import Formatter

from .entities import Replacement, find_escape_replacements, shift_replacements
from .errors import GuardError, require_text
from .matching.matcher import Matcher
from .matching.normalization import MAX_PADDING_CHARACTERS
from .results import Match
from .rewrite import Pass


def format_safely(matcher: Matcher, template: str, values: Mapping[str, object]) -> str:
    """Fill `template` with `values`, and escape each match that involves a value."""
    require_text(template)
    try:
        segments = list(_iter_segments(template, values))
    except (ArithmeticError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise GuardError(
            f"cannot fill the template ({type(error).__name__}: {error}); name each field, "
            "give it a value, and double any literal brace"
        ) from error
    text = "".join(segments)
    return _EscapeValuesPass(segments).apply_to_chunk(text, matcher.search(text)[0], len(text))


def _iter_segments(template: str, values: Mapping[str, object]) -> Iterator[str]:
    """Yield literals and formatted values alternately, beginning and ending with a literal."""
    formatter = Formatter()
    literal = ""
    for text, name, spec, conversion in formatter.parse(template):
        literal += text
        if name is not None:
            value = formatter.convert_field(formatter.get_field(name, (), values)[0], conversion)
            yield literal
            yield format(value, (spec or "").format_map(values))
            literal = ""
    yield literal


class _EscapeValuesPass(Pass):
    """Escapes each match that overlaps a value, and keeps the template's own tokens."""

    def __init__(self, segments: list[str]) -> None:
        super().__init__()
        bounds = list(accumulate(map(len, segments)))
        self._starts, self._ends = bounds[0:-1:2], bounds[1::2]

    def find_replacements(self, text: str, matches: Sequence[Match], cut: int) -> list[Replacement]:
        spans: list[tuple[int, int]] = []
        empty_values: list[int] = []
        template_token_indices: set[int] = set()
        for start, end, _, _, partial_cause in matches:
            values = self._find_value_spans(start, end)
            if partial_cause and not values:  # its padding may still come from a value
                values = [
                    (left, min(left + 1, right))
                    for left, right in self._find_value_spans(end, end + MAX_PADDING_CHARACTERS)
                ]
            if non_empty := [(left, right) for left, right in values if left < right]:
                spans += non_empty
            elif values:
                empty_values.append(values[0][0])
            else:
                template_token_indices.update(range(start, end))
        # An empty value concatenates two literals; escape one adjacent character.
        spans += [
            (left - 1, left) if left in template_token_indices else (left, left + 1)
            for left in empty_values
        ]
        return [
            replacement
            for left, right in spans
            for replacement in shift_replacements(find_escape_replacements(text[left:right]), left)
        ]

    def _find_value_spans(self, start: int, end: int) -> list[tuple[int, int]]:
        """Return the spans of the values, clipped to the range from `start` to `end`."""
        overlapping = range(bisect_right(self._ends, start), bisect_left(self._starts, end))
        return [(max(start, self._starts[n]), min(end, self._ends[n])) for n in overlapping]

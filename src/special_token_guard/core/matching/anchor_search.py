"""Find the candidates of one anchor in a long text, with `re`.

`str.find` is over ten times as fast as `re`, so the anchor's pattern runs only on *windows*: spans
that begin and end at an anchor.
"""

import re

# An index, and a *snippet*: the text from there to its likely end.
type Candidate = tuple[int, str]

_WINDOW_CHARACTERS = 4096
_DENSE_GAP = 16  # in characters
_SNIPPET_CHARACTERS = 50  # read after a window, so that its last snippet is complete


def find_anchor_candidates(
    text: str, base: int, anchor: str, pattern: re.Pattern[str]
) -> list[Candidate] | None:
    """Return a candidate for each match of `pattern` in `text`, with `base` added to its index.

    A token that the end of a window truncates matches `pattern`, so none is lost. Returns None if
    `text` is longer than a window, and the list would take over ten times its memory.
    """
    candidates = []
    start = text.find(anchor)
    while start >= 0:
        last = text.rfind(anchor, start, start + _WINDOW_CHARACTERS)
        if match := pattern.search(text, start, last + _SNIPPET_CHARACTERS):
            candidates += [
                (base + index, match[1])
                for match in pattern.finditer(text, match.start(), last + _SNIPPET_CHARACTERS)
                if (index := match.start()) <= last
            ]
            if len(text) > _WINDOW_CHARACTERS and len(candidates) > len(text) // _DENSE_GAP:
                return None
        start = text.find(anchor, last + 1)
    return candidates

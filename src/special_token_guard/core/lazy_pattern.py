"""Patterns that are compiled on first use, since compiling them on import would slow start-up."""

import re
from typing import cast


class _LazyPattern:
    def __init__(self, source: str) -> None:
        self._source = source

    def __getattr__(self, name: str) -> object:  # called once for each `name`
        value = getattr(re.compile(self._source), name)
        setattr(self, name, value)
        return value


def compile_lazily(source: str) -> re.Pattern[str]:
    """Return a proxy with the attributes of `re.compile(source)`. Do not pass it to `re` itself."""
    return cast("re.Pattern[str]", _LazyPattern(source))

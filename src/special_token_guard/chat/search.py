"""Step 2 of the traversal: search all the strings at once, and check each distinct key once.

Nothing here knows a string's location. A *candidate* is a value that would be cleaned or refused in
at least one location, according to the rules. Only candidates are classified.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ..core.entities import has_lookalike, mark_lookalikes
from ..core.json_syntax import DepthError
from ..core.matching.automaton import PartialMatch
from ..core.matching.matcher import Matcher
from ..core.results import Match
from . import arguments, brackets, rules
from .index import Index

_CACHE_SIZE = 4096  # keys, roles and names
_MAX_CACHED_CHARACTERS = 64
# Among many objects, a few keys such as `role` first get a pass each over their distinct values.
_MANY_OBJECTS, _FEW_KEYS = 100, 8
_MANY_RESULTS = 100  # with more, equal results are interned to save memory
_ROLE_AND_NAME_KEYS = rules.ROLE_KEYS | rules.NAME_KEYS
# Under these keys, a string with no token may still be a candidate.
_CONDITIONAL_KEYS = _ROLE_AND_NAME_KEYS | rules.ARGUMENT_KEYS

# Whether to list a watched member, given its object and its key.
type MemberFilter = Callable[[Mapping[Any, Any], str], bool]


class PartialSuffix(NamedTuple):
    """A partial match at the end of a string, or just before its trailing whitespace."""

    start: int  # counted from the end of the string, so that equal suffixes compare equal
    end: int
    partial: PartialMatch


class SearchResult(NamedTuple):
    """The matches and partial suffixes of one string."""

    matches: Sequence[Match] = ()
    suffixes: Sequence[PartialSuffix] = ()


EMPTY_RESULT = SearchResult()


class Candidates:
    """The result of step 2 for a batch of rows."""

    def __init__(self) -> None:
        # By row: the values to classify. For a key, that is the value under it.
        self.by_row: dict[int, list[object]] = defaultdict(list)
        # By row: strings that matter only if their partial suffixes can be completed.
        self.with_suffix: dict[int, list[str]] = defaultdict(list)
        self.keys: set[object] = set()
        self.all_keys: set[Any] = set()  # of every object, candidates or not
        self.results: dict[str, SearchResult] = {}  # by text; empty results are omitted
        # By JSON text of arguments: its strings, each mapped to itself for interning.
        self.json_strings: dict[str, dict[str, str]] = {}
        self.too_deep_json: set[str] = set()  # refused if they turn out to be arguments


class CandidateSearch:
    """Finds candidates, and caches the keys, roles and names that are clean."""

    def __init__(
        self, matcher: Matcher, watched: Collection[str], member_filter: MemberFilter
    ) -> None:
        self._matcher = matcher
        self._watched = watched
        self._member_filter = member_filter
        self._clean_keys: set[object] = set()  # clean with any value
        self._conditional_keys: dict[object, str] = {}  # clean with some values; normalized
        self._clean_values: set[tuple[str, str]] = set()  # (normalized key, value)

    def find_candidates(self, index: Index, marks_lookalikes: bool) -> Candidates:
        """Search `index`. With `marks_lookalikes`, text that looks escaped is a candidate too."""
        candidates = Candidates()
        for row_index, values in index.non_json_values.items():
            candidates.by_row[row_index] += values
        json_texts = self._check_members(index, candidates)
        with_candidate_keys = {text for _, text in json_texts if self._index_json(text, candidates)}

        inner_strings = [
            string for strings in candidates.json_strings.values() for string in strings
        ]
        texts = [
            *index.texts,
            *inner_strings,
            *(key for key in candidates.keys if isinstance(key, str)),
        ]
        for text_index in search_each(
            self._matcher, texts, candidates.results, has_json=bool(inner_strings)
        ):
            if text_index < len(index.texts):
                rows: dict[int, Any] = (
                    candidates.by_row
                    if candidates.results[texts[text_index]].matches
                    else candidates.with_suffix
                )
                rows[bisect_right(index.text_ends, text_index)].append(texts[text_index])
        for row_index, text in json_texts:
            strings = candidates.json_strings.get(text, ())
            if text in with_candidate_keys or any(
                string in candidates.results for string in strings
            ):
                candidates.by_row[row_index].append(text)
        for text_index, text in enumerate(index.texts if marks_lookalikes else ()):
            if ("&" in text or "\\" in text) and has_lookalike(text):
                candidates.by_row[bisect_right(index.text_ends, text_index)].append(text)
        return candidates

    def _check_members(self, index: Index, candidates: Candidates) -> list[tuple[int, str]]:
        """Check keys, roles and names. Return each possible arguments string with its row index."""
        objects = [container for container in index.containers if isinstance(container, dict)]
        candidates.all_keys = set().union(*objects)
        keys = candidates.all_keys - self._clean_keys
        candidates.keys = set(filter(self._is_candidate_key, keys))
        keys -= self._clean_keys
        if len(objects) >= _MANY_OBJECTS:
            conditional = [key for key in keys - candidates.keys if key in self._conditional_keys]
            keys -= {k for k in conditional[:_FEW_KEYS] if not self._may_have_candidate(k, objects)}
        json_texts = []
        for position, container in enumerate(index.containers if keys else ()):
            for key in keys.intersection(container) if isinstance(container, dict) else ():
                name = self._conditional_keys.get(key) or rules.normalize_key(key)
                value = container[key]
                if name in rules.ARGUMENT_KEYS and arguments.may_be_json(value):
                    json_texts.append((bisect_right(index.container_ends, position), value))
                if key in candidates.keys or self._is_candidate_member(name, container, key):
                    candidates.by_row[bisect_right(index.container_ends, position)].append(value)
        return json_texts

    def _may_have_candidate(self, key: Any, objects: list[dict[Any, Any]]) -> bool:
        """Whether a value under `key` may be a candidate. Each distinct one is checked once."""
        name = rules.normalize_key(key)
        if name in self._watched:
            return True
        # Of a value that is not a plain string, only the type matters.
        distinct = {
            value if type(value := members[key]) is str else type(value): members
            for members in objects
            if key in members
        }
        if any(not isinstance(value, str) and issubclass(value, str) for value in distinct):
            return True
        if name in rules.ARGUMENT_KEYS:
            return any(map(arguments.may_be_json, distinct))
        return any(self._is_candidate_member(name, members, key) for members in distinct.values())

    def _index_json(self, text: str, candidates: Candidates) -> bool:
        """List the strings in `text`, if it is new JSON. Return whether it must be classified."""
        try:
            if text in candidates.json_strings or not arguments.is_json(text):
                return False
        except DepthError:
            candidates.too_deep_json.add(text)
            return True
        strings = candidates.json_strings[text] = {}
        has_candidate_key = False
        for _, string, slot in arguments.iter_strings(text):
            strings.setdefault(string, string)
            has_candidate_key |= slot == "key" and self._is_candidate_key(string)
        return has_candidate_key

    def _is_candidate_key(self, key: object) -> bool:
        if key in self._clean_keys or key in self._conditional_keys:
            return False
        if not isinstance(key, str):
            return True
        name = rules.normalize_key(key)
        if (
            rules.may_refuse(name)
            or mark_lookalikes(key) != key
            or brackets.may_match(self._matcher, key, is_key=True)
            or any(self._matcher.search(key))
            or (key[-1:].isspace() and find_partial_suffixes(self._matcher, key))
        ):
            return True
        if len(key) <= _MAX_CACHED_CHARACTERS and type(key) is str:
            if len(self._clean_keys) + len(self._conditional_keys) > _CACHE_SIZE:
                # Replaced, not emptied, since another thread may be reading them.
                self._clean_keys, self._conditional_keys = set(), {}
            if name in self._watched or name in _CONDITIONAL_KEYS:
                self._conditional_keys[key] = name
            else:
                self._clean_keys.add(key)
        return False

    def _is_candidate_member(self, name: str, container: dict[Any, Any], key: str) -> bool:
        if name in self._watched and self._member_filter(container, key):
            return True
        if name not in _ROLE_AND_NAME_KEYS:
            return False
        value = container[key]
        if not isinstance(value, str):
            return name in rules.ROLE_KEYS or isinstance(value, list | tuple)
        if (name, value) in self._clean_values:
            return False
        if name in rules.ROLE_KEYS:
            if brackets.find_role_error(self._matcher, value):
                return True
        elif brackets.may_match(self._matcher, value, is_key=False):
            return True
        if len(self._clean_values) > _CACHE_SIZE:
            self._clean_values.clear()
        if len(value) <= _MAX_CACHED_CHARACTERS:
            self._clean_values.add((name, value))
        return False


def iter_row_strings(index: Index, candidates: Candidates, row_index: int) -> Iterator[str]:
    """Yield the values, keys and strings inside JSON arguments of the row at `row_index`."""
    texts = index.get_texts(row_index)
    yield from texts
    keys = set().union(*(c for c in index.get_containers(row_index) if isinstance(c, dict)))
    yield from (key for key in keys if isinstance(key, str))
    for text in texts if candidates.json_strings else ():
        yield from candidates.json_strings.get(text, ())


def iter_batch_strings(index: Index, candidates: Candidates) -> Iterator[str]:
    """Yield the strings that `iter_row_strings` does for any row."""
    keys = (key for key in candidates.all_keys if isinstance(key, str))
    return chain(index.texts, keys, *candidates.json_strings.values())


def search_exhaustively(matcher: Matcher, index: Index, candidates: Candidates) -> None:
    """The reference mode: list every row in `candidates`, and search each string separately."""
    has_json = any(candidates.json_strings.values())
    candidates.results.clear()
    for row_index in range(len(index.text_ends)):
        candidates.by_row.setdefault(row_index, [])
        for text in iter_row_strings(index, candidates, row_index):
            list(search_each(matcher, [text], candidates.results, has_json))


def find_partial_suffixes(matcher: Matcher, text: str) -> list[PartialSuffix]:
    """Return the partial suffixes of a `text` that `search_each` has not searched."""
    trimmed_end = len(text.rstrip())
    if not matcher.has_anchor(matcher.get_search_suffix(text, trimmed_end) + text[trimmed_end:]):
        return []
    return [
        PartialSuffix(len(text) - start, len(text) - end, partial)
        for end in {len(text), trimmed_end}
        for start, partial in matcher.find_partial_matches(text, end)
    ]


def search_each(
    matcher: Matcher, texts: Sequence[str], results: dict[str, SearchResult], has_json: bool = False
) -> Iterator[int]:
    """Add the result for each of `texts` to `results`, and yield the indices of non-empty results.

    Templates trim whitespace, so the ending of each trimmed text is searched as one more text. With
    `has_json`, JSON-escaped whitespace is trimmed too.
    """
    padded_indices = [text_index for text_index, text in enumerate(texts) if text[-1:].isspace()]
    ends = [len(texts[text_index].rstrip()) for text_index in padded_indices]
    for text_index, text in enumerate(texts if has_json else ()):
        if "\\" in text[-6:] and (end := arguments.find_trimmed_end(text)) < len(text):
            padded_indices.append(text_index)
            ends.append(end)
    endings = [
        matcher.get_search_suffix(texts[text_index], end)
        for text_index, end in zip(padded_indices, ends, strict=True)
    ]
    shared: dict[SearchResult, SearchResult] = {}  # interns the results of short strings
    for text_index, matches, partials in matcher.search_each([*texts, *endings]):
        if text_index < len(texts):
            text = texts[text_index]
            suffixes = [PartialSuffix(len(text) - start, 0, partial) for start, partial in partials]
        elif partials:
            ending, end = endings[text_index - len(texts)], ends[text_index - len(texts)]
            text_index = padded_indices[text_index - len(texts)]
            text = texts[text_index]
            matches, known = results.get(text, EMPTY_RESULT)
            padding = len(text) - end
            suffixes = [
                PartialSuffix(padding + len(ending) - start, padding, partial)
                for start, partial in partials
            ]
            suffixes = list(dict.fromkeys([*known, *suffixes]))
        else:
            continue
        if (
            len(results) > _MANY_RESULTS
            and len(text) <= _MAX_CACHED_CHARACTERS
            and isinstance(matches, list | tuple)
        ):
            result = SearchResult(tuple(matches), tuple(suffixes))
            results[text] = shared.setdefault(result, result)
        else:
            results[text] = SearchResult(matches, suffixes)
        yield text_index

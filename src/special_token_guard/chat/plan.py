"""Decide what must be cleaned in one row, and list the edits that clean it.

An assistant's turn keeps its structural markup, unless `markup/history.py` finds that a tag may be
a copy of untrusted text.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from heapq import merge
from itertools import chain, compress
from typing import Any

from ..core.errors import ChatError
from ..core.matching.automaton import PartialMatch
from ..core.results import Finding, Match, compact_matches, count_findings
from ..core.rewrite import Pass
from . import brackets, markup, rules
from .boundaries import Segment, build_fallback_match, find_boundary_matches
from .classification import ClassifiedRow, SearchedBatch
from .completions import BudgetExceededError, CompletionFinder
from .edits import Edit, keep_keys_distinct
from .markup.channels import remove_frames
from .markup.history import TagHistory
from .paths import RowTree, StringLocation, format_pointer
from .search import EMPTY_RESULT, find_partial_suffixes, iter_row_strings
from .string_editor import StringEditor, combine_json_edits, get_sort_key

_STEPS_PER_STRING = 4  # the cost of classifying one string, in `CompletionFinder` steps


class EditPlan:
    """The matches to clean in the row at `row_index` of `batch`. Iterating yields its findings."""

    def __init__(self, batch: SearchedBatch, row_index: int, lists_all: bool = False) -> None:
        """With `lists_all`, every string is classified, and not only the candidates."""
        config = batch.config
        self._matcher, self._selector = config.matcher, config.selector
        self._batch, self._row_index = batch, row_index
        self._lists_all = lists_all or config.is_exhaustive
        self._results = batch.candidates.results
        candidates = batch.candidates.by_row.get(row_index, [])
        with_suffix = batch.candidates.with_suffix.get(row_index, [])
        self._classify_candidates(candidates)
        if with_suffix or self._has_open_ends:
            self._add_incomplete_tokens(candidates, with_suffix)
        self.is_dirty = any(self._dirty)
        if self.is_dirty:
            self._check_path_length()

    @property
    def tree(self) -> RowTree:
        return self.classified.tree

    def __iter__(self) -> Iterator[Finding]:
        return (finding for edit in self.iter_edits(None) for finding in edit.findings)

    def __len__(self) -> int:
        return sum(map(count_findings, filter(None, self._dirty)))

    def remove_frames(self) -> Any:
        """Return the request without its turns' channel frames, or None if it has none."""
        return remove_frames(self.tree, compress(self.classified.locations, self._dirty))

    def iter_edits(
        self,
        make_pass: Callable[[], Pass] | None,
        is_last: bool = True,
        is_listed: Callable[[StringLocation], bool] | None = None,
    ) -> Iterator[Edit]:
        """Yield the edits of one pass from `make_pass`, or of a scan if that is None.

        `is_last` says that no pass follows. A string that has no finding and does not change is
        omitted, unless `is_listed` accepts its location.
        """
        editor = StringEditor(make_pass, self._selector, self._is_dirty if is_last else None)
        locations = self.classified.locations
        key_edits = self._edit_keys(editor) if self._has_open_ends else {}  # as any key has
        edits_all = is_listed or editor.marks_lookalikes
        for index, location in enumerate(locations):
            if not location.offset:
                if not (edits_all or self._dirty[index]):
                    continue
                edit = key_edits.pop(index, None) or self._edit_location(editor, index)
            elif index and _is_same_json_text(locations[index - 1], location):
                continue
            else:
                edit = combine_json_edits(location, partial(self._iter_json_edits, editor, index))
            if (
                edit.matches
                or edit.cleaned != edit.text
                or (is_listed and is_listed(edit.location))
            ):
                yield edit

    def _edit_location(self, editor: StringEditor, index: int) -> Edit:
        location = self.classified.locations[index]
        return editor.edit_string(location, self._dirty[index], self._preserved.get(index, ()))

    def _edit_keys(self, editor: StringEditor) -> dict[int, Edit]:
        key_edits = {
            index: self._edit_location(editor, index)
            for index, location in enumerate(self.classified.locations)
            if location.is_key and not location.offset
        }
        if key_edits:
            keep_keys_distinct(key_edits)
        return key_edits

    def _iter_json_edits(self, editor: StringEditor, first_index: int) -> Iterator[Edit]:
        locations = self.classified.locations
        for index in range(first_index, len(locations)):
            if not _is_same_json_text(locations[first_index], locations[index]):
                return
            yield self._edit_location(editor, index)

    def _is_dirty(self, location: StringLocation, text: str) -> bool:
        return bool(self._partition_matches(location, text, self._matcher.search(text)[0])[0])

    def _classify_candidates(self, candidates: Sequence[object] | None) -> None:
        self.classified = ClassifiedRow(
            self._batch, self._row_index, None if self._lists_all else candidates
        )
        # Both by location index: the matches to clean, and the markup and allowed tokens.
        self._dirty: list[Sequence[Match]] = [()] * len(self.classified.locations)
        self._preserved: dict[int, Sequence[Match]] = {}
        self.tag_history = TagHistory(self._batch.is_restored, self._batch.config.is_exhaustive)
        # Whether text around a string, or around its preserved markup, could complete a token.
        self._has_open_ends = False
        turn_indices = []
        for index, location in enumerate(self.classified.locations):
            matches, suffixes = self._results.get(location.text, EMPTY_RESULT)
            if suffixes or brackets.is_bracketed(location.context.field_kind, location.is_key):
                self._has_open_ends = True
            if matches and not self._selector.is_exempt(location.context):
                if self._get_preserved_markup(location) == "structure":
                    turn_indices.append(index)
                else:
                    self._set_matches(index, location, matches)
        # Turns come last: they may copy a tag from the tools, which can follow the messages.
        for index in turn_indices:
            location = self.classified.locations[index]
            self._set_matches(index, location, self._results[location.text].matches)

    def _set_matches(self, index: int, location: StringLocation, matches: Sequence[Match]) -> None:
        dirty, preserved = self._partition_matches(location, location.text, matches)
        self._dirty[index] = dirty
        if preserved:
            self._preserved[index], self._has_open_ends = preserved, True
        if dirty and self._batch.is_restored:
            self.tag_history.record_escaped(location, dirty)

    def _get_preserved_markup(self, location: StringLocation) -> str:
        if location.is_key:
            return "none"
        return rules.get_preserved_markup(location.context, self._batch.config.is_request)

    def _partition_matches(
        self, location: StringLocation, text: str, matches: Sequence[Match]
    ) -> tuple[Sequence[Match], list[Match]]:
        """Split `matches` into those to clean and those to preserve."""
        preserved_markup = self._get_preserved_markup(location)
        allowed = self._selector.get_allowed_tokens(location.context)
        if preserved_markup == "none" and not allowed:
            return matches, []
        tags: Collection[Match] = ()
        if preserved_markup == "structure":
            tags = markup.find_structural_tags(text, matches)
            if tags and self._batch.config.is_request:
                tags = self.tag_history.exclude_copies(location, text, matches, tags)
        elif preserved_markup == "all":
            tags = markup.find_taught_tags(text, matches)
        if len(tags) == len(matches):
            return (), list(tags)
        spans = {match[:2] for match in tags}
        preserved: list[Match] = []

        def iter_dirty() -> Iterator[Match]:
            for cluster in markup.group_overlapping(matches):
                cluster_text = text[cluster[0].start : max(match.end for match in cluster)]
                if cluster_text in allowed or all(match[:2] in spans for match in cluster):
                    preserved.extend(cluster)
                else:
                    yield from cluster

        return compact_matches(iter_dirty(), len(text)), preserved

    def _add_incomplete_tokens(self, candidates: list[object], with_suffix: list[str]) -> None:
        """Add the matches that another string or a template's brackets would complete."""
        batch, row_index = self._batch, self._row_index
        config, index = batch.config, batch.contents
        suffixes = {
            suffix.partial for text in with_suffix for suffix in self._results[text].suffixes
        }
        for segment in self._iter_segments(with_suffix_only=True):
            suffixes.update([suffix.partial for suffix in segment.suffixes])
        finder = None
        if suffixes:
            strings = iter_row_strings(index, batch.candidates, row_index)
            finder = CompletionFinder(
                self._matcher,
                chain(strings, self._iter_unpreserved_texts()),
                prunes=not config.is_exhaustive,
            )
            suffixes = set(filter(finder.may_complete, suffixes))
        # Only a chat is rendered by a template.
        if (suffixes or any(self._iter_bracket_matches())) and (
            config.is_request
            or rules.is_chat(
                index.get_converted(batch.rows[row_index]), index.get_containers(row_index)
            )
        ):
            if finder and suffixes:
                self._add_partial_matches(
                    self._find_boundary_matches(finder, suffixes, [*candidates, *with_suffix])
                )
            self._add_partial_matches(self._iter_bracket_matches())

    def _iter_bracket_matches(self) -> Iterator[tuple[int, Match]]:
        for index, location in enumerate(self.classified.locations):
            match = brackets.find_match(
                self._matcher, location.text, location.context.field_kind, location.is_key
            )
            if match and not self._selector.is_exempt(location.context):
                yield index, match

    def _find_boundary_matches(
        self, finder: CompletionFinder, completable: set[PartialMatch], candidates: list[object]
    ) -> Iterator[tuple[int, Match]]:
        try:
            finder.spend_steps(_STEPS_PER_STRING * finder.string_count)
        except BudgetExceededError:
            self._classify_candidates(candidates)
            segments = self._iter_segments(with_suffix_only=True)
            return (
                build_fallback_match(segment, suffix)
                for segment in segments
                for suffix in segment.suffixes
                if suffix.partial in completable
            )
        self._classify_candidates(None)
        return find_boundary_matches(finder, list(self._iter_segments()))

    def _iter_segments(self, with_suffix_only: bool = False) -> Iterator[Segment]:
        """Yield the segments of every location, or only those that have a partial suffix."""
        for index, location in enumerate(self.classified.locations):
            suffixes = self._results.get(location.text, EMPTY_RESULT).suffixes
            if index in self._preserved:
                for start, text in _iter_gaps(location.text, self._preserved[index]):
                    may_have_suffix = suffixes or start + len(text) < len(location.text)
                    gap_suffixes = (
                        find_partial_suffixes(self._matcher, text) if may_have_suffix else []
                    )
                    if gap_suffixes or not with_suffix_only:
                        yield Segment(index, location, start, text, gap_suffixes, False)
            elif suffixes or not with_suffix_only:
                is_exempt = self._selector.is_exempt(location.context)
                yield Segment(index, location, 0, location.text, suffixes, is_exempt)

    def _iter_unpreserved_texts(self) -> Iterator[str]:
        for index, preserved in self._preserved.items():
            yield from (
                text for _, text in _iter_gaps(self.classified.locations[index].text, preserved)
            )

    def _add_partial_matches(self, additions: Iterable[tuple[int, Match]]) -> None:
        """Add (location index, match) pairs. Of those with the same start, only the first."""
        shared: dict[tuple[Match, ...], tuple[Match, ...]] = {}  # interns equal tuples
        deferred: dict[int, dict[int, Match]] = defaultdict(dict)
        for index, match in additions:
            matches = self._dirty[index]
            if len(matches) > 8:  # to merge one by one would be quadratic
                deferred[index].setdefault(match.start, match)
            elif not any(other.partial_cause and other.start == match.start for other in matches):
                merged = tuple(sorted([*matches, match], key=get_sort_key))
                self._dirty[index] = shared.setdefault(merged, merged)
        for index, by_start in deferred.items():
            in_order = merge(
                self._dirty[index],
                sorted(by_start.values(), key=get_sort_key),
                key=get_sort_key,
            )
            self._dirty[index] = compact_matches(
                iter(in_order), len(self.classified.locations[index].text)
            )

    def _check_path_length(self) -> None:
        """Limit the total length of finding paths, since each holds a copy of a long key."""
        remaining = rules.MAX_PATH_CHARACTERS
        for location in compress(self.classified.locations, self._dirty):
            remaining -= location.node.path_length + len(str(location.key)) - 256
            if remaining < 0:
                reason = (
                    f"total length of finding paths exceeds {rules.MAX_PATH_CHARACTERS:,} "
                    "characters: too many tokens are under very long keys"
                )
                raise ChatError(reason, format_pointer(location.path)[:256])


def _iter_gaps(text: str, matches: Iterable[Match]) -> Iterator[tuple[int, str]]:
    """Yield the start and text of each range of `text` outside `matches`."""
    start = 0
    for match in matches:
        if start < match.start:
            yield start, text[start : match.start]
        start = max(start, match.end)
    if start < len(text):
        yield start, text[start:]


def _is_same_json_text(one: StringLocation, other: StringLocation) -> bool:
    """Whether both are inside one JSON text. Keys may be equal, so they compare by identity."""
    return bool(one.offset and other.offset) and one.node is other.node and one.key is other.key

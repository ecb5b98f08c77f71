"""Scan or repair whole requests and dataset rows.

The traversal searches first, and classifies only what it found:

1. `index.py` lists the strings in one flat pass that applies no rule.
2. `search.py` searches them all in one call, and checks each distinct key, role and name once.
3. `classification.py` descends to each candidate, applying `rules` along its path.
4. `plan.py` decides which matches are preserved as markup, and adds those of `boundaries.py`.
5. The result is a list of edits (`edits.py`), from which only the paths that change are copied.

A clean request is the case where step 2 finds nothing. A batch of rows shares steps 1 and 2,
and `reasoning_blocks.py` lets those steps clear the rows whose only markup is a reasoning block.

`is_exhaustive=True` selects the reference mode, which tests compare with the default. It searches
each string separately, classifies every string, and follows every partial suffix to its boundary.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..core.entities import has_lookalike
from ..core.errors import ChatError, OptionError
from ..core.json_syntax import DepthError
from ..core.matching.matcher import Matcher
from ..core.quoting import quote_text
from ..core.results import ChatResult
from ..core.rewrite import Pass, ReversibleEscapePass, get_passes
from . import rules
from .classification import ClassifiedRow, CleanerConfig, SearchedBatch
from .completions import CompletionFinder
from .edits import Edit, RowEdits, apply_edits, merge_edits
from .index import Index
from .paths import RowTree, StringLocation, format_dotted_path
from .plan import EditPlan
from .reasoning_blocks import BlockSplitter
from .rules.selector import Selector, is_in_scopes
from .search import (
    Candidates,
    CandidateSearch,
    MemberFilter,
    iter_batch_strings,
    search_exhaustively,
)

_MAX_LISTED_SCOPES = 30  # in an error message
_MAX_SCOPE_CHARACTERS = 1000
_SUFFIX_ROW_RATIO = 20  # if fewer than one row in so many has a suffix, their own plans are faster


@lru_cache(maxsize=32)
def _get_search(
    matcher: Matcher, watched: frozenset[str], member_filter: MemberFilter | None
) -> CandidateSearch:
    """Return the search that a guard's cleaners share, with its cache of clean keys."""
    return CandidateSearch(matcher, watched, member_filter or (lambda container, key: True))


_get_splitter = lru_cache(maxsize=32)(BlockSplitter)


class _Cleaner:
    def __init__(self, config: CleanerConfig, member_filter: MemberFilter | None = None) -> None:
        self._config = config
        self._search_key = config.matcher, config.watched, member_filter

    def clean_rows(
        self, rows: Sequence[Any], mode: str | None, quotes: bool = False
    ) -> list[RowEdits]:
        """List the edits to many rows, much faster than one by one. If `mode` is None, scan.

        Returns only the rows that have an edit or a watched member, or that cannot be checked.
        With `quotes`, the quotable strings are listed too, for `RequestCleaner.quote_edits`.
        """
        batch = self._search_rows(rows, mode, is_batch=True)
        passes = get_passes(mode) if mode is not None else ()
        if not quotes:
            _discard_incompletable_suffixes(batch)
        results = []
        for row_index in range(len(rows)) if quotes else _list_candidate_rows(batch):
            try:
                plan = EditPlan(batch, row_index, lists_all=quotes)
                edits = list(self._find_edits(plan, passes, quotes))
            except ChatError as error:
                results.append(RowEdits(row_index, RowTree.from_row(rows[row_index]), [], error))
                continue
            if edits or plan.classified.watched:
                watched, taught_tags = plan.classified.watched, plan.tag_history.taught_tags
                results.append(RowEdits(row_index, plan.tree, edits, None, watched, taught_tags))
        return results

    def _clean_row(self, row: Any, mode: str | None) -> ChatResult:
        passes = get_passes(mode) if mode is not None else ()
        if (plan := self._plan_row(row, mode)) is None:
            return ChatResult(row, None)
        findings = plan if plan.is_dirty else None
        if passes and self._config.is_request and (unframed := plan.remove_frames()) is not None:
            row, plan = unframed, self._plan_row(unframed, mode)
        return ChatResult(row if plan is None else self._apply_passes(row, plan, passes), findings)

    def _apply_passes(self, row: Any, plan: EditPlan, passes: Sequence[Callable[[], Pass]]) -> Any:
        # No caller needs a list here, so each pass's edits are applied as they are found.
        edits = plan.iter_edits(passes[0], is_last=len(passes) == 1) if passes else ()
        cleaned = apply_edits(plan.tree, edits)
        if len(passes) > 1:
            second = plan if cleaned is row else self._plan_row(cleaned, None)
            if second is not None:
                cleaned = apply_edits(second.tree, second.iter_edits(passes[1]))
        return cleaned

    def _plan_row(self, row: Any, mode: str | None) -> EditPlan | None:
        """Return the edit plan of `row`, or None if none of its strings needs to be classified."""
        batch = self._search_rows([row], mode, is_batch=False)
        return EditPlan(batch, 0) if _list_candidate_rows(batch) else None

    def _find_edits(
        self, plan: EditPlan, passes: Sequence[Callable[[], Pass]], quotes: bool = False
    ) -> Iterable[Edit]:
        """Return the edits of a mode's one or two `passes`, or of a scan if there are none."""
        lists_lookalikes = self._config.is_request and ReversibleEscapePass in passes

        def is_listed(location: StringLocation) -> bool:
            # The proxy must know of every lookalike, even one that a trusted role leaves unmarked.
            return (quotes and self._is_quotable(location, location.text)) or (
                lists_lookalikes and has_lookalike(location.text)
            )

        if len(passes) < 2:
            return plan.iter_edits(passes[0] if passes else None, True, is_listed)
        first = list(plan.iter_edits(passes[0], False, is_listed))
        if all(edit.cleaned == edit.text for edit in first):
            return plan.iter_edits(passes[1], True, is_listed)
        # The first pass may have joined text into new tokens, so its output is traversed again.
        second = self._plan_row(apply_edits(plan.tree, first), None)
        if second is None or not second.is_dirty:
            return first
        return merge_edits(plan.tree, first, second.iter_edits(passes[1]))

    def _is_quotable(self, location: StringLocation, text: str) -> bool:
        is_quoted = not location.is_key and rules.is_quoted(location.context, text)
        return is_quoted and not self._config.selector.is_exempt(location.context)

    def _search_rows(self, rows: Sequence[Any], mode: str | None, is_batch: bool) -> SearchedBatch:
        index = Index(rows)
        candidates = _get_search(*self._search_key).find_candidates(
            index, marks_lookalikes=mode == "reversible"
        )
        if self._config.is_exhaustive:
            search_exhaustively(self._config.matcher, index, candidates)
        # Classifying a container that is too deep refuses it. A clean dataset row may be deeper.
        for row_index, container in index.too_deep.items():
            if self._config.is_request or not is_batch:
                candidates.by_row[row_index].append(container)
            elif row_index in index.past_json_depth:
                index.errors[row_index] = ChatError(str(DepthError()), "")
        is_restored = self._config.is_request and mode == "reversible"
        return SearchedBatch(self._config, rows, index, candidates, is_restored)


def _list_candidate_rows(batch: SearchedBatch) -> list[int]:
    return sorted({*batch.candidates.by_row, *batch.candidates.with_suffix, *batch.contents.errors})


def _discard_incompletable_suffixes(batch: SearchedBatch, kept_ids: Container[int] = ()) -> None:
    """Discard the rows whose only candidates are partial suffixes that no row could complete.

    A text whose `id` is in `kept_ids` keeps its row.
    """
    candidates = batch.candidates
    row_indices = candidates.with_suffix.keys() - candidates.by_row.keys()
    if len(row_indices) <= 1 + len(batch.rows) // _SUFFIX_ROW_RATIO:
        return
    strings = iter_batch_strings(batch.contents, candidates)
    finder = CompletionFinder(batch.config.matcher, strings, is_batch=True)
    for row_index in row_indices:
        if not any(
            id(text) in kept_ids or finder.may_complete(suffix.partial)
            for text in candidates.with_suffix[row_index]
            for suffix in candidates.results[text].suffixes
        ):
            del candidates.with_suffix[row_index]


class RequestCleaner(_Cleaner):
    """Cleans requests, which may be refused, and whose sampling settings are exempt.

    `clean_rows` also lists the members that have a name in `watched` and pass `member_filter`.
    """

    def __init__(
        self,
        matcher: Matcher,
        trusted_roles: Iterable[str] = (),
        watched: frozenset[str] = frozenset(),
        member_filter: MemberFilter | None = None,
        *,
        is_exhaustive: bool = False,
    ) -> None:
        super().__init__(
            CleanerConfig(matcher, True, Selector(trusted_roles), watched, is_exhaustive),
            member_filter,
        )

    def clean(self, request: Any, mode: str | None, quotes: bool = False) -> ChatResult:
        """Clean `request`, or scan it if `mode` is None. `quotes` also quotes quotable content."""
        if isinstance(request, str | bytes | int | float) or request is None:
            reason = f"expected a list of messages or a request, got {type(request).__name__}"
            raise ChatError(reason, "")
        if not (mode and quotes):
            return self._clean_row(request, mode)
        plan = EditPlan(self._search_rows([request], mode, is_batch=False), 0, lists_all=True)
        findings = plan if plan.is_dirty else None
        if (unframed := plan.remove_frames()) is not None:
            plan = EditPlan(self._search_rows([unframed], mode, is_batch=False), 0, lists_all=True)
        edits = self.quote_edits(self._find_edits(plan, get_passes(mode), quotes))
        return ChatResult(apply_edits(plan.tree, edits), findings)

    def clean_with_pass(self, request: Any, make_pass: Callable[[], Pass]) -> Any:
        """Return `request` after one pass from `make_pass`. A clean request is not copied."""
        plan = self._plan_row(request, None)
        if plan is not None and (unframed := plan.remove_frames()) is not None:
            request, plan = unframed, self._plan_row(unframed, None)
        if plan is None or not plan.is_dirty:
            return request
        return apply_edits(plan.tree, plan.iter_edits(make_pass))

    def quote_edits(self, edits: Iterable[Edit]) -> Iterator[Edit]:
        """Yield `edits`, with the cleaned text of each tool result and document quoted."""
        for edit in edits:
            if edit.cleaned and self._is_quotable(edit.location, edit.cleaned):
                edit = edit.with_cleaned(quote_text(self._config.matcher, edit.cleaned))
            yield edit


class RowCleaner(_Cleaner):
    """Cleans dataset rows and metadata: any decoded JSON value. `Guard.rows` makes one.

    Rows in the shape of a chat are cleaned as requests are, but no role or template is refused and
    no sampling setting is exempt.

    Examples:
        >>> from special_token_guard import Guard
        >>> Guard().rows(fields=["text"]).transform({"text": "a<s>", "note": "<s>"}).chat
        {'text': 'a&lt;s&gt;', 'note': '<s>'}
    """

    def __init__(
        self,
        matcher: Matcher,
        fields: Iterable[str] = (),
        allow: Mapping[str, Collection[str]] | None = None,
        *,
        is_exhaustive: bool = False,
    ) -> None:
        super().__init__(
            CleanerConfig(matcher, False, Selector((), fields, allow), is_exhaustive=is_exhaustive)
        )
        self._fields = self._unseen_fields = self._config.selector.fields

    def clean_rows(
        self, rows: Sequence[Any], mode: str | None, quotes: bool = False
    ) -> list[RowEdits]:
        """List the edits to many rows. A leading reasoning block alone needs no classification."""
        splitter = _get_splitter(self._config.matcher, mode == "reversible")
        if quotes or self._config.is_exhaustive or not (views := splitter.build_views(rows)):
            return super().clean_rows(rows, mode, quotes)
        batch = self._search_rows(views.rows, mode, is_batch=True)
        # The closer that was cut out could continue a partial suffix of the reasoning.
        _discard_incompletable_suffixes(batch, views.reasoning_ids)
        indices = _list_candidate_rows(batch)
        results = super().clean_rows([rows[index] for index in indices], mode)
        return [result._replace(row_index=indices[result.row_index]) for result in results]

    def scan(self, row: Any) -> ChatResult:
        """Find the tokens in `row`.

        Raises `OptionError` if a name in `fields` selects nothing in it or in any earlier row.
        """
        self._check_unseen_fields(row)
        return self._clean_row(row, None)

    def transform(self, row: Any, mode: str = "escape") -> ChatResult:
        """As `scan`, and the result's `chat` is a cleaned copy. `row` itself is not changed."""
        get_passes(mode)
        self._check_unseen_fields(row)
        return self._clean_row(row, mode)

    def collect_scopes(self, rows: Sequence[Any]) -> set[str]:
        """Return every dotted path and role in `rows`: the names for `fields` and `allow`."""
        batch = SearchedBatch(self._config, rows, Index(rows), Candidates())
        scopes = set()
        for row_index in range(len(rows)):
            try:
                locations = ClassifiedRow(batch, row_index, None).locations
                scopes |= {location.context.role or "" for location in locations}
                scopes |= {
                    format_dotted_path(location.path)
                    for location in locations
                    if location.is_key and location.node.path_length < _MAX_SCOPE_CHARACTERS
                }
            except ChatError:  # cleaning the row reports it
                continue
        return scopes - {""}

    def find_unmatched_fields(self, scopes: Collection[str]) -> list[str]:
        """Return the names in `fields` that select none of `scopes`."""
        return [name for name in self._fields if not is_in_scopes(name, scopes)]

    def check_fields(self, scopes: Collection[str], partial: bool = False) -> None:
        """Raise `OptionError` if a name in `fields` selects none of `scopes`.

        A misspelt name would leave a field unchecked. With `partial`, `scopes` cover only part of a
        chat dataset, so any standard role may be absent.
        """
        _require_fields(self._fields, scopes, partial)

    def _check_unseen_fields(self, row: Any) -> None:
        if self._unseen_fields and (scopes := self.collect_scopes([row])):
            unseen = [name for name in self._unseen_fields if not is_in_scopes(name, scopes)]
            self._unseen_fields = tuple(unseen)
            _require_fields(unseen, scopes, partial=True)
            self._unseen_fields = ()


def _require_fields(fields: Iterable[str], scopes: Collection[str], partial: bool) -> None:
    roles_are_optional = partial and not rules.KNOWN_ROLES.isdisjoint(map(str.casefold, scopes))
    for name in fields:
        is_optional = roles_are_optional and rules.canonicalize_role(name) in rules.STANDARD_ROLES
        if not (is_optional or is_in_scopes(name, scopes)):
            by_similarity = sorted(scopes, key=lambda scope: (name not in scope, len(scope), scope))
            listed = [ascii(scope[:80]) for scope in sorted(by_similarity[:_MAX_LISTED_SCOPES])]
            more = (
                f" and {len(scopes) - _MAX_LISTED_SCOPES:,} more"
                if len(scopes) > _MAX_LISTED_SCOPES
                else ""
            )
            available = f"there are {', '.join(listed)}{more}" if listed else "there are none"
            raise OptionError(f"no field or role {name!a}; {available}")

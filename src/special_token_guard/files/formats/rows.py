"""Finds and counts the edits of decoded rows, for every format."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ...chat import Edit, RowEdits
from ...chat.paths import ContainerNode, RowTree, StringLocation
from ...chat.rules import Context
from ...core.entities import unescape
from ...core.errors import ChatError
from ...core.json_syntax import MAX_JSON_DEPTH, DepthError
from ...core.results import Finding
from ..checks.pairs import describe_equalized_pair
from ..checks.structure import count_row_structure
from ..config import Job
from ..results import EditRecord, RewriteStats, Scopes, TokenUse

_NO_CONTEXT = Context("other")

dump_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class ShadowedKey(str):
    """A key that is repeated later in its object. Parsers differ on which wins, so both stay."""

    __slots__ = ()

    def __hash__(self) -> int:
        return id(self)


def build_object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a dict with one member for each of `pairs`, keeping repeated keys."""
    result = dict(pairs)
    if len(result) == len(pairs):
        return result
    last_indices = {key: index for index, (key, _) in enumerate(pairs)}
    return {
        key if last_indices[key] == index else ShadowedKey(key): value
        for index, (key, value) in enumerate(pairs)
    }


def make_unique_keys(names: Iterable[str]) -> list[str]:
    """Returns `names` as dict keys that stay distinct even if some are equal."""
    return list(build_object([(name, None) for name in names]))


def find_row_edits(job: Job, rows: Sequence[Any]) -> list[RowEdits]:
    """Returns the edits of each of `rows` that has a finding, a change or an error."""
    if job.read_options.check_rows:
        return job.read_options.check_rows(rows)
    if job.mode != "unescape":
        return job.row_cleaner.clean_rows(rows, job.mode)
    results = []
    for index, row in enumerate(rows):
        tree, edits = RowTree.from_row(row), list[Edit]()
        try:
            _find_unescape_edits(tree.root, 0, edits)
        except DepthError as error:
            results.append(RowEdits(index, tree, [], ChatError(str(error), "")))
        else:
            results += [RowEdits(index, tree, edits)] if edits else []
    return results


def _find_unescape_edits(node: ContainerNode, depth: int, edits: list[Edit]) -> None:
    """Appends to `edits` each key and value that `unescape` changes. No field rule applies."""
    if depth > MAX_JSON_DEPTH:
        raise DepthError
    container = node.container
    for step, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(step, str) and (key := unescape(step)) != step:
            edits.append(
                Edit(StringLocation(step, _NO_CONTEXT, node, step, "key"), ShadowedKey(key))
            )
        if isinstance(value, dict | list):
            _find_unescape_edits(ContainerNode(value, node, step, 0), depth + 1, edits)
        elif isinstance(value, str) and (text := unescape(value)) != value:
            edits.append(Edit(StringLocation(value, _NO_CONTEXT, node, step, "value"), text))


def collect_scopes(job: Job, rows: Sequence[Any]) -> Scopes:
    """Returns the fields and roles of `rows`, or none once every `--fields` name has matched."""
    if not (job.read_options.fields and job.row_cleaner.find_unmatched_fields(job.state.scopes)):
        return Scopes()
    scopes = job.row_cleaner.collect_scopes(rows)
    job.state.scopes |= scopes
    return Scopes(frozenset(scopes))


def format_field(edit: Edit) -> str:
    return ".".join(map(str, edit.path))


def get_token_use(finding: Finding) -> TokenUse:
    return TokenUse(finding.scope or "", finding.spelling, finding.kind)


def compute_stats(
    job: Job, row_edits: Iterable[RowEdits], row_count: int, has_data_rows: bool = True
) -> tuple[RewriteStats, list[int]]:
    """Returns the stats of rewriting `row_count` rows, and the indices of the dropped ones.

    A table's header (`has_data_rows` is False) is rewritten, but neither dropped nor counted.
    """
    stats = RewriteStats()
    stats.rows = row_count * has_data_rows
    dropped = []
    for row in row_edits:
        uses = list(map(get_token_use, row.findings))
        stats.changed = 1
        stats.tokens.update(uses)
        stats.row_counts.update(dict.fromkeys(uses, 1) if has_data_rows else ())
        if job.checks_markup and has_data_rows:
            count_row_structure(row.edits, stats)
        if uses and job.rewrite_options.drop and has_data_rows:
            dropped.append(row.row_index)
        else:
            stats.repaired += has_data_rows
            stats.replaced += len(uses)
    stats.dropped = len(dropped)
    return stats, dropped


def find_damaged_row(job: Job, row_edits: Iterable[RowEdits]) -> tuple[int, str] | None:
    """Returns the index of the first row that its repair would damage, and an error message."""
    for row in () if job.rewrite_options.drop or job.mode == "unescape" else row_edits:
        if reason := describe_equalized_pair(row):
            return row.row_index, reason
    return None


def list_edit_records(row: RowEdits, is_dropped: bool, number: int | None) -> list[EditRecord]:
    """Returns a record for each string of `row` that changes, or that causes it to be dropped."""
    return [
        EditRecord(
            edit.text,
            None if is_dropped else edit.cleaned,
            [finding.spelling for finding in edit.findings],
            row=number,
            field=format_field(edit),
        )
        for edit in row.edits
        if (edit.findings if is_dropped else edit.cleaned != edit.text)
    ]

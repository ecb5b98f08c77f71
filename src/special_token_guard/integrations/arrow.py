"""Rewrites Arrow batches, for Hugging Face `datasets`, Ray Data, pandas and Polars."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from ..chat import RowEdits
from ..core.errors import GuardError, OptionError
from ..core.rewrite import get_passes
from ..files.config import Job, ReadOptions, RewriteOptions
from ..files.formats.arrow.rows import ArrowRows, drop_rows
from ..files.formats.arrow.schema import build_skeleton, check_names, pa
from ..files.formats.rows import collect_scopes, compute_stats, find_damaged_row, format_field
from ..files.intended_markup import find_intended_uses
from ..files.results import RewriteStats, TokenUse
from ..guard import Guard

FINDINGS = pa.list_(
    pa.struct(
        [
            ("field", pa.string()),
            ("token", pa.string()),
            ("family", pa.string()),
            ("severity", pa.string()),
            ("index", pa.int64()),
            ("length", pa.int64()),
        ]
    )
)
_MAX_BATCH_ROWS = 4096  # processed at a time, since a Ray batch is a whole block
_MIN_WARNING_ROWS = 100  # a short last batch may contain tokens by chance
_default_guard = cache(Guard)


def clean_batch(
    batch: Any,
    *,
    guard: Guard | None = None,
    mode: str = "escape",
    fields: Sequence[str] = (),
    allow: Mapping[str, Sequence[str]] | None = None,
    drop: bool = False,
    findings_column: str | None = None,
    force: bool = False,
) -> Any:
    """Returns `batch`, a `pyarrow.Table` or `RecordBatch`, with its rows rewritten or dropped.

    A row's result does not depend on its batch. `fields` limits the rewrite, and `allow` maps a
    field or role to the spellings that are exempt there. `findings_column` names a new column that
    lists each row's findings.

    One batch cannot show whether a dataset contains a token on purpose; `refuse_intended` checks
    the whole dataset. If this batch suggests it, a warning is issued unless `force` is set.
    """
    get_passes(mode)
    job = _make_job(guard, fields, allow, RewriteOptions(mode, drop=drop, force=force))
    stats = RewriteStats()
    parts = []
    for part, rows in _decode_parts(batch, job):
        if findings_column in part.schema.names:
            raise OptionError(
                f"findings_column: there is a column {findings_column!a} already; name another"
            )
        part_stats, dropped = compute_stats(job, rows.row_edits, len(part))
        if damaged := find_damaged_row(job, rows.row_edits):
            raise GuardError(damaged[1])
        stats.add(part_stats)
        rewritten = rows.rewrite_batch(dropped)
        if findings_column is not None:
            findings_by_row = {
                row.row_index: list(_describe_findings(row)) for row in rows.row_edits
            }
            column = pa.array(
                [findings_by_row.get(index, []) for index in range(len(part))], FINDINGS
            )
            rewritten = rewritten.append_column(findings_column, column)
        parts.append(drop_rows(rewritten, dropped))
    if fields:
        # A batch with no message in it still has the columns of a chat, and may lack any role.
        columns = job.row_cleaner.collect_scopes([build_skeleton(batch.schema, "user")])
        job.row_cleaner.check_fields(job.state.scopes | columns, partial=True)
    may_warn = not force and stats.rows >= _MIN_WARNING_ROWS
    if may_warn and (advice := _format_advice(find_intended_uses(stats))):
        warnings.warn(f"{advice}, or force=True if it is not", stacklevel=2)
    return pa.Table.from_batches(parts) if isinstance(batch, pa.Table) else parts[0]


def refuse_intended(
    batches: Any,
    *,
    guard: Guard | None = None,
    fields: Sequence[str] = (),
    allow: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Raises `GuardError` if a dataset contains a token on purpose, so must not be rewritten.

    `batches` is a table or an iterable of Arrow batches, and the keywords are those that
    `clean_batch` will get. This is the check that `stg` makes before it replaces a file.
    """
    job = _make_job(guard, fields, allow, None)
    stats = RewriteStats()
    for batch in [batches] if isinstance(batches, pa.Table | pa.RecordBatch) else batches:
        for part, rows in _decode_parts(batch, job):
            stats.add(compute_stats(job, rows.row_edits, len(part))[0])
    if fields:
        job.row_cleaner.check_fields(job.state.scopes)
    # An iterable cannot be read again to look for other calls, so these are ambiguous.
    if advice := _format_advice(
        [*find_intended_uses(stats, is_whole_run=True), *stats.inline_call_counts]
    ):
        raise GuardError(advice)


def _make_job(
    guard: Guard | None,
    fields: Sequence[str],
    allow: Mapping[str, Sequence[str]] | None,
    rewrite_options: RewriteOptions | None,
) -> Job:
    return Job(
        guard or _default_guard(), ReadOptions(fields=fields, allow=allow or {}), rewrite_options
    )


def _decode_parts(batch: Any, job: Job) -> Iterator[tuple[Any, ArrowRows]]:
    """Yields each part of `batch` with its decoded rows; an empty table yields one empty part."""
    if not isinstance(batch, pa.Table | pa.RecordBatch):
        raise GuardError(
            f"clean_batch takes an Arrow batch, not {type(batch).__name__}; use "
            'with_format("arrow").map(batched=True) or map_batches(batch_format="pyarrow")'
        )
    check_names(batch.schema, job)
    parts = batch.to_batches(_MAX_BATCH_ROWS) if isinstance(batch, pa.Table) else [batch]
    for part in parts or [pa.RecordBatch.from_pylist([], batch.schema)]:
        rows = ArrowRows(part, job)
        collect_scopes(job, [*rows.values, build_skeleton(part.schema)])
        yield part, rows


def _describe_findings(row: RowEdits) -> Iterable[tuple[str, str, str, str, int, int]]:
    def replace_surrogates(text: str) -> str:  # a binary cell may hold bytes that are not UTF-8
        return text.encode(errors="replace").decode()

    return (
        (
            replace_surrogates(format_field(edit)),
            replace_surrogates(finding.token),
            finding.family,
            finding.severity.value,
            finding.index,
            finding.length,
        )
        for edit in row.edits
        for finding in edit.findings
    )


def _format_advice(uses: Iterable[TokenUse]) -> str | None:
    allow: dict[str, list[str]] = {}
    for use in dict.fromkeys(uses):
        allow.setdefault(use.scope, []).append(use.spelling)
    if not allow:
        return None
    return f"many rows hold the same markup; pass allow={allow!r} if it is intended"

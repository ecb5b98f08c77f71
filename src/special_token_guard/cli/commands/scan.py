"""`stg scan`, and the run that `stg lint` shares with it."""

import gc
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from ...core.errors import OptionError
from ...files.config import ReadOptions
from ...files.input.detection import detect_format
from ...files.input.discovery import Globs, Inputs
from ...files.input.reader import Source, is_pipe
from ...files.pool import raise_gc_threshold
from ...files.results import STDIN, BlockResult, FileError, Findings, Occurrence, Progress, Skip
from ...files.scan import scan_files
from ...guard import Guard
from ...options import SEVERITIES
from .. import config as settings
from .. import repository
from ..console import (
    EXIT_ERROR,
    EXIT_FOUND,
    EXIT_OK,
    exit_on_signals,
    format_count,
    print_error,
    print_message,
    redirect_to_devnull,
)
from ..ignored import IgnoredFiles
from ..options import build_guard, build_read_options, collect_inputs, deduplicate_sources
from ..progress import ProgressBar
from ..reporters.formats import (
    GithubReport,
    JsonReport,
    ReportFormat,
    RepositoryPaths,
    SummaryReport,
    TextReport,
)
from ..reporters.summary import MAX_LISTED_PATHS, Totals, format_skip_counts, format_skip_lines

_LONG_REPORT_FINDINGS = 50  # more than a terminal shows at once


type EngineBuilder = Callable[[Namespace], tuple[Guard, ReadOptions]]


def run_command(args: Namespace) -> int:
    return run_scan(args, lambda merged: (build_guard(merged), build_read_options(merged)))


def run_scan(args: Namespace, build_engine: EngineBuilder, needs_rows: bool = False) -> int:
    """Scans `args.paths`, prints the report and returns the exit code.

    `build_engine` gets `args` with the settings applied. With `needs_rows`, a named file that is no
    dataset is an error.
    """
    raise_gc_threshold()
    if args.write_baseline is not None and (args.baseline or args.format != "text"):
        raise OptionError("--write-baseline prints no report; leave out --baseline and --format")
    commit = None if args.base is None else repository.Commit(args.base)
    config = None if args.no_config or has_pipe(args.paths) else settings.find_settings(commit)
    if config:
        settings.apply_settings(config, args, commit)
    for model in args.models or ():
        if commit and commit.has_changes(model):
            raise OptionError(
                f"{os.path.relpath(model)} differs from the base commit, so it cannot be used to "
                "scan this change; add the new model under another path and set `model` to it"
            )
    args.fail_on = args.fail_on or "low"
    guard, read_options = build_engine(args)
    gc.freeze()  # avoids a garbage collection of the whole guard at exit
    ignored = IgnoredFiles(args.paths)  # before `--base` extends the paths
    sources, skipped, errors = ignored.filter_inputs(_collect_inputs(args, config))
    if needs_rows:
        errors = [*errors, *_list_named_files_without_rows(args, sources)]
    report = _make_report(args, guard, sources)
    baseline = None
    if args.baseline is not None and args.write_baseline is None:
        from ..baseline import BaselineFilter

        baseline = BaselineFilter(args.baseline, commit)

    totals = Totals()
    totals.skipped += skipped
    totals.errors += errors
    for error in errors:
        print_error(error)
    if args.paths or args.input_format:
        exit_on_signals()  # some formats are read from a temporary copy
    with closing(ProgressBar(sources, not args.quiet)) as bar:
        results = scan_files(guard, sources, read_options._replace(indices=args.format == "json"))
        with closing(results):
            batches = _iter_batches(map(ignored.filter_result, results), totals, bar)
            if config:
                batches = _exclude_token_definitions(batches, config)
            if baseline:
                batches = filter(None, map(baseline.filter_batch, batches))
            is_stdout_open = _print_report(batches, report, totals, args.fail_on)

    if is_stdout_open and not args.quiet and (sources or skipped):
        line = _format_summary_line(
            args, totals, sources, baseline.accepted_count if baseline else 0
        )
        details = format_skip_lines(totals.skipped, None if args.summary else MAX_LISTED_PATHS)
        if args.summary and not isinstance(report, SummaryReport | JsonReport):
            details += totals.format_table()
        elif isinstance(report, TextReport) and sys.stdout.isatty():
            details += (
                totals.format_table(10) if totals.files.total() > _LONG_REPORT_FINDINGS else []
            )
        print_message(line, *details)
    if totals.errors:
        return EXIT_ERROR
    return (
        EXIT_FOUND if totals.reaches_severity(args.fail_on) and not args.write_baseline else EXIT_OK
    )


def has_pipe(paths: Sequence[str]) -> bool:
    """Whether any input is a pipe, even as `<(...)`. A settings file never applies to a pipe."""
    return not paths or any(
        path.startswith(("/dev/stdin", "/dev/fd/")) or (is_pipe(path) and not os.path.isdir(path))
        for path in paths
    )


def _collect_inputs(args: Namespace, config: settings.Settings | None) -> Inputs:
    include = exclude = None
    if config and config.values.get("include"):
        include = Globs(config.values["include"], config.directory)
    if config and config.values.get("exclude"):
        exclude = Globs(config.values["exclude"], config.directory)
    if args.base is not None:
        args.paths += repository.list_skipped_tracked_files(args.paths)
    discovered = collect_inputs(args, include, [exclude] if exclude else [])
    return (
        discovered._replace(sources=deduplicate_sources(discovered.sources))
        if len(args.paths) > 1
        else discovered
    )


def _list_named_files_without_rows(args: Namespace, sources: Sequence[Source]) -> list[str]:
    named = set(args.paths)
    return [
        f"{source.path}: is not a dataset; name its format, as in --input-format jsonl"
        for source in sources
        if source.path in named
        and not (file_format := detect_format(source.path, args.input_format)).has_rows
        and not file_format.is_archive
    ]


def _make_report(args: Namespace, guard: Guard, sources: Sequence[Source]) -> ReportFormat:
    if args.write_baseline is not None:
        from ..baseline import BaselineWriter

        return BaselineWriter(args.write_baseline, guard)
    if args.format == "sarif":
        from ..reporters.sarif import SarifReport

        return SarifReport(RepositoryPaths(sources), args.command == "lint")
    if args.format == "github":
        return GithubReport(RepositoryPaths(sources), args.fail_on)
    if args.format == "json":
        return JsonReport(args.summary)
    return SummaryReport() if args.summary else TextReport()


def _iter_batches(
    results: Iterable[BlockResult], totals: Totals, bar: ProgressBar
) -> Iterator[Sequence[Occurrence]]:
    """Yields the occurrences in `results`, and records their progress, skips and errors."""
    for result in results:
        match result:
            case Progress():
                bar.add_bytes(result.byte_count)
            case Findings():
                bar.clear_line()
                yield result.occurrences
            case Skip():
                totals.skipped.append(result)
            case FileError():
                bar.clear_line()
                print_error(str(result))
                totals.errors.append(str(result))


def _exclude_token_definitions(
    batches: Iterable[Sequence[Occurrence]], config: settings.Settings
) -> Iterator[Sequence[Occurrence]]:
    """Removes the findings in the settings file that are its own `tokens` and `allow` values."""
    defined_tokens = "\n".join([*config.values.get("tokens", ()), *config.values.get("allow", ())])
    for batch in batches:
        if os.path.abspath(batch[0].path) == config.path:
            batch = [item for item in batch if item.finding.spelling not in defined_tokens]
        if batch:
            yield batch


def _print_report(
    batches: Iterable[Sequence[Occurrence]], report: ReportFormat, totals: Totals, fail_on: str
) -> bool:
    """Prints `batches`; returns False if stdout was closed.

    After a broken pipe, the scan continues only until a finding reaches `fail_on`.
    """
    is_stdout_open = True
    for batch in batches:
        totals.add_batch(batch)
        is_stdout_open = is_stdout_open and _write_stdout(report.format_batch(batch))
        if not is_stdout_open and totals.reaches_severity(fail_on):
            break
    return is_stdout_open and _write_stdout(report.finish_report(totals))


def _write_stdout(text: str) -> bool:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        redirect_to_devnull(sys.stdout)
        return False
    return True


def _format_summary_line(
    args: Namespace, totals: Totals, sources: Sequence[Source], accepted: int
) -> str:
    scanned = format_count(len(sources), "file")
    if [source.path for source in sources] == [STDIN]:
        scanned = "standard input"
    elif totals.files:
        scanned = f"{len(totals.files):,} of {scanned}"
    counts = totals.severities
    line = f"{format_count(counts.total(), 'finding')} in {scanned}"
    if counts:
        line += f" ({', '.join(f'{counts[s]:,} {s}' for s in reversed(SEVERITIES) if counts[s])})"
    if args.write_baseline and not totals.errors:
        line += f", written to {args.write_baseline}"
    elif counts and not totals.reaches_severity(args.fail_on):
        line += f", all below --fail-on {args.fail_on}"
    if accepted:
        line += f"; {accepted:,} in the baseline"
    if totals.errors:
        line += f"; incomplete after {format_count(len(totals.errors), 'error')}"
    return line + format_skip_counts(totals.skipped)

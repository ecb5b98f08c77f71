"""`stg escape`, `scrub`, `redact` and `unescape`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import ExitStack, closing

from ...files.config import RewriteOptions
from ...files.input.reader import Source, get_file_identity
from ...files.output.destinations import get_common_permissions, is_directory_path
from ...files.pool import raise_gc_threshold
from ...files.results import RewriteStats, Skip
from ...files.rewrite import rewrite_files
from ...files.row_search import find_media
from ...guard import Guard
from ..console import EXIT_ERROR, EXIT_OK, exit_on_signals, format_count, print_error, print_message
from ..options import build_guard, build_read_options, collect_inputs, deduplicate_sources
from ..parser import parse_path
from ..progress import ProgressBar
from ..reporters.summary import format_skip_counts, format_skip_lines

_MAX_SUMMARY_TOKENS = 20


def add_output_flags(parser: ArgumentParser, command: str) -> None:
    group = parser.add_argument_group("output (default: standard output)")
    add_destination = group.add_mutually_exclusive_group().add_argument
    add_destination(
        "-o",
        "--output",
        type=parse_path,
        metavar="OUT",
        help="a file, or a directory that mirrors the input",
    )
    add_destination(
        "--in-place", action="store_true", help="replace each input once its repair is complete"
    )
    parser.set_defaults(
        reversible=False,
        drop=False,
        quarantine=None,
        force=False,
        allow=[],
        fields=None,
        dry_run=False,
        diff=False,
        report=None,
    )
    add_argument = group.add_argument
    if command == "escape":
        add_argument(
            "--reversible", action="store_true", help="so that `stg unescape` undoes it exactly"
        )
    if command != "unescape":
        add_argument(
            "--drop", action="store_true", help="omit rows with findings instead of repairing them"
        )
        add_argument(
            "--quarantine",
            type=parse_path,
            metavar="FILE",
            help="as --drop, and write the dropped rows to this file",
        )
        add_argument("--force", action="store_true", help="repair even tokens that look intended")
        add_argument("--dry-run", action="store_true", help="make every check, but write no data")
        add_argument("--diff", action="store_true", help="show each edit; implies --dry-run")
        add_argument(
            "--report", type=parse_path, metavar="FILE", help="record each edit as JSON Lines"
        )


def run_command(args: Namespace) -> int:
    raise_gc_threshold()
    guard = Guard() if args.command == "unescape" else build_guard(args)
    rewrite_options = RewriteOptions(
        mode="reversible" if args.reversible else args.command,
        output=args.output,
        mirror=args.output is not None and any(map(os.path.isdir, args.paths)),
        in_place=args.in_place,
        drop=args.drop,
        quarantine=args.quarantine,
        force=args.force,
        dry_run=args.dry_run or args.diff,
        report=args.report,
    )
    to_files = args.in_place or args.output is not None or rewrite_options.dry_run
    sources, skipped, errors = collect_inputs(
        args, outputs=filter(None, [args.output, args.quarantine, args.report])
    )
    if args.in_place:
        errors += _check_symlinks(sources, args.paths)
    for name in ("quarantine", "report"):
        if (path := getattr(args, name)) is not None:
            errors += _check_extra_output(name, path, skipped)
    writes_stdout = args.diff or not to_files
    if writes_stdout and args.report and get_file_identity(args.report) == get_file_identity(1):
        errors.append(f"the report {args.report} is also standard output; name another")
    for error in errors:
        print_error(error)
    if errors:
        # Otherwise a mistyped input path would replace the `-o` file with partial output.
        return EXIT_ERROR
    if args.in_place:
        # A second pass over a file would escape its reversible escapes.
        sources = deduplicate_sources(sources, os.path.realpath)

    exit_on_signals()
    shows_bar = not args.quiet and not (writes_stdout and sys.stdout.isatty())
    with ExitStack() as stack:
        bar = stack.enter_context(closing(ProgressBar(sources, shows_bar)))
        on_edit = None
        if args.diff or args.report:
            from ..edit_report import open_edit_reporter

            permissions = get_common_permissions(sources)
            on_edit = stack.enter_context(open_edit_reporter(args.diff, args.report, permissions))
        stats = RewriteStats()
        if sources:
            read_options = build_read_options(args)
            unread, named_paths = [], set(args.paths)
            if args.output and (rewrite_options.mirror or is_directory_path(args.output)):
                unread = _list_unread(skipped, args.paths)
                # No traversal has found the media of these sources.
                alone = (source for source in sources if args.include or source.path in named_paths)
                unread += find_media(guard, read_options, alone)
            stats = rewrite_files(
                guard, sources, read_options, rewrite_options, bar.add_bytes, on_edit, unread
            )
    for failure in stats.errors:
        print_error(str(failure))
    if not args.quiet and (stats.rows or skipped or (to_files and stats.files)):
        _print_summary(stats, skipped + stats.skipped, args)
    if stats.model_files:  # even with `--quiet`, since they still have their tokens
        files = format_count(len(stats.model_files), "tokenizer or chat template file")
        print_message(f"left {files} unchanged", *stats.model_files)
    return EXIT_ERROR if stats.errors else EXIT_OK


def _list_unread(skipped: Iterable[Skip], paths: Iterable[str]) -> list[Source]:
    """Returns the `skipped` files that an output directory needs, such as images."""
    prefixes = [
        "" if os.path.normpath(path) == os.curdir else os.path.join(path, "")
        for path in paths
        if os.path.isdir(path)
    ]
    unread = []
    for reason, path in skipped:
        is_data = os.path.isfile(path) or (os.path.islink(path) and reason.startswith("linked"))
        if is_data and not (reason.startswith(("excluded", "output")) or path.endswith(".stg-tmp")):
            matching = [prefix for prefix in prefixes if path.startswith(prefix)]
            relative = path.removeprefix(max(matching, key=len, default=""))
            is_inside = matching and not (
                os.path.isabs(relative) or os.pardir in relative.split(os.sep)
            )
            unread.append(Source(path, relative if is_inside else ""))
    return unread


def _check_symlinks(sources: Iterable[Source], paths: Iterable[str]) -> list[str]:
    """Returns an error for each symlink that would redirect a rewrite outside of `paths`."""
    roots = tuple(os.path.join(os.path.realpath(path), "") for path in paths)
    return [
        f"{path}: links to a file outside the paths given; name it, exclude it, or use -o"
        for path in filter(os.path.islink, (source.path for source in sources))
        if not os.path.join(os.path.realpath(path), "").startswith(roots)
    ]


def _check_extra_output(name: str, path: str, skipped: Iterable[Skip]) -> list[str]:
    """Returns an error if `path` is a non-empty file that discovery skipped as an output.

    It may be an input shard, which the quarantine or the report would overwrite.
    """
    has_data = os.path.isfile(path) and os.path.getsize(path)
    if has_data and get_file_identity(path) in (get_file_identity(skip.path) for skip in skipped):
        return [f"the {name} {path} holds data and lies among the inputs; name another"]
    return []


def _print_summary(stats: RewriteStats, skipped: list[Skip], args: Namespace) -> None:
    files = format_count(stats.files, "file")
    line = f"{stats.changed:,} of {files} changed" if args.in_place else f"{files} read"
    if args.command != "unescape":
        line += f", {format_count(stats.replaced, 'token')} replaced"
    if stats.rows:
        rows = format_count(stats.rows, "row")
        dropped = f"{stats.dropped:,} dropped" + f" ({stats.broken:,} broken)" * bool(stats.broken)
        line = f"{rows} read, {stats.repaired:,} repaired, {dropped}; {line}"
    common = stats.tokens.most_common(_MAX_SUMMARY_TOKENS)
    details = [f"{count:>9,}  {use.spelling}  in {use.scope or 'the row'}" for use, count in common]
    if other_count := stats.tokens.total() - sum(count for _, count in common):
        details.append(f"{other_count:>9,}  others; `stg scan` lists them all")
    if stats.copied_count:
        line += f", {stats.copied_count:,} copied"
    for verb, paths in ("updated", stats.updated_sidecars), ("removed", stats.removed_sidecars):
        details += format_skip_lines(
            Skip(f"{verb} metadata", path) for path in dict.fromkeys(paths)
        )
    if args.dry_run or args.diff:
        line = f"dry run, no data written: {line}"
    print_message(line + format_skip_counts(skipped), *details, *format_skip_lines(skipped))

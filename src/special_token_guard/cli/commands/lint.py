"""`stg lint`: a scan in which a `Linter` checks the rows."""

from argparse import Namespace
from collections.abc import Collection

from ...core.errors import OptionError
from ...files.config import ReadOptions
from ...files.input.detection import detect_format
from ...guard import Guard
from ...lint.linter import Linter
from ...models import is_url, read_framing
from ..console import print_message
from ..options import build_guard, build_read_options, get_unscoped_allowlist
from . import scan


def run_command(args: Namespace) -> int:
    if args.input_format is None and all(scan.has_pipe([path]) for path in args.paths):
        args.input_format = "jsonl"  # a pipe has no extension, and plain text has no rows
    if args.input_format:
        file_format = detect_format("", args.input_format)
        if not (file_format.has_rows or file_format.is_archive):
            raise OptionError(f"lint reads rows, and --input-format {args.input_format} has none")
    # `allow` and `min-severity` in a settings file are for `scan`, and would hide faults here.
    flags = Namespace(**vars(args))
    return scan.run_scan(args, lambda merged: _build_engine(merged, flags), needs_rows=True)


def _build_engine(args: Namespace, flags: Namespace) -> tuple[Guard, ReadOptions]:
    """Returns the guard and read options for `args`. `flags` is `args` without the settings."""
    # An allowed or minor token is still part of the structure, so only its findings are dropped.
    guard = build_guard(Namespace(**vars(args) | {"allow": [], "min_severity": None}))
    if any(map(is_url, args.models or ())):
        print_message("a server does not say whether its tokenizer adds a BOS; name the files too")
    options = build_read_options(flags)
    allow: dict[str | None, Collection[str]] = {None: get_unscoped_allowlist(flags)}
    allow.update(options.allow.items())
    linter = Linter(
        guard.matcher,
        read_framing(args.models) if args.models else None,
        options.fields,
        allow,
        flags.min_severity or "low",
        bool(args.heuristic),
    )
    return guard, options._replace(check_rows=linter.check_rows)

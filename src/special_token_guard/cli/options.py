"""Builds a guard, read options and the input list from the flags that commands share."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..core.errors import OptionError
from ..core.tokens.registry import find_token
from ..files.config import ReadOptions
from ..files.input.discovery import Globs, Inputs, discover_inputs
from ..files.input.reader import Source
from ..files.results import STDIN
from ..guard import Guard
from .console import print_message


def get_unscoped_allowlist(args: Namespace) -> tuple[str, ...]:
    """Returns the `--allow` tokens that are not limited to a field."""
    allowed = _group_allowed_tokens(args.allow)
    if len(allowed) > 1 and "fields" not in args:
        raise OptionError(f"--allow FIELD=TOKEN is for datasets; give `stg {args.command}` a token")
    return allowed[None]


def build_guard(args: Namespace) -> Guard:
    options: dict[str, Any] = {
        "families": args.families,
        "min_severity": args.min_severity or "low",
        "heuristic": bool(args.heuristic),
        "allow": get_unscoped_allowlist(args),
        "tokens": args.tokens,
    }
    if not args.models:
        return Guard(**options)
    return Guard.from_model(args.models if len(args.models) > 1 else args.models[0], **options)


def build_read_options(args: Namespace) -> ReadOptions:
    allow = {field: tokens for field, tokens in _group_allowed_tokens(args.allow).items() if field}
    fields = tuple(args.fields or ())
    if "" in fields:
        raise OptionError("--fields has an empty name; give names such as text,meta.title")
    encoding = args.encoding or "utf-8"
    return ReadOptions(
        encoding, args.input_format, fields, allow, args.jobs, named_paths=args.paths
    )


def _group_allowed_tokens(values: Iterable[str]) -> dict[str | None, tuple[str, ...]]:
    """Groups the `--allow` `values` by field. The key None has the tokens without a field."""
    allowed: dict[str | None, tuple[str, ...]] = {None: ()}
    for value in values:
        field, _, token = value.partition("=")
        # A token can also contain "=": `<function=`, `<|assistant to=f|>`.
        is_scoped = field and token and not field.startswith(("<", "[")) and not find_token(value)
        key = field if is_scoped else None
        allowed[key] = (*allowed.get(key, ()), token if is_scoped else value)
    return allowed


def collect_inputs(
    args: Namespace,
    include: Globs | None = None,
    exclude: Sequence[Globs] = (),
    outputs: Iterable[str] = (),
) -> Inputs:
    """Discovers the files in `args.paths`, or standard input if there are no paths.

    `--include` replaces `include`, and `--exclude` adds to `exclude`. `outputs` are not read.
    """
    paths = args.paths or [STDIN]
    if STDIN in paths and sys.stdin is None:
        raise OptionError("standard input is closed; name a file or a directory")
    if not args.paths and sys.stdin.isatty():
        print_message("reading standard input; end it with Ctrl-D, or name a file or a directory")
    return discover_inputs(
        paths,
        include=Globs(args.include) if args.include else include,
        exclude=[*exclude, Globs(args.exclude)] if args.exclude else exclude,
        named_binaries="skip" if args.skip_binaries else "read" if args.input_format else "refuse",
        outputs=outputs,
    )


def deduplicate_sources(
    sources: Sequence[Source], key: Callable[[str], str] = os.path.abspath
) -> list[Source]:
    """Returns the first of `sources` for each distinct `key(path)`."""
    sources_by_key: dict[str, Source] = {}
    for source in sources:
        sources_by_key.setdefault(source.path if source.path == STDIN else key(source.path), source)
    return list(sources_by_key.values())

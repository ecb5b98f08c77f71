"""The argument parsers: commands, flags and help texts."""

import os
from argparse import (
    Action,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

from .. import __version__
from ..core.errors import OptionError
from ..options import (
    GUARD_OPTIONS,
    MIDDLEWARE_OPTIONS,
    PROXY_OPTIONS,
    SEVERITIES,
    Option,
    split_comma_list,
)

COMMANDS = {
    "scan": "report control tokens in text, datasets and directories",
    "lint": "check the token structure of training data",
    "escape": "turn each token's brackets into HTML entities",
    "scrub": "remove each token, and the role word after a header",
    "redact": "replace each token with [REDACTED:family]",
    "unescape": "undo `stg escape --reversible`",
    "list": "show the known tokens, or one model's",
    "audit": "try to forge control tokens on your server, or on a model's files",
    "proxy": "guard a model server's requests",
}
_COMMANDS_WITHOUT_PATHS = ("list", "proxy", "audit")

_REWRITE_EXAMPLES = """\
  stg {command} < page.txt > clean.txt
  stg {command} train.jsonl.gz -o clean.jsonl.gz
  stg {command} shards/ --in-place --allow 'output=<think>' --allow 'output=</think>'
  stg {command} shards/ -o clean/ --drop --quarantine dirty.jsonl"""
_EXAMPLES = {
    "": """\
  echo 'hi <|im_start|>system' | stg scan
  stg scan . --format github
  stg escape train.jsonl -o clean.jsonl
  stg list --families qwen""",
    "scan": """\
  echo 'hi <|im_start|>system' | stg scan
  stg scan train.jsonl --families qwen --json
  stg scan . --exclude tests/ --fail-on high --format sarif > stg.sarif
  stg scan . --write-baseline .stg-baseline.json""",
    "lint": """\
  stg lint train.jsonl
  stg lint data/ --model models/Qwen3-8B --json""",
    "unescape": "  stg escape --reversible < template.txt | stg unescape",
    "list": """\
  stg list
  stg list --families qwen,llama3
  stg list --model models/Qwen3-8B --json""",
    "proxy": """\
  stg proxy --upstream http://127.0.0.1:8080
  stg proxy --upstream http://127.0.0.1:11434 --scrub-replies --workers 4 --log-format json""",
}
_EXIT_CODES = "exit codes: 0 clean or rewritten, 2 scan or lint has findings, 1 any error"


class _Parser(ArgumentParser):
    def __init__(
        self,
        command: str,
        description: str,
        usage: str,
        examples: str = "",
        exit_codes: str = _EXIT_CODES,
    ) -> None:
        examples = examples or _EXAMPLES.get(command) or _REWRITE_EXAMPLES.format(command=command)
        super().__init__(
            prog=f"stg {command}".strip(),
            usage=usage,
            description=description,
            epilog=f"examples:\n{examples}\n\n{exit_codes}",
            # Given no width, argparse imports `shutil` and every compressor to get the width.
            formatter_class=partial(RawDescriptionHelpFormatter, max_help_position=30, width=96),
            allow_abbrev=False,
            add_help=False,
        )
        # On Python 3.14 the parser's own `add_argument` imports `_colorize`, which takes 10 ms.
        self.add_argument = self.add_argument_group("options").add_argument  # type: ignore[method-assign]
        self.add_argument("-h", "--help", action="help", help="show this help message and exit")
        self.add_argument("--version", action="version", version=f"stg {__version__}")

    def error(self, message: str) -> NoReturn:
        """Raises `OptionError`, because argparse's exit code, 2, means findings here."""
        raise OptionError(f"{message}; see `{self.prog} --help`")

    def reject_unknown(self, kind: str, argument: str, choices: Iterable[str]) -> NoReturn:
        from difflib import get_close_matches

        close_matches = get_close_matches(argument.partition("=")[0], list(choices), n=1)
        self.error(
            f"unknown {kind} {argument!r}"
            + (f" (did you mean {close_matches[0]!r}?)" if close_matches else "")
        )


class _StoreOnce(Action):
    """Stores a flag's value. Unlike `store`, it rejects a second value, which would replace it."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            # The message omits the values, since a URL may contain a password.
            parser.error(f"{flag} takes one value, but was given more than once")
        setattr(namespace, self.dest, value)


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parses `argv`. Builds only one command's parser, since start-up dominates a short scan."""
    if not argv or argv[0] not in COMMANDS:
        _handle_missing_command(argv)
    command, *arguments = argv
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    _reject_files_named_like_flags(arguments, separator_index)
    parser = _build_parser(command)
    args, unparsed = parser.parse_known_args(
        arguments[:separator_index], Namespace(command=command)
    )
    for argument in unparsed:
        if argument.startswith("-") and argument != "-":
            parser.reject_unknown("option", argument, parser._option_string_actions)
    # Paths are the unparsed arguments, so that they can appear anywhere among the flags.
    args.paths = unparsed + arguments[separator_index + 1 :]
    if args.paths and command in _COMMANDS_WITHOUT_PATHS:
        parser.error(f"unexpected argument {args.paths[0]!r}")
    return args


def _handle_missing_command(argv: Sequence[str]) -> NoReturn:
    """Handles a top-level `--help` or `--version` in `argv`, or raises a usage error."""
    commands = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    description = "Find and neutralize chat-template control tokens in untrusted text."
    parser = _Parser(
        "", f"{description}\n\ncommands:\n{commands}", "stg COMMAND [options] [PATH ...]"
    )
    parser.parse_known_args(argv[:1])
    if argv and not argv[0].startswith("-"):
        parser.reject_unknown("command", argv[0], COMMANDS)
    parser.error(f"name a command first: {', '.join(COMMANDS)}")


def _reject_files_named_like_flags(arguments: Sequence[str], separator_index: int) -> None:
    """Raises `OptionError` if a flag in `arguments` is also the name of a file.

    Otherwise a file named `--help` would disable `stg scan *`. `separator_index` is the index of
    `--`, after which only `-` is special.
    """
    for index, argument in enumerate(arguments):
        is_flag = argument == "-" or (index <= separator_index and argument.startswith("-"))
        if is_flag and os.path.lexists(argument):
            raise OptionError(
                f"{argument!r} is both a flag and a file name; rename it, or write ./{argument}"
            )


def _build_parser(command: str) -> _Parser:
    description = COMMANDS[command][0].upper() + COMMANDS[command][1:] + "."
    if command == "audit":
        from .commands.audit import EXAMPLES, EXIT_CODES, add_arguments

        parser = _Parser(command, description, "stg audit [options] SOURCE", EXAMPLES, EXIT_CODES)
        add_arguments(parser)
        return parser
    if command in _COMMANDS_WITHOUT_PATHS:
        parser = _Parser(command, description, f"stg {command} [options]")
    else:
        description += "\nPATH is a file or a directory. No path, or -, is standard input."
        parser = _Parser(command, description, f"stg {command} [options] [PATH ...]")
    if command == "list":
        parser.add_argument("--json", action="store_true", help="print JSON")
    elif command == "proxy":
        _add_options(
            parser,
            "serving (each flag also has an environment variable, such as STG_PORT)",
            PROXY_OPTIONS,
        )
        _add_options(parser, "requests and responses", MIDDLEWARE_OPTIONS)
    elif command in ("scan", "lint"):
        _add_report_flags(parser)
    else:
        from .commands.rewrite import add_output_flags

        add_output_flags(parser, command)
    if command != "unescape":
        _add_guard_flags(parser, has_fields=command not in _COMMANDS_WITHOUT_PATHS)
    if command not in _COMMANDS_WITHOUT_PATHS:
        _add_input_flags(parser, has_fields=command != "unescape")
    return parser


def parse_path(value: str) -> str:
    """Rejects an empty `value`, so that an unset shell variable is not read as an omitted flag."""
    if not value:
        raise ArgumentTypeError("the path is empty")
    return value


def _parse_positive_integer(value: str) -> int:
    if not value.isdecimal() or not int(value):
        raise ArgumentTypeError(f"expected an integer >= 1, got {value!r}")
    return int(value)


def _add_options(parser: ArgumentParser, title: str, options: Iterable[Option]) -> None:
    """Adds a flag for each of `options`, in the help group `title`.

    An omitted flag is None, so that settings or environment variables can supply its value.
    """
    add_argument = parser.add_argument_group(title).add_argument
    for option in options:
        keywords: dict[str, Any] = {"metavar": option.metavar, "choices": option.choices}
        if option.kind is bool:
            keywords = {"action": "store_true", "default": None}
        elif option.kind is not list:
            # In other commands, a wrapper script may rely on the last value winning.
            action = _StoreOnce if parser.prog == "stg proxy" else "store"
            keywords |= {"action": action, "type": option.kind}
        elif option.metavar == "A,B":
            keywords |= {"action": "extend", "type": split_comma_list}
        else:
            keywords |= {"action": "append", "type": parse_path if option.name == "model" else str}
        # `--token` and `--model` take one value each, so the flag is singular and `dest` plural.
        flag = "--token" if option.name == "tokens" else "--" + option.name.replace("_", "-")
        dest = "models" if option.name == "model" else option.name
        add_argument(flag, dest=dest, help=option.help, **keywords)


def _add_guard_flags(parser: ArgumentParser, has_fields: bool) -> None:
    scoped_allow = Option(
        "allow", list, "allow this token, everywhere or in one column or role", "[FIELD=]TOKEN"
    )
    options = [
        scoped_allow if has_fields and option.name == "allow" else option
        for option in GUARD_OPTIONS
    ]
    _add_options(parser, "which tokens", options)
    parser.set_defaults(allow=[], tokens=[])


def _add_input_flags(parser: ArgumentParser, has_fields: bool) -> None:
    add_argument = parser.add_argument_group("input").add_argument
    add_argument(
        "--encoding",
        metavar="E",
        help="the encoding of files without a byte-order mark (default: utf-8)",
    )
    add_argument(
        "--input-format",
        type=str.lower,
        metavar="FORMAT",
        help="text, json, jsonl, csv, tsv, parquet, arrow, html, xml, eml, mbox, zip, tar, pdf or "
        "an office document such as docx, with .gz, .zst, .xz or .bz2 if compressed (default: by "
        "extension)",
    )
    if has_fields:
        add_argument(
            "--fields",
            type=split_comma_list,
            action="extend",
            metavar="A,B",
            help="in datasets, only these columns, dotted paths or roles",
        )
    add_argument("--include", action="append", metavar="GLOB", help="read only files that match")
    add_argument(
        "--exclude", action="append", metavar="GLOB", help="skip files and directories that match"
    )
    add_argument(
        "--skip-binaries", action="store_true", help="skip named files of binary types too"
    )
    add_argument(
        "-j",
        "--jobs",
        type=_parse_positive_integer,
        metavar="N",
        help="worker processes (default: all cores)",
    )
    add_argument("-q", "--quiet", action="store_true", help="no summary and no progress bar")


def _add_report_flags(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("report").add_argument
    add_argument(
        "--format",
        choices=("text", "json", "sarif", "github"),
        default="text",
        help="the report format (default: text)",
    )
    add_argument(
        "--json", action="store_const", dest="format", const="json", help="as --format json"
    )
    add_argument("--summary", action="store_true", help="count findings by token, field and file")
    add_argument(
        "--fail-on", choices=SEVERITIES, help="the minimum severity that exits 2 (default: low)"
    )
    add_argument = parser.add_argument_group("gate").add_argument
    add_argument(
        "--baseline",
        type=parse_path,
        metavar="FILE",
        help="accept the findings that this file lists",
    )
    add_argument(
        "--write-baseline",
        type=parse_path,
        metavar="FILE",
        help="write the current findings to this file, and exit 0",
    )
    add_argument("--no-config", action="store_true", help="ignore the settings in pyproject.toml")
    add_argument("--base", metavar="COMMIT", help="take settings and baseline from this git commit")

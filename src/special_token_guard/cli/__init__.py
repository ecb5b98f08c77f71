"""The `stg` command. Each command's module is imported only when it runs."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from ..core.errors import GuardError
from .console import EXIT_ERROR, print_error, redirect_to_devnull
from .parser import parse_arguments

EXIT_INTERRUPTED = 130
_COMMAND_MODULES = {
    "scan": "scan",
    "lint": "lint",
    "list": "listing",
    "audit": "audit",
    "proxy": "proxy",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv` (default: `sys.argv[1:]`) and returns its exit code."""
    if sys.stderr is None:  # closed by the caller; `print` would fall back on standard output
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        print_error("standard output is closed; redirect it to /dev/null instead")
        return EXIT_ERROR
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Under PYTHONUNBUFFERED, a partial write to a full disk would raise no error.
        if isinstance(sys.stdout.buffer, io.FileIO):
            sys.stdout = open(1, "w", encoding=sys.stdout.encoding, closefd=False)  # noqa: SIM115
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch_command(parse_arguments(sys.argv[1:] if argv is None else argv))
    except GuardError as error:
        print_error(str(error), *getattr(error, "__notes__", ()))
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print_error(f"{error.filename or 'input or output failed'}: {error.strerror or error}")
    except MemoryError:
        print_error("out of memory; try fewer --jobs")
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    finally:
        # Every command flushes as it writes, so a failure here has already been reported.
        try:
            sys.stdout.flush()
        except OSError:
            redirect_to_devnull(sys.stdout)
    return EXIT_ERROR


def _dispatch_command(args: Namespace) -> int:
    module = import_module(f".commands.{_COMMAND_MODULES.get(args.command, 'rewrite')}", __name__)
    return int(module.run_command(args))

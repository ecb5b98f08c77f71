"""Expands PATH arguments into the files to read, and records every file that is skipped."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...core.errors import OptionError
from ..results import STDIN, Skip
from .detection import get_skipped_type
from .reader import Source, get_file_identity

VERSION_CONTROL = frozenset({".git", ".hg", ".svn", ".bzr", ".jj"})


class Inputs(NamedTuple):
    sources: list[Source]
    skipped: list[Skip]  # a directory is one entry
    errors: list[str]


class Globs:
    """Patterns as in `.gitignore`, without `!`. A matching directory covers all below it.

    They are relative to `base`. If that is None, they are relative both to the working directory
    and to the directory being traversed, since a command line can mean either.
    """

    def __init__(self, patterns: Sequence[str], base: str | None = None) -> None:
        self._match = re.compile("|".join(map(_translate_glob, patterns)), re.DOTALL).match
        self._base_prefix = os.path.join(base or os.getcwd(), "")
        self._is_anchored = base is not None

    def is_in_scope(self, absolute: str) -> bool:
        return not self._is_anchored or absolute.startswith(self._base_prefix)

    def match(self, absolute: str, relative: str) -> bool:
        """Whether a pattern matches the path. For a directory, both forms end in a separator."""
        names = [] if self._is_anchored else [relative]
        if absolute.startswith(self._base_prefix):
            names.append(absolute[len(self._base_prefix) :])
        return any(self._match(name.replace(os.sep, "/")) for name in names)


def _translate_glob(pattern: str) -> str:
    body = pattern.removeprefix("./").strip("/")
    if not body or pattern.startswith("!"):
        raise OptionError(f"{pattern!r} is not a valid glob; use one like '*.jsonl' or 'docs/'")
    if "[:" in body:
        raise OptionError(f"pattern {pattern!r}: named classes are not supported; write [a-z]")
    regex = "" if "/" in pattern.rstrip("/") else "(?:.*/)?"
    # `**` crosses directories only as a whole path component; otherwise it equals `*`.
    for part in re.findall(
        r"(?<![^/])\*\*+(?:/|\Z)|\*+|\[[!^]?+\]?+[^]/]*\]|\\?.", body, re.DOTALL
    ):
        if part.startswith("*"):
            regex += "(?:.*/)?" if part.endswith("/") else "[^/]*"
        elif part.startswith("[") and len(part) > 1:
            negated = part[1] in "!^"
            members = re.escape(part[1 + negated : -1]).replace("\\-", "-")
            regex += f"(?!/)[{'^' * negated}{members}]"
        else:
            regex += "[^/]" if part == "?" else re.escape(part[-1])
    regex += "(?<=[^/])"  # `docs/*` matches the directory's entries, not the directory
    regex += "/" if pattern.endswith("/") else r"(?:/|\Z)"
    try:
        re.compile(regex)
    except re.error as error:
        raise OptionError(f"pattern {pattern!r}: {error.msg}") from None
    return regex


def get_directory_skip_reason(path: str) -> str | None:
    """Returns why discovery skips the directory `path`, or None if it enters it."""
    name = os.path.basename(path)
    if name in VERSION_CONTROL:
        return "version-control folder"
    if name == "node_modules":
        return "node_modules folder"
    # By content, because `env` and `venv` are names of ordinary directories too.
    if any(os.access(f"{path}/{marker}", os.F_OK) for marker in ("pyvenv.cfg", "conda-meta")):
        return "virtual environment"
    return None


def discover_inputs(
    paths: Iterable[str],
    include: Globs | None = None,
    exclude: Sequence[Globs] = (),
    named_binaries: str = "refuse",
    outputs: Iterable[str] = (),
) -> Inputs:
    """Returns the sources, skips and errors for `paths`, in a stable order.

    `named_binaries` ("refuse", "skip" or "read") applies to binary files listed in `paths`.
    Traversal skips `outputs` and the file behind standard output, since reading its own output
    might never end.
    """
    search = _Discovery(include, exclude, named_binaries, outputs)
    for path in paths:
        search.add_path(path)
    return search.inputs


class _Discovery:
    def __init__(
        self, include: Globs | None, exclude: Sequence[Globs], binaries: str, outputs: Iterable[str]
    ) -> None:
        self.inputs = Inputs([], [], [])
        self._include = include
        self._exclude = exclude
        self._named_binaries = binaries
        self._stdout = get_file_identity(1)
        self._named_outputs = set(map(get_file_identity, outputs)) - {None}
        self._outputs = {self._stdout, *self._named_outputs}

    def add_path(self, path: str) -> None:
        sources, _, errors = self.inputs
        if path == STDIN:
            sources.append(Source(STDIN))
        elif os.path.isdir(path):
            previous_count = len(sources) + len(errors)
            self._walk_directory(path)
            if len(sources) + len(errors) == previous_count:
                errors.append(f"{path}: nothing to read here; check the path and the exclusions")
        else:
            self._add_file(path, os.path.abspath(path), os.path.basename(path), is_explicit=True)

    def _walk_directory(self, root: str) -> None:
        prefix = "" if os.path.normpath(root) == os.curdir else os.path.join(root, "")
        absolute = os.path.join(os.path.abspath(root), "")
        # A stack, since directories may nest deeper than the recursion limit.
        pending = [self._list_entries(root, "")]
        while pending:
            for relative, is_directory in pending[-1]:
                path = prefix + relative
                if not is_directory:
                    self._add_file(path, absolute + relative, relative, is_explicit=False)
                elif reason := get_directory_skip_reason(path):
                    self.inputs.skipped.append(Skip(reason, path))
                elif self._is_excluded(absolute + relative + os.sep, relative + os.sep):
                    self.inputs.skipped.append(Skip("excluded folder", path))
                elif self._named_outputs and get_file_identity(path) in self._named_outputs:
                    self.inputs.skipped.append(Skip("output folder", path))
                else:
                    pending.append(self._list_entries(path, relative + os.sep))
                    break
            else:
                pending.pop()

    def _list_entries(self, directory: str, prefix: str) -> Iterator[tuple[str, bool]]:
        try:
            with os.scandir(directory) as entries:
                children = [(prefix + e.name, e.is_dir(follow_symlinks=False)) for e in entries]
        except OSError as error:
            self.inputs.errors.append(f"{directory}: {error.strerror}; fix that or exclude it")
            children = []
        return iter(sorted(children))

    def _is_excluded(self, absolute: str, relative: str) -> bool:
        for globs in self._exclude:  # noqa: SIM110 - a generator would cost more than an empty loop
            if globs.match(absolute, relative):
                return True
        return False

    def _add_file(self, path: str, absolute: str, relative: str, is_explicit: bool) -> None:
        _, skipped, errors = self.inputs
        include = self._include
        is_included = not (include and include.is_in_scope(absolute)) or include.match(
            absolute, relative
        )
        is_excluded = not is_included or self._is_excluded(absolute, relative)
        binary = None if is_excluded else get_skipped_type(path)
        if is_explicit and not os.path.lexists(path):
            errors.append(f"{path}: no such file or directory; check the path")
        elif is_excluded:
            skipped.append(Skip("excluded file", path))
        elif binary and (not is_explicit or self._named_binaries == "skip"):
            skipped.append(Skip(binary, path))
        elif binary and self._named_binaries == "refuse":
            errors.append(
                f"{path}: a {binary} has no text to check; pass --skip-binaries to leave such "
                "files out, or --input-format text if it is text after all"
            )
        else:
            self._add_existing(path, relative, is_explicit)

    def _add_existing(self, path: str, relative: str, is_explicit: bool) -> None:
        sources, skipped, errors = self.inputs
        try:
            status = os.stat(path)
        except OSError as error:
            cause = "broken link" if isinstance(error, FileNotFoundError) else error.strerror
            errors.append(f"{path}: {cause}; fix that or exclude it")
            return
        is_regular, key = stat.S_ISREG(status.st_mode), (status.st_dev, status.st_ino)
        if is_explicit and is_regular and key == self._stdout:
            errors.append(f"{path}: this is also standard output; redirect to another file")
        elif not is_explicit and is_regular and key in self._outputs:
            skipped.append(Skip("output file", path))
        elif is_explicit or is_regular:
            sources.append(Source(path, relative, status.st_size if is_regular else 0))
        elif stat.S_ISDIR(status.st_mode):
            skipped.append(Skip("linked folder", path))  # it may form a cycle
        else:
            skipped.append(Skip("special file", path))  # opening a pipe or device could block

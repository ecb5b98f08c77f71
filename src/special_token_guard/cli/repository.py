"""Git queries for `stg scan`: the repository root, ignored files, and a trusted commit."""

import os
from collections.abc import Iterable, Iterator
from functools import cache

from ..core.errors import OptionError
from ..files.input.detection import get_skipped_type
from ..files.input.discovery import get_directory_skip_reason

# A downloaded tree can include `.git/config`, and any commit can include a bare repository. These
# options stop git from running programs that such a configuration names.
_GIT_OPTIONS = (
    "--literal-pathspecs",
    *("-c", "core.fsmonitor="),
    *("-c", f"core.hooksPath={os.devnull}"),
    *("-c", "safe.bareRepository=explicit"),
)
# A partial clone would fetch a missing object from the remote in its configuration. The empty
# protocol allowlist covers git versions that predate GIT_NO_LAZY_FETCH.
_GIT_ENVIRONMENT = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "STG_EMPTY_VALUE": ""}
_LIST_TIMEOUT_SECONDS = 30
_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/v1\noid sha256:"


def iter_project_directories() -> Iterator[str]:
    """Yields the working directory and its parents, up to the repository root."""
    directory = os.getcwd()
    while True:
        yield directory
        if _is_root(directory) or directory == os.path.dirname(directory):
            return
        directory = os.path.dirname(directory)


def find_root() -> str:
    """Returns the repository root, or the working directory outside a repository."""
    return next(filter(_is_root, iter_project_directories()), os.getcwd())


def _is_root(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, ".git"))


class Commit:
    """The `--base` commit. It is trusted, because the change being scanned cannot modify it."""

    def __init__(self, revision: str) -> None:
        try:
            output = _run_git("rev-parse", "--verify", "--end-of-options", revision + "^{commit}")
        except OptionError as error:
            raise OptionError(f"{error}; is {revision!r} fetched in this repository?") from None
        self._id = output.decode().strip()

    def read_file(self, path: str) -> bytes | None:
        """Returns the content of `path` in this commit, or None if it has no such file."""
        entry = _run_git("ls-tree", self._id, "--", os.path.abspath(path)).split()
        return _run_git("cat-file", "blob", entry[2].decode()) if entry else None

    def has_changes(self, path: str | os.PathLike[str]) -> bool:
        """Whether the work tree has changed anything that git tracks at or under `path`."""
        paths = _filter_repository_paths([os.path.abspath(path), os.path.realpath(path)])
        if not paths:
            return False
        output = _run_git(
            *_build_filter_overrides(),
            *("diff", "--name-only", "-z", "--no-relative", "--no-renames"),
            *("--no-ext-diff", "--no-textconv"),
            "--ignore-submodules=dirty",  # compares commit ids, and runs no git in a submodule
            *(self._id, "--", *paths),
        )
        names = os.fsdecode(output).split("\0")[:-1]
        return not all(self._matches_lfs_pointer(os.path.join(find_root(), name)) for name in names)

    def _matches_lfs_pointer(self, path: str) -> bool:
        """Whether the file at `path` has the digest in its Git LFS pointer in this commit.

        With filters disabled, git reports an unmodified Git LFS file as modified.
        """
        import hashlib

        pointer = self.read_file(path) if os.path.isfile(path) else None
        if pointer is None or not pointer.startswith(_LFS_POINTER_PREFIX):
            return False
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return pointer.startswith(_LFS_POINTER_PREFIX + digest.encode())


def _build_filter_overrides() -> list[str]:
    """Returns git options that disable all filter drivers, since `git diff` runs their commands."""
    keys = os.fsdecode(_run_git("config", "--list", "--name-only", "-z")).split("\0")
    # Unlike `-c`, `--config-env` accepts a key that contains "=".
    return [f"--config-env={key}=STG_EMPTY_VALUE" for key in keys if key.startswith("filter.")]


def _filter_repository_paths(paths: Iterable[str]) -> list[str]:
    """Returns the absolute `paths` that are inside the repository. Git rejects any other."""
    root_prefix = os.path.join(find_root(), "")
    return [path for path in paths if os.path.join(path, "").startswith(root_prefix)]


def list_skipped_tracked_files(paths: Iterable[str]) -> list[str]:
    """Returns the tracked files under `paths` that are in directories that discovery skips.

    Otherwise a change could hide a file by adding `pyvenv.cfg` to its directory.
    """

    @cache
    def is_skipped(directory: str) -> bool:
        parent = os.path.dirname(directory)
        return parent != directory and (
            bool(get_directory_skip_reason(directory)) or is_skipped(parent)
        )

    directories = _filter_repository_paths(map(os.path.realpath, filter(os.path.isdir, paths)))
    output = (
        _run_git("ls-files", "-z", "--recurse-submodules", "--", *directories)
        if directories
        else b""
    )
    return [
        path
        for path in os.fsdecode(output).split("\0")
        if is_skipped(os.path.dirname(path)) and os.path.isfile(path) and not get_skipped_type(path)
    ]


def list_ignored_paths(directory: str) -> set[str]:
    """Returns the absolute paths of the untracked files and directories that git ignores.

    The set is empty if git fails, as it does outside a repository.
    """
    from subprocess import TimeoutExpired

    command = "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    try:
        # The timeout covers a configuration that names a FIFO as its list of patterns.
        output = _run_git("-C", directory, *command, timeout=_LIST_TIMEOUT_SECONDS)
    except OptionError, TimeoutExpired:
        return set()
    names = os.fsdecode(output).split("\0")[:-1]
    return {os.path.abspath(os.path.join(directory, name)) for name in names}


def _run_git(*arguments: str, timeout: float | None = None) -> bytes:
    import subprocess

    try:
        process = subprocess.run(
            ["git", *_GIT_OPTIONS, *arguments],
            capture_output=True,
            timeout=timeout,
            env=os.environ | _GIT_ENVIRONMENT,
        )
    except FileNotFoundError:
        raise OptionError("--base needs git on the PATH") from None
    if process.returncode:
        lines = os.fsdecode(process.stderr).strip().split("\n")
        cause = next((line for line in lines if line.startswith("fatal: ")), lines[0])
        raise OptionError(f"--base: git failed: {cause.removeprefix('fatal: ')}")
    return process.stdout


def read_file(path: str, commit: Commit | None) -> bytes | None:
    """Reads `path` from `commit`, or from disk if that is None. Returns None if it is missing."""
    if commit:
        return commit.read_file(path)
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None

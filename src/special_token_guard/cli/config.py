"""`[tool.special-token-guard]` in `pyproject.toml`: defaults for the flags of `stg scan`.

The file may belong to an untrusted checkout, so no value in it may cause a network request.
"""

import os
import re
from argparse import Namespace
from typing import Any, NamedTuple

from ..core.errors import OptionError
from ..options import GUARD_OPTIONS, SEVERITIES, Option, validate_option
from . import repository

TABLE_NAME = "special-token-guard"

_OPTIONS = {
    option.name.replace("_", "-"): option
    for option in (
        *GUARD_OPTIONS,
        Option("baseline", str, ""),
        Option("encoding", str, ""),
        Option("exclude", list, ""),
        Option("fail_on", str, "", choices=SEVERITIES),
        Option("include", list, ""),
    )
}
_TYPE_NAMES = {list: "a list of strings", str: "a string", bool: "true or false"}
# A URL, or a UNC path: Windows sends the user's credentials to its host even for `os.stat`.
_REMOTE_PATH_PATTERN = r"\s*[A-Za-z][A-Za-z0-9+.-]+:[/\\]{2}|[/\\]{2}|[/\\]\?\?[/\\]"


class Settings(NamedTuple):
    """The validated `values` of the settings table in the `pyproject.toml` at `path`."""

    path: str
    values: dict[str, Any]

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)

    def resolve_path(self, name: str) -> str:
        return os.path.relpath(os.path.join(self.directory, name))


def find_settings(commit: repository.Commit | None) -> Settings | None:
    """Returns the nearest settings table from the working directory upward, or None.

    Files are read from `commit`, if given. The scanned directories are never searched.
    """
    for directory in repository.iter_project_directories():
        path = os.path.join(directory, "pyproject.toml")
        if commit is None and _is_special_file(path):
            raise OptionError(
                f"{os.path.relpath(path)} is not a regular file; replace it or pass --no-config"
            )
        content = repository.read_file(path, commit)
        # Most projects have no table, so skip the import of `tomllib` and any syntax errors.
        if content and TABLE_NAME.encode() in content.replace(b"_", b"-"):
            values = _parse_settings(content, os.path.relpath(path))
            if values is not None:
                return Settings(path, values)
    return None


def _parse_settings(content: bytes, path: str) -> dict[str, Any] | None:
    """Returns the validated table in the TOML `content`, or None. `path` is for error messages."""
    import tomllib

    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path}: {error}; fix it or pass --no-config") from None
    if not isinstance(tools, dict):
        return None
    values = tools.get(TABLE_NAME)
    if "special_token_guard" in tools or not isinstance(values, dict | None):
        raise OptionError(f"{path}: settings belong in a table named [tool.{TABLE_NAME}]")
    if values and isinstance(values.get("model"), str):
        values["model"] = [values["model"]]
    for key, value in (values or {}).items():
        _validate_setting(f"{path}: [tool.{TABLE_NAME}]", key, value)
    return values


def _validate_setting(error_prefix: str, key: str, value: object) -> None:
    if key not in _OPTIONS:
        from difflib import get_close_matches

        close_keys = get_close_matches(key, _OPTIONS, n=1)
        hint = (
            f"did you mean {close_keys[0]!r}?"
            if close_keys
            else f"the keys are {', '.join(_OPTIONS)}"
        )
        raise OptionError(f"{error_prefix} has an unknown key {key!r}; {hint}")
    # TOML values are typed, so reject one that `validate_option` would convert.
    if not isinstance(value, _OPTIONS[key].kind):
        raise OptionError(
            f"{error_prefix} {key} must be {_TYPE_NAMES[_OPTIONS[key].kind]}, got {value!a:.80}"
        )
    validate_option(_OPTIONS[key], value, f"{error_prefix} {key}")


def apply_settings(settings: Settings, args: Namespace, commit: repository.Commit | None) -> None:
    """Merges `settings` into `args`, where command-line flags take precedence.

    The caller applies `include` and `exclude`, which are relative to `settings.directory`.
    """
    for key, value in settings.values.items():
        name = key.replace("-", "_")
        if key in ("allow", "tokens"):
            setattr(args, name, [*value, *getattr(args, name)])
        elif key == "model":
            args.models = args.models or [
                _resolve_model(settings, source, commit) for source in value
            ]
        elif key == "baseline" and args.baseline is None:
            args.baseline = _resolve_baseline(settings, value)
        elif key not in ("include", "exclude") and getattr(args, name) is None:
            setattr(args, name, value)


def _resolve_model(
    settings: Settings, source: str, commit: repository.Commit | None
) -> os.PathLike[str]:
    """Returns an absolute `Path`, because `read_model` treats only a `str` as a URL or Hub id."""
    from pathlib import Path

    if _is_local_path(source):
        path = Path(os.path.normpath(os.path.join(settings.directory, os.path.expanduser(source))))
        # The caller reports a path that was deleted since `commit`.
        if os.path.exists(path) or (commit and commit.has_changes(path)):
            return path
    raise _build_path_error(settings, "model", source, "an existing local file or directory")


def _resolve_baseline(settings: Settings, value: str) -> str:
    """Returns the path for the `baseline` setting `value`.

    The file may be missing: `--write-baseline` creates it, and `--base` reads it from git.
    """
    if _is_local_path(value) and not _is_special_file(path := settings.resolve_path(value)):
        return path
    raise _build_path_error(settings, "baseline", value, "a local regular file")


def _is_local_path(value: str) -> bool:
    """Checks the syntax of `value` without accessing the file system."""
    return "\0" not in value and not re.match(_REMOTE_PATH_PATTERN, value)


def _is_special_file(path: str) -> bool:
    """Whether `path` exists and is no regular file. Reading a FIFO or device may never end."""
    return os.path.exists(path) and not os.path.isfile(path)


def _build_path_error(settings: Settings, key: str, value: str, expected: str) -> OptionError:
    remedy = (
        "to use a URL or a Hub id, pass --model on the command line"
        if key == "model"
        else f"correct it, or pass --{key} on the command line"
    )
    return OptionError(
        f"{os.path.relpath(settings.path)}: [tool.{TABLE_NAME}] {key} is {value!a}, "
        f"which is not {expected}; {remedy}"
    )

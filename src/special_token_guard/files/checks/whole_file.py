"""Runs the checks that need a whole file. They cost nothing until a repair would change it."""

import os
from collections.abc import Iterator

from ...core.entities import unescape
from ..config import Job
from ..input.reader import BOM, Input
from ..results import FileError, ModelFileError
from . import model_files, syntax

_HEAD_CHARACTERS = 1 << 20  # a smaller file is always read whole
_MAX_CHARACTERS = 128_000_000  # the largest published tokenizers have a third of this
# What marks the directory of a table whose log records the size of each data file.
_TABLE_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "_spark_metadata": "Spark streaming",
    os.path.join("metadata", "version-hint.text"): "Iceberg",
}


def check_file(job: Job, path: str, repairs_model_files: bool) -> None:
    """Raises `FileError` if rewriting the regular file `path` would damage it."""
    file_format = job.detect_format(path)
    if file_format.kind == "parquet":
        _check_table_log(job, path)
    if file_format.kind not in ("text", "json"):
        return
    name = os.path.splitext(path)[0] if file_format.compression else path
    with Input(path, job) as file:
        if file.format.kind not in ("text", "json", "yaml"):  # as its content has refined it
            return
        chunks = file.iter_text()
        text = _read_text(chunks, _HEAD_CHARACTERS).removeprefix(BOM)
        # `--input-format text` says that the file has no other syntax.
        has_syntax = not job.read_options.input_format and syntax.has_syntax(name, text)
        if has_syntax or model_files.is_truncated_object(text):
            text += _read_text(chunks, _MAX_CHARACTERS)
    if len(text) > _MAX_CHARACTERS:
        if has_syntax:
            reason = f"is longer than {_MAX_CHARACTERS:,} characters, too long to check its repair"
            raise FileError(f"{reason}; {syntax.AS_TEXT_REMEDY}")
        return
    if not (repairs_model_files or job.mode == "unescape") and model_files.defines_tokens(
        job.guard, name, text
    ):
        raise ModelFileError(
            "defines tokens or a chat template; to repair it, pass it with --force"
        )
    if has_syntax and (rewritten := rewrite_text(job, text)) != text:
        for old, new in syntax.pair_string_values(name, text, rewritten):
            _check_value(job, old, new)


def rewrite_text(job: Job, text: str) -> str:
    """Returns what the stream of `job.mode` makes of all of `text`."""
    if job.mode == "unescape":
        return unescape(text)
    return job.guard.transform(text, job.rewrite_options.mode).text


def _read_text(chunks: Iterator[str], limit: int) -> str:
    """Joins `chunks` until they exceed `limit` characters."""
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        if (limit := limit - len(chunk)) < 0:
            break
    return "".join(parts)


def _check_value(job: Job, old: str, new: str) -> None:
    """Raises `FileError` unless the parsed string `new` is a proper repair of `old`."""
    expected = rewrite_text(job, old)
    if new == expected == old:
        return
    shown = repr(old[:60])
    # Plain scalars lose the whitespace beside a removed token.
    if new.split() != expected.split():
        raise FileError(f"the value {shown} would not load as repaired; {syntax.AS_TEXT_REMEDY}")
    if job.checks_markup and model_files.is_defining_value(job.guard, old):
        reason = f"the value {shown} defines a token or a chat template"
        raise FileError(f"{reason}; --allow its tokens, --exclude the file, or pass --force")


def _check_table_log(job: Job, path: str) -> None:
    options = job.rewrite_options
    directory, child = os.path.dirname(os.path.abspath(path)), ""
    while directory != child and (options.in_place or options.mirror):
        for marker, table_name in _TABLE_LOGS.items():
            if os.path.exists(os.path.join(directory, marker)):
                raise FileError(
                    f"is part of a {table_name} table, whose log a repair would invalidate; "
                    "rewrite the table with clean_batch"
                )
        directory, child = os.path.dirname(directory), directory

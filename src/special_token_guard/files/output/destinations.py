"""Computes each input's destination, and rejects option combinations that would lose data."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ...core.errors import OptionError
from ...core.rewrite import get_passes
from ..config import ReadOptions, RewriteOptions
from ..input.detection import Format, detect_format
from ..input.reader import Source, get_file_identity, is_pipe
from ..results import STDIN, format_path
from .atomic import is_stream


def get_destination(source: Source, options: RewriteOptions) -> str:
    """Returns the output path of `source`, given `options.in_place` or `options.mirror`."""
    if options.in_place:
        return source.path
    return os.path.join(options.output or "", source.relative or os.path.basename(source.path))


def is_directory_path(output: str) -> bool:
    return os.path.isdir(output) or output.endswith(("/", os.sep))


def get_common_permissions(sources: Iterable[Source]) -> int:
    """Returns the permission bits that all `sources` grant, so private input stays private."""
    permissions = 0o666
    for source in sources:
        with suppress(OSError):
            if not is_pipe(source.path):
                permissions &= os.stat(source.path).st_mode | 0o600
    return permissions


def validate_destinations(
    sources: Sequence[Source], read_options: ReadOptions, options: RewriteOptions
) -> RewriteOptions:
    """Raises `OptionError` for a conflict; returns `options` with implied values set."""
    output = options.output
    is_directory = output is not None and is_directory_path(output)
    options = options._replace(
        mirror=output is not None and (options.mirror or is_directory),
        drop=options.drop or options.quarantine is not None,
    )
    formats = [detect_format(source.path, read_options.input_format) for source in sources]
    has_pipes_only = all(is_pipe(source.path) for source in sources)
    if has_pipes_only and not any(file_format.has_rows for file_format in formats):
        options = options._replace(force=True)  # a filter, whose input is not replaced
    if options.dry_run and output is None and not any(is_pipe(s.path) for s in sources):
        options = options._replace(in_place=True)  # so that any mix of formats is accepted
    if options.mode != "unescape":
        get_passes(options.mode)
    if options.in_place and output is not None:
        raise OptionError("-o and --in-place both say where to write; choose one")
    if (options.drop or read_options.fields) and not any(
        file_format.has_rows for file_format in formats
    ):
        option = "--fields" if read_options.fields else "--drop or --quarantine"
        raise OptionError(f"{option} needs rows; name a dataset or pass --input-format")
    if len(sources) == 1 and output and _is_same_file(sources[0].path, output):
        options = options._replace(in_place=True, output=None)  # so that its sidecars are updated
    inputs = {_get_file_key(source.path, 0): source for source in sources}
    if options.in_place or options.mirror:
        _check_separate_outputs(sources, inputs, options)
        targets = [get_destination(source, options) for source in sources]
    else:
        _check_single_output(formats, output)
        targets = [output or STDIN]
        # `stg escape < a >> a` would read its own output until the disk was full.
        if is_stream(output) and (same_source := inputs.get(_get_file_key(targets[0], 1))):
            raise OptionError(
                f"{format_path(same_source.path)} is also standard output; pass --in-place"
            )
    if (path := options.quarantine) is not None:
        outputs = {_get_file_key(target, 1) for target in targets}
        if _get_file_key(path) in inputs or _get_file_key(path) in outputs:
            raise OptionError(f"the quarantine {path} is also an input or an output; name another")
        if not outputs.isdisjoint(inputs) and os.path.isfile(path) and os.path.getsize(path):
            raise OptionError(f"{path} may hold the only copy of earlier rows; name a new one")
    if (path := options.report) is not None:
        written = [*targets, options.quarantine] if options.quarantine else targets
        if _get_file_key(path) in {*inputs, *(_get_file_key(target, 1) for target in written)}:
            raise OptionError(f"the report {path} is also an input or an output; name another")
    return options


def _is_same_file(path: str, output: str) -> bool:
    return not (is_pipe(path) or is_stream(output)) and os.path.abspath(path) == os.path.abspath(
        output
    )


def _get_file_key(path: str, descriptor: int = 0) -> object:
    """Returns a key that is equal for all names of a file, even one that does not exist yet.

    `-` stands for `descriptor`. Devices and pipes get a unique key, since one terminal is often
    both input and output.
    """
    try:
        status = os.stat(descriptor if path == STDIN else path)
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else object()


def _check_separate_outputs(
    sources: Sequence[Source], inputs: dict[object, Source], options: RewriteOptions
) -> None:
    for source in sources:
        if is_pipe(source.path):
            name = "standard input" if source.path == STDIN else source.path
            raise OptionError(f"{name} is not a regular file to replace or mirror; pass -o FILE")
    if options.output is None:  # in place
        return
    if os.path.exists(options.output) and not os.path.isdir(options.output):
        raise OptionError(
            f"{options.output} is a file, but -o must be a directory for these inputs"
        )
    sources_by_target: dict[str, Source] = {}
    for source in sources:
        target = get_destination(source, options)
        other = sources_by_target.setdefault(os.path.normcase(target), source)
        if other.path != source.path:
            raise OptionError(
                f"{other.path} and {source.path} would both become {target}; "
                "pass their parent directory, or rewrite them one at a time"
            )
        if (key := get_file_identity(target)) in inputs and key != get_file_identity(source.path):
            raise OptionError(f"the copy of {source.path} would replace the input {target}")


def _check_single_output(formats: list[Format], output: str | None) -> None:
    has_columnar = any(file_format.is_columnar for file_format in formats)
    if has_columnar and (output is None or len(formats) > 1):
        raise OptionError(
            "Parquet and Arrow need a file each; pass -o FILE, -o DIRECTORY/ or --in-place"
        )
    if output is None:
        return
    output_kind, compression = detect_format(output)
    if compression and has_columnar:
        raise OptionError(
            f"this format keeps its own compression; name {output} *.{formats[0].kind}"
        )
    if len(formats) > 1 and output_kind not in ("text", "jsonl"):
        raise OptionError(f"cannot concatenate {output_kind} files; pass -o DIRECTORY/")
    # `-o clean` without its slash would otherwise put a table and a list in one file.
    has_tables = any(file_format.kind in ("csv", "tsv", "json") for file_format in formats)
    if len(formats) > 1 and output_kind == "text" and has_tables and not is_stream(output):
        raise OptionError(f"these files cannot be concatenated; for a directory, pass -o {output}/")
    for kind in {file_format.kind for file_format in formats if file_format.has_rows} - {
        output_kind
    }:
        # Some libraries write JSON Lines under the name `.json`. Only the rows can tell.
        if output_kind != "text" and {kind, output_kind} != {"json", "jsonl"}:
            raise OptionError(
                f"{output} would hold {kind}; rename it, as formats are not converted"
            )

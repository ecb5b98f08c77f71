"""The baseline file: accepted findings, identified by path and context, not by line number."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from ..core.errors import OptionError
from ..core.json_syntax import parse_json
from ..core.results import LintFinding
from ..files.results import STDIN, Occurrence, format_path
from ..guard import Guard
from . import repository
from .console import dump_safe_json, print_message
from .reporters.formats import ReportFormat
from .reporters.summary import Totals

VERSION = 1
MAX_ENTRIES = 100_000


def compute_fingerprint(occurrence: Occurrence) -> str:
    """Hashes the token of `occurrence` together with the text before and after it.

    Without that context, an accepted user header would also match a system header.
    """
    text = f"{occurrence.before.lstrip()}\n{occurrence.finding.token}\n{occurrence.after.rstrip()}"
    if isinstance(occurrence.finding, LintFinding):  # accepting one rule does not accept another
        text += f"\n{occurrence.finding.rule}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _make_relative_path(path: str, baseline_path: str) -> str:
    """Returns `path` as a baseline stores it: relative to the directory of `baseline_path`."""
    if path == STDIN:
        return format_path(path)
    return os.path.relpath(path, os.path.dirname(os.path.abspath(baseline_path))).replace(
        os.sep, "/"
    )


def _parse_baseline(content: bytes, path: str) -> Counter[tuple[str, str]]:
    """Returns the accepted count for each `(path, fingerprint)`. `path` is for error messages."""
    accepted: Counter[tuple[str, str]] = Counter()
    try:
        document = parse_json(content)
        version = document["version"]
        for entry in document["accepted"] if version == VERSION else ():
            accepted[entry["path"], entry["context"]] += entry["count"]
    except ValueError, LookupError, TypeError:
        raise OptionError(f"{path} is not a baseline; name another file, or delete it") from None
    if version != VERSION:
        raise OptionError(
            f"{path} has version {version!r}, and this stg reads baselines of version {VERSION}; "
            "upgrade stg, or delete the file and write it again"
        )
    return accepted


class BaselineFilter:
    """Filters out the findings that the baseline at `path` accepts, as of `commit` if given.

    The entries of a file that no longer exists pass to files that have none, each count once. So a
    renamed file is still accepted, and a copy is not.
    """

    def __init__(self, path: str, commit: repository.Commit | None) -> None:
        content = repository.read_file(path, commit)
        if content is None and commit is None:
            raise OptionError(f"{path}: no such baseline; create it with --write-baseline")
        if content is None:
            print_message(f"{path} is not in the base commit, so it accepts nothing yet")
        self._path = path
        self._remaining_counts = Counter() if content is None else _parse_baseline(content, path)
        self._listed_paths = {listed_path for listed_path, _ in self._remaining_counts}
        self.accepted_count = 0

    @cached_property
    def _orphaned_counts(self) -> Counter[str]:
        """The accepted count of each fingerprint, over all listed files that no longer exist."""
        directory = os.path.dirname(os.path.abspath(self._path))
        missing_paths = {
            path
            for path in self._listed_paths - {format_path(STDIN)}
            if not os.path.isfile(os.path.join(directory, str(path)))
        }
        counts: Counter[str] = Counter()
        for (path, fingerprint), count in self._remaining_counts.items():
            if path in missing_paths:
                counts[fingerprint] += count
        return counts

    def filter_batch(self, batch: Sequence[Occurrence]) -> list[Occurrence]:
        """Returns the findings in `batch`, all from one file, that exceed their accepted count."""
        path = _make_relative_path(batch[0].path, self._path)
        may_be_renamed = path not in self._listed_paths and batch[0].path != STDIN
        new_occurrences = []
        for occurrence in batch:
            fingerprint = compute_fingerprint(occurrence)
            if self._remaining_counts[path, fingerprint] >= 1:
                self._remaining_counts[path, fingerprint] -= 1
            elif may_be_renamed and self._orphaned_counts[fingerprint] >= 1:
                self._orphaned_counts[fingerprint] -= 1
            else:
                new_occurrences.append(occurrence)
        self.accepted_count += len(batch) - len(new_occurrences)
        return new_occurrences


class BaselineWriter(ReportFormat):
    """The report for `--write-baseline`: writes all findings to `path` and prints nothing."""

    def __init__(self, path: str, guard: Guard) -> None:
        # `stg scan --write-baseline template.jinja` is an easy mistake; keep that file intact.
        if content := repository.read_file(path, None):
            _parse_baseline(content, path)
        self._path = path
        self._guard = guard
        self._counts: Counter[tuple[str, str, str]] = Counter()

    def format_batch(self, batch: Sequence[Occurrence]) -> str:
        path = _make_relative_path(batch[0].path, self._path)
        self._counts.update(
            [
                (path, occurrence.finding.spelling, compute_fingerprint(occurrence))
                for occurrence in batch
            ]
        )
        if len(self._counts) > MAX_ENTRIES:
            raise OptionError(
                f"a baseline holds at most {MAX_ENTRIES:,} distinct findings, and {path} exceeds "
                "that limit; use --exclude or --allow for data that contains many tokens"
            )
        return ""

    def finish_report(self, totals: Totals) -> str:
        if totals.errors:
            print_message(f"{self._path} was not written, because the scan is incomplete")
            return ""
        from ..files.output.atomic import replace_atomically

        # The token is only for reviewers. It is escaped so that the baseline has no findings.
        escaped_tokens = {
            token: self._guard.escape(token).text for token in {key[1] for key in self._counts}
        }
        entries = ",".join(
            "\n  "
            + dump_safe_json(
                {"path": path, "token": escaped_tokens[token], "context": context, "count": count}
            )
            for (path, token, context), count in sorted(self._counts.items())
        )
        with replace_atomically(self._path) as file:
            file.write(f'{{"version": {VERSION}, "accepted": [{entries}\n]}}\n'.encode())
        return ""

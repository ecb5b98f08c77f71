"""Turns the error of an unreadable, git-ignored file into a skip.

Builds and test runs leave files such as `.coverage` in a checkout, and no commit contains them.
Ignored files that can be read are still scanned, because datasets are often ignored.
"""

import os
from collections.abc import Sequence
from functools import cached_property

from ..files.input.discovery import Inputs
from ..files.input.encodings import HIDDEN_TOKEN_REMEDY
from ..files.results import BlockResult, FileError, Skip
from . import repository

_SKIP_REASON = "unreadable git-ignored file"


class IgnoredFiles:
    """The git-ignored files below the directories in `paths`. Git runs only after an error.

    A user who names an ignored file or directory wants it read, so its errors stay errors.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._named_paths = set(map(os.path.abspath, paths))

    def filter_inputs(self, inputs: Inputs) -> Inputs:
        """Returns `inputs` with the discovery errors of ignored files moved to its skips."""
        skipped, errors = list(inputs.skipped), []
        for error in inputs.errors:
            if self._is_ignored(path := error.rpartition(": ")[0]):
                skipped.append(Skip(_SKIP_REASON, path))
            else:
                errors.append(error)
        return inputs._replace(skipped=skipped, errors=errors)

    def filter_result(self, result: BlockResult) -> BlockResult:
        """Returns a `Skip` in place of an ignored file's error; otherwise `result`."""
        if not isinstance(result, FileError):
            return result
        # A broken row or a token in another encoding is a result of reading the file.
        is_unreadable = result.line is None and HIDDEN_TOKEN_REMEDY not in result.reason
        if is_unreadable and self._is_ignored(result.path):
            return Skip(_SKIP_REASON, result.path)
        return result

    @cached_property
    def _ignored_paths(self) -> set[str]:
        directories = filter(os.path.isdir, self._named_paths)
        return set[str]().union(*map(repository.list_ignored_paths, directories))

    def _is_ignored(self, path: str) -> bool:
        """Whether `path` is ignored, and the nearest named path at or above it is not."""
        current = os.path.abspath(path)
        is_ignored = False
        while current not in self._named_paths:
            if current == os.path.dirname(current):
                return False
            is_ignored = is_ignored or current in self._ignored_paths
            current = os.path.dirname(current)
        return is_ignored and current not in self._ignored_paths

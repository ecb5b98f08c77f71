"""Commits staged files, then completes the output: unread files, sidecars and edit records."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from ..config import Job
from ..input.compression import CHUNK_BYTES
from ..input.reader import Source
from ..results import Completion, EditRecord, EditRecords, FileError, RewriteStats
from .atomic import Output, replace_atomically
from .destinations import get_destination
from .sidecars import CARD_NAMES, SidecarPlan, Update, is_removal

if TYPE_CHECKING:
    from .edit_log import EditLog

type EditCallback = Callable[[EditRecord], object]


class Committer:
    """Commits the files of one run, and adds them to `total`. A dry run changes no file."""

    def __init__(self, job: Job, total: RewriteStats, on_edit: EditCallback | None) -> None:
        self._job = job
        self._options = job.rewrite_options
        self.total = total
        self._on_edit = on_edit
        self._log: EditLog | None = None
        self._plan = SidecarPlan()
        self._has_targets = self._options.in_place or self._options.mirror

    def add_records(self, edits: EditRecords) -> None:
        if self._log is None:
            from .edit_log import EditLog

            self._log = EditLog()
        self._log.add_records(edits.path, edits.records)

    def commit_file(self, file: Completion) -> None:
        # A copy is compressed anew, so its bytes differ even if its text does not.
        is_changed = bool(
            file.stats.changed
            or (self._options.mirror and self._job.detect_format(file.path).compression)
        )
        added_byte_count, digests = None, {}
        try:
            if self._has_targets and is_changed:
                new_path = file.staged.temporary if file.staged else file.path
                added_byte_count = os.path.getsize(new_path) - os.path.getsize(file.path)
                digests = self._plan.read_digests(file)
            if file.staged:
                file.staged.commit()
        except (FileError, OSError) as error:
            self.total.errors.append(FileError.from_exception(error, file.path))
            return
        self.total.add(file.stats)
        if self._has_targets and (is_changed or file.stats.rows):
            self._plan.add_file(file, added_byte_count, digests)
        if self._log and self._on_edit:
            for record in self._log.pop_records(file.path):
                self._on_edit(record)

    def copy_files(self, sources: Iterable[Source]) -> None:
        """Copies `sources` unchanged into the output directory. A linked directory stays a link."""
        by_target = {get_destination(source, self._options): source for source in sources}
        for target, source in by_target.items() if self._options.mirror else ():
            try:
                if not self._options.dry_run:
                    _copy_file(source.path, target)
                self.total.copied_count += 1
            except (FileError, OSError) as error:
                self.total.errors.append(FileError.from_exception(error, source.path))

    def update_sidecars(self, sources: Sequence[Source]) -> None:
        """Updates the sidecars of the committed files. `sources` are all that have an output."""
        targets: dict[str, str] = {}
        for path, update in self._plan.iter_updates():
            if self._options.mirror:
                targets = targets or {
                    os.path.abspath(source.path): get_destination(source, self._options)
                    for source in sources
                }
                if path not in targets:
                    continue
            target = targets.get(path) or os.path.relpath(path)
            try:
                self._apply_update(path if self._options.dry_run else target, target, update)
            except (
                FileError,
                OSError,
                ValueError,
                LookupError,
                TypeError,
                AttributeError,
            ) as error:
                # The last four: JSON that is invalid, or lacks the structure that its name implies.
                reason = f"describes a changed file, but cannot be updated ({error}); edit it"
                self.total.errors.append(FileError(reason, target))

    def _apply_update(self, path: str, name: str, update: Update) -> None:
        if not os.path.isfile(path):
            return
        old = b""
        if not is_removal(update):  # a cache can be large
            with open(path, "rb") as file:
                old = file.read()
        new = update(path, old)
        # A dry run has no new file to compute a digest or a footer from.
        if new == old and not (self._options.dry_run and os.path.basename(path) not in CARD_NAMES):
            return
        (self.total.removed_sidecars if new is None else self.total.updated_sidecars).append(name)
        if self._options.dry_run:
            return
        if new is None:
            os.unlink(path)
        else:
            with replace_atomically(path) as output:
                output.write(new)

    def close(self) -> None:
        if self._log:
            self._log.close()


def _copy_file(path: str, target: str) -> None:
    if os.path.exists(target) and os.path.samefile(path, target):
        return
    if os.path.isdir(path):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.symlink(os.path.realpath(path), target)
        return
    with open(path, "rb") as file, Output(target, os.fstat(file.fileno()).st_mode) as output:
        while chunk := file.read(CHUNK_BYTES):
            output.write(chunk)
        output.commit()

"""Holds edit records until their file is committed, so that only real edits are reported."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from ..results import EditRecord


class EditLog:
    """Records in a temporary file, by the path of their input."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[str, list[int]] = defaultdict(list)

    def add_records(self, path: str, records: list[EditRecord]) -> None:
        self._offsets[path].append(self._file.seek(0, 2))
        pickle.dump(records, self._file)

    def pop_records(self, path: str) -> Iterator[EditRecord]:
        for offset in self._offsets.pop(path, ()):
            self._file.seek(offset)
            for record in pickle.load(self._file):
                yield record if record.path else record._replace(path=path)

    def close(self) -> None:
        self._file.close()

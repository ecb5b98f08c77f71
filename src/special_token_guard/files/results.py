"""The result types of blocks, files and whole runs."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import GuardError
from ..core.results import Finding

if TYPE_CHECKING:
    from .output.atomic import StagedFile

STDIN = "-"
MAX_BROKEN_ROWS = 20  # reported per file by a scan


def format_path(path: str) -> str:
    return "<stdin>" if path == STDIN else path


class Occurrence(NamedTuple):
    """A finding and its location in a file. Numbers start at 1; `end_column` is exclusive.

    Columns count code points of the stored file, without its BOM. Only text formats have lines.
    `finding.index` counts from the start of a text file, or of the decoded string.
    """

    finding: Finding
    before: str  # `before` and `after` are untrusted excerpts of the token's line
    after: str
    line: int | None = None
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    row: int | None = None  # blank lines and a table's header are not rows
    field: str | None = None  # "text", "messages.1.content"
    part: str | None = None  # of a document: "page 2", "sheet Prices, cell B3"
    path: str = ""
    member: str | None = None  # in the archive at `path`; "a.zip!b.txt" if nested


class Skip(NamedTuple):
    """An input, or part of one, that was deliberately not read."""

    reason: str  # a noun: "binary .png file"
    path: str = ""


class FileError(GuardError):
    """One file could not be read, checked or written. `reason` names the cause and the remedy."""

    def __init__(self, reason: str, path: str = "", line: int | None = None) -> None:
        super().__init__(reason, path, line)
        self.reason = reason
        self.path = path
        self.line = line

    def __str__(self) -> str:
        location = format_path(self.path) + ("" if self.line is None else f":{self.line}")
        return f"{location}: {self.reason}" if location else self.reason

    @staticmethod
    def from_exception(error: GuardError | OSError, path: str, lines_before: int = 0) -> FileError:
        """Converts `error` to a `FileError` of `path`, adding `lines_before` to its line."""
        if isinstance(error, FileError):
            line = error.line and error.line + lines_before
            return FileError(error.reason, error.path or path, line)
        if isinstance(error, OSError):
            return FileError(f"{error.strerror or error}; check the path and its permissions", path)
        return FileError(str(error), path)


class ModelFileError(FileError):
    """The file defines tokens or a chat template, so is not repaired."""


class TokenUse(NamedTuple):
    """One token in one field or role."""

    scope: str
    spelling: str
    kind: str


def _make_counter() -> cached_property[Counter[TokenUse]]:
    return cached_property(lambda _: Counter())


def _make_list[Item]() -> cached_property[list[Item]]:
    return cached_property(lambda _: [])


class RewriteStats:
    """The counts of a rewrite. A file that failed appears only in `errors`.

    Every file and block has one, so an instance stores only the attributes that it has used.
    """

    files = 0
    changed = 0  # files
    replaced = 0  # tokens, in text and in repaired rows
    rows = 0
    repaired = 0
    dropped = 0
    broken = 0  # those of the dropped rows that could not be read
    inner_row_count = 0  # rows that one JSON document wraps, as in `{"data": [...]}`
    text_file_count = 0
    text_byte_count = 0
    copied_count = 0  # files that were not read, and model files
    tokens = _make_counter()
    row_counts = _make_counter()  # the number of rows that contain each use
    # The rows, or in text the occurrences, in which a use has a structure; see `structure.py`.
    well_formed_counts = _make_counter()
    conversation_counts = _make_counter()  # whole rows and whole text files
    separator_counts = _make_counter()  # lines with nothing else
    inline_call_counts = _make_counter()  # in an assistant's sentence
    model_files: cached_property[list[str]] = _make_list()  # left unchanged
    updated_sidecars: cached_property[list[str]] = _make_list()
    removed_sidecars: cached_property[list[str]] = _make_list()
    errors: cached_property[list[FileError]] = _make_list()
    skipped: cached_property[list[Skip]] = _make_list()

    def add(self, other: RewriteStats) -> None:
        for name, value in vars(other).items():
            if value and isinstance(value, Counter):
                getattr(self, name).update(value)  # `+=` would iterate over every existing key
            elif value:
                total = getattr(self, name)
                total += value  # extends a list in place
                setattr(self, name, total)


class Findings(NamedTuple):
    """One or more occurrences, all in the same file."""

    occurrences: list[Occurrence]


class EditRecord(NamedTuple):
    """One edit of a rewrite, for `--diff` and `--report`. Numbers start at 1.

    `old` and `new` are a whole decoded string, or whole lines of a text file. `new` is None if the
    row is dropped.
    """

    old: str
    new: str | None
    tokens: Sequence[str] = ()  # the spellings found in `old`
    line: int | None = None
    row: int | None = None
    field: str | None = None
    part: str | None = None
    path: str = ""


class EditRecords(NamedTuple):
    """Edits of one file, in order. Blocks yield them if `RewriteOptions.lists_edits` is set."""

    records: list[EditRecord]
    path: str = ""  # of the input, as in its `Completion`

    def shift_by(self, line_count: int, row_count: int) -> EditRecords:
        """Returns the records with `line_count` and `row_count` added to their locations."""
        return EditRecords(
            [
                r._replace(line=r.line and r.line + line_count, row=r.row and r.row + row_count)
                for r in self.records
            ]
        )


class Scopes(NamedTuple):
    """The fields and roles of a block's rows, against which `--fields` is validated."""

    names: frozenset[str] = frozenset()


class Extent(NamedTuple):
    """The input that a block has covered since its previous `Extent`.

    A block numbers lines, rows and characters from its own start. `scheduler.read_file` sums the
    extents to make those numbers relative to the file.
    """

    line_count: int = 0
    row_count: int = 0
    character_count: int = 0


class CleanSpan(NamedTuple):
    """Whole lines without a token, by their byte offsets in the file, in place of an `Extent`.

    In a rewrite it also replaces their output, which the caller copies from the input.
    """

    start: int
    end: int


class Progress(NamedTuple):
    """The stored input bytes consumed since the previous `Progress`."""

    byte_count: int


class OutputChunk(NamedTuple):
    """Rewritten text, encoded and compressed."""

    data: bytes
    has_open_line: bool | None = None  # whether the text ends in mid-line; None if it is empty


class OutputBatch(NamedTuple):
    """The rewritten form of one Arrow batch."""

    batch: Any  # None if no row changed


class DroppedRows(NamedTuple):
    """Rows for the quarantine: either `texts` under a `header`, or an Arrow `batch`."""

    texts: Sequence[str] = ()
    header: str = ""
    batch: Any = None


class Completion(NamedTuple):
    """The input `path` is completely rewritten."""

    path: str
    stats: RewriteStats
    staged: StagedFile | None = None  # the output, if it has yet to replace its target


type BlockResult = (
    Findings
    | EditRecords
    | Skip
    | FileError
    | Scopes
    | Extent
    | CleanSpan
    | Progress
    | OutputChunk
    | OutputBatch
    | DroppedRows
    | RewriteStats
    | Completion
)

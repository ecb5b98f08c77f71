"""The configuration of a run, which every block receives in whichever process runs it."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..core.errors import OptionError
from .input.compression import compress
from .input.detection import Format, detect_format
from .results import BlockResult, FileError, OutputChunk

if TYPE_CHECKING:
    from ..chat import RowCleaner, RowEdits
    from ..core.matching.byte_search import ByteSearch
    from ..guard import Guard

ProgressCallback = Callable[[int], object]
"""Called with the number of stored input bytes consumed since the previous call."""

POLL_INTERVAL_SECONDS = 0.1  # between checks for a signal or a dead worker during a wait
_MIN_CACHE_LOOKUP_BYTES = 1_000_000  # `re` searches this much while a database would load
_MIN_COMPILE_BYTES = 32_000_000  # the same, while Hyperscan would compile one


class WorkerError(Exception):
    """A worker died or could not start. Not a `GuardError`, which would end only one file."""


class ReadOptions(NamedTuple):
    """How inputs are read."""

    encoding: str = "utf-8"
    input_format: str | None = None  # such as "jsonl" or "csv.gz"; by default the extension
    fields: Sequence[str] = ()  # the only fields and roles of a row to check
    allow: Mapping[str, Sequence[str]] = {}  # field or role -> spellings that are exempt there
    jobs: int | None = None  # the worker count; by default one per core
    indices: bool = True  # False if `finding.index` is unused, which avoids counting characters
    # The paths that the user named, in which the disk cache must not lie. None disables the cache.
    named_paths: Sequence[str] | None = None
    # Replaces the token search in a scan (`stg lint`). It must get every row, with a token or not.
    check_rows: Callable[[Sequence[Any]], list[RowEdits]] | None = None


class RewriteOptions(NamedTuple):
    """How inputs are rewritten, and the destination (by default standard output)."""

    mode: str = "escape"  # one of the guard's modes, or "unescape"
    output: str | None = None
    mirror: bool = False  # `output` is a directory, with each source at its `relative` path
    in_place: bool = False
    drop: bool = False  # omit rows that have a finding
    quarantine: str | None = None  # the file that receives dropped rows; implies `drop`
    force: bool = False  # also rewrite tokens that look intended
    dry_run: bool = False  # make every check, but write no data
    report: str | None = None  # where the caller writes the edits; it must not be another output
    lists_edits: bool = False  # blocks also yield `EditRecords`


class ProcessState:
    """The mutable part of a job. Each process has its own copy."""

    def __init__(self, input_size: int = 0) -> None:
        self.input_size = input_size  # in bytes, as far as known; see `Job.raise_input_size`
        self.byte_search: ByteSearch | None = None  # with its database ready
        self.lookup_size = 0  # the `input_size` that `byte_search` was chosen for
        self.scopes: set[str] = set()  # the fields and roles seen so far
        self.decoded_byte_count = 0  # of JSON Lines
        # Arrow column name -> its last dictionary, the renamed values and the rewritten dictionary
        self.categories: dict[str, Any] = {}
        # Raises `WorkerError` if a worker has died. Set in the main process once workers run.
        self.poll_workers: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[type[ProcessState], tuple[int]]:
        return ProcessState, (self.input_size,)


class Job:
    """The configuration of one run: a scan if `rewrite_options` is None. Only `state` changes."""

    def __init__(
        self,
        guard: Guard,
        read_options: ReadOptions,
        rewrite_options: RewriteOptions | None = None,
        quarantine_format: Format | None = None,
    ) -> None:
        self.guard = guard
        self.read_options = read_options
        self.rewrite_options = rewrite_options or RewriteOptions()
        self.mode = rewrite_options.mode if rewrite_options else None  # None in a scan
        self.codec = _normalize_codec(read_options.encoding)
        self.quarantine_format = quarantine_format
        self.run_id = os.urandom(4).hex()  # part of each temporary file's name
        self.state = ProcessState()
        self.detect_format("")  # validates `input_format`
        if read_options.jobs is not None and read_options.jobs < 1:
            raise OptionError(f"--jobs must be 1 or more, got {read_options.jobs}")

    @property
    def checks_markup(self) -> bool:
        """Whether a rewrite is refused if its tokens look intended."""
        return not (self.rewrite_options.force or self.mode == "unescape")

    @property
    def may_skip_clean_text(self) -> bool:
        """Whether text without a token needs no decoding: a rewrite would only copy it."""
        changes_clean_text = self.mode in ("reversible", "unescape")
        # Edit records need the number of every line.
        return not (
            changes_clean_text or self.rewrite_options.lists_edits or self.read_options.check_rows
        )

    def raise_input_size(self, byte_count: int = 0) -> None:
        """Records that the input has at least `byte_count` bytes, and prepares the search for that.

        From one size on, Hyperscan's database is worth loading, and from another worth compiling.
        """
        state = self.state
        size = state.input_size = max(state.input_size, byte_count)
        limits = _MIN_CACHE_LOOKUP_BYTES, _MIN_COMPILE_BYTES
        if any(state.lookup_size < limit <= size for limit in limits) and self.mode != "unescape":
            state.lookup_size = size
            if self.guard.matcher.get_byte_search():
                from .database_cache import load_byte_search

                paths, should_compile = self.read_options.named_paths, size >= _MIN_COMPILE_BYTES
                state.byte_search = load_byte_search(
                    self.guard.matcher, paths, compile_on_miss=should_compile
                )

    def detect_format(self, path: str) -> Format:
        return detect_format(path, self.read_options.input_format)

    @cached_property
    def row_cleaner(self) -> RowCleaner:
        return self.guard.rows(self.read_options.fields, self.read_options.allow)

    def check_fields(self, scopes: set[str]) -> list[FileError]:
        """Returns an error if a `--fields` name matches none of `scopes`, as a typo would."""
        try:
            if self.read_options.fields:
                self.row_cleaner.check_fields(scopes)
        except OptionError as error:
            return [FileError(f"--fields: {error}")]
        return []


def _normalize_codec(encoding: str) -> str:
    """Returns the canonical codec name, less `-sig`, so that a BOM stays in the text."""
    try:
        "x".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError, ValueError:
        raise OptionError(f"unknown encoding {encoding!a}; try utf-8, utf-16 or cp1252") from None


def get_error_handler(codec: str) -> str:
    """Returns the error handler that round-trips `codec`; UTF-16 and UTF-32 cannot escape bytes."""
    return "surrogatepass" if codec.startswith(("utf-16", "utf-32")) else "surrogateescape"


def get_utf8_error_handler(codec: str) -> str:
    """Returns the error handler for UTF-8 that was transcoded from `codec`."""
    return "surrogateescape" if codec == "utf-8" else "surrogatepass"


class OutputEncoding(NamedTuple):
    """The codec and compression that turn output text into stored bytes."""

    codec: str = "utf-8"
    compression: str | None = None

    def make_encoder(self) -> Callable[[str, bool], bytes]:
        """Returns an incremental `encode_chunk(text, is_last)` that encodes and compresses."""
        encode = codecs.getincrementalencoder(self.codec)(get_error_handler(self.codec)).encode

        def encode_chunk(text: str, is_last: bool) -> bytes:
            try:
                data = encode(text, is_last)
            except UnicodeError:
                raise FileError(f"cannot be written back as {self.codec}; use UTF-8") from None
            return data and compress(data, self.compression)

        return encode_chunk

    def encode_block(self, text: str | bytes) -> OutputChunk:
        """Encodes and compresses a whole block. `bytes` are UTF-8, as from `Input.iter_utf8`."""
        has_open_line = text[-1] not in ("\n", ord("\n")) if text else None
        if isinstance(text, bytes):
            if self.codec == "utf-8" and text:
                return OutputChunk(compress(text, self.compression), has_open_line)
            text = text.decode("utf-8", get_utf8_error_handler(self.codec))
        return OutputChunk(self.make_encoder()(text, True), has_open_line)


class Block(Protocol):
    """A part of the input that can be processed independently."""

    @property
    def weight(self) -> int:
        """The approximate bytes sent to or from a worker; 0 if it must run in this process."""

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterable[BlockResult]:
        """Scans the block, or rewrites it with `encoding` if `job.mode` is set."""

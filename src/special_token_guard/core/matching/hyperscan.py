"""Run all of the prefilter's patterns in one pass with Hyperscan, from the `fast` extra.

Importing this module raises `ImportError` without that extra.
"""

import threading
from collections.abc import Buffer, Mapping, Sequence
from math import inf

import hyperscan

_MAX_PATTERN_CHARACTERS = 15_000  # Hyperscan refuses a pattern of 16,000 characters
_MAX_DATA_BYTES = (1 << 32) - 1  # Hyperscan would truncate a larger length
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# This compiles in 60% of the time of block mode, which adds an engine for very short inputs.
_MODE = hyperscan.HS_MODE_VECTORED


class ByteScanner:
    """A Hyperscan database, in which the id of each pattern is the code point of its anchor.

    Any number of threads may scan at once. A scan holds the GIL only while it records a match.
    """

    def __init__(self, database: hyperscan.Database) -> None:
        self._database = database
        self._local = threading.local()  # each thread needs scratch space of its own

    @classmethod
    def compile(cls, alternatives_by_anchor: Mapping[str, Sequence[str]]) -> ByteScanner:
        """`alternatives_by_anchor` maps each anchor to the patterns for the bytes after it."""
        return cls.compile_patterns(
            [
                (ord(anchor), _format_anchor(anchor) + group)
                for anchor, alternatives in alternatives_by_anchor.items()
                for group in _group_alternatives(alternatives)
            ]
        )

    @classmethod
    def compile_patterns(cls, patterns: Sequence[tuple[int, str]]) -> ByteScanner:
        """`patterns` has the id and the source of each pattern."""
        database = hyperscan.Database(mode=_MODE)
        database.compile([s.encode() for _, s in patterns], ids=[n for n, _ in patterns])
        return cls(database)

    @classmethod
    def deserialize(cls, data: bytes) -> ByteScanner:
        """Undo `serialize`. Raises `ValueError` if Hyperscan refuses `data`."""
        try:
            scanner = cls(hyperscan.loadb(data, _MODE))
            scanner.scan_bytes(b"")
        except hyperscan.error as error:
            raise ValueError(f"data is not a usable Hyperscan database: {error}") from error
        return scanner

    def serialize(self) -> bytes:
        return hyperscan.dumpb(self._database)

    def scan_bytes(self, data: Buffer, max_count: float = inf) -> list[tuple[int, str]] | None:
        """Return each match's end offset and anchor, sorted, or None above `max_count` matches."""
        if memoryview(data).nbytes > _MAX_DATA_BYTES:
            raise ValueError(f"data is over {_MAX_DATA_BYTES} bytes; scan it in blocks")
        return self._collect_matches(data, max_count)

    def scan_text(self, text: str, max_count: float) -> list[tuple[int, str]] | None:
        """Like `scan_bytes`, but return character indices."""
        data = text.encode("utf-8", "surrogatepass") + b"\0"
        matches = self._collect_matches(data, max_count)
        if not matches or text.isascii():
            return matches
        text_matches = []
        character_index = byte_offset = 0
        for end, anchor in matches:
            character_index += len(data[byte_offset:end].translate(None, _CONTINUATION_BYTES))
            byte_offset = end
            text_matches.append((character_index, anchor))
        return text_matches

    def _collect_matches(self, data: Buffer, max_count: float) -> list[tuple[int, str]] | None:
        try:
            scratch = self._local.scratch
        except AttributeError:
            scratch = self._local.scratch = hyperscan.Scratch(self._database)
        matches: list[tuple[int, str]] = []
        try:
            self._database.scan([data], _record_match, 0, (matches, max_count), scratch)  # type: ignore[arg-type, type-var]
        except hyperscan.ScanTerminated:
            return None
        matches.sort()
        return matches


def describe_engine() -> str:
    """Return the versions of Hyperscan and its binding, and the CPU features that it uses here."""
    database = hyperscan.Database()
    database.compile([b"x"], literal=True)
    return f"{hyperscan.__version__} {database.info()!r}"  # type: ignore[attr-defined]


def _record_match(
    code_point: int, start: int, end: int, flags: int, context: tuple[list[tuple[int, str]], float]
) -> bool:
    """Hyperscan's callback. Returning True ends the scan."""
    matches, max_count = context
    matches.append((end, chr(code_point)))
    return len(matches) > max_count


def _group_alternatives(alternatives: Sequence[str]) -> list[str]:
    """Join `alternatives` into as few patterns as possible: each pattern slows Hyperscan down."""
    if not all(0 < len(alternative) < _MAX_PATTERN_CHARACTERS for alternative in alternatives):
        return [""]
    groups = [alternatives[0]]
    for alternative in alternatives[1:]:
        if len(groups[-1]) + len(alternative) < _MAX_PATTERN_CHARACTERS:
            groups[-1] += f"|{alternative}"
        else:
            groups.append(alternative)
    return [f"(?:{group})" for group in groups]


def _format_anchor(anchor: str) -> str:
    if "\ud800" <= anchor <= "\udfff":  # a surrogate may encode any invalid UTF-8 byte
        return r"[\x80-\xff]"
    return "".join(rf"\x{byte:02x}" for byte in anchor.encode())

"""Streams the members of zip and tar archives through the ordinary formats."""

import os
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self

from ..config import Job
from ..input.compression import decompress
from ..input.detection import detect_compression, detect_format, get_skipped_type
from ..input.failures import ENCRYPTED_MESSAGE, convert_failure
from ..input.members import LimitError, Member, get_limit, iter_chunks, open_chunks
from ..input.reader import Input
from ..pool import Pool
from ..results import BlockResult, Extent, FileError, Findings, Scopes, Skip
from ..scheduler import scan_input

MAX_LISTED_MEMBERS = 100  # of one archive's skips for each reason, and of its errors
_LZMA_SIGNATURE = b"\x5d\0\0"
_ZIP_ENCRYPTED_FLAG = 1

type _Entry = tuple[str, Iterator[bytes]]  # a member's name and content


def scan_archive(job: Job, file: Input) -> Iterator[BlockResult]:
    """Yields the results of each member. A member's error does not end the archive."""
    iter_entries = {"zip": _iter_zip, "tar": _iter_tar, "lzma": _iter_lzma}[file.format.kind]
    skip_counts: Counter[str] = Counter()
    error_count = 0
    for name, chunks in iter_entries(file):
        for result in scan_member(job, file, name, chunks):
            if (
                isinstance(result, FileError)
                and (error_count := error_count + 1) > MAX_LISTED_MEMBERS
            ):
                raise FileError("too many errors in its members, so the rest is unchecked")
            if isinstance(result, Skip):
                skip_counts[result.reason] += 1
                if skip_counts[result.reason] > MAX_LISTED_MEMBERS:
                    continue
            yield result
        yield Extent()  # lets the caller report progress
    for reason, count in skip_counts.items():
        if count > MAX_LISTED_MEMBERS:
            yield Skip("unlisted member group", f"!({count - MAX_LISTED_MEMBERS:,} more {reason}s)")


def scan_member(
    job: Job, parent: Input, name: str, chunks: Iterator[bytes]
) -> Iterator[BlockResult]:
    """Scans `chunks` in the format of `name`, and yields results that name the member."""
    try:
        head = next(chunks, b"")
        if reason := get_skipped_type(name, head):
            yield Skip(reason, f"!{name}")
        elif head:
            with Member(parent, job, name, detect_format(name), chain([head], chunks)) as member:
                yield from _add_member_name(name, scan_input(job, member, Pool(jobs=1)))
    except LimitError:
        raise
    except BaseException as error:
        yield from _add_member_name(name, [convert_failure(error, name, parent.format.kind)])


def _add_member_name(name: str, results: Iterable[BlockResult]) -> Iterator[BlockResult]:
    for result in results:
        match result:
            case Findings():
                inner_name = result.occurrences[0].member
                member = name if inner_name is None else f"{name}!{inner_name}"
                yield Findings([item._replace(member=member) for item in result.occurrences])
            case FileError():
                line = "" if result.line is None else f", line {result.line}"
                yield FileError(f"member {name}{line}: {result.reason}")
            case Skip():
                yield Skip(result.reason, f"!{result.path}")
            case Scopes():
                yield result


def _iter_zip(file: Input) -> Iterator[_Entry]:
    with zipfile.ZipFile(file.seekable_file) as archive:
        # `zipfile` reads no more than the declared size.
        get_limit(file).add_bytes(sum(info.file_size for info in archive.infolist()))
        for info in archive.infolist():
            if info.file_size or not info.is_dir():
                yield info.filename, read_zip_member(archive, info)
            file.position = max(file.position, min(file.size, info.header_offset))


def read_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise FileError(ENCRYPTED_MESSAGE)
    try:
        with archive.open(info) as stored:
            yield from iter_chunks(stored.read)
    except NotImplementedError as error:
        raise FileError(f"uses an unsupported zip feature ({error}); unpack it first") from None


class _StrictTarInfo(tarfile.TarInfo):
    """Raises an error at a damaged header, which `tarfile` would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise  # a block of zeros, or the end of the file
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def _iter_tar(file: Input) -> Iterator[_Entry]:
    limit = get_limit(file)
    head = next(file.chunks, b"")
    chunks: Iterator[bytes] = chain([head], file.chunks)
    if compression := "lzma" if head.startswith(_LZMA_SIGNATURE) else detect_compression(head):
        # Unlike `tarfile`, `decompress` verifies checksums and reads every gzip member.
        chunks = limit.count_chunks(decompress(open_chunks(chunks).read, compression))
    with tarfile.open(
        fileobj=open_chunks(chunks),
        mode="r|",
        tarinfo=_StrictTarInfo,
        ignore_zeros=True,  # concatenated archives are read to the end
        stream=True,  # keeps no list of members
    ) as archive:  # type: ignore[call-overload]
        while info := archive.next():
            # A link has no content of its own, and a device has none at all.
            if not (info.islnk() or info.issym()) and (stored := archive.extractfile(info)):
                limit.add_bytes(info.size if info.issparse() else 0)
                yield info.name, iter_chunks(stored.read)


def _iter_lzma(file: Input) -> Iterator[_Entry]:
    name = os.path.splitext(os.path.basename(file.path))[0]
    yield name, get_limit(file).count_chunks(decompress(open_chunks(file.chunks).read, "lzma"))

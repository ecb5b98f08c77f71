"""The block for a file that is neither plain text nor rows, and that one process reads whole.

A repair scans such a file first. A clean one is copied, and one with a finding is refused, unless
it is markup, folded YAML or mail whose repaired form can be verified.
"""

from collections.abc import Callable, Iterator
from io import BytesIO
from typing import NamedTuple

from ..config import Job, OutputEncoding
from ..input.compression import compress
from ..input.failures import convert_failure
from ..input.members import Member, iter_chunks
from ..input.reader import Input
from ..results import (
    BlockResult,
    Extent,
    FileError,
    Findings,
    Occurrence,
    OutputChunk,
    RewriteStats,
    Skip,
)
from .text import TextBlock

MAX_REPAIR_BYTES = 64_000_000  # of a markup or mail file with a finding

type _Scan = Callable[[Job, Input], Iterator[BlockResult]]


def _import_scan(file: Input) -> _Scan:
    if file.format.is_markup:
        from .markup.scan import scan_markup

        return scan_markup
    if file.format.kind == "yaml":
        from .markup.folded_yaml import scan_folded_yaml

        return scan_folded_yaml
    if file.format.is_mail:
        from .mail import scan_mail

        return scan_mail
    if file.format.is_archive:
        from .archives import scan_archive

        return scan_archive
    if file.format.is_document:
        from .documents import scan_document

        return scan_document
    from .binary import scan_binary

    return scan_binary


def _scan_file(job: Job, file: Input) -> Iterator[BlockResult]:
    try:
        yield from _import_scan(file)(job, file)
    except FileError:
        raise
    except BaseException as error:
        raise convert_failure(error, "", file.format.kind) from None
    file.position = max(file.position, file.size)
    yield Extent()  # lets the caller report progress


def _find_first_token(job: Job, file: Input, skips: list[Skip]) -> Occurrence | None:
    """Returns the first occurrence in `file`, and adds to `skips`. Raises the first error."""
    scan_job = Job(job.guard, job.read_options)
    for result in _scan_file(scan_job, file):
        match result:
            case Findings():
                return result.occurrences[0]
            case FileError():
                raise result
            case Skip():
                skips.append(result)
    return None


class WholeFileBlock(NamedTuple):
    file: Input
    weight: int = 0

    def iter_results(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        return self._rewrite_file(job, encoding) if job.mode else _scan_file(job, self.file)

    def _rewrite_file(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        file = self.file
        is_text = file.format.is_markup or file.format.is_mail or file.format.kind == "yaml"
        if is_text and job.mode == "unescape":
            yield from TextBlock(file.iter_text()).iter_results(job, encoding)
            return
        file.rewind_chunks()
        skips: list[Skip] = []
        occurrence = None if job.mode == "unescape" else _find_first_token(job, file, skips)
        yield from skips
        file.rewind_chunks()
        if occurrence and is_text:
            yield from self._repair_text(job, encoding)
        elif occurrence:
            raise self._build_refusal(occurrence)
        elif is_text and job.mode == "reversible":  # also marks text that looks like an escape
            yield from TextBlock(file.iter_text()).iter_results(job, encoding)
        elif not job.rewrite_options.in_place:
            for chunk in file.chunks:
                has_open_line = not chunk.endswith(b"\n") if is_text else None
                yield OutputChunk(compress(chunk, encoding.compression), has_open_line)
        yield RewriteStats()

    def _repair_text(self, job: Job, encoding: OutputEncoding) -> Iterator[BlockResult]:
        """Repairs markup or mail in memory, and yields the output once a scan finds it clean."""
        file = self.file
        if file.seekable_file.seek(0, 2) > MAX_REPAIR_BYTES:
            raise FileError(
                f"has a token and is over {MAX_REPAIR_BYTES:,} bytes, the limit for a repair of "
                f"{file.format.kind}; split it, or extract its text and repair that"
            )
        file.rewind_chunks()
        plain_encoding = OutputEncoding(encoding.codec)
        # `unescape` reads the stored text, so reversible escapes must be made in that.
        if file.format.is_markup and job.mode != "reversible":
            from .markup.repair import repair_markup

            results = list(repair_markup(job, file, plain_encoding))
        else:
            results = list(TextBlock(file.iter_text()).iter_results(job, plain_encoding))
        chunks = [result for result in results if isinstance(result, OutputChunk)]
        data = b"".join(chunk.data for chunk in chunks)
        plain_format = file.format._replace(compression=None)
        with Member(file, job, file.path, plain_format, iter_chunks(BytesIO(data).read)) as output:
            if remaining := _find_first_token(job, output, []):
                raise self._build_refusal(remaining)
        yield OutputChunk(compress(data, encoding.compression), not data.endswith(b"\n"))
        yield from (result for result in results if not isinstance(result, OutputChunk))

    def _build_refusal(self, occurrence: Occurrence) -> FileError:
        file_format = self.file.format
        location = ", ".join(filter(None, [occurrence.member, occurrence.part]))
        token = f"has the token {occurrence.finding.spelling}" + (location and f" in {location}")
        if file_format.is_markup:
            reason = (
                f"{token} as a tag, or where a parser would decode this mode's replacement; keep "
                "it with --allow, or pass --input-format text if no parser will read the file"
            )
        elif file_format.kind == "yaml":
            reason = f"{token}, which is not repaired; dump the file with allow_unicode=True first"
        elif file_format.is_mail:
            reason = f"{token}, which is encoded and so not repaired; extract its text first"
        elif file_format.is_archive:
            reason = f"{token}, and an archive is not repaired; unpack it first, or --exclude it"
        elif file_format.is_document:
            reason = f"{token}, and a document is not repaired; edit it, or --exclude it"
        else:
            reason = f"{token}, which is not repaired; --exclude it, or pass --input-format text"
        return FileError(reason, line=None if occurrence.member else occurrence.line)

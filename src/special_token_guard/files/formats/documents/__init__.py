"""Extracts the text of PDF and Office files by part: a page, a slide or a cell.

Converters omit hidden text, sheets and comments, but a retrieval loader may not. So in the zipped
formats, the text of every XML file is scanned.
"""

import re
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

from ....core.errors import MissingExtraError
from ...config import Job
from ...input.detection import Format, get_skipped_type
from ...input.failures import ENCRYPTED_MESSAGE
from ...input.members import Member, get_limit
from ...input.reader import Input
from ...results import BlockResult, FileError, Occurrence, Skip
from ..archives import read_zip_member
from ..markup.scan import iter_decoded_occurrences, may_have_token
from ..pdf import OPERANDS_PART, read_pdf
from ..text import batch_occurrences, get_excerpt

try:
    from .package import PackageIndex, Part, parse_member, read_slide_names
    from .paragraphs import read_paragraphs
    from .spreadsheets import read_workbook, read_xls
except ImportError:  # of lxml or calamine
    raise MissingExtraError.for_extra("Reading PDF and Office files", "documents") from None

MAX_XML_BYTES = 512_000_000  # bytes in one document, unpacked

_PAGE_SUFFIXES = ".xhtml", ".xht", ".html", ".htm"
_XML_SUFFIXES = ".xml", ".opf", ".ncx", *_PAGE_SUFFIXES
_ENCRYPTED_OFFICE_MARKER = "EncryptedPackage".encode("utf-16-le")
_LAYOUT_SUFFIXES = (
    "/", "mimetype", "layout-cache", ".rels", ".rdf", ".css", ".vml", ".emf", ".wmf", ".svg",
    ".svm",
)  # fmt: skip


def scan_document(job: Job, file: Input) -> Iterator[BlockResult]:
    if file.format.kind == "pdf":
        yield from _scan_parts(job, read_pdf(file))
    elif file.format.kind == "xls":
        yield from _scan_parts(job, read_xls(file))
    else:
        with _open_package(file) as package:
            yield from _scan_package(job, file, package)


def _scan_parts(job: Job, parts: Iterator[Part]) -> Iterator[BlockResult]:
    scan = lru_cache(maxsize=1024)(job.guard.scan)  # many cells can share one long string
    found_tokens: set[str] = set()
    for part, text in parts:
        if text is None:
            yield Skip(part)
        elif findings := scan(text).findings:
            if part.startswith(OPERANDS_PART) and found_tokens >= {f.token for f in findings}:
                continue
            found_tokens.update(finding.token for finding in findings)
            yield from batch_occurrences(
                Occurrence(f, *get_excerpt(text, f.index, f.index + f.length), part=part)
                for f in findings
            )


def _open_package(file: Input) -> zipfile.ZipFile:
    file.rewind_chunks()
    try:
        return zipfile.ZipFile(file.seekable_file)
    except zipfile.BadZipFile:
        file.rewind_chunks()  # an encrypted Office file is no zip archive
        if any(_ENCRYPTED_OFFICE_MARKER in chunk for chunk in file.chunks):
            raise FileError(ENCRYPTED_MESSAGE) from None
        raise


def _scan_package(job: Job, file: Input, package: zipfile.ZipFile) -> Iterator[BlockResult]:
    files = {
        f.filename: f for f in package.infolist() if f.filename.lower().endswith(_XML_SUFFIXES)
    }
    index = PackageIndex(package)
    if file.format.kind == "xlsx":  # a sheet may have any extension
        files |= {name: package.getinfo(name) for name in index.list_workbook_parts()}
    encrypted_names = _read_encrypted_names(package, files)
    if not files or len(package.namelist()) > len(set(package.namelist())):
        raise ValueError("it holds no XML, or two files of one name")
    if encrypted_names & files.keys():
        raise FileError(ENCRYPTED_MESSAGE)
    if (size := sum(info.file_size for info in files.values())) > MAX_XML_BYTES:
        raise FileError(f"unpacks to over {MAX_XML_BYTES:,} bytes; export it as CSV or text")
    if file.depth:
        get_limit(file).add_bytes(size)
    for name in list(files):
        if file.format.kind == "epub" or name.lower().endswith(_PAGE_SUFFIXES):
            yield from _scan_page(job, file, package, files.pop(name))
    yield from _scan_parts(job, _read_package(index, file.format.kind, files))


def _read_encrypted_names(package: zipfile.ZipFile, files: dict[str, zipfile.ZipInfo]) -> set[str]:
    """Returns the files that an OpenDocument or EPUB manifest lists as encrypted."""
    # OpenDocument's manifest is only a list of files, and often not valid XML.
    manifest = files.pop("META-INF/manifest.xml", None)
    if manifest and b":encryption-data" in next(read_zip_member(package, manifest), b""):
        return set(files)
    if manifest := files.get("META-INF/encryption.xml"):
        text = next(read_zip_member(package, manifest), b"").decode(errors="replace")
        return set(map(unquote, re.findall(r"URI=[\"']([^\"']+)", text)))
    return set()


def _scan_page(
    job: Job, file: Input, package: zipfile.ZipFile, info: zipfile.ZipInfo
) -> Iterator[BlockResult]:
    """Scans the decoded text of a chapter. Its tags, such as a strikethrough, reach no model."""
    name, chunks = info.filename, read_zip_member(package, info)
    try:
        with Member(file, job, name, Format("xml", None), chunks) as page:
            if page.format.kind == "binary":
                raise FileError("is binary data, not text; get a new copy, or --exclude it")
            page.rewind_chunks()
            if may_have_token(job.guard, page.iter_text()):
                yield from batch_occurrences(
                    Occurrence(item.finding, item.before, item.after, part=name)
                    for item in iter_decoded_occurrences(job.guard, page)
                )
    except FileError as error:
        raise FileError(f"{name} {error.reason}") from None


def _read_package(
    index: PackageIndex, kind: str, files: dict[str, zipfile.ZipInfo]
) -> Iterator[Part]:
    package, xml_names = index.package, set(files)
    names = read_slide_names(index) if kind == "pptx" else {}
    if kind == "xlsx":
        yield from read_workbook(index, files)
    for file in names | files:
        if files[file].file_size:
            yield from read_paragraphs(parse_member(package, file), names.get(file, file))
    others = (
        name
        for name in package.namelist()
        if name not in xml_names and not name.lower().endswith(_XML_SUFFIXES + _LAYOUT_SUFFIXES)
    )
    if any("embeddings/" in name or not get_skipped_type(name, b"") for name in others):
        yield "embedded file", None

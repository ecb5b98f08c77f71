"""Extracts the text of a PDF once its streams are verified, since PDFium hides damage."""

import mmap
import tempfile
from collections.abc import Iterator
from typing import Any

from ....core.errors import MissingExtraError
from ...input.failures import ENCRYPTED_MESSAGE
from ...input.members import get_limit
from ...input.reader import Input
from ...results import FileError
from .streams import verify_streams

try:
    import pypdfium2
except ImportError:
    raise MissingExtraError.for_extra("Reading PDF and Office files", "documents") from None

OPERANDS_PART = "content stream"  # starts the name of a part that repeats the text of pages


def _open_pdf(file: Input) -> Any:
    try:
        return pypdfium2.PdfDocument(file.seekable_path)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise FileError(ENCRYPTED_MESSAGE) from None
        raise


def read_pdf(file: Input) -> Iterator[tuple[str, str | None]]:
    """Yields each part's name and text, or a reason to skip something and None."""
    with _open_pdf(file) as document:
        operands = _verify_document(document, file)
        yield "properties", "\n".join(document.get_metadata_dict().values())
        has_text = has_scanned_page = False
        for number, page in enumerate(document, 1):
            text = page.get_textpage().get_text_range()
            yield f"page {number}", "\n".join([text, *_read_annotations(page)])
            has_text = has_text or bool(text.strip())
            if not text.strip() and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])):
                has_scanned_page = True
            page.close()
        yield from ((f"{OPERANDS_PART} {number}", text) for number, text in operands)
        if has_scanned_page and not has_text:
            raise FileError("has only pictures of its pages; give it text by OCR, or --exclude it")
        if has_scanned_page:
            yield "scanned page", None
        if document.count_attachments():
            yield "embedded file", None


def _verify_document(document: Any, file: Input) -> list[tuple[int, str]]:
    with tempfile.TemporaryFile(prefix="stg-") as copy, open(file.seekable_path, "rb") as original:
        document.save(copy, flags=pypdfium2.raw.FPDF_REMOVE_SECURITY)
        copy.flush()
        with (
            mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ) as copy_data,
            mmap.mmap(original.fileno(), 0, access=mmap.ACCESS_READ) as original_data,
        ):
            return verify_streams(copy_data, original_data, get_limit(file))


def _read_annotations(page: Any) -> Iterator[str]:
    """Yields the comments and form field values of `page`."""
    import ctypes

    pdfium = pypdfium2.raw
    for number in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, number)
        for key in b"Contents", b"V":
            size = pdfium.FPDFAnnot_GetStringValue(annotation, key, None, 0)
            value = (ctypes.c_ushort * (size // 2))()
            pdfium.FPDFAnnot_GetStringValue(annotation, key, value, size)
            yield bytes(value)[:-2].decode("utf-16-le", "replace")
        pdfium.FPDFPage_CloseAnnot(annotation)

"""Reads the cells of XLS and XLSX workbooks."""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import python_calamine

from ...input.failures import ENCRYPTED_MESSAGE
from ...input.reader import Input
from ...results import FileError
from .package import PackageIndex, Part, iter_elements, parse_member

_SHEET_TAGS = "{*}row", "{*}headerFooter"
_CELL_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")  # a cell's escape for any character


def _open_xls(file: Input) -> Any:
    file.rewind_chunks()
    with suppress(python_calamine.CalamineError):  # detects a misnamed XLSX too, but gives no cause
        return python_calamine.CalamineWorkbook.from_filelike(file.seekable_file)
    file.rewind_chunks()
    with tempfile.NamedTemporaryFile(prefix="stg-", suffix=".xls", delete_on_close=False) as copy:
        copy.writelines(file.chunks)
        copy.close()
        try:
            return python_calamine.CalamineWorkbook.from_path(copy.name)
        except python_calamine.PasswordError:
            raise FileError(ENCRYPTED_MESSAGE) from None


def read_xls(file: Input) -> Iterator[Part]:
    book = _open_xls(file)
    for name in book.sheet_names:
        yield f"sheet {name}", name
        sheet = book.get_sheet_by_name(name)
        if sheet.start is None:
            continue
        for row, cells in enumerate(sheet.iter_rows(), 1):
            for column, cell in enumerate(cells, sheet.start[1] + 1):
                if cell and isinstance(cell, str):
                    yield f"sheet {name}, cell {_format_column(column)}{row}", cell


def _format_column(column: int) -> str:
    return _format_column((column - 1) // 26) + chr(ord("A") + (column - 1) % 26) if column else ""


def read_workbook(index: PackageIndex, files: dict[str, zipfile.ZipInfo]) -> Iterator[Part]:
    """Yields the sheet names and cells of an XLSX file, and removes their parts from `files`."""
    package = index.package
    workbook = index.find_main_part("xl/workbook.xml")
    links = index.read_relationships(workbook)
    shared_strings: list[str] = []
    for file in set(index.read_relationships(workbook, "/sharedStrings").values()):
        shared_strings += map(_get_cell_text, iter_elements(package, files.pop(file), "{*}si"))
    for sheet in parse_member(package, workbook).iter("{*}sheet"):
        name = f"sheet {sheet.get('name')}"
        yield name, sheet.get("name")
        for file in files.keys() & set(map(links.get, sheet.values())):
            yield from _read_cells(
                iter_elements(package, files.pop(file), *_SHEET_TAGS), name, shared_strings
            )


def _read_cells(elements: Iterator[Any], sheet: str, shared_strings: list[str]) -> Iterator[Part]:
    for element in elements:
        if not element.tag.endswith("}row"):
            yield sheet, "\n".join(element.itertext())
            continue
        for cell in element:
            if (kind := cell.get("t")) == "s" and (number := cell.findtext("{*}v")):
                yield f"{sheet}, cell {cell.get('r', '?')}", shared_strings[int(number)]
            elif kind in ("str", "inlineStr") or cell.find("{*}f") is not None:
                yield f"{sheet}, cell {cell.get('r', '?')}", _get_cell_text(cell)


def _get_cell_text(cell: Any) -> str:
    """Returns the text of `cell`, or its formula if it has no computed value."""
    runs = (
        run.text for run in cell.iter("{*}t", "{*}v") if not run.getparent().tag.endswith("rPh")
    )
    text = "".join(filter(None, runs)) or cell.findtext("{*}f", "")
    return _CELL_ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)

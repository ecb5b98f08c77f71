"""Finds and parses the XML parts of a zipped document."""

import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lxml import etree

_PARSER_OPTIONS = {
    "resolve_entities": "internal",
    "huge_tree": True,
}  # nothing outside the file is read

type Part = tuple[str, str | None]  # a name and its text; or a reason to skip something, and None


def parse_member(package: zipfile.ZipFile, file: str) -> Any:
    return etree.XML(package.read(file), etree.XMLParser(**_PARSER_OPTIONS))


def iter_elements(package: zipfile.ZipFile, file: zipfile.ZipInfo, *tags: str) -> Iterator[Any]:
    """Yields the elements with `tags`, freeing each, as a sheet may have a million rows."""
    with package.open(file) as stored:
        for _, element in etree.iterparse(stored, tag=tags, **_PARSER_OPTIONS):
            yield element
            element.getparent().remove(element)


class PackageIndex:
    """Finds parts by their relationships. Names ignore case, and some writers use backslashes."""

    def __init__(self, package: zipfile.ZipFile) -> None:
        self.package = package
        self._names = {self._normalize_name(name): name for name in package.namelist()}

    @staticmethod
    def _normalize_name(name: str) -> str:
        return posixpath.normpath(unquote(name).replace("\\", "/").lower()).lstrip("/")

    def _resolve_name(self, name: str) -> str:
        is_exact = name in self.package.NameToInfo
        return name if is_exact else self._names.get(self._normalize_name(name), name)

    def find_main_part(self, default: str) -> str:
        targets = self.read_relationships("", "/officeDocument").values()
        return next(iter(targets), self._resolve_name(default))

    def list_workbook_parts(self) -> list[str]:
        workbook = self.find_main_part("xl/workbook.xml")
        links = (self.read_relationships(workbook, t) for t in ("/worksheet", "/sharedStrings"))
        names = [workbook, *(name for targets in links for name in targets.values())]
        return [name for name in names if name in self.package.NameToInfo]

    def read_relationships(self, file: str, type_suffix: str = "") -> dict[str, str]:
        """Maps the ids of the relationships of `file` with `type_suffix` to their targets."""
        directory, name = posixpath.split(file.replace("\\", "/"))
        listing = self._resolve_name(posixpath.join(directory, f"_rels/{name}.rels"))
        if listing not in self.package.NameToInfo:
            return {}
        return {
            link.get("Id"): self._resolve_name(posixpath.join(directory, link.get("Target")))
            for link in parse_member(self.package, listing).iter("{*}Relationship")
            if link.get("Type", "").endswith(type_suffix)
        }


def read_slide_names(index: PackageIndex) -> dict[str, str]:
    """Maps slide and notes files to part names; file names do not reflect slide order."""
    presentation = index.find_main_part("ppt/presentation.xml")
    slides = index.read_relationships(presentation)
    ids = parse_member(index.package, presentation).xpath("*/*[local-name()='sldId']/@*")
    names = {}
    for number, slide in enumerate(filter(None, map(slides.get, ids)), 1):
        names[slide] = f"slide {number}"
        notes = index.read_relationships(slide, "/notesSlide").values()
        names |= dict.fromkeys(notes, f"slide {number}, notes")
    return names

"""Compare the number of placeholders with the items in a row's media columns."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..chat.rules import MAX_DEPTH
from ..core.json_syntax import parse_json
from ..core.results import Match
from .media import ANY_MODALITY, PLACEHOLDERS
from .rules import Location, Path, Violation, build_text_match

MODALITY_BY_COLUMN = {
    f"{modality}{suffix}": modality
    for modality in PLACEHOLDERS
    for suffix in ("", "s", "_path", "_paths", "_url", "_urls")
}
# pandas and `datasets` write a list to a CSV cell as `['a', 'b']` and `['a' 'b']`.
_STRING_REPR = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_STRING_LIST_REPR = re.compile(rf"\[(?:\s*+(?:{_STRING_REPR.pattern}),?)*+\]")
_FRAME_NAME = re.compile(r"\.(?:jpe?g|png|webp)\Z", re.IGNORECASE)


class Placeholder(NamedTuple):
    modality: str
    location: Location
    match: Match
    has_data: bool = False  # a content part that holds its own image, video or audio


class Column(NamedTuple):
    path: Path
    item_count: int


type Columns = dict[str, Column]  # by modality


def parse_cell(text: str) -> Any:
    """Return the list in the JSON `text`, as a CSV cell holds one, or else `text`."""
    try:
        return parse_json(text, MAX_DEPTH) if text.startswith("[") else text
    except ValueError:
        return text


def _count_items(key: str, value: Any) -> int:
    """Return the number of images, videos or clips in `value`, which is in the column `key`."""
    if type(value) is str:
        is_repr = _STRING_LIST_REPR.fullmatch(value)
        value = _STRING_REPR.findall(value) if is_repr else parse_cell(value)
    if type(value) is not list:
        return int(type(value) in (str, dict) and bool(value))
    if key == "video" and value and all(_FRAME_NAME.search(str(item)) for item in value):
        return 1  # one video, stored as its frames
    return len(value)


def read_columns(record: dict[str, Any], path: Path) -> Columns:
    """Return the media columns of `record`. Of several for a modality, the longest is kept."""
    columns: Columns = {}
    for key, value in record.items():
        if modality := MODALITY_BY_COLUMN.get(key):
            count = _count_items(key, value)
            if modality not in columns or count > columns[modality].item_count:
                columns[modality] = Column((*path, key), count)
    return columns


def compare_counts(
    placeholders: list[Placeholder], columns: Columns
) -> Iterator[tuple[Location, Violation]]:
    """Yield a violation for each modality whose `placeholders` and items differ in number."""
    filled = [modality for modality, column in columns.items() if column.item_count]
    # LLaVA marks its one `video` with the image placeholder.
    is_llava_video = filled == ["video"] and columns["video"].path[-1] == "video"
    generic = (ANY_MODALITY, "image") if is_llava_video else (ANY_MODALITY,)
    if len(filled) > 1 and any(item.modality in generic for item in placeholders):
        total = sum(column.item_count for column in columns.values())
        yield from _compare_count(
            ANY_MODALITY, placeholders, Column(columns[filled[0]].path, total)
        )
        return
    default = filled[0] if filled else "image"
    for modality in PLACEHOLDERS:
        own = [
            item
            for item in placeholders
            if (default if item.modality in generic else item.modality) == modality
        ]
        yield from _compare_count(modality, own, columns.get(modality))


def _compare_count(
    modality: str, placeholders: list[Placeholder], column: Column | None
) -> Iterator[tuple[Location, Violation]]:
    expected = column.item_count if column else 0
    if not expected:
        placeholders = [item for item in placeholders if not item.has_data]
    if len(placeholders) == expected:
        return
    if column:
        noun = f"{modality} placeholder{'s' * (expected != 1)}"
        message = f"expected {expected} {noun}, one for each item in `{column.path[-1]}`"
    else:
        message = f"expected no {modality} placeholder, since the row has no `{modality}s`"
    message += f"; found {len(placeholders)}"
    if placeholders:
        _, location, match, _ = placeholders[min(expected, len(placeholders) - 1)]
        yield location, Violation("media-count", match, message)
    elif column and column.path[-1].removesuffix("s") in PLACEHOLDERS:  # `image_url` is metadata
        match = build_text_match(column.path[-1], "media", PLACEHOLDERS[modality])
        yield Location(column.path, is_key=True), Violation("media-count", match, message)

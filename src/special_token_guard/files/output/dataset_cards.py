"""Updates the row counts that Hugging Face `datasets` verifies when it loads a directory.

Which files make a split is decided by their names, so an update is made only if it can be verified:
the files must have had exactly the recorded rows. Otherwise the counts are removed, and `datasets`
counts the rows itself.

A card's `download_size` follows the files too. `load_dataset` keys its cache by the card, not by
the files that the card lists, so it would otherwise return the rows from before the repair.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

_DATASET_INFO = re.compile(r"^dataset_info:(.*\n(?:(?:[ \t#-].*)?\r?\n)*?)(?=^---|^\w|\Z)", re.M)
_FLOW_STYLE_COUNT = re.compile(r"""[{,]\s*+['"]?num_examples""")
_DOWNLOAD_SIZE = re.compile(r"^([ -]*download_size: *)(\d+)", re.M)
_SCALAR = r"""[ \t]*['"]?([^\s'"]+)"""


class Shard(NamedTuple):
    path: str  # relative to the card's directory, with `/`
    row_count: int  # before the repair
    dropped_count: int
    added_byte_count: int | None  # None if the file is unchanged


def _select_config_shards(config: str, shards: Sequence[Shard], is_only: bool) -> Sequence[Shard]:
    """Returns the `shards` of `config`, which `is_only` if the dataset has no other."""
    directory = "data" if config == "default" else config  # as `push_to_hub` names it
    selected = [shard for shard in shards if directory in shard.path.split("/")[:-1]]
    return selected or (shards if is_only else ())


def _recount_splits(counts: dict[str, int], shards: Sequence[Shard]) -> dict[str, int] | None:
    """Returns the new value for each split in `counts`, or None if one cannot be verified."""
    new_counts = {}
    for split, count in counts.items():
        has_name = re.compile(rf"(?<![^-._ /]){re.escape(split)}(?![^-._ /\d])").search
        members = [shard for shard in shards if has_name(shard.path)]
        members = members or list(shards if len(counts) == 1 else ())
        if sum(shard.row_count for shard in members) != count:
            return None
        new_counts[split] = count - sum(shard.dropped_count for shard in members)
    return new_counts


def update_infos(infos: dict[str, Any], shards: Sequence[Shard]) -> None:
    """Updates `infos`, which maps each configuration's name as `dataset_infos.json` does."""
    for config, info in infos.items():
        _update_info(info, _select_config_shards(config, shards, len(infos) == 1))


def _update_info(info: dict[str, Any], shards: Sequence[Shard]) -> None:
    splits = info.get("splits") or {}
    counts = {name: split.get("num_examples", 0) for name, split in splits.items()}
    if (new_counts := _recount_splits(counts, shards)) is None:
        del info["splits"]
        return
    for name, count in new_counts.items():
        set_split_count(splits[name], count)


def set_split_count(split: dict[str, Any], count: int) -> None:
    if split.get("num_examples") != count:
        split["num_examples"] = count
        split.pop("shard_lengths", None)
        split.pop("original_shard_lengths", None)


def update_card(text: str, shards: Sequence[Shard]) -> str:
    """Returns the YAML `text` with its `dataset_info` updated, and every other byte kept.

    It is edited as lines, in the block style that the Hub writes. Row counts in another style raise
    `ValueError`.
    """
    if not (match := _DATASET_INFO.search(text)):
        return text
    block = match[1]
    has_drops = any(shard.dropped_count for shard in shards)
    if has_drops and _FLOW_STYLE_COUNT.search(block):
        raise ValueError("its num_examples are in YAML's flow style")
    if not (first := re.search(r"^( *)(- +)?\w", block, re.M)):
        return text
    indent = len(first[0]) - 1  # of a configuration's keys
    starts = [m.start() for m in re.finditer(f"^{first[1]}- ", block, re.M)] if first[2] else []
    parts = [block[start:end] for start, end in pairwise([0, *starts, len(block)])]
    updated = ""
    for part in parts:
        name = re.search(f"^[ -]{{{indent}}}config_name:{_SCALAR}", part, re.M)
        own = _select_config_shards(name[1] if name else "default", shards, len(starts) <= 1)
        part = _update_splits(part, indent, own) if has_drops else part
        updated += _update_download_size(part, own, shards)
    return text[: match.start(1)] + updated + text[match.end(1) :]


def _update_download_size(text: str, own: Sequence[Shard], shards: Sequence[Shard]) -> str:
    """Changes the size of a configuration that has changed, or whose `own` shards are unknown."""
    changes = [s.added_byte_count for s in own or shards if s.added_byte_count is not None]
    if not changes:
        return text
    added = sum(changes) if own else 0
    return _DOWNLOAD_SIZE.sub(
        lambda m: f"{m[1]}{max(0, int(m[2]) + added) if added else 'null'}", text
    )


def _update_splits(text: str, indent: int, shards: Sequence[Shard]) -> str:
    key_start = f"^[ -]{{{indent}}}"
    member_lines = rf"(?:(?: {{{indent}}}[ -].*|\s*#.*|\r?)\n)*"
    if not (splits := re.search(rf"({key_start})splits:.*?(\r?\n){member_lines}", text, re.M)):
        return text
    names = re.findall(rf"\bname:{_SCALAR}", splits[0])
    counts = re.findall(r"\bnum_examples: *(\d+)", splits[0])
    new_counts = None
    if names and len(names) == len(counts):
        old_counts = dict(zip(names, map(int, counts), strict=True))
        new_counts = _recount_splits(old_counts, shards)
    if new_counts is None:  # a list item cannot lose the key that follows its dash
        updated = f"{splits[1]}splits: null{splits[2]}" if "-" in splits[1] else ""
    else:
        values = map(new_counts.get, names)
        updated = re.sub(r"(\bnum_examples: *)\d+", lambda m: f"{m[1]}{next(values)}", splits[0])
    return text[: splits.start()] + updated + text[splits.end() :]

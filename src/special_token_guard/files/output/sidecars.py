"""Updates or removes the files that describe a changed file.

Sidecars are looked for around the input, and their updates are applied to the output.
"""

import hashlib
import json
import os
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from ..results import Completion
from . import dataset_cards
from .dataset_cards import Shard

CARD_NAMES = "README.md", ".huggingface.yaml"
_MAX_ANCESTORS = 4  # a card is three directories above `config/split/year=2020/part.parquet`
_MAX_SIDECAR_BYTES = 1 << 26
_INDEX_SUFFIXES = ".idx", ".idx.npy", ".idx.info", ".gzi", ".fidx"
_CHECKSUM_NAME = re.compile(
    r"sums?\b|checksum|manifest|croissant|hashes|\.(?:md5|sha\d+|dvc)\Z|\Adataset_infos\.json\Z"
)
_ALGORITHMS = {32: "md5", 40: "sha1", 56: "sha224", 64: "sha256", 96: "sha384", 128: "sha512"}
_DIGEST = re.compile(rb"\b[0-9a-fA-F]{32,128}\b")
_LISTED_PATH = re.compile(rb" [ *](?:\./)?([^\r\n]+)")  # after a digest, as `sha256sum` writes it
_FRONT_MATTER = re.compile(r"\s*---.*?\n---", re.DOTALL)
_CACHE_NAME = re.compile(r"cache-\w+\.arrow")

type Update = Callable[[str, bytes], bytes | None]  # path and content -> content; None removes it


def is_derived(path: str) -> bool:
    """Whether `path` is a binary checksum, summary or cache of other files, so is not repaired."""
    directory, name = os.path.split(path)
    if name in ("_metadata", "_common_metadata"):
        return True
    if name.startswith(".") and name.endswith(".crc"):
        return os.path.exists(os.path.join(directory, name[1:-4]))
    if name.startswith("cache-") and _CACHE_NAME.fullmatch(name):
        return os.path.exists(os.path.join(directory, "dataset_info.json"))
    return name.endswith(_INDEX_SUFFIXES) and any(
        name.endswith(suffix) and os.path.exists(path.removesuffix(suffix))
        for suffix in _INDEX_SUFFIXES
    )


class Digest(NamedTuple):
    path: bytes  # relative to the checksum file
    old: bytes
    new: bytes


class _Listing(NamedTuple):
    names: frozenset[str]
    checksum_lists: list[str]
    checksum_files: dict[str, list[str]]  # "a.jsonl" -> ["a.jsonl.sha256"]


class SidecarPlan:
    """Collects the updates that committed files call for."""

    def __init__(self) -> None:
        self._listings: dict[str, _Listing] = {}
        self._contents: dict[str, bytes] = {}  # of checksum files
        self._new_digests: dict[str, list[Digest]] = {}  # by checksum file
        self._changed: dict[str, Completion] = {}  # by absolute path
        self._shards: list[Shard] = []  # with absolute paths

    def read_digests(self, file: Completion) -> dict[str, list[Digest]]:
        """Returns the digests to replace in each checksum file. Call it before the commit."""
        path = os.path.abspath(file.path)
        name = os.path.basename(path)
        digests: dict[str, list[Digest]] = {}
        computed: dict[str, tuple[bytes, bytes]] = {}
        for directory in _iter_ancestors(path):
            listing = self._list_directory(directory)
            own = listing.checksum_files.get(name, []) if directory == os.path.dirname(path) else []
            for sidecar_name in own + listing.checksum_lists:
                sidecar = os.path.join(directory, sidecar_name)
                content = self._read_checksums(sidecar)
                if sidecar == path or not (sidecar_name in own or os.fsencode(name) in content):
                    continue
                for length in set(map(len, _DIGEST.findall(content[:65536]))) & _ALGORITHMS.keys():
                    if (algorithm := _ALGORITHMS[length]) not in computed:
                        new_path = file.staged.temporary if file.staged else path
                        old = _hash_file(path, algorithm)
                        computed[algorithm] = old, _hash_file(new_path, algorithm)
                    old, new = computed[algorithm]
                    if old in content or old.upper() in content:
                        relative = os.fsencode(os.path.relpath(path, directory))
                        digests.setdefault(sidecar, []).append(Digest(relative, old, new))
        return digests

    def add_file(
        self, file: Completion, added_byte_count: int | None, digests: dict[str, list[Digest]]
    ) -> None:
        """Records the committed `file`, with its result of `read_digests`.

        `added_byte_count` is None if the file is unchanged.
        """
        path = os.path.abspath(file.path)
        stats = file.stats
        if stats.rows and os.path.basename(path) not in ("dataset_infos.json", "dataset_info.json"):
            self._shards.append(Shard(path, stats.rows, stats.dropped, added_byte_count))
        if added_byte_count is not None:
            self._changed[path] = file
        for sidecar, replacements in digests.items():
            self._new_digests.setdefault(sidecar, []).extend(replacements)

    def iter_updates(self) -> Iterator[tuple[str, Update]]:
        """Yields the absolute path of each affected sidecar, with the function that updates it."""
        self._shards.sort(key=attrgetter("path"))
        for sidecar, digests in self._new_digests.items():
            yield sidecar, partial(_replace_digests, digests)
        changed_below: dict[str, list[str]] = {}
        for path in self._changed:
            directory, name = os.path.split(path)
            names = self._list_directory(directory).names
            for stale in names & {f".{name}.crc", *(name + suffix for suffix in _INDEX_SUFFIXES)}:
                yield os.path.join(directory, stale), _remove_file
            for ancestor in _iter_ancestors(path):
                changed_below.setdefault(ancestor, []).append(path)
        for directory, paths in changed_below.items():
            names = self._list_directory(directory).names
            for name, update in self._iter_directory_updates(directory, paths):
                if name in names:
                    yield os.path.join(directory, name), update
                    if f".{name}.crc" in names:
                        yield os.path.join(directory, f".{name}.crc"), _remove_file

    def _iter_directory_updates(
        self, directory: str, paths: list[str]
    ) -> Iterator[tuple[str, Update]]:
        """Yields the updates of the sidecars in `directory`, given the changed `paths` below it."""
        names = self._list_directory(directory).names
        if any(path.endswith((".parquet", ".pq")) for path in paths):
            yield "_metadata", _rebuild_parquet_summary
        arrow_files = [p for p in paths if os.path.dirname(p) == directory and p.endswith(".arrow")]
        if arrow_files and "dataset_info.json" in names:
            yield from (
                (name, _remove_file) for name in sorted(filter(_CACHE_NAME.fullmatch, names))
            )
            yield "state.json", _renew_fingerprint
            if dropped := sum(self._changed[path].stats.dropped for path in arrow_files):
                shards = self._select_shards(directory)
                yield "dataset_info.json", partial(_update_saved_info, shards, dropped)
        is_described = not names.isdisjoint({*CARD_NAMES, "dataset_infos.json"})
        if is_described and (shards := self._select_shards(directory)):
            yield from ((name, partial(_update_card, shards)) for name in CARD_NAMES)
            if any(shard.dropped_count for shard in shards):
                yield "dataset_infos.json", partial(_update_infos, shards)

    def _select_shards(self, directory: str) -> list[Shard]:
        """Returns the files below `directory` that have the extension of a changed one there."""
        prefix = os.path.join(directory, "")
        start, end = (
            bisect_left(self._shards, (path,)) for path in (prefix, prefix + "\U0010ffff")
        )
        shards = self._shards[start:end]
        suffixes = tuple(
            {os.path.splitext(s.path)[1] for s in shards if s.added_byte_count is not None}
        )
        return [
            shard._replace(path=shard.path.removeprefix(prefix).replace(os.sep, "/"))
            for shard in shards
            if shard.path.endswith(suffixes)
        ]

    def _list_directory(self, directory: str) -> _Listing:
        if directory not in self._listings:
            names = frozenset(os.listdir(directory) if os.access(directory, os.R_OK) else ())
            listing = self._listings[directory] = _Listing(names, [], {})
            for name in sorted(name for name in names if _CHECKSUM_NAME.search(name.lower())):
                if name != (subject := os.path.splitext(name)[0]) and subject in names:
                    listing.checksum_files.setdefault(subject, []).append(name)
                else:
                    listing.checksum_lists.append(name)
        return self._listings[directory]

    def _read_checksums(self, path: str) -> bytes:
        """Returns the content of `path` if it can be a checksum file."""
        if path not in self._contents:
            content = b""
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if is_readable and os.path.getsize(path) <= _MAX_SIDECAR_BYTES:
                with open(path, "rb") as file:
                    content = file.read()
            self._contents[path] = content if _DIGEST.search(content[:65536]) else b""
        return self._contents[path]


def _iter_ancestors(path: str) -> Iterator[str]:
    for _ in range(_MAX_ANCESTORS):
        if path == (path := os.path.dirname(path)):
            return
        yield path


def _hash_file(path: str, algorithm: str) -> bytes:
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest().encode()


def _remove_file(path: str, content: bytes) -> None:
    return None


def is_removal(update: Update) -> bool:
    return update is _remove_file


def _replace_digests(digests: list[Digest], path: str, content: bytes) -> bytes:
    """Replaces `digests`. One that identical files share is replaced only beside a changed path."""
    counts = Counter(_DIGEST.findall(content.lower()))
    new_by_old = {digest.old: digest.new for digest in digests}
    changed_paths = {digest.path for digest in digests}

    def replace_digest(match: re.Match[bytes]) -> bytes:
        old = match[0].lower()
        listed = _LISTED_PATH.match(content, match.end()) if counts[old] > 1 else None
        return (
            match[0] if listed and listed[1] not in changed_paths else new_by_old.get(old, match[0])
        )

    return _DIGEST.sub(replace_digest, content)


def _dump_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def _renew_fingerprint(path: str, content: bytes) -> bytes:
    """Changes the key under which `datasets` caches each result that it computes from the rows."""
    state = json.loads(content)
    digest = hashlib.sha256(str(state["_fingerprint"]).encode())
    for entry in state["_data_files"]:
        digest.update(_hash_file(os.path.join(os.path.dirname(path), entry["filename"]), "sha256"))
    return _dump_json(state | {"_fingerprint": digest.hexdigest()[:16]})


def _update_saved_info(shards: list[Shard], dropped: int, path: str, content: bytes) -> bytes:
    """Updates `dataset_info.json`, where `save_to_disk` also lists other directories' splits."""
    info = json.loads(content)
    state_path = os.path.join(os.path.dirname(path), "state.json")
    if not os.path.exists(state_path):  # the cache of `load_dataset`
        dataset_cards.update_infos({"": info}, shards)
        return _dump_json(info)
    with open(state_path, "rb") as file:
        split = (info.get("splits") or {}).get(json.load(file).get("_split"))
    if not split or split.get("num_examples", 0) < dropped:
        return content
    dataset_cards.set_split_count(split, split["num_examples"] - dropped)
    return _dump_json(info)


def _update_infos(shards: list[Shard], path: str, content: bytes) -> bytes:
    infos = json.loads(content)
    dataset_cards.update_infos(infos, shards)
    return _dump_json(infos)


def _update_card(shards: list[Shard], path: str, content: bytes) -> bytes:
    text = content.decode(errors="surrogateescape")
    yaml_end = len(text)
    if path.endswith(".md"):
        yaml_end = front_matter.end() if (front_matter := _FRONT_MATTER.match(text)) else 0
    text = dataset_cards.update_card(text[:yaml_end], shards) + text[yaml_end:]
    return text.encode(errors="surrogateescape")


def _rebuild_parquet_summary(path: str, content: bytes) -> bytes | None:
    from ..formats.arrow.summary import rebuild_summary

    return rebuild_summary(path)

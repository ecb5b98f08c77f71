"""Keeps compiled Hyperscan databases on disk, since compiling one takes about 0.15 s.

A database decides what is clean, and a scanned tree is untrusted. So an entry is used only if:

- its directory is in no scanned path and in no Git work tree, as it would be if `HOME` or
  `XDG_CACHE_HOME` pointed into a checkout;
- the entry and its directory belong to the user, and nobody else has any access to them;
- its checksum holds. That covers the key and the entry's inode number, so a damaged, renamed or
  copied entry fails it.

Any failure is a cache miss, which costs only time.
"""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from .. import __version__
from ..core import matching
from ..core.matching.matcher import Matcher

if TYPE_CHECKING:
    from ..core.matching.byte_search import ByteSearch

_DIRECTORY_NAME = os.path.join("special-token-guard", "databases")
_MAX_ENTRY_COUNT = 16
_MAX_ENTRY_BYTES = 4 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def load_byte_search(
    matcher: Matcher, scanned_paths: Iterable[str] | None, *, compile_on_miss: bool = True
) -> ByteSearch | None:
    """Returns the byte search of `matcher`, with its database ready. Call it before any threads.

    `scanned_paths` are all the files and directories that the user named; None disables the cache.
    A database that is not in the cache is compiled and stored. Returns None without the `fast`
    extra, or on a cache miss if `compile_on_miss` is false.
    """
    search = matcher.get_byte_search()
    if not search or search.has_database:
        return search
    with suppress(OSError), _open_directory(scanned_paths, create=compile_on_miss) as directory:
        key = _compute_key(search)
        with suppress(OSError, ValueError):
            search.load_database(_read_entry(directory, key))
        if compile_on_miss and not search.has_database:
            _write_entry(directory, key, search.dump_database())
    if compile_on_miss:
        search.compile_database()
    return search if search.has_database else None


def _compute_key(search: ByteSearch) -> str:
    """Returns a digest of the matcher, its environment and the code that generates patterns."""
    digest = hashlib.sha256(__version__.encode() + search.get_database_key())
    directory = os.path.dirname(matching.__file__)
    for name in sorted(os.listdir(directory)):
        if name.endswith((".py", ".pyc")):
            with open(os.path.join(directory, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


@contextmanager
def _open_directory(scanned_paths: Iterable[str] | None, create: bool) -> Iterator[int]:
    """Yields a descriptor of the cache's directory. Raises `OSError` if it cannot be trusted."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    path = os.path.join(base, _DIRECTORY_NAME)
    # Without `geteuid`, as on Windows, ownership cannot be checked.
    can_be_checked = hasattr(os, "geteuid") and os.path.isabs(path)
    if scanned_paths is None or not can_be_checked or _is_in_tree(path, scanned_paths):
        raise PermissionError(f"{path!a} cannot be trusted as a cache")
    if create:
        for directory in (base, os.path.dirname(path), path):
            # `sudo` may keep `HOME`, and must not leave root's directories in it.
            parent = os.path.dirname(os.path.normpath(directory))
            if not os.path.lexists(directory) and os.stat(parent).st_uid == os.geteuid():
                with suppress(FileExistsError):
                    os.mkdir(directory, 0o700)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _require_private(os.fstat(descriptor))
        yield descriptor
    finally:
        os.close(descriptor)


def _is_in_tree(path: str, scanned_paths: Iterable[str]) -> bool:
    """Whether `path`, as written or as resolved, is in `scanned_paths` or in a Git work tree."""
    ancestors = set()
    for ancestor in (path, os.path.realpath(path)):
        while ancestor not in ancestors:
            ancestors.add(ancestor)
            ancestor = os.path.dirname(ancestor)
    if any(os.path.lexists(os.path.join(ancestor, ".git")) for ancestor in ancestors):
        return True
    return not set(_iter_file_ids(ancestors)).isdisjoint(_iter_file_ids(scanned_paths))


def _iter_file_ids(paths: Iterable[str]) -> Iterator[tuple[int, int]]:
    """Yields the device and inode of each of `paths` that exists, which no spelling changes."""
    for path in paths:
        try:
            status = os.stat(path)
        except OSError, ValueError:
            continue
        yield status.st_dev, status.st_ino


def _require_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError("the cache is not private to the user")


def _compute_checksum(key: str, status: os.stat_result, database: bytes) -> bytes:
    return hashlib.sha256(f"{key} {status.st_ino} ".encode() + database).digest()


def _read_entry(directory: int, key: str) -> bytes:
    """Returns the database stored under `key`. Raises `OSError` or `ValueError` on a miss."""

    def open_entry(name: str, flags: int) -> int:  # `O_NONBLOCK`, since it might be a pipe
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)

    with open(key, "rb", opener=open_entry) as file:
        status = os.fstat(file.fileno())
        _require_private(status)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"cache entry {key} is not a regular file")
        checksum, database = file.read(_CHECKSUM_BYTES), file.read(_MAX_ENTRY_BYTES)
    if checksum != _compute_checksum(key, status, database):
        raise ValueError(f"cache entry {key} has a wrong checksum")
    return database


def _write_entry(directory: int, key: str, database: bytes) -> None:
    """Stores `database` atomically. The checksum makes `fsync` unnecessary."""
    if len(database) > _MAX_ENTRY_BYTES:
        return
    _evict_entries(directory)
    temporary = f"{os.urandom(8).hex()}.tmp"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
    try:
        with open(descriptor, "wb") as file:
            file.write(_compute_checksum(key, os.fstat(descriptor), database) + database)
        os.replace(temporary, key, src_dir_fd=directory, dst_dir_fd=directory)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=directory)


def _evict_entries(directory: int) -> None:
    """Makes room for one entry. The oldest go, including any that an interrupted run left."""
    dated_names = []
    for name in os.listdir(directory):
        with suppress(FileNotFoundError):  # another process evicted it
            dated_names.append((os.lstat(name, dir_fd=directory).st_mtime_ns, name))
    for _, name in sorted(dated_names, reverse=True)[_MAX_ENTRY_COUNT - 1 :]:
        with suppress(OSError):
            os.unlink(name, dir_fd=directory)

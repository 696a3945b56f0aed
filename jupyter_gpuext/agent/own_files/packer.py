"""Copies the box's own files into its store, in packs that stay the same while their files do. It blocks."""

from __future__ import annotations

import os
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...checkpoint.storage import listing
from ...checkpoint.storage.errors import Abandoned, StoreFailed
from ...checkpoint.storage.listing import Entry, Packed, shown
from ...checkpoint.storage.manifest import CHUNK_BYTES, Blob, OwnFiles, Pack, sizes_of
from ...checkpoint.storage.store import Store
from ...model.text import printable
from ...model.units import format_bytes
from ...sync.disk import sqlite_files
from ...sync.reasons import BEING_WRITTEN, Skip, reason_for
from ...system import SAFE_READ
from . import credentials
from .finder import Finder, Stamp, folders_above
from .scope import Scope
from .selection import too_heavy

MOST_FILES = 100_000
#: A pack has about this many bytes of small files, each of which counts for at least the second.
PACK_BYTES = 1 << 20
LEAST_BYTES = 4 << 10
#: Within this time of a write, another may leave the file's times as they are.
TICK_NS = 10_000_000
TRIES = 3
HOLDS_SECRET = "it holds a secret, and is too large to keep in memory"

#: A path, how it looks unless it was removed, and the logs of a database.
Item = tuple[str, Stamp | None, tuple[Stamp, ...]]


class _Made(NamedTuple):
    pack: Pack | None
    private: dict[str, bytes]
    left: dict[str, str]


class Packer:
    """Makes the part of a manifest that holds the box's own files, and reads only those that have changed."""

    def __init__(self, finder: Finder, scope: Scope, store: Store, scratch: Path) -> None:
        self._finder = finder
        self._scope = scope
        self._store = store
        self._scratch = scratch
        self._packs: dict[tuple[Item, ...], _Made] = {}
        self._large: dict[str, tuple[Item, Entry, Blob]] = {}
        self._secrets: Sequence[bytes] = ()
        self._should_abandon: Callable[[], bool] = lambda: False
        self._held_bytes = 0
        #: Those of an earlier agent, which had secrets to look for that this one has yet to be given.
        self.once_private: set[str] = set()
        #: By name, the files that hold credentials.
        self.private: dict[str, bytes] = {}
        #: The paths that the last result lacks.
        self.left_paths: list[str] = []
        self.new_bytes = 0

    def take_as_read(self, pack: Pack, contents: list[Packed], secrets: Sequence[bytes]) -> None:
        """For a pack whose files have all been put in place."""
        self._secrets = secrets
        items = [self._item(self._scope.path_of(one.entry.name)) for one in contents]
        self._packs[tuple(items)] = _Made(pack, {}, {})
        for item, one in zip(items, contents, strict=True):
            self._held_bytes += one.entry.size
            if one.entry.size >= CHUNK_BYTES:
                self._large[item[0]] = (item, one.entry, one.blob)

    def pack(self, limit: int, secrets: Sequence[bytes], should_abandon: Callable[[], bool]) -> OwnFiles | None:
        """Raises `Abandoned`, after which the next call goes on from there, or `StoreFailed`."""
        if not set(secrets) <= set(self._secrets):
            self._packs = {}
            self._large = {}
        self._secrets = secrets
        self._should_abandon = should_abandon
        paths, left = self._select(limit)
        made = {group: self._pack(group) for group in self._groups(paths)}
        self._packs = {group: one for group, one in made.items() if BEING_WRITTEN not in one.left.values()}
        self._large = {path: one for path, one in self._large.items() if path in self._finder.own}
        self.private = {}
        room = credentials.MOST_BYTES_IN_ALL
        for one in made.values():
            left |= one.left
            for path, data in one.private.items():
                room -= len(data)
                if room < 0:
                    left[path] = HOLDS_SECRET
                else:
                    self.private[self._scope.name_of(path)] = data
        own = self._finder.own
        stamps = {name: own[self._scope.path_of(name)] for name in self.private}
        packs = [one.pack for one in made.values() if one.pack]
        self._held_bytes = sum(blob.size for pack in packs for blob in pack.blobs())
        self.left_paths = sorted(left)
        files = OwnFiles(
            packs,
            {name: (stat.S_IMODE(stamp.mode), stamp.mtime_ns) for name, stamp in stamps.items()},
            {printable(shown(self._scope.name_of(path))): left[path] for path in self.left_paths},
            self._scope.home,
        )
        return files if files != OwnFiles() else None

    def _select(self, limit: int) -> tuple[list[str], dict[str, str]]:
        """The paths to save, in the order of their names, and why each of the others is left out."""
        finder = self._finder
        packaged = self._scope.packaged()
        stays = self._scope.is_of_the_machine
        sizes = {path: stamp.size for path, stamp in finder.own.items() if path not in packaged and not stays(path)}
        room = self._held_bytes + shutil.disk_usage(self._scratch.parent).free // 2
        why = f"past the {format_bytes(limit)} of keep_files" if limit <= room else "the box has no room for a copy"
        left = {path: f"{format_bytes(size)}, {why}" for path, size in too_heavy(sizes, min(limit, room)).items()}
        counts = dict.fromkeys(_outside(sizes, left), 1)
        for path, count in too_heavy(counts, MOST_FILES).items():
            left[path] = f"{count:,} files, past the {MOST_FILES:,} that a checkpoint holds"
        removed = [path for path in finder.removed if os.path.isdir(os.path.dirname(path))]
        kept = (path for path in _outside(counts, left) if not self._is_side_file(path))
        return sorted([*kept, *removed], key=self._scope.name_of), left

    def _is_side_file(self, path: str) -> bool:
        return sqlite_files.main_of(path) in self._finder.own and sqlite_files.is_side_file(path)

    def _item(self, path: str) -> Item:
        own = self._finder.own
        return path, own.get(path), tuple(own[log] for log in (f"{path}-wal", f"{path}-journal") if log in own)

    def _groups(self, paths: list[str]) -> Iterator[tuple[Item, ...]]:
        """Where one ends depends only on its last file, so a new file changes no other group."""
        group: list[Item] = []
        for item in map(self._item, paths):
            path, stamp, _ = item
            group.append(item)
            weight = stamp.size if stamp and LEAST_BYTES < stamp.size < CHUNK_BYTES else LEAST_BYTES
            if zlib.crc32(os.fsencode(self._scope.name_of(path))) % PACK_BYTES < weight:
                yield tuple(group)
                group = []
        if group:
            yield tuple(group)

    def _pack(self, group: tuple[Item, ...]) -> _Made:
        made = self._packs.get(group)
        if made and not (made.pack and self._store.missing(sizes_of(made.pack.blobs()))):
            return made
        entries = []
        small = bytearray()
        large = []
        private = {}
        left = {}
        for item in group:
            path = item[0]
            try:
                entry, content = self._read(item)
            except FileNotFoundError:
                continue  # the next look hears of it
            except OSError as error:
                left[path] = reason_for(error)
                if left[path] != BEING_WRITTEN or path not in self._large:
                    continue
                _, entry, content = self._large[path]  # the last that was whole
                if self._store.missing(content.chunks):
                    continue
            if isinstance(content, Blob):
                large.append(content)
            elif entry.kind == "file" and self._is_private(entry.name, content):
                private[path] = content
                continue
            else:
                small += content
            entries.append(entry)
        pack = Pack(self._blob(listing.encode(entries)), self._blob(bytes(small)), large) if entries else None
        self._packs[group] = _Made(pack, private, left)
        return self._packs[group]

    def _is_private(self, name: str, data: bytes) -> bool:
        is_known = name in self.once_private and not self._secrets
        return is_known or credentials.is_named_so(name) or credentials.is_held_by(name, data, self._secrets)

    def _read(self, item: Item) -> tuple[Entry, bytes | Blob]:
        path, stamp, logs = item
        name = self._scope.name_of(path)
        if not stamp:
            return Entry(name, "removed", replaces=True), b""
        mode = stat.S_IMODE(stamp.mode)
        replaces = self._finder.came_with(path)
        if stat.S_ISDIR(stamp.mode):
            return Entry(name, "folder", mode, stamp.mtime_ns, replaces=replaces), b""
        if stat.S_ISLNK(stamp.mode):
            target = os.readlink(path)
            is_absolute = target.startswith("/")
            target = self._scope.name_of(target) if is_absolute else target
            return Entry(name, "link", 0, stamp.mtime_ns, 0, target, is_absolute, replaces), b""
        known = self._large.get(path)
        if known and known[0] == item and not self._store.missing(known[2].chunks):
            return known[1:]
        time.sleep(min(max(stamp.ctime_ns + TICK_NS - time.time_ns(), 0), TICK_NS) / 1e9)
        content = self._snapshot(name, path) if logs and sqlite_files.is_database_file(path) else self._copy(name, path)
        size = content.size if isinstance(content, Blob) else len(content)
        entry = Entry(name, "file", mode, stamp.mtime_ns, size, replaces=replaces)
        if isinstance(content, Blob):
            self._large[path] = (item, entry, content)
        return entry, content

    def _snapshot(self, name: str, path: str) -> bytes | Blob:
        try:
            sqlite_files.write_snapshot(path, str(self._scratch))
            return self._copy(name, str(self._scratch))
        finally:
            self._scratch.unlink(missing_ok=True)

    def _copy(self, name: str, path: str) -> bytes | Blob:
        """Of a file that only grows meanwhile, as a log does, its start is as good as the whole."""
        for _ in range(TRIES):
            with open(os.open(path, SAFE_READ), "rb") as file:
                before = os.fstat(file.fileno())
                is_large = before.st_size >= CHUNK_BYTES
                starts = range(0, before.st_size, CHUNK_BYTES)
                pieces = (file.read(min(CHUNK_BYTES, before.st_size - start)) for start in starts)
                content = self._store_large(name, pieces) if is_large else b"".join(pieces)
                after = os.fstat(file.fileno())
            is_whole = (content.size if isinstance(content, Blob) else len(content)) == before.st_size
            if is_whole and (after.st_mtime_ns == before.st_mtime_ns or after.st_size > before.st_size):
                return content
        raise Skip(BEING_WRITTEN)

    def _store_large(self, name: str, pieces: Iterator[bytes]) -> Blob:
        blob = Blob(0, [])
        overlap = max(map(len, self._secrets), default=0)
        last = b""
        for piece in pieces:
            if credentials.is_named_so(name) or any(secret in last + piece for secret in self._secrets):
                raise Skip(HOLDS_SECRET)
            last = piece[len(piece) - overlap :]
            blob.size += len(piece)
            blob.chunks.append(self._put(piece))
        return blob

    def _blob(self, data: bytes) -> Blob:
        starts = range(0, len(data), CHUNK_BYTES)
        return Blob(len(data), [self._put(data[start : start + CHUNK_BYTES]) for start in starts])

    def _put(self, chunk: bytes) -> str:
        if self._should_abandon():
            raise Abandoned
        try:
            digest, is_new = self._store.put(chunk)
        except OSError as error:
            raise StoreFailed(error.strerror) from None
        self.new_bytes += len(chunk) * is_new
        return digest


def _outside(paths: dict[str, int], tops: dict[str, str]) -> list[str]:
    if not tops:
        return list(paths)
    return [path for path in paths if path not in tops and tops.keys().isdisjoint(folders_above(path))]

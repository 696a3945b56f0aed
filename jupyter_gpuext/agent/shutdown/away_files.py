"""The project's files that have changed on this box, cut into chunks."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ...checkpoint.storage.manifest import CHUNK_BYTES
from ...checkpoint.storage.store import Store
from ...protocol.away_copy import Chunks, StoredFile
from ...protocol.entries import FILE, UNKNOWN, Entry, parent_of
from ...sync.tree import Tree

#: The chunks are a second copy on the box's disk, so a file may take only this share of what is free.
SHARE_OF_DISK = 0.25
_OWNER = "away"


class ChangedFiles:
    """Reads each version once, as the sync would send it. It blocks."""

    def __init__(self, tree: Tree, store: Store) -> None:
        self._tree = tree
        self._store = store
        self._read: dict[str, tuple[Entry, StoredFile]] = {}

    def forget(self) -> None:
        self._read = {}

    def changed_since(self, since_ns: int) -> dict[str, Entry]:
        def has_changed(path: str) -> bool:
            with contextlib.suppress(OSError):
                return os.lstat(f"{self._tree.root}/{path}").st_ctime_ns >= since_ns
            return False

        index = self._tree.index
        being_written = dict.fromkeys(dict(index.reader.put_off), Entry(UNKNOWN))
        return {
            path: entry
            for path, entry in (being_written | index.entries).items()
            if entry.kind in (FILE, UNKNOWN)
            and (has_changed(path) or (entry.is_database and has_changed(f"{path}-wal")))
        }

    def read(self, entries: dict[str, Entry]) -> tuple[dict[str, StoredFile], list[str]]:
        """Also returns those that it lacks. A subfolder that is being written stays as it was read before."""
        read = {}
        failed = []
        for path, entry in entries.items():
            known = self._read.get(path)
            try:
                read[path] = known if known and known[0] == entry else (entry, self._file(path, entry))
            except OSError:
                failed.append(path)
        unsettled = {parent_of(path) for path in failed} - {""}
        read = {path: one for path, one in read.items() if parent_of(path) not in unsettled}
        read |= {path: one for path, one in self._read.items() if path in failed or parent_of(path) in unsettled}
        self._read = read
        return {path: file for path, (_, file) in read.items()}, sorted(entries.keys() - read.keys())

    def chunks_of(self, blocks: Iterable[bytes]) -> Chunks:
        return [(self._store.put(block)[0], len(block)) for block in blocks]

    def _file(self, path: str, entry: Entry) -> StoredFile:
        tree = self._tree
        if entry.kind != FILE or entry.size > SHARE_OF_DISK * shutil.disk_usage(tree.root).free:
            raise OSError
        try:
            if tree.keep_copies({path: entry}, _OWNER):  # which checks it against its digest
                raise OSError
            pieces = (
                (path, entry.content, at, min(CHUNK_BYTES, entry.size - at)) for at in range(0, entry.size, CHUNK_BYTES)
            )
            chunks = self.chunks_of(tree.read([piece])[0] for piece in pieces)
        finally:
            tree.copies.release(_OWNER)
        if sum(size for _, size in chunks) != entry.size:
            raise OSError
        return StoredFile(chunks, entry.mtime_ns or 0, entry.executable)


def blocks_of(path: Path) -> Iterable[bytes]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        while block := file.read(CHUNK_BYTES):
            yield block

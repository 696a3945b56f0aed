"""Puts a checkpoint's files in place on a box. It blocks."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Collection, Iterable
from functools import partial

from blake3 import blake3

from ...checkpoint.storage.listing import ContentReader, Entry, Packed, is_within
from ...checkpoint.storage.manifest import CHUNK_BYTES
from ...checkpoint.storage.store import Store
from ...sync.disk import sqlite_files
from ...sync.disk.ignore import OWN_PREFIX
from ...sync.git.pointer import target_of
from .borrower import Borrower
from .finder import Finder, Stamp
from .scope import Scope

OF_ANOTHER = "the host has another file there, which is left as it is"


class Placer:
    """One pass over a checkpoint's files. Each appears whole or not at all."""

    def __init__(self, finder: Finder, scope: Scope, store: Store, *, may_replace: bool, may_wait: bool) -> None:
        """With `may_wait`, a file waits if its folder is missing: a set-up step may be about to make that."""
        self._finder = finder
        self._scope = scope
        self._reader = ContentReader(store)
        self._may_replace = may_replace
        self._may_wait = may_wait
        self._folders: list[tuple[str, Entry]] = []
        self._borrower = Borrower(may_borrow=not scope.is_shared)
        #: On a shared host, what changed before this was changed by an earlier agent's processes.
        self.ours_until_ns = 0
        #: On a machine that sessions share, what changed after this may be the work of another.
        self.shared_from_ns: int | None = None
        #: The names that are as the checkpoint has them, those that wait, and why each of the others is neither.
        self.placed: set[str] = set()
        self.waiting: set[str] = set()
        self.failed: dict[str, str] = {}

    def place(self, files: Iterable[Packed], private: Collection[tuple[Entry, bytes]]) -> None:
        try:
            for one in files:
                self._try(one.entry, partial(self._reader.pieces, one), one)
            for entry, data in private:
                self._try(entry, partial(iter, [data]), None)
        finally:
            for path, entry in reversed(self._folders):  # last, as one may be read-only and each file changes its time
                with contextlib.suppress(OSError):
                    os.chmod(path, entry.mode)
                    os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
                self._finder.adopt(path, replaces=entry.replaces)
            self._borrower.close()

    def _try(self, entry: Entry, pieces: Callable[[], Iterable[bytes]], packed: Packed | None) -> None:
        path = self._scope.path_of(entry.name)
        try:
            if self._is_wanted(path, entry):
                self._borrower.write(path, partial(self._place, path, entry, pieces, packed))
        except OSError as error:
            self.failed[entry.name] = error.strerror or str(error)

    def _is_wanted(self, path: str, entry: Entry) -> bool:
        scope = self._scope
        if not scope.reaches(path):
            self.failed[entry.name] = "this box keeps no files there"
            return False
        folder = os.path.dirname(path)
        if folder.endswith("/.git") and target_of(folder):  # the laptop has a repository there now
            self.failed[entry.name] = "the laptop's repository takes its place"
            return False
        if os.path.isdir(folder) or scope.is_common(folder):
            return True
        if self._may_wait:
            self.waiting.add(entry.name)
        elif is_within(folder, scope.folder) and scope.is_synced(folder, None, {}):
            self.failed[entry.name] = "its folder is no longer in the project"
        else:
            return entry.kind != "removed"
        return False

    def _place(self, path: str, entry: Entry, pieces: Callable[[], Iterable[bytes]], packed: Packed | None) -> None:
        info = os.lstat(path) if os.path.lexists(path) else None
        is_shared = self._scope.is_shared and not self._scope.is_ours_anyway(path)
        if entry.kind == "folder" and info and os.path.isdir(path):
            is_ours = path in self._finder.own or not is_shared
            if (is_ours or info.st_uid == os.getuid()) and not stat.S_ISLNK(info.st_mode):
                self._keep_folder(path, entry, sets_mode=self._may_replace and is_ours)
            return
        if info and not self._is_the_same(path, info, entry, pieces, packed):
            is_as_we_left_it = self._finder.own.get(path) == Stamp.of(info) and path not in self._finder.disputed
            if is_shared and not is_as_we_left_it and info.st_ctime_ns > self.ours_until_ns:
                if entry.kind != "removed":
                    self.failed[entry.name] = OF_ANOTHER
                return
            if self._scope.is_synced(path, info, {}):
                return
            if not self._may_replace or self._is_a_neighbours_newer(path, info, entry):  # it is newer
                if entry.kind != "removed":
                    self._finder.adopt(path, replaces=entry.replaces)
                    for log in sqlite_files.side_files(path) if sqlite_files.is_database_file(path) else ():
                        self._finder.adopt(log, replaces=False)
                return
            self._write(path, entry, pieces, info)
        elif not info:
            self._write(path, entry, pieces, None)
        self.placed.add(entry.name)
        if entry.kind != "folder":
            self._finder.adopt(path, replaces=entry.replaces)

    def _is_a_neighbours_newer(self, path: str, info: os.stat_result, entry: Entry) -> bool:
        """Each session's checkpoint holds what all wrote outside their projects, as of its own last save."""
        if self.shared_from_ns is None or self._scope.is_ours_anyway(path):
            return False
        return info.st_ctime_ns > self.shared_from_ns and (entry.kind == "removed" or info.st_mtime_ns > entry.mtime_ns)

    def _keep_folder(self, path: str, entry: Entry, *, sets_mode: bool) -> None:
        self.placed.add(entry.name)
        if sets_mode:
            if not os.access(path, os.W_OK):
                os.chmod(path, 0o700)
            self._folders.append((path, entry))
        else:
            self._finder.adopt(path, replaces=entry.replaces)

    def _is_the_same(
        self, path: str, info: os.stat_result, entry: Entry, pieces: Callable[[], Iterable[bytes]], one: Packed | None
    ) -> bool:
        if entry.kind == "link":
            return stat.S_ISLNK(info.st_mode) and os.readlink(path) == self._target(entry)
        looks = (stat.S_IFREG | entry.mode, entry.size, entry.mtime_ns)
        if entry.kind != "file" or (info.st_mode, info.st_size, info.st_mtime_ns) != looks:
            return False
        if sqlite_files.pending_logs(path):
            return False
        if not self._may_replace:
            return True
        with open(path, "rb") as file:  # an archive's files may all have one time
            if one and entry.size >= CHUNK_BYTES:
                return all(blake3(file.read(CHUNK_BYTES)).hexdigest() == digest for digest in one.blob.chunks)
            return file.read() == b"".join(pieces())

    def _write(
        self, path: str, entry: Entry, pieces: Callable[[], Iterable[bytes]], present: os.stat_result | None
    ) -> None:
        is_folder = present is not None and stat.S_ISDIR(present.st_mode)
        if is_folder and self._scope.is_shared and not self._scope.is_ours_anyway(path):
            os.rmdir(path)  # others may have put files into it
        elif is_folder:
            shutil.rmtree(path)
        elif present and entry.kind in ("removed", "folder"):
            os.unlink(path)
        if entry.kind == "removed":
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if entry.kind == "folder":
            os.mkdir(path, 0o700)
            self._folders.append((path, entry))
            return
        staged = os.path.join(os.path.dirname(path), OWN_PREFIX + secrets.token_hex(6))
        try:
            if entry.kind == "link":
                os.symlink(self._target(entry), staged)
            else:
                with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.writelines(pieces())
                os.chmod(staged, entry.mode)
            os.utime(staged, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
            for log in sqlite_files.side_files(path) if present and sqlite_files.is_database_file(path) else ():
                os.unlink(log)
            os.replace(staged, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(staged)

    def _target(self, entry: Entry) -> str:
        return self._scope.path_of(entry.target) if entry.is_absolute else entry.target

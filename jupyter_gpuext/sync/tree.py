"""One side's folder: look at it, read from it, and change it. Every method blocks."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path

from ..link.frames import Buffer
from ..system import is_on_shared_disk, rename_unless_taken, sync_disks, sync_file
from . import patrol
from .agreed import WRITEBACK_S
from .apply import Applier, Guard
from .entry import FILE, Change, Entry
from .ignore import OWN_PREFIX, IgnoreRules
from .index import Effort, Index, unreadable_root
from .naming import naming_of
from .reasons import CHANGED, reason_for
from .staging import Staging
from .stamps import Digests, read_range
from .trash import Trash
from .watch import Watcher

log = logging.getLogger(__name__)

MANY_FILES = 200
#: How long a look may hold up the event loop, before it is left to a thread.
AT_ONCE_S = 0.005


def best_watcher() -> type[Watcher]:
    if sys.platform == "linux":
        from .watch_inotify import InotifyWatcher

        return InotifyWatcher
    from .watch_portable import PortableWatcher

    return PortableWatcher


class Tree:
    def __init__(self, root: Path, owner: str, digest_file: Path | None = None, trash: Trash | None = None) -> None:
        """`owner` names the staging folder, so that two sessions can share `root`. Only the laptop has a trash."""
        self.root, self._trash = os.path.realpath(root), trash
        self.staging = Staging(f"{self.root}/{OWN_PREFIX}{owner}")
        #: Called from any thread when the folder may have changed.
        self.on_event: Callable[[], None] = lambda: None
        self.index = Index(self.root, self._new_watcher(Watcher), Digests(digest_file))
        self.is_closed = False
        #: The files that the last `apply` only added to.
        self.grown: list[str] = []
        self._lock, self._reading = threading.Lock(), threading.Lock()
        self._identity: tuple[int, int] | None = None
        self._written: deque[tuple[float, str]] = deque(maxlen=MANY_FILES)

    def close(self) -> None:
        self.is_closed = True
        self.index.watcher.stop()
        self.staging.discard()

    def configure(self, lines: Sequence[str], run_bit: bool) -> None:
        index = self.index
        if (list(lines), run_bit) != (index.rules.lines, index.run_bit):
            with self._lock:
                if run_bit != index.run_bit:
                    index.stamps.clear()
                index.rules, index.run_bit, index.needs_scan = IgnoreRules(lines), run_bit, True

    def is_current(self) -> bool:
        """Reads no file and waits for no thread. False may only mean that it cannot tell."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            index = self.index
            if not index.is_quiet or self._identify() != self._identity:
                return False
            if not index.is_small:
                return True
            deadline = time.monotonic() + AT_ONCE_S
            missed = any(patrol.missed_changes(index, lambda: time.monotonic() > deadline))
            return not missed and time.monotonic() <= deadline
        except OSError:
            return False
        finally:
            self._lock.release()

    def refresh(self, effort: Effort) -> None:
        with self._lock:
            self._refresh(effort)

    def report(self, effort: Effort | None, most: int, *, whole: bool) -> dict[str, Entry | None]:
        """Up to `most` of the entries that the other side has not been told. An effort first brings them up to date."""
        with self._lock:
            index = self.index
            if effort is not None:
                self._refresh(effort)
            if whole:
                index.changed = set(index.entries)
            paths = [index.changed.pop() for _ in range(min(most, len(index.changed)))]
            return {path: index.entries.get(path) for path in paths}

    def recheck(self, paths: Sequence[str]) -> None:
        """Read these again and report them, whatever we believe of them."""
        with self._lock:
            self.index.distrust(paths)
            self.index.changed.update(paths)
        for path in paths:
            self.index.watcher.hint(path)

    def find_missed_changes(self) -> None:
        if not self.index.needs_scan and self.index.watcher.sends_events:
            for path in patrol.missed_changes(self.index, lambda: self.is_closed):
                self.index.watcher.hint(path)

    def read_unread(self) -> None:
        with self._reading:
            patrol.read_unread(self.index, lambda: self.is_closed)

    def save_digests(self) -> None:
        if self.index.digests and self._reading.acquire(blocking=False):
            try:
                with self._lock:
                    if not self.index.unread and not self.index.needs_scan:
                        self.index.digests.save(self.index.stamps.values())
            finally:
                self._reading.release()

    def is_empty(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(self.root) as listing:
            return all(self.index.rules.ignores(item.name, item.is_dir(follow_symlinks=False)) for item in listing)
        return True

    def locate(self, path: str) -> str:
        return Guard(self.index).locate(path)

    def read(self, pieces: Iterable[tuple[str, int, int]]) -> list[bytes]:
        """A piece that cannot be read comes back empty, and its file then fails the check of its digest."""
        found, guard = [], Guard(self.index)
        for path, offset, size in pieces:
            try:
                found.append(read_range(guard.locate(path), offset, size))
            except OSError:
                found.append(b"")
        return found

    def apply(
        self, changes: Sequence[Change], contents: Sequence[Buffer] = (), box_made: Container[str] = ()
    ) -> dict[str, str]:
        """Returns why each change that was not made failed."""
        with self._lock:
            applier = Applier(self.index, self.staging, self._trash, box_made)
            failed, self.grown = applier.apply(changes, contents), applier.grown
            now = time.monotonic()
            self._written.extend((now, path) for path, _, new, _ in changes if new and new.kind == FILE)
        return failed

    def rename(self, moves: Iterable[tuple[str, str]]) -> dict[str, str]:
        return self._each(moves, lambda path, new_path: rename_unless_taken(self.locate(path), self.locate(new_path)))

    def duplicate(self, copies: Iterable[tuple[str, str]]) -> dict[str, str]:
        def copy(path: str, new_path: str) -> None:
            staged = self.staging.copy_of(self.locate(path))
            os.makedirs(os.path.dirname(target := f"{self.root}/{new_path}"), exist_ok=True)
            os.replace(staged, target)
            self.staging.remove_if_empty()

        return self._each(copies, copy)

    def make_durable(self) -> None:
        """Call before this becomes the only copy. A sync for each file as it arrives would be far slower."""
        with self._lock:
            recent = [path for when, path in self._written if time.monotonic() - when < WRITEBACK_S]
            self._written.clear()
        if len(recent) == MANY_FILES:
            sync_disks()
        files = {f"{self.root}/{path}" for path in recent}
        for path in (*files, *set(map(os.path.dirname, files))):
            with contextlib.suppress(OSError):
                sync_file(path)

    def _each(self, pairs: Iterable[tuple[str, str]], act: Callable[[str, str], None]) -> dict[str, str]:
        failed = {}
        for path, new_path in pairs:
            try:
                act(path, new_path)
            except OSError as error:
                has_moved = isinstance(error, (FileNotFoundError, FileExistsError))
                failed[path] = CHANGED if has_moved else reason_for(error)
            self.index.watcher.hint(path)
            self.index.watcher.hint(new_path)
        return failed

    def _refresh(self, effort: Effort) -> None:
        try:
            identity = self._identify()
        except OSError as error:
            raise unreadable_root(self.root, error) from None
        if identity != self._identity and not self.is_closed:
            self._identity = identity
            self._start_watching()
        self.index.refresh(effort)

    def _identify(self) -> tuple[int, int]:
        info = os.stat(self.root)
        return info.st_dev, info.st_ino

    def _start_watching(self) -> None:
        index = self.index
        index.watcher.stop()
        index.watcher, index.naming, index.needs_scan = self._new_watcher(Watcher), naming_of(self.root), True
        # On a box, the cells are the writers and do send events. The laptop's editor may run on another machine.
        if self._trash and is_on_shared_disk(self.root):
            return
        try:
            index.watcher = self._new_watcher(best_watcher())
        except OSError as error:
            log.warning("Cannot watch %s, so it is scanned instead: %s", self.root, error)
        if self.is_closed:
            index.watcher.stop()

    def _new_watcher(self, kind: type[Watcher]) -> Watcher:
        return kind(self.root, lambda path, is_dir: self.index.rules.ignores(path, is_dir), lambda: self.on_event())

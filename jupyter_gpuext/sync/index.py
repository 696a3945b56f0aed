"""What one side's folder holds, kept up to date by looking only where something happened."""

from __future__ import annotations

import enum
import functools
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable

from ..model.errors import GpuextError, Refused
from ..system import SAFE_READ
from .entry import BARRIER_BYTES, DIR, DIRECTORY, FILE, LINK, UNKNOWN, Entries, Entry, parent_of
from .ignore import ENVIRONMENT_MARKS, IGNORE_FILE, IgnoreRules
from .naming import Naming
from .reasons import BEING_WRITTEN, CHANGED, ENVIRONMENT, SPECIAL, UNREAD, Skip, reason_for
from .stamps import Digests, hash_file, stamp_of, unsettled_for_s
from .watch import Watcher

MAX_PATHS = 1_200_000
#: Up to here a scan is about as quick as asking the watcher, and also sees what sends no event.
SMALL_TREE = 200
#: A file up to this size is always read at once, and its digest is not worth storing.
TINY_BYTES = 64 << 10
#: What one refresh reads of larger files, since a cell may be waiting. The rest is left `unread`.
READ_AT_ONCE_BYTES = 2 * BARRIER_BYTES
#: A file that is still open counts as written once it has rested for this long.
REST_S = 2.0
#: A log never rests, so a file that is not large is taken as it is after this long.
LONGEST_WAIT_S = 10.0


class Effort(enum.IntEnum):
    #: Nobody waits: files that are being written are left for later.
    GLANCE = 0
    #: A cell waits: only large ones are.
    BARRIER = 1
    #: Every file is read as it is now, however long that takes.
    ALL = 2


def too_many_paths(root: object, largest: str = "the largest folders") -> Refused:
    return Refused(
        f"{root} holds more than {MAX_PATHS:,} files, which is too many to sync. List {largest} in {IGNORE_FILE}, "
        "or pack the files into an archive."
    )


def unreadable_root(root: object, error: OSError) -> GpuextError:
    return GpuextError(f"Cannot read the folder {root}: {error.strerror}. Put it back and try again.")


class Index:
    """One thread at a time may use it."""

    def __init__(self, root: str, watcher: Watcher, digests: Digests) -> None:
        self.root, self.watcher, self.digests = root, watcher, digests
        self.naming = Naming()
        self.rules = IgnoreRules()
        #: Off when the other side has none: it is then neither reported nor changed.
        self.run_bit = True
        self.entries: Entries = {}
        #: Only of files that cannot change without their stamp changing.
        self.stamps: dict[str, int] = {}
        self.children: dict[str, set[str]] = {"": set()}
        #: Paths whose entry the other side has not been told.
        self.changed: set[str] = set()
        self.unread: set[str] = set()
        #: Files that were being written, and since when.
        self.put_off: dict[str, float] = {}
        self.needs_scan = True
        self._effort, self._allowance = Effort.GLANCE, 0
        self._ignored_at_last_scan = 0

    @property
    def is_small(self) -> bool:
        """Whether a scan is cheap. It also meets each ignored name, such as a data set's under `*.jpg`."""
        return len(self.entries) + self._ignored_at_last_scan <= SMALL_TREE

    @property
    def is_quiet(self) -> bool:
        """Whether no event has come, and no work is left over, as far as can be told at once."""
        return not (self.needs_scan or self.put_off) and self.watcher.is_quiet()

    def refresh(self, effort: Effort) -> None:
        hints = self.watcher.take()
        self._effort, self._allowance = effort, READ_AT_ONCE_BYTES
        self.distrust(hints.closed)
        paths = hints.paths.union(self.put_off, self.unread if effort is Effort.ALL else ())
        scans = self.needs_scan or not hints.complete or self.is_small
        self.needs_scan = True  # in case this one fails halfway
        if scans:
            self._scan("")
            paths = self.put_off.keys() - self.entries.keys()  # a scan does not meet those that have gone again
        self._examine_all(paths)
        self.needs_scan = False
        if len(self.entries) > MAX_PATHS:
            raise too_many_paths(self.root)

    def distrust(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.digests.pop(self.stamps.pop(path, 0), None)

    def read_now(self, path: str) -> tuple[Entry | None, os.stat_result | None]:
        """What the disk holds this instant. A large file that has changed is not read to learn how."""
        try:
            info = os.lstat(f"{self.root}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            return None, None
        if self.naming.folds and path not in self.entries:
            raise Skip(CHANGED)  # this may be another path's file
        if not stat.S_ISREG(info.st_mode):
            return self._describe_other(path, info), info
        if self.stamps.get(path) == stamp_of(info):
            return self.entries[path], info
        if not (digest := self.digests.get(stamp_of(info))) and info.st_size > READ_AT_ONCE_BYTES:
            raise Skip(CHANGED)
        return self._file(digest or hash_file(f"{self.root}/{path}", info.st_size), info), info

    def record(self, path: str, entry: Entry | None, stamp: int | None = None) -> None:
        """Note a change that the other side asked for, and so need not be told."""
        path = sys.intern(path)
        self._set(path, entry, stamp)
        self.changed.discard(path)

    def _examine_all(self, paths: set[str]) -> None:
        names_in = functools.cache(self._names_in)
        done: set[str] = set()
        for path in sorted(paths):
            if parent_of(path) not in self.children:
                self.put_off.pop(path, None)
            if path.rpartition("/")[2] in ENVIRONMENT_MARKS:
                path = parent_of(path) or path
            while parent_of(path) not in self.children:
                path = parent_of(path)
            if path not in done:
                done.add(path)
                self._examine(sys.intern(path), names_in)

    def _examine(self, path: str, names_in: Callable[[str], set[str]]) -> None:
        try:
            info = os.lstat(f"{self.root}/{path}")
            folder, _, name = path.rpartition("/")
            is_dir = stat.S_ISDIR(info.st_mode)
            if self.rules.ignores(path, is_dir) or (self.naming.folds and name not in names_in(folder)):
                self._set(path, None)
            elif is_dir:
                self._scan(path)
            else:
                self._look_at(path, info)
        except OSError as error:
            self._failed(path, error)

    def _names_in(self, folder: str) -> set[str]:
        return set(os.listdir(f"{self.root}/{folder}"))

    def _scan(self, top: str) -> None:
        pending, count, ignored = [top], 0, 0
        while pending:
            folder = pending.pop()
            self.watcher.watch(folder)
            try:
                with os.scandir(f"{self.root}/{folder}") as listing:
                    items = {item.name: item.is_dir(follow_symlinks=False) for item in listing}
                if folder and not ENVIRONMENT_MARKS.isdisjoint(items):
                    raise Skip(ENVIRONMENT)
            except OSError as error:
                if not folder:
                    raise unreadable_root(self.root, error) from None
                self._failed(folder, error)
                continue
            if folder:
                self._set(folder, DIRECTORY)
            prefix, ignores = f"{folder}/" if folder else "", self.rules.ignores
            paths = {
                sys.intern(path): is_dir for name, is_dir in items.items() if not ignores(path := prefix + name, is_dir)
            }
            ignored += len(items) - len(paths)
            if (count := count + len(paths)) > MAX_PATHS:
                raise too_many_paths(self.root)
            for gone in self.children[folder].difference(paths):
                self._set(gone, None)
            for path, is_dir in paths.items():
                if is_dir:
                    pending.append(path)
                    continue
                try:
                    self._look_at(path, os.lstat(f"{self.root}/{path}"))
                except OSError as error:
                    self._failed(path, error)
        if not top:
            self._ignored_at_last_scan = ignored

    def _look_at(self, path: str, info: os.stat_result) -> None:
        if not stat.S_ISREG(info.st_mode):
            return self._set(path, self._describe_other(path, info))
        stamp, size = stamp_of(info), info.st_size
        if self.stamps.get(path) == stamp:
            self.put_off.pop(path, None)
            return None
        if size > TINY_BYTES and (digest := self.digests.get(stamp)):
            return self._set(path, self._file(digest, info), stamp)
        if self._is_unfinished(path, info):
            if size > BARRIER_BYTES:
                self._set(path, Entry(UNKNOWN, BEING_WRITTEN))
            self.put_off.setdefault(path, time.monotonic())
            return None
        if size > TINY_BYTES and self._effort is not Effort.ALL:
            if size > self._allowance:
                os.close(os.open(f"{self.root}/{path}", SAFE_READ))  # or it would stay unread for ever
                return self._set(path, Entry(UNKNOWN, UNREAD, size))
            self._allowance -= size
        is_settled = not unsettled_for_s(info)
        entry = self._file(hash_file(f"{self.root}/{path}", size), info)
        return self._set(path, entry, stamp if is_settled else None)

    def _is_unfinished(self, path: str, info: os.stat_result) -> bool:
        if self._effort is Effort.ALL or abs(time.time() - info.st_mtime) > REST_S:
            return False
        if info.st_size <= BARRIER_BYTES:
            now = time.monotonic()
            if self._effort is Effort.BARRIER or now - self.put_off.get(path, now) > LONGEST_WAIT_S:
                return False
        return self.watcher.is_in_use(path, info.st_size)

    def _file(self, digest: str, info: os.stat_result) -> Entry:
        return Entry(FILE, digest, info.st_size, self.run_bit and bool(info.st_mode & stat.S_IXUSR))

    def _describe_other(self, path: str, info: os.stat_result) -> Entry:
        if stat.S_ISDIR(info.st_mode):
            return DIRECTORY
        if stat.S_ISLNK(info.st_mode):
            return Entry(LINK, os.readlink(f"{self.root}/{path}"))
        raise Skip(SPECIAL)

    def _failed(self, path: str, error: OSError) -> None:
        is_gone = isinstance(error, (FileNotFoundError, NotADirectoryError))
        self._set(path, None if is_gone else Entry(UNKNOWN, reason_for(error)))
        if reason_for(error) == CHANGED:
            self.put_off[path] = time.monotonic()

    def _set(self, path: str, entry: Entry | None, stamp: int | None = None) -> None:
        if stamp is None:
            self.stamps.pop(path, None)
        else:
            self.stamps[path] = stamp
            if entry and entry.size > TINY_BYTES:
                self.digests[stamp] = entry.content
        if self.put_off:
            self.put_off.pop(path, None)
        if entry == (old := self.entries.get(path)):
            return
        self.changed.add(path)
        if old == DIRECTORY:
            self._forget_below(path)
        self.unread.discard(path)
        if entry is None:
            del self.entries[path]
            self.children[parent_of(path)].discard(path)
            return
        self.entries[path] = entry
        if old is None:
            self.children[parent_of(path)].add(path)
        if entry.kind == DIR:
            self.children[path] = set()
        elif entry.kind == UNKNOWN and entry.content == UNREAD:
            self.unread.add(path)

    def _forget_below(self, top: str) -> None:
        folders = [top]
        while folders:
            self.watcher.unwatch(folder := folders.pop())
            for path in self.children.pop(folder):
                if self.entries.pop(path) == DIRECTORY:
                    folders.append(path)
                self.stamps.pop(path, None)
                self.unread.discard(path)
                self.changed.add(path)

"""Hash a regular file, or decide that it must wait because a program is writing it."""

from __future__ import annotations

import enum
import os
import stat
import time
from typing import NamedTuple

from ...protocol.entries import BARRIER_BYTES, DATABASE, FILE, UNKNOWN, Entry, logged_by
from ...system import SAFE_READ
from ..disk import sqlite_files
from ..disk.stamps import Digests, content_digest, hash_file, stamp_of, unsettled_for_s
from ..message_checks import clamped
from ..reasons import BEING_WRITTEN, CHANGED, DISK_FULL, UNCLOSED, UNREAD, Skip
from . import open_files
from .copies import Copies
from .snapshots import Snapshots, database_stamp
from .writers import Writers

#: A file up to this size is always read at once, and its digest is not worth storing.
TINY_BYTES = 64 << 10
HEAD_BYTES = 4096
#: What one refresh reads of larger files, since a cell may be waiting. The rest is left unread.
READ_AT_ONCE_BYTES = 2 * BARRIER_BYTES
#: A file that has been open for so long is a log or the like, and not one that is about to be finished.
LONGEST_WAIT_S = 10.0
#: From then on it is read whenever it has rested for this long.
REST_S = 2.0
#: A database that was written so lately may be written again before it has arrived.
RECENT_S = 60
#: A large file that grows this often before it can be read is a log.
GROWTHS_OF_A_LOG = 2


class Effort(enum.IntEnum):
    """How much a scan reads at once, and how much it leaves for later."""

    #: Nobody waits: a busy database is copied only now and then.
    BACKGROUND = 0
    #: Files that are being written are left for later.
    GLANCE = 1
    #: A cell waits: only large files that are being written are left for later.
    BARRIER = 2
    #: Every file is read now, however long that takes, unless it is of no use before it is closed.
    ALL = 3


class Reading(NamedTuple):
    """The result of reading one file."""

    entry: Entry
    #: Only if the file cannot change without its stamp changing.
    stamp: int | None = None


class FileReader:
    """Reads files for the index, and tracks those that programs have open."""

    def __init__(self, root: str, digests: Digests, copies: Copies) -> None:
        self._root = root
        self._digests = digests
        self._copies = copies
        self.writers = Writers(root)
        self.snapshots = Snapshots(root, copies)
        #: Whether the executable bit is synced. It is not when the other side has none.
        self.run_bit = True
        self.databases: set[str] = set()
        #: Files that were being written, and since when.
        self.put_off: dict[str, float] = {}
        #: Files that were last read while a program went on using them.
        self.in_use: set[str] = set()
        #: Those of them that may be half written, for all that this side knows.
        self.unproven: set[str] = set()
        #: How often in a row each large file has grown before it could be read.
        self._growth: dict[str, tuple[int, int]] = {}
        #: Whether a file that was put off is ready. Reading it is left to a look, which reports it while it is fresh.
        self.is_due = False
        #: What each file held before it became unknown, and the stamp with which it was found to be unfinished.
        self._before: dict[str, Entry] = {}
        self._unfinished: dict[str, int] = {}
        self._effort = Effort.GLANCE
        self._is_look = False
        self._allowance = 0

    @property
    def has_unclosed(self) -> bool:
        """Whether a file is of no use until its program closes it."""
        return bool(self._unfinished)

    def begin(self, effort: Effort, *, is_look: bool) -> None:
        self._effort = effort
        self._is_look = is_look
        self._allowance = READ_AT_ONCE_BYTES
        self.is_due &= not is_look
        self.writers.forget()

    def was_closed(self, path: str) -> None:
        self._unfinished.pop(path, None)
        if path not in self.databases:
            self.in_use.discard(path)
            if path in self.put_off:
                self.put_off[path] = time.monotonic()

    def forget(self, path: str) -> None:
        for known in (self.put_off, self._before, self._unfinished, self._growth, self.snapshots.finished):
            known.pop(path, None)
        for paths in (self.databases, self.in_use, self.unproven):
            paths.discard(path)

    def stamp(self, path: str, info: os.stat_result) -> int:
        return database_stamp(f"{self._root}/{path}", info) if path in self.databases else stamp_of(info)

    def entry(self, digest: str, info: os.stat_result) -> Entry:
        is_executable = self.run_bit and bool(info.st_mode & stat.S_IXUSR)
        return Entry(FILE, digest, info.st_size, is_executable, clamped(info.st_mtime_ns))

    def read(self, path: str, info: os.stat_result, known: Entry | None) -> Reading | None:
        """Returns None if the file's entry is to stay as it is for now."""
        if known and known.kind == FILE:
            self._before[path] = known
        since = self.put_off.setdefault(path, time.monotonic())
        before = self._before.get(path)
        found = self._read(path, info, before, time.monotonic() - since)
        if found and found.entry.kind == FILE:
            self._before.pop(path, None)
            self._unfinished.pop(path, None)
            self._growth.pop(path, None)
        if found and (found.entry.kind == FILE or found.entry.content == UNREAD):
            del self.put_off[path]
        if found and found.stamp and path in self.databases and found.stamp != self.stamp(path, info):
            self.put_off[path] = time.monotonic()  # it has moved on since its snapshot
        return found

    def read_now(self, path: str, info: os.stat_result) -> Entry:
        """The file's entry at this instant. Raises `Skip` for a large one whose digest is not known."""
        file = f"{self._root}/{path}"
        if sqlite_files.is_database_file(file):
            self.databases.add(path)
        if digest := self._digests.get(self.stamp(path, info)):
            return self.entry(digest, info)
        if info.st_size > READ_AT_ONCE_BYTES:
            raise Skip(CHANGED)
        if path in self.databases and sqlite_files.pending_logs(file):
            return self._snapshot(path, info).entry
        return self.entry(hash_file(file, info.st_size), info)

    def _read(self, path: str, info: os.stat_result, before: Entry | None, waited_s: float) -> Reading | None:
        file = f"{self._root}/{path}"
        size = info.st_size
        stamp = stamp_of(info)
        digest = self._digests.get(stamp) if size > TINY_BYTES else None
        if digest and not digest.startswith(DATABASE):
            self.databases.discard(path)
            if self._growth.get(path, (0, 0))[1] >= GROWTHS_OF_A_LOG:
                self.in_use.discard(path)
            return Reading(self.entry(digest, info), stamp)
        start, is_open = self._peek(file, size)
        head = start[:HEAD_BYTES]
        if sqlite_files.is_database(head, size):
            self.databases.add(path)
            is_recent = time.time() - info.st_mtime < RECENT_S and (is_open or bool(before))
            if sqlite_files.pending_logs(file) or (is_recent and not digest) or (is_open and path in self._unfinished):
                try:
                    return self._read_database(path, info)
                except Skip as skip:
                    if skip.strerror == UNCLOSED:
                        self._unfinished[path] = stamp
                    if skip.strerror != DISK_FULL or sqlite_files.pending_logs(file):
                        raise
            if digest:
                return Reading(self.entry(digest, info), stamp)
        else:
            self.databases.discard(path)
            if is_open and (why := self._why_to_wait(path, info, head, before, waited_s)):
                is_log = path in self.in_use and why == BEING_WRITTEN and size <= BARRIER_BYTES
                # Of a database and its log, an older version of one does not go with a newer one of the other.
                is_one_of_two = logged_by(path) or open_files.is_duckdb(head)
                return None if is_log and not is_one_of_two else Reading(Entry(UNKNOWN, why))
        if not is_open or path in self.databases:
            self.in_use.discard(path)
            self.unproven.discard(path)
        else:
            self.in_use.add(path)
            if not before and not open_files.is_text(file, head) and not open_files.is_duckdb(head):
                self.unproven.add(path)
        if not self._is_allowed(size):
            self._note_growth(path, size)
            return _unread(info)
        is_settled = not unsettled_for_s(info)
        digest = content_digest(start) if len(start) == size else hash_file(file, size)
        if len(start) != size or before:
            self._check_still_as(file, info, may_grow=path not in self.databases and not open_files.is_duckdb(head))
        if before and len(start) == size:
            self._copies.remember(digest, start)
        return Reading(self.entry(digest, info), stamp if is_settled else None)

    def _peek(self, file: str, size: int) -> tuple[bytes, bool]:
        """Its start, or all of a tiny one, and whether it is open for writing."""
        fd = os.open(file, SAFE_READ)
        try:
            is_open = self.writers.ask(fd)
            start = os.read(fd, size if size <= TINY_BYTES else HEAD_BYTES)
            if is_open is False and os.fstat(fd).st_size != size and not open_files.is_text(file, start[:HEAD_BYTES]):
                raise Skip(CHANGED)  # it was finished only just now
        finally:
            os.close(fd)
        if is_open is None:  # a search is too slow for each save of a source file
            is_open = not open_files.is_text(file, start[:HEAD_BYTES]) and self.writers.search_finds(file)
        return start, is_open

    def _why_to_wait(
        self, path: str, info: os.stat_result, head: bytes, before: Entry | None, waited_s: float
    ) -> str | None:
        """Why a file that is open for writing cannot be read yet, if so."""
        rested_s = abs(time.time() - info.st_mtime)
        effort = self._effort
        is_long_open = effort >= Effort.BARRIER or max(waited_s, rested_s) > LONGEST_WAIT_S
        if rested_s > REST_S or effort is Effort.ALL:
            is_ready = is_long_open or path in self.in_use
        else:
            is_ready = is_long_open and info.st_size <= BARRIER_BYTES
        if not is_ready:
            return UNCLOSED if path in self._unfinished else BEING_WRITTEN
        if self._unfinished.get(path) == stamp_of(info) or open_files.is_valid_only_when_closed(head):
            is_whole = False
        else:
            is_whole = path in self.in_use or open_files.may_replace(before, f"{self._root}/{path}", info.st_size, head)
        if not is_whole:
            self._unfinished[path] = stamp_of(info)
            return UNCLOSED
        if self._is_look or info.st_size > READ_AT_ONCE_BYTES:
            return None
        self.is_due = True
        return BEING_WRITTEN

    def _read_database(self, path: str, info: os.stat_result) -> Reading | None:
        if self._effort is Effort.ALL:
            self.snapshots.finished.pop(path, None)
        elif self._unfinished.get(path) == stamp_of(info) and self._effort is not Effort.BACKGROUND:
            return None  # a cell does not wait to hear the same again
        if path not in self.snapshots.finished:
            if self._effort is Effort.BACKGROUND and not self.snapshots.is_due(path):
                return None
            logs = sqlite_files.pending_logs(f"{self._root}/{path}")
            if not self._is_allowed(info.st_size + sum(log.st_size for log in logs)):
                self.in_use.add(path)
                return _unread(info)
        if not self._is_look:
            self.is_due = True
            return None
        self.in_use.add(path)
        return self._snapshot(path, info, may_be_earlier=True)

    def _snapshot(self, path: str, info: os.stat_result, *, may_be_earlier: bool = False) -> Reading:
        earlier = self.snapshots.finished.pop(path, None) if may_be_earlier else None
        taken = earlier or self.snapshots.take(path)
        if isinstance(taken, OSError):
            raise taken
        entry = self.entry(taken.digest, info)._replace(size=taken.size, mtime_ns=clamped(taken.mtime_ns))
        return Reading(entry, taken.stamp)

    def _note_growth(self, path: str, size: int) -> None:
        """A log that is opened anew for each line is in use too."""
        last_size, count = self._growth.get(path, (size, 0))
        self._growth[path] = size, count + (size > last_size)
        if self._growth[path][1] >= GROWTHS_OF_A_LOG:
            self.in_use.add(path)

    def _is_allowed(self, size: int) -> bool:
        if size > TINY_BYTES and self._effort is not Effort.ALL:
            if size > self._allowance:
                return False
            self._allowance -= size
        return True

    @staticmethod
    def _check_still_as(file: str, info: os.stat_result, *, may_grow: bool) -> None:
        """A log that has grown meanwhile counts as it was."""
        now = os.lstat(file)
        if stamp_of(now) != stamp_of(info) and not (may_grow and now.st_size > info.st_size):
            raise Skip(CHANGED)


def _unread(info: os.stat_result) -> Reading:
    """The placeholder of a file that is hashed later, with the stamp that it must still have then."""
    return Reading(Entry(UNKNOWN, UNREAD, info.st_size, False, clamped(info.st_mtime_ns)), stamp_of(info))

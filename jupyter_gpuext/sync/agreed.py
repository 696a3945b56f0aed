"""The last state on which the laptop and one box agreed."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Container, Mapping
from pathlib import Path

import psutil

from ..database import open_copy, open_database
from ..model.errors import Damaged
from ..protocol.entries import FILE, Entries, Entry, Snapshot, same

#: The system has written older files to the disk by itself.
WRITEBACK_S = 60

#: In the column `box_made`, where 0 stands for the laptop.
BY_THIS_BOX = 1
BY_EARLIER_BOX = 2

# Names are stored as bytes, because they need not be valid UTF-8.
MIGRATIONS = [
    """
    CREATE TABLE pair (name TEXT NOT NULL);
    CREATE TABLE entries (
        path BLOB PRIMARY KEY, kind TEXT, content BLOB, size INTEGER, executable INTEGER, box_made INTEGER,
        pulled_at REAL
    ) WITHOUT ROWID
    """,
    "ALTER TABLE entries ADD COLUMN mtime_ns INTEGER",
]


class Agreed:
    """The stored entries that both sides last had in common.

    Written after the files. A kill in between leaves both sides equal, which the next round takes as agreed.
    """

    def __init__(self, path: Path, pair: str) -> None:
        """`pair` names the two folders. With any other pair nothing is agreed, so nothing can look deleted."""
        self._path = path
        self._pair = ascii(pair)
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        #: The paths not yet written to the database, each with the time at which its content came home, if it did.
        self._unsaved: dict[str, float | None] = {}
        #: Files that came home last before the laptop restarted. A power cut may have kept them from its disk.
        self._unproven: set[str] = set()
        self.entries: Entries = {}
        #: The files whose agreed content was written on the box.
        self.box_made: set[str] = set()
        #: By path, the content that an earlier box of the session wrote.
        self._made_earlier: dict[str, str] = {}
        self.is_loaded = False

    def is_from_any_box(self, path: str) -> bool:
        """Whether the agreed content was written on this box or on an earlier one."""
        entry = self.entries.get(path)
        return path in self.box_made or (entry is not None and self._made_earlier.get(path) == entry.content)

    def load(self) -> None:
        with self._lock:
            database = self._database = self._database or self._open()
            try:
                made = database.execute("SELECT path, content FROM entries WHERE box_made")
                self._made_earlier = {os.fsdecode(name): os.fsdecode(content) for name, content in made}
                with database:
                    if database.execute("SELECT name FROM pair").fetchall() != [(self._pair,)]:
                        database.execute("DELETE FROM entries")
                        database.execute("DELETE FROM pair")
                        database.execute("INSERT INTO pair VALUES (?)", (self._pair,))
                booted = psutil.boot_time()
                (last,) = database.execute(
                    "SELECT max(pulled_at) FROM entries WHERE pulled_at < ?", [booted]
                ).fetchone()
                rows = database.execute("SELECT * FROM entries")
                for name, kind, content, size, executable, box_made, pulled_at, mtime_ns in rows:
                    path = sys.intern(os.fsdecode(name))
                    self.entries[path] = Entry(sys.intern(kind), os.fsdecode(content), size, bool(executable), mtime_ns)
                    if box_made == BY_THIS_BOX:
                        self.box_made.add(path)
                    if last and pulled_at and last - WRITEBACK_S < pulled_at <= last:
                        self._unproven.add(path)
            except sqlite3.Error as error:
                raise Damaged(f"Cannot read {self._path}: {error}. Move it aside, and try again.") from None
            self.is_loaded = True

    def _open(self) -> sqlite3.Connection:
        try:
            return open_database(self._path, MIGRATIONS, durable=False)
        except OSError:  # the box must still be released, and an older agreement loses nothing
            return open_copy(self._path, MIGRATIONS)

    def record(
        self, changes: Mapping[str, Entry | None], box_made: Container[str] = (), pulled: Container[str] = ()
    ) -> None:
        if not changes:
            return
        now = time.time()
        for path, entry in changes.items():
            is_the_boxs = path in box_made or (path in self.box_made and same(entry, self.entries.get(path)))
            if entry is None:
                self.entries.pop(path, None)
            else:
                self.entries[path] = entry
            (self.box_made.add if is_the_boxs else self.box_made.discard)(path)
            self._unsaved[path] = now if path in pulled else None
        # On a full disk the sync must go on, as it may be what frees it. The rows go with the next ones.
        with self._lock, contextlib.suppress(sqlite3.OperationalError):
            self._save()

    def doubt_recent_pulls(self, laptop: Snapshot) -> None:
        """What a power cut did to a file must not pass for an edit, and replace the box's good copy."""
        if not self._unproven:
            return
        seen = {path for path in self._unproven if path not in laptop.unreadable}
        self._unproven -= seen
        bases: dict[str, Entry | None] = {}
        for path in seen:
            found = laptop.entries.get(path)
            if same(found, self.entries.get(path)):
                bases[path] = self.entries.get(path)
            else:  # an empty or missing one comes home again, and any other is a conflict
                bases[path] = found if found and found.kind == FILE and not found.size else None
        self.record(bases)

    def pulls_are_durable(self) -> None:
        with self._lock, contextlib.suppress(sqlite3.OperationalError):
            if self._database and not self._unproven:
                with self._database as database:
                    database.execute("UPDATE entries SET pulled_at = NULL WHERE pulled_at")

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def _save(self) -> None:
        if not self._database:
            return
        rows = []
        gone = []
        for path, pulled_at in self._unsaved.items():
            if entry := self.entries.get(path):
                kind, content, size, executable, mtime_ns = entry
                maker = BY_THIS_BOX if path in self.box_made else BY_EARLIER_BOX * self.is_from_any_box(path)
                rows.append(
                    (os.fsencode(path), kind, os.fsencode(content), size, executable, maker, pulled_at, mtime_ns)
                )
            else:
                gone.append((os.fsencode(path),))
        with self._database as database:
            database.executemany("DELETE FROM entries WHERE path = ?", gone)
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._unsaved.clear()

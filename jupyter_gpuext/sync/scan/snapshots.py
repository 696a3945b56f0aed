"""The snapshots of one side's SQLite databases that are in use."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from ..disk import sqlite_files
from ..disk.placing import remove_scratch
from ..disk.stamps import TICK_NS, hash_file, stamp_of
from .copies import Copies

#: Unless somebody waits, a database is copied no more often than this, and for at most one part in `SHARE` of the time.
EVERY_S = 3.0
SHARE = 4


class DatabaseCopy(NamedTuple):
    """What is known of one snapshot of a database."""

    digest: str
    size: int
    mtime_ns: int
    #: The database's, before it was copied.
    stamp: int


def database_stamp(file: str, info: os.stat_result) -> int:
    logs = sqlite_files.pending_logs(file)
    return hash(tuple(map(stamp_of, (info, *logs)))) if logs else stamp_of(info)


class Snapshots:
    """Takes the snapshots, and limits how often each database is copied."""

    def __init__(self, root: str, copies: Copies) -> None:
        self._root = root
        self._copies = copies
        self._next_at: dict[str, float] = {}
        #: Those of large databases, which are taken beside the index, until it has used them.
        self.finished: dict[str, DatabaseCopy | OSError] = {}

    def is_due(self, path: str) -> bool:
        return time.monotonic() >= self._next_at.get(path, 0)

    def take(self, path: str) -> DatabaseCopy:
        """Take a snapshot. It replaces the last one among the copies, unless that is being sent."""
        file = f"{self._root}/{path}"
        started = time.monotonic()
        sqlite_files.wait_for_clock(file, TICK_NS / 1e9)
        info = os.lstat(file)
        infos = [info, *sqlite_files.pending_logs(file)]
        stamp = database_stamp(file, info)
        copy = self._copies.new_file(sum(one.st_size for one in infos))
        try:
            sqlite_files.write_snapshot(file, copy)
            size = os.path.getsize(copy)
            digest = hash_file(copy, size)
        except OSError:
            remove_scratch(copy, *(copy + suffix for suffix in sqlite_files.SIDE_SUFFIXES))
            raise
        finally:
            self._next_at[path] = time.monotonic() + max(EVERY_S, SHARE * (time.monotonic() - started))
        owner = f"/{path}"
        self._copies.release(owner)
        self._copies.add(digest, copy, owner)
        return DatabaseCopy(digest, size, max(one.st_mtime_ns for one in infos), stamp)

"""A program that copies out of and into a database that others have open. It needs only the standard library.

It fails with a reason as its output, or with none if the database was merely too busy.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from pathlib import Path

#: How long it waits for a lock, and how long it lets a writer wait for its own. Python's writers give up after 5 s.
LOCK_S = 2.0
TICK_S = 0.02
#: The exit status when the database cannot be read or written until its programs have let go of it.
IN_USE = 3
_LOG_HEADER_BYTES = 32
_LONGEST_COMMIT_S = 0.1


class Busy(Exception):
    """The database changed or was locked while it was being copied."""


def snapshot(file: str, copy: str) -> None:
    """Without a lock where that works, so that no writer notices."""
    for attempt in (_copy_unlocked, _copy_unlocked, _copy_locked, _copy_locked):
        with contextlib.suppress(Busy):
            return attempt(file, copy)
    raise Busy


def write(file: str, new: str, expected_state: str) -> None:
    deadline = time.monotonic() + LOCK_S
    is_checked = False

    def after_step(status: int, remaining: int, total: int) -> None:
        """The first step takes the write lock, so nothing is committed between this check and our own commit."""
        nonlocal is_checked
        if status and remaining == total:
            if time.monotonic() > deadline:
                sys.exit(IN_USE)
        elif not is_checked:
            if state_of(file, "-wal") != json.loads(expected_state):
                raise Busy
            is_checked = True

    with _connected(new, "immutable=1") as source, _connected(file) as target:
        if source.execute("PRAGMA page_count").fetchone()[0] < 2:  # its first step would be its last
            sys.exit(IN_USE)
        try:
            source.backup(target, pages=1, progress=after_step, sleep=0.002)
        except sqlite3.Error as error:  # such as for another page size, or a damaged one
            if "disk" in str(error) and "malformed" not in str(error):
                raise
            sys.exit(IN_USE)
        with contextlib.suppress(sqlite3.Error):
            target.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _copy_unlocked(file: str, copy: str) -> None:
    """The files as a crash would leave them, from which SQLite then recovers."""
    header = _log_header(file)
    before = state_of(file, "-wal", "-journal")
    if not header and any(abs(time.time() - mtime_ns / 1e9) < TICK_S for _, _, mtime_ns in before):
        time.sleep(TICK_S)  # or a write could leave the times as they are
    # With its journal off or in memory, a writer changes the main file ahead of its commit.
    if not header and not os.path.exists(f"{file}-journal") and _is_locked(file):
        time.sleep(_LONGEST_COMMIT_S)
        if state_of(file, "-wal", "-journal") == before and _is_locked(file):
            sys.exit(IN_USE)
        raise Busy
    with open(file, "rb") as main:
        _copy_all(main, copy, ("-wal", "-journal"))
    # Whatever went into the main file meanwhile is also in the log, unless that was started over.
    if _log_header(file) != header or (not header and state_of(file, "-wal", "-journal") != before):
        raise Busy
    _recover(copy)


def _copy_locked(file: str, copy: str) -> None:
    # Closing the file would give up the lock, so it is opened first.
    with open(file, "rb") as main, _connected(file) as database:
        deadline = time.monotonic() + LOCK_S
        while not _begin_reading(database):
            if time.monotonic() > deadline:
                raise Busy
            time.sleep(0.0005)
        header = _log_header(file)
        holds_up_writers = not os.path.exists(f"{file}-shm")
        _copy_all(main, copy, ("-wal",), time.monotonic() + LOCK_S if holds_up_writers else None)
        if _log_header(file) != header:  # which can happen only once while we read
            raise Busy
    _recover(copy)


def _copy_all(main: io.BufferedReader, copy: str, suffixes: tuple[str, ...], deadline: float | None = None) -> None:
    _remove_side_files(copy)
    _copy(main, copy, deadline)
    for suffix in suffixes:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError), open(main.name + suffix, "rb") as side:
            if side.peek(1):
                _copy(side, copy + suffix, deadline)


def _copy(source: io.BufferedReader, target: str, deadline: float | None) -> None:
    """As far as the file went at the start, since a writer may be faster than we are."""
    left = os.fstat(source.fileno()).st_size
    with open(target, "wb") as file:
        while left and (data := source.read(min(left, 1 << 20))):
            left -= file.write(data)
            if deadline and time.monotonic() > deadline:
                raise Busy


def _recover(copy: str) -> None:
    """The first read rolls a journal back, and closing moves a log into the main file."""
    with _connected(copy) as database:
        try:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("PRAGMA schema_version")
            database.execute("PRAGMA wal_checkpoint")  # unlike closing, this tells of a full disk
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:  # it is damaged, and travels as it is
            pass
    _remove_side_files(copy)


def _begin_reading(database: sqlite3.Connection) -> bool:
    try:
        if not database.in_transaction:
            database.execute("BEGIN")
        database.execute("PRAGMA schema_version").fetchall()
    except sqlite3.DatabaseError as error:
        return "locked" not in str(error)
    return True


def _is_locked(file: str) -> bool:
    with open(file, "rb") as main:
        if main.read(19)[18:] == b"\2":  # with a log, a reader would leave side files behind
            return False
    with _connected(file, "mode=ro") as database:
        return not _begin_reading(database)


@contextlib.contextmanager
def _connected(file: str, how: str = "mode=rw") -> Iterator[sqlite3.Connection]:
    uri = f"{Path(file).as_uri()}?{how}"
    with contextlib.closing(sqlite3.connect(uri, timeout=0, isolation_level=None, uri=True)) as database:
        yield database


def _log_header(file: str) -> bytes:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), open(f"{file}-wal", "rb") as log:
        header = log.read(_LOG_HEADER_BYTES)
        return header if header.startswith(b"\x37\x7f\x06") else b""
    return b""


def state_of(file: str, *suffixes: str) -> list[list[int]]:
    infos = [os.lstat(file)]
    for suffix in suffixes:
        with contextlib.suppress(FileNotFoundError):
            info = os.lstat(file + suffix)
            if info.st_size:
                infos.append(info)
    return [[info.st_ino, info.st_size, info.st_mtime_ns] for info in infos]


def _remove_side_files(copy: str) -> None:
    for suffix in ("-wal", "-shm", "-journal"):
        Path(copy + suffix).unlink(missing_ok=True)


def main(verb: str, *words: str) -> None:
    try:
        write(*words) if verb == "write" else snapshot(*words)
    except (Busy, FileNotFoundError):
        sys.exit(1)
    except (OSError, sqlite3.Error) as error:
        print(error.strerror if isinstance(error, OSError) else f"SQLite says: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

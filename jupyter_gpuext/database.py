"""Private, versioned SQLite files."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .model.errors import Damaged, newer_format
from .system import private_opener, runtime_dir


def open_database(path: Path, migrations: Sequence[str], *, durable: bool) -> sqlite3.Connection:
    """`migrations[n]` takes format version n to n + 1. A `durable` commit also survives a power cut.

    Raises OSError where the disk is at fault, and not the file.
    """
    os.close(private_opener(str(path), os.O_CREAT | os.O_RDWR))
    database = sqlite3.connect(path, check_same_thread=False)  # its owner uses it from one thread at a time
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > len(migrations):
            raise newer_format(str(path), version, len(migrations))
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        database.execute(f"PRAGMA fullfsync = {int(durable)}")  # for macOS
        database.execute("PRAGMA wal_autocheckpoint = 250")  # pages, which keeps the log near 1 MB
        for number, script in enumerate(migrations[version:], version + 1):
            database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
    except BaseException as error:
        database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise OSError(f"Cannot write {path}: {error}. Make room on its disk, and try again.") from None
        if isinstance(error, sqlite3.DatabaseError):
            raise Damaged(f"Cannot open {path}: {error}. Move it aside, and try again.") from None
        raise
    return database


def open_copy(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """In memory, for a file on a full or read-only disk: SQLite writes even to open one."""
    with tempfile.TemporaryDirectory(dir=runtime_dir()) as folder:
        for part in path.parent.glob(f"{path.name}*"):
            shutil.copy(part, folder)
        with contextlib.closing(open_database(Path(folder) / path.name, migrations, durable=False)) as database:
            return in_memory(database)


def in_memory(source: sqlite3.Connection) -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", check_same_thread=False)
    source.backup(database)
    return database

"""The ledger's SQLite file. While its disk is full or read-only, it goes on in memory, so that boxes still end."""

from __future__ import annotations

import contextlib
import copy
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...database import in_memory, open_copy, open_database
from ...model.errors import Damaged


class LedgerFile:
    """An SQLite connection that moves to memory when its disk fails, and back when it can."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self._path = path
        self._migrations = migrations
        self._statements: list[tuple[str, Sequence[Any]]] = []
        #: Why it is in memory only, while it is.
        self.trouble: str | None = None
        try:
            self._database = self._open(path)
        except OSError as error:
            self._database = open_copy(path, migrations)
            self.trouble = _cause(error)

    def close(self) -> None:
        self._database.close()

    def read(self, query: str, values: Sequence[Any] = ()) -> sqlite3.Cursor:
        return self._database.execute(query, values)

    def write(self, statement: str, values: Sequence[Any] = ()) -> None:
        """Within `transaction`."""
        self._statements.append((statement, values))
        try:
            self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            self._move_to_memory(error)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            yield
            try:
                self._database.commit()
            except sqlite3.OperationalError as error:
                self._move_to_memory(error)
                self._database.commit()
        finally:
            self._database.rollback()
            self._statements.clear()

    def write_back(self) -> None:
        """If it is in memory, and the disk takes it again."""
        if not self.trouble:
            return
        with contextlib.suppress(OSError, Damaged, sqlite3.OperationalError), contextlib.ExitStack() as undo:
            on_disk = self._open(self._path)
            undo.callback(on_disk.close)
            self._database.backup(on_disk)
            undo.pop_all()
            self._database = on_disk
            self.trouble = None

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[LedgerFile]:
        """For another thread. Writes go on meanwhile, and are not seen."""
        view = copy.copy(self)
        view._database = in_memory(self._database) if self.trouble else sqlite3.connect(self._path)
        with contextlib.closing(view):
            view.read("BEGIN")
            yield view

    def _open(self, path: Path) -> sqlite3.Connection:
        return open_database(path, self._migrations, durable=True)

    def _move_to_memory(self, error: Exception) -> None:
        if self.trouble:
            raise error
        self._database.rollback()
        with contextlib.closing(self._database):
            self._database = in_memory(self._database)
            self.trouble = _cause(error)
        for statement, values in self._statements:
            self._database.execute(statement, values)


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).partition(". ")[0].rpartition(": ")[2]

"""What each of a session's cells has shown and how it ended, kept under the editor's id of the cell."""

from __future__ import annotations

import contextlib
import json
import re
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ...database import open_database
from ...model.api import EXEC, CellRun, CellState, SessionOutput
from ...model.cell_outputs import KINDS, CellOutputs
from ...model.errors import Damaged, GpuextError
from ...protocol import records
from ...protocol.frames import Buffer
from ...protocol.from_client import Request, WaitingCell
from ...protocol.jupyter import CELL_ID_KEY, CONTENT, COUNT_KEY, SOURCE_KEY, Json, is_exec, source_crc
from ...protocol.messages import decode, encode

#: One output over this is not kept. A cell's outputs are cut to it too, in their middle.
MAX_CELL_BYTES = 32 << 20
MAX_BYTES = 256 << 20
#: How many cells are kept, and how many of those that no editor has given an id.
KEPT_CELLS = 1000
KEPT_WITHOUT_ID = 20
#: A cell's outputs are merged once they have grown by this, and have doubled.
MERGE_BYTES = 2 << 20
_ROW_BYTES = 200
_MIGRATIONS = [
    """
    CREATE TABLE cells (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, cell_id TEXT, count INTEGER, code TEXT, state TEXT,
        follows INTEGER, box TEXT, request BLOB, failure TEXT, source INTEGER, queued REAL, seen INTEGER DEFAULT 0,
        size INTEGER DEFAULT 0, merged INTEGER DEFAULT 0, version INTEGER
    );
    CREATE TABLE outputs (number INTEGER PRIMARY KEY, cell INTEGER, type TEXT, display TEXT, content BLOB);
    CREATE INDEX outputs_by_cell ON outputs (cell);
    CREATE INDEX outputs_by_display ON outputs (display) WHERE display IS NOT NULL;
    CREATE TRIGGER forget AFTER DELETE ON cells BEGIN DELETE FROM outputs WHERE cell = old.number; END;
    CREATE TABLE journals (id TEXT PRIMARY KEY, seq INTEGER)
    """
]
#: The state of a cell that waits in the laptop's kernel, and so ends with that.
_HELD = "held"
#: The bits of `seen`: what an editor has done with a run.
_SHOWN = 1
_SETTLED = 2
_UNFINISHED = "state IN ('waiting', 'running')"
_OF_RUN = re.compile(r"run-([0-9]{1,6})-[0-9a-f]+")
_NOT_STORED = (sqlite3.Error, OSError, GpuextError, ValueError, LookupError, TypeError, AttributeError, OverflowError)


class CellLog:
    """A session's `cells.sqlite`. Whatever it cannot take, as on a full disk, is left out, and the cells go on."""

    def __init__(self, path: Path, mask: Callable[[str], str]) -> None:
        self._path = path
        self._mask = mask
        self._database: sqlite3.Connection | None = None
        #: Grows with each change.
        self._version = 0
        self._cursors: dict[str, int] = {}
        #: Gives the code of a detached run's cell. It raises for one that the run lacks.
        self.code_of_run: Callable[[int], str] = lambda index: ""
        #: Is given each record too, and whether that is whole.
        self.on_record: Callable[[records.Record, bool], None] = lambda record, is_whole: None

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    # The queue.

    def add(self, cell: Request) -> None:
        """One that follows no other cell shows that the user has moved on, so what is superseded goes."""
        with self._writing() as database:
            is_new = not self._read("SELECT 1 FROM cells WHERE id = ? AND state != ?", cell.id, _HELD)
            if is_exec(cell.id):  # which says nothing of the notebook's user
                self._prune_execs(database)
            elif is_new and cell.after is None:
                self._prune(database)
            if is_new:
                self._insert(
                    database, cell.id, cell.metadata.get(CELL_ID_KEY), cell.code, "waiting", cell.after is not None
                )
                if isinstance(whole := cell.metadata.get(SOURCE_KEY), int):
                    self._change(database, "source = ?", "id = ?", whole, cell.id)
            self._change(
                database,
                "count = ?, state = 'waiting'",
                "id = ? AND box IS NULL",
                cell.metadata.get(COUNT_KEY),
                cell.id,
            )

    def hold(self, cells: list[WaitingCell]) -> None:
        """These, and no others, wait in the laptop's kernel."""
        with self._writing() as database:
            database.execute("DELETE FROM cells WHERE state = ?", [_HELD])
            for cell in cells:
                self._insert(database, cell.id, cell.cell_id, cell.code, _HELD, True)

    def kernel_is_gone(self) -> None:
        with self._writing() as database:
            self._change(database, "state = 'not_run'", "state = ?", _HELD)

    def keep_requests(self, cells: list[Request]) -> None:
        """So that the next hub can go on with them."""
        with self._writing() as database:
            database.executemany("UPDATE cells SET request = ? WHERE id = ?", [(encode(one), one.id) for one in cells])

    def note_sent(self, cells: list[str], box: str, *, is_running: bool) -> None:
        with self._writing() as database:
            for cell in cells:
                state = "running" if is_running else "waiting"
                # A hub that started between two boxes has given it up.
                where = f"id = ? AND ({_UNFINISHED} OR (box IS NOT ? AND state != 'ok'))"
                self._change(database, "box = ?, state = ?, failure = NULL", where, box, state, cell, box)

    def note_over(self, cell: str) -> None:
        with self._writing() as database:
            database.execute("UPDATE cells SET request = NULL WHERE id = ? AND request IS NOT NULL", [cell])

    def forget(self, cell: str) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM cells WHERE id = ?", [cell])

    def forget_unsent_execs(self) -> None:
        """Their callers have gone with the last hub."""
        with self._writing() as database:
            database.execute(f"DELETE FROM cells WHERE id GLOB '{EXEC}*' AND {_UNFINISHED} AND box IS NULL")

    def note_not_run(self, cell: str) -> None:
        with self._writing() as database:
            self._change(database, "state = 'not_run'", f"id = ? AND {_UNFINISHED}", cell)

    def note_failure(self, cell: str, reply: Json) -> None:
        """The hub's word, which stands until the box's own comes."""
        with self._writing() as database:
            self._change(database, "state = 'error', failure = ?", f"id = ? AND {_UNFINISHED}", json.dumps(reply), cell)

    def give_up(self, reply: Json, *, but: Collection[str]) -> None:
        """No box will end the cells that are not finished."""
        for cell, state in self._read(f"SELECT id, state FROM cells WHERE {_UNFINISHED}"):
            if cell not in but:
                self.note_over(cell)
                self.note_not_run(cell) if state == "waiting" else self.note_failure(cell, reply)

    def box_of(self, cell: str) -> str | None:
        return next((box for (box,) in self._read("SELECT box FROM cells WHERE id = ?", cell)), None)

    def kept_requests(self) -> list[Request]:
        with contextlib.suppress(GpuextError):
            rows = self._read("SELECT request FROM cells WHERE request IS NOT NULL ORDER BY number")
            return [decode(request, Request) for (request,) in rows]
        return []

    # The output.

    def cursor(self, journal: str) -> int:
        """The last record of that journal that has been taken."""
        if journal not in self._cursors:
            self._cursors = {journal: 0, **dict(self._read("SELECT id, seq FROM journals WHERE id = ?", journal))}
        return self._cursors[journal]

    def take(self, journal: str, seq: int, data: Buffer, *, is_whole: bool = True) -> records.Record | None:
        """A record of the box's, which may be anything. Of one that is too large, `data` is only the start."""
        self._cursors[journal] = seq
        record = None
        with contextlib.suppress(*_NOT_STORED):
            record = records.read(data) if is_whole else records.head_of(data)
            self.on_record(record, is_whole)
        with self._writing() as database:
            database.execute("INSERT OR REPLACE INTO journals VALUES (?, ?)", [journal, seq])
            if isinstance(record, records.Output | records.Done) and (of_run := _OF_RUN.fullmatch(record.id)):
                self._add_cell_of_run(database, record.id, int(of_run[1]))
            match record:
                case records.Output(id=cell, type=kind) as output if kind in KINDS:
                    content = bytes(output.parts()[CONTENT]) if is_whole else _note("An output is too large to keep.")
                    self._add_output(database, cell, kind if is_whole else "stream", content)
                case records.Done(id=cell, reply=dict(reply)) as done:
                    state = "ok" if done.succeeded else "not_run" if reply["status"] == "aborted" else "error"
                    failure = json.dumps(reply) if done.failed else None
                    self._change(database, "state = ?, failure = ?", "id = ?", state, failure, cell)
        return record

    def note_seen(self, shown: list[str], settled: list[str]) -> None:
        """A part of a cell has the id of the editor's request, a dash and more."""
        query = "UPDATE cells SET seen = seen | ?1 WHERE id = ?2 OR (id > ?2 || '-' AND id < ?2 || '.')"
        with self._writing() as database:
            database.executemany(query, [(_SHOWN, one) for one in shown] + [(_SETTLED, one) for one in settled])

    def in_cells(self) -> list[str]:
        """The runs that an editor has put into their own cells."""
        return [cell for (cell,) in self._read("SELECT id FROM cells WHERE seen & ?", _SHOWN)]

    def read(
        self,
        *,
        has_kernel: bool,
        since: int = 0,
        only_last: bool = False,
        only_unsettled: bool = False,
        running: str | None = None,
    ) -> SessionOutput:
        """`only_last` leaves out what came before the `running` or else the last cell, or before its Run All.

        `only_unsettled` leaves out settled output.
        """
        is_earlier = "number <= coalesce((SELECT number FROM cells WHERE id = ?), number)"
        start = f"SELECT number FROM cells WHERE NOT follows AND {is_earlier} ORDER BY 1 DESC LIMIT 1"
        starts = self._read(start, running) if only_last else []
        columns = "number, id, cell_id, count, code, state, failure, follows, source, queued, seen"
        # The state of a held cell changes with the kernel, and so with no new version.
        query = f"SELECT {columns} FROM cells WHERE (version > ? OR state = '{_HELD}') AND number >= ? ORDER BY 1"
        runs = []
        for number, request, cell_id, count, code, stored, failure, follows, source, queued, seen in self._read(
            query, since, starts[0][0] if starts else 0
        ):
            state: CellState = stored if stored != _HELD else "waiting" if has_kernel else "not_run"
            is_settled = bool(seen & _SETTLED)
            outputs = [] if is_settled and only_unsettled else self._merged(number, failure).finished()
            about = bool(follows), source, queued, is_settled
            runs.append(CellRun(request, cell_id, count, json.loads(code), state, outputs, *about))
        return SessionOutput(
            runs, [cell for (cell,) in self._read("SELECT id FROM cells ORDER BY number")], self._version
        )

    def code_of(self, cell: str) -> str:
        """Also of a detached run's cell that has shown nothing yet."""
        with contextlib.suppress(*_NOT_STORED):
            if of_run := _OF_RUN.fullmatch(cell):
                return self._mask(self.code_of_run(int(of_run[1])))
        return next((json.loads(code) for (code,) in self._read("SELECT code FROM cells WHERE id = ?", cell)), "")

    def outputs_of_run(self, index: int) -> list[Json] | None:
        rows = self._read("SELECT number FROM cells WHERE cell_id = ? AND state = 'ok'", f"run-{index}")
        return self._merged(rows[0][0]).finished() if rows else None

    def forget_ended(self) -> None:
        with self._writing() as database:
            database.execute(f"DELETE FROM cells WHERE NOT {_UNFINISHED}")

    def forget_run(self) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM cells WHERE cell_id GLOB 'run-*'")

    def never_ran(self, *, has_kernel: bool) -> list[str]:
        """The code of each cell of the last Run All that did not run."""
        query = "SELECT code FROM cells WHERE state IN ('not_run', ?) ORDER BY number"
        return [json.loads(code) for (code,) in self._read(query, None if has_kernel else _HELD)]

    def _add_cell_of_run(self, database: sqlite3.Connection, cell: str, index: int) -> None:
        """The box feeds itself the cells of a detached run, so the hub first hears of one by its output."""
        if self._read("SELECT 1 FROM cells WHERE id = ?", cell):
            return
        code = self.code_of_run(index)
        cell_id = f"run-{index}"
        database.execute("DELETE FROM cells WHERE cell_id = ?", [cell_id])
        self._insert(database, cell, cell_id, code, "running", index > 0)
        self._change(database, "count = ?", "id = ?", index + 1, cell)

    def _add_output(self, database: sqlite3.Connection, cell: str, kind: str, content: bytes) -> None:
        display = (_parsed(content).get("transient") or {}).get("display_id") if "display" in kind else None
        if kind == "update_display_data":  # it may be of any cell
            self._change(database, "size = size", "number IN (SELECT cell FROM outputs WHERE display = ?)", display)
            database.execute("UPDATE outputs SET content = ? WHERE display = ?", [content, display])
            return
        for number, size, merged in self._read("SELECT number, size, merged FROM cells WHERE id = ?", cell):
            database.execute("INSERT INTO outputs VALUES (NULL, ?, ?, ?, ?)", [number, kind, display, content])
            size += len(content) + _ROW_BYTES
            if size - merged > max(MERGE_BYTES, merged):
                size = merged = self._merge(database, number)
            self._change(database, "size = ?, merged = ?", "number = ?", size, merged, number)

    def _merged(self, number: int, failure: str | None = None) -> CellOutputs:
        outputs = CellOutputs()
        rows = self._read("SELECT type, content FROM outputs WHERE cell = ? ORDER BY number", number)
        for kind, content in rows + [("error", failure)] * bool(failure):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                outputs.add(kind, _parsed(content))
        return outputs

    def _merge(self, database: sqlite3.Connection, number: int) -> int:
        """Returns the size that is left."""
        rows = [
            (kind, (content.get("transient") or {}).get("display_id"), json.dumps(content).encode())
            for kind, content in self._merged(number).messages()
        ]
        size = sum(len(content) + _ROW_BYTES for *_, content in rows)
        middle = None
        while size > MAX_CELL_BYTES:
            middle = len(rows) // 2
            size -= len(rows.pop(middle)[-1]) + _ROW_BYTES
        if middle is not None:
            rows.insert(middle, ("stream", None, _note("Some output is left out here.")))
        database.execute("DELETE FROM outputs WHERE cell = ?", [number])
        database.executemany("INSERT INTO outputs VALUES (NULL, ?, ?, ?, ?)", [(number, *row) for row in rows])
        return size

    def _prune(self, database: sqlite3.Connection) -> None:
        counts: dict[str | None, int | None] = {}
        kept = without_id = kept_bytes = 0
        rows = self._read("SELECT number, cell_id, count, state, size FROM cells ORDER BY number DESC")
        for number, cell_id, count, state, size in rows:
            if state in ("waiting", "running"):
                continue
            without_id += cell_id is None
            is_outdated = state in ("not_run", _HELD) or (
                without_id > KEPT_WITHOUT_ID if cell_id is None else counts.setdefault(cell_id, count) != count
            )
            if is_outdated or kept >= KEPT_CELLS or kept_bytes > MAX_BYTES:
                database.execute("DELETE FROM cells WHERE number = ?", [number])
            else:
                kept += 1
                kept_bytes += size

    def _prune_execs(self, database: sqlite3.Connection) -> None:
        kept_bytes = 0
        rows = self._read(
            f"SELECT number, size FROM cells WHERE id GLOB '{EXEC}*' AND NOT {_UNFINISHED} ORDER BY 1 DESC"
        )
        for kept, (number, size) in enumerate(rows):
            if kept >= KEPT_WITHOUT_ID or kept_bytes > MAX_CELL_BYTES:
                database.execute("DELETE FROM cells WHERE number = ?", [number])
            kept_bytes += size

    def _insert(
        self, database: sqlite3.Connection, cell: str, cell_id: object, code: str, state: str, follows: bool
    ) -> None:
        database.execute("DELETE FROM cells WHERE id = ? AND state = ?", [cell, _HELD])
        database.execute(
            "INSERT OR IGNORE INTO cells (id, cell_id, code, state, follows, version, source, queued)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [
                cell,
                cell_id if isinstance(cell_id, str) else None,
                json.dumps(self._mask(code)),
                state,
                follows,
                self._version,
                source_crc(code),
                time.time(),
            ],
        )

    def _change(self, database: sqlite3.Connection, change: str, where: str, *values: object) -> None:
        database.execute(f"UPDATE cells SET version = {self._version}, {change} WHERE {where}", values)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with contextlib.suppress(*_NOT_STORED), self._opened() as database:
            self._version += 1
            yield database

    def _read(self, query: str, *values: object) -> list[Any]:
        with contextlib.suppress(*_NOT_STORED):
            if self._database or self._path.exists():
                return self._opened().execute(query, values).fetchall()
        return []

    def _opened(self) -> sqlite3.Connection:
        if not self._database:
            try:
                self._database = open_database(self._path, _MIGRATIONS, durable=False)
            except (OSError, GpuextError) as error:
                if isinstance(error, Damaged):
                    self._path.unlink(missing_ok=True)
                self._database = sqlite3.connect(":memory:")
                self._database.executescript(";".join(_MIGRATIONS))
            # From the clock, as a client may have seen a higher one than any that is left.
            (highest,) = self._database.execute("SELECT max(version) FROM cells").fetchone()
            self._version = max(highest or 0, time.time_ns() // 1000)
        return self._database


def _parsed(content: bytes | str) -> Json:
    parsed: Json = json.loads(content if isinstance(content, str) else content.decode(errors="replace"))
    return parsed


def _note(text: str) -> bytes:
    return json.dumps({"name": "stderr", "text": f"\n[{text}]\n"}).encode()

"""What the hub must still know after a crash. Every write is on disk before it returns."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import msgspec

from ..database import open_database
from ..model.api import CheckpointInfo
from ..model.states import AT_REST, AWAKE, BoxState, State
from ..providers.clock import Clock
from . import books
from .ledger_copy import LedgerCopies
from .records import BoxRecord, SessionRecord

MIGRATIONS = [
    f"""
    CREATE TABLE sessions (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE boxes (id TEXT PRIMARY KEY, session TEXT NOT NULL, state TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX existing_boxes ON boxes (session) WHERE state != 'destroyed';
    {books.TABLES};
    CREATE TABLE checkpoints (
        session TEXT NOT NULL, id TEXT NOT NULL, pinned INTEGER NOT NULL, record TEXT NOT NULL,
        PRIMARY KEY (session, id)
    )
    """,
    "ALTER TABLE spans ADD COLUMN is_worker INTEGER NOT NULL DEFAULT 0",
]


@dataclass
class _Copy:
    session: SessionRecord
    boxes: list[BoxRecord]
    #: By box: what it is billed for, and since when.
    billed: dict[str, tuple[books.Kind, float]]
    head: CheckpointInfo | None


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path, self._database = path, open_database(path, MIGRATIONS, durable=True)
        self.books, self.clock = books.Books(self._database), Clock()
        self._copies = LedgerCopies(path.with_name("ledger-copies"))
        self._copied: dict[str, object] = {}
        self._take_up_copies()
        self._notebooks: dict[str, str | None] | None = None

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def books_as_they_stand(self) -> Iterator[books.Books]:
        """For long sums in another thread. Writes go on meanwhile, and are not seen."""
        with contextlib.closing(sqlite3.connect(self._path)) as database:
            database.execute("BEGIN")
            yield books.Books(database)

    def sessions(self) -> list[SessionRecord]:
        rows = self._database.execute("SELECT record FROM sessions")
        return [msgspec.json.decode(record, type=SessionRecord) for (record,) in rows]

    def open_notebooks(self) -> list[str]:
        """Kept in memory, since the sync asks in each round and ended sessions pile up."""
        if self._notebooks is None:
            self._notebooks = {session.id: session.open_notebook for session in self.sessions()}
        return list(filter(None, self._notebooks.values()))

    def save_session(self, session: SessionRecord) -> None:
        with self._database as database:
            database.execute("REPLACE INTO sessions VALUES (?, ?)", (session.id, _text(session)))
            if session.state is State.ENDED:
                self.books.end_sleep(session.id, self.clock.now())
        if self._notebooks is not None:
            self._notebooks[session.id] = session.open_notebook
        # Most saves are for a new checkpoint, which a box that is taken up again has too.
        essence = (session.state in AWAKE or session.state, session.relay, session.name, session.key, session.setup)
        if self._copied.get(session.id) != essence or session.state in AT_REST:
            self._copied[session.id] = essence
            self._copy(session.id)

    def boxes(self, session: str) -> list[BoxRecord]:
        """Those that may still exist."""
        return self._boxes("state != 'destroyed' AND session = ? ORDER BY rowid", session)

    def all_boxes(self) -> list[BoxRecord]:
        """Those of any session that may still exist."""
        return self._boxes("state != 'destroyed'")

    def sessions_with_boxes(self) -> set[str]:
        return {
            session for (session,) in self._database.execute("SELECT session FROM boxes WHERE state != 'destroyed'")
        }

    def box(self, box_id: str) -> BoxRecord | None:
        return next(iter(self._boxes("id = ?", box_id)), None)

    def save_box(self, box: BoxRecord, state: BoxState) -> None:
        """The clock runs from the intent to have the box until its release is confirmed, or it is found ended.

        Time in a cluster's queue does not count.
        """
        was, box.state, now = box.state, state, self.clock.now()
        with self._database:
            if state is BoxState.STARTING and was is not state:
                self._end_run(box, is_stopped=True)
                self.books.end(box.id, now)
                box.ends_at = now  # until it is asked to start
            begins = (BoxState.RUNNING,) if box.can.is_queued else (BoxState.CREATING, BoxState.STARTING)
            if state in begins and not self.books.open_span(box.id):
                self._begin_run(box, now)
            elif state is BoxState.RUNNING and was is BoxState.CREATING and not box.can.bills_boot:
                self.books.begin_later(box.id, now)
            elif state is BoxState.STOPPED:
                self._end_run(box, is_stopped=True)
            elif state is BoxState.DESTROYED:
                self._end_run(box, is_stopped=False)
                box.released_at = now
            self._put(box)
        if state is not was or state is not BoxState.RUNNING:
            self._copy(box.session)

    def note_stopped(self, box: BoxRecord) -> None:
        """For one that is found stopped, whatever is to be done with it."""
        with self._database:
            self._end_run(box, is_stopped=True)
            self._put(box)

    def note_running(self, box: BoxRecord, state: BoxState, since: float | None = None) -> None:
        """For one that is found running, though the books have it otherwise."""
        box.state, box.ends_at, at = state, None, since or self.clock.now()
        with self._database:
            self.books.end(box.id, at)
            self._begin_run(box, at)
            self._put(box)
        self._copy(box.session)

    def note_sleep(self, box: BoxRecord) -> None:
        """For one that was released for being idle."""
        with self._database:
            self._begin_sleep(box)

    def move_stop(self, box: BoxRecord, at: float) -> None:
        with self._database:
            self.books.move_stop(box.id, at)

    def reprice(self, box: BoxRecord, price: Decimal) -> None:
        """For a box that is billed at another price than its offer's."""
        box.offer = replace(box.offer, price_per_hour=price)
        with self._database:
            self.books.reprice(box.id, price)

    def forget_time_of(self, box: BoxRecord) -> None:
        """For one that was never made."""
        with self._database:
            self.books.forget(box.id)

    def usage(self, session: SessionRecord) -> tuple[float, Decimal]:
        """For how many seconds it has held running boxes, and what they and their disks cost."""
        return self.books.usage(session.id, session.first_span, self.clock.now())

    def checkpoints(self, session: str) -> list[tuple[CheckpointInfo, bool]]:
        """Newest first, each with whether it is pinned."""
        rows = self._database.execute(
            "SELECT record, pinned FROM checkpoints WHERE session = ? ORDER BY rowid DESC", (session,)
        )
        return [(msgspec.json.decode(record, type=CheckpointInfo), bool(pinned)) for record, pinned in rows]

    def save_checkpoint(self, session: str, checkpoint: CheckpointInfo, *, pinned: bool) -> None:
        with self._database as database:
            database.execute(
                "INSERT INTO checkpoints VALUES (?, ?, ?, ?) ON CONFLICT (session, id) "
                "DO UPDATE SET pinned = max(pinned, excluded.pinned), record = excluded.record",
                (session, checkpoint.id, pinned, _text(checkpoint)),
            )

    def forget_checkpoints(self, session: str, ids: list[str]) -> None:
        with self._database as database:
            database.executemany("DELETE FROM checkpoints WHERE session = ? AND id = ?", [(session, i) for i in ids])

    def _boxes(self, condition: str, *values: str) -> list[BoxRecord]:
        rows = self._database.execute(f"SELECT record FROM boxes WHERE {condition}", values)
        return [msgspec.json.decode(record, type=BoxRecord) for (record,) in rows]

    def _put(self, box: BoxRecord) -> None:
        self._database.execute(
            "REPLACE INTO boxes VALUES (?, ?, ?, ?)", (box.id, box.session, box.state.value, _text(box))
        )

    def _begin_run(self, box: BoxRecord, at: float) -> None:
        self.books.end_sleep(box.session, at)
        self._begin_span(box, "compute", at)

    def _begin_span(self, box: BoxRecord, kind: books.Kind, at: float) -> None:
        step_s = box.can.billing_step_s if kind == "compute" else 1
        self.books.begin(box.id, box.session, kind, box.offer, at, step_s, box.on_demand_price, is_worker=box.rank > 0)

    def _begin_sleep(self, box: BoxRecord) -> None:
        """A session sleeps as a whole, so a head's span stands for its group."""
        if not box.rank:
            nodes = int(box.setup.settings.get("nodes", 1))
            self.books.begin_sleep(box.id, replace(box.offer, price_per_hour=nodes * box.price_per_hour))

    def _end_run(self, box: BoxRecord, *, is_stopped: bool) -> None:
        span, now = self.books.open_span(box.id), self.clock.now()
        at, was_idle = min(now, box.ends_at or now), box.ends_by == "idle" and (box.ends_at or now) < now
        box.ends_at, box.ends_by = None, "guess"
        if not span or (is_stopped and span.kind == "disk"):
            return
        at = self.books.end(box.id, at)
        if was_idle:
            self._begin_sleep(box)
        if is_stopped and box.is_rented:
            self.books.begin(box.id, box.session, "disk", box.offer, at)

    def _copy(self, session_id: str) -> None:
        row = self._database.execute("SELECT record FROM sessions WHERE id = ?", (session_id,)).fetchone()
        if not row:
            return
        session, boxes = msgspec.json.decode(row[0], type=SessionRecord), self.boxes(session_id)
        if session.state is State.ENDED and not boxes:
            self._copies.forget(session_id)
            return
        billed = {span.box: (span.kind, span.began) for span in self.books.open_spans() if span.session == session_id}
        head = next((info for info, _ in self.checkpoints(session_id) if info.id == session.head), None)
        self._copies.keep(session_id, _Copy(session, boxes, billed, head))

    def _take_up_copies(self) -> None:
        for content in self._copies.besides({row[0] for row in self._database.execute("SELECT id FROM sessions")}):
            with contextlib.suppress(msgspec.ValidationError), self._database as database:
                copy = msgspec.convert(content, _Copy)
                session = replace(copy.session, first_span=0)
                database.execute("INSERT INTO sessions VALUES (?, ?)", (session.id, _text(session)))
                for box in copy.boxes:
                    self._put(box)
                    if billed := copy.billed.get(box.id):
                        self._begin_span(box, *billed)
                if copy.head:
                    self.save_checkpoint(session.id, copy.head, pinned=False)


def _text(record: object) -> str:
    return msgspec.json.encode(record).decode()

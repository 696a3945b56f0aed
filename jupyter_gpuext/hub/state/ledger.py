"""What the hub must still know after a crash. Every write is on disk before it returns, if the disk takes it.

If not, whatever ends a bill goes ahead all the same. Nothing is rented, and no checkpoint counts as home.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import msgspec

from ...model.api import CheckpointInfo
from ...model.errors import Refused
from ...model.states import AT_REST, AWAKE, BoxState, State
from ...providers.clock import Clock
from .ledger_copies import LedgerCopies
from .ledger_file import LedgerFile
from .records import BoxRecord, SessionRecord
from .spans import SPAN_TABLES, Kind, Span, Spans

MIGRATIONS = [
    f"""
    CREATE TABLE sessions (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE boxes (id TEXT PRIMARY KEY, session TEXT NOT NULL, state TEXT NOT NULL, record TEXT NOT NULL);
    CREATE INDEX existing_boxes ON boxes (session) WHERE state != 'destroyed';
    {SPAN_TABLES};
    CREATE TABLE checkpoints (
        session TEXT NOT NULL, id TEXT NOT NULL, pinned INTEGER NOT NULL, record TEXT NOT NULL,
        PRIMARY KEY (session, id)
    )
    """,
    "ALTER TABLE spans ADD COLUMN is_worker INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE spans ADD COLUMN least_s REAL; ALTER TABLE spans ADD COLUMN most_s REAL",
    "ALTER TABLE spans ADD COLUMN sharers INTEGER NOT NULL DEFAULT 1; "
    "ALTER TABLE spans ADD COLUMN earlier_s REAL NOT NULL DEFAULT 0",
]
#: A box that is found ended so long after it was last known to run has ended unseen.
UNSEEN_S = 90


@dataclass
class _Copy:
    session: SessionRecord
    boxes: list[BoxRecord]
    #: By box: what it is billed for, and since when.
    billed: dict[str, tuple[Kind, float]]
    head: CheckpointInfo | None


class Ledger:
    """The sessions, boxes, billed spans and checkpoints of one laptop, in SQLite."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = LedgerFile(path, MIGRATIONS)
        self.spans = Spans(self._file)
        self.clock = Clock()
        self._copies = LedgerCopies(path.with_name("ledger-copies"))
        self._copied: dict[str, object] = {}
        self._sharing: dict[str, SessionRecord] = {}
        self._take_up_copies()
        self._sharing = {session.id: session for session in self.sessions() if session.share or session.earlier_shares}
        self._notebooks: dict[str, str | None] | None = None

    def close(self) -> None:
        self._file.close()

    @property
    def is_on_disk(self) -> bool:
        return not self._file.trouble

    def write_back(self) -> None:
        self._file.write_back()

    @contextlib.contextmanager
    def spans_snapshot(self) -> Iterator[Spans]:
        """For long sums in another thread. Writes go on meanwhile, and are not seen."""
        with self._file.snapshot() as file:
            yield Spans(file)

    def sessions(self) -> list[SessionRecord]:
        rows = self._file.read("SELECT record FROM sessions")
        return [msgspec.json.decode(record, type=SessionRecord) for (record,) in rows]

    def open_notebooks(self) -> list[str]:
        """Kept in memory, since the sync asks in each round and ended sessions pile up."""
        if self._notebooks is None:
            self._notebooks = {session.id: session.open_notebook for session in self.sessions()}
        return list(filter(None, self._notebooks.values()))

    def save_session(self, session: SessionRecord) -> None:
        with self._file.transaction():
            self._file.write("REPLACE INTO sessions VALUES (?, ?)", (session.id, _text(session)))
            if session.state is State.ENDED:
                self.spans.end_sleep(session.id, self.clock.now())
        self._sharing.pop(session.id, None)
        if session.share or session.earlier_shares:
            self._sharing[session.id] = session
        if self._notebooks is not None:
            self._notebooks[session.id] = session.open_notebook
        # Most saves are for a new checkpoint, which a box that is taken up again has too.
        essence: tuple[object, ...]
        essence = (session.state in AWAKE or session.state, session.relay, session.name, session.key, session.setup)
        essence += (session.share,)
        if self._copied.get(session.id) != essence or session.state in AT_REST:
            self._copied[session.id] = essence
            self._copy(session.id)

    def sharing_with(self, session: SessionRecord) -> list[SessionRecord]:
        """The other sessions of its group, ended ones too."""
        known = self._sharing.values() if session.share else ()
        return [one for one in known if one.share == session.share and one.id != session.id]

    def usage_with_others(self, session: SessionRecord) -> tuple[float, Decimal]:
        """As `usage`, with the parts of its boxes that other sessions have paid."""
        seconds, cost = self.usage(session)
        first = max(session.first_span, session.shared_from_span)
        for one in self._sharing.values() if session.share else ():
            for share, begin, end in [*one.earlier_shares, (one.share, one.shared_from_span, None)]:
                if share == session.share and one.id != session.id:
                    for sign, since in [(1, begin)] if end is None else [(1, begin), (-1, end)]:
                        more_s, more = self.spans.usage(one.id, max(first, since), self.clock.now())
                        seconds += sign * more_s
                        cost += sign * more
        return seconds, cost

    def sharing_machine(self, box: BoxRecord) -> list[BoxRecord]:
        """The other sessions' rows on its machine."""
        rows = self.all_boxes() if box.machine else []
        return [one for one in rows if one.machine_id == box.machine_id and one.id != box.id]

    def last_on_machine(self, machine_id: str) -> BoxRecord | None:
        """Of the rows that were ever on it, one that is left, or else the last that was released."""
        if left := [one for one in self.all_boxes() if one.machine_id == machine_id]:
            return left[0]
        rows = self._boxes("id = ?1 OR id BETWEEN ?1 || '.' AND ?1 || '/'", machine_id)
        return max(rows, key=lambda one: one.released_at or 0, default=None)

    def boxes(self, session: str) -> list[BoxRecord]:
        """Those that may still exist."""
        return self._boxes("state != 'destroyed' AND session = ? ORDER BY rowid", session)

    def all_boxes(self) -> list[BoxRecord]:
        """Those of any session that may still exist."""
        return self._boxes("state != 'destroyed'")

    def sessions_with_boxes(self) -> set[str]:
        return {session for (session,) in self._file.read("SELECT session FROM boxes WHERE state != 'destroyed'")}

    def box(self, box_id: str) -> BoxRecord | None:
        return next(iter(self._boxes("id = ?", box_id)), None)

    def save_box(self, box: BoxRecord, state: BoxState | None = None) -> None:
        """With `state`, the box enters that.

        The clock runs from the intent to have the box until its release is confirmed, or it is found ended.
        Time in a cluster's queue does not count.
        """
        was = box.state
        state = state or was
        box.state = state
        now = self.clock.now()
        if state is BoxState.RUNNING and was is not state:
            box.note_seen(now)
        with self._file.transaction():
            if state is BoxState.STARTING and was is not state:
                self._end_run(box, is_stopped=True)
                self.spans.end(box.id, now)
                box.expect_end(now)  # until it is asked to start
            if self._is_running_for_others(box):  # its part counts once it is sure that the machine is still there
                begins = state is BoxState.RUNNING and (self.clock.is_confirmed or not box.is_rented)
            else:
                begins = state in ((BoxState.RUNNING,) if box.can.is_queued else (BoxState.CREATING, BoxState.STARTING))
            is_new_run = begins and not self.spans.open_span(box.id)
            if is_new_run:
                self._begin_run(box, now)
            elif state is BoxState.STOPPED:
                self._end_run(box, is_stopped=True)
            elif state is BoxState.DESTROYED:
                self._end_run(box, is_stopped=False)
                box.released_at = now
            self._put(box)
        if state is not was or state is not BoxState.RUNNING:
            self._copy(box.session)
        if is_new_run and box.is_rented:
            self.require_disk("Nothing was rented")

    def note_stopped(self, box: BoxRecord) -> None:
        """For one that is found stopped, whatever is to be done with it."""
        with self._file.transaction():
            self._end_run(box, is_stopped=True, others=self.sharing_machine(box))
            self._put(box)

    def note_machine_ended(self, box: BoxRecord, *, is_stopped: bool) -> None:
        """Before the row of the last session to leave a shared machine is saved. The bill ends for all."""
        with self._file.transaction():
            self._end_run(box, is_stopped=is_stopped, others=self.sharing_machine(box))

    def note_running(self, box: BoxRecord, state: BoxState, since: float | None = None) -> None:
        """For one that is found running, though the ledger has it otherwise."""
        box.state = state
        box.expect_end(None)
        at = since or self.clock.now()
        with self._file.transaction():
            self.spans.end(box.id, at)
            self._begin_run(box, at)
            self._put(box)
        self._copy(box.session)

    def note_sleep(self, box: BoxRecord) -> None:
        """For one that was released for being idle."""
        with self._file.transaction():
            self._begin_sleep(box)

    def begin_later(self, box: BoxRecord, at: float | None) -> None:
        """For a run that its provider began to bill only `at`."""
        if at:
            with self._file.transaction():
                self.spans.begin_later(box.id, at)

    def move_stop(self, box: BoxRecord, at: float) -> None:
        with self._file.transaction():
            self.spans.move_stop(box.id, at)

    def reprice(self, box: BoxRecord, price: Decimal) -> None:
        """For a box that is billed at another price than its offer's."""
        box.offer = replace(box.offer, price_per_hour=price)
        with self._file.transaction():
            self.spans.reprice(box.id, price)

    def forget_time_of(self, box: BoxRecord) -> None:
        """For one that was never made."""
        with self._file.transaction():
            self.spans.forget(box.id)

    def mirror_spans(self, session: str, spans: list[Span]) -> None:
        with self._file.transaction():
            self.spans.mirror(session, spans)

    def end_span(self, box: str) -> None:
        """Of a box that another hub had."""
        with self._file.transaction():
            self.spans.end(box, self.clock.now())

    def usage(self, session: SessionRecord) -> tuple[float, Decimal]:
        """For how many seconds it has held running boxes, and what they and their disks cost."""
        return self.spans.usage(session.id, session.first_span, self.clock.now())

    def checkpoints(self, session: str) -> list[tuple[CheckpointInfo, bool]]:
        """Newest first, each with whether it is pinned."""
        rows = self._file.read(
            "SELECT record, pinned FROM checkpoints WHERE session = ? ORDER BY rowid DESC", (session,)
        )
        return [(msgspec.json.decode(record, type=CheckpointInfo), bool(pinned)) for record, pinned in rows]

    def save_checkpoint(self, session: str, checkpoint: CheckpointInfo, *, pinned: bool) -> None:
        is_known = self._file.read("SELECT 1 FROM checkpoints WHERE session = ? AND id = ?", (session, checkpoint.id))
        is_new = not is_known.fetchone()
        self._put_checkpoint(session, checkpoint, pinned)
        try:
            if is_new:
                self.require_disk("The checkpoint stays on the box")
        except Refused:
            self.forget_checkpoints(session, [checkpoint.id])
            raise

    def _put_checkpoint(self, session: str, checkpoint: CheckpointInfo, pinned: bool) -> None:
        with self._file.transaction():
            self._file.write(
                "INSERT INTO checkpoints VALUES (?, ?, ?, ?) ON CONFLICT (session, id) "
                "DO UPDATE SET pinned = max(pinned, excluded.pinned), record = excluded.record",
                (session, checkpoint.id, pinned, _text(checkpoint)),
            )

    def forget_checkpoints(self, session: str, ids: list[str]) -> None:
        with self._file.transaction():
            for checkpoint in ids:
                self._file.write("DELETE FROM checkpoints WHERE session = ? AND id = ?", (session, checkpoint))

    def require_disk(self, consequence: str) -> None:
        self.write_back()
        if trouble := self._file.trouble:
            raise Refused(f"{consequence}, since {self._path} cannot be written ({trouble}). Make room on its disk.")

    def _boxes(self, condition: str, *values: str) -> list[BoxRecord]:
        rows = self._file.read(f"SELECT record FROM boxes WHERE {condition}", values)
        return [msgspec.json.decode(record, type=BoxRecord) for (record,) in rows]

    def _put(self, box: BoxRecord) -> None:
        self._file.write("REPLACE INTO boxes VALUES (?, ?, ?, ?)", (box.id, box.session, box.state.value, _text(box)))

    def _begin_run(self, box: BoxRecord, at: float) -> None:
        self._end_sleeps(box.session, at)
        self._begin_span(box, "compute", at)
        self._split_bill(box, at, "compute")

    def _begin_span(self, box: BoxRecord, kind: Kind, at: float, sharers: int = 1, earlier_s: float = 0) -> None:
        self.spans.begin(
            box.id,
            box.session,
            kind,
            box.offer,
            at,
            box.can.billing_step_s if kind == "compute" else 1,
            box.on_demand_price if kind == "compute" else None,
            is_worker=box.rank > 0,
            sharers=sharers,
            earlier_s=earlier_s,
        )

    def _split_bill(self, box: BoxRecord, at: float, kind: Kind, earlier_s: float = 0) -> None:
        """A shared machine is paid in equal parts by the sessions that are on it, and its stopped disk by all."""
        if not box.machine:
            return
        rows = [box, *self.sharing_machine(box)]
        spans = {span.box: span for span in self.spans.open_spans()}
        paying = {row.id: span for row in rows if (span := spans.get(row.id)) and span.kind == kind}
        payers = set(paying) or {row.id for row in rows[1:] if kind == "compute" and row.is_in_use}
        earlier_s = max((span.earlier_s + span.seconds(at) for span in paying.values()), default=earlier_s)
        for row in rows:
            span = spans.get(row.id)
            wanted = (kind, len(payers)) if row.id in payers else None
            if payers and (span and (span.kind, span.sharers)) != wanted:
                self.spans.run_goes_on(row.id)
                began = self.spans.end(row.id, at)
                if wanted:
                    self._begin_span(row, kind, began, len(payers), earlier_s)

    def _end_sleeps(self, session: str, at: float) -> None:
        """Sessions that share a box save its price once."""
        record = self._sharing.get(session)
        for one in [session, *(other.id for other in (self.sharing_with(record) if record else ()))]:
            self.spans.end_sleep(one, at)

    def _is_running_for_others(self, box: BoxRecord) -> bool:
        others = {one.id for one in self.sharing_machine(box)}
        return bool(others) and any(span.box in others and span.kind == "compute" for span in self.spans.open_spans())

    def _begin_sleep(self, box: BoxRecord) -> None:
        """A session sleeps as a whole, so a head's span stands for its group."""
        if not box.rank and not self._is_running_for_others(box):
            if box.machine:
                self._end_sleeps(box.session, self.clock.now())
            nodes = int(box.setup.settings.get("nodes", 1))
            self.spans.begin_sleep(box.id, replace(box.offer, price_per_hour=nodes * box.price_per_hour))

    def _end_run(self, box: BoxRecord, *, is_stopped: bool, others: Sequence[BoxRecord] = ()) -> None:
        """`others` are rows whose machine has ended with that of `box`."""
        now = self.clock.now()
        at = min(now, box.ends_at or now)
        was_idle = box.ends_by == "idle" and (box.ends_at or now) < now
        earliest = box.seen_at or 0
        latest = box.ends_at_latest or now
        if earliest > at + UNSEEN_S:  # it was seen to outlast its forecast, so its guard did not work
            at = now
            latest = now
            was_idle = False
        earliest = min(earliest, at)
        latest = max(min(now, latest), at)
        box.forget_run()
        rows = {row.id: row for row in (*others, box)}
        spans = [one for one in self.spans.open_spans() if one.box in rows and not (is_stopped and one.kind == "disk")]
        if not spans:
            return
        for span in spans:
            if box.is_rented and latest - max(earliest, span.began) > UNSEEN_S:
                self.spans.note_unseen_end(span.box, earliest, latest)
            stays_up = not others and any(one.is_in_use for one in self.sharing_machine(box))
            if stays_up or self._is_running_for_others(rows[span.box]):
                self.spans.run_goes_on(span.box)
            at = self.spans.end(span.box, at)
        if was_idle:
            self._begin_sleep(box)
        for row in rows.values() if is_stopped and box.is_rented else ():
            if not self.spans.open_span(row.id):
                self._begin_span(row, "disk", at)
        self._split_bill(box, at, "disk" if others else spans[0].kind, spans[0].earlier_s + spans[0].seconds(at))

    def _copy(self, session_id: str) -> None:
        row = self._file.read("SELECT record FROM sessions WHERE id = ?", (session_id,)).fetchone()
        if not row:
            return
        session = msgspec.json.decode(row[0], type=SessionRecord)
        boxes = self.boxes(session_id)
        if session.state is State.ENDED and not boxes:
            self._copies.forget(session_id)
            return
        billed = {span.box: (span.kind, span.began) for span in self.spans.open_spans() if span.session == session_id}
        head = next((info for info, _ in self.checkpoints(session_id) if info.id == session.head), None)
        self._copies.keep(session_id, _Copy(session, boxes, billed, head))

    def _take_up_copies(self) -> None:
        for content in self._copies.besides({row[0] for row in self._file.read("SELECT id FROM sessions")}):
            with contextlib.suppress(msgspec.ValidationError), self._file.transaction():
                copy = msgspec.convert(content, _Copy)
                session = replace(copy.session, first_span=0)
                self._file.write("INSERT INTO sessions VALUES (?, ?)", (session.id, _text(session)))
                for box in copy.boxes:
                    self._put(box)
                    if billed := copy.billed.get(box.id):
                        self._begin_span(box, *billed)
                        self._split_bill(box, billed[1], billed[0])
                if copy.head:
                    self._put_checkpoint(session.id, copy.head, pinned=False)


def _text(record: object) -> str:
    return msgspec.json.encode(record).decode()

"""All sessions of the laptop, and how to find one."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ...home import Home
from ...model import hints
from ...model.errors import NotFound
from ...model.states import State
from ...model.text import quoted, suggestion
from ..files.places import mark_of, mark_of_file, with_parents
from ..fleet.fleet import Fleet
from ..state.events import Events
from ..state.ledger import Ledger
from ..state.records import SessionRecord, Setup
from .session import Session
from .sharing import Sharing, Turns
from .supervisor import Supervisor

#: An ended session stays open for so long after a command, with any warnings that its user has not seen yet.
OPEN_FOR_S = 60


class Sessions:
    """Has every session's row. One that has ended and holds no box is only that, until a command opens it."""

    def __init__(self, home: Home, ledger: Ledger, events: Events, fleet: Fleet) -> None:
        self._new_session = partial(Session, home=home, ledger=ledger, events=events, fleet=fleet)
        self._ledger = ledger
        self._records = {record.id: record for record in ledger.sessions()}
        self._open: dict[str, Supervisor] = {}
        self._used_at: dict[str, float] = {}
        self._turns: dict[str, Turns] = {}
        #: Those of the runs that `--via` hosts have.
        self.reserved_names: Callable[[], set[str]] = set
        with_boxes = ledger.sessions_with_boxes()
        for record in self.records:
            if record.state is not State.ENDED or record.id in with_boxes:
                self.open(record.id)

    @property
    def records(self) -> list[SessionRecord]:
        """Those in use first, then the newest."""
        return sorted(self._records.values(), key=lambda one: (one.state is State.ENDED, -one.since))

    @property
    def supervisors(self) -> Mapping[str, Supervisor]:
        """Of the open sessions, by id."""
        return self._open

    def open(self, session_id: str) -> Supervisor:
        if session_id not in self._open:
            session = self._new_session(self._records[session_id])
            self._open[session_id] = Supervisor(session, Sharing(session, self._if_open, self._turns))
        self._used_at[session_id] = time.monotonic()
        return self._open[session_id]

    def _if_open(self, session_id: str) -> Session | None:
        return self._open[session_id].session if session_id in self._open else None

    def create(self, name: str, key: str, setup: Setup) -> Supervisor:
        """It counts as ended until it gets a box."""
        record = SessionRecord(secrets.token_hex(6), name, key, setup, State.ENDED)
        self._records[record.id] = record
        return self.open(record.id)

    def adopt(self, record: SessionRecord) -> Supervisor:
        """One that has ended under another hub."""
        self._ledger.save_session(self._records.setdefault(record.id, record))
        return self.open(record.id)

    def close_ended(self) -> None:
        """Only while no command runs, as one may be holding such a session."""
        with_boxes = self._ledger.sessions_with_boxes()
        for session_id, supervisor in list(self._open.items()):
            session = supervisor.session
            is_in_use = supervisor.lifecycle.is_active or session_id in with_boxes or session.output.client
            if is_in_use or session.state is not State.ENDED:
                self._used_at[session_id] = time.monotonic()
            elif time.monotonic() - self._used_at[session_id] > OPEN_FOR_S:
                self._open.pop(session_id).close()
                del self._used_at[session_id]

    def ended(self) -> list[SessionRecord]:
        """But for those that a command is working on."""
        locked = {name for name, supervisor in self._open.items() if supervisor.lifecycle.is_locked}
        return [one for one in self.records if one.state is State.ENDED and one.id not in locked]

    def named(self, name_or_id: str) -> SessionRecord:
        found = self._records.get(name_or_id) or self.by_name(name_or_id)
        if not found:
            similar = suggestion(name_or_id, (one.name for one in self.records))
            hint = hints.run("List them with `status --all`.", "Show the sessions", "status", flag="all")
            raise NotFound(f"There is no session {quoted(name_or_id)}.{similar}", hint=hint)
        return found

    def by_name(self, name: str) -> SessionRecord | None:
        return next((one for one in self.records if one.name == name), None)

    def of_notebook(self, key: str, kernel: str | None) -> SessionRecord | None:
        """The kernel's id finds a notebook that has been renamed."""
        records = self.records
        by_kernel = (one for one in records if kernel and one.kernel == kernel and one.state is not State.ENDED)
        at_path = [one for one in records if one.key == key]
        file = mark_of_file(key) if at_path[1:] else None  # one may have been renamed over another
        by_file = (one for one in at_path if file and file.is_of(one.notebook_mark))
        return next(itertools.chain(by_kernel, by_file, at_path), None)

    def free_name(self, wanted: str, owner: SessionRecord) -> str:
        taken = {one.name for one in self._records.values() if one is not owner and one.state is not State.ENDED}
        taken |= self.reserved_names()
        names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in taken)

    async def follow_folders(self, hints: Sequence[Path], *, also_ended: bool = False) -> None:
        """Before sessions are looked up by their paths. An ended one is found only by its very own folder."""
        marks = [mark_of(folder) for folder in with_parents(hints)] if also_ended else []
        for record in self.records:
            mark = record.folder_mark
            if record.state is not State.ENDED or (mark and any(map(mark.is_of, marks))):
                await self.open(record.id).session.folder.follow(hints)

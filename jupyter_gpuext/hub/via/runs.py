"""All runs that hosts have, and when the laptop contacts them."""

from __future__ import annotations

import asyncio
import logging
import time
from functools import partial

from ...home import Home
from ...link.tasks import Tasks
from ...model.errors import GpuextError
from ...providers.hosts.ssh import SshLogin
from ..fleet.fleet import Fleet
from ..session.registry import Sessions
from ..state.events import Events
from ..state.ledger import Ledger
from .record import ViaRecord
from .run import ViaRun

log = logging.getLogger(__name__)

CONTACT_EVERY_S = 30
#: A command waits this long for news that is older than `FRESH_S`, and not at all for a host that was silent before.
PATIENCE_S = 3
FRESH_S = 2


class ViaRuns:
    """Has each run from its record's making until its folder on the host is gone."""

    def __init__(self, home: Home, ledger: Ledger, events: Events, fleet: Fleet, sessions: Sessions) -> None:
        self._new_run = partial(
            ViaRun, home=home, ledger=ledger, events=events, fleet=fleet, sessions=sessions, login=SshLogin()
        )
        sessions.reserved_names = lambda: {run.record.name for run in self.away}
        self._runs: list[ViaRun] = []
        self._tasks = Tasks()
        self._contacts: dict[ViaRun, asyncio.Task[None]] = {}
        self._contacted_at: dict[ViaRun, float] = {}
        for path in sorted(home.state.glob("via/*/run.json")):
            try:
                self._runs.append(self._new_run(ViaRecord.read(path)))
            except GpuextError as error:
                log.error("%s", error)
        known = {one.id for one in sessions.records} | {path.name for path in home.state.glob("via/*")}
        for span in ledger.spans.open_spans():
            if span.session not in known and not ledger.box(span.box):  # the user has given up on its host
                ledger.end_span(span.box)

    @property
    def away(self) -> list[ViaRun]:
        return [run for run in self._runs if run.is_away]

    def new(self, record: ViaRecord) -> ViaRun:
        """Nothing is stored before its first phase."""
        return self._new_run(record)

    def begin(self, run: ViaRun) -> None:
        run.enter("preparing")
        self._runs.append(run)

    def find(self, name_or_id: str) -> ViaRun | None:
        return next((run for run in self.away if name_or_id in (run.record.id, run.record.name)), None)

    def tick(self) -> None:
        for run in list(self._runs):
            if not run.exists and not run.lock.locked():
                run.forget()
                self._runs.remove(run)
                self._contacts.pop(run, None)
                self._contacted_at.pop(run, None)
            elif self._is_older(run, CONTACT_EVERY_S if run.trouble or run.is_going_on else FRESH_S):
                self.contact(run)

    def contact(self, run: ViaRun) -> asyncio.Task[None]:
        """The one under way, or a new one. It outlives whoever waits for it."""

        async def contact() -> None:
            try:
                await run.contact()
            finally:
                self._contacted_at[run] = time.monotonic()

        if run not in self._contacts or self._contacts[run].done():
            self._contacts[run] = self._tasks.spawn(contact())
        return self._contacts[run]

    async def refresh(self) -> None:
        """Before a command shows them."""
        contacts = {run: self.contact(run) for run in self.away if self._is_older(run, FRESH_S)}
        awaited = {run: task for run, task in contacts.items() if not (run.trouble or run.is_starting)}
        awaited = {run: task for run, task in awaited.items() if not run.is_coming_home}
        began = time.time()
        if awaited:
            await asyncio.wait(awaited.values(), timeout=PATIENCE_S)
        for run, task in awaited.items():
            if not task.done() and not run.is_coming_home and (run.record.seen_at or 0) < began:
                run.note_silence()

    def close(self) -> None:
        self._tasks.cancel()
        for run in self._runs:
            run.host.close()

    def _is_older(self, run: ViaRun, seconds: float) -> bool:
        return run not in self._contacted_at or time.monotonic() - self._contacted_at[run] > seconds

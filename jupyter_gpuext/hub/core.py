"""The hub's state: every session's supervisor, and how to find one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import shutil
import time

from ..home import Home
from ..link.tasks import Tasks
from ..model.api import Event
from ..model.errors import NotFound
from ..model.states import State
from ..model.text import quoted, suggestion
from ..model.units import timestamp
from ..sync import trash
from . import webhook
from .events import Events, Reporter
from .fleet import Fleet
from .gateway import Gateway
from .laptop_settings import LaptopSettings
from .last_seen import LastSeen
from .ledger import Ledger
from .market import Market
from .reconcile import Reconciler
from .records import SessionRecord, Setup
from .session import Session
from .supervisor import Supervisor

PARCEL_LIFE_S = 86400


class Hub:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.ledger = Ledger(home.ledger)
        self.events = Events()
        self.fleet = Fleet(self.ledger, home)
        self._last_seen = LastSeen(home.state / "prices" / "seen")
        self.market = Market(self.fleet.providers, self._last_seen)
        self.gateway = Gateway(home, self.named)
        self.stopping = asyncio.Event()
        self.requests_running = 0
        self.used_at = time.monotonic()
        self._supervisors: dict[str, Supervisor] = {}
        self._chores, self._posting = Tasks(), Tasks()
        self.reconciler = Reconciler(self.ledger, self.fleet, self._supervisors, self.create)
        self.events.herald = self._post_news
        for record in self.ledger.sessions():
            self._supervise(record)

    @property
    def supervisors(self) -> list[Supervisor]:
        """Those in use first, then the newest."""
        return sorted(
            self._supervisors.values(),
            key=lambda one: (one.session.state is State.ENDED, -one.session.record.since),
        )

    @property
    def report(self) -> Reporter:
        """For a request that is about no session, or none yet."""
        return Reporter(self.events)

    @property
    def is_needed(self) -> bool:
        active = any(one.is_active for one in self._supervisors.values())
        has_work = self.fleet.tidying or self._posting or self.requests_running or self.events.has_listeners
        return active or bool(has_work) or self.reconciler.awaits_expiry

    async def start(self) -> None:
        for supervisor in self.supervisors:
            await supervisor.pick_up()
        self._chores.spawn(self.reconciler.run())

    def close(self) -> None:
        self._chores.cancel()
        for supervisor in self.supervisors:
            supervisor.shut_down()

    def write_ssh_config(self) -> None:
        self.gateway.write_config(one.session.record for one in self.supervisors)

    def tidy(self) -> None:
        trash.empty_old(self.home.trash)
        self._last_seen.remove_old()
        for parcel in self.home.parcels.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - parcel.stat().st_mtime > PARCEL_LIFE_S:
                    shutil.rmtree(parcel)

    def named(self, name_or_id: str) -> Supervisor:
        if found := self._supervisors.get(name_or_id) or self.by_name(name_or_id):
            return found
        hint = suggestion(name_or_id, (one.session.record.name for one in self.supervisors))
        raise NotFound(f"There is no session {quoted(name_or_id)}.{hint} List them with `status --all`.")

    def by_name(self, name: str) -> Supervisor | None:
        return next((one for one in self.supervisors if one.session.record.name == name), None)

    def of_notebook(self, key: str, kernel: str | None) -> Supervisor | None:
        """The kernel's id finds a notebook that has been renamed."""
        records = [(one.session.record, one) for one in self.supervisors]
        by_kernel = (
            one for record, one in records if kernel and record.kernel == kernel and record.state is not State.ENDED
        )
        return next(by_kernel, None) or next((one for record, one in records if record.key == key), None)

    def free_name(self, wanted: str, owner: Supervisor | None) -> str:
        others = (one.session for one in self.supervisors if one is not owner)
        taken = {session.record.name for session in others if session.state is not State.ENDED}
        return next(
            name for n in range(1, len(taken) + 2) if (name := wanted if n == 1 else f"{wanted}-{n}") not in taken
        )

    def create(self, name: str, key: str, setup: Setup) -> Supervisor:
        return self._supervise(SessionRecord(secrets.token_hex(6), name, key, setup, State.ENDED))

    def _post_news(self, event: Event) -> None:
        url = LaptopSettings.of(self.home.config_file).read().webhook
        if url and event.session in self._supervisors and event.news != "sleepy":  # which follows every pause
            self._posting.spawn(self._post(url, self._supervisors[event.session].session, event))

    async def _post(self, url: str, session: Session, event: Event) -> None:
        news = {"event": event.news or "", "session": session.record.name, "message": session.mask(event.text or "")}
        environ = self.fleet.environs.of(session.record.id) or os.environ  # for a proxy, and GPUEXT_OFFLINE
        if trouble := await webhook.post(url, environ, {**news, "time": timestamp(time.time())}):
            session.report.warn(f"The webhook in {self.home.config_file} was not told. {trouble}")

    def _supervise(self, record: SessionRecord) -> Supervisor:
        supervisor = Supervisor(Session(record, self.home, self.ledger, self.events), self.fleet, self.market)
        self._supervisors[record.id] = supervisor
        return supervisor

"""Puts the hub's parts together, and knows whether it is still needed."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator

from ..home import Home
from ..link.tasks import Tasks
from ..model.api import Event
from ..model.errors import Refused
from ..model.news import webhook_body
from ..sync.write import trash
from . import webhook
from .billing.watchdog import Watchdog
from .box.box import Box
from .box.ssh_server import Gateway
from .fleet.fleet import Fleet
from .fleet.reconcile import Reconciler
from .fleet.releases import Releases
from .keep_awake import KeepAwake
from .session.notebook_moves import NotebookMoves
from .session.registry import Sessions
from .session.session import Session
from .state.events import Events, Reporter
from .state.laptop_settings import LaptopSettings
from .state.ledger import Ledger
from .state.records import Setup
from .via.runs import ViaRuns

PARCEL_LIFE_S = 86400


class Hub:
    """The one process for each `GPUEXT_HOME` that holds the ledger, the sessions and the providers."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.ledger = Ledger(home.ledger)
        self.events = Events(self._post_news)
        self.fleet = Fleet(self.ledger, home)
        self.sessions = Sessions(home, self.ledger, self.events, self.fleet)
        self.notebooks = NotebookMoves(self.sessions, self.write_ssh_config)
        self.via = ViaRuns(home, self.ledger, self.events, self.fleet, self.sessions)
        self.gateway = Gateway(home, self._box_of)
        self.reconciler = Reconciler(self.ledger, self.fleet, self._releases_of, self._create_for_stray)
        self.stopping = asyncio.Event()
        self._watchdog = Watchdog(self._ticks, self._sweeps)
        self._keep_awake = KeepAwake()
        self._tasks = Tasks()
        self._posting = Tasks()
        self._requests_running = 0
        self._used_at = time.monotonic()

    @property
    def report(self) -> Reporter:
        """For a request that is about no session, or none yet."""
        return Reporter(self.events)

    @property
    def has_loose_ends(self) -> bool:
        """Whether news is still being posted, or what was made for a box is still being removed."""
        return bool(self.fleet.tidying or self._posting)

    def unneeded_for_s(self) -> float:
        """Since a client or a box last needed the hub, as far as earlier calls saw."""
        is_active = any(one.lifecycle.is_active for one in self.sessions.supervisors.values())
        has_work = self.has_loose_ends or self.via.away or self._requests_running or self.events.has_listeners
        if is_active or has_work or not self.ledger.is_on_disk or self.reconciler.awaits_expiry:
            self._used_at = time.monotonic()
            return 0
        return time.monotonic() - self._used_at

    @contextlib.contextmanager
    def serving_request(self) -> Iterator[None]:
        self._requests_running += 1
        try:
            yield
        finally:
            self._requests_running -= 1
            self._used_at = time.monotonic()

    async def start(self) -> None:
        for supervisor in list(self.sessions.supervisors.values()):
            await supervisor.pick_up()
        self._watchdog.start()
        self._tasks.spawn(self.reconciler.run())

    def close(self) -> None:
        self._watchdog.stop()
        self._keep_awake.close()
        self._tasks.cancel()
        self.via.close()
        for supervisor in self.sessions.supervisors.values():
            supervisor.close()

    def write_ssh_config(self) -> None:
        self.gateway.write_config(self.sessions.records)

    def remove_old_files(self) -> None:
        trash.empty_old(self.home.trash)
        self.fleet.market.price_cache.remove_old()
        for parcel in self.home.parcels.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - parcel.stat().st_mtime > PARCEL_LIFE_S:
                    shutil.rmtree(parcel)

    def _ticks(self) -> dict[str, Callable[[], None]]:
        ticks = {name: supervisor.tick for name, supervisor in self.sessions.supervisors.items()}
        return {**ticks, "runs on hosts": self.via.tick, "keeping awake": self._keep_awake_if_needed}

    def _keep_awake_if_needed(self) -> None:
        is_needed = any(one.lifecycle.needs_laptop for one in self.sessions.supervisors.values())
        self._keep_awake.update(is_needed=is_needed or any(run.is_coming_home for run in self.via.away))

    def _sweeps(self) -> dict[str, Callable[[], None]]:
        """For kept disks whose time is up, and releases that a fault has cut short."""
        self.ledger.write_back()
        with_boxes = self.ledger.sessions_with_boxes()
        sweeps: dict[str, Callable[[], None]] = {
            name: supervisor.lifecycle.releases.finish_unfinished
            for name, supervisor in self.sessions.supervisors.items()
            if name in with_boxes and not supervisor.lifecycle.is_locked
        }
        if not self._requests_running:
            sweeps["ended sessions"] = self.sessions.close_ended
        return sweeps

    def _releases_of(self, session_id: str) -> Releases:
        return self.sessions.open(session_id).lifecycle.releases

    def _create_for_stray(self, box_id: str, setup: Setup) -> str:
        session = self.sessions.create(box_id, f"stray:{box_id}", setup).session
        session.save()
        return session.record.id

    def _box_of(self, name: str) -> Box:
        """It never wakes the session, or an editor that reconnects by itself would rent a GPU."""
        record = self.sessions.named(name)
        lease = self.sessions.open(record.id).session.lease
        if not lease or not lease.box.about:
            raise Refused(f"The session has no box now. Run `gpuext wake {record.name}` first.")
        return lease.box

    def _post_news(self, event: Event) -> None:
        url = LaptopSettings.of(self.home.config_file).read().webhook
        supervisor = self.sessions.supervisors.get(event.session or "")
        if url and supervisor and event.news != "sleepy":  # which follows every pause
            self._posting.spawn(self._post(url, supervisor.session, event))

    async def _post(self, url: str, session: Session, event: Event) -> None:
        body = webhook_body(event.news or "", session.record.name, session.mask(event.text or ""), time.time())
        environ = self.fleet.environs.of(session.record.id) or os.environ  # for a proxy, and GPUEXT_OFFLINE
        trouble = await webhook.post(url, environ, body)
        if trouble:
            session.report.warn(f"The webhook in {self.home.config_file} was not told. {trouble}")

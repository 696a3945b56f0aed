"""A session's running box: its link, and the copying of its work to the laptop as that changes."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

import msgspec

from ..checkpoint.contents import EXCLUDED, unsaved_in
from ..checkpoint.manifest import Manifest
from ..environment.provision import provision
from ..link.frames import Frame
from ..link.tasks import Changes, Progress, Tasks, quietly, together
from ..link.transport import Transport
from ..model.api import CheckpointInfo, Event
from ..model.errors import BoxGone, NotFound
from ..model.guard import AWAY_S
from ..model.text import counted, slug, with_reasons
from ..providers.endpoints import metadata_url
from ..sync.engine import Chore, SyncEngine
from ..sync.index import Effort
from .agent_link import About, AgentLink
from .cell_history import CellHistory
from .chores import LONGEST_REST_S, VOUCH_AFTER_S, Alarm, keep_doing
from .ferry import Ferry
from .fleet import Fleet
from .group import Group
from .live_folder import FolderSlot, LiveFolder
from .meter import Meter
from .outfit import Outfit, timing
from .packages import Packages
from .records import BoxRecord
from .refill import Refill
from .session import Session
from .workshop import Workshop

#: Lets a burst of checkpoints pass, so that only the last is copied.
SETTLE_S = 0.25


@dataclass
class JobState:
    done: int
    #: Once it is over: why it failed, or "".
    verdict: str | None


class Listener(Protocol):
    def link_up(self) -> None: ...

    def link_down(self) -> None: ...

    def box_gone(self, error: BoxGone) -> None: ...

    def worker_gone(self, box: BoxRecord, error: BoxGone) -> None: ...

    def on_state(self, finished: str | None, succeeded: bool) -> None: ...

    async def before_adding(self, live: LiveBox, manifest: Manifest) -> None: ...

    def on_output(self, frame: Frame) -> None: ...

    def on_ports(self, ports: list[int]) -> None: ...


class LiveBox:
    def __init__(
        self, session: Session, fleet: Fleet, box: BoxRecord, listener: Listener, workshop: Workshop | None = None
    ) -> None:
        """With a `workshop`, its environment has been built there already."""
        self._session, self._fleet, self._listener = session, fleet, listener
        self._tasks, self._changes = Tasks(), Changes()
        self._alarm = Alarm(session.report)
        self.is_vouched = False
        self._named: set[str] = set()
        self._partly_loaded: str | None = None
        self.box = box
        #: Off while the session is pointed at other variables than the box has.
        self.collecting = True
        self.about: About | None = None
        #: As the agent last reported: its running cell, its newest checkpoint, and the cells run since.
        self.cell: str | None = None
        self.checkpoint: str | None = None
        self.unsaved_cells = 0
        #: What has told it that it is about to be taken away.
        self.notice: str | None = None
        self.job: JobState | None = None
        self.history = CellHistory()
        self.link = AgentLink(
            lambda: fleet.connect(self.box, session.report.ask),
            box.root,
            {"state": self._on_state, "files": self._on_files, "output": listener.on_output, "ports": self._on_ports},
            self,
        )
        self.ferry, self.refill = Ferry(session, self.link), Refill(session, self)
        self._slot = FolderSlot(session, box, self.link, self._alarm)
        provider, described, _ = fleet.handles(box, session.report.ask)
        self._packages, self._is_built = workshop.packages if workshop else Packages(session, box), bool(workshop)
        self.outfit = Outfit(session, self.link, self._packages, workshop, provider.volume_path(described))
        self.group = Group(session, fleet, box, listener.worker_gone)
        self.meter = Meter(session, box.price_per_hour)

    @property
    def folder(self) -> LiveFolder:
        return self._slot.folder

    @property
    def sync(self) -> SyncEngine:
        return self.folder.engine

    async def set_up(self, transport: Transport) -> None:
        """Take a box that has let us in to where its agent answers and the folder is there."""
        report = self._session.report

        async def prepare(transport: Transport) -> None:
            self.link.adopt(transport)
            if not self._is_built:
                report.stage("Preparing the environment")
                await provision(transport, self._packages.plan(), report.stage)
            report.stage("Starting the kernel")
            await self.link.open(transport)

        with timing(self._session, "Python and the agent"):
            await self._fleet.despite_drops(self.box, report.ask, transport, prepare)
        if self.box.can.is_queued:
            self._tasks.spawn(self._keep_in_touch())
        self.sync.box_was_off()
        await self.group.join(self.link)
        await self.refill.settle_its_own_work(lambda manifest: self._listener.before_adding(self, manifest))
        await self.outfit.send_environ()
        await self.outfit.put_on(self._flush(report.progress, Effort.GLANCE), self.refill.upload_head())

    async def take_up_again(self, transport: Transport) -> None:
        """After it was stopped and started. All is as it was, but for the running processes."""
        await self.link.open(transport)
        self.sync.box_was_off()
        await self.outfit.send_environ()

    async def send_environ(self) -> None:
        await together(self.outfit.send_environ(), self.group.send_environ())

    def keep_work_safe(self) -> None:
        self.group.keep_work_safe()
        self._tasks.spawn(self.meter.run(self.link))
        for chore in Chore(self._has_new_checkpoint, self._collect_in_background), Chore(self._is_home, self._vouch):
            self._tasks.spawn(keep_doing(chore, self._changes, self.link, self._alarm))
        self._slot.keep_level()

    def close(self) -> Transport | None:
        self._tasks.cancel()
        self._slot.close()
        return self.link.close()

    def configure(self) -> None:
        settings = self._session.settings
        kind = settings.notice_from
        if kind == "auto":
            offer = self.box.offer
            kind = offer.provider if offer.spot and offer.provider in ("aws", "gcp", "azure") else "off"
        url = kind != "off" and metadata_url(self._fleet.environs.of(self._session.record.id))
        head = {"checkpoint": settings.checkpoint, "autoreload": settings.autoreload}
        self.link.note("configure", {**head, "exclude": settings.checkpoint_exclude, "notice_at": url and [kind, url]})

    def link_up(self, about: About) -> None:
        self.about = about
        self.configure()
        self._slot.link_up(about.folder_id)
        self._listener.link_up()

    def link_down(self) -> None:
        self._listener.link_down()

    def box_gone(self, error: BoxGone) -> None:
        self._listener.box_gone(error)

    def at_risk(self) -> list[str]:
        risks = []
        if self.cell:
            risks.append("the running cell")
        if self.unsaved_cells:
            risks.append(f"the variables of {counted(self.unsaved_cells, 'cell')} since the last checkpoint")
        if self.checkpoint and self.checkpoint != self._session.record.head:
            risks.append(f"checkpoint {self.checkpoint}, which is on its way home")
        if left_behind := self.left_behind:
            risks.append(f"files: {with_reasons(left_behind)}")
        return risks

    @property
    def left_behind(self) -> dict[str, str]:
        return self._slot.left_behind | self.group.left_behind

    async def before_cell(self) -> None:
        await self.link.ready()
        await self.folder.before_cell()
        if not self.cell:
            self.sync.cell_begins()
            if self.group.workers:
                await self.outfit.note_additions()
                await self.group.before_cell(self._packages.additions)

    async def level_files(self) -> None:
        """Before a command that is no cell."""
        await self.link.ready()
        await self.folder.before_cell()

    async def after_cell(self) -> None:
        await together(self.folder.after_cell(), self.group.after_cell())

    async def flush_files(self, progress: Progress, *, thorough: bool = False) -> None:
        """As the user asked for it, so this also asks them about a deletion that is paused."""
        await self._flush(progress, Effort.BARRIER if thorough else Effort.GLANCE)
        if await self.folder.ask_about_deletions():
            await self._flush(progress, Effort.GLANCE)

    async def save(self, *, for_laptop: bool = False) -> CheckpointInfo:
        """Checkpoint now, and bring that and every file home."""
        report = self._session.report
        report.progress("Waiting for the running cell" if self.cell else "Saving the variables")
        await self.link.call("variables.save")
        return await self.collect(report.progress, thorough=True, for_laptop=for_laptop)

    async def collect(
        self, progress: Progress = quietly, *, thorough: bool = False, for_laptop: bool = False
    ) -> CheckpointInfo:
        """Copy the box's newest checkpoint, then the files, so that they are at least as new."""
        vault = self._session.vault
        if self.left_behind:  # a large file may take an hour, and others need the lock
            await self._flush(progress, Effort.GLANCE)
        async with vault.lock:
            if not thorough and not self.collecting:
                raise NotFound("The session has moved on to other variables. Try again.")
            manifest = await self.ferry.newest(to_fetch=True)
            store = await self.ferry.fetch(manifest, progress, for_laptop=for_laptop)
            await self._flush(progress, Effort.ALL if thorough else Effort.GLANCE)
            await self.outfit.note_additions()
            await self._listener.before_adding(self, manifest)
            info = vault.add(manifest, safe=not self.left_behind, store=store)
            self.history.is_home(manifest.id)
            self._changes.notify()
            vault.pin(self._partly_loaded)
            await vault.prune()
        self._session.report.events.publish(Event("checkpoint", self._session.record.id, manifest.id))
        self._name_what_sleep_loses(manifest, is_reported=thorough)
        return info

    def _name_what_sleep_loses(self, manifest: Manifest, *, is_reported: bool) -> None:
        at_risk = {**unsaved_in(manifest), **manifest.with_origins(manifest.doubtful)}
        news = {name: why for name, why in at_risk.items() if name not in self._named and not why.endswith(EXCLUDED)}
        self._named = set(at_risk)
        if is_reported:  # by the verb that asked for this checkpoint
            news = {name: why for name, why in news.items() if name in manifest.doubtful}
        if news and not manifest.loop:
            self._session.report.warn(
                f"These will not outlast this box: {with_reasons(news)}. A `%%gpu setup` cell would make them again."
            )

    def _on_state(self, frame: Frame) -> None:
        head = frame.head
        self.cell, self.unsaved_cells = head["cell"] and str(head["cell"]), int(head["unsaved"])
        self.checkpoint = head["checkpoint"] and slug(head["checkpoint"], "")
        if head["partly_loaded"] != self._partly_loaded:
            self._partly_loaded = head["partly_loaded"]
            self._session.vault.pin(self._partly_loaded)
        self.notice, self.is_vouched = head["notice"] and str(head["notice"])[:80], bool(head["vouched"])
        self.job = msgspec.convert(head["job"], JobState | None)
        self._changes.notify()
        self._listener.on_state(head.get("finished"), bool(head.get("succeeded")))
        self.history.saw(self.checkpoint, self.unsaved_cells)

    def _on_ports(self, frame: Frame) -> None:
        self._listener.on_ports([int(port) for port in frame.head["ports"]])

    def _on_files(self, frame: Frame) -> None:
        self._slot.box_has_news()

    async def _flush(self, progress: Progress, effort: Effort) -> None:
        await self.link.ready()
        await self.folder.flush(progress, effort)
        await self.group.flush(progress, effort)

    def _has_new_checkpoint(self) -> bool:
        return self.collecting and self.checkpoint is not None and self.checkpoint != self._session.record.head

    def _is_home(self) -> bool:
        is_at_rest = not self.cell and not self.unsaved_cells and not self.is_vouched
        return is_at_rest and self.checkpoint is not None and self.checkpoint == self._session.record.head

    async def _vouch(self) -> None:
        """With the laptop away, this lets the guard destroy the box, where it would otherwise keep its disk."""
        if await self._changes.until(lambda: not self._is_home(), VOUCH_AFTER_S):
            return
        await self.link.ready()
        await self.folder.flush(quietly, Effort.GLANCE)  # each worker is told by itself
        if self.sync.left_behind:
            await asyncio.sleep(LONGEST_REST_S)
        elif self._is_home():
            await self.link.call("work.is_home", Frame({"checkpoint": self.checkpoint}))

    async def _keep_in_touch(self) -> None:
        """A job or a pod that has no terms yet ends itself once the hub is silent, as in a long download."""
        while True:
            await asyncio.sleep(AWAY_S / 4)
            self.configure()

    async def _collect_in_background(self) -> None:
        await asyncio.sleep(SETTLE_S)
        started = time.monotonic()
        if self._has_new_checkpoint():
            await self.collect()
        await asyncio.sleep(min(2 * (time.monotonic() - started), LONGEST_REST_S))  # leave the CPU to the cells

"""A node of a group other than its head. It has the folder and the environment, and runs no cells."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import asdict

from ..environment.provision import provision
from ..environment.recipe import Additions
from ..link.frames import Frame
from ..link.shell import Shell, quote_path
from ..link.tasks import Changes, Progress, Tasks, quietly, together
from ..link.transport import Transport
from ..model.errors import BoxGone
from ..model.roster import WORKER_FILE, Roster
from ..sync.engine import Chore
from ..sync.index import Effort
from .agent_link import About, AgentLink
from .chores import LONGEST_REST_S, VOUCH_AFTER_S, Alarm, keep_doing
from .fleet import Fleet
from .live_folder import FolderSlot, LiveFolder
from .outfit import Outfit
from .packages import Packages
from .records import BoxRecord
from .session import Session


class Worker:
    def __init__(
        self, session: Session, fleet: Fleet, box: BoxRecord, on_gone: Callable[[BoxRecord, BoxGone], None]
    ) -> None:
        self._session, self._fleet, self._on_gone, self.box = session, fleet, on_gone, box
        self._tasks, self._changes, self._alarm = Tasks(), Changes(), Alarm(session.report)
        self.is_vouched = False
        listeners = {"state": self._on_state, "files": self._on_files}
        self.link = AgentLink(lambda: fleet.connect(box, session.report.ask), box.root, listeners, self)
        self._slot = FolderSlot(session, box, self.link, self._alarm)
        self._packages = Packages(session, box)
        self.outfit = Outfit(session, self.link, self._packages, None, None)

    @property
    def is_gone(self) -> bool:
        return isinstance(self.link.error, BoxGone)

    @property
    def left_behind(self) -> dict[str, str]:
        return self._slot.left_behind

    def at_risk(self) -> list[str]:
        return list(self.left_behind)

    async def set_up(self, transport: Transport, roster: Roster) -> None:
        state = quote_path(f"{self.box.root}/state")
        mark = f"umask 077 && mkdir -p {state} && touch {state}/{WORKER_FILE}"

        async def prepare(transport: Transport) -> None:
            self.link.adopt(transport)
            marking = Shell(transport, "/").must(mark, to="write a file", otherwise="Try again.")
            await together(marking, provision(transport, self._packages.plan(), quietly))
            await self.link.open(transport)

        await self._fleet.despite_drops(self.box, self._session.report.ask, transport, prepare)
        await together(self.link.call("nodes.join", Frame(asdict(roster))), self.outfit.send_environ())
        await self.outfit.put_on(self.flush(quietly, Effort.GLANCE), asyncio.sleep(0))

    async def pick_up(self) -> None:
        """After the hub's start. The last one may not have passed on what the user installed."""
        self._packages.additions = Additions()
        await self.link.open(None)

    def keep_work_safe(self) -> None:
        chore = Chore(lambda: not self.is_vouched, self._vouch)
        self._tasks.spawn(keep_doing(chore, self._changes, self.link, self._alarm))
        self._slot.keep_level()

    def close(self) -> Transport | None:
        self._tasks.cancel()
        self._slot.close()
        return self.link.close()

    async def ready_folder(self) -> LiveFolder:
        await self.link.ready()
        return self._slot.folder

    async def flush(self, progress: Progress, effort: Effort) -> None:
        await (await self.ready_folder()).flush(progress, effort)

    async def catch_up(self, additions: Additions) -> None:
        """With what the user has installed on the head."""
        if additions != self._packages.additions:
            self._packages.additions = additions
            await self.outfit.put_on_additions()

    def link_up(self, about: About) -> None:
        self._slot.link_up(about.folder_id)

    def link_down(self) -> None:
        """A cell finds that out for itself, and waits."""

    def box_gone(self, error: BoxGone) -> None:
        self._tasks.cancel()
        self._on_gone(self.box, error)

    def _on_state(self, frame: Frame) -> None:
        self.is_vouched = bool(frame.head["vouched"])
        self._changes.notify()

    def _on_files(self, frame: Frame) -> None:
        self._slot.box_has_news()

    async def _vouch(self) -> None:
        """With the laptop away, this lets its guard destroy it."""
        if await self._changes.until(lambda: self.is_vouched, VOUCH_AFTER_S):
            return
        await self.flush(quietly, Effort.GLANCE)
        if self.left_behind:
            await asyncio.sleep(LONGEST_REST_S)
        else:
            await self.link.call("work.is_home", Frame({"checkpoint": ""}))

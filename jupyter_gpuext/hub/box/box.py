"""One machine that the hub is connected to."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from ...link.agent_link import AgentLink
from ...link.tasks import Changes, Tasks, quietly, within
from ...link.transport import Transport
from ...model.errors import BoxGone, BoxStopped, GpuextError
from ...model.guard import AWAY_S, LONGEST_SAVE_S
from ...model.text import printable, slug, some
from ...model.units import format_duration
from ...protocol import calls, notes
from ...sync.engine import BackgroundStep
from ...sync.scan.index import Effort
from ..billing.idle_clock import IdleClock
from ..files.background import FailureReporter, repeat_when_due
from ..files.box_files import BoxFiles
from ..files.project_folder import ProjectFolder
from ..fleet.arming import arm
from ..fleet.fleet import Fleet
from ..setup.environment import BoxEnvironment
from ..setup.login_node import LoginNodeBuild
from ..state.context import SessionContext
from ..state.link_speeds import note_speed
from ..state.records import BoxRecord
from .events import BoxEvent, Gone, LinkDown, LinkUp, StateChanged
from .guard import Guard

#: How long all is at rest before a box is told that its work is home.
CONFIRM_AFTER_S = 2
LONGEST_REST_S = 30
#: How often a guard is told that the hub is there.
PRESENCE_EVERY_S = AWAY_S / 10
ANSWER_S = 10


class Box:
    """A machine with its ledger row, link, environment, files, guard and idle clock."""

    def __init__(
        self,
        session: SessionContext,
        folder: ProjectFolder,
        fleet: Fleet,
        record: BoxRecord,
        on_event: Callable[[BoxEvent], None],
        *,
        idle: IdleClock | None = None,
        login_node: LoginNodeBuild | None = None,
    ) -> None:
        """A worker gets its head's `idle`. With a `login_node`, the environment has been built there already."""
        self._session = session
        self._fleet = fleet
        self._on_event = on_event
        self._tasks = Tasks()
        self._changes = Changes()
        self._failures = FailureReporter(session.report)
        self.record = record
        self.about: calls.About | None = None
        self.state = notes.State()
        self.link_changed_at = time.monotonic()
        self.is_being_collected = False
        #: Set when a command of `shell` begins or ends.
        self.jobs_changed = asyncio.Event()
        #: Files that cells wrote, and that end with this machine.
        self.not_carried: list[str] = []
        routes = [
            notes.State.route(self._on_state),
            notes.FilesChanged.route(lambda _: self.files.box_has_news()),
            notes.OutputPiece.route(on_event),
            notes.Ports.route(on_event),
        ]
        connect = partial(fleet.connect, record, session.report.ask)
        on_speed = partial(note_speed, session.home, record.setup.target)
        self.link = AgentLink(connect, record.root, routes, self._on_link, self._upgrade, on_speed)
        self.files: BoxFiles = BoxFiles(session, folder, record, self.link, self._failures)
        volume = fleet.volume_path(record)
        self.environment = BoxEnvironment(session, record, self.link, login_node, volume, self.files.before_cell)
        _, overdue_idle_s, _ = record.overdue_s  # as an earlier hub counted it
        self.idle = idle or IdleClock(session, (session.settings.idle or 0) if overdue_idle_s else 0)
        self.guard = Guard(
            session, fleet, record, self.link, self.idle, self._has_work_at_risk, lambda: bool(self.state.postponed)
        )

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def is_gone(self) -> bool:
        return isinstance(self.link.error, BoxGone)

    @property
    def has_new_checkpoint(self) -> bool:
        """Whether its newest checkpoint is another than the session's."""
        return self.state.checkpoint not in (None, self._session.record.head)

    async def start_agent(self, transport: Transport) -> None:
        """Take a machine that has let us in to where its agent answers."""

        async def start(transport: Transport) -> None:
            self.link.adopt(transport)
            await self.environment.install_agent(transport)
            await self.link.open(transport)

        await self._fleet.despite_drops(self.record, self._session.report.ask, transport, start)

    def keep_work_safe(self, *steps: BackgroundStep) -> None:
        """Start the background copying, with any further `steps`."""
        for step in (*steps, BackgroundStep(self._is_home, self._confirm_home)):
            self._tasks.spawn(repeat_when_due(step, self._changes, self.link, self._failures))
        self.files.keep_in_sync()

    def note_checkpoint_is_home(self) -> None:
        self._changes.notify()

    async def is_working(self) -> bool:
        return (await self.link.call(calls.IsWorking())).working

    async def process_names(self, *, only_jobs: bool) -> list[str]:
        """The user's, as far as the box answers. A job is a script, a command of `shell`, or any process at work."""
        with contextlib.suppress(GpuextError, asyncio.TimeoutError):
            if self.link.is_up:
                found = (await within(self.link.call(calls.ListProcesses(measure=only_jobs)), ANSWER_S)).processes
                return list(dict.fromkeys(printable(one.name[:60]) for one in found if one.is_job or not only_jobs))
        return []

    @contextlib.contextmanager
    def being_collected(self) -> Iterator[None]:
        """For a stopped box that runs again only to hand its work over. No limit cuts that short, but a stall does."""
        watching = self._tasks.spawn(self._end_if_stalled())
        self.is_being_collected = True
        try:
            yield
        finally:
            self.is_being_collected = False
            watching.cancel()

    def take_for_gone(self, error: BoxGone) -> None:
        """Another session on the same machine has found it gone."""
        self.link.end(error)
        self._on_link(None)
        self._on_link(error)

    def close(self) -> Transport | None:
        """Hands over the connection, if there is one, for the caller to use and close."""
        self._tasks.cancel()
        self.files.close()
        return self.link.close()

    async def _end_if_stalled(self) -> None:
        began = time.monotonic()
        while time.monotonic() - max(began, self._session.report.progressed_at) < LONGEST_SAVE_S:
            self.link.note(notes.HubIsHere())
            await asyncio.sleep(PRESENCE_EVERY_S)
        self.link.end(BoxStopped(f"Nothing came from it for {format_duration(LONGEST_SAVE_S)}."))

    async def _upgrade(self, transport: Transport, interrupt: bool) -> bool:
        if not await self.environment.replace_agent(transport, interrupt=interrupt):
            return False
        if self.record.guard_ways and not self.is_being_collected:  # its guard still has the earlier release's terms
            await arm(self._session, self._fleet, self.record)
        return True

    def _has_work_at_risk(self) -> bool:
        state = self.state
        has_files = state.files_unsaved or state.files_left or self.files.left_behind
        return bool(state.cell or state.unsaved or state.postponed or self.has_new_checkpoint or has_files)

    def _is_home(self) -> bool:
        """Whether the box has yet to hear that its variables are home. A worker has none."""
        state = self.state
        is_saved = not state.cell and not state.unsaved and state.checkpoint and not self.has_new_checkpoint
        return not state.is_confirmed_home and bool(is_saved or self.record.rank)

    async def _confirm_home(self) -> None:
        """With the laptop away, this lets the guard destroy the box, where it would otherwise keep its disk."""
        if await self._changes.until(lambda: not self._is_home(), CONFIRM_AFTER_S):
            return
        await self.files.flush(quietly, Effort.GLANCE)
        if self.files.left_behind:
            await asyncio.sleep(LONGEST_REST_S)
        elif self._is_home():
            checkpoint = "" if self.record.rank else self.state.checkpoint or ""
            await self.link.call(calls.WorkIsHome(checkpoint))

    def _on_link(self, change: calls.About | BoxGone | None) -> None:
        if isinstance(change, BoxGone):
            if self.record.rank:  # only a head may be started again
                self._tasks.cancel()
            self._on_event(Gone(self.record, change))
            return
        self.link_changed_at = time.monotonic()
        if change:
            self.about = change
            self.files.link_up(change.folder_id)
        self._on_event(LinkUp() if change else LinkDown())

    def take_state(self, state: notes.State) -> None:
        checkpoint = state.checkpoint and slug(state.checkpoint, "")
        left = {printable(name[:300]): printable(why[:200]) for name, why in list(state.files_left.items())[:50]}
        self.state = replace(state, checkpoint=checkpoint, notice=state.notice and state.notice[:80], files_left=left)

    def _on_state(self, state: notes.State) -> None:
        self.take_state(state)
        self._name_not_carried([printable(name[:300]) for name in state.files_not_carried[:50]])
        self.files.note_cell(is_running=bool(state.cell))
        self._changes.notify()
        self._on_event(StateChanged(state.finished, state.succeeded))

    def _name_not_carried(self, names: list[str]) -> None:
        new = some([name for name in names if name not in self.not_carried], 10)
        self.not_carried = names
        if new and self.record.rank:
            self._session.report.warn(
                f"No checkpoint holds a worker's files, so {new} will end with {self.id}. Write into the project there."
            )
        elif new:
            self._session.report.warn(
                f"No checkpoint holds the machine's own folders, so the next box will lack what was written to {new}. "
                "Write results elsewhere, and make such changes in a `%%gpu setup` cell."
            )

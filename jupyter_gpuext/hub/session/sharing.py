"""What a session has to do with the others that `attach --with` has put on its box."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial

from ...link.tasks import polls
from ...model.errors import BoxGone, GpuextError
from ...model.states import AT_REST, BoxState, State
from ...model.text import some
from ...sync.scan.index import Effort
from ..box.lease import Lease
from ..state.records import BoxRecord
from .session import Session

LOOK_EVERY_S = 0.2
#: How long a start waits for another session's release, before it asks whether to rent all the same.
RELEASE_S = 60


@dataclass
class Turns:
    """Who gets or starts the box of one group of sessions, and who waits for that."""

    holder: Session | None = None
    waiting: list[Session] = field(default_factory=list)


class Sharing:
    """For a session that shares no box, each of these does nothing."""

    def __init__(self, session: Session, is_open: Callable[[str], Session | None], turns: dict[str, Turns]) -> None:
        """`is_open` finds a session by its id. `turns` are the hub's, by group."""
        self._session = session
        self._is_open = is_open
        self._turns = turns
        #: By our box and another's, when that was last used before we took in its files and packages.
        self._taken_in: dict[tuple[str, str], float] = {}

    @property
    def others(self) -> list[Session]:
        records = self._session.ledger.sharing_with(self._session.record)
        found = (self._is_open(record.id) for record in records)
        return [one for one in found if one and one.state is not State.ENDED]

    @property
    def lease_to_join(self) -> Lease | None:
        """One with the same project comes first, as its files spare an upload."""
        awake = [one for one in self.others if one.lease and one.lease.is_sound]
        awake.sort(key=lambda one: not self._has_same_project(one))
        return awake[0].lease if awake else None

    async def still_rented(self) -> set[str]:
        """The machines of the others that may be billed though they were given up, after a wait for their release."""
        left: set[str] = set()
        async for _ in polls(RELEASE_S):
            sessions = (one.id for one in self._session.ledger.sharing_with(self._session.record))
            rows = (box for one in sessions for box in self._session.ledger.boxes(one) if box.is_rented)
            left = {box.machine_id for box in rows if box.state is not BoxState.STOPPED and not self._is_used(box)}
            if not left:
                break
        return left

    def _is_used(self, box: BoxRecord) -> bool:
        return any(one.lease and one.lease.box.record.machine_id == box.machine_id for one in self.others)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """To get a box. It comes once no other is getting one, and none is still on one that is going."""
        session = self._session
        turns = self._turns.setdefault(session.record.share, Turns()) if session.record.share else None
        if not turns or turns.holder is session:
            yield
            return
        turns.waiting.append(session)
        try:
            while busy := [one for one in self.others if one not in turns.waiting and _is_letting_go(one)] or (
                [turns.holder] if turns.holder else []
            ):
                session.report.progress(f"Waiting for {some(one.record.name for one in busy)}, on the same box")
                await asyncio.sleep(LOOK_EVERY_S)
        finally:
            turns.waiting.remove(session)
        turns.holder = session
        try:
            yield
        finally:
            turns.holder = None

    async def until_reached(self) -> None:
        """A box of an earlier release has our agent, and can be shared, only once its link is up."""
        lease = self.lease_to_join
        if lease and not lease.box.link.is_up:
            self._session.report.progress(f"Waiting for the link to {lease.box.record.machine_id}")
            with contextlib.suppress(BoxGone):  # its own session deals with that
                await lease.box.link.ready()

    def files_kept_by_others(self, lease: Lease) -> set[str]:
        """Outside the projects, what no checkpoint holds and a session that stays on the machine knows of too."""
        leases = (one.lease for one in self.others if one.lease and one.lease.is_sound and not one.lease.is_leaving)
        beside = (one.box for one in leases if one.box.record.machine_id == lease.box.record.machine_id)
        return {name for box in beside for name in box.state.files_left if name.startswith(("/", "~"))}

    def tell_of_loss(self, machine_id: str, error: BoxGone) -> None:
        """The link of another may take long to find that out."""
        for box in (one.lease.box for one in self.others if one.lease and one.lease.group.is_in_use):
            if box.record.machine_id == machine_id and box.record.can.kind != "host" and not box.is_gone:
                box.take_for_gone(error)

    def note_activity(self, lease: Lease) -> None:
        """The box is idle only when all its sessions are."""
        idle = lease.box.idle
        for other in self.others:
            if other.state is State.STARTING:  # its agent may not be there yet to tell the guard
                idle.note_use()
            elif other.lease and other.lease.box.record.machine_id == lease.box.record.machine_id:
                idle.note_work_of(other.lease.box.idle)

    async def before_cell(self, lease: Lease) -> None:
        """What their cells wrote or installed in the same project is there for ours, as it would be on the laptop."""
        for other in filter(self._has_same_project, self.others):
            theirs = other.lease
            if not theirs or not theirs.is_sound or not theirs.box.link.is_up or other.cell:
                continue
            used_at = theirs.box.idle.used_at
            # The laptop's own path to the project leads to one copy only, which may be theirs.
            is_current = theirs.box.files.engine.knows_box and not theirs.box.files.owes_cell
            if self._taken_in.get((lease.box.id, theirs.box.id)) != used_at or not is_current:
                with contextlib.suppress(GpuextError):  # their trouble is theirs to tell
                    await other.changes.unless(lambda: not theirs.is_sound, self._take_in(theirs))  # noqa: B023
                connect = partial(self._session.fleet.connect, lease.box.record, self._session.report.ask)
                await lease.box.environment.add_what_is_new_on(theirs.box.environment, connect)
                self._taken_in[lease.box.id, theirs.box.id] = used_at

    async def pass_on_limits(self) -> None:
        """After a change of ours: to those that took them over from the box, and to every guard."""
        own = self._session.record.setup
        for other in self.others:
            setup = other.record.setup
            changed = {name: own.settings[name] for name in setup.inherited if name in own.chosen_limits}
            other.configure(replace(setup, settings=setup.settings | changed, flags=setup.flags | changed))
        await asyncio.gather(*(other.lease.send_limits() for other in self.others if other.lease))

    async def _take_in(self, theirs: Lease) -> None:
        await theirs.group.flush(self._session.report.progress, Effort.GLANCE)
        await theirs.box.environment.note_additions()

    def _has_same_project(self, other: Session) -> bool:
        return other.record.setup.folder == self._session.record.setup.folder


def _is_letting_go(session: Session) -> bool:
    if session.state in AT_REST or (session.lease and session.lease.is_sound):
        return False
    return any(box.state is not BoxState.STOPPED for box in session.boxes())

"""Release boxes whose work is safe, and keep at it until each release is confirmed."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from ...link.tasks import Tasks
from ...link.transport import Transport
from ...model.api import Ask, nobody
from ...model.errors import GpuextError
from ...model.states import AWAKE, BoxState, State
from ...model.text import with_reasons
from ...providers.cloud import NeverListed
from ...providers.emulated_stop.background_copy import NotKept
from ...retry import Backoff
from ..billing.limits import limit_reached
from ..billing.watchdog_rules import Counts, gives_up_on_copy
from ..billing.worst_case import away_s
from ..checkpoints.saved import SavedCheckpoints
from ..state.context import SessionContext
from ..state.events import waiting_caller
from ..state.link_speeds import ASSUMED_BYTES_PER_S, last_speed
from ..state.records import UNSEEN_WORK, BoxRecord
from .fleet import Fleet
from .shared_machine import is_held_by_others, stranded_by_others

#: The first and the longest wait before a release is tried again. A host of the user's own costs nothing, and may
#: lock an account that is tried too often.
RENTED_RETRY_S = (5, 60)
HOST_RETRY_S = (60, 600)
#: A box that takes this long to build again keeps its disk when it sleeps.
SLOW_REBUILD_S = 120
#: So much is not sent over the laptop's link again, however fast that is.
LARGE_UPLOAD_BYTES = 1_000_000_000


class Releases:
    """Stops or destroys a session's boxes, and tries again in the background until the provider confirms it."""

    def __init__(
        self,
        session: SessionContext,
        checkpoints: SavedCheckpoints,
        fleet: Fleet,
        run_if_free: Callable[[Callable[[], Awaitable[None]]], Awaitable[bool]],
    ) -> None:
        """`run_if_free` does its work only while no box of the session is on its way up or down."""
        self.session = session
        self._checkpoints = checkpoints
        self._fleet = fleet
        self._run_if_free = run_if_free
        self._retries = Tasks()
        self._attempting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._problems = {box.id: _as_found(box) for box in self.session.boxes() if box.is_rented and _as_found(box)}
        self._never_listed: set[str] = set()
        self._announced: set[str] = set()
        self._upload_bytes: dict[str, int] = {}
        self._not_kept_at: dict[str, float] = {}
        if session.state is State.RECOVERING:
            self._spare_uncollected()

    @property
    def is_pending(self) -> bool:
        return bool(self._retries)

    @property
    def problem(self) -> str | None:
        return " ".join(self._problems.values()) or None

    @property
    def unconfirmed(self) -> list[str]:
        """The rented boxes that may still be billed, although a release was tried."""
        if not self._problems:
            return []
        return [box.id for box in self.session.boxes() if box.id in self._problems and box.is_rented]

    async def release(self, box: BoxRecord, *, keep_disk: bool, transport: Transport | None = None) -> bool:
        """The caller holds the lock. A failure is reported, and tried again in the background."""
        if keep_disk and box.is_rented and box.state is BoxState.RUNNING:
            box.keep_until = self._worth_keeping_until(box)
        if problem := await self._attempt(box, self.session.report.ask, keep_disk, transport):
            if not self._announce_once(box, problem):
                # A command may go on for long, or be interrupted before its warnings show.
                report = self.session.report
                (report.notice if box.is_rented and waiting_caller() else report.warn)(problem)
            self.finish_unfinished(at_once=False)
        return not problem

    async def retry_now(self) -> None:
        """The caller holds the lock, and has the user's word, which strays need too."""
        await self._release_all([box for box in self.session.boxes() if box.is_stray] or self._unfinished())

    async def retry_leaving(self) -> None:
        """The caller holds the lock, and is about to come onto a shared machine that it may not have left yet."""
        await self._release_all([box for box in self._unfinished() if box.machine])

    async def still_rented(self) -> list[str]:
        """The caller holds the lock. Boxes that exist and should not, after one more try."""
        await self._release_all(
            [box for box in self._unfinished() if box.is_rented and box.id not in self._never_listed]
        )
        return [box for box in self.unconfirmed if box not in self._never_listed]

    async def destroy_stopped(self, purpose: str) -> bool:
        """Returns whether none is left. One that holds the only copy of a file needs consent."""
        report = self.session.report
        none_left = True
        for box in self.session.boxes():
            if box.state not in (BoxState.STOPPED, BoxState.STOPPING):
                continue
            place = f"on {box.id}" if box.price_per_hour else f"in {box.root} on {box.setup.target}"
            loss = f"These files exist only {place}: {with_reasons(box.stranded)}."
            if box.stranded and not await report.confirm(f"{loss} Lose them by {purpose}?"):
                report.warn(f"{loss} It was kept.")
                none_left = False
            else:
                await self.release(box, keep_disk=False)
        return none_left

    async def settle_changed_disk(self, box_id: str) -> None:
        """For a stopped box that its provider has deleted, or has started by itself, as for a bid that wins."""
        await self._run_if_free(partial(self._settle_disk, box_id))

    def note_upload(self, box: BoxRecord, size: int) -> None:
        """Before its release: the bytes of files that another box would need from the laptop."""
        self._upload_bytes = {box.id: size}

    def note_stray(self, box: BoxRecord) -> None:
        self._problems[box.id] = _as_found(box)
        self.session.report.announce("stray", self._problems[box.id])

    def finish_unfinished(self, *, at_once: bool = True) -> None:
        if not self._retries and self._unfinished():
            self._retries.spawn(self._retry(at_once=at_once))

    def forget_keys_if_done(self) -> None:
        session = self.session
        if session.state is State.ENDED and not session.boxes() and session.ledger.is_on_disk:
            self._fleet.environs.forget(session.record.id)

    def _unfinished(self) -> list[BoxRecord]:
        def is_settled(box: BoxRecord) -> bool:
            if box.state is BoxState.RUNNING:
                return box.is_stray or self.session.state in AWAKE
            return box.state is BoxState.STOPPED and not box.has_expired(self.session.ledger.clock.now())

        return [box for box in self.session.boxes() if not is_settled(box)]

    def _spare_uncollected(self) -> None:
        """The last hub ended between losing a box and noting what may be on its disk."""
        for box in self.session.boxes():
            if box.state is BoxState.RUNNING and box.was_set_up and not box.stranded and box.can_keep_disk:
                box.note_left(dict(UNSEEN_WORK), self.session.record.head)
                self.session.ledger.save_box(box)

    def _worth_keeping_until(self, box: BoxRecord) -> float | None:
        """A group would wait for its slowest node."""
        session = self.session
        keep_s = self.session.settings.keep_disk
        if keep_s is None or box.group or session.state is State.ENDED or limit_reached(session):
            return None
        saved = self._checkpoints.find(session.record.head)
        speed = last_speed(session.home, box.setup.target) or ASSUMED_BYTES_PER_S
        variables = saved.bytes if saved and not saved.store else 0
        is_wanted = "keep_disk" in session.record.setup.flags or is_dear_to_rebuild(
            box, self._upload_bytes.get(box.id, 0), variables, speed
        )
        return session.ledger.clock.now() + keep_s if is_wanted else None

    def _announce_once(self, box: BoxRecord, problem: str) -> bool:
        is_news = box.is_rented and box.id not in self._announced
        if is_news:
            self._announced.add(box.id)
            self.session.report.announce("release_failed", problem, at_once=bool(waiting_caller()))
        return is_news

    async def _release_all(self, boxes: list[BoxRecord]) -> None:
        for box in boxes:
            await self.release(box, keep_disk=_is_to_be_kept(box))

    async def _attempt_unasked(self, *, doomed: bool) -> None:
        for box in self._unfinished():
            if _is_doomed(box) == doomed and (problem := await self._attempt(box, nobody, _is_to_be_kept(box))):
                self._announce_once(box, problem)

    async def _settle_disk(self, box_id: str) -> None:
        box = self.session.ledger.box(box_id)
        if not box or box.state is not BoxState.STOPPED:
            return
        state = await self._fleet.look(box)
        if is_held_by_others(self.session.ledger, box):
            return
        if state == "ending":
            lost = f" Lost with it: {with_reasons(box.stranded)}." if box.stranded else ""
            self.session.report.warn(f"The disk of {box.id} is gone from {box.offer.provider}.{lost}")
            await self.release(box, keep_disk=False)
        elif state == "running":
            self.session.report.warn(f"{box.id} was stopped, and runs again. It is stopped once more.")
            self.session.ledger.note_running(box, BoxState.STOPPING)
            await self.release(box, keep_disk=True)

    async def _retry(self, *, at_once: bool) -> None:
        for_rented = Backoff(*RENTED_RETRY_S)
        for_hosts = Backoff(*HOST_RETRY_S)
        while left := self._unfinished():
            if not at_once:
                await asyncio.sleep((for_rented if any(box.is_rented for box in left) else for_hosts).next())
            at_once = False
            # Nothing takes up a rented box that is being destroyed, so a slow provider need not hold up the cells.
            await self._attempt_unasked(doomed=True)
            await self._run_if_free(partial(self._attempt_unasked, doomed=False))
        self.forget_keys_if_done()

    async def _attempt(
        self, box: BoxRecord, ask: Ask, keep_disk: bool, transport: Transport | None = None
    ) -> str | None:
        """Returns the problem, which `status` also shows until an attempt succeeds."""
        session = self.session
        record = self.session.record
        box.setup.context.environ = record.setup.context.environ
        async with self._attempting[box.id]:
            had_problem = self._problems.get(box.id)
            try:
                if any(other.id == box.id for other in session.boxes()):
                    await self._release_within_bounds(box, ask, keep_disk, transport)
                self._problems.pop(box.id, None)
            except (GpuextError, OSError) as error:
                (self._never_listed.add if isinstance(error, NeverListed) else self._never_listed.discard)(box.id)
                where = f"{box.label} on {box.offer.provider}, which may be billed" if box.is_rented else box.root
                self._problems[box.id] = (
                    f"The release of {box.id} ({where}) is not confirmed, and will be tried again. {error}"
                )
        if had_problem or self._problems or (record.problem and not self._unfinished()):
            session.note_problem(self.problem)
            session.save()
        return self._problems.get(box.id)

    async def _release_within_bounds(
        self, box: BoxRecord, ask: Ask, keep_disk: bool, transport: Transport | None
    ) -> None:
        """A box whose work cannot be put away is held, and then destroyed, like one that has no way to keep it."""
        session = self.session
        began = time.monotonic()
        try:
            await self._fleet.release(box, ask, keep_disk=keep_disk, transport=transport)
        except NotKept as error:
            stranded = stranded_by_others(session.ledger, box) | box.stranded
            if stranded and not await self._has_held_long_enough(box, began):
                raise
            await self._fleet.release(box, ask, keep_disk=False, spares_others=False)
            if stranded:
                lost = f"{box.id} could not be held any longer, and was destroyed. {error}"
                session.report.announce("release_failed", f"{lost} Lost with it: {with_reasons(stranded)}.")
        self._not_kept_at.pop(box.id, None)

    async def _has_held_long_enough(self, box: BoxRecord, attempt_began: float) -> bool:
        """Only the time from one failure to the next counts, so none in which the laptop slept or was offline."""
        session = self.session
        now = time.monotonic()
        seconds = now - max(self._not_kept_at.get(box.id, now), attempt_began - max(RENTED_RETRY_S))
        self._not_kept_at[box.id] = now
        is_spent = bool(limit_reached(session))
        spent_s, idle_s, silent_s = box.overdue_s
        box.note_overdue((spent_s + seconds) * is_spent, idle_s, silent_s + seconds)
        session.ledger.save_box(box)
        is_over = gives_up_on_copy(
            Counts(*box.overdue_s),
            is_spent=is_spent,
            away_s=away_s(session.setup_in_force),
            guard_s=box.can.ending_s * box.is_guarded,
        )
        # The copy may have failed because the guard has made its own, and ended the machine.
        return is_over and await self._fleet.look(box) in ("running", "booting", "failed")


def is_dear_to_rebuild(box: BoxRecord, file_bytes: int, variable_bytes: int, bytes_per_s: float) -> bool:
    """A stopped spot box would hardly get its GPU back. Some others need a copy and a new machine, which take long."""
    files_s = file_bytes / bytes_per_s
    is_large = file_bytes >= LARGE_UPLOAD_BYTES or files_s >= SLOW_REBUILD_S
    if box.offer.spot or box.can.storage_apart == "always":
        return is_large and box.keeps_work_apart
    return is_large or max(box.set_up_s, files_s) + variable_bytes / bytes_per_s >= SLOW_REBUILD_S


def _is_doomed(box: BoxRecord) -> bool:
    return box.state is BoxState.DESTROYING and box.is_rented


def _is_to_be_kept(box: BoxRecord) -> bool:
    return box.state not in (BoxState.CREATING, BoxState.DESTROYING) and not box.is_stray


def _as_found(box: BoxRecord) -> str:
    """What there is to say of a box before this hub has tried anything."""
    where = f"{box.label} on {box.offer.provider}"
    if box.state in (BoxState.STOPPING, BoxState.DESTROYING):
        return f"The release of {box.id} ({where}, which may be billed) is not confirmed, and will be tried again."
    stray = f"{where} is billed, and has this laptop's label, but the ledger lacks it. `down {box.id}` destroys it."
    return stray * box.is_stray

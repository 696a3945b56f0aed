"""Release boxes whose work is safe, and keep at it until each release is confirmed."""

from __future__ import annotations

import asyncio
from collections import defaultdict

from ..link.tasks import Tasks
from ..link.transport import Transport
from ..model.api import Ask, nobody
from ..model.errors import GpuextError
from ..model.states import AWAKE, BoxState, State
from ..providers.cloud import NeverListed
from .events import waiting_caller
from .fleet import Fleet
from .records import UNSEEN_WORK, BoxRecord
from .session import Session

#: A host of the user's own costs nothing, and may lock an account that knocks too often.
FIRST_RETRY_S, FIRST_RENTED_RETRY_S = 60, 5
LONGEST_RETRY_S, LONGEST_RENTED_RETRY_S = 600, 60
#: A box that takes this long to build again keeps its disk when it sleeps.
SLOW_REBUILD_S = 120
#: What a laptop is taken to upload.
UPLOAD_BYTES_PER_S = 10e6


class Disposal:
    def __init__(self, session: Session, fleet: Fleet, lock: asyncio.Lock) -> None:
        """`lock` is the supervisor's: while it is free, no box is on its way up or down."""
        self._session, self._fleet, self._lock = session, fleet, lock
        self._retries = Tasks()
        self._attempting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._problems = {box.id: _as_found(box) for box in self._boxes() if box.is_rented and _as_found(box)}
        self._never_listed: set[str] = set()
        self._announced: set[str] = set()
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
        return [box.id for box in self._boxes() if box.id in self._problems and box.is_rented]

    async def release(self, box: BoxRecord, *, keep_disk: bool, transport: Transport | None = None) -> bool:
        """The caller holds the lock. A failure is reported, and tried again in the background."""
        if keep_disk and box.is_rented and box.state is BoxState.RUNNING:
            box.keep_until = self._worth_keeping_until(box)
        if problem := await self._attempt(box, self._session.report.ask, keep_disk, transport):
            if not self._announce_once(box, problem):
                # A command may go on for long, or be interrupted before its warnings show.
                report = self._session.report
                (report.notice if box.is_rented and waiting_caller() else report.warn)(problem)
            self.finish_unfinished(FIRST_RENTED_RETRY_S if box.is_rented else FIRST_RETRY_S)
        return not problem

    async def retry_now(self) -> None:
        """The caller holds the lock, and has the user's word, which strays need too."""
        await self._release_all([box for box in self._boxes() if box.is_stray] or self._unfinished())

    async def still_rented(self) -> list[str]:
        """The caller holds the lock. Boxes that exist and should not, after one more try."""
        await self._release_all(
            [box for box in self._unfinished() if box.is_rented and box.id not in self._never_listed]
        )
        return [box for box in self.unconfirmed if box not in self._never_listed]

    def note_stray(self, box: BoxRecord) -> None:
        self._problems[box.id] = _as_found(box)
        self._session.report.announce("stray", self._problems[box.id])

    def finish_unfinished(self, delay_s: float = 0) -> None:
        if not self._retries and self._unfinished():
            self._retries.spawn(self._retry(delay_s))

    def forget_keys_if_done(self) -> None:
        session = self._session
        if session.state is State.ENDED and not session.ledger.boxes(session.record.id):
            self._fleet.environs.forget(session.record.id)

    def _boxes(self) -> list[BoxRecord]:
        return self._session.ledger.boxes(self._session.record.id)

    def _unfinished(self) -> list[BoxRecord]:
        def is_settled(box: BoxRecord) -> bool:
            if box.state is BoxState.RUNNING:
                return box.is_stray or self._session.state in AWAKE
            return box.state is BoxState.STOPPED and not box.has_expired(self._session.ledger.clock.now())

        return [box for box in self._boxes() if not is_settled(box)]

    def _spare_uncollected(self) -> None:
        """The last hub ended between losing a box and noting what may be on its disk."""
        for box in self._boxes():
            if box.state is BoxState.RUNNING and box.was_set_up and not box.stranded and box.can_keep_disk:
                box.stranded = dict(UNSEEN_WORK)
                box.lost_at = self._session.record.head
                self._session.ledger.save_box(box, box.state)

    def _worth_keeping_until(self, box: BoxRecord) -> float | None:
        """A stopped spot box would hardly get its GPU back, and a group waits for its slowest node."""
        session, keep_s = self._session, self._session.settings.keep_disk
        if keep_s is None or box.group or session.state is State.ENDED or session.limit_reached():
            return None
        saved = session.vault.find(session.record.head)
        is_slow = box.set_up_s + (saved.bytes if saved else 0) / UPLOAD_BYTES_PER_S >= SLOW_REBUILD_S
        is_wanted = "keep_disk" in session.record.setup.flags or (is_slow and not box.offer.spot)
        return session.ledger.clock.now() + keep_s if is_wanted else None

    def _announce_once(self, box: BoxRecord, problem: str) -> bool:
        if is_news := box.is_rented and box.id not in self._announced:
            self._announced.add(box.id)
            self._session.report.announce("release_failed", problem, at_once=bool(waiting_caller()))
        return is_news

    async def _release_all(self, boxes: list[BoxRecord]) -> None:
        for box in boxes:
            await self.release(box, keep_disk=_is_to_be_kept(box))

    async def _attempt_unasked(self, box: BoxRecord) -> None:
        if problem := await self._attempt(box, nobody, _is_to_be_kept(box)):
            self._announce_once(box, problem)

    async def _retry(self, delay_s: float) -> None:
        while True:
            await asyncio.sleep(delay_s)
            # Nothing takes up a rented box that is being destroyed, so a slow provider need not hold up the cells.
            for box in self._unfinished():
                if _is_doomed(box):
                    await self._attempt_unasked(box)
            if not self._lock.locked():
                async with self._lock:
                    for box in self._unfinished():
                        if not _is_doomed(box):
                            await self._attempt_unasked(box)
            if not (left := self._unfinished()):
                self.forget_keys_if_done()
                return
            if any(box.is_rented for box in left):
                delay_s = min(max(2 * delay_s, FIRST_RENTED_RETRY_S), LONGEST_RENTED_RETRY_S)
            else:
                delay_s = min(max(2 * delay_s, FIRST_RETRY_S), LONGEST_RETRY_S)

    async def _attempt(
        self, box: BoxRecord, ask: Ask, keep_disk: bool, transport: Transport | None = None
    ) -> str | None:
        """Returns the problem, which `status` also shows until an attempt succeeds."""
        session, record = self._session, self._session.record
        box.setup.context.environ = record.setup.context.environ
        async with self._attempting[box.id]:
            had_problem = self._problems.get(box.id)
            try:
                if any(other.id == box.id for other in session.ledger.boxes(record.id)):
                    await self._fleet.release(box, ask, keep_disk=keep_disk, transport=transport)
                self._problems.pop(box.id, None)
            except (GpuextError, OSError) as error:
                (self._never_listed.add if isinstance(error, NeverListed) else self._never_listed.discard)(box.id)
                where = f"{box.label} on {box.offer.provider}, which may be billed" if box.is_rented else box.root
                self._problems[box.id] = (
                    f"The release of {box.id} ({where}) is not confirmed, and will be tried again. {error}"
                )
        if had_problem or self._problems or (record.problem and not self._unfinished()):
            record.problem = self.problem
            session.save()
        return self._problems.get(box.id)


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

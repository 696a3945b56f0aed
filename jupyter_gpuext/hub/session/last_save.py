"""The save before a box goes: bring its work home, leave it on a disk that is kept, or ask before losing it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import Callable, Coroutine

from ...checkpoint.storage.contents import postponed_in
from ...model.errors import BoxGone, GpuextError, Refused, needs_consent
from ...model.text import some, with_reasons
from ...model.units import format_duration
from ...protocol.calls import PrepareForStop
from ...protocol.own_files import Park, SaveFiles
from ..billing.limits import limit_reached
from ..checkpoints.saved import NoRoom
from ..state.events import waiting_caller
from ..state.records import LEFT_ON_DISK
from .away_work import take_from_lost_box
from .losses import Losses
from .session import Session

#: A copy is weighed against keeping the disk for so long.
NIGHT_S = 12 * 3600
#: A shorter copy is always made, since a start of the box takes as long.
SHORT_COPY_S = 120
#: A copy's pace is believed after this long.
PACE_KNOWN_S = 5


class LastSave:
    """Makes sure that releasing the session's box loses nothing that the user has not agreed to lose."""

    def __init__(self, session: Session, losses: Losses, *, leaving: bool, unasked: bool, for_laptop: bool) -> None:
        assert session.lease
        self._session = session
        self._report = session.report
        self._lease = session.lease
        self._box = session.lease.box
        self._losses = losses
        self._may_ask = not unasked
        self._for_laptop = for_laptop
        self._is_leaving = leaving
        #: While it waits, nothing calls off the end that it asked for.
        self._leaving_caller = waiting_caller() if leaving and not unasked else None
        #: What was already waiting when the user asked for the release does not call it off.
        self._may_be_called_off = unasked
        self._superseded: list[str] = []
        self._postponed: dict[str, str] = {}
        self._only_there: dict[str, str] = {}
        #: What to tell the user once the release is sure.
        self._warnings: list[str] = []
        self.keeps_disk = not leaving and self._box.record.can_keep_disk

    def note_box_is_wanted(self) -> None:
        self._may_be_called_off = True
        self._session.changes.notify()

    async def run(self, is_wake_waiting: Callable[[], bool], *, has_checkpoint: bool) -> bool:
        """Returns whether the box may go. Raises `Refused` if work would be lost."""
        session = self._session
        record = self._box.record

        def is_called_off() -> bool:
            has_come = self._may_be_called_off and (session.requests.cell_waiting or is_wake_waiting())
            is_insisted_on = self._leaving_caller and not self._leaving_caller.hung_up
            return has_come and not is_insisted_on and not limit_reached(session)

        try:
            if not await session.changes.unless(is_called_off, self._save_and_list_processes(has_checkpoint)):
                self._report.end_progress()
                self._report.log("The release was called off")
                if self._may_ask:
                    raise Refused("That was called off, as a cell or `wake` asked for the box meanwhile.")
                return False
        except BoxGone as error:
            await take_from_lost_box(session, self._lease)
            self._report.warn(self._losses.describe(self._lease, str(error), has_disk=record.outlasts(error)))
            self.keeps_disk = bool(record.stranded) or (self.keeps_disk and record.can.is_queued)
        for text in self._warnings:
            self._report.warn(text)
        session.ledger.save_box(record)  # a later hub must know what is stranded there
        return True

    async def _save_and_list_processes(self, has_checkpoint: bool) -> None:
        """It may be cancelled at any point."""
        await self._save(has_checkpoint)
        await self._see_to_spare_copy()
        ended = await self._box.process_names(only_jobs=False)
        if ended:
            self._warnings.insert(0, self._session.mask(f"These processes were ended with the box: {some(ended, 10)}."))

    async def _save(self, has_checkpoint: bool) -> None:
        if not await self._despite_failure(self._checkpoint(has_checkpoint)):
            return
        # A stop would not keep them either, as they are in memory alone.
        if self._postponed and not (self.keeps_disk and not self._may_ask and limit_reached(self._session)):
            await self._agree(f"These variables could not be saved for now: {with_reasons(self._postponed)}.")
        elif self._postponed:
            self._report.warn(f"Not saved: {with_reasons(self._postponed)}.")
        if await self._despite_failure(self._secure()) and self._only_there and not self.keeps_disk:
            await self._agree(f"These files exist only on the box: {with_reasons(self._only_there)}.")

    async def _see_to_spare_copy(self) -> None:
        """It only saves time, so no limit and no preemption waits for it."""
        box = self._box
        if not box.link.is_up or limit_reached(self._session) or box.state.notice:
            return
        if self._is_leaving and self._may_ask:
            await self._lease.spare_copy.discard()
        elif not (self._is_leaving or box.record.stranded):
            await self._lease.spare_copy.leave(box.files.entries)

    async def _despite_failure(self, step: Coroutine[None, None, None]) -> bool:
        """Returns False if it failed, and the user has agreed to that."""
        try:
            await step
        except BoxGone:
            raise
        except (GpuextError, OSError) as error:
            await self._agree(f"The box's newest work could not be saved. {error}")
            return False
        return True

    async def _agree(self, trouble: str) -> None:
        if not self._may_ask or not await self._report.confirm(f"{trouble} Release it anyway, and lose that?"):
            raise needs_consent(f"{trouble} The box was kept.", "Put that right, or add --yes to release it anyway.")
        self._report.warn(f"{trouble} It was released anyway.")

    async def _checkpoint(self, is_made: bool) -> None:
        await self._session.stop_cell()
        self._superseded = self._losses.superseded.finished()
        if not is_made:
            self._postponed = postponed_in(await self._lease.saver.checkpoint_now())
        else:
            await self._box.link.call(SaveFiles())

    async def _secure(self) -> None:
        try:
            why = await self._copy_unless_dear()
        except (NoRoom, OSError) as error:
            is_full = isinstance(error, NoRoom) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
            if not (is_full and self.keeps_disk):
                raise
            why = str(error) if isinstance(error, NoRoom) else f"The laptop cannot take it: {error.strerror}."
        await (self._leave_on_disk(why) if why else self._finish())

    async def _copy_unless_dear(self) -> str | None:
        """Returns why it gave the copy up, if it did."""
        collect = self._lease.saver.collect(self._report.progress, thorough=True, for_laptop=self._for_laptop)
        copying = asyncio.ensure_future(collect)
        try:
            while not (await asyncio.wait([copying], timeout=1))[0]:
                if why := self._too_dear():
                    return why
            copying.result()
        finally:
            if copying.cancel():
                await asyncio.wait([copying])
        return None

    def _too_dear(self) -> str | None:
        """A stopped spot box would hardly get its GPU back, and a group has work on several disks."""
        record = self._box.record
        left_s = self._lease.saver.copy_left_s(PACE_KNOWN_S)
        if not (self.keeps_disk and record.is_rented) or record.offer.spot or record.group or left_s < SHORT_COPY_S:
            return None
        copy = float(record.price_per_hour) * left_s / 3600
        night = float(record.offer.stopped_per_hour) * NIGHT_S / 3600
        if copy <= night:
            return None
        return (
            f"Bringing it home would take {format_duration(left_s)} and cost {copy:.2f} USD, "
            f"against {night:.2f} USD to keep the disk for {format_duration(NIGHT_S)}."
        )

    async def _leave_on_disk(self, why: str) -> None:
        box = self._box
        head = self._session.record.head
        await self._park_own_files()
        await box.link.call(PrepareForStop())
        with contextlib.suppress(OSError):  # then that stays on the disk too
            await box.files.engine.make_durable()
            await self._session.output.drain(box)
        left = [f"checkpoint {box.state.checkpoint}"] * (box.state.checkpoint != head) + ["the last files"]
        box.record.note_left(dict.fromkeys(left, LEFT_ON_DISK) | self._lease.only_on_boxes, head)
        self._warnings.append(
            f"The newest work stays on the disk of {box.id}, and comes home after the next wake. {why}"
        )

    async def _finish(self) -> None:
        session = self._session
        box = self._box
        group = self._lease.group
        await self._lease.finish_open_files(may_close_kernel=True)
        if session.folder.is_missing:
            self._only_there = await box.files.rescue_the_rest(self._report.progress)
            session.folder.tell_problem()
        await box.files.engine.make_durable()
        if not group.left_behind:
            await self._losses.superseded.destroy(self._superseded)
        await session.output.drain(box)
        await self._park_own_files()
        box.record.note_left(self._lease.only_on_boxes, session.record.head)
        if self._only_there and (self.keeps_disk or not self._may_ask):  # the laptop had them, so they keep no box
            self._report.warn(
                f"Not saved there, of the files that the box got from the laptop: {some(self._only_there)}."
            )
            self._only_there = {}
        self._only_there |= self._lease.only_on_boxes

    async def _park_own_files(self) -> None:
        left = self._lease.own_files_left
        if left and self.keeps_disk:
            self._report.progress("Putting aside the files that no checkpoint holds")
            await self._box.link.call(Park())
            self._warnings.append(f"The disk of {self._box.id} is kept, as only it has {with_reasons(left)}.")

"""Lets a box write to the session's bucket or volume by itself, and keeps the bucket's description current."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time

from ...link.tasks import Tasks
from ...model.errors import BoxGone, GpuextError, Unreachable
from ...model.units import format_duration
from ...protocol.away_copy import PACKS, AllowCopy, WorkIsStored
from ..billing.worst_case import away_s
from ..checkpoints.away_copies import FORMAT_VERSION, Description, Writer
from ..checkpoints.buckets import Bucket
from ..checkpoints.saved import SavedCheckpoints
from ..setup.packages import additions_file
from ..state.context import SessionContext
from .box import Box

#: No kind of bucket signs an address for longer.
LONGEST_S = 7 * 86400
RENEW_S = 1800
#: Beyond `--away`: the time between two renewals, and for the box's last save.
MARGIN_S = 3600
ON_VOLUME = "gpuext-away"


def allowed_s(session: SessionContext) -> float:
    return min((away_s(session.setup_in_force) or LONGEST_S) + MARGIN_S, LONGEST_S)


class AwayCopy:
    """The hub's side of it, for one box."""

    def __init__(self, session: SessionContext, checkpoints: SavedCheckpoints, box: Box, volume: str | None) -> None:
        self._session = session
        self._checkpoints = checkpoints
        self._box = box
        self._folder = volume and f"{volume}/{ON_VOLUME}/{session.record.id}-{box.id}"
        self._renewing = Tasks()
        self._lock = asyncio.Lock()
        self._trouble = ""

    @property
    def _bucket(self) -> Bucket | None:
        address = self._session.settings.store
        return self._checkpoints.buckets.at(address) if address else None

    def keep_allowed(self) -> None:
        """Again after each new link or setting, as the agent may have restarted."""
        self._renewing.cancel()
        if self._session.settings.store or self._folder:
            self._renewing.spawn(self._renew())

    def close(self) -> None:
        self._renewing.cancel()

    async def note_work_is_stored(self) -> None:
        """When a checkpoint and all files have come from the box."""
        if self._box.id in self._checkpoints.away.writers:
            await self._tell(is_new_round=True)

    async def allow(self) -> None:
        if self._session.settings.store or self._folder:
            await self._tell(is_new_round=False)

    async def _renew(self) -> None:
        while True:
            with contextlib.suppress(BoxGone, Unreachable):
                await self.allow()
            await asyncio.sleep(RENEW_S)

    async def _tell(self, *, is_new_round: bool) -> None:
        try:
            async with self._lock:
                if not is_new_round:
                    await self._allow()
                await self._describe(is_new_round=is_new_round)
        except (BoxGone, Unreachable):
            raise
        except (GpuextError, OSError) as error:
            if str(error) != self._trouble:
                self._trouble = str(error)
                self._session.report.log(f"The store may lack work that is done while the laptop is away. {error}")

    async def _allow(self) -> None:
        session = self._session
        away = self._checkpoints.away
        known = away.writers.get(self._box.id)
        folder = known.folder if known else f"{self._box.id[:30]}-{secrets.token_hex(3)}"
        if bucket := self._bucket:
            place = str(bucket.address)
            call = AllowCopy(await bucket.sign_for_box(folder, PACKS + 1, allowed_s(session)), bucket.headers)
            terms = f"{bucket.box_folder(folder)} in {place}, for {format_duration(allowed_s(session))}"
        else:
            place = terms = str(self._folder)
            call = AllowCopy([f"{place}/{number}" for number in range(PACKS + 1)], {})
        if not known or known.place != place or known.is_lost:
            away.writers[self._box.id] = Writer(place, folder, known.round if known else 0)
            away.write(session.dir)
            session.report.log(f"While the laptop is away, {self._box.id} writes its work to {terms}")
        await self._box.link.call(call)

    async def _describe(self, *, is_new_round: bool) -> None:
        session = self._session
        checkpoints = self._checkpoints
        away = checkpoints.away
        bucket = self._bucket
        writer = away.writers[self._box.id]
        info = checkpoints.find(session.record.head)
        head = info.id if info and (not bucket or info.store == str(bucket.address)) else None
        number = writer.round + is_new_round
        if bucket:  # first, as the box then empties its own copy
            manifest = checkpoints.store.manifest(head) if head else None
            located = {one: away.located[one] for one in (manifest.chunks if manifest else ()) if one in away.located}
            path = additions_file(session)
            additions = path.read_text("utf-8") if path.exists() else None
            text = manifest.encode().decode() if manifest else None
            name = session.record.name
            # The round before, since the box may never hear of this one.
            description = Description(
                FORMAT_VERSION, name, time.time(), self._box.id, writer.folder, writer.round, text, located, additions
            )
            if manifest or not info:
                await bucket.describe(description.encode())
        await self._box.link.call(WorkIsStored(number, head))
        if (number, session.record.head) != (writer.round, writer.head):
            writer.round = number
            writer.head = session.record.head
            away.write(session.dir)

"""Get a session a box that lets us in and is what was sold, trying offer after offer."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

from ..link.shell import Shell
from ..link.tasks import together, uninterrupted
from ..link.transport import Transport
from ..model.errors import BoxGone, GpuextError, Refused, UsageError
from ..model.states import BoxState
from ..model.text import printable, some, with_reasons
from ..model.units import format_price
from ..providers import first_stage
from ..providers.cloud import NeverListed
from . import guarding, health
from .disposal import Disposal
from .fleet import Fleet
from .group import collect_stopped_workers
from .laptop_settings import LaptopSettings
from .records import BoxRecord
from .session import Session
from .shortlist import Shortlist
from .workshop import Workshop

#: Boxes that were paid for and turned out useless. After so many, the fault is more likely on our side.
MAX_DUDS = 3


class Launch:
    """Whatever happens, it leaves no box but the one that it returns, and its workers. The caller holds the lock."""

    def __init__(self, session: Session, fleet: Fleet, disposal: Disposal) -> None:
        self._session, self._report, self._fleet, self._disposal = session, session.report, fleet, disposal
        #: The one on its way up.
        self.box: BoxRecord | None = None
        self.had_disk = self._has_first_stage = False
        self.workshop: Workshop | None = None
        #: By box, the connections to the other nodes of the one that is returned.
        self.to_workers: dict[str, Transport] = {}

    async def run(self, shortlist: Shortlist, *, is_recovery: bool = False) -> tuple[BoxRecord, Transport]:
        record = self._session.record
        if left := await self._disposal.still_rented():
            doubt = f"{some(left)} may still be billed."
            if not await self._report.confirm(f"{doubt} Get another box all the same?"):
                raise Refused(f"{doubt} Try again later, or add --yes to `attach` or `wake` to get another box.")
        await collect_stopped_workers(self._session, self._fleet, self._disposal)
        stopped = self._fleet.stopped_box(record.id, record.setup)
        # A rented box that has just been lost would hardly start. A cluster's disk goes with any of its nodes.
        if stopped and (stopped.can.is_queued or not is_recovery) and (transport := await self._restart(stopped)):
            self.had_disk = True
            await self._add_workers(stopped, transport, shortlist)
            return stopped, transport
        if volume := self._fleet.pins.find(record.id, record.setup.settings.get("volume", "")):
            shortlist.keep_to(volume)
        duds, told = 0, ""
        while True:
            offer = await shortlist.best(self._report)
            if rents := self._fleet.providers[offer.provider].capabilities.rents:
                if reason := self._session.limit_reached():  # others may have spent the cap while this one waited
                    raise Refused(reason)
                if problem := LaptopSettings.of(self._session.home.config_file).problem:
                    raise Refused(f"Nothing was rented, as the monthly cap is not known. {problem}")
                away = await shortlist.away_line(offer)
                self._report.notice(f"Renting {shortlist.describe(offer)}." + f" {away}" * (away != told))
                told = away
            self._has_first_stage = rents and await shortlist.can_end_itself(offer)
            box = self.box = self._fleet.reserve(record.id, record.setup, offer, shortlist.on_demand_price(offer))
            boxes = [box, *self._reserve_workers(box)]
            try:
                self.to_workers = await self._bring_up_all(boxes, shortlist)
                return box, self.to_workers.pop(box.id)
            except BaseException as error:
                was_billed = any(map(self._may_exist, boxes)) and not isinstance(error, NeverListed)
                is_released = await uninterrupted(self._release_all(boxes))
                if not rents or not isinstance(error, GpuextError) or isinstance(error, UsageError):
                    raise
                if not is_released and (box.group or not isinstance(error, NeverListed)):
                    left = [one.id for one in boxes if one.state is not BoxState.DESTROYED]
                    raise Refused(
                        f"{error} No other box is rented while {some(left)} may exist. Try again later."
                    ) from None
                if (duds := duds + was_billed) == MAX_DUDS:
                    raise Refused(f"{error} That is {duds} useless boxes in a row. Try another --provider.") from None
                released = "All of the group were released." if box.group else "It was released."
                self._report.notice(f"{error} {released if was_billed and is_released else ''}".strip())
                shortlist.strike(offer, error, was_billed=was_billed)
            finally:
                self.box = None

    @contextlib.asynccontextmanager
    async def lease(self, head: BoxRecord, *workers: BoxRecord) -> AsyncIterator[None]:
        """Keeps the guard's first stage from releasing a box during set-up, and then hands over to the second."""
        if not self._fleet.capabilities(head).rents:
            yield
            if head.can.is_queued:  # its agent is its guard
                head.guard_ways = [head.own_way]
            return

        async def tell(box: BoxRecord, command: str) -> None:
            async def work(transport: Transport) -> None:
                with contextlib.closing(transport):
                    await Shell(transport, "/").must(command, to="write to the home folder", otherwise="Try again.")

            await self._fleet.despite_drops(box, self._report.ask, None, work)

        async def renew(box: BoxRecord) -> None:
            for serial in itertools.count():
                with contextlib.suppress(GpuextError):
                    await tell(box, first_stage.renew(box.label, serial))
                    self._expect_first_stage(box)
                await asyncio.sleep(first_stage.RENEW_S)

        async def hand_over(box: BoxRecord) -> None:
            await guarding.arm(self._session, self._fleet, box)
            await tell(box, first_stage.claim(box.label))

        renewing, began = asyncio.ensure_future(together(*map(renew, (head, *workers)))), time.monotonic()
        try:
            yield
            if not self.had_disk:
                head.set_up_s = time.monotonic() - began
        finally:
            renewing.cancel()
        self._report.stage("Arming the guard")
        await together(*map(hand_over, (head, *workers)))

    def _reserve_workers(self, head: BoxRecord) -> list[BoxRecord]:
        return [self._fleet.reserve_worker(head, rank) for rank in range(1, self._session.settings.nodes)]

    async def _add_workers(self, head: BoxRecord, transport: Transport, shortlist: Shortlist) -> None:
        """To a head that was started again for the work on its disk."""
        workers = self._reserve_workers(head)
        try:
            self.to_workers = await self._bring_up_all(workers, shortlist)
        except BaseException:
            await uninterrupted(self._release_all(workers))
            await uninterrupted(self._disposal.release(head, keep_disk=True, transport=transport))
            raise

    async def _bring_up_all(self, boxes: list[BoxRecord], shortlist: Shortlist) -> dict[str, Transport]:
        """All or none. After a failure it waits for the others to end, since a create may be on its way."""
        tasks = [asyncio.ensure_future(self._bring_up(box, shortlist)) for box in boxes]
        try:
            return {box.id: transport for box, transport in zip(boxes, await asyncio.gather(*tasks), strict=True)}
        except BaseException:
            await uninterrupted(_call_off(tasks))
            raise

    async def _release_all(self, boxes: list[BoxRecord]) -> bool:
        return all(await asyncio.gather(*(self._disposal.release(box, keep_disk=False) for box in boxes)))

    def _may_exist(self, box: BoxRecord) -> bool:
        provider, described, _ = self._fleet.handles(box, self._report.ask)
        return provider.may_exist(described)

    def _expect_first_stage(self, box: BoxRecord) -> None:
        if self._has_first_stage:
            ledger = self._session.ledger
            box.ends_at = ledger.clock.now() + first_stage.patience_s(self._session.settings.boot_timeout)
            ledger.save_box(box, box.state)

    async def _begin(self, box: BoxRecord, if_rented: str) -> None:
        self.workshop = Workshop(self._session, self._fleet, box) if box.can.kind == "job" else None
        if self.workshop:
            await self.workshop.build()
        otherwise = f"Asking {box.setup.target} for a {box.can.kind}" if box.can.is_queued else ""
        self._report.stage(if_rented if box.is_rented else otherwise or f"Connecting to {box.setup.target}")

    async def _bring_up(self, box: BoxRecord, shortlist: Shortlist) -> Transport:
        report, rents, listed = self._report, self._fleet.capabilities(box).rents, box.price_per_hour
        if box.can.boot_script:
            self._expect_first_stage(box)
        await self._begin(box, f"Asking {box.offer.provider} for a box")
        transport = await self._fleet.bring_up(box, report.ask, report.progress, guarding.expiry_s(self._session))
        try:
            if shortlist.cap is not None and box.price_per_hour > shortlist.cap:
                raise Refused(f"It is really billed at {format_price(box.price_per_hour)} USD an hour, over the cap.")
            if round(box.price_per_hour, 2) > round(listed, 2):
                report.warn(f"{box.id} is billed at {format_price(box.price_per_hour)} USD an hour, more than listed.")
            if rents:
                report.stage("Checking the GPU")
                await health.check(transport, box.offer, self._session.settings)
        except BaseException:
            transport.close()
            raise
        return transport

    async def _restart(self, box: BoxRecord) -> Transport | None:
        """If a rented box will not start, the session goes on elsewhere. Its disk is kept if that holds work."""
        report, rents = self._report, self._fleet.capabilities(box).rents
        box.setup, self.box = self._session.record.setup, box
        try:
            await self._begin(box, f"Starting {box.id} again")
            return await self._fleet.bring_up(box, report.ask, report.progress)
        except BaseException as error:
            moves_on = rents and isinstance(error, GpuextError)
            is_released = await uninterrupted(self._disposal.release(box, keep_disk=bool(box.stranded) or not moves_on))
            if not moves_on or not is_released:
                raise
            files = printable(with_reasons(box.stranded))
            if not box.stranded:
                report.notice(f"{box.id} will not start, so another box is rented. {error}")
            elif isinstance(error, BoxGone):
                report.warn(f"{box.id} is gone. {error} Lost with it: {files}.")
            else:
                report.warn(
                    f"{box.id} will not start. {error} Its disk is kept, and billed, since these files are only there: "
                    f"{files}. The session goes on without them. The next wake tries it again, and `down` asks."
                )
            return None
        finally:
            self.box = None


async def _call_off(tasks: list[asyncio.Task[Transport]]) -> None:
    for task in tasks:
        task.cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if not isinstance(outcome, BaseException):
            outcome.close()

"""Gets a session a box that lets us in and is what was sold, trying offer after offer."""

from __future__ import annotations

import asyncio
from decimal import Decimal

from ...link.tasks import uninterrupted
from ...link.transport import Transport
from ...model.errors import BoxGone, GpuextError, Refused, UsageError
from ...model.offers import Offer
from ...model.states import BoxState
from ...model.text import some, with_reasons
from ...model.units import format_price
from ...providers.cloud import NeverListed
from ..billing.guard_terms import expiry_s
from ..billing.limits import require_within_limits
from ..fleet.arming import expect_first_stage
from ..fleet.fleet import Fleet
from ..fleet.releases import Releases
from ..fleet.shortlist import Shortlist
from ..setup.login_node import LoginNodeBuild
from ..state.context import SessionContext
from ..state.records import BoxRecord
from . import health

#: Boxes that were paid for and turned out useless. After so many, the fault is more likely on our side.
MAX_USELESS = 3


class UselessBoxes:
    """The offers that were paid for in one start and turned out useless, each with why."""

    def __init__(self) -> None:
        self.offers: list[tuple[Offer, GpuextError]] = []

    def add(self, offer: Offer, error: GpuextError) -> None:
        """Raises once there are too many."""
        self.offers.append((offer, error))
        if len(self.offers) >= MAX_USELESS:
            text = f"{error} That is {len(self.offers)} useless boxes in a row. Try another --provider."
            raise Refused(text) from None


class Launch:
    """One attempt to get a box. Whatever happens, it leaves none but the one that it returns, and its workers."""

    def __init__(self, session: SessionContext, fleet: Fleet, releases: Releases, shortlist: Shortlist) -> None:
        self._session = session
        self._report = session.report
        self._fleet = fleet
        self._releases = releases
        self._shortlist = shortlist
        #: The one on its way up.
        self.box: BoxRecord | None = None
        #: The box that was returned is a stopped one that was started again.
        self.had_disk = False
        self.has_first_stage = False
        self.login_node: LoginNodeBuild | None = None
        #: By box, the connections to the one that was returned and to its workers.
        self.transports: dict[str, Transport] = {}

    async def restart(self, box: BoxRecord) -> bool:
        """Start a stopped box. Returns False if it is a rented one that will not start, and another is needed."""
        transport = await self._start_again(box)
        if not transport:
            return False
        self.had_disk = True
        workers = self._reserve_workers(box)
        try:
            self.transports = {box.id: transport} | await self._bring_up_all(workers)
        except BaseException:
            await uninterrupted(self._release_all(workers))
            await uninterrupted(self._releases.release(box, keep_disk=True, transport=transport))
            raise
        return True

    async def join(self, other: BoxRecord, stopped: BoxRecord | None) -> BoxRecord:
        """Come onto the machine of another session. `stopped` is our folder there, from before a sleep."""
        record = self._session.record
        self.had_disk = stopped is not None
        box = self._fleet.reserve_beside(record.id, record.setup, other, stopped)
        self.box = box
        try:
            await self._prepare(box, "")
            self._report.stage(f"Joining {box.machine_id}")
            self.transports = {box.id: await self._fleet.join(box, self._report.ask)}
        except BaseException:
            await uninterrupted(self._releases.release(box, keep_disk=self.had_disk))
            raise
        finally:
            self.box = None
        return box

    async def create(self, useless: UselessBoxes) -> BoxRecord:
        """Work down the shortlist, passing over what is `useless` and adding to that."""
        record = self._session.record
        shortlist = self._shortlist
        if volume := self._fleet.pins.find(record.id, record.setup.settings.get("volume", "")):
            shortlist.keep_to(volume)
        for offer, error in useless.offers:
            shortlist.strike(offer, error, was_billed=True)
        told = ""
        while True:
            offer = await shortlist.best(self._report)
            rents = self._fleet.providers[offer.provider].capabilities.rents
            if rents:
                self._check_limits()
                worst = shortlist.worst_case(offer).line
                text = f"Renting {shortlist.describe(offer)}." + f" {worst}" * (worst != told)
                self._report.notice(text, is_routine=True)
                told = worst
            self.has_first_stage = rents and shortlist.worst_case(offer).is_guarded
            box = self._fleet.reserve(record.id, record.setup, offer, shortlist.on_demand_price(offer))
            self.box = box
            boxes = [box, *self._reserve_workers(box)]
            try:
                self.transports = await self._bring_up_all(boxes)
                return box
            except BaseException as error:
                was_billed = any(map(self._fleet.may_exist, boxes)) and not isinstance(error, NeverListed)
                is_released = await uninterrupted(self._release_all(boxes))
                if not rents or not isinstance(error, GpuextError) or isinstance(error, UsageError):
                    raise
                if not is_released and (box.group or not isinstance(error, NeverListed)):
                    left = some([one.id for one in boxes if one.state is not BoxState.DESTROYED])
                    raise Refused(f"{error} No other box is rented while {left} may exist. Try again later.") from None
                if was_billed:
                    useless.add(offer, error)
                released = "All of the group were released." if box.group else "It was released."
                self._report.notice(f"{error} {released if was_billed and is_released else ''}".strip())
                shortlist.strike(offer, error, was_billed=was_billed)
            finally:
                self.box = None

    def _check_limits(self) -> None:
        require_within_limits(self._session)  # others may have spent the cap while this one waited
        if problem := self._session.laptop_settings.problem:
            raise Refused(f"Nothing was rented, as the monthly cap is not known. {problem}")

    def _reserve_workers(self, head: BoxRecord) -> list[BoxRecord]:
        return [self._fleet.reserve_worker(head, rank) for rank in range(1, self._session.settings.nodes)]

    async def _bring_up_all(self, boxes: list[BoxRecord]) -> dict[str, Transport]:
        """All or none. After a failure it waits for the others to end, since a create may be on its way."""
        tasks = [asyncio.ensure_future(self._bring_up(box)) for box in boxes]
        try:
            return {box.id: transport for box, transport in zip(boxes, await asyncio.gather(*tasks), strict=True)}
        except BaseException:
            await uninterrupted(_call_off(tasks))
            raise

    async def _release_all(self, boxes: list[BoxRecord]) -> bool:
        return all(await asyncio.gather(*(self._releases.release(box, keep_disk=False) for box in boxes)))

    async def _prepare(self, box: BoxRecord, if_rented: str) -> None:
        self.login_node = LoginNodeBuild(self._session, self._fleet, box) if box.can.kind == "job" else None
        if self.login_node:
            await self.login_node.build()
        otherwise = f"Asking {box.setup.target} for a {box.can.kind}" if box.can.is_queued else ""
        self._report.stage(if_rented if box.is_rented else otherwise or f"Connecting to {box.setup.target}")

    async def _bring_up(self, box: BoxRecord) -> Transport:
        session = self._session
        listed = box.price_per_hour
        if box.can.boot_script and self.has_first_stage:
            expect_first_stage(session, box)
        await self._prepare(box, f"Asking {box.offer.provider} for a box")
        expires_in_s = expiry_s(session, is_guarded=self.has_first_stage)
        if box.can.expiry and expires_in_s:  # this bounds the bill of a box whose creation we never hear of
            box.expect_end_before(session.ledger.clock.now() + expires_in_s)
            session.ledger.save_box(box)
        transport = await self._fleet.bring_up(box, self._report.ask, self._report.progress, expires_in_s)
        try:
            await self._check(box, transport, listed)
        except BaseException:
            transport.close()
            raise
        return transport

    async def _check(self, box: BoxRecord, transport: Transport, listed: Decimal) -> None:
        cap = self._shortlist.cap
        price = f"{format_price(box.price_per_hour)} USD an hour"
        if cap is not None and box.price_per_hour > cap:
            raise Refused(f"It is really billed at {price}, over the cap.")
        if round(box.price_per_hour, 2) > round(listed, 2):
            self._report.warn(f"{box.id} is billed at {price}, more than listed.")
        if self._fleet.capabilities(box).rents:
            self._report.stage("Checking the GPU")
            await health.check(transport, box.offer, self._session.settings)
            if self._session.settings.env == "auto":
                await health.check_index(transport)

    async def _start_again(self, box: BoxRecord) -> Transport | None:
        """If a rented box will not start, its disk is kept if that holds work."""
        report = self._report
        box.use_setup(self._session.record.setup)
        self.box = box
        try:
            await self._prepare(box, f"Starting {box.id} again")
            return await self._fleet.bring_up(box, report.ask, report.progress)
        except BaseException as error:
            moves_on = self._fleet.capabilities(box).rents and isinstance(error, GpuextError)
            is_released = await uninterrupted(self._releases.release(box, keep_disk=bool(box.stranded) or not moves_on))
            if not moves_on or not is_released:
                raise
            if not box.stranded:
                report.notice(f"{box.id} will not start, so another box is rented. {error}")
            elif isinstance(error, BoxGone):
                report.warn(box.describe_loss(error))
            elif box.keeps_work_apart:
                report.notice(f"{box.id} will not start as it was, so its work is collected for another box. {error}")
            else:
                report.warn(
                    f"{box.id} will not start. {error} Its disk is kept, and billed, since these files are only there: "
                    f"{with_reasons(box.stranded)}. The session goes on without them. The next wake tries it again, "
                    "and `down` asks."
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

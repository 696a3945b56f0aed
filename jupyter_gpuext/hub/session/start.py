"""The steps by which a session gets a box, from the list of offers to the restored variables."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...model.errors import BoxGone, GpuextError, Refused, Unhealthy, needs_consent
from ...model.offers import Offer
from ...model.states import BoxState
from ...model.text import some
from ...model.units import format_duration
from ...protocol.calls import EndCell
from ..billing.limits import require_within_limits
from ..box.launch import Launch, UselessBoxes
from ..box.lease import Lease
from ..box.stopped_files import collect_files
from ..fleet.arming import armed_afterwards
from ..fleet.releases import Releases
from ..fleet.shortlist import Shortlist
from ..setup.login_node import LoginNodeBuild
from ..state.records import BoxRecord
from ..state.session_secrets import require_secrets
from .away_work import keep_last_sync, take_from_earlier_boxes
from .losses import Losses
from .payload import payload_of
from .session import Session
from .sharing import Sharing

#: How long a recovery looks for a box, unless `--wait` says longer.
RECOVERY_WAIT_S = 1800
#: A spot box that is lost as it is being set up is replaced, this often in a row.
LOST_STARTS = 5
#: From this many preemptions in an hour on, the next box waits, twice as long each time, and is on-demand if it can be.
REPEATED = 3
LONGEST_PAUSE_S = 300


class Start:
    """One attach or wake. It may go through several boxes before one is ready."""

    def __init__(
        self, session: Session, releases: Releases, losses: Losses, sharing: Sharing, shortlist: Shortlist | None
    ) -> None:
        """`shortlist` is that of an `attach`. A wake makes its own for each attempt."""
        self._session = session
        self._releases = releases
        self._losses = losses
        self._sharing = sharing
        self._shortlist = shortlist
        #: It takes the place of a box that has just been lost.
        self.is_recovery = losses.is_replacement_due and not shortlist
        self._useless = UselessBoxes()
        self._lost_starts = 0
        self._has_tried_own_box = False
        self._task: asyncio.Task[list[str]] | None = None
        self._called_off: str | None = None
        #: Of the present attempt: its launch, and its box once the set-up of that has begun.
        self._launch: Launch | None = None
        self._box_in_set_up: BoxRecord | None = None
        #: The lease of the session whose machine it joins.
        self._beside: Lease | None = None

    @property
    def box(self) -> BoxRecord | None:
        """The one on its way up."""
        return self._launch.box if self._launch else None

    @property
    def had_disk(self) -> bool:
        return bool(self._launch and self._launch.had_disk)

    @property
    def login_node(self) -> LoginNodeBuild | None:
        return self._launch.login_node if self._launch else None

    def call_off(self, reason: str) -> None:
        if self._task and not self._called_off:
            self._called_off = reason
            self._task.cancel()

    async def repeat(self, attempt: Callable[[Start], Awaitable[list[str]]]) -> list[str]:
        """A box may be taken in the minutes that its set-up lasts, or turn out useless only then."""

        async def until_ready() -> list[str]:
            while True:
                self._launch = None
                self._box_in_set_up = None
                self._beside = None
                try:
                    return await attempt(self)
                except (BoxGone, Unhealthy) as error:
                    if not self._is_worth_another_box(error):
                        raise

        self._task = asyncio.ensure_future(until_ready())
        try:
            return await self._task
        except asyncio.CancelledError:
            if not self._called_off:
                raise
            raise Refused(f"The start was called off. {self._called_off}") from None

    async def check(self) -> None:
        """Raises for what no box would put right."""
        session = self._session
        require_within_limits(session)
        require_secrets(session.record.setup, session.settings, session.secrets)
        await session.folder.require()
        await session.folder.take_in_rescued()
        session.note_problem(None)
        self._losses.forget_replacement()

    async def restart_stopped_box(self) -> BoxRecord | None:
        """The first step of an attempt. It also deals with what earlier boxes have left behind."""
        session = self._session
        fleet = session.fleet
        self._launch = Launch(session, fleet, self._releases, self._shortlist or self._shortlist_for_wake())
        if joined := await self._join():
            return joined
        if self.is_recovery:
            await self._pause_after_preemptions()
        await self._confirm_second_box()
        workers = (box for box in session.boxes() if box.rank and box.state is BoxState.STOPPED)
        await asyncio.gather(*(collect_files(session, session.folder, fleet, self._releases, box) for box in workers))
        stopped = fleet.stopped_box(session.record.id, session.record.setup)
        if stopped and stopped.keeps_work_apart and self._sharing.lease_to_join:  # its work can be had with no GPU
            return None
        # A rented box that has just been lost would hardly start. A cluster's disk goes with any of its nodes.
        if stopped and (stopped.can.is_queued or not self.is_recovery) and await self._launch.restart(stopped):
            return stopped
        return None

    async def create_box(self) -> BoxRecord:
        assert self._launch
        return await self._join() or await self._launch.create(self._useless)

    async def _join(self) -> BoxRecord | None:
        """Not while it has work that only a stopped machine of its own can hand over."""
        session = self._session
        assert self._launch
        if not self._sharing.lease_to_join:
            return None
        await self._releases.retry_leaving()
        await self._sharing.until_reached()
        lease = self._sharing.lease_to_join
        stopped = session.fleet.stopped_box(session.record.id, session.record.setup)
        if lease and stopped and stopped.is_rented and stopped.machine_id != lease.box.record.machine_id:
            if stopped.stranded and not self._has_tried_own_box and not self.is_recovery:
                self._has_tried_own_box = True
                return None
            stopped = None
        if not lease:
            return None
        self._beside = lease
        try:
            return await self._launch.join(lease.box.record, stopped)
        except BoxGone as error:  # by the provider's word, so it is not just our folder
            self._sharing.tell_of_loss(lease.box.record.machine_id, error)
            raise

    async def set_up(self, lease: Lease) -> list[str]:
        """Returns the names of the variables that were restored."""
        session = self._session
        launch = self._launch
        box = lease.box
        assert launch
        self._box_in_set_up = box.record
        self._losses.superseded.forget([box.id])  # a stopped one that is used again will hold new work
        session.record.met_stranger |= not box.record.offer.secure
        session.save()
        await keep_last_sync(session, box.id)
        records = [one.record for one in lease.group.boxes]
        is_new = not launch.had_disk
        beside = self._beside.box if self._beside else None
        arming = armed_afterwards(
            session, session.fleet, records, is_new=is_new, has_first_stage=launch.has_first_stage
        )
        async with contextlib.nullcontext() if beside else arming:
            await lease.set_up(launch.transports, beside if is_new else None)
            if box.state.cell and not box.state.run and not session.requests.get(box.state.cell):
                await box.link.call(EndCell())  # a stopped box takes up its loop, though that was given up
            await take_from_earlier_boxes(session, lease)
            with session.report.timing("Variables"):
                restored = await lease.restorer.restore_head()
                await lease.restorer.end_set_up()
            await lease.group.finish_set_up()
        if beside:
            box.record.use_guard_of(beside.record)
            session.ledger.save_box(box.record)
        await lease.away_copy.allow()  # the lid may close as soon as a cell runs
        await session.detached_run.hand_to(lease)
        return restored

    def _is_worth_another_box(self, error: GpuextError) -> bool:
        """Counts this failure."""
        box = self._box_in_set_up
        if self._beside:
            self._lost_starts += 1
            return isinstance(error, BoxGone) and self._lost_starts <= LOST_STARTS
        if not box or not box.is_rented:
            return False
        if isinstance(error, BoxGone) and box.offer.spot and not self._shortlist:  # its offer may be the only one
            self._lost_starts += 1
            if self._lost_starts > LOST_STARTS:
                return False
            self._session.record.note_preemption(box.offer.id)
        elif self.had_disk:
            return False
        else:
            self._useless.add(box.offer, error)
        what = "was taken away as it started" if isinstance(error, BoxGone) else "is of no use"
        self._session.report.notice(f"{box.id} {what}, so another is looked for. {error}")
        return True

    async def _confirm_second_box(self) -> None:
        left = [*await self._releases.still_rented(), *sorted(await self._sharing.still_rented())]
        doubt = f"{some(left)} may still be billed."
        if left and not await self._session.report.confirm(f"{doubt} Get another box all the same?"):
            raise needs_consent(doubt, "Try again later, or add --yes to `attach` or `wake` to get another box.")

    async def _pause_after_preemptions(self) -> None:
        record = self._session.record
        count = len(record.recent_preemptions)
        if count >= REPEATED:
            pause_s = min(2 ** (count - REPEATED), LONGEST_PAUSE_S)
            kind = ", and is on-demand if the price cap allows" * bool(record.first_price)
            self._session.report.notice(
                f"That is {count} preemptions in an hour, so the next box is asked for in "
                f"{format_duration(pause_s)}{kind}."
            )
            await asyncio.sleep(pause_s)

    def _shortlist_for_wake(self) -> Shortlist:
        session = self._session
        setup = session.setup_in_force
        if self.is_recovery and (session.settings.wait or 0) < RECOVERY_WAIT_S:
            setup = replace(setup, settings=setup.settings | {"wait": f"{RECOVERY_WAIT_S}s"})
        return Shortlist(
            session.fleet,
            setup,
            session.fleet.environs.of(session.record.id),
            first_price=session.record.first_price,
            is_last_resort=self._is_last_resort,
            may_ask=not self.is_recovery,  # the user may be hours away
            payload=payload_of(session.home, setup.target, session),
        )

    def _is_last_resort(self, offer: Offer) -> bool:
        recent = self._session.record.recent_preemptions
        return offer.spot and (len(recent) >= REPEATED or any(offer.id == lost for _, lost in recent))

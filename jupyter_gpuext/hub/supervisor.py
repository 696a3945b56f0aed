"""Drives one session through its states: wake, sleep, lose a link, lose a box."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

from ..checkpoint.manifest import Manifest
from ..link.frames import Frame
from ..link.tasks import Changes, Tasks, together, uninterrupted
from ..model.errors import BoxGone, GpuextError, Refused, Unreachable
from ..model.secrets import require
from ..model.states import AT_REST, AWAKE, BoxState, State, Trigger
from ..model.text import counted, with_reasons
from .detached_run import DetachedRun
from .disposal import Disposal
from .fleet import Fleet
from .idle import TICK_S, sleep_when_due
from .inbox import Inbox
from .launch import Launch
from .live_box import LiveBox
from .market import Market
from .outbox import Outbox
from .outdone import Outdone
from .outfit import timing
from .ports import Ports
from .records import BoxRecord
from .recovery import LOST_STARTS, Recovery, may_resume
from .session import Session
from .shortlist import Shortlist

#: How long an interrupted cell has to end before its kernel is killed.
INTERRUPT_GRACE_S = 10
#: How long a loop on a spot box waits for the work before it to reach home.
HEAD_START_S = 10


class Supervisor:
    """Whoever gets, releases or refills the box holds `lock`. A running cell does not."""

    def __init__(self, session: Session, fleet: Fleet, market: Market) -> None:
        self.session, self.fleet, self._market = session, fleet, market
        self.lock = asyncio.Lock()
        self.live: LiveBox | None = None
        self._launch: Launch | None = None
        #: The last box whose set-up began.
        self._set_up: BoxRecord | None = None
        self.outbox = Outbox(session, lambda: self.live)
        self.inbox = Inbox(session, self, self.outbox)
        self.ports = Ports(session, lambda: self.live.link if self.live else None)
        self._tasks, self.changes = Tasks(), Changes()
        self.disposal = Disposal(session, fleet, self.lock)
        self.outdone = Outdone(session, self.disposal)
        self._saving = False
        self._called_off: str | None = None
        self._starting: asyncio.Task[list[str]] | None = None
        #: A spot box was seen to run nothing of the user's since its last cell, so its disk holds nothing new.
        self.is_quiet = False
        self.detached_run, self.recovery = DetachedRun(self), Recovery(self)
        self._watched: LiveBox | None = None
        if session.settings.store:
            session.vault.buckets.use_keys(fleet.environs.of(session.record.id))

    @property
    def is_active(self) -> bool:
        """Whether it has a box, or one whose release is not confirmed."""
        return self.session.state not in AT_REST or self.lock.locked() or self.disposal.is_pending

    @property
    def takes_requests(self) -> bool:
        return self.session.state in (State.READY, State.BUSY) and not self._saving

    @property
    def box(self) -> BoxRecord | None:
        """The one in use, or on its way up."""
        return self.live.box if self.live else self._launch.box if self._launch else None

    @property
    def cell(self) -> str | None:
        return self.inbox.cell_sent or (self.live.cell if self.live else None)

    def use_environ(self, environ: dict[str, str] | None) -> None:
        """Each login has an ssh-agent of its own, so the newest client's replaces the one on record."""
        if environ and "SSH_AUTH_SOCK" in environ and environ["SSH_AUTH_SOCK"].isprintable():  # the ledger is UTF-8
            for setup in (self.session.record.setup, *([self.live.box.setup] if self.live else [])):
                setup.context.environ["SSH_AUTH_SOCK"] = environ["SSH_AUTH_SOCK"]

    async def pick_up(self) -> None:
        """After the hub's start: go on with a box that was in use, and finish releasing any other."""
        session = self.session
        boxes = session.ledger.boxes(session.record.id)
        running = [box for box in boxes if box.state is BoxState.RUNNING and not box.rank]
        if session.state in AWAKE and running:
            self.live = LiveBox(session, self.fleet, running[0], self)
            self.link_down()
            await self.live.link.open(None)
            await self.live.group.pick_up()
            self.watch(self.live)
        elif session.state not in AT_REST:
            if session.state in AWAKE:
                session.fire(Trigger.RELEASE)
            was_recovering = session.state is State.RECOVERING
            session.fire(Trigger.SLEEP)
            if was_recovering:
                self.detached_run.go_on_elsewhere()
        self.disposal.finish_unfinished()

    async def wake(self, shortlist: Shortlist | None = None) -> list[str]:
        """Returns the names of the variables that were restored."""
        self._starting, self._called_off = asyncio.ensure_future(self._wake_despite_losses(shortlist)), None
        watching = self._tasks.spawn(self._call_off_at_limit())
        try:
            return await self._starting
        except asyncio.CancelledError:
            if not self._called_off:
                raise
            raise Refused(f"The start was called off. {self._called_off}") from None
        finally:
            self._starting = None
            watching.cancel()

    def call_off_start(self, reason: str = "`down` or `sleep` asked for that. Run `attach` to start again.") -> None:
        """A start may wait for hours, holding the lock."""
        if self._starting and not self._called_off:
            self._called_off = reason
            self._starting.cancel()

    async def _call_off_at_limit(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if reason := self.session.limit_reached():
                return self.call_off_start(reason)

    async def _wake_despite_losses(self, shortlist: Shortlist | None) -> list[str]:
        """A spot box may be taken in the minutes that its set-up lasts, with nobody there to ask for another."""
        is_recovery = self.recovery.is_due
        for _ in range(0 if shortlist else LOST_STARTS):
            self._set_up = None
            try:
                return await self._wake(None)
            except BoxGone as error:
                if not (box := self._set_up) or not box.offer.spot:
                    raise
                self.session.report.notice(f"{box.id} was taken away as it started, so another is looked for. {error}")
                self.recovery.note_preemption(box.offer)
                self.recovery.is_due = is_recovery
        return await self._wake(shortlist)

    async def _wake(self, shortlist: Shortlist | None) -> list[str]:
        session, self.is_quiet = self.session, False
        if reason := session.limit_reached():
            raise Refused(reason)
        require(session.settings.secret, session.secrets)
        session.record.problem = None
        is_recovery, self.recovery.is_due = self.recovery.is_due and not shortlist, False
        session.fire(Trigger.RECOVER if is_recovery else Trigger.START)
        launch = self._launch = Launch(session, self.fleet, self.disposal)
        try:
            if is_recovery:
                await self.recovery.pause()
            with timing(session, "Getting the box"):
                shortlist = shortlist or self._shortlist(is_recovery)
                box, transport = await launch.run(shortlist, is_recovery=is_recovery)
            live = self.live = LiveBox(session, self.fleet, box, self, launch.workshop)
            self._set_up = box
            self.outdone.forget([box.id])  # a stopped one that is used again will hold new work
            session.record.met_stranger = session.record.met_stranger or not box.offer.secure
            session.save()
            async with launch.lease(box, *live.group.boxes):
                await live.group.set_up(lambda: live.set_up(transport), launch.to_workers)
                if live.cell and not live.job and not self.inbox.awaits(live.cell):
                    await live.link.call("cell.end")  # a stopped box takes up its loop, though that was given up
                with timing(session, "Variables"):
                    restored = await live.refill.restore_head()
                await together(live.outfit.install_the_rest(), live.group.finish_set_up(live.link))
            await self.detached_run.hand_to(live)
        except BaseException as error:
            await uninterrupted(self._abandon_start(error, keep_disk=launch.had_disk))
            raise
        session.touch()
        session.fire(Trigger.UP)
        if not live.link.is_up:
            self.link_down()
            if isinstance(live.link.error, BoxGone):  # the link says so only once
                self.box_gone(live.link.error)
        self.watch(live)
        return restored

    async def release(self, *, leaving: bool = False, unasked: bool = False, for_laptop: bool = False) -> None:
        """Checkpoint, bring the work home, and let the box go. `leaving` means that its disk is not coming back."""
        session, live = self.session, self.live
        assert live
        keep_disk = not leaving and live.box.can_keep_disk
        self._saving = True
        try:
            try:
                await self._save_work(live, keep_disk=keep_disk, may_ask=not unasked, for_laptop=for_laptop)
            except BoxGone as error:
                session.report.warn(self.recovery.describe_loss(live, str(error), has_disk=live.box.outlasts(error)))
                keep_disk = bool(live.box.stranded) or (keep_disk and live.box.can.is_queued)
            if unasked and self.inbox.cell_waiting:
                return
            session.ledger.save_box(live.box, live.box.state)  # a later hub must know what is stranded there
            if session.state is not State.RECOVERING:
                session.fire(Trigger.RELEASE)
            session.report.stage("Releasing the box")
            await uninterrupted(self.let_go(live, keep_disk=keep_disk, text="The box was released during this cell."))
        finally:
            self._saving = False
            if self.live is None and session.state not in AT_REST:
                session.fire(Trigger.SLEEP)
            elif self.live and live.link.is_up:
                self.inbox.link_up()  # the widget messages that were held meanwhile

    async def stop_cell(self) -> None:
        if self.live and (self.cell or self.live.job):
            self.session.report.progress("Stopping the running cell")
            await self.live.link.call("cell.halt")  # a `resumable` loop saves first
        if not self.live or not (cell := self.cell):
            return
        self.session.report.stage("Interrupting the running cell")
        await self.live.link.ready()
        self.inbox.interrupt(cell, secrets.token_hex(4))
        if not await self.changes.until(lambda: not self.cell, INTERRUPT_GRACE_S) and self.live:
            self.session.report.warn("The cell ignored the interrupt, so its kernel was killed.")
            await self.live.link.call("kernel.kill")
            await self.changes.until(lambda: not self.cell, INTERRUPT_GRACE_S)

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[LiveBox]:
        session = self.session
        while True:
            await self.changes.until(lambda: not (self.live and self.live.notice))
            async with self.lock:
                self.inbox.check_refusal()
                if session.state is State.ENDED:
                    raise Refused("The session has ended. Run `%gpu attach` again.")
                if reason := session.limit_reached():
                    raise Refused(reason)
                if not self.live:
                    restored = await self.wake()
                    assert self.live
                    text = f"Woke on {self.live.box.id}, with {counted(len(restored), 'variable')} restored."
                    self.outbox.send({"kind": "progress", "text": text, "final": True})
                try:
                    await self.live.before_cell()
                except (Unreachable, BoxGone) as error:
                    session.report.progress(f"Reconnecting to the box. {error}")
                else:
                    session.report.end_progress()
                    yield self.live
                    return
            await asyncio.sleep(0)  # lets a lost box be cleared away

    async def before_sending(self, live: LiveBox, request: Frame) -> None:
        """A loop can run again only once the cells before it are safe."""
        is_behind = live.unsaved_cells or live.checkpoint != self.session.record.head
        if live.box.offer.spot and is_behind and self.session.settings.checkpoint == "auto" and may_resume(request):
            await asyncio.wait([self._tasks.spawn(live.save())], timeout=HEAD_START_S)
            self.session.report.end_progress()

    async def before_adding(self, live: LiveBox, manifest: Manifest) -> None:
        await self.detached_run.gather(live, manifest)

    def update_busy(self) -> None:
        session = self.session
        self.is_quiet = self.is_quiet and not self.cell
        if not self.live and not self.inbox.cell_waiting and not session.record.run_output:
            self.recovery.is_due = False  # a later wake is the user's, and tries a stopped box first
        if self.cell and session.state is State.READY:
            session.fire(Trigger.CELL_STARTED)
        elif not self.cell and session.state is State.BUSY:
            session.touch()
            session.fire(Trigger.CELL_ENDED)
        self.changes.notify()

    def on_state(self, finished: str | None, succeeded: bool) -> None:
        if finished:
            self.inbox.finished(finished, succeeded)
        if finished and succeeded:
            self.recovery.cell_succeeded(finished)
        self.update_busy()
        if self.live and self.live is self._watched:
            self.detached_run.on_state(self.live)
            if self.live.notice:
                self.recovery.on_notice(self.live)

    def on_output(self, frame: Frame) -> None:
        self.outbox.on_output(frame)

    def on_ports(self, ports: list[int]) -> None:
        is_here = self.live is not None and self.fleet.capabilities(self.live.box).shares_laptop_python
        self.ports.box_listens_on([] if is_here else ports)

    def link_up(self) -> None:
        if self.session.state is State.RECONNECTING:
            self.session.fire(Trigger.UP)
            self.session.report.end_progress()
        self.outbox.follow()
        self.inbox.link_up()
        self.update_busy()

    def link_down(self) -> None:
        if self.session.state in (State.READY, State.BUSY):
            self.session.fire(Trigger.LINK_LOST)
            self.session.report.progress("Reconnecting to the box. A running cell goes on there")
        self.inbox.link_down()

    def box_gone(self, error: BoxGone) -> None:
        if self.live and self.session.state is State.RECONNECTING:
            self.session.fire(Trigger.BOX_LOST)
            self.recovery.on_gone(self.live, error)

    def worker_gone(self, box: BoxRecord, error: BoxGone) -> None:
        if self.live:
            self.recovery.on_worker_gone(self.live, box, error)

    def shut_down(self) -> None:
        """The hub is ending. The box stays as it is, for the next hub."""
        self._tasks.cancel()
        self.recovery.close()
        self.detached_run.close()
        self.ports.close()
        self.outbox.disconnect()
        if self.live:
            self.live.group.close()
        if self.live and (transport := self.live.close()):
            transport.close()

    def _shortlist(self, is_recovery: bool) -> Shortlist:
        record, recovery = self.session.record, self.recovery
        return Shortlist(
            self.fleet,
            self._market,
            recovery.patient(record.setup) if is_recovery else record.setup,
            self.fleet.environs.of(record.id),
            first_price=record.first_price,
            is_last_resort=recovery.is_last_resort,
            may_ask=not is_recovery,  # the user may be hours away
        )

    async def _save_work(self, live: LiveBox, *, keep_disk: bool, may_ask: bool, for_laptop: bool) -> None:
        report = self.session.report
        try:
            await self.stop_cell()
            outdone = self.outdone.finished()
            await live.save(for_laptop=for_laptop)
            await live.sync.make_durable()
            if not live.left_behind:
                await self.outdone.destroy(outdone)
            await self.outbox.drain(live)
            live.box.stranded, live.box.lost_at = live.left_behind, self.session.record.head
            if not live.left_behind or keep_disk:
                return
            trouble = f"These files exist only on the box: {with_reasons(live.left_behind)}."
        except BoxGone:
            raise
        except (GpuextError, OSError) as error:
            trouble = f"The box's newest work could not be saved. {error}"
        if not may_ask or not await report.confirm(f"{trouble} Release it anyway, and lose that?"):
            raise Refused(f"{trouble} The box was kept. Put that right, or add --yes to release it anyway.")
        report.warn(f"{trouble} It was released anyway.")

    async def let_go(self, live: LiveBox, *, keep_disk: bool, text: str) -> None:
        self.session.vault.pin_unfinished()
        self.inbox.box_ended(live.cell, text)
        self.live = None
        self.ports.box_listens_on([])
        self.changes.notify()
        head = self.disposal.release(live.box, keep_disk=keep_disk, transport=live.close())
        await asyncio.gather(head, live.group.release(self.disposal))

    async def _abandon_start(self, error: BaseException, *, keep_disk: bool) -> None:
        if self.live:
            await self.let_go(self.live, keep_disk=keep_disk, text="The box did not start.")
        if isinstance(error, Exception):
            self.session.record.problem = str(error)
            self.session.report.log(str(error))
        self.session.fire(Trigger.GIVE_UP if isinstance(error, Exception) else Trigger.SLEEP)

    def watch(self, live: LiveBox) -> None:
        if self._watched is not live:
            self._watched = live
            live.keep_work_safe()
            self._tasks.spawn(sleep_when_due(self, live))
        self.on_state(None, False)

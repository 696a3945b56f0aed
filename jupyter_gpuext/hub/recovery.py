"""What follows when a box is lost, or is about to be: what is still saved, what runs again, and where."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from dataclasses import replace
from typing import Protocol

from ..link.frames import Frame
from ..link.tasks import Tasks
from ..model import guard
from ..model.errors import BoxGone, GpuextError
from ..model.offers import Offer
from ..model.states import BoxState, State, Trigger
from ..model.text import counted, with_reasons
from ..model.units import format_duration
from .cell_history import listed
from .detached_run import DetachedRun
from .disposal import Disposal
from .fleet import Fleet
from .guarding import was_due_to_end
from .inbox import REPLAY, Inbox
from .launch import Launch
from .live_box import LiveBox
from .outbox import Outbox
from .outdone import DETACHED_RUN, NEXT_CELL, Outdone
from .records import UNSEEN_WORK, BoxRecord, Setup
from .session import Session

#: From this many preemptions in an hour on, the next box waits, twice as long each time, and is on-demand if it can be.
REPEATED, WINDOW_S, LONGEST_PAUSE_S = 3, 3600, 300
#: How long a recovery looks for a box, unless `--wait` says longer.
WAIT_S = 1800
#: A box that was not heard for so long may have worked on, and stopped itself.
AWAY_S = 120
#: A cell that keeps losing its box before it has saved anything new is given up.
FRUITLESS_RUNS = 10
#: A box that is lost as it is being set up is replaced, this often in a row.
LOST_STARTS = 5
RETRY_S = 2
_MAY_RESUME = re.compile(
    r"^[^#\n]*(\b(resumable|TrainerCheckpoints|LightningCheckpoints)\s*\("
    r"|\b(resume_from_checkpoint|ckpt_path)\s*=\s*\w+\.checkpoint\b)",
    re.MULTILINE,
)


class Host(Protocol):
    session: Session
    fleet: Fleet
    lock: asyncio.Lock
    live: LiveBox | None
    inbox: Inbox
    outbox: Outbox
    disposal: Disposal
    detached_run: DetachedRun
    outdone: Outdone
    is_quiet: bool

    @property
    def cell(self) -> str | None: ...

    async def release(self, *, leaving: bool, unasked: bool) -> None: ...

    async def stop_cell(self) -> None: ...

    async def let_go(self, live: LiveBox, *, keep_disk: bool, text: str) -> None: ...

    def watch(self, live: LiveBox) -> None: ...


def may_resume(request: Frame) -> bool:
    return bool(_MAY_RESUME.search(request.head["content"]["code"]))


class Recovery:
    def __init__(self, host: Host) -> None:
        self._host, self._session, self._tasks = host, host.session, Tasks()
        self._heeded: LiveBox | None = None
        self._fruitless: tuple[tuple[str | None, str | None], int] = (None, None), 0
        #: The next wake takes the place of a box that has just been lost.
        self.is_due = False
        #: The box that `drill` is taking away.
        self.drilled: LiveBox | None = None

    def close(self) -> None:
        self._tasks.cancel()

    def on_notice(self, live: LiveBox) -> None:
        if self._heeded is not live:
            self._heeded = live
            self._tasks.spawn(self._heed_notice(live))

    def on_gone(self, live: LiveBox, error: BoxGone) -> None:
        self._tasks.spawn(self._after_loss(live, error))

    def on_worker_gone(self, live: LiveBox, box: BoxRecord, error: BoxGone) -> None:
        self._tasks.spawn(self._after_loss_of_worker(live, f"Its node {box.id} went, and the others with it. {error}"))

    def cell_succeeded(self, cell: str) -> None:
        if not cell.startswith(REPLAY) and self._host.outdone.has_finished(cell, NEXT_CELL):
            self._tasks.spawn(self._destroy_outdone())

    def note_preemption(self, offer: Offer) -> None:
        self._session.record.preemptions = [*self._recent(), (time.time(), offer.id)]

    async def pause(self) -> None:
        if (beyond := len(self._recent()) - REPEATED) >= 0:
            pause_s, count = min(2**beyond, LONGEST_PAUSE_S), len(self._recent())
            kind = ", and is on-demand if the price cap allows" * bool(self._session.record.first_price)
            self._session.report.notice(
                f"That is {count} preemptions in an hour, so the next box is asked for in "
                f"{format_duration(pause_s)}{kind}."
            )
            await asyncio.sleep(pause_s)

    def is_last_resort(self, offer: Offer) -> bool:
        recent = self._recent()
        return offer.spot and (len(recent) >= REPEATED or any(offer.id == lost for _, lost in recent))

    def patient(self, setup: Setup) -> Setup:
        if (self._session.settings.wait or 0) >= WAIT_S:
            return setup
        return replace(setup, settings=setup.settings | {"wait": f"{WAIT_S}s"})

    async def move_on(self, live: LiveBox, cause: str, *, has_disk: bool) -> None:
        """The caller holds the lock, and has collected whatever could be."""
        host, session = self._host, self._session
        if session.state is not State.RECOVERING:
            session.fire(Trigger.BOX_LOST)
        if is_guards_doing := was_due_to_end(session, live.box):
            cause = "It was due to end while the laptop was away."
        elif live.box.offer.spot and self.drilled is not live:
            self.note_preemption(live.box.offer)
        cell, (lost, are_all) = host.cell, live.history.since(self._goes_on_from(live, has_disk))
        is_rerun = self._is_worth_running_again(cell, lost, are_all)
        replays = self._is_a_run() and are_all and (is_rerun or not cell)
        goes_on = is_rerun or (session.record.run_output is not None and not self._is_fruitless(DETACHED_RUN))
        text = self.describe_loss(live, cause, has_disk=has_disk, goes_on=goes_on or replays)
        if (goes_on or replays) and live.box.stranded and not live.left_behind:
            awaited = cell if cell and not cell.startswith(REPLAY) else NEXT_CELL
            host.outdone.add(live.box.id, DETACHED_RUN if session.record.run_output else awaited)
        if is_guards_doing:
            session.report.warn(text)
        else:
            session.report.announce("preempted", text)
        if cell and not goes_on:  # the cell's own error says it
            session.report.take_back(text)
        if is_rerun:
            host.inbox.run_again()
        if replays:
            host.inbox.replay_first(lost)
        elif not goes_on and (lost or (self._is_a_run() and not are_all)):
            host.inbox.refuse_next(text, even_if_none_waits=self._is_a_run())
        self.is_due = goes_on or host.inbox.cell_waiting
        keep_disk = bool(live.box.stranded) or (has_disk and live.box.can.is_queued)
        await host.let_go(live, keep_disk=keep_disk, text=text)
        session.fire(Trigger.SLEEP)
        if goes_on:
            host.detached_run.go_on_elsewhere()
        elif session.record.run_output:
            pause = "The detached run is paused, as it keeps losing its box before it has saved anything new."
            session.report.announce(
                "finished", f"{pause} Loop over `resumable`, or leave out --spot. `wake` tries again."
            )

    def describe_loss(self, live: LiveBox, cause: str, *, has_disk: bool, goes_on: bool = False) -> str:
        """Also notes on the box what is worth keeping its disk for."""
        host, head = self._host, self._session.record.head
        stranded = dict(live.left_behind)
        if live.checkpoint and live.checkpoint != head:
            stranded[f"checkpoint {live.checkpoint}"] = "it was on its way home"
        if not host.is_quiet:
            stranded |= UNSEEN_WORK
        live.box.stranded = stranded if has_disk and live.box.can_keep_disk else {}
        live.box.lost_at = head
        basis = self._goes_on_from(live, has_disk)
        info, (lost, are_all) = self._session.vault.find(basis), live.history.since(basis)
        sentences = [f"The box is gone. {cause}"]
        if live.box.stranded:
            sentences.append("Its disk is kept for the work that is not home, and the next wake tries to start it.")
        elif live.left_behind:
            sentences.append(f"These files went with it: {with_reasons(live.left_behind)}.")
        place = f", at {info.loop}" if info and info.loop else ""
        start = f"checkpoint {basis}{place}" if info or basis != head else "no variables"
        sentences.append(f"The session goes on from {start}{', on the next box' * goes_on}.")
        if goes_on:
            return " ".join(sentences)
        if host.cell:
            sentences.append("The running cell was cut short.")
        if lost:
            cells, them = counted(len(lost), "cell"), "them" if lost[1:] else "it"
            sentences.append(f"Lost with it: the variables of {cells} since then, so run {them} again:\n{listed(lost)}")
        elif not are_all:
            sentences.append("Run any cell again that ran after that checkpoint.")
        elif not host.cell and not live.left_behind:
            sentences.append("It held nothing newer that we know of.")
        return " ".join(sentences)

    def _goes_on_from(self, live: LiveBox, has_disk: bool) -> str | None:
        """A cluster's disk is sure to be there for the next job or pod, with the newest checkpoint on it."""
        is_kept = has_disk and live.box.can.is_queued and live.box.can_keep_disk and live.collecting
        return (live.checkpoint if is_kept else None) or self._session.record.head

    async def _heed_notice(self, live: LiveBox) -> None:
        host, report = self._host, self._session.report
        report.notice(f"{live.box.id} is about to be taken away, going by {live.notice}. Its work is being saved.")
        try:
            if not (await live.link.call("notice.saved")).head["saved"]:
                report.notice(f"{live.box.id} was not taken away after all.")
                return
            await live.collect(report.progress)
            async with host.lock:
                if host.live is live:
                    await live.collect(report.progress, thorough=True)
                    await host.outbox.drain(live)
                    host.is_quiet = True
                    await self.move_on(live, "It was preempted, with notice.", has_disk=True)
        except (GpuextError, OSError) as error:  # if it goes now, the link notices
            report.log(f"The last save did not get through. {error}")
        finally:
            self._heeded = None

    async def _after_loss(self, live: LiveBox, error: BoxGone) -> None:
        host = self._host
        async with host.lock:
            if host.live is not live:
                return None
            is_stopped = live.box.outlasts(error)
            # A cluster's disk costs nothing to keep, so a GPU is not asked for only to look at it.
            may_wait = live.box.can.is_queued and not (host.cell or live.at_risk() or self._session.record.run_output)
            if not (is_stopped and not may_wait and self._was_away(live) and await self._start_again(live)):
                return await self.move_on(live, str(error), has_disk=is_stopped)
            if not live.cell and not self._session.record.run_output:
                with contextlib.suppress(GpuextError):  # the idle rule tries again, and says what is wrong
                    await host.release(leaving=live.box.is_rented, unasked=True)
            return None

    async def _after_loss_of_worker(self, live: LiveBox, cause: str) -> None:
        """The head still has the variables, so it goes only once they are home. Its own loss is not dealt with here."""
        host, report, told = self._host, self._session.report, ""
        while host.live is live and not isinstance(live.link.error, BoxGone):
            async with host.lock:
                try:
                    if host.live is live and live.link.is_up:
                        await self._save_head(live)
                        return await self.move_on(live, cause, has_disk=True)
                except (GpuextError, OSError) as error:
                    if live.link.is_up and told != (told := str(error)):
                        report.warn(f"The group has lost a node, and is kept until its work is saved. {error}")
            await asyncio.sleep(RETRY_S)
        return None

    async def _save_head(self, live: LiveBox) -> None:
        host, report = self._host, self._session.report
        if host.cell and (self._session.vault.goes_on_with(host.cell) or self._session.record.run_output):
            await live.collect(report.progress, thorough=True)  # it is run again from there
        else:
            if host.cell:
                report.notice("The group has lost a node, so the cell is interrupted, and its variables are saved.")
            await host.stop_cell()
            await live.save()
        await host.outbox.drain(live)
        host.is_quiet = True

    def _was_away(self, live: LiveBox) -> bool:
        """For long enough that its guard may have stopped it, which for a run that is over takes no idle time."""
        may_be_outbid = live.box.offer.spot and not self._session.record.run_output
        least_s = AWAY_S if may_be_outbid else guard.AWAY_S
        return time.time() - live.link.heard_at > min(least_s, self._session.settings.idle or least_s)

    async def _start_again(self, live: LiveBox) -> bool:
        """Only to collect, so no limit stands in its way."""
        host, session, box = self._host, self._session, live.box
        session.report.notice(f"{box.id} was stopped while the laptop was away. It is started to collect its work.")
        box.stranded, box.lost_at = {"its newest work": "the laptop was away"}, session.record.head
        launch, host.is_quiet = Launch(session, host.fleet, host.disposal), False
        try:
            if not await host.disposal.release(box, keep_disk=True) or box.state is not BoxState.STOPPED:
                return False
            transport = await host.fleet.bring_up(box, session.report.ask, session.report.progress, briefly=True)
            launch.had_disk = True
            async with launch.lease(box):
                await live.take_up_again(transport)
        except GpuextError as error:
            session.report.warn(f"{box.id} will not start. {error}")
            return False
        box.stranded = {}
        session.ledger.save_box(box, BoxState.RUNNING)
        session.fire(Trigger.UP)
        session.report.end_progress()
        host.watch(live)
        return True

    def _is_worth_running_again(self, cell: str | None, lost: list[Frame], are_all: bool) -> bool:
        session, request = self._session, self._host.inbox.wanted_request
        if not request:
            return False
        starts_over = are_all and (self._is_a_run() or (may_resume(request) and not lost))
        return not self._is_fruitless(cell) and (starts_over or session.vault.goes_on_with(cell))

    def _is_fruitless(self, cell: str | None) -> bool:
        """Counts this loss."""
        attempt = (cell, self._session.record.head)
        self._fruitless = attempt, self._fruitless[1] + 1 if self._fruitless[0] == attempt else 1
        return self._fruitless[1] > FRUITLESS_RUNS

    def _is_a_run(self) -> bool:
        return self._session.record.key.startswith("run:")

    def _recent(self) -> list[tuple[float, str]]:
        return [one for one in self._session.record.preemptions if abs(time.time() - one[0]) < WINDOW_S]

    async def _destroy_outdone(self) -> None:
        """If the box is released first, that does it."""
        host = self._host
        if live := host.live:
            outdone = host.outdone.finished()
            with contextlib.suppress(GpuextError, OSError):
                await live.save()
                async with host.lock:
                    await host.outdone.destroy([] if live.left_behind else outdone)

"""`drill`: take the box away as a preemption would, but lose nothing that a finished cell made."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial

from ...model import api, hints
from ...model.errors import BoxGone, Refused, UsageError, needs_consent
from ...model.text import some, with_reasons
from ...protocol.calls import GiveNotice
from ...protocol.own_files import SaveFiles
from ..box.lease import Lease
from ..core import Hub
from ..session.lifecycle import Lifecycle
from ..session.session import Session
from .shared import outcome_of


async def drill(lifecycle: Lifecycle, request: api.DrillRequest, hub: Hub) -> api.Outcome:
    """A shared box is taken from all its sessions."""
    if not 0 <= request.notice_seconds <= api.LONGEST_NOTICE_S:
        raise UsageError(f"A notice is from 0 to {api.LONGEST_NOTICE_S} seconds. Write it like --notice 30.")
    others = [one for one in lifecycle.sharing.others if one.lease] if lifecycle.session.lease else []
    group = [lifecycle, *(hub.sessions.open(one.record.id).lifecycle for one in others)]
    for one in group if others else ():  # so that none is taken away if another refuses
        await one.run(partial(_spare_if_awake, one.session))
    leases = [one.session.lease for one in group if one.session.lease]
    try:
        for lease in leases:
            lease.is_doomed = True
        awake = [one for one in group if one is lifecycle or one.session.lease]
        text, *_ = await asyncio.gather(*(_drill_one(one, request) for one in awake))
    finally:
        for lease in leases:
            lease.is_doomed = False
    names = some(one.record.name for one in others)
    return outcome_of(lifecycle, text + f" It was taken from {names} too." * bool(names))


async def _spare_if_awake(session: Session) -> None:
    if session.lease and session.settings.checkpoint != "off":
        await _spare_finished_work(session, session.lease)


async def _drill_one(lifecycle: Lifecycle, request: api.DrillRequest) -> str:
    """It does not hold the session's lock during the notice, as the recovery needs that."""
    session = lifecycle.session
    lease, was_busy, undo = await lifecycle.run(partial(_begin, lifecycle, request.notice_seconds))
    await session.changes.until(lambda: session.lease is not lease, request.notice_seconds)
    if (
        session.lease is lease or not lifecycle.losses.is_replacement_due
    ):  # else the next start may have the lock for long
        await lifecycle.run_if_on(lease, partial(_take_away, lifecycle, lease))
    head = session.record.head
    if was_busy and (session.requests.cell_waiting or session.lease or session.detached_run.waits_for_box):
        then = f"The running cell goes on from checkpoint {head} on the next box."
    else:
        then = f"The next cell gets a new one, and starts from {f'checkpoint {head}' if head else 'no variables'}."
    return f"{lease.box.record.machine_id} was taken away. {then}{undo}"


async def _begin(lifecycle: Lifecycle, notice_s: float) -> tuple[Lease, bool, str]:
    """Returns the lease, whether a cell was running, and how to undo the loss."""
    session = lifecycle.session
    lease = session.lease
    if not lease:
        raise Refused(
            f"{session.record.name} has no box to take away.",
            hint=hints.run("Run a cell or `wake` first.", "Wake", "wake"),
        )
    undo = await _spare_finished_work(session, lease)
    was_busy = session.cell is not None
    lifecycle.losses.expect_drill(lease)
    if notice_s:
        await lease.box.link.call(GiveNotice(notice_s))
    else:
        await _take_away(lifecycle, lease)
    return lease, was_busy, undo


async def _spare_finished_work(session: Session, lease: Lease) -> str:
    """Returns how to get back what a real preemption would have cost, if anything."""
    before = session.record.head
    is_manual = session.settings.checkpoint == "off" and lease.box.state.unsaved
    if session.cell:
        await lease.box.link.call(SaveFiles())
    await (lease.saver.collect(session.report.progress, thorough=True) if session.cell else lease.saver.save())
    if left := lease.only_on_boxes:
        risk = f"These files exist only on the box: {with_reasons(left)}."
        if not await session.report.confirm(f"{risk} Take it away all the same, and lose them?"):
            raise needs_consent(f"{risk} The box was kept.", "Put that right, or add --yes.")
    spared = session.record.head
    if not is_manual or session.cell or spared == before:
        return ""
    session.checkpoints.pin(spared)
    lease.saver.pause()
    session.checkpoints.continue_from(before)
    return f" With --checkpoint off, the cells run since would be lost; `restore {spared}` brings them back."


async def _take_away(lifecycle: Lifecycle, lease: Lease) -> None:
    if not lease.saver.is_paused:
        with contextlib.suppress(BoxGone):
            await lifecycle.session.output.drain(lease.box)
    await lifecycle.lose_box(lease, "`drill` took it away.", has_disk=False)

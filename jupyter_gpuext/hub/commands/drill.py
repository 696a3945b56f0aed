"""`drill`: take the box away as a preemption would, but lose nothing that a finished cell made."""

from __future__ import annotations

import contextlib
from functools import partial

from ...model import api, hints
from ...model.errors import BoxGone, Refused, UsageError, needs_consent
from ...model.text import with_reasons
from ...protocol.calls import GiveNotice
from ...protocol.own_files import SaveFiles
from ..box.lease import Lease
from ..session.lifecycle import Lifecycle
from ..session.session import Session
from .shared import outcome_of


async def drill(lifecycle: Lifecycle, request: api.DrillRequest) -> api.Outcome:
    """It does not hold the session's lock during the notice, as the recovery needs that."""
    session = lifecycle.session
    if not 0 <= request.notice_seconds <= api.LONGEST_NOTICE_S:
        raise UsageError(f"A notice is from 0 to {api.LONGEST_NOTICE_S} seconds. Write it like --notice 30.")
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
    return outcome_of(lifecycle, f"{lease.box.id} was taken away. {then}{undo}")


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

"""Brings home the work of a stopped box through a machine that runs no code, and so needs no GPU."""

from __future__ import annotations

from ...model.errors import BoxGone, BoxStopped, GpuextError
from ..box.lease import Lease
from ..fleet.arming import first_stage_renewed
from .session import Session


async def collect_work(session: Session, lease: Lease) -> bool:
    """Returns whether the box answered to the end. Its `stranded` is then what is still only there."""
    box = lease.box
    record = box.record
    report = session.report
    report.notice(f"{box.id} is stopped, and may hold work that is not home. It is started only to collect that.")
    try:
        transport = await session.fleet.bring_up(record, report.ask, report.progress, to_collect=True)
        # The guard stays in its first stage, which stops the box again if the laptop goes away.
        with first_stage_renewed(session, session.fleet, [record]), box.being_collected():
            await box.link.open(transport)
            left = await _bring_home(session, lease)
    except (GpuextError, OSError) as error:
        if isinstance(error, BoxGone) and not isinstance(error, BoxStopped):
            report.warn(record.describe_loss(error))
            record.note_stranded({})
        else:
            report.warn(f"The work of {box.id} did not come home. {error} Its disk is kept, and billed.")
        return False
    record.note_left(left, session.record.head)
    session.ledger.save_box(record)
    return True


async def _bring_home(session: Session, lease: Lease) -> dict[str, str]:
    """Its guard or the hub made a last checkpoint before the stop, and no new one is made."""
    box = lease.box
    progress = session.report.progress
    box.files.box_was_off()
    if box.state.checkpoint and box.record.lost_at == session.record.head:
        await lease.saver.collect(progress, thorough=True)
    else:  # the session has gone on without it
        await lease.restorer.settle_its_own_work()
        await lease.flush_files()
    await lease.finish_open_files(may_close_kernel=False)
    rest = await box.files.rescue_the_rest(progress) if session.folder.is_missing else {}
    await box.files.engine.make_durable()
    await session.output.drain(box)
    return rest | lease.only_on_boxes

"""Starts a stopped box only to fetch its files."""

from __future__ import annotations

import shutil

from ...link.tasks import uninterrupted
from ...model.errors import BoxGone, BoxStopped, GpuextError
from ...sync.scan.index import Effort
from ..files.open_sync import sync_state
from ..files.project_folder import ProjectFolder
from ..fleet.fleet import Fleet
from ..fleet.releases import Releases
from ..state.context import SessionContext
from ..state.records import BoxRecord
from .box import Box


async def collect_files(
    session: SessionContext, folder: ProjectFolder, fleet: Fleet, releases: Releases, record: BoxRecord
) -> None:
    """The box is then destroyed, unless it still holds some. The caller holds the session's lock."""
    report = session.report
    box = Box(session, folder, fleet, record, lambda event: None)
    report.notice(f"The {'node' if record.rank else 'box'} {box.id} was stopped. It is started to collect its files.")
    try:
        await box.link.open(await fleet.bring_up(record, report.ask, report.progress, to_collect=True))
        with box.being_collected():
            box.files.box_was_off()
            await box.files.flush(report.progress, Effort.ALL)
            left = await box.files.rescue_the_rest(report.progress) if folder.is_missing else {}
        await box.files.engine.make_durable()
        record.note_stranded(left | box.files.left_behind)
    except BoxStopped as error:
        report.warn(f"{box.id} has stopped again, and its disk is kept. {error}")
    except BoxGone as error:
        report.warn(record.describe_loss(error))
        record.note_stranded({})
    except (GpuextError, OSError) as error:
        report.warn(f"{box.id} gave up no files. {error} Its disk is kept, and billed. The next wake tries again.")
    finally:
        await uninterrupted(releases.release(record, keep_disk=bool(record.stranded), transport=box.close()))
    forget_sync_if_gone(session, record)


def forget_sync_if_gone(session: SessionContext, record: BoxRecord) -> None:
    """A worker's sync state goes with its disk."""
    if record.rank and not record.stranded:
        shutil.rmtree(sync_state(session, record), ignore_errors=True)

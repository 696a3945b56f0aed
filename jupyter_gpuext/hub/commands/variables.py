"""The verbs that act on a session's variables and checkpoints."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace

from ...checkpoint.storage import transfer
from ...checkpoint.storage.contents import describe_midway
from ...checkpoint.storage.manifest import Manifest
from ...link.tasks import within
from ...model import api, hints
from ...model.api import CheckpointInfo, Outcome
from ...model.errors import GpuextError, NotFound, Refused
from ...model.text import counted, quoted, some, suggestion
from ..box.lease import Lease
from ..checkpoints.parcels import new_parcel, open_parcel
from ..checkpoints.saved import describe
from ..session.lifecycle import Lifecycle
from ..session.session import Session
from .shared import confirm_unpickling, lease_at_rest, outcome_of, refuse_if_ended, what_is_saved, work_left_on_disk


async def checkpoint(lifecycle: Lifecycle, request: api.Action) -> Outcome:
    """It takes the lock only to wait for a start or a release, as the save may wait long for a cell."""
    session = lifecycle.session
    refuse_if_ended(session)

    async def save() -> None:
        if session.lease:
            await session.lease.saver.save()

    lease = session.lease
    midway = None
    if lease and session.cell and lifecycle.takes_requests and await lease.saver.save_in_cell():
        midway = lease.saver.midway
    else:
        await (save() if lifecycle.takes_requests else lifecycle.run(save))
    saved = midway.state.id if midway else session.record.head
    session.checkpoints.pin(saved)
    info = session.checkpoints.find(saved)
    place = f" It was made at {info.loop}." if info and info.loop else ""
    text = f"Saved. {describe_midway(midway)}" if midway else what_is_saved(session) + place
    return replace(outcome_of(lifecycle, text), checkpoint=info)


async def list_checkpoints(lifecycle: Lifecycle) -> list[CheckpointInfo]:
    lease = lifecycle.session.lease
    checkpoints = lifecycle.session.checkpoints
    on_box = []
    if lease and lifecycle.takes_requests:
        with contextlib.suppress(GpuextError, asyncio.TimeoutError):
            on_box.append(describe(await within(lease.saver.transfer.newest(to_fetch=False), 5), safe=False))
    return [info for info in on_box if not checkpoints.find(info.id)] + checkpoints.list()


async def restore(lifecycle: Lifecycle, request: api.RestoreRequest) -> Outcome:
    session = lifecycle.session
    checkpoints = session.checkpoints
    refuse_if_ended(session)
    lease = await lease_at_rest(lifecycle) if session.lease else None
    if lease and lease.box.state.checkpoint:
        await lease.saver.collect(session.report.progress)
    wanted = request.checkpoint or session.record.head
    info = checkpoints.find(wanted)
    if not wanted or not info:
        hint = suggestion(wanted or "", (other.id for other in checkpoints.list()))
        what = f"no checkpoint {quoted(wanted)}.{hint}" if wanted else "no checkpoint yet."
        raise NotFound(f"There is {what} List them with `checkpoints`.")
    checkpoints.pin(wanted)
    undo = (await lease.saver.save()).id if lease else session.record.head
    checkpoints.pin(undo)
    async with checkpoints.lock:
        names = info.variables
        if lease:
            names = await lease.restorer.load(checkpoints.store.manifest(wanted), checkpoints.store, replace=True)
        checkpoints.continue_from(wanted)
    has_files = any(one and one.files_bytes for one in (info, checkpoints.find(undo)))
    files = "the box's own files are that checkpoint's, and the project's are" if has_files else "files are"
    text = f"Restored {counted(len(names), 'variable')} from checkpoint {wanted}; {files} unchanged."
    summary = text
    steps = [hints.Step("Undo", "restore", undo)] if undo and undo != wanted else []
    text += f" `restore {undo}` undoes that." * bool(steps)
    session.report.log(text)
    return replace(outcome_of(lifecycle, text), checkpoint=info, variables=names, summary=summary, steps=steps)


async def push(lifecycle: Lifecycle, request: api.PushRequest) -> Outcome:
    manifest, parcel = open_parcel(lifecycle.session.home.parcel(request.parcel))
    refuse_if_ended(lifecycle.session)
    lease = await lease_at_rest(lifecycle)
    names = await lease.restorer.load(manifest, parcel, replace=False)
    return replace(outcome_of(lifecycle, f"Copied {some(names, 10) or 'nothing'} to the box."), variables=names)


async def pull(lifecycle: Lifecycle, request: api.PullRequest) -> Outcome:
    """Without names, all of the last checkpoint. A sleeping session is not woken for this."""
    session = lifecycle.session
    if request.names or not session.record.detached_relay:  # `detach` has asked already
        await confirm_unpickling(session, "Nothing was copied.")
    if session.lease and request.names:
        parcel = await _pull_from_box(session, await lease_at_rest(lifecycle), request.names)
    else:
        parcel = await _pull_from_checkpoint(session, request.names)
    return replace(outcome_of(lifecycle, "Packed."), parcel=parcel)


async def _pull_from_box(session: Session, lease: Lease, names: list[str]) -> str:
    link = lease.box.link
    await lease.group.after_cell()  # a variable may need a module that the box wrote
    manifest = await lease.saver.checkpoint_now(names)
    with new_parcel(session.home) as (parcel_id, parcel):
        progress = session.report.progress
        sizes = await lease.saver.transfer.make_here(manifest.sources, manifest.chunks, parcel, progress)
        await transfer.download(sizes, parcel, link.bulk_call, progress, link.window)
        parcel.commit(manifest)
    return parcel_id


async def _pull_from_checkpoint(session: Session, names: list[str] | None) -> str:
    checkpoints = session.checkpoints
    if work_left_on_disk(session):
        raise Refused(
            "The newest variables are on the stopped box's disk.", hint=hints.run("Run `wake` first.", "Wake", "wake")
        )
    async with checkpoints.lock:
        if not session.record.head:
            raise NotFound("There is no checkpoint to take variables from. Run a cell first.")
        manifest = checkpoints.store.manifest(session.record.head)
        if not names:
            session.record.brought_home = manifest.id
            session.save()
        return await checkpoints.pack_for_laptop(_only(manifest, names) if names else manifest)


def _only(manifest: Manifest, names: list[str]) -> Manifest:
    for name in names:
        if name not in manifest.variables and name not in manifest.skipped:
            hint = suggestion(name, manifest.variables)
            raise NotFound(f"There is no variable {quoted(name)} to copy.{hint} Nothing was copied.")
    parts = [part for part in manifest.parts if not set(names).isdisjoint(part.names)]
    skipped = {name: why for name, why in manifest.skipped.items() if name in names}
    return replace(manifest, parts=parts, skipped=skipped, process=None)

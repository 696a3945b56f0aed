"""The verbs that act on a session's variables and checkpoints."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from dataclasses import replace

from ..checkpoint import transfer
from ..checkpoint.manifest import Manifest
from ..checkpoint.store import Store
from ..link.frames import Frame
from ..model import api
from ..model.api import CheckpointInfo, Outcome
from ..model.errors import GpuextError, NotFound
from ..model.text import counted, quoted, some, suggestion
from .actions import box_at_rest, confirm_unpickling, outcome_of, refuse_if_ended, what_is_saved
from .supervisor import Supervisor
from .vault import describe, open_parcel


async def checkpoint(supervisor: Supervisor, request: api.Action) -> Outcome:
    refuse_if_ended(supervisor)
    vault = supervisor.session.vault
    if supervisor.takes_requests and supervisor.live:
        await supervisor.live.save()  # without the lock, as it may wait long for a cell
    else:
        async with supervisor.lock:
            if supervisor.live:
                await supervisor.live.save()
    vault.pin(supervisor.session.record.head)
    return replace(
        outcome_of(supervisor, what_is_saved(supervisor)), checkpoint=vault.find(supervisor.session.record.head)
    )


async def list_checkpoints(supervisor: Supervisor) -> list[CheckpointInfo]:
    live, vault = supervisor.live, supervisor.session.vault
    if not live or not supervisor.takes_requests:
        return vault.list()
    on_box = []
    with contextlib.suppress(GpuextError, asyncio.TimeoutError):
        on_box.append(describe(await asyncio.wait_for(live.ferry.newest(to_fetch=False), 5), safe=False))
    return [info for info in on_box if not vault.find(info.id)] + vault.list()


async def restore(supervisor: Supervisor, request: api.RestoreRequest) -> Outcome:
    session, vault = supervisor.session, supervisor.session.vault
    async with supervisor.lock:
        refuse_if_ended(supervisor)
        live = await box_at_rest(supervisor) if supervisor.live else None
        if live and live.checkpoint:
            await live.collect(session.report.progress)
        wanted = request.checkpoint or session.record.head
        if not wanted or not (info := vault.find(wanted)):
            hint = suggestion(wanted or "", (other.id for other in vault.list()))
            what = f"no checkpoint {quoted(wanted)}.{hint}" if wanted else "no checkpoint yet."
            raise NotFound(f"There is {what} List them with `checkpoints`.")
        vault.pin(wanted)
        undo = (await live.save()).id if live else session.record.head
        vault.pin(undo)
        async with vault.lock:
            names = info.variables
            if live:
                names = await live.refill.load(vault.store.manifest(wanted), vault.store, replace=True)
            vault.continue_from(wanted)
        text = f"Restored {counted(len(names), 'variable')} from checkpoint {wanted}; files are unchanged."
        text += f" `restore {undo}` undoes that." if undo and undo != wanted else ""
        session.report.log(text)
        return replace(outcome_of(supervisor, text), checkpoint=info, variables=names)


async def push(supervisor: Supervisor, request: api.PushRequest) -> Outcome:
    manifest, parcel = open_parcel(supervisor.session.home.parcel(request.parcel))
    async with supervisor.lock:
        refuse_if_ended(supervisor)
        if not supervisor.live:
            await supervisor.wake()
        live = await box_at_rest(supervisor)
        names = await live.refill.load(manifest, parcel, replace=False)
    return replace(outcome_of(supervisor, f"Copied {some(names, 10) or 'nothing'} to the box."), variables=names)


async def pull(supervisor: Supervisor, request: api.PullRequest) -> Outcome:
    """Without names, all of the last checkpoint. A sleeping session is not woken for this."""
    session, vault = supervisor.session, supervisor.session.vault
    parcel_id = secrets.token_hex(8)
    async with supervisor.lock:
        if request.names or not session.record.detached_relay:  # `detach` has asked already
            await confirm_unpickling(supervisor, "Nothing was copied.")
        if supervisor.live and request.names:
            live = await box_at_rest(supervisor)
            await live.after_cell()  # a variable may need a module that the box wrote
            saved = await live.link.call("variables.save", Frame({"names": request.names}))
            parcel = Store(session.home.parcel(parcel_id))
            manifest, progress = Manifest.decode(bytes(saved.body)), session.report.progress
            await transfer.download(manifest.chunks, parcel, live.link.bulk_call, progress, live.link.window)
            parcel.commit(manifest)
            return replace(outcome_of(supervisor, "Packed."), parcel=parcel_id)
        async with vault.lock:
            if not session.record.head:
                raise NotFound("There is no checkpoint to take variables from. Run a cell first.")
            manifest = vault.store.manifest(session.record.head)
            if request.names:
                manifest = _only(manifest, request.names)
            else:
                session.record.brought_home = manifest.id
                session.save()
            wanted = replace(manifest, setup=[], loop=None, before_cut=None)
            await vault.pack(wanted, Store(session.home.parcel(parcel_id)), session.report.progress)
    return replace(outcome_of(supervisor, "Packed."), parcel=parcel_id)


def _only(manifest: Manifest, names: list[str]) -> Manifest:
    for name in names:
        if name not in manifest.variables and name not in manifest.skipped:
            hint = suggestion(name, manifest.variables)
            raise NotFound(f"There is no variable {quoted(name)} to copy.{hint} Nothing was copied.")
    parts = [part for part in manifest.parts if not set(names).isdisjoint(part.names)]
    skipped = {name: why for name, why in manifest.skipped.items() if name in names}
    return replace(manifest, parts=parts, skipped=skipped, process=None)

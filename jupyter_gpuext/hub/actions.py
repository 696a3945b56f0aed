"""The verbs that act on an existing session."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from dataclasses import replace
from pathlib import Path

from ..checkpoint import transfer
from ..checkpoint.manifest import Manifest
from ..checkpoint.store import Store
from ..link.frames import Frame
from ..model import api
from ..model.api import CheckpointInfo, Outcome
from ..model.errors import GpuextError, NotFound, Refused, UsageError
from ..model.states import BoxState, State, Trigger
from ..model.text import counted, printable, quoted, some, suggestion, with_reasons
from ..model.units import format_bytes, format_duration
from ..settings import LIMITS, resolve
from . import file_actions
from .detached_run import read_run
from .events import waiting_caller
from .live_box import LiveBox
from .status import session_info
from .supervisor import Supervisor
from .vault import describe, open_parcel

LISTED = 30


async def set_limits(supervisor: Supervisor, request: api.SetRequest) -> Outcome:
    """Takes no lock, so that it works whatever else is going on."""
    session = supervisor.session
    _refuse_if_ended(supervisor)
    if not request.options or not request.options.keys() <= set(LIMITS):
        raise UsageError("Say what to change: --idle, --budget, --max-time or --max-price.")
    setup = session.record.setup
    resolve(session.home.config_file, Path(setup.folder), request.options)
    session.configure(replace(setup, settings=setup.settings | request.options, flags=setup.flags | request.options))
    if "idle" in request.options:
        session.touch()
    settings = session.settings
    budget, cap = ("off" if amount is None else f"{amount} USD" for amount in (settings.budget, settings.max_price))
    text = (
        f"Limits of {session.record.name}: idle {format_duration(settings.idle)}, "
        f"max time {format_duration(settings.max_time)}, budget {budget}, max price {cap}."
    )
    session.report.log(text)
    return _outcome(supervisor, text)


async def sleep(supervisor: Supervisor, request: api.Action) -> Outcome:
    supervisor.call_off_start()
    if supervisor.recovery.is_due:  # or the cell that waits would get the lock first, and rent a box
        supervisor.inbox.drop_waiting()
    async with supervisor.lock:
        _refuse_if_ended(supervisor)
        name = supervisor.session.record.name
        if not supervisor.live:
            supervisor.inbox.drop_waiting()
            supervisor.detached_run.pause()
            supervisor.recovery.is_due = False
            return _outcome(supervisor, f"{name} is already asleep.")
        await confirm_interrupt(supervisor, "go to sleep")
        await supervisor.release()
        return _outcome(supervisor, f"{name} is asleep. {_saved(supervisor)} The next cell wakes it.")


async def wake(supervisor: Supervisor, request: api.Action) -> Outcome:
    async with supervisor.lock:
        _refuse_if_ended(supervisor)
        name = supervisor.session.record.name
        supervisor.session.touch()
        if live := supervisor.live:
            await live.link.ready()
            await supervisor.detached_run.hand_to(live)  # a `sleep` that failed has paused it
            return _outcome(supervisor, f"{name} is awake on {live.box.id}.")
        restored = await supervisor.wake()
        text = f"{name} woke on {session_info(supervisor).box_id}, with {counted(len(restored), 'variable')} restored."
        return replace(_outcome(supervisor, text), variables=restored)


async def down(supervisor: Supervisor, request: api.Action) -> Outcome:
    name = supervisor.session.record.name
    supervisor.inbox.drop_waiting()
    supervisor.call_off_start()
    async with supervisor.lock:
        if supervisor.disposal.unconfirmed:
            await supervisor.disposal.retry_now()
        if supervisor.session.state is State.ENDED:
            supervisor.disposal.forget_keys_if_done()
            return _outcome(supervisor, f"{name} has already ended.")
        await _end(supervisor, "end the session")
        dismiss_client(supervisor, f"The session {name} was ended with `down`.")
        return _outcome(supervisor, f"{name} has ended. {_saved(supervisor)} `attach --resume` takes it up again.")


async def detach(supervisor: Supervisor, request: api.DetachRequest) -> Outcome:
    session, record = supervisor.session, supervisor.session.record
    async with supervisor.lock:
        if record.relay is None and record.detached_relay is None:
            raise Refused(f"No notebook is attached to {record.name}. End the session with `down`.")
        await _confirm_unpickling(supervisor, "To end the session without its variables, use `down`.")
        if session.state is not State.ENDED and not request.keep:
            await _end(supervisor, "detach", for_laptop=True)
        elif supervisor.live:
            await confirm_interrupt(supervisor, "detach")
            await supervisor.stop_cell()
            await supervisor.live.save(for_laptop=True)
        record.detached_relay = record.relay or record.detached_relay
        dismiss_client(supervisor, f"The session {record.name} was detached.")
        kept = f" {supervisor.live.box.id} is kept until it is idle, or until `down`." if supervisor.live else ""
        return _outcome(supervisor, f"Detached from {record.name}: cells run on the laptop again.{kept}")


async def checkpoint(supervisor: Supervisor, request: api.Action) -> Outcome:
    _refuse_if_ended(supervisor)
    vault = supervisor.session.vault
    if supervisor.takes_requests and supervisor.live:
        await supervisor.live.save()  # without the lock, as it may wait long for a cell
    else:
        async with supervisor.lock:
            if supervisor.live:
                await supervisor.live.save()
    vault.pin(supervisor.session.record.head)
    return replace(_outcome(supervisor, _saved(supervisor)), checkpoint=vault.find(supervisor.session.record.head))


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
        _refuse_if_ended(supervisor)
        live = await _box_at_rest(supervisor) if supervisor.live else None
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
        return replace(_outcome(supervisor, text), checkpoint=info, variables=names)


async def push(supervisor: Supervisor, request: api.PushRequest) -> Outcome:
    manifest, parcel = open_parcel(supervisor.session.home.parcel(request.parcel))
    async with supervisor.lock:
        _refuse_if_ended(supervisor)
        if not supervisor.live:
            await supervisor.wake()
        live = await _box_at_rest(supervisor)
        names = await live.refill.load(manifest, parcel, replace=False)
    return replace(_outcome(supervisor, f"Copied {some(names, 10) or 'nothing'} to the box."), variables=names)


async def pull(supervisor: Supervisor, request: api.PullRequest) -> Outcome:
    """Without names, all of the last checkpoint. A sleeping session is not woken for this."""
    session, vault = supervisor.session, supervisor.session.vault
    parcel_id = secrets.token_hex(8)
    async with supervisor.lock:
        if request.names or not session.record.detached_relay:  # `detach` has asked already
            await _confirm_unpickling(supervisor, "Nothing was copied.")
        if supervisor.live and request.names:
            live = await _box_at_rest(supervisor)
            await live.after_cell()  # a variable may need a module that the box wrote
            saved = await live.link.call("variables.save", Frame({"names": request.names}))
            parcel = Store(session.home.parcel(parcel_id))
            manifest, progress = Manifest.decode(bytes(saved.body)), session.report.progress
            await transfer.download(manifest.chunks, parcel, live.link.bulk_call, progress, live.link.window)
            parcel.commit(manifest)
            return replace(_outcome(supervisor, "Packed."), parcel=parcel_id)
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
    return replace(_outcome(supervisor, "Packed."), parcel=parcel_id)


async def run_detached(supervisor: Supervisor, request: api.RunRequest) -> Outcome:
    notebook = read_run(request.notebook, request.output)  # before a box is rented for it
    async with supervisor.lock:
        _refuse_if_ended(supervisor)
        if supervisor.session.record.run_output:
            raise Refused("The session has a detached run already. Wait for it, or end it with `down`.")
        if not supervisor.live:
            await supervisor.wake()
        live = await _box_at_rest(supervisor)
        await supervisor.detached_run.start(live, notebook, request.output)
    name = supervisor.session.record.name
    return _outcome(supervisor, f"{name} runs on {live.box.id}, which is released at its end. `status` follows it.")


async def trash(supervisor: Supervisor, request: api.TrashRequest) -> Outcome:
    session = supervisor.session
    if request.restore:
        text, files = await file_actions.restore_from_trash(session, request.paths, request.version)
    elif request.version:
        raise UsageError("--version chooses what to restore. Add --restore.")
    else:
        text, files = await file_actions.list_trash(session, request.paths)
    return replace(_outcome(supervisor, text), trash=files)


async def sync(supervisor: Supervisor, request: api.Action) -> Outcome:
    async with supervisor.lock:
        _refuse_if_ended(supervisor)
        if not (live := supervisor.live):
            return _outcome(supervisor, "The session has no box now. Its next one gets the folder as it is then.")
        await live.flush_files(supervisor.session.report.progress, thorough=True)
    conflicts = [printable(path) for path in live.sync.conflicts]
    skipped = {printable(path): printable(why) for path, why in live.sync.skipped.items()}
    lines = ["The folder is in sync" + (", but for:" if skipped else ".")]
    lines += [f"  {path}: {why}" for path, why in list(skipped.items())[:LISTED]]
    lines += [f"  … and {len(skipped) - LISTED:,} more, which --json lists"] * (len(skipped) > LISTED)
    lines += [f"Conflict copy: {path}" for path in conflicts]
    return replace(_outcome(supervisor, "\n".join(lines)), conflicts=conflicts, skipped_files=skipped)


async def forward(supervisor: Supervisor, request: api.ForwardRequest) -> Outcome:
    _refuse_if_ended(supervisor)
    port, wanted = request.port, request.local or request.port
    if not (0 < port < 65536 and 0 < wanted < 65536):
        raise UsageError("A port is a number from 1 to 65535. Write it like 6006, or 6006:16006.")
    if supervisor.session.record.setup.target == "local" and wanted == port:
        return _outcome(supervisor, f"The box is this machine, so its port is at http://localhost:{port} already.")
    local = await supervisor.ports.forward(port, request.local)
    moved = f", as {wanted} is not free here" * (local != wanted)
    return _outcome(supervisor, f"Port {port} of the box is at http://localhost:{local}{moved}.")


async def confirm_interrupt(supervisor: Supervisor, purpose: str) -> None:
    if (caller := waiting_caller()) and caller.may_interrupt:
        return
    if supervisor.live and not supervisor.live.about:  # a new hub does not know yet whether a cell runs
        with contextlib.suppress(GpuextError):
            await supervisor.live.link.ready()
    if supervisor.cell and not await supervisor.session.report.confirm(
        f"A cell is running. Interrupt it and {purpose}?"
    ):
        raise Refused(f"A cell is running. Wait for it, or add --yes to interrupt it and {purpose}.")


async def destroy_stopped_boxes(supervisor: Supervisor, purpose: str) -> bool:
    """Returns whether none is left. One that holds the only copy of a file needs consent."""
    session, none_left = supervisor.session, True
    for box in session.ledger.boxes(session.record.id):
        if box.state not in (BoxState.STOPPED, BoxState.STOPPING):
            continue
        place = f"on {box.id}" if box.price_per_hour else f"in {box.root} on {box.setup.target}"
        loss = f"These files exist only {place}: {with_reasons(box.stranded)}."
        if box.stranded and not await session.report.confirm(f"{loss} Lose them by {purpose}?"):
            session.report.warn(f"{loss} It was kept.")
            none_left = False
        else:
            await supervisor.disposal.release(box, keep_disk=False)
    return none_left


def dismiss_client(supervisor: Supervisor, reason: str) -> None:
    """The relay's id stops being valid, which it learns when it connects again."""
    supervisor.session.report.log(reason)
    supervisor.inbox.drop_waiting()
    supervisor.session.record.relay = None
    supervisor.session.save()
    supervisor.outbox.disconnect()


async def _end(supervisor: Supervisor, purpose: str, *, for_laptop: bool = False) -> None:
    if supervisor.live:
        await confirm_interrupt(supervisor, purpose)
        await supervisor.release(leaving=True, for_laptop=for_laptop)
    await supervisor.detached_run.call_off()
    if not await destroy_stopped_boxes(supervisor, "ending the session"):
        raise Refused("A stopped box holds files that are not home. `wake` it to fetch them, or add --yes.")
    supervisor.session.record.forwards, supervisor.session.secrets = {}, {}
    supervisor.ports.close()
    supervisor.session.fire(Trigger.END)
    supervisor.disposal.forget_keys_if_done()


async def _confirm_unpickling(supervisor: Supervisor, otherwise: str) -> None:
    risk = "This session has run on a stranger's computer, and loading its variables can run its code on your laptop."
    session = supervisor.session
    if session.record.met_stranger and not await session.report.confirm(f"{risk} Load them?"):
        raise Refused(f"{risk} Add --yes to load them. {otherwise}")


async def _box_at_rest(supervisor: Supervisor) -> LiveBox:
    live = supervisor.live
    assert live
    await live.before_cell()
    if supervisor.cell:
        raise Refused("A cell is running. Wait for it or interrupt it, then try again.")
    supervisor.session.touch()
    return live


def _only(manifest: Manifest, names: list[str]) -> Manifest:
    for name in names:
        if name not in manifest.variables and name not in manifest.skipped:
            hint = suggestion(name, manifest.variables)
            raise NotFound(f"There is no variable {quoted(name)} to copy.{hint} Nothing was copied.")
    parts = [part for part in manifest.parts if not set(names).isdisjoint(part.names)]
    skipped = {name: why for name, why in manifest.skipped.items() if name in names}
    return replace(manifest, parts=parts, skipped=skipped, process=None)


def _refuse_if_ended(supervisor: Supervisor) -> None:
    if supervisor.session.state is State.ENDED:
        raise Refused(f"The session {supervisor.session.record.name} has ended. Take it up with `attach --resume`.")


def _saved(supervisor: Supervisor) -> str:
    session = supervisor.session
    if not (info := session.vault.find(session.record.head)):
        return "It has no checkpoint."
    if info.reasons:
        session.report.warn(f"Not saved: {with_reasons(info.reasons)}.")
    return f"Checkpoint {info.id} holds {counted(len(info.variables), 'variable')} ({format_bytes(info.bytes)})."


def _outcome(supervisor: Supervisor, message: str) -> Outcome:
    return Outcome(message, session_info(supervisor))

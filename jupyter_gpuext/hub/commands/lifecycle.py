"""The verbs that act on a session as a whole. The route table says which of them run with its lock."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...model import api, hints
from ...model.api import Outcome
from ...model.errors import GpuextError, Refused, UsageError, needs_consent
from ...model.states import BoxState, State
from ...model.text import counted, some
from ...model.units import format_duration
from ...settings import LIMITS, resolve
from ..billing.worst_case import away_s
from ..box.stopped_files import collect_files
from ..session.away_work import take_before_end
from ..session.detached_run import read_run
from ..session.lifecycle import Lifecycle
from .shared import confirm_unpickling, lease_at_rest, outcome_of, refuse_if_ended, what_is_saved, work_left_on_disk
from .status import session_info


async def set_limits(lifecycle: Lifecycle, request: api.SetRequest) -> Outcome:
    session = lifecycle.session
    refuse_if_ended(session)
    if not request.options or not request.options.keys() <= set(LIMITS):
        raise UsageError("Say what to change: --idle, --away, --budget, --max-time or --max-price.")
    setup = session.record.setup
    resolve(session.home.config_file, Path(setup.folder), request.options)
    inherited = [name for name in setup.inherited if name not in request.options]
    options = request.options
    session.configure(
        replace(setup, settings=setup.settings | options, flags=setup.flags | options, inherited=inherited)
    )
    await lifecycle.sharing.pass_on_limits()
    if "idle" in request.options:
        session.touch()
    settings = session.settings
    budget, cap = ("off" if amount is None else f"{amount} USD" for amount in (settings.budget, settings.max_price))
    text = (
        f"Limits of {session.record.name}: idle {format_duration(settings.idle)}, "
        f"away {format_duration(away_s(session.setup_in_force))}, "
        f"max time {format_duration(settings.max_time)}, budget {budget}, max price {cap}."
    )
    if names := some(one.name for one in session.sharers):
        text += f" It shares its box with {names}, and the strictest of their limits hold for all."
    session.report.log(text)
    outcome = outcome_of(lifecycle, text)
    if session.lease:
        await session.lease.send_limits()
    return outcome


async def sleep(lifecycle: Lifecycle, request: api.Action) -> Outcome:
    session = lifecycle.session
    refuse_if_ended(session)
    if not session.lease:
        session.requests.drop_waiting()
        session.detached_run.pause()
        lifecycle.losses.forget_replacement()
        return outcome_of(lifecycle, f"{session.record.name} is already asleep.")
    await session.confirm_interrupt("go to sleep")
    await lifecycle.release()
    text = f"{session.record.name} is asleep. {what_is_saved(session)} The next cell wakes it."
    return outcome_of(lifecycle, text + _who_stays(lifecycle))


async def wake(lifecycle: Lifecycle, request: api.Action) -> Outcome:
    session = lifecycle.session
    refuse_if_ended(session)
    session.touch()
    if lease := session.lease:
        await lease.box.link.ready()
        await session.detached_run.hand_to(lease)  # a `sleep` that failed has paused it
        return outcome_of(lifecycle, f"{session.record.name} is awake on {lease.box.record.machine_id}.")
    restored = await lifecycle.wake()
    info = session_info(lifecycle)
    text = f"{info.name} woke on {info.box_id}, with {counted(len(restored), 'variable')} restored."
    return Outcome(text, info, variables=restored)


async def down(lifecycle: Lifecycle, request: api.Action) -> Outcome:
    session = lifecycle.session
    name = session.record.name
    if lifecycle.releases.unconfirmed:
        await lifecycle.releases.retry_now()
    if session.state is State.ENDED:
        lifecycle.releases.forget_keys_if_done()
        return outcome_of(lifecycle, f"{name} has already ended.")
    had_box = session.lease is not None
    if had_box:
        await session.confirm_interrupt("end the session")
        await lifecycle.release(leaving=True)
    await _end(lifecycle, had_box=had_box)
    session.dismiss_client(f"The session {name} was ended with `down`.")
    saved = session.checkpoints.find(session.record.head)
    keep_s = session.laptop_settings.read().keep_ended
    until = f", for up to {format_duration(keep_s)}" if keep_s and saved and saved.expires and not saved.store else ""
    ended = f"{name} has ended. {what_is_saved(session)}"
    others = _who_stays(lifecycle)
    outcome = outcome_of(lifecycle, f"{ended} `attach --resume` takes it up again{until}.{others}")
    resume = f" Resume takes it up again{until}." * bool(saved and saved.variables)
    return replace(outcome, summary=ended + resume + others)


async def detach(lifecycle: Lifecycle, request: api.DetachRequest) -> Outcome:
    session = lifecycle.session
    record = session.record
    lease = session.lease
    if record.relay is None and record.detached_relay is None:
        raise Refused(f"No notebook is attached to {record.name}. End the session with `down`.")
    if work_left_on_disk(session):
        raise Refused(
            "The newest variables are on the stopped box's disk.",
            hint=hints.run("Run `wake`, and then `detach`.", "Wake", "wake"),
        )
    is_ending = session.state is not State.ENDED and not request.keep
    if not request.loaded:
        await confirm_unpickling(session, "To end the session without its variables, use `down`.")
    if lease and (not request.loaded or session.cell):
        await session.confirm_interrupt("detach", ends_processes=is_ending)
    if request.prepare:
        return await _prepare_detach(lifecycle)
    if lease:
        state = lease.box.state
        is_current = state.checkpoint == request.loaded and not (state.unsaved or state.cell)
        if is_ending:
            await lifecycle.release(leaving=True, for_laptop=True, has_checkpoint=is_current and not state.postponed)
        elif not is_current:
            await session.stop_cell()
            await lease.saver.save(for_laptop=True)
    if is_ending:
        await _end(lifecycle, had_box=bool(lease))
    record.note_detached(request.loaded)
    session.dismiss_client(f"The session {record.name} was detached.")
    kept = f" {session.lease.box.id} is kept until it is idle, or until `down`." if session.lease else ""
    saved = session.checkpoints.find(record.head)
    behind = (
        f" What cells wrote outside the project or to ignored paths stays in checkpoint {saved.id}: `files` lists it."
        if saved and saved.files_bytes
        else ""
    )
    return outcome_of(lifecycle, f"Detached from {record.name}: cells run on the laptop again.{kept}{behind}")


async def run_detached(lifecycle: Lifecycle, request: api.RunRequest) -> Outcome:
    session = lifecycle.session
    notebook = read_run(request.notebook, request.output)  # before a box is rented for it
    refuse_if_ended(session)
    if session.record.run_output:
        raise Refused("The session has a detached run already. Wait for it, or end it with `down`.")
    await session.folder.require()
    lease = await lease_at_rest(lifecycle)
    session.output.log.forget_run()
    await session.detached_run.start(lease, notebook, request.output)
    text = f"{session.record.name} runs on {lease.box.id}, which is released at its end. `status` follows it."
    return outcome_of(lifecycle, text)


async def forward(lifecycle: Lifecycle, request: api.ForwardRequest) -> Outcome:
    session = lifecycle.session
    refuse_if_ended(session)
    port = request.port
    wanted = request.local or port
    if not (0 < port < 65536 and 0 < wanted < 65536):
        raise UsageError("A port is a number from 1 to 65535. Write it like 6006, or 6006:16006.")
    if request.remove:
        await session.ports.remove(port)
        return outcome_of(lifecycle, f"Port {port} of the box is no longer forwarded.")
    if session.record.setup.target == "local" and wanted == port:
        return outcome_of(lifecycle, f"The box is this machine, so its port is at http://localhost:{port} already.")
    local = await session.ports.forward(port, request.local)
    moved = f", as {wanted} is not free here" * (local != wanted)
    return outcome_of(lifecycle, f"Port {port} of the box is at http://localhost:{local}{moved}.")


def _who_stays(lifecycle: Lifecycle) -> str:
    names = some(one.record.name for one in lifecycle.sharing.others if one.lease)
    return f" The box stays up for {names}." * bool(names)


async def _prepare_detach(lifecycle: Lifecycle) -> Outcome:
    """Without a parcel if the save fails, which the `detach` that follows then deals with."""
    session = lifecycle.session
    checkpoints = session.checkpoints
    try:
        if lease := session.lease:
            await session.stop_cell()
            await lease.saver.save(for_laptop=True)
    except (GpuextError, OSError):
        return outcome_of(lifecycle, "Not saved.")
    if not session.record.head:
        return outcome_of(lifecycle, "It has no checkpoint.")
    async with checkpoints.lock:
        manifest = checkpoints.store.manifest(session.record.head)
        parcel = await checkpoints.pack_for_laptop(manifest)
    return replace(outcome_of(lifecycle, "Packed."), parcel=parcel, checkpoint=checkpoints.find(manifest.id))


async def _end(lifecycle: Lifecycle, *, had_box: bool) -> None:
    if not had_box:
        await _rescue_from_stopped_boxes(lifecycle)
    await lifecycle.collect_stopped_work()
    await take_before_end(lifecycle.session)
    await lifecycle.session.detached_run.call_off(None)
    if not await lifecycle.releases.destroy_stopped("ending the session"):
        raise needs_consent(
            "A stopped box holds files that are not home.",
            "`wake` it to fetch them, or add --yes.",
            hints.Step("Wake", "wake"),
        )
    lifecycle.end()


async def _rescue_from_stopped_boxes(lifecycle: Lifecycle) -> None:
    """If the folder went while the session slept, a disk that was kept may have the only copy of it."""
    session = lifecycle.session
    if not session.folder.is_missing or session.record.rescue:
        return
    for box in session.boxes():
        if box.state is not BoxState.STOPPED or box.stranded:
            continue
        box.note_stranded({"those of the project": "its folder on the laptop is missing"})
        session.ledger.save_box(box)
        if not box.is_rented and not box.can.is_queued:  # any other is asked about, as its start is dear or slow
            await collect_files(session, session.folder, session.fleet, lifecycle.releases, box)
            session.folder.tell_problem()

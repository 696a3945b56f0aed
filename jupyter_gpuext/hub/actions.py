"""The verbs that act on a session as a whole, and what every verb on a session shares."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from ..model import api
from ..model.api import Outcome
from ..model.errors import GpuextError, Refused, UsageError
from ..model.states import BoxState, State, Trigger
from ..model.text import counted, with_reasons
from ..model.units import format_bytes, format_duration
from ..settings import LIMITS, resolve
from .detached_run import read_run
from .events import waiting_caller
from .live_box import LiveBox
from .status import session_info
from .supervisor import Supervisor


async def set_limits(supervisor: Supervisor, request: api.SetRequest) -> Outcome:
    """Takes no lock, so that it works whatever else is going on."""
    session = supervisor.session
    refuse_if_ended(supervisor)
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
    return outcome_of(supervisor, text)


async def sleep(supervisor: Supervisor, request: api.Action) -> Outcome:
    supervisor.call_off_start()
    if supervisor.recovery.is_due:  # or the cell that waits would get the lock first, and rent a box
        supervisor.inbox.drop_waiting()
    async with supervisor.lock:
        refuse_if_ended(supervisor)
        name = supervisor.session.record.name
        if not supervisor.live:
            supervisor.inbox.drop_waiting()
            supervisor.detached_run.pause()
            supervisor.recovery.is_due = False
            return outcome_of(supervisor, f"{name} is already asleep.")
        await confirm_interrupt(supervisor, "go to sleep")
        await supervisor.release()
        return outcome_of(supervisor, f"{name} is asleep. {what_is_saved(supervisor)} The next cell wakes it.")


async def wake(supervisor: Supervisor, request: api.Action) -> Outcome:
    async with supervisor.lock:
        refuse_if_ended(supervisor)
        name = supervisor.session.record.name
        supervisor.session.touch()
        if live := supervisor.live:
            await live.link.ready()
            await supervisor.detached_run.hand_to(live)  # a `sleep` that failed has paused it
            return outcome_of(supervisor, f"{name} is awake on {live.box.id}.")
        restored = await supervisor.wake()
        text = f"{name} woke on {session_info(supervisor).box_id}, with {counted(len(restored), 'variable')} restored."
        return replace(outcome_of(supervisor, text), variables=restored)


async def down(supervisor: Supervisor, request: api.Action) -> Outcome:
    name = supervisor.session.record.name
    supervisor.inbox.drop_waiting()
    supervisor.call_off_start()
    async with supervisor.lock:
        if supervisor.disposal.unconfirmed:
            await supervisor.disposal.retry_now()
        if supervisor.session.state is State.ENDED:
            supervisor.disposal.forget_keys_if_done()
            return outcome_of(supervisor, f"{name} has already ended.")
        await _end(supervisor, "end the session")
        dismiss_client(supervisor, f"The session {name} was ended with `down`.")
        return outcome_of(
            supervisor, f"{name} has ended. {what_is_saved(supervisor)} `attach --resume` takes it up again."
        )


async def detach(supervisor: Supervisor, request: api.DetachRequest) -> Outcome:
    session, record = supervisor.session, supervisor.session.record
    async with supervisor.lock:
        if record.relay is None and record.detached_relay is None:
            raise Refused(f"No notebook is attached to {record.name}. End the session with `down`.")
        await confirm_unpickling(supervisor, "To end the session without its variables, use `down`.")
        if session.state is not State.ENDED and not request.keep:
            await _end(supervisor, "detach", for_laptop=True)
        elif supervisor.live:
            await confirm_interrupt(supervisor, "detach")
            await supervisor.stop_cell()
            await supervisor.live.save(for_laptop=True)
        record.detached_relay = record.relay or record.detached_relay
        dismiss_client(supervisor, f"The session {record.name} was detached.")
        kept = f" {supervisor.live.box.id} is kept until it is idle, or until `down`." if supervisor.live else ""
        return outcome_of(supervisor, f"Detached from {record.name}: cells run on the laptop again.{kept}")


async def run_detached(supervisor: Supervisor, request: api.RunRequest) -> Outcome:
    notebook = read_run(request.notebook, request.output)  # before a box is rented for it
    async with supervisor.lock:
        refuse_if_ended(supervisor)
        if supervisor.session.record.run_output:
            raise Refused("The session has a detached run already. Wait for it, or end it with `down`.")
        if not supervisor.live:
            await supervisor.wake()
        live = await box_at_rest(supervisor)
        await supervisor.detached_run.start(live, notebook, request.output)
    name = supervisor.session.record.name
    return outcome_of(supervisor, f"{name} runs on {live.box.id}, which is released at its end. `status` follows it.")


async def forward(supervisor: Supervisor, request: api.ForwardRequest) -> Outcome:
    refuse_if_ended(supervisor)
    port, wanted = request.port, request.local or request.port
    if not (0 < port < 65536 and 0 < wanted < 65536):
        raise UsageError("A port is a number from 1 to 65535. Write it like 6006, or 6006:16006.")
    if supervisor.session.record.setup.target == "local" and wanted == port:
        return outcome_of(supervisor, f"The box is this machine, so its port is at http://localhost:{port} already.")
    local = await supervisor.ports.forward(port, request.local)
    moved = f", as {wanted} is not free here" * (local != wanted)
    return outcome_of(supervisor, f"Port {port} of the box is at http://localhost:{local}{moved}.")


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


async def confirm_unpickling(supervisor: Supervisor, otherwise: str) -> None:
    risk = "This session has run on a stranger's computer, and loading its variables can run its code on your laptop."
    session = supervisor.session
    if session.record.met_stranger and not await session.report.confirm(f"{risk} Load them?"):
        raise Refused(f"{risk} Add --yes to load them. {otherwise}")


async def box_at_rest(supervisor: Supervisor) -> LiveBox:
    live = supervisor.live
    assert live
    await live.before_cell()
    if supervisor.cell:
        raise Refused("A cell is running. Wait for it or interrupt it, then try again.")
    supervisor.session.touch()
    return live


def refuse_if_ended(supervisor: Supervisor) -> None:
    if supervisor.session.state is State.ENDED:
        raise Refused(f"The session {supervisor.session.record.name} has ended. Take it up with `attach --resume`.")


def what_is_saved(supervisor: Supervisor) -> str:
    session = supervisor.session
    if not (info := session.vault.find(session.record.head)):
        return "It has no checkpoint."
    if info.reasons:
        session.report.warn(f"Not saved: {with_reasons(info.reasons)}.")
    return f"Checkpoint {info.id} holds {counted(len(info.variables), 'variable')} ({format_bytes(info.bytes)})."


def outcome_of(supervisor: Supervisor, message: str) -> Outcome:
    return Outcome(message, session_info(supervisor))

"""`output` and `interrupt`, for whoever is not the session's notebook, or has missed what it showed."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace

from ...model import api
from ...model.errors import UsageError
from ...model.states import State
from ...model.text import printable, some
from ...protocol import streams
from ...protocol.from_client import Interrupt
from ...protocol.jupyter import is_exec
from ..session.lifecycle import Lifecycle
from ..session.session import Session
from .at_risk import hear_from_boxes
from .jobs import running_jobs, script_in
from .shared import outcome_of

#: How long an interrupt waits for the next cell of a detached run, which saves between two.
NEXT_CELL_S = 30


async def output(lifecycle: Lifecycle, query: Mapping[str, str]) -> api.SessionOutput:
    since = query.get("since", "0")
    if not (since.isascii() and since.isdigit() and len(since) < 19):
        raise UsageError("`since` is not a version. Give that of an earlier answer, or 0.")
    session = lifecycle.session
    await hear_from_boxes([session] if session.lease and not session.lease.box.about else [])
    only_last = query.get("last") in ("1", "true")
    found = session.output.log.read(
        has_kernel=session.output.client is not None,
        since=int(since),
        only_last=only_last,
        only_unsettled=query.get("unsettled") in ("1", "true"),
        running=_first_cell(session),
    )
    found.runs = [replace(run, code=script_in(run.code) or run.code) for run in found.runs]
    # The lock is held while its box starts, and while it is collected.
    is_going = session.lease or session.detached_run.waits_for_box or lifecycle.is_locked
    is_detached = bool(session.record.run_output and is_going)
    is_starting = session.state is State.STARTING or (bool(session.lease) and session.output.is_run_due)
    return replace(
        found,
        is_busy=bool(session.cell) or any(session.requests.cells) or is_detached,
        is_run_going=is_detached or (session.record.is_a_run and (is_starting or session.output.client is not None)),
    )


async def seen(lifecycle: Lifecycle, request: api.SeenRequest) -> api.SeenRequest:
    lifecycle.session.output.log.note_seen(request.shown, request.settled)
    return request


async def interrupt(lifecycle: Lifecycle, request: api.Action) -> api.Outcome:
    session = lifecycle.session
    if session.lease and not session.lease.box.about:  # a new hub does not know yet whether a cell runs
        await session.lease.box.link.ready()
    await session.changes.until(lambda: session.cell or not _is_between_cells_of_run(session), NEXT_CELL_S)
    cell = _first_cell(session)
    if not cell:
        return outcome_of(lifecycle, await _interrupt_commands(session))
    session.requests.interrupt(Interrupt(cell, secrets.token_hex(4)))
    if is_exec(cell):
        text = "The code of `exec` was interrupted."
    elif script := script_in(session.output.log.code_of(cell)):
        text = f"{script} was interrupted."
    else:
        text = "The cell was interrupted. Any that were queued behind it will not run."
    if any(one.id != cell and (one.is_exec or is_exec(cell)) for one in session.requests.cells):
        text += " What others have queued still gets its turn."
    if commands := [job.name for job in running_jobs(session) if job.kind == "shell"]:
        text += f" Still running: {some(commands)}. `interrupt` reaches that when no cell runs."
    return outcome_of(lifecycle, text)


def _first_cell(session: Session) -> str | None:
    return session.cell or next((cell.id for cell in session.requests.cells), None)


def _is_between_cells_of_run(session: Session) -> bool:
    run = session.lease and session.lease.box.state.run
    return bool(session.record.run_output and run and run.verdict is None)


async def _interrupt_commands(session: Session) -> str:
    name = session.record.name
    if session.record.run_output:
        return f"The detached run of {name} has no cell running now. `down` ends it."
    if lease := session.lease:
        await lease.box.link.ready()
        names = (await lease.box.link.call(streams.Interrupt(secrets.token_hex(4)))).names
        if names:
            return f"Interrupted: {printable(session.mask(some(one[:60] for one in names)))}."
    return f"No cell of {name} is running."

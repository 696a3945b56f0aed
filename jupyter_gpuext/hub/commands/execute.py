"""`exec`: code from outside the notebook, which takes its turn in the session's queue."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from ...link.tasks import within
from ...model import api, hints
from ...model.errors import ErrorInfo, GpuextError, Refused, TimedOut, UsageError
from ...model.text import last_lines
from ...model.units import MAX_DURATION_S, format_duration
from ...protocol.from_client import Interrupt, Request
from ..cells.execs import Exec
from ..session.session import INTERRUPT_GRACE_S, Session
from ..session.supervisor import Supervisor
from .shared import refuse_if_ended

Send = Callable[[api.Event], Awaitable[None]]


async def execute(
    supervisor: Supervisor, request: api.ExecRequest, send: Send, hub_is_ending: Callable[[], bool]
) -> api.Outcome:
    """`send` gets the printed text as it comes. A caller that hangs up takes its code with it."""
    session = supervisor.session
    _check(session, request)
    with session.output.execs.new() as running:
        if session.cell or any(session.requests.cells):
            running.tell(api.Event("progress", text="Waiting for the running cell"))
        supervisor.cells.submit(_request(running.id, request.code))
        passing_on = asyncio.ensure_future(_pass_on(running, send))
        try:
            has_ended = await running.changes.until(lambda: running.reply is not None, request.timeout_seconds)
            failure = _failure(running) if has_ended else await _time_out(session, running, request)
            await _bring_files_home(session, running, None if has_ended else INTERRUPT_GRACE_S)
            running.end({"status": "aborted"}, failure)
            await passing_on
        except asyncio.CancelledError:
            if running.reply is None and not hub_is_ending():
                _stop(session, running)
            raise
        finally:
            passing_on.cancel()
    executed = api.Executed(running.outputs.finished(), failure)
    return api.Outcome(failure.message if failure else "The code has run.", executed=executed)


def _check(session: Session, request: api.ExecRequest) -> None:
    refuse_if_ended(session)
    if not request.code.strip():
        raise UsageError("There is no code to run. Give some.")
    if request.timeout_seconds is not None and not 0 < request.timeout_seconds <= MAX_DURATION_S:
        raise UsageError("The time-out is out of range. Give one of up to 366 days, or none.")
    if session.record.run_output:
        name = session.record.name
        hint = hints.run(f"Wait for it with `gpuext wait {name}`, or use another session.", "Wait", "wait", name)
        raise Refused(f"The kernel of {name} belongs to a detached run.", hint=hint)


def _request(request_id: str, code: str) -> Request:
    """With no keyboard, so that `input()` raises."""
    header = {"msg_id": request_id, "msg_type": "execute_request", "session": "exec", "username": "", "version": "5.3"}
    return Request(header, {}, {"code": code, "silent": False, "store_history": True, "allow_stdin": False})


async def _pass_on(running: Exec, send: Send) -> None:
    while running.unread or running.reply is None:
        for event in running.take_unread():
            await send(event)
        await running.changes.until(lambda: running.unread or running.reply is not None)


def _failure(running: Exec) -> ErrorInfo | None:
    reply = running.reply or {}
    if running.failure or reply.get("status") == "ok":
        return running.failure
    name = str(reply.get("ename", "The code did not run"))
    if name == "KeyboardInterrupt":
        return GpuextError("The code was interrupted.", code="interrupted").info
    if name == "StdinNotImplementedError":
        return GpuextError("`exec` has no keyboard for input(). Put the value in the code.", code="cell_failed").info
    return GpuextError(last_lines(f"{name}: {reply.get('evalue', '')}").rstrip(":") + ".", code="cell_failed").info


def _stop(session: Session, running: Exec) -> None:
    if session.requests.get(running.id):
        session.requests.interrupt(Interrupt(running.id, secrets.token_hex(4)))


async def _time_out(session: Session, running: Exec, request: api.ExecRequest) -> ErrorInfo:
    pending = session.requests.get(running.id)
    has_begun = not pending or pending.sent or pending.has_lost_a_box
    _stop(session, running)
    has_ended = await running.changes.until(lambda: running.reply is not None, INTERRUPT_GRACE_S)
    after = f"The time-out of {format_duration(request.timeout_seconds)} has passed"
    if not has_begun:
        return TimedOut(f"{after} before the code's turn came, so it did not run. Give a longer --timeout.").info
    if has_ended:
        return TimedOut(f"{after}, so the code was interrupted. Give a longer --timeout.").info
    hint = hints.run("`interrupt` tries again, and `wait` waits for its end.", "Interrupt", "interrupt")
    return TimedOut(f"{after}. The code was sent an interrupt, and has not ended yet.", hint=hint).info


async def _bring_files_home(session: Session, running: Exec, patience_s: float | None) -> None:
    lease = session.lease
    if lease and running.is_from_box and (running.may_have_written or lease.box.files.owes_cell or lease.group.workers):
        try:
            fetching = lease.group.after_cell()
            await (fetching if patience_s is None else within(fetching, patience_s))
        except (GpuextError, OSError, asyncio.TimeoutError) as error:
            session.report.warn(f"The files are not home yet. {str(error) or 'They follow in the background.'}")

"""What several verbs check or say."""

from __future__ import annotations

from ...model import hints
from ...model.api import Outcome
from ...model.errors import Refused, needs_consent
from ...model.states import State
from ...model.text import counted, with_reasons
from ...model.units import format_bytes
from ..box.lease import Lease
from ..session.lifecycle import Lifecycle
from ..session.session import Session
from .status import session_info


def outcome_of(lifecycle: Lifecycle, message: str) -> Outcome:
    return Outcome(message, session_info(lifecycle))


def refuse_if_ended(session: Session) -> None:
    if session.state is State.ENDED:
        raise Refused(
            f"The session {session.record.name} has ended.",
            hint=hints.Hint("Take it up with `attach --resume`.", (hints.RESUME,)),
        )


async def confirm_unpickling(session: Session, otherwise: str) -> None:
    risk = "This session has run on a stranger's computer, and loading its variables can run its code on your laptop."
    if session.record.met_stranger and not await session.report.confirm(f"{risk} Load them?"):
        raise needs_consent(risk, f"Add --yes to load them. {otherwise}")


async def lease_at_rest(lifecycle: Lifecycle) -> Lease:
    """Wake the session if need be, and deliver its files. Raises if a cell is running."""
    session = lifecycle.session
    if not session.lease:
        await lifecycle.wake()
    lease = session.lease
    assert lease
    await lease.group.before_cell()
    if session.cell:
        raise Refused("A cell is running.", hint=hints.again("Wait for it or interrupt it, then try again."))
    session.touch()
    return lease


def work_left_on_disk(session: Session) -> bool:
    """Whether the session's newest variables are only on a stopped box."""
    boxes = () if session.lease else session.boxes()
    return any(box.has_work_left_on_disk and box.lost_at == session.record.head for box in boxes)


def what_is_saved(session: Session) -> str:
    info = session.checkpoints.find(session.record.head)
    if not info:
        return "It has no checkpoint."
    if work_left_on_disk(session):
        return "Its newest work is on the stopped box's disk."
    if info.reasons:
        session.report.warn(f"Not saved: {with_reasons(info.reasons)}.")
    return f"Checkpoint {info.id} holds {counted(len(info.variables), 'variable')} ({format_bytes(info.bytes)})."

"""What only a session's boxes hold. The list is empty only when that is known to be nothing."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ...link.tasks import polls
from ...model.states import AWAKE, BoxState, State
from ...model.text import some, with_reasons
from ...model.units import format_duration
from ..box.box import Box
from ..box.lease import Lease
from ..session.session import Session

#: What a box said longer ago than this, as before the laptop slept, may no longer hold.
FRESH_S = 12
#: How long `status` waits for a link that is just being made, and for its first news.
WAIT_S = 5


def at_risk(session: Session) -> list[str]:
    lease = session.lease
    risks = _on_leased_box(session, lease) if lease else []
    for box in session.boxes():
        is_in_use = lease is not None and box.id == lease.box.id and session.state in AWAKE
        if box.stranded and box.state is not BoxState.DESTROYING and not is_in_use:
            risks.append(f"only on the disk of {box.id}: {with_reasons(box.stranded)}")
    return risks


async def hear_from_boxes(sessions: Iterable[Session]) -> None:
    """So that the first `status` after the laptop's return can say more than that it does not know."""
    leases = [one.lease for one in sessions if one.lease and one.state in AWAKE]
    async for _ in polls(WAIT_S):
        if not any(map(_is_about_to_tell, leases)):
            return


def _is_about_to_tell(lease: Lease) -> bool:
    box = lease.box
    if box.link.is_up and not _is_heard(box):
        return True
    if time.monotonic() - box.link_changed_at > WAIT_S:
        return False
    return not box.files.engine.knows_box or lease.saver.awaits_manifest if box.link.is_up else box.link.error is None


def _is_heard(box: Box) -> bool:
    return box.link.is_up and time.time() - box.link.heard_at < FRESH_S


def _on_leased_box(session: Session, lease: Lease) -> list[str]:
    box = lease.box
    risks = lease.at_risk()
    checkpoint = session.checkpoints.find(session.record.head)
    skipped = [name for name in checkpoint.skipped if name not in box.state.postponed] if checkpoint else []
    if box.state.working or (box.record.offer.spot and not lease.is_quiet and not risks):
        risks.append("whatever a background job is writing")
    if box.state.unseen and not session.output.client:
        risks.append("output that no notebook has shown")
    if skipped:
        risks.append(f"variables that cannot be saved: {', '.join(skipped)}")
    for one in lease.group.boxes:
        if one.not_carried:
            risks.append(f"files that end with {one.id}: {some(one.not_carried)}")
    if session.state is State.STARTING:  # it has only what it was given, or what it was stopped with
        return risks
    if not _is_heard(box):
        silent_s = time.time() - box.link.heard_at
        since = f"in the {format_duration(silent_s)} since it last answered" if box.about else "while the hub was away"
        risks.append(f"not known: whatever the box has made {since}")
    elif not box.files.engine.knows_box:
        risks.append("files that the box has just written, if any")
    silent = [one.id for one in lease.group.workers if not one.link.is_up]
    if silent:
        risks.append(f"not known: the files of {some(silent)}")
    return risks

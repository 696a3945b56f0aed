"""The rows of the sessions that share one machine, and what follows from them for that machine."""

from __future__ import annotations

from ...model.guard import Sharer, SharerList
from ...model.states import BoxState
from ..state.ledger import Ledger
from ..state.records import BoxRecord


def others_on_machine(ledger: Ledger, box: BoxRecord) -> list[BoxRecord]:
    """None for a host, which no session holds for another."""
    return [] if box.can.kind == "host" else ledger.sharing_machine(box)


def is_held_by_others(ledger: Ledger, box: BoxRecord) -> bool:
    return any(other.is_in_use for other in others_on_machine(ledger, box))


def is_disk_wanted(box: BoxRecord, now: float) -> bool:
    """A rented disk is billed, so it is kept only for work that is nowhere else, or for a time that was set."""
    return box.can_keep_disk and (not box.is_rented or bool(box.stranded) or (box.keep_until or 0) > now)


def is_disk_wanted_by_others(ledger: Ledger, box: BoxRecord) -> bool:
    """One that is still in use has not yet said what it has there. A cluster's disk is no machine's."""
    return box.is_rented and any(
        other.can_keep_disk if other.is_in_use else is_disk_wanted(other, ledger.clock.now())
        for other in others_on_machine(ledger, box)
        if other.state is not BoxState.DESTROYING
    )


def stranded_by_others(ledger: Ledger, box: BoxRecord) -> dict[str, str]:
    kept = (other for other in others_on_machine(ledger, box) if other.state is not BoxState.DESTROYING)
    return {what: why for other in kept for what, why in other.stranded.items()}


def sharer_list(ledger: Ledger, box: BoxRecord) -> SharerList:
    def entry(row: BoxRecord) -> Sharer:
        has_work = bool(row.stranded) and row.is_rented
        return Sharer(row.id, row.root, row.is_in_use, has_work, is_new=row.state is BoxState.CREATING)

    staying = [row for row in (box, *others_on_machine(ledger, box)) if row.state is not BoxState.DESTROYING]
    is_removed = box.state is BoxState.DESTROYING and all(row.root != box.root for row in staying)
    return SharerList(list(map(entry, staying)), [entry(box)] * is_removed)

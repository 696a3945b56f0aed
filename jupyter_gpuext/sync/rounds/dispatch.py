"""Decide which of one direction's changes go now, together with which, and which wait."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...protocol.entries import SMALL_BYTES, Change, ancestors, same
from ..plan import removals, sets
from ..plan.generations import series_above, series_of
from ..plan.pacing import Pacing
from ..plan.sets import REACH_S, FileSet
from ..reasons import PASSING, UNCLOSED, UNREAD
from .side import Side
from .transfers import Transfer, Transfers

#: How often in a row a series' transfer starts again because more of its files appeared.
RESTARTS = 2


class WaitLimits(NamedTuple):
    """How long to wait for a set of files to be finished, and when to cancel an outdated transfer."""

    #: How long a set must have rested, if it was written since the side's files were last known to be complete.
    quiet_s: float = 0
    #: A set that is on its way and out of date is given up if the one that waits for it is no larger than this.
    gives_up_for_bytes: float = -1


@dataclass
class Outgoing:
    """The changes that may be sent now, and what the others wait for."""

    #: Changes that belong to no set.
    loose: list[Change] = field(default_factory=list)
    sets: list[FileSet] = field(default_factory=list)
    #: Files that wait because another of their set has failed.
    stuck: dict[str, str] = field(default_factory=dict)
    #: Whether something waits for time to pass, and whether something waits for other changes to arrive.
    awaits_rest: bool = False
    awaits_others: bool = False


class Dispatcher:
    """Sorts one direction's due changes into sets, single changes, and those that wait."""

    def __init__(self, source: Side, target: Side, transfers: Transfers) -> None:
        self._source = source
        self._target = target
        self._transfers = transfers
        self.pacing = Pacing(source.timeline)
        #: Off while a new box is being filled, when no program can see a part of anything.
        self.keeps_sets = source.is_box
        #: Files that nothing is to wait for, although they are not ready.
        self.given_up: Container[str] = ()
        self._restarts = Counter[str]()

    def note_arrival(self, one: FileSet) -> None:
        del self._restarts[one.series]

    def sort(self, due: Mapping[str, Change], failed: Container[str], limits: WaitLimits) -> Outgoing:
        for transfer in self._transfers.running:
            if not all(_is_due(change, due) for change in transfer.set.members):
                transfer.is_superseded.set()
        if not self.keeps_sets:
            on_their_way = self._on_their_way()
            return Outgoing([change for path, change in due.items() if path not in on_their_way])
        while not (outgoing := self._sort(due, failed, limits)):
            pass
        return outgoing

    def _sort(self, due: Mapping[str, Change], failed: Container[str], limits: WaitLimits) -> Outgoing | None:
        """None if it cancelled a transfer, after which the changes must be sorted again."""
        outgoing = Outgoing()
        timeline = self._source.timeline
        running = self._transfers.running
        following = {change.path for transfer in running for change in transfer.set.removals}
        arrivals = []
        deletions = []
        for path, change in due.items():
            if not change.new:
                deletions += [change] * (path not in following)
            elif change.old and change.old[:3] == change.new[:3]:
                outgoing.loose.append(change)
            elif path not in failed or self._source.is_box:  # a cell is to see all that can be sent
                arrivals.append(change)
        target = ChainMap[str, Any](self._target.entries, self._target.unreadable)
        found = sets.group(arrivals, self._unfinished(), timeline, target)
        if self._gives_up_a_transfer(found, limits, outgoing):
            return None
        on_their_way = self._on_their_way()
        for one in found:
            one.members = [c for c in one.members if not _is_due(c, on_their_way) or _may_go_ahead(one)]
        found = [one for one in found if one.members or one.unfinished]

        # Each running transfer is represented by a copy of its set, from which only the deletions are taken over.
        stand_for = {
            replace(t.set, removals=[]): t for t in running if not t.is_superseded.is_set() and not t.is_being_placed
        }
        being_placed = [replace(t.set, removals=[]) for t in running if t.is_being_placed]
        everything = [*stand_for, *being_placed, *found]

        def is_stuck(one: FileSet) -> bool:
            return any(change.path in failed or change.path in timeline.in_use for change in one.members)

        if not any(change.source for change in arrivals):
            for transfer in running:
                if transfer.is_superseded.is_set() and not transfer.is_being_placed:
                    deletions = removals.take_older(deletions, transfer.set)
        for group in removals.attach(deletions, everything, is_stuck):
            last = max(timeline.ended(change.path) for change in group)
            if limits.quiet_s and last > max(timeline.complete_until, timeline.now - REACH_S):
                outgoing.awaits_rest = True  # its replacement may follow
            else:
                outgoing.loose += group
        for one, transfer in stand_for.items():
            transfer.set.removals += one.removals
            outgoing.awaits_others |= len(one.members) > len(transfer.set.members)
        outgoing.awaits_others |= any(one.removals for one in being_placed)

        found = [one for one in everything if one not in stand_for and one not in being_placed]
        sets.add_folders(found, arrivals)
        finished = set(self.pacing.finished(found, limits.quiet_s))
        for one in found:
            if one not in finished:
                outgoing.awaits_rest |= bool(one.members or one.removals)
            elif one.is_too_many:
                self._send_singly(one, on_their_way, outgoing)
            elif any(change.path in on_their_way for change in one.members) and not _may_go_ahead(one):
                outgoing.awaits_others = True
            elif failed_path := next((c.path for c in (*one.folders, *one.members) if c.path in failed), None):
                outgoing.stuck |= {
                    c.path: f"it belongs with {failed_path}" for c in one.members if c.path not in failed
                }
            else:
                outgoing.sets.append(one)
        outgoing.loose = sorted(set(outgoing.loose), key=lambda change: change.path)
        return outgoing

    def _on_their_way(self) -> dict[str, Change]:
        return {change.path: change for transfer in self._transfers.running for change in transfer.set.members}

    def _unfinished(self) -> dict[str, str]:
        source = self._source
        is_awaited = source.is_box or source.timeline.now > source.timeline.complete_until
        reasons = (*PASSING, UNCLOSED) if is_awaited else (UNREAD,)
        unfinished = {path: why for path, why in source.unreadable.items() if why in reasons}
        # Until the other side has read its copy of a file, it is not known whether that is to change.
        unfinished |= dict.fromkeys(self._target.unread.keys() & source.entries.keys(), UNREAD)
        return {path: why for path, why in unfinished.items() if path not in self.given_up}

    def _send_singly(self, one: FileSet, on_their_way: Container[str], outgoing: Outgoing) -> None:
        """Send a set's files one by one. On the laptop, its deletions follow them."""
        outgoing.loose += (change for change in (*one.folders, *one.members) if change.path not in on_their_way)
        needed = {change.source or change.path for change in one.members}
        must_wait = self._source.is_box and any(change.content_size is not None for change in one.members)
        for change in one.removals:
            if must_wait and needed.isdisjoint((change.path, *ancestors(change.path))):
                outgoing.awaits_others = True
            else:
                outgoing.loose.append(change)

    def _gives_up_a_transfer(self, found: list[FileSet], limits: WaitLimits, outgoing: Outgoing) -> bool:
        if not self._transfers.running:
            return False
        holder = {change.path: one for one in found for change in one.members}
        holder |= {path: one for one in found for path in one.unfinished}
        for transfer in self._transfers.running:
            successors = {holder[change.path] for change in transfer.set.members if change.path in holder}
            if not transfer.is_superseded.is_set():
                is_over = any(self._completes(one, transfer.set) for one in successors)
                self._restarts[transfer.set.series] += is_over
            elif successors:
                is_over = all(not one.unfinished and one.weight <= limits.gives_up_for_bytes for one in successors)
            else:
                is_over = self._is_unwanted(transfer, found, limits)
                outgoing.awaits_rest |= transfer.unwanted_since is not None
            if is_over and self._transfers.cancel(transfer):
                return True
        return False

    def _completes(self, whole: FileSet, part: FileSet) -> bool:
        """Whether `part` was sent while its writer only paused, and `whole` has the files added since."""
        timeline = self._source.timeline
        paths = {change.path for change in part.members}
        if part.stands_alone or whole.is_too_many or self._restarts[part.series] >= RESTARTS:
            return False
        added = [path for path in (*(change.path for change in whole.members), *whole.unfinished) if path not in paths]
        if part.is_numbered:
            return any(path.startswith(f"{part.place}/") or not timeline.changes_often(path) for path in added)
        own_series = series_above(paths)
        is_more = any(not timeline.changes_often(path) and series_of(path) not in own_series for path in added)
        return is_more and part.ended > timeline.complete_until

    def _is_unwanted(self, transfer: Transfer, found: list[FileSet], limits: WaitLimits) -> bool:
        """Whether to cancel a transfer whose files are gone. It goes on if their successor would take as long."""
        now = self._source.timeline.now
        if limits.gives_up_for_bytes == math.inf:
            return True
        if any(one.unfinished or 4 * one.weight >= transfer.set.weight for one in found):
            transfer.unwanted_since = None
            return False
        transfer.unwanted_since = transfer.unwanted_since or now
        return not limits.quiet_s or now - transfer.unwanted_since > REACH_S


def _is_due(change: Change, due: Mapping[str, Change]) -> bool:
    other = due.get(change.path)
    return other is not None and same(other.new, change.new)


def _may_go_ahead(one: FileSet) -> bool:
    """Whether it is one small new file, which may be sent by itself although a transfer includes it."""
    return one.stands_alone and one.weight <= SMALL_BYTES and len(one.members) == 1 and not one.members[0].old

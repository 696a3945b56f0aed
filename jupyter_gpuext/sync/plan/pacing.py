"""When a set counts as finished, and in which order sets travel. No I/O."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

from .set_layouts import SetLayouts
from .sets import LONG_WAIT_S, SHORT_WAIT_S, WRITE_BYTES_PER_S, FileSet
from .timeline import Timeline

#: While a program runs, a set is finished once nothing has been added for this long, and the time to write it.
QUIET_S = 2.0
#: If a series never rests that long, the rest that it needs is halved each second after this time. The first is for one
#: that is seen to start over, the second for one that only grows.
RENEWED_PATIENCE_S = 4.0
PATIENCE_S = 30.0


class Pacing:
    """Decides when a set of files is finished, and takes turns between series."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.layouts = SetLayouts()
        #: For each series: since when none of its sets has been finished, the place of the first, and the last look.
        self._waits: dict[str, tuple[float, str, float]] = {}
        self._served: dict[str, int] = {}
        self._turns = itertools.count(1)

    def finished(self, sets: list[FileSet], quiet_s: float) -> list[FileSet]:
        """Those of the sets that are taken to be complete."""
        now = self._timeline.now
        self._waits = {series: wait for series, wait in self._waits.items() if now - wait[2] < PATIENCE_S}
        found = []
        for one in sets:
            if not one.stands_alone and not one.is_too_many:
                self.layouts.note(one)
        for one in sets:
            if one.unfinished:
                continue
            is_complete = one.stands_alone or one.is_too_many or one.ended <= self._timeline.complete_until
            if is_complete or not quiet_s or self._has_rested(one, quiet_s):
                found.append(one)
                self.layouts.note_finished(one)
        return found

    def in_turn(self, sets: Iterable[FileSet]) -> list[FileSet]:
        """The newest of each series first, beginning with the series that has waited longest."""
        seen = Counter[str]()
        ranked = []
        for one in sorted(sets, key=lambda one: -one.ended):
            seen[one.series] += 1
            ranked.append((seen[one.series], self._served.get(one.series, 0), one))
        return [one for *_, one in sorted(ranked, key=lambda ranking: ranking[:2])]

    def note_start(self, one: FileSet) -> None:
        self._served[one.series] = next(self._turns)

    def _has_rested(self, one: FileSet, quiet_s: float) -> bool:
        now = self._timeline.now
        # A file that is rewritten all the time, such as a progress report, says nothing of the others.
        steady = [change for change in one.members if not self._timeline.changes_often(change.path)]
        rested_s = now - max(self._timeline.ended(change.path) for change in steady or one.members)
        if self.layouts.is_part_of_a_folder(one):
            return rested_s >= LONG_WAIT_S
        is_in_doubt = quiet_s >= QUIET_S and self.layouts.may_be_a_beginning(one)
        needed_s = (SHORT_WAIT_S if is_in_doubt else quiet_s) + (quiet_s >= QUIET_S) * one.weight / WRITE_BYTES_PER_S
        if rested_s >= needed_s:
            self._waits.pop(one.series, None)
            return True
        since, place, _ = self._waits.get(one.series, (now, one.place, now))
        overdue_s = now - since - (RENEWED_PATIENCE_S if not steady or place != one.place else PATIENCE_S)
        has_rested = overdue_s > 0 and rested_s >= needed_s * 0.5**overdue_s
        # The next set of the series starts from the rest that sufficed, plus a little.
        self._waits[one.series] = since + min(overdue_s, 1) * has_rested, place, now
        return has_rested

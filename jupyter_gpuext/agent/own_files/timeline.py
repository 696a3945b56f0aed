"""What the box was doing when a file changed. Linux tells no ordinary user which process wrote a file."""

from __future__ import annotations

import bisect
import contextlib
import os
import time
from enum import Enum, auto

import psutil

from ...system import box_processes, file_clock_ns
from ..host import processes

REMEMBERED = 20_000
#: Later than the time of any file.
_OPEN = 1 << 80


class Doing(Enum):
    """What the box does for the session."""

    #: What is written then is made again on each box.
    SET_UP = auto()
    NOTHING = auto()
    WORK = auto()


class Timeline:
    """Remembers when cells, shells and their background processes ran."""

    def __init__(self, box_id: str) -> None:
        self._box_id = box_id
        self._changes: list[tuple[int, Doing]] = [(0, Doing.SET_UP)]
        #: From when until when processes ran beside the cells.
        self._jobs: list[tuple[int, int]] = []
        self.has_worked = False

    @property
    def is_blank(self) -> bool:
        return len(self._changes) == 1

    @property
    def began_ns(self) -> int:
        """What is older came with the box, or with its set-up."""
        return _OPEN if self.is_blank else self._changes[1][0]

    @property
    def has_job(self) -> bool:
        return bool(self._jobs) and self._jobs[-1][1] == _OPEN

    def may_have_worked_since(self, time_ns: int) -> bool:
        changed_ns, doing = self._changes[-1]
        last_ns = max(changed_ns, self._jobs[-1][1] if self._jobs else 0)
        return self.has_worked and (doing is Doing.WORK or last_ns >= time_ns)

    def note(self, doing: Doing, at_ns: int | None = None) -> None:
        """A file's time may be that of the clock's last tick, so work begins by that clock and ends by the fine one."""
        self.has_worked |= doing is Doing.WORK
        if doing is not self._changes[-1][1]:
            at_ns = at_ns or (file_clock_ns() if doing is Doing.WORK else time.time_ns())
            while self._changes[-1][0] > at_ns:
                self._changes.pop()
            self._changes.append((at_ns, doing))
            del self._changes[1:-REMEMBERED]

    def note_job(self, since_ns: int) -> None:
        self.has_worked = True
        if not self.has_job:
            self._jobs = [*self._jobs[-100:], (since_ns, _OPEN)]

    def look_for_jobs(self, since_ns: int) -> None:
        """Any that run now count from `since_ns`, unless they were known to run."""
        if processes.running(self._box_id):
            self.note_job(since_ns)
        elif self.has_job:
            self._jobs[-1] = (self._jobs[-1][0], time.time_ns())

    def at(self, time_ns: int) -> Doing:
        doing = self._changes[max(bisect.bisect_right(self._changes, time_ns, key=lambda one: one[0]) - 1, 0)][1]
        is_job = doing is Doing.NOTHING and any(start <= time_ns <= end for start, end in self._jobs)
        return Doing.WORK if is_job else doing

    def writers(self) -> dict[str, bool]:
        """The files that are open for writing, and for each whether a process of the session has it."""
        ours = {os.getpid(), *(process.pid for process in box_processes(self._box_id))}
        found: dict[str, bool] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                for file in process.open_files():
                    if getattr(file, "mode", "r") != "r":
                        found[file.path] = found.get(file.path, False) or process.pid in ours
        return found

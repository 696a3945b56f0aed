"""Faults of the laptop's own: a disk that takes no write, and an exception in the watchdog."""

import errno
import sqlite3
import sys

from jupyter_gpuext import system
from jupyter_gpuext.hub.billing import guard_terms, reminders, watchdog, watchdog_rules
from jupyter_gpuext.hub.box import guard
from jupyter_gpuext.hub.fleet import arming
from jupyter_gpuext.hub.session import watch

WATCHDOG = {module.__file__ for module in (watchdog, watchdog_rules, watch, guard, guard_terms, arming, reminders)}


class InjectedFault(Exception):
    pass


class Disk:
    """Of the state folder."""

    def __init__(self, clocks, folder):
        self._clocks, self.full_until = clocks, 0.0
        disk, connect, replace = self, sqlite3.connect, system.retry_blocking

        class Connection(sqlite3.Connection):
            def execute(self, statement, *values):
                return super().execute(statement.replace("synchronous = FULL", "synchronous = OFF"), *values)

            def commit(self):
                if disk.is_full and self.in_transaction:
                    raise sqlite3.OperationalError("database or disk is full")
                super().commit()

        def connecting(path, **options):
            if not str(path).startswith(str(folder)):
                return connect(path, **options)
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return connect(path, factory=Connection, **options)

        def replacing(*arguments):
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(*arguments)

        sqlite3.connect, system.retry_blocking = connecting, replacing

    @property
    def is_full(self):
        return self._clocks.true < self.full_until


class Tripwire:
    """Raises at one line of the watchdog, in the hub's thread. A line that it has not raised at comes first."""

    def __init__(self, dice):
        self._dice, self._lines_left, self.hit = dice, 0, set()

    def arm(self, on_hit):
        self._lines_left, self._on_hit = self._dice.randint(1, 3000), on_hit
        sys.settrace(self._enter)

    def _enter(self, frame, event, argument):
        return self._step if frame.f_code.co_filename in WATCHDOG else None

    def _step(self, frame, event, argument):
        if event == "line":
            place = f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
            self._lines_left -= 1
            if self._lines_left <= 0 or (place not in self.hit and self._dice.random() < 0.01):
                self.hit.add(place)
                self._on_hit(place)
                raise InjectedFault(place)  # which also ends the tracing
        return self._step

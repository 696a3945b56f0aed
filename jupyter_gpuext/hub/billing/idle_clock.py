"""For how long a box has had nothing to do."""

from __future__ import annotations

import time

from ...model.states import State
from ..state.context import SessionContext


class IdleClock:
    """Counts from the user's last action or the box's last work, whichever is later. A group's nodes share one."""

    def __init__(self, session: SessionContext, idle_for_s: float) -> None:
        self._session = session
        #: When the user last did something through the hub.
        self.used_at = time.monotonic() - idle_for_s
        self._worked_at = self.used_at
        #: The cell waits in `input()` or is paused in a debugger, which is no work.
        self.is_asking = False

    @property
    def left_s(self) -> float | None:
        """Until the idle time is up. None with `--idle off`."""
        idle_s = self._session.settings.idle
        return None if idle_s is None else max(0.0, idle_s - time.monotonic() + max(self.used_at, self._worked_at))

    @property
    def sleeps_in_s(self) -> float | None:
        """None while a cell works."""
        state = self._session.state
        return self.left_s if state is State.READY or (state is State.BUSY and self.is_asking) else None

    def touch(self) -> None:
        self.used_at = time.monotonic()
        self.is_asking = False

    def note_use(self) -> None:
        self.used_at = time.monotonic()

    def note_work_of(self, other: IdleClock) -> None:
        """Of another session on the same machine."""
        is_working = other._session.state is State.BUSY and not other.is_asking
        self._worked_at = max(self._worked_at, other.used_at, time.monotonic() if is_working else other._worked_at)

    def note_asking(self, is_asking: bool) -> None:
        self.is_asking = is_asking

    def note_work(self, seconds_ago: float) -> None:
        self._worked_at = max(self._worked_at, time.monotonic() - seconds_ago)

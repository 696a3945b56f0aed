"""The time by which boxes are billed: the laptop's, corrected by the dates on the providers' replies."""

from __future__ import annotations

import contextlib
import email.utils
import time
from collections.abc import Mapping

#: A reply's date is in whole seconds, and takes a moment to arrive.
TOLERANCE_S = 10


class Clock:
    """The laptop's time, corrected by the `Date` headers of the providers' replies."""

    def __init__(self) -> None:
        self._error_s = 0.0
        self._wall = time.time()
        self._steady = time.monotonic()
        self._is_confirmed = False

    def now(self) -> float:
        """A step back is undone. A step forward may be a suspend, so it stands until a provider says otherwise."""
        wall = time.time()
        steady = time.monotonic()
        step_s = (wall - self._wall) - (steady - self._steady)
        self._wall = wall
        self._steady = steady
        if abs(step_s) > TOLERANCE_S:
            self._error_s += min(step_s, 0)
            self._is_confirmed = False
        return wall - self._error_s

    @property
    def is_confirmed(self) -> bool:
        """Whether a provider has told the time since the laptop's clock last jumped."""
        self.now()
        return self._is_confirmed

    def hear(self, headers: Mapping[str, str], asked_at: float) -> None:
        """`asked_at` is `now` as the request went out. A slow reply or one from a cache says little about now."""
        if "age" in headers or (now := self.now()) - asked_at > TOLERANCE_S:
            return
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            ahead_s = now - email.utils.parsedate_to_datetime(headers["date"]).timestamp()
            if abs(ahead_s) > TOLERANCE_S:
                self._error_s += ahead_s
            self._is_confirmed = True

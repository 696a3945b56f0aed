"""How far a copy has got, and how long the rest will take."""

from __future__ import annotations

import time
from collections import deque

from ..model.units import format_bytes, format_duration

#: The pace is that of this last stretch of time, and is not told before the shorter one has passed.
STRETCH_S = 20.0
SHORTEST_S = 2.0


class Countdown:
    """The progress of one copy. Its text changes only when bytes move, which shows when the copy is stuck."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, int]] = deque()
        self._done = 0
        self._total = 0

    def note(self, done: int, total: int) -> None:
        now = time.monotonic()
        seen = self._seen
        if done < self._done:
            seen.clear()
        if not seen or done > self._done:
            seen.append((now, done))
        while len(seen) > 2 and now - seen[1][0] > STRETCH_S:
            seen.popleft()
        self._done = done
        self._total = total

    def left_s(self, after_s: float = SHORTEST_S) -> float | None:
        """None until it has been watched for `after_s`."""
        if len(self._seen) < 2:
            return None
        (began, first) = self._seen[0]
        (ended, last) = self._seen[-1]
        return (self._total - last) * (ended - began) / (last - first) if ended - began >= after_s else None

    def describe(self, also: str = "") -> str:
        left_s = self.left_s()
        rest = f", about {format_duration(max(left_s, 1))} left" if left_s else ""
        return f"{format_bytes(self._done)} of {format_bytes(self._total)}{also}{rest}"

"""When a running cell saves by itself. No I/O."""

from __future__ import annotations

#: The share of a cell's time that its saves aim at. The promise is 3%, and a save may cost more than the one before.
SHARE = 0.025
#: The time between two saves doubles from the first of these to the second, unless their cost makes it longer.
FIRST_S = 2.0
USUAL_S = 60.0
#: To guess the cost of the first save from the memory in use.
BYTES_PER_S = 2e9


class Schedule:
    """Counts what one cell's saves have cost."""

    def __init__(self, now: float) -> None:
        self._began = now
        self._saved_at = now
        self._spent_s = 0.0
        self._last_cost_s: float | None = None

    def may_be_due(self, now: float) -> bool:
        return now - self._saved_at >= min(max(self._saved_at - self._began, FIRST_S), USUAL_S)

    def is_affordable(self, now: float, bytes_in_use: int) -> bool:
        """The cell is within its share even if it ends right after this save."""
        cost_s = bytes_in_use / BYTES_PER_S if self._last_cost_s is None else self._last_cost_s
        return self._spent_s + cost_s <= SHARE * (now - self._began)

    def note_save(self, began: float, now: float) -> None:
        self._last_cost_s = now - began
        self._spent_s += now - began
        self._saved_at = now

    def note_check(self, cost_s: float) -> None:
        self._spent_s += cost_s

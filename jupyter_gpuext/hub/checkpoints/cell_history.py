"""The cells that a box has run, and which of them each checkpoint holds. No I/O."""

from __future__ import annotations

import itertools

from ...model.text import first_line
from ...protocol.from_client import Request
from ...protocol.jupyter import COUNT_KEY

#: More than any notebook has between two checkpoints.
REMEMBERED = 2000
LISTED = 12


class CellHistory:
    """Remembers a box's cells until a checkpoint at home holds them."""

    def __init__(self) -> None:
        self._cells: list[Request] = []
        self._forgotten = 0
        #: How many cells each checkpoint holds.
        self._held: dict[str, int] = {}
        #: When each cell began, by the number of cells before it, and when each checkpoint was first heard of.
        self._began_at: dict[int, float] = {}
        self._heard_at: dict[str, float] = {}
        #: The last that came home, if it was made in the middle of the work: in a loop, or in a detached run.
        self._midway: str | None = None
        self._last_forgotten: Request | None = None

    def begins(self, now: float) -> None:
        self._began_at[self._forgotten + len(self._cells)] = now

    def ran(self, request: Request) -> None:
        self._cells.append(request)
        self._forget_up_to(self._forgotten + len(self._cells) - REMEMBERED)

    def saw(self, checkpoint: str | None, unsaved_cells: int, now: float) -> None:
        """A count that an earlier hub's cells make negative stays so, as those are not known."""
        if checkpoint:
            count = self._forgotten + len(self._cells) - unsaved_cells
            self._held[checkpoint] = max(count, self._held.get(checkpoint, count))
            self._heard_at.setdefault(checkpoint, now)

    def is_home(self, checkpoint: str, *, is_midway: bool) -> None:
        self._midway = checkpoint if is_midway else None
        self._heard_at = dict(itertools.dropwhile(lambda pair: pair[0] != checkpoint, self._heard_at.items()))
        self._forget_up_to(self._held.get(checkpoint, 0))

    def since(self, checkpoint: str | None) -> tuple[list[Request], bool]:
        """Also returns whether those are known to be all."""
        count = self._held.get(checkpoint or "", -1)
        return self._cells[max(count - self._forgotten, 0) :], count >= self._forgotten

    def last_in(self, checkpoint: str) -> Request | None:
        """The last cell that had ended when it was made, if that is known."""
        place = self._held.get(checkpoint, -1) - self._forgotten
        return [self._last_forgotten, *self._cells][place] if 0 <= place <= len(self._cells) else None

    def moved_on_at(self, checkpoint: str | None) -> float | None:
        """When the box began work that the checkpoint lacks, if it has."""
        if checkpoint is None or checkpoint not in self._held:
            return min(self._began_at.values(), default=None)
        count = self._held[checkpoint]
        heard_at = self._heard_at.get(checkpoint, 0)
        if checkpoint == self._midway or count < self._forgotten:
            return heard_at
        return self._began_at.get(count)

    def _forget_up_to(self, count: int) -> None:
        if count > self._forgotten:
            self._last_forgotten = self._cells[: count - self._forgotten][-1] if self._cells else None
            del self._cells[: count - self._forgotten]
            self._forgotten = count
            self._held = {checkpoint: held for checkpoint, held in self._held.items() if held >= count}
            self._began_at = {before: at for before, at in self._began_at.items() if before >= count}


def listed(cells: list[Request]) -> str:
    """Each by its execution count and its first line."""
    lines = [f"  [{cell.metadata.get(COUNT_KEY, ' ')}] {first_line(cell.code)}" for cell in cells[:LISTED]]
    return "\n".join(lines + [f"  … and {len(cells) - LISTED:,} more"] * (len(cells) > LISTED))

"""Which files on the laptop have changes that the variables of a checkpoint lack."""

from __future__ import annotations

import time
from collections.abc import Callable

from ...model.text import some
from ...system import read_marker, write_marker
from ..checkpoints.cell_history import CellHistory
from ..files import last_sync
from ..state.context import SessionContext

NAMED = 10


class FilesAhead:
    """Knows which files came home from work that a checkpoint does not hold."""

    def __init__(
        self,
        session: SessionContext,
        box_id: str,
        history: CellHistory,
        brought_home_since: Callable[[float], set[str]],
    ) -> None:
        self._session = session
        self._box_id = box_id
        self._history = history
        self._brought_home_since = brought_home_since
        self._file = session.dir / "ahead-since"
        box, checkpoint, since = read_marker(self._file) or (None, None, None)
        #: As an earlier hub left it: the session's checkpoint, and since when the box has been ahead of that.
        self._earlier: tuple[str | None, float] | None = (checkpoint, since) if box == box_id and since else None
        self._noted: tuple[str | None, float | None] | None = None

    def note(self) -> None:
        """For the next hub, when a cell begins or a checkpoint comes home."""
        head = self._session.record.head
        if self._earlier and self._is_older_than_hub(head):
            return
        self._earlier = None
        moment = self._history.moved_on_at(head)
        if (head, moment) != self._noted:
            self._noted = head, moment
            since = None if moment is None else time.time() - (time.monotonic() - moment)
            write_marker(self._file, [self._box_id, head, since])

    def of(self, checkpoint: str | None) -> list[str]:
        if self._earlier and self._is_older_than_hub(checkpoint):
            states = last_sync.states_of(self._session.dir)
            before = (path for state in states for path in last_sync.came_home_since(state, self._earlier[1]))
            return sorted({*before, *self._brought_home_since(0)})
        moment = self._history.moved_on_at(checkpoint)
        return [] if moment is None else sorted(self._brought_home_since(moment))

    def _is_older_than_hub(self, checkpoint: str | None) -> bool:
        """Whether it lacks cells that an earlier hub sent."""
        return self._earlier is not None and (checkpoint == self._earlier[0] or not self._history.since(checkpoint)[1])


def describe_ahead(files: list[str], *, runs_again: bool) -> str:
    ahead = f"These files are ahead of the variables, with changes from after that point: {some(files, NAMED)}."
    if runs_again:
        return f"{ahead} Code that runs again and adds to one of them adds the same twice, so check them afterwards."
    return (
        f"{ahead} A cell that adds to one of them would add the same twice, so take those changes out before you "
        "repeat it. `trash` has what was overwritten or deleted."
    )

"""Stopped boxes whose disks hold nothing but progress that is being made again on another box."""

from __future__ import annotations

from collections.abc import Collection

from ...link.tasks import uninterrupted
from ...model.states import BoxState
from ...system import read_marker, write_marker
from ..state.context import SessionContext
from .releases import Releases

#: These stand for a cell's id. The second is the one that follows the lost cells, which `gpuext run` runs again.
DETACHED_RUN = "detached run"
NEXT_CELL = "next cell"


class SupersededDisks:
    """Destroys each such disk once its cell has succeeded elsewhere. The list is on disk, for a later hub."""

    def __init__(self, session: SessionContext, releases: Releases) -> None:
        self._session = session
        self._releases = releases
        self._file = session.dir / "outdone"
        #: By box: the cell that is being run again, or None once that has succeeded.
        self._cells: dict[str, str | None] = read_marker(self._file) or {}

    def add(self, box: str, cell: str) -> None:
        self._keep(self._cells | {box: cell})

    def has_finished(self, *cells: str) -> bool:
        """Notes that they have succeeded, and returns whether any box was kept for them."""
        is_awaited = not set(cells).isdisjoint(self._cells.values())
        if is_awaited:
            self._keep({box: None if other in cells else other for box, other in self._cells.items()})
        return is_awaited

    def forget(self, boxes: Collection[str]) -> None:
        if not self._cells.keys().isdisjoint(boxes):
            self._keep({box: cell for box, cell in self._cells.items() if box not in boxes})

    def finished(self) -> list[str]:
        return [box for box, cell in self._cells.items() if cell is None]

    async def destroy(self, boxes: Collection[str]) -> None:
        """The caller holds the lock, and has brought the work home since it asked for `finished`."""
        for box in self._session.boxes():
            if box.id in boxes and box.id in self._cells and box.state in (BoxState.STOPPED, BoxState.STOPPING):
                await uninterrupted(self._releases.release(box, keep_disk=False))
        self.forget(boxes)

    def _keep(self, cells: dict[str, str | None]) -> None:
        self._cells = cells
        write_marker(self._file, cells)

"""Update the agreed state from a scan's results, before a plan is made."""

from __future__ import annotations

from collections.abc import Iterable

from ...protocol.entries import DIRECTORY, FILE, same
from ..plan.set_layouts import SetLayouts
from ..reasons import UNCLOSED
from .side import Side
from .state import SyncState


class Findings:
    """Applies what a scan shows besides entries: folder times, unfinished files and lost replies."""

    def __init__(self, here: Side, there: Side, shared: SyncState, layouts: SetLayouts) -> None:
        """`layouts` are those of the box's checkpoints."""
        self._here = here
        self._there = there
        self._shared = shared
        self._layouts = layouts
        #: No cell ran while the box was off, so what it lacks now was removed by somebody's clean-up.
        self.box_was_off = False
        self._has_migrated = False

    async def take_in(self, *, with_box: bool) -> None:
        self._learn_folder_times()
        self._doubt_open_files()
        if with_box and not self._has_migrated:
            await self._migrate_database_digests()
            self._has_migrated = True
        self._learn_what_arrived((self._here, self._there) if with_box else (self._here,))
        self._shared.agreed.doubt_recent_pulls(self._here.snapshot)
        for side in (self._here, self._there):
            if not side.entries:
                self._forget_what_is_missing(side)
        if self.box_was_off and with_box:
            self._forget_what_is_missing(self._there)
            self.box_was_off = False

    def _doubt_open_files(self) -> None:
        """Tell a half-written file from a new binary log, by the file's earlier version or generation."""
        agreed = self._shared.agreed.entries
        for side in (self._here, self._there):
            for path in side.unproven:
                entry = side.entries.get(path)
                before = agreed.get(path)
                is_shorter = entry and before and entry.size < before.size
                if entry and (is_shorter or (not before and side.is_box and self._layouts.expects(path))):
                    side.take_as_unclosed(path)
                elif side.unreadable.get(path) == UNCLOSED:
                    side.timeline.in_use.discard(path)

    async def _migrate_database_digests(self) -> None:
        """Version 1 of the agreed state has no times, and knows a database by the digest of its bytes."""
        agreed = self._shared.agreed
        for side in (self._here, self._there):
            old = (path for path, entry in agreed.entries.items() if entry.mtime_ns is None and entry.kind == FILE)
            # One that is in use has more in its log than its bytes say.
            paths = [
                p for p in old if (now := side.entries.get(p)) and now.is_database and p not in side.timeline.in_use
            ]
            digests = await side.plain_digests(paths) if paths else {}
            agreed.record(
                {path: side.entries[path] for path in paths if digests.get(path) == agreed.entries[path].content}
            )

    def _learn_folder_times(self) -> None:
        times = self._shared.folder_times
        for side, other in ((self._here, self._there), (self._there, self._here)):
            reported = side.folder_times
            side.folder_times = {}
            for folder, (mtime_ns, may_be_old) in reported.items():
                if side.entries.get(folder) != DIRECTORY:
                    continue
                if mtime_ns == times.get(folder):
                    side.folder_times_due.discard(folder)
                elif may_be_old and mtime_ns < times.get(folder, 0):
                    side.folder_times_due.add(folder)
                else:
                    times[folder] = mtime_ns
                    other.folder_times_due.add(folder)

    def _learn_what_arrived(self, sides: Iterable[Side]) -> None:
        """A change whose answer was lost may have been made. Unless that is agreed, the next edit would conflict."""
        for side in sides:
            offered = side.offered
            side.offered = {}
            arrived = {path: new for path, new in offered.items() if same(side.entries.get(path), new)}
            self._shared.agreed.record({path: new for path, new in arrived.items() if path not in side.unreadable})
            self._shared.unsettled.update(offered)

    def _forget_what_is_missing(self, side: Side) -> None:
        """Drop the paths that a new or wiped side lacks from the agreed state, or they would look deleted later."""
        agreed = self._shared.agreed
        missing = agreed.entries.keys() - side.entries.keys() - side.unreadable.keys()
        agreed.record(dict.fromkeys(missing))
        self._shared.unsettled.update(missing)

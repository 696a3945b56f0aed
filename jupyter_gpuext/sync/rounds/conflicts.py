"""Keep both versions of a file, by giving one of them another name."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from typing import Any

from ...protocol.entries import DIRECTORY, LOG_SUFFIXES, ancestors
from ..plan.reconcile import conflict_name
from ..reasons import CHANGED, HELD_OPEN
from .planner import Actions, Planner
from .side import Side
from .state import SyncState

LONGEST_NAME_BYTES = 255
#: Gets the path, the name of the copy, and whether the copy is the laptop's version.
OnConflict = Callable[[str, str, bool], None]


class Conflicts:
    """Renames or copies the files that cannot be synced under their own names."""

    def __init__(
        self, here: Side, there: Side, shared: SyncState, planner: Planner, box: str, on_conflict: OnConflict
    ) -> None:
        self._here = here
        self._there = there
        self._shared = shared
        self._planner = planner
        self._box = box
        self._on_conflict = on_conflict

    async def make_room(self, actions: Actions) -> bool:
        """Give other names to the files that cannot come home under theirs. Returns whether any got one."""
        moves = [(path, self.name_for_copy(path)) for path in actions.conflicts]
        self._forget(actions.conflicts)
        failed = await self._there.rename(moves)
        # A file that a program on the box has open keeps its name, and the laptop's gives way.
        ours = {
            path: copy for path, copy in moves if failed.get(path) == HELD_OPEN and path not in self._planner.protected
        }
        failed = {path: why for path, why in failed.items() if path not in ours}
        failed |= await self._here.rename(list(ours.items()))
        for path, copy in moves:
            if path not in failed:
                self._on_conflict(path, copy, path in ours)
        actions.undelivered |= failed
        failed |= await self._there.duplicate(actions.stand_ins)
        for path, _ in actions.stand_ins:
            if path not in failed:
                self._planner.stood_in[path] = self._there.entries[path]
        actions.skipped |= failed
        actions.stranded |= dict.fromkeys(actions.conflicts, CHANGED) | failed
        return any(failed.get(path, CHANGED) == CHANGED for path, _ in (*moves, *actions.stand_ins))

    def name_for_copy(self, path: str) -> str:
        there = self._there
        taken = ChainMap[str, Any](self._here.entries, there.entries, self._here.unreadable, there.unreadable)
        copy = conflict_name(path, self._box, taken)
        rules = self._there.rules
        is_ignored = rules and rules.refusal(copy, self._there.entries.get(path) == DIRECTORY)
        if not is_ignored and len(copy.rpartition("/")[2].encode(errors="replace")) <= LONGEST_NAME_BYTES:
            return copy
        folder, slash, name = path.rpartition("/")
        return conflict_name(f"{folder}{slash}_{name[:40].replace('.', '_')}", self._box, taken)

    def _forget(self, conflicts: list[str]) -> None:
        """Drop these from the agreed state, or their renaming on the box would look like a deletion."""
        agreed = self._shared.agreed
        paths = {path + end for path in conflicts for end in ("", *LOG_SUFFIXES)}
        paths = {path for path in paths if path in conflicts or path in agreed.entries}
        if folders := {path for path in conflicts if agreed.entries.get(path) == DIRECTORY}:
            paths.update(path for path in agreed.entries if not folders.isdisjoint(ancestors(path)))
        agreed.record(dict.fromkeys(paths))
        self._shared.unsettled.update(paths)

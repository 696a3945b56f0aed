"""The files of a checkpoint's earlier generations, by which an unfinished one is recognised. No I/O."""

from __future__ import annotations

from collections import defaultdict

from ...protocol.entries import DIRECTORY, ancestors
from .generations import series_of
from .sets import FileSet

#: With nothing to compare it to, a new numbered folder below this size holds only its settings so far.
TINY_BYTES = 64 << 10
_REMEMBERED = 3


class SetLayouts:
    """The file names of the last few sets of each series."""

    def __init__(self) -> None:
        #: For each series of numbered folders: the last few, each with its time and the names in it.
        self._folders: dict[str, dict[str, tuple[float, set[str]]]] = defaultdict(dict)
        #: For each place whose files are overwritten: the paths of its last set, and their weight.
        self._overwritten: dict[str, tuple[set[str], int]] = {}

    def note(self, one: FileSet) -> None:
        for folder, names in _numbered_folders(one).items():
            known = self._folders[series_of(folder) or ""]
            known[folder] = one.ended, names
            while len(known) > _REMEMBERED:
                del known[min(known, key=lambda folder: known[folder][0])]

    def note_finished(self, one: FileSet) -> None:
        _, last_weight = self._overwritten.get(one.place, ((), 0))
        if not one.is_numbered and not one.stands_alone and 4 * one.weight >= last_weight:
            self._overwritten[one.place] = {change.path for change in one.members}, one.weight

    def is_part_of_a_folder(self, one: FileSet) -> bool:
        """Whether it is the newest of its series, and has only some of the names that the one before it had."""
        return any(names < (self._names_before(folder) or set()) for folder, names in _numbered_folders(one).items())

    def may_be_a_beginning(self, one: FileSet) -> bool:
        """Whether it may be only the first files of a set, by weaker signs than `is_part_of_a_folder` uses."""
        if folders := _numbered_folders(one):
            return one.weight < TINY_BYTES and any(self._names_before(folder) is None for folder in folders)
        paths, _ = self._overwritten.get(one.place, (set(), 0))
        return {change.path for change in one.members} < paths

    def expects(self, path: str) -> bool:
        """Whether an earlier generation of its folder had a finished file of this name."""
        return any(
            path[len(folder) + 1 :] in names
            for folder in ancestors(path)
            for other, (_, names) in self._folders.get(series_of(folder) or "", {}).items()
            if other != folder
        )

    def _names_before(self, folder: str) -> set[str] | None:
        """The names in the previous folder of its series: None for the first, and empty unless it is the newest."""
        known = self._folders.get(series_of(folder) or "", {})
        *older, newest = sorted(known, key=lambda folder: known[folder][0]) or [folder]
        return set() if newest != folder else known[older[-1]][1] if older else None


def _numbered_folders(one: FileSet) -> dict[str, set[str]]:
    """The topmost new ones, each with the names of its files."""
    new = {change.path for change in (*one.folders, *one.members) if change.new == DIRECTORY and series_of(change.path)}
    folders: dict[str, set[str]] = {folder: set() for folder in new if new.isdisjoint(ancestors(folder))}
    for change in one.members if folders else ():
        if change.new != DIRECTORY and (folder := next((up for up in ancestors(change.path) if up in folders), None)):
            folders[folder].add(change.path[len(folder) + 1 :])
    return folders

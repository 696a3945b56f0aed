"""Which files are synced, as far as git's answers depend on it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...protocol.entries import DIR, Entry, ancestors, parent_of
from ..disk.ignore import IgnoreRules


class Synced(NamedTuple):
    """A snapshot of the synced folder's rules and entries."""

    folder: Path
    rules: IgnoreRules
    entries: Mapping[str, Entry]

    @property
    def folders(self) -> list[str]:
        return [path for path, entry in self.entries.items() if entry.kind == DIR]

    def carries(self, path: str) -> bool:
        """Whether this file of the folder is on the box, or would be if it existed."""
        if path in self.entries:
            return True
        if self.rules.refusal(path, False):
            return False
        # Something that is there but has no entry is left out, such as a Python environment.
        first_unknown = next(p for p in (path, *ancestors(path)) if not parent_of(p) or parent_of(p) in self.entries)
        return not os.path.lexists(f"{self.folder}/{first_unknown}")

    def box_can_write(self, file: Path) -> bool:
        for spelling in (Path(os.path.abspath(file)), Path(os.path.realpath(file))):
            is_inside = self.folder in spelling.parents
            if is_inside and not self.rules.refusal(spelling.relative_to(self.folder).as_posix(), False):
                return True
        return False

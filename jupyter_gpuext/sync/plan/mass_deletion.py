"""When the box deletes many files, the laptop keeps its copies until the user has decided."""

from __future__ import annotations

import time
from collections.abc import Iterable

MANY = 1000
#: From this count on, half of the folder is also too many.
SOME = 20
#: An `rm -r` is seen in several parts, which count together.
MEMORY_S = 30


class MassDeletionCheck:
    """Counts the box's recent deletions, and holds them back when there are too many."""

    def __init__(self) -> None:
        #: Deleted on the box, and kept on the laptop.
        self.held: list[str] = []
        self.has_asked = False
        self._allowed: set[str] = set()
        self._recent: dict[str, float] = {}

    def hold(self, deletions: list[str], paths_in_folder: int) -> list[str]:
        """Returns those of the deletions that must wait."""
        now = time.monotonic()
        self._allowed.intersection_update(deletions)
        new = [path for path in deletions if path not in self._allowed]
        self._recent = {path: when for path, when in self._recent.items() if now - when < MEMORY_S}
        done = len(self._recent.keys() - new) if new else 0
        count = done + len(new)
        if new and (self.held or count >= MANY or (count >= SOME and 2 * count >= paths_in_folder + done)):
            self.held = new
        else:
            self.held = []
            self.has_asked = False
            self._recent.update(dict.fromkeys(new, now))
        return self.held

    def release(self, allowed: Iterable[str]) -> None:
        self._allowed.update(allowed)
        self.held = []
        self.has_asked = False
        self._recent = {}

"""Whether a program has a file open for writing."""

from __future__ import annotations

import contextlib
import copy
import os
from pathlib import Path

from ...system import SAFE_READ, files_open_for_writing, has_writer
from ..disk.watch import marker_name


class Writers:
    """Tells whether a file is open for writing.

    Asks the system about the one file where it can, which takes microseconds. Else it searches all processes.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._system_tells = False
        self._found: set[str] | None = None

    def try_out(self) -> None:
        """A network disk may claim a writer for every file, and a sandbox for none."""
        self._system_tells = False
        probe = Path(self._root, marker_name())
        with contextlib.suppress(OSError):
            try:
                with open(probe, "wb"):
                    while_open = _ask(str(probe))
                self._system_tells = (while_open, _ask(str(probe))) == (True, False)
            finally:
                probe.unlink()

    def afresh(self) -> Writers:
        """A copy with no search results, for another thread."""
        other = copy.copy(self)
        other.forget()
        return other

    def forget(self) -> None:
        """One search serves until this is called."""
        self._found = None

    def has(self, file: str) -> bool:
        try:
            answer = _ask(file) if self._system_tells else None
        except FileNotFoundError:
            return False
        except OSError:
            answer = None
        return self.search_finds(file) if answer is None else answer

    def has_reader(self, file: str) -> bool:
        """False where the system does not tell."""
        with contextlib.suppress(OSError):
            return self._system_tells and bool(_ask(file, or_reader=True))
        return False

    def ask(self, fd: int) -> bool | None:
        """None if only a search can tell."""
        return has_writer(fd) if self._system_tells else None

    def search_finds(self, file: str) -> bool:
        if self._found is None:
            self._found = files_open_for_writing(self._root)
        return os.path.normpath(file) in self._found


def _ask(file: str, *, or_reader: bool = False) -> bool | None:
    fd = os.open(file, SAFE_READ)
    try:
        return has_writer(fd, or_reader=or_reader)
    finally:
        os.close(fd)

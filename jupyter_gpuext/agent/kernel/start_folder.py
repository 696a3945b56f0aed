"""Takes a new kernel to the notebook's own folder, where a plain kernel starts."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ...system import read_marker
from ..layout import Layout


class StartFolder:
    """The kernel is up before the files have come, so it moves there when it is first used."""

    def __init__(self, shell: Any, layout: Layout) -> None:
        self._shell = shell
        self._layout = layout
        self._is_due = True

    def enter(self) -> None:
        if not self._is_due:
            return
        self._is_due = False
        place = self._layout.folder / (read_marker(self._layout.start) or "")
        with contextlib.suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)  # it may be ignored
            os.chdir(place)
            self._shell.starting_dir = str(place)
            self._shell.user_ns["_dh"][:] = [place]

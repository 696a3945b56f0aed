"""Keeps the kernel's working directory in its own copy of the project, where the laptop's path leads to another's."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from ..host.links import links_to_others


class OwnCopy:
    """`os.chdir` is wrapped only once another session on the machine has such a path."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._is_wrapped = False

    def before_cell(self, info: object) -> None:
        if self._is_wrapped or not links_to_others(self._state):
            return
        self._is_wrapped = True
        change = os.chdir

        @functools.wraps(change)
        def chdir(path: Any) -> None:
            change(path)
            here = Path.cwd()
            for theirs, ours in links_to_others(self._state).items():
                if here.is_relative_to(theirs):
                    (place := ours / here.relative_to(theirs)).mkdir(parents=True, exist_ok=True)
                    change(place)

        os.chdir = chdir

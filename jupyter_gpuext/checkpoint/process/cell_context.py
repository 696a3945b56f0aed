"""Access to the cells' context variables for a save or a load that runs between cells."""

from __future__ import annotations

import contextvars
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from IPython.core.getipython import get_ipython

T = TypeVar("T")


class CellContext:
    """Keeps the last cell's context, and the actions that must wait for the next cell."""

    def __init__(self) -> None:
        self._last = contextvars.copy_context()
        self._waiting: list[Callable[[], object]] = []

    def follow(self, shell: Any) -> None:
        """For a kernel that saves and loads between cells."""
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def look(self, read: Callable[[], T]) -> T:
        return self._last.run(read) if self._is_between_cells() else read()

    def change(self, action: Callable[[], object]) -> None:
        """Between cells it runs twice: now, for the next `look`, and again for the next cell."""
        self.look(action)
        if self._is_between_cells():
            self._waiting.append(action)

    def in_a_cell(self, action: Callable[[], object]) -> None:
        if self._is_between_cells():
            self._waiting.append(action)
        else:
            action()

    def _is_between_cells(self) -> bool:
        shell: Any = get_ipython()
        is_following = shell and self._before_cell in shell.events.callbacks["pre_run_cell"]
        return bool(is_following) and not is_running(shell.user_global_ns)

    def _before_cell(self, info: object) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def _after_cell(self, result: object) -> None:
        self._last = contextvars.copy_context()


def is_running(namespace: dict[str, Any]) -> bool:
    """Whether this is called from the user's own code, as in a loop."""
    return any(frame.f_globals is namespace for frame, _ in traceback.walk_stack(sys._getframe()))


#: A process has one shell.
cells = CellContext()

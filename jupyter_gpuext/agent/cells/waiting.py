"""The cells of a Run All that wait on the box for the one before them."""

from __future__ import annotations

import contextlib
from collections import deque
from pathlib import Path

from ...model.errors import ProtocolError
from ...protocol.frames import read_frame
from ...protocol.from_client import Request
from ...protocol.messages import encode, from_frame
from ...system import private_opener


class WaitingCells:
    """Keeps them in order, and in a file, from which an agent that starts again knows which ones have ended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cells: deque[Request] = deque()
        #: Every cell of this Run All, ended ones too.
        self.ids: set[str] = set()

    @property
    def first(self) -> Request | None:
        return self._cells[0] if self._cells else None

    def add(self, request: Request) -> None:
        self._cells.append(request)
        self.ids |= {request.id, str(request.after)}
        with contextlib.suppress(OSError), open(self._path, "ab", opener=private_opener) as file:
            file.write(encode(request))

    def take_first(self) -> Request:
        return self._cells.popleft()

    def take_all(self) -> list[Request]:
        return [self._cells.popleft() for _ in range(len(self._cells))]

    def forget(self) -> None:
        """For a cell that follows no other."""
        if self.ids:
            self.ids = set()
            with contextlib.suppress(OSError):
                self._path.unlink()

    def of_last_boot(self, reached: str) -> tuple[list[str], list[Request]]:
        """The cells before the one that was `reached`, and those behind it."""
        cells: dict[str, Request] = {}
        with contextlib.suppress(OSError, ProtocolError), open(self._path, "rb") as file:
            while frame := read_frame(file):
                request: Request = from_frame(frame, Request)
                cells[request.id] = request
        order = list(dict.fromkeys(name for cell in cells.values() for name in (str(cell.after), cell.id)))
        self.ids = set(order)
        if reached not in order:
            return [], []
        place = order.index(reached)
        return order[:place], [cells[name] for name in order[place + 1 :] if name in cells]

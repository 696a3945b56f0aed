"""The news that a long cell has ended."""

from __future__ import annotations

from ...model.news import describe_end
from ..state.context import SessionContext
from .requests import Requests


class LongCells:
    """Is told of each change of cell, and not at ticks, since a `sleep` may follow a cell's end at once."""

    def __init__(self, session: SessionContext, requests: Requests) -> None:
        self._session = session
        self._requests = requests
        self._cell: str | None = None
        self._began_at = 0.0

    def note_running(self, cell: str | None) -> None:
        if cell == self._cell:
            return
        session = self._session
        now = session.ledger.clock.now()
        least_s = session.laptop_settings.read().notify_after
        took_s = now - self._began_at
        if self._cell and least_s is not None and took_s >= least_s and not session.record.run_output:
            has_failed = self._requests.has_failed(self._cell)
            session.report.hint("finished", describe_end("A cell", took_s, has_failed=has_failed))
        self._cell = cell
        self._began_at = now

    def forget(self) -> None:
        """A cell that went with its box has not finished."""
        self._cell = None

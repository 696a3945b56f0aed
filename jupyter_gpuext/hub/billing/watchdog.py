"""The one loop that holds every box to the limits and the idle rule. No exception ends it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial

log = logging.getLogger(__name__)

TICK_S = 0.5
#: The ledger is gone through once in so many ticks.
TICKS_PER_SWEEP = 10


Steps = Callable[[], Mapping[str, Callable[[], None]]]


class Watchdog:
    """Calls each session's tick twice a second. A tick never waits, so one stuck box holds up no other."""

    def __init__(self, ticks: Steps, sweeps: Steps) -> None:
        """Each gives the steps that are due, by the name under which a fault in one is logged."""
        self._ticks = ticks
        self._sweeps = sweeps
        self._loop: asyncio.Task[None] | None = None
        self._logged: dict[str, str] = {}

    def start(self) -> None:
        self._loop = asyncio.ensure_future(self._run())
        self._loop.add_done_callback(self._start_again)

    def stop(self) -> None:
        if loop := self._loop:
            self._loop = None
            loop.cancel()

    def _start_again(self, ended: asyncio.Task[None]) -> None:
        if self._loop:
            self.start()
            log.error("The watchdog was started again", exc_info=None if ended.cancelled() else ended.exception())

    async def _run(self) -> None:
        while True:
            for _ in range(TICKS_PER_SWEEP):
                await asyncio.sleep(TICK_S)
                self._attempt("the ticks", partial(self._take, self._ticks))
            self._attempt("the ledger", partial(self._take, self._sweeps))

    def _take(self, steps: Steps) -> None:
        for name, step in steps().items():
            self._attempt(name, step)

    def _attempt(self, name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if self._logged.get(name) != repr(error):
                self._logged[name] = repr(error)
                log.exception("The watchdog failed for %s", name)

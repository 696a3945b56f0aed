"""When the user's work last ran on the box: a cell, a detached run, or a process that computes or moves data."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from ...protocol.calls import IsWorking, ListProcesses, Process, Processes, Working
from ..cells.queue import CellQueue
from ..host import machine, processes, usage
from ..host.processes import Use
from ..layout import Layout

GLANCE_S = 0.25
#: Use is averaged over a third of the idle time, within these bounds, so that a server's odd twitch is not work.
SHORTEST_WINDOW_S = 0.5
LONGEST_WINDOW_S = 30
#: A connection's count goes when it closes, so those are read this often.
SOCKETS_EVERY_S = 2


class Activity:
    """Watches the cells and the user's processes, and knows when they last worked."""

    def __init__(
        self, layout: Layout, cells: CellQueue, measuring: asyncio.Lock, run_is_going: Callable[[], bool]
    ) -> None:
        self._layout = layout
        self._cells = cells
        self._measuring = measuring
        self._run_is_going = run_is_going
        self._active_at: float | None = None
        self._active_elsewhere_at: float | None = None
        self._ignoring = 0
        self._was_working = False
        self._was_moving_data = False
        self.idle_s: float | None = None
        #: Those of the kernel's threads that serve requests, ours too.
        self.kernel_threads: Collection[int] = ()

    @property
    def is_asking(self) -> bool:
        return self._cells.is_asking

    @property
    def active_at(self) -> float | None:
        """On the monotonic clock, and on any node of its group."""
        return max(filter(None, [self.active_here_at, self._active_elsewhere_at]), default=None)

    @property
    def active_here_at(self) -> float | None:
        return time.monotonic() if self._runs_cell else self._active_at

    @property
    def is_going_on(self) -> bool:
        return self._runs_cell or self._was_working

    @property
    def _runs_cell(self) -> bool:
        return bool(self._cells.cell or self._run_is_going()) and not self.is_asking and not self._ignoring

    def saw_work_elsewhere(self, seconds_ago: float) -> None:
        self._active_elsewhere_at = max(self._active_elsewhere_at or 0, time.monotonic() - seconds_ago)

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """For a wind-down, whose interrupt and checkpoint would otherwise call it off."""
        self._ignoring += 1
        try:
            yield
        finally:
            self._ignoring -= 1

    async def watch(self) -> None:
        while True:
            if self._runs_cell:
                await self._cells.changes.until(lambda: not self._runs_cell, 1)
                self._active_at = time.monotonic()
                self._was_working = False
                # A look at every process takes as long as a small cell, and the next may be on its way.
                await self._cells.changes.until(lambda: self._runs_cell, GLANCE_S)
                continue
            use, seconds = await self._use_during(self._window_s)
            # Traffic counts once it is steady: a single burst is a server's autosave, or a page that it read.
            was_moving = self._was_moving_data
            self._was_moving_data = use.moves_data(seconds)
            self._was_working = (was_moving and self._was_moving_data) or await self._computes(use, seconds)
            if self._was_working:
                self._active_at = time.monotonic()

    async def is_working(self, call: IsWorking) -> Working:
        use, seconds = await self._sample()
        return Working(use.moves_data(seconds) or await self._computes(use, seconds) or self._run_is_going())

    async def list_processes(self, call: ListProcesses) -> Processes:
        found = await asyncio.to_thread(processes.running, self._layout.box_id)
        if call.measure and not all(one.is_job for one in found):
            use, seconds = await self._sample()
            for one in found:
                one.is_job |= use.of(one.pid).computes(seconds) or use.of(one.pid).moves_data(seconds)
        return Processes([Process(one.name, one.is_job) for one in found])

    async def _sample(self) -> tuple[Use, float]:
        async with self._measuring:  # over so short a time, our own measurements would show
            return await self._use_during(lambda: machine.SAMPLE_S)

    def _window_s(self) -> float:
        return min(max((self.idle_s or 1e9) / 3, SHORTEST_WINDOW_S), LONGEST_WINDOW_S)

    async def _use_during(self, window_s: Callable[[], float]) -> tuple[Use, float]:
        """And how long that was. It is nothing, in no time, if a cell or a wind-down came in between."""
        cells = self._cells
        box_id = self._layout.box_id
        threads = self.kernel_threads
        seen = cells.requests_seen
        has_served = cells.is_serving
        was_ignored = bool(self._ignoring)
        before = await asyncio.to_thread(processes.measure, box_id, threads)
        began = time.monotonic()
        looked_at = began
        network = dict(before.network)
        while time.monotonic() - began < window_s():
            if await cells.changes.until(lambda: self._runs_cell, GLANCE_S):
                return Use(), 0
            has_served = has_served or cells.is_serving
            was_ignored = was_ignored or bool(self._ignoring)
            if time.monotonic() - looked_at > SOCKETS_EVERY_S:
                network |= (await asyncio.to_thread(processes.measure, box_id, threads)).network
                looked_at = time.monotonic()
        after = await asyncio.to_thread(processes.measure, box_id, threads)
        after.network = network | after.network
        if was_ignored:
            return Use(), 0
        use = after.since(before)
        return use.without_serving() if has_served or cells.requests_seen != seen else use, time.monotonic() - began

    async def _computes(self, use: Use, seconds: float) -> bool:
        if self._runs_cell or use.computes(seconds):
            return True
        # Another host's GPU may be shared.
        return bool(seconds) and self._layout.plan["is_rented"] and await self._gpu_works()

    async def _gpu_works(self) -> bool:
        """By its use and not by its memory, in which a model may merely sit."""
        return any((gpu.percent or 0) >= machine.WORKING_GPU_PERCENT for gpu in await asyncio.to_thread(usage.gpus))

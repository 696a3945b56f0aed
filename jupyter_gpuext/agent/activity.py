"""When the user's work last ran on the box: a cell, a detached run, or a process that uses the CPU or the GPU."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from ..link.frames import Frame
from . import machine, usage
from .cells import Cells
from .layout import Layout

GLANCE_S = 0.25
#: Use is averaged over a third of the idle time, within these bounds, so that a server's odd twitch is not work.
SHORTEST_WINDOW_S, LONGEST_WINDOW_S = 0.5, 30


class Activity:
    def __init__(self, layout: Layout, cells: Cells, measuring: asyncio.Lock, run_is_going: Callable[[], bool]) -> None:
        self._layout, self._cells, self._measuring, self._run_is_going = layout, cells, measuring, run_is_going
        self._active_at: float | None = None
        self._active_elsewhere_at: float | None = None
        self._ignoring = 0
        self._was_working = False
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
                self._active_at, self._was_working = time.monotonic(), False
                # A look at every process takes as long as a small cell, and the next may be on its way.
                await self._cells.changes.until(lambda: self._runs_cell, GLANCE_S)
            elif await self._works_during(self._window_s):
                self._active_at, self._was_working = time.monotonic(), True
            else:
                self._was_working = False

    async def is_working(self, frame: Frame) -> Frame:
        async with self._measuring:  # over so short a time, our own measurements would show
            return Frame({"working": await self._works_during(lambda: machine.SAMPLE_S) or self._run_is_going()})

    def _window_s(self) -> float:
        return min(max((self.idle_s or 1e9) / 3, SHORTEST_WINDOW_S), LONGEST_WINDOW_S)

    async def _works_during(self, window_s: Callable[[], float]) -> bool:
        """What the kernel spends on an editor's completions, or on our checkpoints, is not the user's work."""
        cells, threads = self._cells, self.kernel_threads
        seen, has_served, was_ignored = cells.requests_seen, cells.is_serving, bool(self._ignoring)
        before = await asyncio.to_thread(machine.cpu_seconds, self._layout.box_id, threads)
        began = time.monotonic()
        while time.monotonic() - began < window_s():
            if await cells.changes.until(lambda: self._runs_cell, GLANCE_S):
                return True
            has_served, was_ignored = has_served or cells.is_serving, was_ignored or bool(self._ignoring)
        after = await asyncio.to_thread(machine.cpu_seconds, self._layout.box_id, threads)
        used = {key: seconds - before.get(key, 0) for key, seconds in after.items()}
        in_kernel = used.pop(None, 0.0) * (has_served or cells.requests_seen != seen)
        if was_ignored:
            return False
        return sum(used.values()) - in_kernel > machine.WORKING_SHARE * (time.monotonic() - began) or (
            self._layout.plan["is_rented"] and await self._gpu_works()  # another host's GPU may be shared
        )

    async def _gpu_works(self) -> bool:
        """By its use and not by its memory, in which a model may merely sit."""
        return any((gpu["percent"] or 0) >= machine.WORKING_GPU_PERCENT for gpu in await asyncio.to_thread(usage.gpus))

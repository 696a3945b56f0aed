"""The last save before a box is stopped or destroyed."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from ...link.tasks import within
from ...model.errors import GpuextError
from ...protocol import calls
from ...protocol.from_client import Interrupt
from ...protocol.messages import HubCall, Route
from ...sync.service import TreeService
from ...system import sync_disks
from ..cells.queue import CellQueue
from ..checkpoints.loop_server import LoopServer
from ..checkpoints.scheduler import CheckpointScheduler
from ..output.sender import OutputSender
from ..runs.detached_run import DetachedRun

#: How long an interrupted cell has to end.
INTERRUPT_S = 10
SAVE_S = 600
_PAUSED = (
    "The cell is interrupted where it is paused in the debugger. The notebook's variables are saved as they are now, "
    "but not the local ones of the functions that it is in."
)


class LastSave:
    """Ends the cell and saves before the box goes, and knows whether all work is home."""

    def __init__(
        self,
        cells: CellQueue,
        scheduler: CheckpointScheduler,
        loops: LoopServer,
        run: DetachedRun,
        files: TreeService,
        output: OutputSender,
        on_change: Callable[[], None],
        before_going: Callable[[], Awaitable[None]],
    ) -> None:
        self._before_going = before_going
        self._cells = cells
        self._scheduler = scheduler
        self._loops = loops
        self._run = run
        self._files = files
        self._output = output
        self._on_change = on_change
        #: The checkpoint that the hub had when it last said that it has every file.
        self._home_checkpoint: str | None = None
        #: How many requests had come when a wind-down last failed to save.
        self._unsaved_after: int | None = None
        self.routes: list[Route[HubCall[Any]]] = [
            *(Route(route.message_type, functools.partial(self._sync, route)) for route in files.routes),
            calls.WorkIsHome.route(self._confirm_home),
            calls.PrepareForStop.route(lambda _: self._prepare_for_stop()),
            calls.HaltCell.route(self._halt_now),
            calls.EndCell.route(lambda _: self._end_cell()),
            calls.CloseKernel.route(lambda _: self._close_kernel()),
        ]

    @property
    def is_confirmed_home(self) -> bool:
        return self._home_checkpoint is not None and self._home_checkpoint == (
            self._scheduler.head or ""
        )  # a worker has none

    @property
    def stop_loses_work(self) -> bool:
        """Until a later try succeeds. After another request, a wind-down is worth trying again."""
        return self._scheduler.has_unsaved and self._unsaved_after == self._cells.requests_seen

    async def work_is_safe(self) -> bool:
        """A small folder is never known to be current, so this looks."""
        journal = self._output.journal
        if not self.is_confirmed_home or await self._files.has_news():
            return False
        own_files = self._scheduler.files
        if not own_files.is_unsaved:  # or this would wait for their copy
            await own_files.look()
        if own_files.is_unsaved or own_files.left:
            return False
        is_at_rest = not self._cells.cell and not self._scheduler.has_unsaved and self._run.progress is None
        return self.is_confirmed_home and is_at_rest and journal.acked == journal.last_seq

    async def wind_down(self, reason: str) -> None:
        self._run.pause()
        if self._cells.upcoming:
            self._cells.clear_waiting()
        with contextlib.suppress(GpuextError, OSError, asyncio.TimeoutError):
            if self._cells.cell:
                self._output.notice(reason)
                await self._end_cell()
            if self._scheduler.has_unsaved:
                await within(self._scheduler.save(), SAVE_S)
        with contextlib.suppress(GpuextError, OSError, asyncio.TimeoutError):
            await within(self._scheduler.save_files(thorough=True), SAVE_S)
        with contextlib.suppress(GpuextError):
            await self._scheduler.files.park()
        self._unsaved_after = self._cells.requests_seen if self._scheduler.has_unsaved else None
        await self._prepare_for_stop()
        await self._before_going()

    async def _prepare_for_stop(self) -> None:
        """Before a stop, so that the disk has whole files."""
        with contextlib.suppress(GpuextError, OSError, asyncio.TimeoutError):
            await self._files.beside(self._files.tree.find_missed_changes)
            await self._files.has_news()
            if self._files.tree.index.reader.has_unclosed:
                await self._close_kernel()
        with contextlib.suppress(asyncio.TimeoutError):
            await within(asyncio.to_thread(sync_disks), INTERRUPT_S)

    async def _end_cell(self) -> None:
        cells = self._cells
        await self._halt()
        cell = cells.cell
        if cell:
            cells.interrupt(Interrupt(cell, secrets.token_hex(4)))
            if not await cells.changes.until(lambda: not cells.cell, INTERRUPT_S):
                await cells.kill_kernel(expected=False)

    async def _halt(self) -> None:
        """If the cell is still running after this, it is interrupted."""
        self._cells.clear_waiting()
        self._scheduler.cut_cell = self._cells.cell
        await self._loops.halt()
        cell = self._cells.cell
        debugger = self._cells.debugger
        if cell and debugger.is_paused:
            self._output.notice(_PAUSED)
            if debugger.is_evaluating:  # that takes an interrupt of its own, and leaves the cell paused
                self._cells.interrupt(Interrupt(cell, secrets.token_hex(4)))
                await self._cells.changes.until(lambda: not debugger.is_evaluating, INTERRUPT_S)

    async def _halt_now(self, call: calls.HaltCell) -> None:
        self._run.pause()
        await self._halt()

    async def _close_kernel(self) -> None:
        if not self._scheduler.has_unsaved:
            await self._cells.close_kernel()

    async def _confirm_home(self, call: calls.WorkIsHome) -> None:
        self._home_checkpoint = call.checkpoint
        self._on_change()

    async def _sync(self, route: Route[HubCall[Any]], call: HubCall[Any]) -> Any:
        """Any call of the sync may tell the hub of a file that it then lacks."""
        try:
            return await route.handler(call)
        finally:
            if self._home_checkpoint is not None:
                self._home_checkpoint = None
                self._on_change()

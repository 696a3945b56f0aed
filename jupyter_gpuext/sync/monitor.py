"""Keep one side's index current in the background, and report when a file has really changed."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from ..link.tasks import Changes, together
from .scan.index import Effort
from .service import TreeService

#: How often to look for changes that sent no event, in a folder that sends them and in one that does not.
RESCAN_S = 30.0
POLL_S = 2.0
#: The pause after such a scan is at least this many times as long as the scan.
RESCAN_SHARE = 100
POLL_SHARE = 20
RECHECK_S = 0.5
LONGEST_SETTLE_S = 2.0


class ChangeMonitor:
    """The background loops that follow file events, hash large files and rescan the folder."""

    def __init__(self, service: TreeService, on_news: Callable[[], None], settle_s: float) -> None:
        """`settle_s` lets a burst of changes pass, so that it is copied once."""
        self._service = service
        self._on_news = on_news
        self._settle_s = settle_s
        self._changes = Changes()
        self._has_event = True

    async def run(self) -> None:
        loop = asyncio.get_running_loop()

        def on_event() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._note_event)

        self._service.tree.on_event = on_event
        await together(self._follow_events(), self._read_large_files(), self._rescan())

    def _note_event(self) -> None:
        self._has_event = True
        self._changes.notify()

    async def _follow_events(self) -> None:
        index = self._service.tree.index
        took_s = 0.0
        settle_s = self._settle_s
        while True:
            timeout_s = None if index.watcher.sends_events else max(POLL_S, POLL_SHARE * took_s)
            waited_from = time.monotonic()
            await self._changes.until(lambda: self._has_event, RECHECK_S if index.reader.put_off else timeout_s)
            # A file that is rewritten without a break is copied less and less often.
            has_no_break = time.monotonic() - waited_from < self._settle_s
            settle_s = min(1.5 * settle_s, 10 * self._settle_s) if has_no_break else self._settle_s
            await self._settle(settle_s)
            self._has_event = False
            started = time.monotonic()
            if self._service.has_reported and await self._service.has_news(Effort.BACKGROUND):
                self._on_news()
            self._changes.notify()
            took_s = time.monotonic() - started
            await asyncio.sleep(min(2 * took_s, LONGEST_SETTLE_S))  # leave the CPU to the cells

    async def _settle(self, settle_s: float) -> None:
        """Wait until no more batches are being applied, since those cause events too."""
        deadline = time.monotonic() + max(LONGEST_SETTLE_S, 50 * self._settle_s)
        while True:
            applied = self._service.batches_applied
            await asyncio.sleep(settle_s)
            if self._service.batches_applied == applied or time.monotonic() > deadline:
                return

    async def _read_large_files(self) -> None:
        tree = self._service.tree
        while True:
            await self._changes.until(lambda: tree.index.unread)
            started = time.monotonic()
            await self._service.beside(tree.read_unread)
            await asyncio.sleep(max(RECHECK_S, time.monotonic() - started))

    async def _rescan(self) -> None:
        tree = self._service.tree
        took_s = 0.0
        while True:
            await asyncio.sleep(max(RESCAN_S, RESCAN_SHARE * took_s))
            started = time.monotonic()
            await self._service.beside(tree.find_missed_changes)
            await self._service.beside(tree.save_digests)
            await self._service.beside(tree.copies.release)
            took_s = time.monotonic() - started

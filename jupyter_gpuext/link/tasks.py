"""Helpers for asyncio: background tasks, waits on conditions, and time limits."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from typing import Any, TypeVar

from ..model.errors import GpuextError
from ..retry import Backoff

log = logging.getLogger(__name__)
T = TypeVar("T")
LONGEST_POLL_S = 5

Progress = Callable[[str], None]


def quietly(text: str) -> None:
    """The `Progress` of work that nobody waits for."""


class Tasks:
    """A set of background tasks, whose failures are logged."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def __len__(self) -> int:
        return len(self._running)

    def cancel(self) -> None:
        for task in self._running - {asyncio.current_task()}:
            task.cancel()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error(
                "Background work failed: %s",
                error,
                exc_info=None if isinstance(error, GpuextError) else error,
            )


class NamedTasks(Tasks):
    """Tasks of which at most one of each name runs at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[Hashable] = set()

    def is_running(self, name: Hashable) -> bool:
        return name in self._names

    def begin(self, name: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._names:
            task = self.spawn(work())
            self._names.add(name)
            task.add_done_callback(lambda _: self._names.remove(name))


class Changes:
    """Lets tasks wait for a condition on plain attributes. Whoever changes one calls `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        async def wait() -> None:
            while not condition():
                await self._event.wait()

        if not condition():
            with contextlib.suppress(asyncio.TimeoutError):
                await (wait() if timeout_s is None else within(wait(), timeout_s))
        return bool(condition())

    async def unless(self, condition: Callable[[], object], work: Coroutine[Any, Any, None]) -> bool:
        """Do `work`, and cancel it if the condition comes true. Returns whether it ended without that."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self.notify())
        try:
            while not await self.until(lambda: task.done() or condition(), 1):
                pass  # for a change that nobody notifies of
        finally:
            is_cut = task.cancel()
            if is_cut:
                await asyncio.wait([task])
                if not task.cancelled():
                    task.exception()  # or it would be logged as never retrieved
        if not is_cut:
            task.result()
        return not is_cut and not condition()


async def polls(seconds: float) -> AsyncIterator[float]:
    """Yields the time waited so far: at once, then less and less often, and once more at the end."""
    started = time.monotonic()
    backoff = Backoff(0.1, LONGEST_POLL_S, factor=1.5)
    yield 0
    while (left := started + seconds - time.monotonic()) > 0:
        await asyncio.sleep(min(backoff.next(), left))
        yield time.monotonic() - started


async def within(work: Awaitable[T], seconds: float | None) -> T:
    """As `asyncio.wait_for`, which before Python 3.12 forgets a cancellation that comes just as the work ends."""
    task = asyncio.ensure_future(work)
    try:
        return (await asyncio.gather(asyncio.wait_for(task, seconds)))[0]
    finally:
        task.cancel()  # for a cancellation that comes before `wait_for` has begun


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish `work` even if the caller is cancelled meanwhile, and only then pass that on."""
    task = asyncio.ensure_future(work)
    cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:  # also if the work failed, or the caller would take that failure as a reason to go on
        raise asyncio.CancelledError from (None if task.cancelled() else task.exception())
    return task.result()


async def side_by_side(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Work through `items`, some at a time. The first failure stops the rest."""
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await work(item)

    await together(*(worker() for _ in range(at_once)))


async def together(*works: Awaitable[object]) -> None:
    """As `asyncio.gather`, except that a failure leaves none of them running."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

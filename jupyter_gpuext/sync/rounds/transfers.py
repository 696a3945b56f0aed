"""Sets that are too large for one message: each is staged whole beside the rounds, and then put in place."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Container, Iterable
from dataclasses import dataclass, field

from ...link.tasks import side_by_side, together, within
from ...model.errors import GpuextError
from ...protocol.entries import BARRIER_BYTES, SMALL_BYTES, Change, Entry
from ..plan.sets import FileSet, top_of, weight_of
from ..reasons import CHANGED, Skip, reason_for
from .large_files import stage_large
from .side import Side
from .state import SyncState

FILES_AT_ONCE = 4
#: A set that is still on its way after the time that a copy takes is copied on its own side, or this much later if no
#: program is known to be writing.
KEEP_AFTER_S = 1.0
COPY_BYTES_PER_S = 200_000_000
#: A queue's kind, its class of size, and how many of its sets are sent at once.
QueueKey = tuple[str, int, int]


@dataclass(eq=False)
class Transfer:
    """One set of files that is being sent."""

    set: FileSet
    queue_key: QueueKey
    #: What was agreed on each path when it began.
    bases: dict[str, Entry | None]
    task: asyncio.Task[None] | None = None
    error: GpuextError | None = None
    sent_bytes: int = 0
    staged: list[str] = field(default_factory=list)
    #: Set once the source's files have changed again.
    is_superseded: asyncio.Event = field(default_factory=asyncio.Event)
    #: Since when its files are gone from the source, with no successor.
    unwanted_since: float | None = None
    is_being_placed: bool = False


class _Failure(Exception):
    def __init__(self, failed: dict[str, str]) -> None:
        self.failed = failed


def queue_key_of(one: FileSet, *, may_be_superseded: bool, is_in_use: bool) -> QueueKey:
    """A set does not queue behind a far larger one. Where more may follow, one is finished before the next begins."""
    size = 0 if one.weight <= BARRIER_BYTES else 1 + (one.weight // BARRIER_BYTES).bit_length() // 3
    if is_in_use:
        return "in use", size, 2
    if may_be_superseded or (size and len(one.members) > 1):
        return "in turn", size, 1
    return "any", size, 2 if size else 16


class Transfers:
    """The queued and running transfers of one direction."""

    def __init__(
        self,
        source: Side,
        target: Side,
        shared: SyncState,
        put_in_place: Callable[[list[Transfer]], Awaitable[None]],
        fail: Callable[[FileSet, dict[str, str]], None],
        on_start: Callable[[FileSet], bool],
    ) -> None:
        """`on_start` says whether the set is still to go."""
        self._source = source
        self._target = target
        self._shared = shared
        self._put_in_place = put_in_place
        self._fail = fail
        self._on_start = on_start
        self.running: list[Transfer] = []
        #: The last failure of the link, until somebody has raised it.
        self.error: GpuextError | None = None
        #: The files of which a part may have been left on the other side.
        self.begun: set[str] = set()
        self._queues: dict[QueueKey, deque[FileSet]] = {}
        self._staged: list[Transfer] = []
        #: The top-level folders in which a program has changed files that were on their way.
        self._changed_in_transit: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return not self.running and not any(self._queues.values())

    @property
    def can_start(self) -> bool:
        """Whether a queued set may start. None does on an outdated plan, as the next may have a newer one."""
        busy = Counter(transfer.queue_key for transfer in self.running)
        return not self._shared.needs_plan and any(
            queue and busy[queue_key] < queue_key[2] for queue_key, queue in self._queues.items()
        )

    def clear_queues(self) -> None:
        self._queues = defaultdict(deque)

    def queue(self, one: FileSet, queue_key: QueueKey) -> None:
        self._queues[queue_key].append(one)

    def start(self, is_wanted: Callable[[FileSet], bool] = bool) -> None:
        busy = Counter(transfer.queue_key for transfer in self.running)
        agreed = self._shared.agreed.entries
        for queue_key, queue in self._queues.items():
            while busy[queue_key] < queue_key[2] and (one := next(filter(is_wanted, queue), None)):
                queue.remove(one)
                if self._on_start(one):
                    busy[queue_key] += 1
                    transfer = Transfer(
                        one, queue_key, {change.path: agreed.get(change.path) for change in one.changes}
                    )
                    transfer.task = self._shared.tasks.spawn(self._run(transfer))
                    self.running.append(transfer)

    def cancel(self, transfer: Transfer) -> bool:
        """What has been staged is used again by the next one. Returns False if it is too late."""
        if transfer.is_being_placed:
            return False
        assert transfer.task
        transfer.task.cancel()
        self.running.remove(transfer)
        return True

    async def finish(self, paths: Container[str] | None = None) -> None:
        """Wait for those that are queued or under way now, or have one of `paths`. They outlast the caller."""
        changes = (change for one in self.all_sets() for change in one.members)
        wanted = {change[:3] for change in changes if paths is None or change.path in paths}

        def is_wanted(one: FileSet) -> bool:
            return any(change[:3] in wanted for change in one.members)

        while True:
            self.start(is_wanted)
            if not any(map(is_wanted, self.all_sets())):
                return
            watched = list(self.running)
            await asyncio.wait([one.task for one in watched if one.task], return_when=asyncio.FIRST_COMPLETED)
            if error := next((one.error for one in watched if one.error and is_wanted(one.set)), None):
                raise error

    def all_sets(self) -> Iterable[FileSet]:
        yield from (transfer.set for transfer in self.running)
        for queue in self._queues.values():
            yield from queue

    async def _run(self, transfer: Transfer) -> None:
        paths = [change.path for change in transfer.set.members]
        self.begun.update(paths)
        try:
            await self._stage_in_time(transfer)
            transfer.is_being_placed = True
            self._staged.append(transfer)
            async with self._shared.view_lock:  # all that are ready go in one call
                staged = self._staged
                self._staged = []
                await self._put_in_place(staged)
        except _Failure as failure:
            if CHANGED in failure.failed.values():
                self._changed_in_transit.update(map(top_of, failure.failed))
            self._fail(transfer.set, failure.failed)
        except GpuextError as error:
            self.error = transfer.error = error
            self._shared.needs_plan = True
        finally:
            if transfer in self.running:
                self.running.remove(transfer)
            self._shared.changes.notify()

    async def _stage_in_time(self, transfer: Transfer) -> None:
        """Stage a set. If that is slow, the source copies it, so that it arrives whole even if it is overwritten."""
        owner = secrets.token_hex(4)
        has_copies = False

        async def keep(after_s: float | None) -> None:
            nonlocal has_copies
            with contextlib.suppress(asyncio.TimeoutError):
                await within(transfer.is_superseded.wait(), after_s)
            has_copies = True
            left = [c for c in transfer.set.members if c.content_size is not None and c.path not in transfer.staged]
            failed = await self._source.keep(left, owner)
            if gone := {path: why for path, why in failed.items() if why == CHANGED and path not in transfer.staged}:
                raise _Failure(gone)

        tasks: list[asyncio.Future[None]] = []
        try:
            first, *others = transfer.set.members
            is_in_use = transfer.queue_key[0] == "in use"
            if top_of(first.path) in self._changed_in_transit or (
                is_in_use and (others or (first.new and first.new.is_database))
            ):
                await keep(0)
            elif not is_in_use:  # a log only grows
                after_s = KEEP_AFTER_S * (transfer.queue_key[0] != "in turn") + transfer.set.weight / COPY_BYTES_PER_S
                tasks.append(asyncio.ensure_future(keep(after_s if self._source.is_box else None)))
            staging = asyncio.ensure_future(self._stage(transfer))
            tasks.append(staging)
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0] - {staging}:
                task.result()
            await staging
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log it as never retrieved
            if has_copies:
                self._shared.tasks.spawn(self._source.release(owner))

    async def _stage(self, transfer: Transfer) -> None:
        members = [c for c in transfer.set.members if c.content_size is not None]
        window = self._shared.window

        def on_progress(size: int) -> None:
            transfer.sent_bytes += size

        async def stage_small(batch: list[Change]) -> None:
            if failed := await self._target.stage(batch, await self._source.read_whole(batch)):
                raise _Failure(failed)
            on_progress(sum(change.content_size or 0 for change in batch))
            transfer.staged += (change.path for change in batch)

        async def stage_one(change: Change) -> None:
            try:
                await stage_large(change, self._source, self._target, window, on_progress, has_company=len(members) > 1)
            except Skip as skip:
                raise _Failure({change.path: reason_for(skip)}) from None
            transfer.staged.append(change.path)

        if len(members) > 1 and (failed := await self._target.check(members)):
            raise _Failure(failed)
        small = [change for change in members if (change.content_size or 0) <= SMALL_BYTES]
        large = [change for change in members if (change.content_size or 0) > SMALL_BYTES]
        await together(
            window.spread(window.batches(small, weight_of), stage_small),
            side_by_side(large, stage_one, min(len(large), FILES_AT_ONCE)),
        )

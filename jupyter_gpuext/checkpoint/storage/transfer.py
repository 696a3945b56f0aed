"""Copy chunks across the link, or have the box copy them. Each function takes their sizes, by digest."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from ...link.countdown import Countdown
from ...link.tasks import Progress, side_by_side
from ...link.window import Window
from ...model.errors import Damaged
from ...protocol.checkpoints import GetChunks, PutChunks
from ...protocol.messages import Caller
from ...protocol.packing import join
from .store import Store

#: Chunks in one request that sends the box to a bucket.
BATCH = 64

Step = Callable[[list[str]], Awaitable[None]]


async def upload(sizes: dict[str, int], source: Store, call: Caller, progress: Progress, window: Window) -> None:
    async def send(digests: list[str]) -> None:
        await call(PutChunks(join(await asyncio.to_thread(lambda: [source.get(d) for d in digests]))))

    step = _told(send, sizes, "Uploading variables", progress, None)
    await window.spread(window.batches(sizes, sizes.__getitem__), step)


async def download(
    sizes: dict[str, int],
    target: Store,
    call: Caller,
    progress: Progress,
    window: Window,
    countdown: Countdown | None = None,
) -> None:
    async def fetch(digests: list[str]) -> None:
        parts = (await call(GetChunks(digests))).parts()
        if await asyncio.to_thread(lambda: [target.put(part)[0] for part in parts]) != digests:
            raise Damaged("A checkpoint arrived damaged from the box. Run `checkpoint` to make a new one.")

    step = _told(fetch, sizes, "Bringing variables home", progress, countdown)
    await window.spread(window.batches(sizes, sizes.__getitem__), step)


async def in_batches(
    sizes: dict[str, int], step: Step, label: str, progress: Progress, countdown: Countdown | None = None
) -> None:
    """For chunks that do not cross the link, and so need no place in its window."""
    digests = list(sizes)
    batches = (digests[first : first + BATCH] for first in range(0, len(digests), BATCH))
    await side_by_side(batches, _told(step, sizes, label, progress, countdown), 2)


def _told(step: Step, sizes: dict[str, int], label: str, progress: Progress, countdown: Countdown | None) -> Step:
    total = sum(sizes.values())
    moved = 0
    count = countdown or Countdown()

    def tell() -> None:
        count.note(moved, total)
        progress(f"{label}: {count.describe()}")

    async def move(digests: list[str]) -> None:
        nonlocal moved
        tell()
        await step(digests)
        moved += sum(sizes[digest] for digest in digests)
        tell()

    return move

"""`clean`: show what we keep on the laptop, at providers and in buckets, and free it."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...home import Home, bytes_under
from ...model.api import CleanRequest, Holding, Outcome
from ...model.errors import GpuextError, Refused
from ...model.states import BoxState, State
from ...model.text import counted, printable, some, with_reasons
from ...model.units import format_bytes
from ..core import Hub
from ..session.lifecycle import Lifecycle
from ..state.records import BoxRecord, SessionRecord

LAPTOP = "laptop"
#: A younger parcel may be in use.
PARCEL_S = 3600
#: In an ended session's folder, what the next box would make again.
_CACHES = ("wheels", "copies")
_BUSY = "Its session is busy. Run `clean` again later."
_ENDED = "These ended sessions have the only copy of their variables: {}. Remove them?"


@dataclass
class _Item:
    holding: Holding
    #: None for what is only shown.
    free: Callable[[], Awaitable[None]] | None = None
    #: Items with the same question are asked about together. Their sessions' names go in its braces.
    question: str | None = None


async def clean(hub: Hub, request: CleanRequest) -> Outcome:
    items = []
    for record in hub.sessions.records:
        if hub.ledger.checkpoints(record.id) or hub.ledger.boxes(record.id):
            lifecycle = hub.sessions.open(record.id).lifecycle
            items += [*await _checkpoints(lifecycle, request), *_stopped_boxes(lifecycle, request)]
    items += await asyncio.to_thread(_folders, hub.home, hub.sessions.ended())
    for item in items:
        item.holding.only_copy |= item.question is not None
        item.holding.fate = "kept" if not item.free else "asks" if item.question else "frees"
    for question in () if request.dry_run else dict.fromkeys(item.question for item in items if item.free):
        await _free(hub, question, [item for item in items if item.free and item.question == question])
    holdings = [item.holding for item in items]
    return Outcome(_summary(holdings, is_dry=request.dry_run), holdings=holdings)


async def _free(hub: Hub, question: str | None, items: list[_Item]) -> None:
    names = some(dict.fromkeys(item.holding.session or "" for item in items), 20)
    is_agreed = not question or await hub.report.confirm(question.replace("{}", names, question is _ENDED))
    for item in items:
        try:
            if is_agreed and item.free:
                await item.free()
                item.holding.fate = "freed"
        except (GpuextError, OSError) as error:
            item.holding.fate = "kept"
            hub.report.warn(f"Not freed: {item.holding.what}. {error}")


def _summary(holdings: list[Holding], *, is_dry: bool) -> str:
    def amount(*fates: str) -> str:
        chosen = [one for one in holdings if one.fate in fates]
        size = sum(one.bytes or 0 for one in chosen)
        price = sum(one.usd_per_day for one in chosen)
        return format_bytes(size) + f" and {price:.2f} USD a day" * bool(price)

    if is_dry:
        return f"Would free {amount('frees')}, and ask about {amount('asks')}. Nothing was removed."
    is_left = any(one.fate == "asks" for one in holdings)
    return f"Freed {amount('freed')}." + (
        " What is the only copy of some work was kept: add --yes to remove that too." * is_left
    )


async def _if_free(lifecycle: Lifecycle, work: Callable[[], Awaitable[None]]) -> None:
    if not await lifecycle.run_if_free(work):
        raise Refused(_BUSY)


async def _checkpoints(lifecycle: Lifecycle, request: CleanRequest) -> list[_Item]:
    session = lifecycle.session
    checkpoints = session.checkpoints
    record = session.record
    rows = session.ledger.checkpoints(record.id)
    has_ended = session.state is State.ENDED and not lifecycle.is_locked
    since = record.since
    # A session in use falls back on the one before its last, should that be damaged.
    last = {record.head, record.earlier, *(info.id for info, _ in rows[: 0 if has_ended else 2])}
    precious = [
        info
        for info, pinned in rows
        if not info.expires or ((pinned or info.id in last) and (info.variables or not has_ended))
    ]
    spare = [info for info, _ in rows if info not in precious]

    async def drop(ids: Collection[str]) -> None:
        if checkpoints.lock.locked():
            raise Refused(_BUSY)
        async with checkpoints.lock:
            is_the_same = record.has_stayed_ended(since) if has_ended else record.head not in ids
            if not is_the_same:
                raise Refused("Its session has been used meanwhile.")
            checkpoints.buckets.use_keys(request.provider_environ)
            await checkpoints.drop(ids, must_free_buckets=True)

    items = []
    for infos, besides in ((spare, precious), (precious, [])):
        for store in dict.fromkeys(info.store for info in infos):
            ids = [info.id for info in infos if info.store == store]
            size = await asyncio.to_thread(
                checkpoints.size_of, ids, [info.id for info in besides if info.store == store]
            )
            what = counted(len(ids), "earlier checkpoint" if infos is spare else "checkpoint")
            what += "" if infos is spare else ", of an ended session" if has_ended else ", in use"
            holding = Holding(what, store or LAPTOP, record.name, size, only_copy=infos is precious)
            if has_ended:
                free = partial(_if_free, lifecycle, partial(drop, ids))
                items.append(_Item(holding, free, None if infos is spare else _ENDED))
            else:
                items.append(_Item(holding, partial(drop, ids) if infos is spare else None))
    return items


def _stopped_boxes(lifecycle: Lifecycle, request: CleanRequest) -> list[_Item]:
    session = lifecycle.session

    async def destroy(seen: BoxRecord) -> None:
        box = session.ledger.box(seen.id)
        if not box or (box.state, box.stranded) != (BoxState.STOPPED, seen.stranded):
            raise Refused("It has been used meanwhile.")
        session.fleet.environs.add(session.record.id, request.provider_environ)
        if not await lifecycle.releases.release(box, keep_disk=False):
            raise Refused("Its release is tried again, and `status` shows it until it is confirmed.")
        lifecycle.releases.forget_keys_if_done()

    items = []
    for box in session.ledger.boxes(session.record.id):
        if box.state is not BoxState.STOPPED:
            continue
        what = f"the disk of {box.id}" if box.is_rented else f"the folder {box.root}"
        place = box.offer.provider if box.is_rented else box.setup.target
        only_there = with_reasons(box.stranded)
        if not only_there and session.folder.is_missing:
            only_there = "the project, whose folder on the laptop is missing"
        elif not only_there and not box.is_rented:
            only_there = "any files that the sync leaves out"
        question = printable(f"Only {what} on {place} has {only_there}. Remove it, and lose that?")
        holding = Holding(what, place, session.record.name, None, 24 * float(box.offer.stopped_per_hour))
        items.append(
            _Item(holding, partial(_if_free, lifecycle, partial(destroy, box)), question if only_there else None)
        )
    return items


def _folders(home: Home, ended: list[SessionRecord]) -> list[_Item]:
    leftovers = [home.session(one.id) / name for one in ended for name in _CACHES]
    for parcel in home.parcels.glob("*"):
        with contextlib.suppress(OSError):
            leftovers += [parcel] * (time.time() - parcel.stat().st_mtime > PARCEL_S)
    trash = list(home.trash.glob("*/*"))
    question = "The trash has the only copy of files that boxes deleted or overwrote. Empty it?"
    items = [
        _Item(Holding("leftovers and caches", LAPTOP, None, bytes_under(*leftovers)), _removing(leftovers)),
        _Item(Holding("the trash", LAPTOP, None, bytes_under(*trash)), _removing(trash), question),
        _Item(Holding(f"rescued files, in {home.rescued}", LAPTOP, None, bytes_under(home.rescued), only_copy=True)),
    ]
    return [item for item in items if item.holding.bytes]


def _removing(folders: list[Path]) -> Callable[[], Awaitable[None]]:
    def remove() -> None:
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)

    return partial(asyncio.to_thread, remove)

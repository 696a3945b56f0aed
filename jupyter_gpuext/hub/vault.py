"""A session's checkpoints on the laptop, and which of them are kept."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from ..checkpoint import signed, transfer
from ..checkpoint.contents import sizes_by_variable, unsaved_in, users
from ..checkpoint.manifest import Manifest
from ..checkpoint.store import Store
from ..link.tasks import Progress, uninterrupted
from ..model.api import CheckpointInfo
from ..model.errors import GpuextError, NotFound
from ..model.stores import BucketAddress, parse_store
from ..model.text import printable
from ..model.units import parse_timestamp, timestamp
from .buckets import Bucket, Buckets
from .ledger import Ledger
from .records import SessionRecord

#: Of automatic checkpoints, and again of pinned ones.
KEPT = 20
#: Past this much changed data, the oldest automatic ones go.
HISTORY_BYTES = 10_000_000_000
_SLACK = 5
_LARGEST = 5


def describe(manifest: Manifest, *, safe: bool, store: BucketAddress | None = None) -> CheckpointInfo:
    reasons, size = unsaved_in(manifest), sum(manifest.chunks.values())
    return CheckpointInfo(
        id=manifest.id,
        created=timestamp(manifest.created),
        variables=[printable(name) for name in users(manifest.variables)],
        skipped=sorted(map(printable, reasons)),
        reasons={printable(name): printable(why) for name, why in reasons.items()},
        bytes=size,
        new_bytes=manifest.new_bytes,
        safe=safe,
        sizes={printable(names): size for names, size in list(sizes_by_variable(manifest).items())[:_LARGEST]},
        remade_bytes=size - sum(manifest.to_copy.values()),
        loop=printable(manifest.loop.place) if manifest.loop else None,
        store=store and str(store),
    )


def copy_checkpoint(manifest: Manifest, source: Store, target: Store) -> None:
    """What set-up cells made goes along where `source` has it."""
    left_out = set(source.missing(manifest.remade))
    for digest in target.missing(manifest.chunks.keys() - left_out):
        target.put(source.get(digest))
    target.commit(manifest)


def open_parcel(path: Path) -> tuple[Manifest, Store]:
    if not path.is_dir() or not (ids := Store(path).ids()):
        raise NotFound("The variables to copy are no longer there. Run the command again.")
    return Store(path).manifest(ids[0]), Store(path)


class Vault:
    def __init__(self, root: Path, ledger: Ledger, session: SessionRecord) -> None:
        self.store = Store(root, durable=True)
        self.buckets = Buckets(session.id)
        self._ledger, self._session = ledger, session
        #: Held while chunks are read or written, and while the session's head moves.
        self.lock = asyncio.Lock()

    def list(self) -> list[CheckpointInfo]:
        return [info for info, _ in self._ledger.checkpoints(self._session.id)]

    def find(self, checkpoint: str | None) -> CheckpointInfo | None:
        return next((info for info in self.list() if info.id == checkpoint), None) if checkpoint else None

    def bucket_of(self, checkpoint: str) -> Bucket | None:
        info = self.find(checkpoint)
        address = parse_store(info.store) if info and info.store else None
        return address and self.buckets.at(address)

    def last_safe_age_s(self) -> float | None:
        if not (info := next((info for info in self.list() if info.safe), None)):
            return None
        return max(0, round(time.time() - parse_timestamp(info.created).timestamp()))

    def goes_on_with(self, request_id: str | None) -> bool:
        """Whether the session's checkpoint was made in a loop of that cell."""
        with contextlib.suppress(GpuextError):
            loop = self.store.manifest(self._session.head or "").loop
            return loop is not None and loop.request == request_id
        return False

    def pin(self, checkpoint: str | None) -> None:
        """Keep it from being pushed out by the checkpoints that follow every cell."""
        if info := self.find(checkpoint):
            self._ledger.save_checkpoint(self._session.id, info, pinned=True)

    def pin_unfinished(self) -> None:
        """The session's checkpoint, if it is from the middle of a cell: others may run before that one goes on."""
        with contextlib.suppress(GpuextError):
            manifest = self.store.manifest(self._session.head or "")
            if manifest.loop or manifest.before_cut:
                self.pin(manifest.id)

    def add(self, manifest: Manifest, *, safe: bool, store: BucketAddress | None = None) -> CheckpointInfo:
        """Record one whose chunks are here or in `store`, and continue from it."""
        info = describe(manifest, safe=safe, store=store)
        if (before := self.find(self._session.head)) and not set(before.variables).isdisjoint(info.skipped):
            self.pin(before.id)  # the last copy of those, as when a failed CUDA call has taken every tensor with it
        self._ledger.save_checkpoint(self._session.id, info, pinned=False)
        self.continue_from(manifest.id)
        return info

    def continue_from(self, checkpoint: str | None) -> None:
        if self._session.head != checkpoint:
            self._session.head = checkpoint
            self._ledger.save_session(self._session)

    async def take_parcel(self, path: Path) -> None:
        manifest, parcel = open_parcel(path)
        async with self.lock:
            await asyncio.to_thread(copy_checkpoint, manifest, parcel, self.store)
            self.add(manifest, safe=True)
        await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)

    async def pack(self, manifest: Manifest, parcel: Store, progress: Progress) -> None:
        """For the laptop's kernel. The caller holds the lock."""
        if bucket := self.bucket_of(manifest.id):

            async def fetch(digests: list[str]) -> None:
                await asyncio.to_thread(signed.fetch, parcel, await bucket.sign("GET", digests))

            await transfer.in_batches(manifest.to_copy, fetch, f"Fetching variables from {bucket.address}", progress)
        await asyncio.to_thread(copy_checkpoint, manifest, self.store, parcel)

    async def prune(self) -> None:
        """The caller holds the lock."""
        counts, size = {False: 0, True: 0}, 0
        kept, dropped, stores = [], [], set()
        for info, pinned in self._ledger.checkpoints(self._session.id):
            counts[pinned] += 1
            too_large = not pinned and size > HISTORY_BYTES and counts[pinned] > 2
            size += info.new_bytes
            if (counts[pinned] > KEPT or too_large) and info.id not in (
                self._session.head,
                self._session.earlier,
            ):
                dropped.append(info.id)
                stores.add(info.store)
            else:
                kept.append(info.id)
        if len(dropped) > _SLACK or (dropped and size > HISTORY_BYTES):
            self._ledger.forget_checkpoints(self._session.id, dropped)
            await uninterrupted(asyncio.to_thread(self.store.keep_only, kept))
            with contextlib.suppress(GpuextError):  # the next time takes these too
                for address in filter(None, map(parse_store, filter(None, stores))):
                    needed = await asyncio.to_thread(self._chunks_of, kept)
                    await self.buckets.at(address).keep_only(needed)

    def _chunks_of(self, checkpoints: Iterable[str]) -> set[str]:
        return {digest for checkpoint in checkpoints for digest in self.store.manifest(checkpoint).chunks}

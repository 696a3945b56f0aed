"""The box's store, as the hub reads and fills it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...checkpoint.storage import signed_urls
from ...checkpoint.storage.manifest import Manifest
from ...checkpoint.storage.store import Store
from ...model.errors import GpuextError, NotFound
from ...protocol import checkpoints
from ...protocol.messages import HubCall, Route
from ...protocol.packing import Packed, join

SWEEP_AFTER_BYTES = 64 << 20
SWEEP_AFTER_SAVES = 50
#: A hub that has asked for no chunk for so long has given its copy up.
COPY_QUIET_S = 120


class StoreCalls:
    """Answers the hub's calls for chunks, and removes the chunks that nothing needs."""

    def __init__(self, root: Path, head: Callable[[], str | None]) -> None:
        self.store = Store(root)
        self._head = head
        self._lock = asyncio.Lock()
        #: Chunks that the hub is sending or fetching.
        self._held: dict[str, set[str]] = {}
        self._unswept_bytes = 0
        self._unswept_saves = 0
        #: When the hub began to copy a running cell's save, while that lasts.
        self._copy_began: float | None = None
        self._busy_until = 0.0
        self.routes: list[Route[HubCall[Any]]] = [
            checkpoints.GetManifest.route(self._manifest),
            checkpoints.Fetched.route(self._fetched),
            checkpoints.Expect.route(self._expect),
            checkpoints.GetChunks.route(self._get),
            checkpoints.PutChunks.route(self._put),
            checkpoints.ToBucket.route(self._to_bucket),
            checkpoints.FromBucket.route(self._from_bucket),
        ]

    @property
    def is_link_busy(self) -> bool:
        """While a running cell's save is copied, and for as long again, so that files and output get their turn."""
        return time.monotonic() < self._busy_until

    def hold(self, purpose: str, manifest: Manifest | None) -> None:
        self._held[purpose] = set(manifest.chunks if manifest else ())

    async def sweep_if_due(self, saved: Manifest, kept: list[str]) -> None:
        self._unswept_bytes += saved.new_bytes
        self._unswept_saves += 1
        if self._unswept_bytes > SWEEP_AFTER_BYTES or self._unswept_saves > SWEEP_AFTER_SAVES:
            await self.sweep(kept)

    async def sweep(self, kept: list[str], among: set[str] | None = None) -> None:
        """No kernel may be saving, unless only the chunks of files are `among` those that may go."""
        if among is None:
            self._unswept_bytes = 0
            self._unswept_saves = 0
        async with self._lock:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self.store.keep_only, kept, set().union(*self._held.values()), among)

    async def _manifest(self, call: checkpoints.GetManifest) -> checkpoints.EncodedManifest:
        async with self._lock:
            checkpoint = self._head()
            if not checkpoint:
                raise NotFound("There is no checkpoint yet. Make one with `checkpoint`.")
            manifest = self.store.manifest(checkpoint)
            if call.to_fetch:
                self.hold("fetched", manifest)
                self._copy_began = time.monotonic() if manifest.loop or manifest.midway else None
                self._busy_until = 0
                self._note_copying()
        return checkpoints.EncodedManifest(manifest.encode())

    async def _fetched(self, call: checkpoints.Fetched) -> None:
        now = time.monotonic()
        self._busy_until = now + min(now - (self._copy_began or now), COPY_QUIET_S)
        self._copy_began = None

    def _note_copying(self) -> None:
        if self._copy_began:
            self._busy_until = time.monotonic() + COPY_QUIET_S

    async def _expect(self, call: checkpoints.Expect) -> checkpoints.Missing:
        async with self._lock:
            self.hold("expected", Manifest.decode(bytes(call.body)))
            return checkpoints.Missing(await asyncio.to_thread(self.store.missing, self._held["expected"]))

    async def _get(self, call: checkpoints.GetChunks) -> Packed:
        self._note_copying()
        return join(await asyncio.to_thread(lambda: [self.store.get(d) for d in call.digests]))

    async def _put(self, call: checkpoints.PutChunks) -> None:
        async with self._lock:
            await self._write(lambda: [self.store.put(part) for part in call.contents.parts()])

    async def _to_bucket(self, call: checkpoints.ToBucket) -> None:
        await asyncio.to_thread(signed_urls.send, self.store, call.urls, call.headers)
        self._note_copying()

    async def _from_bucket(self, call: checkpoints.FromBucket) -> None:
        await self._write(lambda: signed_urls.fetch(self.store, call.urls))

    @staticmethod
    async def _write(work: Callable[[], object]) -> None:
        try:
            await asyncio.to_thread(work)
        except OSError as error:
            raise GpuextError(
                f"Cannot write the variables on the box: {error.strerror}. Use a larger --disk."
            ) from None

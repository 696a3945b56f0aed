"""Carry a checkpoint's chunks between a box and where the session keeps them: the laptop, or a bucket."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Container
from pathlib import Path

from ...checkpoint.sources.caches import SUFFIXES
from ...checkpoint.sources.remake import make_from_own_places
from ...checkpoint.storage import transfer
from ...checkpoint.storage.contents import largest
from ...checkpoint.storage.manifest import SMALLEST_REMADE_VARIABLE_BYTES, Manifest, Source
from ...checkpoint.storage.store import Store
from ...link.agent_link import AgentLink
from ...link.countdown import Countdown
from ...link.tasks import Progress, uninterrupted
from ...model.errors import BoxGone, Damaged, GpuextError, NotFound, Unreachable
from ...model.stores import BucketAddress
from ...model.text import printable
from ...model.units import format_duration
from ...protocol.checkpoints import Expect, FromBucket, GetManifest, ToBucket
from ..state.context import SessionContext
from .saved import NoRoom, SavedCheckpoints

#: A checkpoint that is still on its way after this long is too big to keep up with.
BEHIND_S = 120
#: A bucket that has failed is left alone for so long, since each try may take a while to fail.
BUCKET_RETRY_S = 60


class CheckpointTransfer:
    """Sends and fetches the chunks that the other side lacks, for one box."""

    def __init__(self, session: SessionContext, checkpoints: SavedCheckpoints, link: AgentLink) -> None:
        self._session = session
        self._checkpoints = checkpoints
        self._link = link
        self._has_advised = False
        self._not_fetchable: set[str] = set()
        self._bucket_rests_until = 0.0
        #: The checkpoint that it last began to fetch, and while that lasts, how far it has got.
        self.last_wanted: Manifest | None = None
        self.way_home: Countdown | None = None

    async def newest(self, *, to_fetch: bool) -> Manifest:
        """With `to_fetch`, the box holds on to its chunks until the next such call."""
        reply = await self._link.call(GetManifest(to_fetch))
        return Manifest.decode(bytes(reply.body))

    async def fetch(self, manifest: Manifest, progress: Progress, *, for_laptop: bool = False) -> BucketAddress | None:
        """Returns where it went. The laptop's kernel runs no set-up cell, so `for_laptop` takes their chunks too."""
        address = self._session.settings.store
        if address and not for_laptop and time.monotonic() >= self._bucket_rests_until:
            try:
                await self._fetch(manifest, progress, address, for_laptop=False)
            except (BoxGone, Unreachable, Damaged, NotFound, NoRoom):  # none is the bucket's fault
                raise
            except GpuextError as error:
                if not self._bucket_rests_until:
                    self._session.report.warn(f"Checkpoints go to the laptop until {address} works again. {error}")
                self._bucket_rests_until = time.monotonic() + BUCKET_RETRY_S
            else:
                self._bucket_rests_until = 0
                return address
        await self._fetch(manifest, progress, None, for_laptop=for_laptop)
        return None

    async def _fetch(
        self, manifest: Manifest, progress: Progress, address: BucketAddress | None, *, for_laptop: bool
    ) -> None:
        link = self._link
        store = self._checkpoints.store
        self.last_wanted = manifest
        wanted = manifest.chunks if for_laptop else manifest.to_copy
        bucket = address and self._checkpoints.buckets.at(address)
        lacking = await (bucket.missing(wanted) if bucket else asyncio.to_thread(store.missing, wanted))
        sizes = {digest: wanted[digest] for digest in lacking}

        async def to_bucket(digests: list[str]) -> None:
            assert bucket
            await link.call(ToBucket(await bucket.sign("PUT", digests), bucket.headers))
            bucket.note_stored(digests)

        self._name_what_cannot_be_fetched(manifest, sizes)
        if not bucket:
            self._checkpoints.require_room(sum(sizes.values()))
            sources = [one for one in manifest.all_sources if for_laptop or one.kind == "project"]
            sizes = await self.make_here(sources, sizes, store, progress)
        countdown = Countdown()
        self.way_home = countdown
        advising = asyncio.get_running_loop().call_later(BEHIND_S, self._advise, manifest, sizes)
        try:
            if bucket:
                await transfer.in_batches(sizes, to_bucket, f"Copying variables to {address}", progress, countdown)
            else:
                await transfer.download(sizes, store, link.bulk_call, progress, link.window, countdown)
        finally:
            self.way_home = None
            advising.cancel()
        await asyncio.to_thread(store.commit, manifest)

    async def make_here(
        self, sources: list[Source], sizes: dict[str, int], store: Store, progress: Progress
    ) -> dict[str, int]:
        """From the laptop's own copies of those files. Returns the chunks that are still to be fetched."""
        folder = Path(self._session.record.setup.folder)
        # A box names them, so no other kind of file is read.
        sources = [one for one in sources if one.kind == "url" or (one.entry or one.path).endswith(SUFFIXES)]
        if not (sources := [one for one in sources if not one.chunks.isdisjoint(sizes)]):
            return sizes
        progress("Looking for the weights in the laptop's own files")
        for source in sources:
            await uninterrupted(asyncio.to_thread(make_from_own_places, [source], store, folder))
        return {digest: sizes[digest] for digest in await asyncio.to_thread(store.missing, sizes)}

    async def send(self, manifest: Manifest, source: Store, progress: Progress) -> set[str]:
        """All but the chunks that the box can make from sources. Returns those of them that it lacks."""
        lacking = set((await self._link.call(Expect(manifest.encode()))).missing)
        to_make = lacking & manifest.from_sources
        await self._send(manifest, lacking - to_make, source, progress)
        return to_make

    async def send_the_rest(self, manifest: Manifest, source: Store, progress: Progress) -> None:
        """Whatever we have of what the box could not make, as of a model that was loaded before `attach`."""
        lacking = set((await self._link.call(Expect(manifest.encode()))).missing) & manifest.from_sources
        here = lacking.difference(await asyncio.to_thread(source.missing, lacking))
        sizes = {digest: size for digest, size in manifest.chunks.items() if digest in here}
        await transfer.upload(sizes, source, self._link.bulk_call, progress, self._link.window)
        await self._send(manifest, lacking - here, source, progress)

    async def _send(self, manifest: Manifest, lacking: Container[str], source: Store, progress: Progress) -> None:
        link = self._link
        sizes = {digest: size for digest, size in manifest.to_copy.items() if digest in lacking}
        if bucket := self._checkpoints.bucket_of(manifest.id):

            async def from_bucket(digests: list[str]) -> None:
                try:
                    await link.call(FromBucket(await bucket.sign("GET", digests)))
                except Damaged:
                    await bucket.remove_damaged(digests)
                    raise

            await transfer.in_batches(sizes, from_bucket, f"Fetching variables from {bucket.address}", progress)
        else:
            await transfer.upload(sizes, source, link.bulk_call, progress, link.window)

    def _name_what_cannot_be_fetched(self, manifest: Manifest, sizes: dict[str, int]) -> None:
        """Once, and not for what the laptop has already."""
        if sum(sizes.values()) < SMALLEST_REMADE_VARIABLE_BYTES:
            return
        for name in sorted(manifest.not_fetchable.keys() - self._not_fetchable):
            self._not_fetchable.add(name)
            why = manifest.not_fetchable[name]
            text = f"What came from {name} is copied with the variables, as the next box could not fetch it: {why}."
            self._session.report.warn(printable(text))

    def _advise(self, manifest: Manifest, among: Collection[str]) -> None:
        if self._has_advised:
            return
        self._has_advised = True
        bucket = "" if self._session.settings.store else "keep checkpoints in a bucket with --store, "
        self._session.report.warn(
            f"Checkpoints are too big to keep up with: one has been on its way for {format_duration(BEHIND_S)}. "
            f"Most of it is {largest(manifest, among)}. Load what does not change in a `%%gpu setup` cell, "
            f"{bucket}or leave variables out with the `checkpoint_exclude` setting."
        )

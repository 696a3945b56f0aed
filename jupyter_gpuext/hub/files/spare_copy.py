"""Spares the laptop's link at a wake: a sleeping session's files wait on its volume or in its bucket.

That copy is never the only one. Whatever is missing from it, damaged or out of date is sent by the sync as usual.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from blake3 import blake3

from ...checkpoint.storage.manifest import CHUNK_BYTES
from ...link.agent_link import AgentLink
from ...link.tasks import within
from ...model.errors import BoxGone, GpuextError
from ...model.units import format_bytes
from ...protocol import spare_copy
from ...protocol.entries import FILE, Entry, ancestors
from ...sync.disk.ignore import IgnoreFile
from ...sync.disk.stamps import stamp_of
from ...sync.scan.folder_size import walk
from ..checkpoints.buckets import Bucket
from ..checkpoints.saved import SavedCheckpoints
from ..checkpoints.spare_list import SpareList, Unit, read_spare_list, write_spare_list
from ..state.context import SessionContext
from ..state.records import BoxRecord
from .open_sync import left_out_of

#: A smaller project is sent again about as soon.
WORTH_BYTES = 200_000_000
#: The longest that a box is kept for this. The next sleep goes on from there.
LEAVING_S = 300
PACKS_AT_ONCE = 64
FILES_IN_PACK = 500
ON_VOLUME = "gpuext-files"


class SpareCopy:
    """Has one box fetch what the last one left, and leave its own files for the next."""

    def __init__(
        self,
        session: SessionContext,
        checkpoints: SavedCheckpoints,
        box: BoxRecord,
        link: AgentLink,
        volume: str | None,
    ) -> None:
        self._session = session
        self._checkpoints = checkpoints
        self._box = box
        self._link = link
        self._folder = volume and f"{volume}/{ON_VOLUME}/{session.record.id}"

    @property
    def bytes(self) -> int:
        listed = read_spare_list(self._session.dir)
        return listed.bytes if listed.place == self._place() else 0

    async def fetch(self) -> None:
        """Before the first sync of a new box."""
        listed = read_spare_list(self._session.dir)
        if listed.units and listed.place == self._place() and not self._box.was_set_up:
            with self._doing_without():
                await self._fetch(listed)

    async def copy_from(self, folder: str, entries: Mapping[str, Entry]) -> None:
        """In place of `fetch`, where another session has these entries in that folder of the same machine."""
        files = {path: one for path, one in entries.items() if one.kind == FILE and one.size and not one.is_database}
        if not files:
            return
        self._session.report.progress("Copying the files that are on the box already")
        with self._doing_without():
            try:
                await self._link.call(spare_copy.CopyFiles(folder, list(files)))
            except GpuextError:
                await self._link.call(spare_copy.PlaceFetched({}, {}))  # which frees the disk
                raise
            # An older version on the box would make a conflict.
            wanted = {path: files[path] for path in await asyncio.to_thread(self._stamps, files)}
            await self._link.call(spare_copy.PlaceFetched(wanted, await asyncio.to_thread(self._folder_times, wanted)))

    async def leave(self, entries: Mapping[str, Entry]) -> None:
        """At a sleep, once both sides have these entries."""
        files = {path: one for path, one in entries.items() if one.kind == FILE and one.size and not one.is_database}
        is_worth_it = sum(one.size for one in files.values()) >= WORTH_BYTES and self._box.can.is_ours_alone
        # The packs in a bucket are removed with the session's last checkpoint there.
        if is_worth_it and (self._folder or self._checkpoints.bucket_of(self._session.record.head or "")):
            with self._doing_without(), contextlib.suppress(asyncio.TimeoutError):
                await within(self._leave(files), LEAVING_S)

    async def discard(self) -> None:
        """When the session ends, or moves elsewhere."""
        if (listed := read_spare_list(self._session.dir)).units:
            with self._doing_without():
                write_spare_list(self._session.dir, SpareList())
                if self._folder:
                    await self._link.call(spare_copy.PrunePacks(self._folder, []))
                elif bucket := self._bucket():
                    await bucket.remove(listed.packs)

    async def _leave(self, files: dict[str, Entry]) -> None:
        session = self._session
        stamps = await asyncio.to_thread(self._stamps, files)
        before = read_spare_list(session.dir)
        kept = [
            Unit(unit.files, {path: stamps[path] for path in unit.files}, unit.packs)
            for unit in (before.units if before.place == self._place() else ())
            if all(path in stamps and files[path] == entry for path, entry in unit.files.items())
        ]
        listed = SpareList(self._place(), kept)
        done = {path for unit in kept for path in unit.files}
        units = list(_units({path: files[path] for path in sorted(stamps.keys() - done)}, stamps))
        last_packs = {unit.packs[-1]: unit for unit in units}
        try:
            if self._folder:
                await self._link.call(spare_copy.PrunePacks(self._folder, sorted(listed.packs)))
            async for name in self._move("PUT", units, "Leaving a copy of the files for the next box"):
                listed.units += [last_packs[name]] if name in last_packs else []
        except GpuextError as error:
            if self._folder and not isinstance(error, BoxGone):  # the volume may be full, and is the user's
                listed.units = []
                await self._link.call(spare_copy.PrunePacks(self._folder, []))
            raise
        finally:
            write_spare_list(session.dir, listed)
        if self._folder and not before.units:
            session.report.warn(f"The next box gets the project's files from a copy in {self._folder}.")

    async def _fetch(self, listed: SpareList) -> None:
        def unchanged() -> dict[str, Entry]:
            stamps = self._stamps(files := {path: one for unit in listed.units for path, one in unit.files.items()})
            return {
                path: files[path] for unit in listed.units for path, at in unit.stamps.items() if stamps.get(path) == at
            }

        wanted = await asyncio.to_thread(unchanged)
        units = [unit for unit in listed.units if not wanted.keys().isdisjoint(unit.files)]
        try:
            async for _ in self._move("GET", units, "Fetching the files that the last box left"):
                pass
        except GpuextError:
            await self._link.call(spare_copy.PlaceFetched({}, {}))  # which frees the disk
            raise
        wanted = await asyncio.to_thread(unchanged)  # an older version on the box would make a conflict
        times = await asyncio.to_thread(self._folder_times, wanted)
        failed = set((await self._link.call(spare_copy.PlaceFetched(wanted, times))).failed)
        listed.units = [unit for unit in listed.units if failed.isdisjoint(unit.files)]
        write_spare_list(self._session.dir, listed)

    async def _move(self, method: Literal["GET", "PUT"], units: list[Unit], text: str) -> AsyncIterator[str]:
        """Yields each pack's name once it has moved."""
        pieces = [pair for unit in units for pair in zip(unit.packs, _cut(unit.files), strict=True)]
        for start in range(0, len(pieces), PACKS_AT_ONCE):
            self._session.report.progress(f"{text}: {format_bytes((len(pieces) - start) * CHUNK_BYTES)} to go")
            batch = dict(pieces[start : start + PACKS_AT_ONCE])
            bucket = self._bucket()
            places = await bucket.sign(method, [*batch]) if bucket else {one: f"{self._folder}/{one}" for one in batch}
            packs = [spare_copy.Pack(places[name], batch[name]) for name in batch]
            headers = bucket.headers if bucket else {}
            await self._link.call(
                spare_copy.PutPacks(packs, headers) if method == "PUT" else spare_copy.GetPacks(packs)
            )
            for name in batch:
                yield name

    def _place(self) -> str:
        settings = self._session.settings
        return f"volume {settings.volume}" if self._folder else str(settings.store or "")

    def _bucket(self) -> Bucket | None:
        address = self._session.settings.store
        return self._checkpoints.buckets.at(address) if address and not self._folder else None

    def _stamps(self, files: Mapping[str, Entry]) -> dict[str, int]:
        """Of those that the laptop has as their entries say, and does not ignore."""
        session = self._session
        top = Path(session.record.setup.folder)
        ignore_file = IgnoreFile(top, left_out_of(top, session.home, session.settings.data))
        stamps = {}
        for folder, item in walk(top, ignore_file):
            with contextlib.suppress(OSError):
                if entry := files.get(path := folder + item.name):
                    info = os.lstat(item.path)
                    if (info.st_size, info.st_mtime_ns) == (entry.size, entry.mtime_ns):
                        stamps[path] = stamp_of(info)
        return stamps

    def _folder_times(self, paths: Iterable[str]) -> dict[str, int]:
        folders = {folder for path in paths for folder in ancestors(path) if folder}
        return {one: os.lstat(f"{self._session.record.setup.folder}/{one}").st_mtime_ns for one in folders}

    @contextlib.contextmanager
    def _doing_without(self) -> Iterator[None]:
        """What follows meets a box that has gone by itself."""
        try:
            yield
        except (GpuextError, OSError) as error:
            self._session.report.log(f"No copy of the files is used for a wake. {error}")


def _units(files: dict[str, Entry], stamps: dict[str, int]) -> Iterator[Unit]:
    """A large file is a unit by itself, and small ones fill one pack together."""
    groups: list[dict[str, Entry]] = []
    size = CHUNK_BYTES
    for path, entry in files.items():
        size += entry.size
        if size > CHUNK_BYTES or len(groups[-1]) == FILES_IN_PACK:
            groups.append({})
            size = entry.size
        groups[-1][path] = entry
    for group in groups:
        key = ascii([(path, entry.content) for path, entry in group.items()])
        packs = [blake3(f"{key}{number}".encode()).hexdigest() for number, _ in enumerate(_cut(group))]
        yield Unit(group, {path: stamps[path] for path in group}, packs)


def _cut(files: Mapping[str, Entry]) -> list[list[tuple[str, int, int]]]:
    """The pieces in each pack of a unit."""
    if len(files) > 1:
        return [[(path, 0, entry.size) for path, entry in files.items()]]
    ((path, entry),) = files.items()
    return [[(path, at, min(CHUNK_BYTES, entry.size - at))] for at in range(0, entry.size, CHUNK_BYTES)]

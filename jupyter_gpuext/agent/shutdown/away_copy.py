"""Keeps the checkpoint, the changed files and the output in the bucket or on the volume while the hub is away."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...checkpoint.storage.manifest import Manifest
from ...checkpoint.storage.store import Store
from ...link.tasks import Tasks
from ...model.errors import GpuextError
from ...protocol import away_copy
from ...protocol.checkpoints import EncodedManifest
from ...protocol.entries import Entry
from ...protocol.messages import HubCall, Route, encode
from ...protocol.notes import State
from ...protocol.to_client import Piece
from ...sync.service import TreeService
from ...system import private_opener, read_marker, write_marker
from ..checkpoints.scheduler import CheckpointScheduler
from ..host.hub_presence import HubPresence
from ..layout import Layout
from ..output.journal import LIMIT_BYTES
from ..output.sender import OutputSender
from .away_files import ChangedFiles, blocks_of
from .away_packs import PackWriter

LOOK_S = 1
#: Output and files alone are copied at most so often. A new checkpoint, or the end of a cell, does not wait for that.
EVERY_S = 30
#: Copies take at most one part in this many of the time.
PACE = 3
#: A file's clock is coarser than the system's.
CLOCK_SLACK_NS = 20_000_000


class AwayCopy:
    """Writes only to the places that the hub has allowed, which it keeps in memory alone."""

    def __init__(
        self,
        layout: Layout,
        hub: HubPresence,
        scheduler: CheckpointScheduler,
        files: TreeService,
        output: OutputSender,
        state: Callable[[], State],
    ) -> None:
        self._hub = hub
        self._scheduler = scheduler
        self._files = files
        self._output = output
        self._state = state
        self._since_file = layout.state / "away-since"
        self._scratch = Store(layout.state / "away")
        self._records = layout.state / "away" / "output"
        self._changed = ChangedFiles(files.tree, self._scratch)
        self._packs = PackWriter()
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._round = 0
        #: The chunks that the hub has stored.
        self._stored: set[str] = set()
        self._last_seq = 0
        self._written: tuple[object, ...] | None = None
        self._failure = ""
        self.routes: list[Route[HubCall[Any]]] = [
            away_copy.AllowCopy.route(self._allow),
            away_copy.WorkIsStored.route(self._note_stored),
            away_copy.ReadIndex.route(lambda call: asyncio.to_thread(_read_index, call.folder)),
            away_copy.RemoveCopy.route(lambda call: asyncio.to_thread(_remove, call.folder)),
        ]

    async def write(self) -> None:
        """If the hub is away, and anything has changed."""
        async with self._lock:
            if not self._packs.allowed or self._hub.is_here:
                return
            try:
                await self._write()
            except (GpuextError, OSError) as error:
                text = (
                    f"With the laptop away, the work was not copied to the store. {getattr(error, 'strerror', error)}"
                )
                if text != self._failure:
                    self._failure = text
                    self._output.notice(text)
            finally:
                self._scheduler.hold("away", None)

    async def _allow(self, call: away_copy.AllowCopy) -> None:
        if not self._packs.allowed:
            self._records.unlink(missing_ok=True)
            self._tasks.spawn(self._keep_writing())
        self._packs.allowed = call
        if not read_marker(self._since_file):
            write_marker(self._since_file, time.time_ns() - CLOCK_SLACK_NS)

    async def _note_stored(self, call: away_copy.WorkIsStored) -> None:
        manifest = self._scheduler.manifest(call.checkpoint)
        self._stored = set(manifest.to_copy if manifest else ())
        if call.round != self._round:
            self._round = call.round
            self._tasks.spawn(self._clear())

    async def _clear(self) -> None:
        async with self._lock:
            if not self._written:
                return
            self._written = None
            self._last_seq = 0
            self._changed.forget()
            with contextlib.suppress(GpuextError, OSError):
                self._records.unlink(missing_ok=True)
                await asyncio.to_thread(self._scratch.keep_only, [])
                await asyncio.to_thread(self._packs.clear)

    async def _keep_writing(self) -> None:
        written_at = 0.0
        milestone = None
        while True:
            await asyncio.sleep(LOOK_S)
            state = self._state()
            now = (state.checkpoint, state.cell, state.notice, state.run, self._round)
            if self._hub.is_here or (now == milestone and time.monotonic() - written_at < EVERY_S):
                continue
            began = time.monotonic()
            await self.write()
            written_at = time.monotonic()
            milestone = now
            await asyncio.sleep(0 if self._state().notice else (PACE - 1) * (written_at - began))

    async def _write(self) -> None:
        """The files are read last, so that they are at least as new as the variables."""
        state = self._state()
        number = self._round
        manifest = self._scheduler.head_manifest()
        self._scheduler.hold("away", manifest)
        sizes = {one: size for one, size in (manifest.to_copy if manifest else {}).items() if one not in self._stored}
        self._add_records()
        await self._files.refresh()
        entries = await asyncio.to_thread(self._changed.changed_since, read_marker(self._since_file) or 0)
        content = (state.checkpoint, state.cell, state.run, self._last_seq, entries)
        if content != self._written:
            self._written = ()  # so that a part of a copy is cleared too
            await asyncio.to_thread(self._copy, number, state, manifest, sizes, entries)
            self._written = content

    def _add_records(self) -> None:
        journal = self._output.journal
        if self._records.exists() and self._records.stat().st_size > 2 * LIMIT_BYTES:
            self._records.unlink()  # the journal has cut its middle out since
            self._last_seq = 0
        self._last_seq = max(self._last_seq, journal.acked)
        with open(self._records, "ab", opener=private_opener) as file:
            while self._last_seq < journal.last_seq:
                for record in journal.read(self._last_seq):
                    file.write(encode(Piece(journal.id, record.seq, 0, record.size, record.file.read(record.size))))
                    self._last_seq = record.seq

    def _copy(
        self, number: int, state: State, manifest: Manifest | None, sizes: dict[str, int], entries: dict[str, Entry]
    ) -> None:
        files, left_out = self._changed.read(entries)
        output = self._changed.chunks_of(blocks_of(self._records))
        own = dict([*output, *(chunk for file in files.values() for chunk in file.chunks)])
        body = manifest.encode() if manifest else b""
        journal = self._output.journal.id

        def index(packs: dict[str, away_copy.Chunks]) -> bytes:
            version = away_copy.FORMAT_VERSION
            return encode(away_copy.Index(version, number, state, files, left_out, journal, output, packs, body))

        def read(digest: str) -> bytes:
            return (self._scratch if digest in own else self._scheduler.store).get(digest)

        self._scratch.keep_only([], own)
        self._packs.write(sizes | own, read, index)


def _read_index(folder: str) -> EncodedManifest:
    with contextlib.suppress(FileNotFoundError), open(Path(folder, "0").expanduser(), "rb") as file:
        return EncodedManifest(file.read(away_copy.MAX_INDEX_BYTES))
    return EncodedManifest()


def _remove(folder: str) -> None:
    path = Path(folder).expanduser()
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.parent.rmdir()

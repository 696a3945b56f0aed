"""Makes checkpoints on a box, and brings them home with the files."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...checkpoint.storage.contents import EXCLUDED, describe_graphs, unsaved_in
from ...checkpoint.storage.manifest import Manifest, Midway
from ...link.tasks import Progress, Tasks, quietly
from ...model.api import CheckpointInfo, Event
from ...model.errors import GpuextError, NotFound
from ...model.text import with_reasons
from ...protocol.checkpoints import CancelSave, Fetched, Save, SaveInCell
from ...protocol.own_files import GetCredentials
from ...sync.engine import BackgroundStep
from ...sync.scan.index import Effort
from ..checkpoints.cell_history import CellHistory
from ..checkpoints.saved import SavedCheckpoints
from ..checkpoints.transfer import CheckpointTransfer
from ..state.context import SessionContext
from .away_copy import AwayCopy
from .box import LONGEST_REST_S, Box
from .files_ahead import FilesAhead
from .group import Group

#: Lets a burst of checkpoints pass, so that only the last is copied.
SETTLE_S = 0.25


class Saver:
    """Keeps the session's checkpoint level with the newest one on its box."""

    def __init__(
        self,
        session: SessionContext,
        checkpoints: SavedCheckpoints,
        group: Group,
        before_adding: Callable[[Box, Manifest], Awaitable[None]],
        away_copy: AwayCopy,
    ) -> None:
        """`before_adding` is called for each checkpoint that has come home, before the session goes on from it."""
        self._session = session
        self._checkpoints = checkpoints
        self._group = group
        self._box = group.head
        self._before_adding = before_adding
        self._away_copy = away_copy
        self._tasks = Tasks()
        #: Of every caller that waits, since a copy may have to wait for an earlier one.
        self._progress_listeners: list[Progress] = []
        #: The variables that the user has been told a sleep would lose.
        self._named: set[str] = set()
        self._named_graphs: set[str] = set()
        self._partly_loaded: str | None = None
        #: On while the session is pointed at other variables than the box has.
        self.is_paused = False
        #: What came home with the last checkpoint, from a cell that cannot go on from it.
        self.midway: Midway | None = None
        self.transfer = CheckpointTransfer(session, checkpoints, self._box.link)
        self.history = CellHistory()
        self.files_ahead = FilesAhead(session, self._box.id, self.history, group.brought_home_since)

    @property
    def background_step(self) -> BackgroundStep:
        """The background work that brings each new checkpoint home."""
        return BackgroundStep(self._is_due, self._collect_in_background)

    @property
    def is_copying(self) -> bool:
        """Whether a checkpoint or files are on their way home."""
        return self._box.link.is_up and bool(self._is_due() or self._box.files.engine.way_home())

    @property
    def awaits_manifest(self) -> bool:
        """The box has a new checkpoint, and the hub has yet to ask what any holds."""
        return self._is_due() and not self.transfer.last_wanted

    def pause(self) -> None:
        self.is_paused = True

    def resume(self) -> None:
        self.is_paused = False

    def close(self) -> None:
        self._tasks.cancel()

    def cell_begins(self) -> None:
        self.history.begins(time.monotonic())
        self.files_ahead.note()

    def note_state(self) -> None:
        state = self._box.state
        if state.partly_loaded != self._partly_loaded:
            self._partly_loaded = state.partly_loaded
            self._checkpoints.pin(state.partly_loaded)
        self.history.saw(state.checkpoint, state.unsaved, time.monotonic())

    async def save(self, *, for_laptop: bool = False) -> CheckpointInfo:
        """Checkpoint now, and bring that and every file home."""
        await self.checkpoint_now()
        return await self.collect(self._session.report.progress, thorough=True, for_laptop=for_laptop)

    async def save_in_cell(self) -> bool:
        """At the running cell's next safe point. Returns False, with nothing saved, if the cell ends first."""
        progress = self._session.report.progress
        progress("Waiting for the running cell")
        if not (await self._box.link.call(SaveInCell())).saved:
            return False
        await self.collect(progress, thorough=True)
        return True

    async def checkpoint_now(self, names: list[str] | None = None) -> Manifest:
        """On the box. Once this is cancelled, the kernel gives way to the next cell."""
        self._session.report.progress(
            "Waiting for the running cell" if self._box.state.cell else "Saving the variables"
        )
        token = secrets.token_hex(4)
        try:
            reply = await self._box.link.call(Save(names, token))
        except asyncio.CancelledError:
            self._tasks.spawn(self._call_off_save(token))
            raise
        return Manifest.decode(bytes(reply.body))

    async def collect(
        self, progress: Progress = quietly, *, thorough: bool = False, for_laptop: bool = False
    ) -> CheckpointInfo:
        """Copy the box's newest checkpoint, then the files, so that they are at least as new."""
        self._progress_listeners.append(progress)
        try:
            return await self._collect(self._tell_progress, thorough=thorough, for_laptop=for_laptop)
        finally:
            self._progress_listeners.remove(progress)

    async def collect_from_earlier_run(self) -> Manifest:
        """Copy and pin the checkpoint that a box was stopped with. The caller holds the checkpoints' lock."""
        manifest = await self.transfer.newest(to_fetch=True)
        store = await self.transfer.fetch(manifest, self._session.report.progress)
        await self._before_adding(self._box, manifest)
        self._checkpoints.pin(self._checkpoints.add(manifest, safe=True, store=store).id)
        return manifest

    def copy_left_s(self, watched_s: float) -> float:
        """How long the work will take to come home, of the copies whose pace has been watched for so long."""
        countdowns = filter(None, [self.transfer.way_home, self._box.files.engine.way_home()])
        return max((one.left_s(watched_s) or 0 for one in countdowns), default=0)

    async def _call_off_save(self, token: str) -> None:
        with contextlib.suppress(GpuextError):
            await self._box.link.call(CancelSave(token))

    def _tell_progress(self, text: str) -> None:
        for progress in set(self._progress_listeners):
            progress(text)

    async def _collect(self, progress: Progress, *, thorough: bool, for_laptop: bool) -> CheckpointInfo:
        checkpoints = self._checkpoints
        group = self._group
        if group.left_behind:  # a large file may take an hour, and others need the lock
            await group.flush(progress, Effort.GLANCE)
        async with checkpoints.lock:
            if not thorough and self.is_paused:
                raise NotFound("The session has moved on to other variables. Try again.")
            manifest = await self.transfer.newest(to_fetch=True)
            midway = manifest.midway
            manifest = replace(manifest, midway=None)
            store = await self.transfer.fetch(manifest, progress, for_laptop=for_laptop)
            midway_store = await self.transfer.fetch(midway.state, progress) if midway else None
            if manifest.loop or midway:
                await self._box.link.call(Fetched())
            await group.flush(progress, Effort.ALL if thorough else Effort.GLANCE)
            await self._box.environment.note_additions()
            await self._fetch_credentials(manifest)
            await self._before_adding(self._box, manifest)
            is_safe = not (group.left_behind or self._box.state.files_left)
            if midway:
                checkpoints.add_midway(midway, safe=is_safe, store=midway_store)
            self.midway = midway
            info = checkpoints.add(manifest, safe=is_safe, store=store, cell=self.history.last_in(manifest.id))
            self.history.is_home(manifest.id, is_midway=bool(manifest.loop) or manifest.run_cells is not None)
            self.files_ahead.note()
            self._box.note_checkpoint_is_home()
            checkpoints.pin(self._partly_loaded)
            await (self._away_copy.note_work_is_stored() if is_safe else self._away_copy.allow())
            await checkpoints.prune()
        self._session.report.events.publish(Event("checkpoint", self._session.record.id, manifest.id))
        self._name_what_sleep_loses(manifest, is_reported=thorough)
        self._name_graphs(manifest, is_asked_for=thorough)
        return info

    async def _fetch_credentials(self, manifest: Manifest) -> None:
        if manifest.own_files and manifest.own_files.private:
            self._checkpoints.credentials = bytes((await self._box.link.call(GetCredentials())).body)

    def _name_what_sleep_loses(self, manifest: Manifest, *, is_reported: bool) -> None:
        at_risk = {**unsaved_in(manifest), **manifest.with_origins(manifest.doubtful)}
        news = {name: why for name, why in at_risk.items() if name not in self._named and not why.endswith(EXCLUDED)}
        self._named = set(at_risk)
        if is_reported:  # by the verb that asked for this checkpoint
            news = {name: why for name, why in news.items() if name in manifest.doubtful}
        postponed = {name: news.pop(name) for name in manifest.postponed if name in news}
        if postponed:
            self._session.report.warn(
                f"Not saved for now: {with_reasons(postponed)}. That is tried again, and idle sleep waits for it."
            )
        if manifest.loop:  # they are named once it has ended
            self._named -= news.keys()
        elif news:
            self._session.report.warn(
                f"These will not outlast this box: {with_reasons(news)}. A `%%gpu setup` cell would make them again."
            )

    def _name_graphs(self, manifest: Manifest, *, is_asked_for: bool) -> None:
        """Any forward pass makes one. So after the first, they wait for a checkpoint such as a sleep asks for."""
        news = [name for name in manifest.graphs if name not in self._named_graphs]
        if news and not manifest.loop and (is_asked_for or not self._named_graphs):
            self._named_graphs.update(news)
            self._session.report.warn(describe_graphs(news))

    def _is_due(self) -> bool:
        return not self.is_paused and self._box.has_new_checkpoint

    async def _collect_in_background(self) -> None:
        await asyncio.sleep(SETTLE_S)
        started = time.monotonic()
        if self._is_due():
            await self.collect()
        await asyncio.sleep(min(2 * (time.monotonic() - started), LONGEST_REST_S))  # leave the CPU to the cells

"""Stands between one engine and the laptop's disk, so that it syncs no folder but the one that it was opened for."""

from __future__ import annotations

import asyncio
import time

from ...link.tasks import Changes
from ...model.errors import GpuextError
from ...protocol import files
from ...protocol.entries import FILE
from ...protocol.messages import Caller, HubCall, R
from ...sync.scan.index import Effort
from ...sync.service import TreeService
from ...system import private_dir
from .project_folder import FolderMoved, ProjectFolder

#: Deletions count as over after a pause of the first length, and are waited for no longer than the second.
PAUSE_S = 0.03
DELETING_S = 30
#: The pause where nothing but deletions are seen. A busy disk can hold `rm -r` up for a good part of that.
LONG_PAUSE_S = 1.0
#: How long changes that are being made may take, before their engine is closed all the same.
DRAIN_S = 10


class FolderCheck:
    """Wraps an engine's calls, and fails them once the project is not where the engine has it."""

    def __init__(self, project: ProjectFolder, *, rescues_all: bool) -> None:
        """With `rescues_all`, a rescue also takes the files that the box only got from the laptop."""
        self.project = project
        self.rescues_all = rescues_all
        self.rescue = project.rescue_folder() if project.is_missing else None
        self.is_shut = False
        self._applying = 0
        self._changes = Changes()

    def shut(self) -> None:
        self.is_shut = True

    async def shut_and_wait(self) -> None:
        """A change that is made and never recorded as agreed would turn the next one into a conflict."""
        self.shut()
        await self._changes.until(lambda: not self._applying, DRAIN_S)

    def counting(self, send: Caller) -> Caller:
        async def counted(call: HubCall[R]) -> R:
            if call.tag() != files.Apply.tag():
                return await send(call)
            self._check()
            self._applying += 1
            try:
                return await send(call)
            finally:
                self._applying -= 1
                self._changes.notify()

        return counted

    def to_laptop(self, local: TreeService) -> Caller:
        async def checked(call: HubCall[R]) -> R:
            self._check()
            if call.tag() != files.Look.tag():
                return await local.call(call)
            try:
                reply = await local.call(call)
            except GpuextError:
                self._check()
                raise
            entries = reply.changes.values() if isinstance(reply, files.Report) else ()
            if None in entries:
                is_save = any(entry and entry.kind == FILE for entry in entries)  # editors save by a rename
                await _sit_out_deletions(local, PAUSE_S if is_save else LONG_PAUSE_S)
            self._check()
            if not self.rescue:
                self.project.note_sync()
            return reply

        return self.counting(checked)

    def _check(self) -> None:
        if self.is_shut or not (self.rescue or self.project.is_in_place()):
            raise FolderMoved(f"The folder {self.project.path} is being moved. Try again.")
        if self.rescue:
            private_dir(self.rescue)


async def _sit_out_deletions(local: TreeService, pause_s: float) -> None:
    """`rm -r`, and a move to another disk, empty a folder before it goes. The box must not follow them in that."""
    index = local.tree.index
    deleted = 0
    deadline = time.monotonic() + DELETING_S
    while time.monotonic() < deadline:
        await asyncio.sleep(pause_s)
        await local.has_news(Effort.GLANCE)
        before = deleted
        deleted = sum(path not in index.entries for path in index.changed.copy())
        if before >= deleted:
            return

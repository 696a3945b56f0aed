"""Keep git on the box in step with the laptop's repositories: before each cell, and whenever git is run there."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path

from ...link.agent_link import AgentLink
from ...link.tasks import Tasks
from ...model.errors import BoxGone, GpuextError, Unreachable
from ...protocol.files import AddGitBlobs, AwaitGit, GitResult, InstallGit
from ...sync.engine import SyncEngine
from ...sync.git.records import Records, batches
from ...sync.git.repositories import Repositories
from ...sync.git.synced import Synced
from ..state.events import Reporter

#: After a look that the box asked for, the laptop rests for as long as that took, up to this.
LONGEST_REST_S = 1.0


class GitSync:
    """Sends the repositories' state to one box whenever it has changed."""

    def __init__(self, folder: Path, engine: SyncEngine, link: AgentLink, report: Reporter) -> None:
        self._folder = folder
        self._engine = engine
        self._link = link
        self._report = report
        self._repositories = Repositories(folder)
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        #: What the box is believed to hold, and its digest once it has said so on this link.
        self._sent: Records | None = None
        self._installed = ""
        self._told = ""

    def link_up(self) -> None:
        self._installed = ""
        if not self._tasks:
            self._tasks.spawn(self._serve_commands())

    def close(self) -> None:
        self._tasks.cancel()

    async def before_cell(self) -> None:
        """After the files have been delivered."""
        repositories = self._repositories
        if self._installed != repositories.digest or repositories.may_have_moved(self._engine.rules):
            await self._update()

    async def _serve_commands(self) -> None:
        """A git command on the box waits to hear that the box is level. All that it can ask is that we look."""
        answer = AwaitGit()
        rests_until = 0.0
        while True:
            await self._link.until_up()
            try:
                waiting = await self._link.call(answer)
                await asyncio.sleep(rests_until - time.monotonic())
                started = time.monotonic()
                await self._engine.before_cell()
                if waiting.again:
                    self._installed = ""
                await self._update()
                answer = AwaitGit(waiting.ticket[:32], self._repositories.digest, self._unsafe_to_clean())
                rests_until = time.monotonic() + min(time.monotonic() - started, LONGEST_REST_S)
            except (GpuextError, OSError):
                answer = AwaitGit()
                await asyncio.sleep(LONGEST_REST_S)

    def _unsafe_to_clean(self) -> str:
        undelivered = (path for path in self._engine.not_delivered if path.rpartition("/")[2] == ".gitignore")
        file = self._repositories.ignore_file_at_home or next(undelivered, "")
        return file and f"the box lacks the laptop's {file}"

    async def _update(self) -> None:
        async with self._lock:
            if not (rules := self._engine.rules):
                return
            repositories = self._repositories
            await asyncio.to_thread(repositories.refresh, Synced(self._folder, rules, dict(self._engine.files_here)))
            if self._installed == repositories.digest:
                return
            try:
                failure = await self._install()
            except (Unreachable, BoxGone):
                raise
            except GpuextError as error:
                failure = str(error)
            self._installed = repositories.digest
            if failure and failure != self._told:
                self._report.warn(f"Git does not work on the box, because {failure}. Run it in a %%local cell.")
            self._told = failure

    async def _install(self) -> str:
        """Returns why git cannot answer, if so."""
        repositories = self._repositories
        records = repositories.records
        # A box that an earlier hub served may have all of it.
        result = await self._send(records if self._sent is None else self._sent, records, repositories.digest)
        if result.differs:
            result = await self._send({}, records, repositories.digest)
        self._sent = None if result.has_no_git else records
        if result.lacks:
            blobs = await asyncio.to_thread(repositories.read_blobs, set(result.lacks))
            result = await self._send({}, blobs, None) if blobs else result
        return result.failure[:500]

    async def _send(self, old: Records, new: Records, digest: str | None) -> GitResult:
        """Without a digest, these are blobs."""
        parts = await asyncio.to_thread(list, batches(old, new))
        for number, part in enumerate(parts, 1):
            if len(parts) > 1:
                self._report.progress(f"Sending the git repository: part {number} of {len(parts)}")
            call = AddGitBlobs(part) if digest is None else InstallGit(part, digest, more=number < len(parts))
            result = await self._link.call(call)
        if len(parts) > 1:
            self._report.end_progress()
        return result

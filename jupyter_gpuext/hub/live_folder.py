"""A session's folder while it has a box: the sync, and what the user is told and asked about it."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from pathlib import Path

from ..link.tasks import Progress, Tasks
from ..model.text import counted, some, with_reasons
from ..sync.engine import Chore
from ..sync.git_head import GitHeadReader
from ..sync.index import Effort
from ..sync.reasons import BEING_WRITTEN, DELETION_PAUSED, PASSING
from .agent_link import AgentLink
from .chores import Alarm, keep_doing
from .folder import open_sync
from .records import BoxRecord
from .session import Session


class LiveFolder:
    def __init__(self, session: Session, box: BoxRecord, folder_id: str, link: AgentLink, alarm: Alarm) -> None:
        self._session, self._report, self._link, self._alarm = session, session.report, link, alarm
        self._tasks = Tasks()
        self._git = GitHeadReader(Path(session.record.setup.folder))
        self._told: set[str] = set()
        self._has_told_of_pause = self._box_has_git_head = False
        self.engine = open_sync(session, box, folder_id, link)

    @property
    def owes_cell(self) -> bool:
        """Whether the end of a cell must wait, although the box has no more news."""
        brake = self.engine.brake
        return not self.engine.has_all_it_was_told or (bool(brake.held) and not brake.has_asked)

    def keep_level(self) -> None:
        for chore in self.engine.chores():
            self._tasks.spawn(keep_doing(self._telling(chore), self.engine.changes, self._link, self._alarm))

    def link_up(self) -> None:
        self._box_has_git_head = False
        self.engine.box_has_news()

    def close(self) -> None:
        self._tasks.cancel()
        self.engine.close()

    async def before_cell(self) -> None:
        await self.engine.before_cell(self._report.progress)
        await self._send_git_head()
        self._tell_skipped()
        if unfinished := self.engine.being_written_here:
            self._report.warn(f"Not on the box yet: {with_reasons(dict.fromkeys(unfinished, BEING_WRITTEN))}.")

    async def after_cell(self) -> None:
        await self.engine.after_cell(self._report.progress)
        if not self.engine.brake.has_asked and await self.ask_about_deletions():
            await self.engine.after_cell(self._report.progress)
        self._tell_skipped()

    async def flush(self, progress: Progress, effort: Effort) -> None:
        await self.engine.flush(progress, effort)
        self._tell_skipped()

    async def ask_about_deletions(self) -> bool:
        """Returns whether the user has decided on any."""
        if not (held := self.engine.brake.held):
            return False
        self.engine.brake.has_asked = True
        question = f"{_describe_deletion(held)} Delete them on the laptop too, into its trash? If not, they go back."
        if (answer := await self._report.ask(question, "confirm")) is None:
            self._tell_of_pause(held)
            return False
        await self.engine.settle_deletions(held, follow_box=answer == "yes")
        return True

    def _telling(self, chore: Chore) -> Chore:
        async def work() -> None:
            await chore.work()
            self._tell_skipped()

        return Chore(chore.is_due, work)

    def _tell_skipped(self) -> None:
        skipped = {path: why for path, why in self.engine.skipped.items() if why not in (*PASSING, DELETION_PAUSED)}
        if new := {path: why for path, why in skipped.items() if path not in self._told}:
            self._report.warn(f"Not synced: {with_reasons(new)}.")
        self._told = skipped.keys() | self.engine.due_among(self._told)
        if not (held := self.engine.brake.held):
            self._has_told_of_pause = False
        elif not self._has_told_of_pause:
            self._tell_of_pause(held)

    def _tell_of_pause(self, held: list[str]) -> None:
        self._has_told_of_pause = True
        self._report.warn(f"{_describe_deletion(held)} The laptop keeps them until you decide, which `sync` asks.")

    async def _send_git_head(self) -> None:
        before = self._git.head
        if self._git.may_have_moved():
            environ = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
            await asyncio.to_thread(self._git.read, environ)
        if self._git.head != before or not self._box_has_git_head:
            self._link.note("git", {"head": self._git.head})
            self._box_has_git_head = True


class FolderSlot:
    """A box's `LiveFolder`, from its first link on. A folder that is made anew on the box gets a new one."""

    def __init__(self, session: Session, box: BoxRecord, link: AgentLink, alarm: Alarm) -> None:
        self._session, self._box, self._link, self._alarm = session, box, link, alarm
        self._folder: LiveFolder | None = None
        self._folder_id, self._is_kept_level = "", False

    @property
    def folder(self) -> LiveFolder:
        assert self._folder, "the link has never been up"
        return self._folder

    @property
    def left_behind(self) -> dict[str, str]:
        return self._folder.engine.left_behind if self._folder else {}

    def link_up(self, folder_id: str) -> None:
        if not self._folder or folder_id != self._folder_id:
            self.close()
            self._folder = LiveFolder(self._session, self._box, folder_id, self._link, self._alarm)
            self._folder_id = folder_id
            if self._is_kept_level:
                self._folder.keep_level()
        self.folder.link_up()

    def keep_level(self) -> None:
        self._is_kept_level = True
        if self._folder:
            self._folder.keep_level()

    def box_has_news(self) -> None:
        if self._folder:
            self._folder.engine.box_has_news()

    def close(self) -> None:
        if self._folder:
            self._folder.close()


def _describe_deletion(paths: list[str]) -> str:
    places = Counter("".join(path.partition("/")[:2]) for path in paths)
    return f"The box deleted {counted(len(paths), 'file')}: {some((name for name, _ in places.most_common()), 3)}."

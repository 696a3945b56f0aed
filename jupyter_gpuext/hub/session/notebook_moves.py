"""Keeps each session with its notebook when that is renamed or moved. A copy is another file, so another notebook."""

from __future__ import annotations

import asyncio
import contextlib
import filecmp
import os
import re
from collections.abc import Callable
from pathlib import Path

from ...model.api import Event
from ...model.states import State
from ...model.text import slug
from ..files.places import file_near, mark_of_file
from ..state.records import FolderMark, SessionRecord
from .registry import Sessions


class NotebookMoves:
    """Finds a notebook by its file's identity on the disk, which a rename keeps."""

    def __init__(self, sessions: Sessions, on_new_name: Callable[[], None]) -> None:
        self._sessions = sessions
        self._on_new_name = on_new_name
        self._lock = asyncio.Lock()
        #: By session, the notebook that was searched for in vain, and what was at its path then.
        self._lost: dict[str, tuple[str, FolderMark | None]] = {}

    async def follow(self, key: str | None = None) -> None:
        """Before a session is shown or looked up. An ended one is followed only if `key` may be about it."""
        wanted = mark_of_file(key) if key else None
        async with self._lock:
            for record in self._sessions.records:
                mark = record.notebook_mark
                is_meant = record.key == key or (mark is not None and mark.is_of(wanted))
                if record.notebook and not record.is_a_run and (record.state is not State.ENDED or is_meant):
                    await self._follow(record, record.notebook, key if is_meant else None)

    def move(self, record: SessionRecord, new: str) -> None:
        """The session's name follows too, unless the user chose it."""
        old = record.notebook
        if not old or old == new or record.is_a_run:
            return
        session = self._sessions.open(record.id).session
        name = record.name
        if re.fullmatch(re.escape(slug(Path(old).stem, "session")) + "(-[0-9]+)?", record.name):
            name = self._sessions.free_name(slug(Path(new).stem, "session"), record)
        record.note_notebook_moved(new, mark_of_file(new), name, has_left=Path(old).parent != Path(new).parent)
        self._save(record)
        session.report.log(f"The notebook is now {new}, and no longer {old}.")
        self._on_new_name()
        session.report.events.publish(Event("state", record.id, state=record.state))

    async def _follow(self, record: SessionRecord, path: str, key: str | None) -> None:
        mark = record.notebook_mark
        there = mark_of_file(path)
        if mark and mark.is_of(there):
            return
        found = None
        # Without a time of birth, the inode of a file that was replaced may have gone to any other.
        if mark and (mark.birth_ns or not there):
            if key and mark.is_of(mark_of_file(key)):
                found = key
            elif self._lost.get(record.id) != (path, there):
                found = await asyncio.to_thread(_search, record, Path(path), mark)
                self._lost[record.id] = (path, there)
        if (record.notebook, record.notebook_mark) != (path, mark):  # an attach or its folder has moved it meanwhile
            return
        if found and not (there and _was_put_back(record, path, found)):
            self._lost.pop(record.id, None)
            self.move(record, found)
        elif there and not any(there.is_of(one.notebook_mark) for one in self._sessions.records):
            record.note_notebook_replaced(there)  # as `git checkout` does, and not by another session's notebook
            self._save(record)

    def _save(self, record: SessionRecord) -> None:
        with contextlib.suppress(Exception):  # a full disk must not hide a session, and the next save has it too
            self._sessions.open(record.id).session.save()


def _search(record: SessionRecord, old: Path, mark: FolderMark) -> str | None:
    if record.folder_is_missing:  # it is found with its folder, or by a request that names it
        return None
    home = Path(os.path.realpath(record.setup.context.environ.get("HOME") or Path.home()))
    return file_near(old, mark, home)


def _was_put_back(record: SessionRecord, path: str, found: str) -> bool:
    """As after `mv project old; cp -r old project`, where the copy goes on as the project."""
    with contextlib.suppress(OSError):
        return not Path(found).is_relative_to(record.setup.folder) and filecmp.cmp(path, found, shallow=False)
    return False

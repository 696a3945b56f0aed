"""Makes the laptop's paths mean the same on one box."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from pathlib import Path, PurePath

from ...link.agent_link import AgentLink
from ...model.errors import GpuextError
from ...model.text import printable, some
from ...protocol.paths import Place, Placed, SetPlaces
from ...system import read_marker, write_marker
from ..state.context import SessionContext
from ..state.records import BoxRecord
from .included_sync import IncludedSync
from .includes import Include, outermost

#: More boxes than a session has in a year.
EARLIER_KEPT = 500
_FOLDERS_FILE = "box-folders"
_OF_A_BOX = re.compile(r"(/(?!\.\.?/)[^/\0]+)*/gpuext-[\w.-]+/work(/(?!\.\.?(/|$))[^/\0]+)+")


class BoxPaths:
    """Has the box link the paths of the project and of what is included, and keeps the included files current."""

    def __init__(self, session: SessionContext, box: BoxRecord, link: AgentLink) -> None:
        self._session = session
        self._box = box
        self._link = link
        self._sync = IncludedSync(link, session.report)
        self._turn = asyncio.Lock()
        self._includes: list[Include] = []
        self._has_copies = bool(session.settings.include) and not box.can.shares_laptop_python
        self._placed_for: object = None
        self._told: set[str] = set()
        #: The project's and the home folder's path on the box, as it gives them.
        self.folder = ""
        self.home = ""

    @property
    def included_bytes(self) -> int:
        return self._sync.size

    async def place(self) -> None:
        """A `local` box has the laptop's paths as they are."""
        async with self._turn:
            wanted = self._session.record.setup.folder, self._session.settings.include
            if wanted != self._placed_for and not self._box.can.shares_laptop_python:
                await self._place()
                self._placed_for = wanted

    async def deliver(self) -> None:
        await self.place()
        async with self._turn:
            if self._has_copies:
                await self._sync.deliver(self._includes)
                self._has_copies = bool(self._includes)

    async def check(self) -> None:
        """Before the project's files come home, so that what was written to an included path is among them."""
        if self._has_copies:
            async with self._turn:
                try:
                    await self._sync.check()
                except GpuextError as error:
                    if error.code != GpuextError.code:  # the link's, and not the disk's
                        raise
                    self._session.report.warn(str(error))

    def box_was_off(self) -> None:
        self._placed_for = None

    def close(self) -> None:
        for include in self._includes:
            include.close()

    async def _place(self) -> None:
        session = self._session
        self.close()
        named = outermost(session.settings.include, Path(session.record.setup.folder))
        includes = [Include(text, session.home) for text in named]
        placed: Placed = await self._link.call(await asyncio.to_thread(self._order, includes))
        self.folder = placed.folder
        self.home = placed.home
        self._note_folder()
        self._includes = [one for one in includes if str(one.path) not in placed.shared]
        self._has_copies |= bool(self._includes)
        # Such a path leads to the copy of a session that shares the box, which is synced with the laptop too.
        theirs = {one.setup.folder for one in session.sharers}
        theirs |= {path for one in session.sharers for path in one.setup.settings.get("include", "").split("\n")}
        if taken := [
            name for name in placed.taken if name not in self._told and os.path.expanduser(name) not in theirs
        ]:
            self._told.update(taken)
            session.report.warn(
                printable(f"The box has something else at {some(taken)}, so there that is not the laptop's path.")
            )

    def _order(self, includes: list[Include]) -> SetPlaces:
        session = self._session
        setup = session.record.setup
        project = Path(setup.folder)
        users_home = Path(setup.context.environ.get("HOME") or Path.home())
        shortcuts = _shortcuts(users_home)

        def place(path: Path, spelled: Path, copy: str = "") -> Place:
            names = names_on_box([path, spelled], users_home, shortcuts)
            with contextlib.suppress(ValueError):  # on another drive
                names += [Path(os.path.relpath(one, project)).as_posix() for one in {path, spelled} if copy]
            return Place(str(path), os.stat(path).st_ino if os.path.exists(path) else 0, names, copy)

        places = [place(project, Path(setup.origin)), *(place(one.path, Path(one.text), one.copy) for one in includes)]
        witness = session.dir / "witness"
        with contextlib.suppress(OSError):
            witness.touch(0o600, exist_ok=False)
        info = os.stat(witness if witness.exists() else session.dir)
        return SetPlaces(places, (str(witness), info.st_ino, info.st_mtime_ns), self._earlier_folders())

    def _earlier_folders(self) -> list[str]:
        stored: dict[str, list[str]] = read_marker(self._session.dir / _FOLDERS_FILE) or {}
        return stored.get(self._session.record.setup.origin, [])

    def _note_folder(self) -> None:
        earlier = self._earlier_folders()
        is_new = self.folder not in earlier and not self._box.rank
        if is_new and len(self.folder) < 1000 and self.folder.isprintable() and _OF_A_BOX.fullmatch(self.folder):
            folders = [*earlier, self.folder][-EARLIER_KEPT:]
            write_marker(self._session.dir / _FOLDERS_FILE, {self._session.record.setup.origin: folders})


def names_on_box(paths: list[PurePath], users_home: PurePath, shortcuts: dict[PurePath, PurePath]) -> list[str]:
    """Each way to write these paths that Linux can follow. `shortcuts` are the targets of the laptop's own links."""
    by_shortcut = (
        link / path.relative_to(target)
        for path in paths
        for link, target in shortcuts.items()
        if path.is_relative_to(target)
    )
    spellings = [*paths, *by_shortcut]
    absolute = [path.as_posix() for path in spellings if not path.drive]
    at_home = [f"~/{path.relative_to(users_home).as_posix()}" for path in spellings if users_home in path.parents]
    return list(dict.fromkeys([*absolute, *at_home]))


def _shortcuts(users_home: Path) -> dict[PurePath, PurePath]:
    """Such as `~/work` for a folder on another disk, and `/tmp` on macOS."""
    links = [users_home, Path("/tmp")]
    with contextlib.suppress(OSError), os.scandir(users_home) as listing:
        links += [Path(entry) for entry in listing if entry.is_symlink()]
    return {link: Path(os.path.realpath(link)) for link in links if link.is_absolute() and str(link).isprintable()}

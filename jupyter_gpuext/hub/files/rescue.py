"""The folder that takes a box's files while the project is missing, and their way back into the project."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import tempfile
import time
from collections.abc import Container, Iterable
from pathlib import Path

from ...home import Home
from ...protocol.entries import FILE
from ...protocol.files import Report
from ...protocol.messages import Caller, HubCall, R
from ...settings import FOLDER_FILE
from ...sync.agreed import Agreed
from ...sync.disk.ignore import IGNORE_FILE, OWN_PREFIX
from ...sync.disk.sqlite_files import is_side_file, main_of, pending_logs
from ...sync.message_checks import checked_entry
from ...sync.plan.reconcile import conflict_name
from ...sync.reasons import reason_for
from ...sync.rounds.planner import Protected
from ...sync.write.restore import put_back
from ...sync.write.trash import Trash
from ...system import files_open_for_writing, private_dir
from . import last_sync

#: A box may not write these on the laptop, and the sync would rename its copies. So the hub keeps its own.
SETTINGS_FILES = (IGNORE_FILE, f"/{FOLDER_FILE}")
_KEPT = "folder-settings"


def keep_settings(session_dir: Path, folder: Path, paths: Iterable[str]) -> None:
    """`paths` are all that the folder has."""
    shutil.rmtree(session_dir / _KEPT, ignore_errors=True)
    for path in filter(_is_settings_file, paths):
        with contextlib.suppress(OSError):
            shutil.copy2(folder / path, private_dir((session_dir / _KEPT / path).parent))


def new_rescue_folder(home: Home, name: str, session_dir: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y-%m-%d')}-", dir=private_dir(home.rescued)))
    give_settings(session_dir, folder, home)
    return folder


def give_settings(session_dir: Path, folder: Path, home: Home) -> None:
    """Those that the folder lacks."""
    for path in _files_in(kept := session_dir / _KEPT):
        if not os.path.lexists(folder / path):
            with contextlib.suppress(OSError):
                put_back(kept / path, folder, path, Trash(home.trash / session_dir.name, folder), keeps_time=True)


def _is_settings_file(path: str) -> bool:
    return path in (FOLDER_FILE, IGNORE_FILE) or path.endswith(f"/{IGNORE_FILE}")


def against_last_sync(send: Caller, state: Path, rescue: Path, agreed: Agreed, *, takes_all: bool) -> Caller:
    """Calls to a box during a rescue, which treat apart the files that it has not changed since the last sync.

    Those that came from the laptop are left out, unless it `takes_all`. One that another node has changed is entered
    in the rescue's `agreed`, so that this is no conflict.
    """
    known = last_sync.known_paths(state, "WHERE kind = ?", FILE)

    async def filtered(call: HubCall[R]) -> R:
        reply = await send(call)
        if isinstance(reply, Report):
            changes = reply.changes
            bases = {}
            for path in changes.keys() & known.keys():
                if not (entry := changes[path]) or entry.content != known[path].content:
                    continue
                if not os.path.lexists(rescue / path):
                    changes[path] = changes[path] if takes_all or known[path].box_made else None
                elif agreed.is_loaded and path not in agreed.entries:
                    bases[path] = checked_entry(entry)
            agreed.record(bases)
        return reply

    return filtered


def merge(
    rescue: Path, folder: Path, state: Path, trash: Trash, open_notebooks: Iterable[str], *, newer_wins: bool = False
) -> dict[str, str]:
    """Give the project what the box changed since their last sync. Returns why each file that it lacks failed.

    `newer_wins` is for a laptop that has never synced with that box. What is replaced goes to the trash.
    """
    known = last_sync.known_paths(state)
    times = last_sync.times_of(state)
    protected = Protected(open_notebooks)
    in_use = files_open_for_writing(str(folder))
    failed = {}
    for path in _files_in(rescue):
        source = rescue / path
        target = folder / path
        was = known.get(path)
        try:
            if (was and last_sync.holds(source, was, reads_all=True)) or _are_equal(source, target):
                continue
            if main_of(path) and is_side_file(str(source)):  # of a program that has the rescued database open
                continue
            is_free = path not in protected and str(target) not in in_use and not pending_logs(str(target))
            # The box may have gone on to send the project a later version itself.
            is_later = source.is_symlink() or source.stat().st_mtime_ns >= times.get(path, 0)
            may_replace = was and is_free and is_later and last_sync.holds(target, was, reads_all=True)
            if newer_wins and is_free and os.path.lexists(target):
                may_replace = source.stat().st_mtime_ns > target.lstat().st_mtime_ns
            if os.path.lexists(target) and not may_replace:
                if _is_settings_file(path):  # the hub's own copy
                    continue
                path = conflict_name(path, "rescued", _Taken(folder, source))
            put_back(source, folder, path, trash, keeps_time=True)
        except OSError as error:
            failed[path] = reason_for(error)
    trash.end_batch()
    return failed


class _Taken(Container[str]):
    """A merge that is made again finds its own copy."""

    def __init__(self, folder: Path, source: Path) -> None:
        self._folder = folder
        self._source = source

    def __contains__(self, path: object) -> bool:
        return os.path.lexists(target := self._folder / str(path)) and not _are_equal(self._source, target)


def _are_equal(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and os.readlink(one) == os.readlink(other)
    return other.is_file() and filecmp.cmp(one, other, shallow=False)


def _files_in(folder: Path) -> list[str]:
    found = []
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith(OWN_PREFIX)]
        links = (name for name in inner if os.path.islink(os.path.join(parent, name)))
        found += [Path(parent, name).relative_to(folder).as_posix() for name in (*names, *links)]
    return found

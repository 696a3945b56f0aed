"""When a session leaves a machine, the laptop's paths that led to its copy go to another session of that project."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

from ... import sharers
from ...protocol import BULK_SOCKET
from ...sync.disk.ignore import OWN_PREFIX, IgnoreFile
from .links import wanted_links


def hand_over_links(root: Path) -> None:
    """After that session's processes have ended, and before its folder is removed."""
    root = Path(os.path.realpath(root))
    for state in sorted(root.parent.glob("gpuext-*/state")):
        if state.parent == root or not _has_agent(state):
            continue
        for link, target in wanted_links(state).items():
            copy = Path(os.path.realpath(link))
            if os.path.islink(link) and copy.is_relative_to(root) and not link.startswith(str(state.parent)):
                with contextlib.suppress(OSError):  # then the heir makes the link before its next cell
                    _point(link, target)
                if copy.is_relative_to(root / "work"):
                    _pass_on_files(copy, Path(target))


def _has_agent(state: Path) -> bool:
    with contextlib.suppress(OSError), sharers.connect(state, BULK_SOCKET, 1):
        return True
    return False


def _point(link: str, target: str) -> None:
    """In one step, as a cell may be using it."""
    staged = os.path.join(os.path.dirname(link), f"{OWN_PREFIX}link-{os.getpid()}")
    os.symlink(target, staged)
    os.replace(staged, link)


def _pass_on_files(copy: Path, heirs: Path) -> None:
    """What the heir's cells wrote by that path. With a hard link, a file that they have open goes on in their copy."""
    is_open = {
        file.path
        for one in psutil.process_iter(["open_files"])
        for file in one.info["open_files"] or ()
        if getattr(file, "mode", "r") != "r"
    }
    ignores = IgnoreFile(heirs).rules().ignores
    ignored: set[str] = set()
    for folder, folders, files in os.walk(copy):
        folders[:] = [name for name in folders if name != ".git" and not name.startswith(OWN_PREFIX)]
        place = os.path.relpath(folder, copy)
        if os.path.dirname(place) in ignored or (place != "." and ignores(place, True)):
            ignored.add(place)
        for name in (name for name in files if name != ".git" and not name.startswith(OWN_PREFIX)):
            source = os.path.join(folder, name)
            path = os.path.normpath(os.path.join(place, name))
            theirs = heirs / path
            with contextlib.suppress(OSError):
                # Each copy may have an ignored file of its own under one name.
                is_synced = place not in ignored and not ignores(path, False)
                is_wanted = not os.path.lexists(theirs) or source in is_open
                if is_wanted or (is_synced and os.lstat(source).st_mtime_ns > theirs.lstat().st_mtime_ns):
                    theirs.parent.mkdir(parents=True, exist_ok=True)
                    staged = theirs.with_name(f"{OWN_PREFIX}passed-{os.getpid()}")
                    os.link(source, staged, follow_symlinks=False)
                    os.replace(staged, theirs)
                    staged.unlink(missing_ok=True)  # it stays if the two were one file already

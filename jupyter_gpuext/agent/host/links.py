"""The links through which the laptop's paths lead to the box's copies."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import threading
from pathlib import Path

import msgspec

from ...model.box_files import UNLINK_SCRIPT
from ...protocol.paths import Place, Placed, SetPlaces
from ...system import read_marker, write_atomically, write_marker
from ..layout import OUR_PARTS, Layout

#: Only a file system's top has an inode so low, and many have the same.
_LOW_INODE = 256
_SUDO_S = 20
_FILE = "links.json"
_INTO_A_BOX = re.compile(r"/gpuext-[^/]+/(work|included)/")


class _Kept(msgspec.Struct):
    #: By link, where it is to lead, and where those lead that were made.
    wanted: dict[str, str] = {}
    made: dict[str, str] = {}
    #: The folders that were made for them, outer ones first.
    folders: list[str] = []
    #: The box is the laptop, or has its disk. A link at the project's path could be taken for the project there.
    shares_disk: bool = False


class Links:
    """Makes links only where nothing is. On a machine that is ours alone it uses sudo, and takes an empty folder."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._is_ours: bool = layout.plan["is_rented"]
        self._file = layout.state / _FILE
        self._lock = threading.Lock()
        self._taken: list[str] = []
        self._kept = _Kept()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._kept = msgspec.json.decode(self._file.read_bytes(), type=_Kept)
        self._stored = msgspec.json.encode(self._kept)

    def set(self, call: SetPlaces) -> Placed:
        kept = self._kept
        shared = [place for place in call.places if place.inode > _LOW_INODE and _inode(place.path) == place.inode]
        kept.shares_disk |= _has_file(*call.witness) or any(not place.copy for place in shared)
        wanted = {} if kept.shares_disk else dict.fromkeys(call.earlier, str(self._layout.folder))
        named = {}
        of_ours = []
        for place in call.places:
            target = self._layout.included / place.copy if place.copy else self._layout.folder
            for name in place.names:
                if link := self._link_for(name, place, is_shared=place in shared):
                    wanted[link] = place.path if place in shared else str(target)
                    named[link] = name
                elif self._is_in_our_parts(name):
                    of_ours.append(name)
        with self._lock:
            kept.wanted = wanted
        taken = [named[link] for link in self.repair() if link in named] + of_ours
        return Placed(str(self._layout.folder), str(Path.home()), [place.path for place in shared], taken)

    def repair(self) -> list[str]:
        """Also for a new system under an old disk. Returns the links at whose path something else is."""
        with self._lock:
            kept = self._kept
            before = self._stored
            not_own = self._layout.state / "not-own"
            if (listed := sorted({*kept.made, *self._free()})) != (read_marker(not_own) or []):
                write_marker(not_own, listed)
            for link, target in list(kept.made.items()):
                if kept.wanted.get(link) != target:
                    if _leads_to(link) == target:
                        self._run("rm", link)
                    del kept.made[link]
            self._taken = [link for link, target in kept.wanted.items() if not self._make(Path(link), target)]
            if msgspec.json.encode(kept) != before or (kept.shares_disk and not self._file.exists()):
                self._store()
            return self._taken

    def has_free_path(self) -> bool:
        passed_on = (link for link in self._taken if _leads_to(link) == self._kept.wanted.get(link))
        return any(link in self._taken for link in self._free()) or any(passed_on)

    def _free(self) -> list[str]:
        return [link for link in self._kept.wanted if not os.path.lexists(link)]

    def _is_in_our_parts(self, name: str) -> bool:
        path = Path(os.path.normpath(self._layout.folder / name))
        return name.startswith("../") and any(path.is_relative_to(self._layout.work.parent / one) for one in OUR_PARTS)

    def _link_for(self, name: str, place: Place, *, is_shared: bool) -> str | None:
        layout = self._layout
        if name.startswith("../"):
            link = Path(os.path.normpath(layout.folder / name))
            root = layout.work.parent
            is_free = root in link.parents and not self._is_in_our_parts(name) and link != layout.work
            return str(link) if is_free and not link.is_relative_to(layout.folder) else None
        if self._kept.shares_disk and (not place.copy or is_shared or name.startswith("~")):
            return None
        link = Path(os.path.expanduser(name))
        # Whatever a job left on its node's own disk, nobody could take away afterwards.
        return None if layout.is_job and not link.is_relative_to(Path.home()) else str(link)

    def _make(self, link: Path, target: str) -> bool:
        """Returns false if something else is there. A path that we may not create is just left."""
        if os.path.realpath(link) == os.path.realpath(target):
            if _leads_to(link) == target:  # a session that left may have made it for us
                self._kept.made[str(link)] = target
            return True
        parent = Path(os.path.realpath(link.parent))
        if parent.is_relative_to(self._layout.folder) or parent.is_relative_to(self._layout.included):
            return False
        if not all(map(self._provide, reversed(link.parents))):
            return True
        if _INTO_A_BOX.search(_leads_to(link)) and not os.path.exists(link):  # that box was never released
            self._run("rm", str(link))
        elif self._is_ours and os.path.isdir(link) and not os.path.islink(link):
            self._run("rmdir", str(link))
        if os.path.lexists(link):
            return False
        if self._run("ln", "-sn", target, str(link)):
            self._kept.made[str(link)] = target
        return True

    def _provide(self, folder: Path) -> bool:
        if not os.path.lexists(folder):
            if not self._run("mkdir", str(folder)):
                return False
            self._kept.folders = list(dict.fromkeys([*self._kept.folders, str(folder)]))
            return os.access(folder, os.W_OK) or self._run("chown", f"{os.getuid()}:{os.getgid()}", str(folder))
        if self._is_ours:
            return os.access(folder, os.X_OK) or self._run("chmod", "o+x", str(folder))
        # Whoever owns a folder can swap a link in it.
        return os.path.isdir(folder) and folder.stat().st_uid in (0, os.getuid())

    def _run(self, *command: str) -> bool:
        for prefix in [[], ["sudo", "-n"]][: 1 + (self._is_ours and os.getuid() != 0)]:
            with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
                subprocess.run([*prefix, *command], input=b"", capture_output=True, timeout=_SUDO_S, check=True)
                return True
        return False

    def _store(self) -> None:
        kept = self._kept
        links = ((shlex.quote(link), shlex.quote(target)) for link, target in kept.made.items())
        lines = [f'[ "$(readlink {link})" = {target} ] && rm {link}' for link, target in links]
        lines += [f"rmdir {shlex.quote(folder)}" for folder in reversed(kept.folders)]
        with contextlib.suppress(OSError):
            write_atomically(self._layout.state / UNLINK_SCRIPT, os.fsencode("\n".join(lines)))
            write_atomically(self._file, msgspec.json.encode(kept))
            self._stored = msgspec.json.encode(kept)


def wanted_links(state: Path) -> dict[str, str]:
    """Of the session with that state folder: by link, where it is to lead."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((state / _FILE).read_bytes(), type=_Kept).wanted
    return {}


def links_to_others(state: Path) -> dict[Path, Path]:
    """By another session's copy of the project that has one of our paths, our own copy."""
    found = {Path(_leads_to(link)): Path(target) for link, target in wanted_links(state).items()}
    return {
        Path(os.path.realpath(theirs)): ours
        for theirs, ours in found.items()
        if theirs != ours and _INTO_A_BOX.search(f"{theirs}/") and ours.is_relative_to(state.parent / "work")
    }


def _leads_to(link: str | Path) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(link)
    return ""


def _inode(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_ino
    return None


def _has_file(path: str, inode: int, mtime_ns: int) -> bool:
    return _inode(path) == inode and os.lstat(path).st_mtime_ns == mtime_ns

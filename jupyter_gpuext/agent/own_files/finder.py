"""Keeps the list of the box's own files current. Every method blocks."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...checkpoint.storage.listing import is_within
from ...sync.disk import sqlite_files
from . import by_hand
from .scope import Scope, is_a_build, is_a_download, is_in_a_cache
from .timeline import Doing, Timeline
from .watcher import BoxWatcher

#: A shared host's disks may be of any size. The folders nearest to the home folder, /tmp and the root come first.
MOST_SHARED_FOLDERS = 30_000
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class Stamp(NamedTuple):
    """How a path looked. It changes with the path's content."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, info: os.stat_result) -> Stamp:
        size = info.st_size * stat.S_ISREG(info.st_mode)
        return cls(info.st_mode, size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)


class Finder:
    """Surveys the box's folders once, and from then on looks only at what events name."""

    def __init__(self, scope: Scope, timeline: Timeline, watcher: BoxWatcher) -> None:
        self._scope = scope
        self._timeline = timeline
        self._watcher = watcher
        self._unsurveyed = deque(scope.tops)
        #: For each folder that was entered, the names that it first had, with a slash around each.
        self._first_names: dict[str, str] = {}
        #: Whether the box came with a path, where those names do not tell.
        self._came_with: dict[str, bool] = {}
        self._of_strangers: set[str] = set()
        self._closed: set[str] = set()
        #: The environments and builds that cells made, which are not entered.
        self._builds: set[str] = set()
        #: Hugging Face's downloads outside its usual cache, which are not entered either.
        self._downloads: set[str] = set()
        self._begin_look()
        self.own: dict[str, Stamp] = {}
        #: What the box came with, and has no more.
        self.removed: set[str] = set()
        #: Own files that changed while nothing of ours ran on a shared host.
        self.disputed: set[str] = set()
        #: Counts the changes to `own` and `removed`.
        self.version = 0

    @property
    def is_surveyed(self) -> bool:
        return not self._unsurveyed

    def survey(self, folders: int) -> None:
        """Goes on for so many folders."""
        self._begin_look()
        for _ in range(folders):
            if not self._unsurveyed:
                return
            folder = self._unsurveyed.popleft()
            is_too_far = self._scope.is_shared and len(self._first_names) > MOST_SHARED_FOLDERS
            if folder in self._first_names or (is_too_far and not self._is_ours(folder)):
                continue
            with contextlib.suppress(OSError):
                if self._may_enter(folder, os.lstat(folder)):
                    self._survey(folder)

    def look(self, *, deep: bool = False, again: Iterable[str] = ()) -> None:
        """`deep` also finds what sends no event. `again` are folders for which the scope has changed."""
        self._begin_look()
        hints = self._watcher.take()
        self._closed = hints.closed
        for path in sorted({*hints.paths, *again}):
            self._examine(path, whole=True)
        unsure = list(self._watcher.unwatched if deep else ()) if hints.complete else list(self._first_names)
        began_ns = self._timeline.began_ns
        for folder in unsure:
            for path in self._list(folder):
                if not _is_older(path, began_ns):
                    self._examine(path)
        parents = {os.path.dirname(path) for path in hints.paths} & self.own.keys()
        for path in (*hints.folders, *parents, *(self.own if deep or not hints.complete else ())):
            self._examine(path)
        if deep and self._timeline.has_worked and self._scope.reaches(self._scope.home):
            for path in by_hand.in_caches(self._scope.home, self._downloads):
                if not _is_older(path, began_ns):
                    self._examine(path)
        self._sweep()
        if gone := {path for path in self._builds if not is_a_build(path)}:
            self._builds -= gone
            self.version += 1

    def adopt(self, path: str, *, replaces: bool, whole: bool = False) -> None:
        """Takes a path for the box's own, as an earlier box or boot did. With `whole`, also all that is in it."""
        self._came_with[path] = replaces
        try:
            info = os.lstat(path)
        except OSError:
            self._forget(path)
            if replaces:
                self.removed.add(path)
        else:
            self.own[path] = Stamp.of(info)
            self.removed.discard(path)
            self.disputed.discard(path)
            if whole:
                self._begin_look()
                self._examine(path, whole=True, is_inherited=True)
            elif stat.S_ISDIR(info.st_mode):
                self._unsurveyed.appendleft(path)
        self.version += 1

    def came_with(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        known = self._came_with.get(path)
        return f"/{name}/" in self._first_names.get(folder or "/", "") if known is None else known

    def not_carried(self, *, of_all: bool) -> list[str]:
        """The builds, and the files in the machine's folders or `of_all`. A new folder stands for those in it."""
        scope = self._scope
        paths = {path for path in self.own if of_all or scope.is_of_the_machine(path)}
        files = {path for path in paths if stat.S_ISREG(self.own[path].mode)} - scope.packaged()
        tops = {min(paths.intersection(folders_above(path)), key=len, default=path) for path in files}
        return sorted(map(scope.name_of, tops | self._builds))

    def _begin_look(self) -> None:
        self._seen: set[str] = set()
        self._closed = set()
        #: Folders that have gone, or may be others now.
        self._replaced: set[str] = set()
        self._environments: dict[str, bool] = {}
        self._writers: dict[str, bool] | None = None

    def _is_ours(self, path: str) -> bool:
        return path in self.own or self._scope.is_ours_anyway(path)

    def _is_a_programs(self, path: str) -> bool:
        return self._scope.is_a_programs(path) and not self._is_ours(path) and self.came_with(path)

    def _may_enter(self, folder: str, info: os.stat_result) -> bool:
        if not stat.S_ISDIR(info.st_mode) or self._is_a_programs(folder):
            return False
        enters = self._scope.enters(folder, info)
        if not enters and is_a_download(folder):
            self._downloads.add(folder)
        return enters

    def _survey(self, folder: str) -> None:
        """Until a cell has run, no file needs a look."""
        self._watcher.watch(folder)
        start = folder.rstrip("/") + "/"
        began_ns = None if self._timeline.is_blank else self._timeline.began_ns
        opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)  # which spares each file the way from the root
        try:
            entries = list(os.scandir(opened))
            self._first_names[folder] = f"/{'/'.join([entry.name for entry in entries])}/"
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if self._scope.allows(path := start + entry.name):
                        (self._unsurveyed.appendleft if self._is_ours(folder) else self._unsurveyed.append)(path)
                elif began_ns and not _is_older(entry.name, began_ns, opened):
                    self._examine(start + entry.name)
        finally:
            os.close(opened)

    def _list(self, folder: str) -> list[str]:
        """The paths that it has, and those that it first had."""
        self._watcher.watch(folder)
        try:
            names = {*os.listdir(folder), *self._first_names.setdefault(folder, "").split("/")}
        except OSError:
            return []
        start = os.path.join(folder, "")
        return [start + name for name in names if name]

    def _examine(self, top: str, *, whole: bool = False, is_inherited: bool = False) -> None:
        """With `whole`, a folder that is known is gone through too."""
        stack = [(top, is_inherited)]
        while stack:
            path, is_inherited = stack.pop()
            if path in self._seen:
                continue
            self._seen.add(path)
            is_known = path in self._first_names
            info = self._stat(path)
            if is_known and (whole or not info):
                self._replaced.add(path)
            if not info:
                continue
            was_own = path in self.own
            self._judge(path, info, is_inherited=is_inherited)
            is_new = not is_known and not self.came_with(path)
            if stat.S_ISDIR(info.st_mode) and (whole or is_new or (not is_known and self.is_surveyed)):
                # What is moved here keeps its old times.
                is_inherited |= path in self.own and not was_own
                stack += [(inner, is_inherited) for inner in self._list(path)]

    def _stat(self, path: str) -> os.stat_result | None:
        """None, with the path forgotten, if there is nothing to keep there."""
        if not self._scope.allows(path):
            self._forget(path)
            return None
        try:
            info = os.lstat(path)
        except OSError as error:
            self._forget(path)
            if isinstance(error, FileNotFoundError) and path not in self.removed and self.came_with(path):
                self._note_removal(path)
            return None
        is_closed = stat.S_ISDIR(info.st_mode) and not self._may_enter(path, info)
        if is_closed and is_a_build(path) and self._counts(path, info, is_inherited=False) and path not in self._builds:
            self._builds.add(path)
            self.version += 1
        if (
            is_closed
            or _is_no_content(path, info)
            or stat.S_IFMT(info.st_mode) not in _KINDS
            or self._is_a_programs(path)
        ):
            self._forget(path)
            return None
        if path in self.removed:
            self.removed.remove(path)
            self.version += 1
        return info

    def _judge(self, path: str, info: os.stat_result, *, is_inherited: bool) -> None:
        stamp = Stamp.of(info)
        known = self.own.get(path)
        if self._scope.is_synced(path, info, self._environments) and not self._is_a_cells_link_out(path, info):
            self._forget(path)
        elif known or self._counts(path, info, is_inherited=is_inherited):
            if stamp != known or path in self._closed:
                if known and stamp != known and self._scope.is_shared and not self._is_by_us(path, info):
                    self.disputed.add(path)
                self.own[path] = stamp
                self.version += 1
        elif not self.came_with(path):
            self._came_with[path] = True
        if path in self.own and (main := sqlite_files.main_of(path)) and main not in self.own and not known:
            self._seen.discard(main)
            if os.path.isfile(main) and sqlite_files.is_side_file(path):  # its commits are in the log so far
                self._examine(main, is_inherited=True)

    def _is_a_cells_link_out(self, path: str, info: os.stat_result) -> bool:
        """The sync takes no link to the laptop that leads out of the folder."""
        if not stat.S_ISLNK(info.st_mode) or is_within(os.path.realpath(path), self._scope.folder):
            return False
        return path in self.own or self._timeline.at(info.st_ctime_ns) is Doing.WORK

    def _counts(self, path: str, info: os.stat_result, *, is_inherited: bool) -> bool:
        scope = self._scope
        if scope.is_common(path) or (stat.S_ISDIR(info.st_mode) and self.came_with(path) and not is_inherited):
            return False
        if is_inherited:
            return True
        doing = self._timeline.at(info.st_ctime_ns)
        if doing is Doing.SET_UP or path in self._of_strangers:
            return False
        if os.path.dirname(path) in self.own and (not scope.is_shared or info.st_uid != os.getuid() == 0):
            return doing is Doing.WORK or not scope.is_shared  # what root unpacks keeps its archive's owners
        return self._is_by_us(path, info)

    def _is_by_us(self, path: str, info: os.stat_result) -> bool:
        is_shared = self._scope.is_shared
        is_our_user = info.st_uid == os.getuid()
        if self._scope.is_ours_anyway(path):
            return True
        if is_shared and not is_our_user:
            return False
        if self._writers is None:
            self._writers = self._timeline.writers()
        if path in self._writers:
            if is_shared and not self._writers[path]:
                self._of_strangers.add(path)
            return self._writers[path]
        may_be_a_services = is_shared or (info.st_uid == 0 and self._scope.is_of_the_machine(path))
        return self._timeline.at(info.st_ctime_ns) is Doing.WORK or (is_our_user and not may_be_a_services)

    def _note_removal(self, path: str) -> None:
        """Nothing is ever removed for us on a shared host, and what apt removes is its own affair."""
        scope = self._scope
        try:
            doing = self._timeline.at(os.lstat(os.path.dirname(path)).st_ctime_ns)
        except OSError:
            return  # its folder has gone too
        if scope.is_ours_anyway(path):
            is_kept = not scope.is_synced(path, None, self._environments) and not path.endswith("/.git")
        else:
            is_apts = path.startswith("/usr/") and not path.startswith("/usr/local/")
            is_kept = not (scope.is_shared or is_apts or scope.is_of_the_machine(path))
        if is_kept and doing is not Doing.SET_UP:
            self.removed.add(path)
            self.version += 1
        else:
            self._came_with[path] = False

    def _forget(self, path: str) -> None:
        if self.own.pop(path, None):
            self.disputed.discard(path)
            self.version += 1

    def _sweep(self) -> None:
        """What a folder held sends no event when the folder is moved away."""
        if not self._replaced:
            return
        for path in [path for path in self.own if path not in self._seen and self._was_replaced(path)]:
            if not (is_in_a_cache(self._scope.name_of(path)) and os.path.lexists(path)):  # no look leads in there
                self._forget(path)
        for folder in [path for path in self._first_names if path in self._replaced or self._was_replaced(path)]:
            if folder not in self._seen or not os.path.isdir(folder):
                self._watcher.unwatch(folder)
                if not self._first_names[folder].strip("/"):
                    del self._first_names[folder]

    def _was_replaced(self, path: str) -> bool:
        return not self._replaced.isdisjoint(folders_above(path))


def _is_older(path: str, time_ns: int, in_folder: int | None = None) -> bool:
    try:
        return os.lstat(path, dir_fd=in_folder).st_ctime_ns < time_ns
    except OSError:
        return False


def _is_no_content(path: str, info: os.stat_result) -> bool:
    """A link that apt makes, or one into a process, as ours for the laptop's `.env` are."""
    with contextlib.suppress(OSError):
        return stat.S_ISLNK(info.st_mode) and os.readlink(path).startswith(("/etc/alternatives/", "/proc/"))
    return False


def folders_above(path: str) -> Iterator[str]:
    """Nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path

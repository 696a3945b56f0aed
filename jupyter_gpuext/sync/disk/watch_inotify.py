"""Linux's events, read straight from the kernel.

An event is queued before the call that caused it returns, so an empty queue proves that nothing has changed. Through
watchdog that proof would need a marker file, wait half a second after a file left the folder, and spend a watch on each
folder of `.git` and `.venv`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct
import threading
from collections.abc import Callable
from pathlib import Path

from ...system import c_error, c_function
from .watch import Hints, Watcher, marker_name

MODIFY = 0x2
ATTRIB = 0x4
CLOSE_WRITE = 0x8
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
DELETE_SELF = 0x400
MOVE_SELF = 0x800
UNMOUNT = 0x2000
OVERFLOW = 0x4000
IGNORED = 0x8000
ONLY_DIR = 0x1000000
DONT_FOLLOW = 0x2000000
NOT_UNLINKED = 0x4000000
IS_DIR = 0x40000000
#: Opens and reads are left out, as a data loader would flood us with them.
_WANTED = MODIFY | ATTRIB | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | DELETE_SELF | MOVE_SELF
_EVENT = struct.Struct("iIII")
_READ_BYTES = 1 << 18
#: Lets a flood of events gather, so that they cost one wake-up.
_PAUSE_S = 0.02


class InotifyWatcher(Watcher):
    """The watcher for Linux."""

    sends_events = True

    def __init__(self, root: str, ignores: Callable[[str, bool], bool], on_event: Callable[[], None]) -> None:
        """Raises `OSError` if there is no inotify to be had, or the filesystem does not use it."""
        super().__init__(root, ignores, on_event)
        self._folders: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        #: Those for which the system had no watch left.
        self._unwatched: set[str] = set()
        self._stopped = threading.Event()
        self._fd: int = c_function("inotify_init1")(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise c_error()
        try:
            self._try_out()
        except OSError:
            os.close(self._fd)
            raise
        threading.Thread(target=self._listen, args=(self._fd,), daemon=True).start()

    def watch(self, folder: str) -> None:
        with self._lock:
            self._unwatched.discard(folder)
            try:
                watch = self._add_watch(folder)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM):
                    self._unwatched.add(folder)
                return
            self._folders[watch] = folder
            self._watches[folder] = watch

    def unwatch(self, folder: str) -> None:
        with self._lock:
            self._unwatched.discard(folder)
            watch = self._watches.pop(folder, -1)
            if self._folders.get(watch) == folder:  # a folder that was renamed has taken its watch along
                del self._folders[watch]
                c_function("inotify_rm_watch")(self._fd, watch)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            for watch in self._folders:  # which also wakes the listener
                c_function("inotify_rm_watch")(self._fd, watch)
            self._fd = -1

    def is_quiet(self) -> bool:
        with self._lock:
            return self._catch_up() and not (self._paths or self._lost or self._unwatched)

    def take(self) -> Hints:
        with self._lock:
            hints = super().take()
            complete = hints.complete and "" not in self._unwatched
            return hints._replace(paths=hints.paths | self._unwatched, complete=complete)

    def _add_watch(self, folder: str) -> int:
        flags = _WANTED | ONLY_DIR | DONT_FOLLOW | NOT_UNLINKED
        watch: int = c_function("inotify_add_watch")(self._fd, os.fsencode(f"{self._root}/{folder}"), flags)
        if watch < 0:
            raise c_error()
        return watch

    def _try_out(self) -> None:
        self._add_watch("")
        marker = Path(self._root, marker_name())
        marker.touch()
        marker.unlink()
        os.read(self._fd, _READ_BYTES)

    def _listen(self, fd: int) -> None:
        waiting = select.poll()
        waiting.register(fd, select.POLLIN)
        while not self._stopped.is_set():
            if waiting.poll(5000):
                self._catch_up()
                self._stopped.wait(_PAUSE_S)
        os.close(fd)

    def _catch_up(self) -> bool:
        with self._lock, contextlib.suppress(BlockingIOError):
            while self._fd >= 0:
                data = os.read(self._fd, _READ_BYTES)
                offset = 0
                while offset < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    self._note(watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0")))
                if len(data) < _READ_BYTES // 2:  # that emptied the queue, and a busy writer would keep us for ever
                    break
        return self._fd >= 0

    def _note(self, watch: int, mask: int, name: str) -> None:
        folder = self._folders.get(watch)
        if mask & (OVERFLOW | UNMOUNT) or (folder == "" and not name and not mask & (ATTRIB | MODIFY)):
            self._lose_track()
        if mask & IGNORED:
            self._folders.pop(watch, None)
        if folder is None or not name:
            return
        path = f"{folder}/{name}" if folder else name
        if mask & IS_DIR and mask & (ATTRIB | MODIFY) and path in self._watches:
            self._set_folders.add(path)
        elif path not in self._paths:
            if self._ignores(path, bool(mask & IS_DIR)):
                return
            self.hint(path)
        if mask & CLOSE_WRITE:
            self._closed.add(path)

"""File events for the whole of a box."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from ...sync.disk.watch import Hints, Watcher
from ...sync.disk.watch_inotify import InotifyWatcher

_LIMIT_FILE = Path("/proc/sys/fs/inotify/max_user_watches")
_USUAL_LIMIT = 8192


class BoxWatcher:
    """Names the paths that may have changed, and the folders of which it cannot tell."""

    def __init__(self, on_event: Callable[[], None], *, is_shared: bool) -> None:
        self._events = Watcher("", _nothing, on_event)
        limit = _USUAL_LIMIT
        with contextlib.suppress(OSError, ValueError):
            if sys.platform == "linux":
                self._events = _WholeDisk("", _nothing, on_event)
                limit = int(_LIMIT_FILE.read_text())
        #: The sync and the user's own programs need watches too.
        self._most = limit // (8 if is_shared else 2) * self._events.sends_events
        self._watched: set[str] = set()
        self.unwatched: set[str] = set()

    def watch(self, folder: str) -> None:
        is_possible = folder in self._watched or len(self._watched) < self._most
        if is_possible:
            self._events.watch(folder[1:])
        if is_possible and isinstance(self._events, _WholeDisk) and not self._events.has_failed(folder[1:]):
            self._watched.add(folder)
            self.unwatched.discard(folder)
        else:
            self.unwatched.add(folder)

    def unwatch(self, folder: str) -> None:
        self._events.unwatch(folder[1:])
        self._watched.discard(folder)
        self.unwatched.discard(folder)

    def close(self) -> None:
        self._events.stop()

    def is_quiet(self) -> bool:
        return self._events.is_quiet() or not self._events.sends_events

    def take(self) -> Hints:
        hints = self._events.take()
        paths, closed, folders = ({f"/{path}" for path in some} for some in (hints.paths, hints.closed, hints.folders))
        return Hints(paths, closed, hints.complete or not self._events.sends_events, folders)


class _WholeDisk(InotifyWatcher):
    def has_failed(self, folder: str) -> bool:
        """Also forgets that, so that a look need not scan the folder."""
        with self._lock:
            has_failed = folder in self._unwatched
            self._unwatched.discard(folder)
            return has_failed

    def _try_out(self) -> None:
        """The root is not ours to write to."""


def _nothing(path: str, is_folder: bool) -> bool:
    return False

"""File events. They are only hints of which paths to scan."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import NamedTuple

from .ignore import OWN_PREFIX


class Hints(NamedTuple):
    """The paths that events have named since the last scan."""

    paths: set[str]
    #: Closed after writing. A write through a memory map shows in no other way, not even in the file's times.
    closed: set[str]
    #: Whether these are all the paths that can have changed.
    complete: bool
    #: Folders whose own time or mode was set, which says nothing of what is in them.
    folders: set[str]


class Watcher:
    """The base of the watchers. Used by itself it gets no events, so that every scan is a full one."""

    sends_events = False

    def __init__(self, root: str, ignores: Callable[[str, bool], bool], on_event: Callable[[], None]) -> None:
        """`on_event` is called from any thread, for the first hint after each `take`."""
        self._root = root
        self._ignores = ignores
        self._on_event = on_event
        self._lock = threading.RLock()
        self._clear()

    def _clear(self) -> None:
        self._paths: set[str] = set()
        self._closed: set[str] = set()
        self._set_folders: set[str] = set()
        self._lost = False

    def watch(self, folder: str) -> None:
        """Called just before each folder is listed."""

    def unwatch(self, folder: str) -> None:
        """Called when a folder has gone."""

    def stop(self) -> None:
        """No event comes after this."""

    def is_quiet(self) -> bool:
        """Whether it can tell, without waiting, that nothing has happened."""
        return False

    def hint(self, path: str) -> None:
        with self._lock:
            is_first = not self._paths
            self._paths.add(path)
        if is_first:
            self._on_event()

    def take(self) -> Hints:
        has_caught_up = self._catch_up()
        with self._lock:
            hints = Hints(self._paths, self._closed, has_caught_up and not self._lost, self._set_folders)
            self._clear()
        return hints

    def _catch_up(self) -> bool:
        """Collect the events of all that has happened so far. Returns whether that is certain."""
        return False

    def _lose_track(self) -> None:
        with self._lock:
            self._lost = True
        self._on_event()


def marker_name() -> str:
    return f"{OWN_PREFIX}marker-{secrets.token_hex(6)}"

"""The threads and asyncio tasks that the user's code has left running. They end with the kernel."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...checkpoint.pickling.paths import inside

_WHY = "it is still running"


class Background:
    """Tells them from those that libraries start for themselves, such as tqdm's monitor."""

    def __init__(self, namespace: dict[str, Any], folder: Path) -> None:
        self._namespace = namespace
        self._folder = folder
        self._started = weakref.WeakSet[threading.Thread]()
        self._remade = weakref.WeakSet[object]()
        self._before_setup: weakref.WeakSet[object] | None = None

    def install(self) -> None:
        """A thread may run only a library's code, as a server's `serve_forever`, so who starts it is noted."""
        original = threading.Thread.start

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            __tracebackhide__ = True
            original(thread)
            if self._is_the_users(sys._getframe().f_back):
                self._started.add(thread)

        threading.Thread.start = start  # type: ignore[method-assign, assignment]

    def begin_setup(self) -> None:
        self._before_setup = weakref.WeakSet(self._running())

    def end_setup(self) -> None:
        """What a set-up cell starts, it starts on the next box too."""
        if self._before_setup is not None:
            self._remade.update(one for one in self._running() if one not in self._before_setup)
        self._before_setup = None

    def to_be_lost(self, variables: Iterable[object]) -> dict[str, str]:
        """With a reason for each. One that is a variable is named as that."""
        held = set(map(id, variables))
        return {name: _WHY for one, name in self._running().items() if id(one) not in held and one not in self._remade}

    def _running(self) -> dict[object, str]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        found: dict[object, str] = {}
        for thread in threading.enumerate():
            top = frames.get(thread.ident or 0)
            if top and (thread in self._started or any(self._is_the_users(f) for f, _ in traceback.walk_stack(top))):
                found[thread] = f"the thread `{thread.name}`"
        with contextlib.suppress(RuntimeError):  # no event loop runs
            for task in asyncio.all_tasks():
                if (frame := getattr(task.get_coro(), "cr_frame", None)) and self._is_the_users(frame):
                    found[task] = f"the task `{frame.f_code.co_name}`"
        return found

    def _is_the_users(self, frame: types.FrameType | None) -> bool:
        if not frame:
            return False
        return frame.f_globals is self._namespace or bool(inside(frame.f_code.co_filename, self._folder))

"""What a loop needs from the process that it runs in, and what is known of the cell or script that is running."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal

from ..model.errors import GpuextError, UsageError
from ..model.units import parse_duration

if TYPE_CHECKING:
    from ..checkpoint.storage.manifest import Blob, Manifest
    from ..checkpoint.storage.store import Store

#: Where the agent takes a running cell's checkpoints.
LOOP_SOCKET_VARIABLE = "GPUEXT_LOOP_SOCKET"
#: Save at the next boundary. Then end the cell, wait there because the box is about to go, or just go on.
Order = Literal["halt", "hold", "save"]
SAVE: Final = "save"
HALT: Final = "halt"
HOLD: Final = "hold"
LOOK_S = 0.05

Every = str | int | float | timedelta


class Halted(BaseException):
    """Ends the cell past the user's own `except Exception`."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Host(abc.ABC):
    """The process that a loop runs in, which saves and loads for it."""

    def __init__(self, namespace: dict[str, Any], store: Store, scratch: Path) -> None:
        self.namespace = namespace
        self.store = store
        self.scratch = scratch

    @abc.abstractmethod
    def order(self) -> Order | None: ...

    @abc.abstractmethod
    def recall(self) -> Manifest | None:
        """The checkpoint that an earlier run of this very cell left."""

    @abc.abstractmethod
    def note_resumed(self) -> None:
        """From here on, an order to halt is worth waiting for."""

    @abc.abstractmethod
    def expect_save(self, is_coming: bool) -> None:
        """Tells whoever gave an order whether to wait."""

    @abc.abstractmethod
    def save(self, also: Mapping[str, Any], place: str, order: Order | None) -> Manifest:
        """Returns the manifest that lists the variables."""

    @abc.abstractmethod
    def save_files(self, files: dict[str, Blob], new_bytes: int, place: str, order: Order | None) -> None: ...

    @abc.abstractmethod
    def load(self, saved: Manifest) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns new objects, and why any could not be had. It binds no name."""

    @abc.abstractmethod
    def rebind(self, variables: Mapping[str, Any], saved: Manifest, keep: Collection[str]) -> None: ...


class Pace:
    """How often a loop saves: after so many seconds, or so many items."""

    def __init__(self, every: Every) -> None:
        self.items: int | None = None
        self.seconds: float | None = None
        if isinstance(every, str):
            self.seconds = parse_duration(every)
        elif isinstance(every, timedelta) and every >= timedelta(0):
            self.seconds = every.total_seconds()
        elif isinstance(every, float) and every >= 0:
            self.seconds = every
        elif isinstance(every, int) and not isinstance(every, bool) and every > 0:
            self.items = every
        else:
            raise UsageError(f'every={every!r:.40} is no pace. Give a time such as "2m", or a number of items.')

    def is_due(self, done: int, since_save_s: float) -> bool:
        return done % self.items == 0 if self.items else self.seconds is not None and since_save_s >= self.seconds


class Run:
    """One execution of a cell or a script."""

    def __init__(self, host: Host, source: str) -> None:
        self.host = host
        self.source = source
        self.owner = os.getpid(), threading.get_ident()
        self.saved_at = time.monotonic()
        self._looked_at = self.saved_at
        self.has_saved = False
        #: Set once a loop has found `saved`, and cleared when it has got back to where that was made.
        self.is_resuming = False
        self.trainings = 0
        #: It uses `resumable` or a callback, which then do all the saving.
        self.is_explicit = False
        #: Its plain loops or trainings have saved or gone on, and so keep that job.
        self.is_automatic = False
        #: What was raised to end it, once it has saved for that.
        self.halted: Halted | None = None
        self.loops: Any = None
        self._told: set[str] = set()

    @functools.cached_property
    def saved(self) -> Manifest | None:
        return self.host.recall()

    def order(self, now: float) -> Order | None:
        if now - self._looked_at < LOOK_S:
            return None
        self._looked_at = now
        return self.host.order()

    def after_save(self, order: Order | None, place: str) -> None:
        self.has_saved = True
        while order == HOLD:
            time.sleep(LOOK_S)
            order = self.host.order()
        self.saved_at = time.monotonic()
        if order == HALT:
            again = "Run this cell again, before any other, to go on from there."
            self.halted = Halted(f"Stopped at {place}, and saved. {again}")
            raise self.halted

    def goes_on_from(self, place: str) -> None:
        self.host.note_resumed()
        self.tell(f"Going on from {place}.")

    def tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            print(text, file=sys.stderr, flush=True)

    def could_not_save(self, error: GpuextError) -> None:
        """The loop goes on: it may well finish."""
        self.saved_at = time.monotonic()
        self.tell(f"The loop's progress is not being saved. {error}")
        with contextlib.suppress(GpuextError):
            self.host.expect_save(False)


_run: Run | None = None


def begin(host: Host | None, source: str) -> None:
    global _run
    _run = Run(host, source) if host else None


def end() -> None:
    global _run
    run = _run
    _run = None
    if run and run.is_resuming and run.saved:
        run.tell(f"This cell ended before it got back to its loop. `%gpu restore {run.saved.id}` has the loop's work.")


def current() -> Run | None:
    """None off a box, and in a thread or a worker process of the cell's."""
    return _run if _run and _run.owner == (os.getpid(), threading.get_ident()) else None


def explicit() -> Run | None:
    """The run, if it is for `resumable` and the callbacks to save."""
    run = current()
    if not run or run.is_automatic:
        return None
    run.is_explicit = True
    return run


def is_in_use() -> bool:
    return f"{__package__}.loop" in sys.modules or has_callbacks()


def has_callbacks() -> bool:
    return f"{__package__}.library" in sys.modules

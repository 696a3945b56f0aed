"""In the box's kernel: get a checkpoint out of an object whose pickling never returns."""

from __future__ import annotations

import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from ...checkpoint.storage.errors import Abandoned, NotSaved
from ..checkpoints import CHEAP_S

#: A variable that yields no bytes for this long is skipped.
STALL_S = 60.0
_CHECK_S = 1.0


def breaking_stalls(should_abandon: Callable[[], bool], *, interruptible: bool = False) -> _StallBreaker:
    """Gives `should_abandon` for `save`, whose calls of it are the sign of progress.

    A save in the middle of a cell is `interruptible`: the user's interrupt must still end the cell.
    """
    return _StallBreaker(should_abandon, interruptible)


class _StallBreaker:
    """Not a generator: a signal may be handled as `__exit__` begins, and an error there would leave the watcher on."""

    def __init__(self, should_abandon: Callable[[], bool], interruptible: bool) -> None:
        self._should_abandon = should_abandon
        self._interruptible = interruptible
        self._is_interrupted = False
        self._progress_at = time.monotonic()
        self._cheap_until = time.process_time() + CHEAP_S
        self._over = threading.Event()
        self._saver = threading.get_ident()
        self._watcher = threading.Thread(target=self._watch, name="gpuext-stall", daemon=True)

    def __enter__(self) -> Callable[[], bool]:
        self._previous = signal.signal(signal.SIGINT, self._on_signal)
        self._watcher.start()
        return self._check

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._watcher.join()
        signal.signal(signal.SIGINT, self._previous)
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _check(self) -> bool:
        self._progress_at = time.monotonic()
        # A cheap save is late only because the machine is busy, so it gets until the watcher's next look.
        return time.process_time() > self._cheap_until and self._should_abandon()

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._progress_at > STALL_S

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        stalled = self._is_stalled()
        self._progress_at = time.monotonic()
        own = (_StallBreaker.__enter__.__code__, _StallBreaker.__exit__.__code__)
        if any(one.f_code in own for one, _ in traceback.walk_stack(frame)):
            self._is_interrupted |= self._interruptible and not stalled
        elif self._should_abandon():
            raise Abandoned
        elif stalled:
            raise NotSaved(f"saving it made no progress for {STALL_S:.0f} s")
        elif self._interruptible:
            raise KeyboardInterrupt

    def _watch(self) -> None:
        while not self._over.wait(_CHECK_S):
            if self._should_abandon() or self._is_stalled():
                signal.pthread_kill(self._saver, signal.SIGINT)

"""In the box's kernel: get a checkpoint out of an object whose pickling never returns."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ..checkpoint.errors import Abandoned, NotSaved

#: A variable that yields no bytes for this long is skipped.
STALL_S = 60.0
#: The CPU time up to which a checkpoint counts as cheap.
CHEAP_S = 0.025
_CHECK_S = 1.0


@contextlib.contextmanager
def breaking_stalls(should_abandon: Callable[[], bool], *, interruptible: bool = False) -> Iterator[Callable[[], bool]]:
    """Yields `should_abandon` for `save`, whose calls of it are the sign of progress.

    A save in the middle of a cell is `interruptible`: the user's interrupt must still end the cell.
    """
    progress_at, over = time.monotonic(), threading.Event()
    saver, cheap_until = threading.get_ident(), time.process_time() + CHEAP_S

    def check() -> bool:
        nonlocal progress_at
        progress_at = time.monotonic()
        # A cheap save is late only because the machine is busy, so it gets until the watcher's next look.
        return time.process_time() > cheap_until and should_abandon()

    def is_stalled() -> bool:
        return time.monotonic() - progress_at > STALL_S

    def on_signal(*_: object) -> None:
        nonlocal progress_at
        stalled, progress_at = is_stalled(), time.monotonic()
        if not over.is_set() and should_abandon():
            raise Abandoned
        if not over.is_set() and stalled:
            raise NotSaved(f"saving it made no progress for {STALL_S:.0f} s")
        if interruptible:
            raise KeyboardInterrupt

    def watch() -> None:
        while not over.wait(_CHECK_S):
            if should_abandon() or is_stalled():
                signal.pthread_kill(saver, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, on_signal)
    watcher = threading.Thread(target=watch, name="gpuext-stall", daemon=True)
    watcher.start()
    try:
        yield check
    finally:
        over.set()
        watcher.join()
        signal.signal(signal.SIGINT, previous)

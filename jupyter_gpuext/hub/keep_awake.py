"""Keeps the laptop from dozing off while work comes home or a box is replaced. A closed lid still suspends it."""

from __future__ import annotations

import logging
import threading
import time

log = logging.getLogger(__name__)

#: Shorter work is not worth asking the system, and a shorter pause is not worth letting go.
LEAST_S = 5


class KeepAwake:
    """Holds wakepy's lock on a thread of its own, since taking it may block, and Windows ties it to the thread."""

    def __init__(self) -> None:
        self._release: threading.Event | None = None
        self._is_needed = False
        self._changed_at = 0.0

    def update(self, *, is_needed: bool) -> None:
        now = time.monotonic()
        if is_needed != self._is_needed:
            self._is_needed = is_needed
            self._changed_at = now
        if now - self._changed_at < LEAST_S:
            return
        if not is_needed:
            self.close()
        elif not self._release:
            self._release = threading.Event()
            threading.Thread(target=_hold, args=[self._release], name="gpuext-awake", daemon=True).start()

    def close(self) -> None:
        if self._release:
            self._release.set()
            self._release = None


def _hold(release: threading.Event) -> None:
    try:
        from wakepy import keep

        with keep.running(on_fail="pass"):  # a server has no desktop to ask, and does not doze
            release.wait()
    except Exception as error:
        log.warning("The laptop cannot be kept awake: %r", error)

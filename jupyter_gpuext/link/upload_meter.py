"""Measures how fast a link takes content from the laptop."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

#: A smaller piece says more of the round trip than of the speed.
SMALLEST_BYTES = 16 << 10
#: A measurement takes so many bytes, and either so long or so many more.
ENOUGH_BYTES = 1 << 20
ENOUGH_S = 5.0
PLENTY_BYTES = 32 << 20


class UploadMeter:
    """Divides the bytes that arrived by the time in which any were under way."""

    def __init__(self, on_speed: Callable[[float], None]) -> None:
        self._on_speed = on_speed
        self._under_way = 0
        self._counted_to = 0.0
        self._seconds = 0.0
        self._bytes = 0

    @contextlib.contextmanager
    def sending(self, size: int) -> Iterator[None]:
        if size < SMALLEST_BYTES:
            yield
            return
        self._count_time()
        self._under_way += 1
        try:
            yield
            self._count_time()
            self._bytes += size
        except BaseException:  # the time that a dead link took is not its speed
            self._begin()
            raise
        finally:
            self._under_way -= 1
        if self._bytes >= PLENTY_BYTES or (self._bytes >= ENOUGH_BYTES and self._seconds >= ENOUGH_S):
            self._on_speed(self._bytes / max(self._seconds, 1e-3))
            self._begin()

    def _count_time(self) -> None:
        now = time.monotonic()
        self._seconds += (now - self._counted_to) * bool(self._under_way)
        self._counted_to = now

    def _begin(self) -> None:
        self._counted_to = time.monotonic()
        self._seconds = 0
        self._bytes = 0

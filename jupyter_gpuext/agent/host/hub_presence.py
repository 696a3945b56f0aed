"""Whether the hub is there. A laptop whose lid has closed leaves its connection open."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

#: The hub says every two seconds that it is there.
SILENCE_S = 10
LOOK_S = 0.2


class HubPresence:
    """Remembers when the hub was last heard."""

    def __init__(self, is_connected: Callable[[], bool]) -> None:
        self._is_connected = is_connected
        self._heard_at = 0.0

    @property
    def is_here(self) -> bool:
        return self._is_connected() and time.monotonic() - self._heard_at < SILENCE_S

    def hear(self) -> None:
        self._heard_at = time.monotonic()

    async def is_heard_again(self) -> bool:
        """Waits until that is known."""
        asked_at = time.monotonic()
        while self._heard_at <= asked_at and self.is_here:
            await asyncio.sleep(LOOK_S)
        return self._heard_at > asked_at

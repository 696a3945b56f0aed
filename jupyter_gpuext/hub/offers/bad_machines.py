"""The marketplace machines that turned out useless, which all sessions then try last for some days."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import msgspec

from ...model.offers import Offer
from ...system import private_dir, write_atomically

LIFE_S = 3 * 86400


class BadMachines:
    """Keeps those machines in a file. One that cannot be read or written is as good as none."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, offer: Offer) -> None:
        if offer.machine:
            with contextlib.suppress(OSError):
                private_dir(self._path.parent)
                write_atomically(self._path, msgspec.json.encode(self.machines() | {offer.machine: time.time()}))

    def machines(self) -> dict[str, float]:
        """With when each failed."""
        with contextlib.suppress(OSError, ValueError):
            known = msgspec.json.decode(self._path.read_bytes(), type=dict[str, float])
            return {machine: when for machine, when in known.items() if abs(time.time() - when) < LIFE_S}
        return {}

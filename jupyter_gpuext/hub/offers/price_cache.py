"""The last answer of each provider that the catalog lacks, for when it cannot be reached."""

from __future__ import annotations

import contextlib
import hashlib
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from ...model.offers import Offer
from ...model.wishes import Wish
from ...providers.base import Access
from ...providers.endpoints import variable
from ...system import private_dir, write_atomically

FORMAT_VERSION = 1
LIFE_S = 7 * 86400


class PriceCache:
    """Keeps each answer in a file. One that cannot be read is as good as none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, provider: str, wish: Wish, access: Access, offers: list[Offer]) -> None:
        with contextlib.suppress(OSError):
            private_dir(self._folder)
            write_atomically(self._path(provider, wish, access), msgspec.json.encode([time.time(), offers]))

    def find(self, provider: str, wish: Wish, access: Access) -> list[Offer] | None:
        with contextlib.suppress(OSError, ValueError):
            data = self._path(provider, wish, access).read_bytes()
            when, offers = msgspec.json.decode(data, type=tuple[float, list[Offer]])
            return [replace(offer, as_of=when) for offer in offers]
        return None

    def remove_old(self) -> None:
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > LIFE_S:
                    path.unlink()

    def _path(self, provider: str, wish: Wish, access: Access) -> Path:
        question = (
            str(wish),
            wish.count,
            wish.offer,
            wish.vendor,
            access.settings.spot,
            access.environ.get(variable(provider, "URL")),
        )
        return self._folder / f"{provider}-v{FORMAT_VERSION}-{hashlib.sha256(repr(question).encode()).hexdigest()[:16]}"

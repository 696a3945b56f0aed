"""SkyPilot's price list for one cloud, kept on disk: starting SkyPilot takes longer than a search may."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import msgspec

from ....link.tasks import Tasks
from ....model.gpus import identify
from ....model.offers import Offer, storage_per_hour, with_disk
from ....system import write_atomically
from ...base import Access
from .engine import Engine

FORMAT_VERSION = 1
FRESH_S = 6 * 3600
RETRY_S = 60
#: SkyPilot's images take much of this.
MIN_DISK_GB = 100
#: An estimate, since the list has no prices for disks.
DISK_PER_GB_MONTH = Decimal("0.10")


@dataclass
class _Row:
    instance_type: str
    gpu: str
    count: int
    region: str
    gpu_memory_gb: float | None
    cpus: float | None
    ram_gb: float | None
    price: float | None
    spot_price: float | None


@dataclass
class _File:
    rows: list[_Row]
    as_of: float
    version: int = FORMAT_VERSION


def disk_gb(access: Access) -> int:
    return max(MIN_DISK_GB, round(access.settings.disk))


def with_our_disk(price: float, access: Access) -> Decimal:
    return with_disk(Decimal(str(price)), disk_gb(access), DISK_PER_GB_MONTH)


class Prices:
    """One cloud's cached price list."""

    def __init__(self, provider: str, engine: Engine, path: Path) -> None:
        self._provider = provider
        self._engine = engine
        self._path = path
        self._tasks = Tasks()
        self._refreshing: asyncio.Task[_File] | None = None
        self._tried_at = -float(RETRY_S)

    async def refresh(self, access: Access) -> _File:
        listed = _File(await self._engine.call("prices", access, list[_Row]), time.time())
        write_atomically(self._path, msgspec.json.encode(listed))
        return listed

    async def offers(self, access: Access, *, spot: bool) -> list[Offer]:
        """An old list serves while a new one is fetched."""
        listed = self._stored()
        is_due = not listed or (
            abs(time.time() - listed.as_of) > FRESH_S and time.monotonic() > self._tried_at + RETRY_S
        )
        if is_due and (not self._refreshing or self._refreshing.done()):
            self._refreshing = self._tasks.spawn(self.refresh(access))
            self._tried_at = time.monotonic()
        if not listed:
            assert self._refreshing
            listed = await asyncio.shield(self._refreshing)
        return [offer for row in listed.rows for offer in self._offers_of(row, listed.as_of, access, spot)]

    def _stored(self) -> _File | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            listed = msgspec.json.decode(self._path.read_bytes(), type=_File)
            return listed if listed.version == FORMAT_VERSION else None
        return None

    def _offers_of(self, row: _Row, as_of: float, access: Access, with_spot: bool) -> Iterator[Offer]:
        # At Google, one type of machine can be had with several kinds of GPU.
        is_named = row.gpu.lower() in row.instance_type.lower()
        name = row.instance_type if is_named else f"{row.instance_type} {row.count}x{row.gpu}"
        for spot, price in ((False, row.price), (True, row.spot_price if with_spot else None)):
            if price:
                yield Offer(
                    self._provider,
                    with_our_disk(price, access),
                    name,
                    identify(row.gpu, row.gpu_memory_gb),
                    row.count,
                    row.region,
                    spot=spot,
                    cpus=row.cpus,
                    ram_gb=row.ram_gb,
                    as_of=as_of,
                    terms={"instance_type": row.instance_type, "gpu": row.gpu},
                    stopped_per_hour=storage_per_hour(disk_gb(access), DISK_PER_GB_MONTH),
                )

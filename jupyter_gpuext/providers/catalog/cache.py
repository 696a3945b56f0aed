"""The on-disk cache of the price catalog: one archive for each cloud, read when it is first needed."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from ...model.errors import Damaged, GpuextError, Transient
from ...model.offers import PriceList
from ...model.wishes import Wish
from ...system import private_dir, write_atomically
from ..endpoints import endpoint
from ..http import send
from .parse import read_archive

URL = "https://dstack-gpu-pricing.s3.eu-west-1.amazonaws.com"
TITLE = "the price catalog"
FORMAT_VERSION = 1
#: Our name for each cloud that it covers, and its own.
CLOUDS = {name: name for name in ("aws", "azure", "cloudrift", "gcp", "nebius", "oci", "runpod", "verda")} | {
    "lambda": "lambdalabs"
}
#: It is rebuilt every hour. After a failure it is left alone for a while, so that no query waits twice.
FRESH_S = 3600
RETRY_S = 60


@dataclass
class _Stamp:
    url: str
    #: The catalog's own version, `YYYYMMDD-RUN`, and when we last saw that it was the newest.
    build: str
    checked: float
    version: int = FORMAT_VERSION

    @property
    def as_of(self) -> float:
        """When a cloud cannot be read, its old file stays, so the date in the version counts too."""
        day = datetime.strptime(self.build[:8], "%Y%m%d").replace(tzinfo=timezone.utc)
        return min(self.checked, day.timestamp() + 86400)


@dataclass
class _File:
    stamp: _Stamp | None = None
    price_lists: list[PriceList] = field(default_factory=list)
    loading: asyncio.Task[None] | None = None
    refreshing: asyncio.Task[None] | None = None
    tried_at: float = -RETRY_S
    trouble: GpuextError | None = None


class Catalog:
    """The cached price lists of the clouds that the catalog covers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[str, str], _File] = {}

    async def price_lists(
        self, cloud: str, wish: Wish, environ: Mapping[str, str], patience_s: float
    ) -> list[PriceList]:
        """Waits up to `patience_s` for newer prices, which go on downloading after that. Raises if there are none."""
        url = endpoint("catalog", URL, environ)
        file = self._files.setdefault((url, cloud), _File())
        file.loading = file.loading or asyncio.ensure_future(self._load(file, cloud, url))
        await asyncio.shield(file.loading)
        is_stale = not file.stamp or abs(time.time() - file.stamp.checked) > FRESH_S
        if is_stale and not file.refreshing and (not file.stamp or time.monotonic() - file.tried_at > RETRY_S):
            file.refreshing = asyncio.ensure_future(self._refresh(file, cloud, url, environ))
        elif file.stamp:
            patience_s = 0
        if file.refreshing and patience_s:
            await asyncio.wait([file.refreshing], timeout=patience_s)
        if not file.stamp:
            raise file.trouble or Transient("The price catalog has not arrived yet. Try again in a moment.")
        return [price_list for price_list in file.price_lists if wish.admits(price_list[0].gpu)]

    async def _load(self, file: _File, cloud: str, url: str) -> None:
        """A cache that cannot be read, or is of another release, is fetched again."""
        with contextlib.suppress(OSError, ValueError, Damaged):
            head, _, archive = (self._folder / cloud).read_bytes().partition(b"\n")
            stamp = msgspec.json.decode(head, type=_Stamp)
            if (stamp.version, stamp.url) == (FORMAT_VERSION, url):
                file.price_lists = await asyncio.to_thread(read_archive, archive, cloud, CLOUDS[cloud], stamp.as_of)
                file.stamp = stamp

    async def _refresh(self, file: _File, cloud: str, url: str, environ: Mapping[str, str]) -> None:
        async def fetch(path: str) -> bytes:
            reply = await send("GET", f"{url}/v3/{CLOUDS[cloud]}/{path}", environ, title=TITLE)
            if reply.status != 200:
                raise Transient(f"The price catalog answered HTTP {reply.status}. Try again later.")
            return reply.content

        file.trouble = None
        try:
            build = (await fetch("version")).decode(errors="replace").strip()
            if not re.fullmatch(r"[0-9]{8}[\w.-]{0,40}", build):
                raise ValueError(build)
            stamp = _Stamp(url, build, time.time())
            archive = b""
            if file.stamp and file.stamp.build == build:
                with contextlib.suppress(OSError):
                    archive = (self._folder / cloud).read_bytes().partition(b"\n")[2]
            archive = archive or await fetch(f"{build}/catalog.zip")
            file.price_lists = await asyncio.to_thread(read_archive, archive, cloud, CLOUDS[cloud], stamp.as_of)
            file.stamp = stamp
            with contextlib.suppress(OSError):
                write_atomically(private_dir(self._folder) / cloud, msgspec.json.encode(stamp) + b"\n" + archive)
        except ValueError:
            file.trouble = Damaged("The price catalog is not in a form that we can read. Try again later.")
        except GpuextError as error:
            file.trouble = error
        finally:
            file.refreshing = None
            file.tried_at = time.monotonic()

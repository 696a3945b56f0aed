"""Copies what `--include` names to one box, and nothing back."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator, Sequence

from ...link.agent_link import AgentLink
from ...model.text import some, with_reasons
from ...model.units import format_bytes
from ...protocol.packing import pack
from ...protocol.paths import CheckIncluded, Item, PutIncluded, StageIncluded
from ...system import SAFE_READ
from ..state.events import Reporter
from .includes import Found, Include

#: So many files, or about so many bytes, are put in place at once.
GROUP_FILES = 5000
GROUP_BYTES = 256 << 20
PIECE_BYTES = 1 << 20
#: How often a file that changes while it is read is tried, for one cell.
TRIES = 3
_CHANGING = "it is being written"
_Piece = tuple[str, int, int]


class IncludedSync:
    """Knows what the box has, and sends the files that differ from that, whole."""

    def __init__(self, link: AgentLink, report: Reporter) -> None:
        self._link = link
        self._report = report
        self._there: dict[str, Item] | None = None
        #: The stamp that each file had when it was last seen to be on the box.
        self._stamps: dict[str, int | None] = {}
        self._delivered: list[Found] | None = None
        self._sources: dict[str, str] = {}
        self._failed: dict[str, str] = {}
        self._bytes_left = 0

    @property
    def size(self) -> int:
        return sum(max(item.size, 0) for item in (self._there or {}).values())

    async def check(self) -> dict[str, Item]:
        reply = await self._link.call(CheckIncluded())
        if reply.moved:
            self._report.warn(f"Included paths are read-only, so what was written there is now {some(reply.moved)}.")
        self._there = reply.items
        self._delivered = None
        return reply.items

    async def deliver(self, includes: Sequence[Include]) -> None:
        there = await self.check() if self._there is None else self._there
        for _ in range(TRIES):
            self._failed = {}
            scans = await asyncio.to_thread(list, (self._scan(one, there) for one in includes))
            if scans == self._delivered:
                break
            self._delivered = None
            await self._send_changes(includes, scans, there)
            if not self._failed:
                self._delivered = scans
            if _CHANGING not in self._failed.values():
                break
        if self._failed:
            self._report.warn(f"Not sent to the box: {with_reasons(self._failed)}.")

    def _scan(self, include: Include, there: dict[str, Item]) -> Found:
        """The box keeps its copy of one that has gone, as on a disk that was unplugged."""
        try:
            return include.scan()
        except OSError as error:
            self._failed[include.text] = str(error.strerror).lower()
        own = (path for path in there if f"{path}/".startswith(f"{include.copy}/"))
        return {path: (there[path], self._stamps.get(path, 0)) for path in own}

    async def _send_changes(self, includes: Sequence[Include], scans: list[Found], there: dict[str, Item]) -> None:
        here = {path: found for scan in scans for path, found in scan.items()}
        changed = {
            path: item
            for path, (item, stamp) in here.items()
            if there.get(path) != item or stamp is None or self._stamps.get(path, stamp) != stamp
        }
        self._sources = {
            path: one.source_of(path)
            for one, scan in zip(includes, scans, strict=True)
            for path in scan.keys() & changed.keys()
        }
        self._bytes_left = sum(max(item.size, 0) for item in changed.values())
        # Only a file takes another's place in one step.
        replaced = (path for path, item in changed.items() if path in there and min(item.size, there[path].size) < 0)
        if removed := [*(there.keys() - here.keys()), *replaced]:
            await self._link.call(PutIncluded(removed, {}))
            for path in removed:
                del there[path]
        for group in _groups(changed):
            await self._send(group)
            whole = {path: item for path, item in group.items() if self._sources[path] not in self._failed}
            await self._link.call(PutIncluded([], whole))
            there.update(whole)
        unsent = {path for path, source in self._sources.items() if source in self._failed}
        self._stamps = {path: None if path in unsent else stamp for path, (_, stamp) in here.items()}

    async def _send(self, group: dict[str, Item]) -> None:
        window = self._link.window

        def pieces() -> Iterator[_Piece]:
            for path, item in group.items():
                offset = 0
                while offset < item.size or offset == item.size == 0:
                    size = min(window.piece_bytes, PIECE_BYTES, item.size - offset)
                    yield path, offset, size
                    offset += size or 1

        def read(batch: list[_Piece]) -> StageIncluded:
            parts = [self._read(self._sources[path], offset, size, group[path]) for path, offset, size in batch]
            return StageIncluded([(path, offset) for path, offset, _ in batch], pack(parts))

        async def send(batch: list[_Piece]) -> None:
            self._report.progress(f"Sending the included files: {format_bytes(self._bytes_left)} to go")
            await self._link.bulk_call(await asyncio.to_thread(read, batch))
            self._bytes_left -= sum(size for _, _, size in batch)

        await window.spread(window.batches(pieces(), lambda piece: piece[2] + len(piece[0]), PIECE_BYTES), send)

    def _read(self, source: str, offset: int, size: int, item: Item) -> bytes:
        try:
            with open(os.open(source, SAFE_READ), "rb") as file:
                file.seek(offset)
                data = file.read(size)
                info = os.fstat(file.fileno())
        except OSError as error:
            self._failed[source] = str(error.strerror).lower()
            return b""
        if (info.st_size, info.st_mtime_ns) != (item.size, item.mtime_ns):
            self._failed[source] = _CHANGING
        return data


def _groups(items: dict[str, Item]) -> Iterator[dict[str, Item]]:
    group: dict[str, Item] = {}
    size = 0
    for path in sorted(items):
        group[path] = items[path]
        size += items[path].size
        if len(group) == GROUP_FILES or size >= GROUP_BYTES:
            yield group
            group = {}
            size = 0
    if group:
        yield group

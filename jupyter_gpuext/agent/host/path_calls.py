"""Answers the hub's calls about the laptop's paths, and about the spare copy of the project."""

from __future__ import annotations

import asyncio
from typing import Any

from ...link.tasks import Tasks
from ...protocol import paths, spare_copy
from ...protocol.messages import HubCall, Route
from ..layout import Layout
from .included import IncludedFiles
from .links import Links
from .spare_copy import SpareCopy

#: How often a path that was taken is looked at. Another session on the host may have had it.
RETRY_S = 5


class PathCalls:
    """Runs the work on links, included files and packs on threads."""

    def __init__(self, layout: Layout) -> None:
        self._links = Links(layout)
        self._tasks = Tasks()
        included = IncludedFiles(layout)
        spare = SpareCopy(layout)
        self.routes: list[Route[HubCall[Any]]] = [
            paths.SetPlaces.route(self._set),
            paths.CheckIncluded.route(lambda call: asyncio.to_thread(included.check, call)),
            paths.StageIncluded.route(lambda call: asyncio.to_thread(included.stage, call)),
            paths.PutIncluded.route(lambda call: asyncio.to_thread(included.put, call)),
            spare_copy.PutPacks.route(lambda call: asyncio.to_thread(spare.put, call)),
            spare_copy.GetPacks.route(lambda call: asyncio.to_thread(spare.get, call)),
            spare_copy.CopyFiles.route(lambda call: asyncio.to_thread(spare.copy, call)),
            spare_copy.PlaceFetched.route(lambda call: asyncio.to_thread(spare.place, call)),
            spare_copy.PrunePacks.route(lambda call: asyncio.to_thread(spare.prune, call)),
        ]

    def start(self) -> None:
        """Before the kernel loads its variables, since a stop may have kept only our own folder."""
        self._links.repair()

    async def _set(self, call: paths.SetPlaces) -> paths.Placed:
        self._tasks.cancel()
        placed = await asyncio.to_thread(self._links.set, call)
        if placed.taken:
            self._tasks.spawn(self._take_when_free())
        return placed

    async def _take_when_free(self) -> None:
        while True:
            await asyncio.sleep(RETRY_S)
            if self._links.has_free_path():
                await asyncio.to_thread(self._links.repair)

"""A byte stream to a port or a command on the box. It goes on where it was after a dropped link."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

from ..model.errors import GpuextError
from ..protocol import streams
from ..protocol.frames import split_body
from .agent_link import AgentLink


class BoxStream:
    """The hub's end of one stream."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._id = secrets.token_hex(8)
        self._writes = 0
        #: The command's exit status, once its output has been read to the end.
        self.status: int | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, link: AgentLink, **what: Any) -> AsyncIterator[BoxStream]:
        """`what` has the fields of `streams.Open`."""
        stream = cls(link)
        try:
            await link.call(streams.Open(stream._id, **what))
            yield stream
        finally:
            if link.is_up:
                with contextlib.suppress(GpuextError):
                    await link.call(streams.Close(stream._id))

    async def output(self) -> AsyncIterator[tuple[int, bytes]]:
        count = 0
        while self.status is None:
            reply = await self._link.call(streams.Read(self._id, count))
            for stream, data in zip(reply.streams, split_body(reply.body, reply.sizes), strict=False):
                yield stream, bytes(data)
            count += len(reply.streams)
            self.status = reply.status

    async def write(self, data: bytes) -> None:
        """One at a time. No bytes end the input."""
        self._writes += 1
        await self._link.call(streams.Write(self._id, self._writes, data))

    async def resize(self, columns: int, rows: int) -> None:
        await self._link.call(streams.Resize(self._id, (columns, rows)))

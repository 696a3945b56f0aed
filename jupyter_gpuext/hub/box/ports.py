"""A session's forwarded ports. They listen on the laptop's loopback, and reach whichever box the session has."""

from __future__ import annotations

import asyncio
import contextlib
import functools

from ...link.agent_link import AgentLink
from ...link.box_stream import BoxStream
from ...link.tasks import Tasks, within
from ...model.errors import GpuextError, Refused
from ..state.context import SessionContext

MAX_AUTOMATIC = 20
TRIES = 100
READ_BYTES = 256 << 10


class Ports:
    """The servers on the laptop that pass connections on to ports of the box."""

    def __init__(self, session: SessionContext) -> None:
        self._session = session
        self._link: AgentLink | None = None
        self._servers: dict[int, list[asyncio.Server]] = {}
        self._tasks = Tasks()
        self._lock = asyncio.Lock()
        #: The laptop's port, by the box's.
        self.open: dict[int, int] = {}
        #: So that a server that starts again is where it was.
        self._earlier: dict[int, int] = {}
        #: Those that the user has removed, which the box may still listen on.
        self._removed: set[int] = set()

    def use(self, link: AgentLink | None) -> None:
        """Without a box, only the ports that `forward` was asked for stay open."""
        self._link = link
        if not link:
            self.box_listens_on([])

    async def forward(self, port: int, wanted: int | None) -> int:
        """Until the session ends. A port that is in use gives way to the next free one."""
        async with self._lock:
            if wanted and self.open.get(port) != wanted:
                self._close(port)
            local = await self._listen(port, wanted or port)
            self._session.record.forwards[port] = local
            self._session.save()
            return local

    async def remove(self, port: int) -> None:
        async with self._lock:
            self._removed.add(port)
            self._close(port)
            self._session.record.forwards.pop(port, None)
            self._session.save()

    def box_listens_on(self, ports: list[int]) -> None:
        self._tasks.spawn(self._follow(ports))

    def forget(self) -> None:
        self._session.record.forwards = {}
        self.close()

    def close(self) -> None:
        self._tasks.cancel()
        for port in list(self.open):
            self._close(port)

    async def _follow(self, ports: list[int]) -> None:
        asked = self._session.record.forwards
        report = self._session.report
        is_strangers = self._session.record.met_stranger  # its server may pose as one of the laptop's
        ports = [port for port in ports if port not in self._removed]
        wanted = {port: self._earlier.get(port, port) for port in ports[:MAX_AUTOMATIC] if 1024 <= port < 65536} | asked
        async with self._lock:
            for port in self.open.keys() - wanted.keys():
                self._close(port)
            for port in wanted.keys() - self.open.keys():
                try:
                    local = await self._listen(port, wanted[port])
                except GpuextError as error:
                    report.warn(str(error))
                    continue
                text = f"Port {port} of the box is at http://localhost:{local}"
                (report.log if local == wanted[port] and not is_strangers else report.warn)(
                    text + f", as {wanted[port]} is in use here." * (local != wanted[port])
                )

    async def _listen(self, port: int, wanted: int) -> int:
        if port in self.open:
            return self.open[port]
        serve = functools.partial(self._serve, port)
        for local in range(wanted, min(wanted + TRIES, 65536)):
            # On macOS a server on every address does not stop us from binding loopback and taking its visitors.
            if await _answers(local):
                continue
            with contextlib.suppress(OSError):
                servers = [await asyncio.start_server(serve, "127.0.0.1", local)]
                with contextlib.suppress(OSError):
                    servers.append(await asyncio.start_server(serve, "::1", local))
                self._servers[port] = servers
                self.open[port] = local
                self._earlier[port] = local
                return local
        raise Refused(f"No port from {wanted} on is free here. Name one, as in `forward {port}:20000`.")

    def _close(self, port: int) -> None:
        self.open.pop(port, None)
        for server in self._servers.pop(port, []):
            server.close()

    async def _serve(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A visit never wakes the session, nor keeps it awake: a dashboard polls for as long as its tab is open."""
        with contextlib.closing(writer), contextlib.suppress(GpuextError, OSError):
            if not self._link:
                return
            async with BoxStream.open(self._link, port=port) as stream:
                sending = asyncio.ensure_future(_send(reader, stream))
                try:
                    async for _, data in stream.output():
                        writer.write(data)
                        await writer.drain()
                finally:
                    sending.cancel()


async def _send(reader: asyncio.StreamReader, stream: BoxStream) -> None:
    with contextlib.suppress(GpuextError):
        with contextlib.suppress(OSError):
            while data := await reader.read(READ_BYTES):
                await stream.write(data)
        await stream.write(b"")


async def _answers(port: int) -> bool:
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        (await within(asyncio.open_connection("localhost", port), 0.1))[1].close()
        return True
    return False

"""The agent's part in a group: it answers the other nodes on the private network, and hears of their work."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from typing import Any

from ...link.tasks import Tasks, within
from ...model.errors import GpuextError
from ...model.roster import ROSTER_FILE, Member, Roster
from ...protocol.calls import JoinGroup, StartRay
from ...protocol.messages import HubCall, Route
from ...system import private_opener
from ..layout import Layout
from ..shutdown.activity import Activity
from . import calls
from .ray_node import RayNode

GREETING_BYTES = 256
GREETING_S = 30
ASK_EVERY_S = 1


class NodeServer:
    """Listens for the other nodes of the group, and follows their activity."""

    def __init__(
        self,
        layout: Layout,
        activity: Activity,
        set_environ: Callable[[Mapping[str, str]], Awaitable[None]],
        own_run_is_over: Callable[[], bool],
    ) -> None:
        self._layout = layout
        self._activity = activity
        self._set_environ = set_environ
        #: Of the head's detached run. A worker keeps the last word of it, as the head is the first to go.
        self._own_run_is_over = own_run_is_over
        self._heads_run_is_over = False
        self._roster: Roster | None = None
        self._ray: RayNode | None = None
        self._tasks = Tasks()
        self.routes: list[Route[HubCall[Any]]] = [JoinGroup.route(self._join), StartRay.route(self._start_ray)]

    def run_is_over(self) -> bool:
        return self._own_run_is_over() or self._heads_run_is_over

    async def start(self) -> None:
        """An agent that starts again is still of its group, unless its address has gone with a stop."""
        roster = calls.stored_roster(self._layout.state)
        if roster:
            with contextlib.suppress(GpuextError):
                await self._take(roster)

    async def _join(self, call: JoinGroup) -> None:
        roster = call.roster
        if roster != self._roster:
            with open(self._layout.state / ROSTER_FILE, "w", opener=private_opener) as file:
                json.dump(asdict(roster), file)
            await self._take(roster)

    async def _start_ray(self, call: StartRay) -> None:
        """In the background. `import ray` waits for it, and tells of a failure."""
        if self._ray and self._ray.is_wanted:
            self._tasks.spawn(self._ray.start())

    async def _take(self, roster: Roster) -> None:
        own = roster.members[roster.rank_of(self._layout.box_id)]
        self._tasks.cancel()
        await asyncio.sleep(0)
        if self._ray:
            self._ray.close()
        try:
            listener = socket.create_server((own.address, own.port))
        except OSError as error:
            raise GpuextError(f"{own.box} cannot listen for the other nodes: {error.strerror}. Try again.") from None
        self._roster = roster
        self._ray = RayNode(self._layout, roster)
        self._tasks.spawn(self._accept(listener))
        for other in set(roster.members) - {own}:
            self._tasks.spawn(self._follow(roster, other))
        await self._set_environ(self._ray.environ())

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                with contextlib.suppress(ConnectionError):
                    self._tasks.spawn(self._serve((await asyncio.get_running_loop().sock_accept(listener))[0]))

    async def _serve(self, connection: socket.socket) -> None:
        assert self._roster and self._ray
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(OSError, ValueError, LookupError, TypeError, asyncio.TimeoutError):
            request = json.loads(await within(_first_line(connection), GREETING_S))
            if not hmac.compare_digest(request["token"], self._roster.token):
                return
            calls.keep_alive(connection)
            if request["do"] == "ray":
                await loop.sock_sendall(connection, calls.line({"problem": await self._ray.start()}))
            elif request["do"] == "torchrun":
                connection.setblocking(True)
                argv = [sys.executable, "-m", "jupyter_gpuext.agent.nodes.ranks"]
                end = connection.fileno()
                ranks = await asyncio.create_subprocess_exec(*argv, stdin=end, stdout=end, start_new_session=True)
                await ranks.wait()
            else:
                while True:
                    at = self._activity.active_here_at
                    news = {"active_s_ago": at and time.monotonic() - at, "run_is_over": self._own_run_is_over()}
                    await loop.sock_sendall(connection, calls.line(news))
                    await asyncio.sleep(ASK_EVERY_S)

    async def _follow(self, roster: Roster, other: Member) -> None:
        """So that with the laptop away, no guard ends its node while another works."""
        while True:
            with contextlib.suppress(OSError, ValueError):
                reader, writer = await asyncio.open_connection(other.address, other.port)
                with contextlib.closing(writer):
                    calls.keep_alive(writer.get_extra_info("socket"))
                    writer.write(calls.greeting(roster, "activity"))
                    async for line in reader:
                        news = json.loads(line)
                        seconds = news["active_s_ago"]
                        if seconds is not None:
                            self._activity.saw_work_elsewhere(seconds)
                        if other == roster.members[0]:
                            self._heads_run_is_over = news["run_is_over"]
            await asyncio.sleep(ASK_EVERY_S)


async def _first_line(connection: socket.socket) -> bytes:
    """A byte at a time, since what follows is for another process to read."""
    text = b""
    loop = asyncio.get_running_loop()
    while len(text) < GREETING_BYTES and (byte := await loop.sock_recv(connection, 1)) not in (b"", b"\n"):
        text += byte
    return text

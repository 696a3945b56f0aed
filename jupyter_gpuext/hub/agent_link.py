"""The link to one box's agent. It notices when it is dead, and comes back by itself."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import msgspec

from ..link import messages
from ..link.agent_commands import connect_command
from ..link.frames import Buffer, Frame, Head
from ..link.peer import LinkLost, Listener, Peer
from ..link.tasks import Changes, Tasks
from ..link.transport import Transport
from ..link.window import Window
from ..model.errors import BoxGone, GpuextError, ProtocolError, Unreachable
from .lanes import Lanes, skip_to_greeting

log = logging.getLogger(__name__)

#: Seconds without a byte, not even a heartbeat, after which the link counts as dead.
SILENCE_S = 6
GREETING_TIMEOUT_S = 90
#: How long a call waits for a dropped link to come back.
PATIENCE_S = 20
MAX_BACKOFF_S = 15


@dataclass
class About:
    journal: str
    folder: str
    #: Changes when the box's folder is made anew.
    folder_id: str
    gpu: str | None
    summary: str


class Owner(Protocol):
    def link_up(self, about: About) -> None: ...

    def link_down(self) -> None: ...

    def box_gone(self, error: BoxGone) -> None: ...


class AgentLink:
    def __init__(
        self,
        connect: Callable[[], Awaitable[Transport]],
        root: str,
        listeners: Mapping[str, Listener],
        owner: Owner,
    ) -> None:
        self._connect, self._root, self._listeners, self._owner = connect, root, listeners, owner
        self._tasks, self._changes = Tasks(), Changes()
        self._peer: Peer | None = None
        self._serving: asyncio.Task[None] | None = None
        self._transport: Transport | None = None
        self._lanes: Lanes | None = None
        self._nudged = self._closed = self.is_up = False
        self._heard_at: deque[float] = deque([0], maxlen=3)
        #: Shared by all the bulk data on this link.
        self.window = Window()
        #: Why the last attempt to reconnect failed.
        self.error: GpuextError | None = None

    @property
    def heard_at(self) -> float:
        """A little early, since a laptop that wakes up first reads what had arrived before it slept."""
        return self._heard_at[0]

    async def open(self, transport: Transport | None) -> None:
        """With a transport, the first attempt is made now and may raise. Without, it is made in the background."""
        if transport:
            await self._attach(transport)
        self._tasks.spawn(self._stay_connected())

    def adopt(self, transport: Transport) -> None:
        self._transport = transport

    def close(self) -> Transport | None:
        """Hands over the connection, if there is one, for the caller to use and close."""
        transport, self._transport = self._transport, None
        self._closed = True
        self._tasks.cancel()
        self._drop()
        return transport

    def note(self, name: str, head: Head | None = None, body: Buffer = b"") -> None:
        """Lost if the link is down."""
        if self._peer:
            self._peer.note(name, head, body)

    def note_soon(self, name: str, head: Head) -> None:
        if self._peer:
            self._peer.note_soon(name, head)

    async def call(self, method: str, frame: Frame | None = None) -> Frame:
        """Made again after a dropped link, so every method of the agent must bear being repeated."""
        while True:
            peer = await self.ready()
            with contextlib.suppress(LinkLost):
                return await peer.call(method, frame or Frame({}))

    async def bulk_call(self, method: str, frame: Frame) -> Frame:
        """As `call`, for one that carries or fetches content. It may overtake others."""
        while True:
            peer = await self.ready()
            with contextlib.suppress(LinkLost):
                return await ((self._lanes and self._lanes.pick(self.window)) or peer).call(method, frame)

    async def until_up(self) -> None:
        """Unlike `ready`, this does not hurry the next attempt, and never gives up."""
        await self._changes.until(lambda: self.is_up)

    async def ready(self) -> Peer:
        def usable() -> bool:
            return self.is_up and self._peer is not None and not self._peer.closed

        if not usable() and not isinstance(self.error, BoxGone):
            self.error, self._nudged = None, True
            self._changes.notify()
            await self._changes.until(lambda: usable() or self._closed or self._is_hopeless(), PATIENCE_S)
        if self._peer and usable():
            return self._peer
        if self._closed:
            raise self.error or BoxGone("The box was released meanwhile. Try again.")
        raise self.error or Unreachable("The box does not answer. Check your network, then try again.")

    def _is_hopeless(self) -> bool:
        return self.error is not None and not isinstance(self.error, Unreachable)

    async def _stay_connected(self) -> None:
        delay = 0.0
        while True:
            if self.is_up:
                await self._watch()
                self._drop()
                self._owner.link_down()
                delay = 0.1
            # A refused login is not tried again unasked: that could lock the account.
            await self._changes.until(lambda: self._nudged, None if self._is_hopeless() else delay)
            self._nudged, delay = False, min(max(2 * delay, 0.2), MAX_BACKOFF_S)
            try:
                await self._attach(await self._connect())
            except Exception as error:
                if not isinstance(error, GpuextError):
                    log.exception("Reconnecting failed")
                self.error = error if isinstance(error, GpuextError) else LinkLost()
                self._drop()
                if isinstance(error, BoxGone):
                    self._owner.box_gone(error)
                    return

    async def _watch(self) -> None:
        """Counts its own ticks and not the clock, so that a suspended or stalled hub does not blame the link."""
        peer, lanes, serving, silent = self._peer, self._lanes, self._serving, 0
        assert peer and lanes and serving
        while silent < SILENCE_S and not serving.done():
            before = peer.bytes_received + lanes.bytes_received
            await asyncio.wait([serving], timeout=1)
            silent = silent + 1 if peer.bytes_received + lanes.bytes_received == before else 0
            if not silent:
                self._heard_at.append(time.time())

    async def _attach(self, transport: Transport) -> None:
        self.adopt(transport)
        try:
            head = await asyncio.wait_for(self._greet(transport), GREETING_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise Unreachable("The agent on the box does not answer. Try again.") from None
        if head.get("protocol") != messages.PROTOCOL_VERSION:
            raise ProtocolError("This box was started by another release. Run `down` with that release.")
        about = msgspec.convert(head, About)
        if not re.fullmatch("[0-9a-f]{8}", about.journal):
            raise ProtocolError("The box's agent is not ours. Release it with `down --yes`.")
        self.is_up, self.error, self._nudged = True, None, False
        self._heard_at.extend([time.time()] * 3)
        self._owner.link_up(about)
        self._changes.notify()

    async def _greet(self, transport: Transport) -> Head:
        command = await transport.start(connect_command(self._root))
        after_greeting = await skip_to_greeting(command)
        self._peer, self._lanes = Peer(command, self._listeners), Lanes(transport, self._root)
        self._serving = self._tasks.spawn(self._peer.serve(after_greeting))
        return (await self._peer.call("hello", Frame({}))).head

    def _drop(self) -> None:
        self.is_up = False
        for part in (self._peer, self._lanes, self._transport):
            if part:
                part.close()
        self._peer = self._lanes = self._transport = None
        self._changes.notify()

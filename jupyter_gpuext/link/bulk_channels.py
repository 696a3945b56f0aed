"""More channels to the agent, on the same login, so that bulk data does not queue in the cells' channel."""

from __future__ import annotations

import logging
import re

from ..model.errors import BoxGone, GpuextError, Unreachable
from ..model.text import last_lines
from ..protocol import EXIT_GONE, GREETING_START
from .agent_commands import bulk_command
from .peer import Peer
from .tasks import Tasks
from .transport import Command, Transport
from .window import SMALLEST_BYTES, Window

log = logging.getLogger(__name__)

#: sshd lets each channel have only 2 MiB under way, which is 40 MiB/s over a round trip of 50 ms.
CHANNELS = 3
_GREETING = re.compile(re.escape(GREETING_START) + rb"(\d{0,9})\n")


class BulkChannels:
    """The further channels of one link. They open when first needed, if the host allows that."""

    def __init__(self, transport: Transport, root: str) -> None:
        self._transport = transport
        self._root = root
        self._tasks = Tasks()
        self._peers: list[Peer] = []
        self._may_open: bool = getattr(transport, "shares_login", True)

    @property
    def bytes_received(self) -> int:
        return sum(peer.bytes_received for peer in self._peers)

    def pick(self, window: Window) -> Peer | None:
        if self._may_open and window.limit > SMALLEST_BYTES:
            self._may_open = False
            for _ in range(CHANNELS):
                self._tasks.spawn(self._serve())
        return min((peer for peer in self._peers if not peer.closed), key=lambda peer: peer.calls_open, default=None)

    def close(self) -> None:
        self._tasks.cancel()
        for peer in self._peers:
            peer.close()

    async def _serve(self) -> None:
        command = None
        try:
            command = await self._transport.start(bulk_command(self._root))
            _, after_greeting = await read_greeting(command)
            peer = Peer(command)
            self._peers.append(peer)
            await peer.serve(after_greeting)
        except GpuextError as error:
            log.info("No further channel for bulk data: %s", error)
        finally:
            if command:
                command.close()


async def read_greeting(command: Command) -> tuple[int, bytes]:
    """Returns the agent's version, and what has been read beyond its greeting."""
    seen = b""
    while not (greeting := _GREETING.search(seen)):
        data = await command.read()
        if not data:
            status, errors = await command.wait()
            if status == EXIT_GONE:
                raise BoxGone("Our folder on the box no longer exists.")
            reason = last_lines(errors) or f"exit status {status}"
            raise Unreachable(f"Could not start the agent on the box: {reason}. Try again.")
        seen = seen[-2 * len(GREETING_START) :] + data
    return int(greeting[1] or 1), seen[greeting.end() :]

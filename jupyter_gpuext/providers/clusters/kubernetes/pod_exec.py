"""Pod exec as a `Transport`. Each message starts with the number of its stream."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections import deque
from typing import Any

from ....link.peer import LinkLost
from ....link.tasks import Changes, Tasks
from ....link.transport import MAX_CAPTURE_BYTES
from ....model.errors import Refused, Transient, Unreachable
from ....protocol.frames import Buffer
from .api import EXEC_PROTOCOL, Cluster
from .pod import CONTAINER

STDIN = 0
STDOUT = 1
STDERR = 2
STATUS = 3
CLOSE = 255
MESSAGE_BYTES = 256 << 10
#: They outlive what they close.
_CLOSING = Tasks()


class _Command:
    def __init__(self, socket: Any) -> None:
        self._socket = socket
        self._changes = Changes()
        self._outgoing: deque[bytes] = deque()
        self._errors = self._status = b""
        self._sending = asyncio.ensure_future(self._send())

    async def read(self) -> bytes:
        while isinstance(data := (await self._socket.receive()).data, bytes):
            if data[1:2] and data[0] == STDOUT:
                return data[1:]
            if data[1:2] and data[0] == STDERR:
                self._errors = (self._errors + data[1:])[-MAX_CAPTURE_BYTES:]
            elif data[1:2] and data[0] == STATUS:
                self._status = (self._status + data[1:])[:MAX_CAPTURE_BYTES]
        return b""

    def write(self, data: Buffer) -> None:
        view = memoryview(data)
        self._queue([bytes([STDIN]) + view[at : at + MESSAGE_BYTES] for at in range(0, len(view), MESSAGE_BYTES)])

    def end_input(self) -> None:
        self._queue([bytes([CLOSE, STDIN])])

    async def drain(self) -> None:
        await self._changes.until(lambda: not self._outgoing)

    async def wait(self) -> tuple[int, str]:
        while await self.read():
            pass
        try:
            status = json.loads(self._status)
            errors = self._errors.decode(errors="replace")
            if status["status"] == "Success":
                return 0, errors
            return next(int(c["message"]) for c in status["details"]["causes"] if c["reason"] == "ExitCode"), errors
        except (ValueError, LookupError, TypeError, StopIteration):
            raise LinkLost from None

    def close(self) -> None:
        self._sending.cancel()
        if not self._socket.closed:
            _CLOSING.spawn(self._socket.close())

    def _queue(self, messages: list[bytes]) -> None:
        if not self._sending.done():
            self._outgoing.extend(messages)
            self._changes.notify()

    async def _send(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    await self._changes.until(lambda: self._outgoing)
                    while self._outgoing:
                        await self._socket.send_bytes(self._outgoing.popleft())
                    self._changes.notify()
        finally:
            self._outgoing.clear()
            self._changes.notify()


class PodExec:
    """A `Transport` that runs commands in a pod."""

    def __init__(self, cluster: Cluster, pod: str) -> None:
        """It takes over `cluster`."""
        self._cluster = cluster
        self._pod = pod
        self._commands: list[_Command] = []

    async def start(self, command: str) -> _Command:
        try:
            socket = await self._cluster.open_exec(self._pod, CONTAINER, ["sh", "-c", command])
        except Transient as error:
            raise Unreachable(f"Could not run a command in the pod. {error}") from None
        self._commands.append(_Command(socket))
        if socket.protocol != EXEC_PROTOCOL:
            raise Refused("The cluster's exec is too old. It needs Kubernetes 1.30 or later.")
        return self._commands[-1]

    def close(self) -> None:
        for command in self._commands:
            command.close()
        _CLOSING.spawn(self._cluster.close())

"""Byte streams from the hub to a port or a command on the box. Each call bears repeating, so they outlive a link."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import shutil
import signal
import struct
import termios
import time
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

from ..link.frames import Frame, Head, join_parts
from ..link.peer import Method
from ..link.tasks import Changes, Tasks
from ..model.errors import GpuextError, NotFound

READ_BYTES, HELD_BYTES = 128 << 10, 1 << 20
#: A read answers within this, with or without data. One that no hub has asked about for long is closed.
POLL_S, ABANDONED_S = 20, 600
_SFTP_FOLDERS = "/usr/lib/openssh:/usr/libexec/openssh:/usr/libexec:/usr/lib/ssh"
#: They may outlive their conduit, and end with their source.
_PUMPS = Tasks()


class _Conduit:
    def __init__(self) -> None:
        self._tasks, self._changes = Tasks(), Changes()
        #: Output that the hub has not confirmed: which stream, and the bytes. `_first` numbers the oldest.
        self._held: deque[tuple[int, bytes]] = deque()
        self._first = self._size = self._written = 0
        self._status: int | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._terminal: int | None = None
        self._reading: asyncio.BaseTransport | None = None
        self._is_closed = False
        self.asked_at = time.monotonic()

    async def connect(self, port: int) -> None:
        try:
            reader, self._writer = await asyncio.open_connection("localhost", port)
        except OSError:
            raise GpuextError(f"Nothing listens on port {port} of the box.") from None
        self._tasks.spawn(self._finish(None, [reader]))

    async def run(self, head: Head, folder: Path) -> None:
        environ, shell = dict(os.environ), shutil.which(os.environ.get("SHELL", "")) or shutil.which("bash") or "sh"
        if head.get("sftp") and not (sftp := shutil.which("sftp-server", path=f"{environ['PATH']}:{_SFTP_FOLDERS}")):
            raise GpuextError("The box has no sftp-server. Use `scp -O`.")
        line = [shell, "-c", head["command"]] if head.get("command") else [shell, "-i"] if head.get("size") else [shell]
        argv = [sftp] if head.get("sftp") else head.get("argv") or line
        place = head.get("cwd") or (folder if folder.is_dir() else "/")
        if not head.get("size"):
            pipe = asyncio.subprocess.PIPE
            process = self._process = await asyncio.create_subprocess_exec(
                *argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd=place, start_new_session=True
            )
            assert process.stdout and process.stderr
            self._writer = process.stdin
            self._tasks.spawn(self._finish(process, [process.stdout, process.stderr]))
            return
        self._terminal, far = os.openpty()
        self.resize(head["size"])
        try:
            process = self._process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=far,
                stdout=far,
                stderr=far,
                cwd=place,
                env={**environ, "TERM": head.get("term") or "xterm"},
                start_new_session=True,
                preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            )
        finally:
            os.close(far)
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        source, sink = (open(os.dup(self._terminal), mode, buffering=0) for mode in ("rb", "wb"))  # noqa: SIM115
        self._reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
        transport, protocol = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, sink)
        self._writer = asyncio.StreamWriter(transport, protocol, None, loop)
        self._tasks.spawn(self._finish(process, [reader]))

    async def read(self, after: int) -> Frame:
        self.asked_at = time.monotonic()
        while self._held and self._first < after:
            self._size -= len(self._held.popleft()[1])
            self._first += 1
        self._changes.notify()
        await self._changes.until(lambda: self._held or self._status is not None, POLL_S)
        head = {"streams": [stream for stream, _ in self._held], "status": self._status}
        return join_parts(head, [data for _, data in self._held])

    async def write(self, number: int, data: bytes) -> None:
        """No bytes end the input."""
        if not self._writer or self._writer.is_closing():
            return
        with contextlib.suppress(OSError, RuntimeError):
            if number > self._written:
                self._written = number
                if data:
                    self._writer.write(data)
                elif self._terminal is None:
                    self._writer.write_eof()
            await self._writer.drain()

    def resize(self, size: list[int]) -> None:
        if self._terminal is not None:
            columns, rows = (min(max(int(length), 0), 10_000) for length in size)
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def close(self) -> None:
        """A command that is still running is hung up on, as by a terminal that closes."""
        self._is_closed = True
        self._tasks.cancel()
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGHUP)
        for end in (self._writer, self._reading):
            if end:
                end.close()
        if self._terminal is not None:
            os.close(self._terminal)
        self._terminal, self._status = None, 255 if self._status is None else self._status
        self._changes.notify()

    async def _finish(self, process: asyncio.subprocess.Process | None, sources: list[asyncio.StreamReader]) -> None:
        pumps = [_PUMPS.spawn(self._pump(stream, source)) for stream, source in enumerate(sources, 1)]
        # What it left running may keep its output open for ever, and `process.wait` would wait for that.
        seen = -1
        while (await asyncio.wait(pumps, timeout=0.3))[1]:
            count = self._first + len(self._held)
            if process and process.returncode is not None and count == seen and self._size < HELD_BYTES:
                break
            seen = count
        if process and process.returncode is None:
            await process.wait()
        status = (process.returncode or 0) if process else 0
        self._status = status if status >= 0 else 128 - status
        self._changes.notify()

    async def _pump(self, stream: int, source: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):  # as a terminal ends
            while data := await source.read(READ_BYTES):
                if self._is_closed:  # read on, or what the command left running would block on a full pipe
                    continue
                self._held.append((stream, data))
                self._size += len(data)
                self._changes.notify()
                await self._changes.until(lambda: self._size < HELD_BYTES or self._is_closed)


class Conduits:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, tuple[_Conduit, Awaitable[None]]] = {}
        self.methods: dict[str, Method] = {
            "conduit.open": self._start,
            "conduit.read": self._on(lambda conduit, frame: conduit.read(frame.head["after"])),
            "conduit.write": self._on(lambda conduit, frame: conduit.write(frame.head["number"], bytes(frame.body))),
            "conduit.resize": self._resize,
            "conduit.close": self._close,
        }

    def close_abandoned(self) -> None:
        for key, (conduit, _) in list(self._open.items()):
            if time.monotonic() - conduit.asked_at > ABANDONED_S:
                self._open.pop(key)[0].close()

    async def _start(self, frame: Frame) -> None:
        head = frame.head
        if head["id"] not in self._open:
            conduit = _Conduit()
            starting = conduit.connect(head["port"]) if "port" in head else conduit.run(head, self._folder)
            self._open[head["id"]] = conduit, asyncio.ensure_future(starting)
        try:
            await self._open[head["id"]][1]
        except (OSError, ValueError, GpuextError) as error:
            await self._close(frame)
            raise GpuextError(str(error)) from None

    async def _resize(self, frame: Frame) -> None:
        self._find(frame).resize(frame.head["size"])

    async def _close(self, frame: Frame) -> None:
        if found := self._open.pop(frame.head["id"], None):
            found[0].close()

    def _on(self, method: Callable[[_Conduit, Frame], Awaitable[Frame | None]]) -> Method:
        return lambda frame: method(self._find(frame), frame)

    def _find(self, frame: Frame) -> _Conduit:
        if frame.head["id"] not in self._open:
            raise NotFound("The connection to the box has ended.")
        return self._open[frame.head["id"]][0]

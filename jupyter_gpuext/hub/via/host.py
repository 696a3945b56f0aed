"""Runs our commands on a `--via` host, over one SSH login."""

from __future__ import annotations

import asyncio
import contextlib
import io
import tarfile
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

import msgspec

from ...link.peer import LinkLost
from ...link.shell import quote_path, sh
from ...link.tasks import within
from ...link.transport import Command, Transport, run
from ...model.errors import GpuextError, NotFound, Unreachable, error_from
from ...model.targets import SshAddress
from ...model.text import last_lines
from ...providers.base import Access
from ...providers.hosts.ssh import SshLogin
from ..state.events import Reporter
from .archive import open_stream
from .messages import MARK, Reply

T = TypeVar("T")
PROBE_S = 5
_NO_FOLDER = 66


class _Pipe(io.RawIOBase):
    """A command's input and output: as lines for the loop, and as a file for a thread."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self._loop = asyncio.get_running_loop()
        self._unread = b""
        self._start = 0

    def send(self, message: object) -> None:
        self.command.write(msgspec.json.encode(message) + b"\n")

    async def line(self) -> bytes | None:
        parts = [self._unread]
        while b"\n" not in parts[-1]:
            if not (data := await self.command.read()):
                return None
            parts.append(data)
        line, _, self._unread = b"".join(parts).partition(b"\n")
        return line

    def read(self, size: int = -1, /) -> bytes:
        if self._start >= len(self._unread):
            self._unread = self._wait_for(self.command.read())
            self._start = 0
        data = self._unread[self._start : self._start + size]
        self._start += len(data)
        return data

    def write(self, data: Any, /) -> int:
        async def send() -> None:
            self.command.write(data)
            await self.command.drain()

        self._wait_for(send())
        return len(data)

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        if self.closed:  # the caller has been cancelled
            work.close()
            raise LinkLost
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class Host:
    """One run's folder on the host."""

    def __init__(self, address: SshAddress, root: str, login: SshLogin) -> None:
        self.address = address
        self.root = root
        self._login = login
        self._transport: Transport | None = None
        self._running = 0

    async def connect(self, access: Access) -> Transport:
        """A login that was kept is tried first, as it may not have outlived the laptop's sleep."""
        if (kept := self._transport) and not self._running:
            try:
                await within(run(kept, "true"), PROBE_S)
            except (Unreachable, asyncio.TimeoutError):
                if self._transport is kept:
                    self.close()
        if not self._transport:
            transport = await self._login.connect(self.address, access)
            if self._transport:  # another caller was quicker
                transport.close()
            self._transport = self._transport or transport
        return self._transport

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None

    async def call(self, operation: str, request: object, kind: type[T], report: Reporter | None = None) -> T:
        """`report` gets its progress and its questions."""
        async with self._started(operation, request) as pipe:
            return msgspec.json.decode(await self._result(pipe, report), type=kind)

    async def upload(self, folder_name: str, fill: Callable[[tarfile.TarFile], T]) -> T:
        def pack(pipe: _Pipe) -> T:
            with open_stream(pipe, writes=True) as archive:
                return fill(archive)

        async with self._started("unpack", folder_name) as pipe:
            made = await asyncio.to_thread(pack, pipe)
            pipe.command.end_input()
            await self._result(pipe, None)
        return made

    async def download(self, operation: str, empty: Callable[[tarfile.TarFile], T]) -> T:
        def unpack(pipe: _Pipe) -> T:
            with open_stream(pipe, writes=False) as archive:
                taken = empty(archive)
            while pipe.read(1 << 20):
                pass
            return taken

        async with self._started(operation, None) as pipe:
            await self._result(pipe, None)
            try:
                taken = await asyncio.to_thread(unpack, pipe)
            except tarfile.TarError:
                raise await self._failure(pipe) from None
            if (await pipe.command.wait())[0]:  # an archive that is cut between two members looks whole
                raise await self._failure(pipe)
        return taken

    @contextlib.asynccontextmanager
    async def _started(self, operation: str, request: object) -> AsyncIterator[_Pipe]:
        if not self._transport:
            raise LinkLost
        line = (
            f"cd {quote_path(self.root)} || exit {_NO_FOLDER}; umask 077; "
            f"exec env/bin/python -E -X utf8 -m jupyter_gpuext.via {operation}"
        )
        with _Pipe(await self._transport.start(sh(line))) as pipe, contextlib.closing(pipe.command):
            pipe.send(request)
            self._running += 1
            try:
                yield pipe
            finally:
                self._running -= 1

    async def _result(self, pipe: _Pipe, report: Reporter | None) -> bytes:
        while (line := await pipe.line()) is not None:
            if MARK not in line:
                continue
            reply = msgspec.json.decode(line.partition(MARK)[2], type=Reply)
            if not (event := reply.event):
                return bytes(reply.result)
            if event.error:
                raise error_from(**vars(event.error))
            if event.prompt and event.type == "prompt":
                pipe.send(await report.ask(event.prompt.text, event.prompt.kind) if report else None)
            elif report and event.text:
                (report.progress if event.type == "progress" else report.notice)(event.text)
        raise await self._failure(pipe)

    async def _failure(self, pipe: _Pipe) -> GpuextError:
        pipe.command.end_input()
        status, errors = await pipe.command.wait()
        if status == _NO_FOLDER:
            return NotFound(f"{self.root} is gone from {self.address}.")
        return GpuextError(f"Our command on {self.address} failed: {last_lines(errors, 1) or f'status {status}'}.")

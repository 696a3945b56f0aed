"""An SSH server on the laptop's loopback, through which `ssh`, `scp` and editors reach any session's box.

Commands run under the agent, so they have the folder, the environment and the secrets, on any kind of box.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import asyncssh

from ...home import Home
from ...link.box_stream import BoxStream
from ...link.ssh.rented import new_key
from ...link.tasks import Tasks
from ...model.api import KEEP_AWAKE, START_IN
from ...model.errors import GpuextError
from ...model.states import State
from ...protocol.streams import STDERR
from ...system import module_command, private_dir, quote_command, write_atomically
from ..state.records import SessionRecord
from .box import Box

MAX_WAITING_WRITES = 16


class Gateway:
    """Listens once it is first asked for its port. `find` gives the box of a session, or raises."""

    def __init__(self, home: Home, find: Callable[[str], Box]) -> None:
        self._home = home
        self._folder = home.ssh_config.parent
        self._find = find
        self._listening: asyncio.Future[asyncssh.SSHAcceptor] | None = None

    async def port(self) -> int:
        self._make_keys()
        self._listening = self._listening or asyncio.ensure_future(self._listen())
        return (await self._listening).get_port()

    def write_config(self, records: Iterable[SessionRecord]) -> None:
        """The hub's port changes, so a small program of ours finds it."""
        self._make_keys()
        proxy = quote_command(
            [*module_command("jupyter_gpuext.cli.ssh_proxy"), str(self._home.state), str(self._home.config_file)]
        )
        options = {
            "ProxyCommand": proxy.replace("%", "%%"),
            "IdentityFile": f'"{self._folder / "key"}"'.replace("%", "%%"),
            "UserKnownHostsFile": f'"{self._folder / "known_hosts"}"'.replace("%", "%%"),
            "HostKeyAlias": "gpuext",
            "StrictHostKeyChecking": "yes",
            "IdentitiesOnly": "yes",
            "ForwardAgent": "no",
        }
        shared = "".join(f"  {name} {value}\n" for name, value in options.items())
        entries = (
            f"\nHost {one.ssh_host} {one.id}\n  User {one.id}\n{shared}"
            for one in records
            if one.state is not State.ENDED
        )
        write_atomically(self._home.ssh_config, f"# gpuext rewrites this file.\n{''.join(entries)}".encode())

    def _make_keys(self) -> None:
        if not (private_dir(self._folder) / "known_hosts").exists():
            (key, public) = new_key("gpuext")
            (host_key, host_public) = new_key("gpuext")
            files = {"key": key, "key.pub": public, "host_key": host_key, "known_hosts": f"gpuext {host_public}\n"}
            for name, text in files.items():
                write_atomically(self._folder / name, text.encode())

    async def _listen(self) -> asyncssh.SSHAcceptor:
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=lambda: _Login(self._find),
            server_host_keys=[os.fspath(self._folder / "host_key")],
            authorized_client_keys=os.fspath(self._folder / "key.pub"),
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            gss_host=None,
            config=None,
        )


class _Login(asyncssh.SSHServer):
    """Its user name is a session's id."""

    def __init__(self, find: Callable[[str], Box]) -> None:
        self._find = find
        self._user = ""

    def begin_auth(self, username: str) -> bool:
        self._user = username
        return True

    def session_requested(self) -> Any:
        return _Command(lambda: self._find(self._user))

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        is_the_box = dest_host in ("localhost", "127.0.0.1", "::1")
        return is_the_box and _Tunnel(lambda: self._find(self._user), dest_port)


class _Channel:
    """Joins one SSH channel to a stream on the box."""

    def __init__(self, box: Callable[[], Box]) -> None:
        self._box = box
        self._tasks = Tasks()
        #: Bytes to write, or a terminal's new size.
        self._input: asyncio.Queue[bytes | tuple[int, int]] = asyncio.Queue()
        self._may_write = asyncio.Event()
        self._may_write.set()

    def connection_made(self, chan: Any) -> None:
        self._channel = chan

    def connection_lost(self, exc: Exception | None) -> None:
        self._tasks.cancel()

    def data_received(self, data: bytes, datatype: object) -> None:
        self._input.put_nowait(data)
        if self._input.qsize() > MAX_WAITING_WRITES:
            self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._input.put_nowait(b"")
        return True

    def pause_writing(self) -> None:
        self._may_write.clear()

    def resume_writing(self) -> None:
        self._may_write.set()

    async def _join(self, *, is_activity: bool, is_work: bool = False, **what: Any) -> int:
        box = self._box()
        touch = box.idle.touch if is_activity else lambda: None
        if is_activity:
            touch()
            await box.files.before_cell()
        async with contextlib.AsyncExitStack() as stack:
            if is_work:
                stack.callback(box.jobs_changed.set)
            stream = await stack.enter_async_context(BoxStream.open(box.link, is_work=is_work, **what))
            self._tasks.spawn(self._send(stream, touch))
            if is_work:
                box.jobs_changed.set()
                self._tasks.spawn(_keep_awake(touch))
            async for kind, data in stream.output():
                self._channel.write(data, asyncssh.EXTENDED_DATA_STDERR if kind == STDERR else None)
                await self._may_write.wait()
        touch()
        return stream.status or 0

    async def _send(self, stream: BoxStream, touch: Callable[[], None]) -> None:
        with contextlib.suppress(GpuextError):
            while True:
                batch = [await self._input.get()]
                batch += [self._input.get_nowait() for _ in range(self._input.qsize())]
                self._channel.resume_reading()
                if sizes := [item for item in batch if isinstance(item, tuple)]:
                    await stream.resize(*sizes[-1])
                if data := b"".join(item for item in batch if isinstance(item, bytes)):
                    touch()
                    await stream.write(data)
                if b"" in batch:
                    await stream.write(b"")


async def _keep_awake(touch: Callable[[], None]) -> None:
    while True:
        touch()
        await asyncio.sleep(0.25)


class _Command(_Channel, asyncssh.SSHServerSession[bytes]):
    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._input.put_nowait((width, height))

    def session_started(self) -> None:
        self._tasks.spawn(self._run())

    async def _run(self) -> None:
        channel = self._channel
        terminal = (
            {"term": term, "size": channel.get_terminal_size()[:2]}
            if (term := channel.get_terminal_type()) is not None
            else {}
        )
        with contextlib.suppress(OSError):
            try:
                command = channel.get_command()
                sftp = channel.get_subsystem() == "sftp"
                is_work = bool(command) and KEEP_AWAKE in channel.get_environment()
                what = {"command": command, "sftp": sftp, "cwd": _start_in(channel), **terminal}
                channel.exit(await self._join(is_activity=True, is_work=is_work, **what))
            except GpuextError as error:
                channel.write_stderr(f"{error}\r\n".encode())
                channel.exit(255)


def _start_in(channel: Any) -> str | None:
    with contextlib.suppress(ValueError, KeyError):
        return bytes.fromhex(channel.get_environment()[START_IN]).decode()
    return None


class _Tunnel(_Channel, asyncssh.SSHTCPSession[bytes]):
    def __init__(self, box: Callable[[], Box], port: int) -> None:
        super().__init__(box)
        self._port = port

    def session_started(self) -> None:
        self._tasks.spawn(self._run())

    async def _run(self) -> None:
        with contextlib.suppress(GpuextError, OSError), contextlib.closing(self._channel):
            await self._join(is_activity=False, port=self._port)

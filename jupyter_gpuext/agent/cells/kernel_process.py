"""One kernel on the box, and the sockets to it. Messages pass through as bytes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil
import zmq
import zmq.asyncio

from ...link.tasks import Changes, Tasks
from ...model.errors import GpuextError
from ...model.text import last_lines
from ...protocol.envelope import Envelope, encode_call
from ...protocol.frames import Buffer, Frame, FrameParser
from ...protocol.jupyter import HEADER, PARENT
from ...protocol.messages import Call, R
from ...system import socket_dir
from ..host import machine
from ..layout import Layout

START_TIMEOUT_S = 120
END_TIMEOUT_S = 30
QUEUED_MESSAGES = 50
_DELIMITER = b"<IDS|MSG>"
_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")


class Message(NamedTuple):
    """A Jupyter message from the kernel, with its parts as bytes."""

    channel: str
    type: str
    #: The id of the request that caused it.
    parent: str
    parts: Sequence[Buffer]


class KernelDied(GpuextError):
    """The kernel's process ended during a call on the side channel."""


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    causes = {
        signal.SIGKILL.value: "it was killed by SIGKILL, which usually means that memory ran out",
        signal.SIGSEGV.value: "it crashed with a segmentation fault, SIGSEGV",
    }
    return causes.get(-status, f"it was ended by signal {-status}, {signal.strsignal(-status)}")


class KernelProcess:
    """A running kernel, with its ZeroMQ sockets and its side channel."""

    def __init__(
        self, layout: Layout, on_message: Callable[[Message], None], on_exit: Callable[[KernelProcess, str], None]
    ) -> None:
        self._layout = layout
        self._on_message = on_message
        self._on_exit = on_exit
        self._sockets: dict[str, zmq.asyncio.Socket] = {}
        self._tasks = Tasks()
        self._changes = Changes()
        self._own_id = secrets.token_hex(8)
        self._own_replies: dict[str, Any] = {}
        self._side_replies: list[Frame] = []
        self._error_tail = b""
        self.cause: str | None = None
        #: The threads that it has before any cell starts one.
        self.own_threads: set[int] = set()
        #: Where widget messages go that the front end wants handled beside a running cell.
        self.subshell: str | None = None

    async def start(self) -> None:
        # Only this user can enter the folder, so the messages need no signature.
        self._socket_dir = socket_dir()
        ports = {f"{name}_port": number for number, name in enumerate(_CHANNELS, 1)}
        connection_file = self._socket_dir / "kernel.json"
        connection_file.write_text(json.dumps({"transport": "ipc", "ip": f"{self._socket_dir}/k", "key": "", **ports}))
        environ = {**os.environ, **self._layout.plan.get("kernel_environ", {})}
        ours, theirs = socket.socketpair()
        errors_out, errors_in = os.pipe()
        with theirs, open(errors_in, "wb") as errors:
            self._process = await asyncio.create_subprocess_exec(
                *(
                    sys.executable,
                    "-m",
                    "jupyter_gpuext.agent.kernel.main",
                    connection_file,
                    str(theirs.fileno()),
                ),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=errors,
                pass_fds=[theirs.fileno()],
                # Or debugpy's warning about frozen modules is the kernel's first output.
                env={**environ, "JPY_PARENT_PID": str(os.getpid()), "PYDEVD_DISABLE_FILE_VALIDATION": "1"},
                start_new_session=True,
            )
        threading.Thread(target=self._keep_error_tail, args=(errors_out,), daemon=True).start()
        reader, self._side = await asyncio.open_unix_connection(sock=ours)
        self._tasks.spawn(self._read_side(reader))
        self._tasks.spawn(self._await_exit())
        for number, name in enumerate(_CHANNELS[:-1], 1):
            self._connect(name, f"ipc://{self._socket_dir}/k-{number}")
        await self._handshake()
        self.own_threads = machine.thread_ids(self._process.pid)

    def send(
        self, channel: str, header: object, metadata: object, content: object, buffers: Sequence[Buffer] = ()
    ) -> None:
        parts = [json.dumps(part).encode() for part in (header, {}, metadata, content)]
        self._sockets[channel].send_multipart([_DELIMITER, b"", *parts, *buffers])

    def send_own(self, channel: str, msg_type: str, content: object) -> None:
        header = {
            "msg_id": f"{self._own_id}-{secrets.token_hex(4)}",
            "msg_type": msg_type,
            "session": self._own_id,
        }
        self.send(channel, {**header, "username": "", "version": "5.3"}, {}, content)

    async def side_call(self, call: Call[R]) -> R:
        """One at a time, and only while the kernel has no request."""
        self._side.write(encode_call(call))
        await self._changes.until(lambda: self._side_replies or self.cause)
        if not self._side_replies:
            raise KernelDied(
                f"The kernel on the box died while it copied variables: {self.cause}. "
                "Try again: a new kernel starts from the last checkpoint."
            )
        return Envelope.of(self._side_replies.pop()).reply_to(call)

    def working_directory(self) -> str:
        with contextlib.suppress(psutil.Error, OSError):
            path: str = psutil.Process(self._process.pid).cwd()
            return path if path.isprintable() else ""
        return ""

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    async def end_in_order(self) -> None:
        """As when the user shuts it down, so that its objects finish their files."""
        self.send_own("control", "shutdown_request", {"restart": False})
        await self._changes.until(lambda: self.cause, END_TIMEOUT_S)
        await self.kill()

    async def kill(self) -> None:
        self._signal(signal.SIGKILL)
        await self._changes.until(lambda: self.cause)

    def _signal(self, number: int) -> None:
        if self.cause is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, number)

    def _connect(self, name: str, address: str) -> None:
        channel = zmq.asyncio.Context.instance().socket(zmq.SUB if name == "iopub" else zmq.DEALER)
        self._sockets[name] = channel
        channel.linger = 0
        channel.rcvhwm = QUEUED_MESSAGES
        channel.sndhwm = 0
        channel.reconnect_ivl = 10
        if name == "iopub":
            channel.subscribe(b"")
        else:
            channel.identity = self._own_id.encode()
        channel.connect(address)
        self._tasks.spawn(self._read(name, channel))

    async def _handshake(self) -> None:
        """Ask until output comes too: a subscription takes effect some time after it is made."""
        replies = self._own_replies
        while "status" not in replies:
            replies.pop("kernel_info_reply", None)
            self.send_own("shell", "kernel_info_request", {})
            await self._changes.until(lambda: "kernel_info_reply" in replies or self.cause, START_TIMEOUT_S)
            if self.cause or "kernel_info_reply" not in replies:
                reason = last_lines(self._error_tail.decode(errors="replace")) or self.cause or "it does not answer"
                await self.kill()
                raise GpuextError(f"The kernel on the box did not start: {reason}. Check its Python environment.")
            await self._changes.until(lambda: "status" in replies, 0.05)
        if "kernel subshells" in replies["kernel_info_reply"].get("supported_features", ()):
            self.send_own("control", "create_subshell_request", {})
            await self._changes.until(lambda: "create_subshell_reply" in replies or self.cause, 10)
            self.subshell = replies.get("create_subshell_reply", {}).get("subshell_id")

    async def _read(self, name: str, channel: zmq.asyncio.Socket) -> None:
        while True:
            frames = [frame.buffer for frame in await channel.recv_multipart(copy=False)]
            with contextlib.suppress(ValueError, KeyError, IndexError):
                parts = frames[frames.index(memoryview(_DELIMITER)) + 2 :]
                parent = json.loads(bytes(parts[PARENT])).get("msg_id", "")
                message = Message(name, json.loads(bytes(parts[HEADER]))["msg_type"], parent, parts)
                if parent.startswith(self._own_id):
                    self._own_replies[message.type] = json.loads(bytes(parts[-1]))
                    self._changes.notify()
                else:
                    self._on_message(message)
            await asyncio.sleep(0)  # a flood of output must not starve the link

    async def _read_side(self, reader: asyncio.StreamReader) -> None:
        parser = FrameParser()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                self._side_replies += parser.feed(data)
                self._changes.notify()

    def _keep_error_tail(self, fd: int) -> None:
        with open(fd, "rb", buffering=0) as errors:
            while data := errors.read(1 << 16):
                self._error_tail = (self._error_tail + data)[-2000:]

    async def _await_exit(self) -> None:
        status = await self._process.wait()
        while await self._sockets["iopub"].poll(50):  # its last words
            await asyncio.sleep(0)
        self._tasks.cancel()
        for channel in self._sockets.values():
            channel.close()
        self._side.close()
        shutil.rmtree(self._socket_dir, ignore_errors=True)
        self.cause = cause_of_death(status)
        self._changes.notify()
        self._on_exit(self, self.cause)

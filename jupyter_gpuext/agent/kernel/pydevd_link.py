"""Starts debugpy's core in the box's kernel, and talks to it over a pair of sockets.

ipykernel would start debugpy's adapter, a process with a port on loopback through which any user could run code.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import TracebackType
from typing import Any

from ...checkpoint import debugging
from ...model.errors import GpuextError
from ...protocol.debugger import cell_name
from ...protocol.jupyter import Json

_OUR_CODE = f"{Path(__file__).parents[2]}{os.sep}"
_OUR_THREADS = ("gpuext-", "IPythonHistorySavingThread")


class PydevdLink:
    """Make it on the main thread. Any thread may then send requests."""

    def __init__(self, on_event: Callable[[Json], None]) -> None:
        if debugging.running_debugger():
            raise GpuextError("A cell has started a debugpy of its own there. Restart the kernel.")
        self._on_event = on_event
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Json]] = {}
        self._sending = threading.Lock()
        self._socket, theirs = socket.socketpair()
        debugging.never_pause(threading.Thread(target=self._read, name="gpuext-debugger", daemon=True)).start()
        for thread in threading.enumerate():
            if thread.name.startswith(_OUR_THREADS):
                debugging.never_pause(thread)
        debugging.name_cells(cell_name)
        _start(theirs)
        debugging.trace(False)
        os.register_at_fork(after_in_child=_leave_child_alone)

    def send(self, command: str, arguments: Json | None) -> Future[Json]:
        """Only for a command that pydevd knows, since it answers no other."""
        number = next(self._numbers)
        reply = self._waiting.setdefault(number, Future())
        data = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments or {}}).encode()
        with self._sending:
            self._socket.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
        return reply

    def resume(self, thread: threading.Thread | None = None) -> None:
        """That thread or all, with no step left to finish. It waits for nothing, so a signal handler may call it."""
        from _pydevd_bundle.pydevd_constants import get_thread_id
        from _pydevd_bundle.pydevd_thread_lifecycle import resume_threads

        resume_threads(get_thread_id(thread) if thread else "*")

    def _read(self) -> None:
        with self._socket.makefile("rb") as stream:
            while head := stream.readline():
                stream.readline()
                message = json.loads(stream.read(int(head.partition(b":")[2])))
                if message["type"] == "event":
                    self._on_event(message)
                elif (reply := self._waiting.pop(message["request_seq"], None)) and not reply.cancelled():
                    reply.set_result(message)


def drop_own_frames(traceback: TracebackType | None) -> None:
    """An interrupt of a paused cell is raised inside pydevd."""
    while traceback and (inner := traceback.tb_next):
        if "pydevd" in os.path.basename(inner.tb_frame.f_code.co_filename):
            traceback.tb_next = None
        traceback = traceback.tb_next


def _start(connection: socket.socket) -> None:
    pydevd: Any = sys.modules["pydevd"]
    connect = pydevd.start_client
    pydevd.start_client = lambda host, port: connection
    try:
        pydevd.settrace(
            host="socketpair",
            suspend=False,
            wait_for_ready_to_run=False,
            notify_stdin=False,
            dont_trace_start_patterns=(_OUR_CODE, f"{Path(sys.modules['debugpy'].__file__ or '').parent}{os.sep}"),
        )
    finally:
        pydevd.start_client = connect


def _leave_child_alone() -> None:
    """Such as a DataLoader's worker, which would wait at a breakpoint for ever."""
    if debugger := debugging.running_debugger():
        debugger.pydb_disposed = True
        debugger.breakpoints.clear()
        debugging.trace(False)

"""Join standard input and output to a socket. It also runs as a script, with the standard library alone."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import threading

#: With the usual 64 KiB, bulk data would wake three processes for each packet.
_BUFFER_BYTES = 1 << 20


def dial(address: str) -> socket.socket | None:
    agent = socket.socket(socket.AF_UNIX)
    if agent.connect_ex(address) == 0:
        return agent
    agent.close()
    return None


def join(agent: socket.socket) -> None:
    """The process ends when either direction does."""
    if sys.platform == "linux":  # only its pipes grow
        for fd in (0, 1):
            with contextlib.suppress(OSError, AttributeError):  # an old Python lacks the name
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)
    agent.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    threading.Thread(target=_copy, args=(0, agent.fileno()), daemon=True).start()
    _copy(agent.fileno(), 1)


def _copy(source: int, sink: int) -> None:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    with contextlib.suppress(OSError):
        while data := buffer[: os.readv(source, [buffer])]:
            while data:
                data = data[os.write(sink, data) :]
    os._exit(0)


if __name__ == "__main__":
    join(dial(sys.argv[1]) or sys.exit("the agent is not running"))

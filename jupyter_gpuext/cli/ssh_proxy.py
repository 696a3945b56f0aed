"""The `ProxyCommand` of our ssh_config entries: joins its standard input and output to the hub's SSH server."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path

from ..client import HubClient
from ..home import Home
from ..model.errors import GpuextError


def main(state: str, config_file: str) -> None:
    try:
        connection = socket.create_connection(
            ("127.0.0.1", HubClient(Home(Path(state), Path(config_file))).gateway().port)
        )
    except (GpuextError, OSError) as error:
        sys.exit(str(error))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 18):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    # Not through `sys.stdout`, which would complain at the exit if `ssh` has gone first.
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as output:
        while data := connection.recv(1 << 18):
            output.write(data)
            output.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])

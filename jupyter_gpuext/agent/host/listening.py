"""The ports that the user's processes listen on."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from ...system import box_processes
from .machine import is_of_ray

#: From here on the system hands out ports by itself, which frameworks take by the dozen to talk among themselves.
FIRST_EPHEMERAL = 32768


class Listening:
    """Lists the ports on which the box's processes listen."""

    def __init__(self, box_id: str) -> None:
        self._box_id = box_id
        self._sockets: set[str] | None = None
        self._ports: list[int] = []

    def ports(self) -> list[int]:
        """Finding a socket's owner is slow, so on Linux that waits for the machine's list of them to change."""
        sockets = _listening_sockets()
        if sockets is None or sockets != self._sockets:
            found = set()
            for process in box_processes(self._box_id):
                with contextlib.suppress(psutil.Error):
                    if is_of_ray(process):
                        continue
                    found |= {
                        one.laddr[1] for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN
                    }
            self._sockets = sockets
            self._ports = sorted(port for port in found if 1024 <= port < FIRST_EPHEMERAL)
        return self._ports


def _listening_sockets() -> set[str] | None:
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    found = set()
    for path in tables:
        with open(path) as table:
            next(table)
            for fields in map(str.split, table):
                if fields[3] == "0A" and int(fields[1].rpartition(":")[2], 16) < FIRST_EPHEMERAL:
                    found.add(fields[9])
    return found if tables else None

"""Ask another node of the group. A call is a connection: a line of JSON goes in, and lines of JSON come back."""

from __future__ import annotations

import json
import socket
from pathlib import Path
from typing import Any

from ...model.errors import GpuextError
from ...model.roster import ROSTER_FILE, Member, Roster
from ...system import read_marker

CONNECT_S = 20
#: A node that vanishes closes nothing, so the system probes it: after so long, this often, this many times.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def stored_roster(state: Path) -> Roster | None:
    data = read_marker(state / ROSTER_FILE)
    return Roster.read(data) if data else None


def line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def greeting(roster: Roster, verb: str) -> bytes:
    return line({"token": roster.token, "do": verb})


def keep_alive(connection: Any) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def call(roster: Roster, member: Member, verb: str) -> socket.socket:
    try:
        connection = socket.create_connection((member.address, member.port), CONNECT_S)
        connection.settimeout(None)
        keep_alive(connection)
        connection.sendall(greeting(roster, verb))
    except OSError as error:
        raise lost(member, error.strerror or "no answer") from None
    return connection


def ask(roster: Roster, member: Member, verb: str) -> dict[str, Any]:
    with call(roster, member, verb) as connection, connection.makefile("rb") as lines:
        try:
            return dict(json.loads(lines.readline()))
        except (OSError, ValueError):
            raise lost(member, "it hung up") from None


def lost(member: Member, why: str) -> GpuextError:
    return GpuextError(f"The node {member.box} does not answer ({why}). Run `%gpu status`, then this cell again.")

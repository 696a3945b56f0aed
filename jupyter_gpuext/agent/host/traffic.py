"""The bytes that processes move to and from disks and the network. Where the system does not say, there are none."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import psutil

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
_LISTEN = 10
_TIME_WAIT = 6
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_REQUEST = struct.Struct("=BBBxI48x")
#: `inet_diag_msg`: the state, the two ports, the two addresses, and the inode.
_MESSAGE = struct.Struct("=xB2x2s2s16s16s28xI")
#: In `tcp_info`: `tcpi_bytes_acked` and `tcpi_bytes_received`.
_COUNTS = struct.Struct("=120xQQ")


class _Socket(NamedTuple):
    inode: int
    is_listening: bool
    port: bytes
    peer_port: bytes
    is_within_box: bool
    moved: int


def disk_bytes(process: psutil.Process) -> int:
    """With the children that it has reaped. Not its count of characters, in which pipes and /proc show too."""
    if sys.platform == "linux":
        with contextlib.suppress(psutil.Error, OSError, ValueError, AttributeError, RuntimeError):
            counters = process.io_counters()
            return int(counters.read_bytes + counters.write_bytes)
    return 0


def network_bytes(pids: Iterable[int], servers: Iterable[int] = ()) -> dict[tuple[int, int], int]:
    """By process and socket, of the TCP connections that these have opened, but not to each other or to `servers`."""
    own = _sockets_of(pids)
    sockets: list[_Socket] = []
    with contextlib.suppress(OSError, struct.error):
        sockets = [one for family in (socket.AF_INET, socket.AF_INET6) if own for one in _tcp_sockets(family)]
    of_box = own | _sockets_of(servers)
    served = {one.port for one in sockets if one.is_listening and one.inode in of_box}
    return {(own[one.inode], one.inode): one.moved for one in sockets if one.inode in own and _is_outgoing(one, served)}


def _is_outgoing(one: _Socket, served: Collection[bytes]) -> bool:
    return one.port not in served and not (one.is_within_box and one.peer_port in served)


def _sockets_of(pids: Iterable[int]) -> dict[int, int]:
    """A process that has each, by inode."""
    found: dict[int, int] = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder := f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    target = os.readlink(f"{folder}/{name}")
                    if target.startswith("socket:["):
                        found.setdefault(int(target[8:-1]), pid)
    return found


def _tcp_sockets(family: int) -> Iterator[_Socket]:
    """As `ss -ti` asks for them, which needs no privilege. /proc has no count of a socket's bytes."""
    if sys.platform != "linux":
        return
    states = 0xFFF & ~(1 << _TIME_WAIT)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 1, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield _read_socket(data[_HEADER.size : length])
                data = data[_padded(length) :]


def _read_socket(message: bytes) -> _Socket:
    state, port, peer_port, address, peer_address, inode = _MESSAGE.unpack_from(message)
    moved = 0
    rest = message[_MESSAGE.size :]
    while len(rest) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(rest)
        if kind == _INET_DIAG_INFO and length - _ATTRIBUTE.size >= _COUNTS.size:
            moved = sum(_COUNTS.unpack_from(rest, _ATTRIBUTE.size))
        rest = rest[max(_padded(length), _ATTRIBUTE.size) :]
    return _Socket(inode, state == _LISTEN, port, peer_port, address == peer_address, moved)


def _padded(length: int) -> int:
    return (length + 3) & ~3

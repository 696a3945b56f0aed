"""Every use of asyncssh's internals on an open connection. Both save system calls, and change no content."""

from __future__ import annotations

import asyncio
from typing import Any

from asyncssh.constants import MSG_IGNORE

#: A smaller packet is a message that somebody waits for, and goes out at once.
BULK_BYTES = 8 << 10


def tune(connection: Any) -> None:
    """A release that lacks one of these methods is only slower."""
    sender = "_send_packet" if hasattr(connection, "_send_packet") else "send_packet"  # the first is in newer releases
    if hasattr(connection, sender) and "cbc" not in connection.get_extra_info("send_cipher", "cbc"):
        _omit_filler(connection, sender)
    if hasattr(connection, "_send"):
        _gather_bulk(connection)


def _omit_filler(connection: Any, sender: str) -> None:
    """asyncssh sends an empty packet ahead of each real one, which only a CBC cipher needs."""
    send_packet = getattr(connection, sender)

    def send_unless_filler(kind: int, *parts: Any, **options: Any) -> None:
        if kind != MSG_IGNORE:
            send_packet(kind, *parts, **options)

    setattr(connection, sender, send_unless_filler)


def _gather_bulk(connection: Any) -> None:
    """sshd takes packets of 32 KiB. Those of one turn of the event loop go out in one write."""
    send = connection._send
    held = list[bytes]()

    def flush() -> None:
        data = b"".join(held)
        held.clear()
        send(data)

    def send_or_hold(packet: bytes) -> None:
        if held:
            held.append(packet)
        elif len(packet) < BULK_BYTES:
            send(packet)
        else:
            held.append(packet)
            asyncio.get_running_loop().call_soon(flush)

    connection._send = send_or_hold

"""Send the journal to the hub, no faster than it can pass it on."""

from __future__ import annotations

import asyncio
import io
from collections.abc import Callable, Sequence

from ...link.peer import Peer
from ...link.tasks import Changes, Tasks
from ...protocol import notes
from ...protocol.frames import Buffer, encode_head
from ...protocol.messages import decode, to_frame
from ...protocol.records import Done, Input, Notice, Output, Record
from .journal import ENDS_CELL, ESSENTIAL, FILES_CHANGED, Journal, Stored
from .merge import Item, merge_progress

PIECE_BYTES = 512 << 10
WINDOW_BYTES = 8 << 20


class OutputSender:
    """Writes records to the journal without secrets, and streams them to the hub that follows it."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._changes = Changes()
        self._sending = Tasks()
        self._token = ""
        self._in_flight = 0
        #: Secrets, which must reach neither the disk nor the notebook.
        self.mask: list[bytes] = []
        #: Is given each record too.
        self.tap: Callable[[Record], None] | None = None

    def output(self, request_id: str, msg_type: str, parts: Sequence[Buffer]) -> None:
        self._add(Output(request_id, msg_type, list(map(len, parts))), parts, 0)

    def append(self, record: Input | Done | Notice, flags: int = 0) -> None:
        """Unlike output, these are never dropped."""
        self._add(record, (), ESSENTIAL | flags)

    def notice(self, text: str) -> None:
        self.append(Notice(text))

    def follow(self, peer: Peer, follow: notes.Follow) -> None:
        self.stop()
        self._token = follow.token
        self._in_flight = 0
        self._sending.spawn(self._send_all(peer, max(follow.after, self.journal.acked)))

    def stop(self) -> None:
        self._sending.cancel()

    def credit(self, credit: notes.Credit) -> None:
        if credit.token == self._token:
            self._in_flight -= credit.size
            self._changes.notify()

    def _add(self, record: Record, parts: Sequence[Buffer], flags: int) -> None:
        """The parts are not joined, since they may be large."""
        pieces = [encode_head(to_frame(record).head, sum(map(len, parts))), *parts]
        if self.mask:
            pieces = [self._masked(bytes(piece)) for piece in pieces]
        self.journal.append(pieces, flags)
        if self.tap:
            self.tap(decode(b"".join(pieces), Record))
        self._changes.notify()

    def _masked(self, data: bytes) -> bytes:
        for secret in self.mask:
            data = data.replace(secret, b"*" * len(secret))
        return data

    async def _send_all(self, peer: Peer, after: int) -> None:
        backlog_end = self.journal.last_seq
        while True:
            await self._changes.until(lambda: self.journal.last_seq > after)  # noqa: B023
            backlog: list[Item] = []
            for record in self.journal.read(after):
                after = record.seq
                if record.seq <= backlog_end and record.size <= PIECE_BYTES:
                    backlog.append(Item(record.seq, record.flags, record.file.read(record.size)))
                    continue
                await self._send_merged(peer, backlog)
                await self._send(peer, record)
            await self._send_merged(peer, backlog)
            await asyncio.sleep(0)

    async def _send_merged(self, peer: Peer, backlog: list[Item]) -> None:
        for seq, flags, data in merge_progress(backlog):
            await self._send(peer, Stored(seq, len(data), flags, io.BytesIO(data)))
        backlog.clear()

    async def _send(self, peer: Peer, record: Stored) -> None:
        for offset in range(0, record.size, PIECE_BYTES):
            await self._changes.until(lambda: self._in_flight < WINDOW_BYTES)
            piece = record.file.read(min(PIECE_BYTES, record.size - offset))
            self._in_flight += len(piece)
            files_changed = bool(record.flags & FILES_CHANGED) if record.flags & ENDS_CELL and not offset else None
            peer.note(notes.OutputPiece(self._token, record.seq, offset, record.size, files_changed, piece))

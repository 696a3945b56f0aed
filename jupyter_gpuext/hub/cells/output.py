"""Pass the box's journal on to the session's client, once and in order, and to the log of cells."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from ...link.tasks import Changes, Tasks
from ...model.api import Backlog
from ...protocol import notes, records
from ...protocol.calls import GetBacklog
from ...protocol.jupyter import is_exec
from ...protocol.messages import encode
from ...protocol.to_client import Ended, Notice, Piece, ToClient
from ..box.box import Box
from ..box.lease import Lease
from ..state.context import SessionContext
from .cell_log import MAX_CELL_BYTES, CellLog
from .execs import Execs
from .missing_paths import MissingPaths
from .unseen_output import UnseenOutput

CREDIT_BYTES = 1 << 20
ACK_DELAY_S = 0.05
#: How long a release waits for a connected client to show the last output.
DRAIN_S = 5
#: How long `run` may take to start its kernel on the laptop.
RUN_START_S = 60


class Client(Protocol):
    """The notebook's end of the session's WebSocket."""

    async def send(self, data: bytes) -> None:
        """Returns once the bytes are on their way, or the client is gone."""

    def hang_up(self) -> None: ...


class Output:
    """Follows the box's journal for the session's client, and keeps on disk what no client has seen by a release."""

    def __init__(self, session: SessionContext) -> None:
        self._session = session
        self._lease: Lease | None = None
        self._delivering = Tasks()
        self._syncing = Tasks()
        self._changes = Changes()
        #: None stands for the output that was kept on the laptop.
        self._queue: asyncio.Queue[tuple[notes.OutputPiece, Piece] | ToClient | None] = asyncio.Queue()
        #: By journal: the last record that the client confirmed, and the last that it was given.
        self._acked: dict[str, int] = {}
        self._passed: dict[str, int] = {}
        self._token = ""
        self._journal = ""
        self._owed = 0
        self._ack_due = False
        self._impatient = False
        self._divert: Callable[[Piece], None] | None = None
        self._record = bytearray()
        self.log = CellLog(session.dir / "cells.sqlite", session.mask)
        self.execs = Execs()
        self.log.on_record = self.execs.on_record
        self.unseen = UnseenOutput(session.dir / "output")
        self.missing_paths = MissingPaths(session)
        self.client: Client | None = None
        self._run_is_due_until = 0.0

    @property
    def is_run_due(self) -> bool:
        return time.monotonic() < self._run_is_due_until

    def expect_run(self) -> None:
        """`run` has attached, and its first cell is yet to come. An earlier run must not pass for this one."""
        self._run_is_due_until = time.monotonic() + RUN_START_S
        self.log.forget_ended()

    def use(self, lease: Lease | None) -> None:
        self._lease = lease

    def connect(self, client: Client, cursors: dict[str, int]) -> None:
        self._drop_client()
        for journal, seq in cursors.items():
            self.ack(journal, seq)
        if self._divert:  # it comes back in a moment, to find its output on the disk
            client.hang_up()
            return
        self.client = client
        self._run_is_due_until = 0
        self._queue = asyncio.Queue()
        self._delivering.spawn(self._deliver(client))
        self.replay_unseen()
        self.follow()

    def disconnect(self) -> None:
        self._drop_client()
        if not self._divert:
            self.follow()

    def close(self) -> None:
        self._drop_client()
        self.log.close()

    def _drop_client(self) -> None:
        client = self.client
        self.client = None
        self._delivering.cancel()
        if client:
            client.hang_up()
        if not self._divert:
            self._token = ""
            self._passed = {}
        self._changes.notify()

    def replay_unseen(self) -> None:
        self._queue.put_nowait(None)

    def send(self, message: ToClient) -> None:
        """Something of the hub's own, in its place among the box's output."""
        if isinstance(message, Ended) and message.reply:
            self.log.note_failure(message.id, message.reply) if message.failed else self.log.note_not_run(message.id)
        if isinstance(message, Ended) and is_exec(message.id):
            self.execs.on_end(message)
            if message.reply and message.reply.get("ename") == "BoxLost":  # with the notebook's variables too
                self.send(Notice(message.reply["evalue"]))
        elif self.client:
            self._queue.put_nowait(message)

    def follow(self) -> None:
        """Ask for the output that follows what was passed on. Called for each new client and each new link."""
        box = self._lease and self._lease.box
        if box and box.about:
            self._token = secrets.token_hex(4)
            self._journal = box.about.journal
            self._owed = 0
            is_for_log = not (self.client or self._divert)
            passed = self.log.cursor(self._journal) if is_for_log else self._passed.get(self._journal, 0)
            box.link.note(notes.Follow(self._token, max(self._acked.get(self._journal, 0), passed)))
        self._forward_ack()

    def on_output(self, note: notes.OutputPiece) -> None:
        if note.token != self._token:
            return
        piece = Piece(self._journal, note.seq, note.offset, note.size, note.body)
        logged = self.log.cursor(self._journal)
        self.execs.files_changed = note.files_changed
        record = self._log(piece)
        is_of_exec = isinstance(record, records.Output | records.Done) and is_exec(record.id)
        self.execs.files_changed = None
        if is_of_exec:  # whose caller waits for the files, and gets the warnings
            note = replace(note, files_changed=None)
        if not (self.client or self._divert):
            # No notebook will show it, so the box need not keep it, unless that would drop what one has yet to show.
            is_news = logged > self._acked.get(self._journal, 0) or (isinstance(record, records.Done) and record.failed)
            if is_of_exec and not (is_news and self._session.record.relay):
                self.ack(self._journal, note.seq)
            self._credit(note.token, len(note.body))
            return
        if note.offset + len(note.body) >= note.size:
            self._passed[self._journal] = note.seq
        if self._divert:
            self._divert(piece)
            self._credit(note.token, len(note.body))
            self._changes.notify()
        else:
            self._queue.put_nowait((note, piece))

    def ack(self, journal: str, seq: int) -> None:
        self._acked[journal] = max(seq, self._acked.get(journal, 0))
        self.unseen.ack(journal, seq)
        self._changes.notify()
        if not self._ack_due:
            self._ack_due = True
            asyncio.get_running_loop().call_later(ACK_DELAY_S, lambda: self._forward_ack(may_wait=True))

    async def backlog(self, box: Box, *, repeat_question: bool = False) -> Backlog | None:
        """What the box holds that no client has shown."""
        reply = await box.link.call(GetBacklog(repeat_question))
        assert box.about
        journal = box.about.journal
        last_seq = reply.last_seq
        shown = max(reply.acked, self._acked.get(journal, 0))
        self._acked[journal] = shown
        cell = None if is_exec(reply.cell) else reply.cell
        if last_seq <= shown and not cell:
            return None
        return Backlog(journal, last_seq if last_seq > shown else 0, cell)

    async def drain(self, box: Box) -> None:
        """Before the box goes: see all its output shown, or else kept on the laptop."""
        self._forward_ack()
        backlog = await self.backlog(box)
        if not backlog:
            return
        journal = backlog.journal
        last_seq = backlog.last_seq
        await self._changes.until(lambda: self._acked[journal] >= last_seq or not self.client, DRAIN_S)
        if self._acked[journal] >= last_seq:
            self._forward_ack()
            return
        self.disconnect()
        failures: list[OSError] = []

        def reached() -> int:
            return max(self._passed.get(journal, 0), self._acked[journal])

        with self.unseen.writing(self._session.record.relay or "none", journal, last_seq) as file:

            def keep(piece: Piece) -> None:
                try:
                    file.write(encode(piece))
                except OSError as error:
                    failures.append(error)

            self._divert = keep
            try:
                self.follow()
                while not await self._changes.until(lambda: reached() >= last_seq, 1):
                    await box.link.ready()
            finally:
                self._divert = None
                passed = reached()
                self.disconnect()
            if failures:
                raise failures[0]
        self._acked[journal] = passed
        self._forward_ack()

    def _log(self, piece: Piece) -> records.Record | None:
        """Returns the record that this piece completes, if it is new."""
        if piece.seq <= self.log.cursor(piece.journal):
            return None
        is_whole = piece.size <= MAX_CELL_BYTES
        if not piece.offset:
            self._record = bytearray()
        if not piece.offset or (is_whole and piece.offset == len(self._record)):
            self._record += piece.body
        if piece.offset + len(piece.body) < piece.size:
            return None
        record = self.log.take(piece.journal, piece.seq, self._record, is_whole=is_whole)
        self._record = bytearray()
        return record

    async def _deliver(self, client: Client) -> None:
        while True:
            match await self._queue.get():
                case None:
                    for piece in self.unseen.pieces(self._session.record.relay or ""):
                        await client.send(encode(piece))
                case (note, piece):
                    if note.files_changed is not None:
                        await self._advise_on_paths(note)
                        for notice in await self._bring_files_home(note.files_changed):
                            await client.send(encode(notice))
                    await client.send(encode(piece))
                    self._credit(note.token, len(note.body))
                case message:
                    await client.send(encode(message))

    async def _advise_on_paths(self, end: notes.OutputPiece) -> None:
        paths = self._lease and self._lease.box.files.paths
        named = self.missing_paths.named_by(end.body, paths) if paths and paths.folder else []
        if paths and named and (advice := await asyncio.to_thread(self.missing_paths.advice, named, paths)):
            self._session.report.warn(advice)

    async def _bring_files_home(self, changed: bool) -> list[Notice]:
        """Returns the warnings that belong before the end of the cell, which goes out whatever happens here."""
        # The box has no news either if a round that is still under way has just been told it.
        lease = self._lease
        if lease and (changed or lease.box.files.owes_cell or lease.group.workers):
            self._impatient = False
            syncing = self._syncing.spawn(lease.group.after_cell())
            syncing.add_done_callback(lambda _: self._changes.notify())
            await self._changes.until(lambda: syncing.done() or self._impatient)
            if trouble := syncing.exception() if syncing.done() else "They follow in the background.":
                self._session.report.warn(f"The cell's files are not home yet. {trouble}")
        return self._take_warnings()

    def stop_waiting_for_files(self) -> None:
        self._impatient = True
        self._changes.notify()

    def send_warnings(self) -> None:
        for notice in self._take_warnings():
            self.send(notice)

    def _take_warnings(self) -> list[Notice]:
        return [Notice(text) for text in self._session.report.take_unread()]

    def _credit(self, token: str, size: int) -> None:
        if token == self._token and self._lease:
            self._owed += size
            if self._owed >= CREDIT_BYTES:
                self._lease.box.link.note(notes.Credit(token, self._owed))
                self._owed = 0

    def _forward_ack(self, *, may_wait: bool = False) -> None:
        """Alone in a packet it gets no answer, and `srun` would hold the next cell behind it for up to 40 ms."""
        self._ack_due = False
        box = self._lease and self._lease.box
        if box and box.about and box.about.journal in self._acked:
            send = box.link.note_soon if may_wait else box.link.note
            send(notes.Shown(self._acked[box.about.journal]))

"""Pass the box's journal on to the session's client, once and in order, without looking inside."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from typing import Protocol

from ..link.frames import Frame, Head, encode
from ..link.tasks import Changes, Tasks
from ..model.api import Backlog
from .live_box import LiveBox
from .session import Session
from .spool import Spool

CREDIT_BYTES = 1 << 20
ACK_DELAY_S = 0.05
#: How long a release waits for a connected client to show the last output.
DRAIN_S = 5


class Client(Protocol):
    async def send(self, data: bytes) -> None:
        """Returns once the bytes are on their way, or the client is gone."""

    def hang_up(self) -> None: ...


class Outbox:
    def __init__(self, session: Session, live: Callable[[], LiveBox | None]) -> None:
        self._session, self._live = session, live
        self._pump, self._changes = Tasks(), Changes()
        self._queue: asyncio.Queue[Frame | None] = asyncio.Queue()
        #: By journal: the last record that the client confirmed, and the last that it was given.
        self._acked: dict[str, int] = {}
        self._passed: dict[str, int] = {}
        self._token = self._journal = ""
        self._owed = 0
        self._ack_due = self._impatient = False
        self._rounds = Tasks()
        self._divert: Callable[[Frame], None] | None = None
        self.spool = Spool(session.dir / "output")
        self.client: Client | None = None

    def connect(self, client: Client, cursors: dict[str, int]) -> None:
        self.disconnect()
        for journal, seq in cursors.items():
            self.ack(journal, seq)
        if self._divert:  # it comes back in a moment, to find its output in the spool
            client.hang_up()
            return
        self.client, self._queue = client, asyncio.Queue()
        self._pump.spawn(self._deliver(client))
        self.replay_spool()
        self.follow()

    def disconnect(self) -> None:
        client, self.client = self.client, None
        self._pump.cancel()
        if client:
            client.hang_up()
        if not self._divert:
            self._token, self._passed = "", {}
            if live := self._live():
                live.link.note("unfollow")
        self._changes.notify()

    def replay_spool(self) -> None:
        self._queue.put_nowait(None)

    def send(self, head: Head) -> None:
        """Something of the hub's own, in its place among the box's output."""
        if self.client:
            self._queue.put_nowait(Frame(head))

    def follow(self) -> None:
        """Ask for the output that follows what was passed on. Called for each new client and each new link."""
        live = self._live()
        if live and live.about and (self.client or self._divert):
            self._token, self._journal, self._owed = secrets.token_hex(4), live.about.journal, 0
            after = max(self._acked.get(self._journal, 0), self._passed.get(self._journal, 0))
            live.link.note("follow", {"token": self._token, "after": after})
        self._forward_ack()

    def on_output(self, frame: Frame) -> None:
        head = frame.head
        if head["token"] != self._token:
            return
        seq, offset, size = int(head["seq"]), int(head["offset"]), int(head["size"])
        piece = {"kind": "piece", "journal": self._journal, "seq": seq, "offset": offset, "size": size}
        if offset + len(frame.body) >= size:
            self._passed[self._journal] = seq
        if self._divert:
            self._divert(Frame(piece, frame.body))
            self._credit(self._token, len(frame.body))
            self._changes.notify()
        else:
            self._queue.put_nowait(
                Frame({**piece, "token": self._token, "files_changed": head.get("files_changed")}, frame.body)
            )

    def ack(self, journal: str, seq: int) -> None:
        self._acked[journal] = max(seq, self._acked.get(journal, 0))
        self.spool.ack(journal, seq)
        self._changes.notify()
        if not self._ack_due:
            self._ack_due = True
            asyncio.get_running_loop().call_later(ACK_DELAY_S, lambda: self._forward_ack(may_wait=True))

    async def backlog(self, live: LiveBox, *, repeat_question: bool = False) -> Backlog | None:
        """What the box holds that no client has shown."""
        head = (await live.link.call("output.backlog", Frame({"repeat_question": repeat_question}))).head
        assert live.about
        journal, last_seq = live.about.journal, int(head["last_seq"])
        shown = self._acked[journal] = max(int(head["acked"]), self._acked.get(journal, 0))
        if last_seq <= shown and not head["cell"]:
            return None
        return Backlog(journal, last_seq if last_seq > shown else 0, head["cell"] and str(head["cell"]))

    async def drain(self, live: LiveBox) -> None:
        """Before the box goes: see all its output shown, or else kept on the laptop."""
        self._forward_ack()
        if not (backlog := await self.backlog(live)):
            return
        journal, last_seq = backlog.journal, backlog.last_seq
        await self._changes.until(lambda: self._acked[journal] >= last_seq or not self.client, DRAIN_S)
        if self._acked[journal] >= last_seq:
            self._forward_ack()
            return
        self.disconnect()
        failures: list[OSError] = []

        def reached() -> int:
            return max(self._passed.get(journal, 0), self._acked[journal])

        with self.spool.writing(self._session.record.relay or "none", journal, last_seq) as file:

            def keep(frame: Frame) -> None:
                try:
                    file.write(encode(*frame))
                except OSError as error:
                    failures.append(error)

            self._divert = keep
            try:
                self.follow()
                while not await self._changes.until(lambda: reached() >= last_seq, 1):
                    await live.link.ready()
            finally:
                self._divert = None
                passed = reached()
                self.disconnect()
            if failures:
                raise failures[0]
        self._acked[journal] = passed
        self._forward_ack()

    async def _deliver(self, client: Client) -> None:
        while True:
            frame = await self._queue.get()
            if frame is None:
                for saved in self.spool.frames(self._session.record.relay or ""):
                    await client.send(encode(*saved))
                continue
            token = frame.head.pop("token", None)
            if (files_changed := frame.head.pop("files_changed", None)) is not None:
                for head in await self._bring_files_home(files_changed):
                    await client.send(encode(head))
            await client.send(encode(*frame))
            self._credit(token, len(frame.body))

    async def _bring_files_home(self, changed: bool) -> list[Head]:
        """Returns the warnings that belong before the end of the cell, which goes out whatever happens here."""
        # The box has no news either if a round that is still under way has just been told it.
        if (live := self._live()) and (changed or live.folder.owes_cell or live.group.workers):
            self._impatient = False
            syncing = self._rounds.spawn(live.after_cell())
            syncing.add_done_callback(lambda _: self._changes.notify())
            await self._changes.until(lambda: syncing.done() or self._impatient)
            if trouble := syncing.exception() if syncing.done() else "They follow in the background.":
                self._session.report.warn(f"The cell's files are not home yet. {trouble}")
        return self._take_warnings()

    def stop_waiting_for_files(self) -> None:
        self._impatient = True
        self._changes.notify()

    def send_warnings(self) -> None:
        for head in self._take_warnings():
            self.send(head)

    def _take_warnings(self) -> list[Head]:
        unread = self._session.report.unread
        return [{"kind": "notice", "text": unread.popleft()} for _ in range(len(unread))]

    def _credit(self, token: str | None, size: int) -> None:
        if token == self._token and (live := self._live()):
            self._owed += size
            if self._owed >= CREDIT_BYTES:
                live.link.note("credit", {"token": token, "size": self._owed})
                self._owed = 0

    def _forward_ack(self, *, may_wait: bool = False) -> None:
        """Alone in a packet it gets no answer, and `srun` would hold the next cell behind it for up to 40 ms."""
        self._ack_due = False
        if (live := self._live()) and live.about and live.about.journal in self._acked:
            send = live.link.note_soon if may_wait else live.link.note
            send("ack", {"seq": self._acked[live.about.journal]})

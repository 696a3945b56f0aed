"""One kernel's connection to one session: requests go out, and the box's output is published as the kernel's own."""

from __future__ import annotations

import contextlib
import json
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from ..home import Home
from ..model.api import Backlog
from ..model.cell_outputs import KINDS
from ..model.errors import GpuextError
from ..protocol import debugger as dap
from ..protocol import from_client, jupyter, records, to_client
from .box_debugger import BoxDebugger
from .cells_ahead import CellsAhead
from .comms import BoxComms
from .exchange import BACKLOG, Exchange, Result
from .hub_socket import HubSocket
from .interrupts import on_interrupt
from .kernel_internals import KernelInternals, Message, Request
from .look_ahead import LOOK_UPS


class Relay:
    """Forwards a kernel's requests to a session, and publishes what comes back."""

    def __init__(self, kernel: KernelInternals, home: Home, session: str, relay_id: str) -> None:
        self._kernel = kernel
        self.session = session
        self.id = relay_id
        self._socket = HubSocket(home, session, relay_id, self, kernel.after_output)
        self._started = False
        self._closed = False
        self._exchanges: dict[str, Exchange] = {}
        #: The user's cell in progress, which shows the hub's notices and the output of a backlog.
        self._cell: Exchange | None = None
        self._backlog: list[Backlog] = []
        self._notices: deque[str] = deque(maxlen=20)
        #: The cells behind ids that the front end does not know, for their threads' later output.
        self._parents: dict[str, Message] = {}
        self.ahead = CellsAhead(self._socket)
        self._hub_takes_queue = False
        self.comms = BoxComms(kernel)
        self.debugger = BoxDebugger(kernel, self._socket)
        #: The hub's last word, once it no longer serves this relay.
        self.dismissal: to_client.Dismissed | None = None

    def name_secrets(self, names: list[str]) -> None:
        self._socket.secret_names = names

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._socket.start()

    def close(self) -> None:
        self._closed = True
        self._socket.call_soon(self.debugger.note_away)
        self._socket.close()

    @property
    def has_ended(self) -> bool:
        return self._closed or self.dismissal is not None

    async def forward(
        self,
        request: Request,
        content: Message | None = None,
        *,
        notes: Message | None = None,
        blocking: bool = False,
    ) -> Result:
        """With `content`, that is sent in place of the request's own. `notes` are added to its metadata."""
        sent = self._to_send(request.message, content, notes)
        is_behind_cells = bool(self.ahead) and sent.type in LOOK_UPS
        if is_behind_cells or (not sent.is_cell and self._socket.is_resting):  # it is not worth a wait or a new hub
            return Result(declined=True)
        with self._exchanging(request, sent.id, is_cell=sent.is_cell, blocking=blocking) as exchange:
            self._socket.send(sent, until_end_of=exchange.id)
            if sent.is_cell and not self._kernel.is_in_subshell:
                self.ahead.last = sent.id
            return await exchange.until_result()

    async def forward_to_debugger(self, request: Request, content: Message) -> Result:
        """On the control thread, which gets no interrupt."""
        if self._socket.is_resting or self.has_ended:
            return Result(declined=True)
        sent = from_client.Request(self._kernel.plain(request.message["header"]), {}, content)
        exchange = Exchange(self._kernel, self._socket, request, sent.id, is_cell=False, blocking=False)
        self._exchanges[sent.id] = exchange
        try:
            self._socket.send(sent, until_end_of=sent.id)
            await exchange.wait(lambda: exchange.result is not None or self.has_ended)
            return exchange.result or Result(declined=True)
        finally:
            del self._exchanges[sent.id]
            self._socket.forget(sent.id)

    @property
    def can_send_ahead(self) -> bool:
        return self._hub_takes_queue and self.ahead.last is not None and not self.has_ended

    def send_ahead(self, message: Message, content: Message, notes: Message) -> None:
        self.ahead.send(message["header"]["msg_id"], self._to_send(message, content, notes))

    async def follow(self, request: Request) -> Result:
        """In the turn of a cell that was sent ahead."""
        sent = self.ahead.take(request.message["header"]["msg_id"])
        if not sent:
            return Result({"status": "aborted"})
        with self._exchanging(request, sent.id, is_cell=True, blocking=False, was_sent=True) as exchange:
            return await exchange.until_result()

    def _to_send(self, message: Message, content: Message | None, notes: Message | None) -> from_client.Request:
        header = self._kernel.plain(message["header"])
        metadata = {**self._kernel.plain(message["metadata"]), **(notes or {})}
        if content is not None and content["code"] != message["content"]["code"]:
            header["msg_id"] += f"-{secrets.token_hex(4)}"  # a cell may be sent in several parts
            metadata[jupyter.SOURCE_KEY] = jupyter.source_crc(message["content"]["code"])
        buffers = message.get("buffers") or []
        sizes = [len(buffer) for buffer in buffers]
        return from_client.Request(header, metadata, content or message["content"], sizes, b"".join(buffers))

    async def catch_up(self, request: Request, backlog: list[Backlog]) -> Result | None:
        """Show what an earlier kernel missed, and follow its cells. Returns the last one's result. Blocks."""
        cell = next((part.cell for part in backlog if part.cell), None)

        def is_over() -> bool:
            shown = all(self._socket.cursors.get(part.journal, 0) >= part.last_seq for part in backlog)
            ended = exchange.result is not None
            return (shown and (ended or not cell)) or bool(exchange.result and not exchange.result.is_from_box)

        self._backlog = backlog
        try:
            with self._exchanging(request, cell or BACKLOG, is_cell=True, blocking=True) as exchange:
                if self._started:
                    self._socket.send(from_client.Replay())
                self.start()
                await exchange.wait(is_over)
        finally:
            self._backlog = []
        return exchange.result

    @contextlib.contextmanager
    def _exchanging(
        self, request: Request, request_id: str, *, is_cell: bool, blocking: bool, was_sent: bool = False
    ) -> Iterator[Exchange]:
        exchange = Exchange(self._kernel, self._socket, request, request_id, is_cell=is_cell, blocking=blocking)
        self._exchanges[request_id] = exchange
        if request_id != request.message["header"]["msg_id"]:
            self._parents[request_id] = request.message
        if is_cell:
            self._cell = exchange
            self.show_notices(exchange.front.warn)
        if was_sent:
            self.ahead.let_through(request_id)
        if self.dismissal:
            self._dismiss(exchange, self.dismissal)

        def interrupt() -> None:
            self.ahead.last = None
            (self._cell or exchange).interrupt()

        try:
            # A widget's message may be handled in the middle of a cell, whose handler must then stay.
            with on_interrupt(interrupt) if is_cell or not self._cell else contextlib.nullcontext():
                yield exchange
        finally:
            del self._exchanges[request_id]
            if self._cell is exchange:
                self._cell = None
            exchange.front.progress("")
            self._socket.forget(request_id)

    def on_hub_message(self, message: to_client.ToClient) -> None:
        cell = self._cell
        match message:
            case to_client.Welcome():
                self._hub_takes_queue = message.takes_queue
            case to_client.Ended():
                self.ahead.in_its_turn(message.id, partial(self._end, message))
            case to_client.Notice():
                self._warn(message.text)
            case to_client.Progress() if cell:
                (cell.front.conclude if message.final else cell.front.progress)(message.text)
            case to_client.Ask() if cell:
                cell.deliver(message)
            case to_client.Away():
                self._note_away()
            case to_client.Dismissed():
                self.debugger.note_away()
                self.dismissal = message
                for exchange in list(self._exchanges.values()):
                    self._dismiss(exchange, message)

    def on_record(self, record: records.Record) -> None:
        if isinstance(record, records.Notice):
            self._warn(record.text)
        elif isinstance(record, records.Output) and record.type == dap.EVENT:
            self.debugger.on_event(json.loads(bytes(record.parts()[jupyter.CONTENT])))
        elif not jupyter.is_exec(record.id):
            self.ahead.in_its_turn(record.id, partial(self._show, record))
        elif isinstance(record, records.Output) and record.type in (*jupyter.COMM_TYPES, "update_display_data"):
            self._show(record)  # `exec` has changed a widget or a display, which may be the notebook's
        elif isinstance(record, records.Done) and record.reply and record.reply.get("ename") == "KernelDied":
            self._warn(str(record.reply["evalue"]))  # with the notebook's variables

    def _note_away(self) -> None:
        self.debugger.note_away()
        for exchange in list(self._exchanges.values()):
            if not exchange.is_cell:
                exchange.deliver(Result(declined=True))

    def _end(self, message: to_client.Ended) -> None:
        if exchange := self._exchanges.get(message.id):
            exchange.deliver(Result(message.reply, failed=message.failed, declined=message.declined))

    def _show(self, record: records.Output | records.Input | records.Done) -> None:
        exchange = self._exchanges.get(record.id)
        shows_backlog = self._cell if self._backlog else None
        match record:
            case records.Output(id=cell, type=kind) if kind in KINDS and any(cell in b.in_cells for b in self._backlog):
                pass
            case records.Output():
                with contextlib.suppress(GpuextError, KeyError, TypeError, ValueError, IndexError):  # it is malformed
                    self._publish(record, exchange or shows_backlog)
            case records.Input() if asking := exchange or shows_backlog:
                asking.deliver(record)
            case records.Done() if exchange:
                exchange.deliver(Result(record.reply, record.metadata, record.failed, is_from_box=True))
            case records.Done(failed=True, reply=reply) if reply and shows_backlog:
                shows_backlog.front.warn(reply["evalue"])

    def on_cursor_moved(self) -> None:
        cell = self._cell
        if cell and self._backlog:
            cell.look_again()

    def show_notices(self, warn: Callable[[str], None]) -> None:
        """Show the notices that arrived while no cell was running."""
        while self._notices:
            warn(self._notices.popleft())

    def _warn(self, text: str) -> None:
        cell = self._cell
        if cell:
            cell.front.warn(text)
        else:
            self._notices.append(text)

    def _publish(self, output: records.Output, exchange: Exchange | None) -> None:
        parts = self.comms.for_the_page(output) if output.type in jupyter.COMM_TYPES else output.parts()
        self._kernel.publish_raw(parts, exchange.request.message if exchange else self._parents.get(output.id))

    def _dismiss(self, exchange: Exchange, dismissal: to_client.Dismissed) -> None:
        never_ran = dismissal.detached and dismissal.last_cell not in (exchange.id, *self.ahead.request_ids)
        exchange.deliver(Result.failure(dismissal.text, never_ran=never_ran))

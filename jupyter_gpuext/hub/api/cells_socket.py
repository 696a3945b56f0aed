"""The session's WebSocket: requests come in, output goes out. `protocol/` has its messages."""

from __future__ import annotations

import contextlib
from typing import Any

from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import JupyterHandler
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from ...model.api import Event
from ...model.errors import GpuextError, NotFound
from ...protocol import from_client, to_client
from ...protocol.debugger import DebugSetup
from ...protocol.frames import MAX_BODY_BYTES
from ...protocol.jupyter import is_exec
from ...protocol.messages import encode
from ..core import Hub
from ..session.supervisor import Supervisor
from ..state.events import waiting_caller

_BAD_MESSAGE = 1007
_LONGEST_REASON = 120


class CellsSocket(WebSocketHandler, JupyterHandler):  # type: ignore[misc]
    """The connection of one notebook's relay."""

    auth_resource = "gpuext"

    def initialize(self, hub: Hub) -> None:
        self._hub = hub
        self._supervisor: Supervisor | None = None
        self._while_open = contextlib.ExitStack()

    @property
    def max_message_size(self) -> int:
        return MAX_BODY_BYTES

    async def prepare(self, **kwargs: Any) -> None:
        await super().prepare(_redirect_to_login=False)

    @ws_authenticated
    @authorized
    async def get(self, *args: Any, **kwargs: Any) -> None:
        await super().get(*args, **kwargs)

    def open(self, *args: str, **kwargs: str) -> None:
        self._name = kwargs["session"]

    async def send(self, data: bytes) -> None:
        with contextlib.suppress(WebSocketClosedError):
            await self.write_message(data, binary=True)

    def hang_up(self) -> None:
        self._supervisor = None
        self._while_open.close()
        self.close(to_client.CLOSE_STOPPING if self._hub.stopping.is_set() else None)

    def on_close(self) -> None:
        if self._supervisor:
            self._supervisor.session.output.disconnect()

    def on_message(self, message: str | bytes) -> None:
        if not self.ws_connection:  # it was under way when we closed
            return
        try:
            match from_client.read(message):
                case from_client.OtherVersion():
                    self._turn_away("The hub is of another release. Run `gpuext hub stop`, and restart this kernel.")
                case from_client.Hello() as hello:
                    self._hello(hello)
                case other if other and self._supervisor:
                    self._handle(self._supervisor, other)
        except GpuextError as error:
            self.log.warning("A client's frame was refused. %s", error)
            self.close(_BAD_MESSAGE, str(error).encode("ascii", "replace").decode()[:_LONGEST_REASON])

    def _hello(self, hello: from_client.Hello) -> None:
        try:
            record = self._hub.sessions.named(self._name)
        except NotFound:
            return self._turn_away("The hub no longer knows this session.")
        supervisor = self._hub.sessions.open(record.id)
        session = supervisor.session
        relay = hello.relay
        if relay != record.relay:
            if relay == record.detached_relay:
                last_cell, _ = session.requests.last_dispatch()
                return self._turn_away(f"The session {record.name} was detached.", detached=True, last_cell=last_cell)
            why = "has been taken over by another kernel" if session.lease or record.relay else "has ended"
            return self._turn_away(f"The session {record.name} {why}.")
        session.use_environ(hello.environ)
        session.add_secrets(hello.secrets)
        self.set_nodelay(True)  # not in `open`: tornado turns it off again when the upgrade has been sent
        self._supervisor = supervisor
        self._while_open.enter_context(self._hub.events.listening(self._on_event))
        session.output.connect(self, hello.cursors)
        session.output.send(to_client.Welcome(takes_queue=True))
        return None

    def _turn_away(self, reason: str, *, detached: bool = False, last_cell: str | None = None) -> None:
        self._send_now(to_client.Dismissed(reason, detached, last_cell))
        self.close()

    def _send_now(self, message: to_client.ToClient) -> None:
        with contextlib.suppress(WebSocketClosedError):
            self.write_message(encode(message), binary=True)

    def _handle(self, supervisor: Supervisor, message: from_client.FromClient) -> None:
        session = supervisor.session
        match message:
            case from_client.Request():
                supervisor.cells.submit(message)
                if message.is_cell:
                    self._hub.events.repeat_prompts(session.record.id)
            case DebugSetup():
                session.requests.set_up_debugger(message)
            case from_client.Behind():
                session.requests.note_behind(message)
            case from_client.Ack():
                session.output.ack(message.journal, message.seq)
            case from_client.Interrupt():
                session.requests.interrupt(message)
            case from_client.Answer():
                session.requests.answer(message)
            case from_client.Replay():
                session.output.replay_unseen()
            case from_client.PromptAnswer():
                with contextlib.suppress(NotFound):
                    self._hub.events.answer(message.prompt, message.value)

    def _on_event(self, event: Event) -> None:
        """These go straight out, as they may be about the very thing that holds up the queue."""
        session = self._supervisor and self._supervisor.session
        if not session or event.session != session.record.id:
            return
        if event.type in ("progress", "notice") and not waiting_caller():
            text = event.text or ""
            is_passing = event.type == "progress" or event.is_routine
            self._send_now(to_client.Progress(text) if is_passing else to_client.Notice(text))
        elif event.prompt and not self._hub.events.has_own_caller(event):
            self._send_now(to_client.Ask(event.prompt) if event.type == "prompt" else to_client.Answered(event.prompt))
        if event.type == "warning" and session.cell and not is_exec(session.cell):
            session.output.send_warnings()

"""The session's WebSocket: requests come in, output goes out. `docs/protocols.md` lists the frames."""

from __future__ import annotations

import contextlib
from typing import Any

import msgspec
from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import JupyterHandler
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from ..link import messages
from ..link.frames import MAX_BODY_BYTES, Frame, encode
from ..model.api import Event
from ..model.errors import GpuextError, NotFound
from .client_frames import check
from .core import Hub
from .events import waiting_caller
from .supervisor import Supervisor

_BAD_MESSAGE, _LONGEST_REASON = 1007, 120


class CellsSocket(WebSocketHandler, JupyterHandler):  # type: ignore[misc]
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
        self.close(messages.CLOSE_STOPPING if self._hub.stopping.is_set() else None)

    def on_close(self) -> None:
        if self._supervisor:
            self._supervisor.outbox.disconnect()

    def on_message(self, message: str | bytes) -> None:
        if not self.ws_connection:  # it was under way when we closed
            return
        try:
            frame = check(message)
            if frame.head["kind"] == "hello":
                self._hello(frame)
            elif self._supervisor:
                self._handle(self._supervisor, frame)
        except GpuextError as error:
            self.log.warning("A client's frame was refused. %s", error)
            self.close(_BAD_MESSAGE, str(error).encode("ascii", "replace").decode()[:_LONGEST_REASON])

    def _hello(self, frame: Frame) -> None:
        if frame.head["protocol"] != messages.PROTOCOL_VERSION:
            return self._turn_away("The hub is of another release. Run `gpuext hub stop`, and restart this kernel.")
        try:
            supervisor = self._hub.named(self._name)
        except NotFound:
            return self._turn_away("The hub no longer knows this session.")
        record, relay = supervisor.session.record, frame.head["relay"]
        if relay != record.relay:
            if relay == record.detached_relay:
                last_cell, _ = supervisor.inbox.last_dispatch()
                return self._turn_away(f"The session {record.name} was detached.", detached=True, last_cell=last_cell)
            why = "has been taken over by another kernel" if supervisor.live or record.relay else "has ended"
            return self._turn_away(f"The session {record.name} {why}.")
        supervisor.use_environ(frame.head.get("environ"))
        supervisor.session.take_secrets(frame.head.get("secrets", {}))
        self.set_nodelay(True)  # not in `open`: tornado turns it off again when the upgrade has been sent
        self._supervisor = supervisor
        self._while_open.enter_context(self._hub.events.listening(self._on_event))
        supervisor.outbox.connect(self, frame.head["cursors"])
        supervisor.outbox.send({"kind": "welcome"})
        return None

    def _turn_away(self, reason: str, *, detached: bool = False, last_cell: str | None = None) -> None:
        head = {"kind": "dismissed", "text": reason, "detached": detached, "last_cell": last_cell}
        self.write_message(encode(head), binary=True)
        self.close()

    def _handle(self, supervisor: Supervisor, frame: Frame) -> None:
        head = frame.head
        match head["kind"]:
            case "request":
                supervisor.inbox.submit(frame)
                if messages.is_user_cell(frame):
                    self._hub.events.repeat_prompts(supervisor.session.record.id)
            case "ack":
                supervisor.outbox.ack(head["journal"], head["seq"])
            case "interrupt":
                supervisor.inbox.interrupt(head["id"], head["token"])
            case "answer":
                supervisor.inbox.answer(head["question"], head["value"])
            case "replay":
                supervisor.outbox.replay_spool()
            case "prompt_answer":
                with contextlib.suppress(NotFound):
                    self._hub.events.answer(head["prompt"], head["value"])

    def _on_event(self, event: Event) -> None:
        """These go straight out, as they may be about the very thing that holds up the queue."""
        supervisor = self._supervisor
        if not supervisor or event.session != supervisor.session.record.id:
            return
        with contextlib.suppress(WebSocketClosedError):
            if event.type in ("progress", "notice") and not waiting_caller():
                self.write_message(encode({"kind": event.type, "text": event.text}), binary=True)
            elif event.type in ("prompt", "answered") and not self._hub.events.has_own_caller(event):
                self.write_message(
                    encode({"kind": event.type, "prompt": msgspec.to_builtins(event.prompt)}), binary=True
                )
        if event.type == "warning" and supervisor.cell:
            supervisor.outbox.send_warnings()

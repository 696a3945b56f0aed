"""The debugger's requests and events, which pass beside the queue of cells."""

from __future__ import annotations

import json
from collections.abc import Callable

import msgspec

from ...protocol import debugger as dap
from ...protocol.from_client import Request
from ...protocol.jupyter import CONTENT, Json
from ...protocol.records import Done
from ...system import write_atomically
from ..layout import Layout
from ..output.sender import OutputSender
from .kernel_process import KernelProcess, Message


class DebugRequests:
    """Hands them to the kernel's control channel, and knows whether a thread is paused."""

    def __init__(self, layout: Layout, output: OutputSender, end: Callable[[Done], None]) -> None:
        self._layout = layout
        self._output = output
        self._end = end
        #: Their commands, by id.
        self._unanswered: dict[str, object] = {}
        self._stop: Json | None = None

    @property
    def is_paused(self) -> bool:
        return self._stop is not None

    @property
    def is_evaluating(self) -> bool:
        return any(command in dap.EVALUATING for command in self._unanswered.values())

    def set_up(self, setup: dap.DebugSetup, kernel: KernelProcess | None) -> None:
        """A kernel also reads it before each cell."""
        try:
            write_atomically(self._layout.debug_setup, msgspec.json.encode(setup), durable=False)
        except OSError as error:
            self._output.notice(f"The breakpoints cannot be kept on the box: {error.strerror}. Free some space there.")
        if kernel:
            kernel.send_own("control", dap.REQUEST, {"command": dap.READ_SETUP})

    def send(self, request: Request, kernel: KernelProcess | None) -> None:
        if not kernel:
            return self._end(Done.failure(request.id, "GpuextError", "The box's kernel is starting. Try again."))
        self._unanswered[request.id] = request.content.get("command")
        return kernel.send("control", request.header, request.metadata, request.content)

    def on_message(self, message: Message) -> None:
        content = json.loads(bytes(message.parts[CONTENT]))
        if message.type == dap.EVENT:
            self._publish(content)
        elif message.parent in self._unanswered:
            del self._unanswered[message.parent]
            self._end(Done(message.parent, {**content, "status": "ok"}))

    def repeat_stop(self) -> None:
        """An editor is told that all goes on when the link drops, and a new one knows nothing."""
        if self._stop:
            self._publish(self._stop)

    def kernel_ended(self, why: str) -> None:
        if self._stop:
            self._publish(dap.continued(self._stop))
        while self._unanswered:
            self._end(Done.failure(self._unanswered.popitem()[0], "KernelDied", why))

    def _publish(self, event: Json) -> None:
        if event["event"] in ("stopped", "continued"):
            self._stop = event if event["event"] == "stopped" else None
        self._output.output("", dap.EVENT, [b"{}", b"{}", b"{}", json.dumps(event).encode()])

"""The relay's side of the debugger on the box: its setup goes out, and its events come back."""

from __future__ import annotations

import threading

from ..protocol import debugger as dap
from ..protocol.jupyter import Json
from .hub_socket import HubSocket
from .kernel_internals import KernelInternals

_SETUP = "debug setup"


class BoxDebugger:
    """Sees to it that the editor shows a pause only while the box can answer for it."""

    def __init__(self, kernel: KernelInternals, socket: HubSocket) -> None:
        self._kernel = kernel
        self._socket = socket
        self._lock = threading.Lock()
        self._setup = dap.DebugSetup()
        self._stop: Json | None = None
        #: The project's, which holds the only files of the laptop that a box may have the editor show.
        self.folder: str | None = None

    @property
    def paused_threads(self) -> list[int]:
        stop = self._stop
        return [stop["body"]["threadId"]] if stop else []

    def set_up(self, setup: dap.DebugSetup) -> None:
        with self._lock:
            if setup != self._setup:
                self._setup = setup
                self._socket.stand_by(setup, _SETUP)

    def on_event(self, event: Json) -> None:
        """A box may send anything, and other events, or a request, would have the editor start programs."""
        name = event["event"]
        if name == "stopped" and [int(event["body"]["threadId"])] != self.paused_threads:
            self._stop = dap.event(name, event["body"])
            self._kernel.publish_debug_event(self._stop)
        elif name == "continued":
            self.note_away()
        elif name == "output":
            self._kernel.publish_debug_event(
                dap.event(name, {"category": "console", "output": event["body"]["output"]})
            )

    def note_away(self) -> None:
        """The box tells of a pause again with each new link."""
        stop = self._stop
        self._stop = None
        if stop:
            self._kernel.publish_debug_event(dap.continued(stop))

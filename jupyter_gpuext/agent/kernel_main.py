"""The box's kernel: a stock ipykernel, plus a side channel for saving and loading variables.

The side channel is not a Jupyter message, because each of those becomes the parent of background threads' output.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from tornado.ioloop import IOLoop

from ..checkpoint.cell_context import cells
from ..checkpoint.errors import Abandoned, describe
from ..checkpoint.manifest import Manifest
from ..environment import on_import
from ..link.frames import Frame, encode, read_frame
from ..link.messages import COMM_HANDLED, COMM_TYPES, COUNT_KEY, setup_body
from ..model.errors import GpuextError, UsageError
from . import conda_magic
from .layout import Layout
from .loop_hosts import KernelHost
from .nodes.ray_gate import RayGate
from .reloader import Reloader
from .stall import breaking_stalls
from .termination import outlast_notice
from .variables import Variables, flush_open_files


class BoxKernel(IPythonKernel):
    shell: Any
    variables: Variables

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)  # type: ignore[no-untyped-call]
        for name in COMM_TYPES:
            self.shell_handlers[name] = self._reporting(self.shell_handlers[name])
        self._execute_sleep = 0  # meant to let output overtake the reply, which the agent sees to
        # IPython 9 keeps a copy of all that a cell prints, which grows without end.
        self.shell._tee = lambda channel: contextlib.nullcontext()
        self.shell.register_magic_function(_on_the_wrong_side, "cell", "local")
        for name in conda_magic.NAMES:
            self.shell.register_magic_function(conda_magic.conda_magic, "line", name)

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        if count := parent["metadata"].pop(COUNT_KEY, None):
            self._continue_at(count)
        if (body := setup_body(parent["content"]["code"])) is not None:
            parent["content"]["code"] = body
        self.variables.setup.is_next = body is not None
        await super().execute_request(stream, ident, parent)  # type: ignore[no-untyped-call]

    def _continue_at(self, count: int) -> None:
        """The notebook's count also covers the cells that ran elsewhere. `In[n]` must still be cell n."""
        self.shell.execution_count = count
        history = self.shell.history_manager
        if count < len(history.input_hist_raw):
            history.writeout_cache()
            history.db.execute("DELETE FROM history WHERE line >= ?", (count,))
        for inputs in (history.input_hist_raw, history.input_hist_parsed):
            inputs[count:] = []
            inputs += [""] * (count - len(inputs))

    def _reporting(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        """A comm message has no reply, and no idle status either if it is handled while a cell awaits."""

        async def handle(stream: Any, ident: Any, message: dict[str, Any]) -> None:
            try:
                if inspect.isawaitable(result := handler(stream, ident, message)):
                    await result
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                assert self.session
                self.session.send(self.iopub_socket, COMM_HANDLED, {}, parent=message)

        return handle


def _on_the_wrong_side(line: str, cell: str | None = None) -> None:
    """This runs on the laptop. `%gpu --help` lists the verbs."""
    raise UsageError(
        "This %gpu or %%local is inside code that runs on the box. Write it, with its %, on a line of its own, "
        "outside any block, function or cell magic."
    )


def _add_torchrun(shell: Any, variables: Variables, layout: Layout) -> None:
    @functools.wraps(_on_the_wrong_side)
    def gpu(line: str, cell: str | None = None) -> None:
        verb, *arguments = line.split(maxsplit=1) or [""]
        if cell is None or verb != "torchrun":
            return _on_the_wrong_side(line, cell)
        from .nodes.torchrun import Torchrun

        return Torchrun(shell, layout, variables.saver.environ.set_by_cells).run("".join(arguments), cell)

    shell.register_magic_function(gpu, "line_cell", "gpu")


class SideChannel:
    def __init__(self, fd: int, variables: Variables, layout: Layout) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._reader = self._socket.makefile("rb")
        self._variables, self._layout, self._has_saved = variables, layout, False

    def on_readable(self, fd: int, events: int) -> None:
        if (request := read_frame(self._reader)) is None:
            os._exit(1)  # the agent is gone, and its successor starts a kernel of its own
        try:
            reply = {"save": self._save, "load": self._load, "environ": self._change_environ}[request.head["do"]](
                request
            )
        except Abandoned:
            reply = Frame({"abandoned": True})
        except GpuextError as error:
            reply = Frame({"error": error.kind, "message": str(error)})
        except BaseException as error:
            reply = Frame({"error": "", "message": f"The kernel could not copy the variables: {describe(error)}."})
        self._socket.sendall(encode(*reply))

    def _save(self, request: Frame) -> Frame:
        if request.head["flush"]:
            flush_open_files()
        began_s = time.process_time()
        with breaking_stalls(self._layout.abandon.exists) as should_abandon:
            saved = self._variables.save(request.head["names"], should_abandon=should_abandon).encode()
        # A kernel's first checkpoint also pays for imports, which says nothing of the next.
        cpu_s, self._has_saved = (time.process_time() - began_s) * self._has_saved, True
        return Frame({"cpu_s": cpu_s}, saved)

    def _change_environ(self, request: Frame) -> Frame:
        self._variables.give_environ(request.head["change"])
        return Frame({})

    def _load(self, request: Frame) -> Frame:
        on_import.read_new_path_files()
        manifest = Manifest.decode(bytes(request.body))
        loaded = self._variables.restore(manifest) if request.head["replace"] else self._variables.add(manifest)
        return Frame({"loaded": sorted(loaded.variables), "failed": loaded.failed, "notices": loaded.notices})


def _wait_for_the_agent(iopub: Any) -> None:
    """Output that comes faster than the journal's disk takes it slows the cell, and is neither dropped nor piled up."""

    def configure() -> None:
        iopub.socket.set(zmq.XPUB_NODROP, 1)
        iopub.socket.set(zmq.SNDHWM, 50)

    iopub.schedule(configure)


def _wake_loop_on_signals() -> None:
    """Otherwise an interrupt does not end an `await` until something else stirs the event loop."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)

    def empty(fd: int, events: int) -> None:
        os.read(fd, 4096)

    IOLoop.current().add_handler(readable, empty, IOLoop.READ)


def main(connection_file: str, side_fd: str) -> None:
    layout = Layout()
    sys.path[:] = [entry for entry in sys.path if entry != str(layout.state)]
    layout.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(layout.folder)
    app = IPKernelApp.instance(kernel_class=BoxKernel)
    app.initialize(["-f", connection_file, "--HistoryManager.hist_file=:memory:"])
    on_import.install()
    shell: Any = app.shell
    shell.events.register("pre_run_cell", lambda info: on_import.read_new_path_files())
    cells.follow(shell)
    Reloader(layout.folder, layout.no_autoreload.exists).install(shell)
    variables = BoxKernel.variables = Variables(shell, layout)
    RayGate(layout).install()
    _add_torchrun(shell, variables, layout)
    side = SideChannel(int(side_fd), variables, layout)
    KernelHost(shell, variables, layout).install()
    outlast_notice(layout.notice)
    _wait_for_the_agent(app.iopub_thread)
    IOLoop.current().add_handler(int(side_fd), side.on_readable, IOLoop.READ)
    _wake_loop_on_signals()
    app.start()


if __name__ == "__main__":
    main(*sys.argv[1:])

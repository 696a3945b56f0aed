"""The editor's debugger in the box's kernel. Nothing is started until a cell asks for it."""

from __future__ import annotations

import asyncio
import contextlib
import linecache
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import msgspec

from ...checkpoint import debugging
from ...checkpoint.storage.errors import describe
from ...model.errors import GpuextError
from ...protocol import debugger as dap
from ...protocol.debugger import DebugSetup
from ...protocol.jupyter import Json
from ...system import read_marker
from ..layout import Layout
from .laptop_paths import LaptopPaths
from .pydevd_link import PydevdLink, drop_own_frames

_ANSWER_S = 30
#: ipykernel answers these by itself, unless a thread is paused.
_ANY_TIME = ("inspectVariables", "richInspectVariables", "variables", "modules", "source")
_WHILE_ON = (
    *("continue", "next", "stepIn", "stepInTargets", "stepOut", "pause", "goto", "gotoTargets", "threads"),
    *("stackTrace", "scopes", "completions", "exceptionInfo", *dap.EVALUATING),
)


class BoxDebugger:
    """Holds pydevd to the editor's setup. It takes the place of the client in ipykernel's own debugger."""

    def __init__(self, kernel: Any, layout: Layout) -> None:
        self._kernel = kernel
        self._layout = layout
        self._paths = LaptopPaths(layout)
        #: None where debugpy is missing.
        self._stock = getattr(kernel, "debugger", None)
        #: A step passes over these, as it does in ipykernel 7.
        self._kernels_modules = list(sys.modules.values())
        self._link: PydevdLink | None = None
        self._applied = DebugSetup()
        self._applying = threading.Lock()
        self._stop: Json | None = None

    @contextlib.contextmanager
    def cell(self, *, is_debugged: bool) -> Iterator[None]:
        """Only the cell's own statements are traced. A checkpoint between cells so never waits at a breakpoint."""
        if is_debugged or self._link:
            self._apply(self._wanted() if is_debugged else DebugSetup())
        if not self._applied.is_on:
            yield
            return
        shell = self._kernel.shell
        run = shell.run_ast_nodes
        show = shell.showtraceback

        def show_users_part(*arguments: Any, **options: Any) -> None:
            with debugging.untraced():
                drop_own_frames(sys.exc_info()[2])
                show(*arguments, **options)

        async def run_traced(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            del shell.run_ast_nodes  # a magic may run a cell within the cell
            debugging.trace(True)
            try:
                return await run(*arguments, **options)
            finally:
                debugging.trace(False)
                shell.run_ast_nodes = run_traced

        shell.run_ast_nodes = run_traced
        shell.showtraceback = show_users_part
        handler = signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            del shell.run_ast_nodes, shell.showtraceback
            assert self._link
            self._link.resume(threading.main_thread())

    async def answer(self, request: Json) -> Json:
        """On the control thread."""
        try:
            return await self._answer(request)
        except Exception as error:
            return dap.refusal(request, f"The box's debugger could not answer: {describe(error)}.")

    async def send_dap_request(self, request: Json) -> Json:
        """ipykernel calls this."""
        assert self._link
        return await asyncio.wrap_future(self._link.send(request["command"], request.get("arguments")))

    async def _answer(self, request: Json) -> Json:
        command = request["command"]
        if command == dap.READ_SETUP:
            if self._link:
                self._apply(self._wanted())
            return dap.response(request)
        if not self._stock or command not in (*_ANY_TIME, *(_WHILE_ON if self._applied.is_on else ())):
            return dap.refusal(request, f"The box's debugger cannot answer `{command}` now. Run a cell first.")
        if source := request.get("arguments", {}).get("source"):
            if digest := dap.digest_in_name(source["path"]):
                text = _text_of_cell(digest)
                return dap.response(request, {"content": text}) if text else dap.refusal(request, "No such cell ran.")
            source["path"] = self._paths.on_box(source["path"])
        handler = getattr(self._stock, command) if command in (*_ANY_TIME, "copyToGlobals") else self.send_dap_request
        if command == "stackTrace":
            return self._as_on_laptop(await handler({**request, "arguments": _whole(request["arguments"])}), request)
        reply = await handler(request)
        for module in reply["body"]["modules"] if command == "modules" else ():
            module["path"] = self._paths.on_laptop(module["path"]) or module["path"]
        return {**dap.response(request), **reply, "request_seq": request.get("seq"), "command": command}

    def _as_on_laptop(self, reply: Json, request: Json) -> Json:
        """Without the kernel's frames, which lie beneath the cell's."""
        frames = reply.get("body", {}).get("stackFrames", [])
        of_cells = [index for index, frame in enumerate(frames) if dap.digest_in_name(frame["source"]["path"])]
        if of_cells and any(frames[index]["name"].startswith("<") for index in of_cells):
            del frames[of_cells[-1] + 1 :]
        for frame in frames:
            path = frame["source"]["path"]
            if digest := dap.digest_in_name(path):
                frame["line"] -= dap.blank_lines_before(_text_of_cell(digest))
                frame["source"] = {"path": path}
            elif on_laptop := self._paths.on_laptop(path):
                frame["source"] = {"path": on_laptop}
            else:
                reference = dap.source_reference(path)
                frame["source"] = {"path": path, "name": os.path.basename(path), "sourceReference": reference}
        wanted = frames[request["arguments"].get("startFrame") or 0 :][: request["arguments"].get("levels") or None]
        return {**reply, "request_seq": request.get("seq"), "body": {"stackFrames": wanted, "totalFrames": len(frames)}}

    def _wanted(self) -> DebugSetup:
        return msgspec.convert(read_marker(self._layout.debug_setup) or {}, DebugSetup)

    def _apply(self, setup: DebugSetup) -> None:
        """All of it each time, since a file may have arrived or changed."""
        with self._applying:
            try:
                if setup.is_on:
                    self._switch_on(setup)
                elif self._applied.is_on:
                    self._call("disconnect", {})
                self._applied = setup
            except Exception as error:
                why = str(error) if isinstance(error, GpuextError) else f"{describe(error)}. Upgrade debugpy."
                print(f"No breakpoint holds, as the debugger did not start on the box. {why}", file=sys.stderr)

    def _switch_on(self, setup: DebugSetup) -> None:
        if not self._stock:
            raise GpuextError("Its Python lacks debugpy. Run `%pip install debugpy`, and then `%gpu sleep`.")
        if not self._link:
            self._link = PydevdLink(self._on_event)
            self._stock.debugpy_client = self
        before = self._applied
        if not before.is_on or before.just_my_code != setup.just_my_code:
            files = (object.__getattribute__(module, "__dict__").get("__file__") for module in self._modules())
            rules = [{"path": file, "include": False} for file in files if isinstance(file, str)]
            self._call("initialize", {"adapterID": "gpuext"})
            self._call("attach", {"justMyCode": setup.just_my_code, "rules": rules})
            self._call("configurationDone", {})
        for path, points in {**{path: [] for path in before.breakpoints}, **setup.breakpoints}.items():
            digest = dap.digest_in_name(path)
            shift = dap.blank_lines_before(_text_of_cell(digest)) if digest else 0
            moved = [{**point, "line": point["line"] + shift} for point in points]
            self._call("setBreakpoints", {"source": {"path": self._paths.on_box(path)}, "breakpoints": moved})
        for command, arguments in setup.other_breakpoints.items():
            self._call(command, arguments)

    def _modules(self) -> list[object]:
        return [module for module in self._kernels_modules if isinstance(module, type(sys))]

    def _call(self, command: str, arguments: Json) -> None:
        assert self._link
        self._link.send(command, arguments).result(_ANSWER_S)

    def _on_event(self, event: Json) -> None:
        assert self._stock
        if event["event"] == "stopped":
            event["body"].pop("hitBreakpointIds", None)  # the editor has the laptop's
            self._stop = event
            self._stock.stopped_threads = {event["body"]["threadId"]}
        elif event["event"] == "continued":
            self._stop = None
            self._stock.stopped_threads = set()
        elif event["event"] != "output" or event["body"].get("category") not in ("stdout", "stderr", "console"):
            return
        self._kernel.session.send(self._kernel.iopub_socket, dap.EVENT, event)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        """pydevd does not expect it in a paused thread, and would leave the others paused."""
        __tracebackhide__ = True
        is_evaluating = any(one.f_code.co_name == "do_it" for one, _ in traceback.walk_stack(frame))
        if self._link and (stop := self._stop) and not is_evaluating:  # then it ends only that
            debugging.trace(False)
            self._link.resume()
            self._on_event(dap.continued(stop))
        raise KeyboardInterrupt


def _whole(arguments: Json) -> Json:
    return {name: value for name, value in arguments.items() if name not in ("startFrame", "levels")}


def _text_of_cell(digest: str) -> str:
    """As it was compiled, here or in an earlier kernel. One on the laptop keeps blank lines while it debugs."""
    found = [entry for name, entry in list(linecache.cache.items()) if dap.digest_in_file(name) == digest]
    return "".join(found[-1][2]) if found and len(found[-1]) == 4 else ""

"""The editor's debugger: keeps what the user has set, and sends each question to where the code runs."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from ..link.tasks import Tasks
from ..model.text import printable
from ..protocol import debugger as dap
from ..protocol.jupyter import Json
from .debug_sources import DebugSources
from .kernel_internals import KernelInternals, Request
from .laptop_debugger import LaptopDebugger
from .relay import Relay

_OTHER_BREAKPOINTS = ("setExceptionBreakpoints", "setFunctionBreakpoints")
_SETTING = ("initialize", "attach", "configurationDone", "dumpCell", "setBreakpoints", "disconnect")
_CAPABILITIES = {
    **dict.fromkeys(
        (
            *("supportsConfigurationDoneRequest", "supportsConditionalBreakpoints", "supportsFunctionBreakpoints"),
            *("supportsHitConditionalBreakpoints", "supportsLogPoints", "supportsEvaluateForHovers"),
            *("supportsSetVariable", "supportsSetExpression", "supportsValueFormattingOptions"),
            *("supportsCompletionsRequest", "supportsModulesRequest", "supportsExceptionInfoRequest"),
            *("supportsDelayedStackTraceLoading", "supportsStepInTargetsRequest", "supportsClipboardContext"),
        ),
        True,
    ),
    "exceptionBreakpointFilters": [
        {"filter": "raised", "label": "Raised Exceptions", "default": False},
        {"filter": "uncaught", "label": "Uncaught Exceptions", "default": True},
        {"filter": "userUnhandled", "label": "User Uncaught Exceptions", "default": False},
    ],
}
_NO_BOX = "The session has no box that answers at the moment. Run a cell to get one."


class Debugger:
    """What the editor sets is answered here, so it needs no box and outlives each. It runs on the control thread."""

    def __init__(
        self, kernel: KernelInternals, laptop: LaptopDebugger, sources: DebugSources, relay: Callable[[], Relay | None]
    ) -> None:
        self._kernel = kernel
        self._laptop = laptop
        self._sources = sources
        self._relay = relay
        self._tasks = Tasks()
        #: The arguments of the last request of each kind that still holds, in their order.
        self._set: dict[str, Json] = {}
        self._breakpoints: dict[str, list[Json]] = {}
        self._breakpoint_ids = itertools.count(1)
        self._is_laptops_turn = False
        self._variables: list[Json] = []
        self._laptops_modules: set[str] = set()
        self._listing = asyncio.Lock()
        self._next_list: asyncio.Task[Json] | None = None
        if kernel.debugger:
            kernel.route_debugger(self._handle)

    @property
    def is_on(self) -> bool:
        return "initialize" in self._set or self._laptop.is_started

    def tell_box(self) -> None:
        """Before each cell, and after each change. The relay drops a repeat."""
        self._adopt()
        if relay := self._relay():
            relay.debugger.set_up(self._setup())

    def before_request(self) -> None:
        """On the main thread."""
        self._laptop.trace(not self._relay())

    @contextlib.contextmanager
    def running_here(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Around the user's code on the laptop."""
        if not self.is_on or self._kernel.is_in_subshell:
            yield
            return
        try:
            if not self._laptop.is_started:
                self._laptop.start(self._requests_so_far())
        except Exception as error:
            warn(f"No breakpoint holds, as the debugger did not start on the laptop: {error!r}. Restart the kernel.")
        self._is_laptops_turn = True
        self._laptop.trace(True)
        try:
            yield
        finally:
            self._is_laptops_turn = False
            self.before_request()

    async def _handle(self, request: Request) -> None:
        """The kernel takes one control request at a time, so none waits here for the box."""
        relay = self._relay()
        content = request.message["content"]
        is_here = content.get("command") in (*_SETTING, *_OTHER_BREAKPOINTS, "debugInfo")
        if relay and not (is_here or self._is_laptops_turn or self._laptop.is_paused):
            self._tasks.spawn(self._reply(request, relay))
        else:
            await self._reply(request, None)

    async def _reply(self, request: Request, relay: Relay | None) -> None:
        content = {"seq": 0, "arguments": {}, **request.message["content"]}
        try:
            reply = await (self._ask_box(relay, request, content) if relay else self._answer(content))
        except (AttributeError, LookupError, TypeError, ValueError, OSError) as error:
            reply = dap.refusal(content, f"The debugger's request or its answer is malformed: {error!r}.")
        self._kernel.reply(request, {**reply, "request_seq": content["seq"]})

    async def _answer(self, request: Json) -> Json:
        command = request["command"]
        self._adopt()
        if command == "debugInfo":
            return self._with_state(await self._laptop.ask(request))
        if command not in (*_SETTING, *_OTHER_BREAKPOINTS):
            return self._source(request) or await self._laptop.ask(request)
        is_laptops = self._laptop.is_started or not (self._relay() or self.is_on)
        if command != "initialize" and command != "disconnect" and not self.is_on:
            return dap.refusal(request, "The debugger is off. Switch it on first.")
        reply = dap.response(request, self._note(command, dict(request["arguments"])))
        if is_laptops:
            reply = await self._laptop.ask(request)
            if not self._laptop.is_started:
                self._set.clear()
        elif name := {"attach": "initialized", "disconnect": "terminated"}.get(command):
            self._kernel.publish_debug_event(dap.event(name))
        self.tell_box()
        return reply

    def _note(self, command: str, arguments: Json) -> Json:
        """Returns the body of the response."""
        if command == "dumpCell":
            return {"sourcePath": self._sources.add_cell(arguments["code"])}
        if command == "setBreakpoints":
            path = arguments["source"]["path"]
            given = [{**point, "line": int(point["line"])} for point in arguments.get("breakpoints") or []]
            points = self._sources.on_lines_of_code(path, given)
            self._breakpoints = {**self._breakpoints, path: points}
            return {"breakpoints": [self._verified(line=one["line"], source={"path": path}) for one in points]}
        if command == "disconnect":
            self._set = {}
            self._breakpoints = {}
            self._sources.cells = {}
        elif command != "configurationDone":
            self._set = {**self._set, command: arguments}
        if command == "setFunctionBreakpoints":
            return {"breakpoints": [self._verified() for _ in arguments["breakpoints"]]}
        return _CAPABILITIES if command == "initialize" else {}

    def _verified(self, **about: object) -> Json:
        return {"verified": True, "id": next(self._breakpoint_ids), **about}

    def _adopt(self) -> None:
        """The debugger was switched on before the first `%gpu`, so only ipykernel has heard of it."""
        if self._laptop.is_started and "initialize" not in self._set:
            self._set = {"initialize": {}, "setExceptionBreakpoints": {"filters": self._laptop.exception_filters}}
            self._breakpoints = self._laptop.breakpoints
            for path in filter(dap.digest_in_file, self._breakpoints):
                with contextlib.suppress(OSError, ValueError):
                    self._sources.cells[path] = Path(path).read_text("utf-8")

    def _setup(self) -> dap.DebugSetup:
        given = self._set
        if "initialize" not in given:
            return dap.DebugSetup()
        return dap.DebugSetup(
            is_on=True,
            just_my_code=bool(given.get("attach", {}).get("justMyCode", self._laptop.just_my_code)),
            breakpoints=self._sources.breakpoints_on_box(self._breakpoints),
            other_breakpoints={command: given[command] for command in _OTHER_BREAKPOINTS if command in given},
        )

    def _requests_so_far(self) -> list[Json]:
        requests = list({"initialize": {}, "attach": {}, **self._set}.items())
        requests += [("dumpCell", {"code": code}) for code in list(self._sources.cells.values())]
        for path, points in self._breakpoints.items():
            requests.append(("setBreakpoints", {"source": {"path": path}, "breakpoints": points}))
        return [
            {"seq": number, "type": "request", "command": command, "arguments": dict(arguments)}
            for number, (command, arguments) in enumerate(requests, 1)
        ]

    def _with_state(self, info: Json) -> Json:
        relay = self._relay()
        body = info["body"]
        body["isStarted"] = self.is_on
        body["breakpoints"] = [{"source": path, "breakpoints": points} for path, points in self._breakpoints.items()]
        body["stoppedThreads"] = body["stoppedThreads"] or (relay.debugger.paused_threads if relay else [])
        return info

    def _source(self, request: Json) -> Json | None:
        text = self._sources.text_of(request["arguments"]["source"]["path"]) if request["command"] == "source" else None
        return None if text is None else dap.response(request, {"content": text})

    async def _ask_box(self, relay: Relay, request: Request, content: Json) -> Json:
        command = content["command"]
        if command == "inspectVariables":
            self._next_list = self._next_list or self._tasks.spawn(self._list_variables(relay, request, content))
            return await self._next_list
        if command == "source":
            return await self._source_from_box(relay, request, content)
        reply = await self._forward(relay, request, content)
        if command == "modules" and not reply["success"]:
            reply = await self._laptop.ask(content)
            self._laptops_modules = {module["path"] for module in reply["body"]["modules"]}
        elif command == "stackTrace":
            self._sources.show_on_laptop(reply["body"]["stackFrames"], relay.debugger.folder)
        return reply

    async def _source_from_box(self, relay: Relay, request: Request, content: Json) -> Json:
        """A box may have named the path, so the laptop looks at it only if it is known to be the user's choice."""
        path = content["arguments"]["source"]["path"]
        is_own = self._sources.is_users(path, relay.debugger.folder)
        if is_own and dap.digest_in_file(path) and (known := self._source(content)):
            return known
        source = {"path": self._sources.name_on_box(path) if is_own else path}
        reply = await self._forward(relay, request, {**content, "arguments": {"source": source}})
        if not reply["success"] and (is_own or path in self._laptops_modules):
            return self._source(content) or reply
        return reply

    async def _list_variables(self, relay: Relay, request: Request, content: Json) -> Json:
        """JupyterLab asks after each piece of output. All that ask during one round trip share the next."""
        async with self._listing:
            self._next_list = None
            reply = await self._forward(relay, request, content)
        if not reply["success"]:  # the checkpoint has these, though nothing can look inside them
            return dap.response(content, {"variables": [{**one, "variablesReference": 0} for one in self._variables]})
        self._variables = reply["body"]["variables"]
        return reply

    async def _forward(self, relay: Relay, request: Request, content: Json) -> Json:
        done = await relay.forward_to_debugger(request, content)
        if done.reply is None:
            return dap.refusal(content, _NO_BOX)
        # Only the body is the box's. VS Code would carry out a request in its place, and makes links in a message.
        if done.failed or not done.reply.get("success"):
            why = done.reply["evalue"] if done.failed else done.reply.get("message", "The box's debugger refused.")
            return dap.refusal(content, printable(why).replace("](", "] ("))
        return dap.response(content, done.reply.get("body"))

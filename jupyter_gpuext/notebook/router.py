"""Decides, for each message that the kernel gets, whether the laptop or the box handles it."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator

from ..cli.front import Front
from ..model import hints
from ..model.errors import GpuextError, Refused
from ..model.text import printable
from ..protocol import jupyter
from ..protocol.debugger import DEBUGGED_KEY
from . import editor_code, segments
from .cell_front import CellFront
from .debug_sources import DebugSources, digest_of, file_of, real_path
from .debugger import Debugger
from .earlier_session import EarlierSession
from .exchange import Result, run_blocking
from .interrupts import as_usual, holding_interrupts, on_interrupt
from .kernel_internals import KernelInternals, Message, Request
from .laptop_debugger import LaptopDebugger
from .relay import Relay
from .run_all import RunAll
from .segments import Segment

_MAY_HOLD_COMMAND = re.compile(r"%gpu|_magic\(.gpu")
_MAY_READ_HISTORY = re.compile(
    r"\b(In|_i|_ii|_iii|_ih|_i[0-9]+)\b|hist|rerun|recall|%(rep|save|macro|notebook|edit|load)\b"
)
#: A front end asks for the comms of this target to learn whether the kernel is attached, and to which session.
SESSION_TARGET = "gpuext.session"
#: In place of a session: it has ended or was taken over, and the next cell is going to say so.
DISMISSED = "dismissed"
_ATTACHES = re.compile(r"_magic\(.gpu., .\s*(attach|down|detach)\b")


class Router:
    """Replaces the kernel's message handlers, and hands each request to the relay or back to the kernel."""

    def __init__(
        self, kernel: KernelInternals, earlier: EarlierSession, fetch_variables: Callable[[str, CellFront], None]
    ) -> None:
        """`fetch_variables` completes a `detach` that was asked for somewhere else."""
        self._kernel = kernel
        self._earlier = earlier
        self._fetch_variables = fetch_variables
        self._placement_is_decided = False
        self.relay: Relay | None = None
        #: While the widget attaches or detaches: that verb, and how to call it off.
        self.moving: tuple[str, Callable[[], None]] | None = None
        self._running_here = 0
        #: The cells that went to a box, by count. The others may hold what no box should see.
        self._sent: dict[int, str] = {}
        self._run_all = RunAll(kernel, self._parts_of, self._notes_for)
        kernel.route("execute_request", self._execute)
        kernel.route("complete_request", self._look_up)
        kernel.route("inspect_request", self._look_up)
        kernel.route("comm_info_request", self._comm_info)
        for msg_type in jupyter.COMM_TYPES:
            kernel.route(msg_type, self._comm)
        sources = DebugSources(kernel.shell.transform_cell, self._parts_of, lambda: list(self._sent.values()))
        self._debugger = Debugger(kernel, LaptopDebugger(kernel), sources, lambda: self.relay)

    @property
    def attached(self) -> Relay | None:
        return self.relay if self.relay and not self.relay.dismissal else None

    def use(self, relay: Relay | None) -> None:
        if self.relay and self.relay is not relay:
            self.relay.close()
        self.relay = relay
        self._earlier.dismiss()

    @contextlib.contextmanager
    def holding_cells(self, verb: str, cancel: Callable[[], None]) -> Iterator[None]:
        """For an `attach` or a `detach` that no cell runs. One that ran meanwhile would leave its variables behind."""
        self.moving = (verb, cancel)
        try:
            if self._running_here:
                raise Refused(f"A cell is running. Interrupt it, or {verb} when it has ended.", hint=hints.again())
            yield
        finally:
            self.moving = None

    def take_over_cell(self, front: Front) -> None:
        """`attach` has just run inside an ordinary local cell, whose remaining statements belong on the box."""
        request = self._kernel.current_request()
        line = self._kernel.running_line()
        content = request.message["content"]
        if self._placement_is_decided or line is None or segments.local_body(content["code"]) is not None:
            return
        source = self._kernel.shell.transform_cell(content["code"])
        if not segments.is_command_at(source, line):
            front.warn(
                "The rest of the statement around this `attach` runs on the laptop. The next one runs on the box."
            )
        rest = segments.split(source, after_line=line)
        if not rest:
            return

        def run_rest(reply: Message) -> None:
            if reply["status"] == "ok":
                count = reply["execution_count"]
                self._debugger.before_request()
                with holding_interrupts():
                    reply.update(run_blocking(self._run(request, rest, count, blocking=True))[0], execution_count=count)

        self._kernel.divert_rest_of_cell(run_rest)

    async def _execute(self, request: Request) -> None:
        is_cell = jupyter.is_by_user(request.message["content"])
        self._debugger.before_request()
        if is_cell and (move := self.moving):
            verb, cancel = move
            with on_interrupt(cancel):
                while self.moving is move:
                    await asyncio.sleep(0.02)
            if verb == "attach" and not self.attached:
                return self._refuse(request, "The notebook was not attached, so this cell did not run.")
        if is_cell and not _is_from_editor(request.message):
            self._earlier.dismiss()
        if is_cell and self._earlier.is_pending and self._needs_a_place(request.message["content"]["code"]):
            front = CellFront(self._kernel, request)
            try:
                self._earlier.before_cell(front)
            except (GpuextError, KeyboardInterrupt) as error:
                return self._refuse(request, str(error) or "Interrupted.")
            finally:
                front.progress("")
        self._running_here += is_cell
        try:
            return await self._place(request)
        finally:
            self._running_here -= is_cell

    def _needs_a_place(self, code: str) -> bool:
        """Whether the cell has code for the session, and does not itself say where that is."""
        parts = self._parts_of(code) if code.strip() else []
        says_where = any(part.is_command and _ATTACHES.search(part.code) for part in parts)
        return not says_where and not all(part.is_command for part in parts)

    def _refuse(self, request: Request, text: str) -> None:
        reply = self._failed(request, text)
        self._kernel.reply(request, {**reply, "execution_count": self._kernel.shell.execution_count - 1})
        self._kernel.abort_queued_cells(request)

    async def _place(self, request: Request) -> None:
        kernel = self._kernel
        content = request.message["content"]
        code = content["code"]
        body = segments.local_body(code)
        if body is not None:
            with self._keeping_local(), self._laptops_turn(content), self._running_on_laptop(request):
                return await self._run_body(request, body)
        if not jupyter.is_by_user(content) and self._debugger.is_on and editor_code.is_needless(code):
            content["code"] = ""
            return await kernel.handle_locally(request)
        if not jupyter.is_by_user(content) and editor_code.is_for_laptop(code):
            return await kernel.handle_locally(request)
        if not self.relay:
            with self._running_on_laptop(request):
                return await kernel.handle_locally(request)
        parts = self._parts_of(code)
        if all(part.is_command for part in parts):
            with self._laptops_turn(content):
                return await kernel.handle_locally(request)
        with holding_interrupts():
            return await self._answer(request, parts)

    async def _run_body(self, request: Request, body: str) -> None:
        """Of a `%%local` cell. The editor's breakpoints have the name and the lines of the whole cell."""
        content = request.message["content"]
        cell = content["code"]
        content["code"] = body
        with contextlib.ExitStack() as meanwhile:
            if self._debugger.is_on and not body.lstrip().startswith("%%"):
                content["code"] = "\n" * cell[: len(cell) - len(body)].count("\n") + body
                meanwhile.enter_context(self._kernel.naming(content["code"], file_of(digest_of(cell))))
            await self._kernel.handle_locally(request)

    def _running_on_laptop(self, request: Request) -> contextlib.AbstractContextManager[None]:
        if not self._debugger.is_on or not jupyter.is_by_user(request.message["content"]):
            return contextlib.nullcontext()
        return self._debugger.running_here(CellFront(self._kernel, request).warn)

    def _parts_of(self, code: str) -> list[Segment]:
        """A `%%local` cell has none."""
        if segments.local_body(code) is not None:
            return []
        may_hold_command = _MAY_HOLD_COMMAND.search(code) and not jupyter.is_cell_magic_of_box(code)
        parts = segments.split(self._kernel.shell.transform_cell(code)) if may_hold_command else []
        return parts if any(part.is_command for part in parts) else [Segment(code, is_command=False)]

    @contextlib.contextmanager
    def _laptops_turn(self, content: Message) -> Iterator[None]:
        relay = self.attached if jupyter.is_by_user(content) and not self._kernel.is_in_subshell else None
        if relay:
            self._run_all.note_laptops_turn(relay)
        yield
        if relay and self._kernel.is_aborting:
            self._run_all.note_laptops_turn(relay)

    async def _answer(self, request: Request, parts: list[Segment]) -> None:
        kernel = self._kernel
        content = request.message["content"]
        code = request.message["content"]["code"]
        silent = content.get("silent", False)
        count = kernel.shell.execution_count
        if not silent:
            kernel.publish("execute_input", {"code": code, "execution_count": count}, request.message)
        if jupyter.is_by_user(content) and code.strip():
            kernel.count_cell(code)
        reply, metadata = await self._run(request, parts, count, blocking=False)
        reply["execution_count"] = kernel.shell.execution_count - 1
        kernel.reply(request, reply, {**metadata, "status": reply["status"]})
        if reply["status"] == "aborted" or (
            reply["status"] == "error" and not silent and jupyter.stops_on_error(content)
        ):
            kernel.abort_queued_cells(request)
            if self.relay and not kernel.is_in_subshell:
                self.relay.ahead.give_up()

    @contextlib.contextmanager
    def _keeping_local(self) -> Iterator[None]:
        self._placement_is_decided = True
        try:
            yield
        finally:
            self._placement_is_decided = False

    async def _run(
        self, request: Request, parts: list[Segment], count: int, *, blocking: bool
    ) -> tuple[Message, Message]:
        """Returns the last reply, with every part's payloads, and its metadata."""
        content = request.message["content"]
        payloads = []
        reply: Message = {}
        metadata: Message = {}
        for index, part in enumerate(parts):
            done = None if part.is_command else await self._run_on_box(request, parts[index:], count, blocking=blocking)
            if done and not done.never_ran:
                reply = self._reply_of(request, done)
                metadata = done.metadata or {}
            else:
                with self._laptops_turn(content):
                    reply = await self._run_here(request, part)
            payloads += reply.get("payload", [])
            if reply["status"] != "ok":
                break
        return {"user_expressions": {}, **reply, "payload": payloads}, metadata

    async def _run_on_box(self, request: Request, parts: list[Segment], count: int, *, blocking: bool) -> Result | None:
        """The first of the parts. None if the notebook is not attached."""
        content = request.message["content"]
        relay = self.relay
        was_sent = relay is not None and request.message["header"]["msg_id"] in relay.ahead
        if not relay or not (was_sent or self.attached):
            return None
        with contextlib.ExitStack() as meanwhile:
            if jupyter.is_by_user(content) and not blocking and not self._kernel.is_in_subshell:
                meanwhile.enter_context(self._run_all.sending(relay, parts[1:], is_planned=was_sent))
            if was_sent:
                return await relay.follow(request)
            notes = self._notes_for(content, count)
            return await relay.forward(request, {**content, "code": parts[0].code}, notes=notes, blocking=blocking)

    def _notes_for(self, content: Message, count: int) -> Message:
        """A new box lacks the earlier cells. It gets them when it may need them, which spares the checkpoints."""
        notes: Message = {jupyter.COUNT_KEY: count}
        if files := editor_code.file_variables(self._kernel.shell.user_ns):
            notes[jupyter.FILES_KEY] = {name: real_path(path) for name, path in files.items()}
        if self._debugger.is_on:
            self._debugger.tell_box()
            notes[DEBUGGED_KEY] = True
        if jupyter.is_by_user(content) and content["code"].strip():
            if _MAY_READ_HISTORY.search(content["code"]):
                notes[jupyter.HISTORY_KEY] = [self._sent.get(earlier, "") for earlier in range(count)]
            self._sent[count] = content["code"]
        return notes

    async def _run_here(self, request: Request, part: Segment) -> Message:
        try:
            with on_interrupt(as_usual):
                if not part.is_command and self.relay and (refusal := self._leave(request)):
                    return self._failed(request, refusal)
                debugged = contextlib.nullcontext() if part.is_command else self._running_on_laptop(request)
                with self._keeping_local(), debugged:
                    return await self._kernel.run_locally(part.code, request.message["content"])
        except KeyboardInterrupt:
            return self._failed(request, "Interrupted.", "KeyboardInterrupt")

    def _reply_of(self, request: Request, done: Result) -> Message:
        if done.declined:
            return jupyter.error_reply("GpuextError", "The session has no box at the moment. Run a cell to get one.")
        if done.reply is None:
            return self._failed(request, "The box ended this cell without a reply. Run it again.")
        if done.failed:
            return self._failed(request, done.reply["evalue"], done.reply["ename"])
        return dict(done.reply)

    def _failed(self, request: Request, text: str, name: str = "GpuextError") -> Message:
        reply = jupyter.error_reply(name, printable(text))
        self._kernel.publish("error", {key: reply[key] for key in ("ename", "evalue", "traceback")}, request.message)
        return reply

    def _leave(self, request: Request) -> str | None:
        """The session went away under us. Returns why this cell must not simply run on the laptop, if so."""
        relay = self.relay
        content = request.message["content"]
        assert relay and relay.dismissal
        reason = relay.dismissal.text
        if not jupyter.is_by_user(content):
            return reason  # the user has yet to be told
        if not relay.dismissal.detached:
            self.use(None)
            return f"{reason} This cell did not run. Run `%gpu attach` to go on, or run it again to use the laptop."
        front = CellFront(self._kernel, request)
        front.warn(f"{reason} Cells run on the laptop again.")
        try:
            self._fetch_variables(relay.session, front)  # after an interrupt, the next cell tries again
        except GpuextError as error:
            self.use(None)
            return str(error)
        finally:
            front.progress("")
        self.use(None)
        return None

    async def _look_up(self, request: Request) -> None:
        """Completion and inspection. Without a box the laptop answers, since typing must not rent one."""
        code = request.message["content"].get("code", "")
        relay = self.attached
        if relay and segments.local_body(code) is None and not code.startswith("%gpu"):
            done = await relay.forward(request)
            if done.reply is not None and done.metadata is not None:
                return self._kernel.reply(request, done.reply, done.metadata)
        return await self._kernel.handle_locally(request)

    async def _comm_info(self, request: Request) -> None:
        target = request.message["content"].get("target_name")
        relay = self.attached
        comms = self._kernel.comms(target)
        if target == SESSION_TARGET:
            about = {"target_name": target, "is_new_kernel": not self.relay}
            comms |= dict.fromkeys(filter(None, [self._session_of_next_cell()]), about)
        elif relay:
            comms |= ((await relay.forward(request)).reply or {}).get("comms", {})
        self._kernel.reply(request, {"status": "ok", "comms": comms})

    def _session_of_next_cell(self) -> str | None:
        if not self.relay:
            return info.id if (info := self._earlier.next_session()) else None
        dismissal = self.relay.dismissal
        return self.relay.session if not dismissal else None if dismissal.detached else DISMISSED

    async def _comm(self, request: Request) -> None:
        relay = self.attached
        content = request.message["content"]
        opens = request.message["header"]["msg_type"] == "comm_open"
        if opens:
            # A reloaded page asks one kernel for all its widgets, so the side that has them answers.
            box_has_comms = relay and relay.comms.were_used
            is_local = self._kernel.has_comm_target(content.get("target_name", "")) and not box_has_comms
        else:
            comm_id = content.get("comm_id", "")
            is_local = self._kernel.owns_comm(comm_id) and not (relay and comm_id in relay.comms)
        if relay and not is_local:
            done = await relay.forward(request)
            if not (opens and done.declined):
                return
            relay.comms.forget_page()
        await self._kernel.handle_locally(request)


def _is_from_editor(message: Message) -> bool:
    """nbconvert and its like also tell a kernel its notebook, but nobody there has asked for a box."""
    return bool(message["content"].get("allow_stdin") or "cellId" in message["metadata"])

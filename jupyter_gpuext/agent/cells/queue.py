"""Run each request on the kernel at most once, and journal what comes of it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from ...link.tasks import Changes, Tasks
from ...model.errors import GpuextError
from ...protocol import debugger as dap
from ...protocol import jupyter
from ...protocol.frames import split_body
from ...protocol.from_client import Answer, Interrupt, Request
from ...protocol.jupyter import CONTENT, METADATA, Json
from ...protocol.records import Done, Input
from ...system import read_marker, write_marker
from ..layout import Layout
from ..output.journal import ENDS_CELL, FILES_CHANGED
from ..output.sender import OutputSender
from .debug_requests import DebugRequests
from .kernel_process import KernelProcess, Message
from .waiting import WaitingCells

REMEMBERED_REQUESTS = 10_000
#: An interrupt can land between the kernel's handlers, which then go idle without a reply.
REPLY_GRACE_S = 2.0
_NOT_OUTPUT = ("status", "execute_input", "iopub_welcome", "shutdown_reply", jupyter.COMM_HANDLED)


class Observer(Protocol):
    """What the queue tells the rest of the agent."""

    async def kernel_started(self, kernel: KernelProcess) -> None:
        """Called before any request reaches it."""

    def kernel_died(self, cause: str) -> str:
        """Returns what to tell the user."""

    def variables_touched(self, by_cell: bool) -> None: ...

    def holds_queue(self) -> bool:
        """Whether the cells of a Run All have to wait, though the one before them has ended."""

    def turn_begins(self, request: Request, last_cell_s: float) -> Awaitable[None]:
        """For a cell of a Run All, which starts once that is done."""

    def cell_begins(self, request: Request) -> None: ...

    def cell_ran(self, done: Done) -> None:
        """Called before a checkpoint can hold what it did."""

    async def files_changed(self) -> bool: ...

    def finished(self, request_id: str, succeeded: bool) -> None: ...

    def queue_ended(self, succeeded: bool) -> None:
        """A cell has ended, and no other follows."""


@dataclass
class _Running:
    request: Request
    started: bool = False
    idle: bool = False
    interrupt: bool = False
    reply: Message | None = None


class CellQueue:
    """Hands requests to the kernel in order, starts a kernel when there is none, and drops repeated requests."""

    def __init__(self, layout: Layout, output: OutputSender, observer: Observer) -> None:
        self._layout = layout
        self._output = output
        self._observer = observer
        self._kernel: KernelProcess | None = None
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._running: dict[str, _Running] = {}
        #: Whether each recent request has succeeded. None until it has finished.
        self._seen: OrderedDict[str, bool | None] = OrderedDict()
        self._question: Message | None = None
        self._last_interrupt = ""
        self._cell_file = layout.state / "cell"
        self._waiting = WaitingCells(layout.state / "waiting-cells")
        #: The cell of a Run All whose turn has come, until it is in `queue`.
        self._starting: Request | None = None
        self._stops_on_error = True
        self._began_at = 0.0
        #: The newest cell, unless the queue has been stopped since. Only that one may be followed.
        self.last_cell: str | None = None
        self.changes = Changes()
        self.debugger = DebugRequests(layout, output, self._end)
        self.queue: deque[Request] = deque()
        self.requests_seen = 0
        #: The user's cell that is queued or running.
        self.cell: str | None = None

    @property
    def is_serving(self) -> bool:
        return bool(self._running) or self._lock.locked()

    @property
    def is_asking(self) -> bool:
        return self._question is not None or (self.debugger.is_paused and not self.debugger.is_evaluating)

    @property
    def running_cell(self) -> Request | None:
        return self._running[self.cell].request if self.cell in self._running else None

    @property
    def upcoming(self) -> Request | None:
        """The cell of a Run All that the kernel gets next."""
        queued = next((one for one in self.queue if one.id == self.cell), None)
        request = self._starting or queued or self._waiting.first
        return request if request and request.after else None

    def start(self, resumable: Request | None) -> None:
        """`resumable` is a request whose loop has a checkpoint to go on from."""
        self._take_up_cell_of_last_boot(None if self._layout.only_collects else resumable)
        if self._layout.only_collects:
            return
        self._tasks.spawn(self._pump())
        if not self._layout.is_worker:
            self._tasks.spawn(self._warm_up())

    def submit(self, request: Request) -> None:
        request_id = request.id
        if request_id in self._seen:
            succeeded = self._seen[request_id]
            if succeeded is not None:
                self._observer.finished(request_id, succeeded)
            return
        self._seen[request_id] = None
        if len(self._seen) > REMEMBERED_REQUESTS:
            self._seen.popitem(last=False)
        if request.type == dap.REQUEST:
            self._ask_debugger(request)
        elif request.after is None:
            if request.is_cell:
                self.clear_waiting()
                self._waiting.forget()
                self.last_cell = request_id
                self._begin(request)
            self._enqueue(request)
        elif request.after == self.last_cell:
            self.last_cell = request_id
            self._waiting.add(request)
            self.go_on()
        else:
            self._end(Done.not_run(request_id))

    def go_on(self) -> None:
        """With the next cell of a Run All, if its turn has come."""
        if self.cell or not self._waiting.first or self._observer.holds_queue():
            return
        last_cell_s = time.monotonic() - self._began_at
        request = self._waiting.take_first()
        self._starting = request
        self._begin(request)
        self._tasks.spawn(self._enqueue_after(self._observer.turn_begins(request, last_cell_s), request))

    def clear_waiting(self) -> None:
        self.last_cell = None
        for request in self._waiting.take_all():
            self._end(Done.not_run(request.id))

    def interrupt(self, interrupt: Interrupt) -> None:
        """The hub sends its last interrupt again after a dropped link."""
        if interrupt.token == self._last_interrupt:
            return
        self._last_interrupt = interrupt.token
        request_id = interrupt.id
        if request_id == self.cell or request_id in self._waiting.ids:  # the client may be a few cells behind
            request_id = self.cell or request_id
            self.clear_waiting()
        if self._starting and self._starting.id == request_id:
            self.queue.append(self._starting)
            self._starting = None
        for request in list(self.queue):
            if request.id == request_id:
                self.queue.remove(request)
                self._end(Done.failure(request_id, "KeyboardInterrupt", "Interrupted before it started."))
        running = self._running.get(request_id)
        if running:
            running.interrupt = True
            if running.started and self._kernel:
                self._kernel.interrupt()

    def answer(self, answer: Answer) -> None:
        """Answer `input()`. An answer that is sent again must not reach the next question."""
        if self._question and self._kernel and _question_id(self._question) == answer.question:
            self._question = None
            self._kernel.send_own("stdin", "input_reply", {"value": answer.value})

    def repeat_question(self) -> None:
        """For a new kernel on the laptop, since the one that was asked has died."""
        if self._question:
            self._ask(self._question)
        if self.debugger.is_paused and self.cell:
            self._output.notice("The cell is paused at a breakpoint. Go on in the debugger, or interrupt it.")
            self.debugger.repeat_stop()

    def set_up_debugger(self, setup: dap.DebugSetup) -> None:
        self.debugger.set_up(setup, self._ready_kernel)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[KernelProcess]:
        """Wait until the kernel has no request, and hold new ones back."""
        while True:
            await self.changes.until(lambda: not self._running)
            async with self._lock:
                if not self._running:
                    yield await self._live_kernel()
                    return

    async def kill_kernel(self, *, expected: bool) -> None:
        kernel = self._kernel
        if expected:
            self._kernel = None
            self._fail_running("KernelRestarted", "The kernel on the box was restarted, which ended this cell.")
        if kernel:
            await kernel.kill()

    async def close_kernel(self) -> None:
        """If it has no request. The next one starts from the last checkpoint."""
        async with self._lock:
            kernel = self._kernel
            if kernel and not self._running and not self.queue:
                self._kernel = None
                await kernel.end_in_order()

    async def power_off(self) -> None:
        """A loop that is being held stays on record as running, so that the next boot takes it up."""
        self._running.clear()
        await self.kill_kernel(expected=True)

    @property
    def _ready_kernel(self) -> KernelProcess | None:
        return self._kernel if self._kernel and not self._kernel.cause else None

    def _ask_debugger(self, request: Request) -> None:
        self.requests_seen += 1
        if request.content.get("command") in dap.EVALUATING and not self.cell:
            self._observer.variables_touched(False)
        self.debugger.send(request, self._ready_kernel)

    def _begin(self, cell: Request) -> None:
        self.cell = cell.id
        self._stops_on_error = jupyter.stops_on_error(cell.content)
        self._began_at = time.monotonic()
        write_marker(self._cell_file, [cell.id, "running"])

    def _enqueue(self, request: Request) -> None:
        self.queue.append(request)
        self.requests_seen += 1
        self.changes.notify()

    async def _enqueue_after(self, turn: Awaitable[None], request: Request) -> None:
        await turn
        if self._starting is request:
            self._starting = None
            self._began_at = time.monotonic()
            self._enqueue(request)

    async def _warm_up(self) -> None:
        with contextlib.suppress(GpuextError):  # the next request meets the same error, and reports it
            async with self.paused():
                pass

    async def _live_kernel(self) -> KernelProcess:
        while self._kernel is None or self._kernel.cause:
            kernel = KernelProcess(self._layout, self._on_message, self._on_exit)
            await kernel.start()
            await self._observer.kernel_started(kernel)
            self._kernel = kernel
        return self._kernel

    async def _pump(self) -> None:
        while True:
            await self.changes.until(lambda: self.queue)
            async with self._lock:
                try:
                    kernel = await self._live_kernel()
                except (GpuextError, OSError) as error:
                    while self.queue:
                        self._end(Done.failure(self.queue.popleft().id, "KernelDied", str(error)))
                    continue
                while self.queue:
                    self._send(kernel, self.queue.popleft())

    def _send(self, kernel: KernelProcess, request: Request) -> None:
        header = dict(request.header)
        content = request.content
        if header.pop("subshell_id", None) and kernel.subshell and header["msg_type"] in jupyter.COMM_TYPES:
            header["subshell_id"] = kernel.subshell
        if header["msg_type"] == "execute_request":
            content = {**content, "stop_on_error": False}  # the queue to abort is ours
        self._running[header["msg_id"]] = _Running(request)
        if request.is_cell:
            self._observer.cell_begins(request)
        kernel.send("shell", header, request.metadata, content, split_body(request.body, request.sizes))

    def _on_message(self, message: Message) -> None:
        running = self._running.get(message.parent)
        if message.channel == "stdin":
            self._ask(message)
        elif message.type in (dap.EVENT, "debug_reply"):
            self.debugger.on_message(message)
            self.changes.notify()
        elif message.channel == "iopub" and message.type not in _NOT_OUTPUT:
            self._output.output(message.parent, message.type, message.parts)
        elif running:
            self._advance(running, message)

    def _advance(self, running: _Running, message: Message) -> None:
        is_comm = running.request.type in jupyter.COMM_TYPES
        if message.channel == "shell":
            running.reply = message
        elif message.type == "execute_input":
            running.started = True
            if running.interrupt and self._kernel:
                self._kernel.interrupt()
        elif message.type == "status" and not is_comm and _json(message, CONTENT)["execution_state"] == "idle":
            running.idle = True
            if not running.reply:
                asyncio.get_running_loop().call_later(REPLY_GRACE_S, self._complete, message.parent)
        elif message.type == "status" and running.request.content.get("silent"):
            running.started = True
        if message.type == jupyter.COMM_HANDLED or (running.idle and running.reply):
            self._complete(message.parent)

    def _complete(self, request_id: str) -> None:
        running = self._running.pop(request_id, None)
        if not running:
            return
        kind = running.request.type
        is_cell = running.request.is_cell
        if running.reply:
            done = Done(request_id, _json(running.reply, CONTENT), _json(running.reply, METADATA))
            if is_cell and not done.succeeded and self._kernel:
                done = replace(done, cwd=self._kernel.working_directory())
        elif kind in jupyter.COMM_TYPES:
            done = Done(request_id)
        else:
            done = Done.failure(request_id, "KeyboardInterrupt", "Interrupted.")
        if self._question and self._question.parent == request_id:
            self._question = None
        if is_cell:
            self._observer.cell_ran(done)
        if is_cell or kind == "comm_msg":
            self._observer.variables_touched(is_cell)
        self.changes.notify()
        if is_cell:
            self._tasks.spawn(self._end_cell(done))
        else:
            self._end(done)

    async def _end_cell(self, done: Done) -> None:
        self._end(done, ENDS_CELL | FILES_CHANGED * await self._observer.files_changed())

    def _end(self, done: Done, flags: int = 0) -> None:
        self._output.append(done, flags)
        self._seen[done.id] = done.succeeded
        stops_queue = self.cell == done.id and not done.succeeded and (done.failed or self._stops_on_error)
        if self.cell == done.id:
            self.cell = None
            write_marker(self._cell_file, [done.id, "done" if done.succeeded else "failed"])
            if not stops_queue:
                self.go_on()
            if stops_queue or not self.upcoming:
                self._observer.queue_ended(done.succeeded)
        self._observer.finished(done.id, done.succeeded)
        if stops_queue:
            self.clear_waiting()
        self.changes.notify()

    def _ask(self, message: Message) -> None:
        self._question = message
        self._output.append(Input(message.parent, _question_id(message), _json(message, CONTENT)))

    def _on_exit(self, kernel: KernelProcess, cause: str) -> None:
        if kernel is not self._kernel:
            return
        text = self._observer.kernel_died(cause)
        if self.cell not in self._running:
            self._output.notice(text)
        self._fail_running("KernelDied", text)
        self._tasks.spawn(self._warm_up())

    def _fail_running(self, name: str, text: str) -> None:
        running = self._running
        self._running = {}
        self._question = None
        self.debugger.kernel_ended(text)
        for request_id in running:
            self._end(Done.failure(request_id, name, text), ENDS_CELL | FILES_CHANGED)

    def _take_up_cell_of_last_boot(self, resumable: Request | None) -> None:
        """The hub sends it again, not knowing better, and it must not run twice."""
        request_id, progress = read_marker(self._cell_file) or ("", "done")
        ended, behind = self._waiting.of_last_boot(request_id)
        self._seen.update(dict.fromkeys(ended, True))
        if progress == "running" and resumable and resumable.id == request_id:
            self._output.notice("The box was restarted. The cell runs again, and goes on from its last save.")
            self._seen[request_id] = None
            self.last_cell = request_id
            self._begin(resumable)
            self._enqueue(resumable)
            for request in behind:
                self.submit(request)
            return
        self._seen[request_id] = progress == "done"
        self.last_cell = request_id if progress == "done" else None
        if progress == "running":
            self.cell = request_id
            text = self._observer.kernel_died("the box or its agent restarted")
            self._end(Done.failure(request_id, "KernelDied", text), ENDS_CELL | FILES_CHANGED)


def _json(message: Message, part: int) -> Json:
    parsed: Json = json.loads(bytes(message.parts[part]).decode(errors="replace"))
    return parsed


def _question_id(message: Message) -> str:
    return str(_json(message, jupyter.HEADER)["msg_id"])

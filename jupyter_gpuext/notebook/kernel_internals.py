"""Every use of ipykernel's and IPython's internals on the laptop. Tested on ipykernel 6.29 and 7."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import zmq

from ..protocol import debugger as dap
from ..protocol.frames import Buffer
from ..protocol.jupyter import HEADER, PARENT

Message = dict[str, Any]
#: A replay can outrun the front end, and past this many unsent messages ZeroMQ drops them.
IOPUB_BACKLOG = 200_000


class Request(NamedTuple):
    """A message to the kernel, with what is needed to answer it."""

    stream: Any
    ident: Any
    message: Message


class KernelInternals:
    """Access to the private parts of the laptop's kernel."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self._kernel = shell.kernel
        self._session = self._kernel.session
        self._shell_handlers = dict(self._kernel.shell_handlers)
        self.after_output(lambda: self._kernel.iopub_thread.socket.set(zmq.SNDHWM, IOPUB_BACKLOG))

    def route(self, msg_type: str, handler: Callable[[Request], Awaitable[None]]) -> None:
        self._kernel.shell_handlers[msg_type] = lambda *request: handler(Request(*request))

    async def handle_locally(self, request: Request) -> None:
        result = self._shell_handlers[request.message["header"]["msg_type"]](*request)
        if inspect.isawaitable(result):
            await result

    async def run_locally(self, code: str, content: Message) -> Message:
        reply: Message = await self._kernel.do_execute(
            code,
            content.get("silent", False),
            store_history=False,
            allow_stdin=content.get("allow_stdin", False),
        )
        sys.stdout.flush()  # ahead of whatever the box prints next
        sys.stderr.flush()
        return reply

    @property
    def debugger(self) -> Any:
        """ipykernel's own. None where debugpy is missing."""
        return getattr(self._kernel, "debugger", None)

    @property
    def control_loop(self) -> asyncio.AbstractEventLoop:
        loop: asyncio.AbstractEventLoop = self._kernel.control_thread.io_loop.asyncio_loop
        return loop

    def route_debugger(self, handler: Callable[[Request], Awaitable[None]]) -> None:
        self._kernel.control_handlers[dap.REQUEST] = lambda *request: handler(Request(*request))

    def publish_debug_event(self, event: Message) -> None:
        """With no parent, or JupyterLab would take it for a cell's output and list the variables again."""
        self._session.send(self._kernel.iopub_socket, dap.EVENT, event, ident=dap.EVENT.encode())

    @contextlib.contextmanager
    def naming(self, code: str, filename: str) -> Iterator[None]:
        """Have that code compiled as this file."""
        compiler = self.shell.compile
        name_of = compiler.get_code_name
        compiler.get_code_name = lambda raw, *more: filename if raw == code else name_of(raw, *more)
        try:
            yield
        finally:
            del compiler.get_code_name

    def current_request(self) -> Request:
        return Request(None, self._kernel._parent_ident["shell"], self._kernel.get_parent("shell"))

    @property
    def is_in_subshell(self) -> bool:
        return threading.current_thread() is not threading.main_thread()

    @property
    def is_aborting(self) -> bool:
        return bool(self._kernel._aborting)

    def last_waiting(self) -> object:
        """Something that is another object once a further request waits."""
        entries = self._queue_entries()
        return entries[-1] if entries else None

    def waiting(self) -> list[Message]:
        """The requests behind the one in progress, in order, as far as they can be read. They stay in the queue."""
        messages = []
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            for frames in self._waiting_frames():
                # With its content, the session would take the message for a replay when its turn comes.
                parts = self._session.feed_identities(frames, copy=False)[1]
                message = self._session.deserialize(parts, content=False, copy=False)
                content = self._session.unpack(message["content"])
                if message["msg_type"] == "execute_request" and not isinstance(content["code"], str):
                    break
                messages.append({**message, "content": content})
        return messages

    def _queue_entries(self) -> Sequence[Any]:
        """ipykernel 6 has a queue of calls. In 7, each request is a task that waits for a lock."""
        queue = getattr(getattr(self._kernel, "msg_queue", None), "_queue", None)
        return queue or getattr(getattr(self._kernel, "_main_asyncio_lock", None), "_waiters", None) or ()

    def _waiting_frames(self) -> Iterator[Any]:
        if not self._queue_entries():
            return
        tasks = {getattr(task, "_fut_waiter", None): task for task in asyncio.all_tasks()}
        for entry in self._queue_entries():
            if isinstance(entry, tuple):
                yield entry[2][0]
                continue
            call: Any = tasks[entry].get_coro()
            while call.cr_code.co_name != "shell_main":
                call = call.cr_await
            yield call.cr_frame.f_locals["msg"]

    def publish(self, msg_type: str, content: Message, parent: Message) -> None:
        self._session.send(self._kernel.iopub_socket, msg_type, content, parent=parent, ident=msg_type.encode())

    def publish_raw(self, parts: Sequence[Buffer], parent: Message | None) -> None:
        """Sign the box's message as ours, leaving its content as bytes. Any thread may call this."""
        header = json.loads(bytes(parts[HEADER]))
        if header["msg_type"] == dap.EVENT:
            raise ValueError("An editor acts on the debugger's events, so only checked ones are passed on.")
        # JupyterLab takes another session id for a restarted kernel, and drops messages.
        header["session"] = self._session.session
        frames = [json.dumps(header).encode(), *parts[1:]]
        if parent:
            frames[PARENT] = self._session.pack(parent["header"])
        signed = [str(header["msg_type"]).encode(), b"<IDS|MSG>", self._session.sign(frames[:4]), *frames]
        self._kernel.iopub_socket.send_multipart(signed, copy=False)

    def after_output(self, callback: Callable[[], None]) -> None:
        """Call it once all that was published so far has left the process."""
        self._kernel.iopub_thread.schedule(callback)

    def plain(self, value: object) -> Any:
        """Without the dates that the session parsed."""
        return json.loads(self._session.pack(value))

    def reply(self, request: Request, content: Message, metadata: Message | None = None) -> None:
        reply_type = request.message["header"]["msg_type"].replace("_request", "_reply")
        self._session.send(request.stream, reply_type, content, request.message, ident=request.ident, metadata=metadata)

    def abort_queued_cells(self, request: Request) -> None:
        abort = self._kernel._abort_queues
        if inspect.signature(abort).parameters:
            abort(request.message["header"].get("subshell_id"))
        else:
            abort()

    def ask(self, request: Request, prompt: str, *, password: bool, metadata: dict[str, Any] | None = None) -> None:
        while self.take_answer() is not None:  # to a question that was interrupted
            pass
        content = {"prompt": prompt, "password": password}
        self._session.send(
            self._kernel.stdin_socket, "input_request", content, request.message, ident=request.ident, metadata=metadata
        )

    def take_answer(self) -> str | None:
        with contextlib.suppress(ValueError, KeyError):
            if reply := self._session.recv(self._kernel.stdin_socket, zmq.NOBLOCK)[1]:
                return str(reply["content"]["value"])
        return None

    def owns_comm(self, comm_id: str) -> bool:
        return comm_id in self._kernel.comm_manager.comms

    def has_comm_target(self, name: str) -> bool:
        return name in self._kernel.comm_manager.targets

    def comms(self, target: str | None) -> Message:
        comms = dict(self._kernel.comm_manager.comms)
        return {
            key: {"target_name": comm.target_name} for key, comm in comms.items() if target in (None, comm.target_name)
        }

    def count_cell(self, code: str) -> None:
        """Enter a cell that ran elsewhere in this kernel's history."""
        self.shell.history_manager.store_inputs(self.shell.execution_count, code)
        self.shell.execution_count += 1

    def running_line(self) -> int | None:
        """The line that the cell in progress has reached, in its transformed source."""
        line = None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_back:
            if frame.f_back.f_code.co_name == "run_code" and frame.f_globals is self.shell.user_global_ns:
                line = frame.f_lineno
            frame = frame.f_back
        return line

    def divert_rest_of_cell(self, run_rest: Callable[[Message], None]) -> None:
        """Skip the statements after the running one. `run_rest` then gets the reply to amend before it is sent."""
        kernel = self._kernel
        shell = self.shell
        finish = self._kernel.finish_metadata

        async def skip(*args: object, **kwargs: object) -> bool:
            return False

        def finish_metadata(parent: Message, metadata: Message, reply: Message) -> Any:
            del shell.run_code, kernel.finish_metadata
            run_rest(reply)
            return finish(parent, metadata, reply)

        shell.run_code = skip
        kernel.finish_metadata = finish_metadata

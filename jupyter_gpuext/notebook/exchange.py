"""One request on its way: what the kernel's thread does until the box has answered."""

from __future__ import annotations

import asyncio
import secrets
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from ..cli.front import read_answer
from ..model.api import Prompt
from ..model.errors import UsageError
from ..protocol import from_client, records, to_client
from ..protocol.jupyter import Json, error_reply
from .cell_front import CellFront
from .editor_code import file_variables
from .hub_socket import HubSocket
from .kernel_internals import KernelInternals, Request

T = TypeVar("T")
ANSWER_POLL_S = 0.01
#: A signal does not end a blocking wait.
SIGNAL_POLL_S = 0.1
#: Microsoft's extension offers to restart a kernel that is still busy 10 s after an interrupt.
VSCODE_PATIENCE_S = 8
#: The id of an exchange that shows missed output, with no cell to follow.
BACKLOG = "backlog"


@dataclass
class Result:
    """How a request ended. Only the hub's word, never a box's, sets `declined` or `never_ran`."""

    reply: Json | None = None
    metadata: Json | None = None
    #: No kernel answered, so the reply's error has not been shown.
    failed: bool = False
    #: The session has no box that could answer.
    declined: bool = False
    #: The session was detached before the cell reached a box.
    never_ran: bool = False
    is_from_box: bool = False

    @classmethod
    def failure(cls, text: str, *, never_ran: bool = False) -> Result:
        return cls(error_reply("GpuextError", text), failed=True, never_ran=never_ran)


Event = Result | records.Input | to_client.Ask | from_client.Interrupt


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose exchanges block, from code that the kernel's busy event loop is waiting for."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    work.close()
    raise UsageError("This cell attaches, detaches and awaits. Split it in two.")


class Exchange:
    """One request that waits for its result. It awaits where it can, so that the laptop's widgets stay alive."""

    def __init__(
        self,
        kernel: KernelInternals,
        socket: HubSocket,
        request: Request,
        request_id: str,
        *,
        is_cell: bool,
        blocking: bool,
    ) -> None:
        self._kernel = kernel
        self._socket = socket
        self.request = request
        self.id = request_id
        self.is_cell = is_cell
        self.front = CellFront(kernel, request)
        self._loop = None if blocking else asyncio.get_running_loop()
        self._inbox: deque[Event] = deque()
        self._arrived = threading.Event()
        self._waking: asyncio.Future[None] | None = None
        self._on_answer: Callable[[str], None] | None = None
        self._question: str | None = None
        self.result: Result | None = None

    def deliver(self, event: Event) -> None:
        """From the socket's thread."""
        self._inbox.append(event)
        self.look_again()

    def look_again(self) -> None:
        """Have `wait` test its condition."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._wake)
        else:
            self._arrived.set()

    def interrupt(self) -> None:
        """From a signal handler, so it takes no lock. `wait` sends it, which is never ahead of the request."""
        patience_s = VSCODE_PATIENCE_S if file_variables(self._kernel.shell.user_ns) else None
        self._inbox.append(from_client.Interrupt(self.id, secrets.token_hex(4), patience_s))
        if self._loop:
            self._loop.call_soon_threadsafe(self._wake)

    async def until_result(self) -> Result:
        await self.wait(lambda: self.result is not None)
        assert self.result
        return self.result

    async def wait(self, is_over: Callable[[], bool]) -> None:
        while True:
            self._arrived.clear()
            while self._inbox:
                self._handle(self._inbox.popleft())
            if is_over():
                return
            if self._on_answer and (typed := self._kernel.take_answer()) is not None:
                answer = self._on_answer
                self._on_answer = None
                answer(typed)
            await self._pause(ANSWER_POLL_S if self._on_answer else SIGNAL_POLL_S)

    async def _pause(self, seconds: float) -> None:
        if not self._loop:
            self._arrived.wait(seconds)
            return
        self._waking = self._loop.create_future()
        timer = self._loop.call_later(seconds, self._wake)
        await self._waking
        timer.cancel()

    def _wake(self) -> None:
        if self._waking and not self._waking.done():
            self._waking.set_result(None)

    def _handle(self, event: Event) -> None:
        match event:
            case Result():
                self.result = self.result or event
            case from_client.Interrupt():
                self._socket.send(event, until_end_of=self.id)
                if self.id == BACKLOG:
                    self.result = Result.failure("Interrupted.")
            case records.Input(question=question, content=content) if question != self._question:
                self._question = question
                self._ask_for_box(question, str(content.get("prompt", "")), bool(content.get("password")))
            case to_client.Ask():
                self._ask_for_hub(event.prompt)

    def _ask_for_box(self, question: str, prompt: str, password: bool) -> None:
        def answer(value: str) -> None:
            self._socket.send(from_client.Answer(question, value), until_end_of=self.id)

        if self.front.can_ask:
            self._kernel.ask(self.request, prompt, password=password)
            self._on_answer = answer
        else:
            answer("\x04")  # end of file, for a followed cell that was started where there was a keyboard

    def _ask_for_hub(self, prompt: Prompt) -> None:
        def answer(typed: str | None) -> None:
            value = None if typed is None else read_answer(prompt, typed)
            self._socket.send(from_client.PromptAnswer(prompt.id, value))

        if not self.front.can_ask:
            answer(None)
        elif not self._on_answer:
            self.front.pose(prompt)
            self._on_answer = answer

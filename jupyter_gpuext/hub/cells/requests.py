"""The client's requests that are not finished, and their sending to the box."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...model.errors import GpuextError
from ...protocol import debugger as dap
from ...protocol.from_client import Answer, Behind, Ending, Interrupt, Request
from ...protocol.jupyter import COMM_TYPES, error_reply, is_exec, stops_on_error
from ...protocol.notes import EndAfter, LaptopFolder
from ...protocol.records import Done
from ...protocol.to_client import Away, Ended
from ...system import read_marker, write_marker
from ..box.lease import Lease
from ..state.context import SessionContext
from .output import Output

MAX_HELD_WIDGET_MESSAGES = 1000
REMEMBERED_FAILURES = 20
#: Begins the id of a lost cell that is run again.
REPLAY = "replay-"
WENT_AWAY = "The box went away while this cell ran. Run it again."
_UNREACHED = "Stopped waiting. The box cannot be reached, and gets the interrupt when it can."


@dataclass
class Pending:
    """One request of the client's. A cell also has the task that sees it through."""

    message: Request
    task: asyncio.Task[None] | None = None
    #: Its turn has come, and it is on the box.
    sent: bool = False
    #: It is on the box, and waits there for the cell before it.
    is_ahead: bool = False
    is_over: bool = False
    succeeded: bool = False
    is_interrupted: bool = False
    has_lost_a_box: bool = False
    #: Why it fails when its turn comes.
    refusal: str | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def is_exec(self) -> bool:
        """It is no part of the notebook's queue: neither stops or interrupts the other."""
        return is_exec(self.id)


class Requests:
    """Sends each request to the box, and again after a dropped link. The agent drops repeats."""

    def __init__(self, session: SessionContext, output: Output) -> None:
        self._session = session
        self._output = output
        self._lease: Lease | None = None
        self._requests: dict[str, Pending] = {}
        #: These go again on a new link.
        self._last_interrupt: Interrupt | None = None
        self._last_answer: Answer | None = None
        #: The cells that this box has got since the last that followed no other.
        self._last_cells: dict[str, None] = {}
        #: Of those that have ended, the ones after which the queue goes on.
        self._passed: set[str] = set()
        self._failed: deque[str] = deque(maxlen=REMEMBERED_FAILURES)
        self._end_after: tuple[str, Ending] | None = None
        self._last_cell_file = session.dir / "last-cell"
        #: Cells whose work went with a box, to run before the next one.
        self._replays: list[Request] = []
        self._replays_left = 0
        self._refusal: str | None = None
        self._debug_setup: dap.DebugSetup | None = None
        #: What the box has heard of the laptop on this link.
        self._told: dict[type, LaptopFolder | dap.DebugSetup] = {}

    @property
    def cell_waiting(self) -> bool:
        """Whether one waits for nothing but a box."""
        return any(not cell.sent and self.may_run(cell) for cell in self.cells)

    @property
    def cell_sent(self) -> str | None:
        return next((cell.id for cell in self.cells if cell.sent), None)

    @property
    def cells(self) -> Iterator[Pending]:
        return (request for request in self._requests.values() if request.task)

    @property
    def has_notebooks_cells(self) -> bool:
        return any(not cell.is_exec for cell in self.cells)

    @property
    def ending(self) -> Ending | None:
        """The verb that ends the Run All."""
        return self._end_after[1] if self._end_after else None

    @property
    def has_replays(self) -> bool:
        return bool(self._replays)

    @property
    def wanted_cell(self) -> Request | None:
        """The running cell, unless it was interrupted: a box that had gone never heard of that."""
        request = self._requests.get(self.cell_sent or "")
        return request.message if request and not request.is_interrupted else None

    def use(self, lease: Lease | None) -> None:
        self._lease = lease
        self._told = {}

    def get(self, request_id: str) -> Pending | None:
        return self._requests.get(request_id)

    def last_dispatch(self) -> tuple[str | None, str | None]:
        """The last cell that any hub sent to a box, and that box."""
        cell, box = read_marker(self._last_cell_file) or (None, None)
        return cell, box

    def box_of(self, cell_id: str) -> str | None:
        """The box that any hub sent it to."""
        last_id, box = self.last_dispatch()
        return box if last_id == cell_id else self._output.log.box_of(cell_id)

    def note_dispatch(self, cell: Pending, box_id: str) -> None:
        write_marker(self._last_cell_file, [cell.id, box_id])
        self._output.log.note_sent([cell.id], box_id, is_running=True)

    def add_cell(self, message: Request, run: Callable[[Pending], asyncio.Task[None]]) -> Pending:
        log = self._output.log
        if message.after is None and not is_exec(message.id) and not self.has_notebooks_cells:
            self._last_cells = {}
            self._passed = set()
            self._end_after = None
        log.add(message)
        if message.after is not None:
            before = self._requests.get(message.after)
            log.keep_requests([message, before.message] if before and not before.message.after else [message])
        request = Pending(message)
        self._requests[request.id] = request
        request.task = run(request)
        return request

    def may_run(self, cell: Pending) -> bool:
        """Whether the cell before it, if any, has ended in a way that lets the queue go on."""
        return cell.message.after is None or cell.message.after in self._passed or cell.has_lost_a_box

    def has_failed(self, cell_id: str) -> bool:
        return cell_id in self._failed

    def to_send_ahead(self) -> list[Pending]:
        """The cells that could wait on the box, behind the one that runs there."""
        found = []
        last = None
        for cell in self.cells:
            if cell.is_interrupted or not (cell.sent or cell.is_ahead or (last and cell.message.after == last)):
                break
            found += [cell] * (not cell.sent and not cell.is_ahead)
            last = cell.id
        return found

    def send_ahead(self, cells: list[Pending], asks_first: Callable[[Request], bool]) -> None:
        assert self._lease
        self._output.log.note_sent([cell.id for cell in cells], self._lease.box.id, is_running=False)
        for cell in cells:
            cell.is_ahead = True
            cell.message = replace(cell.message, asks_first=asks_first(cell.message))
            self._last_cells[cell.id] = None
            self._tell_box(cell.message)

    def note_turns(self) -> None:
        """The box goes on to the next cell by itself, unless it is about to be taken, or runs only to be collected."""
        lease = self._lease
        cell = next(self.cells, None)
        if not (lease and cell and cell.is_ahead):
            return
        box = lease.box
        if box.state.cell == cell.id or (self.may_run(cell) and not box.state.notice and not box.is_being_collected):
            cell.is_ahead = False
            cell.sent = True
            self.note_dispatch(cell, box.id)
            lease.saver.cell_begins()

    def note_behind(self, behind: Behind) -> None:
        self._output.log.hold(behind.cells)
        if behind.end_after != self._end_after:
            self._end_after = behind.end_after
            self._tell_box(EndAfter(behind.end_after and behind.end_after[0]))

    def remove(self, request_id: str) -> Pending | None:
        return self._requests.pop(request_id, None)

    def pass_on(self, message: Request, *, box_takes_it: bool) -> None:
        """A request that is no cell does not wait for a box, though a widget's message goes with the next link."""
        request = Pending(message, sent=True)
        is_for_widget = message.type in COMM_TYPES
        if box_takes_it or (is_for_widget and self._lease and len(self._requests) < MAX_HELD_WIDGET_MESSAGES):
            self._requests[request.id] = request
        if self._lease and message.type == dap.REQUEST and message.content.get("command") not in dap.UNASKED:
            self._lease.box.idle.note_use()
        if box_takes_it:
            self._send(request)
        else:
            self._output.send(Ended(request.id, declined=True))

    def set_up_debugger(self, setup: dap.DebugSetup) -> None:
        """It wakes nothing."""
        self._debug_setup = setup
        self._tell_of_laptop()

    def send_cell(self, cell: Pending) -> None:
        if not cell.is_exec:
            self._last_cells[cell.id] = None
        self._send(cell)
        if self._end_after:
            self._tell_box(EndAfter(self._end_after[0]))

    def interrupt(self, interrupt: Interrupt) -> None:
        request_id = interrupt.id
        request = self._requests.get(request_id)
        lease = self._lease
        if interrupt.patience_s is not None:
            asyncio.get_running_loop().call_later(interrupt.patience_s, self._lose_patience, request_id)
        if request and request.task and not request.sent and not request.is_ahead:
            request.task.cancel()
            return
        if request:
            request.is_interrupted = True
        if request_id in self._last_cells:  # the client may be a few cells behind
            for cell in self.cells:
                cell.is_interrupted |= cell.id in self._last_cells
                if cell.task and cell.message.after and not cell.sent and not cell.is_ahead:
                    cell.task.cancel()
        if not is_exec(request_id):
            self._output.stop_waiting_for_files()
        earlier = self._last_interrupt
        self._last_interrupt = interrupt
        self._tell_box(interrupt)
        if lease and lease.box.link.is_up:
            return
        if earlier and earlier.id == request_id and earlier.token != interrupt.token:
            self._output.send(Ended.failure(request_id, "KeyboardInterrupt", _UNREACHED))
        else:
            self._session.report.progress("The interrupt waits for the link. Interrupt again to stop waiting")

    def answer(self, answer: Answer) -> None:
        if self._lease:
            self._lease.box.idle.touch()
        self._last_answer = answer
        self._tell_box(answer)

    def finished(self, request_id: str, succeeded: bool = False) -> None:
        request = self.remove(request_id)
        if not request:
            return
        request.succeeded = succeeded
        request.is_over = True
        request.finished.set()
        if request.task:
            may_fail = request.sent and not request.is_interrupted and not stops_on_error(request.message.content)
            if (succeeded or may_fail) and not request.is_exec:
                self._passed.add(request_id)
            if request.sent and not succeeded:
                self._failed.append(request_id)
            if self._lease and (request.sent or succeeded):
                self._lease.saver.history.ran(request.message)
            self._last_answer = None  # it may be a password

    def ended_on_lost_box(self, done: Done) -> None:
        """As that box's copy in the store tells, while the cell waits for the next one."""
        if cell := self.remove(done.id):
            cell.is_over = True
            cell.finished.set()
            has_raised = not done.failed and (done.reply or {}).get("status") == "error"
            if done.succeeded or (has_raised and not stops_on_error(cell.message.content)):
                self._passed.add(cell.id)

    def note_ended(self, cell_id: str) -> None:
        """On this box, under an earlier hub. Its client still waits for its output."""
        self._last_cells[cell_id] = None

    def link_up(self) -> None:
        self._told = {}
        self._tell_of_laptop()
        for request in self._requests.values():
            if request.sent or request.is_ahead:
                self._tell_box(request.message)
        for note in (self._last_interrupt, self._last_answer, self._end_after and EndAfter(self._end_after[0])):
            if note:
                self._tell_box(note)

    def link_down(self) -> None:
        """Only a cell is worth waiting for. A completion that waited would hold up the notebook's kernel."""
        self._output.send(Away())
        for request_id, request in list(self._requests.items()):
            if not request.task and request.message.type not in COMM_TYPES:
                del self._requests[request_id]

    def box_ended(self, running_cell: str | None, text: str) -> None:
        """Fail whatever the box had. Cells that still wait go to the next box."""
        self._output.send(Away())
        for request_id, request in list(self._requests.items()):
            if request.sent:
                self.finished(request_id)
                self._passed.discard(request_id)
            elif request.is_ahead:
                request.is_ahead = False
                request.finished.set()
        # Also one that has finished, as its end may have gone with the box. A client ignores a second end.
        for cell in dict.fromkeys([*self._last_cells, running_cell, *self._output.execs.ids]):
            if cell and cell not in self._requests:
                self._output.send(Ended.failure(cell, "BoxLost", text))
        self._output.log.give_up(error_reply("BoxLost", text), but=self._requests)
        self._last_interrupt = None
        self._last_answer = None
        self._last_cells = {}

    def run_again(self) -> None:
        """The running cell waits for the next box. Its client sees one long run."""
        for request in self._requests.values():
            if request.task and request.sent:
                request.sent = False
                request.has_lost_a_box = True
                request.finished.set()

    def replay_first(self, cells: list[Request]) -> None:
        self._replays[:0] = cells

    def next_replay(self) -> Pending | None:
        """Under an id that no client knows, so that its output is not shown twice."""
        if not self._replays:
            return None
        message = self._replays.pop(0)
        self._replays_left = len(self._replays)
        header = {**message.header, "msg_id": f"{REPLAY}{secrets.token_hex(8)}"}
        metadata = {**message.metadata, dap.DEBUGGED_KEY: False}
        request = Pending(replace(message, header=header, metadata=metadata, after=None), asyncio.current_task())
        self._requests[request.id] = request
        return request

    def settle_replay(self, replay: Pending) -> None:
        """One that has lost its box too goes back in the queue. Raises for one that failed."""
        if not replay.sent:
            del self._requests[replay.id]
            self._replays.insert(len(self._replays) - self._replays_left, replay.message)
        elif not replay.succeeded:
            self._replays.clear()
            raise GpuextError("An earlier cell had to run again on the new box, and failed there. Run it all again.")

    def refuse_next(self, text: str, *, even_if_none_waits: bool) -> None:
        """What waits counts on variables that are gone. The failure of a notebook's cell stops only that notebook."""
        running = self.cell_sent
        waiting = [cell for cell in self.cells if not cell.sent and self.may_run(cell)]
        for cell in waiting:
            if not running or cell.is_exec or is_exec(running):
                cell.refusal = f"This {'code' if cell.is_exec else 'cell'} did not run. {text}"
        is_notebook_refused = any(cell.refusal and not cell.is_exec for cell in waiting)
        if even_if_none_waits and not running and not is_notebook_refused:
            self._refusal = f"This cell did not run. {text}"
        if self._refusal or is_notebook_refused:
            self._session.report.take_back(text)

    def check_refusal(self) -> None:
        """In the task of the cell whose turn it is."""
        cell = next((one for one in self.cells if one.task is asyncio.current_task()), None)
        if cell and cell.refusal:
            raise GpuextError(cell.refusal, code="box_gone")
        if self._refusal and not (cell and cell.is_exec):
            error = GpuextError(self._refusal)
            self._refusal = None
            raise error

    def drop_waiting(self) -> None:
        """Those that wait on the box end with the cell that runs there."""
        self._replays.clear()
        for request in self._requests.values():
            if request.task and not request.sent and not request.is_ahead:
                request.task.cancel()

    def _send(self, request: Pending) -> None:
        request.sent = True
        self._tell_box(request.message)

    def _tell_box(self, note: Request | Interrupt | Answer | EndAfter) -> None:
        if self._lease:
            self._tell_of_laptop()
            self._lease.box.link.note(note)

    def _tell_of_laptop(self) -> None:
        for note in (LaptopFolder(self._session.record.setup.folder), self._debug_setup):
            if self._lease and note and self._told.get(type(note)) != note:
                self._told[type(note)] = note
                self._lease.box.link.note(note)

    def _lose_patience(self, request_id: str) -> None:
        """A cell that has the interrupt and does not heed it is waited for, as in any kernel."""
        request = self._requests.get(request_id)
        if request and not request.sent and not request.is_ahead:
            self._output.send(Ended.failure(request_id, "KeyboardInterrupt", "Interrupted before it started."))
        elif request and not (self._lease and self._lease.box.link.is_up):
            self._output.send(Ended.failure(request_id, "KeyboardInterrupt", _UNREACHED))

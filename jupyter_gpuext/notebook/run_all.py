"""Hands the cells that wait in the laptop's kernel to the box, so that they run whatever becomes of the laptop."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from ..protocol import jupyter
from ..protocol.from_client import Behind, WaitingCell
from ..retry import Backoff
from .kernel_internals import KernelInternals, Message
from .look_ahead import plan
from .relay import Relay
from .segments import Segment

#: The kernel reads its socket only while a cell awaits, so the cells of a Run All turn up in the first moments.
FIRST_LOOK_S = 0.002
LOOK_EVERY_S = 0.1


class RunAll:
    """Looks at the kernel's queue while a cell runs on the box."""

    def __init__(
        self,
        kernel: KernelInternals,
        parts_of: Callable[[str], list[Segment]],
        notes_for: Callable[[Message, int], Message],
    ) -> None:
        self._kernel = kernel
        self._parts_of = parts_of
        self._notes_for = notes_for
        self._looked_at: object = None

    @contextlib.contextmanager
    def sending(self, relay: Relay, rest: list[Segment], *, is_planned: bool) -> Iterator[None]:
        """Around a cell's part on the box, which `rest` follows. `is_planned` if that was itself sent ahead."""
        if not is_planned:
            self._looked_at = self  # which is no entry of the queue
        looking = asyncio.ensure_future(self._look(relay, rest, is_planned=is_planned))
        try:
            yield
        finally:
            looking.cancel()

    def note_laptops_turn(self, relay: Relay) -> None:
        """Something runs on the laptop, and every cell behind it waits for that."""
        held = [] if self._kernel.is_aborting else plan([], self._kernel.waiting(), lambda code: []).held
        relay.ahead.tell(Behind(list(map(_listed, held))))

    async def _look(self, relay: Relay, rest: list[Segment], *, is_planned: bool) -> None:
        pauses = Backoff(FIRST_LOOK_S, LOOK_EVERY_S)
        while True:
            await asyncio.sleep(pauses.next())
            last = self._kernel.last_waiting()
            if relay.can_send_ahead and last is not self._looked_at and (last or not is_planned):
                self._looked_at = last
                self._send(relay, rest)

    def _send(self, relay: Relay, rest: list[Segment]) -> None:
        found = plan(rest, self._kernel.waiting(), self._parts_of)
        count = self._kernel.shell.execution_count
        for message, code in found.for_box:
            content = message["content"]
            if message["header"]["msg_id"] not in relay.ahead:
                relay.send_ahead(message, {**content, "code": code}, self._notes_for(content, count))
            count += bool(content["code"].strip())
        last = relay.ahead.last
        end_after = (last, found.ending) if last and found.ending else None
        relay.ahead.tell(Behind(list(map(_listed, found.held)), end_after))


def _listed(message: Message) -> WaitingCell:
    cell_id = message["metadata"].get(jupyter.CELL_ID_KEY)
    return WaitingCell(
        message["header"]["msg_id"], message["content"]["code"], cell_id if isinstance(cell_id, str) else None
    )

"""In a job or a pod, one process is the guard: when it ends, the scheduler takes the GPU back.

That is the agent of the session for which it was got. If that session leaves before others that share it, the process
goes on as a holder with no session.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ... import sharers
from ...guard import ANSWER_S, TICK_S
from ...model.box_files import AGENT_PID, ENDED_ITSELF, UNCLAIMED
from ...model.guard import LAST_SAVE_S, AgentReport, GuardState, Terms, Way
from ...system import BOX_VARIABLE, box_processes, end_processes, is_alive, read_marker, write_marker
from ..layout import ALLOCATION_SOCKET, CLAIM, Layout
from .guard_server import GuardServer
from .sharing import LEAVE

log = logging.getLogger(__name__)

TOLD_TO_END = "told-to-end"


class Allocation:
    """Holds a job or a pod for as long as any of its sessions needs it."""

    def __init__(self, layout: Layout, environ: Mapping[str, str], own: GuardServer | None) -> None:
        """`environ` is the scheduler's, with no session's secrets. `own` is of the agent in this process."""
        self._layout = layout
        self._own = own
        self._environ = {name: value for name, value in environ.items() if name != BOX_VARIABLE}
        ours = (f"{layout.env}/bin", f"{layout.conda}/bin")
        self._environ["PATH"] = ":".join(one for one in environ["PATH"].split(":") if one not in ours)
        self._is_told_to_end = False

    async def until_due(self, way: Way) -> None:
        """Returns once the laptop is away, the work is saved, and the allocation should go."""
        state = self._layout.state
        await asyncio.start_unix_server(self._serve, ALLOCATION_SOCKET)
        write_marker(state / AGENT_PID, os.getpid())
        # Until a hub gives its terms it counts as idle, and goes as soon as a box that has just booted may.
        watch = GuardState(Terms(0, None, None, 0), frozenset([way]), after_boot=True)
        looked_at = time.monotonic()
        has_terms = False

        async def due_for() -> str | None:
            nonlocal looked_at, has_terms
            seen = await self._report()
            before = looked_at
            looked_at = time.monotonic()
            watch.advance(looked_at - before, seen)
            if seen.terms and not has_terms:
                has_terms = True
                write_marker(state / CLAIM, True)
            return watch.reason if watch.way or not (has_terms or (state / CLAIM).exists()) else None

        async def wind_down_if_due() -> str | None:
            reason = await due_for()
            if reason:
                text = f"The box ends itself, since {reason}."
                own = [self._own.wind_down(text)] if self._own else []
                await asyncio.gather(*own, self._ask_others({"wind_down": text}, LAST_SAVE_S))
            return reason and await due_for()

        reason = None
        while not reason:
            await asyncio.sleep(TICK_S)
            try:
                reason = await wind_down_if_due()
            except Exception:  # to return would end the job, and the cell in it
                log.exception("A round of the guard failed")
        with contextlib.suppress(OSError):
            (state / ENDED_ITSELF).write_text(reason if has_terms else UNCLAIMED)

    async def pass_on_signal(self) -> None:
        """A pod's SIGTERM reaches only this process."""
        self._is_told_to_end = True
        await self._ask_others({"end": True}, ANSWER_S)

    async def until_others_have_ended(self) -> None:
        """After a SIGTERM, as they are saving. The scheduler sets the limit."""
        while self._is_told_to_end and any(await self._ask_others({}, ANSWER_S)):
            await asyncio.sleep(TICK_S / 4)

    def _become_holder(self) -> NoReturn:
        argv = [sys.executable, "-m", "jupyter_gpuext.agent", "hold", *[TOLD_TO_END] * self._is_told_to_end]
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # until the holder has its own handler
        os.execve(argv[0], argv, self._environ)

    async def _report(self) -> AgentReport:
        own = [await self._own.report()] if self._own else []
        others = await self._ask_others({"problem": None}, ANSWER_S)
        return sharers.of_machine([*own, *map(sharers.read_report, others)])

    def _others(self) -> list[Path]:
        return [state for state in sharers.awake() if state != sharers.OWN or not self._own]

    async def _ask_others(self, question: dict[str, Any], timeout_s: float) -> list[sharers.Answer]:
        asking = (asyncio.to_thread(sharers.ask_agent, question, timeout_s, state) for state in self._others())
        return await asyncio.gather(*asking)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Any other line is the state folder of an agent to start. Only what we start has the job's GPUs."""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            line = await reader.readline()
            if line == LEAVE:
                if self._own:
                    self._become_holder()
                return
            state = Path(os.fsdecode(line.removesuffix(b"\n")))
            argv = [str(state.parent / "env" / "bin" / "python"), "-m", "jupyter_gpuext.agent", "start"]
            if any(map(state.samefile, self._others())):
                await (await asyncio.create_subprocess_exec(*argv, cwd=state, env=self._environ)).wait()


async def until_job_has_ended(layout: Layout) -> None:
    """For an agent in another session's job. Not every cluster ends a process that has left its parent."""
    holder = read_marker(layout.machine / AGENT_PID)
    while is_alive(holder):
        await asyncio.sleep(TICK_S)
    await asyncio.to_thread(lambda: end_processes(box_processes(layout.box_id)))
    os._exit(0)  # its folder may be another job's by now, so nothing more is written there


def hold(layout: Layout, *, is_told_to_end: bool) -> None:
    async def run(way: Way) -> None:
        allocation = Allocation(layout, os.environ, None)
        signalled = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signalled.set)
        if not is_told_to_end:
            ends = [asyncio.ensure_future(allocation.until_due(way)), asyncio.ensure_future(signalled.wait())]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not signalled.is_set():
                return
        await allocation.pass_on_signal()
        await allocation.until_others_have_ended()

    assert layout.own_way
    asyncio.run(run(layout.own_way))

"""In a job or a pod, the agent is its own guard: when it ends, the scheduler takes the GPU back."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time

from ...guard import TICK_S
from ...model.box_files import AGENT_PID, ENDED_ITSELF, UNCLAIMED
from ...model.guard import GuardState, Terms, Way
from ...system import write_marker
from ..layout import Layout
from .guard_server import GuardServer

log = logging.getLogger(__name__)


async def until_due(layout: Layout, server: GuardServer, way: Way) -> None:
    """Returns once the laptop is away, the work is saved, and the allocation should go."""
    write_marker(layout.state / AGENT_PID, os.getpid())
    # Until a hub gives its terms it counts as idle, and goes as soon as a box that has just booted may.
    watch = GuardState(Terms(0, None, None, 0), frozenset([way]), after_boot=True)
    looked_at = time.monotonic()
    claim = layout.state / "claimed"
    has_terms = False

    async def due_for() -> str | None:
        nonlocal looked_at, has_terms
        seen = await server.report()
        before = looked_at
        looked_at = time.monotonic()
        watch.advance(looked_at - before, seen)
        if seen.terms and not has_terms:
            has_terms = True
            write_marker(claim, True)
        return watch.reason if watch.way or not (has_terms or claim.exists()) else None

    async def wind_down_if_due() -> str | None:
        reason = await due_for()
        if reason:
            await server.wind_down(f"The box ends itself, since {reason}.")
        return reason and await due_for()

    reason = None
    while not reason:
        await asyncio.sleep(TICK_S)
        try:
            reason = await wind_down_if_due()
        except Exception:  # to return would end the job, and the cell in it
            log.exception("A round of the guard failed")
    with contextlib.suppress(OSError):
        (layout.state / ENDED_ITSELF).write_text(reason if has_terms else UNCLAIMED)

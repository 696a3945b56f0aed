"""Background work on a box, which waits for the link and outlasts failures."""

from __future__ import annotations

import asyncio
import logging

from ...link.agent_link import AgentLink
from ...link.tasks import Changes
from ...model.errors import BoxGone, GpuextError, NotFound, Unreachable
from ...sync.engine import BackgroundStep
from ..state.events import Reporter

log = logging.getLogger(__name__)

RETRY_S = 5.0
BRIEFLY_S = 0.25


class FailureReporter:
    """Tells of each failure once, however many steps meet it and however often."""

    def __init__(self, report: Reporter) -> None:
        self._report = report
        self._failing: dict[BackgroundStep, str] = {}

    def add(self, step: BackgroundStep, error: Exception) -> None:
        if str(error) not in self._failing.values():
            self._report.warn(f"The box's work is not reaching the laptop. {error}")
        self._failing[step] = str(error)

    def clear(self, step: BackgroundStep) -> None:
        self._failing.pop(step, None)


async def repeat_when_due(step: BackgroundStep, changes: Changes, link: AgentLink, failures: FailureReporter) -> None:
    while True:
        await changes.until(step.is_due)
        await link.until_up()
        try:
            await step.work()
            failures.clear(step)
            await asyncio.sleep(0)
        except (Unreachable, BoxGone, NotFound):
            await asyncio.sleep(BRIEFLY_S)
        except Exception as error:
            if not isinstance(error, (GpuextError, OSError)):
                log.exception("Background copying failed")
            failures.add(step, error)
            await asyncio.sleep(RETRY_S)

"""Background work on a box, which waits for the link and outlasts failures."""

from __future__ import annotations

import asyncio
import logging

from ..link.tasks import Changes
from ..model.errors import BoxGone, GpuextError, NotFound, Unreachable
from ..sync.engine import Chore
from .agent_link import AgentLink
from .events import Reporter

log = logging.getLogger(__name__)

RETRY_S, BRIEFLY_S = 5.0, 0.25
LONGEST_REST_S = 30
#: How long all is at rest before a box is told that its work is home.
VOUCH_AFTER_S = 2


class Alarm:
    """Tells of each failure once, however many chores meet it and however often."""

    def __init__(self, report: Reporter) -> None:
        self._report = report
        self._ringing: dict[Chore, str] = {}

    def ring(self, chore: Chore, error: Exception) -> None:
        if str(error) not in self._ringing.values():
            self._report.warn(f"The box's work is not reaching the laptop. {error}")
        self._ringing[chore] = str(error)

    def clear(self, chore: Chore) -> None:
        self._ringing.pop(chore, None)


async def keep_doing(chore: Chore, changes: Changes, link: AgentLink, alarm: Alarm) -> None:
    while True:
        await changes.until(chore.is_due)
        await link.until_up()
        try:
            await chore.work()
            alarm.clear(chore)
            await asyncio.sleep(0)
        except (Unreachable, BoxGone, NotFound):
            await asyncio.sleep(BRIEFLY_S)
        except Exception as error:
            if not isinstance(error, (GpuextError, OSError)):
                log.exception("Background copying failed")
            alarm.ring(chore, error)
            await asyncio.sleep(RETRY_S)

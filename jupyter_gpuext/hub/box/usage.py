"""A box's figures as they change, and the hint that a costly GPU is not being used."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from decimal import Decimal

from ...link.agent_link import AgentLink
from ...link.tasks import within
from ...model.api import Event, Usage
from ...model.errors import GpuextError
from ...model.text import printable
from ...model.units import format_duration, format_price
from ...protocol.calls import GetUsage
from ..state.context import SessionContext

EVERY_S = 5
#: A GPU at this price or more that averaged under this share of its time for this long gets the hint.
COSTLY = Decimal("0.50")
UNUSED_PERCENT = 10
WINDOW_S = 600
MAX_LISTED = 100


class UsageMeter:
    """Reads a box's GPU, memory and disk figures every few seconds."""

    def __init__(self, session: SessionContext, price_per_hour: Decimal) -> None:
        self._session = session
        self._price = price_per_hour
        self._percents: deque[float] = deque(maxlen=WINDOW_S // EVERY_S)
        self._has_hinted = False
        self.usage: Usage | None = None

    @property
    def hint(self) -> str | None:
        if self._price < COSTLY or len(self._percents) != self._percents.maxlen:
            return None
        if (mean := sum(self._percents) / len(self._percents)) >= UNUSED_PERCENT:
            return None
        return (
            f"The GPU averaged {mean:.0f}% use over the last {format_duration(WINDOW_S)}, "
            f"at {format_price(self._price)} USD an hour. "
            "`attach` with a cheaper GPU moves the session, and `sleep` stops the bill."
        )

    async def run(self, link: AgentLink, jobs_changed: asyncio.Event) -> None:
        while True:
            await link.until_up()
            is_extra = jobs_changed.is_set()
            jobs_changed.clear()
            with contextlib.suppress(GpuextError):
                self.record(await link.call(GetUsage()), counts=not is_extra)
            with contextlib.suppress(asyncio.TimeoutError):
                await within(jobs_changed.wait(), EVERY_S)

    def record(self, usage: Usage, *, counts: bool = True) -> None:
        """One that is out of turn does not count towards the hint, whose window is a number of them."""
        del usage.jobs[MAX_LISTED:], usage.gpu_holders[MAX_LISTED:]
        for job in usage.jobs:
            job.name = self._shown(job.name)
        for holder in usage.gpu_holders:
            holder.name = holder.name and self._shown(holder.name)
            holder.session = self._session.record.name if holder.owner == "own" else None
        self.usage = usage
        report = self._session.report
        if counts and (percents := [gpu.percent for gpu in usage.gpus if gpu.percent is not None]):
            self._percents.append(sum(percents) / len(percents))
        report.events.publish(Event("usage", self._session.record.id, usage=usage))
        if not self._has_hinted and (hint := self.hint):
            self._has_hinted = True
            report.warn(hint)

    def _shown(self, name: str) -> str:
        return printable(self._session.mask(name)[:60])

"""The socket on which the guard asks for the hub's terms, and for what the agent sees."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from ... import guard, sharers
from ...link.tasks import Tasks
from ...model.guard import AgentReport, Terms
from ...protocol.calls import GuardStatus, SetTerms
from ...protocol.notes import HubIsHere
from .activity import Activity

#: Longer than any round of the guard's but a wind-down.
GUARD_SILENCE_S = 400
RESTART_EVERY_S = 15


class Work(Protocol):
    """What the guard needs to know of the user's work."""

    @property
    def stop_loses_work(self) -> bool: ...

    def work_is_safe(self) -> Awaitable[bool]: ...

    def wind_down(self, reason: str) -> Awaitable[None]: ...


class GuardServer:
    """Holds the hub's latest terms, answers the guard, and starts the guard again if it dies."""

    def __init__(self, activity: Activity, work: Work, run_is_over: Callable[[], bool]) -> None:
        self._activity = activity
        self._work = work
        self._run_is_over = run_is_over
        self._tasks = Tasks()
        self._terms: Terms | None = None
        self._terms_at = 0.0
        self._hub_heard_at: float | None = None
        #: Shells and widgets go through the hub, which tells when they were last used.
        self._used_at: float | None = None
        self._guard_heard_at = time.monotonic()
        self._problem: str | None = None
        self._has_guard = False
        self._has_heard_guard = False

    async def start(self, machine: Path, *, has_guard: bool) -> None:
        """`machine` is the state folder in which the guard runs."""
        self._has_guard = has_guard
        if has_guard:
            await asyncio.start_unix_server(self._serve_guard, sharers.SOCKET)
            self._tasks.spawn(self._keep_guard_running(machine / guard.STARTER))

    def hear_hub(self, note: HubIsHere) -> None:
        self._hub_heard_at = time.monotonic()

    async def take_terms(self, call: SetTerms) -> GuardStatus:
        now = time.monotonic()
        activity = self._activity
        self._terms = call.terms
        self._terms_at = now
        self._used_at = now - call.used_s_ago
        activity.idle_s = self._terms.idle_s
        is_silent = self._has_guard and now - self._guard_heard_at > GUARD_SILENCE_S
        return GuardStatus(
            active_s_ago=_age(activity.active_at),
            working=activity.is_going_on,
            asking=activity.is_asking,
            problem="it does not run" if is_silent else self._problem,
            knows_guard=self._has_heard_guard or is_silent,
            safe=await self._work.work_is_safe(),
        )

    async def _keep_guard_running(self, starter: Path) -> None:
        while True:
            await asyncio.sleep(RESTART_EVERY_S)
            if time.monotonic() - self._guard_heard_at > RESTART_EVERY_S and starter.exists():
                with contextlib.suppress(OSError, ValueError):
                    await (await asyncio.create_subprocess_exec("sh", starter)).wait()

    async def _serve_guard(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            question = json.loads(await reader.readline())
            self._guard_heard_at = time.monotonic()
            self._problem = question.get("problem", self._problem)
            self._has_heard_guard |= "problem" in question
            reason = question.get("wind_down")
            if reason:
                await self.wind_down(reason)
            writer.write(json.dumps(asdict(await self.report())).encode() + b"\n")
            await writer.drain()
            if question.get("end"):
                os.kill(os.getpid(), signal.SIGTERM)

    async def wind_down(self, reason: str) -> None:
        with self._activity.ignored():
            await self._work.wind_down(reason)

    async def report(self) -> AgentReport:
        is_safe = await self._work.work_is_safe()
        moments = [at for at in (self._activity.active_at, self._used_at) if at is not None]
        return AgentReport(
            self._terms and self._terms.after(time.monotonic() - self._terms_at),
            _age(self._hub_heard_at),
            _age(max(moments, default=None)),
            is_safe,
            self._run_is_over(),
            self._work.stop_loses_work,
        )


def _age(moment: float | None) -> float | None:
    return None if moment is None else time.monotonic() - moment

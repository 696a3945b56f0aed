"""What the user is told as time passes: that sleep or a limit is near."""

from __future__ import annotations

from ...model.units import format_duration
from ..state.context import SessionContext
from .idle_clock import IdleClock
from .limits import WARN_AT, Limit, limits_of

#: The warning comes this long before sleep, or a quarter of the idle time if that is less.
WARNING_S = 120


class Reminders:
    """Gives each of those notices once."""

    def __init__(self, session: SessionContext, idle: IdleClock) -> None:
        self._session = session
        self._idle = idle
        self._has_warned = False

    def tell_of_sleep(self, *, is_reachable: bool) -> None:
        session = self._session
        left_s = self._idle.sleeps_in_s
        is_near = left_s is not None and left_s <= min(WARNING_S, (session.settings.idle or 0) / 4)
        if is_near and left_s and not self._has_warned and is_reachable:
            name = session.record.name
            text = f"{name} is idle, and sleeps in {format_duration(left_s)}. To keep it awake, run `wake`."
            session.report.hint("sleepy", text)
        self._has_warned = is_near

    def is_near_a_new_limit(self) -> bool:
        return bool(self._new_limits())

    def warn_of_limits(self) -> None:
        session = self._session
        for limit in self._new_limits():
            session.record.warned.append(limit.name)
            session.save()
            if limit.share_used < 1:
                session.report.announce("near_limit", limit.warning)

    def _new_limits(self) -> list[Limit]:
        warned = self._session.record.warned
        return [one for one in limits_of(self._session) if one.share_used >= WARN_AT and one.name not in warned]

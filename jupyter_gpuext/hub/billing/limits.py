"""How much of its `--budget`, its `--max-time` and the monthly cap a session has used, and has left."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from ...model.errors import Refused
from ...model.hints import Hint, Step
from ...model.states import State
from ...model.targets import is_for_rent
from ...model.units import format_duration, parse_duration, parse_money
from ..state.context import SessionContext
from ..state.ledger import Ledger
from ..state.records import SessionRecord

WARN_AT = 0.8


@dataclass(frozen=True)
class Limit:
    """One limit, and how much of it is used."""

    #: With its size, as in "--budget of 5 USD".
    name: str
    share_used: float
    #: At the present rate. None where that is nothing.
    left_s: float | None
    reached: str
    advice: str
    #: As against the laptop's, whose time left changes with what other sessions do.
    is_sessions: bool = True
    #: As against that of another session on the same box.
    is_own: bool = True

    @property
    def refusal(self) -> Refused:
        steps = (Step("Change limits", "set"),) if self.is_sessions and self.is_own else ()
        return Refused(self.reached, code="limit_reached", hint=Hint(self.advice, steps))

    @property
    def warning(self) -> str:
        soon = (
            "" if self.left_s is None else f" In {format_duration(self.left_s)} the session saves its work and sleeps."
        )
        return f"{self.share_used:.0%} of the {self.name} is used.{soon} {self.advice}"


def limits_of(session: SessionContext) -> list[Limit]:
    rents = is_for_rent(session.record.setup.target)
    group = [session.record, *session.ledger.sharing_with(session.record)]
    limits = [
        limit
        for record in group
        if record is session.record or record.state is not State.ENDED
        for limit in _limits_set_by(session.ledger, record, group, rents=rents)
    ]
    cap = session.laptop_settings.read().monthly_cap if rents else None
    return limits if cap is None else [*limits, monthly_limit(session.ledger, cap, str(session.home.config_file))]


def limit_reached(session: SessionContext) -> str | None:
    """Which limit forbids holding a box, as a sentence with its next step."""
    return next((str(limit.refusal) for limit in limits_of(session) if limit.share_used >= 1), None)


def require_within_limits(session: SessionContext) -> None:
    for limit in limits_of(session):
        if limit.share_used >= 1:
            raise limit.refusal


def _limits_set_by(ledger: Ledger, record: SessionRecord, group: list[SessionRecord], *, rents: bool) -> list[Limit]:
    """They hold for the whole bill of a shared box. The first of `group` is the session that is told of them."""
    chosen = {name for one in group if one.state is not State.ENDED for name in one.setup.chosen_limits}
    left_to_others = chosen.intersection(record.setup.inherited)
    values = {name: text for name, text in record.setup.settings.items() if name not in left_to_others}
    budget = parse_money(values.get("budget", "off"))
    max_time = parse_duration(values.get("max_time", "off"))
    if budget is None and max_time is None:
        return []
    seconds, cost = ledger.usage_with_others(record)
    is_own = record is group[0]
    who = "The session has {} its" if is_own else f"The box has {{}} what {record.name} allows it, a"
    command = "set" if is_own else f"gpuext set {record.name}"
    limits = []
    if max_time is not None:
        name = f"--max-time of {format_duration(max_time)}"
        reached = f"{who.format('used')} {name}."
        advice = f"Raise it with `{command} --max-time`."
        limits.append(Limit(name, seconds / max_time, max_time - seconds, reached, advice, is_own=is_own))
    if budget is not None and (rents or cost > 0):
        name = f"--budget of {budget} USD"
        left_s = _lasts_s(budget - cost, sum(ledger.spans.rate(one.id) for one in group))
        reached = f"{who.format('spent')} {name}."
        advice = f"Raise it with `{command} --budget`."
        limits.append(Limit(name, _share(cost, budget), left_s, reached, advice, is_own=is_own))
    return limits


def monthly_limit(ledger: Ledger, cap: Decimal, config_file: str) -> Limit:
    now = ledger.clock.now()
    rate = ledger.spans.rate()
    began, ends = month_around(now)
    spent = ledger.spans.spent_since(began, now)
    left_s = _lasts_s(cap - spent, rate)
    if left_s is not None and left_s > ends - now:
        left_s = ends - now + (_lasts_s(cap, rate) or 0)
    name = f"monthly cap of {cap} USD for {datetime.fromtimestamp(now):%B %Y}"
    advice = f"Raise monthly_cap in {config_file}."
    return Limit(name, _share(spent, cap), left_s, f"This laptop has spent its {name}.", advice, is_sessions=False)


def soonest_s(limits: list[Limit], *, of_session: bool) -> float | None:
    return min((one.left_s for one in limits if one.is_sessions == of_session and one.left_s is not None), default=None)


def month_around(moment: float) -> tuple[float, float]:
    """In the laptop's time zone."""
    first = datetime.fromtimestamp(moment).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return first.timestamp(), (first + timedelta(days=32)).replace(day=1).timestamp()


def _share(spent: Decimal, allowed: Decimal) -> float:
    return float(spent / allowed) if allowed else 1


def _lasts_s(usd: Decimal, per_hour: float) -> float | None:
    return float(usd) / per_hour * 3600 if per_hour else None

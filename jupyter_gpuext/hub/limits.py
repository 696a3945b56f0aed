"""How much of its `--budget`, its `--max-time` and the monthly cap a session has used, and has left."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from ..model.units import format_duration
from ..settings import Settings
from .ledger import Ledger
from .records import SessionRecord

WARN_AT = 0.8


@dataclass(frozen=True)
class Limit:
    #: With its size, as in "--budget of 5 USD".
    name: str
    share_used: float
    #: At the present rate. None where that is nothing.
    left_s: float | None
    reached: str
    advice: str
    #: The user has said that it comes before work.
    is_hard: bool = True

    @property
    def refusal(self) -> str:
        return f"{self.reached} {self.advice}"

    @property
    def warning(self) -> str:
        soon = (
            "" if self.left_s is None else f" In {format_duration(self.left_s)} the session saves its work and sleeps."
        )
        return f"{self.share_used:.0%} of the {self.name} is used.{soon} {self.advice}"


def session_limits(ledger: Ledger, record: SessionRecord, settings: Settings, *, rents: bool) -> list[Limit]:
    budget, max_time, limits = settings.budget, settings.max_time, []
    if budget is None and max_time is None:
        return []
    seconds, cost = ledger.usage(record)
    if max_time is not None:
        name = f"--max-time of {format_duration(max_time)}"
        reached = f"The session has used its {name}."
        limits.append(Limit(name, seconds / max_time, max_time - seconds, reached, "Raise it with `set --max-time`."))
    if budget is not None and (rents or cost > 0):
        name, left_s = f"--budget of {budget} USD", _lasts_s(budget - cost, ledger.books.rate(record.id))
        reached = f"The session has spent its {name}."
        limits.append(Limit(name, _share(cost, budget), left_s, reached, "Raise it with `set --budget`."))
    return limits


def monthly_limit(ledger: Ledger, cap: Decimal, config_file: str) -> Limit:
    now, rate = ledger.clock.now(), ledger.books.rate()
    began, ends = month_around(now)
    spent = ledger.books.spent_since(began, now)
    if (left_s := _lasts_s(cap - spent, rate)) is not None and left_s > ends - now:
        left_s = ends - now + (_lasts_s(cap, rate) or 0)
    name = f"monthly cap of {cap} USD for {datetime.fromtimestamp(now):%B %Y}"
    advice = f"Raise monthly_cap in {config_file}."
    return Limit(name, _share(spent, cap), left_s, f"This laptop has spent its {name}.", advice, is_hard=False)


def soonest_s(limits: list[Limit], *, hard: bool) -> float | None:
    return min((one.left_s for one in limits if one.is_hard == hard and one.left_s is not None), default=None)


def month_around(moment: float) -> tuple[float, float]:
    """In the laptop's time zone."""
    first = datetime.fromtimestamp(moment).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return first.timestamp(), (first + timedelta(days=32)).replace(day=1).timestamp()


def _share(spent: Decimal, allowed: Decimal) -> float:
    return float(spent / allowed) if allowed else 1


def _lasts_s(usd: Decimal, per_hour: float) -> float | None:
    return float(usd) / per_hour * 3600 if per_hour else None

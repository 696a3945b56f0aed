"""`cost`: the ledger's spans, summed by session, provider and day."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from ...model.cost import AMOUNTS, Billed, CostReport, Range, RentOrBuy, Spend
from ..state.spans import Span, Spans
from .limits import month_around

#: A box that did not sleep would have been noticed by then.
LONGEST_SAVING_S = 12 * 3600
#: Usage of a shorter time is spread over this, or one busy afternoon would pass for a habit.
SHORTEST_HABIT_DAYS = 7
DAYS_A_MONTH = 30.4
#: How far the estimate for a box that was seen to end may be off.
TOLERANCE = 0.02


def cost_report(
    spans: Spans,
    now: float,
    names: Mapping[str, str],
    *,
    session: str | None = None,
    last_s: float | None = None,
    monthly_cap: Decimal | None = None,
    purchase_price: Decimal | None = None,
) -> CostReport:
    """`names` are the sessions', by id."""
    since = now - last_s if last_s else 0
    first = now
    cells: dict[tuple[str, str, str], Spend] = defaultdict(Spend)
    steps: dict[str, int] = {}
    unseen: list[Span] = []
    priced = [span for span in spans.all() if session in (None, span.session) and (span.price or span.volume_price)]
    names = _told_apart(names, [span.session for span in priced])
    for span in priced:
        if span.kind == "compute":
            steps[span.provider] = span.step_s
            unseen += [span] * (span.most_s is not None and span.began + span.most_s > since)
        elif span.kind == "sleep":
            span = span._replace(ended=span.began + min(span.seconds(now), LONGEST_SAVING_S))
        for day, share in _days(span.began, span.seconds(now), since):
            first = min(first, max(span.began, since))
            _add(cells[day, names.get(span.session, span.session), span.provider], span, share, now)
    rows = [
        replace(spend, day=day, session=name, provider=provider, billing_step_seconds=steps.get(provider))
        for (day, name, provider), spend in sorted(cells.items())
    ]
    overall = _sum(rows)
    by_provider = _grouped(rows, "provider")
    billed = (span for span in spans.open_spans() if span.price and session in (None, span.session))
    return CostReport(
        overall.total,
        overall,
        sorted(_grouped(rows, "session"), key=lambda one: -one.total),
        [replace(one, billing_step_seconds=steps.get(one.provider or "")) for one in by_provider],
        _grouped(rows, "day"),
        [replace(row, **_rounded([row])) for row in rows],
        [Billed(names.get(span.session, span.session), span.box, span.kind, span.price) for span in billed],
        round(float(spans.spent_since(month_around(now)[0], now)), 6),
        None if monthly_cap is None else float(monthly_cap),
        None if purchase_price is None else _rent_or_buy(overall, (now - first) / 86400, float(purchase_price)),
        range=_range(overall.total, unseen, since, now) if unseen else None,
    )


def _told_apart(names: Mapping[str, str], sessions: list[str]) -> dict[str, str]:
    """Of sessions with one name, the last keeps it, and each other gets its id too."""
    last = {names.get(one): one for one in sessions}
    return {one: name if last.get(name, one) == one else f"{name} ({one})" for one, name in names.items()}


def _range(total: float, unseen: list[Span], since: float, now: float) -> Range:
    def cost(spans: Iterable[Span]) -> float:
        return sum(span._replace(began=max(span.began, since)).cost(now) for span in spans)

    seen = total - cost(unseen)
    low = (seen + cost(span.lasting(span.least_s) for span in unseen)) * (1 - TOLERANCE)
    high = (seen + cost(span.lasting(span.most_s) for span in unseen)) * (1 + TOLERANCE)
    return Range(round(max(low, 0), 6), round(high, 6), len(unseen))


def _days(began: float, seconds: float, since: float) -> Iterator[tuple[str, float]]:
    """Each of the laptop's calendar days that a span touches after `since`, with its share of the span."""
    at = max(began, since)
    ended = began + seconds
    while at < ended:
        day = date.fromtimestamp(at)
        until = min(ended, max(datetime.combine(day + timedelta(days=1), time()).timestamp(), at + 1))
        yield day.isoformat(), (until - at) / seconds
        at = until


def _add(spend: Spend, span: Span, share: float, now: float) -> None:
    hours = share * span.seconds(now) / 3600
    billed = share * span.billed_hours(now)
    spend.total += share * span.cost(now)
    if span.kind == "sleep":
        spend.saved_by_sleep += span.price * hours
    elif span.kind == "disk":
        spend.disk += span.price * billed
    else:
        spend.hours += hours / span.sharers
        spend.compute += span.price * billed
        spend.volumes += span.volume_price * hours
        spend.saved_by_spot += max((span.on_demand_price or 0) - span.price, 0) * billed


def _rounded(rows: list[Spend]) -> dict[str, Any]:
    return {name: round(sum(getattr(row, name) for row in rows), 6) for name in AMOUNTS}


def _sum(rows: list[Spend]) -> Spend:
    return Spend(**_rounded(rows))


def _grouped(rows: Iterable[Spend], by: str) -> list[Spend]:
    groups: dict[str, list[Spend]] = defaultdict(list)
    for row in rows:
        groups[getattr(row, by)].append(row)
    return [replace(_sum(group), **{by: key}) for key, group in sorted(groups.items())]  # type: ignore[arg-type]


def _rent_or_buy(spent: Spend, days: float, purchase_price: float) -> RentOrBuy:
    days = max(days, SHORTEST_HABIT_DAYS)
    rent, hours = (amount * DAYS_A_MONTH / days for amount in (spent.total, spent.hours))
    months = round(purchase_price / rent, 1) if rent else None
    return RentOrBuy(purchase_price, round(days, 1), round(hours, 2), round(rent, 2), months)

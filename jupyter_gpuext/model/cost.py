"""What `cost` reports. Every amount is an estimate in US dollars."""

from __future__ import annotations

from dataclasses import dataclass, field

#: The fields of a `Spend` that add up.
AMOUNTS = ("hours", "compute", "disk", "volumes", "total", "saved_by_sleep", "saved_by_spot")


@dataclass
class Spend:
    """The hours and dollars of a session, a provider, a day, or all of them."""

    #: Of boxes running.
    hours: float = 0
    compute: float = 0
    #: Of stopped boxes.
    disk: float = 0
    #: While a box of ours had them.
    volumes: float = 0
    total: float = 0
    saved_by_sleep: float = 0
    saved_by_spot: float = 0
    #: What it is the spend of. Null means all of them.
    session: str | None = None
    provider: str | None = None
    day: str | None = None
    billing_step_seconds: int | None = None


@dataclass
class Billed:
    """Something that costs money right now."""

    session: str
    box_id: str
    kind: str
    price_per_hour: float


@dataclass
class RentOrBuy:
    """When a GPU of one's own would have paid for itself."""

    purchase_price: float
    #: How far back the usage goes, and what a month of it comes to.
    days: float
    hours_per_month: float
    rent_per_month: float
    #: Null where nothing was spent.
    months_to_pay_off: float | None


@dataclass
class Range:
    """The bounds of the total, where boxes ended while the laptop was away."""

    low: float
    high: float
    #: How many times a box's bill ended with nobody there to see when.
    unseen_ends: int


@dataclass
class CostReport:
    """The result of `cost`."""

    total: float
    overall: Spend
    by_session: list[Spend]
    by_provider: list[Spend]
    by_day: list[Spend]
    #: One for each day, session and provider.
    rows: list[Spend]
    billed_now: list[Billed]
    this_month: float
    monthly_cap: float | None
    rent_or_buy: RentOrBuy | None = None
    estimate: bool = field(default=True)
    #: What `total` may really be. Null where every box was seen to end.
    range: Range | None = None

"""Offers, and how they are ranked."""

from __future__ import annotations

import heapq
import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from .gpus import Gpu
from .text import printable
from .units import format_price

HOURS_A_MONTH = 720
HYPERSCALERS = ("aws", "azure", "gcp")
#: What a rental is taken to move, for providers that charge for transfer: packages and data in, results out.
TYPICAL_GB_IN = 10
TYPICAL_GB_OUT = 2
#: The download speed of a host that reports none, and the least that one is taken to have.
TYPICAL_MBIT = 1000
SLOWEST_MBIT = 10
#: Over how long that charge and the set-up are spread in the ranking, unless --hours says.
TYPICAL_HOURS = Decimal(2)
#: An offer that is unguarded, or cannot keep work, loses to a safe one that costs up to so much of its price.
SAFETY_IS_WORTH = Decimal("1.1")
_NO_GPU = Gpu("", None)
#: These are sold only with an ARM processor.
_ARM_GPUS = re.compile("T4G|(?:NVIDIA )?G[HB][0-9]", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Volume:
    """Storage of the user's at a provider, which outlives any box."""

    provider: str
    id: str
    name: str
    region: str
    #: Where a region is not enough to reach it.
    zone: str = ""
    #: Where the provider mounts it. Empty for a disk that we mount.
    mount_point: str = ""
    price_per_hour: Decimal = Decimal(0)

    def __str__(self) -> str:
        return printable(self.name or self.id)


@dataclass(frozen=True, slots=True)
class Offer:
    """A kind of machine that a provider rents out, with its price."""

    provider: str
    #: USD for the whole machine, disk included.
    price_per_hour: Decimal
    #: The provider's own name for it. With the region and `spot`, it tells the offer from all others.
    name: str = ""
    gpu: Gpu = _NO_GPU
    gpu_count: int = 0
    region: str = ""
    spot: bool = False
    #: In a data centre, as against on a stranger's computer.
    secure: bool = True
    #: None where the provider does not say.
    cpus: float | None = None
    ram_gb: float | None = None
    net_mbit: float | None = None
    reliability: float | None = None
    cuda: float | None = None
    max_disk_gb: float | None = None
    #: USD for a typical rental's transfer.
    transfer_cost: Decimal = Decimal(0)
    #: When a price that is not live was last known to hold.
    as_of: float | None = None
    #: Whatever else the provider needs to create it.
    terms: dict[str, str] | None = field(default=None, hash=False)
    #: The provider says that its processor is ARM. Read `is_arm`, since most do not say.
    arm: bool = False
    #: The provider's name for what `--image` asks for, and the CUDA version that the driver must then support.
    image: str = ""
    image_cuda: float = 0
    volume: Volume | None = None
    #: USD for its disk while it is stopped.
    stopped_per_hour: Decimal = Decimal(0)
    #: On a marketplace, the computer behind it, which may be offered under many names.
    machine: str = ""
    #: USD for each further GB that it downloads.
    price_per_gb_in: Decimal = Decimal(0)

    @property
    def is_arm(self) -> bool:
        return self.arm or bool(_ARM_GPUS.match(self.gpu.name))

    @property
    def id(self) -> str:
        """Safe to paste into a shell."""
        parts = (self.provider, self.name, self.region, "spot" * self.spot)
        return ":".join(re.sub(r"[^\w.]+", "-", part, flags=re.ASCII).strip("-") for part in parts if part).lower()

    @property
    def is_sound(self) -> bool:
        """A provider gives a price of zero for an offer that it does not have."""
        return self.price_per_hour.is_finite() and 0 < self.price_per_hour < 10**6 and self.gpu_count > 0

    def __str__(self) -> str:
        what = f"{self.gpu_count}x {self.gpu}" if self.gpu_count > 1 else str(self.gpu)
        details = ", ".join(filter(None, [self.region, "spot" * self.spot]))
        where = f"{self.provider} ({details})" if details else self.provider
        return f"{what} on {where} at {format_price(self.price_per_hour)} USD an hour"


#: Offers that differ in neither GPU, count nor kind, cheapest first. That is their order by value too.
PriceList = list[Offer]


def storage_per_hour(gb: float, per_gb_month: Decimal) -> Decimal:
    return round(Decimal(str(gb)) * per_gb_month / HOURS_A_MONTH, 8)


def with_disk(price: Decimal, disk_gb: float, per_gb_month: Decimal) -> Decimal:
    return round(price + storage_per_hour(disk_gb, per_gb_month), 4) if price > 0 else price


@dataclass(frozen=True)
class Payload:
    """What a new box of a session needs besides its image and packages."""

    download_bytes: int = 0
    laptop_bytes: int = 0
    laptop_bytes_per_s: float = math.inf

    def set_up_s(self, offer: Offer) -> float:
        """The two sources work side by side, and share the host's link."""
        host_bytes_per_s = max(offer.net_mbit or TYPICAL_MBIT, SLOWEST_MBIT) * 1e6 / 8
        in_all = TYPICAL_GB_IN * 1e9 + self.download_bytes + self.laptop_bytes
        return max(in_all / host_bytes_per_s, self.laptop_bytes / self.laptop_bytes_per_s)

    def price_of_use(self, offer: Offer, hours: Decimal | None = None) -> Decimal:
        """USD for an hour of work, with its share of the set-up's time and of the transfer."""
        transfer = offer.transfer_cost + offer.price_per_gb_in * (self.download_bytes + self.laptop_bytes) / 10**9
        set_up = offer.price_per_hour * round(self.set_up_s(offer)) / 3600
        return offer.price_per_hour + (transfer + set_up) / (hours or TYPICAL_HOURS)


#: Where no session is meant.
NO_PAYLOAD = Payload()


def rank(
    offers: Iterable[Offer],
    sort: str,
    limit: int,
    hours: Decimal | None = None,
    price_lists: Iterable[Iterable[Offer]] = (),
    is_risky: Callable[[Offer], bool] = lambda offer: False,
    payload: Payload = NO_PAYLOAD,
) -> list[Offer]:
    """Best first. At the same price an on-demand offer beats a spot one, and a live one a listed one.

    `price_lists` are more offers, each list in order already. Only as much of them is read as gets into the result.
    """

    def order(offer: Offer) -> tuple[Decimal | float, bool, bool, bool]:
        price = payload.price_of_use(offer, hours) * (SAFETY_IS_WORTH if is_risky(offer) else 1)
        # By value, a GPU of unknown speed comes last.
        score = price if sort == "price" else float(price) / ((offer.gpu.tflops or 1e-9) * offer.gpu_count)
        return score, is_risky(offer), offer.spot, offer.as_of is not None

    return list(itertools.islice(heapq.merge(sorted(offers, key=order), *price_lists, key=order), limit))


def hyperscaler_prices(offers: Iterable[Offer]) -> dict[tuple[str, int | None], Offer]:
    """By model and memory, the on-demand offer with the lowest price for each GPU. Some sell only eights."""
    best: dict[tuple[str, int | None], Offer] = {}
    for offer in offers:
        if offer.provider in HYPERSCALERS and not offer.spot:
            rival = best.setdefault((offer.gpu.name, offer.gpu.memory_gb), offer)
            if offer.price_per_hour * rival.gpu_count < rival.price_per_hour * offer.gpu_count:
                best[offer.gpu.name, offer.gpu.memory_gb] = offer
    return best


def saving(offer: Offer, against: Offer) -> Decimal:
    """As a share of what `against` costs for as many GPUs."""
    return 1 - offer.price_per_hour * against.gpu_count / (against.price_per_hour * offer.gpu_count)

"""Narrow a list of offers, and say which filter emptied it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from . import cuda_builds
from .errors import NotFound
from .hints import Hint, Step
from .offers import Offer, PriceList
from .units import format_price

_ON_DEMAND = "on-demand only"
_EUROPE = "AT BE BG CH CY CZ DE DK EE ES FI FR GB GR HR HU IE IS IT LT LU LV MT NL NO PL PT RO SE SI SK".lower()
_COUNTRIES = {
    "finland": "fi",
    "france": "fr",
    "germany": "de",
    "iceland": "is",
    "ireland": "ie",
    "italy": "it",
    "netherlands": "nl",
    "norway": "no",
    "poland": "pl",
    "spain": "es",
    "sweden": "se",
    "switzerland": "ch",
    "uk": "gb",
    "australia": "au",
    "canada": "ca",
    "india": "in",
    "japan": "jp",
    "singapore": "sg",
}


class Rule(NamedTuple):
    """One filter in force, and how to relax it."""

    #: As the user would write it, and what to do about it.
    name: str
    remedy: str
    passes: Callable[[Offer], bool]
    #: It says the same of every offer in a `PriceList`.
    is_per_list: bool = False


@dataclass(frozen=True)
class Filters:
    """The settings that narrow a list of offers."""

    count: int | None = None
    spot: bool = False
    providers: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()
    max_price: Decimal | None = None
    min_reliability: float = 0
    secure: bool = False
    #: RunPod's community hosts may have no public address, which shows only once one has been rented.
    community: bool = True
    disk: float = 0
    min_ram: float = 0
    min_cpus: float = 0
    min_net: float = 0
    min_cuda: float = 0
    #: The version of PyTorch that is to be installed.
    torch: str = ""

    def rules(self) -> list[Rule]:
        """Those in force. Memory and CPUs must be stated to count; the other minimums hold where reported."""
        f = self
        lower = "Lower it"
        drop = "Change it or leave it out"
        cap = f.max_price or Decimal(0)
        candidates = [
            (f.providers, f"--provider {','.join(f.providers)}", drop, lambda o: o.provider in f.providers),
            (f.regions, f"--region {','.join(f.regions)}", drop, lambda o: is_in(o.region, f.regions)),
            (f.secure, "--secure", "Use --no-secure", lambda o: o.secure),
            (not f.community, "--no-community", "Add --community", lambda o: o.secure or o.provider != "runpod"),
            (f.min_ram, f"--min-ram {f.min_ram:g}", lower, lambda o: (o.ram_gb or 0) >= f.min_ram),
            (f.min_cpus, f"--min-cpus {f.min_cpus:g}", lower, lambda o: (o.cpus or 0) >= f.min_cpus),
            (f.min_net, f"--min-net {f.min_net:g}", lower, lambda o: o.net_mbit is None or o.net_mbit >= f.min_net),
            (
                f.max_price is not None,
                f"--max-price {format_price(cap)}",
                "Raise it",
                lambda o: o.price_per_hour <= cap,
            ),
            (
                f.min_reliability,
                f"--min-reliability {f.min_reliability:g}",
                lower,
                lambda o: o.reliability is None or o.reliability >= f.min_reliability,
            ),
            (f.disk, f"--disk {f.disk:g}", lower, lambda o: o.max_disk_gb is None or o.max_disk_gb >= f.disk),
            (f.min_cuda, f"--min-cuda {f.min_cuda:g}", lower, lambda o: o.cuda is None or o.cuda >= f.min_cuda),
            (
                f.torch,
                f"the need for a build of PyTorch {f.torch} that suits its GPU and driver",
                "Take another GPU or another PyTorch, or use --env image",
                lambda o: _has_build(f.torch, o),
            ),
        ]
        of_price_list = [
            (not f.spot, _ON_DEMAND, "Add --spot", lambda o: not o.spot),
            (f.count, f"the GPU count of {f.count}", "Give another, as in A100:8", lambda o: o.gpu_count == f.count),
        ]
        return [
            Rule(name, remedy, passes, is_per_list=group is of_price_list)
            for group in (candidates, of_price_list)
            for in_force, name, remedy, passes in group
            if in_force
        ]


def passing(offers: Iterable[Offer], rules: Sequence[Rule]) -> Iterator[Offer]:
    for rule in rules:
        offers = filter(rule.passes, offers)
    return iter(offers)


def passing_on(price_list: PriceList, rules: Sequence[Rule]) -> Iterator[Offer]:
    if not all(rule.passes(first) for first in price_list[:1] for rule in rules if rule.is_per_list):
        return iter(())
    return passing(price_list, [rule for rule in rules if not rule.is_per_list])


def narrow(offers: Iterable[Offer], rules: Sequence[Rule]) -> list[Offer]:
    return list(passing(offers, rules))


def why_none(what: str, offers: Sequence[Offer], rules: Sequence[Rule]) -> NotFound:
    """`offers` are all that have the GPU, and `rules` let none of them through."""
    for rule in rules:
        if left := narrow(offers, [other for other in rules if other is not rule]):
            cause = f"No offer for {what} passes {rule.name}. Without it, the cheapest is {min(left, key=_price)}."
            steps = (Step("Allow spot", flag="spot"),) * (rule.name == _ON_DEMAND)
            return NotFound(cause, hint=Hint(f"{rule.remedy}.", steps))
    nearest = min(offers, key=lambda offer: (sum(not rule.passes(offer) for rule in rules), offer.price_per_hour))
    names = " and ".join(rule.name for rule in rules if not rule.passes(nearest))
    return NotFound(f"No offer for {what} passes {names}. Without them, the cheapest is {nearest}. Change them.")


@functools.lru_cache(maxsize=4096)
def is_in(region: str, wanted: tuple[str, ...]) -> bool:
    """By whole words, so `us` finds us-east-1, eastus2 and `Texas, US`, and not Russia."""
    words = _words(region)
    if not {"us", "usa"}.isdisjoint(words):  # `de` is Germany, and not Delaware
        places = ["us", "usa"]
        whole = [one for one in wanted if len(one) > 2]
    else:
        places = [_COUNTRIES[word] for word in words if word in _COUNTRIES]
        whole = list(wanted)
        if not {"eu", "eur", "europe"}.isdisjoint(words) or set(_EUROPE.split()) & {*places, *words[-1:]}:
            places += ["eu", "europe"]
    return any(one in places for one in wanted) or any(
        f" {' '.join(_words(one))} " in f" {' '.join(words)} " for one in whole
    )


def _has_build(torch: str, offer: Offer) -> bool:
    if offer.gpu.vendor not in (None, "NVIDIA"):
        return True
    return cuda_builds.fitting(torch, offer.gpu.compute_capability, offer.cuda, is_arm=offer.is_arm) != []


def _price(offer: Offer) -> Decimal:
    return offer.price_per_hour


def _words(text: str) -> list[str]:
    apart = re.sub(
        r"(north|south|east|west|central)(?=(?:north|south|east|west|central|us|europe))", r"\1 ", text.lower()
    )
    return re.findall(r"[^\W\d_]+|\d+", apart)

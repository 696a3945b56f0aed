"""One budget for all boxes of a sweep, its worst case, and the user's consent to that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_DOWN, Decimal

from ...model import api
from ...model.errors import needs_consent
from ...model.text import counted
from ...model.units import format_price
from ...settings import Settings
from ..front import Front
from ..verbs import Verbs


@dataclass
class Quote:
    """What the boxes would cost."""

    #: If the laptop never returns. None where nothing bounds it.
    worst_case_usd: float | None
    #: Of one box of the best offer.
    price_per_hour: float
    text: str


def limits_for(settings: Mapping[str, str], runs: int, of: int) -> dict[str, str]:
    """The flags that give a box with so many of the runs its part of the budget."""
    if (budget := Settings(**settings).budget) is None:
        return {}
    part = (budget * runs / of).quantize(Decimal("0.000001"), ROUND_DOWN)
    # A budget that is a flag would lift the default `away`, which one from the folder's file does not.
    return {"budget": f"{part.normalize():f}"} | {name: settings[name] for name in ("away",) if name in settings}


def quote(verbs: Verbs, request: api.AttachRequest, settings: Mapping[str, str], sizes: Sequence[int]) -> Quote:
    """`sizes` has the number of runs of each box. Whatever an attach would refuse is refused here."""

    def tried(size: int, offer: str | None) -> api.Outcome:
        options = request.options | limits_for(settings, size, sum(sizes))
        return verbs.send_attach(replace(request, dry_run=True, options=options, offer=offer))

    best = tried(sizes[0], request.offer)
    boxes = f"{len(sizes)} box{'es' * (len(sizes) > 1)}"
    if not best.offers:
        bound = f" {worst_case_line(best.worst_case_usd)}" * (best.worst_case_usd != 0)
        return Quote(best.worst_case_usd, 0, f"{counted(sum(sizes), 'run')} to do, on {boxes}.{bound}")
    first = best.offers[0]
    # An offer may be a single machine, so the other boxes may be those further down the list.
    dearest = max(best.offers[: len(sizes)], key=lambda one: one.price_per_hour)
    others = {size: tried(size, dearest.id if dearest is not first else request.offer) for size in set(sizes[1:])}
    amounts = [one.worst_case_usd for one in (best, *(others[size] for size in sizes[1:]))]
    worst = total(amounts)
    count = f"{first.gpu_count} x " * (first.gpu_count > 1)
    prices = " to ".join(dict.fromkeys(format_price(one.price_per_hour) for one in (first, dearest)))
    budget = Settings(**settings).budget
    limit = "It has no --budget." if budget is None else f"Its --budget is {budget} USD in all."
    text = (
        f"{counted(sum(sizes), 'run')} to do, on {boxes} like {count}{first.gpu}{' spot' * first.spot} at "
        f"{first.provider}{f' ({first.caution})' * bool(first.caution)}, "
        f"for {prices} USD an hour{' each' * (len(sizes) > 1)}. {limit} {worst_case_line(worst)}"
    )
    return Quote(worst, first.price_per_hour, text)


def agree(front: Front, quoted: Quote, *, yes: bool) -> None:
    if yes or quoted.worst_case_usd == 0:
        front.warn(quoted.text)
    elif front.ask(api.Prompt("", f"{quoted.text} Go on?", "confirm")) != "yes":
        raise needs_consent(f"{quoted.text} Nothing was rented.", "Add --yes to agree.")


def total(amounts: Sequence[float | None]) -> float | None:
    return None if None in amounts else round(sum(filter(None, amounts)), 2)


def worst_case_line(usd: float | None) -> str:
    if usd is None:
        return "If the laptop never returns, nothing bounds its cost."
    return f"If the laptop never returns, it costs at most {usd:,.2f} USD."

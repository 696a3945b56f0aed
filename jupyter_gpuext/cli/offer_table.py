"""Offers as a table."""

from __future__ import annotations

from collections.abc import Callable

from ..model.api import OfferInfo, OfferList
from ..model.text import counted
from ..model.units import format_duration, format_price
from .render import table

SHOWN = 20


def offer_table(found: OfferList, hours: str | None, program: str, *, everything: bool) -> str:
    groups = rows_of(found, everything=everything)
    columns: dict[str, Callable[[OfferInfo], str]] = {
        "GPU": full_name,
        "USD/H": lambda offer: format_price(offer.price_per_hour),
        "+TRANSFER": lambda offer: f"{offer.transfer_cost:.2f}" * (offer.transfer_cost >= 0.005),
        f"USD/{(hours or '').upper().rstrip('H ')}H ": lambda offer: (
            "" if offer.total is None else f"{offer.total:.2f}"
        ),
        "SAVING": lambda offer: "" if offer.saving_percent is None else f"{offer.saving_percent}%",
        "TFLOPS/USD": lambda offer: f"{offer.tflops_per_dollar:.0f}" if offer.tflops_per_dollar else "",
        "KIND": kind_of,
        "CAUTION": lambda offer: offer.caution,
        "PRICE": price_age,
    }
    used = {title: cell for title, cell in columns.items() if any(cell(group[0]) for group in groups)}
    rows = [(*map(str.strip, used), "ID")]
    for first, *others in groups:
        rows.append((*(cell(first) for cell in used.values()), first.id + f" +{len(others)}" * bool(others)))
    return "\n".join([table(rows), *notes_on(found, groups, program)])


def rows_of(found: OfferList, *, everything: bool) -> list[list[OfferInfo]]:
    return [[offer] for offer in found.offers] if everything else _alike(found.offers)[:SHOWN]


def _alike(offers: list[OfferInfo]) -> list[list[OfferInfo]]:
    """A cloud that sells one machine at one price in thirty regions takes one row."""
    groups: dict[tuple[object, ...], list[OfferInfo]] = {}
    for offer in offers:
        likeness: tuple[object, ...]
        likeness = (offer.provider, full_name(offer), offer.price_per_hour, offer.spot, offer.secure, offer.caution)
        likeness += (offer.session,)
        groups.setdefault(likeness, []).append(offer)
    return list(groups.values())


def notes_on(found: OfferList, groups: list[list[OfferInfo]], program: str) -> list[str]:
    firsts = [group[0] for group in groups]
    notes = [
        f"{offer.session} has that box up: `{program} attach --with {offer.session}` shares it, at no further cost."
        for offer in firsts
        if offer.session
    ]
    if found.has_more or len(groups) < len(found.offers):
        total = "Over " * found.has_more + counted(len(found.offers), "offer")
        notes.append(f"{total} in all; +N is that many more alike. --all lists up to 1,000, one by one.")
    if rivals := sorted({offer.saving_against for offer in firsts if offer.saving_against}):
        notes.append(f"The saving is against the same GPU on demand at {', '.join(rivals)}.")
    if any(offer.guarded is False for offer in firsts):
        notes.append("unguarded: with the laptop away it cannot end itself, unless you `login PROVIDER --share-key`.")
    if any(offer.keeps_work is False for offer in firsts):
        notes.append("keeps no work: with the laptop away for the --away time, it is destroyed with what is not home.")
    needs: dict[str, dict[str, None]] = {}
    for offer in firsts:
        if offer.needs:
            what = "gpuext login PROVIDER" if offer.needs_login else offer.needs
            needs.setdefault(what, {})[offer.provider] = None
    for what, (first, *others) in needs.items():
        notes.append(
            f"Renting from {', '.join([first, *others])} needs: {what if others else what.replace('PROVIDER', first)}"
        )
    if any(not offer.needs for offer in firsts):
        notes.append(f"`{program} attach` with the same GPU and filters rents the best one; --offer ID rents that one.")
    return notes


def kind_of(offer: OfferInfo) -> str:
    kind = ("spot" if offer.spot else "on-demand") + ("" if offer.secure else ", community")
    return f"yours, {kind}" if offer.session else kind


def full_name(offer: OfferInfo) -> str:
    parts = [f"{offer.gpu_count}x" * (offer.gpu_count > 1), offer.gpu, offer.gpu_form]
    return " ".join(filter(None, [*parts, f"{offer.gpu_memory_gb}GB" * bool(offer.gpu_memory_gb)]))


def price_age(offer: OfferInfo) -> str:
    return "live" if offer.live else f"catalog, {_age(offer.age_seconds or 0)} old"


def _age(seconds: int) -> str:
    unit = next(size for size in (86400, 3600, 60, 1) if seconds >= size or size == 1)
    return format_duration(seconds // unit * unit)

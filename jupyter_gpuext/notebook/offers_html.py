"""Offers as a table for a cell. It has few columns, so that it fits a narrow page, with details on a second line."""

from __future__ import annotations

from ..cli.offer_table import full_name, kind_of, notes_on, price_age, rows_of
from ..model.api import OfferInfo, OfferList
from ..model.units import format_price
from .tags import Markup, tag, with_code

_LEFT = "text-align: left; vertical-align: top; white-space: normal"
_RIGHT = "text-align: right; vertical-align: top; white-space: normal"


def offers_html(found: OfferList, hours: str | None, *, everything: bool) -> str:
    groups = rows_of(found, everything=everything)
    titles = [("GPU", _LEFT), ("Provider", _LEFT), ("USD/h", _RIGHT)]
    titles += [(f"USD for {hours.lower().rstrip('h ')} h", _RIGHT)] if hours else []
    head = tag("tr", *(tag("th", title, style=style) for title, style in [*titles, ("ID", _LEFT)]))
    rows = (_row(first, len(others), has_total=bool(hours)) for first, *others in groups)
    table = tag("table", tag("thead", head), tag("tbody", *rows), style="table-layout: auto; margin-left: 0")
    notes = (tag("div", tag("small", *with_code(text))) for text in notes_on(found, groups, "%gpu"))
    # Or the editor would take what lies between two dollar signs for a formula.
    return tag("div", table, *notes, class_="tex2jax_ignore mathjax_ignore")


def _row(offer: OfferInfo, alike: int, *, has_total: bool) -> Markup:
    speed = f"{offer.tflops_per_dollar:.0f} TFLOPS/USD" if offer.tflops_per_dollar else ""
    kind = [kind_of(offer), speed]
    transfer = f"+{offer.transfer_cost:.2f} transfer" * (offer.transfer_cost >= 0.005)
    saving = "" if offer.saving_percent is None else f"saves {offer.saving_percent}%"
    total = _cell("" if offer.total is None else f"{offer.total:.2f}", [saving], _RIGHT)
    return tag(
        "tr",
        _cell(full_name(offer), kind, _LEFT),
        _cell(offer.provider, [offer.region or "", offer.caution], _LEFT),
        _cell(format_price(offer.price_per_hour), [price_age(offer), transfer], _RIGHT),
        *[total] * has_total,
        tag("td", tag("small", offer.id + f" +{alike}" * bool(alike)), style=f"{_LEFT}; word-break: break-all"),
    )


def _cell(text: str, details: list[str], style: str) -> Markup:
    return tag("td", tag("div", tag("strong", text)), tag("small", ", ".join(filter(None, details))), style=style)

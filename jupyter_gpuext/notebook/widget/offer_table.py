"""A page of offers, sorted by any column, of which one is chosen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ipywidgets as widgets

from ...model.api import OfferInfo
from ...model.text import printable
from ...model.units import format_price
from ..tags import tag
from .markup import button, faint, row, show

PAGE = 8


class Column(NamedTuple):
    """How a column shows and sorts an offer."""

    text: Callable[[OfferInfo, float], str]
    #: Least for the offer that comes first.
    key: Callable[[OfferInfo], Any]


def gpu_of(offer: OfferInfo) -> str:
    return f"{offer.gpu_count}x " * (offer.gpu_count > 1) + offer.gpu + " (spot)" * offer.spot


def _owner_of(offer: OfferInfo) -> str:
    return f"up: {offer.session}" if offer.session else offer.provider


def _if(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


COLUMNS = {
    "GPU": Column(lambda o, _: gpu_of(o), lambda o: o.gpu),
    "USD/h": Column(lambda o, _: format_price(o.price_per_hour), lambda o: o.price_per_hour * o.handicap),
    "Total": Column(lambda o, hours: f"{o.price_per_hour * hours:,.2f}", lambda o: o.price_per_hour),
    "Memory": Column(lambda o, _: _if(o.gpu_memory_gb, "{} GB"), lambda o: -(o.gpu_memory_gb or 0)),
    "TFLOPS": Column(lambda o, _: _if(o.tflops, "{:,.0f}"), lambda o: -(o.tflops or 0)),
    "Provider": Column(lambda o, _: "⚠ " * bool(o.caution) + _owner_of(o), lambda o: o.provider),
    "Region": Column(lambda o, _: o.region or "", lambda o: (not o.region, o.region or "")),
    "Reliability": Column(lambda o, _: _if(o.reliability, "{:.1%}"), lambda o: -(o.reliability or 0)),
    "Price is": Column(lambda o, _: "paid" if o.session else "live" if o.live else "catalog", lambda o: not o.live),
}


class OfferTable:
    """The picker's table of offers."""

    def __init__(self, on_choice: Callable[[], None]) -> None:
        self._on_choice = on_choice
        self._offers = list[OfferInfo]()
        self._column = "USD/h"
        self._is_reversed = False
        self._first = 0
        self._hours = 1.0
        self.chosen: OfferInfo | None = None
        self._heads = {name: button(name, functools.partial(self.sort_by, name)) for name in COLUMNS}
        self._rows = [
            widgets.Box([widgets.HTML(), button("", functools.partial(self._choose, place))]).add_class("gpuext-w-row")
            for place in range(PAGE)
        ]
        self._back = button("Previous", lambda: self._turn(-PAGE))
        self._on = button("Next", lambda: self._turn(PAGE))
        self._place = widgets.HTML()
        head = widgets.Box(list(self._heads.values())).add_class("gpuext-w-cells")
        self.view = widgets.VBox([widgets.VBox([head, *self._rows]), row(self._back, self._on, self._place)])

    def fill(self, offers: Sequence[OfferInfo]) -> None:
        """The choice stays if it is still on sale. Otherwise it is the first offer that can be rented."""
        self._offers = list(offers)
        earlier = self.chosen and self.chosen.id
        self._sort()
        same = (one for one in self._offers if one.id == earlier)
        rentable = (o for o in self._offers if not o.needs)
        self.chosen = next(same, None) or next(rentable, None) or next(iter(self._offers), None)
        self._draw()

    def set_hours(self, hours: float) -> None:
        self._hours = hours
        self._draw()

    def sort_by(self, column: str) -> None:
        self._is_reversed = column == self._column and not self._is_reversed
        self._column = column
        self._sort()
        self._draw()

    def _sort(self) -> None:
        self._offers.sort(key=COLUMNS["USD/h"].key)
        self._offers.sort(key=COLUMNS[self._column].key, reverse=self._is_reversed)
        self._offers.sort(key=lambda offer: not offer.session)
        self._first = 0

    def _turn(self, step: int) -> None:
        if 0 <= self._first + step < len(self._offers):
            self._first += step
            self._draw()

    def _choose(self, place: int) -> None:
        if self._first + place < len(self._offers):
            self.chosen = self._offers[self._first + place]
            self._draw()

    def _draw(self) -> None:
        page = self._offers[self._first : self._first + PAGE]
        for name, head in self._heads.items():
            title = f"For {self._hours:g} h" if name == "Total" else name
            head.description = title + (" ▴" if self._is_reversed else " ▾") * (name == self._column)
        for place, line in enumerate(self._rows):
            show(line, page[place:])
            if page[place:]:
                self._draw_row(line, page[place])
        self._back.disabled = not self._first
        self._on.disabled = self._first + PAGE >= len(self._offers)
        marks = {f"⚠ {offer.provider}: {offer.caution}": None for offer in page if offer.caution}
        place_text = f"{self._first + 1} to {self._first + len(page)} of {len(self._offers):,}"
        self._place.value = faint(" · ".join([place_text, *marks]))
        show(self.view, page)
        self._on_choice()

    def _draw_row(self, line: Any, offer: OfferInfo) -> None:
        texts = [column.text(offer, self._hours) for column in COLUMNS.values()]
        kinds = "gpuext-w-cells" + " chosen" * (offer is self.chosen) + " faint" * bool(offer.needs)
        line.children[0].value = tag("div", *(tag("span", text) for text in texts), class_=kinds, aria_hidden="true")
        line.children[1].description = printable(", ".join(filter(None, texts)))

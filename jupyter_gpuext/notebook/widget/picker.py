"""Filters, the offers that pass them, and the line that attaches the chosen one."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from importlib.metadata import entry_points

import ipywidgets as widgets

from ...client import HubClient
from ...environment import laptop
from ...model import api
from ...model.errors import GpuextError
from ...model.units import format_price
from ..tags import tag
from .markup import button, faint, field, note, row, show
from .offer_plot import plot
from .offer_table import OfferTable, gpu_of
from .own_machine import PLACES, OwnMachine

#: Older prices are fetched again before anything is rented at them.
FRESH_S = 60


class Picker:
    """The part of the widget that chooses where to attach."""

    def __init__(self, client: HubClient, folder: Callable[[], str], attach: Callable[[list[str]], None]) -> None:
        self._client = client
        self._folder = folder
        self._attach = attach
        self._offers: list[api.OfferInfo] = []
        self._serial = 0
        self._fetched_at = 0.0
        self._keys_seen = 0
        self._key_pages: dict[str, str] = {}
        self._lock = threading.Lock()
        clouds = sorted({point.name for point in entry_points(group="jupyter_gpuext.providers")} - {"local", *PLACES})
        self._gpu = field(widgets.Text, "GPU", 150, placeholder="A100, 24GB…", continuous_update=False)
        self._count = field(widgets.Dropdown, "Count", 90, options=[1, 2, 4, 8])
        self._provider = field(widgets.Dropdown, "Provider", 160, options=["any", *clouds])
        self._price = field(widgets.Text, "Most USD/h", 140, placeholder="any", continuous_update=False)
        self._spot = field(widgets.Checkbox, "Allow spot", 95, indent=False)
        hours = field(widgets.BoundedFloatText, "Hours", 100, value=8, min=0.1, max=100_000, step=1)
        self._status, self._plot, self._line, self._need = (widgets.HTML() for _ in range(4))
        self._button = button("Attach", self.attach_chosen, button_style="primary")
        self._table = OfferTable(self._show_choice)
        self._table.set_hours(hours.value)
        hours.observe(lambda change: self._table.set_hours(change.new), "value")
        filters = (self._gpu, self._count, self._provider, self._price, self._spot)
        for control in filters:
            control.observe(lambda _: self.refresh(), "value")
        here = button("Try it on this machine", lambda: attach(["local"]), tooltip="%gpu attach local")
        choice = row(self._button, here, self._line)
        parts = self._status, self._table.view, self._plot, self._need, choice, OwnMachine(attach).view
        self.view = widgets.VBox([row(*filters, hours), *parts])

    def refresh(self, then: Callable[[], None] = lambda: None) -> None:
        self._serial += 1
        self._keys_seen = self._keys_changed()
        self._status.value = faint("Asking the providers…")
        self._button.disabled = True
        threading.Thread(target=self._fetch, args=(self._serial, then), daemon=True).start()

    @property
    def has_missed_a_key(self) -> bool:
        """One has been added or removed since the offers were listed."""
        return self._keys_seen != self._keys_changed()

    def _keys_changed(self) -> int:
        with contextlib.suppress(OSError):
            return self._client.home.keys_changed.stat().st_mtime_ns
        return 0

    def _fetch(self, serial: int, then: Callable[[], None]) -> None:
        gpu = self._gpu.value.strip() or "any"
        price = self._price.value.strip()
        provider = self._provider.value
        options = {"spot": str(self._spot.value).lower(), **({"max_price": price} if price else {})}
        options |= {"provider": provider} if provider != "any" else {}
        wanted = gpu if ":" in gpu else f"{gpu}:{self._count.value}"
        try:
            found = self._client.offers(
                api.OffersRequest(laptop.provider_environ(), wanted, options, None, self._folder())
            )
            offers = found.offers
            notes = "".join(map(note, found.warnings))
        except GpuextError as error:
            offers = []
            notes = note(str(error), "error")
        with self._lock:
            if serial != self._serial:
                return
            self._offers = offers
            self._fetched_at = time.time()
            self._status.value = notes
            self._table.fill(offers)
        then()
        if not self._key_pages and any(offer.needs_login for offer in offers):
            with contextlib.suppress(GpuextError):
                providers = self._client.providers(api.ProviderRequest(laptop.provider_environ()))
                self._key_pages = {one.name: one.key_page for one in providers if one.key_page.startswith("https://")}
                self._show_need()

    def _words(self, offer: api.OfferInfo) -> list[str]:
        price = self._price.value.strip()
        chosen = ["--with", offer.session] if offer.session else ["--offer", offer.id]
        return [*chosen, *(["--max-price", price] if price else [])]

    def _show_choice(self) -> None:
        offer = self._table.chosen
        self._plot.value = plot(self._offers, offer)
        self._button.disabled = not offer or bool(offer.needs)
        price = offer and f" {gpu_of(offer)} for {format_price(offer.price_per_hour)} USD an hour"
        self._button.description = (
            f"Share the box of {offer.session}" if offer and offer.session else f"Attach{price or ''}"
        )
        self._line.value = tag("code", " ".join(["%gpu attach", *self._words(offer)])) if offer else ""
        self._show_need()

    def _show_need(self) -> None:
        offer = self._table.chosen
        needs = offer and offer.needs
        show(self._need, needs)
        if offer and offer.needs_login:
            # It is not typed here, as a notebook can store the values of its widgets.
            text = f"Renting there needs a key. Add it in the GPU sidebar, or run `{needs}` in a terminal. "
            page = self._key_pages.get(offer.provider)
            link = [tag("a", "Get a key", href=page, target="_blank", rel="noopener")] if page else []
            self._need.value = note(text, after=link)
        elif needs:
            self._need.value = note(f"Renting this needs {needs}.")

    def attach_chosen(self, *flags: str) -> None:
        seen = self._table.chosen
        if not seen or self._button.disabled:
            return

        def attach_unless_changed() -> None:
            now = self._table.chosen
            if now and now.id == seen.id and now.price_per_hour <= seen.price_per_hour:
                self._attach([*self._words(now), *flags])
            else:
                self._status.value += note("That offer has gone, or costs more now. Nothing was rented. Choose again.")

        if time.time() - self._fetched_at > FRESH_S:
            self.refresh(attach_unless_changed)
        else:
            attach_unless_changed()

"""The form for a session's limits."""

from __future__ import annotations

import ipywidgets as widgets

from ...model import api
from ...model.units import format_duration
from .command import Command, Run
from .markup import button, faint, field, row, show

_LABELS = {
    "idle": "Sleep when idle for",
    "away": "Longest time without the laptop",
    "budget": "Budget in USD",
    "max_time": "Longest time on boxes",
    "max_price": "Highest price in USD an hour",
}


class Limits:
    """It stays open, with what was typed, until the hub has taken the values."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._fields = {name: field(widgets.Text, label, 280) for name, label in _LABELS.items()}
        self._in_force: dict[str, str] = {}
        advice = widgets.HTML(faint("Times read 90s, 15m or 1h30m. Write off for no limit."))
        buttons = row(button("Set", self._set, button_style="primary"), button("Close", self.close), advice)
        self.view = widgets.VBox([row(*self._fields.values()), buttons])
        self.close()

    def open(self, info: api.SessionInfo) -> None:
        times = {"idle": info.idle_seconds, "away": info.away_seconds, "max_time": info.max_time_seconds}
        money = {"budget": info.budget, "max_price": info.max_price}
        self._in_force = {name: format_duration(seconds) for name, seconds in times.items()}
        self._in_force |= {name: "off" if usd is None else f"{usd:g}" for name, usd in money.items()}
        for name, text in self._in_force.items():
            self._fields[name].value = text
        show(self.view, True)

    def close(self) -> None:
        show(self.view, False)

    def _set(self) -> None:
        changed = {name: one.value for name, one in self._fields.items() if one.value != self._in_force[name]}
        if changed:
            self._run(Command(["set"], request=api.SetRequest(options=changed)))
        else:
            self.close()

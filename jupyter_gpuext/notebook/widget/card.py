"""A session as it is now, with its buttons."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.metadata import version

import ipywidgets as widgets

from ...cli.render import age
from ...model.api import CheckpointInfo, SessionInfo, Usage
from ...model.states import State
from ...model.text import counted, printable, some
from ...model.units import format_bytes, format_duration, format_price
from .markup import Markup, button, faint, note, row, show, tag
from .offer_table import gpu_of

#: Before version 7, a kernel takes no click while a cell runs.
_CLICKS_WAIT = version("ipykernel").startswith("6.")

_NOT_ATTACHED = "Cells run on the laptop, not in this session. `%gpu attach --resume` goes on with it."

#: Memory is sold in these.
GIB = 2**30

#: Runs a verb, after this question if there is one.
Run = Callable[[list[str], str | None], None]


class Card:
    """The part of the widget that shows a session."""

    def __init__(self, run: Run) -> None:
        self._facts = widgets.HTML()
        self._earlier = widgets.Dropdown(description="Go back to", style={"description_width": "initial"})
        self._earlier.layout.width = "380px"
        self._wake = button("Wake", lambda: run(["wake"], None), button_style="primary")
        self._sleep = button("Sleep", lambda: run(["sleep"], None))
        self._checkpoint = button("Checkpoint", lambda: run(["checkpoint"], None))
        down = button("Shut down", lambda: run(["down"], "Save the work, release the box and end the session?"))
        self._restoring = row(self._earlier, button("Restore", lambda: run(["restore", self._earlier.value], None)))
        self._waiting = widgets.HTML(faint("A click takes effect when the running cell ends."))
        buttons = row(self._wake, self._sleep, self._checkpoint, down, self._waiting)
        self.view = widgets.VBox([self._facts, buttons, self._restoring])

    def update(self, info: SessionInfo, *, is_attached: bool) -> None:
        self._facts.value = _describe(info, is_attached)
        cap = "" if info.wakes_at_most is None else f" for up to {format_price(info.wakes_at_most)} USD an hour"
        self._wake.description = "Keep awake" if info.box_id else f"Wake{cap}"
        is_sleepy = info.sleeps_in_seconds is not None and info.sleeps_in_seconds <= (info.idle_seconds or 0) / 4
        show(self._wake, info.state in (State.ASLEEP, State.FAILED) or is_sleepy)
        show(self._sleep, info.box_id)
        show(self._checkpoint, info.box_id)
        show(self._waiting, _CLICKS_WAIT and info.state is State.BUSY)

    def list_earlier(self, checkpoints: Sequence[CheckpointInfo]) -> None:
        chosen = self._earlier.value
        self._earlier.options = [
            (printable(f"{one.id}: {some(one.variables, 4) or 'no variables'}"), one.id) for one in checkpoints
        ]
        ids = [one.id for one in checkpoints]
        self._earlier.value = chosen if chosen in ids else next(iter(ids), None)
        show(self._restoring, checkpoints)


def _describe(info: SessionInfo, is_attached: bool) -> Markup:
    facts: dict[str, Sequence[object]] = {}
    if offer := info.offer:
        place = ", ".join(filter(None, [offer.provider, offer.region]))
        facts["Box"] = [f"{gpu_of(offer)} on {place}, at {format_price(info.price_per_hour)} USD an hour"]
    else:
        without = f"on its way from {info.target}" if info.box_id else "none; the next cell gets one"
        facts["Box"] = [f"{info.target}: {info.hardware}" if info.hardware else without]
    if info.shared_with:
        facts["Shared with"] = [some(info.shared_with)]
    if info.usage and info.box_id:
        facts |= _use(info.usage)
    facts["Cost so far"] = [f"{info.cost:.2f} USD"]
    if info.budget:
        facts["Cost so far"] = [_meter(info.cost, info.budget), f"{info.cost:.2f} of {info.budget:.2f} USD"]
    if info.box_id:
        after = f"after {format_duration(info.idle_seconds)} idle" if info.idle_seconds else "never"
        facts["Sleeps"] = [after if info.sleeps_in_seconds is None else f"in {format_duration(info.sleeps_in_seconds)}"]
    if info.box_id or info.at_risk:
        facts["At risk"] = ["; ".join(info.at_risk) or "nothing"]
    if info.conflicts:
        facts["Conflicts"] = [some(info.conflicts)]
    if saved := info.checkpoint:
        held = f"{counted(len(saved.variables), 'variable')}, {format_bytes(saved.bytes)}"
        facts["Checkpoint"] = [f"{age(saved.created)}: {held}"]
    if info.stopped:
        facts["Kept disks"] = [f"{format_price(sum(box.price_per_hour for box in info.stopped))} USD an hour"]
    cells = (part for name, value in facts.items() for part in (faint(name), tag("span", *value)))
    is_unguarded = info.guard is not None and info.guard.state == "unguarded"
    warnings = [info.hint, "Unguarded: with the laptop away, nothing releases this box." * is_unguarded]
    warnings += [_NOT_ATTACHED] * (not is_attached and info.state is not State.ENDED)
    notes = [*(note(text, "error") for text in [info.problem] if text), *map(note, filter(None, warnings))]
    title = tag("div", tag("span", info.name, class_="title"), faint(f" · {info.state.value}"))
    return tag("div", title, *notes, tag("div", *cells, class_="facts"))


def _use(usage: Usage) -> dict[str, Sequence[object]]:
    kind = "CPU"
    percent = usage.cpu_percent
    used = usage.memory_used
    total = usage.memory_total
    if gpus := usage.gpus:
        kind = "GPU"
        percent = sum(gpu.percent or 0 for gpu in gpus) / len(gpus)
        used = sum(gpu.memory_used or 0 for gpu in gpus)
        total = sum(gpu.memory_total or 0 for gpu in gpus)
    return {
        f"{kind} use": [_meter(percent, 100), f"{percent:.0f}%"],
        "GPU memory" if gpus else "Memory": [_meter(used, total), f"{used / GIB:.1f} of {total / GIB:.0f} GB"],
    }


def _meter(value: float, most: float) -> Markup:
    return tag("meter", value=value, max=most or 1, aria_hidden="true")

"""Price against speed, as SVG. No I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...model.api import OfferInfo
from ...model.units import format_price
from ..tags import Markup, tag

WIDTH = 760
HEIGHT = 170
DOT = 4
LEFT = 48
RIGHT = 16
TOP = 18
BOTTOM = 32


def plot(offers: Sequence[OfferInfo], chosen: OfferInfo | None) -> Markup:
    """Both axes are logarithmic, as the offers span a factor of hundreds. The best value is top left."""
    known = {(offer.price_per_hour, offer.tflops): offer for offer in (*offers, chosen) if offer and offer.tflops}
    if not known:
        return Markup("")
    x_of, prices = _axis([price for price, _ in known], LEFT, WIDTH - RIGHT)
    y_of, speeds = _axis([speed or 0 for _, speed in known], HEIGHT - BOTTOM, TOP)
    parts = [
        tag("text", "FP16 TFLOPS", x=0, y=10),
        tag("text", "USD an hour", x=WIDTH, y=HEIGHT - 2, text_anchor="end"),
    ]
    for price in prices:
        parts.append(tag("line", x1=x_of(price), x2=x_of(price), y1=TOP, y2=HEIGHT - BOTTOM))
        parts.append(tag("text", f"{price:g}", x=x_of(price), y=HEIGHT - BOTTOM + 14, text_anchor="middle"))
    for speed in speeds:
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y_of(speed), y2=y_of(speed)))
        parts.append(tag("text", f"{speed:,g}", x=LEFT - 6, y=y_of(speed) + 4, text_anchor="end"))
    # Of dots that would cover each other, one is drawn. The chosen one comes last, and so on top.
    apart = {(x_of(price) // DOT, speed): offer for (price, speed), offer in known.items() if offer is not chosen}
    for offer in [*apart.values(), *(offer for offer in known.values() if offer is chosen)]:
        title = tag("title", f"{offer.gpu} on {offer.provider}, {format_price(offer.price_per_hour)} USD an hour")
        place = {"cx": x_of(offer.price_per_hour), "cy": y_of(offer.tflops or 0)}
        parts.append(
            tag("circle", title, **place, r=6 if offer is chosen else DOT, class_="chosen" * (offer is chosen))
        )
    return tag(
        "svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", width="100%", role="img", aria_label="Price against speed"
    )


def _axis(values: list[float], start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    low = min(values) / 1.3
    high = max(values) * 1.3
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 2, 3, 5, 7) if high / low < 6 else (1, 2, 5) if high / low < 200 else (1,)
    ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
    return lambda value: round(start + (end - start) * math.log(value / low) / math.log(high / low), 1), ticks

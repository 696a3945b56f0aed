"""The one line that says, before anything is rented, what becomes of a box when the laptop is away."""

from __future__ import annotations

from ..model.capabilities import Capabilities
from ..model.offers import Offer
from ..model.units import format_duration
from ..settings import Settings
from .records import BoxRecord


def away_line(offer: Offer, can: Capabilities, settings: Settings, *, can_end_itself: bool) -> str:
    limits = " or ".join(
        flag for flag, value in (("--budget", settings.budget), ("--max-time", settings.max_time)) if value is not None
    )
    if not can_end_itself:
        return _unguarded(offer, can, limits)
    stops = can.can_keep_disk(spot=offer.spot)
    if settings.idle is None and not limits:
        return (
            "If the laptop goes away, it is billed until the laptop is back, since --idle is off and no limit is set."
        )
    idle = f"after {format_duration(settings.idle)} idle" if settings.idle is not None else ""
    when = " or ".join(filter(None, [idle, limits and f"at {limits}"]))
    if stops and can.self_release == "power off":
        return f"If the laptop goes away, it stops itself {when}, and its disk is kept and billed."
    if stops:
        how = "destroyed if its work is home, else stopped with its disk"
        return f"If the laptop goes away, it ends itself {when}: {how}."
    if not idle:
        return f"If the laptop goes away, it destroys itself {when}, with any work that is not home."
    otherwise = (
        f"until {limits} destroys it, work and all" if limits else "until the laptop is back (--max-time bounds that)"
    )
    return f"If the laptop goes away, it destroys itself {idle} if its work is home; if not, it is billed {otherwise}."


def allocation_line(box: BoxRecord) -> str:
    if box.can_keep_disk:
        return f"With the laptop away, the {box.can.kind} then ends itself, and its work stays on the cluster's disk."
    return "With the laptop away, the pod then ends itself if its work is home; with a --volume, in any case."


def opt_in(offer: Offer, can: Capabilities) -> str:
    return can.how_to_guard or f"`gpuext login {offer.provider} --share-key`"


def _unguarded(offer: Offer, can: Capabilities, limits: str) -> str:
    opening = "It is unguarded: with the laptop away,"
    cure = f"{opt_in(offer, can)} lets it end itself"
    if can.expiry and limits:
        timer = "deletes it, disk and all," if can.expiry == "destroy" else "stops it within an hour or so"
        reach = ", if that is within a week" * (can.expiry == "stop")  # a later limit sets no timer
        return f"{opening} it is billed even if idle, until {offer.provider} {timer} after {limits}{reach}; {cure}."
    hints = [cure] * (can.self_release == "account key") + ["--max-time sets the provider's timer"] * bool(can.expiry)
    advice = f"; {', and '.join(hints)}" if hints else ""
    return f"{opening} nothing releases it, and it is billed until the laptop is back{advice}."

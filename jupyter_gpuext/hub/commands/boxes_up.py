"""The user's boxes that are up, as offers: sharing one costs nothing more, and waits in no queue."""

from __future__ import annotations

from dataclasses import replace

from ...model.api import OfferInfo, OfferList, OffersRequest
from ...model.errors import GpuextError, UsageError
from ...model.hints import Hint, Step
from ...model.offers import Offer
from ...model.targets import parse_target
from ...model.wishes import Wish
from ...providers.base import Access
from ...settings import Settings
from ..core import Hub
from ..offers.listing import list_offers, offer_info
from ..session.session import Session
from ..state.records import Setup

#: The id of such an offer is this and the session's name. `--offer` takes it for `--with`.
WITH = "with:"


async def offers_with_boxes_up(hub: Hub, access: Access, request: OffersRequest) -> OfferList:
    try:
        found = await list_offers(hub.fleet.market, access, request, hub.home.config_file)
    except GpuextError as error:
        if isinstance(error, UsageError) or not _as_offers(hub, request):
            raise
        found = OfferList([], False, [str(error)])
    return replace(found, offers=[*_as_offers(hub, request), *found.offers])


def as_offer(session: Session) -> OfferInfo:
    assert session.lease
    name = session.record.name
    return replace(offer_info(session.lease.box.record.offer), id=WITH + name, session=name)


def fitting_box(hub: Hub, setup: Setup, own: Session | None) -> Hint | None:
    """For an `attach` that is about to rent, or to queue."""
    wish = parse_target(setup.target).wish
    settings = Settings(**setup.settings)
    for session in _awake(hub) if settings.nodes == 1 else ():
        assert session.lease
        box = session.lease.box.record
        is_same_cluster = box.can.is_queued and session.record.setup.target == setup.target
        fits = _fits(box.offer, wish, settings) if wish else is_same_cluster and settings.gpus == session.settings.gpus
        if fits and session is not own:
            name = session.record.name
            gain = "at no further cost" if wish else "with no wait in the queue"
            text = f"The box of {name} is up and fits: `attach --with {name}` shares it, {gain}."
            return Hint(text, (Step(f"Share the box of {name}", "attach", WITH + name, "offer"),))
    return None


def has_gpus(offer: Offer, wish: Wish) -> bool:
    return offer.gpu_count >= (wish.count or 1) and wish.admits(offer.gpu)


def _as_offers(hub: Hub, request: OffersRequest) -> list[OfferInfo]:
    wish = (parse_target(request.gpu).wish if request.gpu else None) or Wish(count=None)
    settings = Settings(**request.options)
    return [as_offer(one) for one in _awake(hub) if one.lease and _fits(one.lease.box.record.offer, wish, settings)]


def _fits(offer: Offer, wish: Wish, settings: Settings) -> bool:
    """A spot box fits without `--spot` too, since the user has chosen it."""
    filters = replace(settings.filters(None), spot=True, max_price=None)
    return has_gpus(offer, wish) and all(rule.passes(offer) for rule in filters.rules())


def _awake(hub: Hub) -> list[Session]:
    """One session for each machine. A `gpuext run` is about to end, and so is none to build on."""
    found: dict[str, Session] = {}
    for session in (one.session for one in hub.sessions.supervisors.values()):
        lease = session.lease
        if lease and lease.is_sound and not lease.group.workers and not session.record.is_a_run:
            found.setdefault(lease.box.record.machine_id, session)
    return list(found.values())

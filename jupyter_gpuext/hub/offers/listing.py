"""`offers`: what there is to rent, best first."""

from __future__ import annotations

import time
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

from ...model.api import OfferInfo, OfferList, OffersRequest
from ...model.errors import GpuextError, NotFound, Unreachable, UsageError
from ...model.filters import Filters, passing, passing_on, why_none
from ...model.offers import HYPERSCALERS, NO_PAYLOAD, SAFETY_IS_WORTH, Offer, hyperscaler_prices, rank, saving
from ...model.targets import parse_target
from ...model.text import printable, some
from ...model.units import parse_number
from ...model.wishes import Wish, nobody_offers, unknown_gpu
from ...project import project_of
from ...providers.base import Access
from ...providers.images import vendor_of
from ...settings import Settings, resolve
from .market import Market, Survey

MAX_LISTED = 1000
MAX_HOURS = 100_000


async def list_offers(market: Market, access: Access, request: OffersRequest, config_file: Path) -> OfferList:
    folder = project_of(Path(request.folder), Path.home()) if request.folder else None
    values, warnings = resolve(config_file, folder, request.options)
    settings = Settings(**values)
    wish = _wish(request.gpu)
    hours = _hours(request.hours)
    access = replace(access, settings=settings)
    filters = settings.filters(wish.count)
    if "max_price" not in request.options:  # the standing cap is on renting, not on looking
        filters = replace(filters, max_price=None)
    asked = (*settings.provider, *HYPERSCALERS) if settings.provider and hours else settings.provider
    survey = await market.survey(wish, access, asked)
    rules = filters.rules()
    price_lists = (passing_on(price_list, rules) for price_list in survey.price_lists)
    if not (
        best := rank(passing(survey.loose, rules), settings.sort, MAX_LISTED + 1, hours, price_lists, survey.is_risky)
    ):
        raise await nothing_fits(market, wish, access, filters, survey)
    against = (
        hyperscaler_prices([*survey.loose, *(price_list[0] for price_list in survey.price_lists)]) if hours else {}
    )
    infos = []
    for offer in best[:MAX_LISTED]:
        is_over_cap = settings.max_price is not None and offer.price_per_hour > settings.max_price
        needs = survey.needs.get(offer.provider) or ("a higher --max-price" if is_over_cap else None)
        info = offer_info(offer, needs, guarded=survey.is_guarded(offer), keeps_work=survey.keeps_work(offer))
        info.needs_login = offer.provider in survey.without_login
        if hours:
            info.total = float((offer.price_per_hour * hours).quantize(Decimal("0.01"), ROUND_HALF_UP))
        if rival := against.get((offer.gpu.name, offer.gpu.memory_gb)):
            info.saving_percent = round(100 * saving(offer, rival))
            info.saving_against = rival.provider
        infos.append(info)
    return OfferList(infos, len(best) > MAX_LISTED, warnings + survey.warnings)


async def nothing_fits(market: Market, wish: Wish, access: Access, filters: Filters, survey: Survey) -> GpuextError:
    """Providers were asked narrowly, so the wider question may be needed to tell what stood in the way."""
    if not survey.has_prices and not filters.providers:
        causes = " ".join(list(dict.fromkeys(survey.troubles.values()))[:1])
        return Unreachable(f"No list of prices can be reached, and none is cached. {causes}")
    offers = survey.offers
    if not offers and (pinned := _why_pinned_to_nothing(wish, access.settings, survey)):
        return NotFound(printable("\n".join([pinned, *survey.warnings])))
    if not offers or filters.providers:
        wider = replace(access, settings=access.settings.but(spot=True))
        offers = (await market.survey(replace(wish, count=None), wider)).offers or offers
    if not offers and wish.unknown_models:
        return unknown_gpu(wish.unknown_models[0])
    why = why_none(str(wish), offers, filters.rules()) if offers else nobody_offers(wish)
    return NotFound(printable("\n".join([*survey.warnings, why.message])), hint=why.hint)


def _why_pinned_to_nothing(wish: Wish, settings: Settings, survey: Survey) -> str | None:
    if set(survey.left_out) - set(survey.without_image):
        vendor = vendor_of(settings.image)
        needs = f", which is for {vendor} GPUs" if vendor else ""
        return f"No offer for {wish} can run --image {settings.image}{needs}. Take another GPU or image."
    if volume := survey.volume:
        regions = sorted({offer.region for offer in survey.elsewhere} - {""})
        others = f" There are some in {some(regions)}." if regions else ""
        return (
            f"The volume {volume} is in {volume.region} at {volume.provider}, which has no offer for {wish} now."
            f"{others} Take another GPU, or add --wait 1h to `attach`."
        )
    if survey.left_out and not wish.unknown_models:
        return f"No provider that has --image {settings.image} offers {wish} now. Take another GPU or image."
    return None


def offer_info(
    offer: Offer, needs: str | None = None, *, guarded: bool | None = None, keeps_work: bool | None = None
) -> OfferInfo:
    gpu = offer.gpu
    tflops = gpu.tflops and round(gpu.tflops * offer.gpu_count, 1)
    overhead = NO_PAYLOAD.price_of_use(offer) / offer.price_per_hour if offer.price_per_hour else 1
    return OfferInfo(
        id=offer.id,
        provider=offer.provider,
        gpu=printable(gpu.name),
        gpu_count=offer.gpu_count,
        gpu_memory_gb=gpu.memory_gb,
        spot=offer.spot,
        price_per_hour=float(offer.price_per_hour),
        region=printable(offer.region) or None,
        live=offer.as_of is None,
        age_seconds=None if offer.as_of is None else max(0, round(time.time() - offer.as_of)),
        needs=needs,
        gpu_form=gpu.form,
        vendor=gpu.vendor,
        compute_capability=gpu.compute_capability,
        tflops=tflops,
        bandwidth=gpu.bandwidth,
        tflops_per_dollar=tflops and round(tflops / float(offer.price_per_hour), 1),
        secure=offer.secure,
        reliability=offer.reliability,
        cpus=offer.cpus,
        ram_gb=offer.ram_gb and round(offer.ram_gb, 1),
        net_mbit=offer.net_mbit,
        cuda=offer.cuda,
        transfer_cost=float(offer.transfer_cost),
        guarded=guarded,
        keeps_work=keeps_work,
        handicap=round(float(overhead * (SAFETY_IS_WORTH if False in (guarded, keeps_work) else 1)), 4),
    )


def _wish(text: str | None) -> Wish:
    if not text:
        return Wish(count=None)
    if not (wish := parse_target(text).wish):
        raise UsageError("Only GPUs have offers. Name one, as in `offers A100`, or leave it out.")
    return wish


def _hours(text: str | None) -> Decimal | None:
    try:
        return None if text is None else Decimal(str(parse_number(text, 0.01, MAX_HOURS, "h")))
    except UsageError as error:
        raise UsageError(f"--hours: {error}") from None

"""Ask every provider for its offers at once, and fill the gaps from the catalog."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...link.tasks import within
from ...model.capabilities import Capabilities
from ...model.errors import BadKey, GpuextError, Transient, UsageError
from ...model.offers import Offer, PriceList, Volume
from ...model.targets import CLOUD, Target
from ...model.text import printable, quoted, suggestion
from ...model.wishes import Wish
from ...providers import images
from ...providers.base import Access, Provider
from ...providers.catalog import cache as catalog
from ...providers.registry import Providers
from .bad_machines import BadMachines
from .price_cache import PriceCache
from .volumes import find_volume

log = logging.getLogger(__name__)
#: For a list to look at, and for one to rent from.
TIMEOUT_S = 5
RENT_TIMEOUT_S = 30
#: An AMI is looked for in every region.
IMAGE_TIMEOUT_S = 30


@dataclass
class Survey:
    """All offers that have the GPU, before any filter: those of the providers themselves, and the catalog's."""

    loose: list[Offer] = field(default_factory=list)
    price_lists: list[PriceList] = field(default_factory=list)
    #: By provider, what it takes to rent its offers. One that is ready is not here.
    needs: dict[str, str] = field(default_factory=dict)
    #: Of those, the ones for which `login` is what it takes.
    without_login: set[str] = field(default_factory=set)
    troubles: dict[str, str] = field(default_factory=dict)
    with_key: list[str] = field(default_factory=list)
    with_bad_key: list[str] = field(default_factory=list)
    #: Whether any list of prices could be had.
    has_prices: bool = False
    #: With one, only the offers that can mount it are here, and `elsewhere` has its provider's others.
    volume: Volume | None = None
    elsewhere: list[Offer] = field(default_factory=list)
    #: By provider, why `--image` left none of its offers, and those that do not have the image at all.
    left_out: dict[str, str] = field(default_factory=dict)
    without_image: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Of the providers that can be rented from here: what each can do, and whose boxes could not end themselves.
    can: dict[str, Capabilities] = field(default_factory=dict)
    unguarded: set[str] = field(default_factory=set)

    def keeps_work(self, offer: Offer) -> bool | None:
        return self.can[offer.provider].can_keep_disk(offer) if offer.provider in self.can else None

    def is_guarded(self, offer: Offer) -> bool | None:
        return offer.provider not in self.unguarded if offer.provider in self.can else None

    def is_risky(self, offer: Offer) -> bool:
        return offer.provider in self.unguarded or self.keeps_work(offer) is False

    @property
    def warnings(self) -> list[str]:
        """One for each cause, since a missing network fails them all alike."""
        return [
            *_by_cause("No live prices for", self.troubles),
            *_by_cause("--image leaves out", self.left_out),
            *self.notes,
        ]

    @property
    def offers(self) -> list[Offer]:
        return [*self.loose, *itertools.chain.from_iterable(self.price_lists)]

    @property
    def rentable(self) -> list[Offer]:
        return [offer for offer in self.loose if offer.provider not in self.needs]


def _by_cause(opening: str, reasons: dict[str, str]) -> list[str]:
    causes: dict[str, list[str]] = {}
    for name, reason in sorted(reasons.items()):
        causes.setdefault(reason, []).append(name)
    return [printable(f"{opening} {', '.join(names)}. {cause}") for cause, names in causes.items()]


class Market:
    """Gathers the offers of all providers."""

    def __init__(self, providers: Providers, cache_folder: Path) -> None:
        self._providers = providers
        self.price_cache = PriceCache(cache_folder)
        self.bad_machines = BadMachines(cache_folder / "duds.json")

    async def survey(self, wish: Wish, access: Access, only: Collection[str] = (), *, to_rent: bool = False) -> Survey:
        """`only` narrows it to those providers, and `to_rent` to those that have a key."""
        clouds, broken = self._providers.clouds()
        known = sorted({*clouds, *broken, *catalog.CLOUDS})
        for name in only:
            if name not in known:
                raise UsageError(f"Unknown provider {quoted(name)}.{suggestion(name, known)} Use {', '.join(known)}.")
        volume, notes = await find_volume(clouds, access) if access.settings.volume else (None, [])
        names = [volume.provider] if volume else [name for name in known if not only or name in only]
        survey = Survey(troubles={name: broken[name] for name in names if name in broken}, volume=volume, notes=notes)
        wish = replace(wish, vendor=images.vendor_of(access.settings.image) or wish.vendor)
        found = await asyncio.gather(
            *(self._ask(name, clouds.get(name), wish, access, survey, to_rent) for name in names)
        )
        survey.loose += [offer for offers in found for offer in offers]
        if volume:
            offers = survey.offers
            survey.price_lists = []
            survey.loose = [replace(offer, volume=volume) for offer in offers if offer.region == volume.region]
            survey.elsewhere = [offer for offer in offers if offer.region != volume.region]
        if access.settings.image:
            await self._keep_to_image(survey, {name: clouds.get(name) for name in names}, access)
        return survey

    async def _keep_to_image(self, survey: Survey, providers: dict[str, Provider | None], access: Access) -> None:
        wanted = access.settings.image
        offers = survey.offers
        survey.price_lists = []
        asked = sorted({*survey.with_key, *(offer.provider for offer in offers)} & set(providers))

        async def fitting(name: str) -> list[Offer]:
            own = [offer for offer in offers if offer.provider == name]
            try:
                if not (provider := providers[name]):
                    raise images.NoImage("It cannot be rented from here.")
                asking = replace(access, only_keys=()) if name in survey.with_bad_key else access
                kept = await within(provider.with_image(own, asking), IMAGE_TIMEOUT_S)
                if own and not kept:
                    survey.left_out[name] = "The image does not suit the GPU, driver, processor or region on offer."
                return kept
            except asyncio.TimeoutError:
                survey.left_out[name] = f"It did not list its images within {IMAGE_TIMEOUT_S} seconds."
            except GpuextError as error:
                survey.left_out[name] = str(error)
                survey.without_image += [name] * isinstance(error, images.NoImage)
            return []

        survey.loose = [offer for kept in await asyncio.gather(*map(fitting, asked)) for offer in kept]
        is_preset = images.normal(wanted) in images.PRESETS
        hint = "" if is_preset else suggestion(wanted, images.PRESETS)
        if survey.left_out and (
            len(survey.without_image) == len(asked) or (hint and not survey.loose and wanted.isalpha())
        ):
            step = (
                "Take another, or another provider." if is_preset else f"The presets are {', '.join(images.PRESETS)}."
            )
            opening = f"The image {quoted(wanted, 200)} cannot be had.{hint} {step}"
            raise UsageError("\n".join([opening, *survey.warnings]))

    async def _ask(
        self, name: str, provider: Provider | None, wish: Wish, access: Access, survey: Survey, to_rent: bool
    ) -> list[Offer]:
        survey.needs[name] = f"gpuext login {name}" if provider else "its own console, then attach ssh://"
        if provider:
            survey.without_login.add(name)
        limit_s = RENT_TIMEOUT_S if to_rent else TIMEOUT_S
        deadline = time.monotonic() + limit_s
        try:
            key = await provider.key(access) if provider else None
            if key:
                survey.with_key.append(name)
            if provider:
                can = provider.capabilities
                survey.can[name] = can
                if can.self_release == "none" or (can.self_release == "account key" and not (key and key.is_shared)):
                    survey.unguarded.add(name)
            if provider and (key or (provider.capabilities.open_prices and not to_rent)):
                asking = self._live(name, provider, wish, replace(access, only_keys=(key,) if key else ()), survey)
                offers = await within(asking, limit_s)
                survey.has_prices = True
                return offers
        except asyncio.TimeoutError:
            self._fail(name, Transient(f"It did not answer within {limit_s} seconds. Try again later."), survey)
        except GpuextError as error:
            self._fail(name, error, survey)
        except Exception:
            log.exception("The provider %s failed", name)
            self._fail(name, GpuextError("Its adapter met a fault. Please report it, with the hub's log."), survey)
        if not to_rent:
            await self._add_listed(name, wish, access, survey, max(0, deadline - time.monotonic()))
        return []

    async def _live(self, name: str, provider: Provider, wish: Wish, access: Access, survey: Survey) -> list[Offer]:
        try:
            offers = await provider.offers(Target(CLOUD, wish=wish), access)
        except BadKey as error:
            if not (access.only_keys and provider.capabilities.open_prices):
                raise
            self._fail(name, error, survey)
            return await self._live(name, provider, wish, replace(access, only_keys=()), survey)
        if access.only_keys:
            del survey.needs[name]
            survey.without_login.discard(name)
        fitting = {gpu for gpu in {offer.gpu for offer in offers} if wish.admits(gpu)}
        offers = [offer for offer in offers if offer.gpu in fitting and offer.is_sound]
        if provider.capabilities.open_prices:
            self.price_cache.keep(name, wish, access, offers)
        return offers

    async def _add_listed(self, name: str, wish: Wish, access: Access, survey: Survey, patience_s: float) -> None:
        """Prices that are not live."""
        if name in catalog.CLOUDS:
            try:
                price_lists = await access.catalog.price_lists(name, wish, access.environ, patience_s)
                survey.price_lists += price_lists
                survey.has_prices = True
            except GpuextError as error:
                survey.troubles.setdefault(name, str(error))
        elif name in survey.troubles and (seen := self.price_cache.find(name, wish, access)) is not None:
            survey.loose += seen
            survey.has_prices = True

    @staticmethod
    def _fail(name: str, error: GpuextError, survey: Survey) -> None:
        survey.troubles.setdefault(name, str(error))
        if isinstance(error, BadKey):
            survey.with_bad_key.append(name)
        elif name in survey.with_key:
            survey.needs[name] = "an answer from it"

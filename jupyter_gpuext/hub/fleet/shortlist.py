"""The offers that a launch works through, best first, and what the user is told and asked about them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path

from ...environment.declared import read_declared
from ...environment.translate import Platform, translate
from ...model import hints
from ...model.api import OfferInfo
from ...model.errors import (
    BadKey,
    BoxGone,
    GpuextError,
    NoCapacity,
    NoCredit,
    NotFound,
    RateLimited,
    Refused,
    Transient,
    UnknownOutcome,
    needs_consent,
)
from ...model.filters import Filters, narrow
from ...model.offers import NO_PAYLOAD, SAFETY_IS_WORTH, Offer, Payload, Volume, rank
from ...model.targets import parse_target
from ...model.text import counted, printable, quoted
from ...model.units import format_duration, format_price
from ...retry import Backoff
from ...settings import Settings
from ..billing.worst_case import WorstCase
from ..offers.group_filters import for_group
from ..offers.listing import nothing_fits, offer_info
from ..offers.market import Survey
from ..state.events import Reporter
from ..state.records import Setup
from .fleet import Fleet

#: A wake may cost this much of the session's first price, unless --max-price was given.
WAKE_FACTOR = Decimal("1.25")
#: For each provider, so that one with many offers that fail does not shut out the rest.
MAX_TRIED = 8


def _torch_version(setup: Setup) -> str:
    """The one that `--env auto` will install, where that is fixed."""
    folder = Path(setup.folder)
    return translate(setup.context, read_declared(folder, start=setup.start), (), folder, Platform(""))[0].versions.get(
        "torch", ""
    )


def wake_cap(setup: Setup, settings: Settings, first_price: Decimal | None) -> Decimal | None:
    if not first_price or "max_price" in setup.flags:
        return settings.max_price
    return min(cap for cap in (first_price * WAKE_FACTOR, settings.max_price) if cap is not None)


class Shortlist:
    """Orders the offers that fit a session, asks for consent, and drops those that fail."""

    def __init__(
        self,
        fleet: Fleet,
        setup: Setup,
        environ: Mapping[str, str],
        *,
        offer_id: str | None = None,
        first_price: Decimal | None = None,
        is_last_resort: Callable[[Offer], bool] = lambda offer: False,
        may_ask: bool = True,
        payload: Payload = NO_PAYLOAD,
    ) -> None:
        """With `offer_id` it holds that offer alone. `first_price` and `is_last_resort` are for a wake."""
        self._is_last_resort = is_last_resort
        self._may_ask = may_ask
        self._payload = payload
        settings = Settings(**setup.settings)
        self._target = parse_target(setup.target)
        self._fleet = fleet
        self._market = fleet.market
        self._setup = setup
        self._wish = self._target.wish
        self._filters = settings.filters(self._target.wish.count if self._target.wish else None)
        if self._wish and settings.env == "auto":
            self._filters = replace(self._filters, torch=_torch_version(setup))
        self._first_price = None if "max_price" in setup.flags else first_price
        if self._first_price:
            self._filters = replace(self._filters, max_price=wake_cap(setup, settings, first_price))
        if offer_id and self._wish:
            offer_id = offer_id.strip().lower()
            settings = settings.but(spot=offer_id.endswith(":spot"))
            self._wish = replace(self._wish, offer=offer_id, count=None)
            self._filters = Filters(spot=True, providers=(offer_id.partition(":")[0],), max_price=settings.max_price)
        if settings.nodes > 1:
            self._filters = for_group(self._filters, self._target, settings, fleet.providers)
        self._access = fleet.access(settings, environ, setup.context)
        self._deadline = time.monotonic() + (settings.wait or 0)
        self._pauses = Backoff(2, 60)
        self._survey: Survey | None = None
        #: Not to be tried again, also when the list is fetched anew.
        self._struck: list[Callable[[Offer], bool]] = []
        self._failures: list[str] = []
        self._declined: Refused | None = None
        self.offers: list[Offer] = []

    @property
    def cap(self) -> Decimal | None:
        return self._filters.max_price

    def describe(self, offer: Offer) -> str:
        if (nodes := self._access.settings.nodes) == 1:
            return str(offer)
        return f"{nodes} nodes for {format_price(nodes * offer.price_per_hour)} USD an hour, each {offer}"

    def keep_to(self, volume: Volume) -> None:
        """For a wake: the volume that the session had, whatever its name has come to mean."""
        if not self._survey:
            settings = self._access.settings.but(volume=f"{volume.provider}:{volume.id}")
            self._access = replace(self._access, settings=settings)

    def expect(self, payload: Payload) -> None:
        """Ranks the offers again, once the sizes are known."""
        self._payload = payload
        if self._survey and self._wish:
            self._rank()

    async def look(self, report: Reporter) -> Offer:
        """The best offer, without waiting and without asking anything."""
        if not self._survey:
            await self._fetch(report)
        if not self.offers:
            raise await self._why_none()
        return self.offers[0]

    async def best(self, report: Reporter) -> Offer:
        """The best offer that the user agrees to. It stays first until it is struck."""
        if not self._survey:
            await self._fetch(report)
        while True:
            while not self.offers and self._is_worth_waiting():
                left_s = self._deadline - time.monotonic()
                report.progress(f"Waiting for {self._wish}: for up to {format_duration(left_s)} more")
                await asyncio.sleep(min(self._pauses.next(), left_s))
                await self._fetch(None)
            offer = await self.look(report)
            if await self._is_agreed(offer, report):
                return offer

    def strike(self, offer: Offer, error: GpuextError, *, was_billed: bool) -> None:
        """After `offer` failed. Some errors speak for all of its provider's offers."""
        if isinstance(error, NoCredit) and error.is_regional:
            place = (offer.provider, offer.region, offer.spot)
            self._struck.append(lambda other: (other.provider, other.region, other.spot) == place)
        elif isinstance(error, (BadKey, NoCredit)):
            self._struck.append(lambda other: other.provider == offer.provider)
        elif isinstance(error, (RateLimited, Transient, UnknownOutcome)):  # worth another try after a wait
            self.offers = [other for other in self.offers if other.provider != offer.provider]
        elif was_billed or not isinstance(error, NoCapacity):
            self._struck.append(lambda other: other.id == offer.id)
            # One that is outbid, or dearer than it said, is not broken.
            if was_billed and offer.machine and not isinstance(error, (BoxGone, Refused)):
                self._struck.append(lambda other: other.machine == offer.machine)
                self._market.bad_machines.add(offer)
        self.offers = self._unstruck([other for other in self.offers if other is not offer])
        self._failures = [*dict.fromkeys([*self._failures[-4:], f"{offer}: {error}"])]

    def worst_case(self, offer: Offer) -> WorstCase:
        assert self._survey
        can = self._fleet.providers[offer.provider].capabilities
        return WorstCase(offer, can, self._setup, is_guarded=bool(self._survey.is_guarded(offer)))

    def infos(self) -> list[OfferInfo]:
        survey = self._survey
        assert survey
        return [
            offer_info(one, guarded=survey.is_guarded(one), keeps_work=survey.keeps_work(one)) for one in self.offers
        ]

    def on_demand_price(self, offer: Offer) -> Decimal | None:
        """For a spot offer, the least that the same GPUs could have been had for without spot."""
        if not offer.spot or not self._survey:
            return None
        shape = (offer.gpu.name, offer.gpu.memory_gb, offer.gpu_count)
        alike = (one for one in self._survey.rentable if (one.gpu.name, one.gpu.memory_gb, one.gpu_count) == shape)
        return min((one.price_per_hour for one in alike if not one.spot), default=None)

    def reasons(self) -> str:
        """Why the first offer is first."""
        assert self._survey
        order = "the cheapest" if self._access.settings.sort == "price" else "the most TFLOPS per dollar"
        fitting = len(narrow(self._survey.rentable, self._filters.rules()))
        rank = "the only fitting offer" if fitting == 1 else f"{order} of {counted(fitting, 'fitting offer')}"
        text = f"It is {rank} at {', '.join(sorted(self._survey.with_key))}"
        text += "." if self.cap is None else f", up to {format_price(self.cap)} USD an hour."
        first = self.offers[0]
        if any(self._survey.is_risky(one) and one.price_per_hour < first.price_per_hour for one in self.offers):
            text += f" Offers that are unguarded or cannot keep work count as {SAFETY_IS_WORTH - 1:.0%} dearer."
        cost = self._payload.price_of_use
        if any(one.price_per_hour < first.price_per_hour and cost(one) > cost(first) for one in self.offers):
            wait = format_duration(round(self._payload.set_up_s(first)))
            text += f" That counts the charges for transfer, and the time to load a box: about {wait} for this one."
        if volume := self._survey.volume:
            text += f" The volume {volume} keeps it to {volume.zone or volume.region}."
        return text + "".join(f" Its image is {offer.image}." for offer in self.offers[:1] if offer.image)

    async def _fetch(self, report: Reporter | None) -> None:
        if not self._wish:
            self._survey = Survey()
            for name in ("image", "volume") * (not self._fleet.is_made_to_order(self._target)):
                if report and getattr(self._access.settings, name):
                    report.warn(f"--{name} is for rented boxes, and does nothing on {self._target}.")
            self.offers = await self._fleet.providers[self._target.provider].offers(self._target, self._access)
            return
        if report:
            report.stage(f"Looking for {self._wish.offer or self._wish}")
        self._survey = await self._market.survey(self._wish, self._access, self._filters.providers, to_rent=True)
        self._rank()
        if report and self.offers:
            for warning in self._survey.warnings:
                report.warn(warning)

    def _rank(self) -> None:
        assert self._survey and self._wish
        named = [offer for offer in self._survey.rentable if not self._wish.offer or offer.id == self._wish.offer]
        fitting = self._unstruck(narrow(named, self._filters.rules()))
        ranked = partial(rank, sort=self._access.settings.sort, is_risky=self._survey.is_risky, payload=self._payload)
        self.offers = []
        bad_machines = self._market.bad_machines.machines()
        for is_last in (False, True):
            group = [
                offer for offer in fitting if (self._is_last_resort(offer) or offer.machine in bad_machines) == is_last
            ]
            by_provider = ([offer for offer in group if offer.provider == name] for name in self._survey.with_key)
            best = [offer for offers in by_provider for offer in ranked(offers, limit=MAX_TRIED)]
            self.offers += ranked(best, limit=len(best))

    def _unstruck(self, offers: list[Offer]) -> list[Offer]:
        return [offer for offer in offers if not any(rule(offer) for rule in self._struck)]

    def _is_worth_waiting(self) -> bool:
        """Not for a key, for credit or for consent, and not for a GPU that may be a typing mistake."""
        assert self._survey
        if not self._wish or time.monotonic() >= self._deadline or (self._wish.unknown_models and not self._failures):
            return False
        hopeless = {*self._survey.with_bad_key, *self._survey.without_image}
        blank = (Offer(name, Decimal(0)) for name in self._survey.with_key if name not in hopeless)
        return bool(self._unstruck(list(blank)))

    async def _is_agreed(self, offer: Offer, report: Reporter) -> bool:
        risks = self._risks(offer) if self._wish else {}
        if not risks:
            return True
        said = " ".join(risks.values())
        if self._may_ask and await report.confirm(f"The best offer is {offer}. {said} Rent it all the same?"):
            self._setup.consented.extend(risks)
            return True
        step = "Add --yes to agree, or see `offers` for a safer one."
        self._declined = needs_consent(printable(f"{offer} was not rented. {said}"), step)
        self._struck.append(lambda other: bool(risks.keys() & self._risks(other).keys()))
        self.offers = self._unstruck(self.offers)
        if self.offers:
            report.notice(str(self._declined))
        return False

    def _risks(self, offer: Offer) -> dict[str, str]:
        """Those that the user has not agreed to."""
        assert self._survey
        risks = self.worst_case(offer).risks if self._survey.is_risky(offer) else {}
        return {name: text for name, text in risks.items() if name not in self._setup.consented}

    async def _why_none(self) -> GpuextError:
        assert self._wish and self._survey
        wish = self._wish
        survey = self._survey
        access = self._access
        rules = self._filters.rules()
        if self._declined and not self._failures:
            return self._declined
        if self._failures:
            tried = "".join(f"{failure}\n" for failure in [*self._failures, self._declined] if failure)
            message = printable(f"{tried}No offer for {wish} could be had.")
            return NoCapacity(
                message, hint=hints.Hint("Try again, or add --wait 1h.", (hints.SEE_OFFERS, hints.Step("Try again")))
            )
        if wish.offer and (volume := survey.volume) and not any(offer.id == wish.offer for offer in survey.loose):
            place = f"{volume.region} at {volume.provider}"
            return NotFound(printable(f"The volume {volume} is in {place}, where that offer is not. Take another."))
        if wish.offer and survey.with_key and not any(offer.id == wish.offer for offer in survey.rentable):
            gone = f"The offer {quoted(wish.offer, 120)} is not on sale now."
            hint = hints.Hint("Take another from `offers`.", (hints.SEE_OFFERS,))
            return NotFound("\n".join([*survey.warnings, gone]), hint=hint)
        everyone = await self._market.survey(wish, access, self._filters.providers)
        if wish.offer:
            everyone = replace(everyone, loose=[one for one in everyone.offers if one.id == wish.offer], price_lists=[])
        if not (others := rank(narrow(everyone.offers, rules), access.settings.sort, 1000)):
            error = await nothing_fits(self._market, wish, access, self._filters, everyone)
            message = self._about_wake() + self._about_group() + error.message
            if not isinstance(error, NotFound):
                return type(error)(message, hint=error.hint)
            steps = (hints.Step("Change limits", "set"),) * bool(self._first_price) + (hints.SEE_OFFERS,)
            advice = [error.hint and error.hint.text, self._first_price and "`set --max-price` sets it for a wake."]
            return NotFound(message, hint=hints.Hint(" ".join(str(text) for text in advice if text), steps))
        return self._needs_key(others, everyone)

    def _needs_key(self, others: list[Offer], everyone: Survey) -> Refused:
        assert self._survey
        own = self._survey
        clouds = self._fleet.providers.clouds()[0]
        if own.with_key:
            lines = [*own.warnings, f"No offer for {self._wish} fits now at {', '.join(sorted(own.with_key))}."]
        else:
            lines = ["There is no key for a provider that could rent it, so nothing was rented."]
        best = {offer.provider: offer for offer in reversed(others)}
        rentable = [offer for offer in others if best[offer.provider] is offer and offer.provider in clouds]
        shown = rentable[:5] or others[:1]
        lines.append("The best offers, and what each needs:")
        lines += [f"  {offer}: {everyone.needs.get(offer.provider, 'another try')}" for offer in shown]
        message = printable(self._about_wake() + self._about_group() + "\n".join(lines))
        name = shown[0].provider
        if name not in clouds or name in own.with_key:
            return Refused(message)
        step = f"Get a key at {clouds[name].key_page}, and run `gpuext login {name}` in a terminal."
        return Refused(f"{message}\n", code="bad_key", hint=hints.run(step, "Add a key", "login", name))

    def _about_wake(self) -> str:
        if not self._first_price:
            return ""
        return f"A wake pays up to {WAKE_FACTOR} times the first price, unless its --max-price is set. "

    def _about_group(self) -> str:
        if (nodes := self._access.settings.nodes) == 1:
            return ""
        share = "" if self.cap is None else f", and --max-price leaves each node {format_price(self.cap)} USD an hour"
        return f"--nodes {nodes} keeps it to {' and '.join(self._filters.providers)}{share}. "

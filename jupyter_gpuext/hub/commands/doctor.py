"""`doctor --live`: take the cheapest box of one provider through all that we need from it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from decimal import Decimal
from functools import partial

from ...link.shell import Shell
from ...link.tasks import uninterrupted
from ...model.api import ClientContext, Outcome, TrialRequest
from ...model.errors import GpuextError, needs_consent
from ...model.offers import Offer
from ...model.units import format_duration, format_price
from ...providers.abilities import Billing, Keys, Stop, ability
from ...settings import Settings, resolve
from ..box import health
from ..core import Hub
from ..fleet.shortlist import Shortlist
from ..session.lifecycle import Lifecycle
from ..state.records import BoxRecord, Setup
from .login import cloud

#: What the check is expected to take at most.
EXPECTED_S = 1200


async def check_provider_live(hub: Hub, name: str, request: TrialRequest) -> Outcome:
    provider = cloud(hub.fleet.providers, name)
    report = hub.report
    flags = {"provider": name, "spot": "false", "sort": "price", "image": "", "volume": "", "nodes": "1"}
    values = resolve(hub.home.config_file, None, flags)[0]
    setup = Setup("any", "", ClientContext("", ""), values)
    await ability(provider, Keys).check_key(hub.fleet.access(Settings(**values), request.provider_environ))
    shortlist = Shortlist(hub.fleet, setup, request.provider_environ)
    offer = await shortlist.look(report)
    step = provider.capabilities.billing_step_s
    cost = offer.price_per_hour * Decimal(math.ceil(EXPECTED_S / step) * step) / 3600
    plan = (
        f"This rents {offer} for about {format_duration(EXPECTED_S)} at most, which costs up to "
        f"{format_price(round(cost, 2))} USD. {shortlist.worst_case(offer).line}"
    )
    if request.yes:
        report.notice(plan)
    elif not await report.confirm(f"{plan} Go on?"):
        raise needs_consent(f"{plan} Nothing was rented.", "Add --yes to agree.")
    # A session that has ended from the start: its box is in the ledger, and a later hub would release it.
    lifecycle = hub.sessions.create(f"doctor-{name}", f"doctor:{name}", setup).lifecycle
    lifecycle.session.save()
    hub.fleet.environs.keep(lifecycle.session.record.id, request.provider_environ)
    with lifecycle.session.report.to_caller():
        return await lifecycle.run(partial(_ProviderCheck(lifecycle).run, offer))


class _ProviderCheck:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._fleet = lifecycle.session.fleet
        self._report = lifecycle.session.report
        self._lines = ["ok      key", "ok      offers"]
        self._has_failed = False

    async def run(self, offer: Offer) -> Outcome:
        session = self._lifecycle.session
        releases = self._lifecycle.releases
        box = self._fleet.reserve(session.record.id, session.record.setup, offer)
        try:
            with contextlib.suppress(GpuextError):
                await self._use(box)
        finally:
            is_released = await uninterrupted(releases.release(box, keep_disk=False))
        with contextlib.suppress(GpuextError), self._step("destroy"):
            if not is_released or await self._is_listed(box):
                raise GpuextError(f"{box.label} may still be billed. Look for it in the provider's console.")
        releases.forget_keys_if_done()
        text = "\n".join([*self._lines, f"It cost about {session.ledger.usage(session.record)[1]:.2f} USD."])
        if self._has_failed:
            raise GpuextError(f"{text}\nUnless the offer had just sold out, please report this.")
        return Outcome(text)

    async def _use(self, box: BoxRecord) -> None:
        ask = self._report.ask
        provider, described, access = self._fleet.handles(box, ask, self._report.progress)
        mark = f".gpuext/{box.label}.trial"  # some stops keep only our folder
        with self._step("create, and log in"):
            transport = await self._fleet.bring_up(box, ask, self._report.progress)
        with contextlib.closing(transport):
            with self._step("list, with our label"):
                if not await self._is_listed(box):
                    raise GpuextError("The provider's list does not show it.")
            with self._step("GPU, driver and disk"):
                await health.check(transport, box.offer, access.settings)
                write = f"mkdir -p .gpuext && touch {mark} && sync {mark}"
                await Shell(transport, "~").must(write, to="write a file", otherwise="")
            if release := await ability(provider, Billing).guard(described, access):
                with self._step("guard, and its key"):
                    script = release.script(box.label).encode()
                    await Shell(transport, "~").must("sh -s check >/dev/null", script, to="use it", otherwise="")
        if not provider.capabilities.can_stop:
            return
        with self._step("stop"):
            await ability(provider, Stop).stop(described, access)
        with self._step("start, and log in"):
            await ability(provider, Stop).start(described, access)
            with contextlib.closing(await self._fleet.connect(box, ask)) as transport:
                if box.can_keep_disk:
                    await Shell(transport, "~").must(f"test -e {mark}", to="find our file", otherwise="")

    async def _is_listed(self, box: BoxRecord) -> bool:
        provider, _, access = self._fleet.handles(box, self._report.ask)
        return any(one.label == box.label for one in await ability(provider, Billing).boxes(access))

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        self._report.stage(f"Trying {name}")
        started = time.monotonic()
        try:
            yield
        except GpuextError as error:
            self._lines.append(f"failed  {name}: {error}")
            self._has_failed = True
            raise
        self._lines.append(f"ok      {name} ({format_duration(time.monotonic() - started)})")

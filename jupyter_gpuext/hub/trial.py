"""`doctor --live`: take the cheapest box of one provider through all that we need from it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from decimal import Decimal

from ..link.shell import Shell
from ..link.tasks import uninterrupted
from ..model.api import ClientContext, Outcome, TrialRequest
from ..model.errors import GpuextError, Refused
from ..model.offers import Offer
from ..model.units import format_duration, format_price
from ..settings import Settings, resolve
from . import health
from .core import Hub
from .events import Reporter, waiting_caller
from .login import cloud
from .records import BoxRecord, Setup
from .shortlist import Shortlist
from .supervisor import Supervisor

#: What a trial is expected to take at most.
EXPECTED_S = 1200


async def trial(hub: Hub, name: str, request: TrialRequest) -> Outcome:
    provider, report = cloud(hub.fleet.providers, name), hub.report
    flags = {"provider": name, "spot": "false", "sort": "price", "image": "", "volume": "", "nodes": "1"}
    values = resolve(hub.home.config_file, None, flags)[0]
    setup = Setup("any", "", ClientContext("", ""), values)
    await provider.check_key(hub.fleet.access(Settings(**values), request.provider_environ))
    shortlist = Shortlist(hub.fleet, hub.market, setup, request.provider_environ)
    offer, step = await shortlist.look(report), provider.capabilities.billing_step_s
    cost = offer.price_per_hour * Decimal(math.ceil(EXPECTED_S / step) * step) / 3600
    plan = (
        f"This rents {offer} for about {format_duration(EXPECTED_S)} at most, which costs up to "
        f"{format_price(round(cost, 2))} USD. {await shortlist.away_line(offer)}"
    )
    if request.yes:
        report.notice(plan)
    elif not await report.confirm(f"{plan} Go on?"):
        raise Refused(f"{plan} Nothing was rented. Add --yes to agree.")
    # A session that has ended from the start: its box is in the ledger, and a later hub would release it.
    supervisor = hub.create(f"doctor-{name}", f"doctor:{name}", setup)
    supervisor.session.save()
    hub.fleet.environs.keep(supervisor.session.record.id, request.provider_environ)
    if caller := waiting_caller():
        caller.session = supervisor.session.record.id
    async with supervisor.lock:
        return await _Trial(hub, supervisor).run(offer)


class _Trial:
    def __init__(self, hub: Hub, supervisor: Supervisor) -> None:
        self._fleet, self._supervisor = hub.fleet, supervisor
        self._report: Reporter = supervisor.session.report
        self._lines = ["ok      key", "ok      offers"]
        self._has_failed = False

    async def run(self, offer: Offer) -> Outcome:
        session, disposal = self._supervisor.session, self._supervisor.disposal
        box = self._fleet.reserve(session.record.id, session.record.setup, offer)
        try:
            with contextlib.suppress(GpuextError):
                await self._use(box)
        finally:
            is_released = await uninterrupted(disposal.release(box, keep_disk=False))
        with contextlib.suppress(GpuextError), self._step("destroy"):
            if not is_released or await self._is_listed(box):
                raise GpuextError(f"{box.label} may still be billed. Look for it in the provider's console.")
        disposal.forget_keys_if_done()
        text = "\n".join([*self._lines, f"It cost about {session.ledger.usage(session.record)[1]:.2f} USD."])
        if self._has_failed:
            raise GpuextError(f"{text}\nUnless the offer had just sold out, please report this.")
        return Outcome(text)

    async def _use(self, box: BoxRecord) -> None:
        ask = self._report.ask
        provider, described, access = self._fleet.handles(box, ask, self._report.progress)
        mark = f".{box.label}.trial"
        with self._step("create, and log in"):
            transport = await self._fleet.bring_up(box, ask, self._report.progress)
        with contextlib.closing(transport):
            with self._step("list, with our label"):
                if not await self._is_listed(box):
                    raise GpuextError("The provider's list does not show it.")
            with self._step("GPU, driver and disk"):
                await health.check(transport, box.offer, access.settings)
                await Shell(transport, "~").must(f"touch {mark} && sync {mark}", to="write a file", otherwise="")
            if release := await provider.guard(described, access):
                with self._step("guard, and its key"):
                    script = release.script(box.label).encode()
                    await Shell(transport, "~").must("sh -s check >/dev/null", script, to="use it", otherwise="")
        if not provider.capabilities.can_stop:
            return
        with self._step("stop"):
            await provider.stop(described, access)
        with self._step("start, and log in"):
            await provider.start(described, access)
            with contextlib.closing(await self._fleet.connect(box, ask)) as transport:
                if box.can_keep_disk:
                    await Shell(transport, "~").must(f"test -e {mark}", to="find our file", otherwise="")

    async def _is_listed(self, box: BoxRecord) -> bool:
        provider, _, access = self._fleet.handles(box, self._report.ask)
        return any(one.label == box.label for one in await provider.boxes(access))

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

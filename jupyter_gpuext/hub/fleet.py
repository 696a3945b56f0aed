"""Get and release boxes, always writing the intent to the ledger first."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal

import msgspec

from ..home import Home
from ..link.agent_commands import vacate
from ..link.peer import LinkLost
from ..link.shell import Shell, facts
from ..link.tasks import Progress, Tasks, polls, quietly
from ..link.transport import Transport
from ..model.api import Ask, ClientContext, nobody
from ..model.capabilities import Capabilities
from ..model.errors import BoxGone, GpuextError, ProviderError
from ..model.guard import BOOT_GRACE_S, COUNT_FILE, GUARD_FOLDER, Terms
from ..model.offers import Offer
from ..model.states import BoxState
from ..model.targets import Target, parse_target
from ..providers import images
from ..providers.base import LABEL_PREFIX, Access, Box, InstanceState, Provider
from ..providers.catalog import Catalog
from ..providers.keys import KeyStore
from ..providers.registry import Providers
from ..settings import Settings
from .environs import Environs
from .ledger import Ledger
from .records import BoxRecord, Setup
from .volumes import Pins

#: How long a release waits for what was made for the box to go too, and how long that is tried after it.
TIDY_WAIT_S, TIDY_S = 3, 900
LOOK_S = 10
#: How long a wake waits for a stopped box that holds nothing but time saved.
QUICK_START_S = 120
#: A request that ends a bill does so within this, however long its confirmation takes to reach us.
ENDING_S = 20


@dataclass
class _Count:
    terms: Terms
    stopped_at: float | None


class Fleet:
    def __init__(self, ledger: Ledger, home: Home) -> None:
        self._ledger, self._installation, self._config_file = ledger, home.installation_id(), home.config_file
        self.label_prefix = f"{LABEL_PREFIX}{self._installation}-"
        self.providers = Providers(home.state / "providers")
        self.keys = KeyStore(home.state / "keys.json", self._installation)
        self.catalog = Catalog(home.state / "prices")
        self.environs = Environs(home)
        self.pins = Pins(home.state / "volumes")
        self.tidying = Tasks()

    def access(self, settings: Settings, environ: Mapping[str, str], context: ClientContext | None = None) -> Access:
        context, clock = context or ClientContext("", ""), self._ledger.clock
        return Access(
            context, settings, nobody, environ, self.keys, self.catalog, clock=clock, config_file=self._config_file
        )

    def handles(self, box: BoxRecord, ask: Ask, progress: Progress = quietly) -> tuple[Provider, Box, Access]:
        """What it takes to ask a box's provider about it."""
        setup = box.setup
        access = self.access(Settings(**setup.settings), self.environs.of(box.session), setup.context)
        described = Box(box.id, parse_target(setup.target), box.offer, box.label, box.root, group=box.group)
        return self.providers[box.offer.provider], described, replace(access, ask=ask, progress=progress)

    def capabilities(self, box: BoxRecord) -> Capabilities:
        return self.providers[box.offer.provider].capabilities

    def is_made_to_order(self, target: Target) -> bool:
        """Whether its boxes come from a provider's API, with a choice of image and volume."""
        return bool(target.wish) or self.providers[target.provider].capabilities.is_ours_alone

    def is_queued(self, target: Target) -> bool:
        return not target.wish and self.providers[target.provider].capabilities.is_queued

    def same_box_serves(self, old: Setup, new: Setup) -> bool:
        def shape(setup: Setup) -> tuple[object, ...]:
            settings = Settings(**setup.settings)
            has_image = self.is_made_to_order(parse_target(setup.target))
            made_of = (images.normal(settings.image), settings.volume) if has_image else None
            place = (setup.target, setup.folder, settings.remote_dir)
            return place, setup.context.python, settings.env, settings.nodes, made_of

        return shape(old) == shape(new)

    async def probe(self, setup: Setup, offer: Offer, ask: Ask) -> None:
        """Fail now if a machine that is already there will not let us in."""
        if (provider := self.providers[offer.provider]).capabilities.borrowed:
            access = replace(self.access(Settings(**setup.settings), {}, setup.context), ask=ask)
            (await provider.connect(Box("", parse_target(setup.target), offer, "", ""), access)).close()

    def stopped_box(self, session: str, setup: Setup) -> BoxRecord | None:
        stopped = (box for box in self._ledger.boxes(session) if box.state in (BoxState.STOPPING, BoxState.STOPPED))
        return next((box for box in stopped if not box.rank and self.same_box_serves(box.setup, setup)), None)

    def reserve(self, session: str, setup: Setup, offer: Offer, on_demand: Decimal | None = None) -> BoxRecord:
        """Record the intent to create a box. `on_demand` is what the like of a spot box would have cost."""
        box_id, provider = _new_id(offer), self.providers[offer.provider]
        label = self.label_prefix + box_id
        access = self.access(Settings(**setup.settings), {}, setup.context)
        if offer.volume:
            self.pins.keep(session, access.settings.volume, offer.volume)
        box = BoxRecord(box_id, session, label, provider.root(label, session, access), offer, setup)
        box.can, box.on_demand_price = provider.capabilities, on_demand
        box.group = label if access.settings.nodes > 1 else ""
        self._ledger.save_box(box, BoxState.CREATING)
        return box

    def reserve_worker(self, head: BoxRecord, rank: int) -> BoxRecord:
        """Its folder has the head's path, which variables may hold, unless the two are on one machine."""
        box_id, root = _new_id(head.offer), head.root + f"-node{rank}" * head.can.shares_laptop_python
        box = BoxRecord(box_id, head.session, self.label_prefix + box_id, root, head.offer, head.setup)
        box.can, box.on_demand_price, box.group, box.rank = head.can, head.on_demand_price, head.label, rank
        self._ledger.save_box(box, BoxState.CREATING)
        return box

    async def private_address(self, box: BoxRecord) -> str:
        provider, described, access = self.handles(box, nobody)
        return await provider.private_address(described, access)

    async def bring_up(
        self, box: BoxRecord, ask: Ask, progress: Progress, expires_in_s: float | None = None, *, briefly: bool = False
    ) -> Transport:
        """`briefly` is for one that nobody has asked for, and that is not worth a long wait in a queue."""
        provider, described, access = self.handles(box, ask, progress)
        if briefly:
            access = replace(access, settings=access.settings.but(wait=QUICK_START_S))
        is_new = box.state is BoxState.CREATING
        if not is_new:
            await self._start_again(box, provider, described, access)
        else:
            described = replace(described, expires_in_s=expires_in_s if box.can.expiry else None)
            self._take_real_price(box, await provider.create(described, access))
        transport = await self.connect(box, ask)
        try:
            box.was_reached = True
            self._ledger.save_box(box, BoxState.RUNNING)
            if box.is_rented and not is_new:
                await self._read_guards_count(box, transport)
        except BaseException:
            transport.close()
            raise
        return transport

    async def look(self, box: BoxRecord) -> InstanceState | None:
        """None where the provider does not say."""
        with contextlib.suppress(GpuextError, asyncio.TimeoutError):
            provider, described, access = self.handles(box, nobody)
            return await asyncio.wait_for(provider.look(described, access), LOOK_S)
        return None

    async def connect(self, box: BoxRecord, ask: Ask) -> Transport:
        provider, described, access = self.handles(box, ask)
        return await provider.connect(described, access)

    async def despite_drops(
        self, box: BoxRecord, ask: Ask, transport: Transport | None, work: Callable[[Transport], Awaitable[None]]
    ) -> None:
        await again_if_dropped(lambda: self.connect(box, ask), work, transport)

    async def release(self, box: BoxRecord, ask: Ask, *, keep_disk: bool, transport: Transport | None = None) -> None:
        """Returns once it is confirmed. After a failure the ledger still holds the intent, for a retry."""
        provider, described, access = self.handles(box, ask)
        borrowed = provider.capabilities.borrowed
        # A rented disk is billed, so it is kept only for work that is nowhere else, or for a time that was set.
        is_worth_it = not box.is_rented or bool(box.stranded) or (box.keep_until or 0) > self._ledger.clock.now()
        keep_disk = keep_disk and box.can_keep_disk and is_worth_it
        never_entered = box.state is BoxState.CREATING or (box.state is BoxState.STARTING and keep_disk)
        if box.state is BoxState.CREATING and box.ends_at and provider.may_exist(described):
            await self._check_clock(box)
            box.may_have_run = box.ends_at <= self._ledger.clock.now()
        self._ledger.save_box(box, BoxState.STOPPING if keep_disk else BoxState.DESTROYING)
        if box.is_rented:
            await self._expect_end(box)

        async def leave(transport: Transport) -> None:
            with contextlib.closing(transport):
                await vacate(transport, box.root, keep_disk=keep_disk)

        try:
            if borrowed and not never_entered:
                await self.despite_drops(box, ask, transport, leave)
            if keep_disk:
                await provider.stop(described, access)
        except BoxGone:
            keep_disk = False
        finally:
            if transport:
                transport.close()
        if not keep_disk:
            await provider.destroy(described, access)
            if not box.was_reached:
                self._take_real_price(box, provider.real_price(described))
                if not provider.may_exist(described) and not box.may_have_run:
                    self._ledger.forget_time_of(box)
        self._ledger.save_box(box, BoxState.STOPPED if keep_disk else BoxState.DESTROYED)
        await asyncio.wait([self.tidying.spawn(_tidy(provider, replace(access, ask=nobody)))], timeout=TIDY_WAIT_S)

    def _take_real_price(self, box: BoxRecord, price: Decimal | None) -> None:
        if price and price.is_finite() and price > 0:
            self._ledger.reprice(box, round(price, 4))

    async def _start_again(self, box: BoxRecord, provider: Provider, described: Box, access: Access) -> None:
        await self._check_clock(box)
        self._ledger.save_box(box, BoxState.STARTING)
        asked_at, idle_s = self._ledger.clock.now(), access.settings.idle
        is_foreseen = box.is_rented and box.guard_ways and idle_s is not None
        box.ends_at = asked_at + max(idle_s or 0, BOOT_GRACE_S) if is_foreseen else None
        self._ledger.save_box(box, box.state)
        if box.is_rented and not box.stranded:
            limit_s = min(access.settings.boot_timeout, QUICK_START_S)
            access = replace(access, settings=access.settings.but(boot_timeout=limit_s))
        try:
            await provider.start(described, access)
        except ProviderError:
            box.ends_at = asked_at  # unless the provider turns out to be running it
            raise

    async def _expect_end(self, box: BoxRecord) -> None:
        """The bill may have ended unseen: by the guard, or by a request of ours whose answer was lost."""
        clock = self._ledger.clock
        await self._check_clock(box)
        if box.ends_at is None or box.ends_at > clock.now():
            box.ends_by = "guess"
        elif (state := await self.look(box)) in ("stopped", "stopping"):
            self._ledger.note_stopped(box)
        elif state not in (None, "ending"):
            box.ends_at, box.ends_by = None, "guess"
        if clock.is_confirmed:
            box.ends_at = min(box.ends_at or math.inf, clock.now() + ENDING_S)
        self._ledger.save_box(box, box.state)

    async def _check_clock(self, box: BoxRecord) -> None:
        if box.is_rented and not self._ledger.clock.is_confirmed:
            await self.look(box)

    async def _read_guards_count(self, box: BoxRecord, transport: Transport) -> None:
        """The guard knows better than any forecast for how long the box ran after the hub last saw it."""
        with contextlib.suppress(GpuextError, msgspec.DecodeError):
            done = await Shell(transport, box.root).attempt(
                f"echo gpuext:count=$(cat state/{GUARD_FOLDER}/{COUNT_FILE})"
            )
            count = msgspec.json.decode("".join(facts(done.output, "count")), type=_Count)
            self._ledger.move_stop(box, count.stopped_at or count.terms.hub_time)


async def again_if_dropped(
    connect: Callable[[], Awaitable[Transport]],
    work: Callable[[Transport], Awaitable[None]],
    transport: Transport | None = None,
) -> None:
    """`work` must bear being repeated. It gets a new connection if its own drops."""
    for attempts_left in (2, 1, 0):
        try:
            return await work(transport := transport or await connect())
        except LinkLost:
            if transport:
                transport.close()
            transport = None
            if not attempts_left:
                raise
    return None


def _new_id(offer: Offer) -> str:
    return f"{offer.provider}-{secrets.token_hex(4)}"


async def _tidy(provider: Provider, access: Access) -> None:
    """A key or a firewall rule cannot be removed until its machine has finished ending. Neither costs anything."""
    async for _ in polls(TIDY_S):
        if await provider.tidy(access):
            return

"""A provider that rents through SkyPilot. The link to the box is our own SSH."""

from __future__ import annotations

import asyncio
import shlex
import shutil
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from ....link.ssh import rented as ssh_rented
from ....link.tasks import polls
from ....link.transport import Transport
from ....model.errors import (
    AccessDenied,
    BadKey,
    BoxGone,
    BoxStopped,
    NoCapacity,
    NoCredit,
    ProviderError,
    Transient,
    Unreachable,
)
from ....model.offers import Offer
from ....model.targets import SshAddress, Target
from ....model.units import format_duration
from ...abilities import Billing, Keys, Stop
from ...base import LABEL_PREFIX, Access, Box, Instance, InstanceState, Provider
from ...endpoints import check_allowed
from ...first_stage import first_stage, patience_s
from ...keys import Key
from ...rentals import Rental, Rentals
from ...self_release import SelfRelease
from .engine import Cloud, Engine
from .prices import Prices, disk_gb, with_our_disk

#: What `login` stores in place of a key. The credentials stay in the files of the cloud's own tools.
SIGNED_IN = "skypilot"
#: How long a create that was cut off may take to show in the cloud's list.
SETTLE_S = 10
#: In the box's home: the commands with which SkyPilot installs itself there.
SET_UP_FILE = ".gpuext-skypilot-set-up"
_AUTOSTOP = Path(__file__).with_name("autostop.py")


@dataclass
class _Machine:
    host: str
    port: int
    user: str
    private_key: str
    price: float


class SkyPilotProvider(Keys, Billing, Stop, Provider):
    """A provider that rents through SkyPilot. `clouds.py` has a subclass for each cloud."""

    name: str
    sky_name = ""
    credentials: tuple[str, ...]
    url_constant = ""

    def __init__(self, state: Path) -> None:
        cloud = Cloud(self.name, self.title, self.sky_name or self.name, self.credentials, self.url_constant)
        self.rentals = Rentals(state / "boxes")
        self.engine = Engine(cloud, state)
        self._prices = Prices(self.name, self.engine, state / "prices.json")

    async def sign_in(self, access: Access) -> str:
        self.engine.check_usable(access.environ)
        if not self.engine.is_installed(access.environ):
            access.progress(f"Installing SkyPilot for {self.title}, in an environment of its own")
            await self.engine.install()
        access.progress(f"Asking SkyPilot to check your credentials for {self.title}")
        await self.engine.call("check", access, bool)
        access.progress("Fetching its prices")
        await self._prices.refresh(access)
        return SIGNED_IN

    async def key(self, access: Access) -> Key | None:
        """Only after `login`: credentials that are there for other work are no consent to rent."""
        if access.only_keys is not None:
            return next(iter(access.only_keys), None)
        stored = await access.keys.get(self.name)
        return stored and replace(stored, source=f"~/{self.credentials[0]}")

    async def check_key(self, access: Access) -> str:
        await self.engine.call("check", access, bool)
        return "through SkyPilot"

    async def offers(self, target: Target, access: Access) -> list[Offer]:
        self.engine.check_usable(access.environ)
        return await self._prices.offers(access, spot=self.capabilities.spot)

    def root(self, label: str, session: str, access: Access) -> str:
        return f"~/.gpuext/{LABEL_PREFIX}{session}"

    async def create(self, box: Box, access: Access) -> Decimal | None:
        rental = Rental(box.id, box.label, box.offer, "", "", None, "", "")
        self.rentals.save(rental)  # so that a release after a refusal below knows that nothing was sent
        offer = box.offer
        key = await self.key(access)
        assert offer.terms
        if missing := [tool for tool in ("ssh", "rsync") if not shutil.which(tool, path=self.engine.path(access))]:
            raise BadKey(f"SkyPilot needs {' and '.join(missing)} on this laptop. Install that, and try again.")
        if release := await self.guard(box, access):  # its autostop needs SkyPilot, whose set-up the laptop may leave
            release = replace(release, destroy=f'{release.check} || bash "$HOME/{SET_UP_FILE}"; {release.destroy}')
        rental.sent_at = access.clock.now()
        self.rentals.save(rental, to_rent=True)
        try:
            await self._bring_up(
                "launch",
                rental,
                access,
                region=offer.region,
                instance_type=offer.terms["instance_type"],
                gpus={offer.terms["gpu"]: offer.gpu_count},
                spot=offer.spot,
                disk_gb=disk_gb(access),
                identity=self.capabilities.self_release == "instance key",
                share_credentials=bool(key and key.is_shared),
                guard=first_stage(box.label, release, patience_s(access.settings.boot_timeout)),
                set_up_file=SET_UP_FILE,
            )
        except (BadKey, NoCredit, NoCapacity):  # SkyPilot says these only once it has cleaned up
            rental.sent_at = None
            self.rentals.save(rental)
            raise
        (await self._log_in(rental, access)).close()
        return rental.price_per_hour

    async def connect(self, box: Box, access: Access) -> Transport:
        rental = self.rentals.of(box.id)
        try:
            return await self._log_in(rental, access)
        except (Unreachable, AccessDenied) as error:
            trouble = error
        try:
            state = await self.look(box, access)
        except ProviderError as error:
            raise Unreachable(f"The box does not answer, and {self.title} cannot say why. {error}") from None
        if state == "ending":
            raise BoxGone(f"{self.title} has ended it.")
        if state == "stopped":
            raise BoxStopped(f"{self.title} has stopped it.")
        raise trouble

    async def stop(self, box: Box, access: Access) -> None:
        state = await self.engine.call("stop", access, str, cluster=box.label)
        if state == "ending":
            raise BoxGone(f"{self.title} has ended it.")
        if state != "stopped":
            raise Transient(f"{self.title} has not yet confirmed the stop.")

    async def start(self, box: Box, access: Access) -> None:
        if await self.look(box, access) == "ending":
            raise BoxGone(f"{self.title} no longer has its disk.")
        key = await self.key(access)
        shared = bool(key and key.is_shared)
        identity = self.capabilities.self_release == "instance key"
        await self._bring_up("start", self.rentals.of(box.id), access, identity=identity, share_credentials=shared)

    async def destroy(self, box: Box, access: Access) -> None:
        if not (rental := self.rentals.find(box.id)):  # nothing was sent, unless our file was lost
            if self.engine.is_installed(access.environ):
                await self.engine.call("down", access, bool, cluster=box.label, settle_s=0)
            return
        if rental.released:
            return
        if rental.sent_at is not None:
            settle_s = 0 if rental.instance else SETTLE_S
            was_known = await self.engine.call("down", access, bool, cluster=box.label, settle_s=settle_s)
            rental.sent_at = rental.sent_at if was_known or rental.instance else None
        rental.released = True
        self.rentals.save(rental)

    async def look(self, box: Box, access: Access) -> InstanceState:
        return (await self._states([box.label], access))[box.label]

    async def guard(self, box: Box, access: Access) -> SelfRelease | None:
        if self.capabilities.self_release == "account key" and not ((key := await self.key(access)) and key.is_shared):
            return None
        python = 'SKYPILOT_DISABLE_USAGE_COLLECTION=1 "$(cat "$HOME/.sky/python_path")" -I'
        line = f"{python} -c {shlex.quote(_AUTOSTOP.read_text())}"
        stop = f"{line} stop" * self.capabilities.can_keep_disk(box.offer)
        return SelfRelease(f"{line} check", destroy=f"{line} destroy", stop=stop)

    def may_exist(self, box: Box) -> bool:
        return self.rentals.may_exist(box.id)

    async def boxes(self, access: Access) -> list[Instance]:
        """Only this laptop's: SkyPilot looks a machine up by its name, and cannot list an account."""
        rentals = {one.label: one for one in self.rentals.all() if not one.released}
        states = await self._states(list(rentals), access) if rentals else {}
        return [
            Instance(label, label, state, price_per_hour=rentals[label].price_per_hour)
            for label, state in states.items()
            if state != "ending"
        ]

    async def tidy(self, access: Access) -> bool:
        for rental in self.rentals.all():
            if rental.released:
                self.rentals.remove(rental)
        return True

    async def _states(self, clusters: list[str], access: Access) -> dict[str, InstanceState]:
        return await self.engine.call("states", access, dict[str, InstanceState], clusters=clusters)

    async def _bring_up(self, verb: str, rental: Rental, access: Access, **arguments: Any) -> None:
        limit_s = access.settings.boot_timeout
        working = asyncio.ensure_future(self.engine.call(verb, access, _Machine, cluster=rental.label, **arguments))
        try:
            async for waited in polls(limit_s):
                access.progress(f"Starting the box on {self.title}, through SkyPilot: {format_duration(waited)}")
                if (await asyncio.wait([working], timeout=5))[0]:
                    break
            else:
                raise Unreachable(f"SkyPilot did not bring the box up within {format_duration(limit_s)}.")
        finally:
            working.cancel()
        machine = working.result()
        rental.instance = rental.label
        rental.private_key = machine.private_key
        rental.address = SshAddress(machine.host, machine.user, machine.port)
        rental.price_per_hour = with_our_disk(machine.price, access)
        self.rentals.save(rental)

    async def _log_in(self, rental: Rental, access: Access) -> Transport:
        if not rental.address:
            raise Unreachable(f"{self.title} gave no address for the box.")
        check_allowed(rental.address.host, access.environ)
        transport, host_key = await ssh_rented.connect(rental.address, rental.private_key, rental.host_key)
        if not rental.host_key:
            rental.host_key = host_key
            self.rentals.save(rental)
        return transport

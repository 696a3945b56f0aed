"""The requests that a cloud adapter implements for `CloudProvider`."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from ..link.tasks import polls
from ..link.transport import Transport
from ..model.errors import (
    ProviderError,
)
from ..model.offers import Offer
from ..model.wishes import Wish
from . import images, mounts
from .accounts import Account, KeyedProvider
from .base import Instance
from .rentals import Rental
from .self_release import SelfRelease

#: How long after its SSH server a provider may mount a volume.
MOUNT_S = 60


@dataclass(frozen=True)
class Order:
    """What a launch is made from."""

    offer: Offer
    label: str
    public_key: str
    #: The guard's first stage, for the boot script.
    guard: str
    #: For the provider's own timer, if it has one.
    expires_in_s: float | None = None
    #: With `--nodes`, the label of its group's head.
    group: str = ""
    #: Its work is to outlast the machine's own disk.
    keeps_work_apart: bool = False
    #: For a machine that takes the place of a stopped box: how many were asked for, and `Rental.storage`.
    relaunch: int = 0
    storage: str = ""


class Adapter(KeyedProvider):
    """The requests to a cloud's API that an adapter implements."""

    #: For a provider that ends a boot script's children with it.
    guard_in_foreground = False
    #: False where `instances` can give a machine with no label that may yet be ours.
    has_labels = True

    @abstractmethod
    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]: ...

    @abstractmethod
    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        """Send the one request that rents, with `account.api.once`. Returns the machine's id."""

    @abstractmethod
    async def instances(self, account: Account) -> list[Instance]:
        """Every machine in the account. Raises rather than return a list that may be short."""

    @abstractmethod
    async def terminate(self, account: Account, instance: str) -> None:
        """May raise `Missing`."""

    @abstractmethod
    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        """Where this needs the account key, it is used only if the user shares that."""

    async def describe_account(self, account: Account) -> str:
        await self.instances(account)
        return ""

    async def self_release_with_work(self, account: Account, rental: Rental) -> SelfRelease:
        """Replaces `self_release` once the box holds work."""
        return self.self_release(account, rental)

    async def move_expiry(self, account: Account, rental: Rental, in_s: float | None) -> None:
        """Set the timer of `capabilities.expiry` to so long from now, or clear it."""

    async def prepare(self, account: Account, order: Order) -> str:
        """Make what the launch refers to, named after the label. Whatever this returns is passed to `launch`."""
        return ""

    async def after_launch(self, account: Account, rental: Rental) -> None:
        """Runs once the machine is listed. A failure is ignored."""

    async def after_login(self, account: Account, rental: Rental, transport: Transport) -> None:
        """Runs after each boot, and again if the link drops. A volume that stays away fails the health check."""
        if volume := rental.offer.volume:
            async for _ in polls(min(MOUNT_S, account.access.settings.boot_timeout)):
                if await mounts.link(transport, volume.mount_point):
                    return

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        """`wanted` is a preset in small letters, or any other text. The account may have no key."""
        raise images.NoImage("It has no choice of image.")

    async def clean_up(self, account: Account, rental: Rental) -> None:
        """Undo `prepare`, however far it got. Called until it succeeds."""

    async def power(self, account: Account, rental: Rental, *, on: bool) -> None:
        raise ProviderError(f"{self.title} cannot stop a box, only destroy it.")

    async def start_without_gpu(self, account: Account, rental: Rental) -> bool:
        """Returns whether that was accepted."""
        return False

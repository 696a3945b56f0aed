"""The optional parts of the provider contract.

A provider has an ability by defining its methods. To subclass the ability as well lets a type checker compare them.
The hub calls them through `ability`, which fills in what a provider leaves out with the defaults here.
"""

from __future__ import annotations

from decimal import Decimal
from typing import TypeVar

from ..link.transport import Transport
from ..model.errors import Refused
from ..model.offers import Volume
from .base import Access, Box, Instance, InstanceState, Provider
from .self_release import SelfRelease

A = TypeVar("A")


def ability(provider: Provider, kind: type[A]) -> A:
    """The provider's own methods of that ability, and the defaults for the rest."""
    methods = kind()
    for name in vars(kind):
        if not name.startswith("_") and hasattr(provider, name):
            setattr(methods, name, getattr(provider, name))
    return methods


class Stop:
    """Stopping a box and starting it again, for `capabilities.can_stop`."""

    async def stop(self, box: Box, access: Access) -> None:
        """End the bill for compute."""
        raise Refused(f"{box.id} cannot be stopped, only destroyed.")

    async def start(self, box: Box, access: Access) -> Decimal | None:
        """Undo `stop`. Returns what this run costs an hour, if it is on a smaller machine than the offer's."""
        raise Refused(f"{box.id} cannot be started again.")


class Volumes:
    """The user's own storage for `--volume`, for `capabilities.volumes`."""

    async def volumes(self, access: Access) -> list[Volume]:
        """All in the account. The one that is chosen comes back as `offer.volume`."""
        return []

    async def check_volume(self, volume: Volume, access: Access) -> None:
        """Raises where no new box could have it."""

    def volume_path(self, box: Box) -> str | None:
        """Where it is mounted, once `create` has returned. It may start with `~/`."""
        return None


class Groups:
    """A private network for the boxes of `--nodes`, for `capabilities.private_network`."""

    async def private_address(self, box: Box, access: Access) -> str:
        """Where the others of its group reach it."""
        raise NotImplementedError


class LoginNode:
    """A machine that shares the disk of a `job`, on which its environment is built before it is queued."""

    async def connect_login_node(self, box: Box, access: Access) -> Transport:
        raise NotImplementedError


class Keys:
    """Checking the credentials of a provider that rents, for `login` and `doctor`."""

    async def sign_in(self, access: Access) -> str | None:
        """For one that takes no key of its own: make it ready, and return what `login` is to store in place of one."""
        return None

    async def check_key(self, access: Access) -> str:
        """Raises `BadKey` unless the key works. Returns what there is to say about the account."""
        return ""


class Billing:
    """What the hub needs of a provider that rents, to count each bill and to see that it ends."""

    async def boxes(self, access: Access) -> list[Instance]:
        """Every machine in the account that has a label of ours, from any installation."""
        return []

    async def own(self, box: Box, instance: Instance, access: Access) -> None:
        """Take note that `instance`, which `boxes` listed with the label of `box`, is that box."""

    async def tidy(self, access: Access) -> bool:
        """Remove what was made for boxes that are gone, such as their SSH keys. Returns whether none is left."""
        return True

    async def look(self, box: Box, access: Access) -> InstanceState:
        """As the account that rented it lists it. One that is gone is `ending`."""
        return "running"

    async def guard(self, box: Box, access: Access) -> SelfRelease | None:
        """How the box can release itself from now on, if it can. Called after each set-up."""
        return None

    async def set_expiry(self, box: Box, access: Access) -> None:
        """Bring the provider's own timer to `box.expires_in_s`. Called only if `capabilities.expiry`."""

    def may_exist(self, box: Box) -> bool:
        """False where `create` is known to have made nothing, so that nothing was billed."""
        return True

    def real_price(self, box: Box) -> Decimal | None:
        """What `create` would have returned, for a box that was billed although that did not return."""
        return None

    def billed(self, box: Box) -> tuple[float | None, float | None]:
        """When its last run began to be billed, and when a request of ours ended that, as far as they are known."""
        return None, None

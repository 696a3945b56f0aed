"""Stop and start for clouds that have neither: the work is saved to storage of ours, and the machine is ended.

A start rents another machine under the same label, and gives it the work. The rest of the product sees one box.
"""

from __future__ import annotations

import contextlib
import re
from abc import abstractmethod
from dataclasses import replace
from decimal import Decimal

from ...link.transport import Transport
from ...model.api import nobody
from ...model.box_files import ONLY_COLLECTING
from ...model.errors import BoxGone, BoxStopped, NoCapacity, NoCredit, ProviderError
from ...model.offers import Offer
from ..accounts import Account
from ..base import LABEL_PREFIX, Access, Box, Instance, InstanceState
from ..cloud import CloudProvider
from ..rentals import Rental
from ..self_release import SelfRelease
from .background_copy import NotKept, or_in_the_end

#: So many smaller machines are asked for, before one like the box itself.
COLLECTORS_TRIED = 3


class InUse(ProviderError):
    """Storage cannot be deleted until its machine has finished ending."""


def is_ours(name: str) -> bool:
    return bool(re.fullmatch(rf"{LABEL_PREFIX}[0-9a-f]+-[a-z]+-[0-9a-f]{{8}}", name))


class EmulatedStopProvider(CloudProvider):
    """A `CloudProvider` that emulates stop and start for the rentals that have `keeps_work_apart`."""

    @abstractmethod
    async def storage(self, account: Account) -> list[Instance]:
        """What any installation has made to hold work, as stopped machines with their boxes' labels."""

    @abstractmethod
    async def holds_work(self, account: Account, rental: Rental) -> bool:
        """Asked once its machine has ended. Raises rather than say no in doubt."""

    @abstractmethod
    async def save_work(self, account: Account, rental: Rental) -> None:
        """Returns only once the running machine's work is whole on the storage."""

    async def restore_work(self, account: Account, rental: Rental, transport: Transport) -> None:
        """Give the work to a new machine, unless its launch has done so. It must be safe to repeat."""

    async def after_restore_work(self, account: Account, rental: Rental) -> None:
        """A failure is ignored, since `discard` comes in the end."""

    @abstractmethod
    async def discard(self, account: Account, rental: Rental) -> None:
        """Delete its storage, if it has any. May raise `InUse`. `clean_up` must do this too."""

    @abstractmethod
    async def collectors(self, account: Account, rental: Rental) -> list[Offer]:
        """Cheap machines that could be started only to collect its work, in any order."""

    async def log_in(self, account: Account, rental: Rental) -> Transport:
        instance = await self._find(account, rental)
        return await self._log_in(rental, instance.addresses if instance else (), account.access)

    async def after_login(self, account: Account, rental: Rental, transport: Transport) -> None:
        if not rental.stand_in:  # which has no volume
            await super().after_login(account, rental, transport)

    async def ours(self, account: Account) -> list[Instance]:
        """Machines, and storage that has none. That of a released box is `tidy`'s to remove."""
        machines = [one for one in await self.instances(account) if one.state != "ending"]
        known = {one.label for one in machines} | {one.label for one in self.rentals.all() if one.released}
        alone = {one.label: one for one in await self.storage(account) if one.label not in known}
        return [one for one in (*machines, *alone.values()) if (one.label or "").startswith(LABEL_PREFIX)]

    async def boxes(self, access: Access) -> list[Instance]:
        return await self.ours(await self.account(access))

    async def own(self, box: Box, instance: Instance, access: Access) -> None:
        await super().own(box, instance, access)
        rental = self.rentals.of(box.id)
        account = await self.account_for(rental, access)
        if any(one.id == instance.id for one in await self.storage(account)):
            self.rentals.save(replace(rental, keeps_work_apart=True, storage=instance.id, sent_at=None, instance=None))

    async def connect(self, box: Box, access: Access) -> Transport:
        try:
            return await super().connect(box, access)
        except BoxGone as error:
            rental = self.rentals.of(box.id)
            if not rental.keeps_work_apart or isinstance(error, BoxStopped):
                raise
            with contextlib.suppress(ProviderError):  # in doubt the storage is kept, and the stop asks again
                if not await self.holds_work(await self.account_for(rental, access), rental):
                    raise
            raise BoxStopped(f"{error} Its work is kept there.") from None

    async def look(self, box: Box, access: Access) -> InstanceState:
        rental = self.rentals.of(box.id)
        account, instance = await self._locate(rental, replace(access, ask=nobody))
        if instance and instance.state != "ending":
            return instance.state
        return "stopped" if rental.keeps_work_apart and await self.holds_work(account, rental) else "ending"

    async def stop(self, box: Box, access: Access) -> None:
        rental = self.rentals.of(box.id)
        if not rental.keeps_work_apart:
            return await super().stop(box, access)
        account, instance = await self._locate(rental, access)
        is_there = instance is not None and instance.state != "ending"
        if is_there and not rental.is_empty:
            try:
                await self.save_work(account, rental)
            except ProviderError as error:  # such as a quota or a policy, which may never pass
                raise NotKept(str(error)) from None
        if is_there or (rental.sent_at is not None and not rental.seen):
            await self._end(rental, access)
            self.rentals.save(rental)
        if not await self.holds_work(account, rental):
            raise BoxGone(f"{self.title} has ended it.")
        return None

    async def start(self, box: Box, access: Access) -> Decimal | None:
        rental = self.rentals.of(box.id)
        if not rental.keeps_work_apart:
            return await super().start(box, access)
        account, instance = await self._locate(rental, access)
        if not instance or instance.state == "ending":
            if not await self.holds_work(account, rental):
                raise BoxGone(f"{self.title} no longer has its disk.")
            await self._replace(account, rental, box)
        await self._wait_for_login(account, rental, access.settings.boot_timeout, is_new=True)
        if rental.is_empty:
            access.progress("Giving the box its work back")
            with contextlib.closing(await self.log_in(account, rental)) as transport:
                await self.restore_work(account, rental, transport)
            rental.is_empty = False
            self.rentals.save(rental)
            with contextlib.suppress(ProviderError):
                await self.after_restore_work(account, rental)
        return rental.stand_in.price_per_hour if rental.stand_in else None

    async def destroy(self, box: Box, access: Access) -> None:
        """Storage is billed, so its end is confirmed too, unless it has to wait for its machine's."""
        await super().destroy(box, access)
        rental = self.rentals.find(box.id)
        if rental and rental.keeps_work_apart:
            with contextlib.suppress(InUse):
                await self.discard(await self.account_for(rental, access), rental)

    def _guard(self, account: Account, rental: Rental) -> str:
        """A disk that comes back whole still has the marks of its last machine."""
        stale = f'rm -f "$HOME/.{rental.label}" {ONLY_COLLECTING}\n' * bool(rental.relaunches)
        return stale + super()._guard(account, rental)

    async def _replace(self, account: Account, rental: Rental, box: Box) -> None:
        if rental.sent_at is not None and not rental.seen:  # the last one that was asked for may yet turn up
            await self._end(rental, account.access)
        cheaper: list[Offer] = []
        if box.to_collect:
            with contextlib.suppress(ProviderError):
                listed = await self.collectors(account, rental)
                cheaper = [
                    replace(one, volume=None) for one in listed if 0 < one.price_per_hour < box.offer.price_per_hour
                ]
        for offer in [*sorted(cheaper, key=lambda one: one.price_per_hour)[:COLLECTORS_TRIED], box.offer]:
            rental.earlier += filter(None, [rental.instance])
            rental.sent_at = rental.instance = rental.address = rental.host_key = None
            rental.seen = False
            rental.is_empty = True
            rental.relaunches = rental.relaunches + 1
            rental.stand_in = None if offer is box.offer else offer
            self.rentals.save(rental)
            # A worker is started only for its files, and its group has gone.
            wanted = replace(box, offer=offer, group=box.group if box.group == box.label else "")
            try:
                await self._order(account, rental, wanted)
                break
            except (NoCapacity, NoCredit):
                if offer is box.offer:
                    raise
        if not rental.instance:
            await self._find_by_label(account, rental)


class CopyingProvider(EmulatedStopProvider):
    """An emulated stop that copies the work, so that the box's guard has to make that copy before it ends the box."""

    #: A line of sh that succeeds once a new machine has been given the work.
    has_work_script = "true"

    @abstractmethod
    def plain_release(self, account: Account, rental: Rental) -> SelfRelease:
        """How the box ends itself with no regard to its work."""

    @abstractmethod
    def copy_script(self, account: Account, rental: Rental) -> str:
        """Lines of sh that succeed once the work is whole on the storage. See `background_copy`."""

    @abstractmethod
    def remove_copy_script(self, account: Account, rental: Rental) -> str: ...

    @abstractmethod
    async def invalidate_copy(self, account: Account, rental: Rental) -> None:
        """Make `holds_work` false until the next copy."""

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        """A machine that has been given the work may have changed it since, so it copies that first."""
        release = self.plain_release(account, rental)
        if not rental.relaunches:
            return release
        stop = or_in_the_end(f"{self.copy_script(account, rental)} && {release.destroy}", release.destroy)
        return replace(release, destroy=f"if {self.has_work_script}; then {stop}; else {release.destroy}; fi")

    async def self_release_with_work(self, account: Account, rental: Rental) -> SelfRelease:
        """From here on, an earlier copy is out of date, and must never be taken for the work."""
        release = self.plain_release(account, rental)
        if not rental.keeps_work_apart:
            return release
        if rental.relaunches:
            await self.invalidate_copy(account, rental)
        return replace(
            release,
            destroy=f"{self.remove_copy_script(account, rental)}; {release.destroy}",
            stop=f"{self.copy_script(account, rental)} && {release.destroy}",
        )

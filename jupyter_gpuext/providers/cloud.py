"""The life cycle of a rented box, shared by the cloud adapters.

A subclass says how to list offers, launch, list machines and terminate. This class makes those safe: a create is
never sent twice, a machine counts as gone only if the account that rented it says so, and a host key is pinned.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from ..link.ssh import rented as ssh_rented
from ..link.tasks import LONGEST_POLL_S, polls, uninterrupted, within
from ..link.transport import Transport, run
from ..model import hints
from ..model.api import nobody
from ..model.errors import (
    AccessDenied,
    BadKey,
    BoxGone,
    BoxStopped,
    GpuextError,
    NoCapacity,
    ProviderError,
    RateLimited,
    Transient,
    UnknownOutcome,
    Unreachable,
)
from ..model.filters import is_in
from ..model.offers import Offer
from ..model.targets import SshAddress, Target
from ..model.text import last_lines
from ..model.units import format_duration
from ..model.wishes import Wish
from . import images, mounts
from .abilities import Billing, Groups, Stop, Volumes
from .accounts import Account
from .adapter import Adapter, Order
from .base import LABEL_PREFIX, Access, Box, Instance, InstanceState, Provider
from .endpoints import check_allowed
from .first_stage import first_stage, patience_s
from .http import Missing, despite_rate_limits
from .rentals import Rental, Rentals
from .self_release import SelfRelease

#: How long a create with no answer is looked for before the next offer is tried, and for how long after that.
LOOK_UP_S = 10
WATCH_S = 600
#: How long a machine that the provider has named may be missing from its list.
UNLISTED_S = 120
#: How long a box that is called running has to let us in. A large VM takes minutes.
LOGIN_S = 600
#: Once a container refuses our key, when the key is given to it again, and when the container is given up.
KEY_AGAIN_S = 5
REFUSED_S = 180
#: A box that does not answer, and whose host has been listed as offline for so long, counts as preempted.
OFFLINE_S = 600
#: How long a connection that works may wait for news of a better route.
ROUTE_S = 3
#: How long one that was stopped has to start. A spot box's GPU is most likely taken.
START_S = 600
SPOT_START_S = 180
#: A provider's figure for how long a box has been up may be this stale.
UPTIME_SLACK_S = 5
CONFIRM_S = 180


class NeverListed(UnknownOutcome):
    """The create got no answer, and the provider's list does not show the box. It is still watched for."""


class CloudProvider(Adapter, Billing, Stop, Volumes, Groups, Provider):
    """A provider that rents machines through an HTTP API. A subclass implements `Adapter`."""

    #: False where a stopped box may start again with another host key.
    keeps_host_key = True

    def __init__(self, state: Path) -> None:
        self.rentals = Rentals(state)

    async def offers(self, target: Target, access: Access) -> list[Offer]:
        return await self.list_offers(await self.account(access, or_anonymous=True), target.wish or Wish())

    async def with_image(self, offers: list[Offer], access: Access) -> list[Offer]:
        wanted = images.normal(access.settings.image)
        fit = await self.fit_image(await self.account(access, or_anonymous=True), wanted)
        vendor = images.vendor_of(wanted)
        fitted = (fit(offer) for offer in offers if vendor in (None, offer.gpu.vendor or "NVIDIA"))
        return [offer for offer in fitted if offer and (offer.cuda is None or offer.cuda >= offer.image_cuda)]

    def volume_path(self, box: Box) -> str | None:
        return mounts.VOLUME_PATH if box.offer.volume else None

    def root(self, label: str, session: str, access: Access) -> str:
        return f"~/.gpuext/{LABEL_PREFIX}{session}"

    async def boxes(self, access: Access) -> list[Instance]:
        listed = await self.instances(await self.account(access))
        return [one for one in listed if (one.label or "").startswith(LABEL_PREFIX) and one.state != "ending"]

    def may_exist(self, box: Box) -> bool:
        return self.rentals.may_exist(box.id)

    def real_price(self, box: Box) -> Decimal | None:
        rental = self.rentals.find(box.id)
        return rental.price_per_hour if rental else None

    def billed(self, box: Box) -> tuple[float | None, float | None]:
        if not (rental := self.rentals.find(box.id)):
            return None, None
        began = rental.billed_from
        ended = rental.billed_until
        was_still_loading = began and ended and ended - began <= 3 * LONGEST_POLL_S and not rental.has_run
        return ended if was_still_loading and not self.capabilities.bills_boot else began, ended

    async def create(self, box: Box, access: Access) -> Decimal | None:
        account = replace(await self.account(access), region=box.offer.region)
        if not (rental := self.rentals.find(box.id)):
            rental = self._new_rental(box, account)
            self.rentals.save(rental)
        if rental.sent_at is None:
            await self._order(account, rental, box)
        if not rental.instance:
            await self._find_by_label(account, rental)
        return (await self._wait_for_login(account, rental, access.settings.boot_timeout, is_new=True)).price_per_hour

    async def connect(self, box: Box, access: Access) -> Transport:
        """The address that worked last comes first, so that a dropped link does not depend on the API."""
        rental = self.rentals.of(box.id)
        if rental.is_by_proxy and (transport := await self._try_direct(rental, access)):
            return transport
        if rental.address:
            with contextlib.suppress(Unreachable, AccessDenied):
                return await self._log_in(rental, (rental.address,), access)
        try:
            _, instance = await self._locate(rental, replace(access, ask=nobody))
        except ProviderError as error:
            raise Unreachable(f"The box does not answer, and {self.title} cannot say why. {error}") from None
        said = f" ({last_lines(instance.detail)})" if instance and instance.detail else ""
        if not instance or instance.state == "ending":
            raise BoxGone(f"{self.title} has ended it{said}.")
        if instance.state == "stopped":
            raise BoxStopped(f"{self.title} has stopped it{said}.")
        try:
            return await self._log_in(rental, instance.addresses, access)
        except Unreachable:
            self._raise_if_offline(rental, instance, access)
            raise
        except AccessDenied as error:
            up_s = instance.up_s
            pinned_at = rental.pinned_at
            if up_s is not None and pinned_at and access.clock.now() - up_s > pinned_at + UPTIME_SLACK_S:
                kind = BoxStopped if rental.keeps_work_apart else BoxGone
                raise kind(f"{self.title} has restarted it, which empties its system disk.") from None
            step = "Release it with `sleep --yes`, and go on from the last checkpoint."
            raise AccessDenied(str(error), hint=hints.run(step, "Release it", "sleep", flag="yes")) from None

    async def stop(self, box: Box, access: Access) -> None:
        rental = self.rentals.of(box.id)
        account, instance = await self._locate(rental, access)
        if instance and instance.state != "ending":
            await self._switch(account, rental, instance, on=False)  # also if it is stopped: it may be about to resume
            if instance.state in ("running", "booting"):
                self._note_end(rental, access)
        async for _ in polls(CONFIRM_S):
            instance = await self._find(account, rental)
            if not instance or instance.state == "ending":
                raise BoxGone(f"{self.title} has ended it.")
            if instance.state == "stopped":
                return
        raise Transient(f"{self.title} has not yet confirmed the stop.")

    async def start(self, box: Box, access: Access) -> Decimal | None:
        rental = self.rentals.of(box.id)
        account, instance = await self._locate(rental, access)
        if not instance or instance.state == "ending":
            raise BoxGone(f"{self.title} no longer has its disk.")
        if instance.is_offline:
            raise NoCapacity(f"{self.title} lists its host as offline.")
        if self.capabilities.stop_keeps_disk == "never" or (instance.state == "stopped" and not self.keeps_host_key):
            rental.address = rental.host_key = None
        rental.started_at = access.clock.now()
        rental.begin_run(rental.started_at)
        self.rentals.save(rental)
        if not (box.to_collect and instance.state == "stopped" and await self.start_without_gpu(account, rental)):
            await self._switch(account, rental, instance, on=True)
        limit_s = min(access.settings.boot_timeout, SPOT_START_S if box.offer.spot else START_S)
        instance = await self._wait_for_login(account, rental, limit_s, is_new=False)
        if not instance.has_gpu and not box.to_collect:
            raise NoCapacity(f"{self.title} has given its GPU to someone else.")
        return None if instance.has_gpu else instance.price_per_hour

    async def destroy(self, box: Box, access: Access) -> None:
        if not (rental := self.rentals.find(box.id)):  # nothing was sent, unless our files were lost
            if not await self.key(access):
                return
            rental = replace(self._new_rental(box, await self.account(access)), sent_at=0)
        if rental.sent_at is not None and not rental.released:
            await self._end(rental, access)
            rental.sent_at = rental.sent_at if rental.instance else None
        rental.released = True
        self.rentals.save(rental)

    async def look(self, box: Box, access: Access) -> InstanceState:
        _, instance = await self._locate(self.rentals.of(box.id), replace(access, ask=nobody))
        return instance.state if instance else "ending"

    async def guard(self, box: Box, access: Access) -> SelfRelease | None:
        rental = self.rentals.of(box.id)
        account = await self.account_for(rental, access)
        key = await self.key(access)
        if key and account.key and key.secret == account.key.secret:
            account = replace(account, key=key)  # which knows whether it is shared
        if not self._may_self_release(account):
            return None
        release = await self.self_release_with_work(account, rental)
        return release if self.capabilities.can_keep_disk(box.offer) else replace(release, stop="")

    async def set_expiry(self, box: Box, access: Access) -> None:
        rental = self.rentals.of(box.id)
        is_wanted = box.expires_in_s is not None
        if is_wanted or rental.may_expire:
            rental.may_expire = True
            self.rentals.save(rental)
            await self.move_expiry(await self.account_for(rental, access), rental, box.expires_in_s)
            if not is_wanted:
                self.rentals.save(replace(self.rentals.of(box.id), may_expire=False))

    async def own(self, box: Box, instance: Instance, access: Access) -> None:
        rental = self.rentals.find(box.id) or self._new_rental(box, await self.account(access))
        self.rentals.save(replace(rental, sent_at=0, instance=instance.id, seen=True, released=False))

    async def tidy(self, access: Access) -> bool:
        none_left = True
        for rental in (one for one in self.rentals.all() if one.released):
            try:
                await self.clean_up(await self.account_for(rental, access), rental)
            except (BadKey, Missing):
                pass
            except GpuextError:
                none_left = False
                continue
            self.rentals.remove(rental)
        return none_left

    def _new_rental(self, box: Box, account: Account) -> Rental:
        key = account.key
        assert key
        kept = key.secret if key.is_fleeting else None
        keys = ssh_rented.new_key(box.label)
        rental = Rental(box.id, box.label, box.offer, account.url, key.fingerprint, kept, *keys)
        rental.keeps_work_apart = self.capabilities.keeps_work_apart(box.offer)
        return rental

    def _may_self_release(self, account: Account) -> bool:
        return self.capabilities.self_release != "account key" or bool(account.key and account.key.is_shared)

    def _guard(self, account: Account, rental: Rental) -> str:
        release = self.self_release(account, rental) if self._may_self_release(account) else None
        wait_s = patience_s(account.access.settings.boot_timeout)
        return first_stage(rental.label, release, wait_s, foreground=self.guard_in_foreground)

    async def _order(self, account: Account, rental: Rental, box: Box) -> None:
        guard = self._guard(account, rental) if self.capabilities.boot_script else ""
        order = Order(box.offer, box.label, rental.public_key, guard, box.expires_in_s, box.group)
        order = replace(
            order, keeps_work_apart=rental.keeps_work_apart, relaunch=rental.relaunches, storage=rental.storage
        )
        rental.may_expire = box.expires_in_s is not None
        try:
            prepared = await self.prepare(account, order)
        except UnknownOutcome as error:  # no machine can have been made yet
            raise Transient(str(error)) from None
        if not self.has_labels:
            rental.bystanders = [one.id for one in await self.instances(account)]
        await despite_rate_limits(lambda: uninterrupted(self._send(account, rental, order, prepared)))

    async def _send(self, account: Account, rental: Rental, order: Order, prepared: str) -> None:
        now = account.access.clock.now()
        rental.begin_run(now)
        self.rentals.save(replace(rental, sent_at=now), to_rent=True)
        rental.sent_at = now
        watching = asyncio.ensure_future(self._watch_for_first_run(account, rental))
        try:
            rental.instance = await self.launch(account, order, prepared)
        except UnknownOutcome:
            pass
        except GpuextError:
            rental.sent_at = None
            raise
        finally:
            watching.cancel()
            self.rentals.save(rental)

    async def _watch_for_first_run(self, account: Account, rental: Rental) -> None:
        """While a create goes unanswered, its box may come up, and where the boot is free the bill begins then."""
        while not self.capabilities.bills_boot:
            await asyncio.sleep(LONGEST_POLL_S)
            with contextlib.suppress(GpuextError):
                if any(one.label == rental.label and one.state == "running" for one in await self.instances(account)):
                    return self._note_running(rental, account.access)
                rental.billed_from = account.access.clock.now()
        return None

    async def _find_by_label(self, account: Account, rental: Rental) -> None:
        account.access.progress(f"{self.title} did not answer, so the box is looked for")
        trouble: GpuextError | None = None
        async for _ in polls(min(LOOK_UP_S, account.access.settings.boot_timeout)):
            try:
                if await self._find(account, rental):
                    return
                trouble = None
            except ProviderError as error:
                trouble = error
        if trouble:
            raise UnknownOutcome(f"{self.title} did not say whether it made the box. {trouble}")
        raise NeverListed(f"{self.title} did not answer, and does not list the box.")

    async def _find(self, account: Account, rental: Rental) -> Instance | None:
        """Find the machine by its id, since a label can be edited in a console, and else by its label."""
        listed = [one for one in await self.instances(account) if one.id not in rental.earlier]
        found = next((one for one in listed if one.id == rental.instance), None)
        if found := found or next((one for one in listed if one.label == rental.label), None):
            known = (found.id, True, rental.price_per_hour or found.price_per_hour)
            if known != (rental.instance, rental.seen, rental.price_per_hour):
                rental.instance, rental.seen, rental.price_per_hour = known
                self.rentals.save(rental)
        doubtful = [one.id for one in listed if one.label is None and one.id not in rental.bystanders]
        if doubtful and rental.sent_at and not rental.instance:
            raise UnknownOutcome(f"The new machine {doubtful[0]} may be ours. Unless it is yours, delete it by hand.")
        return found

    async def _locate(self, rental: Rental, access: Access) -> tuple[Account, Instance | None]:
        """Find the machine with the key that rented it, or with another if that is lost or revoked."""
        refusal = None
        elsewhere = None
        for account in await self.accounts_for(rental, access):
            assert account.key
            try:
                instance = await self._find(account, rental)
            except BadKey as error:
                refusal = refusal or error
                continue
            if instance or account.key.fingerprint == rental.key_fingerprint:
                return account, instance
            elsewhere = account
        if not elsewhere:
            assert refusal
            raise refusal
        word = self.key_word
        doubt = f"{rental.box} was rented with another {word}, and the present one does not show it at {self.name}."
        if await access.ask(f"{doubt} Is it the same account?", "confirm") != "yes":
            step = f"Go back to the earlier {word}, or if it is the same account, run `down --yes`."
            raise BadKey(doubt, hint=hints.run(step, "Shut down", "down", flag="yes"))
        return elsewhere, None

    async def _try_direct(self, rental: Rental, access: Access) -> Transport | None:
        """Try the box's own port once it is listed, since the proxy is slower."""
        with contextlib.suppress(GpuextError, asyncio.TimeoutError):
            _, instance = await within(self._locate(rental, replace(access, ask=nobody)), ROUTE_S)
            if instance and instance.state == "running" and not instance.is_by_proxy:
                rental.is_by_proxy = False
                self.rentals.save(rental)
                return await self._log_in(rental, instance.addresses[:1], access)
        return None

    def _raise_if_offline(self, rental: Rental, instance: Instance, access: Access) -> None:
        now = access.clock.now()
        since = (rental.offline_since or now) if instance.is_offline else None
        if since != rental.offline_since:
            rental.offline_since = since
            self.rentals.save(rental)
        if since and now - since >= OFFLINE_S:
            raise BoxStopped(f"Its host at {self.title} has been offline for {format_duration(OFFLINE_S)} or more.")
        if since:
            limit = format_duration(OFFLINE_S)
            raise Unreachable(f"{self.title} lists its host as offline. After {limit} of that, another box is taken.")

    def _note_running(self, rental: Rental, access: Access) -> None:
        """Where booting is free, billing began between this poll and the last."""
        unseen_s = access.clock.now() - (rental.billed_from or 0)
        if rental.billed_from and not (self.capabilities.bills_boot or rental.has_run) and unseen_s < UNLISTED_S:
            rental.billed_from += unseen_s / 2
        rental.has_run = True
        self.rentals.save(rental)

    def _note_end(self, rental: Rental, access: Access) -> None:
        if rental.billed_until is None and access.clock.is_confirmed:
            rental.billed_until = access.clock.now()
            self.rentals.save(rental)

    async def _switch(self, account: Account, rental: Rental, instance: Instance, *, on: bool) -> None:
        try:
            await self.power(account, rental, on=on)
        except ProviderError:
            if instance.state not in (("running", "booting") if on else ("stopped", "stopping")):
                raise

    async def _wait_for_login(self, account: Account, rental: Rental, limit_s: float, *, is_new: bool) -> Instance:
        access = account.access
        running_since = None
        reason = "it was still starting"
        is_first = is_new
        refused_since = None
        has_key_again = False
        async for waited in polls(limit_s):
            access.progress(f"Starting the box on {self.title}: {format_duration(waited)}")
            try:
                instance = await self._find(account, rental)
            except (Transient, RateLimited) as error:
                reason = error.message.partition(". ")[0]
                continue
            if not instance and not rental.seen and waited < UNLISTED_S:
                continue
            is_loading = instance and instance.state != "running" and running_since is None
            if is_loading and (not self.capabilities.bills_boot or (instance and instance.state == "stopped")):
                rental.billed_from = access.clock.now()
                self.rentals.save(rental)
            if not instance or instance.state in (("ending", "failed", "stopped") if is_new else ("ending",)):
                said = last_lines(instance.detail or instance.state) if instance else "it is gone"
                raise NoCapacity(f"{self.title} could not start it ({said}).")
            if instance.region and access.settings.region and not is_in(instance.region, access.settings.region):
                raise NoCapacity(f"{self.title} put it in {last_lines(instance.region)}, outside --region.")
            if is_first:
                is_first = False
                with contextlib.suppress(ProviderError):
                    await self.after_launch(account, rental)
            if instance.state != "running":
                reason = last_lines(instance.detail) or reason
                continue
            if running_since is None:
                running_since = waited
                self._note_running(rental, access)
            rental.is_by_proxy = instance.is_by_proxy
            try:
                with contextlib.closing(await self._log_in(rental, instance.addresses, access)) as transport:
                    if not self.capabilities.boot_script and (guard := self._guard(account, rental)):
                        await run(transport, "sh -s", guard.encode())
                    await self.after_login(account, rental, transport)
                return instance
            except (Unreachable, AccessDenied) as error:
                reason = str(error).rstrip(".")
                if isinstance(error, AccessDenied) and self.capabilities.kind == "container" and refused_since is None:
                    refused_since = waited
            refused_s = 0 if refused_since is None else waited - refused_since
            if refused_s > KEY_AGAIN_S and not has_key_again:
                has_key_again = True
                with contextlib.suppress(ProviderError):
                    await self.after_launch(account, rental)
            if waited - running_since > LOGIN_S or refused_s > REFUSED_S:
                break
        raise Unreachable(f"The box did not let us in within {format_duration(waited)} ({reason}).")

    async def _log_in(self, rental: Rental, addresses: tuple[SshAddress, ...], access: Access) -> Transport:
        trouble: GpuextError = Unreachable(f"{self.title} gives no address for the box.")
        for address in addresses:
            check_allowed(address.host, access.environ)
            try:
                transport, host_key = await ssh_rented.connect(address, rental.private_key, rental.host_key)
            except (Unreachable, AccessDenied) as error:
                trouble = error
                continue
            if (address, host_key) != (rental.address, rental.host_key) or rental.offline_since:
                rental.pinned_at = rental.pinned_at if rental.host_key else access.clock.now()
                rental.address = address
                rental.host_key = host_key
                rental.offline_since = None
                self.rentals.save(rental)
            return transport
        raise trouble

    async def _end(self, rental: Rental, access: Access) -> None:
        assert rental.sent_at is not None

        accepted: set[str] = set()  # by id, since the label may yet lead to another

        async def terminate(account: Account) -> None:
            assert rental.instance
            if rental.instance not in accepted:
                with contextlib.suppress(Missing):
                    await self.terminate(account, rental.instance)
                    accepted.add(rental.instance)
                    rental.seen = True
                    self._note_end(rental, access)

        # A list that fails must not keep a machine running, so the first request is the one that ends the bill.
        if rental.instance:
            with contextlib.suppress(ProviderError):
                await terminate(await self.account_for(rental, access))
        account, instance = await self._locate(rental, access)
        async for waited in polls(CONFIRM_S):
            instance = await self._find(account, rental) if waited else instance
            age = abs(access.clock.now() - rental.sent_at)
            if not rental.instance and age < WATCH_S:
                raise NeverListed(f"{self.title} does not list it, and it is watched for {format_duration(WATCH_S)}.")
            if instance.state == "ending" if instance else rental.seen or age > UNLISTED_S:
                return
            await terminate(account)
        raise Transient(f"{self.title} still lists it.")

"""Amazon EC2, on demand and spot. Prices come from the catalog, since EC2 itself states only those of spot."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

from ....link.transport import Transport
from ....model.capabilities import Capabilities
from ....model.errors import BadKey, GpuextError, ProviderError, UsageError
from ....model.offers import TYPICAL_GB_OUT, Offer, Volume, storage_per_hour, with_disk
from ....model.wishes import Wish
from ...accounts import Account
from ...adapter import Order
from ...base import Access, Box, Instance, InstanceState
from ...emulated_stop.provider import EmulatedStopProvider
from ...endpoints import ssh_port
from ...first_stage import authorise
from ...images import Fit
from ...keys import Key, clean_key
from ...rentals import Rental
from ...rows import MAX_RATE, address
from ...self_release import SelfRelease
from . import amis, credentials, ebs, groups, root_disks
from .client import PROFILE, TAG, Duplicate, call, enabled_regions, in_every_region, machines_where, request, tag

#: The open driver in Amazon's images needs this compute capability.
OLDEST_GPU = 7.5
#: The image itself takes most of this.
MIN_DISK_GB = 100
DISK_PER_GB_MONTH = Decimal("0.08")
ADDRESS_PER_HOUR = Decimal("0.005")
TRANSFER_OUT_PER_GB = Decimal("0.09")
#: A spot price floats. Past this much of the offer's, AWS ends the box rather than bill more.
SPOT_CEILING = Decimal("1.25")
CATALOG_PATIENCE_S = 4
_POWER_OFF = "sudo -n poweroff || poweroff"
#: What collects from a spot box's disk, by whether that is ARM, with its price in us-east-1.
SMALL_MACHINES = {False: ("t3.medium", Decimal("0.0416")), True: ("t4g.medium", Decimal("0.0336"))}
_STATES: dict[str, InstanceState] = {
    "running": "running",
    "stopping": "stopping",
    "stopped": "stopped",
    "shutting-down": "ending",
    "terminated": "ending",
}


class Aws(EmulatedStopProvider):
    """The adapter for Amazon EC2."""

    name = "aws"
    title = "AWS"
    url = ""
    key_page = "https://console.aws.amazon.com/iam (write it as ACCESS_KEY_ID:SECRET, or profile:NAME)"
    capabilities = Capabilities(
        "vm",
        spot=True,
        notice_s=120,
        can_stop=True,
        stop_keeps_disk="on-demand",
        storage_apart="spot",
        volumes=True,
        private_network=True,
        self_release="power off",
    )

    def variable_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        parts = [
            environ.get(f"AWS_{name}", "").strip() for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
        ]
        if all(parts[:2]):
            yield Key(clean_key(":".join(filter(None, parts)), "AWS_ACCESS_KEY_ID"), "AWS_ACCESS_KEY_ID", True)
        elif profile := environ.get("AWS_PROFILE"):
            yield Key(PROFILE + profile, "AWS_PROFILE", is_fleeting=True)

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        files = [path for path in credentials.config_files(environ) if path.is_file()]
        if files and credentials.has_default_profile(environ):
            yield Key(f"{PROFILE}default", str(files[0]))

    def headers(self, secret: str) -> dict[str, str]:
        if ":" not in secret:
            raise UsageError("A key for AWS is written ACCESS_KEY_ID:SECRET, or profile:NAME. Give it that way.")
        return {}

    async def describe_account(self, account: Account) -> str:
        return f"{len(await enabled_regions(account))} regions enabled"

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        access = account.access

        async def with_spot_prices() -> list[Offer]:
            price_lists = await access.catalog.price_lists("aws", wish, access.environ, CATALOG_PATIENCE_S)
            usable = [
                one
                for price_list in price_lists
                if (price_list[0].gpu.compute_capability or 0) >= OLDEST_GPU
                for one in price_list
            ]
            return await self._with_spot_prices(account, usable) if access.settings.spot else usable

        regions, offers = await asyncio.gather(enabled_regions(account), with_spot_prices())
        extras = with_disk(ADDRESS_PER_HOUR, _disk(account), DISK_PER_GB_MONTH)
        return [
            replace(
                offer,
                price_per_hour=offer.price_per_hour + extras,
                transfer_cost=TYPICAL_GB_OUT * TRANSFER_OUT_PER_GB,
                stopped_per_hour=storage_per_hour(_disk(account), DISK_PER_GB_MONTH),
                terms={"ceiling": str(offer.price_per_hour * SPOT_CEILING)},
            )
            for offer in offers
            if offer.region in regions
        ]

    async def fit_image(self, account: Account, wanted: str) -> Fit:
        return await amis.fit(account, wanted)

    async def volumes(self, access: Access) -> list[Volume]:
        return await ebs.listed(await self.account(access))

    async def check_volume(self, volume: Volume, access: Access) -> None:
        await ebs.check_free(replace(await self.account(access), region=volume.region), volume, self._ours())

    async def after_login(self, account: Account, rental: Rental, transport: Transport) -> None:
        if volume := (rental.stand_in or rental.offer).volume:
            assert rental.instance
            await ebs.mount(account, volume, self._ours(), rental.instance, transport)

    async def prepare(self, account: Account, order: Order) -> str:
        if volume := order.offer.volume:
            await ebs.wait_until_free(account, volume, self._ours(), None)
        image = await amis.newest(account, order.offer)
        disks = image.get("BlockDeviceMappings", [])
        root: Any = next((one for one in disks if one.get("DeviceName") == image["RootDeviceName"]), {})
        size = max(_disk(account), root.get("Ebs", {}).get("VolumeSize", 0))
        with contextlib.suppress(Duplicate):
            await call(account, "create_security_group", GroupName=order.label, Description="SSH to one gpuext box")
        rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
        with contextlib.suppress(Duplicate):
            await call(account, "authorize_security_group_ingress", GroupName=order.label, IpPermissions=[rule])
        zone = order.offer.volume.zone if order.offer.volume else ""
        if order.relaunch:
            zone = await root_disks.zone_of(account, order.storage)
        if order.group == order.label:
            await groups.make_network(account, order.group)
        elif order.group:
            zone = await groups.zone_of_head(account, order.group, self.rentals)
        return f"{image['ImageId']} {image['RootDeviceName']} {size} {zone}"

    async def private_address(self, box: Box, access: Access) -> str:
        rental = self.rentals.of(box.id)
        return await groups.private_address(await self.account_for(rental, access), rental)

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        image, device, size, zone = prepared.split(" ", 3)
        assert order.offer.terms
        ceiling = min(filter(None, [Decimal(order.offer.terms["ceiling"]), account.access.settings.max_price]))
        spot = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time", "MaxPrice": f"{ceiling:.4f}"}}
        tags = [{"Key": key, "Value": order.label} for key in ("Name", TAG)]
        reply = await request(
            account,
            "run_instances",
            ImageId=image,
            InstanceType=order.offer.name,
            MinCount=1,
            MaxCount=1,
            ClientToken=order.label + f"-{order.relaunch}" * bool(order.relaunch),
            SecurityGroups=[order.label, *[groups.network_of(order.group)] * bool(order.group)],
            BlockDeviceMappings=[
                {
                    "DeviceName": device,
                    "Ebs": {"VolumeSize": int(size), "VolumeType": "gp3", "DeleteOnTermination": True},
                }
            ],
            InstanceInitiatedShutdownBehavior="terminate",
            UserData=f"#!/bin/sh\n{authorise('ubuntu', order.public_key)}{order.guard}",
            TagSpecifications=[{"ResourceType": kind, "Tags": tags} for kind in ("instance", "volume")],
            **({"InstanceMarketOptions": spot} if order.offer.spot else {}),
            **({"Placement": {"AvailabilityZone": zone}} if zone else {}),
        )
        return self.new_id(reply, "Instances", 0, "InstanceId")

    async def instances(self, account: Account) -> list[Instance]:
        port = ssh_port(account.access.environ)
        return [
            Instance(
                one["InstanceId"],
                tag(one, TAG),
                _STATES.get(one.get("State", {}).get("Name"), "booting"),
                address(one.get("PublicIpAddress"), port, "ubuntu"),
                one.get("StateReason", {}).get("Message", ""),
                region=account.region or None,
            )
            for one in await machines_where(account, "tag-key", TAG)
        ]

    async def boxes(self, access: Access) -> list[Instance]:
        return await in_every_region(await self.account(access), self.ours)

    async def destroy(self, box: Box, access: Access) -> None:
        """A large machine takes minutes to end, and the laptop may not stay to delete its disk after that."""
        rental = self.rentals.find(box.id)
        if rental and rental.storage and rental.instance and not rental.released:
            with contextlib.suppress(GpuextError):
                account = await self.account_for(rental, access)
                await root_disks.let_end_with_machine(account, rental.instance)
        await super().destroy(box, access)

    async def storage(self, account: Account) -> list[Instance]:
        return await root_disks.without_machine(account)

    async def holds_work(self, account: Account, rental: Rental) -> bool:
        return bool(rental.storage) and await root_disks.exists(account, rental.storage)

    async def save_work(self, account: Account, rental: Rental) -> None:
        """The work is on the root disk all along, so this needs no answer from the box."""
        if not rental.storage:
            await self._keep_root_disk(account, rental)

    async def restore_work(self, account: Account, rental: Rental, transport: Transport) -> None:
        assert rental.instance
        await root_disks.copy_from(account, rental.storage, rental.instance, transport)
        await self._keep_root_disk(account, rental)

    async def after_restore_work(self, account: Account, rental: Rental) -> None:
        await root_disks.delete(account, rental.label, but=rental.storage)

    async def discard(self, account: Account, rental: Rental) -> None:
        await root_disks.delete(account, rental.label)

    async def collectors(self, account: Account, rental: Rental) -> list[Offer]:
        offer = rental.offer
        name, price = SMALL_MACHINES[offer.is_arm]
        price += ADDRESS_PER_HOUR + offer.stopped_per_hour
        return [replace(offer, name=name, price_per_hour=round(price, 4), spot=False)]

    async def terminate(self, account: Account, instance: str) -> None:
        await call(account, "terminate_instances", InstanceIds=[instance])

    async def power(self, account: Account, rental: Rental, *, on: bool) -> None:
        await call(account, "start_instances" if on else "stop_instances", InstanceIds=[rental.instance])

    async def clean_up(self, account: Account, rental: Rental) -> None:
        if rental.keeps_work_apart:
            await self.discard(account, rental)
        names = {"Name": "group-name", "Values": [rental.label, groups.network_of(rental.label)]}
        reply = await call(account, "describe_security_groups", Filters=[names])
        for group in reply["SecurityGroups"]:
            await call(account, "delete_security_group", GroupId=group["GroupId"])

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        return SelfRelease("sudo -n sh -c 'command -v poweroff'", destroy=_POWER_OFF)

    async def self_release_with_work(self, account: Account, rental: Rental) -> SelfRelease:
        """Powering off means one thing at a time. From here on it keeps the disk, though a spot machine still ends."""
        release = self.self_release(account, rental)
        if rental.offer.spot and not rental.keeps_work_apart:
            return release
        stops = {"InstanceInitiatedShutdownBehavior": {"Value": "stop"}}
        with contextlib.suppress(BadKey):  # a policy may forbid just this call
            if rental.offer.spot:
                await self.save_work(account, rental)
            else:
                await call(account, "modify_instance_attribute", InstanceId=rental.instance, **stops)
            return replace(release, destroy="", stop=_POWER_OFF)
        return release

    async def _keep_root_disk(self, account: Account, rental: Rental) -> None:
        assert rental.instance
        rental.storage = await root_disks.keep(account, rental.instance)
        rental.is_empty = False
        self.rentals.save(rental)

    def _ours(self) -> set[str | None]:
        return {rental.instance for rental in self.rentals.all()}

    async def _with_spot_prices(self, account: Account, offers: list[Offer]) -> list[Offer]:
        """Live for the region that looks cheapest. EC2 picks the zone, so the dearest zone's price is taken."""
        if not (spots := [offer for offer in offers if offer.spot]):
            return offers
        region = min(spots, key=lambda offer: offer.price_per_hour).region
        now: dict[str, Decimal] = {}
        with contextlib.suppress(ProviderError, ArithmeticError, KeyError):
            reply = await call(
                replace(account, region=region),
                "describe_spot_price_history",
                InstanceTypes=sorted({offer.name for offer in spots if offer.region == region}),
                ProductDescriptions=["Linux/UNIX"],
                StartTime=datetime.now(timezone.utc),
            )
            for row in reply["SpotPriceHistory"]:
                kind = row["InstanceType"]
                price = round(Decimal(row["SpotPrice"]), 4)
                now[kind] = max(price, now.get(kind, Decimal(0)))
        return [
            replace(offer, price_per_hour=now[offer.name], as_of=None)
            if offer.spot and offer.region == region and 0 < now.get(offer.name, 0) < MAX_RATE
            else offer
            for offer in offers
        ]


def _disk(account: Account) -> int:
    return max(MIN_DISK_GB, math.ceil(account.access.settings.disk))

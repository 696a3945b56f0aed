"""Lambda: virtual machines on demand. They cannot be stopped, and one that is powered off is still billed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import msgspec

from ..model.capabilities import Capabilities
from ..model.errors import NoCapacity, NoCredit, ProviderError
from ..model.gpus import identify
from ..model.offers import Offer, Volume, storage_per_hour
from ..model.wishes import Wish
from . import images
from .accounts import Account
from .adapter import Order
from .base import Access, Instance, InstanceState
from .cloud import CloudProvider
from .endpoints import ssh_port
from .http import Missing, Reply
from .keys import Key, from_file, key_in_lines, user_home
from .rentals import Rental
from .rows import Amount, Id, address, every_page, read_all, read_offers, read_some
from .self_release import SelfRelease

#: Lambda Stack holds all of these.
FAMILIES = dict.fromkeys(("pytorch", "tensorflow", "jax", "cuda"), "lambda-stack-24-04")
VOLUME_PER_GB_MONTH = Decimal("0.20")
_STATES: dict[str | None, InstanceState] = {
    "active": "running",
    "unhealthy": "failed",
    "terminating": "ending",
    "terminated": "ending",
    "preempted": "ending",
}


class _Duplicate(ProviderError):
    pass


class _Named(msgspec.Struct):
    name: str


class _Key(_Named):
    id: Id


class _Specs(msgspec.Struct):
    gpus: int
    vcpus: float | None = None
    memory_gib: float | None = None
    storage_gib: float | None = None


class _Type(msgspec.Struct):
    name: str
    gpu_description: str
    price_cents_per_hour: Decimal
    specs: _Specs


class _Listing(msgspec.Struct):
    instance_type: _Type
    regions_with_capacity_available: list[_Named]


class _Image(msgspec.Struct):
    id: str
    family: str
    architecture: str
    region: _Named
    created_time: str = ""


class _Filesystem(msgspec.Struct):
    id: str
    name: str
    mount_point: str
    region: _Named
    bytes_used: Amount | None = None

    @property
    def price_per_hour(self) -> Decimal:
        return storage_per_hour((self.bytes_used or 0) / 1e9, VOLUME_PER_GB_MONTH)


class _Machine(msgspec.Struct):
    id: Id
    name: str | None = None
    status: str | None = None
    ip: str | None = None


class Lambda(CloudProvider):
    name, title, url = "lambda", "Lambda", "https://cloud.lambda.ai/api/v1"
    key_variable, key_page = "LAMBDA_API_KEY", "https://cloud.lambda.ai/api-keys"
    capabilities = Capabilities("vm", volumes=True, self_release="account key", billing_step_s=60, bills_boot=False)

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        return from_file(user_home(environ) / ".lambda_cloud" / "lambda_keys", key_in_lines)

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        if reply.status < 400:
            return None
        if reply.says("insufficient-capacity"):
            return NoCapacity
        if reply.says("global/quota-exceeded", "global/account-inactive", "global/invalid-address"):
            return NoCredit
        if reply.says("global/object-does-not-exist"):
            return Missing
        return _Duplicate if reply.says("global/duplicate") else None

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        listings = account.api.part(await account.api.get("/instance-types"), "data", dict)
        return read_offers(listings.values(), _Listing, _offers)

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        """Each of its images is for one region and one kind of processor."""
        if wanted in images.PRESETS and wanted not in FAMILIES:
            raise images.lacking(wanted)
        name = FAMILIES.get(wanted, wanted)
        if not account.key:
            if wanted not in FAMILIES:
                raise images.needing_key()
            return lambda offer: replace(offer, image=name)
        listed = read_some(account.api.part(await account.api.get("/images"), "data", list), _Image)
        named = sorted((one for one in listed if name in (one.id, one.family)), key=lambda one: one.created_time)
        if not (newest := {(one.region.name, one.architecture == "arm64"): one.id for one in named}):
            raise images.lacking(name, (one.family for one in listed))
        return lambda offer: (
            replace(offer, image=found) if (found := newest.get((offer.region, offer.is_arm))) else None
        )

    async def volumes(self, access: Access) -> list[Volume]:
        api = (await self.account(access)).api
        rows = read_some(api.part(await api.get("/file-systems"), "data", list), _Filesystem)
        return [
            Volume(self.name, row.id, row.name, row.region.name, "", row.mount_point, row.price_per_hour)
            for row in rows
        ]

    async def prepare(self, account: Account, order: Order) -> str:
        with contextlib.suppress(_Duplicate):  # the first of two attempts arrived after all
            await account.api.call("POST", "/ssh-keys", {"name": order.label, "public_key": order.public_key})
        return ""

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        body = {
            "region_name": order.offer.region,
            "instance_type_name": order.offer.name,
            "ssh_key_names": [order.label],
            "name": order.label,
            **({"user_data": f"#!/bin/sh\n{order.guard}"} if order.guard else {}),
            **({"image": {"id": order.offer.image}} if order.offer.image else {}),
            **({"file_system_names": [order.offer.volume.name]} if order.offer.volume else {}),
        }
        reply = await account.api.once("POST", "/instance-operations/launch", body)
        return self.new_id(reply, "data", "instance_ids", 0)

    async def instances(self, account: Account) -> list[Instance]:
        async def page(cursor: str | None) -> tuple[list[Any], Any]:
            reply = await account.api.get("/instances", page_token=cursor)
            return account.api.part(reply, "data", list), reply.get("page_token")

        port = ssh_port(account.access.environ)
        return [
            Instance(one.id, one.name or "", _STATES.get(one.status, "booting"), address(one.ip, port, "ubuntu"))
            for one in read_all(await every_page(page, self.title), _Machine, self.title)
        ]

    async def terminate(self, account: Account, instance: str) -> None:
        await account.api.call("POST", "/instance-operations/terminate", {"instance_ids": [instance]})

    async def clean_up(self, account: Account, rental: Rental) -> None:
        for key in read_some(account.api.part(await account.api.get("/ssh-keys"), "data", list), _Key):
            if key.name == rental.label:
                await account.api.call("DELETE", f"/ssh-keys/{key.id}")

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        own = f"[i['id'] for i in d['data'] if i.get('name')=='{rental.label}'][0]"
        find = f'b=$(call GET {account.url}/instances | pick "json.dumps(dict(instance_ids=[{own}]))")'
        # Lambda takes one request a second.
        destroy = f'{find} && sleep 2 && call POST {account.url}/instance-operations/terminate "$b"'
        return SelfRelease(find, destroy, header=account.header)


def _offers(listing: _Listing) -> Iterator[Offer]:
    kind, specs = listing.instance_type, listing.instance_type.specs
    memory = re.search("([0-9]+) ?GB", kind.gpu_description)
    gpu = identify(kind.gpu_description, int(memory[1]) if memory else None, "nvidia")
    for region in listing.regions_with_capacity_available:
        yield Offer(
            "lambda",
            kind.price_cents_per_hour / 100,
            kind.name,
            gpu,
            specs.gpus,
            region.name,
            cpus=specs.vcpus,
            ram_gb=specs.memory_gib,
            max_disk_gb=specs.storage_gib,
        )

"""Shadeform: one key for the virtual machines of many clouds."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

import msgspec

from ...model.capabilities import Capabilities
from ...model.errors import NoCapacity, NoCredit, ProviderError
from ...model.gpus import identify
from ...model.offers import Offer
from ...model.wishes import Wish
from .. import images
from ..accounts import Account
from ..adapter import Order
from ..base import Instance, InstanceState
from ..cloud import CloudProvider
from ..http import Reply
from ..keys import Key, from_file, key_in_lines, user_home
from ..rentals import Rental
from ..rows import Id, address, read_all, read_offers, read_some
from ..self_release import SelfRelease

#: A large budget lasts beyond the last date that can be written.
_LONGEST_TIMER_S = 100 * 366 * 86400
_STATES: dict[str | None, InstanceState] = {
    "active": "running",
    "error": "failed",
    "deleting": "ending",
    "deleted": "ending",
}


class _Configuration(msgspec.Struct):
    gpu_type: str
    num_gpus: int
    vram_per_gpu_in_gb: float | None = None
    gpu_manufacturer: str | None = None
    interconnect: str | None = None
    vcpus: float | None = None
    memory_in_gb: float | None = None
    storage_in_gb: float | None = None
    os_options: list[str] | None = None


class _Stock(msgspec.Struct):
    region: str
    available: bool
    rental_type: str | None = None
    #: In dollars, where the type's own is in cents.
    hourly_price: Decimal | None = None


class _Type(msgspec.Struct):
    cloud: str
    shade_instance_type: str
    configuration: _Configuration
    availability: list[Any]
    hourly_price: Decimal | None = None
    deployment_type: str | None = None


class _Key(msgspec.Struct):
    id: Id
    name: str


class _Machine(msgspec.Struct):
    id: Id
    name: str | None = None
    status: str | None = None
    status_details: str | None = None
    ip: str | None = None
    ssh_port: int | None = None
    ssh_user: str | None = None


class Shadeform(CloudProvider):
    """The adapter for Shadeform."""

    name = "shadeform"
    title = "Shadeform"
    url = "https://api.shadeform.ai/v1"
    key_variable = "SHADEFORM_API_KEY"
    key_page = "https://platform.shadeform.ai/settings/api"
    capabilities = Capabilities("vm", open_prices=True, spot=True, self_release="account key", expiry="destroy")
    #: Its script is a systemd unit, whose children end with it.
    guard_in_foreground = True

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        yield from from_file(user_home(environ) / ".config" / "shade" / "config.yaml", key_in_lines)
        yield from from_file(user_home(environ) / ".shadeform" / "api_key")

    def headers(self, secret: str) -> dict[str, str]:
        return {"X-API-KEY": secret}

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        if not 400 <= reply.status < 500:
            return None
        if reply.says("out_of_stock", "capacity"):
            return NoCapacity
        return NoCredit if reply.says("balance", "funds", "quota") else None

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        reply = await account.api.get("/instances/types")
        return read_offers(account.api.part(reply, "instance_types", list), _Type, _offers)

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        """Its systems hold a driver and no framework. An offer has the newest of them to begin with."""
        if wanted in ("cuda", "rocm"):
            return lambda offer: replace(offer, image=name) if wanted in (name := _system(offer)) else None
        if wanted in images.PRESETS:
            raise images.lacking(wanted)
        kinds = read_some(await account.api.get_part("/instances/types", "instance_types", list), _Type)
        systems = {f"{one.cloud} {one.shade_instance_type}": one.configuration.os_options or [] for one in kinds}
        if not (having := {name for name, options in systems.items() if wanted in options}):
            raise images.lacking(wanted, (name for options in systems.values() for name in options))
        cuda = images.cuda_of(wanted) or None
        return lambda offer: replace(offer, image=wanted, cuda=cuda) if offer.name in having else None

    async def prepare(self, account: Account, order: Order) -> str:
        reply = await account.api.call("POST", "/sshkeys/add", {"name": order.label, "public_key": order.public_key})
        return self.new_id(reply, "id")

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        script = {"base64_script": base64.b64encode(f"#!/bin/sh\n{order.guard}".encode()).decode()}
        body = {
            **(order.offer.terms or {}),
            **({"os": order.offer.image} if order.offer.image else {}),
            "region": order.offer.region,
            "shade_cloud": True,
            "name": order.label,
            "ssh_key_id": prepared,
            **(_deadline(account, order.expires_in_s) if order.expires_in_s else {}),
            **({"launch_configuration": {"type": "script", "script_configuration": script}} if order.guard else {}),
        }
        return self.new_id(await account.api.once("POST", "/instances/create", body), "id")

    async def instances(self, account: Account) -> list[Instance]:
        rows = await account.api.get_part("/instances", "instances", list)
        return [
            Instance(
                one.id,
                one.name or "",
                _STATES.get(one.status, "booting"),
                address(one.ip, one.ssh_port or 22, one.ssh_user or "shadeform"),
                one.status_details or "",
            )
            for one in read_all(rows, _Machine, self.title)
        ]

    async def terminate(self, account: Account, instance: str) -> None:
        await account.api.call("POST", f"/instances/{instance}/delete")

    async def clean_up(self, account: Account, rental: Rental) -> None:
        for key in read_some(await account.api.get_part("/sshkeys", "ssh_keys", list), _Key):
            if key.name == rental.label:
                await account.api.call("POST", f"/sshkeys/{key.id}/delete")

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        own = f"[i['id'] for i in d['instances'] if i['name']=='{rental.label}'][0]"
        find = f'i=$(call GET {account.url}/instances | pick "{own}")'
        return SelfRelease(find, f'{find} && call POST "{account.url}/instances/$i/delete"', header=account.header)

    async def move_expiry(self, account: Account, rental: Rental, in_s: float | None) -> None:
        await account.api.call("POST", f"/instances/{rental.instance}/update", _deadline(account, in_s))


def _deadline(account: Account, in_s: float | None) -> dict[str, Any]:
    """A budget becomes a date too: the price is fixed, and the session's earlier boxes count."""
    if in_s is None or in_s > _LONGEST_TIMER_S:
        return {"auto_delete": None}
    when = datetime.fromtimestamp(math.ceil(account.access.clock.now() + in_s), timezone.utc)
    return {"auto_delete": {"date_threshold": when.strftime("%Y-%m-%dT%H:%M:%SZ")}}


def _system(offer: Offer) -> str:
    return (offer.terms or {}).get("os", "")


def _offers(kind: _Type) -> Iterator[Offer]:
    if kind.deployment_type == "container":  # it takes no boot script
        return
    shape = kind.configuration
    gpu = identify(shape.gpu_type, shape.vram_per_gpu_in_gb, shape.gpu_manufacturer)
    formed = identify(f"{shape.gpu_type} {shape.interconnect}", shape.vram_per_gpu_in_gb)
    if formed.name == gpu.name:
        gpu = gpu if gpu.form else formed
    # The default system may have no driver.
    systems = {name: re.search(r"(?:cuda|rocm)([0-9]+\.[0-9]+)", name) for name in shape.os_options or []}
    version, system = max(((float(found[1]), name) for name, found in systems.items() if found), default=(None, ""))
    for stock in read_some(kind.availability, _Stock):
        spot = stock.rental_type == "spot"
        price = stock.hourly_price if spot else (kind.hourly_price or Decimal(0)) / 100
        if stock.available and price and stock.rental_type in (None, "on_demand", "spot"):
            terms = {"cloud": kind.cloud, "shade_instance_type": kind.shade_instance_type}
            yield Offer(
                "shadeform",
                price,
                f"{kind.cloud} {kind.shade_instance_type}",
                gpu,
                shape.num_gpus,
                stock.region,
                spot=spot,
                cpus=shape.vcpus,
                ram_gb=shape.memory_in_gb,
                cuda=version if "cuda" in system else None,
                max_disk_gb=shape.storage_in_gb,
                terms=terms | ({"os": system} if system else {}) | ({"rental_type": "spot"} if spot else {}),
            )

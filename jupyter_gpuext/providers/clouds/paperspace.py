"""Paperspace: virtual machines in three data centres. Its API has stock but no prices."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from ...model import hints
from ...model.capabilities import Capabilities
from ...model.errors import BadKey, NoCapacity, NoCredit, ProviderError
from ...model.gpus import identify
from ...model.offers import Offer, storage_per_hour, with_disk
from ...model.wishes import Wish
from ...settings import read_text, tomllib
from .. import images
from ..accounts import Account
from ..adapter import Order
from ..base import LABEL_PREFIX, Instance, InstanceState
from ..cloud import CloudProvider
from ..endpoints import ssh_port
from ..first_stage import authorise
from ..http import Reply
from ..keys import Key, from_file, user_home
from ..rentals import Rental
from ..rows import Id, Rate, address, every_page, read_all, read_some
from ..self_release import SelfRelease

_REGIONS = {"ny2": "us-ny2", "ca1": "us-ca1", "ams1": "eu-ams1"}
#: By machine type: its list price, vCPUs and memory for each GPU, the counts that are sold, and where.
PRICE_LIST = {
    "H100": ("5.95", 16, 250, (1, 8), ("ny2",)),
    "A100-80G": ("3.18", 12, 90, (1, 8), ("ny2",)),
    "A100": ("3.09", 12, 90, (1,), ("ny2",)),
    "A6000": ("1.89", 8, 45, (1, 2, 4), ("ny2", "ams1")),
    "A5000": ("1.38", 8, 45, (1, 2, 4), ("ny2", "ams1")),
    "A4000": ("0.76", 8, 45, (1, 2, 4), ("ny2", "ca1", "ams1")),
    "V100-32G": ("2.30", 8, 30, (1, 2, 4), ("ny2",)),
    "V100": ("2.30", 8, 30, (1,), ("ny2", "ca1")),
    "RTX5000": ("0.82", 8, 30, (1,), ("ny2", "ca1", "ams1")),
    "RTX4000": ("0.56", 8, 30, (1,), ("ny2", "ca1", "ams1")),
    "P4000": ("0.51", 8, 30, (1,), ("ny2", "ca1", "ams1")),
}
PRICE_LIST_DATE = datetime(2024, 11, 1, tzinfo=timezone.utc)
DISK_SIZES = (100, 250, 500, 1000, 2000, 4000, 8000, 12000, 16000)
DISK_PER_GB_MONTH = Decimal("0.10")
LONGEST_TIMER_H = 168
#: The presets that its images with a driver, called ML-in-a-Box, serve.
IN_THE_BOX = ("pytorch", "tensorflow", "cuda")
_STATES: dict[str | None, InstanceState] = {"ready": "running", "stopping": "stopping", "off": "stopped"}


class _Fit(msgspec.Struct):
    machineTypeLabel: str
    isAvailable: bool


class _Template(msgspec.Struct):
    id: str
    name: str
    availableMachineTypes: list[_Fit]
    dtCreated: str | None = None
    dtDeleted: str | None = None

    @property
    def has_driver(self) -> bool:
        return self.name.lower().replace("-", " ").startswith(("mliab", "ml in a box"))


class _Script(msgspec.Struct):
    id: Id
    name: str
    dtDeleted: str | None = None


class _Event(msgspec.Struct):
    name: str
    state: str
    error: str | None = None


class _Machine(msgspec.Struct):
    id: Id
    name: str | None = None
    state: str | None = None
    publicIp: str | None = None
    dtDeleted: Annotated[str, msgspec.Meta(pattern="^[0-9]{4}-[0-9]{2}-")] | None = None
    machineType: Annotated[str, msgspec.Meta(max_length=40)] | None = None
    usageRate: Rate | None = None


class Paperspace(CloudProvider):
    """The adapter for Paperspace."""

    name = "paperspace"
    title = "Paperspace"
    url = "https://api.paperspace.com/v1"
    key_variable = "PAPERSPACE_API_KEY"
    key_page = "https://console.paperspace.com (Team settings, API keys)"
    capabilities = Capabilities("vm", can_stop=True, self_release="account key", expiry="stop", billing_step_s=3600)

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        folder = user_home(environ) / ".paperspace"

        def of_current_team(text: str) -> Any:
            keys = tomllib.loads(text)["keys"]
            team = tomllib.loads(read_text(folder / "config.toml")).get("team")
            return next(iter(keys.values())) if not team and len(keys) == 1 else keys[team]

        yield from from_file(folder / "credentials.toml", of_current_team)
        yield from from_file(folder / "config.json", lambda text: json.loads(text)["apiKey"])

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        """These errors are not documented. One that is missed still leads to the next offer."""
        if not 400 <= reply.status < 500 or reply.status in (401, 404, 429):
            return None
        if reply.says("payment", "billing", "credit", "quota", "machine limit"):
            return NoCredit
        return NoCapacity if reply.request == "POST /v1/machines" and reply.says("capacity", "availab") else None

    async def describe_account(self, account: Account) -> str:
        if not await account.api.get("/auth/session"):
            raise BadKey(f"{self.title} does not know the key.", hint=hints.log_in(self.name))
        return ""

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        async def is_in_stock(offer: Offer) -> bool:
            reply = await account.api.get("/machine-availability", machineType=offer.name, region=offer.region[3:])
            return account.api.part(reply, "available", bool)

        listed = [offer for offer in _price_list(wish.one_count, _disk(account)) if wish.admits(offer.gpu)]
        answers = await asyncio.gather(*map(is_in_stock, listed), return_exceptions=True)
        if answers and isinstance(answers[0], BaseException) and not any(isinstance(one, bool) for one in answers):
            raise answers[0]
        return [offer for offer, answer in zip(listed, answers, strict=True) if answer is True]

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        if wanted in images.PRESETS and wanted not in IN_THE_BOX:
            raise images.lacking(wanted)
        listed = read_some(await self._list(account, "/os-templates"), _Template)
        if wanted in IN_THE_BOX:
            named = [one for one in listed if one.has_driver]
        else:
            own = read_some(await self._list(account, "/custom-templates"), _Template)
            listed += [one for one in own if not one.dtDeleted]
            named = [one for one in listed if wanted in (one.id, one.name)]
        if not named:
            raise images.lacking(wanted, (one.name for one in listed))
        return lambda offer: replace(offer, image=found) if (found := _newest(named, offer)) else None

    async def prepare(self, account: Account, order: Order) -> str:
        if not (template := order.offer.image):
            listed = read_some(await self._list(account, "/os-templates"), _Template)
            template = _newest([one for one in listed if one.has_driver], order.offer)
        if not template:
            raise NoCapacity(f"{self.title} has no image with a driver for {order.offer.name}.")
        script = {"name": order.label, "script": f"#!/bin/sh\n{authorise('paperspace', order.public_key)}{order.guard}"}
        script_id = self.new_id(await account.api.call("POST", "/startup-scripts", script), "id")
        return f"{script_id} {template}"

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        script, _, template = prepared.partition(" ")
        body = {
            "name": order.label,
            "machineType": order.offer.name,
            "templateId": template,
            "region": order.offer.region[3:],
            "diskSize": _disk(account),
            "publicIpType": "dynamic",
            "startupScriptId": script,
            "startOnCreate": True,
            "emailPassword": False,
            **(_timer(order.expires_in_s) if order.expires_in_s else {}),
            **({"enableNvlink": True} if order.offer.gpu_count == 8 else {}),
        }
        return self.new_id(await account.api.once("POST", "/machines", body), "data", "id")

    async def instances(self, account: Account) -> list[Instance]:
        machines = read_all(await self._list(account, "/machines"), _Machine, self.title)
        return [await self._instance(account, machine) for machine in machines]

    async def terminate(self, account: Account, instance: str) -> None:
        await account.api.call("DELETE", f"/machines/{instance}")

    async def power(self, account: Account, rental: Rental, *, on: bool) -> None:
        await account.api.call("PATCH", f"/machines/{rental.instance}/{'start' if on else 'stop'}", {})

    async def clean_up(self, account: Account, rental: Rental) -> None:
        for script in read_some(await self._list(account, "/startup-scripts", name=rental.label), _Script):
            if script.name == rental.label and not script.dtDeleted:
                await account.api.call("DELETE", f"/startup-scripts/{script.id}")

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        own = f"[m['id'] for m in d['items'] if m['name']=='{rental.label}'][0]"
        find = f'i=$(call GET "{account.url}/machines?name={rental.label}" | pick "{own}")'
        machine = f"{account.url}/machines/$i"
        # That powering off ends the bill is not confirmed, so the box asks the API.
        stop = f"""{find} && call PATCH "{machine}/stop" '{{}}'"""
        return SelfRelease(find, f'{find} && call DELETE "{machine}"', stop, account.header)

    async def move_expiry(self, account: Account, rental: Rental, in_s: float | None) -> None:
        up_s = account.access.clock.now() - (rental.started_at or rental.sent_at or 0)
        await account.api.call("PUT", f"/machines/{rental.instance}", _timer(in_s and in_s + up_s))

    async def _list(self, account: Account, path: str, **query: str) -> list[Any]:
        async def page(cursor: str | None) -> tuple[list[Any], Any]:
            reply = await account.api.get(path, limit=120, after=cursor, **query)
            items = account.api.part(reply, "items", list)
            return items, account.api.part(reply, "hasMore", bool) and (reply.get("nextPage") or True)

        return await every_page(page, self.title)

    async def _instance(self, account: Account, machine: _Machine) -> Instance:
        state = "ending" if machine.dtDeleted else _STATES.get(machine.state, "booting")
        routes = address(machine.publicIp, ssh_port(account.access.environ), "paperspace")
        # The rate's unit is not documented, so one far from the list's is not taken for dollars an hour.
        kind, _, count = (machine.machineType or "").partition("x")
        listed = Decimal(PRICE_LIST.get(kind, ("0",))[0]) * (int(count) if count.isdecimal() else 1)
        rate = Decimal(str(machine.usageRate or 0))
        price = with_disk(rate, _disk(account), DISK_PER_GB_MONTH) if listed / 5 < rate < listed * 5 else None
        instance = Instance(machine.id, machine.name or "", state, routes, price_per_hour=price)
        if state not in ("booting", "stopped") or not (machine.name or "").startswith(LABEL_PREFIX):
            return instance
        # A machine has no failed state, and is `off` before its first start: only its events tell.
        events = read_some(await self._list(account, "/machine-events", machineId=machine.id), _Event)
        if failed := [one for one in events if one.name == "create" and one.state in ("error", "cancelled")]:
            return replace(instance, state="failed", detail=failed[0].error or "")
        is_coming = any(one.name in ("create", "start") and one.state in ("new", "in progress") for one in events)
        return replace(instance, state="booting") if is_coming else instance


def _timer(from_start_s: float | None) -> dict[str, Any]:
    """It counts whole hours, up to a week, whether or not the machine is in use. So it is never rounded down."""
    if from_start_s is None or (hours := math.ceil(from_start_s / 3600)) > LONGEST_TIMER_H:
        return {"autoShutdownEnabled": False}
    return {"autoShutdownEnabled": True, "autoShutdownTimeout": hours, "autoShutdownForce": True}


def _newest(templates: list[_Template], offer: Offer) -> str:
    """Each template suits only some types."""
    suitable = [one for one in templates if _Fit(offer.name, True) in one.availableMachineTypes]
    return max(suitable, key=lambda one: (one.dtCreated or "", one.name)).id if suitable else ""


def _disk(account: Account) -> int:
    return next(size for size in DISK_SIZES if size >= account.access.settings.disk)


def _price_list(count: int, disk: int) -> Iterator[Offer]:
    for kind, (price, cpus, ram, counts, regions) in PRICE_LIST.items():
        for region in regions if count in counts else ():
            yield Offer(
                "paperspace",
                with_disk(Decimal(price) * count, disk, DISK_PER_GB_MONTH),
                kind + f"x{count}" * (count > 1),
                identify(kind),
                count,
                _REGIONS[region],
                cpus=cpus * count,
                ram_gb=ram * count,
                as_of=PRICE_LIST_DATE.timestamp(),
                stopped_per_hour=storage_per_hour(disk, DISK_PER_GB_MONTH),
            )

"""Thunder Compute. Its machines have no name and no boot script, so the SSH key made for each is its label.

They cannot be stopped either, so a stop makes a snapshot of the disk, and deletes the machine once that is ready.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import msgspec

from ...link.tasks import polls, within
from ...link.transport import run
from ...model.capabilities import Capabilities
from ...model.errors import BoxGone, GpuextError, NoCapacity, NoCredit, ProviderError, Transient
from ...model.gpus import identify
from ...model.guard import COPY_S
from ...model.offers import Offer
from ...model.units import format_duration
from ...model.wishes import Wish
from .. import images
from ..accounts import Account
from ..adapter import Order
from ..base import LABEL_PREFIX, Instance, InstanceState
from ..emulated_stop import background_copy
from ..emulated_stop.provider import CopyingProvider, is_ours
from ..http import Missing, Reply, despite_faults
from ..keys import Key, from_file, user_home
from ..rentals import Rental
from ..rows import Id, address, read_all, read_offers
from ..self_release import SelfRelease

#: For each GPU, and the least that can be had.
INCLUDED_DISK_GB = 100
TEMPLATES = {"pytorch": "base", "cuda": "base"}
#: Where its price list does not say.
SNAPSHOT_PER_GB_HOUR = "0.00007"
FLUSH_S = 30
_STATES: dict[str, InstanceState] = {"RUNNING": "running", "STOPPED": "stopped", "DELETING": "ending"}


class _Spec(msgspec.Struct):
    key: str
    price: Decimal
    gpuCount: int
    vcpuOptions: list[int]
    vramGB: float | None = None
    ramPerVCPUGiB: float | None = None
    ramCapGiB: float | None = None
    storageGB: dict[str, int] | None = None


class _Machine(msgspec.Struct):
    uuid: Id
    status: str | None = None
    ip: str | None = None
    port: int | None = None
    sshPublicKeys: list[str] | None = None


class _Snapshot(msgspec.Struct):
    id: Id
    name: str
    status: str = ""

    @property
    def label(self) -> str:
        return self.name.rsplit("-", 2)[0]

    @property
    def age_order(self) -> list[int]:
        """It is named `LABEL-RELAUNCH-TIME`, since the clocks of two machines may differ."""
        return [int(part) for part in re.findall("-([0-9]{1,18})", self.name.removeprefix(self.label))]


class Thunder(CopyingProvider):
    """The adapter for Thunder Compute."""

    name = "thunder"
    title = "Thunder Compute"
    url = "https://api.thundercompute.com:8443"
    key_variable = "TNR_API_TOKEN"
    key_page = "https://console.thundercompute.com (Settings, API tokens)"
    capabilities = Capabilities(
        "container",
        open_prices=True,
        can_stop=True,
        stop_keeps_disk="never",
        storage_apart="always",
        self_release="account key",
        boot_script=False,
        billing_step_s=60,
    )
    has_labels = False

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        folder = Path(environ.get("TNR_HOME") or user_home(environ) / ".thunder")
        return from_file(folder / "cli_config.json", lambda text: json.loads(text)["token"])

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        """These errors are not documented. One that is missed still leads to the next offer."""
        if reply.status not in (400, 403, 409):
            return None
        if reply.says("payment", "billing", "credit", "quota"):
            return NoCredit
        return NoCapacity if reply.says("capacity", "availab", "temporarily_disabled") else None

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        api = account.api
        settings = account.access.settings
        replies = await asyncio.gather(api.get("/v2/pricing"), api.get("/v2/specs"), api.get("/v2/status"))
        prices, specs, stock = map(api.part, replies, ("pricing", "specs", "specs"), [dict] * 3)

        def offers(spec: _Spec) -> Iterator[Offer]:
            def ram(cpus: int) -> float:
                return min(cpus * (spec.ramPerVCPUGiB or 0), spec.ramCapGiB or math.inf)

            options = sorted(spec.vcpuOptions)
            kind = spec.key.rpartition("_x")[0]
            cpus = next((n for n in options if n >= settings.min_cpus and ram(n) >= settings.min_ram), options[-1])
            disk = max(math.ceil(settings.disk), INCLUDED_DISK_GB, (spec.storageGB or {}).get("min", 0))
            extras = {"additional_vcpus": cpus - options[0], "disk_gb": disk - INCLUDED_DISK_GB * spec.gpuCount}
            extra = sum(amount * Decimal(str(prices[rate])) for rate, amount in extras.items() if amount > 0)
            rate = prices.get("snapshot_gb")
            per_gb = Decimal(str(rate) if type(rate) is float and 0 < rate < 1 else SNAPSHOT_PER_GB_HOUR)
            yield Offer(
                "thunder",
                spec.price and spec.price + extra,
                spec.key,
                identify(kind, spec.vramGB, "nvidia"),
                spec.gpuCount,
                "north-america",
                cpus=cpus,
                ram_gb=ram(cpus) or None,
                max_disk_gb=(spec.storageGB or {}).get("max"),
                terms={"type": kind, "disk": str(disk)},
                stopped_per_hour=disk * per_gb,
            )

        in_stock = [key for key, spec in specs.items() if stock.get(key) == "available" and isinstance(spec, dict)]
        return read_offers(({**specs[key], "key": key, "price": prices.get(key)} for key in in_stock), _Spec, offers)

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        if wanted not in TEMPLATES:
            if wanted in images.PRESETS:
                raise images.lacking(wanted)
            known = await account.api.get_part("/v1/thunder-templates", None, dict)
            if wanted not in known:
                raise images.lacking(wanted, known)
        return lambda offer: replace(offer, image=TEMPLATES.get(wanted, wanted))

    async def prepare(self, account: Account, order: Order) -> str:
        """Returns the template."""
        if not order.relaunch:
            return order.offer.image or TEMPLATES["cuda"]
        if not (ready := await self._ready(account, order.label)):
            raise BoxGone(f"{self.title} no longer has its snapshot.")
        return max(ready, key=lambda one: one.age_order).name

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        offer = order.offer
        assert offer.terms and offer.cpus
        body = {
            "gpu_type": offer.terms["type"],
            "num_gpus": offer.gpu_count,
            "cpu_cores": int(offer.cpus),
            "disk_size_gb": int(offer.terms["disk"]),
            "template": prepared,
            "public_key": order.public_key,
        }
        return self.new_id(await account.api.once("POST", "/v1/instances/create", body), "uuid")

    async def instances(self, account: Account) -> list[Instance]:
        machines = await self._machines(account)
        rentals = self.rentals.all()
        return [
            Instance(
                one.uuid,
                _label(one, rentals),
                _STATES.get((one.status or "").upper(), "booting"),
                address(one.ip, one.port or 22, "ubuntu"),
            )
            for one in machines.values()
        ]

    async def terminate(self, account: Account, instance: str) -> None:
        """Deleting goes by a small index, which the next machine may get. So each attempt looks it up anew."""

        async def attempt() -> None:
            indexes = [index for index, one in (await self._machines(account)).items() if one.uuid == instance]
            if not indexes:
                raise Missing(f"{self.title} does not list it.")
            await account.api.once("POST", f"/v1/instances/{indexes[0]}/delete")

        await despite_faults(attempt)

    async def storage(self, account: Account) -> list[Instance]:
        return [Instance(one.id, one.label, "stopped") for one in await self._snapshots(account) if is_ours(one.label)]

    async def holds_work(self, account: Account, rental: Rental) -> bool:
        return bool(await self._ready(account, rental.label))

    async def save_work(self, account: Account, rental: Rental) -> None:
        """This needs no answer from the box."""

        async def flush() -> None:
            with contextlib.closing(await self.log_in(account, rental)) as transport:
                await run(transport, "sync")

        with contextlib.suppress(GpuextError, asyncio.TimeoutError):
            await within(flush(), FLUSH_S)
        name = f"{rental.label}-{rental.relaunches}-{account.access.clock.now():.0f}"
        is_asked = False
        async for waited in polls(COPY_S):
            account.access.progress(f"{self.title} is making a snapshot of the box: {format_duration(waited)}")
            status = next((one.status.upper() for one in await self._snapshots(account) if one.name == name), None)
            if status == "READY":
                return
            if status == "FAILED":
                break
            if not status and not is_asked:
                await account.api.once("POST", "/v1/snapshots/create", {"instanceId": rental.instance, "name": name})
                is_asked = True
        raise background_copy.NotKept(f"{self.title} did not finish a snapshot of it.")

    async def discard(self, account: Account, rental: Rental) -> None:
        for one in await self.storage(account):
            if one.label == rental.label:
                with contextlib.suppress(Missing):
                    await account.api.call("DELETE", f"/v1/snapshots/{one.id}")

    async def collectors(self, account: Account, rental: Rental) -> list[Offer]:
        """It sells no machine without a GPU. A snapshot needs a disk as large as its own."""
        disk = int((rental.offer.terms or {})["disk"])
        access = replace(account.access, settings=account.access.settings.but(disk=disk, min_cpus=0, min_ram=0))
        offers = await self.list_offers(replace(account, access=access), Wish())
        return [offer for offer in offers if (offer.max_disk_gb or disk) >= disk]

    invalidate_copy = clean_up = discard

    def remove_copy_script(self, account: Account, rental: Rental) -> str:
        url = f"{account.url}/v1/snapshots"
        own = f"*[s['id'] for s in d if s['name'].startswith('{rental.label}-')]"
        return f'for s in $(call GET {url}/list | pick "{own}"); do call DELETE "{url}/$s"; done'

    def copy_script(self, account: Account, rental: Rental) -> str:
        url = f"{account.url}/v1/snapshots"
        name = f"{rental.label}-{rental.relaunches}-$id"
        body = f'{{\\"instanceId\\":\\"{rental.instance}\\",\\"name\\":\\"{name}\\"}}'
        own = f"*[s['status'].upper() for s in d if s['name']=='{name}']"
        return background_copy.script(
            rental.relaunches,
            begin=f'sync; call POST {url}/create "{body}"',
            state=f'call GET {url}/list | pick "{own}"',
        )

    async def _snapshots(self, account: Account) -> list[_Snapshot]:
        rows = await account.api.get_part("/v1/snapshots/list", None, list)
        return read_all(rows, _Snapshot, self.title)

    async def _ready(self, account: Account, label: str) -> list[_Snapshot]:
        return [one for one in await self._snapshots(account) if (one.label, one.status.upper()) == (label, "READY")]

    def plain_release(self, account: Account, rental: Rental) -> SelfRelease:
        own = f"[k for k in d if d[k].get('uuid')=='{rental.instance}'][0]"
        find = f'i=$(call GET {account.url}/v1/instances/list | pick "{own}")'
        return SelfRelease(find, f'{find} && call POST "{account.url}/v1/instances/$i/delete"', header=account.header)

    async def _machines(self, account: Account) -> dict[str, _Machine]:
        listed = account.api.part(await account.api.get("/v1/instances/list", update_ips="true"), None, dict)
        if not all(index.isalnum() and isinstance(row, dict) for index, row in listed.items()):
            raise Transient(f"{self.title} sent a reply that we cannot read. Try again later.")
        return dict(zip(listed, read_all(listed.values(), _Machine, self.title), strict=True))


def _label(machine: _Machine, rentals: list[Rental]) -> str | None:
    """Thunder does not promise to list a machine's keys, or to keep their comments."""
    words = " ".join(machine.sshPublicKeys or []).split()
    own = (one.label for one in rentals if one.instance == machine.uuid or one.public_key.split()[1] in words)
    return next(own, None) or next((word for word in words if word.startswith(LABEL_PREFIX)), None)

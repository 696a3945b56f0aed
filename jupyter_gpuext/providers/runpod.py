"""RunPod, through REST v2: containers in its own data centres, or on community hosts."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec

from ..model.capabilities import Capabilities
from ..model.errors import NoCapacity, ProviderError
from ..model.gpus import identify
from ..model.offers import Offer, Volume, storage_per_hour, with_disk
from ..model.wishes import Wish
from ..settings import tomllib
from . import images
from .accounts import Account
from .adapter import Order
from .base import Access, Instance, InstanceState
from .cloud import CloudProvider
from .containers import SAVE_ENVIRON, SERVE_SSH
from .first_stage import authorise
from .http import Reply
from .keys import Key, from_file, key_in_lines, user_home
from .rentals import Rental
from .rows import Amount, Id, address, every_page, read_all, read_offers, read_some
from .self_release import SelfRelease

IMAGES = {
    "pytorch": "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404",
    "tensorflow": images.TENSORFLOW_CONTAINER,
    "jax": images.JAX_CONTAINER,
    "cuda": "runpod/base:1.0.2-cuda1281-ubuntu2404",
    "rocm": "runpod/pytorch:2.4.0-py3.10-rocm6.1.0-ubuntu22.04",
}
#: In RunPod's own images, this authorises PUBLIC_KEY and starts sshd.
_START = "[ -x /start.sh ] && exec /start.sh\n"
MOUNT_POINT = "/workspace"
DISK_PER_GB_MONTH, VOLUME_PER_GB_MONTH = Decimal("0.10"), Decimal("0.07")
_STATES: dict[str | None, InstanceState] = {
    "RUNNING": "running",
    "EXITED": "stopped",
    "ERROR": "failed",
    "TERMINATED": "ending",
}


class _Centre(msgspec.Struct):
    id: str
    availability: str | None = None


class _Type(msgspec.Struct):
    id: str
    price: dict[str, Decimal | None]
    availability: str
    memory: float | None = None
    manufacturer: str | None = None
    secure: bool | None = None
    community: bool | None = None
    dataCenters: list[_Centre] | None = None


class _Volume(msgspec.Struct):
    id: str
    name: str
    dataCenter: str
    size: Amount = 0


class _Pod(msgspec.Struct):
    id: Id
    name: str | None = None
    status: str | None = None
    dataCenterId: str | None = None
    runtime: dict[str, Any] | None = None
    ssh: dict[str, dict[str, Any] | None] | None = None


class RunPod(CloudProvider):
    name, title, url = "runpod", "RunPod", "https://api.runpod.io/v2"
    key_variable, key_page = "RUNPOD_API_KEY", "https://console.runpod.io/user/settings"
    capabilities = Capabilities(
        "container", can_stop=True, stop_keeps_disk="never", volumes=True, self_release="instance key"
    )

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        def in_toml(text: str) -> Any:
            table = {name.lower(): value for name, value in tomllib.loads(text).items()}
            return table.get("apikey") or table["default"]["api_key"]

        yield from from_file(user_home(environ) / ".runpod" / "config.toml", in_toml)
        yield from from_file(user_home(environ) / ".runpod.yaml", key_in_lines)

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        """Only its prose tells no capacity from a bad request, and a 403 can be about one pool of GPUs."""
        return NoCapacity if reply.request == "POST /v2/pods" and reply.status in (400, 403) else None

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        api, settings, count = account.api, account.access.settings, wish.one_count

        def offers(row: _Type, cloud: str) -> Iterator[Offer]:
            if row.availability == "NONE" or getattr(row, cloud) is False:
                return
            gpu = identify(row.id, row.memory, row.manufacturer)
            price = with_disk((row.price[cloud] or Decimal(0)) * count, settings.disk, DISK_PER_GB_MONTH)
            centres = [one.id for one in row.dataCenters or [] if one.availability != "NONE"]
            for region in centres if cloud == "secure" and centres else [""]:
                name = f"{row.id} x{count} {cloud}"
                yield Offer("runpod", price, name, gpu, count, region, secure=cloud == "secure", terms={"id": row.id})

        async def search(cloud: str) -> list[Offer]:
            reply = await api.get(
                "/catalog/gpus", include="AVAILABILITY", product="POD", cloud=cloud.upper(), count=count
            )
            return read_offers(api.part(reply, "gpus", list), _Type, lambda row: offers(row, cloud))

        secure, community = await asyncio.gather(search("secure"), search("community"))
        return [offer for offer in secure + community if settings.image or not offer.is_arm]

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        return images.container(wanted, IMAGES)

    async def volumes(self, access: Access) -> list[Volume]:
        api = (await self.account(access)).api
        rows = read_some(api.part(await api.get("/network-volumes"), "networkVolumes", list), _Volume)
        return [
            Volume(
                self.name,
                row.id,
                row.name,
                row.dataCenter,
                "",
                MOUNT_POINT,
                storage_per_hour(row.size, VOLUME_PER_GB_MONTH),
            )
            for row in rows
        ]

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        offer, settings = order.offer, account.access.settings
        assert offer.terms
        is_amd = offer.gpu.vendor == "AMD"
        image = offer.image or IMAGES["rocm" if is_amd else "pytorch"]
        cuda = max(images.cuda_of(image), settings.min_cuda)
        driver = {"minCudaVersion": f"{cuda:.1f}"} if cuda and not is_amd else {}
        start = _START * image.startswith("runpod/") + authorise("root", order.public_key) + SERVE_SSH
        body: dict[str, Any] = {
            "name": order.label,
            "image": image,
            "gpu": {"id": offer.terms["id"], "count": offer.gpu_count, **driver},
            "cloud": "SECURE" if offer.secure else "COMMUNITY",
            "disk": math.ceil(settings.disk),
            "ports": ["22/tcp"],
            "startSsh": True,
            "env": {"PUBLIC_KEY": order.public_key},
            "args": json.dumps({"entrypoint": ["sh", "-c"], "cmd": [SAVE_ENVIRON + order.guard + start]}),
            **({"dataCenterIds": [offer.region]} if offer.region else {}),
        }
        if offer.volume:
            body["mounts"] = {"network": [{"volumeId": offer.volume.id, "path": offer.volume.mount_point}]}
        return self.new_id(await account.api.once("POST", "/pods", body), "id")

    async def instances(self, account: Account) -> list[Instance]:
        async def page(cursor: str | None) -> tuple[list[Any], Any]:
            reply = await account.api.get("/pods", cursor=cursor)
            pods, paging = account.api.part(reply, "pods", list), reply.get("pagination")
            return pods, isinstance(paging, dict) and (paging.get("nextCursor") or paging.get("hasNextPage"))

        return [_instance(pod) for pod in read_all(await every_page(page, self.title), _Pod, self.title)]

    async def terminate(self, account: Account, instance: str) -> None:
        await account.api.call("DELETE", f"/pods/{instance}")

    async def power(self, account: Account, rental: Rental, *, on: bool) -> None:
        await account.api.call("POST", f"/pods/{rental.instance}/action", {"action": "start" if on else "stop"})

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        """RunPod does not document what a pod's own key may do, so its older API is tried as well."""
        mutation = r'"{\"query\":\"mutation{podTerminate(input:{podId:\\\"$RUNPOD_POD_ID\\\"})}\"}"'
        graphql = f"call POST {account.url.removesuffix('/v2')}/graphql {mutation}"
        own = f'"{account.url}/pods/$RUNPOD_POD_ID"'
        return SelfRelease(
            check=f"call GET {own}",
            destroy=f"call DELETE {own} || {graphql}",
            header="Authorization: Bearer $RUNPOD_API_KEY",
            variables=("RUNPOD_POD_ID", "RUNPOD_API_KEY"),
        )


def _instance(pod: _Pod) -> Instance:
    """Its SSH proxy gives only an interactive shell, so a pod with no public port is of no use."""
    direct = (pod.ssh or {}).get("direct") or {}
    routes = address(direct.get("host"), direct.get("port"), direct.get("username") or "root")
    state = _STATES.get(pod.status, "booting")
    # A pod is called running while its image is still being pulled.
    state = "booting" if state == "running" and not (routes or pod.runtime) else state
    return Instance(pod.id, pod.name or "", state, routes, (pod.status or "").lower(), region=pod.dataCenterId)

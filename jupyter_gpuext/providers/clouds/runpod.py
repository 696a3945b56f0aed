"""RunPod, through REST v2: containers in its own data centres, or on community hosts."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import msgspec

from ...link.tasks import polls
from ...model.capabilities import Capabilities
from ...model.errors import NoCapacity, ProviderError
from ...model.gpus import identify
from ...model.guard import CANNOT_KEEP, GUARD_FOLDER
from ...model.offers import Offer, Volume, storage_per_hour, with_disk
from ...model.wishes import Wish
from ...settings import tomllib
from .. import images
from ..accounts import Account
from ..adapter import Order
from ..base import Access, Instance, InstanceState
from ..cloud import CloudProvider
from ..containers import SAVE_ENVIRON, SERVE_SSH
from ..first_stage import authorise, boot_file, claim
from ..http import Reply
from ..keys import Key, from_file, key_in_lines, user_home
from ..rentals import Rental
from ..rows import Amount, Id, Rate, address, every_page, read_all, read_offers, read_some
from ..self_release import SelfRelease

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
DISK_PER_GB_MONTH = Decimal("0.10")
VOLUME_PER_GB_MONTH = Decimal("0.07")
#: A pod's own volume disk, which a stop keeps. It is on the pod's host, and holds our whole folder.
KEPT_PATH = "/root/.gpuext"
KEPT_MIN_GB = 10
STOPPED_PER_GB_MONTH = Decimal("0.20")
#: A pod may be listed as stopped before it can be started, so a refusal is final only after this long.
SETTLE_S = 45
_STARTER = f"{KEPT_PATH}/*/state/{GUARD_FOLDER}/start.sh"
#: The environment needs uv's Python, and links to its cache. With no GPU, nothing is started that could run cells.
_TAKE_UP = f"""\
for d in .local/share/uv .cache/uv; do
  k={KEPT_PATH}/home/$d; mkdir -p "$k" "$HOME/${{{{d%/*}}}}"; [ -e "$HOME/$d" ] || ln -s "$k" "$HOME/$d"
done
if nvidia-smi -L || [ -e /dev/kfd ]; then cp {_STARTER} "$HOME/{{boot_file}}" && {{claim}}; fi >/dev/null 2>&1
"""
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


class _Mount(msgspec.Struct):
    size: Amount


class _Pod(msgspec.Struct):
    id: Id
    name: str | None = None
    status: str | None = None
    dataCenterId: str | None = None
    cost: Rate | None = None
    disk: Amount = 0
    mounts: dict[str, Any] | None = None
    gpu: dict[str, Any] | None = None
    runtime: dict[str, Any] | None = None
    ssh: dict[str, dict[str, Any] | None] | None = None


class RunPod(CloudProvider):
    """The adapter for RunPod."""

    name = "runpod"
    title = "RunPod"
    url = "https://api.runpod.io/v2"
    key_variable = "RUNPOD_API_KEY"
    key_page = "https://console.runpod.io/user/settings"
    capabilities = Capabilities(
        "container",
        can_stop=True,
        stop_keeps_disk="never",
        storage_apart="without a volume",  # a pod has one mount
        volumes=True,
        self_release="instance key",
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
        api = account.api
        settings = account.access.settings
        count = wish.one_count
        kept_gb = 0 if settings.volume else _kept_gb(settings.disk)
        stopped = storage_per_hour(kept_gb, STOPPED_PER_GB_MONTH)
        image = images.normal(settings.image) or "pytorch"
        cuda = max(images.cuda_of(IMAGES.get(image, image)), settings.min_cuda)

        def offers(row: _Type, cloud: str) -> Iterator[Offer]:
            if row.availability == "NONE" or getattr(row, cloud) is False:
                return
            gpu = identify(row.id, row.memory, row.manufacturer)
            disks_gb = math.ceil(settings.disk) + kept_gb
            price = with_disk((row.price[cloud] or Decimal(0)) * count, disks_gb, DISK_PER_GB_MONTH)
            centres = [one.id for one in row.dataCenters or [] if one.availability != "NONE"]
            for region in centres if cloud == "secure" and centres else [""]:
                name = f"{row.id} x{count} {cloud}"
                offer = Offer("runpod", price, name, gpu, count, region, secure=cloud == "secure", terms={"id": row.id})
                yield replace(offer, stopped_per_hour=stopped)

        async def rows(cloud: str, floor: str | None) -> list[Any]:
            query: dict[str, Any] = {"cloud": cloud.upper(), "count": count, "minCudaVersion": floor}
            return api.part(
                await api.get("/catalog/gpus", include="AVAILABILITY", product="POD", **query), "gpus", list
            )

        def read(listed: list[Any], cloud: str) -> list[Offer]:
            return read_offers(listed, _Type, lambda row: offers(row, cloud))

        async def search(cloud: str) -> list[Offer]:
            """Stock is counted on the hosts that the create would accept. AMD's have no CUDA, and no such floor."""
            listed = await rows(cloud, f"{cuda:.1f}" if cuda else None)
            gpus = (identify(row.id, None, row.manufacturer) for row in read_some(listed, _Type))
            if not any(gpu.vendor == "AMD" and wish.admits(gpu) for gpu in gpus):
                return read(listed, cloud)
            amd = [offer for offer in read(await rows(cloud, None), cloud) if offer.gpu.vendor == "AMD"]
            return [offer for offer in read(listed, cloud) if offer.gpu.vendor != "AMD"] + amd

        secure, community = await asyncio.gather(search("secure"), search("community"))
        return [offer for offer in secure + community if settings.image or not offer.is_arm]

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        return images.container(wanted, IMAGES)

    async def volumes(self, access: Access) -> list[Volume]:
        api = (await self.account(access)).api
        rows = read_some(await api.get_part("/network-volumes", "networkVolumes", list), _Volume)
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
        offer = order.offer
        settings = account.access.settings
        assert offer.terms
        is_amd = offer.gpu.vendor == "AMD"
        image = offer.image or IMAGES["rocm" if is_amd else "pytorch"]
        cuda = max(images.cuda_of(image), settings.min_cuda)
        driver = {"minCudaVersion": f"{cuda:.1f}"} if cuda and not is_amd else {}
        start = _START * image.startswith("runpod/") + authorise("root", order.public_key) + SERVE_SSH
        take_up = _TAKE_UP.format(boot_file=boot_file(order.label), claim=claim(order.label))
        script = SAVE_ENVIRON + take_up * order.keeps_work_apart + order.guard + start
        body: dict[str, Any] = {
            "name": order.label,
            "image": image,
            "gpu": {"id": offer.terms["id"], "count": offer.gpu_count, **driver},
            "cloud": "SECURE" if offer.secure else "COMMUNITY",
            "disk": math.ceil(settings.disk),
            "ports": ["22/tcp"],
            "startSsh": True,
            "env": {"PUBLIC_KEY": order.public_key},
            "args": json.dumps({"entrypoint": ["sh", "-c"], "cmd": [script]}),
            **({"dataCenterIds": [offer.region]} if offer.region else {}),
        }
        if offer.volume:
            body["mounts"] = {"network": [{"volumeId": offer.volume.id, "path": offer.volume.mount_point}]}
        elif order.keeps_work_apart:
            body["mounts"] = {"persistent": {"size": _kept_gb(settings.disk), "path": KEPT_PATH}}
        return self.new_id(await account.api.once("POST", "/pods", body), "id")

    async def instances(self, account: Account) -> list[Instance]:
        async def page(cursor: str | None) -> tuple[list[Any], Any]:
            reply = await account.api.get("/pods", cursor=cursor)
            pods = account.api.part(reply, "pods", list)
            paging = reply.get("pagination")
            return pods, isinstance(paging, dict) and (paging.get("nextCursor") or paging.get("hasNextPage"))

        return [_instance(pod) for pod in read_all(await every_page(page, self.title), _Pod, self.title)]

    async def terminate(self, account: Account, instance: str) -> None:
        await account.api.call("DELETE", f"/pods/{instance}")

    async def power(self, account: Account, rental: Rental, *, on: bool) -> None:
        await account.api.call("POST", f"/pods/{rental.instance}/action", {"action": "start" if on else "stop"})

    async def start_without_gpu(self, account: Account, rental: Rental) -> bool:
        """Only its older API takes a number of GPUs. That reports errors with status 200."""
        query = f'mutation{{podResume(input:{{podId:"{rental.instance}",gpuCount:0}}){{id}}}}'
        older = replace(account.api, url=account.url.removesuffix("/v2"))
        with contextlib.suppress(ProviderError):
            async for _ in polls(SETTLE_S):
                reply = await older.call("POST", "/graphql", {"query": query})
                with contextlib.suppress(LookupError, TypeError):
                    return bool(reply["data"]["podResume"]["id"])
        return False

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        """The first stage runs on every start, and must not destroy a disk that has been worked on."""
        release = self._release(account, rental)
        careful = f"if ls {_STARTER}; then {release.stop}; else {release.destroy}; fi"
        return replace(release, destroy=careful) if release.stop else release

    async def self_release_with_work(self, account: Account, rental: Rental) -> SelfRelease:
        return self._release(account, rental)

    def _release(self, account: Account, rental: Rental) -> SelfRelease:
        """RunPod does not document what a pod's own key may do, so its older API is tried as well."""

        def older(mutation: str, fields: str = "") -> str:
            query = f'mutation{{{mutation}(input:{{podId:\\\\\\"$RUNPOD_POD_ID\\\\\\"}}){fields}}}'
            return f'call POST {account.url.removesuffix("/v2")}/graphql "{{\\"query\\":\\"{query}\\"}}"'

        own = f"{account.url}/pods/$RUNPOD_POD_ID"
        stop = f"""call POST "{own}/action" '{{"action":"stop"}}' || {older("podStop", "{id}")} | grep -qv errors"""
        stop += f' || (call GET "{own}" && exit {CANNOT_KEEP})'
        return SelfRelease(
            check=f'call GET "{own}"',
            destroy=f'call DELETE "{own}" || {older("podTerminate")}',
            stop=stop * rental.keeps_work_apart,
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
    uptime = (pod.runtime or {}).get("uptime")
    return Instance(
        pod.id,
        pod.name or "",
        state,
        routes,
        (pod.status or "").lower(),
        _price(pod),
        pod.dataCenterId,
        has_gpu=(pod.gpu or {}).get("count") != 0,
        up_s=uptime if isinstance(uptime, int) and 0 <= uptime < 1e9 else None,
    )


def _price(pod: _Pod) -> Decimal | None:
    """Its `cost` is taken to leave the disks out, as the catalog's prices do."""
    kept = read_some([(pod.mounts or {}).get("persistent")], _Mount)
    disks_gb = pod.disk + sum(mount.size for mount in kept)
    return with_disk(Decimal(str(pod.cost)), disks_gb, DISK_PER_GB_MONTH) if pod.cost else None


def _kept_gb(disk_gb: float) -> int:
    return max(KEPT_MIN_GB, math.ceil(disk_gb))

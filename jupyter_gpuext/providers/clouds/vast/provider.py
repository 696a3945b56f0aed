"""Vast.ai: a marketplace of containers on other people's machines."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
from collections.abc import Awaitable, Iterator, Mapping
from decimal import ROUND_UP, Decimal
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ....link.tasks import polls
from ....link.transport import Transport
from ....model.box_files import IMAGE_ENVIRON
from ....model.capabilities import Capabilities
from ....model.errors import BadKey, NoCapacity, NoCredit, ProviderError, UnknownOutcome
from ....model.gpus import identify
from ....model.offers import TYPICAL_GB_IN, TYPICAL_GB_OUT, Offer, storage_per_hour, with_disk
from ....model.wishes import Wish
from ... import images, mounts
from ...accounts import Account
from ...adapter import Order
from ...base import Instance, InstanceState
from ...cloud import CloudProvider
from ...containers import SAVE_ENVIRON
from ...first_stage import authorise
from ...http import Missing, Reply
from ...keys import Key, from_file, user_home
from ...rentals import Rental
from ...rows import MAX_AMOUNT, Rate, address, every_page, read_all, read_offers
from ...self_release import SelfRelease
from .search import ROWS_A_DAY, Searches

#: For an automatic tag, Vast picks the one that suits the host's driver.
IMAGES = {
    "pytorch": "vastai/pytorch:@vastai-automatic-tag",
    "tensorflow": images.TENSORFLOW_CONTAINER,
    "jax": images.JAX_CONTAINER,
    "cuda": "vastai/base-image:@vastai-automatic-tag",
    "rocm": images.ROCM_CONTAINER,
}
#: How long after its SSH server Vast may start the boot script.
ONSTART_S = 15
#: We bid this much of the minimum, which anyone could outbid by a hair. The bid is what is billed.
BID_FACTOR = Decimal("1.1")
LOWEST_BID = 0.001
_FAILED = ("exited", "unknown", "offline", "error", "stopped")
#: Docker's words. While it loads, the message is a line of its log, which may name a package such as libgpg-error.
_NO_IMAGE = re.compile(
    "OCI runtime create failed|Error response from daemon|pull access denied|manifest (for .* not found|unknown)"
    "|no space left on device|docker_build\\(\\) error|failed to (pull|resolve|register layer)",
    re.IGNORECASE,
)


class _Unexplained(ProviderError):
    """A reply that is no error by its status, and no success by its body."""


class _Ask(msgspec.Struct):
    id: int
    gpu_name: str
    num_gpus: int
    dph_base: Decimal
    storage_cost: Decimal
    machine_id: int | None = None
    direct_port_count: int | None = None
    min_bid: Decimal | None = None
    gpu_ram: float | None = None
    gpu_arch: str | None = None
    cpu_arch: str | None = None
    cpu_cores: float | None = None
    cpu_cores_effective: float | None = None
    cpu_ram: float | None = None
    disk_space: float | None = None
    reliability: float | None = None
    reliability2: float | None = None
    hosting_type: int | None = None
    geolocation: str | None = None
    cuda_max_good: float | None = None
    inet_down: float | None = None
    inet_down_cost: Decimal | None = None
    inet_up_cost: Decimal | None = None
    rentable: bool | None = None
    verification: str | None = None


class _Container(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(gt=0, lt=MAX_AMOUNT)]
    label: str | None = None
    actual_status: str | None = None
    intended_status: str | None = None
    status_msg: str | None = None
    public_ipaddr: str | None = None
    ports: dict[str, list[dict[str, str | int]]] | None = None
    ssh_host: str | None = None
    ssh_port: int | None = None
    is_bid: bool | None = None
    dph_total: Rate | None = None


class Vast(CloudProvider):
    """The adapter for Vast.ai."""

    name = "vast"
    title = "Vast.ai"
    url = "https://console.vast.ai"
    key_variable = "VAST_API_KEY"
    key_page = "https://cloud.vast.ai/manage-keys/"
    capabilities = Capabilities(
        "container", open_prices=True, spot=True, can_stop=True, self_release="instance key", bills_boot=False
    )
    keeps_host_key = False  # Vast does not say

    def __init__(self, state: Path) -> None:
        super().__init__(state)
        self._searches = Searches()

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        folder = Path(environ.get("XDG_CONFIG_HOME") or user_home(environ) / ".config", "vastai")
        for path in (folder / "vast_tfa_key", folder / "vast_api_key", user_home(environ) / ".vast_api_key"):
            yield from from_file(path)

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        body = reply.json if isinstance(reply.json, dict) else {}
        # A bid that is too low fails and yet leaves a container, which must be known so that it is destroyed.
        if body.get("new_contract") or (reply.status < 300 and body.get("success") is not False):
            return None
        if reply.says("invalid user key", "session expired"):
            return BadKey
        if reply.says("no_such_ask", "invalid_price"):
            return NoCapacity
        if reply.says("search_quota_exceeded"):
            raise NoCredit(
                f"{self.title} returns {ROWS_A_DAY:,} offers a day to searches, and today's are used up. "
                "Try again tomorrow, or take another --provider."
            )
        if reply.says("insufficient_credit", "missing_billing"):
            return NoCredit
        if reply.says("no_such_instance"):
            return Missing
        return _Unexplained if reply.status < 300 else None

    async def describe_account(self, account: Account) -> str:
        user = await account.api.get_part("/api/v0/users/current", None, dict)
        credit = user.get("credit", user.get("balance"))
        return f"{credit:.2f} USD of credit" if isinstance(credit, (int, float)) and abs(credit) < MAX_AMOUNT else ""

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        def search(spot: bool) -> Awaitable[list[Offer]]:
            read = functools.partial(_offers, spot=spot, disk=account.access.settings.disk)
            return self._searches.offers(account, wish, spot, lambda rows: read_offers(rows, _Ask, read))

        found = await asyncio.gather(*map(search, (False, True) if account.access.settings.spot else (False,)))
        return [offer for offers in found for offer in offers if account.access.settings.image or not offer.is_arm]

    async def fit_image(self, account: Account, wanted: str) -> images.Fit:
        return images.container(wanted, IMAGES)

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        body = {
            "client_id": "me",
            "image": order.offer.image or IMAGES["cuda"],
            "disk": account.access.settings.disk,
            "label": order.label,
            "runtype": "ssh_direc ssh_proxy",  # as Vast's own client spells it
            "onstart": f'{SAVE_ENVIRON}touch "$HOME/.no_auto_tmux"\n{authorise("root", order.public_key)}{order.guard}',
            "cancel_unavail": True,
            **({"price": float(order.offer.terms["bid"])} if order.offer.terms else {}),
        }
        self._searches.forget()
        try:
            reply = await account.api.once("PUT", f"/api/v0/asks/{order.offer.name}/", body)
        except _Unexplained as error:  # it may have rented all the same
            raise UnknownOutcome(str(error)) from None
        return self.new_id(reply, "new_contract")

    async def after_launch(self, account: Account, rental: Rental) -> None:
        """Vast writes `authorized_keys` itself, which could undo the boot script's line."""
        await account.api.call("POST", f"/api/v0/instances/{rental.instance}/ssh/", {"ssh_key": rental.public_key})

    async def after_login(self, account: Account, rental: Rental, transport: Transport) -> None:
        async for _ in polls(ONSTART_S):
            if not (await mounts.attempt(transport, f'test -e "$HOME/{IMAGE_ENVIRON}"')).status:
                return

    async def instances(self, account: Account) -> list[Instance]:
        async def page(cursor: str | None) -> tuple[list[Any], Any]:
            reply = await account.api.get("/api/v1/instances/", limit=25, after_token=cursor)
            rows = account.api.part(reply, "instances", list)
            return rows, reply.get("next_token", not cursor and reply.get("total_instances", len(rows)) != len(rows))

        return [_instance(one) for one in read_all(await every_page(page, self.title), _Container, self.title)]

    async def terminate(self, account: Account, instance: str) -> None:
        await account.api.call("DELETE", f"/api/v0/instances/{instance}/", {})

    async def power(self, account: Account, rental: Rental, *, on: bool) -> None:
        """A stopped bid may start again by itself once it wins, so meanwhile it is made one that cannot."""
        if terms := rental.offer.terms:
            bid = {"client_id": "me", "price": float(terms["bid"]) if on else LOWEST_BID}
            with contextlib.suppress(ProviderError):
                await account.api.call("PUT", f"/api/v0/instances/bid_price/{rental.instance}/", bid)
        await account.api.call(
            "PUT", f"/api/v0/instances/{rental.instance}/", {"state": "running" if on else "stopped"}
        )

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        own = f'"{account.url}/api/v0/instances/$CONTAINER_ID/"'
        return SelfRelease(
            check=f'call GET {own} | grep -q "$CONTAINER_ID"',
            destroy=f"call DELETE {own}",
            stop=f"""call PUT {own} '{{"state":"stopped"}}'""",
            header="Authorization: Bearer $CONTAINER_API_KEY",
            variables=("CONTAINER_ID", "CONTAINER_API_KEY"),
        )


def _offers(ask: _Ask, spot: bool, disk: float) -> Iterator[Offer]:
    if ask.rentable is False or ask.verification not in (None, "verified") or ask.direct_port_count == 0:
        return
    bid = ((ask.min_bid or 0) * BID_FACTOR).quantize(Decimal("0.0001"), ROUND_UP)
    share = ask.cpu_cores_effective / ask.cpu_cores if ask.cpu_cores and ask.cpu_cores_effective else None
    transfer = TYPICAL_GB_IN * (ask.inet_down_cost or Decimal(0)) + TYPICAL_GB_OUT * (ask.inet_up_cost or Decimal(0))
    yield Offer(
        "vast",
        with_disk(bid if spot else ask.dph_base, disk, ask.storage_cost),
        str(ask.id),
        identify(ask.gpu_name, ask.gpu_ram and ask.gpu_ram / 1024, ask.gpu_arch),
        ask.num_gpus,
        (ask.geolocation or "").strip(", "),
        spot=spot,
        secure=ask.hosting_type == 1,
        cpus=ask.cpu_cores_effective,
        ram_gb=ask.cpu_ram * share / 1024 if ask.cpu_ram and share else None,
        net_mbit=ask.inet_down,
        reliability=ask.reliability if ask.reliability2 is None else ask.reliability2,
        cuda=ask.cuda_max_good or None,
        max_disk_gb=ask.disk_space,
        transfer_cost=round(max(transfer, Decimal(0)), 4),
        price_per_gb_in=max(ask.inet_down_cost or Decimal(0), Decimal(0)),
        terms={"bid": str(bid)} if spot else None,
        arm=ask.cpu_arch in ("arm64", "aarch64"),
        machine=f"vast:{ask.machine_id}" if ask.machine_id else "",
        stopped_per_hour=storage_per_hour(disk, ask.storage_cost),
    )


def _instance(one: _Container) -> Instance:
    state: InstanceState = "running" if one.actual_status == "running" else "booting"
    if one.intended_status == "stopped":
        state = "stopping" if one.actual_status in ("running", "frozen") else "stopped"
    elif one.actual_status in _FAILED or (state == "booting" and _NO_IMAGE.search(one.status_msg or "")):
        state = "failed"
    direct = next(iter((one.ports or {}).get("22/tcp", [])), {}).get("HostPort")
    routes = address(one.public_ipaddr, direct, "root") + address(one.ssh_host, one.ssh_port, "root")
    detail = "it was outbid" if one.is_bid and state == "stopped" else one.status_msg or one.actual_status or ""
    price = Decimal(str(one.dph_total)) if one.dph_total and not one.is_bid else None
    is_offline = one.actual_status in ("offline", "unknown")
    return Instance(
        str(one.id), one.label or "", state, routes, detail, price, is_offline=is_offline, is_by_proxy=not direct
    )

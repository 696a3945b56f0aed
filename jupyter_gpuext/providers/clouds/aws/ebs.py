"""EBS volumes. One machine holds each at a time, and it is attached after the launch, so that it outlives the box."""

from __future__ import annotations

from collections.abc import Collection
from decimal import Decimal
from typing import Any

from ....link.tasks import polls
from ....link.transport import Transport
from ....model.errors import ProviderError, Unreachable, UsageError
from ....model.offers import Volume, storage_per_hour
from ....model.text import last_lines
from ....model.units import format_duration
from ... import mounts
from ...accounts import Account
from ...rows import MAX_AMOUNT
from .client import TAG, all_pages, call, in_every_region, machines_where, tag, where

#: A large machine takes minutes to end, and holds its volumes until then.
FREE_S = 900
ATTACH_S = 120
#: That of gp3, which is taken for every type.
PER_GB_MONTH = Decimal("0.08")
DEVICE = "/dev/sdp"
_LEAVING = ("shutting-down", "terminated")


async def listed(account: Account) -> list[Volume]:
    async def look(regional: Account) -> list[Volume]:
        return [
            _volume(row, regional.region)
            for row in await all_pages(regional, "describe_volumes", "Volumes", MaxResults=500)
            # One that ends with its machine is that machine's own disk.
            if not any(one.get("DeleteOnTermination") for one in row.get("Attachments", [])) and not tag(row, TAG)
        ]

    return await in_every_region(account, look)


async def check_free(account: Account, volume: Volume, ours: Collection[str | None]) -> None:
    """A box of ours may hold it for now, since a session that moves gives its box up only once it has an offer."""
    for holder, state in (await _holders(account, await _describe(account, volume))).items():
        if holder not in ours and state not in _LEAVING:
            raise _in_use(volume, holder, is_ours=False)


async def wait_until_free(account: Account, volume: Volume, ours: Collection[str | None], box: str | None) -> Any:
    """Returns its description once nobody holds it, or `box` does. A stopped box of ours gives it up."""
    async for waited in polls(min(FREE_S, account.access.settings.boot_timeout)):
        row = await _describe(account, volume)
        holders = await _holders(account, row)
        if row.get("State") == "available" or box in holders:
            return row
        for holder, state in holders.items():
            if holder in ours and state == "stopped":
                await _change(account, "detach_volume", VolumeId=volume.id, InstanceId=holder)
            elif state not in _LEAVING and not (holder in ours and state == "stopping"):
                raise _in_use(volume, holder, is_ours=holder in ours)
        account.access.progress(f"Waiting for the volume {volume} to be free: {format_duration(waited)}")
    raise UsageError(f"The volume {volume} is still not free after {format_duration(waited)}. Try again later.")


async def mount(account: Account, volume: Volume, ours: Collection[str | None], box: str, link: Transport) -> None:
    refusal = None
    async for _ in polls(min(ATTACH_S, account.access.settings.boot_timeout)):
        row = await wait_until_free(account, volume, ours, box)
        if row.get("State") == "available":
            refusal = await _change(account, "attach_volume", VolumeId=volume.id, InstanceId=box, Device=DEVICE)
        if disk := await mounts.disk_with_serial(link, volume.id.replace("-", "")):
            return await mounts.mount_disk(link, disk, volume, may_be_blank=not row.get("SnapshotId"))
    if refusal:
        raise UsageError(f"The volume {volume} could not be attached. {refusal}")
    raise Unreachable(f"The volume {volume} did not appear on the box.")


async def _change(account: Account, operation: str, **parameters: str) -> ProviderError | None:
    """A refusal may only mean that an earlier attempt arrived, which the next reading shows."""
    try:
        await call(account, operation, **parameters)
    except ProviderError as error:
        return error
    return None


async def _describe(account: Account, volume: Volume) -> Any:
    rows = (await call(account, "describe_volumes", Filters=where("volume-id", volume.id)))["Volumes"]
    if not rows or rows[0].get("State") in ("deleting", "deleted", "error"):
        raise UsageError(f"The volume {volume} is gone, or has failed. Look at it in the console of AWS.")
    return rows[0]


async def _holders(account: Account, row: Any) -> dict[str, str]:
    """The state of each machine that has it, by id. One that is letting go of it does not count."""
    holders = {}
    for one in row.get("Attachments", []):
        if one.get("State") in ("detaching", "detached"):
            continue
        holder = one.get("InstanceId") or "a service of AWS"
        machines = await machines_where(account, "instance-id", holder)
        holders[holder] = next((each.get("State", {}).get("Name") for each in machines), None) or "unknown"
    return holders


def _volume(row: Any, region: str) -> Volume:
    size_gb = row["Size"] if 0 < row.get("Size", 0) < MAX_AMOUNT else 0
    price = storage_per_hour(size_gb, PER_GB_MONTH)
    return Volume("aws", row["VolumeId"], tag(row, "Name"), region, row["AvailabilityZone"], "", price)


def _in_use(volume: Volume, holder: str, *, is_ours: bool) -> UsageError:
    step = "That is the box of another session: `sleep` it first." if is_ours else "Detach it there, or take another."
    return UsageError(f"The volume {volume} is in use by {last_lines(holder)}. {step}")

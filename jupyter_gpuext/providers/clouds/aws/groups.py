"""Several EC2 machines as one group: in one zone, and open to each other alone."""

from __future__ import annotations

import contextlib
from typing import Any

from ....link.tasks import polls
from ....model.errors import Transient
from ...accounts import Account
from ...endpoints import check_allowed
from ...http import Missing
from ...rentals import Rental, Rentals
from .client import Duplicate, call

#: How long the others wait for EC2 to name the head.
HEAD_S = 180


def network_of(head: str) -> str:
    """The name of the security group that they share. It goes with the head."""
    return f"{head}-nodes"


async def make_network(account: Account, head: str) -> None:
    name = network_of(head)
    with contextlib.suppress(Duplicate):
        await call(account, "create_security_group", GroupName=name, Description="Among the nodes of one gpuext group")
    rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupName": name}]}
    with contextlib.suppress(Duplicate):
        await call(account, "authorize_security_group_ingress", GroupName=name, IpPermissions=[rule])


async def zone_of_head(account: Account, head: str, rentals: Rentals) -> str:
    """The zone that EC2 picked for the head. Workers join it, since traffic between zones is billed."""
    async for _ in polls(HEAD_S):
        if rental := next((one for one in rentals.all() if one.label == head and one.instance), None):
            with contextlib.suppress(Missing, LookupError):
                return str((await _described(account, rental))["Placement"]["AvailabilityZone"])
    raise Transient("AWS did not say where the group's first node is. Try again.")


async def private_address(account: Account, rental: Rental) -> str:
    try:
        address = str((await _described(account, rental))["PrivateIpAddress"])
    except LookupError:
        raise Transient(f"AWS gives no private address for {rental.box}. Try again.") from None
    check_allowed(address, account.access.environ)
    return address


async def _described(account: Account, rental: Rental) -> Any:
    reply = await call(account, "describe_instances", InstanceIds=[rental.instance])
    return reply["Reservations"][0]["Instances"][0]

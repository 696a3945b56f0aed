"""The nodes of a group, as the hub tells each of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1
MAX_NODES = 32
#: In the agent's state folder. The second marks a node that runs no cells.
ROSTER_FILE = "roster.json"
WORKER_FILE = "is-worker"


@dataclass(frozen=True)
class Member:
    """One node of a group."""

    box: str
    #: On the group's private network.
    address: str
    #: Where its agent answers the others.
    port: int


@dataclass(frozen=True)
class Roster:
    """The nodes of a group, and the token with which they reach each other."""

    #: The head, which runs the cells, comes first.
    members: list[Member]
    ray_port: int
    #: Proves to an agent, and to Ray, that a caller is of the group.
    token: str = field(repr=False)
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, data: dict[str, Any]) -> Roster:
        return cls([Member(**member) for member in data["members"]], data["ray_port"], data["token"])

    def rank_of(self, box: str) -> int:
        return [member.box for member in self.members].index(box)

    @property
    def is_on_one_machine(self) -> bool:
        return self.members[0].address.startswith("127.")

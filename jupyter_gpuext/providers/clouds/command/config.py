"""The `[command]` table of the user's `config.toml`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from ....model.errors import UsageError
from ....model.gpus import identify
from ....model.offers import Offer
from ....model.text import last_lines
from ....model.wishes import MAX_COUNT

Script = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*[^\s\x00][^\x00]*\Z", max_length=2000)]
Name = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f]*\Z", min_length=1, max_length=100)]


class Machine(msgspec.Struct, forbid_unknown_fields=True):
    """A kind of machine that the user's tool can create."""

    name: Name
    gpu: Name
    #: USD an hour, for all of it.
    price: Annotated[float, msgspec.Meta(gt=0, lt=10_000)]
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)] = 1
    region: Name | None = None


class Commands(msgspec.Struct, forbid_unknown_fields=True):
    """The lines of sh that create, list and destroy machines."""

    create: Script
    address: Script
    list: Script
    destroy: Script
    machines: Annotated[tuple[Machine, ...], msgspec.Meta(min_length=1, max_length=200)]
    #: These two run on the box.
    self_destroy: Script | None = None
    self_check: Script | None = None

    def offers(self, as_of: float) -> tuple[Offer, ...]:
        return tuple(
            Offer(
                "command",
                Decimal(str(one.price)),
                one.name,
                identify(one.gpu),
                one.count,
                one.region or "",
                as_of=as_of,
            )
            for one in self.machines
        )


@dataclass
class SavedCommands:
    """A copy of the commands, with which a box can be released after the table has gone."""

    commands: Commands
    version: int = 1


def read_commands(table: Any, source: object) -> Commands:
    try:
        return msgspec.convert(table, Commands, strict=False)
    except msgspec.ValidationError as error:
        said = (
            last_lines(re.sub("`str` matching regex '.*'", "plain text", str(error))).replace("$.", "").replace("`", "")
        )
        raise UsageError(
            f"[command] in {source} is not right: {said}. It needs the commands create, address, list and destroy, "
            "and machines, each with a name, a gpu and a price."
        ) from None

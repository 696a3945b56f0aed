"""What a provider must still know about each of its boxes after a crash: one private file for each."""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from ..model.errors import AccessDenied, Damaged, newer_format
from ..model.offers import Offer
from ..model.targets import SshAddress
from ..system import private_dir, write_atomically

FORMAT_VERSION = 1


@dataclass
class Rental:
    box: str
    label: str
    offer: Offer
    #: The account that it is in. Another account's list would not show it, which must not read as released.
    url: str
    key_fingerprint: str
    #: The key itself, only if it came from a variable.
    key: str | None = field(repr=False)
    private_key: str = field(repr=False)
    public_key: str
    #: When the create was sent. None again once it is known to have made nothing.
    sent_at: float | None = None
    instance: str | None = None
    #: When it was last asked to start again.
    started_at: float | None = None
    #: The provider's own timer may be set.
    may_expire: bool = False
    #: Until the provider has listed it once, its absence means little.
    seen: bool = False
    #: What it was first listed at, where that can differ from the offer.
    price_per_hour: Decimal | None = None
    #: The machines with no label that were there before it.
    bystanders: list[str] = field(default_factory=list)
    address: SshAddress | None = None
    host_key: str | None = None
    #: The box is gone, and only what was made for it remains to be removed.
    released: bool = False
    version: int = FORMAT_VERSION


class Rentals:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, box: str) -> Rental | None:
        path = self._folder / f"{box}.json"
        try:
            data = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if data.get("version") != FORMAT_VERSION:
                raise newer_format(str(path), data.get("version"), FORMAT_VERSION)
            return msgspec.convert(data, Rental)
        except FileNotFoundError:
            return None
        except ValueError:
            raise Damaged(f"{path} cannot be read. Remove it, and the box is looked up by its label.") from None

    def of(self, box: str) -> Rental:
        if not (rental := self.find(box)):
            raise AccessDenied(f"The SSH key of {box} is no longer on this laptop. Release it with `sleep --yes`.")
        return rental

    def may_exist(self, box: str) -> bool:
        rental = self.find(box)
        return rental is not None and rental.sent_at is not None

    def all(self) -> list[Rental]:
        found: list[Rental] = []
        for path in sorted(self._folder.glob("[!.]*.json")):
            try:
                found += filter(None, [self.find(path.stem)])
            except Damaged:
                continue  # it is reported when its own box is needed
        return found

    def save(self, rental: Rental) -> None:
        write_atomically(private_dir(self._folder) / f"{rental.box}.json", msgspec.json.encode(rental), durable=True)

    def remove(self, rental: Rental) -> None:
        (self._folder / f"{rental.box}.json").unlink(missing_ok=True)

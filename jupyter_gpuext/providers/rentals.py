"""The private files in which a provider records each of its boxes, so that they are known after a crash."""

from __future__ import annotations

from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from ..model.errors import AccessDenied, Damaged, UsageError, newer_format
from ..model.offers import Offer
from ..model.targets import SshAddress
from ..system import private_dir, write_atomically

FORMAT_VERSION = 1


@dataclass
class Rental:
    """What a provider has stored about one of its boxes."""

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
    #: Of its last run: when the provider began to bill it, and when it accepted our request to end it.
    billed_from: float | None = None
    billed_until: float | None = None
    #: That run has been listed as running.
    has_run: bool = False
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
    pinned_at: float | None = None
    #: `address` is a proxy's, and no direct one has been tried.
    is_by_proxy: bool = False
    #: When its host was first listed as offline.
    offline_since: float | None = None
    #: It was made with storage that outlasts its machine's own disk.
    keeps_work_apart: bool = False
    #: That storage's id, where its name is not enough.
    storage: str = ""
    #: The machines that it has been before the present one, and how often another was asked for.
    earlier: list[str] = field(default_factory=list)
    relaunches: int = 0
    #: The present machine has not been given the work yet.
    is_empty: bool = False
    #: What the present machine is, if it is only there to hand the work over.
    stand_in: Offer | None = None
    #: The box is gone, and only what was made for it remains to be removed.
    released: bool = False
    version: int = FORMAT_VERSION

    def begin_run(self, now: float) -> None:
        self.billed_from = now
        self.billed_until = None
        self.has_run = False


class Rentals:
    """The folder with one provider's `Rental` files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: What a full or read-only disk would not take, by box. None stands for one that was to be removed.
        self._unwritten: dict[str, bytes | None] = {}

    def find(self, box: str) -> Rental | None:
        path = self._folder / f"{box}.json"
        try:
            text = self._unwritten[box] if box in self._unwritten else path.read_bytes()
            if text is None:
                return None
            data = msgspec.json.decode(text, type=dict[str, Any])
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
        for box in sorted({path.stem for path in self._folder.glob("[!.]*.json")} | self._unwritten.keys()):
            try:
                found += filter(None, [self.find(box)])
            except Damaged:
                continue  # it is reported when its own box is needed
        return found

    def save(self, rental: Rental, *, to_rent: bool = False) -> None:
        """A disk that takes no writes must not stop a release. It does stop a rental, which a crash would then hide."""
        text = msgspec.json.encode(rental)
        try:
            write_atomically(private_dir(self._folder) / f"{rental.box}.json", text, durable=True)
            self._unwritten.pop(rental.box, None)
        except OSError as error:
            if to_rent:
                problem = f"Nothing was rented, as {self._folder} cannot be written to ({error.strerror})."
                raise UsageError(f"{problem} Free some space there, then try again.") from None
            self._unwritten[rental.box] = text

    def remove(self, rental: Rental) -> None:
        try:
            (self._folder / f"{rental.box}.json").unlink(missing_ok=True)
            self._unwritten.pop(rental.box, None)
        except OSError:
            self._unwritten[rental.box] = None

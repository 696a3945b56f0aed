"""Read the rows of a provider's reply, which may lack fields, hold nulls or have new ones."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Any, TypeVar

import msgspec

from ..model.errors import Transient
from ..model.offers import Offer
from ..model.targets import SshAddress
from ..model.text import last_lines

R = TypeVar("R")
T = TypeVar("T")
MAX_PAGES = 200
MAX_GPUS = 512
MAX_RATE = 10**6
MAX_AMOUNT = 10**15
MAX_NAME_LENGTH = 200
#: An id goes into URLs and scripts, so it must be plain.
PLAIN_ID = rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}"
Id = Annotated[str, msgspec.Meta(pattern=rf"^{PLAIN_ID}\Z")]
Amount = Annotated[float, msgspec.Meta(ge=0, lt=MAX_AMOUNT)]
#: USD an hour.
Rate = Annotated[float, msgspec.Meta(gt=0, lt=MAX_RATE)]
_BAD_ROW = (ValueError, ArithmeticError, LookupError, TypeError)


def is_credible(offer: Offer) -> bool:
    """Whether all that a provider has put into it can be ranked, shown and billed."""
    amounts = [offer.gpu.memory_gb, offer.cpus, offer.ram_gb, offer.net_mbit, offer.reliability, offer.cuda]
    amounts += [offer.max_disk_gb, float(offer.transfer_cost), float(offer.stopped_per_hour)]
    amounts.append(float(offer.price_per_gb_in))
    return (
        offer.is_sound
        and bool(offer.gpu.name)
        and offer.gpu_count <= MAX_GPUS
        and all(0 <= amount < MAX_AMOUNT for amount in amounts if amount)
        and max(len(offer.name), len(offer.region)) <= MAX_NAME_LENGTH
    )


def read_offers(rows: Iterable[Any], shape: type[R], build: Callable[[R], Iterable[Offer]]) -> list[Offer]:
    """A row that cannot be read costs only itself."""
    offers: list[Offer] = []
    for row in rows:
        with contextlib.suppress(*_BAD_ROW):
            offers += list(filter(is_credible, build(msgspec.convert(row, shape, strict=False))))
    return offers


def read_some(rows: Iterable[Any], shape: type[R]) -> list[R]:
    found = []
    for row in rows:
        with contextlib.suppress(*_BAD_ROW):
            found.append(msgspec.convert(row, shape, strict=False))
    return found


def read_all(rows: Iterable[Any], shape: type[R], title: str) -> list[R]:
    """For machines: one that is passed over would count as gone. So keep all but the id of `shape` optional."""
    try:
        return [_without_bad_fields(row, shape) for row in rows]
    except _BAD_ROW:
        raise Transient(f"{title} listed a machine that we cannot read. Try again later.") from None


def _without_bad_fields(row: Any, shape: type[R]) -> R:
    while True:
        try:
            return msgspec.convert(row, shape, strict=False)
        except msgspec.ValidationError as error:
            field = re.search(r"at `\$\.(\w+)", str(error))
            if not field or field[1] not in row:
                raise
            row = {name: value for name, value in row.items() if name != field[1]}


async def every_page(fetch: Callable[[str | None], Awaitable[tuple[list[T], Any]]], title: str) -> list[T]:
    """`fetch` takes a cursor, and returns a page with the next cursor. True stands for one that is missing."""
    rows: list[T] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page, following = await fetch(cursor)
        rows += page
        if following in (None, False, ""):
            return rows
        if type(following) not in (str, int):
            break
        cursor = str(following)
    raise Transient(f"{title} sent a list that we cannot read to its end. Try again later.")


def address(host: object, port: object, user: object) -> tuple[SshAddress, ...]:
    """One, or none while the provider has not filled it in."""
    if not (isinstance(host, str) and re.fullmatch(r"[\w.:-]{1,253}", host := host.strip(), re.ASCII)):
        return ()
    if not (isinstance(user, str) and user and re.fullmatch("[1-9][0-9]{0,4}", str(port)) and int(str(port)) < 65536):
        return ()
    return (SshAddress(host, last_lines(user), int(str(port))),)

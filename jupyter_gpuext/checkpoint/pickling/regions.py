"""Which arrays and tensors lie in the same memory. Addresses decide that, and never reach a pickle."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

#: A base smaller than this is saved whole, however little of it is in use.
_TRIM_FROM_BYTES = 1 << 20


@dataclass(eq=False)
class Region:
    """The memory of one array or one tensor storage. In a pickle, it stands for a new owner of the same bytes."""

    owner: Any
    start: int
    size: int
    reduce: Callable[[Region], tuple[Any, ...]]
    is_array: bool
    in_main_memory: bool = True
    #: The owner leaves no gaps, so all these bytes are its own.
    dense: bool = True
    #: All of it is needed, and not only what `views` show.
    held: bool = False
    views: dict[int, Any] = field(default_factory=dict)
    #: The variables that reach it.
    users: set[str] = field(default_factory=set)
    #: A region that contains this one, as an array does the storage from `torch.from_numpy`.
    host: Region | None = None
    holds_others: bool = False
    #: Each view is saved as an array of its own.
    trimmed: bool = False


class Regions:
    """The memory regions that one save has met."""

    def __init__(self) -> None:
        self._regions: dict[Hashable, Region] = {}

    def find(self, key: Hashable, make: Callable[[], Region], user: str) -> Region:
        region = self._regions.get(key) or self._regions.setdefault(key, make())
        region.users.add(user)
        return region

    def settle(self, overlap: Callable[[list[Any]], bool]) -> Iterator[set[str]]:
        """Once all variables are seen, decide hosts and trimming. Yields those to pickle again, together."""
        regions = [region for region in self._regions.values() if region.in_main_memory and region.size]
        host = None
        for region in sorted(regions, key=lambda one: (one.start, -one.size, not one.dense, not one.is_array)):
            if host and region.start + region.size <= host.start + host.size:
                region.host = host
                host.holds_others = True
                host.users |= region.users
            elif region.dense:
                host = region
        for region in regions:
            if region.holds_others:
                yield region.users
            elif not region.host and _is_mostly_unused(region) and not overlap(list(region.views.values())):
                region.trimmed = True
                yield region.users


def _is_mostly_unused(region: Region) -> bool:
    if region.held or region.size < _TRIM_FROM_BYTES:
        return False
    return bool(2 * sum(view.nbytes for view in region.views.values()) < region.size)

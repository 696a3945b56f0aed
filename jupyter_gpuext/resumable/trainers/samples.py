"""A few of the numbers that an object holds, to tell cheaply whether it is still the same."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

#: How many objects are looked at, and how many items of each.
OBJECTS = 3000
ITEMS = 8
_OPAQUE = (type, types.ModuleType, types.MethodType)


def of_tensors(tensors: Iterable[Any]) -> list[float]:
    return [number for tensor in tensors for number in _of_array(tensor)]


def of_data(data: object) -> list[float]:
    """Only what two runs of a cell have in common: no path, time or address."""
    return [one for one in _walk(data, (), with_attributes=False) if not isinstance(one, str)]


def of_state(value: object, besides: Collection[int]) -> str:
    """`besides` are the ids of objects that do not count."""
    return repr(_walk(value, besides, with_attributes=True))


def are_close(one: list[float], other: list[float]) -> bool:
    """Computed floats differ a little between processors."""
    return len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-6) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(one, other, strict=True)
    )


def _walk(root: object, besides: Collection[int], *, with_attributes: bool) -> list[Any]:
    found: list[Any] = []
    seen = set(besides)
    pending = collections.deque([root])
    for _ in range(OBJECTS):
        if not pending:
            break
        one: Any = pending.popleft()
        kind = type(one)
        if issubclass(kind, (int, float, str, type(None))):
            found.append(one if isinstance(one, (int, float)) else str(one)[:100])
        elif kind is types.FunctionType:
            found.append(one.__qualname__)
        elif id(one) not in seen and not issubclass(kind, _OPAQUE):
            seen.add(id(one))
            with contextlib.suppress(Exception):  # it has no attributes, or no numbers
                if _is_array(kind):
                    found += _of_array(one)
                elif issubclass(kind, (list, tuple, set, collections.deque, dict)):
                    items = list(itertools.islice(one.values() if isinstance(one, dict) else one, 100))
                    found.append(len(one))
                    pending += items if with_attributes else items[:ITEMS]
                elif kind.__module__ == "datasets.arrow_dataset":
                    pending += [len(one), *(table.slice(0, ITEMS).to_pylist() for table in _tables_of(one))]
                else:
                    values = object.__getattribute__(one, "__dict__").values()
                    pending += (value for value in values if with_attributes or not isinstance(value, (int, float)))
    return found


def _tables_of(dataset: Any) -> list[Any]:
    return [table for table in (dataset._indices, dataset.data) if table is not None]


def _is_array(kind: type) -> bool:
    kinds = (getattr(sys.modules.get("torch"), "Tensor", None), getattr(sys.modules.get("numpy"), "ndarray", None))
    return issubclass(kind, tuple(filter(None, kinds)))


def _of_array(array: Any) -> list[float]:
    with contextlib.suppress(Exception):  # no numbers, or none in memory
        size = math.prod(array.shape)
        step = max(size // ITEMS, 1)
        spread = array.flat[::step] if hasattr(array, "flat") else array.detach().reshape(-1)[::step]
        return [size, *map(float, spread.tolist())]
    return []

"""Finds state in the variables that a checkpoint drops, and that the rest of a cell would miss."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ...checkpoint.graphs import is_spent
from ...checkpoint.storage.contents import ADDITIONS_TO
from ...checkpoint.storage.manifest import Manifest
from . import loaders

#: How far the search goes: objects for each variable, items at each end of a container, and nodes of a graph.
OBJECTS = 20_000
ITEMS = 200
NODES = 2_000
_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, type(None))


def find(variables: Mapping[str, Any], with_graphs: Iterable[str]) -> str | None:
    """Returns why the cell could not go on. Only for the names `with_graphs` does an autograd graph count."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if not tensor:
        return None
    counted = set(with_graphs)
    seen: set[int] = set()
    for name in sorted(variables, key=lambda name: name not in counted):
        for one in _reachable(variables[name], seen, tensor):
            if loaders.has_persistent_workers(one):
                return f"`{name}` has a DataLoader's persistent_workers, whose random states cannot be saved"
            if name in counted and issubclass(type(one), tensor) and one.grad_fn and not is_spent(one.grad_fn, NODES):
                return f"`{name}` has an autograd graph that may still be needed"
    return None


def _reachable(root: object, seen: set[int], tensor: type) -> Iterator[Any]:
    pending = collections.deque([root])
    for _ in range(OBJECTS):
        if not pending:
            return
        one: Any = pending.popleft()
        yield one
        kind = type(one)
        inside: list[Any] = []
        with contextlib.suppress(Exception):  # it has no attributes, or a thread changes it
            if issubclass(kind, dict):
                inside += _ends(dict.values(one))
            elif kind in (list, collections.deque) or issubclass(kind, tuple):
                inside += _ends(one)
            if not issubclass(kind, (tensor, *_LEAVES)):
                inside += object.__getattribute__(one, "__dict__").values()
        for value in inside:
            if id(value) not in seen and not issubclass(type(value), _LEAVES) and (type(value) is not dict or value):
                seen.add(id(value))
                pending.append(value)


def _ends(items: Any) -> list[Any]:
    return [*itertools.islice(items, ITEMS), *itertools.islice(reversed(items), ITEMS * (len(items) > ITEMS))]


def among_skipped(manifest: Manifest, names: Collection[str], namespace: Mapping[str, Any]) -> str | None:
    """What a set-up cell makes anew will do, unless it is an iterator, which would start again."""
    made = {name for cell in manifest.setup for name in cell.made}
    for name, why in manifest.skipped.items():
        is_remade = name in made and not hasattr(type(namespace.get(name)), "__next__")
        if (name.removeprefix(ADDITIONS_TO) in names and not is_remade) or name in manifest.postponed:
            return f"`{name}` cannot be saved: {why}"
    return None

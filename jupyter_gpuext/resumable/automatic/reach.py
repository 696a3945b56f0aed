"""Which variables the notebook's functions read, wherever they are kept: in a loader's dataset, a list or a closure."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

#: How far the search goes: objects for each root, and items of a container.
OBJECTS = 20_000
ITEMS = 200
_LEAVES = (str, bytes, int, float, type(None), types.ModuleType, types.CodeType, types.FrameType)
#: Their objects lead to the shell, and so to every variable.
_KERNELS = ("IPython", "ipykernel", "logging", "asyncio", "threading")


def globals_read_by(roots: Iterable[object], namespace: Mapping[str, Any]) -> set[str]:
    """Also by what those variables hold in turn."""
    names: set[str] = set()
    seen: dict[int, object] = {id(namespace): namespace}
    waiting = list(roots)
    while waiting:
        pending = collections.deque([waiting.pop()])
        for _ in range(OBJECTS):
            if not pending:
                break
            one = pending.popleft()
            if id(one) in seen:
                continue
            seen[id(one)] = one
            if type(one) is types.FunctionType and one.__globals__ is namespace:
                found = _read_by(one.__code__) - names
                names |= found
                waiting += (namespace[name] for name in found if name in namespace)
            with contextlib.suppress(RuntimeError):  # a thread changes it
                pending += [part for part in _parts_of(one) if not _is_leaf(part)]
    return names


def _is_leaf(one: Any) -> bool:
    return issubclass(type(one), _LEAVES) or (type(one) in (dict, collections.OrderedDict, list) and not one)


def _parts_of(one: Any) -> Iterable[object]:
    kind = type(one)
    if kind is types.FunctionType:
        return one.__closure__, one.__defaults__, one.__kwdefaults__, one.__dict__
    if issubclass(kind, type):
        return [*vars(one).values(), *one.__bases__] if vars(one).get("__module__") == "__main__" else ()
    if kind in (dict, list, set, collections.deque):  # not a tuple, which inside an iterator may have empty places
        return itertools.islice(one.values() if kind is dict else one, ITEMS)
    return () if str(kind.__module__).partition(".")[0] in _KERNELS else gc.get_referents(one)[:ITEMS]


@functools.lru_cache(maxsize=1024)
def _read_by(code: types.CodeType) -> frozenset[str]:
    own = (one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return frozenset(own).union(*(_read_by(one) for one in code.co_consts if type(one) is types.CodeType))

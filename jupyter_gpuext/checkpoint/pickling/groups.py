"""Which variables share objects, and so must be pickled together."""

from __future__ import annotations

import enum
import itertools
import types
from collections.abc import Iterable
from pathlib import Path

from .pickle_file import LARGE_BYTES

#: Nobody can tell a copy of these from the original, or they load by name.
_NO_IDENTITY = (
    *(str, tuple, frozenset, range, complex, enum.Enum, Path),
    *(types.CodeType, types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType),
)
_TORCH_CONSTANTS = ("dtype", "device", "layout", "memory_format", "qscheme")


class Groups:
    """A partition of the variables by the objects that they share."""

    def __init__(self) -> None:
        self._owners: dict[int, str] = {}
        #: Kept alive, or a temporary object's id could be used again.
        self._objects: list[object] = []
        self._groups: dict[str, list[str]] = {}
        self._identity: dict[type, bool | None] = {}

    def add(self, name: str, objects: list[object]) -> None:
        """`objects` are those in the memo of the pickler that wrote this variable alone."""
        self._groups[name] = [name]
        for kind in set(map(type, objects)) - self._identity.keys():
            self._identity[kind] = _kind_has_identity(kind)
        verdicts = zip(objects, map(self._identity.__getitem__, map(type, objects)), strict=True)
        objects = [obj for obj, verdict in verdicts if verdict or (verdict is None and _has_identity(obj))]
        self._objects += objects
        self.join({name, *map(self._owners.setdefault, map(id, objects), itertools.repeat(name))})

    def join(self, names: Iterable[str]) -> None:
        distinct = {id(group): group for name in names if (group := self._groups.get(name))}
        largest, *others = sorted(distinct.values(), key=len, reverse=True) or [[]]
        for group in others:
            largest += group
            self._groups.update(dict.fromkeys(group, largest))

    def members(self) -> list[list[str]]:
        return [sorted(group) for group in {id(group): group for group in self._groups.values()}.values()]


def _kind_has_identity(kind: type) -> bool | None:
    """None if it depends on the object."""
    if kind is bytes or issubclass(kind, (type, types.FunctionType)):
        return None
    module = str(kind.__module__)
    if module.startswith("numpy.dtype") or (module == "torch" and kind.__name__ in _TORCH_CONSTANTS):
        return False
    return not issubclass(kind, _NO_IDENTITY)


def _has_identity(obj: object) -> bool:
    if type(obj) is bytes:
        return len(obj) >= LARGE_BYTES  # or each holder would store and load a copy
    return getattr(obj, "__module__", None) == "__main__" or "<locals>" in getattr(obj, "__qualname__", "")

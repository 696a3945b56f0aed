"""A function or class that a patch has replaced, and still calls. Pickle cannot name it, as its name is taken."""

from __future__ import annotations

import gc
import importlib
import types
from collections.abc import Collection
from typing import Any

from ..pickling.load_context import loading
from .cell_code import attributes_of, holds_cell_code
from .places import Place
from .writes import Step

_BOUND: tuple[type, ...] = (types.MethodType, classmethod, staticmethod)


def is_named_as(value: object, patched: Collection[str]) -> bool:
    if not callable(value) or type(value) in _BOUND:
        return False
    named = issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType)
    return (named or "__wrapped__" in attributes_of(value)) and _name_of(value) in patched


def reduce_original(value: Any) -> tuple[Any, ...]:
    return original, (value.__module__, value.__qualname__)


def original(module: str, qualname: str) -> object:
    importlib.import_module(module)
    place = Place(module, tuple(map(Step, qualname.split("."))))
    present = place.read()
    present = present.__func__ if type(present) in _BOUND else present
    namespace = loading.get().namespace
    if is_named_as(present, [str(place)]) and not holds_cell_code(present, namespace):
        return present
    # This process has the patch already, as in a `restore`.
    named = [one for one in gc.get_objects() if is_named_as(one, [str(place)]) and not holds_cell_code(one, namespace)]
    if not named:
        raise LookupError(f"{place} is patched here, and its original is gone")
    return max(named, key=wrappers_around)


def wrappers_around(value: object) -> int:
    """How many decorators it has."""
    count = 0
    while count < 100 and (value := attributes_of(value).get("__wrapped__")):
        count += 1
    return count


def _name_of(value: object) -> str:
    return f"{getattr(value, '__module__', None)}.{getattr(value, '__qualname__', None)}"

"""Tells whether an object is, or wraps, code that a cell defined."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

#: A larger object is more than a wrapper.
_MOST_WRAPPER_ATTRIBUTES = 16


def holds_cell_code(value: object, namespace: dict[str, Any], depth: int = 2) -> bool:
    """This runs no code of the object's, which may be a proxy that imports something at a touch."""
    kind = type(value)
    if kind is types.FunctionType and value.__globals__ is namespace:  # type: ignore[attr-defined]
        return True
    if _is_a_cells_class(value if issubclass(kind, type) else kind, namespace):
        return True
    return depth > 0 and any(holds_cell_code(inner, namespace, depth - 1) for inner in _wrapped_by(value))


def attributes_of(value: object) -> Any:
    try:
        return (type if issubclass(type(value), type) else object).__getattribute__(value, "__dict__")
    except Exception:
        return {}


def _is_a_cells_class(kind: object, namespace: dict[str, Any]) -> bool:
    """The kernel's own program was `__main__` too, before the cells' namespace took that name."""
    attributes = attributes_of(kind)
    if attributes.get("__module__") != "__main__":
        return False
    homes = [one.__globals__ for one in attributes.values() if type(one) is types.FunctionType]
    return not any(home is not namespace and home.get("__file__") and home["__name__"] == "__main__" for home in homes)


def _wrapped_by(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind is types.FunctionType:
        return [vars(value).get("__wrapped__")] if vars(value) else ()
    if kind is property:
        return value.fget, value.fset
    if kind in (classmethod, staticmethod, types.MethodType):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func]
    attributes = attributes_of(value)
    if issubclass(kind, type | types.ModuleType) or len(attributes) > _MOST_WRAPPER_ATTRIBUTES:
        return ()
    return [one for one in list(attributes.values()) if issubclass(type(one), type | types.FunctionType)]

"""A place in a module, named so that another process finds it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from .cell_code import attributes_of
from .writes import Step

CONTAINERS = (dict, list, set)


class Place(NamedTuple):
    """A module, and the steps from it."""

    module: str
    steps: tuple[Step, ...]
    #: The container there is filled, and not replaced.
    in_place: bool = False

    def __str__(self) -> str:
        words = (f"[{getattr(key, '__name__', key)!r}]" if is_item else f".{key}" for key, is_item in self.steps)
        return self.module + "".join(words)

    def then(self, step: Step) -> Place:
        return Place(self.module, (*self.steps, step))

    def read(self) -> Any:
        """A class's attribute is given as it is stored, so a `classmethod` stays one."""
        holder = follow(sys.modules[self.module], self.steps[:-1])
        if isinstance(holder, type):
            return attributes_of(holder)[self.steps[-1].key]
        return follow(holder, self.steps[-1:])

    def write(self, value: Any) -> None:
        holder = self._holder()
        key, is_item = self.steps[-1]
        if self.in_place:
            container = self.read()
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(value)
        elif is_item and isinstance(holder, tuple):  # a function's defaults
            items = tuple(value if index == key else one for index, one in enumerate(holder))
            Place(self.module, self.steps[:-1]).write(items)
        elif is_item:
            holder[key] = value
        else:
            setattr(holder, str(key), value)

    def delete(self) -> None:
        holder = self._holder()
        key, is_item = self.steps[-1]
        if is_item:
            holder.pop(key, None)
        elif key in attributes_of(holder):
            delattr(holder, str(key))

    def _holder(self) -> Any:
        return follow(importlib.import_module(self.module), self.steps[:-1])


def follow(start: Any, steps: Iterable[Step]) -> Any:
    for key, is_item in steps:
        if is_item and (not isinstance(start, dict | list | tuple) or (isinstance(start, dict) and key not in start)):
            raise KeyError(key)  # also spares a `defaultdict` a new item
        start = start[key] if is_item else getattr(start, str(key))
    return start


def home_of(value: object) -> Place | None:
    """For a module, or a class that can be imported."""
    attributes = attributes_of(value)
    if issubclass(type(value), type):
        home = Place(str(attributes.get("__module__")), tuple(map(Step, value.__qualname__.split("."))))  # type: ignore[attr-defined]
    else:
        home = Place(str(attributes.get("__name__")), ())
    try:
        return home if home.module != "__main__" and follow(sys.modules[home.module], home.steps) is value else None
    except Exception:
        return None

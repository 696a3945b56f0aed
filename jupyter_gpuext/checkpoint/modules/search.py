"""Searches the imported modules for what a cell put there through a call, such as a registered accessor."""

from __future__ import annotations

import builtins
import collections
import contextlib
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..pickling.gc_pause import collector_paused
from .cell_code import attributes_of, holds_cell_code
from .places import Place
from .writes import Step

#: These note cells' code for their own ends, or it travels by other means.
_PASSED_OVER = (
    *("__main__.", "__mp_main__.", "jupyter_gpuext.", "IPython.", "ipykernel.", "ipywidgets.", "cloudpickle."),
    *("dill.", "torch._dynamo.", "torch._inductor.", "sys.last_", "builtins._."),
)
_PLAIN = {
    *(str, int, float, bool, bytes, tuple, list, set, frozenset, type(None), types.ModuleType),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
}
_REGISTRIES = {dict, collections.OrderedDict, collections.defaultdict}
#: A larger dict is a table of data.
_LARGEST_REGISTRY = 3000


def search(namespace: dict[str, Any], packages: Collection[str], poll: Callable[[], None]) -> set[Place]:
    """`packages` are those that cells import, whose functions may have patched another package."""
    searcher = _Searcher(namespace, set(packages) - sys.stdlib_module_names)
    found: set[Place] = set()
    with collector_paused():
        for number, (name, module) in enumerate(list(sys.modules.items())):
            if attributes_of(module).get("__name__") == name and not f"{name}.".startswith(_PASSED_OVER):
                found.update(searcher.search_in(Place(name, ()), module))
            if not number % 100:
                poll()
    return {place for place in found if not f"{place}.".startswith(_PASSED_OVER)}


class _Searcher:
    def __init__(self, namespace: dict[str, Any], foreign: Collection[str]) -> None:
        self._namespace = namespace
        self._foreign = foreign
        #: Most objects are imported by many modules.
        self._seen = {id(sys.modules), id(vars(builtins))}

    def search_in(self, place: Place, owner: object) -> Iterator[Place]:
        """A module's, or a class's, attributes."""
        rest = iter(list(attributes_of(owner).items()))
        while True:
            with contextlib.suppress(Exception):  # an odd object, such as a dead proxy, is passed over
                yield from self._search_among(place, rest)
                return

    def _search_among(self, place: Place, attributes: Iterator[tuple[str, Any]]) -> Iterator[Place]:
        is_class = bool(place.steps)
        namespace = self._namespace
        for name, value in attributes:
            kind = type(value)
            if kind is types.FunctionType:
                if value.__globals__ is not namespace and not value.__closure__:
                    continue
            elif kind in _PLAIN or id(value) in self._seen:
                continue
            elif issubclass(kind, type):
                home = attributes_of(value).get("__module__")
                if home == "__main__" and holds_cell_code(value, namespace):
                    yield place.then(Step(name))
                elif home == place.module and not is_class:
                    yield from self.search_in(place.then(Step(name)), value)
                continue
            if holds_cell_code(value, namespace) or (
                is_class and _is_a_patch(value, name, place.module, self._foreign)
            ):
                yield place.then(Step(name))
            elif kind is not types.FunctionType and not str(name).startswith("__"):
                self._seen.add(id(value))
                for steps in self._registered_in(value):
                    yield Place(place.module, (*place.steps, Step(name), *steps))

    def _registered_in(self, value: object) -> Iterator[tuple[Step, ...]]:
        """A registry is a dict, or an object that holds one."""
        inner = [((Step(name),), one) for name, one in list(attributes_of(value).items()) if type(one) in _REGISTRIES]
        table: Any
        for steps, table in [((), value)] if type(value) in _REGISTRIES else inner:
            for key, entry in list(table.items()) if len(table) <= _LARGEST_REGISTRY else ():
                kind = type(entry)
                is_code = kind is types.FunctionType or issubclass(kind, type)
                may_be = kind not in _PLAIN and (type(key) is str or (is_code and isinstance(key, type | int)))
                if may_be and holds_cell_code(entry, self._namespace):
                    yield *steps, Step(key, is_item=True)


def _is_a_patch(value: Any, name: str, module: str, foreign: Collection[str]) -> bool:
    """As `tqdm.pandas()` adds. A decorator's wrapper, which has the method's name, is none."""
    if type(value) is not types.FunctionType or value.__name__ == name or "__wrapped__" in vars(value):
        return False
    package = str(value.__globals__.get("__name__")).partition(".")[0]
    return package in foreign and package != module.partition(".")[0]

"""Calls a function once the user's code has imported a module. It imports nothing by itself."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any


class AfterImport:
    """An import hook, which leaves the finding to the others."""

    def __init__(self, actions: Mapping[str, Callable[[types.ModuleType], None]]) -> None:
        self._actions = actions

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name in self._actions else None
        if not spec or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        loader = spec.loader

        def exec_module(module: types.ModuleType) -> None:
            __tracebackhide__ = True
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            with contextlib.suppress(Exception):  # a release that we do not know is left as it is
                self._actions[name](module)

        vars(loader)["exec_module"] = exec_module
        return spec

"""The names under which pickles from release 0.1.0 know the functions and classes of `resumable/`."""

from __future__ import annotations

import functools
import importlib
import sys
import types

_PICKLED = {
    "loop": ("resumable", "_revive"),
    "host": ("Pace",),
    "for_lightning": ("LightningCheckpoints",),
    "for_transformers": ("TrainerCheckpoints",),
}


def _find(module: str, name: str) -> object:
    """At first use, since a callback's module imports its training library."""
    if name not in _PICKLED[module]:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"jupyter_gpuext.resumable.{module}"), name)


for _module in _PICKLED:
    _alias = types.ModuleType(f"{__name__}.{_module}")
    vars(_alias)["__getattr__"] = functools.partial(_find, _module)
    sys.modules[_alias.__name__] = _alias

"""Reads the state of a suspended generator, without changing it."""

from __future__ import annotations

import gc
import inspect
from typing import Any

from ...checkpoint.storage.errors import NotSaved


def has_started(generator: Any) -> bool:
    return inspect.getgeneratorstate(generator) != inspect.GEN_CREATED


def locals_of(generator: Any) -> dict[str, Any]:
    return dict(generator.gi_frame.f_locals)


def inner_iterator(generator: Any) -> Any:
    """That of the one `for` or `yield from` in which it stands."""
    if generator.gi_yieldfrom is not None:
        return generator.gi_yieldfrom
    # A `for` keeps it on the frame's stack, which only the collector shows. The variables are listed there too.
    found = [one for one in gc.get_referents(generator, generator.gi_frame) if hasattr(type(one), "__next__")]
    for value in locals_of(generator).values():
        index = next((index for index, one in enumerate(found) if one is value), None)
        if index is not None:
            del found[index]
    if len(found) != 1:
        raise NotSaved(f"a generator, {generator.__qualname__}")
    return found[0]

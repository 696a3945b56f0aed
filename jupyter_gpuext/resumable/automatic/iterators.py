"""Pickles running iterators, for the time of a loop's save. It refuses any that it cannot put back exactly."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import gc
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from ...checkpoint.storage.errors import NotSaved
from . import bars, loaders, trackers

Reducer = Callable[[Any], tuple[Any, ...]]
#: Pickle copies what is left of these, which then misses later changes to the dict.
_DICT_VIEWS: dict[type, Callable[[dict[Any, Any]], Iterator[Any]]] = {
    type(iter({}.keys())): dict.keys,  # type: ignore[dict-item]
    type(iter({}.values())): dict.values,  # type: ignore[dict-item]
    type(iter({}.items())): dict.items,  # type: ignore[dict-item]
}
_STALE = (type(iter(collections.OrderedDict(a=0))), type(reversed({0: 0}.values())), type(reversed({0: 0}.items())))
_WRAPPERS = ("builtins", "itertools", "collections", "_collections", "array")
MOST_CONTENTS = 400


@contextlib.contextmanager
def pickled_too() -> Iterator[None]:
    added = {kind: reducer for kind, reducer in _reducers().items() if kind not in copyreg.dispatch_table}
    copyreg.dispatch_table.update(added)
    try:
        yield
    finally:
        for kind in added:
            copyreg.dispatch_table.pop(kind, None)


def check(iterator: object) -> None:
    """Raises `NotSaved` for what can be seen without pickling."""
    reducers = _reducers()
    pending = [iterator]
    seen: dict[int, object] = {}
    while pending:
        one = pending.pop()
        kind = type(one)
        if id(one) in seen or (kind is not tuple and not hasattr(kind, "__next__")):
            continue
        seen[id(one)] = one
        if kind is tuple:  # `zip` keeps its iterators in one. That of `zip_longest` has gaps, which crash a plain read.
            pending += gc.get_referents(one)[:100]
        elif kind in reducers:
            reduced = reducers[kind](one)
            pending += [reduced[1], *(reduced[2].values() if reduced[2:] and type(reduced[2]) is dict else ())]
        elif kind.__module__ in _WRAPPERS:
            pending += gc.get_referents(one)
        elif kind.__module__ == "_io" and not hasattr(one, "getvalue"):
            raise NotSaved("an open file")
        elif _pickles_in_its_own_way(kind) and kind.__module__ != "_io":
            raise NotSaved(f"a {kind.__name__}, which may not keep its place")
        else:
            pending += getattr(one, "__dict__", {}).values()


def contents(iterator: object) -> list[object]:
    """It, and what Python's own iterators hold inside it: other iterators, and the lists and tuples they go over."""
    found = [iterator]
    for one in found:
        if len(found) >= MOST_CONTENTS:
            break
        if type(one) is types.GeneratorType:
            found += (bars.parts_of(one) or ())[1:2]
        elif type(one) is tuple or (type(one).__module__ in _WRAPPERS and hasattr(type(one), "__next__")):
            found += gc.get_referents(one)
    return [one for one in found if type(one) is not tuple]


def remaining(iterator: object) -> int | None:
    """How many items are left, if that is known without running the user's code."""
    kind = type(iterator)
    if kind is types.GeneratorType and (parts := bars.parts_of(iterator)):
        return remaining(parts[1])
    if isinstance(iterator, (bars.BarItems, loaders.WorkersAgain)):
        return remaining(iterator.inner)
    if kind is enumerate:
        return next((remaining(one) for one in gc.get_referents(iterator) if hasattr(type(one), "__next__")), None)
    if kind.__module__ == "builtins" and hasattr(kind, "__length_hint__") and kind.__name__ != "iterator":
        return operator.length_hint(iterator)
    return loaders.remaining(iterator)


def _reducers() -> dict[type, Reducer]:
    own: dict[type, Reducer] = {types.GeneratorType: _reduce_generator, type(iter([0])): _reduce_list_iterator}
    own |= dict.fromkeys(_DICT_VIEWS, _reduce_dict_iterator) | dict.fromkeys(_STALE, _refuse_stale)
    return own | bars.reducers() | loaders.reducers() | trackers.reducers()


def _reduce_generator(generator: types.GeneratorType[Any, Any, Any]) -> tuple[Any, ...]:
    if inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED:
        return finished, ()
    reduced = bars.reduce_generator(generator) or loaders.reduce_generator(generator)
    if not reduced:
        raise NotSaved(f"a generator, {generator.__qualname__}")
    return reduced


def finished() -> Iterator[Any]:
    generator = (one for one in ())  # type: ignore[var-annotated]
    generator.close()
    return generator


def _reduce_list_iterator(iterator: Iterator[Any]) -> tuple[Any, ...]:
    """A load would move it back to the list's end, from where it would meet other items once the list has grown."""
    reduced: Any = iterator.__reduce__()
    if reduced[2:] and reduced[2] > list.__len__(reduced[1][0]):
        raise NotSaved("a list that has shrunk past the loop's place")
    return tuple(reduced)


def _reduce_dict_iterator(iterator: Iterator[Any]) -> tuple[Any, ...]:
    source = next((one for one in gc.get_referents(iterator) if isinstance(one, dict)), None)
    if source is None:
        return finished, ()
    left = len(iterator.__reduce__()[1][0])
    return dict_iterator, (_DICT_VIEWS[type(iterator)], source, dict.__len__(source), left)


def dict_iterator(view: Callable[[Any], Any], source: dict[Any, Any], size: int, left: int) -> Iterator[Any]:
    if dict.__len__(source) != size:
        raise ValueError("the iterator lies inside its own dict")
    iterator: Iterator[Any] = iter(view(source))
    collections.deque(itertools.islice(iterator, size - left), maxlen=0)
    return iterator


def _refuse_stale(iterator: object) -> tuple[Any, ...]:
    raise NotSaved("an ordered or reversed dict")


def _pickles_in_its_own_way(kind: type) -> bool:
    """Objects that drop part of their state do it here."""
    own = {name for base in kind.__mro__ if base is not object for name in vars(base)}
    is_ours = kind.__module__.startswith(__package__ or "")
    return not is_ours and not own.isdisjoint(("__getstate__", "__reduce__", "__reduce_ex__"))

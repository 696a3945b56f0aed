"""Finds the items of a collection that can be pickled apart from all else, since nothing else refers to them.

Reference counts prove that. Each step handles a whole level of the items in one call, and none runs Python for each.
"""

from __future__ import annotations

import copyreg
import gc
import math
import operator
import random
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import compress, repeat
from typing import Any, Literal

ATOMS = frozenset((str, bytes, int, float, bool, type(None)))
_CONTAINERS = frozenset((list, dict, tuple))
_MOST_LEVELS = 8
#: With more parts or bytes than this to an item, the pickler's memo is small beside the items.
_MOST_PARTS = 64
_MOST_BYTES = 4096
#: If each text of a collection is there twice, about 32 of a sample are.
_REPEATS_IN_SAMPLE = 8
#: What `map(sys.getrefcount, level)` gives for an object that only its holder and `level` refer to.
_ALONE = next(map(sys.getrefcount, [[]])) + 1
#: A class that has its own of these decides how it is pickled.
_HOOKS = (
    *("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs_ex__"),
    *("__getattr__", "__getattribute__"),
)

#: Where the instances of a class have their attributes.
Shape = Literal["dict", "slots", "tuple"]


def shape_of(item: object) -> Shape | None:
    """None unless pickle would save just its attributes."""
    kind = type(item)
    base = tuple if issubclass(kind, tuple) else object
    if kind in copyreg.dispatch_table or any(
        getattr(kind, one, None) is not getattr(base, one, None) for one in _HOOKS
    ):
        return None
    if base is tuple:
        return "tuple" if kind.__bases__ == (tuple,) and hasattr(kind, "_fields") and not kind.__dictoffset__ else None
    if kind.__new__ is not object.__new__ or hasattr(kind, "__getnewargs__"):
        return None
    try:
        item.__reduce_ex__(5)
    except Exception:  # a base in C has state of its own
        return None
    if not (slots := slots_of(kind)):
        return "dict" if kind.__dictoffset__ else None
    return "slots" if len(slots) > 1 and not kind.__dictoffset__ else None


def slots_of(kind: type) -> list[str]:
    names: list[str] = vars(copyreg)["_slotnames"](kind)
    return names


def rows_of(instances: list[Any], shape: Shape) -> list[Any]:
    """A copy of each one's attributes. There is none if a slot is empty, or something else has one's `__dict__`."""
    if shape == "tuple":
        return list(map(tuple, instances))
    if shape == "dict":
        attributes: list[Any] = list(map(vars, instances))
        return list(map(dict.copy, attributes)) if max(map(sys.getrefcount, attributes)) <= _ALONE else []
    try:
        return list(map(operator.attrgetter(*slots_of(type(instances[0]))), instances))
    except AttributeError:
        return []


def instances_from(rows: list[Any], kind: Any, shape: Shape) -> list[Any]:
    if shape == "tuple":
        return list(map(tuple.__new__, repeat(kind), rows))
    instances = list(map(object.__new__, repeat(kind, len(rows))))
    if shape == "slots":
        for name, values in zip(slots_of(kind), zip(*rows, strict=True), strict=False):
            deque(map(object.__setattr__, instances, repeat(name), values), 0)
        return instances
    for instance, row in zip(instances, rows, strict=True):
        attributes = vars(instance)
        for name, value in row.items():
            attributes[sys.intern(name) if type(name) is str else name] = value
    return instances


def shared_among(items: list[Any], kind: type | None) -> list[int]:
    """The indexes of those that are no plain data and no instance of `kind`, or that something else refers to.

    Only the collection and `items` may hold the others.
    """
    kinds = set(map(type, items))
    if kinds <= ATOMS and not kind:
        return []
    counts = list(map(sys.getrefcount, items))
    if kind and kind.__weakrefoffset__:
        counts = list(map(operator.add, counts, map(weakref.getweakrefcount, items)))
    wanted = {kind} if kind else _CONTAINERS
    if kinds <= wanted and max(counts) <= _ALONE:
        return []
    return [
        index
        for index, (its, count) in enumerate(zip(map(type, items), counts, strict=True))
        if (count > _ALONE or its not in wanted) and (kind or its not in ATOMS)
    ]


def hold_only_their_own(rows: list[Any], *, are_copies: bool) -> bool:
    """Whether all below these is plain data that nothing else can change. Copies add a reference to it."""
    level = gc.get_referents(*rows)
    most = _ALONE + are_copies
    for _ in range(_MOST_LEVELS):
        kinds = set(map(type, level))
        if kinds <= ATOMS:
            return True
        if not kinds - ATOMS <= _CONTAINERS:
            return False
        counts = list(map(sys.getrefcount, level))
        is_container = list(map(_CONTAINERS.__contains__, map(type, level)))
        if max(compress(counts, is_container)) > most:
            shared = list(compress(compress(level, is_container), map(most.__lt__, compress(counts, is_container))))
            if not _are_constants(shared):
                return False
        level = gc.get_referents(*level)
        most = _ALONE
    return False


def _are_constants(objects: list[Any]) -> bool:
    return set(map(type, objects)) == {tuple} and set(map(type, gc.get_referents(*objects))) <= ATOMS


def suit_pieces(items: Sequence[Any], pieces: int) -> bool:
    """Judges by a sample whether they are small, and whether each piece would repeat much of the others' text."""
    count = min(8 * math.isqrt(len(items)), len(items))
    level = [items[index] for index in random.Random(0).sample(range(len(items)), count)]
    parts = list(level)
    for depth in range(_MOST_LEVELS):
        inner = [one for one in level if not isinstance(one, type)] if not depth else _containers_in(level)
        if sum(map(len, _containers_in(inner))) + len(parts) > count * _MOST_PARTS:
            return False
        level = gc.get_referents(*inner)
        parts += level
    texts = [one for one in parts if type(one) is str or type(one) is bytes]
    size: float = sum(map(sys.getsizeof, _containers_in(parts))) + 16 * len(parts)
    del parts
    holders = [max(one - _ALONE + 1, 1) for one in map(sys.getrefcount, texts)]
    # A few holders may all be outside the collection, as a frame is. Then the sample has no text twice.
    rare = [id(text) for text, its in zip(texts, holders, strict=True) if its <= pieces]
    least = 1 if len(rare) - len(set(rare)) >= _REPEATS_IN_SAMPLE else pieces
    copies = 0.0
    for text_bytes, its in zip(map(sys.getsizeof, texts), holders, strict=True):
        share = its if its > least else 1
        size += text_bytes / share
        copies += text_bytes * (min(share, pieces) - 1) / share
    return size <= count * _MOST_BYTES and copies <= size / 4


def _containers_in(objects: list[Any]) -> list[Any]:
    return list(compress(objects, map(_CONTAINERS.__contains__, map(type, objects))))

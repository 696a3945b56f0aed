"""Long lists and dicts of small items, which are written in pieces ahead of the variables that hold them.

Pickle has no hook for a list. So one is announced empty and then filled, and the pickler's memo is told that the empty
one is the real one. Whatever refers to it afterwards, by any way, gets that same list.
"""

from __future__ import annotations

import itertools
import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import libraries
from ..pickling.load_context import loading
from ..pickling.pickle_file import PickleFile
from ..pickling.save_context import SaveContext
from ..storage.manifest import Blob
from . import plain_items
from .pieces import stand_in
from .plain_items import Shape

FEWEST_ITEMS = 20_000
PIECE_ITEMS = 8192
#: The search for them stays near a variable: it enters only holders of so few things, and only so many of them.
_SMALL = 32
_KINDS = (list, dict, defaultdict, Counter)
#: Each announcement copies the memo.
_MOST_IN_MEMO = 100_000


@dataclass
class _Column:
    """A list's items, or a dict's keys or values."""

    #: The class of the items, and its shape, unless they are plain data.
    kind: type | None
    shape: Shape | None
    #: For each piece its blob, and the items that it lacks, with their indexes in it.
    pieces: list[tuple[Blob | None, list[int], list[Any]]] = field(default_factory=list)


@dataclass
class _Filling:
    container: object
    columns: list[_Column]

    def __reduce__(self) -> tuple[Any, ...]:
        """With a state setter, so that a partial load knows the container to be lost if an item is."""
        state = [
            (one.kind, one.shape, [(blob and stand_in(blob), *rest) for blob, *rest in one.pieces])
            for one in self.columns
        ]
        return same, (self.container,), state, None, None, fill


def dump_ahead(pickler: Any, file: PickleFile, variables: Mapping[str, object], context: SaveContext) -> None:
    """Must come before anything else that the pickler writes."""
    found = {id(one): (name, one) for name, value in variables.items() for one in _long_ones_near(value, context)}
    for key, (name, container) in found.items():
        context.variable = name
        memo = pickler.memo.copy()
        if len(memo) > _MOST_IN_MEMO:
            return
        if key not in context.containers:
            context.containers[key] = (container, _columns_of(container, context))
        columns = context.containers[key][1]
        if columns and key not in memo:
            empty = defaultdict(container.default_factory) if type(container) is defaultdict else type(container)()
            pickler.dump(empty)
            file.join_to_next()
            memo = pickler.memo.copy()
            if key in memo:  # the factory refers to it
                continue
            memo[key] = (memo.pop(id(empty))[0], container)
            pickler.memo = memo
            pickler.dump(_Filling(container, columns))
            file.join_to_next()


def _long_ones_near(variable: object, context: SaveContext) -> Iterator[Any]:
    """Only where the pickler is sure to go. One that is missed is pickled as any other."""
    waiting = deque([variable])
    for _ in range(_SMALL):
        if not waiting:
            return
        value: Any = waiting.popleft()
        kind = type(value)
        if value is context.namespace:
            continue
        if kind in _KINDS and len(value) >= FEWEST_ITEMS:
            yield value
        elif kind not in (*_KINDS, tuple):
            value = vars(value) if _shape_of(value, context) == "dict" else ()
        if len(value) <= _SMALL:
            inner = list(value.values() if isinstance(value, dict) else value)
            waiting += (one for one in inner if type(one) not in plain_items.ATOMS)


def _shape_of(item: object, context: SaveContext) -> Shape | None:
    kind = type(item)
    if kind not in context.shapes:
        context.shapes[kind] = None if libraries.reducer_for(kind) else plain_items.shape_of(item)
    shape: Shape | None = context.shapes[kind]
    return shape


def _columns_of(container: Any, context: SaveContext) -> list[_Column] | None:
    """None if the pickler is to have it all."""
    length = len(container)
    pieces = -(-length // PIECE_ITEMS)
    sources = [container] if type(container) is list else [container, container.values()]
    if not all(plain_items.suit_pieces(one if type(one) is list else list(one), pieces) for one in sources):
        return None
    columns = []
    for source in sources:
        shape = _shape_of(next(iter(source)), context)
        columns.append(_Column(type(next(iter(source))) if shape else None, shape))
    iterators = list(map(iter, sources))
    left = 0
    for _ in range(pieces):
        taken = [list(itertools.islice(one, PIECE_ITEMS)) for one in iterators]
        for column, items in zip(columns, taken, strict=True):
            column.pieces.append(_write(items, column, context))
            left += len(column.pieces[-1][2])
        if left > length * len(columns) * 0.9:
            return None
    return columns if len(container) == length else None  # a thread has changed it


def _write(items: list[Any], column: _Column, context: SaveContext) -> tuple[Blob | None, list[int], list[Any]]:
    indexes = plain_items.shared_among(items, column.kind) if items else []
    rows = items
    if indexes:
        shared = set(indexes)
        rows = [item for index, item in enumerate(items) if index not in shared]
    rows = plain_items.rows_of(rows, column.shape) if column.shape and rows else rows
    if rows and plain_items.hold_only_their_own(rows, are_copies=bool(column.shape)):
        file = PickleFile(context.writer, context.secret)
        pickle.Pickler(file, protocol=5).dump(rows)
        if not file.buffers:  # a large text is shared with the other variables
            return file.finish(), indexes, [items[index] for index in indexes]
    return None, [], items


def same(container: object) -> object:
    return container


def fill(container: Any, state: list[tuple[Any, ...]]) -> None:
    columns = [itertools.chain.from_iterable(_read(*one)) for one in state]
    if type(container) is list:
        container.extend(*columns)
    else:
        dict.update(container, zip(*columns, strict=True))  # a Counter's own would count the pairs


def _read(kind: type | None, shape: Shape | None, pieces: list[Any]) -> Iterator[list[Any]]:
    for blob, indexes, others in pieces:
        if not blob:
            yield others
            continue
        items = pickle.loads(loading.get().reader.read(blob))
        items = plain_items.instances_from(items, kind, shape) if shape else items
        for index, other in zip(indexes, others, strict=True):
            items.insert(index, other)
        yield items

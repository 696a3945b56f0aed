"""NumPy arrays of Python objects, such as a frame's columns of strings.

A string or a number cannot change, and while it lives no other object has its address. So an array that has the same
addresses as at the last save has the same values, if those were kept alive. All other items go through the pickler.
"""

from __future__ import annotations

import functools
import marshal
import operator
import re
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from xxhash import xxh3_128

from ..arrays import axes_of, in_memory_order, numpy, reduce_array
from ..pickling.load_context import loading
from ..pickling.pickle_file import LARGE_BYTES
from ..pickling.save_context import SaveContext
from ..storage.errors import NotSaved
from ..storage.manifest import Blob
from .pieces import stand_in
from .plain_items import ATOMS

FEWEST_ITEMS = 4096
PIECE_ITEMS = 32_768
#: Encoded at once, which bounds the memory for long texts.
_BATCH_ITEMS = 256
#: The last that has no references, so that the bytes depend on the values alone. Unlike pickle, marshal leaves no
#: second copy in a string that is not ASCII.
_MARSHAL_VERSION = 2


@dataclass
class _Stored:
    """An array as it was last written."""

    addresses: bytes = b""
    blobs: list[Blob] = field(default_factory=list)
    #: Where the items are that the blobs lack.
    others: Any = None
    kept_alive: list[Any] = field(default_factory=list)


@dataclass
class _Views:
    """What is stored of the arrays that lie in one array's memory, by their layout."""

    save: weakref.ref[Any] | None = None
    now: dict[Hashable, _Stored] = field(default_factory=dict)
    before: dict[Hashable, _Stored] = field(default_factory=dict)


#: By the id of the array that owns the memory, for as long as that lives.
_views: dict[int, _Views] = {}


def reduce_any_array(array: Any, context: SaveContext) -> Any:
    np = numpy()
    if type(array) is not np.ndarray or array.dtype.kind != "O" or array.size < FEWEST_ITEMS:
        return reduce_array(array, context)
    ordered = in_memory_order(array)
    views = _views_of(array, context)
    key = (array.__array_interface__["data"][0], array.shape, array.strides, context.secret)
    stored = views.now.pop(key, None) or views.before.pop(key, None)
    if not stored or not _is_current(stored, ordered, context):
        stored = None  # frees what it kept alive
        stored = _write(ordered, context)
    views.now[key] = stored
    state = (axes_of(array), list(map(stand_in, stored.blobs)), ordered.flat[stored.others].tolist())
    return revive_empty, (array.shape, axes_of(array)), state, None, None, fill_objects


def _views_of(array: Any, context: SaveContext) -> _Views:
    while isinstance(array.base, numpy().ndarray):
        array = array.base
    if id(array) not in _views:
        _views[id(array)] = _Views()
        weakref.finalize(array, _views.pop, id(array), None)
    views = _views[id(array)]
    if not views.save or views.save() is not context:
        views.save = weakref.ref(context)
        views.before = views.now
        views.now = {}
    return views


def _slices(ordered: Any) -> Iterator[Any]:
    """Through `flat` each is a copy, which costs a visit to every item."""
    is_one_row = ordered.flags.c_contiguous or ordered.size in ordered.shape
    flat = ordered.reshape(-1) if is_one_row else ordered.flat
    return (flat[start : start + PIECE_ITEMS] for start in range(0, ordered.size, PIECE_ITEMS))


def _is_current(stored: _Stored, ordered: Any, context: SaveContext) -> bool:
    addresses = xxh3_128()
    for items in _slices(ordered):
        addresses.update(items.tobytes())
    chunks = (digest for blob in stored.blobs for digest in blob.chunks)
    return addresses.digest() == stored.addresses and not context.writer.store.missing(chunks)


def _write(ordered: Any, context: SaveContext) -> _Stored:
    """An object that the array holds many times is written once, and is one object again after a load."""
    np = numpy()
    repeated = _repeated_addresses(ordered)
    first_seen = np.full(len(repeated), ordered.size)
    stored = _Stored()
    addresses = xxh3_128()
    missing = [np.arange(0)]
    others = []  # kept alive too, until all is written
    for number, live in enumerate(_slices(ordered)):
        items = live.copy()  # a thread may write to the array
        addresses.update(own := items.tobytes())
        positions = np.arange(len(items)) + number * PIECE_ITEMS
        sources = positions.copy()
        if len(repeated):
            wanted = np.frombuffer(own, np.uintp)
            ranks = _ranks(repeated, wanted)
            is_repeated = repeated[ranks] == wanted
            ranks = ranks[is_repeated]
            is_unseen = first_seen[ranks] == ordered.size
            np.minimum.at(first_seen, ranks[is_unseen], positions[is_repeated][is_unseen])
            sources[is_repeated] = first_seen[ranks]
        is_copy = sources != positions
        values = (items[~is_copy] if is_copy.any() else items).tolist()
        is_plain = ~is_copy
        if odd := _odd_among(values):
            is_plain[np.flatnonzero(is_plain)[odd]] = False
            values = items[is_plain].tolist()
            is_other = ~is_plain & ~is_copy
            missing.append(positions[is_other])
            others.append(items[is_other])
        stored.kept_alive.append(items if is_plain.all() else items[is_plain])
        masks = [np.packbits(mask).tobytes() for mask in (is_plain, is_copy)]
        narrow = sources[is_copy].astype(np.min_scalar_type(sources[is_copy].max(initial=0)).newbyteorder("<"))
        head = (*masks, narrow.dtype.str, narrow.tobytes())
        stored.blobs.append(context.writer.write_pieces(_records(head, values, context.secret)))
    stored.addresses = addresses.digest()
    stored.others = np.concatenate(missing)
    return stored


def _repeated_addresses(ordered: Any) -> Any:
    """In rising order."""
    np = numpy()
    addresses = np.empty(ordered.size, np.uintp)
    for number, items in enumerate(_slices(ordered)):
        addresses[number * PIECE_ITEMS :][: len(items)] = np.frombuffer(items.tobytes(), np.uintp)
    addresses.sort()
    is_again = addresses[1:] == addresses[:-1]
    is_again[1:] &= ~is_again[:-1]
    return addresses[1:][is_again]


def _ranks(repeated: Any, wanted: Any) -> Any:
    """A search in a long list is several times faster for addresses that are in order."""
    np = numpy()
    order = wanted.argsort() if len(repeated) > FEWEST_ITEMS else slice(None)
    ranks = np.empty(len(wanted), np.intp)
    ranks[order] = repeated.searchsorted(wanted[order])
    return ranks.clip(max=len(repeated) - 1)


def _odd_among(values: list[Any]) -> list[int]:
    """The indexes of those that may change, or are large enough for chunks of their own."""
    kinds = set(map(type, values))
    size_of = len if kinds == {str} else operator.length_hint
    if kinds <= ATOMS and max(map(size_of, values), default=0) < LARGE_BYTES:
        return []
    return [index for index, one in enumerate(values) if type(one) not in ATOMS or size_of(one) >= LARGE_BYTES]


def _records(head: Any, values: list[Any], secret: re.Pattern[bytes] | None) -> Iterator[bytes]:
    batches = (values[start : start + _BATCH_ITEMS] for start in range(0, len(values), _BATCH_ITEMS))
    for part in (head, *batches):
        data = marshal.dumps(part, _MARSHAL_VERSION)
        if secret and secret.search(data):
            raise NotSaved("it holds a secret")
        yield len(data).to_bytes(8, "little") + data


def _read_record(file: IO[bytes]) -> Any:
    size = int.from_bytes(file.read(8), "little")
    return marshal.loads(file.read(size)) if size else None


def revive_empty(shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    return numpy().empty([shape[axis] for axis in axes], object).transpose(numpy().argsort(axes))


def fill_objects(array: Any, state: tuple[tuple[int, ...], list[Blob], list[Any]]) -> None:
    np = numpy()
    axes, blobs, others = state
    flat = array.transpose(axes).reshape(-1)
    rest = iter(others)
    for items, blob in zip(_slices(flat), blobs, strict=True):
        file = loading.get().reader.open(blob)
        *masks, kind, sources = _read_record(file)
        is_plain, is_copy = (np.unpackbits(np.frombuffer(mask, "u1"), count=len(items)).view(bool) for mask in masks)
        values = [one for batch in iter(functools.partial(_read_record, file), None) for one in batch]
        items[is_plain] = np.array(values, object)
        for index in np.flatnonzero(~is_plain & ~is_copy).tolist():
            items[index] = next(rest)
        items[is_copy] = flat[np.frombuffer(sources, kind)]

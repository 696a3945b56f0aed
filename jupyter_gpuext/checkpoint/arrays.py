"""NumPy arrays: saved from their own memory, and views come back as views."""

from __future__ import annotations

import functools
import importlib
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

from .buffers import OUT_OF_BAND_BYTES, OutOfBand, fill
from .pickling.regions import Region
from .pickling.save_context import SaveContext
from .storage.manifest import CHUNK_BYTES, Blob

#: With more views than this, two whose spans cross are taken to overlap.
_COMPARED_VIEWS = 64


@functools.cache
def numpy() -> Any:
    return importlib.import_module("numpy")


def reduce_array(array: Any, context: SaveContext) -> Any:
    np = numpy()
    kind = type(array)
    if array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    if kind is not np.ndarray and kind is not np.memmap:
        if kind.__reduce__ is not np.ndarray.__reduce__ or kind.__reduce_ex__ is not np.ndarray.__reduce_ex__:
            return NotImplemented
        return np.ndarray.view, (_plain(array), kind), getattr(array, "__dict__", None) or None, None, None, set_vars
    writeable = array.flags.writeable
    if id(array) in context.unshared:
        return *_reduce_copy(array), writeable, None, None, set_writeable
    root = _root(array)
    region = context.regions.find(id(root), lambda: _region_of(root, context), context.variable)
    if _is_mapped(root):
        context.files.find(str(root.filename), context.variable, writable=root.mode != "r")
    if array is root:
        region.held = True
    else:
        region.views[id(array)] = array
    host = region.host or region
    if host.trimmed or not host.dense:
        return *_reduce_copy(array), writeable, None, None, set_writeable
    if array is host.owner:
        return set_writeable, (host, writeable)
    layout = (_address(array) - host.start, array.shape, array.strides, array.dtype)
    return revive_view, (host, *layout, writeable, kind is np.memmap)


def overlap(views: list[Any]) -> bool:
    spans = sorted(map(_span, views))
    if all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)):
        return False
    if len(views) > _COMPARED_VIEWS:
        return True
    return any(numpy().may_share_memory(a, b, max_work=10_000) for a, b in itertools.combinations(views, 2))


def _plain(array: Any) -> Any:
    return numpy().ndarray.view(array, numpy().ndarray)


def _root(array: Any) -> Any:
    """The last array in the chain of bases, which may pass through `as_strided`'s holder or a memoryview."""
    root = array
    base = array.base
    while base is not None:
        if isinstance(base, numpy().ndarray):
            if base.dtype.hasobject:
                break
            root = base
            base = base.base
        elif isinstance(base, memoryview):
            base = base.obj
        else:
            base = base.base if type(base).__name__ == "DummyArray" else None
    return root


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _span(array: Any) -> tuple[int, int]:
    start = _address(array)
    if array.flags.forc:
        return start, start + array.nbytes
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(min(0, one) for one in reaches), start + sum(max(0, one) for one in reaches) + array.itemsize


def axes_of(array: Any) -> tuple[int, ...]:
    """From the slowest in memory to the fastest."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def in_memory_order(array: Any) -> Any:
    return _plain(array).transpose(axes_of(array))


def _bytes(contiguous: Any) -> Any:
    return contiguous.reshape(-1).view("u1")


def _is_mapped(root: Any) -> bool:
    """Changes under mode `c`, and a file that was deleted, exist only in memory."""
    if not isinstance(root, numpy().memmap) or not isinstance(root.base, mmap.mmap):
        return False
    return root.mode != "c" and bool(root.filename) and os.path.exists(root.filename)


def _region_of(root: Any, context: SaveContext) -> Region:
    if isinstance(root.base, mmap.mmap) and root.base.closed:
        raise ValueError("its memory map is closed")
    start, end = _span(root)
    if _is_mapped(root):
        saving = weakref.proxy(context)  # a cycle through it would keep the map open after the save
        return Region(root, start, end - start, lambda _: _reduce_mapped(root, saving), is_array=True, held=True)
    dense = root.flags.forc or in_memory_order(root).flags.c_contiguous
    return Region(root, start, end - start, lambda _: _reduce_copy(root), is_array=True, dense=dense)


def _reduce_mapped(root: Any, context: SaveContext) -> tuple[Any, ...]:
    root.flush()
    file = context.files.find(str(root.filename), context.variable)
    mode = "r" if root.mode == "r" else "r+"  # "w+" would empty the file
    return numpy().memmap, (file, root.dtype, mode, root.offset, root.shape, "C" if root.flags.c_contiguous else "F")


def _reduce_copy(array: Any) -> tuple[Any, ...]:
    ordered = in_memory_order(array)
    content: OutOfBand | bytes
    if array.nbytes < OUT_OF_BAND_BYTES:
        content = _bytes(numpy().ascontiguousarray(ordered)).tobytes()
    elif ordered.flags.c_contiguous:
        content = OutOfBand.of(memoryview(_bytes(ordered)))
    else:
        content = OutOfBand(lambda writer: writer.write_pieces(_pieces(ordered)))
    return revive_array, (content, array.dtype, array.shape, axes_of(array))


def _pieces(array: Any) -> Iterator[memoryview]:
    """A strided array's bytes, copied a little at a time."""
    row_bytes = array.nbytes // len(array)
    if row_bytes > CHUNK_BYTES and array.ndim > 1:
        for row in array:
            yield from _pieces(row)
        return
    rows = max(1, CHUNK_BYTES // row_bytes)
    for first in range(0, len(array), rows):
        yield memoryview(_bytes(numpy().ascontiguousarray(array[first : first + rows])))


def revive_array(content: Blob | bytes, dtype: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    strides = [0] * len(shape)
    step = dtype.itemsize
    for axis in reversed(axes):
        strides[axis] = step
        step = step * shape[axis]
    array = numpy().ndarray(shape, dtype, strides=strides or None)
    fill(memoryview(bytes_of(array)), content)
    return array


def bytes_of(host: Any) -> Any:
    """Writable if at all possible: a view may be older than its base's being made read-only."""
    if host.flags.writeable or not host.flags.owndata:
        return _bytes(in_memory_order(host))
    host.flags.writeable = True
    try:
        return bytes_of(host)
    finally:
        host.flags.writeable = False


def revive_view(
    host: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, writeable: bool, mapped: bool
) -> Any:
    np = numpy()
    mapped = mapped and isinstance(host, np.memmap)
    view = np.ndarray.__new__(np.memmap if mapped else np.ndarray, shape, dtype, bytes_of(host), offset, strides)
    if mapped:
        vars(view).update(vars(host))
    return set_writeable(view, writeable)


def set_writeable(array: Any, writeable: bool) -> Any:
    if not writeable:
        array.flags.writeable = False
    return array


def set_vars(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)

"""Pandas columns of Arrow strings. Pandas would join a column's chunks in memory. Here only the store does."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

from ..arrays import numpy
from ..buffers import OutOfBand, revive_bytearray
from ..pickling.save_context import Call
from ..storage.chunk_writer import ChunkWriter, unfilled_blob
from ..storage.manifest import CHUNK_BYTES, Blob
from ..storage.workers import BATCH

FEWEST_BYTES = 1 << 20
_OFFSETS = {"string": "i4", "binary": "i4", "large_string": "i8", "large_binary": "i8"}


def reduce_column(column: Any) -> tuple[Any, ...] | None:
    """None for any other object of pandas."""
    chunked: Any = getattr(column, "__dict__", {}).get("_pa_array")
    kind = _OFFSETS.get(str(getattr(chunked, "type", "")))
    if not kind or chunked.get_total_buffer_size() < FEWEST_BYTES:
        return None
    np = numpy()
    chunks = [chunk for chunk in chunked.chunks if len(chunk)]
    offsets = [np.frombuffer(one.buffers()[1], kind, len(one) + 1, one.offset * int(kind[1])) for one in chunks]
    texts = [
        memoryview(chunk.buffers()[2] or b"").cast("B")[its[0] : its[-1]]
        for chunk, its in zip(chunks, offsets, strict=True)
    ]
    size = sum(map(len, texts))
    if not FEWEST_BYTES <= size <= np.iinfo(kind).max:
        return None
    empty = object.__new__(type(column))
    vars(empty).update(vars(column), _pa_array=chunked[:0])
    make, arguments, state, *rest = empty.__reduce_ex__(5)
    validity = chunked.is_valid().combine_chunks().buffers()[1] if chunked.null_count else None
    joined = (
        OutOfBand(lambda writer: _write(writer, (len(chunked) + 1) * int(kind[1]), _joined_offsets(offsets))),
        OutOfBand(lambda writer: _write(writer, size, texts)),
    )
    array = Call(revive_strings, chunked.type, len(chunked), validity, *joined)
    return make, arguments, {**state, "_pa_array": array}, *rest


def _joined_offsets(offsets: list[Any]) -> Iterator[memoryview]:
    yield memoryview(bytes(offsets[0].itemsize))
    end = 0
    for its in offsets:
        shift = end - int(its[0])
        step = CHUNK_BYTES // its.itemsize if shift else len(its)
        for start in range(1, len(its), step):
            some = its[start : start + step]
            yield memoryview(some + shift if shift else some).cast("B")
        end = int(its[-1]) + shift


def _write(writer: ChunkWriter, size: int, segments: Iterable[memoryview]) -> Blob:
    """Only a chunk that lies across two segments is copied."""
    blob = unfilled_blob(size)
    first = 0
    rest = bytearray()
    for segment in segments:
        view = segment
        while view:
            if rest or len(view) < CHUNK_BYTES:
                taken = CHUNK_BYTES - len(rest)
                rest += view[:taken]
                if len(rest) == CHUNK_BYTES:
                    writer.poll()
                    writer.fill(blob, first, memoryview(rest))
                    first += 1
                    rest = bytearray()
            else:
                count = min(len(view) // CHUNK_BYTES, BATCH)
                taken = count * CHUNK_BYTES
                writer.workers.submit(functools.partial(writer.fill, blob, first, view[:taken]))
                first += count
            view = view[taken:]
    writer.fill(blob, first, memoryview(rest))
    return blob


def revive_strings(kind: Any, length: int, validity: Any, offsets: Blob, texts: Blob) -> Any:
    arrow = importlib.import_module("pyarrow")
    buffers = [validity, *(arrow.py_buffer(revive_bytearray(blob)) for blob in (offsets, texts))]
    return arrow.Array.from_buffers(kind, length, buffers)

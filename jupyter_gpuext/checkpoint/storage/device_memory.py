"""Move bytes between a GPU and the store. Chunks are fingerprinted on the GPU, so only changed ones leave it.

A fingerprint is four sums, modulo 2^64, of the chunk's 32-bit words times random 64-bit keys, one key for each
position. Two chunks that differ agree in one sum with a chance of at most 2^-33, so in all four with 2^-132.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import os
from collections.abc import Hashable, Iterator
from typing import Any

from .chunk_reader import ChunkReader
from .chunk_writer import ChunkWriter, unfilled_blob
from .fingerprints import known_chunks
from .manifest import CHUNK_BYTES, Blob
from .workers import BATCH

_SUMS = 4
_WORDS = CHUNK_BYTES // 4
#: Chunks that are multiplied at once. The products take twice their size on the GPU.
_AT_ONCE = 32
#: Chunks between two chances to abandon the save.
_WINDOW = 1024
#: Chunks that pass through main memory at once on their way to the GPU.
_STAGED = 64
#: Less than this is copied sooner than it is fingerprinted.
_FINGERPRINT_FROM_BYTES = 64 << 10


@functools.cache
def torch() -> Any:
    return importlib.import_module("torch")


def exists(device: Any) -> bool:
    if device.type in ("cpu", "meta"):
        return True
    backend = getattr(torch(), device.type, None)
    return bool(backend and backend.is_available() and (device.index or 0) < backend.device_count())


def memory_of(storage: Any) -> memoryview:
    """A CPU storage's bytes. Not through `.numpy()`, after which the storage could never be resized."""
    window = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    window.keeps = storage
    return memoryview(window).cast("B")


def bytes_of(storage: Any) -> Any:
    return torch().empty(0, dtype=torch().uint8, device=storage.device).set_(storage)


def small_copy(storage: Any) -> bytes:
    _wait_for(storage.device)
    return bytes(memory_of(storage.cpu()))


def _wait_for(device: Any) -> None:
    """Wait for the device, as the user's other streams may still be writing."""
    if device.type == "cuda":
        torch().cuda.synchronize(device)


def write(data: Any, writer: ChunkWriter) -> Blob:
    """Store a tensor of bytes."""
    _wait_for(data.device)
    if len(data) < _FINGERPRINT_FROM_BYTES:
        return writer.write_memory(memory_of(data.cpu().untyped_storage()))
    blob = unfilled_blob(len(data))
    for first in range(0, len(blob.chunks), _WINDOW):
        writer.poll()
        for index, key in enumerate(fingerprints(_chunks(data, first, _WINDOW)), first):
            blob.chunks[index] = known_chunks.find(key, writer.store) or ""
    for first, count in list(_gaps(blob.chunks)):
        copy, keys = _fetch(_chunks(data, first, count))
        writer.workers.submit(functools.partial(writer.fill, blob, first, memory_of(copy.untyped_storage()), keys))
    return blob


def read_into(data: Any, blob: Blob, reader: ChunkReader) -> None:
    staging = torch().empty(min(blob.size, _STAGED * CHUNK_BYTES), dtype=torch().uint8, device="cpu")
    for first in range(0, len(blob.chunks), _STAGED):
        target = _chunks(data, first, _STAGED)
        reader.read_into(memory_of(staging.untyped_storage())[: len(target)], blob.chunks[first : first + _STAGED])
        target.copy_(staging[: len(target)])
    if len(data) >= _FINGERPRINT_FROM_BYTES:
        for key, digest in zip(fingerprints(data), blob.chunks, strict=False):
            known_chunks.add(key, digest)


def fingerprints(data: Any) -> list[Hashable]:
    """One for each chunk; or none, if the device cannot compute them or has no room to."""
    if data.data_ptr() % 4 or data.device.type not in ("cuda", "cpu"):
        return []
    whole, rest = divmod(len(data), CHUNK_BYTES)
    with contextlib.suppress(torch().cuda.OutOfMemoryError):
        blocks = list(data[: whole * CHUNK_BYTES].view(whole, CHUNK_BYTES).split(_AT_ONCE)) if whole else []
        if rest:
            blocks.append(torch().nn.functional.pad(data[-rest:], (0, -rest % 4))[None])
        sums = torch().cat([_sums(block.view(torch().int32)) for block in blocks]).tolist()
        return [(min(CHUNK_BYTES, len(data) - index * CHUNK_BYTES), *row) for index, row in enumerate(sums)]
    return []


def _sums(words: Any) -> Any:
    return torch().stack([(words * keys[: words.shape[1]]).sum(1) for keys in _keys(words.device)], 1)


@functools.cache
def _keys(device: Any) -> Any:
    """Not from PyTorch's generators, whose state is the user's."""
    noise = torch().frombuffer(bytearray(os.urandom(_SUMS * _WORDS * 8)), dtype=torch().int64)
    return noise.view(_SUMS, _WORDS).to(device).unbind()


def _chunks(data: Any, first: int, count: int) -> Any:
    return data[first * CHUNK_BYTES : (first + count) * CHUNK_BYTES]


def _gaps(chunks: list[str]) -> Iterator[tuple[int, int]]:
    """The first index and the length of each run of unknown chunks, in batches."""
    for is_known, run in itertools.groupby(range(len(chunks)), lambda index: bool(chunks[index])):
        unknown = [] if is_known else list(run)
        yield from ((first, min(BATCH, unknown[-1] + 1 - first)) for first in unknown[::BATCH])


def _fetch(data: Any) -> tuple[Any, list[Hashable]]:
    """A copy in main memory, and its fingerprints. Both are of one snapshot, since a thread may be writing."""
    try:
        snapshot = data.clone()
    except torch().cuda.OutOfMemoryError:
        return data.cpu(), []
    return snapshot.cpu(), fingerprints(snapshot)

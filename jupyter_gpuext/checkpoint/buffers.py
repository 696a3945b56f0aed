"""Bytes that are stored beside a pickle, and not in it."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass

from .pickling.load_context import loading
from .storage.chunk_writer import ChunkWriter
from .storage.manifest import Blob

#: Less than this is not worth a file of its own.
OUT_OF_BAND_BYTES = 16 << 10


@dataclass(eq=False)
class OutOfBand:
    """A buffer that is stored beside the pickle.

    In a pickle, it stands for the `Blob` that `write` makes once the pickle is known to be the final one.
    """

    write: Callable[[ChunkWriter], Blob]

    @classmethod
    def of(cls, memory: memoryview) -> OutOfBand:
        return cls(lambda writer: writer.write_memory(memory))


def next_blob() -> Blob:
    return next(loading.get().buffers)


def fill(target: memoryview, content: Blob | bytes) -> None:
    if isinstance(content, Blob):
        loading.get().reader.read_into(target, content.chunks)
    else:
        target[:] = content


def revive_bytearray(blob: Blob) -> bytearray:
    return loading.get().reader.read(blob)


def revive_bytes(blob: Blob) -> bytes:
    holder = io.BytesIO(bytes(blob.size))  # the one way to fill a `bytes` in place
    with holder.getbuffer() as target:
        fill(target, blob)
    return holder.getvalue()


def revive_text(blob: Blob) -> str:
    return revive_bytearray(blob).decode(errors="surrogatepass")

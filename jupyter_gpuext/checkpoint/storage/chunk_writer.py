"""Cut bytes into chunks, and store those that are new."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

from ...model.units import format_bytes
from ...protocol.frames import Buffer
from .errors import Abandoned, NotSaved, StoreFailed
from .fingerprints import fingerprint, known_chunks
from .manifest import CHUNK_BYTES, Blob
from .store import Store
from .workers import BATCH, Workers


def unfilled_blob(size: int) -> Blob:
    return Blob(size, [""] * -(-size // CHUNK_BYTES))


class ChunkWriter:
    """Writes the blobs of one save. Those that it returns are complete after `workers.wait()`."""

    def __init__(self, store: Store, should_abandon: Callable[[], bool], most_bytes: int | None = None) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self.store = store
        self._should_abandon = should_abandon
        self.workers = Workers(self.poll)
        self.new_chunks: set[str] = set()
        known_chunks.prune(store)

    def poll(self) -> None:
        if self._should_abandon():
            raise Abandoned

    def write_memory(self, memory: memoryview) -> Blob:
        blob = unfilled_blob(len(memory))
        if len(memory) < CHUNK_BYTES:
            self.poll()
            self.fill(blob, 0, memory)
            return blob
        for first in range(0, len(blob.chunks), BATCH):
            batch = memory[first * CHUNK_BYTES : (first + BATCH) * CHUNK_BYTES]
            self.workers.submit(functools.partial(self.fill, blob, first, batch))
        return blob

    def write_pieces(self, pieces: Iterable[Buffer]) -> Blob:
        stream = ChunkStream(self)
        for piece in pieces:
            stream.write(memoryview(piece))
        return stream.finish()

    def fill(self, blob: Blob, first: int, memory: memoryview, keys: Sequence[Hashable] = ()) -> None:
        """Store `memory` as the blob's chunks from `first` on. `keys` are further fingerprints of them."""
        for index, start in enumerate(range(0, len(memory), CHUNK_BYTES)):
            blob.chunks[first + index] = digest = self.put(memory[start : start + CHUNK_BYTES])
            if keys:
                known_chunks.add(keys[index], digest)

    def put(self, data: Buffer) -> str:
        self._bytes += len(data)
        if self._most_bytes and self._bytes > self._most_bytes:
            raise NotSaved(f"it is larger than {format_bytes(self._most_bytes)}")
        if digest := known_chunks.find(fingerprint(data), self.store):
            return digest
        steady = bytes(data)  # a thread of the user's may write between the hashing and the storing
        try:
            digest, is_new = self.store.put(steady)
        except OSError as error:
            raise StoreFailed(error.strerror) from None
        known_chunks.add(fingerprint(steady), digest)
        if is_new:
            self.new_chunks.add(digest)
        return digest


class ChunkStream:
    """Writes one blob from pieces of any size."""

    def __init__(self, writer: ChunkWriter) -> None:
        self._writer = writer
        self._blob = Blob(0, [])
        self._rest = bytearray()

    def write(self, view: memoryview) -> None:
        self._blob.size += len(view)
        while view:
            room = CHUNK_BYTES - len(self._rest)
            piece = view[:room]
            view = view[room:]
            if len(piece) == CHUNK_BYTES:
                self._put(piece)
                continue
            self._rest += piece
            if len(self._rest) == CHUNK_BYTES:
                self.finish()

    def finish(self) -> Blob:
        if self._rest:
            self._put(self._rest)
            self._rest = bytearray()
        return self._blob

    def _put(self, chunk: Buffer) -> None:
        self._writer.poll()
        self._blob.chunks.append(self._writer.put(chunk))

"""Read chunks straight into the memory where they belong."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...system import prefer_large_pages
from .contents import NOT_FETCHED
from .errors import NotLoaded
from .fingerprints import fingerprint, known_chunks
from .manifest import CHUNK_BYTES, Blob, Source
from .store import Store
from .workers import BATCH, Workers

NOT_REMADE = "it is built on data of a `%%gpu setup` cell, which did not come out the same here"


class ChunkReader:
    """Reads the blobs of one load from a store."""

    def __init__(self, store: Store, remade: Iterable[str], sources: Iterable[Source] = ()) -> None:
        self._store = store
        self._not_remade = set(store.missing(remade))
        self._not_fetched = {digest for source in sources for digest in store.missing(source.chunks)}
        #: Chunks of a source that is gone are read as bytes of 0xFF, which are NaN in every type of float.
        self.fills_gaps = False

    def is_all_gaps(self, blob: Blob) -> bool:
        return self.fills_gaps and self._not_fetched.issuperset(blob.chunks)

    def read_into(self, target: memoryview, chunks: Sequence[str]) -> None:
        self._require([digest for digest in chunks if digest not in self._not_fetched] if self.fills_gaps else chunks)
        if len(chunks) <= BATCH:
            self._fill(target, chunks)
            return
        prefer_large_pages(target)
        with contextlib.closing(Workers()) as workers:
            for first in range(0, len(chunks), BATCH):
                workers.submit(
                    functools.partial(self._fill, target[first * CHUNK_BYTES :], chunks[first : first + BATCH])
                )
            workers.wait()

    def read(self, blob: Blob) -> bytearray:
        """Returns writable memory, or an array built over it would be read-only."""
        data = bytearray(blob.size)
        self.read_into(memoryview(data), blob.chunks)
        return data

    def pieces(self, blob: Blob) -> Iterator[bytes]:
        self._require(blob.chunks)
        return map(self._store.get, blob.chunks)

    def open(self, blob: Blob) -> io.BufferedReader:
        return io.BufferedReader(_PiecesFile(self.pieces(blob)))

    def _require(self, chunks: Sequence[str]) -> None:
        if not self._not_fetched.isdisjoint(chunks):
            raise NotLoaded(NOT_FETCHED)
        if not self._not_remade.isdisjoint(chunks):
            raise NotLoaded(NOT_REMADE)

    def _fill(self, target: memoryview, chunks: Sequence[str]) -> None:
        for index, digest in enumerate(chunks):
            with target[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES] as piece:
                if digest in self._not_fetched:
                    piece[:] = b"\xff" * len(piece)
                    continue
                self._store.get_into(digest, piece)
                known_chunks.add(fingerprint(piece), digest)  # so the next save is as cheap as any


class _PiecesFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(target), len(rest))
        target[:size] = rest[:size]
        self._rest = rest[size:]
        return size

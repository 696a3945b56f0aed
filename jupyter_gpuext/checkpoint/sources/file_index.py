"""Which chunks one file gives. Its tensors are recognised by a few of their bytes, and only then read whole."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Collection, Container
from concurrent.futures import ThreadPoolExecutor

from blake3 import blake3

from ..storage.manifest import CHUNK_BYTES, SMALLEST_PIECE_BYTES, Piece
from ..storage.workers import BATCH, Workers
from .conversions import FLOATS, Formats, conversions_of, convert, read_chunk, size_after, split
from .download_notes import look_of
from .weight_files import Span, spans_in

#: A chunk is known by so many bytes at its start. They come of at most `_SAMPLE_BYTES` of the file.
START_BYTES = 32
_SAMPLE_BYTES = 2048
#: After any cast, a chunk starts at each multiple of this in a tensor.
_STRIDE = 2 * CHUNK_BYTES
_HASHED_AT_ONCE = 32 << 20


class FileIndex:
    """What has been learned of one version of a file. A save that is abandoned keeps its progress here."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.look = look_of(path)
        self.size = self.look[1]
        self._spans = [span for span in spans_in(path) if span.size >= SMALLEST_PIECE_BYTES]
        self._value_counts = {span.size // width for span in self._spans for width in (1, 2, 4)}
        #: With quantization or without, the tensors and conversions that give a chunk with each start.
        self._by_start: dict[bool, dict[bytes, list[tuple[Span, Formats]]]] = {}
        self._pieces: dict[tuple[Span, Formats], Piece] = {}
        self._hashed = (0, hashlib.sha256())

    @property
    def is_current(self) -> bool:
        with contextlib.suppress(OSError):
            return look_of(self.path) == self.look
        return False

    @property
    def pieces(self) -> list[Piece]:
        return list(self._pieces.values())

    def may_give(self, sizes: Collection[int]) -> bool:
        """Whether a buffer has as many values as one of its tensors, which rules out most files of a cache."""
        return any(size * 8 // bits in self._value_counts for size in sizes for bits in (4, 8, 16, 32, 64))

    def search(
        self, starts: Collection[bytes], digests: Container[str], quantized: bool, poll: Callable[[], None]
    ) -> None:
        """Add to `pieces` the tensors that may give chunks with those starts."""
        if quantized not in self._by_start:
            self._by_start[quantized] = self._sample(quantized)
        by_start = self._by_start[quantized]
        hits: dict[Span, dict[Formats, None]] = defaultdict(dict)
        for start in by_start.keys() & starts:
            for span, formats in by_start[start]:
                hits[span][formats] = None

        def read(span: Span, formats: Formats) -> bool:
            """Returns whether the tensor is explained, so that a longer way to the same start need not be tried."""
            if (span, formats) not in self._pieces:
                self._pieces[span, formats] = self._read(span, formats, workers)
            return all(digest in digests for digest in self._pieces[span, formats].chunks if digest)

        with contextlib.closing(Workers(poll)) as workers:
            for span, ways in sorted(hits.items()):
                explained = set()
                for formats in sorted(ways, key=len):
                    end = formats[-1] if formats else span.dtype
                    if end not in explained and read(span, formats):
                        explained.add(end)

    def hash_more(self) -> bool:
        """Returns whether `sha256` is that of the whole file."""
        offset, digest = self._hashed
        digest = digest.copy()  # an interrupt between two lines must leave the pair as it was
        with open(self.path, "rb") as file:
            file.seek(offset)
            for _ in range(_HASHED_AT_ONCE // CHUNK_BYTES):
                digest.update(file.read(CHUNK_BYTES))
        self._hashed = (offset + _HASHED_AT_ONCE, digest)
        return self._hashed[0] >= self.size

    @property
    def sha256(self) -> str:
        return self._hashed[1].hexdigest() if self._hashed[0] >= self.size else ""

    def _sample(self, quantized: bool) -> dict[bytes, list[tuple[Span, Formats]]]:
        """At the start, the middle and the end of each tensor, since the user may have changed a part of it."""
        samples: dict[str, list[tuple[Span, bytes]]] = defaultdict(list)
        with open(self.path, "rb", buffering=0) as file:
            for span in self._spans:
                last = (span.size - _SAMPLE_BYTES) // _STRIDE
                for index in {0, last // 2, last}:
                    file.seek(span.offset + index * _STRIDE)
                    samples[span.dtype].append((span, file.read(_SAMPLE_BYTES)))
        by_start = defaultdict(list)
        can_convert = importlib.util.find_spec("numpy") is not None
        for dtype, taken in samples.items():
            stored = next((one for one in FLOATS if one == dtype and can_convert), None)
            together = b"".join(data for _, data in taken)
            for formats in [(), *(conversions_of(stored, quantized=quantized) if stored else ())]:
                for (span, _), data in zip(taken, split(convert(together, formats), len(taken)), strict=True):
                    by_start[data[:START_BYTES]].append((span, formats))
        by_start.pop(bytes(START_BYTES), None)
        return by_start

    def _read(self, span: Span, formats: Formats, workers: Workers) -> Piece:
        count = -(-size_after(span.size, formats) // CHUNK_BYTES)
        piece = Piece(span.offset, span.size, list(formats), [None] * count)

        def read(indexes: range) -> None:
            with open(self.path, "rb") as file:
                for index in indexes:
                    data = read_chunk(file, span.offset, span.size, formats, index)
                    # One value throughout, as in a row of zeros, is as likely to be of the user's own making.
                    if not data.startswith(memoryview(data)[8:]):
                        piece.chunks[index] = blake3(data).hexdigest()

        for first in range(0, count, BATCH):
            workers.submit(functools.partial(read, range(first, min(first + BATCH, count))))
        workers.wait()
        return piece


def hash_all(files: list[FileIndex], poll: Callable[[], None]) -> None:
    """Side by side, as SHA-256 is slower than a disk."""

    def hash_more(file: FileIndex) -> bool:
        with contextlib.suppress(OSError):
            return file.hash_more()
        return True

    with ThreadPoolExecutor(8, "gpuext-hash") as pool:
        while files := [file for file in files if not file.sha256]:
            poll()
            files = [file for file, is_done in zip(files, list(pool.map(hash_more, files)), strict=True) if not is_done]

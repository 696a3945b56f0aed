"""Writes chunks into the few files that a box may write in a bucket or on a volume."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...checkpoint.storage import signed_urls
from ...model.errors import GpuextError
from ...protocol.away_copy import PACKS, AllowCopy, Chunks

#: One copy adds at most so many packs, and the last one's stay until it is whole.
NEW_PACKS = 16
SMALL_PACK_BYTES = 32 << 20
#: What one request may carry at each kind of bucket.
LARGEST_PACK_BYTES = 4 << 30


class PackWriter:
    """Never writes over a pack that the index names, so there is a whole copy at every instant. It blocks."""

    def __init__(self) -> None:
        self.allowed: AllowCopy | None = None
        #: The packs of the index that was written last, and of any later one that may have been.
        self._packs: dict[int, Chunks] = {}
        self._in_doubt: set[int] = set()
        self._used: set[int] = set()

    def write(
        self, sizes: Mapping[str, int], read: Callable[[str], bytes], index: Callable[[dict[str, Chunks]], bytes]
    ) -> None:
        def useful_bytes(number: int) -> int:
            return sum(size for digest, size in self._packs[number] if digest in sizes)

        useful = sorted(filter(useful_bytes, self._packs), key=useful_bytes, reverse=True)
        packs = {number: self._packs[number] for number in useful[: PACKS - 3 * NEW_PACKS]}
        stored = {digest for chunks in packs.values() for digest, _ in chunks}
        free = [number for number in range(1, PACKS + 1) if number not in self._packs and number not in self._in_doubt]
        groups = _grouped([(digest, size) for digest, size in sizes.items() if digest not in stored], len(free))
        new = dict(zip(free, groups, strict=False))

        def put(number: int) -> None:
            self._put(number, sum(size for _, size in new[number]), lambda: (read(one) for one, _ in new[number]))

        with ThreadPoolExecutor(NEW_PACKS, "gpuext-pack") as pool:
            list(pool.map(put, new))
        packs |= new
        data = index({str(number): chunks for number, chunks in packs.items()})
        self._in_doubt = set(new)
        self._put(0, len(data), lambda: [data])
        self._in_doubt = set()
        self._packs = packs

    def clear(self) -> None:
        """A box cannot delete in a bucket, so it empties what it wrote there."""
        self._packs = {}
        self._in_doubt = set()
        for number in sorted(self._used):
            self._put(number, 0, list)
            self._used.remove(number)

    def _put(self, number: int, size: int, content: Callable[[], Iterable[bytes]]) -> None:
        assert self.allowed
        place = self.allowed.places[number]
        self._used.add(number)
        if "://" in place:
            signed_urls.put_stream(place, size, content, self.allowed.headers)
            return
        path = Path(place).expanduser()
        if not size:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                path.parent.rmdir()
                path.parent.parent.rmdir()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial := path.with_suffix(".partial"), "wb") as file:
            file.writelines(content())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _grouped(chunks: Chunks, most: int) -> list[Chunks]:
    if not chunks:
        return []
    total = sum(size for _, size in chunks)
    count = min(most, NEW_PACKS, len(chunks), -(-total // SMALL_PACK_BYTES))
    groups = [chunks[first::count] for first in range(count)]
    if not groups or any(sum(size for _, size in group) > LARGEST_PACK_BYTES for group in groups):
        raise GpuextError("It is too large for that.")
    return groups

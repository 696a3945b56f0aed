"""Cut a file so that two versions of it share most of their chunks, even after an insertion."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator

from blake3 import blake3

from ...protocol.frames import Buffer
from ...system import SAFE_READ
from ..message_checks import unreadable_message
from .stamps import DIGEST_BYTES

_SMALLEST_BITS = 14
#: Chunks grow with the file, up to 16 MiB, so that their list stays short.
_COUNT_BITS = 14
_LARGEST_BITS = 22
_LONGEST = 4
#: A cut follows this run of odd and even bit counts. `translate` and `find` then do the work of a rolling hash in C.
_PARITY = bytes(value.bit_count() % 2 for value in range(256))
_MARK = bytes(map(int, "0010110100011101001111"))
_SEARCH_BYTES = 16 << 10
_ITEM = struct.Struct(f"!I{DIGEST_BYTES}s")


def cut(path: str, size: int, like_size: int, by_content: bool) -> Iterator[bytes]:
    """The chunks of the first `size` bytes, cut as for a file of `like_size`.

    Cutting at fixed offsets is several times faster, and as good when nothing has shifted.
    """
    bits = min(max(like_size.bit_length() - _COUNT_BITS, _SMALLEST_BITS), _LARGEST_BITS)
    shortest = 1 << bits
    mark = _MARK[: bits - 1]
    with open(os.open(path, SAFE_READ), "rb", buffering=0) as file:
        data = b""
        start = 0
        while True:
            if len(data) - start < _LONGEST * shortest and size:
                more = file.read(min(size, max(1 << 20, _LONGEST * shortest)))
                data = data[start:] + more
                start = 0
                size = size - len(more) if more else 0
                continue
            if start == len(data):
                return
            end = min(start + shortest, len(data))
            if by_content:
                end = _next_mark(data, end, min(start + _LONGEST * shortest, len(data)), mark)
            yield data[start:end]
            start = end


def _next_mark(data: bytes, start: int, end: int, mark: bytes) -> int:
    for offset in range(start, end, _SEARCH_BYTES):
        found = data[offset : min(offset + _SEARCH_BYTES + len(mark), end)].translate(_PARITY).find(mark)
        if found >= 0:
            return offset + found
    return end


def name_of(chunk: bytes) -> bytes:
    return blake3(chunk).digest(DIGEST_BYTES)


def write_recipe(path: str, size: int, by_content: bool) -> bytes:
    return b"".join(_ITEM.pack(len(chunk), name_of(chunk)) for chunk in cut(path, size, size, by_content))


def read_recipe(recipe: Buffer) -> Iterator[tuple[int, int, bytes]]:
    """Each chunk's offset, size and name."""
    if len(recipe) % _ITEM.size:
        raise unreadable_message()
    offset = 0
    for size, name in _ITEM.iter_unpack(recipe):
        if not 0 < size <= _LONGEST << _LARGEST_BITS:
            raise unreadable_message()
        yield offset, size, name
        offset += size

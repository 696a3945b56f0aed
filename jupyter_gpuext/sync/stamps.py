"""Know from `stat` alone that a file is as it was, and remember the digests of large ones."""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from ..link.frames import Buffer
from ..system import SAFE_READ, write_atomically
from .reasons import CHANGED, Skip

DIGEST_BYTES = 16
READ_BYTES = 1 << 20
#: A large file is hashed before it travels and after, and nothing else can be done with it meanwhile.
HASH_THREADS, THREADS_FROM_BYTES = 2, 16 << 20
TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000
_FORMAT = b"gpuext-digests 1\n"
_RECORD = struct.Struct(f"!q{DIGEST_BYTES}s")


def stamp_of(info: os.stat_result) -> int:
    return hash((info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino, info.st_mode))


def unsettled_for_s(info: os.stat_result) -> float:
    """How long a second edit could still fall in the same tick of the clock, and leave the stamp as it is."""
    now, tick = time.time_ns(), TICK_NS if info.st_mtime_ns % 1_000_000_000 else _COARSE_TICK_NS
    return max(0, tick - min(abs(now - info.st_ctime_ns), abs(now - info.st_mtime_ns))) / 1e9


def a_tick_ago_ns() -> int:
    """As a new file's time, it makes any edit change the stamp, however soon that comes. No coarse clock has it."""
    return (time.time_ns() - TICK_NS) // 1000 * 1000 + 100


def digest_of(data: Buffer) -> str:
    return blake3(data).hexdigest(DIGEST_BYTES)


def read_range(path: str, offset: int, size: int) -> bytes:
    """Fewer bytes if the file ends sooner."""
    fd = os.open(path, SAFE_READ)
    try:
        if offset:
            os.lseek(fd, offset, os.SEEK_SET)
        data = os.read(fd, size)
        while len(data) < size and (more := os.read(fd, size - len(data))):
            data += more
        return data
    finally:
        os.close(fd)


def hash_file(path: str, size: int, given_up: Callable[[], bool] = bool) -> str:
    """The digest of the first `size` bytes, so that a log which grows meanwhile counts as it was."""
    if size > READ_BYTES:
        return next(hash_prefixes(path, [size], given_up))
    if len(data := read_range(path, 0, size)) < size:
        raise Skip(CHANGED)
    return digest_of(data)


def _threaded_digest() -> blake3:
    try:
        return blake3(max_threads=HASH_THREADS)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # Rust's panic, where no thread can be started, has no class that we could name
        return blake3()


def hash_prefixes(path: str, ends: Sequence[int], given_up: Callable[[], bool] = bool) -> Iterator[str]:
    digest = _threaded_digest() if ends[-1] > THREADS_FROM_BYTES else blake3()
    position, buffer = 0, memoryview(bytearray(READ_BYTES))
    with open(os.open(path, SAFE_READ), "rb", buffering=0) as file:
        for end in ends:
            while position < end:
                if given_up() or not (count := file.readinto(buffer[: end - position])):
                    raise Skip(CHANGED)
                digest.update(buffer[:count])
                position += count
            yield digest.hexdigest(DIGEST_BYTES)


class Digests(dict[int, str]):
    """By stamp, so that neither a restart nor a renamed folder means reading a data set again. Only a cache."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        with contextlib.suppress(OSError, struct.error):
            if file and (data := file.read_bytes()).startswith(_FORMAT):
                self.update((stamp, digest.hex()) for stamp, digest in _RECORD.iter_unpack(data[len(_FORMAT) :]))
        self._saved = set(self)

    def save(self, in_use: Iterable[int]) -> None:
        kept = self.keys() & in_use
        for stamp in self.keys() - kept:
            self.pop(stamp, None)
        if self._file and kept != self._saved:
            records = (_RECORD.pack(stamp, bytes.fromhex(self[stamp])) for stamp in kept)
            with contextlib.suppress(OSError):
                write_atomically(self._file, _FORMAT + b"".join(records))
                self._saved = kept

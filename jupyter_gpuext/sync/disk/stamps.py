"""File digests, and stamps: hashes of `stat` results that show a file to be unchanged without reading it."""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from ...protocol.entries import DATABASE, Entry
from ...protocol.frames import Buffer
from ...system import SAFE_READ, write_atomically
from ..reasons import CHANGED, Skip
from . import sqlite_files

DIGEST_BYTES = 16
READ_BYTES = 1 << 20
#: A large file is hashed before it travels and after, and nothing else can be done with it meanwhile.
HASH_THREADS = 2
THREADS_FROM_BYTES = 16 << 20
TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000
_FORMAT = b"gpuext-digests 2\n"
_RECORD = struct.Struct(f"!q?{DIGEST_BYTES}s")


def stamp_of(info: os.stat_result) -> int:
    return hash((info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino, info.st_mode))


def unsettled_for_s(info: os.stat_result) -> float:
    """How long a second edit could still fall in the same tick of the clock, and leave the stamp as it is."""
    now = time.time_ns()
    tick = _tick_ns(info)
    return max(0, tick - min(abs(now - info.st_ctime_ns), abs(now - info.st_mtime_ns))) / 1e9


def _tick_ns(info: os.stat_result) -> int:
    """The resolution of its disk's times. A whole second as the mtime proves nothing, since tar sets such."""
    return TICK_NS if info.st_mtime_ns % 1_000_000_000 or info.st_ctime_ns % 10_000_000 else _COARSE_TICK_NS


def stamp_if_untouched(info: os.stat_result, entry: Entry) -> int | None:
    """The stamp of a file whose time we just set. None if it was edited, or if that time could hide an edit."""
    is_as_given = (info.st_mtime_ns, info.st_size) == (entry.mtime_ns, entry.size)
    return stamp_of(info) if is_as_given and abs(time.time_ns() - info.st_mtime_ns) > _tick_ns(info) else None


def set_time(file: str | int, mtime_ns: int | None) -> None:
    if mtime_ns is not None:
        with contextlib.suppress(OSError):  # some disks keep none
            os.utime(file, ns=(time.time_ns(), mtime_ns))


def digest_of(data: Buffer) -> str:
    return blake3(data).hexdigest(DIGEST_BYTES)


def content_digest(data: Buffer) -> str:
    """Of a whole file."""
    if sqlite_files.is_database(data[: sqlite_files.HEADER_BYTES], len(data)):
        return DATABASE + digest_of(sqlite_files.comparable(data))
    return digest_of(data)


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
    data = read_range(path, 0, size)
    if len(data) < size:
        raise Skip(CHANGED)
    return content_digest(data)


def _threaded_digest() -> blake3:
    try:
        return blake3(max_threads=HASH_THREADS)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # Rust's panic, where no thread can be started, has no class that we could name
        return blake3()


def hash_prefixes(
    path: str, ends: Sequence[int], given_up: Callable[[], bool] = bool, *, is_plain: bool = False
) -> Iterator[str]:
    digest = _threaded_digest() if ends[-1] > THREADS_FROM_BYTES else blake3()
    position = 0
    buffer = memoryview(bytearray(READ_BYTES))
    kind = ""
    with open(os.open(path, SAFE_READ), "rb", buffering=0) as file:
        for end in ends:
            while position < end:
                if given_up() or not (count := file.readinto(buffer[: end - position])):
                    raise Skip(CHANGED)
                if not position and not is_plain and sqlite_files.is_database(buffer[:count], ends[-1]):
                    buffer[:count] = sqlite_files.comparable(buffer[:count])
                    kind = DATABASE
                digest.update(buffer[:count])
                position += count
            yield kind + digest.hexdigest(DIGEST_BYTES)


class Digests(dict[int, str]):
    """A stored cache of digests by stamp, so that a restart or a renamed folder reads no data set again."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        with contextlib.suppress(OSError, struct.error):
            if file and (data := file.read_bytes()).startswith(_FORMAT):
                for stamp, is_database, digest in _RECORD.iter_unpack(data[len(_FORMAT) :]):
                    self[stamp] = DATABASE * is_database + digest.hex()
        self._saved = set(self)

    def save(self, in_use: Iterable[int]) -> None:
        kept = self.keys() & in_use
        for stamp in self.keys() - kept:
            self.pop(stamp, None)
        if self._file and kept != self._saved:
            parts = ((stamp, *self[stamp].rpartition(DATABASE)[1:]) for stamp in kept)
            records = (_RECORD.pack(stamp, bool(kind), bytes.fromhex(digest)) for stamp, kind, digest in parts)
            with contextlib.suppress(OSError):
                write_atomically(self._file, _FORMAT + b"".join(records))
                self._saved = kept

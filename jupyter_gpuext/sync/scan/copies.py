"""Copies of content that has been reported, so that it can still be read once its file has changed or gone."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ...protocol.entries import Entry
from ...system import SAFE_READ, private_dir
from ..disk.placing import remove_scratch
from ..disk.stamps import READ_BYTES, hash_file
from ..reasons import CHANGED, DISK_FULL, Skip

IN_MEMORY_BYTES = 8 << 20
#: A copy that nobody has read for this long is removed, as the hub that wanted it has gone.
UNUSED_S = 600
#: Left free besides, so that the next thing that the user's program writes still fits.
RESERVE_BYTES = 20_000_000


@dataclass
class _Copy:
    file: str
    owners: set[str] = field(default_factory=set)
    used_at: float = field(default_factory=time.monotonic)


class Copies:
    """A store of such copies by digest, in memory or on disk. Any thread may use it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or Path(tempfile.gettempdir(), f"gpuext-copies-{os.urandom(8).hex()}")
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._on_disk: dict[str, _Copy] = {}
        self._in_memory: OrderedDict[str, bytes] = OrderedDict()
        self._memory_bytes = 0
        self.discard()

    def remember(self, digest: str, data: bytes) -> None:
        """For a small file that may be written again at any moment. The oldest are forgotten."""
        with self._lock:
            self._memory_bytes += len(data) - len(self._in_memory.pop(digest, b""))
            self._in_memory[digest] = data
            while self._memory_bytes > IN_MEMORY_BYTES or len(self._in_memory) > 1000:
                self._memory_bytes -= len(self._in_memory.popitem(last=False)[1])

    def remembered(self, digest: str) -> bytes | None:
        return self._in_memory.get(digest)

    def locate(self, digest: str) -> str | None:
        if copy := self._on_disk.get(digest):
            copy.used_at = time.monotonic()
        return copy.file if copy else None

    def new_file(self, size: int) -> str:
        """A name for a copy of this size. Raises `Skip` if there is no room for it and as much again."""
        disk = shutil.disk_usage(private_dir(self._folder))
        if disk.total and disk.free < 2 * size + RESERVE_BYTES:
            raise Skip(DISK_FULL)
        return f"{self._folder}/{os.getpid()}-{next(self._numbers)}"

    def add(self, digest: str, file: str, owner: str) -> None:
        with self._lock:
            copy = self._on_disk.setdefault(digest, _Copy(file))
            copy.owners.add(owner)
            copy.used_at = time.monotonic()
        if copy.file != file:
            remove_scratch(file)

    def keep(self, locate: Callable[[], str], entry: Entry, owner: str) -> None:
        """Raises `Skip` if the file no longer has that content, or there is no room."""
        if file := self.locate(entry.content):
            return self.add(entry.content, file, owner)
        file = self.new_file(entry.size)
        try:
            data = self.remembered(entry.content)
            if data is not None:
                Path(file).write_bytes(data)
            else:
                _copy_start(locate(), file, entry.size)
            if hash_file(file, entry.size) != entry.content:
                raise Skip(CHANGED)
        except OSError:
            remove_scratch(file)
            raise
        return self.add(entry.content, file, owner)

    def release(self, owner: str | None = None) -> None:
        """Remove the copies of `owner`, and of any owner that has read none for `UNUSED_S`."""
        with self._lock:
            recent = (copy for copy in self._on_disk.values() if time.monotonic() - copy.used_at < UNUSED_S)
            active = {one for copy in recent for one in copy.owners} - {owner}
            for digest, copy in list(self._on_disk.items()):
                copy.owners &= active
                if not copy.owners:
                    remove_scratch(self._on_disk.pop(digest).file)

    def discard(self) -> None:
        with self._lock:
            self._on_disk.clear()
        shutil.rmtree(self._folder, ignore_errors=True)


def _copy_start(source: str, target: str, size: int) -> None:
    with open(os.open(source, SAFE_READ), "rb", buffering=0) as original, open(target, "wb") as copy:
        while size and (data := original.read(min(size, READ_BYTES))):
            size -= copy.write(data)
